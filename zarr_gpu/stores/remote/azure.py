"""Azure Blob Storage.

https://learn.microsoft.com/rest/api/storageservices/authorize-with-shared-key
"""

import base64
import hmac
import inspect
import os
from collections.abc import Mapping, Sequence
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree.ElementTree import Element

from zarr_gpu.stores.remote.bucket import Bucket, Listed, checked_endpoint, with_query
from zarr_gpu.stores.remote.client import Headers
from zarr_gpu.stores.remote.logins import BearerToken, Token, configuration_version, library, obtain, shared
from zarr_gpu.stores.remote.options import StorageOptions
from zarr_gpu.stores.remote.secrets import digest
from zarr_gpu.stores.remote.tasks import LocalToProcess
from zarr_gpu.stores.remote.transport import Body, Reply

_VERSION = "2023-11-03"
_SCOPE = "https://storage.azure.com/.default"
_PRINCIPAL = ("tenant_id", "client_id", "client_secret")
_SECRETS = ("connection_string", "account_key", "sas_token", "client_secret")
_SIGNED_HEADERS = (
    "content-encoding", "content-language", "content-length", "content-md5", "content-type", "date",
    "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range",
)  # fmt: skip


def shared_key_header(method: str, url: str, headers: Headers, size: int, account: str, key: bytes) -> str:
    parts = urlsplit(url)
    values = {name.lower(): value for name, value in headers.items()} | {"content-length": str(size or "")}
    lines = [method, *(values.get(name, "") for name in _SIGNED_HEADERS)]
    lines += [f"{name}:{value}" for name, value in sorted(values.items()) if name.startswith("x-ms-")]
    lines.append(f"/{account}{parts.path}")
    lines += [f"{name}:{value}" for name, value in sorted(parse_qsl(parts.query, keep_blank_values=True))]
    signature = hmac.new(key, "\n".join(lines).encode(), "sha256").digest()
    return f"SharedKey {account}:{base64.b64encode(signature).decode()}"


def _gives_tokens(credential: object) -> bool:
    """adlfs also takes text, and credentials for its event loop."""
    return hasattr(credential, "get_token") and not inspect.iscoroutinefunction(credential.get_token)


def _name_in(entry: Element) -> str:
    """Return the name of a listed blob, which is percent-encoded where XML cannot hold it."""
    name = entry.findtext("Name", "")
    return name if entry.find("Name[@Encoded='true']") is None else unquote(name)


