"""Locks that order the writers of a file or a folder, across threads and processes, and leave nothing on disk.

A writer locks the file that it is about to replace: by `flock`, or else by an open file description lock of `fcntl`.
That alone loses updates, since a waiter wakes up holding a file that has lost its name. So the holder checks that the
name still leads to its file, whose inode cannot be reused while it is open, and otherwise starts again.

Where a file system has neither kind of lock, only this process's threads are ordered.
"""

import errno
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from zarr_gpu.stores.base import HIDDEN_SUFFIX
from zarr_gpu.stores.lease import is_own
from zarr_gpu.stores.local import mounts
from zarr_gpu.stores.writers import NoLocksError, key_lock

try:
    import fcntl
except ImportError:  # such a system counts as one without locks
    fcntl = None  # type: ignore[assignment]

#: Set to 1, this promises that no other process writes the same files.
SINGLE_WRITER_VARIABLE = "ZARR_GPU_SINGLE_WRITER"

# Cray DVS passes on the kernel's own ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524)
# struct flock: type, whence, start, length, pid.
_RANGE = struct.Struct("hhqqi4x")
# On SMB a lock keeps readers out of its range, so this one lies past the end of any file.
_LOCKED_BYTE = 1 << 62


class _Descriptors:
    """The descriptors that hold locks. A forked child closes them, or it would keep the locks if its parent died."""

    def __init__(self) -> None:
        self._open: dict[object, int] = {}  # by owner, since numbers are used again
        self._forks_begun = self._forks_ended = 0
        if hasattr(os, "register_at_fork"):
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
        """Release the lock and close the descriptor. This may be called again."""
        if (descriptor := self._open.get(owner)) is not None:
            try:
                _flock(descriptor, "LOCK_UN")
            finally:
                del self._open[owner]  # no call, after which Ctrl-C could strike
                os.close(descriptor)


lock_descriptors = _Descriptors()


class Held(NamedTuple):
    descriptor: int
    exclusive: bool  # False where another process could change the file meanwhile


def _flock(descriptor: int, operation: str, wait: bool = True) -> bool:
    """Return False if the file system has no such locks."""
    if fcntl is None:
        return False
    try:
        fcntl.flock(descriptor, getattr(fcntl, operation) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _lock_byte(descriptor: int, command: str, kind: str, position: int) -> int | None:
    """Call `fcntl` on one byte, and return the kind of lock that it answers with. None if there are no such locks.

    Process locks would not do, since a reader that closes the same file releases them.
    """
    if not hasattr(fcntl, command):
        return None
    try:
        request = _RANGE.pack(getattr(fcntl, kind), os.SEEK_SET, position, 1, 0)
        return int(_RANGE.unpack(fcntl.fcntl(descriptor, getattr(fcntl, command), request))[0])
    except OSError as error:
        if error.errno == errno.EACCES and command == "F_OFD_SETLK":  # POSIX allows this for a lock that is taken
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        if error.errno not in _NO_LOCKS:
            raise
        return None


def _acquire(owner: object, path: str, wait: bool) -> Held | None:
    uses_flock = mounts.kind_at(path) != "smb" or os.path.isdir(path)  # there it would keep readers out of a file
    flags = os.O_RDONLY if uses_flock else os.O_RDWR  # replacing a file takes no right to write to it
    while True:
        try:
            descriptor = lock_descriptors.open(owner, path, flags)
        except FileNotFoundError:
            return None
        except (PermissionError, IsADirectoryError):
            if uses_flock or flags == os.O_RDONLY:
                raise
            flags = os.O_RDONLY
            continue
        try:
            if not uses_flock:
                # Without the right to write, a shared lock still keeps a replacement from crossing an update.
                kind = "F_WRLCK" if flags == os.O_RDWR else "F_RDLCK"
                answer = _lock_byte(descriptor, "F_OFD_SETLKW" if wait else "F_OFD_SETLK", kind, _LOCKED_BYTE)
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return Held(descriptor, answer is not None and flags == os.O_RDWR)
            elif not _flock(descriptor, "LOCK_EX", wait):
                uses_flock, flags = False, os.O_RDWR
            elif os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return Held(descriptor, True)
        except OSError as error:
            if error.errno == errno.EBADF and uses_flock and flags == os.O_RDONLY:
                flags = os.O_RDWR  # NFS locks only what is open for writing
            elif error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        lock_descriptors.close(owner)


def is_only_writer(path: str) -> bool:
    """Whether this process needs no lock for a file: the user says so, or it is building the node out of sight."""
    if os.environ.get(SINGLE_WRITER_VARIABLE, "").lower() in ("1", "true", "yes"):
        return True
    return any(is_own(rest.partition("/")[0]) for rest in path.split(f"{HIDDEN_SUFFIX}/")[1:])


def no_locks_error(path: str) -> NoLocksError:
    error = NoLocksError(
        f"{path}: changing part of a file needs locks, and this file system gives none. Mount it with flock support "
        f"or, if no other process writes there at the same time, set {SINGLE_WRITER_VARIABLE}=1 in the environment"
    )
    error.errno = errno.ENOLCK
    return error


@contextmanager
def locked(path: str, wait: bool = True) -> Iterator[Held | None]:
    """Hold the file that is now at `path`, until it is replaced or the context ends. Yield None if there is no file.

    Without `wait`, a lock that another process holds raises `BlockingIOError`.
    """
    owner = object()
    try:
        if (held := _acquire(owner, path, wait)) is None or held.exclusive:
            yield held
            return
        lock_descriptors.close(owner)
        with key_lock((locked, os.path.realpath(path))):
            held = _acquire(owner, path, wait)
            yield held and Held(held.descriptor, held.exclusive or is_only_writer(path))
    finally:
        try:
            lock_descriptors.close(owner)
        finally:
            lock_descriptors.close(owner)  # Ctrl-C may have cut the first short


class FolderFlags:
    """Shared locks on single bytes of a folder, by which a process shows others what it is doing there.

    Setting one never waits, needs no right to write, and has nothing to do with `flock`, which a script may hold on
    the same folder. They have no effect where the folder is absent or unreadable, or the system has no such locks.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._descriptor = folder, -1

    def open(self) -> None:
        if hasattr(fcntl, "F_OFD_SETLK"):
            with suppress(OSError):
                self._descriptor = lock_descriptors.open(self, self._folder, os.O_RDONLY | os.O_DIRECTORY)

    def set(self, position: int) -> None:
        self._call("F_OFD_SETLK", "F_RDLCK", position)

    def is_set_by_another(self, position: int) -> bool:
        answer = self._call("F_OFD_GETLK", "F_WRLCK", position)
        return answer is not None and answer != fcntl.F_UNLCK

    def _call(self, command: str, kind: str, position: int) -> int | None:
        if self._descriptor >= 0:
            with suppress(OSError):
                return _lock_byte(self._descriptor, command, kind, position)
        return None

    def close(self) -> None:
        lock_descriptors.close(self)
