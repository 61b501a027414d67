"""The store over any `Client`."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import REMOTE_RECHECK_SECONDS, Answers, Requests, Store, Writer
from zarr_gpu.stores.keys import check_keys, check_prefix
from zarr_gpu.stores.remote.bucket import MOST_DELETED, Bucket
from zarr_gpu.stores.remote.bucket_writer import BucketWriter
from zarr_gpu.stores.remote.client import Client
from zarr_gpu.stores.remote.download import Download
from zarr_gpu.stores.remote.flight import Flight
from zarr_gpu.tables import Bytes

_ATTEMPTS = 5
# S3 counts each key of such a request against its 3,500 changes a second.
_DELETIONS_IN_FLIGHT = 4


class RemoteStore(Store):
    """A web server or an object store."""

    # Requests wait side by side, so one more costs only its processor time, as does receiving this much.
    gap_bytes = 256 * KiB
    recheck_seconds = REMOTE_RECHECK_SECONDS

    def __init__(self, client: Client) -> None:
        self._client = client
        self.concurrency = client.settings.concurrency

    @property
    def name(self) -> str:
        return self._client.name

    @property
    def identity(self) -> Hashable:
        return self._client.name, self._client.identity

    def address(self) -> Hashable | None:
        return self._client.address()

    def parent(self) -> tuple[Store, str] | None:
        above = self._client.parent() if isinstance(self._client, Bucket) else None
        return above and (RemoteStore(above[0]), above[1])

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        for _ in range(_ATTEMPTS):
            answers, torn = Download(self._client, requests, buffer).run()
            if not torn:
                return answers
        raise StoreError(f"{self.name}: objects were replaced during each of {_ATTEMPTS} tries to read them")

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        check_keys(keys)
        flight = Flight(self.concurrency)
        found = flight.map(lambda key: self._client.read(key, limit_bytes, flight.pause), keys)
        return [None if each is None else each[0] for each in found]

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        check_prefix(prefix)
        return self._client.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        check_prefix(prefix)
        return self._client.list_sizes(prefix)

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        """A web server would have to be asked for each object, and lists none."""
        check_prefix(prefix)
        return self._client.list_versions(prefix) if isinstance(self._client, Bucket) else iter(())

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return BucketWriter(self, self._client) if isinstance(self._client, Bucket) else super().writing(durable)

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        """What is left goes key by key, which also names the key that fails."""
        check_keys(keys)
        if isinstance(self._client, Bucket) and len(keys) > self.concurrency:
            groups = [keys[at : at + MOST_DELETED] for at in range(0, len(keys), MOST_DELETED)]
            done = Flight(_DELETIONS_IN_FLIGHT).map(self._client.delete_together, groups)
            keys = [key for group, is_gone in zip(groups, done, strict=True) if not is_gone for key in group]
        super().delete(keys, durable)
