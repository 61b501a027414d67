"""A file that is written out of sight and then given its name in one step."""

import errno
import fcntl
import os
import sys
from contextlib import suppress

from zarr_gpu.stores.base import Guard, Parts
from zarr_gpu.stores.keys import HIDDEN_SUFFIX
from zarr_gpu.stores.local import linux
from zarr_gpu.stores.local.files import MAX_CALL_BYTES
from zarr_gpu.stores.local.locks import locked

_MAX_PARTS = 1024  # IOV_MAX
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:  # deleted since
        return
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some file systems do not sync folders
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str, changed: set[str]) -> None:
    """Makes `path` and its parents, and adds the folders that gained an entry to `changed`."""
    parent = os.path.dirname(path)
    if not os.path.lexists(parent):
        make_folders(parent, changed)
    with suppress(FileExistsError):
        os.mkdir(path)
    changed.add(parent)


def write_at(descriptor: int, parts: Parts, position: int) -> int:
    """Writes the parts back to back, and returns where they end."""
    views = [memoryview(part).cast("B") for part in parts if len(part)]
    first = 0
    while first < len(views):
        batch = views[first : first + _MAX_PARTS]
        if sum(map(len, batch)) > MAX_CALL_BYTES:
            batch = [batch[0][:MAX_CALL_BYTES]]
        count = os.pwritev(descriptor, batch, position)
        position += count
        while first < len(views) and count >= len(views[first]):
            count -= len(views[first])
            first += 1
        if count:
            views[first] = views[first][count:]
    return position


class StagedFile:
    """Has no name where the system allows that, so that a killed writer leaves nothing."""

    descriptor = -1

    def __del__(self) -> None:
        if self.descriptor >= 0:  # Ctrl-C came before its owner could close it
            os.close(self.descriptor)

    def __init__(self, path: str, changed: set[str]) -> None:
        self.path = path
        self.folder, _, self._name = path.rpartition("/")
        self._temporary: str | None = None
        try:
            self.descriptor = self._create()
        except FileNotFoundError:
            make_folders(self.folder, changed)
            self.descriptor = self._create()

    @property
    def is_unnamed(self) -> bool:
        return self._temporary is None

    def _hidden_path(self, unique: bool) -> str:
        return f"{self.folder}/.{os.urandom(8).hex() if unique else self._name}{HIDDEN_SUFFIX}"

    def _create(self) -> int:
        descriptor = linux.open_unnamed(self.folder)
        if descriptor is None:
            self._temporary = self._hidden_path(unique=True)
            descriptor = os.open(self._temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        return descriptor

    def publish_new(self) -> bool:
        """Takes the name, unless something has it."""
        try:
            if self._temporary is None:
                linux.link_unnamed(self.descriptor, self.path)
            else:
                self._link_temporary(self._temporary)
        except FileExistsError:
            return False
        return True

    def _link_temporary(self, temporary: str) -> None:
        try:
            os.link(temporary, self.path)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            with locked(self.folder):
                if os.path.lexists(self.path):
                    raise FileExistsError from None
                self.publish_over(exclusive=False)

    def publish_over(self, exclusive: bool) -> None:
        """Takes the name from the file that has it, whose lock the caller holds if `exclusive`."""
        self._inherit_permissions()
        if self._temporary is None:
            # Only a named file can replace another. The lock's holders all use one name, so that
            # what a writer killed at this instant leaves is cleared by the next.
            temporary = self._hidden_path(unique=not exclusive)
            try:
                linux.link_unnamed(self.descriptor, temporary)
            except FileExistsError:
                os.unlink(temporary)
                linux.link_unnamed(self.descriptor, temporary)
        else:
            temporary, self._temporary = self._temporary, None
        try:
            os.rename(temporary, self.path)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def _inherit_permissions(self) -> None:
        """A private file stays private, and a shared one shared, as far as this user and file system allow."""
        with suppress(OSError):
            old, new = os.stat(self.path), os.fstat(self.descriptor)
            if old.st_mode != new.st_mode:
                os.fchmod(self.descriptor, old.st_mode & 0o777)
            if old.st_gid != new.st_gid:
                os.fchown(self.descriptor, -1, old.st_gid)
            if old.st_uid != new.st_uid:
                os.fchown(self.descriptor, old.st_uid, -1)

    def flush(self, durable: bool) -> None:
        """Brings out any error that the file system has kept back, before the old file is given up."""
        if durable:
            sync(self.descriptor)
        elif self._temporary is not None:
            os.close(os.dup(self.descriptor))  # a network file system reports a full disk at close

    def close(self) -> None:
        if self.descriptor < 0:
            return
        descriptor, self.descriptor = self.descriptor, -1
        try:
            os.close(descriptor)
        finally:
            if self._temporary is not None:
                with suppress(FileNotFoundError):
                    os.unlink(self._temporary)

    def publish(self, guard: Guard | None) -> None:
        """Takes the name, in turn with other writers."""
        if guard is None and self.publish_new():
            return
        while True:
            with locked(self.path) as held:
                if guard:
                    guard()
                if held:
                    return self.publish_over(held.exclusive)
            if self.publish_new():
                return
            if os.path.islink(self.path) and not os.path.exists(self.path):  # there is no file to lock
                return self.publish_over(exclusive=False)
