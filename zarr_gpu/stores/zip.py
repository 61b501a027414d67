"""A store that is a zip file: the file's format, reading it, and writing it, in that order.

A read takes the central directory once, and then fetches entries by range from the store that holds the file, so a
zip file reads alike from a disk and from a server.

A write goes to a second file, which is renamed over the first if it ends without an error. Copying a large file for
each small write would be quadratic. So the file that loses the name is kept as a hidden standby, which the next write
brings up to date with only the entries that it lacks.

https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT
"""

import copy
import io
import itertools
import os
import re
import struct
import threading
import time
import weakref
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from zarr_gpu.errors import CorruptChunkError, ReadOnlyError, StoreError, UnsupportedError
from zarr_gpu.limits import MAX_CHUNK_BYTES, MAX_METADATA_BYTES, GiB, KiB, MiB
from zarr_gpu.stores import ozx
from zarr_gpu.stores.base import (
    ANY_VERSION,
    DOCUMENT_NAMES,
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
    is_hidden,
)
from zarr_gpu.stores.filling import Copy, Filling, copy_from_stream
from zarr_gpu.stores.local import LocalStore, files, linux
from zarr_gpu.stores.local.locks import locked, no_locks_error
from zarr_gpu.stores.local.writer import LocalWriter, StagedFile, reporting, sync, sync_folders, write_at
from zarr_gpu.stores.writers import BufferedUpload, key_lock
from zarr_gpu.tables import CHANGED, MISSING, Bytes, offsets_of
from zarr_gpu.threads import PerProcess, parallel_map

T = TypeVar("T")

_STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
BLOCK_BYTES = 4 * MiB
# An entry takes about 100 bytes, so this holds ten million.
_MAX_DIRECTORY_BYTES = 1 * GiB

_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 1, 8, 0x800
_IN_ZIP64 = 0xFFFFFFFF  # stands for a value that is in the extra field
_PLAIN_VERSION, _ZIP64_VERSION, _MADE_ON_UNIX = 20, 45, 3 << 8

# A remote zip file that is replaced this often during one fetch is not going to be read.
_ATTEMPTS = 5
# The end record lies within this many bytes of the end, with the directory of a small file before it.
_TAIL_BYTES = 66_000
# A file this small is copied as quickly as a standby is brought up to date.
_SMALL_BYTES = 256 * KiB
# What macOS and Windows add to a zip file of a folder.
_DESKTOP_FILES = re.compile(r"__MACOSX/|(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$", re.DOTALL)


class Entry(NamedTuple):
    """One file of a zip file, as the central directory describes it."""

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
    return Entry(offset, size, size, crc, _STORED, _UTF8, *_dos_time(time.localtime()), 0o100644 << 16)


def _moved_entry(entry: Entry, offset: int) -> Entry:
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
    return _LOCAL_HEADER.pack(b"PK\3\4", *fields, len(extra)) + encoded + extra


def central_header(name: str, entry: Entry) -> bytes:
    large = max(entry.size, entry.stored_size, entry.offset) >= _IN_ZIP64
    extra = struct.pack("<2H3Q", 1, 24, entry.size, entry.stored_size, entry.offset) if large else b""
    encoded, fields = _common_fields(name, entry, large)
    place = (0, 0, 0, entry.attributes, _IN_ZIP64 if large else entry.offset)
    return _CENTRAL_HEADER.pack(b"PK\1\2", _MADE_ON_UNIX | fields[0], *fields, len(extra), *place) + encoded + extra


def directory_bytes(headers: Collection[bytes], offset: int, comment: bytes = b"", is_zip64: bool = False) -> bytes:
    """Return all that follows the last entry, which ends at `offset`."""
    joined, count = b"".join(headers), len(headers)
    size, large = len(joined), b""
    if is_zip64 or count >= 0xFFFF or offset + size >= _IN_ZIP64:
        large = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *[_ZIP64_VERSION] * 2, 0, 0, count, count, size, offset)
        large += struct.pack("<4sIQI", b"PK\6\7", 0, offset + size, 1)
    count, size, offset = min(count, 0xFFFF), min(size, _IN_ZIP64), min(offset, _IN_ZIP64)
    return joined + large + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, size, offset, len(comment)) + comment


