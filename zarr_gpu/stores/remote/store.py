"""The store over any `Client`: a web server or an object store.

A fetch has all its requests under way at once. It checks each answer's range and version, so that the bytes of one
object never come from two versions of it.
"""

import math
import os
import re
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MAX_CHUNK_BYTES, KiB, MiB
from zarr_gpu.stores.base import (
    ANY_VERSION,
    REMOTE_RECHECK_SECONDS,
    WHOLE,
    Answers,
    ByteRanges,
    Reader,
    Store,
    Writer,
    check_keys,
    check_prefix,
)
from zarr_gpu.stores.filling import Copy, Filling, copy_from_stream
from zarr_gpu.stores.remote.bucket import MOST_DELETED, Bucket, BucketWriter
from zarr_gpu.stores.remote.client import Client, Redirects
from zarr_gpu.stores.remote.secrets import digest
from zarr_gpu.stores.remote.tasks import Task, TaskGroup, TransientError
from zarr_gpu.stores.remote.transport import BLOCK_BYTES, Reply
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.tables import Bytes

# One connection to an object store carries under 100 MB/s, so longer reads are split.
SEGMENT_BYTES = 8 * MiB
# Web servers make an ETag from the size and the time in seconds.
_TAG_RESOLUTION_SECONDS = 2
_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})", re.IGNORECASE)
_FIRST_BYTE = "0-0"
# Requests wait side by side, so one more costs only its processor time, as does receiving this much.
_GAP_BYTES = 256 * KiB
# After so many answers in a row with another ETag, the object is taken to have been replaced.
_MIRROR_TRIES = 24
# If they had this many different ETags, the server makes them up, and the object is from then on downloaded whole.
_TOO_MANY_TAGS = 8
_ATTEMPTS = 5
# S3 counts each key of such a request against its 3,500 changes a second.
_DELETIONS_IN_FLIGHT = 4


@dataclass(eq=False)
class _Object:
    """The progress of one key of a fetch."""

    index: int
    key: str
    seen: tuple[int, int] | None = None  # the size and version in the first answer; (-1, 0) if missing
    copies: list[Copy] = field(default_factory=list)
    torn: bool = False  # answers came from two versions
    streamer: object = None  # the task that fills every row from the whole object
    misses: list[int] = field(default_factory=list)  # the versions of the last answers, if not the one wanted


class _OtherMirrorError(Exception):
    """The request is to be made again, in the hope that the mirror which has answered before gets it."""


class _Snapshot(Reader):
    """What one try at a read has learned about its objects."""

    serves_parts = True

    def __init__(self, client: Client) -> None:
        self.client = client
        self.redirects: Redirects = {}
        self.sizes: dict[int, int] = {}  # by version
        self.saved: dict[str, tuple[Reply, IO[bytes]]] = {}  # by key: an answer with the whole object
        self._files = ExitStack()

    def temporary_file(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile())

    def close(self) -> None:
        self._files.close()

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        for _ in range(_ATTEMPTS):
            answers, torn = _Download(self, requests, buffer).run()
            if not torn:
                return answers
        raise StoreError(f"{self.client.name}: objects were replaced during each of {_ATTEMPTS} tries to read them")


