"""A strict stand-in for the part of kvikio that the library uses.

Like the real one it opens files by path, waits for no stream, and reports every failure as `RuntimeError`.
"""

import ctypes
import os
from collections import Counter

from tests.emulator.memory import device_block
from tests.emulator.state import machine
from tests.emulator.streams import get_device

# cuFile may move less than it was asked to; the stand-in always stops here.
LONGEST_CALL_BYTES = 50_000
_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "w+": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
}

#: "opened", "closed", "read" and "written" (bytes).
counts = Counter()


class CuFile:
    def __init__(self, file, flags="r"):
        with machine:
            self._descriptor = _system_call(os.open, file, _FLAGS[flags], 0o644)
            counts["opened"] += 1

    def close(self):
        with machine:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                os.close(descriptor)
                counts["closed"] += 1

    def raw_read(self, buf, size=None, file_offset=0, dev_offset=0):
        with machine:
            memory = self._memory(buf, size, dev_offset)
            count = _system_call(os.preadv, self._descriptor, [memory], file_offset)
            counts["read"] += count
            return count

    def raw_write(self, buf, size=None, file_offset=0, dev_offset=0):
        with machine:
            memory = self._memory(buf, size, dev_offset)
            count = _system_call(os.pwrite, self._descriptor, memory, file_offset)
            counts["written"] += count
            return count

    def _memory(self, buf, size, dev_offset):
        if not hasattr(buf, "__cuda_array_interface__"):
            raise ValueError("Non-CUDA buffers not supported")
        interface = buf.__cuda_array_interface__
        (address, _), (nbytes,) = interface["data"], interface["shape"]
        size = nbytes if size is None else size
        if interface["typestr"] != "|u1" or interface.get("strides") or not 0 < size <= nbytes:
            machine.fault(f"kvikio: {size} bytes of {interface}")
        if self._descriptor is None:
            machine.fault("kvikio: the file has been closed")
        if not machine.thread.has_context:
            machine.fault("kvikio: the thread has no CUDA context")
        block = device_block(address + dev_offset, size, get_device(), "kvikio")
        if block.queue.finished < block.queue.given:
            machine.fault("kvikio: the stream that the memory belongs to has work that was not waited for")
        return (ctypes.c_char * min(size, LONGEST_CALL_BYTES)).from_address(address + dev_offset)


def _system_call(function, *arguments):
    try:
        return function(*arguments)
    except OSError as error:
        raise RuntimeError(f"POSIX error on {function.__name__}: {error.strerror}") from None
