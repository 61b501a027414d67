"""The Hugging Face Hub, as `hf://`.

Its file system lists a folder to learn a file's size, and the Hub allows few such calls. So objects are read from
their download URLs, and huggingface_hub only resolves the repository, logs in, lists and writes.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from urllib.parse import quote

from zarr_gpu.importing import imported
from zarr_gpu.stores.base import Store, Writer
from zarr_gpu.stores.remote.client import Headers
from zarr_gpu.stores.remote.filesystem import FileSystemStore
from zarr_gpu.stores.remote.logins import BearerToken, Token, configuration_version, shared
from zarr_gpu.stores.remote.options import Settings, StorageOptions
from zarr_gpu.stores.remote.secrets import digest
from zarr_gpu.stores.remote.store import RemoteStore
from zarr_gpu.stores.remote.tasks import LocalToProcess
from zarr_gpu.stores.remote.transport import Body, Reply
from zarr_gpu.stores.remote.web import RedirectingClient


class _Folder(NamedTuple):
    url: str  # from which its files are downloaded
    path: str  # in the repository
    bearer: BearerToken


class _HubClient(RedirectingClient):
    def __init__(self, files: FileSystemStore, identity: int, settings: Settings) -> None:
        self._files, self._folders = files, LocalToProcess[_Folder]()
        super().__init__(files.name, identity, settings)

    def _resolve(self) -> _Folder:
        filesystem, root = self._files.opened()
        found = filesystem.resolve_path(root.rstrip("/"))
        if hasattr(found, "bucket_id"):
            top, path = f"{filesystem.endpoint}/buckets/{found.bucket_id}/resolve", found.path
        else:
            where = {"repo_type": found.repo_type, "revision": found.revision, "endpoint": filesystem.endpoint}
            top = imported("huggingface_hub").hf_hub_url(found.repo_id, "x", **where).removesuffix("/x")
            path = found.path_in_repo

        def log_in(was_rejected: bool) -> Token:
            headers = imported("huggingface_hub.utils").build_hf_headers(token=filesystem.token)
            return Token(headers.get("authorization", "").removeprefix("Bearer "))

        return _Folder(f"{top}/{quote(path)}".rstrip("/"), path, BearerToken(log_in))

    @property
    def folder(self) -> _Folder:
        def find() -> _Folder:
            key = _Folder, self.name, self.identity, configuration_version("HF_")
            return shared(key, lambda: self._files.call("", self._resolve))

        return self._folders.get(find)

    def url(self, key: str) -> str:
        return f"{self.folder.url}/{quote(key)}"

    def authorized(self, method: str, url: str, headers: Headers, body: Body | None) -> tuple[str, Headers]:
        return url, {**self._headers_elsewhere(url, headers), **self.folder.bearer.header(self.name)}

    def _log_in(self, sent: Headers, reply: Reply) -> bool:
        is_rejected = reply.status == 401 and self._is_own(reply.url)
        return is_rejected and self.folder.bearer.replace_rejected(self.name, sent.get("Authorization"))

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return self._files.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return self._files.list_sizes(prefix)

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return self._files.list_versions(prefix)


class HubStore(RemoteStore):
    """A folder in a repository or a bucket of the Hub."""

    _client: _HubClient

    def __init__(self, url: str, given: Mapping[str, Any]) -> None:
        self._url, self._given = url.rstrip("/"), given
        options = StorageOptions(given)
        settings = options.take_settings()
        theirs = {name: given[name] for name in options.left_over if name in given}
        self._files = FileSystemStore(self._url, theirs)
        super().__init__(_HubClient(self._files, digest(theirs), settings))

    def parent(self) -> tuple[Store, str] | None:
        above, _, name = self._url.rpartition("/")
        return (HubStore(above, self._given), name) if self._client.folder.path else None

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return self._files.writing(durable)
