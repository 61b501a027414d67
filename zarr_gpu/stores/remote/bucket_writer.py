"""Writing to object stores: conditional puts, and multipart uploads."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Self

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import Buffer, Guard, Parts, Upload, Writer
from zarr_gpu.stores.keys import DOCUMENT_NAMES, check_keys
from zarr_gpu.stores.remote.bucket import Bucket
from zarr_gpu.stores.remote.reply import Reply
from zarr_gpu.stores.remote.retry import PassingError, backoff_seconds, sleep
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.threads import parallel_map

# Parts are equal, as some services require. S3 takes 10,000 of them: 312 GiB.
PART_BYTES = 32 * MiB
_PARTS_IN_FLIGHT = 8
# Each lost race means that another writer got on, so only a server that refuses every condition uses these up.
_MAX_RACES = 200
# After this many lost races the pause stops growing, or a loser would starve.
_MAX_BACKOFF_STEP = 4


class BucketWriter(Writer):
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.uploads: set[Upload] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for upload in list(self.uploads):
            upload.abort()

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        check_keys([key])
        return _MultipartUpload(self, key, head_bytes)

    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        check_keys([key])
        if parts is None or sum(memoryview(part).nbytes for part in parts) <= PART_BYTES:
            self.guarded(key, partial(self.put, key, None if parts is None else b"".join(parts)), guard)
            return
        upload = self.begin(key)
        try:
            upload.append(parts)
            upload.commit(guard=guard)
        finally:
            upload.abort()

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        def race() -> bool:
            old, reply = self.bucket.read(key, limit_bytes) or (None, None)
            parts = change(old)
            if parts is None and old is None:
                return True
            return self.put(key, None if parts is None else b"".join(parts), self._condition(key, reply))

        check_keys([key])
        self._until_won(key, race)

    def guarded(self, key: str, write: Callable[[Mapping[str, str]], bool], guard: Guard | None) -> None:
        def race() -> bool:
            if guard is None:
                return write({})
            condition = self._condition(key, self._head(key))
            guard()
            return write(condition)

        self._until_won(key, race)

    def _until_won(self, key: str, race: Callable[[], bool]) -> None:
        with key_lock(self.bucket.url(key)):
            for tries in range(1, _MAX_RACES):
                if race():
                    return
                sleep(backoff_seconds(min(tries, _MAX_BACKOFF_STEP)))
        raise StoreError(f"{self.bucket.name_of(key)}: another writer came first {_MAX_RACES} times")

    def _head(self, key: str) -> Reply | None:
        if reply := self.bucket.retrying(partial(self.bucket.get, key, method="HEAD"), key):
            reply.close()
        return reply

    def _condition(self, key: str, seen: Reply | None) -> Mapping[str, str]:
        if not self.bucket.settings.conditional_writes:
            return {}
        if seen and self.bucket.tag_header not in seen.headers:
            raise self._no_conditions(key)
        return self.bucket.condition(seen.headers[self.bucket.tag_header] if seen else None)

    def _no_conditions(self, key: str) -> StoreError:
        advice = 'if one process writes at a time, pass storage_options={"conditional_writes": False}'
        return StoreError(f"{self.bucket.name_of(key)}: the server has no conditional writes; {advice}")

    def put(self, key: str, data: bytes | None, condition: Mapping[str, str]) -> bool:
        """Stores, or deletes for None. False if the condition no longer holds."""
        bucket, mark = self.bucket, os.urandom(16).hex()
        if data is None and condition == bucket.condition(None):
            return True
        method, headers = ("DELETE", {}) if data is None else ("PUT", {**bucket.put_headers, bucket.mark_header: mark})
        return self.write(
            key, lambda: bucket.send(method, key, bucket.url(key), {**headers, **condition}, data), condition, mark
        )

    def write(self, key: str, send: Callable[[], Reply], condition: Mapping[str, str], mark: str | None = None) -> bool:
        unanswered = False

        def attempt() -> Reply:
            nonlocal unanswered
            try:
                with send() as reply:
                    return reply
            except PassingError as error:
                unanswered |= error.may_have_acted
                raise

        reply = self.bucket.retrying(attempt, key)
        gone = reply.status == 404 and reply.error_code in ("", "NoSuchKey", "BlobNotFound")
        if reply.status < 300:
            return True
        if condition and (gone or reply.status in (409, 412)) and not reply.error_code.startswith("Lease"):
            return unanswered and self._was_written(key, mark)
        if gone and reply.method == "DELETE":
            return True
        raise self._no_conditions(key) if condition and reply.status == 501 else self.bucket.refusal(key, reply)

    def _was_written(self, key: str, mark: str | None) -> bool:
        """A put whose answer was lost may be the very change that its repetition ran into."""
        now = self._head(key)
        if now and mark and now.headers.get(self.bucket.mark_header) == mark:
            return True
        # To write the same values twice is harmless, but to append twice is not.
        if now and key.rpartition("/")[2] in DOCUMENT_NAMES:
            cause = "the answer to a write was lost while another writer changed it"
            raise StoreError(f"{self.bucket.name_of(key)}: {cause}; the change may or may not have been made")
        return False


class _MultipartUpload(Upload):
    """Sends each part as it fills, but for the first ones, which wait for the head."""

    def __init__(self, writer: BucketWriter, key: str, head_bytes: int) -> None:
        self._writer, self._bucket, self._key = writer, writer.bucket, key
        self._held_parts = -(-head_bytes // PART_BYTES)
        self._first = bytearray(head_bytes)
        self._pending = bytearray()
        self._next_number = self._held_parts + 1
        self._upload: str | None = None
        self._receipts: dict[int, str] = {}
        writer.uploads.add(self)

    def append(self, parts: Parts) -> None:
        for part in parts:
            view = memoryview(part).cast("B") if len(part) else memoryview(b"")
            room = self._held_parts * PART_BYTES - len(self._first)
            self._first += view[:room]
            for at in range(room, len(view), PART_BYTES):
                self._pending += view[at : at + PART_BYTES]
                if len(self._pending) >= _PARTS_IN_FLIGHT * PART_BYTES:
                    self._send_pending(_PARTS_IN_FLIGHT * PART_BYTES)

    def _send_pending(self, count: int) -> None:
        self._next_number += self._send(self._pending, count, self._next_number)
        del self._pending[:count]

    def _send(self, data: bytearray, count: int, first_number: int) -> int:
        upload = self._upload = self._upload or self._bucket.start_multipart(self._key)

        def send(at: int) -> None:
            number, part = first_number + at // PART_BYTES, bytes(memoryview(data)[at : min(count, at + PART_BYTES)])
            self._receipts[number] = self._bucket.put_part(self._key, upload, number, part)

        return len(parallel_map(send, range(0, count, PART_BYTES), _PARTS_IN_FLIGHT))

    def commit(self, head: Buffer = b"", guard: Guard | None = None) -> None:
        self._first[: memoryview(head).nbytes] = bytes(head)
        if self._upload is None and len(self._first) + len(self._pending) <= PART_BYTES:
            self._writer.replace(self._key, [self._first, self._pending], guard)
        else:
            self._send_pending(len(self._pending))
            self._send(self._first, len(self._first), 1)
            self._writer.guarded(self._key, self._complete, guard)
            self._upload = None
        self.abort()

    def _complete(self, condition: Mapping[str, str]) -> bool:
        assert self._upload is not None
        condition = condition if self._bucket.has_conditional_completion else {}
        receipts = [self._receipts[number] for number in sorted(self._receipts)]
        send = partial(self._bucket.complete_multipart, self._key, self._upload, receipts, condition)
        return self._writer.write(self._key, send, condition)

    def abort(self) -> None:
        upload, self._upload = self._upload, None
        self._first, self._pending = bytearray(), bytearray()
        self._writer.uploads.discard(self)
        if upload:
            with suppress(StoreError, PassingError):
                self._bucket.abort_multipart(self._key, upload)
