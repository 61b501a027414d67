"""Google Cloud Storage, by its XML interface.

https://cloud.google.com/storage/docs/xml-api/overview
"""

import math
import os
from collections.abc import Mapping
from datetime import UTC
from typing import Any

from zarr_gpu.stores.remote import bucket
from zarr_gpu.stores.remote.bucket import Bucket, checked_endpoint
from zarr_gpu.stores.remote.client import StorageOptions
from zarr_gpu.stores.remote.tasks import LocalToProcess
from zarr_gpu.stores.remote.transport import Body

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_DEFAULT_LOGINS = (None, "google_default", "cloud")
# These ways to log in are gcsfs's own.
LOGINS_OF_GCSFS = ("cache", "browser")


class GoogleBucket(Bucket):
    mark_header = "x-goog-meta-zarr-gpu-write"
    tag_header = "x-goog-generation"
    copy_header = "x-goog-copy-source"
    has_conditional_completion = False

    def __init__(self, path: str, options: StorageOptions) -> None:
        self._token = options.take("token", "bearer_token", "service_account")
        self._anonymous = bool(options.take("anon", "skip_signature")) or self._token == "anon"
        endpoint = options.take("endpoint_url", "base_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = endpoint or "https://storage.googleapis.com"
        self._endpoint = checked_endpoint(endpoint if "://" in endpoint else f"http://{endpoint}")
        payer = options.take("requester_pays")
        payer = options.take("project") if payer is True else payer
        self._headers = {"x-goog-user-project": payer} if payer else {}
        self._bearer = LocalToProcess[bucket.BearerToken]()
        options.take("access")
        super().__init__("gs", path, self._endpoint, options.take_settings())

    def bucket_url(self) -> str:
        return f"{self._endpoint}/{self.bucket}"

    def condition(self, tag: str | None) -> dict[str, str]:
        return {"x-goog-if-generation-match": tag or "0"}

    def _login(self) -> Any:
        token, auth = self._token, bucket.library("google.auth", "google-auth", self.name)
        if token in _DEFAULT_LOGINS:
            return auth.default(scopes=_SCOPES)[0]
        if isinstance(token, Mapping):
            return auth.load_credentials_from_dict(token, scopes=_SCOPES)[0]
        if isinstance(token, str | os.PathLike):
            return auth.load_credentials_from_file(os.path.expanduser(token), scopes=_SCOPES)[0]
        return token

    def _renew(self) -> tuple[str, float]:
        token = self._token
        is_word = isinstance(token, str) and not (token.endswith(".json") or os.path.exists(os.path.expanduser(token)))
        if is_word and token not in _DEFAULT_LOGINS:
            return token, math.inf
        login = self._login()
        if not login.valid:
            transport = bucket.library("google.auth.transport.urllib3", "google-auth", self.name)
            login.refresh(transport.Request(bucket.library("urllib3", "urllib3", self.name).PoolManager()))
        return login.token, login.expiry.replace(tzinfo=UTC).timestamp() if login.expiry else math.inf

    def authorized(
        self, method: str, url: str, headers: Mapping[str, str], body: Body | None
    ) -> tuple[str, dict[str, str]]:
        headers = {**headers, **self._headers}
        if not self._anonymous:
            headers["Authorization"] = self._bearer.get(lambda: bucket.BearerToken(self.name, self._renew)).header()
        return url, headers
