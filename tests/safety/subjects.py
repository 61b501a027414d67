"""Stores that call a hook before each change of what they hold, and whose state can be saved and put back."""

import errno
import os
import shutil
import threading
from contextlib import contextmanager

import pytest
import zarr

from tests.stores.bucket_server import BucketHandler, serve_bucket
from zarr_gpu.stores.local import writer
from zarr_gpu.stores.resolve import open_store


def full_disk():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Subject:
    #: A replacement takes one step, so no reader ever finds the node absent.
    is_atomic = False

    def __init__(self):
        self.hook, self._lock = None, threading.RLock()

    def changing(self, action, takes_room):
        """No two changes overlap, so a saved state is one that a kill could leave."""
        with self._lock:
            hook, self.hook = self.hook, None
            try:
                if hook:
                    hook(takes_room)
                return action()
            finally:
                self.hook = hook


class Memory(Subject):
    def __init__(self):
        super().__init__()
        subject = self

        class Objects(dict):
            def __setitem__(self, key, value):
                subject.changing(lambda: dict.__setitem__(self, key, value), True)

            def pop(self, key, default=None):
                return subject.changing(lambda: dict.pop(self, key, default), False)

        self.store = Objects()

    def save(self):
        return dict(self.store)

    def restore(self, state):
        self.store.clear()
        self.store.update(state)

    def names(self):
        return set(self.store)

    def for_zarr(self):
        return zarr.storage.MemoryStore({k: zarr.core.buffer.cpu.Buffer.from_bytes(v) for k, v in self.store.items()})


class OnDisk(Subject):
    def __init__(self, folder, name):
        super().__init__()
        self.folder, self.path = folder, folder / name
        self.store = str(self.path)

    def save(self):
        """With the files' times, by which a job tells that nobody has written them."""
        paths = sorted(self.folder.rglob("*"))
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None for path in paths}

    def restore(self, state):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        for path, file in state.items():
            if file is None:
                path.mkdir()
            else:
                path.write_bytes(file[0])
                os.utime(path, ns=(file[1], file[1]))

    def names(self):
        return {str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()}

    def for_zarr(self):
        if not self.path.exists():
            return zarr.storage.MemoryStore()
        return (zarr.storage.ZipStore if self.path.suffix == ".zip" else zarr.storage.LocalStore)(
            self.path, read_only=True
        )


@contextmanager
def on_disk(folder, name, exchanges=True, renames=True):
    subject = OnDisk(folder, name)
    subject.is_atomic = exchanges and renames

    def hooked(function, takes_room):
        return lambda *arguments, **keywords: subject.changing(lambda: function(*arguments, **keywords), takes_room)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("pwritev", "mkdir", "link", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, hooked(getattr(os, name), name in ("pwritev", "mkdir")))
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(writer, "exchange", hooked(writer.exchange, False) if exchanges else lambda *_: False)
        if not renames:
            patch.setattr(writer, "can_be_renamed", lambda path: False)
        yield subject


@contextmanager
def in_bucket(folder):
    subject, change = OnDisk(folder / "bucket", "root"), BucketHandler.change

    def hooked(handler):
        try:
            return subject.changing(lambda: change(handler), handler.command == "PUT")
        except OSError:
            return 413

    with serve_bucket(folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(BucketHandler, "change", hooked)
        patch.setattr("tests.stores.bucket_server.PAGE_NAMES", 1000)
        subject.store = open_store("s3://bucket/root", writable=True, storage_options=server.s3_options)
        yield subject


@contextmanager
def in_memory(_):
    yield Memory()


SUBJECTS = {
    "folder": lambda folder: on_disk(folder, "root"),
    "folder on NFS": lambda folder: on_disk(folder, "root", exchanges=False),
    "mount point": lambda folder: on_disk(folder, "root", renames=False),
    "zip": lambda folder: on_disk(folder, "root.zip"),
    "memory": in_memory,
    "s3": in_bucket,
}