def _evident_data_offset(name: str, entry: Entry, record_offsets: Container[int]) -> int | None:
    """Return where an entry's bytes start, if the next record leaves its local header room for nothing but the name."""
    start = entry.offset + _LOCAL_HEADER.size + len(name)
    is_plain = name.isascii() and not entry.flags & _ENCRYPTED
    return start if is_plain and start + entry.stored_size in record_offsets else None


def _data_offset(name: str, entry: Entry, header: Buffer) -> int:
    """Return where an entry's bytes start, from the fixed part of its local header."""
    if len(header) != _LOCAL_HEADER.size or bytes(header[:4]) != b"PK\3\4":
        raise CorruptChunkError(f"{name}: the zip entry's header is damaged")
    if entry.flags & _ENCRYPTED:
        raise UnsupportedError(f"{name}: the zip entry is encrypted")
    return entry.offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header)[-2:])


class _RangedFile(io.RawIOBase):
    """A function that reads ranges, as the file that `zipfile` wants."""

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
        if size > _MAX_DIRECTORY_BYTES:
            raise ValueError(f"its directory has {size} bytes; the limit is {_MAX_DIRECTORY_BYTES}")
        self._position += size
        return self._read(self._position - size, size) if size else b""


def read_directory(name: str, size: int, read: Callable[[int, int], bytes]) -> tuple[dict[str, Entry], int, bytes]:
    """Return the last entry of each name, where the directory starts, and the file's comment."""
    import zipfile

    try:
        archive = zipfile.ZipFile(_RangedFile(size, read))
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OSError) as error:
        # zipfile takes any OSError near the end for a sign that this is no zip file.
        for cause in (error, error.__context__):
            if isinstance(cause, StoreError):
                raise cause from None
        raise StoreError(f"{name} is not a valid zip file: {error}") from None
    entries = {}
    for info in archive.infolist():
        sizes_agree = (
            info.compress_type != _STORED or info.flag_bits & _ENCRYPTED or info.file_size == info.compress_size
        )
        inside = 0 <= info.header_offset <= archive.start_dir - info.compress_size
        if not (sizes_agree and inside and info.file_size < 1 << 62):
            raise StoreError(f"{name} is not a valid zip file: {info.filename!r} has an impossible place or size")
        fields = info.header_offset, info.file_size, info.compress_size, info.CRC, info.compress_type, info.flag_bits
        entries[info.filename] = Entry(*fields, *_dos_time(info.date_time), info.external_attr)
    return entries, archive.start_dir, archive.comment


