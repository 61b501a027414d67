"""Atomic, durable and ordered changes of files and folders.

A file is written out of sight, synced, and then given its name by a link or a rename.
"""

import ctypes
import errno
import functools
import os
import shutil
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np

from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import HIDDEN_SUFFIX, Buffer, Guard, Parts, Store, Upload, check_keys
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.files import MAX_CALL_BYTES
from zarr_gpu.stores.local.locks import is_only_writer, locked, no_locks_error
from zarr_gpu.stores.writers import LockingWriter, UploadingWriter, key_lock
from zarr_gpu.tables import Bytes, Flags, Table
from zarr_gpu.threads import check_cancelled, core_count, parallel_map, serialized

_MAX_PARTS = 1024  # IOV_MAX
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
# From linux/fcntl.h and linux/fs.h.
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
# Syncs wait for the disk and not for a core, and a journal commits those that wait together at once.
_SYNC_THREADS = 16
_COPY_BYTES = 8 * MiB


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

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
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):  # some file systems do not sync folders
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str, changed: set[str]) -> None:
    """Make `path` and its parents, and add the folders that gained an entry to `changed`."""
    parent = os.path.dirname(path)
    if not os.path.lexists(parent):
        make_folders(parent, changed)
    with suppress(FileExistsError):
        os.mkdir(path)
    changed.add(parent)


def write_at(descriptor: int, parts: Parts, position: int) -> int:
    """Write the parts back to back, and return where they end."""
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


def _write_in_place(path: str, blocks: Iterable[Parts], flags: int) -> bool:
    """Write a file under its own name, for a file system that shows it only once it is closed.

    Return False if `flags` is `O_EXCL` and the file exists.
    """
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)
    except FileExistsError:
        return False
    try:
        position = 0
        for parts in blocks:
            position = write_at(descriptor, parts, position)
        sync(descriptor)
    finally:
        os.close(descriptor)
    return True


def _check_unchanged(path: str, old: Buffer, parts: Parts | None) -> None:
    """Raise unless an update changes nothing, which alone needs no lock."""
    if parts is None or b"".join(parts) != bytes(old):
        raise no_locks_error(path)


class StagedFile:
    """The next content of `path`. It has no name where the system allows that, so a killed writer leaves nothing."""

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
        """Take the name, unless something has it."""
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
            if _rename_with(_RENAME_NOREPLACE, temporary, self.path):
                self._temporary = None
                return
            with locked(self.folder):
                if os.path.lexists(self.path):
                    raise FileExistsError from None
                self.publish_over(exclusive=False)

    def publish_over(self, exclusive: bool) -> None:
        """Take the name from the file that has it, whose lock the caller holds if `exclusive`."""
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
        except OSError as error:
            try:
                if error.errno != errno.ENOSYS:
                    raise
                with open(temporary, "rb") as file:  # only mounts of object stores have no rename
                    blocks = iter(functools.partial(file.read, _COPY_BYTES), b"")
                    _write_in_place(self.path, ([block] for block in blocks), os.O_TRUNC)
            finally:
                with suppress(OSError):
                    os.unlink(temporary)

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
        """Bring out any error that the file system has kept back, before the old file is given up."""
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
        """Take the name, in order with other writers."""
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


def can_be_renamed(path: str) -> bool:
    """Tell beforehand, as far as possible. The working directory must stay, or it would leave the process behind."""
    if not os.path.lexists(path):
        return True
    with suppress(FileNotFoundError):
        if f"{os.getcwd()}/".startswith(f"{os.path.realpath(path)}/") and not os.path.islink(path):
            return False
    return os.access(os.path.dirname(path), os.W_OK) and not os.path.ismount(path)


def take_permissions(folder: str, model: str) -> None:
    """Give a folder another's group, mode and access lists, as far as this user and file system allow."""
    with suppress(OSError):
        os.chown(folder, -1, os.stat(model).st_gid)
    with suppress(OSError):
        shutil.copystat(model, folder)


@functools.cache
def _renameat2() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)


