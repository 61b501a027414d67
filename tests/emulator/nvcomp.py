"""libnvcomp's entry points, by CPU codecs, with the real library's sizes, alignments and quirks."""

import ctypes
from functools import partial
from types import SimpleNamespace

import cramjam
import numpy as np
import zstandard

from tests.emulator.memory import POISON, device_block
from tests.emulator.state import driver_call, machine
from tests.emulator.streams import queue_at

_TOO_LARGE = 18
_MAX_COMPRESS_BYTES = {"LZ4": 1 << 24, "Zstd": (1 << 31) - 1}
# Of each input, each output, and the scratch.
ALIGNMENTS = {
    ("LZ4", "Compress"): (1, 1, 2),
    ("LZ4", "Decompress"): (1, 1, 1),
    ("Zstd", "Compress"): (4, 1, 1),
    ("Zstd", "Decompress"): (1, 1, 8),
}


def max_output_bytes(codec, largest):
    if codec == "LZ4":
        return -(-(largest + 1 - (-largest // 255)) // 8) * 8
    header = 6 + (0 if largest < 256 else 2 if largest < 65792 else 4)
    return header + largest + 3 * max(1, -(-largest // 65536))


def temp_bytes(codec, direction, count, largest, total):
    if codec == "LZ4":
        return 32768 * count if direction == "Compress" else 0
    if direction == "Compress":
        return total * 37 // 10  # as measured on an H100; the library tells only with a GPU
    return 3 * total + 3468 * max(2 * count, total // 65536)


def _encode(codec, data):
    if codec == "LZ4":
        return bytes(cramjam.lz4.compress_block(data, store_size=False))
    return zstandard.ZstdCompressor(level=1).compress(data)


def _decode(codec, data, capacity):
    """None if it is damaged, or does not fit."""
    try:
        if codec == "LZ4":
            decoded = bytearray(capacity)
            return bytes(decoded[: cramjam.lz4.decompress_block_into(data, decoded, output_len=capacity)])
        if data[:4] == zstandard.FRAME_HEADER and len(data) > 4:
            data = data[:4] + bytes([data[4] & ~4]) + data[5:]  # the checksum is ignored
        decoder = zstandard.ZstdDecompressor().decompressobj()  # stops after the first frame
        decoded = decoder.decompress(data)
        return decoded if decoder.eof and len(decoded) <= capacity else None
    except (cramjam.DecompressionError, zstandard.ZstdError):
        return None


class _Batch:
    """One call's view of device memory. Every range is checked."""

    def __init__(self, name, stream, count):
        self.name, self.queue, self.count = name, queue_at(stream.value), count.value
        if not self.count:
            machine.fault(f"{name} is given no chunks")
        machine.launches[name] += 1

    def bytes_at(self, address, nbytes, alignment=1):
        if address % alignment:
            machine.fault(f"{self.name}: {address:#x} is not aligned to {alignment} bytes")
        if not nbytes:
            return np.empty(0, np.uint8)
        block = device_block(address, nbytes, self.queue.device, self.name)
        return np.asarray(block)[address - block.address :][:nbytes]

    def table(self, pointer, dtype=np.uint64):
        size = np.dtype(dtype).itemsize
        return self.bytes_at(pointer.value or 0, self.count * size, size).view(dtype)

    def use_scratch(self, pointer, size, alignment, needed):
        if size.value < needed:
            machine.fault(f"{self.name} needs {needed} bytes of scratch, and has {size.value}")
        self.bytes_at(pointer.value or 0, size.value, alignment)[:] = POISON


def _get_temp_size(codec, direction, count, largest, options, found, total, stream):
    found._obj.value = temp_bytes(codec, direction, count.value, largest.value, total.value)
    return _TOO_LARGE if direction == "Compress" and largest.value > _MAX_COMPRESS_BYTES[codec] else 0


def _get_max_output(codec, largest, options, found):
    found._obj.value = max_output_bytes(codec, largest.value)
    return _TOO_LARGE if largest.value > _MAX_COMPRESS_BYTES[codec] else 0


@driver_call
def _decompress(codec, sources, sizes, capacities, written, count, temp, temp_size, targets, options, statuses, stream):
    batch, aligned = _Batch(f"nvcomp{codec}Decompress", stream, count), ALIGNMENTS[codec, "Decompress"]
    sources, sizes, targets, capacities, written = map(batch.table, (sources, sizes, targets, capacities, written))
    statuses = batch.table(statuses, np.int32)

    def run():
        for row, (source, size, target, capacity) in enumerate(np.c_[sources, sizes, targets, capacities].tolist()):
            decoded = _decode(codec, batch.bytes_at(source, size, aligned[0]).tobytes(), capacity) if size else None
            if decoded is None:
                machine.fault(f"{batch.name} is given damaged input in row {row}: {size} bytes for {capacity}")
            batch.bytes_at(target, capacity, aligned[1])[: len(decoded)] = np.frombuffer(decoded, np.uint8)
            written[row], statuses[row] = len(decoded), 0
        needed = temp_bytes(codec, "Decompress", batch.count, int(written.max()), int(written.sum()))
        batch.use_scratch(temp, temp_size, aligned[2], needed)

    batch.queue.add(run)
    return 0


@driver_call
def _compress(codec, sources, sizes, largest, count, temp, temp_size, targets, written, options, statuses, stream):
    if largest.value > _MAX_COMPRESS_BYTES[codec]:
        return _TOO_LARGE
    batch, aligned = _Batch(f"nvcomp{codec}Compress", stream, count), ALIGNMENTS[codec, "Compress"]
    sources, sizes, targets, written = map(batch.table, (sources, sizes, targets, written))
    statuses = batch.table(statuses, np.int32)

    def run():
        if sizes.max() > largest.value:
            machine.fault(f"{batch.name}: a chunk of {sizes.max()} bytes is over the stated {largest.value}")
        needed = temp_bytes(codec, "Compress", batch.count, largest.value, int(sizes.sum()))
        batch.use_scratch(temp, temp_size, aligned[2], needed)
        for row, (source, size, target) in enumerate(np.c_[sources, sizes, targets].tolist()):
            encoded = _encode(codec, batch.bytes_at(source, size, aligned[0]).tobytes())
            room = batch.bytes_at(target, max_output_bytes(codec, size), aligned[1])
            room[:] = POISON  # the encoder may use all of it
            room[: len(encoded)] = np.frombuffer(encoded, np.uint8)
            written[row], statuses[row] = len(encoded), 0

    batch.queue.add(run)
    return 0


def _crc32_get_heuristic_conf(sizes, count, configuration, largest, stream):
    if sizes is None and not largest.value:
        machine.fault("nvcompCRC32 is asked to find the largest chunk, without the sizes")
    ctypes.cast(configuration, ctypes.POINTER(ctypes.c_int32))[1] = 16  # bytes_per_read
    return 0


@driver_call
def _crc32(sources, sizes, count, found, options, segment_kind, statuses, stream):
    from fastcrc import crc32

    batch = _Batch("nvcompCRC32", stream, count)
    if (options.poly, options.kernel_conf[1], segment_kind) != (0x1EDC6F41, 16, 0):
        machine.fault("nvcompCRC32 is not configured for CRC32C")
    sources, sizes, found = batch.table(sources), batch.table(sizes), batch.table(found, np.uint32)

    def run():
        found[:] = [crc32.iscsi(batch.bytes_at(*row).tobytes()) for row in np.c_[sources, sizes].tolist()]

    batch.queue.add(run)
    return 0


def load_library():
    functions = {"CRC32GetHeuristicConf": _crc32_get_heuristic_conf, "CRC32Async": _crc32}
    for codec in _MAX_COMPRESS_BYTES:
        functions[f"{codec}CompressGetMaxOutputChunkSize"] = partial(_get_max_output, codec)
        for direction, enqueue in (("Compress", _compress), ("Decompress", _decompress)):
            functions[f"{codec}{direction}GetTempSize"] = partial(_get_temp_size, codec, direction)
            functions[f"{codec}{direction}Async"] = partial(enqueue, codec)
    return SimpleNamespace(**{f"nvcompBatched{name}": function for name, function in functions.items()})
