"""What the engine knows of an array."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from zarr_gpu.codecs.layout import Layout, bind_layout
from zarr_gpu.engine.cache import ChunkCache
from zarr_gpu.engine.deletions import LastCheck
from zarr_gpu.errors import OutOfMemoryError
from zarr_gpu.metadata.model import ArrayMetadata
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.options import Options
from zarr_gpu.stores.base import Store
from zarr_gpu.tables import Table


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
