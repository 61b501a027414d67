"""A list of codecs, bound to one array: it turns chunks into stored bytes and back.

`bind_chain` makes a `CodecChain` from the metadata. The chain runs its codecs on the host, and joins their device forms
and their rates for the engine.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from zarr_gpu.codecs.base import Codec, ElementCodec, Form, Rates, Source, as_bytes, leave_in
from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.device_decoding import DeviceDecoder
from zarr_gpu.codecs.device_encoding import DeviceEncoder
from zarr_gpu.codecs.partial import Access, StoredPart, Wanted, copied_parts
from zarr_gpu.codecs.raw import Raw
from zarr_gpu.codecs.registry import bind_codec, understood
from zarr_gpu.codecs.reorder import Transpose, permute, unpermute
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_CHUNK_BYTES
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.tables import Bytes, Flags, Shape, Table, Values

# Real chains have up to five codecs.
MAX_CODECS = 64
# A rectilinear grid may have any number of chunk shapes.
CACHED_SHAPES = 1024


class CodecChain:
    """The codecs of an array's innermost chunks. Threads may share it.

    Leading transposes and a plain `bytes` codec cost nothing, so they are folded away: `axes` lists the array's axes
    from slowest to fastest in a decoded chunk, whose type is `stored_dtype`. `stages` are the codecs that remain, in
    encoding order. The shapes and chunks that the methods take and return are in the array's own axes.
    """

    def __init__(self, axes: Shape, stored_dtype: np.dtype[Any], stages: Sequence[Codec]) -> None:
        self.axes = axes
        self.stored_dtype = stored_dtype
        self.stages = tuple(stages)
        self._to_array_axes = unpermute(tuple(range(len(axes))), axes)
        # The stage whose decoding makes the chunk's bytes, since those before it leave them as they are.
        self._final = next((at for at, stage in enumerate(stages) if not stage.decodes_to_itself), len(stages))
        self._device_decoders: dict[bool, DeviceDecoder | None] = {}

    @cached_property
    def forms(self) -> Callable[[Shape], tuple[Form, ...]]:
        """For a chunk shape: the input of each stage, then the stored form."""
        return lru_cache(CACHED_SHAPES)(self._find_forms)

    @cached_property
    def signature(self) -> Hashable:
        """A value that is equal for chains that decode alike."""
        return self.axes, self.stored_dtype, tuple((type(s), s.name, repr(s.configuration)) for s in self.stages)

    @property
    def may_refuse_values(self) -> bool:
        return any(stage.may_refuse_values for stage in self.stages)

    @cached_property
    def is_checked(self) -> bool:
        return any(stage.is_checked for stage in self.stages)

    def _find_forms(self, shape: Shape) -> tuple[Form, ...]:
        forms = [_checked(Form.array(self.stored_dtype, permute(shape, self.axes)))]
        for stage in self.stages:
            forms.append(_form_after(stage, forms[-1]))
        return tuple(forms)

    def stored_limit(self, shape: Shape) -> int:
        """The size in bytes past which a stored chunk of this shape is damaged."""
        return self.forms(shape)[-1].limit

    def check_writable(self, shape: Shape) -> None:
        """Raise if chunks of this shape cannot be written so that others can read them."""
        for stage, form in zip(self.stages, self.forms(shape), strict=False):
            with naming(f"codec {stage.name!r}"):
                stage.check_writable(form)

    @cached_property
    def access(self) -> Access:
        """How much must be decoded to get at part of a chunk."""
        if self.stored_dtype.hasobject or not all(stage.is_checksum for stage in self.stages[self._final + 1 :]):
            return Access.WHOLE
        return self.stages[self._final].access(self._is_verified) if self.stages[self._final :] else Access.BYTES

    @property
    def _is_verified(self) -> bool:
        return len(self.stages) > self._final + 1

    @cached_property
    def has_stored_parts(self) -> bool:
        """Whether part of a chunk decodes from part of its stored bytes. A checksum needs them all."""
        return self.access in (Access.BLOCKS, Access.BYTES) and not self._is_verified

    def stored_parts(self, head: Bytes, stored_bytes: int, shape: Shape, wanted: Wanted) -> list[StoredPart]:
        """Find the stored ranges of the wanted bytes, given `has_stored_parts`. `head` is only for blocks."""
        if self.access is Access.BYTES:
            return copied_parts(wanted)
        return self.stages[self._final].stored_parts(head, stored_bytes, self.forms(shape)[self._final], wanted)

    def as_chunk(self, decoded: Bytes, shape: Shape) -> Values:
        """View a chunk's decoded bytes as its items."""
        return self.forms(shape)[0].conform(decoded).transpose(self._to_array_axes)

    def decode(self, data: Bytes, shape: Shape, scratch: Bytes | None = None, wanted: Wanted | None = None) -> Values:
        """Decode one chunk. The result may be a view of `data`, or of `scratch`, which has exactly the decoded size.

        With `wanted` and `scratch`, the items outside its spans may hold anything.
        """
        return self._decode(data, shape, scratch, wanted).transpose(self._to_array_axes)

    def decode_into(self, data: Bytes, shape: Shape, target: Bytes, wanted: Wanted | None = None) -> None:
        """Decode one chunk, or the wanted part of it, into the bytes of `target`, which has exactly its size."""
        leave_in(target, self._decode(data, shape, target, wanted))

    def decode_many(self, buffer: Bytes, offsets: Table, sizes: Table, shape: Shape, scratch: Bytes) -> Values:
        """Decode chunks of one shape and a type of fixed size, and return them along a new first axis.

        `scratch` is contiguous, with a row of exactly the decoded size for each. The result may be a view of it or
        of `buffer`.
        """
        batch, forms, rows = ChunkBatch(buffer, offsets, sizes), self.forms(shape), None
        with suppress(Exception):  # it is raised again below, for the chunk that caused it
            rows = self._decode_together(batch, forms, scratch)
        if rows is None:
            rows = scratch
            for data, row in zip(batch.chunks(), rows, strict=True):
                self.decode_into(data, shape, row)
        return self.stacked(rows.view(self.stored_dtype), shape)

    def stacked(self, flat: Values, shape: Shape) -> Values:
        """View as chunks a matrix that has a row for each, with its items in the order in which they decode."""
        chunks = flat.reshape(len(flat), *permute(shape, self.axes))
        return chunks.transpose(0, *(axis + 1 for axis in self._to_array_axes))

    def in_memory_axes(self, chunks: Values) -> Values:
        """View chunks that lie along a first axis with each one's axes from slowest to fastest."""
        return chunks.transpose(0, *(axis + 1 for axis in self.axes))

    def _decode_together(self, batch: ChunkBatch | None, forms: Sequence[Form], out: Bytes) -> Bytes | None:
        position = len(self.stages)
        while batch is not None and forms[position].fits(batch.sizes):
            if not position:
                return batch.rows()
            position -= 1
            encoded, form = forms[position + 1], forms[position]
            rows = np.empty((len(out), form.size or 0), np.uint8) if position else out
            batch = self.stages[position].decode_many(batch, encoded, form, rows)
        return None

    def _decode(self, data: Bytes, shape: Shape, out: Bytes | None, wanted: Wanted | None) -> Values:
        forms = self.forms(shape)
        if not len(data):
            raise CorruptChunkError("is empty")
        values = forms[-1].conform(data)
        out = None if forms[0].size is None else out
        position = len(self.stages)
        try:
            while position:
                position -= 1
                stage, form, room = self.stages[position], forms[position], out if position == self._final else None
                if room is None or wanted is None or self.access is Access.WHOLE:
                    values = form.conform(stage.decode(values, form, room))
                else:
                    part = wanted._replace(is_verified=True) if self._is_verified else wanted
                    values = form.conform(stage.decode_part(values, form, room, part))
        except (MemoryError, UnsupportedError):
            raise
        except CorruptChunkError as error:
            name = self.stages[position].name
            raise CorruptChunkError(f"{name} {error}") from error.__cause__
        except Exception as error:  # each library has its own classes
            raise CorruptChunkError(f"{self.stages[position].name} failed: {error}") from error
        return values

    def encode(self, chunk: Values, inside: Table | None = None, checks: bool = True) -> Bytes:
        """Encode one chunk. The result may be a view of `chunk`.

        `inside` has one row: the chunk's extent within the array. `checks=False` skips the round trips of lossy
        codecs, for values that the caller has tried already.
        """
        forms, checks = self.forms(chunk.shape), checks and self.is_checked
        values = self._as_stored(chunk.transpose(self.axes))
        is_padding = self._padding(chunk.shape, inside) if checks else None
        for stage, (given, form) in zip(self.stages, pairwise(forms), strict=True):
            encoded = stage.encode(values)
            if form.shape is None:
                _check_growth(stage, encoded.nbytes, form)
            else:
                encoded = form.conform(encoded)
            if checks:
                check_round_trip(stage, values, encoded, given, is_padding)
                is_padding = is_padding if _keeps_places(stage, given, form) else None
            values = encoded
        return as_bytes(values)

    def encode_many(self, chunks: Values, inside: Table | None = None, checks: bool = True) -> tuple[Bytes, Table]:
        """Encode chunks of a type of fixed size along a first axis. Returns their bytes back to back, and the sizes.

        The bytes may be a view of `chunks`. The other arguments are as for `encode`.
        """
        forms, checks = self.forms(chunks.shape[1:]), checks and self.is_checked
        if checks and not all(stage.is_itemwise for stage in self.stages if stage.is_checked):
            extents = [None] * len(chunks) if inside is None else inside[:, None]
            batch = ChunkBatch.join(self.encode(chunks[at, ...], extent) for at, extent in enumerate(extents))
            return batch.buffer, batch.sizes
        batch = ChunkBatch.split(self._as_stored(self.in_memory_axes(chunks)), len(chunks))
        is_padding = self._padding(chunks.shape[1:], inside) if checks else None
        for stage, (form, encoded) in zip(self.stages, pairwise(forms), strict=True):
            given, batch = batch, stage.encode_many(batch, form)
            _check_growth(stage, int(batch.sizes.max()), encoded)
            if encoded.size is not None:
                encoded.check_size(int(batch.sizes.min()))
            if checks and stage.is_checked:
                values = given.joined().view(form.dtype)
                whole = Form.array(form.dtype, values.shape)
                check_round_trip(stage, values, batch.joined().view(encoded.dtype), whole, is_padding)
            is_padding = is_padding if _keeps_places(stage, form, encoded) else None
        return batch.buffer, batch.sizes

    def device_decoder(self, trusted: bool = False) -> DeviceDecoder | None:
        """Join the stages' device decoders. None if a stage has none. `trusted` is as for `Codec.device_decoder`."""
        if trusted not in self._device_decoders:
            needed = [stage for stage in self.stages if not stage.decodes_to_itself]
            found = [(decoder, stage.encoded_bound) for stage in needed if (decoder := stage.device_decoder(trusted))]
            self._device_decoders[trusted] = DeviceDecoder(found) if len(found) == len(needed) else None
        return self._device_decoders[trusted]

    @property
    def host_only_stages(self) -> list[Codec]:
        """The stages that keep it from decoding on the device."""
        return [stage for stage in self.stages if not (stage.decodes_to_itself or stage.device_decoder(False))]

    def device_encoder(self, largest_shape: Shape) -> DeviceEncoder | None:
        """Join the stages' device encoders. None if a stage has none, or none for chunks this large."""
        forms, encoders = self.forms(largest_shape), []
        for stage, form in zip(self.stages, forms, strict=False):
            is_possible = not form.dtype.hasobject and form.bound <= (stage.max_bytes or form.bound)
            if not is_possible or (encoder := stage.device_encoder(form)) is None:
                return None
            encoders.append(encoder)
        return DeviceEncoder(encoders, [form.bound for form in forms])

    @cached_property
    def decoding_rates(self) -> list[Rates]:
        """Each stage's rates, for the choice of a route."""
        return [stage.decoding_rates() for stage in self.stages]

    @cached_property
    def encoding_rates(self) -> list[Rates] | None:
        """Each stage's rates. None if the device would compress less well than a stage asks for."""
        found = [rates for stage in self.stages if (rates := stage.encoding_rates())]
        return found if len(found) == len(self.stages) else None

    def _padding(self, shape: Shape, inside: Table | None) -> Flags | None:
        """Flag the items that lie outside the array, in stored order, for chunks with these extents within it."""
        if inside is None:
            return None
        is_padding = self.stacked(flat := np.zeros((len(inside), math.prod(shape)), bool), shape)
        for at, axis in np.argwhere(inside < np.array(shape, np.int64)).tolist():
            is_padding[at].swapaxes(0, axis)[inside[at, axis] :] = True
        return flat.ravel()

    def _as_stored(self, values: Values) -> Values:
        values = values.astype(self.stored_dtype, order="C", copy=False)
        # NumPy takes any byte but 0 for true, and Pillow's masks hold 255. Zarr allows only 1.
        if values.dtype.kind == "b" and values.view(np.uint8).max() > 1:
            return values.view(np.uint8).astype(bool)
        return values


