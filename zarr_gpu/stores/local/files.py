"""Opening stored files, telling their versions apart, and reading from them."""

import errno
import os
import resource
import stat
import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from zarr_gpu.errors import AccessDeniedError, StoreError
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.stores.base import check_size
from zarr_gpu.stores.local import linux
from zarr_gpu.tables import Bytes, Table, expand, offsets_of, rows_where, run_starts
from zarr_gpu.threads import core_count, parallel_map

# Long reads are cut to this, so that all cores copy from the page cache.
PIECE_BYTES = 2 * MiB
# Each call ends with a wait for the GIL, so a large table gives each thread few, of up to this much.
_LONGEST_CALL_BYTES = 16 * MiB
# Threads that make reads shorter than this one by one spend their time waiting for the GIL.
SHORT_READ_BYTES = 128 * KiB
# Less than this does not repay a thread.
_SHORTEST_CALL_BYTES = 512 * KiB
# A thread that reads a table by itself has at most this many files open at once.
FEW_FILES = 32
# Fewer reads than this are quicker one by one than through a table.
FEW_READS = 16
# macOS refuses a read or write of 2 GiB.
MAX_CALL_BYTES = 1 * GiB

_OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # a named pipe would block
# The kernel's file times move in ticks of up to 10 ms; some file systems keep only every second second.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_020_000_000


def failure(path: str, error: OSError) -> StoreError:
    if isinstance(error, StoreError):
        return error
    kind = AccessDeniedError if isinstance(error, PermissionError) else StoreError
    failed = kind(f"{path}: {error.strerror or error}")
    failed.errno = error.errno
    return failed


