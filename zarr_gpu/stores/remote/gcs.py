"""Google Cloud Storage, by its XML interface. google-auth finds and renews the credentials.

https://cloud.google.com/storage/docs/xml-api/overview
"""

import math
import os
from collections.abc import Mapping
from datetime import UTC
from typing import Any, NamedTuple

from zarr_gpu.errors import StoreError
from zarr_gpu.stores.remote.bucket import Bucket, checked_endpoint
from zarr_gpu.stores.remote.client import Headers
from zarr_gpu.stores.remote.logins import (
    BearerToken,
    DefaultLogin,
    Token,
    configuration_version,
    is_installed,
    library,
    obtain,
    shared,
)
from zarr_gpu.stores.remote.options import StorageOptions
from zarr_gpu.stores.remote.secrets import digest
from zarr_gpu.stores.remote.tasks import LocalToProcess
from zarr_gpu.stores.remote.transport import Body, Reply

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_DEFAULT_LOGINS = (None, "google_default", "cloud")
#: These ways to log in are gcsfs's own.
LOGINS_OF_GCSFS = ("cache", "browser")


class _Account(NamedTuple):
    bearer: BearerToken
    project: str | None = None


def _default_file() -> str:
    """Return the path at which google-auth looks for application default credentials."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    return os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or f"{folder}/application_default_credentials.json"


def _account_of(name: str, credentials: Any, project: str | None = None) -> _Account:
    def current() -> Token:
        expiry = credentials.expiry
        return Token(credentials.token, expiry.replace(tzinfo=UTC).timestamp() if expiry else math.inf)

    def renew(was_rejected: bool) -> Token:
        if was_rejected or not credentials.valid:
            credentials.refresh(library("google.auth.transport.requests", "google-auth[requests]", name).Request())
        return current()

    project = project or getattr(credentials, "quota_project_id", None) or getattr(credentials, "project_id", None)
    return _Account(BearerToken(renew, current() if credentials.token else None), project)


class GoogleBucket(Bucket):
    """The keys under one prefix of a bucket. With no credentials to be found, its requests carry none."""

    write_id_header = "x-goog-meta-zarr-gpu-write"
    tag_header = "x-goog-generation"
    copy_header = "x-goog-copy-source"
    has_conditional_completion = False

    def __init__(self, path: str, options: StorageOptions) -> None:
        token = self._token = options.take("token", "bearer_token", "service_account")
        self._anonymous = bool(options.take("anon", "skip_signature")) or token == "anon"
        # A credentials object is known by a number that its unpickled copies share.
        self._token_id = digest(token) if isinstance(token, str | os.PathLike | Mapping | None) else os.urandom(16)
        endpoint = options.take("endpoint_url", "base_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = endpoint or "https://storage.googleapis.com"
        self._endpoint = checked_endpoint(endpoint if "://" in endpoint else f"http://{endpoint}")
        self._payer: str | bool | None = options.take("requester_pays")
        if self._payer is True:  # if it stays so, the project of the credentials pays
            self._payer = options.take("project") or os.environ.get("GCSFS_DEFAULT_PROJECT") or True
        self._logins = LocalToProcess[DefaultLogin[_Account]]()
        options.take("access")
        super().__init__("gs", path, self._endpoint, options.take_settings())

    def bucket_url(self) -> str:
        return f"{self._endpoint}/{self.bucket}"

    def condition(self, tag: str | None) -> dict[str, str]:
        return {"x-goog-if-generation-match": tag or "0"}

    def _ask_instance(self) -> _Account | None:
        if not is_installed("google.auth"):
            return None
        auth = library("google.auth", "google-auth", self.name)
        try:
            return _account_of(self.name, *auth.default(scopes=_SCOPES))
        except library("google.auth.exceptions", "google-auth", self.name).DefaultCredentialsError:
            if self._has_default_file():  # it is faulty
                raise
            return None

    def _has_default_file(self) -> bool:
        return bool(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")) or os.path.exists(_default_file())

    def _find_account(self) -> _Account | None:
        token = self._token
        if token is None:
            return self._ask_instance() if self._has_default_file() else None
        if not isinstance(token, str | os.PathLike | Mapping):
            return _account_of(self.name, token)
        is_word = isinstance(token, str) and not (token.endswith(".json") or os.path.exists(os.path.expanduser(token)))
        if is_word and token not in _DEFAULT_LOGINS:
            return _Account(BearerToken(lambda _: Token(str(token))))
        auth = library("google.auth", "google-auth", self.name)
        if isinstance(token, Mapping):
            return _account_of(self.name, *auth.load_credentials_from_dict(token, scopes=_SCOPES))
        if is_word:
            return _account_of(self.name, *auth.default(scopes=_SCOPES))
        return _account_of(self.name, *auth.load_credentials_from_file(os.path.expanduser(token), scopes=_SCOPES))

    def _shared_login(self) -> DefaultLogin[_Account]:
        is_path = isinstance(self._token, str | os.PathLike)
        files = [_default_file(), *([os.path.expanduser(self._token)] if is_path else [])]
        key = GoogleBucket, self._token_id, configuration_version(("GOOGLE_", "GCE_", "CLOUDSDK_"), *files)
        return shared(key, lambda: DefaultLogin(obtain(self.name, self._find_account), self._ask_instance))

    @property
    def _login(self) -> DefaultLogin[_Account] | None:
        return None if self._anonymous else self._logins.get(self._shared_login)

    def authorized(self, method: str, url: str, headers: Headers, body: Body | None) -> tuple[str, Headers]:
        account = None
        if login := self._login:
            may_be_public = method in ("GET", "HEAD") and not self._payer
            account = login.found or (None if may_be_public else login.search(self.name))
        headers = {**headers, **(account.bearer.header(self.name) if account else {})}
        if self._payer:
            if not (project := self._payer if isinstance(self._payer, str) else account and account.project):
                raise StoreError(f"{self.name}: requester_pays needs a project to bill; give it as its value")
            headers["x-goog-user-project"] = project
        return url, headers

    def _log_in(self, sent: Headers, reply: Reply) -> bool:
        if reply.status not in (401, 403) or (login := self._login) is None:
            return False
        if "Authorization" not in sent:
            return login.search(self.name, may_repeat=not self.settings.missing_on_403) is not None
        account = login.found if reply.status == 401 else None
        return account is not None and account.bearer.replace_rejected(self.name, sent["Authorization"])

    def _advice_on_denial(self) -> str:
        if self._token is not None or (login := self._login) is None:
            return super()._advice_on_denial()
        return login.advice(None if is_installed("google.auth") else "google-auth")
