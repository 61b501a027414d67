"""HTTP itself: how answers are framed, and what becomes of connections."""

import gzip
import http.client
import io
import os
import random
import select
import socket
import threading
import time
import zlib
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.stores.helpers import LIMIT, everything_said, fetch, finish, forked, noise, put, whole
from tests.stores.http_server import Handler, serve
from zarr_gpu.errors import StoreError
from zarr_gpu.stores import LocalStore
from zarr_gpu.stores.remote import tasks, transport
from zarr_gpu.stores.remote.transport import Reply
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.threads import Cancelled, cancellable

DATA = noise(10_000)
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(autouse=True)
def objects(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_FIRST_PAUSE_SECONDS", 0.001)
    put(LocalStore(tmp_path), {"a": DATA})


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        server.options = {}
        yield server


@pytest.fixture
def secure_server(tmp_path, authority):
    with serve(tmp_path, tls=authority.context) as server:
        server.options = {"verify": authority.path}
        yield server


@pytest.fixture(params=["server", "secure_server"])
def any_server(request):
    return request.getfixturevalue(request.param)


def read(server, **options):
    return fetch(open_store(server.url, storage_options=server.options | options), [whole("a")])[0][0]


def encoded(body, name=b"gzip"):
    return OK + b"Content-Encoding: %s\r\n\r\n%s" % (name, body)


VALID_ANSWERS = [
    OK + b"content-length:  005 \r\n\r\nhello",
    b"HTTP/1.0 200 OK\r\n\r\nhello",
    b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\n" + OK + b"Content-Length: 5\r\n\r\nhello",
    CHUNKED + b"2;note=1\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n",
    OK + b"Content-Length: 5\r\n\r\nhello" + OK + b"Content-Length: 5\r\n\r\nstray",
    OK + b"Upgrade: h2,h2c\r\nConnection: Upgrade\r\nContent-Length: 5\r\n\r\nhello",
    OK + b"X-Long: " + b"x" * 20_000 + b"\r\nContent-Length: 5\r\n\r\nhello",
    b"HTTP/1.1 200\nContent-Length: 5\n\nhello",
    encoded(gzip.compress(b"he") + gzip.compress(b"llo")),
    encoded(zlib.compress(b"hello"), b"deflate"),
]


@pytest.mark.parametrize("answer", VALID_ANSWERS, ids=range(len(VALID_ANSWERS)))
def test_every_way_to_frame_a_body_is_read(server, answer):
    server.faults.append(answer)
    assert read(server, retry_seconds=0) == b"hello"
    assert read(server) == DATA


BROKEN_ANSWERS = [
    b"",
    OK + b"Content-Le",
    b"SSH-2.0-OpenSSH\r\n",
    OK + b"Content-Length: -5\r\n\r\nhello",
    OK + b"Content-Length: 2\r\nContent-Length: 5\r\n\r\nhello",
    CHUNKED + b"5\r\nhello\r\n",
    CHUNKED + b"2\r\nhello\r\n0\r\n\r\n",
    encoded(gzip.compress(b"hello")[:-4]),
]


@pytest.mark.parametrize("answer", BROKEN_ANSWERS, ids=range(len(BROKEN_ANSWERS)))
def test_a_broken_answer_is_asked_for_again(server, answer):
    server.faults.append(answer)
    assert read(server) == DATA


@pytest.mark.parametrize(
    ("answer", "words"),
    [(OK + b"X: y\r\n" * 100_000, "of headers"), (OK + b"Transfer-Encoding: gzip\r\n\r\n", "Transfer")],
    ids=["endless", "unknown"],
)
def test_an_answer_that_cannot_be_taken_is_an_error(server, answer, words):
    server.faults.append(answer)
    with pytest.raises(StoreError, match=words):
        read(server)


def body_by_python(answer):
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(answer)))
    response.begin()
    return response.read()


def test_fuzzed_answers_are_rejected_or_read_as_python_reads_them():
    rng, compared = random.Random(0), 0
    seeds = [OK + b"Content-Length: 12\r\n\r\nhello, world", VALID_ANSWERS[1], VALID_ANSWERS[3], VALID_ANSWERS[4]]
    for _ in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 1000))):
        answer = bytearray(rng.choice(seeds))
        at = rng.randrange(len(answer))
        answer[at : at + rng.choice([0, 1, 1, 3, 99])] = rng.choices(b"0123456789a\r\n:;-\0\xff", k=rng.randrange(3))
        source = io.BytesIO(answer)

        def fill(target, source=source):
            if source.readinto(target) < len(target):
                raise EOFError

        ours = theirs = None
        receive = lambda most, source=source: source.read(min(most, rng.choice([1, 7, 99])))  # noqa: E731
        with suppress(tasks.TransientError, StoreError):
            reply = Reply("fuzz", "GET", SimpleNamespace(receive=receive, fill=fill))
            ours = b"".join(reply.blocks(LIMIT)) if reply.status == 200 else None
        with suppress(http.client.HTTPException, ValueError):
            theirs = body_by_python(answer)
        if None not in (ours, theirs):
            assert ours == theirs, answer
            compared += 1
    assert compared


