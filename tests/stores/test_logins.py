"""Finding, sharing and renewing credentials. Every endpoint, token service and metadata service is a local stand-in."""

import datetime
import json
import pickle
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import google.auth
import numpy as np
import pytest
import zarr
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import zarr_gpu as zg
from tests.project.processes import run_python
from tests.stores.bucket_server import serve_bucket
from tests.stores.helpers import LIMIT, everything_said, fetch, put, whole
from tests.stores.http_server import Handler, serve
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.stores.remote import gcs, logins, s3
from zarr_gpu.stores.resolve import open_store

pytestmark = pytest.mark.usefixtures("home")

KEYS = "aws_access_key_id=profile-key\naws_secret_access_key=x\n"


@pytest.fixture
def server(tmp_path, home, monkeypatch):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/a").write_bytes(b"data")
    with serve_bucket(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


def read(url, **options):
    return open_store(url, storage_options=options).read(["a"], LIMIT)[0]


def logins_sent(server):
    return [request.headers.get("Authorization") for request in server.requests]


def configure(home, text):
    (home / ".aws").mkdir(exist_ok=True)
    (home / ".aws/config").write_text(text)


class InstanceMetadata(Handler):
    def respond(self):
        if not self.server.has_role:
            return self.answer(404)
        keys = {"AccessKeyId": "role-key", "SecretAccessKey": "x", "Token": "t", "Expiration": "2200-01-01T00:00:00Z"}
        self.answer(200, {}, json.dumps(keys).encode() if self.path.endswith("/role") else b"role")


@pytest.fixture
def instance(server, monkeypatch):
    with serve(server.folder, handler=InstanceMetadata, has_role=False) as instance:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", instance.url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        yield instance


@pytest.fixture
def google_instance(monkeypatch):
    """Stands in for the whole of google-auth's search, whose metadata host cannot be changed once it is imported."""
    instance = SimpleNamespace(searches=0, login=None)

    def default(scopes):
        instance.searches += 1
        if instance.login is None:
            raise google.auth.exceptions.DefaultCredentialsError
        return instance.login, "own-project"

    monkeypatch.setattr(google.auth, "default", default)
    return instance


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("is_configured", [False, True])
def test_public_data_is_read_with_no_search(server, instance, google_instance, home, scheme, is_configured):
    if is_configured:
        configure(home, "[default]\nregion=eu-west-1\n")
    zarr.create_array(server.folder / "bucket/x", data=np.arange(4), chunks=(2,))
    assert zg.open_array(f"{scheme}://bucket/x")[:].tolist() == [0, 1, 2, 3]
    assert (logins_sent(server), instance.requests, google_instance.searches) == ([None] * 3, [], 0)


def test_public_data_needs_no_extra_and_a_denial_names_it(server):
    code = """
import sys
sys.modules.update(dict.fromkeys(["botocore", "google", "urllib3", "requests"]))
from zarr_gpu.stores.resolve import open_store
for url in "s3://bucket", "gs://bucket":
    assert open_store(url).read(["a"], 9) == [b"data"]
    try:
        open_store(url).read(["private"], 9)
    except OSError as error:
        print(error)
"""
    server.denies = lambda method, path: "private" in path
    result = run_python("-c", code)
    assert result.stdout.count("no credentials were found") == result.stdout.count("remote extra") == 2, result.stderr


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_denial_is_never_a_missing_chunk_and_is_searched_for_once(server, instance, google_instance, scheme):
    server.denies = lambda method, path: True
    for _ in range(3):
        with pytest.raises(StoreError, match=r"bucket/a: HTTP 403.*no credentials were found"):
            fetch(open_store(f"{scheme}://bucket"), [whole("a")])
    searches = sum(request.method == "PUT" for request in instance.requests) + google_instance.searches
    assert (len(server.requests), searches) == (3, 1)


def test_the_instances_role_is_taken_at_the_first_denial(server, instance):
    instance.has_role = True
    server.faults.append(403)
    assert [read("s3://bucket") for _ in range(3)] == [b"data"] * 3
    assert ["role-key" in (login or "") for login in logins_sent(server)] == [False, True, True, True]
    assert sum(request.path.endswith("/role") for request in instance.requests) == 1


def test_a_write_looks_for_the_role_first_and_a_busy_service_is_asked_again(server, instance, monkeypatch):
    put(open_store("s3://bucket"), {"b": b"1"})
    instance.has_role = True
    monkeypatch.setattr(logins, "_INSTANCE_PAUSE_SECONDS", 0)
    put(open_store("s3://bucket"), {"b": b"2"})
    assert ["role-key" in (login or "") for login in logins_sent(server)] == [False, True]


def test_credentials_that_exist_and_fail_stay_an_error(server, home, monkeypatch):
    configure(home, "[default]\ncredential_process=false\n")
    (home / "key.json").write_text("{")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(home / "key.json"))
    for url in "s3://bucket", "gs://bucket":
        with pytest.raises(StoreError, match=r"no credentials.*anon"):
            read(url)
    configure(home, f"[default]\n{KEYS}")
    server.faults.append(403)
    with pytest.raises(StoreError, match="check the credentials"):
        read("s3://bucket")
    assert ["profile-key" in login for login in logins_sent(server)] == [True]


