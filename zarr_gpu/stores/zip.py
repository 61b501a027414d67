"""A store that is a zip file."""

import copy
import errno
import io
import os
import struct
import threading
import time
import weakref
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from zarr_gpu.errors import CorruptChunkError, ReadOnlyError, StoreError, UnsupportedError
from zarr_gpu.limits import MAX_CHUNK_BYTES, GiB, KiB, MiB
from zarr_gpu.stores.base import (
    ANY_VERSION,
    HIDDEN_SUFFIX,
    Answers,
    Buffer,
    ByteRanges,
    Guard,
    Parts,
    Reader,
    Store,
    Upload,
    Writer,
    check_keys,
    check_prefix,
    check_size,
    children,
)
from zarr_gpu.stores.filling import Copy, Filling, copy_from_stream
from zarr_gpu.stores.local import LocalStore, files, linux
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.stores.local.writer import LocalWriter, StagedFile, reporting, sync, sync_folders, write_at
from zarr_gpu.stores.writers import BufferedUpload, key_lock
from zarr_gpu.tables import CHANGED, MISSING, Bytes, offsets_of
from zarr_gpu.threads import PerProcess, parallel_map

# https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT

STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
BLOCK_BYTES = 4 * MiB
# An entry takes about 100 bytes, so this holds ten million.
MAX_DIRECTORY_BYTES = 1 * GiB

_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 1, 8, 0x800
_IN_ZIP64 = 0xFFFFFFFF  # stands for a value that is in the extra field
_PLAIN_VERSION, _ZIP64_VERSION, _MADE_ON_UNIX = 20, 45, 3 << 8


class Entry(NamedTuple):
    offset: int  # of its local header
    size: int
    stored_size: int
    crc: int
    method: int
    flags: int
    time: int
    date: int
    attributes: int


def _dos_time(moment: tuple[int, ...]) -> tuple[int, int]:
    year, month, day, hour, minute, second = moment[:6]
    return hour << 11 | minute << 5 | second // 2, min(max(year - 1980, 0), 127) << 9 | month << 5 | day


def new_entry(offset: int, size: int, crc: int) -> Entry:
    return Entry(offset, size, size, crc, STORED, _UTF8, *_dos_time(time.localtime()), 0o100644 << 16)


def moved_entry(entry: Entry, offset: int) -> Entry:
    return entry._replace(offset=offset, flags=entry.flags & ~_SIZES_FOLLOW)


def checksum(data: Buffer, crc: int = 0) -> int:
    from isal import isal_zlib

    return isal_zlib.crc32(data, crc)


def _common_fields(name: str, entry: Entry, large: bool) -> tuple[bytes, tuple[int, ...]]:
    encoded = name.encode("utf-8" if entry.flags & _UTF8 else "cp437")
    if len(encoded) > 0xFFFF:
        raise ValueError(f"a name in a zip file has at most 65,535 bytes, not {len(encoded)}")
    sizes = (_IN_ZIP64, _IN_ZIP64) if large else (entry.stored_size, entry.size)
    version = _ZIP64_VERSION if large else _PLAIN_VERSION
    return encoded, (version, entry.flags, entry.method, entry.time, entry.date, entry.crc, *sizes, len(encoded))


def local_header(name: str, entry: Entry) -> bytes:
    large = max(entry.size, entry.stored_size) >= _IN_ZIP64
    extra = struct.pack("<2H2Q", 1, 16, entry.size, entry.stored_size) if large else b""
    encoded, fields = _common_fields(name, entry, large)
    return LOCAL_HEADER.pack(b"PK\3\4", *fields, len(extra)) + encoded + extra


def central_header(name: str, entry: Entry) -> bytes:
    large = max(entry.size, entry.stored_size, entry.offset) >= _IN_ZIP64
    extra = struct.pack("<2H3Q", 1, 24, entry.size, entry.stored_size, entry.offset) if large else b""
    encoded, fields = _common_fields(name, entry, large)
    place = (0, 0, 0, entry.attributes, _IN_ZIP64 if large else entry.offset)
    return _CENTRAL_HEADER.pack(b"PK\1\2", _MADE_ON_UNIX | fields[0], *fields, len(extra), *place) + encoded + extra


