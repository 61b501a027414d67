"""Marks on a folder, which the other processes of a Linux machine see, and which end with their process.

A mark is a shared lock on one byte, held by an open file description. Setting it never waits, it needs no right to
write, and it has nothing to do with `flock`, which a script may hold on the same folder.
"""

import fcntl
import os
import struct
from contextlib import suppress

from zarr_gpu.stores.local.locks import lock_descriptors

# struct flock: type, whence, start, length, pid.
_LOCK = struct.Struct("hhqqi4x")


class FolderMarks:
    """Has no effect where the folder is absent or unreadable, or the system has no such locks."""

    def __init__(self, folder: str) -> None:
        self._folder, self._descriptor = folder, -1

    def open(self) -> None:
        if hasattr(fcntl, "F_OFD_SETLK"):
            with suppress(OSError):
                self._descriptor = lock_descriptors.open(self, self._folder, os.O_RDONLY | os.O_DIRECTORY)

    def set(self, mark: int) -> None:
        self._call("F_OFD_SETLK", fcntl.F_RDLCK, mark)

    def is_set_by_another(self, mark: int) -> bool:
        return self._call("F_OFD_GETLK", fcntl.F_WRLCK, mark) != fcntl.F_UNLCK

    def _call(self, command: str, kind: int, mark: int) -> int:
        if self._descriptor >= 0:
            with suppress(OSError):
                answer = fcntl.fcntl(self._descriptor, getattr(fcntl, command), _LOCK.pack(kind, 0, mark, 1, 0))
                return int(_LOCK.unpack(answer)[0])
        return fcntl.F_UNLCK

    def close(self) -> None:
        lock_descriptors.close(self)
