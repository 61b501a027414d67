"""Amazon S3, and the services that copy its interface.

botocore reads AWS's configuration and finds credentials. The requests are signed and sent here.

https://docs.aws.amazon.com/AmazonS3/latest/API/sig-v4-header-based-auth.html
"""

import base64
import hashlib
import hmac
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from xml.sax.saxutils import escape

from zarr_gpu.stores.remote.bucket import MAX_PAGE_BYTES, Bucket, checked_endpoint, with_query
from zarr_gpu.stores.remote.client import Headers
from zarr_gpu.stores.remote.logins import DefaultLogin, configuration_version, is_installed, library, obtain, shared
from zarr_gpu.stores.remote.options import Settings, StorageOptions
from zarr_gpu.stores.remote.tasks import LocalToProcess
from zarr_gpu.stores.remote.transport import Body, Reply
from zarr_gpu.stores.writers import key_lock

_REGION = re.compile(r"[a-z0-9-]+")
# An XML parser would change these, and so name another key.
_LINE_ENDS = {end: f"&#{ord(end)};" for end in "\r\n\x85\u2028"}
#: Access points and directory buckets have their own hosts and logins, which botocore knows.
BUCKETS_OF_S3FS = re.compile(r"arn:|[^/]*--x-s3(/|$)")
_ORDINARY_REGION = re.compile(r"(af|ap|ca|eu|il|me|mx|sa|us)-[a-z]+-[0-9]+")
# The domains of other regions, for want of botocore.
_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}
# Keys and an endpoint in the environment work without botocore, and the metadata service is not asked at first.
_PLAIN_VARIABLE = re.compile(
    "AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|CA_BUNDLE"
    "|CONFIG_FILE|SHARED_CREDENTIALS_FILE|(EC2_)?METADATA_.*)"
)
_WRONG_REGION_CODES = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


class _Location(NamedTuple):
    """Where a bucket's requests go."""

    region: str
    url: str
    settings: Settings


