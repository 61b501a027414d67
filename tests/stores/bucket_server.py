"""A stand-in for an object store's XML interface, for faults that a real server does not make on demand."""

import os
from contextlib import contextmanager
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.stores.http_server import Handler, serve

PAGE_NAMES = 3


class BucketHandler(Handler):
    def tags(self, status):
        return {
            **super().tags(status),
            "x-goog-generation": str(status.st_mtime_ns),
            **self.server.marks.get(self.file, {}),
        }

    def respond(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        if self.server.denies(self.command, self.path):
            return self.answer(403)
        with self.server.lock:
            if "list-type" in query:
                return self.send_listing(query)
            if self.command in ("PUT", "DELETE"):
                if source := self.headers.get("x-amz-copy-source"):
                    self.body = (self.server.folder / unquote(source).lstrip("/")).read_bytes()
                status = self.change()
                return self.answer(status, {}, b"<CopyObjectResult/>" if source and status == 200 else b"")
        super().respond()

    def change(self):
        tags = self.tags(self.file.stat()) if self.file.exists() else {"ETag": None, "x-goog-generation": "0"}
        if (
            self.headers.get("If-Match", tags["ETag"]) != tags["ETag"]
            or ("If-None-Match" in self.headers and tags["ETag"])
            or self.headers.get("x-goog-if-generation-match", tags["x-goog-generation"]) != tags["x-goog-generation"]
        ):
            return 412
        if self.command == "DELETE":
            self.file.unlink(missing_ok=True)
            return 204 if tags["ETag"] else 404
        self.file.parent.mkdir(parents=True, exist_ok=True)
        (temporary := self.server.folder / "incoming").write_bytes(self.body)
        os.utime(temporary, ns=(0, 10**18 + len(self.server.requests) * 10**9 + self.server.changes))
        self.server.changes += 1
        temporary.rename(self.file)
        self.server.marks[self.file] = {name: value for name, value in self.headers.items() if "-meta-" in name}
        return 200

    def send_listing(self, query):
        prefix, lines = query.get("prefix", ""), set()
        encoding = query.get("encoding-type", "")
        text = quote_plus if encoding else escape
        for path in self.file.rglob("*"):
            key = path.relative_to(self.file).as_posix()
            if path.is_file() and key.startswith(prefix):
                name, slash, _ = key[len(prefix) :].partition("/")
                if slash and "delimiter" in query:
                    lines.add(f"<CommonPrefixes><Prefix>{text(prefix + name)}/</Prefix></CommonPrefixes>")
                else:
                    facts = f"<Size>{path.stat().st_size}</Size><ETag>{path.stat().st_mtime_ns}</ETag>"
                    lines.add(f"<Contents><Key>{text(key)}</Key>{facts}</Contents>")
        end = int(query.get("continuation-token", 0)) + PAGE_NAMES
        page = "".join(sorted(lines)[end - PAGE_NAMES : end])
        if end < len(lines):
            page += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        self.answer(
            200, {}, f"<ListBucketResult><EncodingType>{encoding}</EncodingType>{page}</ListBucketResult>".encode()
        )


@contextmanager
def serve_bucket(folder):
    with serve(folder, handler=BucketHandler, marks={}, changes=0, denies=lambda method, path: False) as server:
        server.s3_options = {"endpoint_url": server.url, "key": "test-key", "secret": "test-secret"}
        server.gs_options = {"endpoint_url": server.url, "token": "anon"}
        yield server