def _with_slashes(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Replace the backslashes that some tools of Windows put in names. Without any, return `entries` itself."""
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


def _expand_entry(name: str, entry: Entry, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield an entry's content in bounded blocks, checked against its declared size and checksum."""
    size = crc = 0
    for block in blocks if entry.method == _STORED else _decompress(name, entry, blocks):
        size, crc = size + len(block), checksum(block, crc)
        if size > entry.size:
            break
        yield block
    _check_entry(name, entry, size, crc)


def _check_entry(name: str, entry: Entry, size: int, crc: int) -> None:
    if (size, crc) != (entry.size, entry.crc):
        raise CorruptChunkError(f"{name}: the zip entry does not match its size and checksum")


class _ReplacedError(Exception):
    """The zip file is no longer the one whose directory was read."""


@dataclass(eq=False)
class _Directory:
    """The central directory of one version of a zip file."""

    entries: dict[str, Entry]
    offset: int  # its own, where the entries end
    version: int
    settled: bool
    data_offsets: dict[str, int] = field(default_factory=dict)  # as their local headers state them
    _folders_before: dict[str, str] = field(default_factory=dict)

    @cached_property
    def record_offsets(self) -> set[int]:
        return {self.offset, *(entry.offset for entry in self.entries.values())}

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.entries)

    def has_folder(self, prefix: str) -> bool:
        place = bisect_left(self._sorted_names, prefix)
        return place < len(self.entries) and self._sorted_names[place].startswith(prefix)

    def names_under(self, prefix: str) -> list[str]:
        names, length = self._sorted_names, len(prefix)
        return names[bisect_left(names, prefix) : bisect_right(names, prefix, key=lambda name: name[:length])]

    def _has_node(self, prefix: str) -> bool:
        return any(prefix + name in self.entries for name in DOCUMENT_NAMES)

    def _store_folder(self) -> str:
        """Return the folder that has all the files, if it is a node, as in a zip file made of a store's folder."""
        names = [name for name in self.entries if not (name.endswith("/") or _DESKTOP_FILES.match(name))]
        common = os.path.commonprefix(names)  # noqa: RUF071
        folder = common[: common.rfind("/") + 1]
        # The folder may be named in a path or left out, so a member of the same name could not be told from it.
        return folder if self._has_node(folder) and not self.has_folder(folder + folder[: folder.find("/") + 1]) else ""

    def folder_before(self, prefix: str) -> str:
        """Return the store's folder if `prefix` is meant to lie in it, and otherwise nothing."""
        if prefix not in self._folders_before:
            folder = "" if self._has_node(prefix) else self._store_folder()
            self._folders_before[prefix] = folder if folder and self.has_folder(folder + prefix) else ""
        return self._folders_before[prefix]


class _Root(NamedTuple):
    """Where a store's keys lie in its zip file."""

    prefix: str
    may_skip_folder: bool  # a key may leave out a folder that holds the whole store

    def prefix_for(self, key: str, directory: _Directory | None) -> str:
        """Return what goes before `key` in the name of its entry."""
        if not (self.may_skip_folder and directory and (folder := directory.folder_before(self.prefix))):
            return self.prefix
        names_folder = (self.prefix + key).startswith(folder[: folder.find("/") + 1])
        return self.prefix if names_folder else folder + self.prefix

    def name_of(self, key: str, directory: _Directory | None) -> str:
        return self.prefix_for(key, directory) + key


class _DirectoryCache:
    """The last directory that a store read. It is not pickled."""

    def __init__(self) -> None:
        self.last: _Directory | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _DirectoryCache, ()


