"""Amazon S3, and the services that copy its interface.

https://docs.aws.amazon.com/AmazonS3/latest/API/sig-v4-header-based-auth.html
"""

import base64
import hashlib
import hmac
import importlib.util
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from xml.sax.saxutils import escape

from zarr_gpu.stores.remote import bucket
from zarr_gpu.stores.remote.bucket import MAX_PAGE_BYTES, Bucket, checked_endpoint, with_query
from zarr_gpu.stores.remote.client import StorageOptions
from zarr_gpu.stores.remote.tasks import LocalToProcess
from zarr_gpu.stores.remote.transport import Body, Reply

_REGION = re.compile(r"[a-z0-9-]+")
# An XML parser would change these, and so name another key.
_LINE_ENDS = {end: f"&#{ord(end)};" for end in "\r\n\x85\u2028"}
#: Access points and directory buckets have their own hosts and logins, which botocore knows.
BUCKETS_OF_S3FS = re.compile(r"arn:|[^/]*--x-s3(/|$)")


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


class _Account(NamedTuple):
    """What the options leave to the environment and to AWS's configuration files."""

    keys: Callable[[], Keys] | None
    region: str | None = None
    endpoint: str | None = None


def _environment(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


@lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for word in scope.split("/"):
        key = hmac.new(key, word.encode(), "sha256").digest()
    return key


def signed_headers(
    method: str, url: str, headers: Mapping[str, str], keys: Keys, region: str, moment: str
) -> dict[str, str]:
    """Signature version 4. The URL's path and query are in canonical form already.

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
    mark_header = "x-amz-meta-zarr-gpu-write"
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
        self._endpoint = options.take("endpoint_url", "endpoint") or _environment(
            "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
        )
        self._endpoint = self._endpoint and checked_endpoint(self._endpoint)
        self._scheme = "http" if options.take("use_ssl") is False else "https"
        self._style = (options.take("s3") or {}).get("addressing_style")
        self._headers = {"x-amz-request-payer": "requester"} if options.take("requester_pays", "request_payer") else {}
        self._accounts = LocalToProcess[_Account]()
        settings = options.take_settings(verify=_environment("AWS_CA_BUNDLE"))
        super().__init__("s3", path, (self._endpoint, self._profile), settings)

    def _find_account(self) -> _Account:
        keys = self._keys
        key, secret = _environment("AWS_ACCESS_KEY_ID"), _environment("AWS_SECRET_ACCESS_KEY")
        if not (keys or self._profile) and key and secret:
            keys = Keys(key, secret, _environment("AWS_SESSION_TOKEN"))
        if not (keys or self._anonymous):
            return bucket.obtain(self.name, lambda: self._ask_botocore(self._find_keys))
        account = _Account(None if self._anonymous or not keys else lambda: keys)
        # botocore is slow to import, so it is asked only where its file could name another server.
        config = os.path.expanduser(_environment("AWS_CONFIG_FILE") or "~/.aws/config")
        if self._endpoint or not (os.path.exists(config) and importlib.util.find_spec("botocore")):
            return account
        return bucket.obtain(self.name, lambda: self._ask_botocore(lambda _: account.keys))

    def _find_keys(self, session: Any) -> Callable[[], Keys]:
        if (found := session.get_credentials()) is None:
            raise LookupError("none in the environment, AWS's files or an instance role")
        return lambda: Keys(*bucket.obtain(self.name, found.get_frozen_credentials)[:3])

    def _ask_botocore(self, find_keys: Callable[[Any], Callable[[], Keys] | None]) -> _Account:
        session = bucket.library("botocore.session", "botocore", self.name).Session(profile=self._profile)
        profile = session.get_scoped_config()
        service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
        endpoint = service.get("endpoint_url") or profile.get("endpoint_url")
        return _Account(find_keys(session), profile.get("region"), endpoint)

    @property
    def _account(self) -> _Account:
        return self._accounts.get(self._find_account)

    @property
    def region(self) -> str:
        return self._region or self._account.region or "us-east-1"

    @cached_property
    def _can_be_host(self) -> bool:
        return re.fullmatch(r"[a-z0-9-]+", self.bucket) is not None  # a dot would not match the certificate

    def bucket_url(self) -> str:
        endpoint = self._endpoint or self._account.endpoint
        in_host = self._style == "virtual" or (self._style != "path" and not endpoint and self._can_be_host)
        domain = "amazonaws.com.cn" if self.region.startswith("cn-") else "amazonaws.com"
        endpoint = checked_endpoint(endpoint or f"{self._scheme}://s3.{self.region}.{domain}")
        return endpoint.replace("://", f"://{self.bucket}.", 1) if in_host else f"{endpoint}/{self.bucket}"

    def authorized(
        self, method: str, url: str, headers: Mapping[str, str], body: Body | None
    ) -> tuple[str, dict[str, str]]:
        headers = {**headers, **self._headers}
        if self._account.keys is None:
            return url, headers
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        return url, signed_headers(method, url, headers, self._account.keys(), self.region, moment)

    def delete_together(self, keys: Sequence[str]) -> bool:
        names = (escape(self._prefix + key, _LINE_ENDS) for key in keys)
        objects = "".join(f"<Object><Key>{name}</Key></Object>" for name in names)
        body = f"<Delete><Quiet>true</Quiet>{objects}</Delete>".encode()
        headers = {"Content-MD5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}

        def attempt() -> bool:
            with self.send("POST", "", with_query(f"{self.bucket_url()}/", {"delete": ""}), headers, body) as reply:
                text = self.body("", reply, MAX_PAGE_BYTES) if reply.status == 200 else b""
                return b"<DeleteResult" in text and b"<Error" not in text

        return self.retrying(attempt, "")

    def _moved(self, url: str, reply: Reply) -> str | None:
        """A bucket in another region says which."""
        region = reply.headers.get("x-amz-bucket-region", "")
        misdirected = reply.status in (301, 307) or (
            reply.status == 400
            and reply.error_code in ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
        )
        if not (misdirected and _REGION.fullmatch(region)):
            return super()._moved(url, reply)
        self._region = region
        path = urlsplit(url)._replace(scheme="", netloc="").geturl()
        return "://".join(urlsplit(self.bucket_url())[:2]) + path