def test_aws_logs_in_once_for_all_copies_of_a_store(server, home):
    keys = json.dumps({"Version": 1, "AccessKeyId": "process-key", "SecretAccessKey": "x"})
    (home / "login").write_text(f"echo x >> {home}/count; echo '{keys}'")
    configure(home, f"[default]\ncredential_process=sh {home}/login\n")
    pickled = pickle.dumps(open_store("s3://bucket"))
    assert [pickle.loads(pickled).read(["a"], LIMIT) for _ in range(20)] == [[b"data"]] * 20
    assert ((home / "count").read_text(), "process-key" in logins_sent(server)[-1]) == ("x\n", True)


@pytest.mark.parametrize(
    ("profile", "url"),
    [
        ("", "https://bucket.s3.us-east-1.amazonaws.com"),
        ("region=eu-west-3", "https://bucket.s3.eu-west-3.amazonaws.com"),
        ("region=eusc-de-east-1", "https://bucket.s3.eusc-de-east-1.amazonaws.eu"),
        ("region=us-west-2\nuse_fips_endpoint=true", "https://bucket.s3-fips.us-west-2.amazonaws.com"),
        ("region=cn-north-1\ns3=\n addressing_style=path", "https://s3.cn-north-1.amazonaws.com.cn/bucket"),
        ("services=lab\n[services lab]\ns3=\n endpoint_url=https://ceph.test", "https://ceph.test/bucket"),
        ("endpoint_url=https://ceph.test\ns3=\n addressing_style=virtual", "https://bucket.ceph.test"),
    ],
)
def test_a_profile_says_where_a_bucket_is(home, profile, url):
    """No request is made."""
    configure(home, f"[default]\n{profile}\n")
    assert open_store("s3://bucket/a", storage_options={"anon": True}).address() == ("s3://bucket/a", f"{url}/a/")


def test_without_botocore_a_profile_is_not_silently_ignored(home, monkeypatch):
    """No request is made."""
    monkeypatch.setattr(s3, "is_installed", lambda package: False)
    monkeypatch.setattr(logins, "imported", lambda module: __import__("no_such_package"))
    store = open_store("s3://bucket", storage_options={"region_name": "eusc-de-east-1"})
    assert store.address()[1] == "https://bucket.s3.eusc-de-east-1.amazonaws.eu/"
    configure(home, "[default]\nendpoint_url=https://ceph.test\n")
    with pytest.raises(UnsupportedError, match="botocore"):
        open_store("s3://bucket").address()


def test_a_profiles_region_and_certificates_count_beside_explicit_keys(home, authority):
    with serve(home, tls=authority.context) as server:
        configure(home, f"[default]\nregion=sa-east-1\nca_bundle={authority.path}\n")
        assert read("s3://bucket", endpoint_url=server.url, key="k", secret="x") is None
        assert "/sa-east-1/" in logins_sent(server)[0]


