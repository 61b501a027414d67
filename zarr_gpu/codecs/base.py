"""What a codec is, and what passes between two of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, UnsupportedError
from zarr_gpu.importing import imported
from zarr_gpu.limits import MAX_VARIABLE_CHUNK_BYTES, KiB
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.tables import Bytes, Flags, Shape, Table, Values

Size = TypeVar("Size", int, Table)
Kind: TypeAlias = Literal["array", "serializer", "bytes"]
BYTE = np.dtype(np.uint8)
# Room for what other writers add to a stream: skippable frames, file names, padding.
SLACK_BYTES = 64 * KiB


@dataclass(frozen=True)
class Form:
    """What the metadata says of a chunk at one point of a chain."""

    dtype: np.dtype[Any]
    shape: Shape | None  # None for bytes whose length depends on the values
    bound: int  # the most bytes that an ordinary writer makes of it

    @classmethod
    def array(cls, dtype: np.dtype[Any], shape: Shape) -> "Form":
        return cls(dtype, shape, MAX_VARIABLE_CHUNK_BYTES if dtype.hasobject else math.prod(shape) * dtype.itemsize)

    @classmethod
    def stream(cls, bound: int) -> "Form":
        return cls(BYTE, None, bound)

    @cached_property
    def size(self) -> int | None:
        """The length in bytes, where it is known."""
        return None if self.shape is None or self.dtype.hasobject else self.bound

    @cached_property
    def limit(self) -> int:
        """The length in bytes past which a chunk is damaged."""
        if self.size is not None or self.bound >= MAX_VARIABLE_CHUNK_BYTES:
            return self.bound
        return 2 * self.bound + SLACK_BYTES

    @property
    def array_shape(self) -> Shape:
        if self.shape is None:
            raise UnsupportedError("needs an array of known shape, and the codec before it gives none")
        return self.shape

    @property
    def count(self) -> int:
        return math.prod(self.array_shape)

    def check_size(self, size: int) -> None:
        """Refuses a decoded length. Call it on a declared length, before memory is taken."""
        if self.size is not None and size != self.size:
            raise CorruptChunkError(f"holds {size} bytes, expected {self.size}")
        if size > self.limit:
            raise CorruptChunkError(f"holds {size} bytes, past the limit of {self.limit}")

    def fits(self, sizes: Table) -> bool:
        return bool(sizes.all() if self.size is None else (sizes == self.size).all())

    def conform(self, values: Values) -> Values:
        """The same memory with this form's type and shape."""
        if self.size is not None:
            self.check_size(values.nbytes)
            if values.dtype != self.dtype:
                values = as_bytes(values).view(self.dtype)
        elif self.shape is None:
            return values
        elif values.size != self.count or not values.dtype.hasobject:
            raise CorruptChunkError(f"holds {values.size} items of {values.dtype}, expected {self.count} {self.dtype}")
        else:
            values = values.astype(self.dtype, copy=False)
        return values.reshape(self.array_shape)


@dataclass(frozen=True)
class Source:
    """What a codec is given to encode."""

    form: Form  # of the largest chunk
    fill: Values  # 0-d, as the array codecs before this one leave it
    format: Literal[2, 3, "n5"]
    serialized: bool = False  # whether an array-to-bytes codec came before
    later: Sequence[CodecSpec] = ()  # the codecs after this one
    padding: Values | None = None  # what the earlier codecs' arithmetic makes of the array's fill, if not `fill`


