"""What the engine knows of an open array, and when it last saw the array in its place.

This process's own deletions are logged, so that its open arrays notice them at once, also in a remote store.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from zarr_gpu.codecs.layout import Layout, bind_layout
from zarr_gpu.engine.cache import ChunkCache, names_of
from zarr_gpu.errors import OutOfMemoryError
from zarr_gpu.metadata.model import ArrayMetadata
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.options import Options
from zarr_gpu.stores.base import Store
from zarr_gpu.tables import Shape, Table

# An array that has not been read for longer than this asks its store.
_KEPT_DELETIONS = 1024

_numbers = itertools.count(1)
_recent = deque[tuple[tuple[str, ...], int]]([((), 0)], _KEPT_DELETIONS)


def note_deletion(node_name: str) -> None:
    _recent.extend(zip([names_of(node_name)], _numbers, strict=False))  # one step, so that the numbers stay in order


def deletion_count() -> int:
    return _recent[-1][1]


def may_be_deleted(node_name: str, known_count: int) -> bool:
    """Whether the node, or a group above it, may be among those after the first `known_count`."""
    later = [names for names, number in _recent.copy() if number > known_count]
    return len(later) == _KEPT_DELETIONS or any(own.startswith(names) for own in names_of(node_name) for names in later)


@dataclass
class LastCheck:
    """When an array was last known to be in its place, and the document that showed it."""

    deletions: int = field(default_factory=deletion_count)
    #: On the monotonic clock. Never, for metadata from a consolidated copy or a pickle.
    time: float = -math.inf
    is_from_own_document: bool = False
    #: Counts the reads that `cached` did not serve alone.
    fetches: int = 0
    stamp: Hashable | None = None
    document: tuple[int | None, Shape] = (None, ())  # the hash of its text, and its shape
    #: It has been found without the mark of an unfinished job.
    was_finished: bool = False

    @classmethod
    def now(cls) -> "LastCheck":
        """To be made before the array's own document is read."""
        return cls(time=time.monotonic(), is_from_own_document=True)


@dataclass(frozen=True, eq=False)
class ArrayContext:
    """All that the engine knows of an open array."""

    store: Store
    path: str  # within the store, with no slash at either end
    metadata: ArrayMetadata
    options: Options
    cache: ChunkCache | None = None
    #: False if the store has no document for it: the array is being built, or another library answers for it.
    has_document: bool = True
    #: The name of the array that this one is to become.
    label: str | None = None
    #: The attributes by which its values are being interpreted, so that a read must not outlive them.
    fixed_attributes: tuple[str, ...] = ()
    last_check: LastCheck = field(default_factory=LastCheck, repr=False)
    #: Names this array in caches, without keeping its store alive.
    identity: object = field(default_factory=object, init=False, repr=False)

    @cached_property
    def layout(self) -> Layout:
        return bind_layout(self.metadata, self.name)

    @property
    def name(self) -> str:
        return self.label or (f"{self.store.name}/{self.path}" if self.path else self.store.name)

    @property
    def prefix(self) -> str:
        return f"{self.path}/" if self.path else ""

    @cached_property
    def document_key(self) -> str:
        return self.prefix + file_of(self.metadata.format, "array")

    @property
    def can_stack_chunks(self) -> bool:
        """Whether the chunks have one shape and items of a fixed size, so that many can be handled as one array."""
        return self.layout.grid.is_regular and not self.metadata.dtype.hasobject

    def keys(self, objects: Table) -> list[str]:
        """The keys of rows of coordinates in `metadata.grid`."""
        return self.metadata.key_encoding.keys(self.prefix, objects)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayContext, tuple(getattr(self, each.name) for each in fields(self) if each.repr)


def out_of_memory(context: ArrayContext, error: MemoryError) -> MemoryError:
    """The host's error with the array's name. CuPy's keeps its class, which callers catch."""
    if type(error).__module__.partition(".")[0] not in ("builtins", "numpy"):
        return error
    shape = context.layout.grid.largest_shape
    chunk_bytes = math.prod(shape) * context.metadata.dtype.itemsize
    size = f"a chunk of shape {shape} takes {chunk_bytes:,} bytes, and is held whole"
    return OutOfMemoryError(f"{context.name}: there is too little memory; {size}. {error}".strip())
