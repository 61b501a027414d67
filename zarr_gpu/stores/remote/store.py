"""The store over any `Client`. A fetch has every row in flight at once, and checks each answer."""

import re
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MAX_CHUNK_BYTES, KiB, MiB
from zarr_gpu.stores.base import (
    ANY_VERSION,
    REMOTE_RECHECK_SECONDS,
    WHOLE,
    Answers,
    ByteRanges,
    Store,
    Writer,
    check_keys,
    check_prefix,
)
from zarr_gpu.stores.filling import Copy, Filling, copy_from_stream
from zarr_gpu.stores.remote.bucket import MOST_DELETED, Bucket, BucketWriter
from zarr_gpu.stores.remote.client import Client
from zarr_gpu.stores.remote.secrets import digest
from zarr_gpu.stores.remote.tasks import Task, TaskGroup, TransientError
from zarr_gpu.stores.remote.transport import BLOCK_BYTES, Reply
from zarr_gpu.tables import Bytes

# One connection to an object store carries under 100 MB/s, so longer reads are split.
PIECE_BYTES = 8 * MiB
# Web servers make an ETag from the size and the time in seconds.
_TAG_RESOLUTION_SECONDS = 2
_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})", re.IGNORECASE)
_FIRST_BYTE = "0-0"


@dataclass(eq=False)
class _Object:
    index: int
    key: str
    seen: tuple[int, int] | None = None  # the size and version in the first answer; (-1, 0) if missing
    copies: list[Copy] = field(default_factory=list)
    torn: bool = False  # answers came from two versions
    streamer: object = None  # the task that fills every row from the whole object


class Download:
    def __init__(self, client: Client, requests: ByteRanges, buffer: Bytes) -> None:
        self._client, self._flight = client, TaskGroup(client.settings.concurrency)
        self._filling = Filling(requests, buffer)
        self._limit_bytes = MAX_CHUNK_BYTES if requests.limit_bytes is None else requests.limit_bytes
        self._objects = [_Object(*item) for item in enumerate(requests.keys)]
        self._lock = threading.Lock()

    def run(self) -> tuple[Answers, bool]:
        """Also says whether an object of which any version would do was replaced half-way."""
        tasks = []
        for stored in self._objects:
            rows = range(len(self._filling.asked(stored.index)))
            for group in [rows] if self._client.ignored_range else ([row] for row in rows):
                tasks.append(self._task(stored, self._begin, group, set()))
        self._flight.run(tasks)
        expected = self._filling.expected
        return self._filling.answers(), any(each.torn and expected[each.index] == ANY_VERSION for each in self._objects)

    def _task(self, stored: _Object, attempt: Callable[..., None], *arguments: object) -> Task:
        return partial(self._client.retrying, partial(attempt, stored, *arguments), stored.key, self._flight.pause)

    def _get(self, stored: _Object, byte_range: str | None) -> tuple[Reply, re.Match[str] | None] | None:
        """Asks for less and less until the server complies: the range, the first byte, the whole."""
        while (reply := self._client.get(stored.key, byte_range)) is not None:
            if reply.status == 200:
                self._client.ignored_range |= byte_range is not None and reply.length != 0
                return reply, None
            span = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "").strip())
            if reply.status == 206 and span and not self._client.is_encoded(stored.key, reply):
                self._client.ignored_range = False
                if int(span[1]) <= int(span[2]) < int(span[3]) and reply.length in (
                    None,
                    int(span[2]) + 1 - int(span[1]),
                ):
                    return reply, span
            reply.close()
            byte_range = None if reply.status == 206 or byte_range == _FIRST_BYTE else _FIRST_BYTE
        self._accept(stored, None, -1)
        return None

    def _accept(self, stored: _Object, reply: Reply | None, size: int) -> bool:
        """Whether the answer is of the version that the key's rows are being filled from."""
        tag = reply.headers.get("etag", "").removeprefix("W/") if reply else ""
        version = digest(tag, size) if tag else ANY_VERSION
        with self._lock:
            if stored.seen is None:
                stored.seen = size, version
                if reply is None:
                    self._filling.missing(stored.index)
                else:
                    stored.copies = self._filling.found(
                        stored.index, size, version, bool(tag) and self._is_settled(reply)
                    )
            elif stored.seen != (size, version):
                stored.torn = True
                self._filling.changed(stored.index)
            return not stored.torn

    def _is_settled(self, reply: Reply) -> bool:
        age = None if self._client.has_exact_tags else reply.seconds_between("last-modified", "date")
        return age is None or age >= _TAG_RESOLUTION_SECONDS

    def _first_range(self, start: int, size: int) -> str | None:
        if size == WHOLE:
            return None
        if start >= 0 and size:
            return f"{start}-{start + min(size, PIECE_BYTES) - 1}"
        return f"-{size}" if 0 < size <= PIECE_BYTES and self._client.has_suffixes else _FIRST_BYTE

    def _begin(self, stored: _Object, rows: Sequence[int], begun: set[int]) -> None:
        """Asks for the first of the rows. Its answer tells the object's size, and so what else to ask for."""
        start, size = self._filling.asked(stored.index)[rows[0]]
        if (answer := self._get(stored, self._first_range(start, size))) is None:
            return
        reply, span = answer
        with reply:
            if span is None and not (size == WHOLE and self._is_worth_splitting(stored, reply)):
                self._take_whole(stored, reply, begun)
                return
            first, end, total = (
                (int(span[1]), int(span[2]) + 1, int(span[3])) if span else (0, PIECE_BYTES, reply.length)
            )
            if not self._accept(stored, reply, total or 0):
                return
            position, target = stored.copies[rows[0]]
            if not begun:  # a second attempt repeats only its own piece
                begun.add(rows[0])
                for row in rows:
                    self._ask_for(stored, *stored.copies[row], skip_bytes=PIECE_BYTES if row == rows[0] else 0)
            self._take_part(stored, reply, end - first if first == position else 0, position, target[:PIECE_BYTES])

    def _is_worth_splitting(self, stored: _Object, reply: Reply) -> bool:
        ranged = reply.headers.get("accept-ranges") == "bytes" and not self._client.ignored_range
        long = (reply.length or 0) > 2 * PIECE_BYTES
        return long and ranged and "etag" in reply.headers and not self._client.is_encoded(stored.key, reply)

    def _ask_for(self, stored: _Object, position: int, target: Bytes, skip_bytes: int) -> None:
        for at in range(skip_bytes, len(target), PIECE_BYTES):
            self._flight.add(self._task(stored, self._continue, position + at, target[at : at + PIECE_BYTES]))

    def _continue(self, stored: _Object, position: int, target: Bytes) -> None:
        if stored.torn or (answer := self._get(stored, f"{position}-{position + len(target) - 1}")) is None:
            return
        reply, span = answer
        with reply:
            if span is None:
                self._take_whole(stored, reply, target)
            elif self._accept(stored, reply, int(span[3])):
                if int(span[1]) != position:
                    raise StoreError(
                        f"{self._client.name_of(stored.key)}: the server sent another range than was asked for"
                    )
                self._take_part(stored, reply, int(span[2]) + 1 - position, position, target)

    def _take_part(self, stored: _Object, reply: Reply, offered_bytes: int, position: int, target: Bytes) -> None:
        count = min(offered_bytes, len(target))
        self._receive(reply, [(0, target[:count])])
        self._ask_for(stored, position, target, skip_bytes=count)

    def _take_whole(self, stored: _Object, reply: Reply, task: object) -> None:
        with self._lock:
            if stored.streamer is None:
                stored.streamer = task
        if stored.streamer is not task:
            return
        encoded = self._client.is_encoded(stored.key, reply)
        if reply.length is not None and not encoded:
            if self._accept(stored, reply, reply.length):
                self._receive(reply, stored.copies)
            return
        # The size is known only at the end. A whole object past its limit is read no further than to show that.
        ranged = self._filling.is_ranged(stored.index)
        limit_bytes = MAX_CHUNK_BYTES if ranged else self._limit_bytes
        with tempfile.SpooledTemporaryFile(2 * PIECE_BYTES) as spool:
            for block in reply.blocks(limit_bytes + 1, encoded):
                self._flight.check()
                spool.write(block)
            if (size := spool.tell()) > MAX_CHUNK_BYTES:
                raise StoreError(
                    f"{self._client.name_of(stored.key)}: an answer of no stated size passed {MAX_CHUNK_BYTES} bytes"
                )
            if self._accept(stored, reply, size):
                spool.seek(0)
                copy_from_stream(iter(partial(spool.read, BLOCK_BYTES), b""), stored.copies, self._flight.gate)

    def _receive(self, reply: Reply, copies: Sequence[Copy]) -> None:
        end = max((start + len(target) for start, target in copies if len(target)), default=0)
        if len(copies) == 1 and copies[0][0] == 0:
            with self._flight.gate():
                count = reply.read_into(copies[0][1].data)
        else:
            count = copy_from_stream(reply.blocks(end), copies, self._flight.gate)
        if count < end:
            raise TransientError("the answer was cut short")