def check_round_trip(stage: Codec, values: Values, encoded: Values, form: Form, is_padding: Flags | None) -> None:
    """Decode what a lossy codec has just encoded, and raise `ValueError` if the values do not come back."""
    if stage.is_checked and not stage.surely_keeps(values):
        try:
            decoded = stage.decode(encoded, form, None)
            form.conform(decoded)
        except MemoryError:
            raise
        except Exception as error:  # each library has its own classes
            raise ValueError(f"{stage.name} cannot store these values, as it fails to decode them: {error}") from error
        stage.check_round_trip(values, decoded, is_padding)


def _keeps_places(stage: Codec, form: Form, encoded: Form) -> bool:
    return isinstance(stage, ElementCodec) and form.shape is not None and form.shape == encoded.shape


def _check_growth(stage: Codec, size: int, form: Form) -> None:
    if size > form.limit:
        raise ValueError(f"{stage.name} makes {size} bytes of a chunk, past the limit of {form.limit}")


def bind_chain(specs: Sequence[CodecSpec], source: Source, axes: Shape | None = None) -> CodecChain:
    """Bind a list of codecs to their input. `source` is in the order `axes`, which earlier transposes have left."""
    if len(specs) > MAX_CODECS:
        raise MetadataError(f"{len(specs)} codecs are past the limit of {MAX_CODECS}")
    axes = tuple(range(len(source.form.array_shape))) if axes is None else axes
    stored_dtype = _checked(source.form).dtype
    stages: list[Codec] = []
    specs = understood(specs)
    if source.format == 2 and Raw.has_unused_bits(stored_dtype):
        specs = [CodecSpec("bytes"), *specs]
    for position, spec in enumerate(specs):
        codec = bind_codec(spec, replace(source, later=specs[position + 1 :]))
        if source.format == 3:
            _check_place(codec, source, spec)
        if isinstance(codec, Transpose) and not stages:
            axes = permute(axes, codec.order)
        elif isinstance(codec, Raw) and codec.is_cast and not stages:
            stored_dtype = codec.encoded_dtype
        elif not (isinstance(codec, Raw) and codec.is_cast and codec.encoded_dtype == codec.dtype):
            stages.append(codec)
        source = source_after(codec, source)
    if source.form.dtype.hasobject:
        raise MetadataError("items of variable length need a codec that turns them into bytes, such as vlen-utf8")
    if source.format == 3 and not source.serialized:
        raise MetadataError("codecs has no array-to-bytes codec, such as bytes")
    return CodecChain(axes, stored_dtype, stages)