def test_a_region_in_an_error_is_followed_once_for_the_process(server):
    body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-north-1</Region></Error>"
    server.faults.append((400, {}, body))
    assert [read("s3://bucket", **server.s3_options) for _ in range(2)] == [b"data"] * 2
    assert [login.split("/")[2] for login in logins_sent(server)] == ["us-east-1", "eu-north-1", "eu-north-1"]
    server.faults.append((400, {}, body))
    with pytest.raises(StoreError, match="AuthorizationHeaderMalformed"):
        read("s3://bucket", **server.s3_options)


class TokenService(Handler):
    def respond(self):
        token = {"access_token": f"token{len(self.server.requests)}", "expires_in": 3600}
        self.answer(200, {}, json.dumps(token).encode())


@pytest.fixture(scope="module")
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 1024).private_bytes(*form).decode()


@pytest.fixture
def tokens(home, private_key, monkeypatch):
    with serve(home, handler=TokenService) as service:
        service.key = {"type": "service_account", "client_email": "test@example.test", "project_id": "own-project"}
        service.key |= {"private_key": private_key, "token_uri": f"{service.url}/token"}
        (home / "key.json").write_text(json.dumps(service.key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(home / "key.json"))
        yield service


@pytest.mark.filterwarnings("ignore:The load_credentials_from")
@pytest.mark.parametrize("way", ["default", "file", "dict", "object"])
def test_google_logs_in_once_for_all_copies_of_a_store(server, tokens, home, way):
    token = {"default": None, "file": str(home / "key.json"), "dict": tokens.key}.get(way)
    if way == "object":
        token = google.auth.default(scopes=gcs._SCOPES)[0]
    pickled = pickle.dumps(open_store("gs://bucket", storage_options={"token": token}))
    assert [pickle.loads(pickled).read(["a"], LIMIT) for _ in range(20)] == [[b"data"]] * 20
    assert (len(tokens.requests), set(logins_sent(server))) == (1, {"Bearer token1"})


def test_googles_login_goes_through_the_proxy(server, tokens, monkeypatch):
    with serve(server.folder, handler=TokenService) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", urlsplit(server.url).netloc)
        assert read("gs://bucket") == b"data"
        assert ([request.path for request in proxy.requests], tokens.requests) == ([f"{tokens.url}/token"], [])


def test_a_rejected_token_is_renewed_once_for_each_request(server, tokens):
    server.faults.append(401)
    assert read("gs://bucket") == b"data"
    server.faults.extend([401, 401])
    with pytest.raises(StoreError, match="HTTP 401") as caught:
        read("gs://bucket")
    assert logins_sent(server) == ["Bearer token1", "Bearer token2", "Bearer token2", "Bearer token3"]
    assert "token3" not in everything_said(caught.value)


def test_a_failed_renewal_ends_no_read_while_the_token_is_good(server, monkeypatch):
    tries, expiry = [], datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=100)
    login = SimpleNamespace(valid=False, token="old", expiry=expiry, refresh=lambda _: tries.append(1) or 1 / 0)
    store = open_store("gs://bucket", storage_options={"token": login})
    assert ([store.read(["a"], LIMIT) for _ in range(3)], tries) == ([[b"data"]] * 3, [1])
    monkeypatch.setattr(logins, "time", SimpleNamespace(time=lambda: time.time() + 101))
    with pytest.raises(StoreError, match="no credentials"):
        store.read(["a"], LIMIT)


def test_a_google_instances_account_is_taken_at_the_first_denial(server, google_instance):
    google_instance.login = SimpleNamespace(valid=True, token="instance", expiry=None)
    server.faults.append(401)
    assert [read("gs://bucket") for _ in range(2)] == [b"data"] * 2
    assert (logins_sent(server), google_instance.searches) == ([None, "Bearer instance", "Bearer instance"], 1)


def test_the_requester_pays_with_a_project(server, tokens):
    for options in {"requester_pays": True}, {"requester_pays": True, "project": "b"}, {"requester_pays": "c"}:
        read("gs://bucket", **options)
    assert [request.headers["x-goog-user-project"] for request in server.requests] == ["own-project", "b", "c"]
    with pytest.raises(StoreError, match="needs a project"):
        read("gs://bucket", requester_pays=True, token="plain")