class _Download:
    """One attempt at a fetch."""

    def __init__(self, snapshot: _Snapshot, requests: ByteRanges, buffer: Bytes) -> None:
        self._snapshot, self._client = snapshot, snapshot.client
        self._tasks = TaskGroup(self._client.settings.concurrency)
        self._filling = Filling(requests, buffer)
        self._limit_bytes = MAX_CHUNK_BYTES if requests.limit_bytes is None else requests.limit_bytes
        self._objects = [_Object(*item) for item in enumerate(requests.keys)]
        self._lock = threading.Lock()

    def run(self) -> tuple[Answers, bool]:
        """Return the answers, and whether an object of which any version would do was replaced half-way."""
        tasks = []
        for stored in self._objects:
            if stored.key in self._client.keys_without_stable_tags:
                tasks.append(self._task(stored, self._take_from_copy))
                continue
            rows = range(len(self._filling.asked(stored.index)))
            for group in [rows] if self._client.ignored_range else ([row] for row in rows):
                tasks.append(self._task(stored, self._begin, group, set()))
        self._tasks.run(tasks)
        expected = self._filling.expected
        return self._filling.answers(), any(each.torn and expected[each.index] == ANY_VERSION for each in self._objects)

    def _task(self, stored: _Object, attempt: Callable[..., None], *arguments: object) -> Task:
        def at_one_mirror() -> None:
            while True:
                with suppress(_OtherMirrorError):
                    return attempt(stored, *arguments)

        return partial(self._client.retrying, at_one_mirror, stored.key, self._tasks.pause)

    def _get(self, stored: _Object, byte_range: str | None) -> tuple[Reply, re.Match[str] | None] | None:
        """Ask for less and less until the server complies: the range, the first byte, the whole."""
        client = self._client
        while (reply := client.get(stored.key, byte_range, redirects=self._snapshot.redirects)) is not None:
            suffix_bytes = int(byte_range[1:]) if byte_range and byte_range[0] == "-" else 0
            if reply.status == 200 and suffix_bytes and not client.ignored_range:
                # Some servers ignore only the ranges that count from the end.
                excess_bytes = math.inf if reply.length is None else reply.length - suffix_bytes
                client.has_suffixes &= excess_bytes <= 0
                if excess_bytes <= _GAP_BYTES:
                    return reply, None
            elif reply.status == 200:
                client.ignored_range |= byte_range is not None and reply.length != 0
                return reply, None
            span = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "").strip())
            if reply.status == 206 and span and not client.is_encoded(stored.key, reply):
                client.ignored_range = False
                first, last, total = map(int, span.groups())
                if first <= last < total and reply.length in (None, last + 1 - first):
                    return reply, span
            reply.close()
            byte_range = None if reply.status == 206 or byte_range == _FIRST_BYTE else _FIRST_BYTE
        self._accept(stored, None, -1)
        return None

    def _accept(self, stored: _Object, reply: Reply | None, size: int) -> bool:
        """Return whether the answer is of the version that the key's rows are being filled from."""
        tag = reply.headers.get("etag", "").removeprefix("W/") if reply else ""
        version = digest(tag, size) if tag else ANY_VERSION
        with self._lock:
            if reply is not None and not self._client.has_exact_tags:
                self._check_mirror(stored, reply, size, version)
            if stored.seen is None:
                stored.seen = size, version
                if reply is None:
                    self._filling.missing(stored.index)
                else:
                    is_settled = bool(tag) and self._is_settled(reply)
                    stored.copies = self._filling.found(stored.index, size, version, is_settled)
            elif stored.seen != (size, version):
                stored.torn = True
                self._filling.changed(stored.index)
            return not stored.torn

    def _check_mirror(self, stored: _Object, reply: Reply, size: int, version: int) -> None:
        """Raise `_OtherMirrorError` if only the ETag differs from what this read has seen of the object.

        Mirrors give one content different ETags. Nothing proves that it is one content, so their bytes are not mixed.
        """
        sizes = self._snapshot.sizes
        sizes[version], wanted = size, stored.seen[1] if stored.seen else self._filling.expected[stored.index]
        if wanted in (ANY_VERSION, version) or sizes.get(wanted) != size:
            if len(stored.misses) <= _MIRROR_TRIES:
                stored.misses.clear()
            return
        stored.misses.append(version)
        if len(stored.misses) <= _MIRROR_TRIES:
            reply.disconnect()
            raise _OtherMirrorError
        if len(set(stored.misses)) >= _TOO_MANY_TAGS:
            self._client.keys_without_stable_tags.add(stored.key)

    def _is_settled(self, reply: Reply) -> bool:
        age = None if self._client.has_exact_tags else reply.seconds_between("last-modified", "date")
        return age is None or age >= _TAG_RESOLUTION_SECONDS

    def _first_range(self, start: int, size: int) -> str | None:
        if size == WHOLE:
            return None
        if start >= 0 and size:
            return f"{start}-{start + min(size, SEGMENT_BYTES) - 1}"
        return f"-{size}" if 0 < size <= SEGMENT_BYTES and self._client.has_suffixes else _FIRST_BYTE

    def _begin(self, stored: _Object, rows: Sequence[int], begun: set[int]) -> None:
        """Ask for the first of the rows. Its answer tells the object's size, and so what else to ask for."""
        start, size = self._filling.asked(stored.index)[rows[0]]
        if (answer := self._get(stored, self._first_range(start, size))) is None:
            return
        reply, span = answer
        with reply:
            if span is None and not (size == WHOLE and self._is_worth_splitting(stored, reply)):
                self._take_whole(stored, reply, begun)
                return
            first, end, total = (
                (int(span[1]), int(span[2]) + 1, int(span[3])) if span else (0, SEGMENT_BYTES, reply.length)
            )
            if not self._accept(stored, reply, total or 0):
                return
            position, target = stored.copies[rows[0]]
            if not begun:  # a second attempt repeats only its own segment
                begun.add(rows[0])
                for row in rows:
                    self._ask_for(stored, *stored.copies[row], skip_bytes=SEGMENT_BYTES if row == rows[0] else 0)
            self._take_part(stored, reply, end - first if first == position else 0, position, target[:SEGMENT_BYTES])

    def _is_worth_splitting(self, stored: _Object, reply: Reply) -> bool:
        ranged = reply.headers.get("accept-ranges") == "bytes" and not self._client.ignored_range
        long = (reply.length or 0) > 2 * SEGMENT_BYTES
        return long and ranged and "etag" in reply.headers and not self._client.is_encoded(stored.key, reply)

    def _ask_for(self, stored: _Object, position: int, target: Bytes, skip_bytes: int) -> None:
        for at in range(skip_bytes, len(target), SEGMENT_BYTES):
            self._tasks.add(self._task(stored, self._continue, position + at, target[at : at + SEGMENT_BYTES]))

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
        limit_bytes = MAX_CHUNK_BYTES if self._filling.is_ranged(stored.index) else self._limit_bytes
        with tempfile.SpooledTemporaryFile(2 * SEGMENT_BYTES) as file:
            self._save(stored, reply, file, limit_bytes)
            self._take_saved(stored, reply, file)

    def _save(self, stored: _Object, reply: Reply, file: IO[bytes], limit_bytes: int) -> None:
        for block in reply.blocks(limit_bytes + 1, self._client.is_encoded(stored.key, reply)):
            self._tasks.check()
            file.write(block)
        if file.tell() > MAX_CHUNK_BYTES:
            name = self._client.name_of(stored.key)
            raise StoreError(f"{name}: it has to be downloaded whole, and is larger than {MAX_CHUNK_BYTES} bytes")

    def _take_saved(self, stored: _Object, reply: Reply, file: IO[bytes]) -> None:
        if self._accept(stored, reply, file.seek(0, os.SEEK_END)):
            for start, target in stored.copies:
                file.seek(start)
                blocks = (file.read(BLOCK_BYTES) for _ in range(0, len(target), BLOCK_BYTES))
                copy_from_stream(blocks, [(0, target)], self._tasks.gate)

    def _take_from_copy(self, stored: _Object) -> None:
        """Fill the rows from one answer, which is kept for the rest of the read, where no two have the same ETag."""
        saved = self._snapshot.saved
        with key_lock((id(saved), stored.key)):
            if stored.key not in saved:
                if (answer := self._get(stored, None)) is None:
                    return
                with answer[0] as reply:
                    file = self._snapshot.temporary_file()
                    self._save(stored, reply, file, MAX_CHUNK_BYTES)
                saved[stored.key] = reply, file
            self._take_saved(stored, *saved[stored.key])

    def _receive(self, reply: Reply, copies: Sequence[Copy]) -> None:
        end = max((start + len(target) for start, target in copies if len(target)), default=0)
        if len(copies) == 1 and copies[0][0] == 0:
            with self._tasks.gate():
                count = reply.read_into(copies[0][1].data)
        else:
            count = copy_from_stream(reply.blocks(end), copies, self._tasks.gate)
        if count < end:
            raise TransientError("the answer was cut short")


