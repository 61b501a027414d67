import base64
import os
import signal
import socket
import threading
import time

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.stores.helpers import (
    LIMIT,
    everything_said,
    expected,
    fetch,
    noise,
    put,
    requests_for,
    whole,
)
from tests.stores.http_server import serve
from zarr_gpu.errors import ReadOnlyError, StoreError
from zarr_gpu.stores import LocalStore
from zarr_gpu.stores.base import ObjectTooLargeError
from zarr_gpu.stores.remote import store as download
from zarr_gpu.stores.remote import tasks
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import CHANGED, MISSING, NO_ROOM

OBJECTS = {"a": noise(10_000)}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_FIRST_PAUSE_SECONDS", 0.001)
    put(LocalStore(tmp_path), OBJECTS)
    with serve(tmp_path) as server:
        yield server


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(download, "SEGMENT_BYTES", 1000)


def opened(server, **options):
    return open_store(server.url, storage_options=options)


@pytest.mark.parametrize("fault", [429, 500, 503, 408, "reset", "short"])
def test_transient_faults_are_retried(server, fault):
    for rows in [whole("a")], [("a", 5, 5000)], [("a", -100, 100)]:
        server.faults.extend([fault] * 2)
        assert fetch(opened(server), rows)[0] == expected(OBJECTS, rows)
    server.faults.extend([fault] * 2)
    assert opened(server).read(["a"], LIMIT) == [OBJECTS["a"]]
    assert len(server.requests) == 12


def test_a_silent_server_is_asked_again(server):
    server.faults.append("hang")
    assert opened(server, timeout=0.2).read(["a"], LIMIT) == [OBJECTS["a"]]


def test_retry_after_is_honoured(server):
    pauses = []
    server.faults.append((429, {"Retry-After": "7"}))
    opened(server)._client.read("a", LIMIT, pauses.append)
    assert pauses == [7]


@pytest.mark.parametrize(
    ("fault", "words"), [(503, "HTTP 503"), ("reset", "connection failed"), ("short", "connection")]
)
def test_a_lasting_fault_is_an_error_and_never_missing(server, fault, words):
    server.faults.extend([fault] * 1000)
    with pytest.raises(StoreError, match=f"/a: .*{words}.*gave up"):
        fetch(store := opened(server, retry_seconds=0.02), [whole("a")])
    server.faults.clear()
    assert fetch(store, [whole("a")])[0] == [OBJECTS["a"]]


@pytest.mark.parametrize("status", [204, 304, 400, 401, 410, 451, 501])
def test_other_statuses_are_errors_at_once(server, status):
    server.faults.append(status)
    with pytest.raises(StoreError, match=f"/a: HTTP {status}"):
        fetch(opened(server), [whole("a")])


def test_an_address_that_never_answered_is_given_up_soon():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(StoreError, match=r"cannot connect.*3 tries"):
            open_store(f"http://127.0.0.1:{reserved.getsockname()[1]}").read(["a"], LIMIT)


def test_403_is_missing_only_when_the_user_says_so(server):
    server.missing_status = 403
    with pytest.raises(StoreError, match=r"/b: HTTP 403.*missing_on_403"):
        fetch(opened(server), [whole("b")])
    assert fetch(opened(server, missing_on_403=True), [whole("a"), whole("b")])[0] == [OBJECTS["a"], MISSING]
    server.faults.append((403, {}, b"<Error><Code>ExpiredToken</Code></Error>"))
    with pytest.raises(StoreError, match="ExpiredToken"):
        fetch(opened(server, missing_on_403=True), [whole("a")])


def test_the_rows_of_a_fetch_are_in_flight_together(server):
    barrier = threading.Barrier(20)
    server.faults.extend([lambda: [barrier.wait(30), None][1]] * 20)
    rows = [("a", start, 10) for start in range(20)]
    assert fetch(opened(server, retry_seconds=0), rows)[0] == expected(OBJECTS, rows)
    assert not barrier.broken


@pytest.mark.parametrize("row", [whole("a"), ("a", 7, 9500), ("a", -9500, 9500)])
def test_long_reads_are_split(server, small_segments, row):
    server.faults.extend(["short", None, "reset", 503])
    assert fetch(opened(server), [row])[0] == expected(OBJECTS, [row])
    assert 10 <= len(server.requests) <= 15


def test_an_object_replaced_between_segments_is_never_mixed(server, small_segments):
    new = {"a": noise(10_000, 1)}
    for pinned in False, True:
        put(LocalStore(server.folder), OBJECTS)
        versions = fetch(opened(server), [("a", 0, 0)])[1].version if pinned else None
        server.faults.extend([None, lambda: put(LocalStore(server.folder), new)])
        assert fetch(opened(server), [whole("a")], versions=versions)[0] == [CHANGED if pinned else new["a"]]


def test_a_server_that_ignores_ranges_is_asked_once_per_object(server):
    server.ranges = False
    store, rows = opened(server), [("a", start * 100, 10) for start in range(30)]
    fetch(store, rows[:1])
    assert fetch(store, rows)[0] == expected(OBJECTS, rows)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "headers",
    [{"Content-Range": "bytes 0-3/*"}, {}, {"Content-Range": "bytes 5-8/10000", "Content-Encoding": "gzip"}],
    ids=["no total", "no Content-Range", "encoded"],
)
def test_an_unusable_partial_answer_leads_to_the_whole_object(server, headers):
    server.faults.append((206, headers, b"oops"))
    assert fetch(opened(server), [("a", 5, 4)])[0] == [OBJECTS["a"][5:9]]


