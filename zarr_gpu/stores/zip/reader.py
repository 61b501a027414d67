"""Reading entries through ranges of the object that holds the zip file."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from zarr_gpu.errors import CorruptChunkError, StoreError
from zarr_gpu.limits import MAX_CHUNK_BYTES, MiB
from zarr_gpu.stores.base import ANY_VERSION, CHANGED, MISSING, Answers, Reader, Requests, Store, check_size
from zarr_gpu.stores.filling import Copy, Filling, copy_from_stream
from zarr_gpu.stores.zip import format
from zarr_gpu.stores.zip.format import BLOCK_BYTES, LOCAL_HEADER, STORED, Entry
from zarr_gpu.tables import Bytes, offsets_of
from zarr_gpu.threads import parallel_map

T = TypeVar("T")

# A remote zip file that is replaced this often during one fetch is not going to be read.
_ATTEMPTS = 5
# The end record lies within this many bytes of the end, with the directory of a small file before it.
_TAIL_BYTES = 66_000


class _ReplacedError(Exception):
    """The zip file is no longer the one whose directory was read."""


@dataclass(eq=False)
class Directory:
    entries: dict[str, Entry]
    offset: int  # its own, where the entries end
    version: int
    settled: bool
    data_offsets: dict[str, int] = field(default_factory=dict)  # as their local headers state them

    @cached_property
    def record_offsets(self) -> set[int]:
        return {self.offset, *(entry.offset for entry in self.entries.values())}

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.entries)

    def names_under(self, prefix: str) -> list[str]:
        names, length = self._sorted_names, len(prefix)
        return names[bisect_left(names, prefix) : bisect_right(names, prefix, key=lambda name: name[:length])]


class DirectoryCache:
    """The last directory that a store read. It is not pickled."""

    def __init__(self) -> None:
        self.last: Directory | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DirectoryCache, ()


class ZipReader(Reader):
    def __init__(
        self, source: Store, reader: Reader, key: str, prefix: str, cache: DirectoryCache, written: Directory | None
    ) -> None:
        """`written` is what this process last wrote to the file, which spares parsing it after each write."""
        self._written = written
        self._reader, self._key, self._prefix, self._cache = reader, key, prefix, cache
        self._name = f"{source.name}/{key}"
        self._concurrency = source.concurrency
        self._directory: Directory | None = None
        self._lock = threading.Lock()

    def _ask(self, version: int, starts: Sequence[int], sizes: Sequence[int], out: Bytes, threads: int = 1) -> Answers:
        start, size = np.array(starts, np.int64), np.array(sizes, np.int64)
        requests = Requests([self._key], np.zeros(len(size), np.int64), start, size, np.array([version]))
        answers = self._reader.fetch(requests, out, threads)
        if answers.status[0] == CHANGED:
            raise _ReplacedError
        return answers

    def _read_into(self, version: int, starts: Sequence[int], sizes: Sequence[int], out: Bytes, threads: int) -> None:
        """Fills `out` with the ranges, back to back."""
        answers = self._ask(version, starts, sizes, out, threads)
        if answers.size.tolist() != list(sizes):
            raise CorruptChunkError(f"{self._name}: an entry reaches past the end of the zip file")
        if (answers.offset != offsets_of(answers.size)).any():
            out[:] = np.concatenate([out[at : at + size] for at, size in zip(answers.offset, sizes, strict=True)])

    def _read(self, version: int, start: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self._read_into(version, [start], [size], out, 1)
        return out.tobytes()

    def _load(self) -> Directory | None:
        known = {each.version: each for each in (self._cache.last, self._written) if each and each.settled}
        asked = 0 if known else _TAIL_BYTES
        tail = np.empty(asked, np.uint8)
        answers = self._ask(ANY_VERSION, [-asked], [asked], tail)
        if answers.status[0] == MISSING:
            return None
        size, version = int(answers.object_size[0]), int(answers.version[0])
        if version in known:
            return known[version]
        tail_start = size - int(answers.size[0])

        def read(start: int, count: int) -> bytes:
            return (
                tail[start - tail_start :][:count].tobytes()
                if start >= tail_start
                else self._read(version, start, count)
            )

        entries, offset, _ = format.read_directory(self._name, size, read)
        self._cache.last = directory = Directory(
            format.with_slashes(entries), offset, version, bool(answers.settled[0])
        )
        return directory

    def with_directory(self, use: Callable[[Directory], T]) -> T | None:
        """None if there is no zip file."""
        for _ in range(_ATTEMPTS):
            try:
                with self._lock:
                    directory = self._directory = self._directory or self._load()
                return use(directory) if directory else None
            except _ReplacedError:
                self._directory = None
        raise StoreError(f"{self._name} kept changing while it was read")

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        answers = self.with_directory(lambda directory: self._fetch(directory, requests, buffer, threads))
        if answers is None:
            raise StoreError(f"{self._name}: the zip file is gone")
        return answers

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        def read(directory: Directory) -> list[bytes | None]:
            found = {name: directory.entries[name] for key in keys if (name := self._prefix + key) in directory.entries}
            for name, entry in found.items():
                check_size(name, entry.size, limit_bytes)
            starts = self._locate(directory, dict.fromkeys(found, True))
            values = parallel_map(
                lambda name: b"".join(self._expand(directory, name, starts[name])), list(found), self._concurrency or 1
            )
            contents = dict(zip(found, values, strict=True))
            return [contents.get(self._prefix + key) for key in keys]

        return self.with_directory(read) or [None] * len(keys)

    def _locate(self, directory: Directory, is_whole: Mapping[str, bool]) -> dict[str, int]:
        """Where the bytes of each entry start. A header costs a request, which a checksum makes needless for most."""
        starts, unknown = {}, []
        for name, will_be_checked in is_whole.items():
            start = directory.data_offsets.get(name)
            if start is None and will_be_checked:
                start = format.evident_data_offset(name, directory.entries[name], directory.record_offsets)
            if start is None:
                unknown.append(name)
            else:
                starts[name] = start
        if unknown:
            headers = np.empty((len(unknown), LOCAL_HEADER.size), np.uint8)
            offsets = [directory.entries[name].offset for name in unknown]
            self._read_into(directory.version, offsets, [LOCAL_HEADER.size] * len(unknown), headers.reshape(-1), 1)
            for name, header in zip(unknown, headers, strict=True):
                start = format.data_offset(f"{self._name}/{name}", directory.entries[name], header)
                starts[name] = directory.data_offsets[name] = start
        return starts

    def _expand(self, directory: Directory, name: str, start: int) -> Iterator[bytes]:
        entry = directory.entries[name]
        if entry.size > MAX_CHUNK_BYTES:
            raise StoreError(f"{self._name}/{name} expands to {entry.size} bytes; the limit is {MAX_CHUNK_BYTES}")
        end = start + entry.stored_size
        blocks = (
            self._read(directory.version, at, min(BLOCK_BYTES, end - at)) for at in range(start, end, BLOCK_BYTES)
        )
        return format.expand_entry(f"{self._name}/{name}", entry, blocks)

    def _fetch(self, directory: Directory, requests: Requests, buffer: Bytes, threads: int) -> Answers:
        filling = Filling(requests, buffer)
        names = [self._prefix + key for key in requests.keys]
        entries = [directory.entries.get(name) for name in names]
        is_whole = {name: not filling.is_ranged(index) for index, name in enumerate(names) if entries[index]}
        data_offsets = self._locate(directory, is_whole)

        def place(index: int, entry: Entry) -> list[Copy]:
            copies = filling.found(index, entry.size, hash(entry) or 1, settled=True)
            return [copy for copy in copies if len(copy[1])]

        # Stored entries are placed first, so that one fetch reads them all straight into the buffer.
        starts, sizes, whole = [], [], []
        for index, (name, entry) in enumerate(zip(names, entries, strict=True)):
            if entry is None:
                filling.missing(index)
            elif entry.method == STORED:
                for start, target in place(index, entry):
                    starts.append(data_offsets[name] + start)
                    sizes.append(len(target))
                    if len(target) == entry.size:
                        whole.append((f"{self._name}/{name}", entry, target))
        if sizes:
            self._read_into(directory.version, starts, sizes, buffer[: filling.used_bytes], threads)
        checkers = min(threads, 1 + filling.used_bytes // (2 * MiB))
        parallel_map(lambda row: format.check_entry(*row[:2], len(row[2]), format.checksum(row[2])), whole, checkers)
        # An entry that claims to be empty has nothing to copy, but is checked like any other.
        compressed = [
            (self._expand(directory, names[index], data_offsets[names[index]]), copies)
            for index, entry in enumerate(entries)
            if entry and entry.method != STORED and ((copies := place(index, entry)) or not entry.size)
        ]
        expanders = max(threads, self._concurrency)
        parallel_map(lambda row: copy_from_stream(*row), compressed, expanders)
        return filling.answers()