def test_azure_logs_in_once_and_again_when_its_token_is_rejected(server, monkeypatch):
    identity, calls = pytest.importorskip("azure.identity"), []

    def get_token(scope):
        calls.append(scope)
        return SimpleNamespace(token=f"token{len(calls)}", expires_on=2**40)

    monkeypatch.setattr(identity, "DefaultAzureCredential", lambda: SimpleNamespace(get_token=get_token))
    server.faults.extend([None, None, 401])
    assert [read("az://bucket", account_name="test", endpoint=server.url) for _ in range(3)] == [b"data"] * 3
    monkeypatch.setenv("AZURE_STORAGE_ANON", "true")
    read("az://bucket", account_name="test", endpoint=server.url)
    assert logins_sent(server) == [*["Bearer token1"] * 3, "Bearer token2", None]


LOGIN = "Basic dTpw"  # u:p


class NeedsLogin(Handler):
    def respond(self):
        return super().respond() if self.headers["Authorization"] == LOGIN else self.answer(401)


@pytest.fixture
def private(tmp_path, home):
    (tmp_path / "a").write_bytes(b"data")
    (home / ".netrc").write_text("machine 127.0.0.1 login u password p\n")
    with serve(tmp_path, handler=NeedsLogin) as server:
        yield server


def test_a_netrc_login_is_sent_when_it_is_asked_for_or_trusted(private):
    assert read(private.url, client_kwargs={"trust_env": True}) == b"data"
    assert [read(private.url) for _ in range(2)] == [b"data"] * 2
    with pytest.raises(StoreError, match="401"):
        read(private.url, client_kwargs={"trust_env": False})
    with pytest.raises(StoreError, match="401"):
        read(private.url, auth=("other", "p"), trust_env=True)
    assert logins_sent(private) == [LOGIN, None, LOGIN, LOGIN, None, "Basic b3RoZXI6cA=="]


@pytest.mark.parametrize("text", ["default login u password p", "machine other.test login u password p", "nonsense"])
def test_no_other_netrc_login_is_sent_unasked(private, home, text):
    (home / ".netrc").write_text(text)
    with pytest.raises(StoreError, match="401"):
        read(private.url)
    with serve(private.folder) as front:
        front.faults.append((302, {"Location": f"{private.url}/a"}))
        with pytest.raises(StoreError, match="401"):
            read(front.url, trust_env=True)
    assert (logins_sent(private), logins_sent(front)) == ([None, None], [LOGIN if "default" in text else None])


def test_a_netrc_login_does_not_follow_a_redirect_out_of_tls(private, authority):
    with serve(private.folder, tls=authority.context) as front:
        front.faults.append((302, {"Location": f"{private.url}/a"}))
        with pytest.raises(StoreError, match="401"):
            read(front.url, trust_env=True, verify=authority.path)
    assert logins_sent(private) == [None]


def test_a_login_page_on_another_host_gets_the_netrc_login_and_leaves_a_cookie(private):
    """As NASA's Earthdata does."""

    class Data(Handler):
        def respond(self):
            if self.path == "/callback":
                return self.answer(302, {"Location": "/a", "Set-Cookie": "session=1; Path=/"})
            if self.headers["Cookie"] != "session=1":
                return self.answer(302, {"Location": f"{private.url}/authorize"})
            return super().respond()

    with serve(private.folder, handler=Data) as data:
        private.faults.extend([None, (302, {"Location": f"{data.url}/callback"})])
        assert [read(data.url) for _ in range(2)] == [b"data"] * 2
    assert (logins_sent(private), logins_sent(data)) == ([None, LOGIN], [None] * 4)


def test_proxies_follow_all_proxy_and_netrc_unless_the_environment_is_not_trusted(private, monkeypatch):
    with serve(private.folder) as proxy, serve(private.folder) as server:
        monkeypatch.setenv("all_proxy", proxy.url)
        assert (read(server.url, trust_env=False), read(server.url)) == (b"data", None)
        assert [request.headers["Proxy-Authorization"] for request in proxy.requests] == [LOGIN]
