"""Object stores, against a stand-in server. Every client is given a local endpoint and dummy keys."""

import datetime
from types import SimpleNamespace

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.stores.bucket_server import serve_bucket
from tests.stores.helpers import LIMIT, everything_said, fetch, increment, put, whole
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.stores import LocalStore
from zarr_gpu.stores.remote import retry
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.threads import parallel_map


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serve_bucket(tmp_path) as server:
        yield server


def s3(server, **options):
    return open_store("s3://bucket/root", storage_options=server.s3_options | options)


def files_of(server):
    return LocalStore(server.folder / "bucket/root")


def test_signatures_equal_botocores(server):
    store = s3(server, token="session", region_name="eu-west-3", requester_pays=True)
    put(store, {"é ü/~100% a+b": b"1"})
    store.list_dir("é ü/")
    for method, path, headers in server.requests:
        given = {name: value for name, value in headers.items() if name.lower().startswith("x-amz")}
        request = AWSRequest(method, server.url + path, given)
        request.context["timestamp"] = headers["x-amz-date"]
        auth = S3SigV4Auth(Credentials("test-key", "test-secret", "session"), "s3", "eu-west-3")
        signature = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
        assert headers["Authorization"].endswith(f"Signature={signature}")
        assert (given["x-amz-security-token"], given["x-amz-request-payer"]) == ("session", "requester")


def test_s3fs_spellings_and_anonymous_access(server):
    login = {"aws_access_key_id": "other-key", "aws_secret_access_key": "x", "region_name": "eu-north-1"}
    for options in {"client_kwargs": {"endpoint_url": server.url, **login}}, {"endpoint": server.url, "anon": True}:
        options |= {"config_kwargs": {"max_pool_connections": 5, "s3": {"addressing_style": "path"}}}
        assert open_store("s3://bucket", storage_options=options).read(["a"], LIMIT) == [None]
    signed, anonymous = (request.headers.get("Authorization") for request in server.requests)
    assert ("other-key/" in signed, "/eu-north-1/" in signed, anonymous) == (True, True, None)


