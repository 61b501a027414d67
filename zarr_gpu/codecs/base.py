"""The base class of all codecs, and the descriptions of a chunk that pass between two of them.

A codec has a host form, `encode` and `decode`, which work on NumPy arrays. It may also have device forms, which it
builds from the parts in `device_decoding.py` and `device_encoding.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.batch import Size as Size
from zarr_gpu.codecs.device_decoding import PluginDecoder, StageDecoder
from zarr_gpu.codecs.device_encoding import StageEncoder
from zarr_gpu.codecs.partial import Access, StoredPart, Wanted
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, UnsupportedError
from zarr_gpu.importing import imported
from zarr_gpu.limits import MAX_VARIABLE_CHUNK_BYTES, KiB
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.tables import Bytes, Flags, Shape, Table, Values

Kind: TypeAlias = Literal["array", "serializer", "bytes"]
BYTE = np.dtype(np.uint8)
# Room for what other writers add to a stream: skippable frames, file names, padding.
SLACK_BYTES = 64 * KiB


class Rates(NamedTuple):
    """How fast a codec runs in one direction, in decoded bytes a second.

    `decode="auto"` and `encode="auto"` take their first guess from these, and correct it from the process's own
    timings. The built-in codecs give those of an H100 beside Xeon cores.

    Parameters
    ----------
    core : float
        On one host core.
    device : float
        On the device, with thousands of streams in flight.
    stream : float
        For one stream on the device. A wave waits for its slowest.
    longest_stream_bytes : float
        The device divides longer chunks into streams of this size.
    checksum : float
        For a checksum that the device must compute over a whole chunk in one go.
    """

    core: float
    device: float = math.inf
    stream: float = math.inf
    longest_stream_bytes: float = math.inf
    checksum: float = math.inf

    def divided_at(self, stream_bytes: int) -> "Rates":
        """Return the rates within a container that cuts chunks into streams.

        Parameters
        ----------
        stream_bytes : int
            The size of the container's streams.
        """
        return self._replace(longest_stream_bytes=min(stream_bytes, self.longest_stream_bytes))


# A filter or a checksum costs the host about a copy, and the device next to nothing.
COPY_RATES = Rates(core=5e9)


@dataclass(frozen=True)
class Form:
    """What the metadata says of a chunk at one point of a chain of codecs.

    Parameters
    ----------
    dtype : numpy.dtype
        The type of its items.
    shape : tuple of int or None
        None for bytes whose length depends on the values.
    bound : int
        The most bytes that an ordinary writer makes of it.
    """

    dtype: np.dtype[Any]
    shape: Shape | None
    bound: int

    @classmethod
    def array(cls, dtype: np.dtype[Any], shape: Shape) -> "Form":
        """Describe an array of known shape.

        Parameters
        ----------
        dtype : numpy.dtype
            The type of its items.
        shape : tuple of int
            Its shape.

        Returns
        -------
        Form
            A form whose `size` is known, unless the items vary in length.
        """
        return cls(dtype, shape, MAX_VARIABLE_CHUNK_BYTES if dtype.hasobject else math.prod(shape) * dtype.itemsize)

    @classmethod
    def stream(cls, bound: int) -> "Form":
        """Describe bytes whose length depends on the values.

        Parameters
        ----------
        bound : int
            The most bytes that an ordinary writer makes of them.

        Returns
        -------
        Form
            A form without a shape or a size.
        """
        return cls(BYTE, None, bound)

    @cached_property
    def size(self) -> int | None:
        """The length in bytes, or None if it depends on the values."""
        return None if self.shape is None or self.dtype.hasobject else self.bound

    @cached_property
    def limit(self) -> int:
        """The length in bytes past which a chunk is damaged."""
        if self.size is not None or self.bound >= MAX_VARIABLE_CHUNK_BYTES:
            return self.bound
        return 2 * self.bound + SLACK_BYTES

    @property
    def array_shape(self) -> Shape:
        """The shape. Raises `UnsupportedError` if there is none."""
        if self.shape is None:
            raise UnsupportedError("needs an array of known shape, and the codec before it gives none")
        return self.shape

    @property
    def count(self) -> int:
        """The number of items. Raises `UnsupportedError` if there is no shape."""
        return math.prod(self.array_shape)

    def check_size(self, size: int) -> None:
        """Check a decoded length. Call it on a length that a chunk declares, before memory is taken.

        Parameters
        ----------
        size : int
            The length in bytes.

        Raises
        ------
        CorruptChunkError
            If a chunk of this form cannot have that length.
        """
        if self.size is not None and size != self.size:
            raise CorruptChunkError(f"holds {size} bytes, expected {self.size}")
        if size > self.limit:
            raise CorruptChunkError(f"holds {size} bytes, past the limit of {self.limit}")

    def fits(self, sizes: Table) -> bool:
        """Tell whether chunks may be of this form.

        Parameters
        ----------
        sizes : numpy.ndarray
            The length of each in bytes.

        Returns
        -------
        bool
            True if all have this form's `size` or, where that is unknown, none is empty.
        """
        return bool(sizes.all() if self.size is None else (sizes == self.size).all())

    def conform(self, values: Values) -> Values:
        """Give an array this form's type and shape, without a copy where possible.

        Parameters
        ----------
        values : numpy.ndarray
            The contents of a chunk, of any type and shape.

        Returns
        -------
        numpy.ndarray
            The same contents.

        Raises
        ------
        CorruptChunkError
            If their size differs from this form's.
        """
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
    """What a codec is given to encode.

    Parameters
    ----------
    form : Form
        The form of the largest chunk.
    fill : numpy.ndarray
        The fill value, with no axes, as the array codecs before this one leave it.
    format : {2, 3, "n5"}
        The format of the array's metadata.
    serialized : bool
        Whether an array-to-bytes codec came before.
    later : sequence
        The names and configurations of the codecs after this one.
    padding : numpy.ndarray, optional
        What the earlier codecs' arithmetic makes of the array's fill value, if that is not `fill`.
    """

    form: Form
    fill: Values
    format: Literal[2, 3, "n5"]
    serialized: bool = False
    later: Sequence[CodecSpec] = ()
    padding: Values | None = None


class Codec(ABC):
    """The base class of all codecs. An instance is bound to its place in one array's chain, and threads share it.

    A subclass defines `encode` and `decode`, and `configure` if it has settings. zarr_gpu makes the instances.

    Parameters
    ----------
    name : str
        The codec's name, for messages.
    settings : Settings
        Its configuration in the metadata.
    source : Source
        What it is given to encode.

    Attributes
    ----------
    kind : {"bytes", "array", "serializer"}
        What it maps: bytes to bytes, array to array, or array to bytes.
    takes_objects : bool
        Whether it takes strings and other items of variable length.
    max_bytes : int or None
        The largest input that its format or its library can hold.
    is_itemwise : bool
        Whether each item is coded on its own, so that many chunks can pass as one.
    decodes_to_itself : bool
        Whether decoding leaves the bytes as they are, so that the device can skip it.
    is_checksum : bool
        Whether decoding only verifies a checksum and removes it.
    device : callable or None
        The device form of `decode`, as a method `device(encoded, sizes, decoded)` on CuPy matrices with a row for each
        chunk. Row `i` of `encoded` holds `sizes[i]` bytes and then zeros. It fills `decoded`, and returns None if every
        row is full, or else the bytes written to each. The arrays are valid only during the call.

    Examples
    --------
    >>> import zarr_gpu
    >>> from zarr_gpu.codecs import Codec, as_bytes, register_codec
    >>> class Invert(Codec):
    ...     def encode(self, values):
    ...         return ~as_bytes(values)
    ...
    ...     def decode(self, values, form, out):
    ...         return ~as_bytes(values)
    >>> register_codec("example.invert", Invert)
    >>> array = zarr_gpu.create_array(data=[1, 2, 3], compressors=[{"name": "example.invert"}])
    >>> array[:].tolist()
    [1, 2, 3]
    """

    kind: Kind = "bytes"
    takes_objects: ClassVar[bool] = False
    max_bytes: ClassVar[int | None] = None
    is_itemwise: ClassVar[bool] = False
    decodes_to_itself: bool = False
    is_checksum: ClassVar[bool] = False
    device: Any = None

    def __init__(self, name: str, settings: Settings, source: Source) -> None:
        self.name = name
        self.dtype = source.form.dtype
        self._has_known_sizes = source.form.size is not None
        self.configure(settings, source)
        self.configuration = settings.finish()

    def configure(self, settings: Settings, source: Source) -> None:  # noqa: B027
        """Read the configuration. A key that is not read here is an error.

        Parameters
        ----------
        settings : Settings
            The configuration in the metadata.
        source : Source
            What the codec is given to encode.

        Raises
        ------
        MetadataError, UnsupportedError
            If the configuration is invalid, or does not suit the source.
        """

    @abstractmethod
    def encode(self, values: Values) -> Values:
        """Encode one chunk.

        Parameters
        ----------
        values : numpy.ndarray
            The chunk, in the codec's input form. It must be left unchanged.

        Returns
        -------
        numpy.ndarray
            The encoded chunk.
        """

    @abstractmethod
    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        """Decode one chunk. Any exception is reported as a damaged chunk.

        Parameters
        ----------
        values : numpy.ndarray
            The encoded chunk.
        form : Form
            The form of the decoded chunk.
        out : numpy.ndarray or None
            `form.size` bytes, which may be filled and returned.

        Returns
        -------
        numpy.ndarray
            The chunk's contents. The chain checks their size, and gives them the type and shape of `form`.
        """

    def access(self, is_verified: bool) -> Access:
        """Say how much must be decoded to get at part of a chunk. Override it along with `decode_part`.

        Parameters
        ----------
        is_verified : bool
            Whether a checksum follows this codec in the chain.

        Returns
        -------
        Access
            `WHOLE`, `PREFIX` or `BLOCKS`. A codec that gives `BLOCKS` also defines `stored_parts`.
        """
        return Access.WHOLE

    def decode_part(self, values: Values, form: Form, out: Bytes, wanted: Wanted) -> Values:
        """Decode at least part of one chunk. A chunk that is cut short, or fails a checksum, must still raise.

        Parameters
        ----------
        values : numpy.ndarray
            The whole encoded chunk.
        form : Form
            The form of the decoded chunk.
        out : numpy.ndarray
            `form.size` bytes, which may be filled and returned.
        wanted : Wanted
            The ranges of the decoded bytes that will be looked at.

        Returns
        -------
        numpy.ndarray
            As for `decode`, with any bytes outside those ranges.
        """
        return self.decode(values, form, out)

    def stored_parts(self, head: Bytes, stored_bytes: int, form: Form, wanted: Wanted) -> list[StoredPart]:
        """Find the ranges of a stored chunk that hold the wanted bytes, so that the rest need not be fetched.

        Parameters
        ----------
        head : numpy.ndarray
            The first 4 KiB of the encoded chunk, or more.
        stored_bytes : int
            The size of the encoded chunk.
        form : Form
            The form of the decoded chunk.
        wanted : Wanted
            The ranges of the decoded bytes that will be looked at.

        Returns
        -------
        list of StoredPart
            Each with the function that decodes it.

        Raises
        ------
        CorruptChunkError
            If they cannot be told. The chunk is then fetched and decoded whole.
        """
        raise CorruptChunkError("has no blocks")

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        """Encode many small chunks. Override it if that can be done with less Python than a call of `encode` for each.

        Parameters
        ----------
        batch : ChunkBatch
            The chunks, back to back.
        form : Form
            The form of each.

        Returns
        -------
        ChunkBatch
            The encoded chunks, back to back.
        """
        if self.is_itemwise and form.size is not None:
            return ChunkBatch.split(self.encode(batch.buffer.view(form.dtype)), len(batch.sizes))
        return ChunkBatch.join(as_bytes(self.encode(form.conform(chunk))) for chunk in batch.chunks())

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        """Decode many small chunks. Override it if that can be done with less Python than a call of `decode` for each.

        Parameters
        ----------
        batch : ChunkBatch
            The encoded chunks.
        encoded : Form
            The form of each encoded chunk.
        form : Form
            The form of each decoded chunk.
        out : numpy.ndarray
            A row of `form.size` bytes, if that is known, for each chunk. It may be filled and returned.

        Returns
        -------
        ChunkBatch or None
            The decoded chunks. None, or any exception, leaves them to `decode`, which says what is wrong with which.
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
        """Give the exact encoded size, if the decoded size settles it.

        Parameters
        ----------
        decoded_bytes : int or numpy.ndarray
            The decoded size of one chunk, or of each of many.

        Returns
        -------
        int or numpy.ndarray or None
            None where it depends on the values.
        """
        return None

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        """Give the largest encoded size.

        Parameters
        ----------
        decoded_bytes : int or numpy.ndarray
            The decoded size of one chunk, or of each of many.

        Returns
        -------
        int or numpy.ndarray
            By default the exact size if there is one, and otherwise enough for the common compressors.
        """
        exact = self.encoded_bytes(decoded_bytes)
        # The worst of the common compressors, snappy, adds a sixth.
        return decoded_bytes + decoded_bytes // 6 + KiB if exact is None else exact

    def encoded_form(self, form: Form) -> Form:
        """Describe what `encode` returns. Override it for an array codec that changes the shape.

        Parameters
        ----------
        form : Form
            The form of the decoded chunk.

        Returns
        -------
        Form
            The form of the encoded chunk.
        """
        size = None if form.size is None else self.encoded_bytes(form.size)
        return Form.stream(self.encoded_bound(form.bound)) if size is None else Form.array(BYTE, (size,))

    def encoded_fill(self, fill: Values) -> Values:
        """Give the fill value that later codecs see.

        Parameters
        ----------
        fill : numpy.ndarray
            The fill value before this codec, with no axes.

        Returns
        -------
        numpy.ndarray
            By default the same.
        """
        return fill

    def encoded_padding(self, padding: Values) -> Values:
        """Give what becomes of the items that pad an edge chunk.

        Parameters
        ----------
        padding : numpy.ndarray
            Such an item before this codec, with no axes.

        Returns
        -------
        numpy.ndarray
            By default what `encoded_fill` makes of it.
        """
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
        """Tell, more quickly than by decoding them all, that values come back within the codec's precision.

        Parameters
        ----------
        values : numpy.ndarray
            The values that were encoded.

        Returns
        -------
        bool
            False if they have to be decoded and given to `check_round_trip`.
        """
        return False

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:  # noqa: B027
        """Compare values with what they decode to. It is called only if `is_checked`.

        Parameters
        ----------
        values : numpy.ndarray
            The values that were encoded.
        decoded : numpy.ndarray
            What `decode` made of the result.
        is_padding : numpy.ndarray or None
            For each item in C order, whether it lies outside the array. None if that is not known.

        Raises
        ------
        ValueError
            If they differ by more than the codec's precision.
        """

    def check_writable(self, form: Form) -> None:
        """Check that a new array's chunks can be written so that others can read them.

        Parameters
        ----------
        form : Form
            The form of the largest decoded chunk.

        Raises
        ------
        MetadataError, UnsupportedError
            If they cannot.
        """
        if self.max_bytes is not None and (form.size or 0) > self.max_bytes:
            raise UnsupportedError(f"holds at most {self.max_bytes} bytes, and a chunk has {form.size}")

    @property
    def description(self) -> str:
        """Its name, with whichever setting decides whether it has a device form."""
        return self.name

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        """Make the device form of `decode`. By default that runs `device`; a built-in codec launches kernels instead.

        Parameters
        ----------
        trusted : bool
            Whether the user vouches for the chunks, so that a decoder may be used that is unsafe on damaged ones.

        Returns
        -------
        StageDecoder or None
            None if only the host can decode.
        """
        if self.device is None:
            return None
        return PluginDecoder(self.device, self.encoded_bytes, self.encoded_bound, self._has_known_sizes)

    def device_encoder(self, form: Form) -> StageEncoder | None:
        """Make the device form of `encode`.

        Parameters
        ----------
        form : Form
            The form of the largest decoded chunk.

        Returns
        -------
        StageEncoder or None
            None, the default, if only the host can encode such chunks.
        """
        return None

    def decoding_rates(self) -> Rates:
        """Say how fast it decodes, for the choice between the host and the device.

        Returns
        -------
        Rates
            By default those of a copy.
        """
        return COPY_RATES

    def encoding_rates(self) -> Rates | None:
        """Say how fast it encodes, for the choice between the host and the device.

        Returns
        -------
        Rates or None
            By default those of a copy. None if the device encoder would compress less well than the configuration asks
            for, so that only `encode="device"` picks it.
        """
        return COPY_RATES


