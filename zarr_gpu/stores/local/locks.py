"""Locks that order the writers of a file or a folder, across threads and processes, and leave nothing on disk."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

# The lock is `flock`, which belongs to the open file description, on the file that is about to be replaced.
# That alone loses updates, since a waiter wakes up holding a file that has lost its name. So the holder checks
# that the name still leads to its file, whose inode cannot be reused while it is open, and otherwise starts again.

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class _Descriptors:
    """A forked child shares its parent's locks, and would keep them if the parent died; so it closes these."""

    def __init__(self) -> None:
        self._open: dict[object, int] = {}  # by owner, since numbers are used again
        self._forks_begun = self._forks_ended = 0
        os.register_at_fork(before=self._begin_fork, after_in_parent=self._end_fork, after_in_child=self._in_child)

    def _begin_fork(self) -> None:
        self._forks_begun += 1

    def _end_fork(self) -> None:
        self._forks_ended += 1

    def _in_child(self) -> None:
        self._forks_ended = self._forks_begun
        while self._open:
            os.close(self._open.popitem()[1])

    def open(self, owner: object, path: str, flags: int) -> int:
        while True:
            ended = self._forks_ended
            # In one call, since Ctrl-C strikes as a call returns, and the descriptor would be lost.
            self._open.update(zip([owner], map(os.open, [path], [flags | os.O_NONBLOCK]), strict=True))
            if self._forks_begun == ended:
                return self._open[owner]
            self.close(owner)  # a child may have got it before it was listed

    def close(self, owner: object) -> None:
        """May be called again."""
        if (descriptor := self._open.get(owner)) is not None:
            try:
                _flock(descriptor, fcntl.LOCK_UN)
            finally:
                del self._open[owner]  # no call, after which Ctrl-C could strike
                os.close(descriptor)


lock_descriptors = _Descriptors()


class Held(NamedTuple):
    descriptor: int
    exclusive: bool  # False on a file system that has no locks


def _flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _acquire(owner: object, path: str, wait: bool) -> Held | None:
    flags = os.O_RDONLY  # replacing a file takes no right to write to it
    while True:
        try:
            descriptor = lock_descriptors.open(owner, path, flags)
        except FileNotFoundError:
            return None
        try:
            exclusive = _flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return Held(descriptor, exclusive)
        except OSError as error:
            if error.errno == errno.EBADF and flags == os.O_RDONLY:
                flags = os.O_RDWR  # NFS locks only what is open for writing
            elif error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        lock_descriptors.close(owner)


@contextmanager
def locked(path: str, wait: bool = True) -> Iterator[Held | None]:
    """Holds the file now at `path` until it is replaced or the context ends; None if there is no file.

    Without `wait`, a lock that is taken raises `BlockingIOError`.
    """
    owner = object()
    try:
        yield _acquire(owner, path, wait)
    finally:
        try:
            lock_descriptors.close(owner)
        finally:
            lock_descriptors.close(owner)  # Ctrl-C may have cut the first short


# A mark is a shared lock on one byte, held by an open file description. Setting it never waits, it needs no right to
# write, and it has nothing to do with `flock`, which a script may hold on the same folder.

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
