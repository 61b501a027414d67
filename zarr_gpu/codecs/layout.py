"""An array's codecs, taken apart into levels of shards and the chain of the chunks inside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from zarr_gpu.codecs.base import Form, Source
from zarr_gpu.codecs.chain import MAX_CODECS, CodecChain, bind_chain
from zarr_gpu.codecs.registry import bind_codec, understood
from zarr_gpu.codecs.reorder import Transpose, permute, unpermute
from zarr_gpu.codecs.shard_index import ShardLevel
from zarr_gpu.codecs.sharding import Sharding
from zarr_gpu.errors import MetadataError
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.grid import ChunkGrid, VaryingAxis
from zarr_gpu.metadata.model import ArrayMetadata, CodecSpec
from zarr_gpu.tables import Shape


@dataclass(frozen=True, eq=False)
class Layout:
    """How an array's chunks are stored: in which shards, if any, and with which codecs."""

    name: str
    grids: tuple[ChunkGrid, ...]  # each over the whole array, outermost first; one more than `levels`
    levels: tuple[ShardLevel, ...]
    chain: CodecChain

    @cached_property
    def grid(self) -> ChunkGrid:
        """The grid of the innermost chunks that can be fetched alone."""
        return self.grids[-1]

    def check_writable(self) -> None:
        """Raise if a new array's chunks could not be written, or other tools would misread them."""
        with naming(self.name):
            self.chain.check_writable(self.grid.largest_shape)


def bind_layout(metadata: ArrayMetadata, name: str) -> Layout:
    """Bind the metadata's codecs. `name` is the array's, for messages."""
    grids, levels = [metadata.grid], []
    specs: Sequence[CodecSpec] = metadata.codecs
    axes = tuple(range(len(metadata.shape)))
    source = Source(Form.array(metadata.stored_dtype, metadata.grid.largest_shape), metadata.fill, metadata.format)
    with naming(name):
        while _is_addressable(specs := understood(specs)):
            for spec in specs[:-1]:
                transpose = bind_codec(spec, source)
                assert isinstance(transpose, Transpose)
                axes = permute(axes, transpose.order)
                source = replace(source, form=transpose.encoded_form(source.form))
            sharding = bind_codec(specs[-1], source)
            assert isinstance(sharding, Sharding)
            chunk_shape = unpermute(sharding.chunk_shape, axes)
            _check_divides(chunk_shape, grids[-1])
            grids.append(ChunkGrid.regular(chunk_shape))
            levels.append(replace(sharding.level, axes=axes))
            specs, source = sharding.specs, sharding.chunk_source
        return Layout(name, tuple(grids), tuple(levels), bind_chain(specs, source, axes))


def _is_addressable(specs: Sequence[CodecSpec]) -> bool:
    """Whether these codecs make a shard whose chunks can be fetched alone."""
    names = [spec.name for spec in specs]
    return len(names) <= MAX_CODECS and names == ["transpose"] * (len(names) - 1) + ["sharding_indexed"]


def _check_divides(chunk_shape: Shape, shards: ChunkGrid) -> None:
    for number, (length, axis) in enumerate(zip(chunk_shape, shards.axes, strict=True)):
        if isinstance(axis, VaryingAxis) and any(shard % length for shard, _ in axis.runs):
            raise MetadataError(f"chunks of length {length} do not divide every shard along axis {number}")