def test_another_range_than_was_asked_for_is_an_error(server):
    server.faults.extend([(206, {"Content-Range": "bytes 0-3/10000"}, b"oops")] * 2)
    with pytest.raises(StoreError, match="another range"):
        fetch(opened(server), [("a", 5, 4)])


def test_an_encoded_answer_is_decoded_no_further_than_the_limit(server):
    put(LocalStore(server.folder), {"bomb": bytes(5 << 20)})
    server.gzip = True
    found, answers = fetch(opened(server), [whole("bomb")], limit_bytes=1000)
    assert (found, answers.size[0]) == ([NO_ROOM], 1001)
    with pytest.raises(ObjectTooLargeError):
        opened(server).read(["bomb"], 1000)
    assert {request.headers["Accept-Encoding"] for request in server.requests} == {"identity"}
    for encoding in "br", "gzip":
        server.faults.append((200, {"Content-Encoding": encoding}, b"not that"))
        with pytest.raises(StoreError, match="Content-Encoding"):
            fetch(opened(server), [whole("a")])


def test_a_tag_is_not_remembered_within_the_second_of_its_file(server):
    server.last_modified = True
    for age, settled in (-60, False), (60, True):
        os.utime(server.folder / "a", (0, time.time() - age))
        assert fetch(opened(server), [whole("a")])[1].settled[0] == settled


def test_credentials_are_sent_but_never_shown(server):
    url = server.url.replace("//", "//user:SECRET1@") + "/?signature=SECRET2"
    store = open_store(url, storage_options={"headers": {"X-Key": "SECRET3"}, "retry_seconds": 0})
    assert store.read(["a"], LIMIT) == [OBJECTS["a"]]
    (request,) = server.requests
    assert (request.path, request.headers["X-Key"]) == ("/a?signature=SECRET2", "SECRET3")
    assert request.headers["Authorization"] == f"Basic {base64.b64encode(b'user:SECRET1').decode()}"
    said = [repr(store), repr(store.identity)]
    server.faults.extend([(403, {}, b"bad signature SECRET2"), 503, "reset", "short"])
    server.faults.extend([(302, {"Location": "/a?signature=SECRET2"})] * 10)
    malformed = open_store(url, storage_options={"headers": {"X-Key": "SECRET3\n"}})
    for each in [store] * 5 + [malformed]:
        with pytest.raises(StoreError) as caught:
            fetch(each, [whole("a")])
        said.append(everything_said(caught.value))
    with pytest.raises(ValueError, match="percent-encoded") as caught:
        open_store(server.url.replace("//", "//user:SECRET/4@"))
    assert "SECRET" not in "".join([*said, everything_said(caught.value)])


def test_a_redirect_to_another_host_gets_the_range_but_no_credentials(server):
    with serve(server.folder) as other:
        server.faults.append((302, {"Location": f"{other.url}/a"}))
        store = opened(server, client_kwargs={"headers": {"X-Key": "1"}, "auth": ("user", "2")})
        assert fetch(store, [("a", 1, 2)])[0] == [OBJECTS["a"][1:3]]
        assert {"X-Key", "Authorization", "Range"} & set(other.requests[0].headers) == {"Range"}


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with serve(server.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        proxy.faults.append((200, {}, b"by proxy"))
        assert opened(server).read(["a"], LIMIT) == [b"by proxy"]
        assert proxy.requests[0].path == f"{server.url}/a"


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_ctrl_c_stops_a_read_from_a_silent_server(server):
    zarr.create_array(server.folder / "x", data=np.arange(64), chunks=(4,))
    array = zarr_gpu.open_array(f"{server.url}/x", storage_options={"timeout": 600})
    server.faults.extend(["hang", lambda: interrupt() or "hang"])
    with pytest.raises(KeyboardInterrupt):
        array[:]
    assert array[:].tolist() == list(range(64))


def test_an_abandoned_request_leaves_the_buffer_alone(server):
    late, buffer = threading.Event(), np.zeros(10_000, np.uint8)
    server.faults.append(lambda: interrupt() or (late.wait(30) and None))
    with pytest.raises(KeyboardInterrupt):
        opened(server).fetch(requests_for([whole("a")]), buffer)
    late.set()
    assert opened(server).read(["a"], LIMIT) == [OBJECTS["a"]]
    time.sleep(0.05)
    assert not buffer.any()


def test_index_pages_list_a_group(server):
    zarr.create_group(server.folder / "g").create_array("é x", shape=(1,), dtype="u1")
    server.index_pages = True
    assert opened(server).list_dir("g/") == (["zarr.json"], ["é x"])
    assert list(zarr_gpu.open_group(f"{server.url}/g", mode="r")) == ["é x"]
    server.faults.append((200, {"Content-Type": "text/html"}, b'<a href="//[">?</a><a href="/g/x/?C=N">x</a>'))
    assert opened(server).list_dir("g/") == ([], ["x"])


def test_a_web_server_cannot_be_written_to(server):
    with pytest.raises(ReadOnlyError):
        put(opened(server), OBJECTS)
