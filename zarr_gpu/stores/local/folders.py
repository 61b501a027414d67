"""Giving a whole folder the name of another."""

import ctypes
import errno
import functools
import os
import shutil
from collections.abc import Callable
from contextlib import suppress

# From linux/fcntl.h and linux/fs.h.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def can_be_renamed(path: str) -> bool:
    """As far as can be told beforehand. Not the working directory, which would leave the process behind."""
    if not os.path.lexists(path):
        return True
    with suppress(FileNotFoundError):
        if f"{os.getcwd()}/".startswith(f"{os.path.realpath(path)}/") and not os.path.islink(path):
            return False
    return os.access(os.path.dirname(path), os.W_OK) and not os.path.ismount(path)


def take_permissions(folder: str, model: str) -> None:
    """As far as this user and file system allow. Files that are made in it then get the same group and lists."""
    with suppress(OSError):
        os.chown(folder, -1, os.stat(model).st_gid)
    with suppress(OSError):
        shutil.copystat(model, folder)


@functools.cache
def _renameat2() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)


def exchange(first: str, second: str) -> bool:
    """Swaps two names in one step. False where the system cannot, as on NFS."""
    if (rename := _renameat2()) is None:
        return False
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(number, os.strerror(number))


def remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True


def prune(folder: str, keep: Callable[[str], bool]) -> None:
    """Removes the folders below it that hold no file, but for those whose path from there is to be kept."""
    for parent, names, _ in os.walk(folder, topdown=False):
        for path in (f"{parent}/{name}" for name in names):
            if not keep(path[len(folder) :]):
                remove_if_empty(path)
