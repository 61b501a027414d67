"""The next version of a zip file, which entries are added to out of sight."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from zarr_gpu.errors import StoreError
from zarr_gpu.stores.base import Parts
from zarr_gpu.stores.local.staging import write_at
from zarr_gpu.stores.zip import format
from zarr_gpu.stores.zip.format import BLOCK_BYTES, LOCAL_HEADER, Entry


def read_blocks(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        block = os.pread(descriptor, min(BLOCK_BYTES, end - start), start)
        if not block:
            raise StoreError("a zip entry reaches past the end of its file")
        start += len(block)
        yield block


def copy_range(source: int, start: int, end: int, target: int, position: int) -> int:
    for block in read_blocks(source, start, end):
        position = write_at(target, [block], position)
    return position


@dataclass(eq=False)
class Draft:
    """The entries of a file, and where they end. The file itself is passed to each call."""

    end: int = 0
    dead_bytes: int = 0  # before `end`, of entries that were replaced or deleted
    comment: bytes = b""
    entries: dict[str, Entry] = field(default_factory=dict)
    _headers: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, descriptor: int) -> "Draft":
        if not (size := os.fstat(descriptor).st_size):
            return cls()
        entries, end, comment = format.read_directory(name, size, lambda at, count: os.pread(descriptor, count, at))
        draft = cls(end, max(0, end - sum(_extent(*item) for item in entries.items())), comment)
        if (renamed := format.with_slashes(entries)) is not entries:
            draft.dead_bytes = end  # so that every entry is written again, under its new name
        for key, entry in renamed.items():
            draft._enter(key, entry)
        return draft

    def _enter(self, name: str, entry: Entry) -> None:
        self.entries[name], self._headers[name] = entry, format.central_header(name, entry)

    def _stored_range(self, descriptor: int, name: str) -> tuple[int, int]:
        entry = self.entries[name]
        start = format.data_offset(name, entry, os.pread(descriptor, LOCAL_HEADER.size, entry.offset))
        return start, start + entry.stored_size

    def read(self, descriptor: int, name: str) -> bytes:
        blocks = read_blocks(descriptor, *self._stored_range(descriptor, name))
        return b"".join(format.expand_entry(name, self.entries[name], blocks))

    def remove(self, name: str) -> None:
        if name in self.entries:
            self.dead_bytes += _extent(name, self.entries.pop(name))
            del self._headers[name]

    def add(self, descriptor: int, name: str, parts: Parts) -> None:
        size = crc = 0
        for part in parts:
            if len(part):
                size, crc = size + memoryview(part).nbytes, format.checksum(part, crc)
        entry = format.new_entry(self.end, size, crc)
        self.end = write_at(descriptor, [format.local_header(name, entry), *parts], self.end)
        self.remove(name)
        self._enter(name, entry)

    def compacted(self, source: int, target: int) -> "Draft":
        """Copies the living entries to an empty file."""
        draft = Draft(comment=self.comment)
        for name, entry in self.entries.items():
            moved = format.moved_entry(entry, draft.end)
            start = write_at(target, [format.local_header(name, moved)], draft.end)
            draft.end = copy_range(source, *self._stored_range(source, name), target, start)
            draft._enter(name, moved)
        return draft

    def finish(self, descriptor: int) -> None:
        tail = format.directory_bytes(self._headers.values(), self.end, self.comment)
        os.ftruncate(descriptor, write_at(descriptor, [tail], self.end))


def _extent(name: str, entry: Entry) -> int:
    return LOCAL_HEADER.size + len(name.encode()) + entry.stored_size