def descriptor_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def batch_file_count() -> int:
    """How many files to have open at once, for a table that several threads read or write."""
    return min(max(FEW_FILES, descriptor_limit() // 16), 512)


class OpenFile(NamedTuple):
    descriptor: int
    size: int
    modified_ns: int
    version: int
    unsettled_ns: int  # how long other content could still get the same version


def facts_of(descriptor: int) -> tuple[int, int, int, int]:
    """Give the fields of a descriptor's `OpenFile`, but for the descriptor itself."""
    now = time.time_ns()
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, "is not a regular file")
    size, modified, changed = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    version = hash((status.st_dev, status.st_ino, size, modified, changed)) or 1
    return size, modified, version, _unsettled_ns(changed, now)


def _unsettled_ns(changed: int, now: int) -> int:
    tick = _TICK_NS if changed % 10_000_000 else _COARSE_TICK_NS
    return 0 if changed + tick <= now else min(tick, changed + tick - now)


def stamp(path: str) -> tuple[int, int, int] | None:
    """Give a value that changes with the file. None if it cannot be seen, or could still change without a sign."""
    now = time.time_ns()
    try:
        status = os.stat(path)
    except OSError:
        return None
    return None if _unsettled_ns(status.st_ctime_ns, now) else (status.st_ino, status.st_size, status.st_ctime_ns)


def describe(descriptor: int) -> OpenFile:
    return OpenFile(descriptor, *facts_of(descriptor))


def open_descriptor(path: str) -> int | None:
    """Open a file for reading.

    None if nothing has the name, not even a link to nothing. `absent_folder_of` checks the way there.
    """
    try:
        return os.open(path, _OPEN_FLAGS | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENOENT:
            return None
        if error.errno != errno.ELOOP:
            raise
    check_link(path)
    return os.open(path, _OPEN_FLAGS)


def open_file(path: str) -> OpenFile | None:
    if (descriptor := open_descriptor(path)) is None:
        return None
    try:
        return describe(descriptor)
    except BaseException:
        os.close(descriptor)
        raise


def check_link(path: str) -> None:
    if not os.path.exists(path) and os.path.islink(path):
        raise OSError(errno.ENOENT, f"{path} is a link to nothing")


def absent_folder_of(path: str, root: str, known_folders: set[str]) -> str | None:
    """Find the outermost absent folder above a file that was not found, with its slash.

    Raises if a link to nothing is the cause. `root`, unless empty, has to exist. `known_folders` remembers the folders
    that do.
    """
    absent, folder = None, path.rpartition("/")[0]
    while folder and folder not in known_folders:
        try:
            is_link = stat.S_ISLNK(os.lstat(folder).st_mode)
        except FileNotFoundError:
            if folder == root:
                raise OSError(errno.ENOENT, "the store's folder is gone") from None
            absent, folder = f"{folder}/", folder.rpartition("/")[0]
            continue
        if is_link:
            check_link(folder)
        known_folders.add(folder)
    return absent


def read_into(descriptor: int, start: int, target: Bytes | memoryview) -> None:
    done = 0
    while done < len(target):
        count = os.preadv(descriptor, [target[done : done + MAX_CALL_BYTES]], start + done)
        if not count:
            raise OSError(errno.EIO, "the file was cut short while it was read")
        done += count


def read_whole(descriptor: int, key: str, limit_bytes: int) -> bytes:
    size = facts_of(descriptor)[0]
    check_size(key, size, limit_bytes)
    data = os.pread(descriptor, min(size, MAX_CALL_BYTES), 0)
    if len(data) < size:
        rest = np.empty(size - len(data), np.uint8)
        read_into(descriptor, len(data), rest)
        data += rest.data
    return data


class TableReadError(Exception):
    """One read of a table has failed. `args` are the descriptor and its `OSError`."""


def read_table(descriptors: Table, starts: Table, sizes: Table, offsets: Table, buffer: Bytes, threads: int) -> None:
    """Makes every read, each to its offset in `buffer`."""
    if not buffer.flags.writeable:
        raise ValueError("the buffer must be contiguous and writable")

    def read(descriptor: int, start: int, target: memoryview) -> None:
        try:
            read_into(descriptor, start, target)
        except OSError as error:
            raise TableReadError(descriptor, error) from None

    transfer_table(linux.PREAD, read, descriptors, starts, sizes, offsets, buffer, threads)


def transfer_table(
    opcode: int,
    transfer_one: Callable[[int, int, memoryview], object],
    descriptors: Table,
    starts: Table,
    sizes: Table,
    offsets: Table,
    buffer: Bytes,
    threads: int,
) -> None:
    """Reads or writes each range of a file. Concurrent tables are served in order, by one set of threads.

    `transfer_one(descriptor, start, memory)` does what the kernel's batches leave undone, and reports any error.
    """
    if not buffer.flags.c_contiguous:  # the kernel is given bare addresses
        raise ValueError("the buffer must be contiguous and writable")
    if not (total_bytes := int(sizes.sum())):
        return
    call_bytes = min(_LONGEST_CALL_BYTES, max(_SHORTEST_CALL_BYTES, -(-total_bytes // threads)))
    row, piece = expand(-(-sizes // call_bytes))
    skipped = piece * call_bytes
    descriptors, starts, offsets = descriptors[row], starts[row] + skipped, offsets[row] + skipped
    sizes, addresses, memory = np.minimum(sizes[row] - skipped, call_bytes), offsets + buffer.ctypes.data, buffer.data
    firsts = run_starts((offsets_of(sizes) + sizes // 2) // call_bytes, np.arange(len(row)) // linux.BATCH_ROWS)

    def transfer(rows: range) -> None:
        own = slice(rows.start, rows.stop)
        undone: Iterable[tuple[int, int]] = [(rows.start, 0)]
        if len(rows) > 1:
            done = linux.submit_batch(opcode, descriptors[own], starts[own], sizes[own], addresses[own])
            undone = [(rows[at], done.item(at)) for at in rows_where(done < sizes[own]).tolist()]
        for at, done_bytes in undone:
            offset = offsets.item(at)
            rest = memory[offset + done_bytes : offset + sizes.item(at)]
            transfer_one(descriptors.item(at), starts.item(at) + done_bytes, rest)

    batches = [range(*pair) for pair in pairwise([*rows_where(firsts).tolist(), len(row)])]
    # A caller who wants more threads than there are cores expects them to wait for the disk.
    parallel_map(transfer, batches, min(threads, 1 + total_bytes // call_bytes), queued=threads <= core_count())
