"""The chunks and shards that a user asks for, or leaves to us."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.new.items import DEFAULT
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import invalid
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.grid_json import parse_grid
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.tables import Shape

# A GPU wants thousands of chunks to decode at once, and a crop wastes less of a small one.
CHUNK_BYTES = 256 * KiB
# Few files to open, yet cheap enough to rewrite for a partial write. Smaller arrays get no shards.
SHARD_BYTES = 64 * MiB
# Taken as the size of a string, which has none.
_VARIABLE_ITEM_BYTES = 64
# Taken as the length of an empty axis, which is there to be appended to.
_GROWING_LENGTH = 1 << 20


@dataclass(frozen=True)
class Grids:
    stored: ChunkGrid
    inner: Shape | None = None  # the chunks in a shard
    index_location: str = "end"


def as_lengths(value: Any, name: str) -> Shape:
    if isinstance(value, Mapping | Set):  # their keys would pass for lengths
        raise TypeError(f"{name} must be an integer or a sequence of integers, not the {type(value).__name__} {value}")
    try:
        return tuple(map(operator.index, value)) if isinstance(value, Iterable) else (operator.index(value),)
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, not {value!r}") from None


def _is_auto(value: Any) -> bool:
    return value is None or value is True or (isinstance(value, str) and value == "auto")


def choose_grids(
    shape: Shape, dtype: DType, chunks: Any, shards: Any, may_shard: bool, shard_bytes: int = SHARD_BYTES
) -> Grids:
    item_bytes = _VARIABLE_ITEM_BYTES if dtype.hasobject else dtype.itemsize
    location = "end"
    if isinstance(shards, Mapping):
        shards, location = shards.get("shape"), shards.get("index_location") or location
    if shards is DEFAULT:
        is_large = math.prod(shape) * item_bytes > shard_bytes
        shards = "auto" if may_shard and is_large and _is_auto(chunks) else None
    extents = tuple(size or _GROWING_LENGTH for size in shape)
    outer = None if shards is None or _is_auto(shards) else _given_grid(shards, shape, "shards")
    if not _is_auto(chunks):
        inner = _given_grid(chunks, shape, "chunks")
    elif outer is None:
        inner = _grown((1,) * len(shape), CHUNK_BYTES // item_bytes, lambda axis, n: min(2 * n, extents[axis]))
    else:
        inner = _dividing(outer, CHUNK_BYTES // item_bytes)
    if shards is None:
        return Grids(inner)
    if not inner.is_regular:
        raise MetadataError("chunks inside shards must all have one shape; the shards themselves may vary")
    if outer is None:
        whole = [-(-size // length) * length for size, length in zip(extents, inner.largest_shape, strict=True)]
        outer = _grown(inner.largest_shape, shard_bytes // item_bytes, lambda axis, n: min(2 * n, whole[axis]))
    return Grids(outer, inner.largest_shape, location)


def _given_grid(value: Any, shape: Shape, name: str) -> ChunkGrid:
    """For each axis a length, -1 or None for all of it, or a list of lengths."""
    given = to_json(-1 if value is False else value, name)
    axes = given if isinstance(given, list) else [given] * len(shape)
    if isinstance(given, str) or len(axes) != len(shape):
        raise invalid(name, f'"auto", a length, or one entry for each of the {len(shape)} axes', value)
    axes = [
        max(size, 1) if axis in (-1, None) or axis == size == 0 else axis
        for axis, size in zip(axes, shape, strict=True)
    ]
    try:
        return parse_grid({"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": axes}}, shape)
    except MetadataError as error:
        raise MetadataError(str(error).replace("chunk_grid.chunk_shapes", name)) from None


def _grown(start: Shape, most_items: int, longer: Callable[[int, int], int]) -> ChunkGrid:
    """Lengthens the axes in turn, fastest first, for as long as the result stays within `most_items`."""
    lengths, previous = list(start), None
    while lengths != previous:
        previous = list(lengths)
        for axis in reversed(range(len(lengths))):
            length = longer(axis, lengths[axis])
            if math.prod(lengths) // lengths[axis] * length <= most_items:
                lengths[axis] = length
    return ChunkGrid.regular(tuple(lengths))


def _dividing(shards: ChunkGrid, most_items: int) -> ChunkGrid:
    common = [math.gcd(*(length for length, _ in getattr(axis, "runs", ())), axis.longest) for axis in shards.axes]

    def next_divisor(axis: int, length: int) -> int:
        longer = range(length + 1, min(common[axis], most_items) + 1)
        return next((divisor for divisor in longer if common[axis] % divisor == 0), length)

    return _grown((1,) * len(common), most_items, next_divisor)
