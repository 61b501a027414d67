"""The calls that only Linux has. Each says when it cannot be made, and the caller then keeps to POSIX."""

import ctypes
import errno
import functools
import os
import signal
import sys
from collections.abc import Callable

import numpy as np

from zarr_gpu.tables import Table
from zarr_gpu.threads import PerProcess

# All processes share 65,536 slots by default (fs.aio-max-nr), and each busy thread takes this many.
BATCH_ROWS = 256

_SYSCALLS = {
    "x86_64": {"io_setup": 206, "io_destroy": 207, "io_getevents": 208, "io_submit": 209},
    "aarch64": {"io_setup": 0, "io_destroy": 1, "io_getevents": 4, "io_submit": 2},
}
_numbers = _SYSCALLS.get(os.uname().machine) if sys.platform == "linux" and sys.maxsize > 1 << 32 else None

# The 64-bit words of linux/aio_abi.h. The opcode is the low end of its word, and the descriptor the upper half.
_IOCB_WORDS, _DATA, _DESCRIPTOR, _BUFFER, _SIZE, _START = 8, 0, 2, 3, 4, 5
_EVENT_WORDS, _RESULT = 4, 2
PREAD, PWRITE = 0, 1


@functools.cache
def _syscall(may_block: bool) -> Callable[..., int]:
    """Bind libc's `syscall`. A call that cannot block keeps the GIL, which takes long to get back."""
    function = (ctypes.CDLL if may_block else ctypes.PyDLL)(None, use_errno=True).syscall
    function.argtypes = [ctypes.c_long] * 6
    function.restype = ctypes.c_long
    return function


def _call(name: str, a: int, b: int = 0, c: int = 0, d: int = 0, may_block: bool = True) -> int:
    return _syscall(may_block)(_numbers[name], a, b, c, d, 0) if _numbers else -1


class _Queue:
    """A kernel context with its tables, used by one thread at a time."""

    def __init__(self, context: int) -> None:
        self.context = context
        self._blocks = np.zeros((BATCH_ROWS, _IOCB_WORDS), np.int64)
        self._blocks[:, _DATA] = np.arange(BATCH_ROWS)
        self._pointers = self._blocks.ctypes.data + self._blocks.strides[0] * np.arange(BATCH_ROWS)
        self._events = np.zeros((BATCH_ROWS, _EVENT_WORDS), np.int64)

    def submit(self, opcode: int, descriptors: Table, starts: Table, sizes: Table, addresses: Table) -> Table:
        blocks = self._blocks[: len(sizes)]
        blocks[:, _DESCRIPTOR], blocks[:, _BUFFER] = descriptors << 32 | opcode, addresses
        blocks[:, _SIZE], blocks[:, _START] = sizes, starts
        waiting = _call("io_submit", self.context, len(sizes), self._pointers.ctypes.data)
        done, may_block = np.zeros(len(sizes), np.int64), False  # what goes through the page cache is done already
        while waiting > 0:
            count = _call(
                "io_getevents", self.context, waiting * may_block, waiting, self._events.ctypes.data, may_block
            )
            may_block = True
            if count >= 0:
                done[self._events[:count, _DATA]] = self._events[:count, _RESULT]
                waiting -= count
            elif (number := ctypes.get_errno()) != errno.EINTR:
                raise OSError(number, os.strerror(number))
        return np.maximum(done, 0)


# Destroying a context takes tens of milliseconds, so they are kept. A forked child has none.
_idle = PerProcess(list[_Queue])


def _take_queue() -> _Queue | None:
    try:
        return _idle().pop()
    except IndexError:
        context = ctypes.c_long(0)
        return _Queue(context.value) if _call("io_setup", BATCH_ROWS, ctypes.addressof(context)) == 0 else None


def submit_batch(opcode: int, descriptors: Table, starts: Table, sizes: Table, addresses: Table) -> Table:
    """Tries up to `BATCH_ROWS` reads or writes in one call, free of the GIL. Returns the bytes that each moved.

    One that fails gets 0, as do all where the kernel or a sandbox refuses.
    """
    queue = _take_queue()
    if queue is None:
        return np.zeros(len(sizes), np.int64)
    try:
        done = queue.submit(opcode, descriptors, starts, sizes, addresses)
    except BaseException:
        _call("io_destroy", queue.context)  # waits, so nothing writes to the buffer later
        raise
    _idle().append(queue)
    return done


@functools.cache
def _can_name_files() -> bool:
    return hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")


def open_unnamed(folder: str) -> int | None:
    """Open a file that vanishes with its process unless it is given a name. None where there is no such thing."""
    if not _can_name_files():
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            return None
        raise


def link_unnamed(descriptor: int, path: str) -> None:
    # A folder descriptor, which the absolute path overrides, makes Python call linkat and follow the link.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def is_in_memory(descriptor: int, position: int) -> bool | None:
    """Whether this byte is in the page cache. None where that cannot be told, as on most network file systems."""
    if not hasattr(os, "RWF_NOWAIT"):
        return None
    try:
        os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT)
    except OSError as error:
        return False if error.errno == errno.EAGAIN else None
    return True


def is_open_elsewhere(descriptor: int) -> bool:
    """Whether anything else has the file open, which is when a lease is refused. False where that cannot be told."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # Opening a leased file signals the holder; unlike SIGIO, this signal is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
