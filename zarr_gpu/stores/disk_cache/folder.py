"""Checksummed entries in a folder of bounded size, which processes share.

An entry is a file in one of 256 bins, and a ledger holds the bytes in each bin. Writers hold the ledger's lock and
charge it before they write, so a killed one leaves a count that is too high, until its bin is next counted.
Readers take no lock: what is half written or damaged fails its checksum, and is not there.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import Buffer
from zarr_gpu.stores.local import files
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.stores.local.staging import write_at
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.tables import Bytes

NAME_BYTES = 16
_ENTRY_NAME = re.compile(f"[0-9a-f]{{{2 * NAME_BYTES}}}")
_BINS = 256  # by a name's first byte
_CHECKSUM_BYTES = 4
# What file systems round a file up to.
_PAGE_BYTES = 4 * KiB
# Listing a bin frees this share of it, so that each new entry pays for looking at only a few old ones.
_EVICTED_SHARE = 8
# A hit marks its entry as used no more often than this.
_TOUCH_SECONDS = 60
# The lock's holder may have been suspended. Reads then go on and keep nothing, and wait no more until it is free.
_LOCK_SECONDS = 1.0

#: The ledgers whose lock was last waited for in vain.
_stuck: set[str] = set()


def _checksum(name: bytes, data: Buffer) -> bytes:
    from fastcrc import crc32

    return crc32.iscsi(data, crc32.iscsi(name)).to_bytes(_CHECKSUM_BYTES, "little")


def _cost(file_bytes: int) -> int:
    return max(1, -(-file_bytes // _PAGE_BYTES)) * _PAGE_BYTES


class Folder:
    """Only `prepare` and `clear` raise. The entries lie in a folder of the user's own within `parent`."""

    def __init__(self, parent: str, max_bytes: int) -> None:
        self.path, self._max_bytes = f"{parent}/zarr_gpu-cache-{os.getuid()}", max_bytes

    def prepare(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        status = os.lstat(self.path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise OSError(errno.EPERM, "a cache must be a folder of this user's that no other can open")

    def _path_of(self, name: bytes) -> str:
        return f"{self.path}/{name[0]:02x}/{name.hex()}"

    def get(self, name: bytes, limit_bytes: int) -> Bytes | None:
        try:
            descriptor = os.open(self._path_of(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if status.st_uid != os.getuid() or status.st_size > limit_bytes + _CHECKSUM_BYTES:
                    return None
                stored = np.empty(status.st_size, np.uint8)
                files.read_into(descriptor, 0, stored)
                if time.time() - status.st_mtime > _TOUCH_SECONDS:
                    with suppress(OSError):
                        os.utime(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        data = stored[:-_CHECKSUM_BYTES]
        return data if stored[-_CHECKSUM_BYTES:].tobytes() == _checksum(name, data) else None

    def put(self, entries: Sequence[tuple[bytes, Buffer]]) -> None:
        """Keeps those of the names and their data that it can."""
        sealed = [
            (name, [data, _checksum(name, data)])
            for name, data in entries
            if _cost(len(data) + _CHECKSUM_BYTES) <= self._max_bytes
        ]
        if not sealed:
            return
        with suppress(OSError), self._ledger() as ledger:
            for name, parts in sealed:
                self._write(ledger, name, parts)

    def discard(self, name: bytes) -> None:
        with suppress(OSError), self._ledger() as ledger:
            self._remove(ledger, name)

    def clear(self) -> None:
        with self._ledger() as ledger:
            for number in range(_BINS):
                for _, _, path in self._count(ledger, number):
                    os.unlink(path)
                ledger.set(number, 0)

    def _remove(self, ledger: "_Ledger", name: bytes) -> None:
        with suppress(FileNotFoundError):
            size = os.lstat(path := self._path_of(name)).st_size
            os.unlink(path)
            ledger.add(name[0], -_cost(size))

    def _write(self, ledger: "_Ledger", name: bytes, parts: list[Buffer]) -> None:
        cost, path = _cost(sum(map(len, parts))), self._path_of(name)
        self._remove(ledger, name)
        while ledger.total + cost > self._max_bytes:
            self._evict(ledger, cost)
        ledger.add(name[0], cost)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            write_at(descriptor, parts, 0)
        except OSError:
            os.unlink(path)
            ledger.add(name[0], -cost)
            raise
        finally:
            os.close(descriptor)

    def _evict(self, ledger: "_Ledger", wanted_bytes: int) -> None:
        """Deletes the entries of the fullest bin that were used longest ago, unless its count was only too high."""
        number = int(ledger.bins.argmax())
        entries = sorted(self._count(ledger, number))
        if ledger.total + wanted_bytes > self._max_bytes:
            for _, cost, path in entries[: 1 + len(entries) // _EVICTED_SHARE]:
                os.unlink(path)
                ledger.add(number, -cost)

    def _count(self, ledger: "_Ledger", number: int) -> list[tuple[int, int, str]]:
        """Corrects the ledger, and returns the time of use, cost and path of each entry of a bin."""
        entries = []
        with suppress(FileNotFoundError), os.scandir(f"{self.path}/{number:02x}") as listing:
            for entry in listing:
                if _ENTRY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        entries.append((status.st_mtime_ns, _cost(status.st_size), entry.path))
        ledger.set(number, sum(cost for _, cost, _ in entries))
        return entries

    @contextmanager
    def _ledger(self) -> Iterator["_Ledger"]:
        path = f"{self.path}/ledger"
        with key_lock(path), ExitStack() as stack:
            self.prepare()
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            self._lock(stack, path)
            ledger = _Ledger(descriptor)
            for number in ledger.unknown_bins:
                self._count(ledger, number)
            yield ledger

    def _lock(self, stack: ExitStack, path: str) -> None:
        deadline = time.monotonic() + (0 if path in _stuck else _LOCK_SECONDS)
        while True:
            try:
                held = stack.enter_context(locked(path, wait=False))
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    _stuck.add(path)
                    raise
                time.sleep(0.001)
        _stuck.discard(path)
        if not (held and held.exclusive):
            raise OSError(errno.ENOLCK, "a cache needs a file system with locks")


class _Ledger:
    """Each count is stored beside its complement, so that one that is damaged or not yet written is known as such."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        stored = np.zeros((_BINS, 2), np.int64)
        os.preadv(descriptor, [stored], 0)
        known = (stored[:, 0] == ~stored[:, 1]) & (stored[:, 0] >= 0)
        self.bins = stored[:, 0] * known
        self.unknown_bins: list[int] = np.flatnonzero(~known).tolist()

    @property
    def total(self) -> int:
        return int(self.bins.sum())

    def set(self, number: int, nbytes: int) -> None:
        self.bins[number] = nbytes
        pair = np.array([nbytes, ~nbytes], np.int64)
        write_at(self._descriptor, [pair.view(np.uint8)], number * pair.nbytes)

    def add(self, number: int, nbytes: int) -> None:
        self.set(number, max(0, int(self.bins[number]) + nbytes))