def _rename_with(flag: int, first: str, second: str) -> bool:
    """Return False where the system does not know the flag, as on NFS."""
    if (rename := _renameat2()) is None:
        return False
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), flag) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(number, os.strerror(number))


def exchange(first: str, second: str) -> bool:
    """Swap two names in one step. Return False where the system cannot."""
    return _rename_with(_RENAME_EXCHANGE, first, second)


def remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True


def prune(folder: str, keep: Callable[[str], bool]) -> None:
    """Remove the folders below it that hold no file, but for those whose path from there is to be kept."""
    for parent, names, _ in os.walk(folder, topdown=False):
        for path in (f"{parent}/{name}" for name in names):
            if not keep(path[len(folder) :]):
                remove_if_empty(path)


class reporting:
    """Turns the system's errors into ours. A generator would take as long as one of the calls within."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, OSError) and error.errno is not None:  # else it is one of ours, or the caller's own
            raise files.failure(self._path, error) from None


def sync_folders(folders: set[str]) -> None:
    def sync(folder: str) -> None:
        with reporting(folder):
            sync_folder(folder)

    parallel_map(sync, list(folders), _SYNC_THREADS if len(folders) > 2 else 1)


class LocalWriter(UploadingWriter):
    """Changes the files under `root`."""

    def __init__(self, root: str, durable: bool) -> None:
        super().__init__()
        self._root, self.durable = root, durable
        self.changed_folders: set[str] = set()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.durable:
            sync_folders(self.changed_folders)

    def _path(self, key: str) -> str:
        check_keys([key])
        return f"{self._root}/{key}"

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        return _LocalUpload(self, self._path(key), head_bytes)

    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        path = self._path(key)
        with reporting(path):
            if parts is not None:
                with self._staged(path, parts) as staged:
                    staged.publish(guard)
                return
            with locked(path) as held:
                if guard:
                    guard()
                if held or os.path.islink(path):
                    self._delete(path)

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        path = self._path(key)
        with reporting(path):
            while True:
                with locked(path) as held:
                    if held:
                        parts = change(old := files.read_whole(held.descriptor, key, limit_bytes))
                        return self._rewrite(path, parts) if held.exclusive else _check_unchanged(path, old, parts)
                files.check_link(path)
                files.absent_folder_of(path, "", set())
                if (parts := change(None)) is None or self.create(key, parts):
                    return

    def copy(self, source: Store, source_key: str, key: str) -> None:
        """Within one file system the file gets a second name."""
        path = self._path(key)
        folder, _, name = path.rpartition("/")
        if source.holds_files:
            with suppress(OSError), locked(path) as held:
                if not os.path.isdir(folder):
                    make_folders(folder, self.changed_folders)
                self.changed_folders.add(folder)
                link = f"{folder}/.{name}{HIDDEN_SUFFIX}" if held else path
                os.link(f"{source.name}/{source_key}", link)
                try:
                    return os.rename(link, path)
                finally:
                    if held and os.path.lexists(link):  # as it is if both were names of one file
                        os.unlink(link)
        return super().copy(source, source_key, key)

    def create(self, key: str, parts: Parts) -> bool:
        """Store the parts, unless something has the key."""
        with self._staged(self._path(key), parts) as staged:
            return staged.publish_new()

    def create_many(self, keys: Sequence[str], data: Bytes, offsets: Table, sizes: Table) -> Flags:
        """One thread makes and names the files, and others fill them, so that they do not fight for the GIL."""
        check_keys(keys)
        paths, created = [f"{self._root}/{key}" for key in keys], np.zeros(len(keys), bool)
        if not isinstance(data, np.ndarray) or os.path.lexists(paths[len(paths) // 2]):
            return created
        step = files.batch_file_count()
        for rows in (slice(begin, begin + step) for begin in range(0, len(paths), step)):
            check_cancelled()
            with serialized(), ExitStack() as stack:
                staged: list[StagedFile] = []
                for path in paths[rows]:
                    with reporting(path):
                        staged.append(file := StagedFile(path, self.changed_folders))
                    stack.callback(file.close)
                    if not file.is_unnamed:  # as on a network, where each call waits and threads gain
                        return created
                self._fill(staged, data, offsets[rows], sizes[rows])
                for row, file in enumerate(staged, rows.start):
                    self.changed_folders.add(file.folder)
                    with reporting(file.path):
                        created[row] = file.publish_new()
        return created

    def _fill(self, staged: Sequence[StagedFile], data: Bytes, offsets: Table, sizes: Table) -> None:
        paths = {file.descriptor: file.path for file in staged}

        def write(descriptor: int, start: int, memory: memoryview) -> None:
            with reporting(paths[descriptor]):
                write_at(descriptor, [memory], start)

        def flush(file: StagedFile) -> None:
            with reporting(file.path):
                file.flush(self.durable)

        descriptors, starts = np.array(list(paths)), np.zeros_like(sizes)
        files.transfer_table(linux.PWRITE, write, descriptors, starts, sizes, offsets, data, core_count())
        parallel_map(flush, staged, _SYNC_THREADS if self.durable else 1)

    def write_at(self, descriptor: int, parts: Parts, position: int) -> int:
        return write_at(descriptor, parts, position)

    def _rewrite(self, path: str, parts: Parts | None) -> None:
        if parts is None:
            self._delete(path)
            return
        with self._staged(path, parts) as staged:
            staged.publish_over(exclusive=True)

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)
        self.changed_folders.add(os.path.dirname(path))

    def _staged(self, path: str, parts: Parts) -> "closing[StagedFile]":
        staged = StagedFile(path, self.changed_folders)
        try:
            self.write_at(staged.descriptor, parts, 0)
            staged.flush(self.durable)
        except BaseException:
            staged.close()
            raise
        self.changed_folders.add(staged.folder)
        return closing(staged)


class _LocalUpload(Upload):
    """A staged file that is written in steps."""

    def __init__(self, writer: LocalWriter, path: str, head_bytes: int) -> None:
        self._writer, self._end = writer, head_bytes
        with reporting(path):
            self._staged = StagedFile(path, writer.changed_folders)
        writer.uploads.add(self)

    def append(self, parts: Parts) -> None:
        with reporting(self._staged.path):
            self._end = self._writer.write_at(self._staged.descriptor, parts, self._end)

    def commit(self, head: Buffer = b"", guard: Guard | None = None) -> None:
        with reporting(self._staged.path):
            write_at(self._staged.descriptor, [head], 0)
            self._staged.flush(self._writer.durable)
            self._writer.changed_folders.add(self._staged.folder)
            self._staged.publish(guard)
        self.abort()

    def abort(self) -> None:
        self._writer.uploads.discard(self)
        with reporting(self._staged.path):
            self._staged.close()


class SequentialWriter(LockingWriter):
    """For Mountpoint for Amazon S3, where a file is written once, from its start, and appears when it is closed.

    There are no links and no renames there, and no lock reaches another machine.
    """

    def _lock_name(self, key: str) -> Hashable:
        return SequentialWriter, f"{self._store.name}/{key}"

    def _put(self, key: str, parts: Parts | None) -> None:
        self._write(key, parts, os.O_TRUNC)

    def _write(self, key: str, parts: Parts | None, flags: int) -> bool:
        """Return False if `flags` is `O_EXCL` and the file exists."""
        path = f"{self._store.name}/{key}"
        with reporting(path):
            try:
                if parts is None:
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                else:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    return _write_in_place(path, [parts], flags)
            except PermissionError as error:
                advice = "Mountpoint for Amazon S3 needs --allow-overwrite and --allow-delete"
                raise PermissionError(error.errno, f"{error.strerror}; {advice}") from None
        return True

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        check_keys([key])
        with key_lock(self._lock_name(key)):
            while (old := self._store.read([key], limit_bytes)[0]) is None:
                if (parts := change(None)) is None or self._write(key, parts, os.O_EXCL):
                    return
            parts, path = change(old), f"{self._store.name}/{key}"
            if is_only_writer(path):
                self._put(key, parts)
            else:
                _check_unchanged(path, old, parts)
