"""Atomic, durable and ordered changes of files."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np

from zarr_gpu.stores.base import Buffer, Guard, Parts, Store, Upload
from zarr_gpu.stores.keys import HIDDEN_SUFFIX, check_keys
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.locks import Held, locked
from zarr_gpu.stores.local.staging import StagedFile, make_folders, sync_folder, write_at
from zarr_gpu.stores.writers import UploadingWriter
from zarr_gpu.tables import Bytes, Flags, Table
from zarr_gpu.threads import check_cancelled, core_count, parallel_map, serialized

# Syncs wait for the disk and not for a core, and a journal commits those that wait together at once.
_SYNC_THREADS = 16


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
                        self._rewrite(path, change(_read_held(key, held, limit_bytes)))
                        return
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
        """Stores the parts, unless something has the key."""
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


def _read_held(key: str, held: Held, limit_bytes: int) -> Buffer:
    if not held.exclusive:
        raise OSError(errno.ENOLCK, "changing part of a file needs locks; mount the file system with flock support")
    return files.read_whole(held.descriptor, key, limit_bytes)


class _LocalUpload(Upload):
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
