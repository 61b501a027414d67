"""Changing a zip file so that its name always leads to a whole one.

A writer's changes go to a second file, which is renamed over the first if its context ends without an error. Copying
a large file for each small write would be quadratic, so the file that loses the name is kept as a hidden spare: the
next time it needs only the entries that it lacks.
"""

import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import Buffer, Guard, Parts, Store, Upload, Writer, check_size
from zarr_gpu.stores.keys import HIDDEN_SUFFIX, check_keys
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.stores.local.staging import StagedFile, sync
from zarr_gpu.stores.local.writer import LocalWriter, reporting, sync_folders
from zarr_gpu.stores.writers import BufferedUpload, key_lock
from zarr_gpu.stores.zip.draft import Draft, copy_range
from zarr_gpu.stores.zip.format import directory_bytes
from zarr_gpu.stores.zip.reader import Directory
from zarr_gpu.threads import PerProcess

# A file this small is copied as quickly as a spare is brought up to date.
_SMALL_BYTES = 256 * KiB


class _OwnFile:
    """A file that this process wrote. It stays open while this lives, so that no other file can get its inode."""

    def __init__(self, descriptor: int, end: int) -> None:
        self.end, self._status = end, os.fstat(descriptor)  # the end of its entries
        self.descriptor = os.dup(descriptor)
        # Called outright where that can be: freeing a file takes time, and Ctrl-C within a finalizer is lost.
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def is_at(self, path: str) -> bool:
        """And has not changed."""
        try:
            now = os.stat(path)
        except FileNotFoundError:
            return False
        return os.path.samestat(now, self._status) and (now.st_mtime_ns, now.st_nlink) == (self._status.st_mtime_ns, 1)


class _Spare:
    """Its name goes when this does."""

    def __init__(self, file: _OwnFile, path: str) -> None:
        self.file, self.path = file, path
        self._remove = weakref.finalize(self, _remove_spare, file, path, os.getpid())

    def close(self) -> None:
        self._remove()
        self.file.close()


def _remove_spare(file: _OwnFile, path: str, process: int) -> None:
    with suppress(OSError):
        if process == os.getpid() and os.path.samestat(os.stat(path), os.fstat(file.descriptor)):
            os.unlink(path)


class _Published(NamedTuple):
    """What a commit leaves for the next writer, which takes it away. So a failure leaves nothing half updated."""

    file: _OwnFile
    draft: Draft
    spare: _Spare | None

    def close(self, keeps_file: bool = False) -> None:
        if self.spare:
            self.spare.close()
        if not keeps_file:
            self.file.close()