class _ZipReader(Reader):
    """One snapshot. It keeps to one directory until the zip file turns out to have been replaced."""

    def __init__(
        self, source: Store, reader: Reader, key: str, root: _Root, last: _DirectoryCache, written: _Directory | None
    ) -> None:
        """`written` is what this process last wrote to the file, which saves parsing it after each write."""
        self._written = written
        self._reader, self._key, self._root, self._cache = reader, key, root, last
        self._name = f"{source.name}/{key}"
        self._concurrency = source.concurrency
        self._directory: _Directory | None = None
        self._lock = threading.Lock()

    def _ask(self, version: int, starts: Sequence[int], sizes: Sequence[int], out: Bytes, threads: int = 1) -> Answers:
        start, size = np.array(starts, np.int64), np.array(sizes, np.int64)
        requests = ByteRanges([self._key], np.zeros(len(size), np.int64), start, size, np.array([version]))
        answers = self._reader.fetch(requests, out, threads)
        if answers.status[0] == CHANGED:
            raise _ReplacedError
        return answers

    def _read_into(self, version: int, starts: Sequence[int], sizes: Sequence[int], out: Bytes, threads: int) -> None:
        """Fill `out` with the ranges, back to back."""
        answers = self._ask(version, starts, sizes, out, threads)
        if answers.size.tolist() != list(sizes):
            raise CorruptChunkError(f"{self._name}: an entry reaches past the end of the zip file")
        if (answers.offset != offsets_of(answers.size)).any():
            out[:] = np.concatenate([out[at : at + size] for at, size in zip(answers.offset, sizes, strict=True)])

    def _read(self, version: int, start: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self._read_into(version, [start], [size], out, 1)
        return out.tobytes()

    def _load(self) -> _Directory | None:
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
        self._cache.last = directory = _Directory(_with_slashes(entries), offset, version, bool(answers.settled[0]))
        return directory

    def with_directory(self, use: Callable[[_Directory], T]) -> T | None:
        """Call `use`, and again if the file is replaced meanwhile. Return None if there is no zip file."""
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
        def read(directory: _Directory) -> list[bytes | None]:
            names = [self._root.name_of(key, directory) for key in keys]
            found = {name: directory.entries[name] for name in names if name in directory.entries}
            for name, entry in found.items():
                check_size(name, entry.size, limit_bytes)
            starts = self._locate(directory, dict.fromkeys(found, True))
            values = parallel_map(
                lambda name: b"".join(self._expand(directory, name, starts[name])), list(found), self._concurrency or 1
            )
            contents = dict(zip(found, values, strict=True))
            return [contents.get(name) for name in names]

        return self.with_directory(read) or [None] * len(keys)

    def _locate(self, directory: _Directory, is_whole: Mapping[str, bool]) -> dict[str, int]:
        """Find where each entry's bytes start. A header costs a request, which a checksum makes needless for most."""
        starts, unknown = {}, []
        for name, will_be_checked in is_whole.items():
            start = directory.data_offsets.get(name)
            if start is None and will_be_checked:
                start = _evident_data_offset(name, directory.entries[name], directory.record_offsets)
            if start is None:
                unknown.append(name)
            else:
                starts[name] = start
        if unknown:
            headers = np.empty((len(unknown), _LOCAL_HEADER.size), np.uint8)
            offsets = [directory.entries[name].offset for name in unknown]
            self._read_into(directory.version, offsets, [_LOCAL_HEADER.size] * len(unknown), headers.reshape(-1), 1)
            for name, header in zip(unknown, headers, strict=True):
                start = _data_offset(f"{self._name}/{name}", directory.entries[name], header)
                starts[name] = directory.data_offsets[name] = start
        return starts

    def _expand(self, directory: _Directory, name: str, start: int) -> Iterator[bytes]:
        entry = directory.entries[name]
        if entry.size > MAX_CHUNK_BYTES:
            raise StoreError(f"{self._name}/{name} expands to {entry.size} bytes; the limit is {MAX_CHUNK_BYTES}")
        end = start + entry.stored_size
        blocks = (
            self._read(directory.version, at, min(BLOCK_BYTES, end - at)) for at in range(start, end, BLOCK_BYTES)
        )
        return _expand_entry(f"{self._name}/{name}", entry, blocks)

    def _fetch(self, directory: _Directory, requests: ByteRanges, buffer: Bytes, threads: int) -> Answers:
        filling = Filling(requests, buffer)
        names = [self._root.name_of(key, directory) for key in requests.keys]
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
            elif entry.method == _STORED:
                for start, target in place(index, entry):
                    starts.append(data_offsets[name] + start)
                    sizes.append(len(target))
                    if len(target) == entry.size:
                        whole.append((f"{self._name}/{name}", entry, target))
        if sizes:
            self._read_into(directory.version, starts, sizes, buffer[: filling.used_bytes], threads)
        checkers = min(threads, 1 + filling.used_bytes // (2 * MiB))
        parallel_map(lambda row: _check_entry(*row[:2], len(row[2]), checksum(row[2])), whole, checkers)
        # An entry that claims to be empty has nothing to copy, but is checked like any other.
        compressed = [
            (self._expand(directory, names[index], data_offsets[names[index]]), copies)
            for index, entry in enumerate(entries)
            if entry and entry.method != _STORED and ((copies := place(index, entry)) or not entry.size)
        ]
        expanders = max(threads, self._concurrency)
        parallel_map(lambda row: copy_from_stream(*row), compressed, expanders)
        return filling.answers()


def _read_blocks(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        block = os.pread(descriptor, min(BLOCK_BYTES, end - start), start)
        if not block:
            raise StoreError("a zip entry reaches past the end of its file")
        start += len(block)
        yield block


def _copy_range(source: int, start: int, end: int, target: int, position: int) -> int:
    for block in _read_blocks(source, start, end):
        position = write_at(target, [block], position)
    return position


@dataclass(eq=False)
class _Contents:
    """The entries of a file that is being written, and where they end. The file itself is passed to each call."""

    end: int = 0
    dead_bytes: int = 0  # before `end`, of entries that were replaced or deleted
    comment: bytes = b""
    entries: dict[str, Entry] = field(default_factory=dict)
    _headers: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, descriptor: int) -> "_Contents":
        if not (size := os.fstat(descriptor).st_size):
            return cls()
        entries, end, comment = read_directory(name, size, lambda at, count: os.pread(descriptor, count, at))
        contents = cls(end, max(0, end - sum(_extent(*item) for item in entries.items())), comment)
        if (renamed := _with_slashes(entries)) is not entries:
            contents.dead_bytes = end  # so that every entry is written again, under its new name
        for key, entry in renamed.items():
            contents._enter(key, entry)
        return contents

    def _enter(self, name: str, entry: Entry) -> None:
        self.entries[name], self._headers[name] = entry, central_header(name, entry)

    def _stored_range(self, descriptor: int, name: str) -> tuple[int, int]:
        entry = self.entries[name]
        start = _data_offset(name, entry, os.pread(descriptor, _LOCAL_HEADER.size, entry.offset))
        return start, start + entry.stored_size

    def read(self, descriptor: int, name: str) -> bytes:
        blocks = _read_blocks(descriptor, *self._stored_range(descriptor, name))
        return b"".join(_expand_entry(name, self.entries[name], blocks))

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

    def compacted(self, source: int, target: int) -> "_Contents":
        """Copy the living entries to an empty file."""
        contents = _Contents(comment=self.comment)
        for name, entry in self.entries.items():
            moved = _moved_entry(entry, contents.end)
            start = write_at(target, [local_header(name, moved)], contents.end)
            contents.end = _copy_range(source, *self._stored_range(source, name), target, start)
            contents._enter(name, moved)
        return contents

    def arrange_as_ozx(self, descriptor: int) -> bool:
        """Order the directory, and set the comment. Return whether the entries lie in that order too."""
        names = ozx.in_order(self.entries)
        self.entries = {name: self.entries[name] for name in names}
        self._headers = {name: self._headers[name] for name in names}
        if (root := self.entries.get(ozx.ROOT_DOCUMENT)) and root.size <= MAX_METADATA_BYTES:
            self.comment = ozx.comment_for(self.read(descriptor, ozx.ROOT_DOCUMENT)) or self.comment
        return all(a.offset < b.offset for a, b in itertools.pairwise(self.entries.values()))

    def finish(self, descriptor: int, is_zip64: bool = False) -> None:
        tail = directory_bytes(self._headers.values(), self.end, self.comment, is_zip64)
        os.ftruncate(descriptor, write_at(descriptor, [tail], self.end))


def _extent(name: str, entry: Entry) -> int:
    return _LOCAL_HEADER.size + len(name.encode()) + entry.stored_size


class _OwnFile:
    """A file that this process wrote. It stays open while this lives, so that no other file can get its inode."""

    def __init__(self, descriptor: int, end: int) -> None:
        self.end, self._status = end, os.fstat(descriptor)  # the end of its entries
        self.descriptor = os.dup(descriptor)
        # Called outright where that can be: freeing a file takes time, and Ctrl-C within a finalizer is lost.
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def is_at(self, path: str) -> bool:
        """Whether the path leads to this file, and it has not changed."""
        try:
            now = os.stat(path)
        except FileNotFoundError:
            return False
        return os.path.samestat(now, self._status) and (now.st_mtime_ns, now.st_nlink) == (self._status.st_mtime_ns, 1)


class _Standby:
    """The previous version of a zip file, under a hidden name that goes when this object does."""

    def __init__(self, file: _OwnFile, path: str) -> None:
        self.file, self.path = file, path
        self._remove = weakref.finalize(self, _remove_standby, file, path, os.getpid())

    def close(self) -> None:
        self._remove()
        self.file.close()


def _remove_standby(file: _OwnFile, path: str, process: int) -> None:
    with suppress(OSError):
        if process == os.getpid() and os.path.samestat(os.stat(path), os.fstat(file.descriptor)):
            os.unlink(path)


class _Published(NamedTuple):
    """What a commit leaves for the next writer, which takes it away. So a failure leaves nothing half updated."""

    file: _OwnFile
    contents: _Contents
    standby: _Standby | None

    def close(self, keeps_file: bool = False) -> None:
        if self.standby:
            self.standby.close()
        if not keeps_file:
            self.file.close()


class _Archive:
    """What this process remembers of one zip file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.published: _Published | None = None
        self.directory: _Directory | None = None


_archives = PerProcess(weakref.WeakValueDictionary[str, _Archive])


def _archive_at(path: str) -> _Archive:
    with key_lock(path):
        return _archives().get(path) or _archives().setdefault(path, _Archive(path))


def _written_directory(path: str) -> _Directory | None:
    archive = _archives().get(path)
    return archive.directory if archive else None


class _Change:
    """The next version of the file. `cleanup` holds its lock."""

    def __init__(self, archive: _Archive, cleanup: ExitStack) -> None:
        self._archive, self._path, self._cleanup = archive, archive.path, cleanup
        folder, name = os.path.split(self._path)
        # Two names, since the published file becomes the standby before the standby is published.
        self._standby_paths = [f"{folder}/.{name}.{number}{HIDDEN_SUFFIX}" for number in (0, 1)]
        while not (held := cleanup.enter_context(locked(self._path))):
            with LocalWriter(folder, durable=True) as writer:
                writer.create(name, [directory_bytes([], 0)])
        if not held.exclusive:
            raise no_locks_error(self._path)
        last, archive.published = archive.published, None
        self._last = last if last and last.file.is_at(self._path) else None
        if last and not self._last:
            last.close()
        self._contents = self._last.contents if self._last else _Contents.of(self._path, held.descriptor)
        self._descriptor, self._mode = held.descriptor, os.fstat(held.descriptor).st_mode & 0o777
        self._staged: StagedFile | None = None
        self.has_changed = self._has_changed_documents = False

    def _stage(self) -> int:
        self._staged = self._cleanup.enter_context(closing(StagedFile(self._path, set())))
        return self._staged.descriptor

    def _switch_to_copy(self) -> None:
        standby = self._last.standby if self._last else None
        if standby and standby.file.is_at(standby.path) and not linux.is_open_elsewhere(standby.file.descriptor):
            target, copied = standby.file.descriptor, standby.file.end
            self._standby_paths.sort(key=standby.path.__ne__)
        else:
            for path in self._standby_paths:  # a killed writer's too
                with suppress(FileNotFoundError):
                    os.unlink(path)
            target, copied = self._stage(), 0
        _copy_range(self._descriptor, copied, self._contents.end, target, copied)
        self._descriptor, self.has_changed = target, True

    def put(self, name: str, parts: Parts | None) -> None:
        if not self.has_changed and (parts is not None or name in self._contents.entries):
            self._switch_to_copy()
        self._has_changed_documents |= ozx.is_document(name)
        if parts is None:
            self._contents.remove(name)
        else:
            self._contents.add(self._descriptor, name, parts)

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        if name not in self._contents.entries:
            return None
        check_size(name, self._contents.entries[name].size, limit_bytes)
        return self._contents.read(self._descriptor, name)

    def commit(self, durable: bool) -> None:
        if not self.has_changed:
            self._archive.published = self._last
            return
        contents, last = self._contents, self._last
        small = contents.end - contents.dead_bytes < _SMALL_BYTES
        is_ozx = ozx.is_ozx(self._path, contents.comment)
        is_out_of_order = is_ozx and self._has_changed_documents and not contents.arrange_as_ozx(self._descriptor)
        if contents.dead_bytes > (0 if small else contents.end // 3) or (small and is_out_of_order):
            source, self._descriptor = self._descriptor, self._stage()
            contents, last = contents.compacted(source, self._descriptor), None
        contents.finish(self._descriptor, is_zip64=is_ozx)
        with suppress(PermissionError):  # some file systems have no modes
            os.fchmod(self._descriptor, self._mode)
        if durable:
            sync(self._descriptor)
        else:
            os.close(os.dup(self._descriptor))  # a network file system reports a full disk at close
        file, standby = _OwnFile(self._descriptor, contents.end), None
        if last and not small:
            standby = _Standby(last.file, self._standby_paths[1])
            with suppress(OSError):  # without hard links, every change copies the file
                os.link(self._path, standby.path)
        if self._staged:
            self._staged.publish_over(exclusive=True)
        else:
            os.rename(self._standby_paths[0], self._path)
        version = files.describe(file.descriptor).version
        self._archive.directory = _Directory(dict(contents.entries), contents.end, version, settled=True)
        self._archive.published = _Published(file, contents, standby)
        if self._last:
            self._last.close(keeps_file=standby is not None)


class _ZipWriter(Writer):
    """Collects changes into one new version of the file, whose lock it holds from the first change on."""

    def __init__(self, store: Store, archive: _Archive, name_of: Callable[[str], str], cleanup: ExitStack) -> None:
        self._store, self._archive, self._name_of, self._cleanup = store, archive, name_of, cleanup
        self._lock = threading.Lock()
        self.change: _Change | None = None
        self.failure: BaseException | None = None

    def _begun(self) -> _Change:
        """A failed start may still hold the file's lock, for which this writer's other threads would wait forever."""
        if self.failure:
            raise self.failure
        try:
            self.change = self.change or _Change(self._archive, self._cleanup)
        except BaseException as error:
            self.failure = error
            raise
        return self.change

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        check_keys([key])
        return BufferedUpload(self, key)

    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        check_keys([key])
        with self._lock, reporting(self._archive.path):
            change = self._begun()
            if guard:
                guard()
            change.put(self._name_of(key), parts)

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        """`change` takes no lock, since it may wait for other writers. It runs again if one has changed the entry."""
        check_keys([key])
        name = self._name_of(key)
        with reporting(self._archive.path):
            while True:
                with self._lock:
                    old = (
                        self.change.read(name, limit_bytes) if self.change else self._store.read([key], limit_bytes)[0]
                    )
                parts = change(old)
                with self._lock:
                    now = self._begun()
                    if now.read(name, limit_bytes) == old:
                        return now.put(name, parts)
                    if not now.has_changed:
                        self.commit(durable=False)

    def commit(self, durable: bool) -> None:
        """Publish the changes, and give up the lock."""
        change, self.change = self.change, None
        if change:
            with reporting(self._archive.path), self._cleanup:
                change.commit(durable)
            if durable:
                sync_folders({os.path.dirname(self._archive.path)})


@contextmanager
def _zip_writer(store: Store, archive: _Archive, name_of: Callable[[str], str], durable: bool) -> Iterator[Writer]:
    """Make all the changes of the context, or none."""
    with ExitStack() as cleanup:
        writer = _ZipWriter(store, archive, name_of, cleanup)
        try:
            yield writer
            writer.commit(durable)
        finally:
            writer.change = writer.failure = None  # with its standby, which a traceback would keep


class ZipStore(Store):
    """A zip file. Passing a path or a URL that ends in `.zip` or `.ozx` as `store` gives one of these.

    The file is complete after every write, so closing it is optional. Only a local one can be written.

    Parameters
    ----------
    path : str or path-like
        The zip file, which is made at the first write.
    within : Store, optional
        The store that holds the file. `path` is then its key there.
    root : str, optional
        A folder in the zip file, at which the store starts.

    Raises
    ------
    ValueError
        If `root` has a part that is `.` or `..`.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> with zg.ZipStore("data.zip") as store:
    ...     _ = zg.create_array(store, name="x", data=[1, 2, 3])
    >>> zg.open_array("data.zip/x")[1:].tolist()
    [2, 3]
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
        prefix = f"{root.strip('/')}/" if root.strip("/") else ""
        check_prefix(prefix)
        # A zip file that is being built out of sight gets its members before its root.
        self._root = _Root(prefix, may_skip_folder=not is_hidden(self._path))
        self.concurrency, self.gap_bytes = within.concurrency, within.gap_bytes
        self.recheck_seconds = within.recheck_seconds
        self._cache = _DirectoryCache()
        self._archive: _Archive | None = None  # keeps the standby file while this store lives

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_archive": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the hidden copy that speeds up repeated writes now, and not when the store is collected.

        The store can still be used afterwards.
        """
        if self._archive:
            _archive_at(self._path).published = None

    def whole(self) -> tuple["ZipStore", str]:
        """Return the store at the top of the zip file, and this one's path in it."""
        top = copy.copy(self)
        top._root = _Root("", may_skip_folder=False)
        return top, self._root.prefix and self._root.prefix_for("", self._directory()).removesuffix("/")

    @property
    def name(self) -> str:
        return f"{self._path}/{self._root.prefix}".removesuffix("/")

    @property
    def identity(self) -> Hashable:
        return self._source.identity, self._key, self._root.prefix

    def address(self) -> Hashable | None:
        return (source := self._source.address()) and (source, self._key, self._root.prefix)

    @property
    def file(self) -> str:
        """The path or the URL of the zip file."""
        return self._path

    def hidden_name(self, prefix: str, purpose: str) -> str:
        """Return the name of a file or a folder beside the zip file that serves the node at `prefix`."""
        node = zlib.crc32(f"{self._key}/{self._root.prefix}{prefix}".encode(errors="replace"))
        return f".{self._key[:50]}.{node:08x}.{purpose}{HIDDEN_SUFFIX}"

    def stamp(self, key: str) -> Hashable | None:
        return self._source.stamp(self._key)

    def lease_key(self, prefix: str) -> tuple[Store, str]:
        """A lease lies beside the file, since each change of an entry rewrites the directory."""
        is_local = isinstance(self._source, LocalStore)
        return (self._source, self.hidden_name(prefix, "lease")) if is_local else super().lease_key(prefix)

    @contextmanager
    def snapshot(self) -> Iterator[_ZipReader]:
        with self._source.snapshot() as reader:
            yield _ZipReader(self._source, reader, self._key, self._root, self._cache, _written_directory(self._path))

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
        return children(self._entries_under(prefix), prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((key, entry.size) for key, entry in self._files_under(prefix))

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return ((key, (entry.size, entry.crc)) for key, entry in self._files_under(prefix))

    def _files_under(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        return ((key, entry) for key, entry in self._entries_under(prefix).items() if key and not key.endswith("/"))

    def _directory(self) -> _Directory | None:
        if self._lacks_folder():
            return None
        with self.snapshot() as reader:
            return reader.with_directory(lambda directory: directory)

    def _entries_under(self, prefix: str) -> dict[str, Entry]:
        """Return them by key."""
        if (directory := self._directory()) is None:
            return {}
        before = self._root.prefix_for(prefix, directory)
        return {name[len(before) :]: directory.entries[name] for name in directory.names_under(before + prefix)}

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        if not (isinstance(self._source, LocalStore) and self._source.holds_files):
            raise ReadOnlyError(f"{self.name} cannot be written to: write a local zip file and upload it")
        self._archive, directory = _archive_at(self._path), cache(self._directory)
        return _zip_writer(self, self._archive, lambda key: self._root.name_of(key, directory()), durable)
