"""Some codecs refuse some values. A write of several objects through them is first tried without storing."""

from collections.abc import Callable
from typing import Any

from zarr_gpu.codecs.chain import Chain
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.stores.base import Buffer, Parts, Store, Upload, Writer


def may_refuse_values(stored: StoredArray) -> bool:
    """An array of objects takes anything, and only its codec finds out whether it can be stored."""
    return stored.metadata.dtype.kind == "O" or stored.layout.chain.may_refuse_values


def refusing_codecs(stored: StoredArray) -> Chain:
    """Without the compressors that follow them, which take most of the time."""
    chain = stored.layout.chain
    if stored.metadata.dtype.kind == "O":
        return chain
    last = max(position for position, stage in enumerate(chain.stages) if stage.may_refuse_values)
    return Chain(chain.axes, chain.stored_dtype, chain.stages[: last + 1])


class Rehearsal(Writer, Upload):
    """Stores nothing. Old values are read, since a difference from them may be what is refused."""

    def __init__(self, store: Store) -> None:
        self._store = store.uncached

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        return self

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        change(*self._store.read([key], limit_bytes))

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    replace = append = commit = abort = _ignore
