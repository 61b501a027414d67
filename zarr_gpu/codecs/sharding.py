"""The `sharding_indexed` codec.

A layout takes it apart, so that the engine fetches single chunks. It runs as a codec, on whole shards, only
where other codecs stand around it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from zarr_gpu.codecs.base import Codec, Form, Source, as_bytes, join
from zarr_gpu.codecs.chain import CodecChain, bind_chain
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.codecs.shard_index import ABSENT, ShardLevel, check_entries
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.limits import MAX_SHARD_ENTRIES
from zarr_gpu.metadata.fields import naming
from zarr_gpu.tables import Bytes, Shape, Values


class Sharding(Codec):
    kind = "serializer"
    takes_objects = True

    def configure(self, settings: Settings, source: Source) -> None:
        rank = len(source.form.array_shape)
        self.chunk_shape = settings.integers("chunk_shape", rank)
        if min(self.chunk_shape, default=1) < 1:
            raise settings.invalid("chunk_shape", "positive lengths")
        self.specs = settings.codecs("codecs")
        self.chunk_source = replace(source, form=Form.array(self.dtype, self.chunk_shape))
        index_form = Form.array(np.dtype(np.uint64), (*self.counts(source.form.array_shape), 2))
        with naming("index_codecs"):
            index_source = Source(index_form, np.array(ABSENT).astype(np.uint64), 3)
            index_chain = bind_chain(settings.codecs("index_codecs"), index_source)
            if any(stage.encoded_bytes(index_form.bound) is None for stage in index_chain.stages):
                raise MetadataError("must give a fixed size")
        at_start = settings.choice("index_location", ("start", "end"), "end") == "start"
        self.level = ShardLevel(tuple(range(rank)), at_start, index_chain)
        # Absent chunks take this value, so chains that differ in it do not decode alike.
        settings.keep("fill", source.fill.item() if source.fill.dtype.hasobject else source.fill.tobytes())

    def counts(self, shape: Shape) -> Shape:
        """The chunks along each axis of a shard."""
        if any(length % inner for length, inner in zip(shape, self.chunk_shape, strict=True)):
            raise MetadataError(f"chunk_shape {self.chunk_shape} does not divide the shard's shape {shape}")
        counts = tuple(length // inner for length, inner in zip(shape, self.chunk_shape, strict=True))
        if math.prod(counts) > MAX_SHARD_ENTRIES:
            raise MetadataError(f"{math.prod(counts)} chunks in a shard are past the limit of {MAX_SHARD_ENTRIES}")
        return counts

    @cached_property
    def _chain(self) -> CodecChain:
        return bind_chain(self.specs, self.chunk_source)

    def encoded_form(self, form: Form) -> Form:
        entries = math.prod(self.counts(form.array_shape))
        chunks_bytes = form.bound if self.dtype.hasobject else entries * self._chain.forms(self.chunk_shape)[-1].bound
        return Form.stream(chunks_bytes + self.level.index_bytes(entries))

    @property
    def may_refuse_values(self) -> bool:
        return self._chain.may_refuse_values

    def check_writable(self, form: Form) -> None:
        self._chain.check_writable(self.chunk_shape)

    def _chunks(self, shard: Values) -> Iterator[Values]:
        """A view of each chunk, in the index's order."""
        for chunk in np.ndindex(self.counts(shard.shape)):
            box = [slice(at * n, (at + 1) * n) for at, n in zip(chunk, self.chunk_shape, strict=True)]
            yield shard[tuple(box) or ...]

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data, counts = as_bytes(values), self.counts(form.array_shape)
        index_bytes = self.level.index_bytes(math.prod(counts))
        if len(data) < index_bytes:
            raise CorruptChunkError(f"has {len(data)} bytes, fewer than the {index_bytes} of its index")
        table = self.level.decode_index(
            data[:index_bytes] if self.level.index_at_start else data[-index_bytes:], counts
        )
        check_entries(table, len(data), index_bytes, self.level.index_at_start)
        # Entries may share bytes, and strings take as much memory as each entry claims.
        if self.dtype.hasobject:
            form.check_size(int(table[:, 1].sum()))
        shard = np.empty(form.array_shape, self.dtype) if out is None else form.conform(out)
        for chunk, (offset, size) in zip(self._chunks(shard), table.tolist(), strict=True):
            if offset == ABSENT:
                chunk[...] = self.chunk_source.fill
            else:
                chunk[...] = self._chain.decode(data[offset : offset + size], self.chunk_shape)
        return shard

    def encode(self, values: Values) -> Values:
        counts = self.counts(values.shape)
        table = np.full((math.prod(counts), 2), ABSENT, np.int64)
        offset = self.level.index_bytes(len(table)) if self.level.index_at_start else 0
        empty = np.full(self.chunk_shape, self.chunk_source.fill, self.dtype)
        parts = []
        for entry, chunk in enumerate(self._chunks(values)):
            if self.dtype.hasobject or chunk.tobytes() != empty.tobytes():
                parts.append(self._chain.encode(chunk))
                table[entry] = offset, len(parts[-1])
                offset += len(parts[-1])
        index = self.level.encode_index(table, counts)
        return join(index, *parts) if self.level.index_at_start else join(*parts, index)