def test_a_connection_serves_later_stores_until_the_server_hangs_up(any_server):
    any_server.faults.extend([None, (404, {}, b"x" * 20_000), None])
    assert [read(any_server) == DATA for _ in range(3)] == [True, False, True]
    (accepted,) = any_server.connections
    socket.socket.shutdown(accepted, socket.SHUT_RDWR)
    assert read(any_server, retry_seconds=0) == DATA


def test_a_connection_that_was_quiet_for_long_is_not_trusted(server, monkeypatch):
    read(server)
    (first,) = server.connections
    monkeypatch.setattr(transport, "_IDLE_SECONDS", 0)
    server.faults.append(lambda: 400 if set(server.connections) == {first} else None)
    assert read(server) == DATA


def test_a_body_that_stalls_times_out(any_server):
    any_server.faults.append("stall")
    with pytest.raises(StoreError, match="timed out"):
        read(any_server, timeout=0.3, retry_seconds=0)


@pytest.mark.parametrize("fault", ["hang", "stall"])
def test_abandoned_requests_do_not_hold_up_the_next_read(any_server, fault, monkeypatch):
    requests, stop = tasks._RequestQueue(), threading.Event()
    monkeypatch.setattr(tasks, "MAX_IN_FLIGHT", 2)
    monkeypatch.setattr(tasks, "_requests", lambda: requests)
    any_server.faults.extend([fault, lambda: stop.set() or fault])
    store = open_store(any_server.url, storage_options=any_server.options | {"timeout": float("inf")})
    with pytest.raises(Cancelled), cancellable(stop):
        fetch(store, [whole("a"), whole("b")])
    assert fetch(store, [whole("a")])[0] == [DATA]


def test_an_upload_that_moves_on_steadily_may_take_longer_than_the_timeout(secure_server):
    received = []

    class Slow(Handler):
        def do_PUT(self):
            for step in range(64):
                received.append(len(self.rfile.read(1 << 19)))
                time.sleep(0.05 * (step < 40))  # the rest is for the system's buffers
            self.start(200, {"Content-Length": 0})

    secure_server.RequestHandlerClass = Slow
    options = {"endpoint_url": secure_server.url, "anon": True, "timeout": 1.5, "retry_seconds": 0}
    put(open_store("s3://bucket", storage_options=secure_server.options | options), {"a": bytes(32 << 20)})
    assert sum(received) == 32 << 20


def test_s3_trusts_the_certificates_of_aws_ca_bundle(secure_server, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(secure_server.options["verify"]))
    store = open_store("s3://bucket", storage_options={"endpoint_url": secure_server.url, "anon": True})
    assert store.read(["a"], LIMIT) == [None]


class Tunnel(Handler):
    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers["Proxy-Authorization"]))
        self.close_connection = True
        if self.server.faults:
            return self.start(self.server.faults[0], {})
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target:
            self.start(200, {})
            other = {target: self.connection, self.connection: target}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


def test_https_goes_through_a_proxys_tunnel(secure_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with serve(secure_server.folder, handler=Tunnel) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("http://", "socks5://user:SECRET@"))
        with pytest.raises(StoreError, match="https_proxy") as unknown:
            read(secure_server)
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//user:SECRET@"))
        proxy.faults.append(407)
        with pytest.raises(StoreError, match="proxy answered 407") as refused:
            read(secure_server)
        proxy.faults.clear()
        assert read(secure_server) == DATA
    assert "SECRET" not in everything_said(unknown.value) + everything_said(refused.value)
    assert proxy.requests[-1] == (secure_server.url.removeprefix("https://"), "Basic dXNlcjpTRUNSRVQ=")
    assert "Proxy-Authorization" not in secure_server.requests[0].headers


def test_a_redirect_is_encoded_and_stays_within_http(server):
    put(LocalStore(server.folder), {"b c": b"moved"})
    server.faults.append((302, {"Location": "/b c#part"}))
    assert read(server) == b"moved"
    for location in "file:///a", "http://[":
        server.faults.append((302, {"Location": location}))
        with pytest.raises(StoreError, match="malformed"):
            read(server)


@pytest.mark.parametrize(
    "options", [{"missing_on_403": "false"}, {"concurrency": 1.5}, {"timeout": "5"}, {"verify": ""}]
)
def test_an_option_of_the_wrong_type_is_rejected(server, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        read(server, **options)


def test_certificates_are_verified_unless_the_user_says_otherwise(secure_server):
    with pytest.raises(StoreError, match="not trusted"):
        read(secure_server, verify=True)
    assert read(secure_server, ssl=False) == DATA


def test_a_forked_child_leaves_its_parents_tls_connection_intact(secure_server):
    read(secure_server)
    finish(forked(read, secure_server))
    assert read(secure_server, retry_seconds=0) == DATA


def test_unreadable_certificates_are_named(secure_server):
    with pytest.raises(StoreError, match=r"absent\.pem"):
        read(secure_server, verify=str(secure_server.folder / "absent.pem"))
