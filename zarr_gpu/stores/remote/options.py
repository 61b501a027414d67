"""The `storage_options` of stores over HTTP, in the spellings of fsspec's file systems and obstore."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from zarr_gpu.stores.remote.tasks import MAX_IN_FLIGHT, RETRY_SECONDS

# These tune fsspec's file objects, caches and connection pools, none of which is used here.
_WITHOUT_EFFECT = frozenset({
    "asynchronous", "loop", "batch_size", "skip_instance_cache", "use_listings_cache", "listings_expiry_time",
    "max_paths", "cache_timeout", "block_size", "blocksize", "default_block_size", "cache_type", "default_cache_type",
    "default_fill_cache", "cache_options", "max_concurrency", "max_pool_connections", "cache_regions",
    "simple_links", "same_scheme", "retries", "allow_http", "project",
})  # fmt: skip


@dataclass(frozen=True)
class Settings:
    """The options that every store over HTTP takes."""

    timeout: float = 30.0  # for a connection, and for each wait for bytes
    retry_seconds: float = RETRY_SECONDS
    concurrency: int = 64
    missing_on_403: bool = False
    verify: bool | str | None = None  # or the path of trusted certificates; None leaves it to the service's files
    conditional_writes: bool = True
    trust_env: bool | None = None  # False ignores proxies and .netrc; True sends a .netrc login before it is asked for

    def __post_init__(self) -> None:
        if isinstance(self.verify, os.PathLike):
            object.__setattr__(self, "verify", os.fspath(self.verify))
        kinds = {"timeout": Real, "retry_seconds": Real, "concurrency": int, "verify": bool | str}
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, kinds.get(name, bool)) or value == ""):
                raise TypeError(f"the storage option {name} cannot be {value!r}")
        if not (self.timeout > 0 and self.retry_seconds >= 0 and 1 <= self.concurrency <= MAX_IN_FLIGHT):
            raise ValueError(f"timeout must be above 0, retry_seconds at least 0, and concurrency 1 to {MAX_IN_FLIGHT}")


class StorageOptions:
    """Hands each option to the client that knows it. If any is left over, the store is fsspec's to open."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in options.items() if value is not None}
        for group in ("client_kwargs", "config_kwargs", "session_kwargs"):
            self._left = {**self._left.pop(group, {}), **self._left}

    def take(self, *spellings: str) -> Any:
        values = [self._left.pop(name, None) for name in spellings]
        return next((value for value in values if value is not None), None)

    def take_if(self, name: str, is_ours: Callable[[Any], bool]) -> Any:
        return self.take(name) if name in self._left and is_ours(self._left[name]) else None

    def take_settings(self) -> Settings:
        if False in (self.take("verify_ssl"), self.take_if("ssl", lambda value: value is False)):
            self._left["verify"] = False
        if (timeout := self.take("read_timeout", "connect_timeout")) is not None:
            self._left.setdefault("timeout", timeout)
        if hasattr(timeout := self._left.get("timeout"), "sock_read"):  # aiohttp's ClientTimeout
            self._left["timeout"] = timeout.sock_read or timeout.total  # type: ignore[union-attr]
        given = {each.name: value for each in fields(Settings) if (value := self.take(each.name)) is not None}
        return Settings(**given)

    @property
    def left_over(self) -> list[str]:
        return sorted(self._left.keys() - _WITHOUT_EFFECT)