def _environment(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _configuration_files() -> list[str]:
    config = _environment("AWS_CONFIG_FILE") or "~/.aws/config"
    credentials = _environment("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
    older = [path] if (path := _environment("BOTO_CONFIG")) else ["/etc/boto.cfg", "~/.boto"]
    return list(map(os.path.expanduser, [config, credentials, *older]))


def _is_configured() -> bool:
    """Whether botocore would find more than plain variables. Starting it takes as long as a dozen requests."""
    has_variables = any(name.startswith("AWS_") and not _PLAIN_VARIABLE.fullmatch(name) for name in os.environ)
    return has_variables or any(map(os.path.exists, _configuration_files()))


def _configures_endpoint() -> bool:
    with suppress(OSError), open(_configuration_files()[0], "rb") as file:
        return b"endpoint_url" in file.read()
    return False


def _content_md5(body: Body) -> dict[str, str]:
    return {"Content-MD5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}


@lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for word in scope.split("/"):
        key = hmac.new(key, word.encode(), "sha256").digest()
    return key


def signed_headers(method: str, url: str, headers: Headers, keys: Keys, region: str, moment: str) -> Headers:
    """Sign a request by version 4. The URL's path and query are in canonical form already.

    botocore's signer would take as long as all the rest of a request, and explicit keys would need its install.
    """
    parts = urlsplit(url)
    signed = {"x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": moment}
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    added = {"Host": parts.netloc, **signed}
    signed["host"] = parts.netloc
    signed |= {
        name.lower(): value for name, value in headers.items() if name.lower().startswith(("x-amz-", "content-"))
    }
    names = sorted(signed)
    lines = [method, parts.path, parts.query, *(f"{name}:{signed[name]}" for name in names), "", ";".join(names)]
    request = hashlib.sha256("\n".join([*lines, "UNSIGNED-PAYLOAD"]).encode()).hexdigest()
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{request}"
    signature = hmac.new(_signing_key(keys.secret_key, scope), text.encode(), "sha256").digest()
    fields = f"Credential={keys.access_key}/{scope}, SignedHeaders={';'.join(names)}, Signature={signature.hex()}"
    return {**headers, **added, "Authorization": f"AWS4-HMAC-SHA256 {fields}"}


class S3Bucket(Bucket):
    """The keys under one prefix of a bucket. With no credentials to be found, its requests are not signed."""

    write_id_header = "x-amz-meta-zarr-gpu-write"
    copy_header = "x-amz-copy-source"
    decodes_content = False

    def __init__(self, path: str, options: StorageOptions) -> None:
        self._anonymous = bool(options.take("anon", "skip_signature"))
        key = options.take("key", "username", "aws_access_key_id", "access_key_id")
        secret = options.take("secret", "password", "aws_secret_access_key", "secret_access_key")
        token = options.take("token", "aws_session_token", "session_token")
        if bool(key) != bool(secret):
            raise ValueError("storage_options must have both key and secret, or neither")
        self._keys = Keys(key, secret, token) if key else None
        self._profile = options.take("profile")
        self._region = options.take("region_name", "region") or _environment("AWS_REGION", "AWS_DEFAULT_REGION")
        endpoint = options.take("endpoint_url", "endpoint")
        if not endpoint and os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() != "true":
            endpoint = _environment("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        self._endpoint = endpoint and checked_endpoint(endpoint)
        self._uses_ssl = options.take("use_ssl") is not False
        self._style = (options.take("s3") or {}).get("addressing_style")
        self._headers = {"x-amz-request-payer": "requester"} if options.take("requester_pays", "request_payer") else {}
        self._answering_region: str | None = None
        self._locations = LocalToProcess[dict[str | None, _Location]]()
        self._logins = LocalToProcess[DefaultLogin[Any]]()
        super().__init__("s3", path, (self._endpoint, self._profile), options.take_settings())

    def _shared(self, key: tuple[object, ...], make: Any) -> Any:
        version = configuration_version("AWS_", *_configuration_files())
        return shared((S3Bucket, self._profile, version, *key), partial(obtain, self.name, make))

    def _botocore_session(self) -> Any:
        sessions = library("botocore.session", "botocore", self.name)
        return self._shared(("session",), partial(sessions.Session, profile=self._profile))

    def _needs_botocore(self) -> bool:
        """Without it, a bucket of the same name at Amazon could be taken for the one that a profile means."""
        if self._anonymous or self._keys or self._keys_in_environment():
            return False
        has_profile = bool(self._profile or _environment("AWS_PROFILE"))
        return has_profile or (not self._endpoint and _configures_endpoint())

    def _ask_botocore(self, region: str | None) -> tuple[str, str, str | None, str | None]:
        """Return the region, the endpoint, the addressing style and the trusted certificates."""
        session, botocore = self._botocore_session(), library("botocore", "botocore", self.name)
        settings = {"signature_version": botocore.UNSIGNED, "s3": {"us_east_1_regional_endpoint": "regional"}}
        config = library("botocore.config", "botocore", self.name).Config(**settings)
        with key_lock(id(session)):  # a session is not for several threads
            region = region or session.get_config_variable("region") or "us-east-1"
            found = session.create_client("s3", region, None, self._uses_ssl, None, self._endpoint, config=config).meta
            style = (found.config.s3 or {}).get("addressing_style")
            return region, found.endpoint_url, style, session.get_config_variable("ca_bundle")

    def _locate(self, region: str | None) -> _Location:
        is_plain = bool(self._endpoint or not region or _ORDINARY_REGION.fullmatch(region))
        if self._needs_botocore() or ((_is_configured() or not is_plain) and is_installed("botocore")):
            key = "location", region, self._endpoint, self._uses_ssl
            region, endpoint, style, certificates = self._shared(key, partial(self._ask_botocore, region))
        else:
            region, style, certificates = region or "us-east-1", None, _environment("AWS_CA_BUNDLE")
            domain = _DOMAINS.get(region.partition("-")[0], "amazonaws.com")
            endpoint = self._endpoint or f"http{'s' * self._uses_ssl}://s3.{region}.{domain}"
        endpoint, style = checked_endpoint(endpoint), self._style or style
        is_amazon = not self._endpoint and re.fullmatch(r"\w+://s3[\w.-]*\.amazonaws\.[\w.]+", endpoint)
        can_be_host = re.fullmatch(r"[a-z0-9-]+", self.bucket)  # a dot would not match the certificate
        in_host = style == "virtual" or (style != "path" and is_amazon and can_be_host)
        url = endpoint.replace("://", f"://{self.bucket}.", 1) if in_host else f"{endpoint}/{self.bucket}"
        settings = self.settings
        if settings.verify is None and certificates:
            settings = replace(settings, verify=os.path.expanduser(certificates))
        return _Location(str(region), url, settings)

    def _location_in(self, region: str | None) -> _Location:
        region, known = region or self._region, self._locations.get(dict)
        return known.get(region) or known.setdefault(region, self._locate(region))

    @property
    def _location(self) -> _Location:
        return self._location_in(self.quirks.region or self._answering_region)

    def bucket_url(self) -> str:
        return self._location.url

    def address(self) -> tuple[object, ...]:
        """It must not depend on what other stores have learned of the region."""
        return self.name, self._location_in(self._answering_region).url + self.url("").removeprefix(self.bucket_url())

    def _connection_settings(self) -> Settings:
        return self._location.settings

    def _observe(self, reply: Reply) -> None:
        super()._observe(reply)
        self._answering_region = self.quirks.region or self._answering_region

    def _keys_in_environment(self) -> Keys | None:
        key, secret = _environment("AWS_ACCESS_KEY_ID"), _environment("AWS_SECRET_ACCESS_KEY")
        return Keys(key, secret, _environment("AWS_SESSION_TOKEN")) if key and secret and not self._profile else None

    def _find_login(self) -> DefaultLogin[Any]:
        def ask_instance() -> Any:
            if not is_installed("botocore"):
                return None
            return self._botocore_session().get_component("credential_provider").get_provider("iam-role").load()

        found = self._keys_in_environment()
        if not found and (self._needs_botocore() or (_is_configured() and is_installed("botocore"))):
            # A session of its own, since this one loses its last provider.
            session = library("botocore.session", "botocore", self.name).Session(profile=self._profile)
            session.get_component("credential_provider").remove("iam-role")
            found = session.get_credentials()
        return DefaultLogin(found, ask_instance)

    @property
    def _default_login(self) -> DefaultLogin[Any] | None:
        if self._anonymous or self._keys:
            return None
        return self._logins.get(lambda: self._shared(("login", self._needs_botocore()), self._find_login))

    def authorized(self, method: str, url: str, headers: Headers, body: Body | None) -> tuple[str, Headers]:
        headers = {**headers, **self._headers}
        if method == "PUT" and body is not None and self.quirks.needs_checksums:
            headers |= _content_md5(body)
        keys: Any = None if self._anonymous else self._keys
        if login := self._default_login:
            may_be_public = method in ("GET", "HEAD") and not self._headers
            keys = login.found or (None if may_be_public else login.search(self.name))
        if keys is None:
            return url, headers
        if not isinstance(keys, Keys):  # botocore renews them here
            keys = Keys(*obtain(self.name, keys.get_frozen_credentials)[:3])
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        return url, signed_headers(method, url, headers, keys, self._location.region, moment)

    def _log_in(self, sent: Headers, reply: Reply) -> bool:
        login = self._default_login if reply.status in (400, 401, 403) and "Authorization" not in sent else None
        return login is not None and login.search(self.name, may_repeat=not self.settings.missing_on_403) is not None

    def _advice_on_denial(self) -> str:
        if (login := self._default_login) is None:
            return super()._advice_on_denial()
        return login.advice(None if is_installed("botocore") else "botocore")

    def _corrected(self, sent: Headers, reply: Reply) -> str | None:
        """A bucket in another region says which, and one with Object Lock asks for checksums."""
        lacked_checksum = reply.status == 400 and reply.method == "PUT" and "Content-MD5" not in sent
        if lacked_checksum and re.search(rb"(?i)content-md5|x-amz-checksum", reply.short_body):
            self.quirks.needs_checksums = True
            return reply.url
        if not (reply.status in (301, 307) or (reply.status == 400 and reply.error_code in _WRONG_REGION_CODES)):
            return None
        in_body = re.search(rb"<Region>([a-z0-9-]+)</Region>", reply.short_body)
        region = reply.headers.get("x-amz-bucket-region") or (in_body[1].decode() if in_body else "")
        if not _REGION.fullmatch(region):
            return None
        self.quirks.region = region
        path = urlsplit(reply.url)._replace(scheme="", netloc="").geturl()
        url = "://".join(urlsplit(self.bucket_url())[:2]) + path
        was_right = url == reply.url and f"/{region}/" in sent.get("Authorization", f"/{region}/")
        return None if was_right else url

    def delete_together(self, keys: Sequence[str]) -> bool:
        names = (escape(self._prefix + key, _LINE_ENDS) for key in keys)
        objects = "".join(f"<Object><Key>{name}</Key></Object>" for name in names)
        body = f"<Delete><Quiet>true</Quiet>{objects}</Delete>".encode()
        headers = _content_md5(body)

        def attempt() -> bool:
            with self.send("POST", "", with_query(f"{self.bucket_url()}/", {"delete": ""}), headers, body) as reply:
                text = self.body("", reply, MAX_PAGE_BYTES) if reply.status == 200 else b""
                return b"<DeleteResult" in text and b"<Error" not in text

        return self.retrying(attempt, "")
