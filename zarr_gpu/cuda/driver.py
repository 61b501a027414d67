"""Asks the NVIDIA driver about itself, which works where CuPy is missing or broken."""

import ctypes
from typing import Any, NamedTuple

from zarr_gpu.cuda.startup import DRIVER

# CUdevice_attribute
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]


class Driver(NamedTuple):
    cuda_version: tuple[int, int]  # the newest that it runs
    cards: list[Card]
    error: str | None  # why it did not start


def _load() -> Any:
    return ctypes.CDLL(DRIVER)


def ask_driver() -> Driver | None:
    """None if there is none. Starts CUDA in this process."""
    try:
        library = _load()
    except OSError:
        return None
    version = _integer(library.cuDriverGetVersion)
    cuda_version = version // 1000, version % 1000 // 10
    if status := library.cuInit(0):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.pointer(text))
        return Driver(cuda_version, [], (text.value or b"error %d" % status).decode())
    devices = [_integer(library.cuDeviceGet, number) for number in range(_integer(library.cuDeviceGetCount))]
    return Driver(cuda_version, [_card(library, device) for device in devices], None)


def _integer(function: Any, *arguments: int) -> int:
    """0 if the call fails."""
    result = ctypes.c_int()
    function(ctypes.pointer(result), *arguments)
    return result.value


def _card(library: Any, device: int) -> Card:
    name = ctypes.create_string_buffer(256)
    library.cuDeviceGetName(name, len(name), device)
    major, minor = (
        _integer(library.cuDeviceGetAttribute, part, device) for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    return Card(name.value.decode(), (major, minor))
