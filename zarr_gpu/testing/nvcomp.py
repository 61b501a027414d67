"""nvCOMP's batched decoders and CRC32C by CPU codecs, since the library ships only as GPU machine code.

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


def replace_nvcomp(runtime: Runtime) -> None:
    stand_in = _Nvcomp(runtime, nvidia.libnvcomp.load_library())
    nvidia.libnvcomp.load_library = lambda: stand_in


def _decode(codec: str, data: bytes, capacity: int) -> bytes | None:
    """Return the decoded bytes, or None if the data is damaged or does not fit."""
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
    """Stands in for the library that `ctypes` would load, with the same functions."""

    def __init__(self, runtime: Runtime, real: ctypes.CDLL) -> None:
        self._runtime, self._real = runtime, real
        self._functions: dict[str, Any] = {
            "CRC32GetHeuristicConf": self._configure_crc32,
            "CRC32Async": self._crc32,
            "LZ4DecompressAsync": partial(self._decompress, "LZ4"),
            "ZstdDecompressAsync": partial(self._decompress, "Zstd"),
        }

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        if function := self._functions.get(name.removeprefix("nvcompBatched")):
            return lambda *arguments: function(*(getattr(each, "value", each) or 0 for each in arguments))
        is_size = name.endswith(("DecompressGetTempSize", "GetRequiredAlignments"))
        return real if is_size else refusal(f"nvCOMP's {name}")

    def _decompress(self, codec: str, *arguments: Any) -> int:
        sources, sizes, capacities, written, count, scratch, room, targets, options, statuses, stream = arguments
        alignments = (ctypes.c_size_t * 3)()
        getattr(self._real, f"nvcompBatched{codec}DecompressGetRequiredAlignments")(options, alignments)
        of_source, of_target, of_scratch = alignments

        def run(memory: DeviceMemory) -> None:
            memory.write(_aligned(scratch, of_scratch), room)[:] = _POISON
            lengths: list[int] = []
            for source, size, target, capacity in _rows(memory, count, sources, sizes, targets, capacities):
                data = memory.read(_aligned(source, of_source), size).tobytes()
                if not data or (decoded := _decode(codec, data, capacity)) is None:
                    raise ValueError(f"chunk {len(lengths)} is damaged input: {size} bytes for {capacity}")
                memory.write(_aligned(target, of_target), capacity)[: len(decoded)] = np.frombuffer(decoded, np.uint8)
                lengths.append(len(decoded))
            if room < (needed := self._scratch_bytes(codec, options, lengths)):
                raise ValueError(f"it needs {needed} bytes of scratch, and has {room}")
            memory.write(written, count, np.uint64)[:], memory.write(statuses, count, np.int32)[:] = lengths, 0

        self._runtime.enqueue(f"nvcomp{codec}Decompress", run, stream)
        return 0

    def _scratch_bytes(self, codec: str, options: Any, lengths: list[int]) -> int:
        found, count, largest, total = map(ctypes.c_size_t, (0, len(lengths), max(lengths), sum(lengths)))
        ask = getattr(self._real, f"nvcompBatched{codec}DecompressGetTempSize")
        if status := ask(count, largest, options, ctypes.byref(found), total, None):
            raise ValueError(f"nvCOMP does not give the size of its scratch: status {status}")
        return found.value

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