class ElementCodec(Codec):
    """The base class of array-to-array codecs that map each item of `dtype` to one of `encoded_dtype`.

    A subclass that changes the type sets `encoded_dtype` in `configure`.

    Parameters
    ----------
    name : str
        The codec's name, for messages.
    settings : Settings
        Its configuration in the metadata.
    source : Source
        What it is given to encode.
    """

    kind: Kind = "array"

    @cached_property
    def encoded_dtype(self) -> np.dtype[Any]:
        """The type of the encoded items. By default it is `dtype`, that of the decoded ones."""
        return self.dtype

    def encoded_bytes(self, decoded_bytes: Size) -> Size | None:
        """Give the encoded size, which follows from the two types.

        Parameters
        ----------
        decoded_bytes : int or numpy.ndarray
            The decoded size of one chunk, or of each of many.

        Returns
        -------
        int or numpy.ndarray or None
            None for items of variable length.
        """
        return None if self.dtype.hasobject else decoded_bytes // self.dtype.itemsize * self.encoded_dtype.itemsize

    def encoded_form(self, form: Form) -> Form:
        """Describe what `encode` returns.

        Parameters
        ----------
        form : Form
            The form of the decoded chunk.

        Returns
        -------
        Form
            The same shape, with `encoded_dtype`.
        """
        return Form.array(self.encoded_dtype, form.array_shape)


