"""nvCOMP's batched calls by CPU codecs, since the library ships only as GPU machine code.

The real library still gives the sizes and alignments. Its quirks are kept: it decodes only the first zstd frame of a
chunk, and ignores the frame's checksum. Damaged input, which it calls undefined behaviour, is a fault.
"""

import ctypes
from functools import partial
from typing import Any

import cramjam
import numpy as np
import nvidia.libnvcomp
import zstandard
from fastcrc import crc32

from zarr_gpu.cuda.nvcomp import CrcOptions
from zarr_gpu.testing.libraries import refusal
from zarr_gpu.testing.runtime_library import DeviceMemory, Runtime

_POISON = 0xA5
_CRC32C_POLYNOMIAL = 0x1EDC6F41
# What the stand-in's heuristic chooses, so that a call without it can be told.
_BYTES_PER_READ = 16
# As measured on an H100. The library gives this one size only with a GPU.
_ZSTD_COMPRESS_SCRATCH_FACTOR = 3.7


def replace_nvcomp(runtime: Runtime) -> None:
    stand_in = _Nvcomp(runtime, nvidia.libnvcomp.load_library())
    nvidia.libnvcomp.load_library = lambda: stand_in


def encode(codec: str, data: bytes) -> bytes:
    if codec == "LZ4":
        return bytes(cramjam.lz4.compress_block(data, store_size=False))
    return zstandard.ZstdCompressor(level=1).compress(data)


def _decode(codec: str, data: bytes, capacity: int) -> bytes | None:
    """Return None if the data is damaged, or does not fit."""
    try:
        if codec == "LZ4":
            room = bytearray(capacity)
            return bytes(room[: cramjam.lz4.decompress_block_into(data, room, output_len=capacity)])
        if data[:4] == zstandard.FRAME_HEADER and len(data) > 4:
            data = data[:4] + bytes([data[4] & ~4]) + data[5:]  # clears the flag for a checksum
        decoder = zstandard.ZstdDecompressor().decompressobj()
        decoded = decoder.decompress(data)
        return decoded if decoder.eof and len(decoded) <= capacity else None
    except (cramjam.DecompressionError, zstandard.ZstdError):
        return None


def _aligned(address: int, alignment: int) -> int:
    if address % alignment:
        raise ValueError(f"{address:#x} is not aligned to {alignment} bytes")
    return address


def _rows(memory: DeviceMemory, count: int, *tables: int) -> list[list[int]]:
    if not count:
        raise ValueError("there are no chunks")
    return np.column_stack([memory.read(table, count, np.uint64) for table in tables]).tolist()


