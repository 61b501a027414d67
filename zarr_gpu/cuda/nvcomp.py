"""nvCOMP 6's batched C API. Tables of addresses and sizes are u64 arrays on the device, passed by address.

Its decoders are not safe on damaged input: give them only streams that a kernel of ours has found valid.
"""

import ctypes
from functools import cache
from typing import Any, Literal, TypeAlias

from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.errors import DeviceError

Codec: TypeAlias = Literal["Zstd", "LZ4"]

_size, _pointer = ctypes.c_size_t, ctypes.c_void_p


class Options(ctypes.Structure):
    """Every nvcompBatched*Opts_t of a codec is 64 bytes, passed by value."""

    _fields_ = [("backend", ctypes.c_int32), ("rest", ctypes.c_int32 * 15)]


class CrcOptions(ctypes.Structure):
    _fields_ = [
        ("poly", ctypes.c_uint32),
        ("init", ctypes.c_uint32),
        ("ref_in", ctypes.c_bool),
        ("ref_out", ctypes.c_bool),
        ("xorout", ctypes.c_uint32),
        ("reserved_spec", ctypes.c_char * 16),
        ("kernel_conf", ctypes.c_int32 * 8),
        ("reserved", ctypes.c_char * 64),
    ]


# The default back end may pick Blackwell's hardware engine, which has other limits and alignments.
CUDA_BACKEND = 2
_OPTIONS = Options(CUDA_BACKEND)
_ONLY_SEGMENT = 0


@cache
def _library() -> Any:
    from nvidia.libnvcomp import load_library

    library = load_library()
    if library is None or not hasattr(library, "nvcompBatchedZstdDecompressGetTempSize"):
        raise DeviceError("nvCOMP 6 did not load; install the cuda12 or cuda13 extra")
    return library


def _enqueue(work: Workspace, name: str, *arguments: Any) -> None:
    with work.gpu.activate():
        if status := getattr(_library(), f"nvcompBatched{name}")(*arguments, _pointer(work.stream.ptr)):
            raise DeviceError(f"nvcompBatched{name} failed with status {status}")


def _at(address: int) -> ctypes.c_void_p:
    return _pointer(int(address))


def temp_bytes(work: Workspace, codec: Codec, count: int, largest: int, total: int) -> int:
    """The scratch for `count` chunks whose decoded sizes are at most `largest` and sum to at most `total`."""
    found = _size()
    arguments = _size(count), _size(largest), _OPTIONS, ctypes.byref(found), _size(total)
    _enqueue(work, f"{codec}DecompressGetTempSize", *arguments)
    return found.value


def decompress(
    work: Workspace,
    codec: Codec,
    count: int,
    sources: int,
    source_sizes: int,
    targets: int,
    capacities: int,
    largest: int,
    total: int,
) -> tuple[int, int]:
    """Queue the decoding. Returns the tables of bytes written (u64) and of statuses (i32, 0 for success).

    Always compare the bytes written: of several zstd frames only the first is decoded, with status 0.
    """
    written, statuses = work.allocate(8 * count), work.allocate(4 * count)
    if count:
        room = temp_bytes(work, codec, count, largest, total)
        inputs = _at(sources), _at(source_sizes), _at(capacities), _at(written), _size(count)
        outputs = _at(work.allocate(room)), _size(room), _at(targets), _OPTIONS, _at(statuses)
        _enqueue(work, f"{codec}DecompressAsync", *inputs, *outputs)
    return written, statuses


def crc32c(work: Workspace, count: int, sources: int, source_sizes: int, largest: int) -> int:
    """Queue the checksums, and return the address of their u32s. Chunks may be empty, and sit at any address."""
    found = work.allocate(4 * count)
    if count:
        options = CrcOptions(0x1EDC6F41, 0xFFFFFFFF, True, True, 0xFFFFFFFF)
        tuning = ctypes.byref(options, CrcOptions.kernel_conf.offset)
        # A largest size of 0 would ask nvCOMP to work it out on the device.
        _enqueue(work, "CRC32GetHeuristicConf", None, _size(count), tuning, _size(max(largest, 1)))
        inputs = _at(sources), _at(source_sizes), _size(count)
        _enqueue(work, "CRC32Async", *inputs, _at(found), options, _ONLY_SEGMENT, None)
    return found