class Codec(ABC):
    """One codec, bound to its place in one array's chain. Threads share it.

    `configure` raises `MetadataError` or `UnsupportedError`. Any error in `decode` means a damaged chunk.
    """

    # What it maps: array to array, array to bytes, or bytes to bytes.
    kind: Kind = "bytes"
    # Whether it takes strings and other items of variable length.
    takes_objects: ClassVar[bool] = False
    # The largest input that its format or its library can hold.
    max_bytes: ClassVar[int | None] = None
    # Whether each item is coded on its own, so that many chunks can pass as one.
    is_itemwise: ClassVar[bool] = False
    # A plugin's device form.
    device: Any = None

    def __init__(self, name: str, settings: Settings, source: Source) -> None:
        self.name = name
        self.dtype = source.form.dtype
        self.configure(settings, source)
        self.configuration = settings.finish()

    def configure(self, settings: Settings, source: Source) -> None:  # noqa: B027
        """Reads every key of the configuration that the codec knows."""

    @abstractmethod
    def encode(self, values: Values) -> Values:
        """`values` has the codec's input form, and must be left unchanged."""

    @abstractmethod
    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        """The contents of an array of `form`; the chain checks their size and gives them its type and shape.

        `out`, if given, has `form.size` bytes, and may be filled and returned.
        """

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        """As `encode`, for chunks of `form` that lie back to back, as the results do."""
        if self.is_itemwise and form.size is not None:
            return ChunkBatch.split(self.encode(batch.buffer.view(form.dtype)), len(batch.sizes))
        return ChunkBatch.join(as_bytes(self.encode(form.conform(chunk))) for chunk in batch.chunks())

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        """As `decode`, for chunks of the form `encoded`. `out` has a row of `form.size` bytes, if any, for each.

        None or any error leaves them to `decode`, which then says what is wrong with which.
        """
        if form.size is None:
            return None
        if self.is_itemwise:
            whole = Form.array(form.dtype, (len(out) * form.count,))
            decoded = self.decode(batch.joined().view(encoded.dtype), whole, out.ravel())
            return ChunkBatch.split(decoded, len(out))
        for chunk, row in zip(batch.chunks(), out, strict=True):
            leave_in(row, form.conform(self.decode(encoded.conform(chunk), form, row)))
        return ChunkBatch.split(out, len(out))

    def encoded_bytes(self, decoded_bytes: Size) -> Size | None:
        """None where it depends on the values."""
        return None

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        exact = self.encoded_bytes(decoded_bytes)
        # The worst of the common compressors, snappy, adds a sixth.
        return decoded_bytes + decoded_bytes // 6 + KiB if exact is None else exact

    def encoded_form(self, form: Form) -> Form:
        size = None if form.size is None else self.encoded_bytes(form.size)
        return Form.stream(self.encoded_bound(form.bound)) if size is None else Form.array(BYTE, (size,))

    def encoded_fill(self, fill: Values) -> Values:
        """The fill value that later codecs see."""
        return fill

    def encoded_padding(self, padding: Values) -> Values:
        """What becomes of the items that pad an edge chunk."""
        return self.encoded_fill(padding)

    @property
    def may_refuse_values(self) -> bool:
        """Whether `encode` or `check_round_trip` raises for some values of its type."""
        return False

    @property
    def is_checked(self) -> bool:
        """Whether what it encodes is decoded again for `check_round_trip`, since it is not lossless by construction."""
        return False

    def surely_keeps(self, values: Values) -> bool:
        """True where something quicker than decoding them all shows that these values come back."""
        return False

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:  # noqa: B027
        """Raises ValueError unless `decoded` is `values`, within the codec's precision.

        `is_padding`, where it is known, has a flag for each item in C order that lies outside the array.
        """

    def check_writable(self, form: Form) -> None:
        """Raises if chunks of `form` cannot be written so that others can read them."""
        if self.max_bytes is not None and (form.size or 0) > self.max_bytes:
            raise UnsupportedError(f"holds at most {self.max_bytes} bytes, and a chunk has {form.size}")


class ElementCodec(Codec):
    """An array-to-array codec that maps each item of `dtype` to one of `encoded_dtype`."""

    kind: Kind = "array"

    @cached_property
    def encoded_dtype(self) -> np.dtype[Any]:
        return self.dtype

    def encoded_bytes(self, decoded_bytes: Size) -> Size | None:
        return None if self.dtype.hasobject else decoded_bytes // self.dtype.itemsize * self.encoded_dtype.itemsize

    def encoded_form(self, form: Form) -> Form:
        return Form.array(self.encoded_dtype, form.array_shape)


def first_lost(values: Values, decoded: Values, tolerance: Any, is_exempt: Flags | None) -> int | None:
    """Of two flat arrays of one type: where they first differ by more than the tolerance. NaN equals NaN."""
    with np.errstate(all="ignore"):
        suspects = np.flatnonzero(values != decoded)
        if is_exempt is not None:
            suspects = suspects[~is_exempt[suspects]]
        given, got = values[suspects], decoded[suspects]
        is_kept = (given != given) & (got != got)
        if values.dtype.kind in "iufcmM":
            limit = tolerance[suspects] if np.ndim(tolerance) else tolerance
            is_kept |= (distance(given, got) <= limit) & np.isfinite(given) & np.isfinite(got)
    return None if is_kept.all() else int(suspects[is_kept.argmin()])


def distance(first: Values, second: Values) -> Values:
    """Between numbers or times of one type, with no wrapping around."""
    if first.dtype.kind in "fc":
        return np.abs(first - second)
    if first.dtype.kind in "mM":
        first, second = first.astype(np.int64), second.astype(np.int64)
    return np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)


def as_bytes(values: Values) -> Bytes:
    """The bytes of an array in C order. NumPy refuses to show those of objects."""
    if values.ndim == 1 and values.dtype is BYTE and values.flags.c_contiguous:
        return values
    return values.ravel().view(BYTE)


def leave_in(target: Bytes, values: Values) -> None:
    """Copies the bytes of `values`, unless they were made in `target`."""
    if not np.may_share_memory(values, target):
        target[:] = as_bytes(values)


def wrap(buffer: Any) -> Bytes:
    return np.frombuffer(buffer, BYTE)


def join(*parts: Any) -> Bytes:
    """Unlike `bytes.join`, copies without the GIL."""
    return np.concatenate([wrap(part) for part in parts])


def require(package: str) -> Any:
    try:
        return imported(package)
    except ImportError as error:
        raise UnsupportedError(f"needs the package {package}; install it") from error
