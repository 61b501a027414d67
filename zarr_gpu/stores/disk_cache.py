"""A store that keeps what it reads from another on a local disk. It is built in three layers.

`Folder` keeps named entries within a bound. An entry is a file in one of 256 bins, and a ledger holds the bytes in each
bin. Writers hold the ledger's lock and charge it before they write, so a killed one leaves a count that is too high,
until its bin is next counted. Readers take no lock: what is half written or damaged fails its checksum.

`_Entries` keeps an object as a head, which is its size and version, and as blocks. A block's name includes the head,
so blocks of two versions cannot be mistaken for each other.

`_Fetch` fills a read from those blocks, asks the origin for the rest, and checks each object's version.
"""

import errno
import math
import os
import re
import stat
import struct
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.errors import MetadataError, ReadOnlyError, StoreError
from zarr_gpu.limits import KiB, MiB, byte_count
from zarr_gpu.metadata.fields import load_document
from zarr_gpu.stores.base import ANY_VERSION, WHOLE, Answers, Buffer, ByteRanges, Reader, Store, Writer, check_keys
from zarr_gpu.stores.filling import Copy, Filling, clip
from zarr_gpu.stores.local import files
from zarr_gpu.stores.local.files import failure
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.stores.local.store import LocalStore
from zarr_gpu.stores.local.writer import reporting, write_at
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.tables import CHANGED, MISSING, VALID, Bytes, cut_by_weight, run_starts
from zarr_gpu.threads import PerProcess, check_cancelled, parallel_map

# About a chunk. A block is fetched and checked whole; smaller ones would make millions of files.
BLOCK_BYTES = 256 * KiB
_HEAD = struct.Struct("<qq")
# Blocks can be far more than the ranges in them, so they are fetched in batches of this size.
_BATCH_BYTES = 64 * MiB
_ATTEMPTS = 8

_NAME_BYTES = 16
_ENTRY_NAME = re.compile(f"[0-9a-f]{{{2 * _NAME_BYTES}}}")
_BINS = 256  # by a name's first byte
_CHECKSUM_BYTES = 4
# What file systems round a file up to.
_PAGE_BYTES = 4 * KiB
# Listing a bin frees this share of it, so that each new entry pays for looking at only a few old ones.
_EVICTED_SHARE = 8
# A hit updates its entry's time of use no more often than this.
_TOUCH_SECONDS = 60
# The lock's holder may have been suspended. Reads then go on and keep nothing, and wait no more until it is free.
_LOCK_SECONDS = 1.0

#: The ledgers whose lock was last waited for in vain.
_stuck: set[str] = set()
_process_token = PerProcess(lambda: os.urandom(16))


def _checksum(name: bytes, data: Buffer) -> bytes:
    from fastcrc import crc32

    return crc32.iscsi(data, crc32.iscsi(name)).to_bytes(_CHECKSUM_BYTES, "little")


