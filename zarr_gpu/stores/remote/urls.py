"""Which store serves a URL."""

import importlib.util
import re
from collections.abc import Callable, Mapping
from typing import Any

from zarr_gpu.errors import UnsupportedError
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.remote.azure import AzureContainer
from zarr_gpu.stores.remote.client import Client
from zarr_gpu.stores.remote.gcs import LOGINS_OF_GCSFS, GoogleBucket
from zarr_gpu.stores.remote.hugging_face import HubStore
from zarr_gpu.stores.remote.options import StorageOptions
from zarr_gpu.stores.remote.s3 import BUCKETS_OF_S3FS, S3Bucket
from zarr_gpu.stores.remote.store import RemoteStore
from zarr_gpu.stores.remote.web import WebClient

# Each scheme that we speak ourselves, and the package that fsspec would use.
_PACKAGES = {
    **dict.fromkeys(("http", "https"), "aiohttp"),
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
}
_BUCKETS: dict[str, Callable[[str, StorageOptions], Client]] = {
    "s3fs": S3Bucket,
    "gcsfs": GoogleBucket,
    "adlfs": AzureContainer,
}


def _configured(package: str) -> dict[str, Any]:
    """Return the options in the user's fsspec configuration files and FSSPEC_ variables."""
    from fsspec import config

    return {
        name: value
        for scheme in _PACKAGES
        if _PACKAGES[scheme] == package
        for name, value in config.conf.get(scheme, {}).items()
    }


def own_store(url: str, given: Mapping[str, Any]) -> Store | None:
    """Open a URL with our own client. Return None if only fsspec knows its scheme, its bucket or an option."""
    scheme, _, path = url.partition("://")
    if scheme.lower() == "hf":
        return HubStore(url, given)
    if (package := _PACKAGES.get(scheme.lower())) is None or (package == "s3fs" and BUCKETS_OF_S3FS.match(path)):
        return None
    given = {**_configured(package), **given}
    options = StorageOptions(given)
    client = _BUCKETS[package](path, options) if package in _BUCKETS else WebClient(url, options)
    unknown = ["token"] if package == "gcsfs" and given.get("token") in LOGINS_OF_GCSFS else options.left_over
    if not unknown:
        return RemoteStore(client)
    if importlib.util.find_spec(package) is None:
        names = ", ".join(name for name in unknown if re.fullmatch(r"\w+", str(name)))
        raise UnsupportedError(f"{client.name}: the storage options {names} are unknown, or need {package} installed")
    return None