class _Nvcomp:
    """Has the functions of the library that `ctypes` would load."""

    def __init__(self, runtime: Runtime, real: ctypes.CDLL) -> None:
        self._runtime, self._real = runtime, real
        self._functions: dict[str, Any] = {
            "CRC32GetHeuristicConf": self._configure_crc32,
            "CRC32Async": self._crc32,
            "ZstdCompressGetTempSize": self._zstd_compress_scratch,
        }
        for codec in ("LZ4", "Zstd"):
            self._functions[f"{codec}CompressAsync"] = partial(self._compress, codec)
            self._functions[f"{codec}DecompressAsync"] = partial(self._decompress, codec)

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        if function := self._functions.get(name.removeprefix("nvcompBatched")):
            return lambda *arguments: function(*(getattr(each, "value", each) or 0 for each in arguments))
        return real if name.endswith(("GetTempSize", "ChunkSize", "Alignments")) else refusal(f"nvCOMP's {name}")

    def _alignments(self, call: str, options: Any) -> list[int]:
        """Return those of each input, of each output and of the scratch."""
        found = (ctypes.c_size_t * 3)()
        getattr(self._real, f"nvcompBatched{call}GetRequiredAlignments")(options, found)
        return list(found)

    def _max_output_bytes(self, codec: str, size: int, options: Any) -> tuple[int, int]:
        """Return a status too."""
        found, ask = ctypes.c_size_t(), getattr(self._real, f"nvcompBatched{codec}CompressGetMaxOutputChunkSize")
        status = ask(ctypes.c_size_t(size), options, ctypes.byref(found))
        return found.value, status

    def _zstd_compress_scratch(self, count: int, largest: int, options: Any, found: Any, total: int, _: int) -> int:
        ctypes.cast(found, ctypes.POINTER(ctypes.c_size_t))[0] = int(total * _ZSTD_COMPRESS_SCRATCH_FACTOR)
        return self._max_output_bytes("Zstd", largest, options)[1]

    def _check_scratch(self, call: str, options: Any, given: int, largest: int, sizes: list[int]) -> None:
        needed, size = ctypes.c_size_t(), ctypes.c_size_t
        ask = getattr(self, f"nvcompBatched{call}GetTempSize")
        ask(size(len(sizes)), size(largest), options, ctypes.byref(needed), size(sum(sizes)), None)
        if given < needed.value:
            raise ValueError(f"it needs {needed.value} bytes of scratch, and has {given}")

    def _decompress(self, codec: str, *arguments: Any) -> int:
        sources, sizes, capacities, written, count, scratch, scratch_bytes, targets, options, statuses, stream = arguments
        call = f"{codec}Decompress"
        of_source, of_target, of_scratch = self._alignments(call, options)

        def run(memory: DeviceMemory) -> None:
            memory.write(_aligned(scratch, of_scratch), scratch_bytes)[:] = _POISON
            lengths = []
            for source, size, target, capacity in _rows(memory, count, sources, sizes, targets, capacities):
                data = memory.read(_aligned(source, of_source), size).tobytes()
                if not data or (decoded := _decode(codec, data, capacity)) is None:
                    raise ValueError(f"chunk {len(lengths)} is damaged input: {size} bytes for {capacity}")
                memory.write(_aligned(target, of_target), capacity)[: len(decoded)] = np.frombuffer(decoded, np.uint8)
                lengths.append(len(decoded))
            self._check_scratch(call, options, scratch_bytes, max(lengths), lengths)
            memory.write(written, count, np.uint64)[:], memory.write(statuses, count, np.int32)[:] = lengths, 0

        self._runtime.enqueue(f"nvcomp{call}", run, stream)
        return 0

    def _compress(self, codec: str, *arguments: Any) -> int:
        sources, sizes, largest, count, scratch, scratch_bytes, targets, written, options, statuses, stream = arguments
        call = f"{codec}Compress"
        of_source, of_target, of_scratch = self._alignments(call, options)

        def run(memory: DeviceMemory) -> None:
            rows, lengths = _rows(memory, count, sources, sizes, targets), []
            self._check_scratch(call, options, scratch_bytes, largest, [size for _, size, _ in rows])
            memory.write(_aligned(scratch, of_scratch), scratch_bytes)[:] = _POISON
            for source, size, target in rows:
                if size > largest:
                    raise ValueError(f"a chunk of {size} bytes is over the stated {largest}")
                encoded = encode(codec, memory.read(_aligned(source, of_source), size).tobytes())
                room = memory.write(_aligned(target, of_target), self._max_output_bytes(codec, size, options)[0])
                room[:] = _POISON  # the encoder may use all of it
                room[: len(encoded)] = np.frombuffer(encoded, np.uint8)
                lengths.append(len(encoded))
            memory.write(written, count, np.uint64)[:], memory.write(statuses, count, np.int32)[:] = lengths, 0

        if not (status := self._max_output_bytes(codec, largest, options)[1]):
            self._runtime.enqueue(f"nvcomp{call}", run, stream)
        return status

    def _configure_crc32(self, sizes: int, count: int, configuration: Any, largest: int, stream: int) -> int:
        if not sizes and not largest:
            raise ValueError("nvCOMP's CRC32 is asked to find the largest chunk, without the sizes")
        ctypes.cast(configuration, ctypes.POINTER(ctypes.c_int32))[1] = _BYTES_PER_READ
        return 0

    def _crc32(self, *arguments: Any) -> int:
        sources, sizes, count, found, options, segment_kind, statuses, stream = arguments
        options = CrcOptions.from_buffer_copy(options)
        if (options.poly, options.kernel_conf[1], segment_kind) != (_CRC32C_POLYNOMIAL, _BYTES_PER_READ, 0):
            refusal("nvCOMP's CRC32, other than a configured CRC32C of whole chunks,")()

        def run(memory: DeviceMemory) -> None:
            chunks = (memory.read(source, size).tobytes() for source, size in _rows(memory, count, sources, sizes))
            memory.write(found, count, np.uint32)[:] = list(map(crc32.iscsi, chunks))
            memory.write(statuses, count if statuses else 0, np.int32)[:] = 0

        self._runtime.enqueue("nvcompCRC32", run, stream)
        return 0