def _cost(file_bytes: int) -> int:
    return max(1, -(-file_bytes // _PAGE_BYTES)) * _PAGE_BYTES


class Folder:
    """Named entries, in a folder of the user's own within `parent`. Only `prepare` and `clear` raise."""

    def __init__(self, parent: str, max_bytes: int) -> None:
        self.path, self._max_bytes = f"{parent}/zarr_gpu-cache-{os.getuid()}", max_bytes

    def prepare(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        status = os.lstat(self.path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise OSError(errno.EPERM, "a cache must be a folder of this user's that no other can open")

    def _path_of(self, name: bytes) -> str:
        return f"{self.path}/{name[0]:02x}/{name.hex()}"

    def get(self, name: bytes, limit_bytes: int) -> Bytes | None:
        try:
            descriptor = os.open(self._path_of(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if status.st_uid != os.getuid() or status.st_size > limit_bytes + _CHECKSUM_BYTES:
                    return None
                stored = np.empty(status.st_size, np.uint8)
                files.read_into(descriptor, 0, stored)
                if time.time() - status.st_mtime > _TOUCH_SECONDS:
                    with suppress(OSError):
                        os.utime(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        data = stored[:-_CHECKSUM_BYTES]
        return data if stored[-_CHECKSUM_BYTES:].tobytes() == _checksum(name, data) else None

    def put(self, entries: Sequence[tuple[bytes, Buffer]]) -> None:
        """Keep those of the names and their data that it can."""
        sealed = [
            (name, [data, _checksum(name, data)])
            for name, data in entries
            if _cost(len(data) + _CHECKSUM_BYTES) <= self._max_bytes
        ]
        if not sealed:
            return
        with suppress(OSError), self._ledger() as ledger:
            for name, parts in sealed:
                self._write(ledger, name, parts)

    def discard(self, name: bytes) -> None:
        with suppress(OSError), self._ledger() as ledger:
            self._remove(ledger, name)

    def clear(self) -> None:
        with self._ledger() as ledger:
            for number in range(_BINS):
                for _, _, path in self._count(ledger, number):
                    os.unlink(path)
                ledger.set(number, 0)

    def _remove(self, ledger: "_Ledger", name: bytes) -> None:
        with suppress(FileNotFoundError):
            size = os.lstat(path := self._path_of(name)).st_size
            os.unlink(path)
            ledger.add(name[0], -_cost(size))

    def _write(self, ledger: "_Ledger", name: bytes, parts: list[Buffer]) -> None:
        cost, path = _cost(sum(map(len, parts))), self._path_of(name)
        self._remove(ledger, name)
        while ledger.total + cost > self._max_bytes:
            self._evict(ledger, cost)
        ledger.add(name[0], cost)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            write_at(descriptor, parts, 0)
        except OSError:
            os.unlink(path)
            ledger.add(name[0], -cost)
            raise
        finally:
            os.close(descriptor)

    def _evict(self, ledger: "_Ledger", wanted_bytes: int) -> None:
        """Delete the entries of the fullest bin that were used longest ago, unless its count was only too high."""
        number = int(ledger.bins.argmax())
        entries = sorted(self._count(ledger, number))
        if ledger.total + wanted_bytes > self._max_bytes:
            for _, cost, path in entries[: 1 + len(entries) // _EVICTED_SHARE]:
                os.unlink(path)
                ledger.add(number, -cost)

    def _count(self, ledger: "_Ledger", number: int) -> list[tuple[int, int, str]]:
        """Correct the ledger, and return the time of use, cost and path of each entry of a bin."""
        entries = []
        with suppress(FileNotFoundError), os.scandir(f"{self.path}/{number:02x}") as listing:
            for entry in listing:
                if _ENTRY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        entries.append((status.st_mtime_ns, _cost(status.st_size), entry.path))
        ledger.set(number, sum(cost for _, cost, _ in entries))
        return entries

    @contextmanager
    def _ledger(self) -> Iterator["_Ledger"]:
        path = f"{self.path}/ledger"
        with key_lock(path), ExitStack() as stack:
            self.prepare()
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            self._lock(stack, path)
            ledger = _Ledger(descriptor)
            for number in ledger.unknown_bins:
                self._count(ledger, number)
            yield ledger

    def _lock(self, stack: ExitStack, path: str) -> None:
        deadline = time.monotonic() + (0 if path in _stuck else _LOCK_SECONDS)
        while True:
            try:
                held = stack.enter_context(locked(path, wait=False))
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    _stuck.add(path)
                    raise
                time.sleep(0.001)
        _stuck.discard(path)
        if not (held and held.exclusive):
            raise OSError(errno.ENOLCK, "a cache needs a file system with locks")


class _Ledger:
    """The bytes in each bin. A count is stored beside its complement, so a damaged or unwritten one is recognised."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        stored = np.zeros((_BINS, 2), np.int64)
        os.preadv(descriptor, [stored], 0)
        known = (stored[:, 0] == ~stored[:, 1]) & (stored[:, 0] >= 0)
        self.bins = stored[:, 0] * known
        self.unknown_bins: list[int] = np.flatnonzero(~known).tolist()

    @property
    def total(self) -> int:
        return int(self.bins.sum())

    def set(self, number: int, nbytes: int) -> None:
        self.bins[number] = nbytes
        pair = np.array([nbytes, ~nbytes], np.int64)
        write_at(self._descriptor, [pair.view(np.uint8)], number * pair.nbytes)

    def add(self, number: int, nbytes: int) -> None:
        self.set(number, max(0, int(self.bins[number]) + nbytes))


class _Head(NamedTuple):
    """What identifies the content of an object."""

    size: int
    version: int

    def block_bytes(self, number: int) -> int:
        return min(BLOCK_BYTES, self.size - number * BLOCK_BYTES)


_ABSENT_HEAD = _Head(-1, ANY_VERSION)


class _Entries:
    """The heads, blocks and metadata of one origin."""

    def __init__(self, folder: Folder, origin: Hashable) -> None:
        self._folder, self._origin = folder, origin

    def _name(self, *parts: object) -> bytes:
        import hashlib  # loads OpenSSL, which would slow every import of the library

        return hashlib.blake2b(repr((self._origin, BLOCK_BYTES, parts)).encode(), digest_size=_NAME_BYTES).digest()

    def head(self, key: str) -> _Head | None:
        data = self._folder.get(self._name("head", key), _HEAD.size)
        return None if data is None else _Head(*_HEAD.unpack(data))

    def forget_head(self, key: str) -> None:
        self._folder.discard(self._name("head", key))

    def forget(self, key: str) -> None:
        """Drop a head with its blocks, since the valid object may have the same size and no version."""
        if head := self.head(key):
            for number in range(-(-head.size // BLOCK_BYTES)):
                self._folder.discard(self._name("block", key, *head, number))
            self.forget_head(key)

    def block(self, key: str, head: _Head, number: int) -> Bytes | None:
        return self._folder.get(self._name("block", key, *head, number), BLOCK_BYTES)

    def keep(self, heads: Iterable[tuple[str, _Head]], blocks: Iterable[tuple[str, _Head, int, Bytes]]) -> None:
        entries: list[tuple[bytes, Buffer]]
        entries = [(self._name("block", key, *head, number), data) for key, head, number, data in blocks]
        self._folder.put(entries + [(self._name("head", key), _HEAD.pack(*head)) for key, head in heads])

    def documents(self, keys: Iterable[str], limit_bytes: int) -> dict[str, bytes | None]:
        """Return the metadata that is kept, with None for a key that is known to be absent."""
        found = ((key, self._folder.get(self._name("document", key), 1 + limit_bytes)) for key in keys)
        texts = {key: data[1:].tobytes() if len(data) else None for key, data in found if data is not None}
        return {key: text for key, text in texts.items() if _may_be_kept(key, text)}

    def keep_documents(self, documents: dict[str, bytes | None]) -> None:
        """Keep small objects whole. A first byte tells an empty one from an absent one."""
        valid = {key: text for key, text in documents.items() if _may_be_kept(key, text)}
        self._folder.put(
            [(self._name("document", key), b"" if text is None else b"+" + text) for key, text in valid.items()]
        )


def _may_be_kept(key: str, text: bytes | None) -> bool:
    """A server may answer for metadata with a maintenance page, or cut it short."""
    if text is None or not key.rpartition("/")[2].startswith((".z", "zarr.json", "attributes.json")):
        return True
    try:
        load_document(text, key)
    except MetadataError:
        return False
    return True


@dataclass(eq=False)
class _CachingReader(Reader):
    """One snapshot. It asks the origin about each object once, unless it needs more blocks of it."""

    origin: Store
    reader: Reader  # of the origin
    entries: _Entries
    immutable: bool
    on_unsettled: Callable[[int], None]  # told each version that cannot be kept
    confirmed: dict[str, _Head] = field(default_factory=dict)
    #: By key: set when the first thread that asked the origin about it has its answer, or has failed.
    checks: dict[str, threading.Event] = field(default_factory=dict)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        outdated: set[str] = set()
        for _ in range(_ATTEMPTS):
            fetch = _Fetch(self, requests, buffer, threads)
            if not (replaced := fetch.run(outdated)):
                return fetch.filling.answers()
            outdated.update(replaced)
        raise StoreError(f"{self.origin.name}: {replaced[0]} was replaced during each of {_ATTEMPTS} tries to read it")


@dataclass(eq=False)
class _Object:
    """The progress of one key of a fetch."""

    index: int
    key: str
    head: _Head | None = None  # what its rows were laid out for
    settled: bool = True
    replaced: bool = False
    #: By block: places in that block, and the memory that is still to be filled from there.
    waiting: dict[int, list[Copy]] = field(default_factory=lambda: defaultdict(list))

    def fill(self, number: int, block: Bytes) -> None:
        for start, target in self.waiting.pop(number, ()):
            target[:] = block[start : start + len(target)]


class _Row(NamedTuple):
    """A request to the origin."""

    object: _Object
    start: int
    size: int


class _Fetch:
    """One attempt at a fetch. Rows are laid out for the remembered heads, which the origin may then contradict."""

    def __init__(self, cache: _CachingReader, requests: ByteRanges, buffer: Bytes, threads: int) -> None:
        self._cache, self._threads, self._room_bytes = cache, threads, len(buffer)
        self._limit_bytes = requests.limit_bytes
        self._objects = [_Object(*item) for item in enumerate(requests.keys)]
        self.filling = Filling(requests, buffer)

    def run(self, outdated: set[str]) -> list[str]:
        """Return the keys of which any version would do, and which were not as remembered."""
        unknown = [each for each in self._objects if each.key in outdated or not self._recall(each)]
        self._ask([self._first_row(each) for each in unknown])
        wanted = [(each, number) for each in self._objects if each.settled for number in each.waiting]
        parallel_map(lambda pair: self._from_disk(*pair), wanted, self._threads)
        self._complete([each for each in self._objects if not each.replaced])
        expected = self.filling.expected
        return [each.key for each in self._objects if each.replaced and expected[each.index] == ANY_VERSION]

    def _recall(self, stored: _Object) -> bool:
        head = self._cache.confirmed.get(stored.key) or self._cache.entries.head(stored.key)
        if head is None or self.filling.expected[stored.index] not in (ANY_VERSION, head.version):
            return False
        self._lay_out(stored, head)
        return True

    def _lay_out(self, stored: _Object, head: _Head) -> None:
        stored.head = head
        if head == _ABSENT_HEAD:
            self.filling.missing(stored.index)
            return
        for start, target in self.filling.found(stored.index, *head, stored.settled):
            while len(target):
                number, within = divmod(start, BLOCK_BYTES)
                stored.waiting[number].append((within, target[: BLOCK_BYTES - within]))
                start, target = start + BLOCK_BYTES - within, target[BLOCK_BYTES - within :]

    def _from_disk(self, stored: _Object, number: int) -> None:
        assert stored.head is not None
        if (block := self._cache.entries.block(stored.key, stored.head, number)) is not None:
            stored.fill(number, block)

    def _first_row(self, stored: _Object) -> _Row:
        """Widen the first range to whole blocks, without knowing the object's size, which its answer tells."""
        start, size = self.filling.asked(stored.index)[0]
        if size in (WHOLE, 0):
            return _Row(stored, 0, size)
        size = min(size, _BATCH_BYTES)
        if start < 0:
            return _Row(stored, -size - BLOCK_BYTES, size + BLOCK_BYTES)
        within = start % BLOCK_BYTES
        return _Row(stored, start - within, -(-(within + size) // BLOCK_BYTES) * BLOCK_BYTES)

    def _complete(self, objects: list[_Object]) -> None:
        """Get what was not on disk, and check every version, unless another thread is doing that."""
        checks, done = self._cache.checks, threading.Event()
        try:
            ours = {each for each in objects if checks.setdefault(each.key, done) is done or each.waiting}
            self._ask([row for each in objects if each in ours for row in self._remaining_rows(each)])
        finally:
            done.set()
        theirs = [each for each in objects if each not in ours and not self._is_current(each)]
        for each in theirs:
            while not checks[each.key].wait(0.1):
                check_cancelled()
        self._ask([row for each in theirs for row in self._remaining_rows(each)])

    def _is_current(self, stored: _Object) -> bool:
        return self._cache.immutable or not stored.settled or self._cache.confirmed.get(stored.key) == stored.head

    def _remaining_rows(self, stored: _Object) -> Iterator[_Row]:
        """Yield the runs of blocks that are not on disk; failing that, a request for no bytes, to check the version."""
        cache, runs = self._cache, list[list[int]]()
        for start in sorted(number * BLOCK_BYTES for number in stored.waiting):
            if runs and start - runs[-1][1] <= cache.origin.gap_bytes and start - runs[-1][0] < _BATCH_BYTES:
                runs[-1][1] = start + BLOCK_BYTES
            else:
                runs.append([start, start + BLOCK_BYTES])
        assert stored.head is not None
        for start, end in runs:
            yield _Row(stored, start, min(end, stored.head.size) - start)
        if not (runs or self._is_current(stored)):
            yield _Row(stored, 0, 0)

    def _ask(self, rows: Sequence[_Row]) -> None:
        if rows:
            for begin, end in cut_by_weight(np.array([max(row.size, 0) for row in rows]), _BATCH_BYTES):
                self._ask_together(rows[begin:end])

    def _ask_together(self, rows: Sequence[_Row]) -> None:
        index, start, size = np.array([(row.object.index, row.start, row.size) for row in rows], np.int64).T
        opens = run_starts(index)
        objects, owner = [self._objects[number] for number in index[opens].tolist()], opens.cumsum() - 1
        versions = [each.head.version if each.head else self.filling.expected[each.index] for each in objects]
        requests = ByteRanges([each.key for each in objects], owner, start, size, np.array(versions), self._limit_bytes)
        buffer = np.empty(np.maximum(size, 0).sum() + self._room_bytes * (size == WHOLE).any(), np.uint8)
        answers = self._cache.reader.fetch(requests, buffer, self._threads)
        heads, blocks = [], []
        table = np.stack([answers.status, answers.offset, answers.object_size[owner], answers.version[owner]], axis=1)
        for row, (status, offset, *stated), settled in zip(rows, table.tolist(), answers.settled[owner], strict=True):
            stored, head = row.object, _ABSENT_HEAD if status == MISSING else _Head(*stated)
            is_new = stored.head is None
            if not self._accept(stored, status, head, bool(settled)):
                continue
            arrived = list(_blocks_in(row, head, buffer[offset:])) if status == VALID else []
            for number, block in arrived:
                stored.fill(number, block)
            if stored.settled:
                self._cache.confirmed[stored.key] = head
                heads += [(stored.key, head)] * is_new
                blocks += [(stored.key, head, number, block) for number, block in arrived]
        self._cache.entries.keep(heads, blocks)

    def _accept(self, stored: _Object, status: int, head: _Head, settled: bool) -> bool:
        """Whether the answer is of the version that the object's rows are filled from."""
        cache = self._cache
        if status == CHANGED or stored.head not in (None, head):
            stored.replaced = True
            stored.waiting.clear()
            self.filling.changed(stored.index)
            cache.confirmed.pop(stored.key, None)
            cache.entries.forget_head(stored.key)
        elif stored.head is None:
            lasts = cache.immutable or (status == VALID and settled and head.version != ANY_VERSION)
            if status == VALID and not lasts:
                cache.on_unsettled(head.version)
            # The size of an object that found no room may be only a lower bound.
            stored.settled = lasts and status in (VALID, MISSING)
            self._lay_out(stored, head)
        return not stored.replaced


def _blocks_in(row: _Row, head: _Head, data: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Yield the number and bytes of each block that the answer to a row, at the start of `data`, holds whole."""
    start, size = clip(row.start, row.size, head.size)
    for number in range(-(-start // BLOCK_BYTES), -(-(start + size) // BLOCK_BYTES)):
        at = number * BLOCK_BYTES - start
        if at + head.block_bytes(number) <= size:
            yield number, data[at : at + head.block_bytes(number)]


class DiskCache(Store):
    """A store that keeps what is read from another on a local disk, for later reads and other processes.

    By default each read checks the version of every object that it touches, so it sees all changes.

    Parameters
    ----------
    store : str, path-like, mapping or store
        The origin: a URL, or anything else that `open` takes.
    folder : str or path-like
        Where to keep the bytes. Any number of caches and processes may share it.
    max_bytes : int
        The bound on all that this user keeps in the folder.
    immutable : bool, default False
        True promises that the data never changes. Nothing is then checked, and nothing can be written.
    label : str, optional
        Names the data in place of the origin's address.
    storage_options : mapping, optional
        The options of a `store` that is a URL.

    Attributes
    ----------
    origin : Store
        The store that is cached.

    Raises
    ------
    StoreError
        If the folder cannot be made, or other users can open it.
    TypeError, ValueError
        If an argument is invalid.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> _ = zg.create_array("origin.zarr", data=[1, 2, 3])
    >>> store = zg.DiskCache("origin.zarr", "cache", 1 << 30, immutable=True)
    >>> zg.open_array(store)[1:].tolist()
    [2, 3]
    """

    # Less than a block, so that merging ranges never asks for a block that none of them needs.
    gap_bytes = LocalStore.gap_bytes

    def __init__(
        self,
        store: Any,
        folder: str | os.PathLike[str],
        max_bytes: int,
        *,
        immutable: bool = False,
        label: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        max_bytes = byte_count(max_bytes, 1, "max_bytes")
        if not isinstance(immutable, bool):
            raise TypeError(f"immutable must be True or False, not {immutable!r}")
        if label is not None and not (isinstance(label, str) and label):
            raise TypeError(f"label must be a string that is not empty, not {label!r}")
        self.origin = open_store(store, storage_options=storage_options)
        self.concurrency, self.hides_outside_shape = self.origin.concurrency, self.origin.hides_outside_shape
        self.recheck_seconds = math.inf if immutable else self.origin.recheck_seconds
        self._immutable, self._label, self._token = immutable, label, os.urandom(16)
        self._address: Hashable | None = None
        self._has_warned = False
        self._folder = Folder(os.path.realpath(os.path.expanduser(folder)), max_bytes)
        try:
            self._folder.prepare()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise failure(self._folder.path, error) from None

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def identity(self) -> Hashable:
        return self.origin, self._folder.path, self._immutable, self._label

    @property
    def uncached(self) -> Store:
        return self.origin.uncached

    def clear(self) -> None:
        """Delete all that any cache of this user's has kept in the folder.

        Raises
        ------
        StoreError
            If the folder cannot be changed.
        """
        with reporting(self._folder.path):
            self._folder.clear()

    def _entries(self) -> _Entries:
        """The versions of a store without an address mean nothing in another process."""
        address = self._address = self._address or self.origin.address()
        process = None if address or self._immutable else _process_token()
        return _Entries(self._folder, (self._label or address or self._token, self._immutable, process))

    def forget(self, keys: Sequence[str]) -> None:
        entries = self._entries()
        for key in keys:
            entries.forget(key)

    def _note_unsettled(self, version: int) -> None:
        if not self._has_warned and (version == ANY_VERSION or not self.origin.settles_versions):
            self._has_warned = True
            advice = "pass immutable=True if its data never changes"
            text = f"DiskCache keeps nothing of {self.name}, which gives no versions to rely on; {advice}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        with self.origin.snapshot() as reader:
            yield _CachingReader(self.origin, reader, self._entries(), self._immutable, self._note_unsettled)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        with self.snapshot() as reader:
            return reader.fetch(requests, buffer, threads)

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        """Checking a small object costs as much as reading it."""
        if not self._immutable:
            return self.origin.read(keys, limit_bytes)
        entries = self._entries()
        known = entries.documents(keys, limit_bytes)
        if unknown := [key for key in keys if key not in known]:
            new = dict(zip(unknown, self.origin.read(unknown, limit_bytes), strict=True))
            entries.keep_documents(new)
            known |= new
        return [known[key] for key in keys]

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return self.origin.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return self.origin.list_sizes(prefix)

    def list_keys(self, prefix: str) -> Iterator[str]:
        return self.origin.list_keys(prefix)

    def _writable_origin(self) -> Store:
        """A write needs nothing of the cache, since it gives its object a new version."""
        if self._immutable:
            raise ReadOnlyError(f"{self.name} cannot be written to through a DiskCache with immutable=True")
        return self.origin

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return self._writable_origin().writing(durable)

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        self._writable_origin().delete(keys, durable)

    def delete_tree(self, prefix: str, durable: bool = True) -> None:
        self._writable_origin().delete_tree(prefix, durable)