_ATTEMPTS = 5
# S3 counts each key of such a request against its 3,500 changes a second.
_DELETIONS_IN_FLIGHT = 4


class RemoteStore(Store):
    """A web server or an object store."""

    # Requests wait side by side, so one more costs only its processor time, as does receiving this much.
    gap_bytes = 256 * KiB
    recheck_seconds = REMOTE_RECHECK_SECONDS

    def __init__(self, client: Client) -> None:
        self._client = client
        self.concurrency = client.settings.concurrency

    @property
    def name(self) -> str:
        return self._client.name

    @property
    def identity(self) -> Hashable:
        return self._client.name, self._client.identity

    def address(self) -> Hashable | None:
        return self._client.address()

    def parent(self) -> tuple[Store, str] | None:
        above = self._client.parent() if isinstance(self._client, Bucket) else None
        return above and (RemoteStore(above[0]), above[1])

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        for _ in range(_ATTEMPTS):
            answers, torn = Download(self._client, requests, buffer).run()
            if not torn:
                return answers
        raise StoreError(f"{self.name}: objects were replaced during each of {_ATTEMPTS} tries to read them")

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        check_keys(keys)
        flight = TaskGroup(self.concurrency)
        found = flight.map(lambda key: self._client.read(key, limit_bytes, flight.pause), keys)
        return [None if each is None else each[0] for each in found]

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        check_prefix(prefix)
        return self._client.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        check_prefix(prefix)
        return self._client.list_sizes(prefix)

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        """A web server would have to be asked for each object, and lists none."""
        check_prefix(prefix)
        return self._client.list_versions(prefix) if isinstance(self._client, Bucket) else iter(())

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return BucketWriter(self, self._client) if isinstance(self._client, Bucket) else super().writing(durable)

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        """What is left goes key by key, which also names the key that fails."""
        check_keys(keys)
        if isinstance(self._client, Bucket) and len(keys) > self.concurrency:
            groups = [keys[at : at + MOST_DELETED] for at in range(0, len(keys), MOST_DELETED)]
            done = TaskGroup(_DELETIONS_IN_FLIGHT).map(self._client.delete_together, groups)
            keys = [key for group, is_gone in zip(groups, done, strict=True) if not is_gone for key in group]
        super().delete(keys, durable)
