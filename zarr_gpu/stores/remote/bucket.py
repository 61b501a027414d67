"""Listing and writing an object store that speaks S3's XML dialect. Each service overrides what it does otherwise.

A change that depends on what is stored is a conditional write, which starts again if another writer was first.
"""

import copy
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import DOCUMENT_NAMES, Buffer, Guard, Parts, Store, Upload, check_keys, check_prefix
from zarr_gpu.stores.remote.client import Client, Headers
from zarr_gpu.stores.remote.logins import shared
from zarr_gpu.stores.remote.options import Settings
from zarr_gpu.stores.remote.secrets import digest, public
from zarr_gpu.stores.remote.tasks import LocalToProcess, TransientError, backoff_seconds, sleep
from zarr_gpu.stores.remote.transport import Body, Reply
from zarr_gpu.stores.writers import UploadingWriter, key_lock
from zarr_gpu.threads import parallel_map

# A page of a listing has at most 5,000 names of 1 KiB.
MAX_PAGE_BYTES = 64 * MiB
MOST_DELETED = 1000
# With Azure's $web and $root.
_BUCKET_NAME = re.compile(r"\$?\w[\w.:-]*", re.ASCII)
# Parts are equal, as some services require. S3 takes 10,000 of them: 312 GiB.
PART_BYTES = 32 * MiB
_PARTS_IN_FLIGHT = 8
# Each lost race means that another writer got on, so only a server that rejects every condition uses these up.
_MAX_RACES = 200
# After this many lost races the pause stops growing, or a loser would starve.
_MAX_BACKOFF_STEP = 4
# 409 also stands for what no second try mends, such as a retention policy.
_RACE_CODES = ("", "ConditionalRequestConflict", "OperationAborted", "BlobAlreadyExists")
# An ETag may return to an earlier value, so one that is rejected though unchanged is tried a few times, in both forms.
_TRIES_OF_UNCHANGED_TAG = 4


def checked_endpoint(endpoint: str) -> str:
    if not re.fullmatch(r"https?://[^@?#]+", endpoint, re.IGNORECASE):
        raise ValueError("the endpoint must start with http:// or https://, and have no user, password or query")
    return endpoint.rstrip("/")


class Listed(NamedTuple):
    key: str
    size: int
    tag: str


@dataclass
class Quirks:
    """What a process has learned about a bucket from its answers."""

    region: str | None = None
    needs_checksums: bool = False
    needs_unquoted_tags: bool = False