def directory_bytes(headers: Collection[bytes], offset: int, comment: bytes = b"") -> bytes:
    """All that follows the last entry, which ends at `offset`."""
    joined, count = b"".join(headers), len(headers)
    size, large = len(joined), b""
    if count >= 0xFFFF or offset + size >= _IN_ZIP64:
        large = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *[_ZIP64_VERSION] * 2, 0, 0, count, count, size, offset)
        large += struct.pack("<4sIQI", b"PK\6\7", 0, offset + size, 1)
    count, size, offset = min(count, 0xFFFF), min(size, _IN_ZIP64), min(offset, _IN_ZIP64)
    return joined + large + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, size, offset, len(comment)) + comment


def evident_data_offset(name: str, entry: Entry, record_offsets: Container[int]) -> int | None:
    """Where an entry's bytes start, if the next record leaves its local header room for nothing but the name."""
    start = entry.offset + LOCAL_HEADER.size + len(name)
    is_plain = name.isascii() and not entry.flags & _ENCRYPTED
    return start if is_plain and start + entry.stored_size in record_offsets else None


def data_offset(name: str, entry: Entry, header: Buffer) -> int:
    """Where an entry's bytes start, from the fixed part of its local header."""
    if len(header) != LOCAL_HEADER.size or bytes(header[:4]) != b"PK\3\4":
        raise CorruptChunkError(f"{name}: the zip entry's header is damaged")
    if entry.flags & _ENCRYPTED:
        raise UnsupportedError(f"{name}: the zip entry is encrypted")
    return entry.offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack(header)[-2:])


class _RangedFile(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read, self._position = size, read, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        if size > MAX_DIRECTORY_BYTES:
            raise ValueError(f"its directory has {size} bytes; the limit is {MAX_DIRECTORY_BYTES}")
        self._position += size
        return self._read(self._position - size, size) if size else b""


def read_directory(name: str, size: int, read: Callable[[int, int], bytes]) -> tuple[dict[str, Entry], int, bytes]:
    """The last entry of each name, where the directory starts, and the file's comment."""
    import zipfile

    try:
        archive = zipfile.ZipFile(_RangedFile(size, read))
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OSError) as error:
        # zipfile takes any OSError near the end for a sign that this is no zip file.
        for cause in (error, error.__context__):
            if isinstance(cause, StoreError):
                raise cause from None
        raise StoreError(f"{name} is not a sound zip file: {error}") from None
    entries = {}
    for info in archive.infolist():
        sizes_agree = (
            info.compress_type != STORED or info.flag_bits & _ENCRYPTED or info.file_size == info.compress_size
        )
        inside = 0 <= info.header_offset <= archive.start_dir - info.compress_size
        if not (sizes_agree and inside and info.file_size < 1 << 62):
            raise StoreError(f"{name} is not a sound zip file: {info.filename!r} has an impossible place or size")
        fields = info.header_offset, info.file_size, info.compress_size, info.CRC, info.compress_type, info.flag_bits
        entries[info.filename] = Entry(*fields, *_dos_time(info.date_time), info.external_attr)
    return entries, archive.start_dir, archive.comment