class RemoteStore(Store):
    """A web server or an object store."""

    gap_bytes = _GAP_BYTES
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
        with self.snapshot() as reader:
            return reader.fetch(requests, buffer, threads)

    def snapshot(self) -> AbstractContextManager[Reader]:
        return closing(_Snapshot(self._client))

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        check_keys(keys)
        tasks = TaskGroup(self.concurrency)
        found = tasks.map(lambda key: self._client.read(key, limit_bytes, tasks.pause), keys)
        return [None if each is None else each[0] for each in found]

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        check_prefix(prefix)
        return self._client.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        check_prefix(prefix)
        return self._client.list_sizes(prefix)

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        check_prefix(prefix)
        return self._client.list_versions(prefix)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return BucketWriter(self, self._client) if isinstance(self._client, Bucket) else super().writing(durable)

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        """Delete many objects by few requests. What is left goes key by key, which also names the key that fails."""
        check_keys(keys)
        if isinstance(self._client, Bucket) and len(keys) > self.concurrency:
            groups = [keys[at : at + MOST_DELETED] for at in range(0, len(keys), MOST_DELETED)]
            done = TaskGroup(_DELETIONS_IN_FLIGHT).map(self._client.delete_together, groups)
            keys = [key for group, is_gone in zip(groups, done, strict=True) if not is_gone for key in group]
        super().delete(keys, durable)