class Bucket(Client):
    """The keys under one prefix of a bucket."""

    #: Holds the random id by which a writer knows its own object.
    write_id_header: str
    #: Holds the tag that a conditional write names.
    tag_header = "etag"
    #: Every put of a whole object has these.
    put_headers: Mapping[str, str] = {}
    #: The last step of a multipart upload can be conditional.
    has_conditional_completion = True
    #: Names the object that a put copies, if the service does that before it answers.
    copy_header: str | None = None

    def __init__(self, scheme: str, path: str, place: object, settings: Settings) -> None:
        """`place` tells this bucket from others of its name."""
        self.bucket, _, root = path.strip("/").partition("/")
        self._prefix = f"{root}/" if root else ""
        # Ceph's names may have a colon, but with an @ further on it parts a key from a secret that has a slash.
        if not _BUCKET_NAME.fullmatch(self.bucket) or (":" in self.bucket and "@" in root):
            raise ValueError(f"a {scheme}:// URL starts with the name of a bucket; credentials go in storage_options")
        check_prefix(self._prefix)
        self._scheme_in_name, self._place = scheme, place
        self._quirks = LocalToProcess[Quirks]()
        super().__init__(*self._named(root), settings)

    @property
    def quirks(self) -> Quirks:
        return self._quirks.get(lambda: shared((Quirks, self._scheme_in_name, self._place, self.bucket), Quirks))

    def _named(self, root: str) -> tuple[str, int]:
        return public(f"{self._scheme_in_name}://{self.bucket}/{root}".rstrip("/")), digest(self._place, root)

    def parent(self) -> tuple[Self, str] | None:
        if not self._prefix:
            return None
        above, (root, _, name) = copy.copy(self), self._prefix[:-1].rpartition("/")
        above._prefix = f"{root}/" if root else ""
        above.name, above.identity = self._named(root)
        return above, name

    @abstractmethod
    def bucket_url(self) -> str: ...

    def url(self, key: str) -> str:
        return f"{self.bucket_url()}/{quote(self._prefix + key)}"

    def condition(self, tag: str | None) -> dict[str, str]:
        """Return the headers for a write that is to fail unless the object has this tag, or is absent for None."""
        return {"If-None-Match": "*"} if tag is None else {"If-Match": tag}

    def _call(
        self,
        method: str,
        key: str,
        url: str,
        query: Mapping[str, str],
        body: Body | None = None,
        headers: Mapping[str, str] = {},
    ) -> tuple[Reply, bytes]:
        def attempt() -> tuple[Reply, bytes]:
            with self.send(method, key, with_query(url, query), headers, body) as reply:
                if reply.status >= 300:
                    raise self.error_for(key, reply)
                return reply, self.body(key, reply, MAX_PAGE_BYTES)

        return self.retrying(attempt, key)

    def _xml(self, key: str, text: bytes, root: str) -> ElementTree.Element:
        """Parse an answer without its namespaces, in which services differ."""
        with suppress(ElementTree.ParseError, ValueError, LookupError):
            document = ElementTree.fromstring(text)
            for element in document.iter():
                element.tag = element.tag.rpartition("}")[2]
            if document.tag == root:
                return document
        raise StoreError(f"{self.name_of(key)}: the server's answer is no {root}")

    def _page(self, prefix: str, query: dict[str, str], token: str) -> tuple[list[Listed], list[str], str]:
        """Return one page of a listing: objects, folders, and the token of the next page."""
        # XML cannot hold every character that a key can. A server that does not encode them says so.
        query = {"list-type": "2", "encoding-type": "url", **query, **({"continuation-token": token} if token else {})}
        page = self._xml(prefix, self._call("GET", prefix, f"{self.bucket_url()}/", query)[1], "ListBucketResult")
        decoded = unquote_plus if page.findtext("EncodingType") == "url" else str
        objects = [
            Listed(decoded(each.findtext("Key", "")), int(each.findtext("Size") or 0), each.findtext("ETag", ""))
            for each in page.findall("Contents")
        ]
        folders = [decoded(each.findtext("Prefix", "")) for each in page.findall("CommonPrefixes")]
        token = page.findtext("NextContinuationToken", "")
        if page.findtext("IsTruncated") != "true":
            return objects, folders, ""
        if not token:
            raise StoreError(f"{self.name_of(prefix)}: the server cut its listing short")
        return objects, folders, token

    def _pages(self, prefix: str, **query: str) -> Iterator[tuple[list[Listed], list[str]]]:
        """Names are from `prefix` on. Those that end in a slash are placeholders that some tools put for folders."""
        full, token, used = self._prefix + prefix, "", set()
        while True:
            objects, folders, token = self._page(prefix, {"prefix": full, **query}, token)
            objects = [
                Listed(key[len(full) :], size, tag)
                for key, size, tag in objects
                if key.startswith(full) and key[-1:] != "/"
            ]
            yield objects, [name for folder in folders if (name := folder[len(full) : -1])]
            if not token:
                return
            if token in used:
                raise StoreError(f"{self.name_of(prefix)}: the server's listing goes round in a circle")
            used.add(token)

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        pages = list(self._pages(prefix, delimiter="/"))
        return sorted(each.key for page in pages for each in page[0]), sorted(
            {name for page in pages for name in page[1]}
        )

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((prefix + each.key, each.size) for objects, _ in self._pages(prefix) for each in objects)

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return ((prefix + each.key, (each.size, each.tag)) for objects, _ in self._pages(prefix) for each in objects)

    def delete_together(self, keys: Sequence[str]) -> bool:
        """Delete up to `MOST_DELETED` objects by one request. Return False if some may be left."""
        return False

    def copy(self, source_key: str, key: str) -> bool:
        """Have the server copy an object. Return False if it will not, as S3 will not past 5 GiB."""
        if self.copy_header is None:
            return False
        headers = {self.copy_header: quote(f"/{self.bucket}/{self._prefix}{source_key}")}

        def attempt() -> bool:
            with self.send("PUT", key, self.url(key), headers, b"") as reply:
                return reply.status < 300 and b"<CopyObjectResult" in reply.short_body

        return self.retrying(attempt, key)

    def start_multipart(self, key: str, write_id: str) -> str:
        text = self._call("POST", key, self.url(key), {"uploads": ""}, b"", {self.write_id_header: write_id})[1]
        return self._xml(key, text, "InitiateMultipartUploadResult").findtext("UploadId", "")

    def put_part(self, key: str, upload: str, number: int, data: Body) -> str:
        """Upload a part, and return its receipt. Parts count from 1."""
        reply, _ = self._call("PUT", key, self.url(key), {"partNumber": str(number), "uploadId": upload}, data)
        return reply.headers.get("etag", "")

    def complete_multipart(self, key: str, upload: str, receipts: Sequence[str], headers: Headers) -> Reply:
        """Make one attempt to join the parts."""
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(receipt)}</ETag></Part>"
            for number, receipt in enumerate(receipts, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        headers = {"Content-Type": "application/xml", **headers}
        with self.send("POST", key, with_query(self.url(key), {"uploadId": upload}), headers, body) as reply:
            # S3 sends its status before it knows the outcome.
            if reply.status < 300 and b"<CompleteMultipartUploadResult" not in reply.short_body:
                raise TransientError(f"{reply.summary} for an unfinished upload", rejected=bool(reply.error_code))
            return reply

    def abort_multipart(self, key: str, upload: str) -> None:
        """Make one attempt to discard the parts, since this follows a failure."""
        self.send("DELETE", key, with_query(self.url(key), {"uploadId": upload}), {}).close()


def with_query(url: str, query: Mapping[str, str]) -> str:
    """Add a query in the order and the encoding that signatures are made from."""
    return f"{url}?{urlencode(sorted(query.items()), quote_via=quote)}"


def until_won(lock_name: Hashable, name: str, race: Callable[[], bool]) -> None:
    """Repeat a conditional write until it succeeds. This process's threads go one after another."""
    with key_lock(lock_name):
        for tries in range(1, _MAX_RACES):
            if race():
                return
            sleep(backoff_seconds(min(tries, _MAX_BACKOFF_STEP)))
    raise StoreError(f"{name}: another writer came first {_MAX_RACES} times, or the server rejects all conditions")


class BucketWriter(UploadingWriter):
    """Changes objects by single or multipart uploads."""

    def __init__(self, store: Store, bucket: Bucket) -> None:
        super().__init__()
        self._store, self.bucket = store, bucket
        self._rejected: dict[str, tuple[str, int]] = {}  # by key: the ETag that last failed a condition, and how often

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

    def guarded(self, key: str, write: Callable[[Headers], bool], guard: Guard | None) -> None:
        """Call `write` with the condition that the object is still as it was before `guard` was called."""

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

    def _condition(self, key: str, seen: Reply | None) -> Headers:
        if not self.bucket.settings.conditional_writes:
            return {}
        if seen is None:
            return self.bucket.condition(None)
        if (tag := seen.headers.get(self.bucket.tag_header)) is None:
            raise self._no_conditions(key)
        # A 412 for an unchanged ETag is no race. Some releases of Ceph give it unless the quotes are left off.
        rejected, count = self._rejected.get(key, ("", 0))
        count *= rejected == tag.strip('"')
        if count >= _TRIES_OF_UNCHANGED_TAG:
            del self._rejected[key]
            raise self._no_conditions(key, "rejects a conditional write though the object has not changed")
        is_unquoted = self.bucket.quirks.needs_unquoted_tags != bool(count % 2)
        return self.bucket.condition(tag.strip('"') if is_unquoted else tag)

    def _note_outcome(self, key: str, condition: Headers, status: int) -> None:
        if (tag := condition.get("If-Match")) is None:
            return
        rejected, count = self._rejected.pop(key, ("", 0))
        count *= rejected == tag.strip('"')
        if status == 412:
            self._rejected[key] = tag.strip('"'), count + 1
        elif status < 300 and count:
            self.bucket.quirks.needs_unquoted_tags = not tag.endswith('"')

    def _no_conditions(self, key: str, fault: str = "has no conditional writes") -> StoreError:
        advice = 'if one process writes at a time, pass storage_options={"conditional_writes": False}'
        return StoreError(f"{self.bucket.name_of(key)}: the server {fault}; {advice}")

    def put(self, key: str, data: bytes | None, condition: Headers) -> bool:
        """Store `data`, or delete the object for None. Return False if the condition no longer holds."""
        bucket, write_id = self.bucket, os.urandom(16).hex()
        if data is None and condition == bucket.condition(None):
            return True
        method, headers = (
            ("DELETE", {}) if data is None else ("PUT", {**bucket.put_headers, bucket.write_id_header: write_id})
        )
        return self.write(
            key, lambda: bucket.send(method, key, bucket.url(key), {**headers, **condition}, data), condition, write_id
        )

    def write(self, key: str, send: Callable[[], Reply], condition: Headers, write_id: str) -> bool:
        """Call `send` until it gets an answer. Return False if the condition no longer holds."""
        unanswered = False

        def attempt() -> Reply:
            nonlocal unanswered
            try:
                with send() as reply:
                    return reply
            except TransientError as error:
                unanswered |= error.may_have_acted
                raise

        reply = self.bucket.retrying(attempt, key)
        self._note_outcome(key, condition, reply.status)
        if reply.status < 300:
            return True
        if unanswered and reply.method != "DELETE" and self._has_write_id(key, write_id):
            return True
        gone = reply.status == 404 and reply.error_code in ("", "NoSuchKey", "BlobNotFound")
        lost = (reply.status == 409 and reply.error_code in _RACE_CODES) or reply.status == 412
        if condition and (gone or lost) and not reply.error_code.startswith("Lease"):
            if unanswered:
                self._check_may_repeat(key)
            return False
        if gone and reply.method == "DELETE":
            return True
        raise self._no_conditions(key) if condition and reply.status == 501 else self.bucket.error_for(key, reply)

    def _has_write_id(self, key: str, write_id: str) -> bool:
        """A write whose answer was lost may be the very change that its repetition ran into."""
        now = self._head(key)
        return now is not None and now.headers.get(self.bucket.write_id_header) == write_id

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
        self._write_id = os.urandom(16).hex()
        writer.uploads.add(self)
        self.append([bytes(head_bytes)])

    def append(self, parts: Parts) -> None:
        for view in (memoryview(part).cast("B") for part in parts if len(part)):
            while view:
                number, within = divmod(self._size, PART_BYTES)
                if not within and len(self._unsent) >= self._held_parts + _PARTS_IN_FLIGHT:
                    self._send(list(self._unsent)[self._held_parts :])
                segment, view = view[: PART_BYTES - within], view[PART_BYTES - within :]
                self._unsent.setdefault(number, bytearray()).extend(segment)
                self._size += len(segment)

    def _send(self, numbers: list[int]) -> None:
        upload = self._upload = self._upload or self._bucket.start_multipart(self._key, self._write_id)

        def send(number: int) -> None:
            self._receipts[number] = self._bucket.put_part(self._key, upload, number + 1, self._unsent.pop(number))

        parallel_map(send, numbers, _PARTS_IN_FLIGHT)

    def commit(self, head: Buffer = b"", guard: Guard | None = None) -> None:
        head = bytes(head)
        for at in range(0, len(head), PART_BYTES):
            segment = head[at : at + PART_BYTES]
            self._unsent[at // PART_BYTES][: len(segment)] = segment
        if self._size <= PART_BYTES:
            self._writer.replace(self._key, list(self._unsent.values()), guard)
        else:
            self._send(list(self._unsent))
            self._writer.guarded(self._key, self._complete, guard)
            self._upload = None
        self.abort()

    def _complete(self, condition: Headers) -> bool:
        assert self._upload is not None
        condition = condition if self._bucket.has_conditional_completion else {}
        receipts = [self._receipts[number] for number in sorted(self._receipts)]
        send = partial(self._bucket.complete_multipart, self._key, self._upload, receipts, condition)
        return self._writer.write(self._key, send, condition, self._write_id)

    def abort(self) -> None:
        upload, self._upload = self._upload, None
        self._unsent.clear()
        self._writer.uploads.discard(self)
        if upload:
            with suppress(StoreError, TransientError):
                self._bucket.abort_multipart(self._key, upload)