def test_credentials_come_from_the_environment_or_a_profile(server, monkeypatch):
    config = server.folder / "config"
    config.write_text("[profile work]\naws_access_key_id=profile-key\naws_secret_access_key=x\nregion=sa-east-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(server.folder / "none"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "environment-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    for profile, key in (None, "environment-key"), ("work", "profile-key"):
        open_store("s3://bucket", storage_options={"endpoint_url": server.url, "profile": profile}).read(["a"], LIMIT)
        assert f"Credential={key}/" in server.requests[-1].headers["Authorization"]
    with pytest.raises(StoreError, match=r"no credentials.*anon"):
        open_store("s3://bucket", storage_options={"endpoint_url": server.url, "profile": "absent"}).read(["a"], LIMIT)


def test_a_bucket_in_another_region_is_followed(server):
    server.faults.append((301, {"x-amz-bucket-region": "ap-south-1"}))
    assert s3(server).read(["a"], LIMIT) == [None]
    assert server.requests[1].path == "/bucket/root/a"
    assert "/ap-south-1/" in server.requests[1].headers["Authorization"]


def test_an_absent_bucket_is_not_a_missing_chunk_and_no_secret_is_quoted(server):
    server.faults.append((404, {}, b"<Error><Code>NoSuchBucket</Code><Key>test-key</Key></Error>"))
    with pytest.raises(StoreError, match="s3://bucket/root/a: HTTP 404 NoSuchBucket") as caught:
        fetch(store := s3(server), [whole("a")])
    assert "test-" not in everything_said(caught.value) + repr(store) + repr(store.identity)


def test_a_content_encoding_label_leaves_stored_bytes_alone(server):
    server.faults.append((200, {"Content-Encoding": "gzip"}, b"as stored"))
    assert fetch(s3(server), [whole("a")])[0] == [b"as stored"]


@pytest.mark.parametrize("before", [None, b"1"])
def test_an_update_that_loses_a_race_starts_again(server, before):
    put(store := s3(server), {"n": before})
    server.faults.extend([None, lambda: put(files_of(server), {"n": b"10"})])
    increment(store, "n", 1)
    assert store.read(["n"], LIMIT) == [b"11"]


def test_a_guard_is_asked_again_after_another_writers_change(server):
    store, calls = s3(server), []
    server.faults.extend([None, lambda: put(files_of(server), {"a": b"other"})])
    with store.writing() as writer:
        writer.replace("a", [b"ours"], lambda: calls.append(1))
    assert (len(calls), store.read(["a"], LIMIT)) == (2, [b"ours"])


def test_an_update_whose_answer_was_lost_is_made_once(server):
    server.faults.extend([None, "lose answer"])
    increment(store := s3(server), "zarr.json", 1)
    assert store.read(["zarr.json"], LIMIT) == [b"1"]
    server.faults.extend([None, "lose answer", lambda: server.marks.clear()])
    with pytest.raises(StoreError, match="may or may not"):
        increment(store, "zarr.json", 1)


def test_a_server_without_conditional_writes_needs_the_users_word(server):
    server.faults.extend([None, 501])
    with pytest.raises(StoreError, match="conditional_writes"):
        increment(s3(server), "n", 1)
    increment(store := s3(server, conditional_writes=False), "n", 2)
    assert not [name for request in server.requests[2:] for name in request.headers if name.startswith("If-")]
    assert store.read(["n"], LIMIT) == [b"2"]


def test_a_refused_write_or_listing_is_an_error(server):
    server.faults.extend([403, 403, (200, {}, b"<html>a portal</html>")])
    store = s3(server)
    for call in lambda: put(store, {"a": b""}), lambda: store.list_dir(""), lambda: store.list_dir(""):
        with pytest.raises(StoreError, match="s3://bucket/root"):
            call()


def test_an_unknown_option_is_named_if_fsspec_cannot_take_over(server, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"annon.*s3fs"):
        s3(server, annon=True)


def test_google_tokens_are_sent_and_renewed(server):
    pytest.importorskip("google.auth")
    login = SimpleNamespace(valid=False, token="old", expiry=datetime.datetime(2000, 1, 1))
    login.refresh = lambda request: setattr(login, "token", login.token + "+")
    for token in "plain", login:
        store = open_store("gs://bucket", storage_options={"endpoint_url": server.url, "token": token})
        store.read(["a"], LIMIT)
        store.read(["a"], LIMIT)
    assert [request.headers["Authorization"][7:] for request in server.requests] == ["plain", "plain", "old+", "old++"]


def test_azure_takes_a_signed_query_or_a_token_and_asks_for_no_suffix(server):
    put(files_of(server), {"a": b"12345"})
    credential = SimpleNamespace(get_token=lambda scope: SimpleNamespace(token="SECRET", expires_on=2**40))
    for options in (
        {"connection_string": f"BlobEndpoint={server.url};SharedAccessSignature=sig=SECRET"},
        {"account_name": "test", "endpoint": server.url, "credential": credential},
    ):
        store = open_store("az://bucket/root", storage_options=options)
        assert fetch(store, [("a", -2, 2)])[0] == [b"45"]
        assert "SECRET" not in repr(store)
    assert [request.headers["Range"] for request in server.requests] == ["bytes=0-0", "bytes=3-4"] * 2
    assert server.requests[0].path == "/bucket/root/a?sig=SECRET"
    assert server.requests[2].headers["Authorization"] == "Bearer SECRET"


def test_a_secret_in_a_url_or_an_endpoint_is_not_quoted(server):
    with pytest.raises(ValueError, match="storage_options") as in_url:
        open_store("s3://key:SECRET/SECRET@bucket/root", storage_options=server.s3_options)
    with pytest.raises(ValueError, match="password") as in_endpoint:
        s3(server, endpoint_url=server.url.replace("//", "//user:SECRET@"))
    name = open_store("memory://user:SECRET/SECRET@host/a").name
    assert "SECRET" not in everything_said(in_url.value) + everything_said(in_endpoint.value) + name
    assert open_store("memory://host:21/a@b").name == "memory://host:21/a@b"


def test_a_listing_that_never_ends_is_an_error(server):
    page = "<IsTruncated>true</IsTruncated><NextContinuationToken>1</NextContinuationToken>"
    server.faults.extend([(200, {}, f"<ListBucketResult>{page}</ListBucketResult>".encode())] * 3)
    with pytest.raises(StoreError, match="circle"):
        s3(server).list_dir("")


def test_without_conditions_threads_lose_nothing_at_whatever_depth_they_opened(server):
    deep = s3(server, conditional_writes=False)
    parallel_map(lambda place: increment(*place, 10), [(deep, "n"), (deep.parent()[0], "root/n")], 2)
    assert deep.read(["n"], LIMIT) == [b"20"]