def first_lost(values: Values, decoded: Values, tolerance: Any, is_exempt: Flags | None) -> int | None:
    """Find where two flat arrays of one type first differ by more than the tolerance. NaN equals NaN."""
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
    """The absolute difference between numbers or times of one type, with no wrapping around."""
    if first.dtype.kind in "fc":
        return np.abs(first - second)
    if first.dtype.kind in "mM":
        first, second = first.astype(np.int64), second.astype(np.int64)
    return np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)


def as_bytes(values: Values) -> Bytes:
    """View an array as its bytes in C order. It is copied only if it is not contiguous.

    Parameters
    ----------
    values : numpy.ndarray
        An array whose items have a fixed size.

    Returns
    -------
    numpy.ndarray
        One axis of uint8.

    Raises
    ------
    TypeError
        For an array of objects.

    Examples
    --------
    >>> import numpy as np
    >>> from zarr_gpu.codecs import as_bytes
    >>> as_bytes(np.array([1, 256], "<u2")).tolist()
    [1, 0, 0, 1]
    """
    if values.ndim == 1 and values.dtype is BYTE and values.flags.c_contiguous:
        return values
    return values.ravel().view(BYTE)


def leave_in(target: Bytes, values: Values) -> None:
    """Copy the bytes of `values` to `target`, unless they were made there."""
    if not np.may_share_memory(values, target):
        target[:] = as_bytes(values)


def wrap(buffer: Any) -> Bytes:
    """View any buffer as an array of bytes."""
    return np.frombuffer(buffer, BYTE)


def join(*parts: Any) -> Bytes:
    """Concatenate buffers. Unlike `bytes.join`, it copies without the GIL."""
    return np.concatenate([wrap(part) for part in parts])


def require(package: str) -> Any:
    """Import a codec's library, or raise `UnsupportedError` with its name."""
    try:
        return imported(package)
    except ImportError as error:
        raise UnsupportedError(f"needs the package {package}; install it") from error
