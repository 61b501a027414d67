"""An object store that speaks S3's XML dialect; the services override what they do differently."""

import copy
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.keys import check_prefix
from zarr_gpu.stores.remote.client import Client
from zarr_gpu.stores.remote.connections import Body
from zarr_gpu.stores.remote.reply import Reply
from zarr_gpu.stores.remote.retry import PassingError
from zarr_gpu.stores.remote.secrets import digest, public
from zarr_gpu.stores.remote.transport import Settings

# A page of a listing has at most 5,000 names of 1 KiB.
MAX_PAGE_BYTES = 64 * MiB
MOST_DELETED = 1000
# With Azure's $web and $root.
_BUCKET_NAME = re.compile(r"\$?\w[\w.:-]*", re.ASCII)


def checked_endpoint(endpoint: str) -> str:
    if not re.fullmatch(r"https?://[^@?#]+", endpoint, re.IGNORECASE):
        raise ValueError("the endpoint must start with http:// or https://, and have no user, password or query")
    return endpoint.rstrip("/")


class Listed(NamedTuple):
    key: str
    size: int
    tag: str


class Bucket(Client):
    #: Holds the mark by which a writer knows its own object.
    mark_header: str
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
        super().__init__(*self._named(root), settings)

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
        """Headers for a write that is to fail unless the object has this tag, or is absent for None."""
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
                    raise self.refusal(key, reply)
                return reply, self.body(key, reply, MAX_PAGE_BYTES)

        return self.retrying(attempt, key)

    def _xml(self, key: str, text: bytes, root: str) -> ElementTree.Element:
        """Without namespaces, in which services differ."""
        with suppress(ElementTree.ParseError, ValueError, LookupError):
            document = ElementTree.fromstring(text)
            for element in document.iter():
                element.tag = element.tag.rpartition("}")[2]
            if document.tag == root:
                return document
        raise StoreError(f"{self.name_of(key)}: the server's answer is no {root}")

    def _page(self, prefix: str, query: dict[str, str], token: str) -> tuple[list[Listed], list[str], str]:
        """Objects, folders, and the token of the next page."""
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
        """Names are from `prefix` on. Those that end in a slash are the marks that some tools put for folders."""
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
        """Up to `MOST_DELETED` by one request. False if some may be left, as where the service has no such request."""
        return False

    def copy(self, source_key: str, key: str) -> bool:
        """By the server. False if it will not, as S3 will not past 5 GiB."""
        if self.copy_header is None:
            return False
        headers = {self.copy_header: quote(f"/{self.bucket}/{self._prefix}{source_key}")}

        def attempt() -> bool:
            with self.send("PUT", key, self.url(key), headers, b"") as reply:
                return reply.status < 300 and b"<CopyObjectResult" in reply.short_body

        return self.retrying(attempt, key)

    def start_multipart(self, key: str, mark: str) -> str:
        text = self._call("POST", key, self.url(key), {"uploads": ""}, b"", {self.mark_header: mark})[1]
        return self._xml(key, text, "InitiateMultipartUploadResult").findtext("UploadId", "")

    def put_part(self, key: str, upload: str, number: int, data: Body) -> str:
        """Returns the part's receipt. Parts count from 1."""
        reply, _ = self._call("PUT", key, self.url(key), {"partNumber": str(number), "uploadId": upload}, data)
        return reply.headers.get("etag", "")

    def complete_multipart(self, key: str, upload: str, receipts: Sequence[str], headers: Mapping[str, str]) -> Reply:
        """One attempt."""
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(receipt)}</ETag></Part>"
            for number, receipt in enumerate(receipts, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        headers = {"Content-Type": "application/xml", **headers}
        with self.send("POST", key, with_query(self.url(key), {"uploadId": upload}), headers, body) as reply:
            # S3 sends its status before it knows the outcome.
            if reply.status < 300 and b"<CompleteMultipartUploadResult" not in reply.short_body:
                raise PassingError(f"{reply.summary} for an unfinished upload", refused=bool(reply.error_code))
            return reply

    def abort_multipart(self, key: str, upload: str) -> None:
        """One attempt, since it follows a failure."""
        self.send("DELETE", key, with_query(self.url(key), {"uploadId": upload}), {}).close()


def with_query(url: str, query: Mapping[str, str]) -> str:
    """In the order and the encoding that signatures are made from."""
    return f"{url}?{urlencode(sorted(query.items()), quote_via=quote)}"
