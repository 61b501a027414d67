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
from zarr_gpu.stores.remote import bucket
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.threads import parallel_map


@pytest.fixture
def server(tmp_path, home):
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


def test_a_rejected_write_or_listing_is_an_error(server):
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


def test_keys_that_xml_cannot_hold_are_listed(server):
    put(store := s3(server), objects := {"a\x01 +%41/b\r": b"1"})
    assert list(store.list_keys("")) == list(objects)
    assert store.list_dir("") == ([], ["a\x01 +%41"])
    page = "<ListBucketResult><Contents><Key>root/a+%41</Key></Contents></ListBucketResult>"
    server.faults.append((200, {}, page.encode()))  # a server that ignores the wish
    assert list(store.list_keys("")) == ["a+%41"]


def test_azure_names_that_xml_cannot_hold_are_listed(server):
    blobs = '<Blob><Name Encoded="true">a%EF%BF%BF</Name></Blob><BlobPrefix><Name>b%41/</Name></BlobPrefix>'
    server.faults.append((200, {}, f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>".encode()))
    store = open_store("az://bucket", storage_options={"account_name": "test", "endpoint": server.url, "anon": True})
    assert store.list_dir("") == (["a\uffff"], ["b%41"])


def test_azure_urls_may_name_the_account_in_both_of_adlfs_ways(server):
    for url in "abfs://bucket@test.dfs.core.windows.net/root", "abfs://test.dfs.core.windows.net/bucket/root":
        open_store(url, storage_options={"endpoint": server.url, "anon": True}).read(["a"], LIMIT)
    assert [request.path for request in server.requests] == ["/bucket/root/a"] * 2


def test_an_azure_principal_comes_from_the_environment(server, monkeypatch):
    identity = pytest.importorskip("azure.identity")
    for name in "TENANT_ID", "CLIENT_ID", "CLIENT_SECRET":
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", name[:8])

    def login(*words):
        return SimpleNamespace(get_token=lambda scope: SimpleNamespace(token="+".join(words), expires_on=2**40))

    monkeypatch.setattr(identity, "ClientSecretCredential", login)
    monkeypatch.setattr(identity, "DefaultAzureCredential", login)
    open_store("az://bucket", storage_options={"account_name": "test", "endpoint": server.url}).read(["a"], LIMIT)
    assert server.requests[0].headers["Authorization"] == "Bearer TENANT_I+CLIENT_I+CLIENT_S"


def test_what_only_the_vendors_libraries_can_do_is_left_to_fsspec(server, monkeypatch):
    async def get_token(scope): ...

    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    cases = [
        ("s3://fast--use1-az4--x-s3/a", server.s3_options),
        ("s3://arn:aws:s3:r:1:accesspoint/a", server.s3_options),
    ]
    for credential in "sig=1", SimpleNamespace(get_token=get_token):
        cases.append(("az://bucket", {"account_name": "test", "endpoint": server.url, "credential": credential}))
    assert {type(open_store(url, storage_options=given)).__name__ for url, given in cases} == {"FileSystemStore"}


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def test_a_conflict_is_tried_again_only_if_it_is_a_race(server):
    server.faults.extend([None, error(409, "ConditionalRequestConflict")])
    increment(store := s3(server), "n", 1)
    server.faults.extend([None, error(409, "BlobImmutableDueToPolicy")])
    with pytest.raises(StoreError, match="Immutable"):
        increment(store, "n", 1)
    assert store.read(["n"], LIMIT) == [b"1"]


@pytest.fixture
def sends_two_parts(server, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", 2)
    started = b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
    server.faults.extend([(200, {}, started), 200, 200])


def test_a_multipart_upload_is_complete_only_when_the_answer_says_so(server, sends_two_parts):
    server.faults.extend([(200, {}, b"  "), error(200, "InternalError"), error(404, "NoSuchUpload")])
    with pytest.raises(StoreError, match="NoSuchUpload"):
        put(s3(server), {"a": b"123"})


def test_a_multipart_upload_whose_last_answer_was_lost_is_known_by_its_write_id(server, sends_two_parts):
    marks = lambda: {name: value for name, value in server.requests[0].headers.items() if "-meta-" in name}  # noqa: E731
    server.faults.extend(["reset", error(404, "NoSuchUpload"), lambda: (200, marks())])
    put(s3(server), {"a": b"123"})
    assert [request.method for request in server.requests[3:]] == ["POST", "POST", "HEAD"]


def test_keys_that_a_bulk_deletion_leaves_go_one_by_one(server):
    put(store := s3(server, concurrency=1), objects := {"a": b"", "b": b""})
    server.faults.extend([(200, {}, b"<DeleteResult>%s<Error/></DeleteResult>" % (b"<Deleted/>" * 10_000)), None, 403])
    with pytest.raises(StoreError, match="root/b: HTTP 403"):
        store.delete(list(objects))
    assert list(store.list_keys("")) == ["b"]
