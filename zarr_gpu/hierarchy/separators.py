"""Finds out whether an old v2 array, which does not say, has "." or "/" between the coordinates in its chunk keys."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import ReadOnlyError, UnsupportedError
from zarr_gpu.metadata.model import KeyEncoding
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.stores.base import Answers, ByteRanges, DeniedError, Store, Writer
from zarr_gpu.stores.filling import Filling
from zarr_gpu.tables import Bytes

_FLAT, _NESTED = KeyEncoding("v2", "."), KeyEncoding("v2", "/")


def with_actual_separator(context: ArrayContext) -> ArrayContext:
    """Return the array with the key encoding that its stored chunks have."""
    if not may_have_nested_keys(context.metadata) or _is_undecided(context):
        return context
    try:
        encoding = _encoding_in_use(context)
    except (UnsupportedError, DeniedError):  # the store has no listings, or this user may not list it
        return replace(context, store=_EitherSeparator(context))
    return (
        replace(context, metadata=replace(context.metadata, key_encoding=_NESTED)) if encoding is _NESTED else context
    )


def _is_undecided(context: ArrayContext) -> bool:
    return isinstance(context.store, _EitherSeparator) and context.store.prefix == context.prefix


def _encoding_in_use(context: ArrayContext) -> KeyEncoding:
    """Look for the first chunk in both forms, and otherwise follow a listing as far as any chunk."""
    rank = len(context.metadata.shape)
    for encoding in (_FLAT, _NESTED):
        if context.store.holds_any(encoding.keys(context.prefix, np.zeros((1, rank), np.int64))):
            return encoding
    patterns = {encoding: encoding.pattern(rank) for encoding in (_FLAT, _NESTED)}
    for key in context.store.list_keys(context.prefix):
        for encoding, pattern in patterns.items():
            if pattern.fullmatch(key, len(context.prefix)):
                return encoding
    return _FLAT


class _EitherSeparator(Store):
    """Fetches one array's chunks by their flat keys. Both forms are looked for until a chunk has been seen."""

    def __init__(self, context: ArrayContext) -> None:
        self._origin = origin = context.store
        self.prefix, self._pattern = context.prefix, _FLAT.pattern(len(context.metadata.shape))
        self._separator: str | None = None
        self.concurrency, self.settles_versions = origin.concurrency, origin.settles_versions
        self.recheck_seconds = origin.recheck_seconds

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def identity(self) -> Hashable:
        return self._origin, self.prefix

    @property
    def uncached(self) -> Store:
        return self._origin.uncached

    def _is_chunk(self, key: str) -> bool:
        return key.startswith(self.prefix) and self._pattern.fullmatch(key, len(self.prefix)) is not None

    def _spelled(self, keys: Sequence[str], separator: str) -> list[str]:
        return [self.prefix + key.removeprefix(self.prefix).replace(".", separator) for key in keys]

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        if not all(self._is_chunk(key) for key in requests.keys):
            return self._origin.fetch(requests, buffer, threads)
        in_use = (form for form in "./" if self._origin.holds_any(self._spelled(requests.keys, form)))
        if separator := self._separator or next(in_use, None):
            self._separator = separator
            return self._origin.fetch(replace(requests, keys=self._spelled(requests.keys, separator)), buffer, threads)
        filling = Filling(requests, buffer)
        for index in range(len(requests.keys)):
            filling.missing(index)
        return filling.answers()

    def forget(self, keys: Sequence[str]) -> None:
        self._origin.forget(self._spelled(keys, self._separator or "."))

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        return self._origin.read(keys, limit_bytes)

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return self._origin.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return self._origin.list_sizes(prefix)

    def list_keys(self, prefix: str) -> Iterator[str]:
        return self._origin.list_keys(prefix)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        cause = "it has no dimension_separator, and its store cannot be listed to find which is in use"
        raise ReadOnlyError(f"{self.name}/{self.prefix}.zarray: the array cannot be written to, as {cause}")