class AzureContainer(Bucket):
    """The blobs under one prefix of a container."""

    write_id_header = "x-ms-meta-zarrgpuwrite"
    put_headers: Mapping[str, str] = {"x-ms-blob-type": "BlockBlob"}
    has_suffixes = False
    decodes_content = False

    def __init__(self, path: str, options: StorageOptions) -> None:
        path, _, query = path.partition("?")
        container, slash, root = path.partition("/")
        container, _, host = container.partition("@")  # container@account.dfs.core.windows.net
        if container.endswith(".core.windows.net"):  # account.dfs.core.windows.net/container
            host, (container, slash, root) = container, root.partition("/")
        anonymous = options.take("anon", "skip_signature")
        by_default = os.environ.get("AZURE_STORAGE_ANON", "").lower() not in ("", "0", "f", "false")
        self._credential = options.take_if("credential", _gives_tokens)
        self._credential_id = None if self._credential is None else os.urandom(16)  # the same in unpickled copies
        names = ("connection_string", "account_name", "account_key", "sas_token", *_PRINCIPAL)
        given = {name: options.take(name) for name in names}
        given["account_name"] = given["account_name"] or host.partition(".")[0]
        given["sas_token"] = given["sas_token"] or options.take("sas_key") or query
        self._read_account(given)
        has_login = self._credential is not None or all(self._principal)
        self._anonymous = by_default and not has_login if anonymous is None else bool(anonymous)
        if account_host := options.take("account_host") or host.replace(".dfs.", ".blob."):
            self._endpoint = f"https://{account_host}"
        self._endpoint = checked_endpoint(options.take("endpoint_url", "endpoint") or self._endpoint)
        self._bearers = LocalToProcess[BearerToken]()
        super().__init__("az", container + slash + root, self._endpoint, options.take_settings())

    def _read_account(self, given: dict[str, str]) -> None:
        """The environment's secrets count only where the options have none, and are for the same account."""
        found = {name: os.environ.get(f"AZURE_STORAGE_{name.upper()}", "") for name in given}
        has_secret = self._credential or any(given[name] for name in _SECRETS)
        if not has_secret:
            same = not given["account_name"] or found["account_name"] in ("", given["account_name"])
            given = {name: value or (found[name] if same else "") for name, value in given.items()}
        self._principal = [given[name] or found[name] for name in _PRINCIPAL]
        fields = dict(part.partition("=")[::2] for part in (given["connection_string"] or "").split(";"))
        if given["account_name"] and fields.get("AccountName", given["account_name"]) != given["account_name"]:
            fields = {}
        self._account = given["account_name"] or fields.get("AccountName") or found["account_name"]
        if not (self._account or "BlobEndpoint" in fields):
            raise ValueError("an Azure URL needs account_name or connection_string in storage_options")
        self._key = base64.b64decode(given["account_key"] or fields.get("AccountKey", ""))
        self._signed_query = (given["sas_token"] or fields.get("SharedAccessSignature", "")).removeprefix("?")
        host = f"{self._account}.blob.{fields.get('EndpointSuffix', 'core.windows.net')}"
        self._endpoint = fields.get("BlobEndpoint") or f"{fields.get('DefaultEndpointsProtocol', 'https')}://{host}"

    def bucket_url(self) -> str:
        return f"{self._endpoint}/{self.bucket}"

    def _new_bearer(self) -> BearerToken:
        credential = self._credential
        if credential is None:
            identity = library("azure.identity", "azure-identity", self.name)
            principal = self._principal
            credential = (
                identity.ClientSecretCredential(*principal) if all(principal) else identity.DefaultAzureCredential()
            )

        def renew(was_rejected: bool) -> Token:
            token = credential.get_token(_SCOPE)
            return Token(token.token, token.expires_on)

        return BearerToken(renew)

    @property
    def _bearer(self) -> BearerToken | None:
        def find() -> BearerToken:
            key = AzureContainer, self._credential_id, digest(self._principal), configuration_version("AZURE_")
            return shared(key, lambda: obtain(self.name, self._new_bearer))

        return None if self._signed_query or self._key or self._anonymous else self._bearers.get(find)

    def authorized(self, method: str, url: str, headers: Headers, body: Body | None) -> tuple[str, Headers]:
        headers = {**headers, "x-ms-version": _VERSION, "x-ms-date": formatdate(usegmt=True)}
        if self._signed_query:
            url += ("&" if "?" in url else "?") + self._signed_query
        elif self._key:
            size = len(body or b"")
            headers["Authorization"] = shared_key_header(method, url, headers, size, self._account, self._key)
        elif bearer := self._bearer:
            headers |= bearer.header(self.name)
        return url, headers

    def _log_in(self, sent: Headers, reply: Reply) -> bool:
        bearer = self._bearer if reply.status == 401 and "Authorization" in sent else None
        return bearer is not None and bearer.replace_rejected(self.name, sent["Authorization"])

    def _page(self, prefix: str, query: dict[str, str], token: str) -> tuple[list[Listed], list[str], str]:
        query = {"restype": "container", "comp": "list", **query, "marker": token}
        query = {name: value for name, value in query.items() if value}
        page = self._xml(prefix, self._call("GET", prefix, self.bucket_url(), query)[1], "EnumerationResults")
        objects = [
            Listed(
                _name_in(blob),
                int(blob.findtext("Properties/Content-Length") or 0),
                blob.findtext("Properties/Etag", ""),
            )
            for blob in page.iterfind("Blobs/Blob")
            if blob.findtext("Properties/ResourceType") != "directory"
        ]
        return objects, list(map(_name_in, page.iterfind("Blobs/BlobPrefix"))), page.findtext("NextMarker", "")

    def start_multipart(self, key: str, write_id: str) -> str:
        """There is no such request. The id also tells this upload's blocks from others."""
        return write_id

    def put_part(self, key: str, upload: str, number: int, data: Body) -> str:
        block = base64.b64encode(f"{upload[:24]}{number:06}".encode()).decode()
        self._call("PUT", key, self.url(key), {"comp": "block", "blockid": block}, data)
        return block

    def complete_multipart(self, key: str, upload: str, receipts: Sequence[str], headers: Headers) -> Reply:
        blocks = "".join(f"<Latest>{block}</Latest>" for block in receipts)
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        headers = {**headers, self.write_id_header: upload}
        return self.send("PUT", key, with_query(self.url(key), {"comp": "blocklist"}), headers, body)

    def abort_multipart(self, key: str, upload: str) -> None:
        """Azure has no such request: it drops blocks that were never committed after a week."""