class Archive:
    """What this process remembers of one zip file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.published: _Published | None = None
        self.directory: Directory | None = None


_archives = PerProcess(weakref.WeakValueDictionary[str, Archive])


def archive_at(path: str) -> Archive:
    with key_lock(path):
        return _archives().get(path) or _archives().setdefault(path, Archive(path))


def written_directory(path: str) -> Directory | None:
    archive = _archives().get(path)
    return archive.directory if archive else None


class _Change:
    """The next version of the file. `cleanup` holds its lock."""

    def __init__(self, archive: Archive, cleanup: ExitStack) -> None:
        self._archive, self._path, self._cleanup = archive, archive.path, cleanup
        folder, name = os.path.split(self._path)
        # Two names, since the published file becomes the spare before the spare is published.
        self._spare_paths = [f"{folder}/.{name}.{number}{HIDDEN_SUFFIX}" for number in (0, 1)]
        while not (held := cleanup.enter_context(locked(self._path))):
            with LocalWriter(folder, durable=True) as writer:
                writer.create(name, [directory_bytes([], 0)])
        if not held.exclusive:
            raise OSError(errno.ENOLCK, "writing a zip file needs locks; mount the file system with flock support")
        last, archive.published = archive.published, None
        self._last = last if last and last.file.is_at(self._path) else None
        if last and not self._last:
            last.close()
        self._draft = self._last.draft if self._last else Draft.of(self._path, held.descriptor)
        self._descriptor, self._mode = held.descriptor, os.fstat(held.descriptor).st_mode & 0o777
        self._staged: StagedFile | None = None
        self.has_changed = False

    def _stage(self) -> int:
        self._staged = self._cleanup.enter_context(closing(StagedFile(self._path, set())))
        return self._staged.descriptor

    def _switch_to_copy(self) -> None:
        spare = self._last.spare if self._last else None
        if spare and spare.file.is_at(spare.path) and not linux.is_open_elsewhere(spare.file.descriptor):
            target, copied = spare.file.descriptor, spare.file.end
            self._spare_paths.sort(key=spare.path.__ne__)
        else:
            for path in self._spare_paths:  # a killed writer's too
                with suppress(FileNotFoundError):
                    os.unlink(path)
            target, copied = self._stage(), 0
        copy_range(self._descriptor, copied, self._draft.end, target, copied)
        self._descriptor, self.has_changed = target, True

    def put(self, name: str, parts: Parts | None) -> None:
        if not self.has_changed and (parts is not None or name in self._draft.entries):
            self._switch_to_copy()
        if parts is None:
            self._draft.remove(name)
        else:
            self._draft.add(self._descriptor, name, parts)

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        if name not in self._draft.entries:
            return None
        check_size(name, self._draft.entries[name].size, limit_bytes)
        return self._draft.read(self._descriptor, name)

    def commit(self, durable: bool) -> None:
        if not self.has_changed:
            self._archive.published = self._last
            return
        draft, last = self._draft, self._last
        small = draft.end - draft.dead_bytes < _SMALL_BYTES
        if draft.dead_bytes > (0 if small else draft.end // 3):
            source, self._descriptor = self._descriptor, self._stage()
            draft, last = draft.compacted(source, self._descriptor), None
        draft.finish(self._descriptor)
        with suppress(PermissionError):  # some file systems have no modes
            os.fchmod(self._descriptor, self._mode)
        if durable:
            sync(self._descriptor)
        else:
            os.close(os.dup(self._descriptor))  # a network file system reports a full disk at close
        file, spare = _OwnFile(self._descriptor, draft.end), None
        if last and not small:
            spare = _Spare(last.file, self._spare_paths[1])
            with suppress(OSError):  # without hard links, every change copies the file
                os.link(self._path, spare.path)
        if self._staged:
            self._staged.publish_over(exclusive=True)
        else:
            os.rename(self._spare_paths[0], self._path)
        version = files.describe(file.descriptor).version
        self._archive.directory = Directory(dict(draft.entries), draft.end, version, settled=True)
        self._archive.published = _Published(file, draft, spare)
        if self._last:
            self._last.close(keeps_file=spare is not None)


class _ZipWriter(Writer):
    """Holds the file's lock from its first change on."""

    def __init__(self, store: Store, archive: Archive, prefix: str, cleanup: ExitStack) -> None:
        self._store, self._archive, self._prefix, self._cleanup = store, archive, prefix, cleanup
        self._lock = threading.Lock()
        self.change: _Change | None = None

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        check_keys([key])
        return BufferedUpload(self, key)

    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        check_keys([key])
        with self._lock, reporting(self._archive.path):
            change = self.change = self.change or _Change(self._archive, self._cleanup)
            if guard:
                guard()
            change.put(self._prefix + key, parts)

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        """`change` takes no lock, since it may wait for other writers. It runs again if one has changed the entry."""
        check_keys([key])
        name = self._prefix + key
        with reporting(self._archive.path):
            while True:
                with self._lock:
                    old = (
                        self.change.read(name, limit_bytes) if self.change else self._store.read([key], limit_bytes)[0]
                    )
                parts = change(old)
                with self._lock:
                    now = self.change = self.change or _Change(self._archive, self._cleanup)
                    if now.read(name, limit_bytes) == old:
                        return now.put(name, parts)
                    if not now.has_changed:
                        self.commit(durable=False)

    def commit(self, durable: bool) -> None:
        """Also gives up the lock."""
        change, self.change = self.change, None
        if change:
            with reporting(self._archive.path), self._cleanup:
                change.commit(durable)
            if durable:
                sync_folders({os.path.dirname(self._archive.path)})


@contextmanager
def zip_writer(store: Store, archive: Archive, prefix: str, durable: bool) -> Iterator[Writer]:
    """All the changes of the context are made, or none."""
    with ExitStack() as cleanup:
        writer = _ZipWriter(store, archive, prefix, cleanup)
        try:
            yield writer
            writer.commit(durable)
        finally:
            writer.change = None  # with its spare, which a traceback would keep
