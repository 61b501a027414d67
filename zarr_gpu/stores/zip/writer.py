"""Changing a zip file so that its name always leads to a whole one.

Changes go to a second file, which is renamed over the first when a writer's context ends. Copying a large
file for each small write would be quadratic, so the file that loses the name is kept as a hidden spare: the
next time it needs only the entries that it lacks.
"""

import errno
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple, Self

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import Buffer, Guard, Parts, Upload, Writer, check_size
from zarr_gpu.stores.keys import check_keys
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.locks import Held, locked
from zarr_gpu.stores.local.staging import HIDDEN_SUFFIX, StagedFile, sync
from zarr_gpu.stores.local.writer import LocalWriter, reporting, sync_folders
from zarr_gpu.stores.writers import BufferedUpload, key_lock
from zarr_gpu.stores.zip.draft import Draft, copy_range
from zarr_gpu.stores.zip.format import directory_bytes
from zarr_gpu.stores.zip.reader import Directory
from zarr_gpu.threads import PerProcess

# A file this small is copied as quickly as a spare is brought up to date.
_SMALL_BYTES = 256 * KiB


class _OwnFile(NamedTuple):
    """A file that this process wrote. While it is open, no other file can get its inode."""

    descriptor: int
    end: int  # of its entries
    modified_ns: int

    def is_at(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return False
        same = os.path.samestat(status, os.fstat(self.descriptor))
        return same and status.st_mtime_ns == self.modified_ns and status.st_nlink == 1


class _Kept:
    """What outlasts a change: the published file with its entries, and the spare."""

    def __init__(self, path: str) -> None:
        folder, name = os.path.split(path)
        # Two names, since the published file becomes the spare before the spare is published.
        self.spare_paths = [f"{folder}/.{name}.{number}{HIDDEN_SUFFIX}" for number in (0, 1)]
        self.draft: Draft | None = None
        self.directory: Directory | None = None
        self.published: _OwnFile | None = None
        self.spare: _OwnFile | None = None
        self._process = os.getpid()

    def forget(self) -> None:
        published, spare = self.published, self.spare
        self.draft = self.directory = self.published = self.spare = None
        if spare and self._process == os.getpid():
            with suppress(OSError):
                if os.path.samestat(os.stat(self.spare_paths[0]), os.fstat(spare.descriptor)):
                    os.unlink(self.spare_paths[0])
        for file in (published, spare):
            if file:
                os.close(file.descriptor)


class Change:
    """Holds the zip file's lock from the first use of an entry until `commit`."""

    def __init__(self, path: str, kept: _Kept) -> None:
        self._path, self._kept = path, kept
        self._staged: StagedFile | None = None
        self.open, self.committed, self._changed = True, False, False
        self._cleanup = ExitStack()
        with self._cleanup:
            self._prepare(self._lock())
            self._cleanup = self._cleanup.pop_all()

    def _lock(self) -> Held:
        while not (held := self._cleanup.enter_context(locked(self._path))):
            with LocalWriter(os.path.dirname(self._path), durable=True) as writer:
                writer.create(os.path.basename(self._path), [directory_bytes([], 0)])
        if not held.exclusive:
            raise OSError(errno.ENOLCK, "writing a zip file needs locks; mount the file system with flock support")
        return held

    def _stage(self) -> StagedFile:
        return self._cleanup.enter_context(closing(StagedFile(self._path, set())))

    def _prepare(self, held: Held) -> None:
        kept = self._kept
        self._mode = os.fstat(held.descriptor).st_mode & 0o777
        if not (kept.published and kept.published.is_at(self._path)):
            kept.forget()
        self.draft, kept.draft = kept.draft or Draft.of(self._path, held.descriptor), None
        self.descriptor = held.descriptor

    def _switch_to_copy(self) -> None:
        kept, original = self._kept, self.descriptor
        spare, copied = kept.spare, 0
        if spare and spare.is_at(kept.spare_paths[0]) and not linux.is_open_elsewhere(spare.descriptor):
            target, copied = spare.descriptor, spare.end
        else:
            for path in kept.spare_paths:  # a killed writer's too
                with suppress(FileNotFoundError):
                    os.unlink(path)
            self._staged = self._stage()
            target = self._staged.descriptor
        copy_range(original, copied, self.draft.end, target, copied)
        self.descriptor, self._changed = target, True

    def put(self, name: str, parts: Parts | None) -> None:
        if not self._changed and (parts is not None or name in self.draft.entries):
            self._switch_to_copy()
        if parts is None:
            self.draft.remove(name)
        else:
            self.draft.add(self.descriptor, name, parts)

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        if name not in self.draft.entries:
            return None
        check_size(name, self.draft.entries[name].size, limit_bytes)
        return self.draft.read(self.descriptor, name)

    def commit(self, durable: bool) -> None:
        self.open = False
        with self._cleanup:
            try:
                if self._changed:
                    self._publish(durable)
                else:
                    self._kept.draft = self.draft
            except BaseException:
                self._kept.forget()
                raise
        self.committed = True

    def _publish(self, durable: bool) -> None:
        kept, draft = self._kept, self.draft
        small = draft.end - draft.dead_bytes < _SMALL_BYTES
        if draft.dead_bytes > (0 if small else draft.end // 3):
            self._staged = self._stage()
            draft = draft.compacted(self.descriptor, self._staged.descriptor)
            self.descriptor = self._staged.descriptor
            kept.forget()
        draft.finish(self.descriptor)
        with suppress(PermissionError):  # some file systems have no modes
            os.fchmod(self.descriptor, self._mode)
        if durable:
            sync(self.descriptor)
        else:
            os.close(os.dup(self.descriptor))  # a network file system reports a full disk at close
        published = _OwnFile(os.dup(self.descriptor), draft.end, os.fstat(self.descriptor).st_mtime_ns)
        spare = kept.published if not small and kept.published and self._link_spare() else None
        for file in (kept.spare, None if spare else kept.published):
            if file:
                os.close(file.descriptor)
        source = kept.spare_paths[0]
        kept.spare_paths.reverse()
        kept.draft, kept.published, kept.spare = draft, published, spare
        if self._staged:
            self._staged.publish_over(exclusive=True)
        else:
            os.rename(source, self._path)
        version = files.describe(published.descriptor).version
        kept.directory = Directory(dict(draft.entries), draft.end, version, settled=True)

    def _link_spare(self) -> bool:
        try:
            os.link(self._path, self._kept.spare_paths[1])
        except OSError:  # without hard links, every change copies the file
            return False
        return True


class Archive:
    """One zip file, as all the writers in this process share it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.kept = _Kept(path)
        self._change: Change | None = None
        weakref.finalize(self, self.kept.forget)

    def change(self) -> Change:
        if not (self._change and self._change.open):
            self._change = Change(self.path, self.kept)
        return self._change

    def release(self) -> None:
        with self.lock:
            if not (self._change and self._change.open):
                self.kept.forget()


_archives = PerProcess(weakref.WeakValueDictionary[str, Archive])


def archive_at(path: str) -> Archive:
    with key_lock(path):
        return _archives().get(path) or _archives().setdefault(path, Archive(path))


def written_directory(path: str) -> Directory | None:
    archive = _archives().get(path)
    return archive.kept.directory if archive else None


class ZipWriter(Writer):
    def __init__(self, archive: Archive, prefix: str, durable: bool) -> None:
        self._archive, self._prefix, self._durable = archive, prefix, durable
        self._changes: set[Change] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        path = self._archive.path
        with self._archive.lock, reporting(path):
            by_others = [change for change in self._changes if not change.open]
            for change in self._changes.difference(by_others):
                change.commit(self._durable)
            if not all(change.committed for change in by_others):
                raise StoreError(f"{path}: the changes were lost when another thread's write to it failed")
        if self._durable and self._changes:
            sync_folders({os.path.dirname(path), *([path] if by_others else [])})

    def _change(self) -> Change:
        change = self._archive.change()
        self._changes.add(change)
        return change

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        check_keys([key])
        return BufferedUpload(self, key)

    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        check_keys([key])
        with self._archive.lock, reporting(self._archive.path):
            change = self._change()
            if guard:
                guard()
            change.put(self._prefix + key, parts)

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        """`change` runs without the archive's lock, since it may wait for threads that write other entries."""
        check_keys([key])
        name = self._prefix + key
        with key_lock((self._archive.path, name)), reporting(self._archive.path):
            while True:
                with self._archive.lock:
                    before = self._change()
                    entry, old = before.draft.entries.get(name), before.read(name, limit_bytes)
                parts = change(old)
                with self._archive.lock:
                    now = self._change()
                    if (now is before and now.draft.entries.get(name) == entry) or now.read(name, limit_bytes) == old:
                        return self.replace(key, parts)