def source_after(codec: Codec, source: Source) -> Source:
    """What the next codec is given to encode."""
    with naming(f"codec {codec.name!r}"):
        fill = codec.encoded_fill(source.fill)
    padding = None
    if source.padding is not None or codec.kind == "array":
        with suppress(Exception):  # reading does not depend on it, and a write says what is wrong
            padding = codec.encoded_padding(source.fill if source.padding is None else source.padding)
    serialized = source.serialized or codec.kind == "serializer"
    return Source(_form_after(codec, source.form), fill, source.format, serialized, source.later, padding)


def _check_place(codec: Codec, source: Source, spec: CodecSpec) -> None:
    if (codec.kind == "bytes") != source.serialized:
        place = "after" if source.serialized else "before"
        raise MetadataError(f"codec {spec.name!r} cannot come {place} the array-to-bytes codec")


def _form_after(codec: Codec, form: Form) -> Form:
    with naming(f"codec {codec.name!r}"):
        return _checked(codec.encoded_form(form))


def _checked(form: Form) -> Form:
    size = 0 if form.shape is None else form.count * form.dtype.itemsize
    if size > MAX_CHUNK_BYTES:
        raise MetadataError(f"a chunk of {size} bytes is past the limit of {MAX_CHUNK_BYTES}")
    return form
