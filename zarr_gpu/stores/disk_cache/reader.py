"""Serves ranges from blocks on disk, and gets the other blocks from the origin."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import ANY_VERSION, CHANGED, FOUND, MISSING, WHOLE, Answers, Reader, Requests, Store
from zarr_gpu.stores.disk_cache.entries import ABSENT, BLOCK_BYTES, Entries, Head
from zarr_gpu.stores.filling import Copy, Filling, clip
from zarr_gpu.stores.keys import check_keys
from zarr_gpu.tables import Bytes, cut_by_weight, run_starts
from zarr_gpu.threads import check_cancelled, parallel_map

# Blocks can be far more than the ranges in them, so they are fetched in batches of this size.
_BATCH_BYTES = 64 * MiB
_ATTEMPTS = 8


@dataclass(eq=False)
class CachingReader(Reader):
    """One snapshot. It asks the origin about each object once, unless it needs more blocks of it."""

    origin: Store
    reader: Reader  # of the origin
    entries: Entries
    immutable: bool
    on_unsettled: Callable[[int], None]  # told each version that cannot be kept
    confirmed: dict[str, Head] = field(default_factory=dict)
    #: By key: set when the first thread that asked the origin about it has its answer, or has failed.
    checks: dict[str, threading.Event] = field(default_factory=dict)

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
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
    index: int
    key: str
    head: Head | None = None  # what its rows were laid out for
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
    """Rows are laid out for the remembered head. If the origin then has another, the fetch starts again."""

    def __init__(self, cache: CachingReader, requests: Requests, buffer: Bytes, threads: int) -> None:
        self._cache, self._threads, self._room_bytes = cache, threads, len(buffer)
        self._limit_bytes = requests.limit_bytes
        self._objects = [_Object(*item) for item in enumerate(requests.keys)]
        self.filling = Filling(requests, buffer)

    def run(self, outdated: set[str]) -> list[str]:
        """Returns the keys of which any version would do, and which were not as remembered."""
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

    def _lay_out(self, stored: _Object, head: Head) -> None:
        stored.head = head
        if head == ABSENT:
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
        """Widened to whole blocks without knowing the object's size, which its answer tells."""
        start, size = self.filling.asked(stored.index)[0]
        if size in (WHOLE, 0):
            return _Row(stored, 0, size)
        size = min(size, _BATCH_BYTES)
        if start < 0:
            return _Row(stored, -size - BLOCK_BYTES, size + BLOCK_BYTES)
        within = start % BLOCK_BYTES
        return _Row(stored, start - within, -(-(within + size) // BLOCK_BYTES) * BLOCK_BYTES)

    def _complete(self, objects: list[_Object]) -> None:
        """Gets what was not on disk, and checks every version, unless another thread is doing that."""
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
        """The runs of blocks that are not on disk; failing that, a request for no bytes, to check the version."""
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
        requests = Requests([each.key for each in objects], owner, start, size, np.array(versions), self._limit_bytes)
        buffer = np.empty(np.maximum(size, 0).sum() + self._room_bytes * (size == WHOLE).any(), np.uint8)
        answers = self._cache.reader.fetch(requests, buffer, self._threads)
        heads, blocks = [], []
        table = np.stack([answers.status, answers.offset, answers.object_size[owner], answers.version[owner]], axis=1)
        for row, (status, offset, *stated), settled in zip(rows, table.tolist(), answers.settled[owner], strict=True):
            stored, head = row.object, ABSENT if status == MISSING else Head(*stated)
            is_new = stored.head is None
            if not self._accept(stored, status, head, bool(settled)):
                continue
            arrived = list(_blocks_in(row, head, buffer[offset:])) if status == FOUND else []
            for number, block in arrived:
                stored.fill(number, block)
            if stored.settled:
                self._cache.confirmed[stored.key] = head
                heads += [(stored.key, head)] * is_new
                blocks += [(stored.key, head, number, block) for number, block in arrived]
        self._cache.entries.keep(heads, blocks)

    def _accept(self, stored: _Object, status: int, head: Head, settled: bool) -> bool:
        """Whether the answer is of the version that the object's rows are filled from."""
        cache = self._cache
        if status == CHANGED or stored.head not in (None, head):
            stored.replaced = True
            stored.waiting.clear()
            self.filling.changed(stored.index)
            cache.confirmed.pop(stored.key, None)
            cache.entries.forget_head(stored.key)
        elif stored.head is None:
            lasts = cache.immutable or (status == FOUND and settled and head.version != ANY_VERSION)
            if status == FOUND and not lasts:
                cache.on_unsettled(head.version)
            # The size of an object that found no room may be only a lower bound.
            stored.settled = lasts and status in (FOUND, MISSING)
            self._lay_out(stored, head)
        return not stored.replaced


def _blocks_in(row: _Row, head: Head, data: Bytes) -> Iterator[tuple[int, Bytes]]:
    """The number and bytes of each block that the answer to a row, at the start of `data`, holds whole."""
    start, size = clip(row.start, row.size, head.size)
    for number in range(-(-start // BLOCK_BYTES), -(-(start + size) // BLOCK_BYTES)):
        at = number * BLOCK_BYTES - start
        if at + head.block_bytes(number) <= size:
            yield number, data[at : at + head.block_bytes(number)]
