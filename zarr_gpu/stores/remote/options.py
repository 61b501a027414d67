"""Takes `storage_options` apart."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from zarr_gpu.stores.remote.transport import Settings

# They tune fsspec's file objects, caches and connection pools, none of which is used here.
_WITHOUT_EFFECT = frozenset({
    "asynchronous", "loop", "batch_size", "skip_instance_cache", "use_listings_cache", "listings_expiry_time",
    "max_paths", "cache_timeout", "block_size", "blocksize", "default_block_size", "cache_type", "default_cache_type",
    "default_fill_cache", "cache_options", "max_concurrency", "max_pool_connections", "cache_regions", "trust_env",
    "simple_links", "same_scheme", "retries", "allow_http", "project",
})  # fmt: skip


class StorageOptions:
    """Options that nobody takes are left over, and mean that the store is fsspec's to open."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in options.items() if value is not None}
        for group in ("client_kwargs", "config_kwargs"):
            self._left = {**self._left.pop(group, {}), **self._left}

    def take(self, *spellings: str) -> Any:
        values = [self._left.pop(name, None) for name in spellings]
        return next((value for value in values if value is not None), None)

    def take_if(self, name: str, is_ours: Callable[[Any], bool]) -> Any:
        return self.take(name) if name in self._left and is_ours(self._left[name]) else None

    def take_settings(self, **defaults: Any) -> Settings:
        self._left = {name: value for name, value in defaults.items() if value is not None} | self._left
        if False in (self.take("verify_ssl"), self.take_if("ssl", lambda value: value is False)):
            self._left["verify"] = False
        if (timeout := self.take("read_timeout", "connect_timeout")) is not None:
            self._left.setdefault("timeout", timeout)
        if hasattr(timeout := self._left.get("timeout"), "sock_read"):  # aiohttp's ClientTimeout
            self._left["timeout"] = timeout.sock_read or timeout.total  # type: ignore[union-attr]
        return Settings(
            **{each.name: value for each in fields(Settings) if (value := self.take(each.name)) is not None}
        )

    @property
    def left_over(self) -> list[str]:
        return sorted(self._left.keys() - _WITHOUT_EFFECT)
