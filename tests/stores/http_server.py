"""A web server on loopback that serves a folder, with latency and faults on demand."""

import gzip
import os
import re
import socket
import struct
import threading
import time
import weakref
from collections import deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.server.connections.add(self.request)
        super().setup()

    def log_message(self, *_):
        pass

    def serve(self):
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(Request(self.command, self.path, dict(self.headers)))
        try:
            self.fault = server.faults.popleft()
        except IndexError:
            self.fault = None
        if callable(self.fault):
            self.fault = self.fault()
        if server.latency:
            time.sleep(server.latency)
        if isinstance(self.fault, int):
            self.answer(self.fault)
        elif isinstance(self.fault, tuple):
            self.answer(*self.fault)
        elif isinstance(self.fault, bytes):
            self.wfile.write(self.fault)
            self.close_connection = True
        elif self.fault == "stall":
            self.start(200, {"Content-Length": 10_000})
            server.stopping.wait()
        elif self.fault == "reset":
            self.reset()
        elif self.fault == "hang":
            server.stopping.wait()
        else:
            self.file = server.folder / unquote(self.path.partition("?")[0]).lstrip("/")
            self.respond()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, status, headers=(), body=b""):
        if self.fault == "lose answer":
            return self.reset()
        self.start(status, {"Content-Length": len(body), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def respond(self):
        if self.command not in ("GET", "HEAD"):
            return self.answer(405)
        if self.file.is_dir() and self.server.index_pages:
            links = (f'<a href="{quote(path.name)}{"/" * path.is_dir()}">x</a>' for path in self.file.iterdir())
            return self.answer(200, {"Content-Type": "text/html"}, f'<a href="../">up</a>{"".join(links)}'.encode())
        try:
            file = self.file.open("rb")
        except OSError:
            return self.answer(self.server.missing_status)
        with file:
            self.send_file(file)

    def tags(self, status):
        tag = f'"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"'
        return {"ETag": tag} if self.server.etags else {}

    def send_file(self, file):
        server, status = self.server, os.fstat(file.fileno())
        headers, code, start, end = self.tags(status), 200, 0, status.st_size
        if server.last_modified:
            headers["Last-Modified"] = self.date_time_string(status.st_mtime)
        if server.gzip:
            return self.answer(200, {**headers, "Content-Encoding": "gzip"}, gzip.compress(file.read(), 1))
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if server.ranges:
            headers["Accept-Ranges"] = "bytes"
        if asked and server.ranges:
            first, last = asked.groups()
            if not first and server.suffix_status:
                return self.answer(server.suffix_status)
            start, end = (int(first), min(end, int(last or end) + 1)) if first else (max(0, end - int(last)), end)
            if start >= end:
                return self.answer(416, {"Content-Range": f"bytes */{status.st_size}"})
            code, end = 206, min(end, start + server.longest_range)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
        if server.chunked and self.command == "GET":
            data = os.pread(file.fileno(), end - start, start)
            self.start(code, {**headers, "Transfer-Encoding": "chunked"})
            return self.wfile.write((b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n")
        self.start(code, {**headers, "Content-Length": end - start})
        if self.fault == "short":
            end, self.close_connection = (start + end) // 2, True
        if self.command == "GET" and end > start:
            self.connection.sendfile(file, start, end - start)


class Server(ThreadingHTTPServer):
    """Each request takes the next of `faults`: a status, (status, headers, body), the bytes to send, "reset",
    "short", "hang", "stall" (after the headers), "lose answer", None for no fault, or a function that returns
    one of these.
    """

    request_queue_size = 1024
    ranges = etags = True
    gzip = chunked = index_pages = last_modified = False
    suffix_status = None
    missing_status = 404
    longest_range = 1 << 62

    def __init__(self, folder, latency, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.latency = Path(folder), latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.connections = [], deque(), weakref.WeakSet()
        self.stopping, self.lock = threading.Event(), threading.Lock()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


@contextmanager
def serve(folder, latency=0.0, handler=Handler, tls=None, **settings):
    """`settings` are attributes of `Server`, which may also be changed while it runs."""
    with Server(folder, latency, handler) as server:
        vars(server).update(settings)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
