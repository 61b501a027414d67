"""Writing to object stores: conditional puts, and multipart uploads."""

import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import Buffer, Guard, Parts, Store, Upload
from zarr_gpu.stores.keys import DOCUMENT_NAMES, check_keys
from zarr_gpu.stores.remote.bucket import Bucket
from zarr_gpu.stores.remote.reply import Reply
from zarr_gpu.stores.remote.retry import PassingError, backoff_seconds, sleep
from zarr_gpu.stores.writers import UploadingWriter, key_lock
from zarr_gpu.threads import parallel_map

# Parts are equal, as some services require. S3 takes 10,000 of them: 312 GiB.
PART_BYTES = 32 * MiB
_PARTS_IN_FLIGHT = 8
# Each lost race means that another writer got on, so only a server that refuses every condition uses these up.
_MAX_RACES = 200
# After this many lost races the pause stops growing, or a loser would starve.
_MAX_BACKOFF_STEP = 4
# 409 also stands for what no second try mends, such as a retention policy.
_RACE_CODES = ("", "ConditionalRequestConflict", "OperationAborted", "BlobAlreadyExists")


def until_won(lock_name: Hashable, name: str, race: Callable[[], bool]) -> None:
    """Repeats a conditional write. This process's threads take turns."""
    with key_lock(lock_name):
        for tries in range(1, _MAX_RACES):
            if race():
                return
            sleep(backoff_seconds(min(tries, _MAX_BACKOFF_STEP)))
    raise StoreError(f"{name}: another writer came first {_MAX_RACES} times")


class BucketWriter(UploadingWriter):
    def __init__(self, store: Store, bucket: Bucket) -> None:
        super().__init__()
        self._store, self.bucket = store, bucket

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

    def copy(self, source: Store, source_key: str, key: str) -> None:
        check_keys([source_key, key])
        if not (source == self._store and self.bucket.copy(source_key, key)):
            super().copy(source, source_key, key)

    def guarded(self, key: str, write: Callable[[Mapping[str, str]], bool], guard: Guard | None) -> None:
        def race() -> bool:
            if guard is None:
                return write({})
            condition = self._condition(key, self._head(key))
            guard()
            return write(condition)

        self._until_won(key, race)

    def _until_won(self, key: str, race: Callable[[], bool]) -> None:
        until_won(self.bucket.url(key), self.bucket.name_of(key), race)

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

    def write(self, key: str, send: Callable[[], Reply], condition: Mapping[str, str], mark: str) -> bool:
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
        if reply.status < 300:
            return True
        if unanswered and reply.method != "DELETE" and self._has_mark(key, mark):
            return True
        gone = reply.status == 404 and reply.error_code in ("", "NoSuchKey", "BlobNotFound")
        lost = (reply.status == 409 and reply.error_code in _RACE_CODES) or reply.status == 412
        if condition and (gone or lost) and not reply.error_code.startswith("Lease"):
            if unanswered:
                self._check_may_repeat(key)
            return False
        if gone and reply.method == "DELETE":
            return True
        raise self._no_conditions(key) if condition and reply.status == 501 else self.bucket.refusal(key, reply)

    def _has_mark(self, key: str, mark: str) -> bool:
        """A write whose answer was lost may be the very change that its repetition ran into."""
        now = self._head(key)
        return now is not None and now.headers.get(self.bucket.mark_header) == mark

    def _check_may_repeat(self, key: str) -> None:
        # To write the same values twice is harmless, but to append twice is not.
        if key.rpartition("/")[2] in DOCUMENT_NAMES and self._head(key):
            cause = "the answer to a write was lost while another writer changed it"
            raise StoreError(f"{self.bucket.name_of(key)}: {cause}; the change may or may not have been made")


class _MultipartUpload(Upload):
    """Sends parts as they fill, but for the first ones, which wait for the head."""

    def __init__(self, writer: BucketWriter, key: str, head_bytes: int) -> None:
        self._writer, self._bucket, self._key = writer, writer.bucket, key
        self._held_parts, self._size = -(-head_bytes // PART_BYTES), 0
        self._unsent: dict[int, bytearray] = {}  # by number, from 0
        self._receipts: dict[int, str] = {}
        self._upload: str | None = None
        self._mark = os.urandom(16).hex()
        writer.uploads.add(self)
        self.append([bytes(head_bytes)])

    def append(self, parts: Parts) -> None:
        for view in (memoryview(part).cast("B") for part in parts if len(part)):
            while view:
                number, within = divmod(self._size, PART_BYTES)
                if not within and len(self._unsent) >= self._held_parts + _PARTS_IN_FLIGHT:
                    self._send(list(self._unsent)[self._held_parts :])
                piece, view = view[: PART_BYTES - within], view[PART_BYTES - within :]
                self._unsent.setdefault(number, bytearray()).extend(piece)
                self._size += len(piece)

    def _send(self, numbers: list[int]) -> None:
        upload = self._upload = self._upload or self._bucket.start_multipart(self._key, self._mark)

        def send(number: int) -> None:
            self._receipts[number] = self._bucket.put_part(self._key, upload, number + 1, self._unsent.pop(number))

        parallel_map(send, numbers, _PARTS_IN_FLIGHT)

    def commit(self, head: Buffer = b"", guard: Guard | None = None) -> None:
        head = bytes(head)
        for at in range(0, len(head), PART_BYTES):
            piece = head[at : at + PART_BYTES]
            self._unsent[at // PART_BYTES][: len(piece)] = piece
        if self._size <= PART_BYTES:
            self._writer.replace(self._key, list(self._unsent.values()), guard)
        else:
            self._send(list(self._unsent))
            self._writer.guarded(self._key, self._complete, guard)
            self._upload = None
        self.abort()

    def _complete(self, condition: Mapping[str, str]) -> bool:
        assert self._upload is not None
        condition = condition if self._bucket.has_conditional_completion else {}
        receipts = [self._receipts[number] for number in sorted(self._receipts)]
        send = partial(self._bucket.complete_multipart, self._key, self._upload, receipts, condition)
        return self._writer.write(self._key, send, condition, self._mark)

    def abort(self) -> None:
        upload, self._upload = self._upload, None
        self._unsent.clear()
        self._writer.uploads.discard(self)
        if upload:
            with suppress(StoreError, PassingError):
                self._bucket.abort_multipart(self._key, upload)