def with_slashes(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Some tools of Windows part folders by backslashes. Without any, the result is `entries` itself."""
    if "\\" not in "".join(entries):
        return entries
    return {name.replace("\\", "/"): entry for name, entry in entries.items()}


def _decompressor(name: str, entry: Entry, first: bytes) -> tuple[Any, bytes]:
    if entry.method == _DEFLATE:
        return zlib.decompressobj(-15), first
    if entry.method == _BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), first
    if entry.method == _LZMA:
        import lzma

        # After a version and a length come the five bytes that also start an .lzma file, which then has the size.
        header = first[4:9] + struct.pack("<Q", entry.size)
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=2 * GiB), header + first[9:]
    raise UnsupportedError(f"{name}: zip compression method {entry.method} is not supported")


def _decompress(name: str, entry: Entry, blocks: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = None
    for block in blocks:
        if decompressor is None:
            decompressor, block = _decompressor(name, entry, block)
        while not decompressor.eof:
            try:
                output = decompressor.decompress(block, BLOCK_BYTES)
            except Exception as error:  # each library has its own class
                raise CorruptChunkError(f"{name}: the zip entry does not decompress: {error}") from None
            if not output:
                break
            yield output
            block = getattr(decompressor, "unconsumed_tail", b"")


def expand_entry(name: str, entry: Entry, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """An entry's content in bounded blocks, checked against its declared size and checksum."""
    size = crc = 0
    for block in blocks if entry.method == STORED else _decompress(name, entry, blocks):
        size, crc = size + len(block), checksum(block, crc)
        if size > entry.size:
            break
        yield block
    check_entry(name, entry, size, crc)


def check_entry(name: str, entry: Entry, size: int, crc: int) -> None:
    if (size, crc) != (entry.size, entry.crc):
        raise CorruptChunkError(f"{name}: the zip entry does not match its size and checksum")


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
        requests = ByteRanges([self._key], np.zeros(len(size), np.int64), start, size, np.array([version]))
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

        entries, offset, _ = read_directory(self._name, size, read)
        self._cache.last = directory = Directory(with_slashes(entries), offset, version, bool(answers.settled[0]))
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

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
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
                start = evident_data_offset(name, directory.entries[name], directory.record_offsets)
            if start is None:
                unknown.append(name)
            else:
                starts[name] = start
        if unknown:
            headers = np.empty((len(unknown), LOCAL_HEADER.size), np.uint8)
            offsets = [directory.entries[name].offset for name in unknown]
            self._read_into(directory.version, offsets, [LOCAL_HEADER.size] * len(unknown), headers.reshape(-1), 1)
            for name, header in zip(unknown, headers, strict=True):
                start = data_offset(f"{self._name}/{name}", directory.entries[name], header)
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
        return expand_entry(f"{self._name}/{name}", entry, blocks)

    def _fetch(self, directory: Directory, requests: ByteRanges, buffer: Bytes, threads: int) -> Answers:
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
        parallel_map(lambda row: check_entry(*row[:2], len(row[2]), checksum(row[2])), whole, checkers)
        # An entry that claims to be empty has nothing to copy, but is checked like any other.
        compressed = [
            (self._expand(directory, names[index], data_offsets[names[index]]), copies)
            for index, entry in enumerate(entries)
            if entry and entry.method != STORED and ((copies := place(index, entry)) or not entry.size)
        ]
        expanders = max(threads, self._concurrency)
        parallel_map(lambda row: copy_from_stream(*row), compressed, expanders)
        return filling.answers()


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
        entries, end, comment = read_directory(name, size, lambda at, count: os.pread(descriptor, count, at))
        draft = cls(end, max(0, end - sum(_extent(*item) for item in entries.items())), comment)
        if (renamed := with_slashes(entries)) is not entries:
            draft.dead_bytes = end  # so that every entry is written again, under its new name
        for key, entry in renamed.items():
            draft._enter(key, entry)
        return draft

    def _enter(self, name: str, entry: Entry) -> None:
        self.entries[name], self._headers[name] = entry, central_header(name, entry)

    def _stored_range(self, descriptor: int, name: str) -> tuple[int, int]:
        entry = self.entries[name]
        start = data_offset(name, entry, os.pread(descriptor, LOCAL_HEADER.size, entry.offset))
        return start, start + entry.stored_size

    def read(self, descriptor: int, name: str) -> bytes:
        blocks = read_blocks(descriptor, *self._stored_range(descriptor, name))
        return b"".join(expand_entry(name, self.entries[name], blocks))

    def remove(self, name: str) -> None:
        if name in self.entries:
            self.dead_bytes += _extent(name, self.entries.pop(name))
            del self._headers[name]

    def add(self, descriptor: int, name: str, parts: Parts) -> None:
        size = crc = 0
        for part in parts:
            if len(part):
                size, crc = size + memoryview(part).nbytes, checksum(part, crc)
        entry = new_entry(self.end, size, crc)
        self.end = write_at(descriptor, [local_header(name, entry), *parts], self.end)
        self.remove(name)
        self._enter(name, entry)

    def compacted(self, source: int, target: int) -> "Draft":
        """Copies the living entries to an empty file."""
        draft = Draft(comment=self.comment)
        for name, entry in self.entries.items():
            moved = moved_entry(entry, draft.end)
            start = write_at(target, [local_header(name, moved)], draft.end)
            draft.end = copy_range(source, *self._stored_range(source, name), target, start)
            draft._enter(name, moved)
        return draft

    def finish(self, descriptor: int) -> None:
        tail = directory_bytes(self._headers.values(), self.end, self.comment)
        os.ftruncate(descriptor, write_at(descriptor, [tail], self.end))


def _extent(name: str, entry: Entry) -> int:
    return LOCAL_HEADER.size + len(name.encode()) + entry.stored_size


# A writer's changes go to a second file, which is renamed over the first if its context ends without an error. Copying
# a large file for each small write would be quadratic, so the file that loses the name is kept as a hidden spare: the
# next time it needs only the entries that it lacks.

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


class ZipStore(Store):
    """The zip file at `path`, or with that key in the store `within`; `root` is a folder inside it.

    The file is whole after every write, so closing is optional. Only a local one can be written.
    """

    def __init__(self, path: str | os.PathLike[str], *, within: Store | None = None, root: str = "") -> None:
        self._key = os.fspath(path)
        if isinstance(within, LocalStore):
            self._key, within = f"{within.root}/{self._key}", None
        if within is None:
            folder, self._key = os.path.split(os.path.realpath(os.path.expanduser(self._key)))
            within = LocalStore(folder)
        self._source: Store = within
        self._path = f"{within.name.removesuffix('/')}/{self._key}"
        self._prefix = f"{root.strip('/')}/" if root.strip("/") else ""
        check_prefix(self._prefix)
        self.concurrency, self.gap_bytes = within.concurrency, within.gap_bytes
        self.recheck_seconds = within.recheck_seconds
        self._cache = DirectoryCache()
        self._archive: Archive | None = None  # keeps the spare file while this store lives

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_archive": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deletes the spare file now, and not when the store is collected. The store can still be used."""
        if self._archive:
            archive_at(self._path).published = None

    def whole(self) -> tuple["ZipStore", str]:
        """The store at the top of the zip file, and this one's path in it."""
        top = copy.copy(self)
        top._prefix = ""
        return top, self._prefix.removesuffix("/")

    @property
    def name(self) -> str:
        return f"{self._path}/{self._prefix}".removesuffix("/")

    @property
    def identity(self) -> Hashable:
        return self._source.identity, self._key, self._prefix

    def address(self) -> Hashable | None:
        return (source := self._source.address()) and (source, self._key, self._prefix)

    @property
    def file(self) -> str:
        """The path or the URL of the zip file."""
        return self._path

    def hidden_name(self, prefix: str, purpose: str) -> str:
        """For a file or a folder beside the zip file that serves the node at `prefix`."""
        node = zlib.crc32(f"{self._key}/{self._prefix}{prefix}".encode(errors="replace"))
        return f".{self._key[:50]}.{node:08x}.{purpose}{HIDDEN_SUFFIX}"

    def stamp(self, key: str) -> Hashable | None:
        return self._source.stamp(self._key)

    def lease_key(self, prefix: str) -> tuple[Store, str]:
        """Beside the file, since each change of an entry rewrites the directory."""
        is_local = isinstance(self._source, LocalStore)
        return (self._source, self.hidden_name(prefix, "lease")) if is_local else super().lease_key(prefix)

    @contextmanager
    def snapshot(self) -> Iterator[ZipReader]:
        with self._source.snapshot() as reader:
            yield ZipReader(self._source, reader, self._key, self._prefix, self._cache, written_directory(self._path))

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        with self.snapshot() as reader:
            return reader.fetch(requests, buffer, threads)

    def _lacks_folder(self) -> bool:
        return isinstance(self._source, LocalStore) and not os.path.lexists(self._source.root)

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        if self._lacks_folder():
            return [None] * len(keys)
        with self.snapshot() as reader:
            return reader.read(keys, limit_bytes)

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return children(self._entries_under(prefix), self._prefix + prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((key, entry.size) for key, entry in self._files_under(prefix))

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return ((key, (entry.size, entry.crc)) for key, entry in self._files_under(prefix))

    def _files_under(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        for name, entry in self._entries_under(prefix).items():
            if not name.endswith("/"):
                yield name[len(self._prefix) :], entry

    def _entries_under(self, prefix: str) -> dict[str, Entry]:
        def entries(directory: Directory) -> dict[str, Entry]:
            return {name: directory.entries[name] for name in directory.names_under(self._prefix + prefix)}

        if self._lacks_folder():
            return {}
        with self.snapshot() as reader:
            return reader.with_directory(entries) or {}

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        if not isinstance(self._source, LocalStore):
            raise ReadOnlyError(f"{self.name} cannot be written to: write a local zip file and upload it")
        self._archive = archive_at(self._path)
        return zip_writer(self, self._archive, self._prefix, durable)
