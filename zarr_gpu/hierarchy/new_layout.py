"""Turns the keywords of `create_array` into a data type, a fill value, chunks, shards and codecs.

In either format, a codec may be given as a name, a v2 or v3 dict, or an object of numcodecs or zarr-python.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from zarr_gpu.codecs.registry import find_codec, find_zarr_python_codec
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.metadata.departures import nonstandard_settings
from zarr_gpu.metadata.dtypes import OBJECT, STRING, DType, kind_of, native, numpy_dtype, parse_v3_dtype
from zarr_gpu.metadata.fields import Document, as_extension, as_list, invalid, to_json
from zarr_gpu.metadata.fill import boxed, parse_fill, write_fill
from zarr_gpu.metadata.grid import ChunkGrid, parse_grid
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.tables import Shape, Values
from zarr_gpu.zarr_compat import open_settings

# A GPU wants thousands of chunks to decode at once, and a crop wastes less of a small one.
CHUNK_BYTES = 256 * KiB
# Few files to open, yet cheap enough to rewrite for a partial write. Smaller arrays get no shards.
SHARD_BYTES = 64 * MiB
# Taken as the size of a string, which has none.
_VARIABLE_ITEM_BYTES = 64
# Taken as the length of an empty axis, which is there to be appended to.
_GROWING_LENGTH = 1 << 20

_PREFIX = "numcodecs."
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
# The settings that a codec gets where the user leaves them out.
_DEFAULTS: dict[str, Document] = {
    "zstd": {"level": 0, "checksum": False},
    "gzip": {"level": 5},
    "blosc": {"cname": "zstd", "clevel": 5, "blocksize": 0},
    "bytes": {"endian": "little"},
    "sharding_indexed": {"codecs": ["bytes"], "index_codecs": ["bytes", "crc32c"], "index_location": "end"},
}
# numcodecs writes these as v3 does under the bare name.
_SAME_IN_V3 = {"zstd", "gzip", "blosc", "crc32c", "vlen-utf8", "vlen-bytes"}
# v3 has its own codecs of these names.
_DIFFERENT_IN_V3 = {"bitround", "packbits"}
_OBJECT_CODECS = {"vlen-utf8", "vlen-bytes", "vlen-array", "json2", "msgpack2"}


class Default(Enum):
    """The default of keywords for which None means something else."""

    DEFAULT = "default"

    def __repr__(self) -> str:
        return "DEFAULT"


DEFAULT = Default.DEFAULT


def as_dtype(dtype: Any) -> DType:
    """Return the data type for a spelling of NumPy's or Zarr v3's, or a type object of zarr-python or PyTorch."""
    if hasattr(dtype, "to_native_dtype"):
        dtype = dtype.to_native_dtype()
    if isinstance(dtype, str) or (isinstance(dtype, dict) and "name" in dtype):
        try:
            return parse_v3_dtype(dtype)
        except UnsupportedError:
            if isinstance(dtype, dict):
                raise
    result = numpy_dtype(dtype)
    if result.shape:
        raise UnsupportedError(f"the data type {result} has a shape of its own; add that to the array's shape")
    if result.kind == "T" or (result.kind == "U" and not result.itemsize):
        return STRING
    return OBJECT if result.kind == "S" and not result.itemsize else result


def fill_document(value: Any, dtype: DType, zarr_format: int, holds_bytes: bool) -> Any:
    """Return the JSON of the fill value. `holds_bytes` tells byte strings from other objects."""
    if value is None and zarr_format == 2:
        return None
    if dtype == OBJECT and not holds_bytes:
        return None if value is DEFAULT else to_json(value, "fill_value")
    if value is None or value is DEFAULT:
        value = "NaT" if dtype.kind in "Mm" else None
    try:
        fill = _as_fill(value, native(dtype))
    except MetadataError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise MetadataError(f"fill_value {value!r} is no value of {dtype}: {error}") from None
    return write_fill(fill.astype(dtype) if zarr_format == 2 else fill, zarr_format)


def _as_fill(value: Any, dtype: DType) -> Values:
    """Convert a fill value to the type. Raise if that would change it by more than rounding."""
    kind = kind_of(dtype)
    if getattr(value, "shape", None) == ():
        if isinstance(value, np.generic | np.ndarray) and (value.dtype == dtype or kind in "Mm") and kind != "O":
            return np.asarray(value).astype(dtype)
        value = value.item()
    if isinstance(value, bytes) or (isinstance(value, str) and kind in "SO"):
        data = value if isinstance(value, bytes) else value.encode()
        if kind not in "SVO":
            raise invalid("fill_value", f"a value of {dtype}", value)
        return boxed(data) if kind == "O" else parse_fill(list(data), dtype)
    if kind in "Mm" and not isinstance(value, numbers.Real):
        return np.array(value, dtype).reshape(())
    if dtype.names and isinstance(value, tuple):
        return np.array(value, dtype)
    if isinstance(value, complex):
        value = [value.real, value.imag]
    fill = parse_fill(value, dtype)
    if kind == "f" and isinstance(value, numbers.Real) and math.isfinite(value) and not math.isfinite(fill):
        raise invalid("fill_value", f"within the range of {dtype}", value)
    return fill


@dataclass(frozen=True)
class Grids:
    """The grid of the stored objects, and for a sharded array the shape of the chunks within them."""

    stored: ChunkGrid
    inner: Shape | None = None
    index_location: str = "end"


def as_lengths(value: Any, name: str) -> Shape:
    """Return the argument `name`, an integer or a sequence of them, as a tuple."""
    if isinstance(value, Mapping | Set):  # their keys would pass for lengths
        raise TypeError(f"{name} must be an integer or a sequence of integers, not the {type(value).__name__} {value}")
    try:
        return tuple(map(operator.index, value)) if isinstance(value, Iterable) else (operator.index(value),)
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, not {value!r}") from None


def _is_auto_grid(value: Any) -> bool:
    return value is None or value is True or (isinstance(value, str) and value == "auto")


def choose_grids(
    shape: Shape, dtype: DType, chunks: Any, shards: Any, may_shard: bool, shard_bytes: int = SHARD_BYTES
) -> Grids:
    """Resolve the `chunks` and `shards` keywords, choosing whichever is automatic."""
    item_bytes = _VARIABLE_ITEM_BYTES if dtype.hasobject else dtype.itemsize
    location = "end"
    if isinstance(shards, Mapping):
        shards, location = shards.get("shape"), shards.get("index_location") or location
    if shards is DEFAULT:
        is_large = math.prod(shape) * item_bytes > shard_bytes
        shards = "auto" if may_shard and is_large and _is_auto_grid(chunks) else None
    extents = tuple(size or _GROWING_LENGTH for size in shape)
    outer = None if shards is None or _is_auto_grid(shards) else _given_grid(shards, shape, "shards")
    if not _is_auto_grid(chunks):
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
    """Parse a grid that has for each axis a length, -1 or None for all of it, or a list of lengths."""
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
    """Lengthen the axes one after another, the last first, for as long as the result stays within `most_items`."""
    lengths, previous = list(start), None
    while lengths != previous:
        previous = list(lengths)
        for axis in reversed(range(len(lengths))):
            length = longer(axis, lengths[axis])
            if math.prod(lengths) // lengths[axis] * length <= most_items:
                lengths[axis] = length
    return ChunkGrid.regular(tuple(lengths))


def _dividing(shards: ChunkGrid, most_items: int) -> ChunkGrid:
    """Return the largest chunks within `most_items` that divide every shard."""
    common = [math.gcd(*(length for length, _ in getattr(axis, "runs", ())), axis.longest) for axis in shards.axes]

    def next_divisor(axis: int, length: int) -> int:
        longer = range(length + 1, min(common[axis], most_items) + 1)
        return next((divisor for divisor in longer if common[axis] % divisor == 0), length)

    return _grown((1,) * len(common), most_items, next_divisor)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def as_specs(value: Any, field: str) -> list[CodecSpec]:
    """Return a keyword that is None, one codec or several as a list."""
    if value is None or is_auto(value):
        return []
    return [_as_spec(codec, field) for codec in (value if isinstance(value, list | tuple) else [value])]


def _as_spec(codec: Any, field: str) -> CodecSpec:
    document = to_json(_document_of(codec), field)
    if isinstance(document, dict) and isinstance(document.get("id"), str):
        if document["id"] == "zstd" and document.get("checksum") in ("NO", "YES"):  # as GDAL writes it
            document["checksum"] = document["checksum"] == "YES"
        return CodecSpec(_PREFIX + document.pop("id"), document)
    return CodecSpec(*as_extension(document, f"each of {field}"))


def _document_of(codec: Any) -> Any:
    if isinstance(codec, str | Mapping):
        return codec
    if isinstance(codec, CodecSpec):
        return {"name": codec.name, "configuration": codec.configuration}
    if hasattr(codec, "get_config"):
        return codec.get_config()
    if not hasattr(codec, "to_dict"):
        raise TypeError(f"a codec is a name, a dict, or an object of numcodecs or zarr-python, not {codec!r}")
    document = codec.to_dict()
    for setting in open_settings(codec):
        document["configuration"].pop(setting, None)
    if document.get("name") == "sharding_indexed":
        document["configuration"]["codecs"] = [_document_of(inner) for inner in codec.codecs]
    return document


def _blosc(settings: Document, dtype: DType) -> Document:
    """Complete blosc's settings for the data type."""
    item_bytes = 1 if dtype.hasobject else dtype.itemsize
    shuffle = settings.get("shuffle")
    if shuffle is None or shuffle == -1:
        shuffle = "bitshuffle" if item_bytes == 1 else "shuffle"
    elif shuffle in (0, 1, 2):
        shuffle = _SHUFFLES[int(shuffle)]
    if shuffle not in _SHUFFLES:
        raise invalid("blosc's shuffle", f"one of {', '.join(_SHUFFLES)}", shuffle)
    # A frame has one byte for the size, and Blosc takes larger items as bytes.
    return settings | {
        "shuffle": shuffle,
        "typesize": settings.get("typesize") or (item_bytes if item_bytes < 256 else 1),
    }


def v3_codecs(filters: Any, serializer: Any, compressors: Any, dtype: DType) -> list[Document]:
    """Return the v3 codec list of a chunk."""
    before, chosen = as_specs(filters, "filters"), as_specs(serializer, "serializer")
    if not chosen and not any(spec.name.removeprefix(_PREFIX) in _OBJECT_CODECS for spec in before):
        chosen = [CodecSpec("vlen-utf8" if dtype.kind == "T" else "vlen-bytes" if dtype.hasobject else "bytes")]
    after = as_specs(compressors, "compressors")
    if is_auto(compressors) and not any(spec.name == "sharding_indexed" for spec in chosen):
        after = [CodecSpec("zstd"), CodecSpec("crc32c")]
    return [_for_v3(spec, dtype) for spec in (*before, *chosen, *after)]


def sharded(codecs: list[Document], chunk_shape: Shape, index_location: str, dtype: DType) -> Document:
    """Return the sharding codec around a chunk's codecs."""
    settings = {"chunk_shape": list(chunk_shape), "codecs": codecs, "index_location": index_location}
    return _for_v3(CodecSpec("sharding_indexed", settings), dtype)


def _check_settings(spec: CodecSpec) -> None:
    if unknown := nonstandard_settings(spec.name.removeprefix(_PREFIX), spec.configuration):
        raise UnsupportedError(f"codec {spec.name!r}: unknown configuration key {unknown[0]!r:.80}")


def _for_v3(spec: CodecSpec, dtype: DType) -> Document:
    _check_settings(spec)
    name, settings = _v3_name(spec), spec.configuration
    if name == f"{_PREFIX}lz4":  # v3 has no LZ4 of its own that all tools read
        name, settings = "blosc", {"cname": "lz4", "shuffle": "noshuffle"}
    settings = _DEFAULTS.get(name, {}) | settings
    if name == "blosc":
        settings = _blosc(settings, dtype)
    elif name == "crc32c":
        settings.pop("location", None)
    elif name == "sharding_indexed":
        for field in ("codecs", "index_codecs"):
            settings[field] = [_for_v3(inner, dtype) for inner in as_specs(as_list(settings[field], field), field)]
    return {"name": name, "configuration": settings} if settings or name.startswith(_PREFIX) else {"name": name}


def _v3_name(spec: CodecSpec) -> str:
    bare = spec.name.removeprefix(_PREFIX)
    if bare in _SAME_IN_V3:
        return _PREFIX + bare if spec.configuration.get("location") == "start" else bare
    if spec.name != bare or bare in _DEFAULTS or bare in _DIFFERENT_IN_V3:
        return spec.name
    from numcodecs import registry

    if bare in registry.codec_registry and find_zarr_python_codec(bare) is None:
        return _PREFIX + bare
    if find_codec(bare) is None:
        raise UnsupportedError(
            f'the codec {bare!r} is unknown. The usual ones are "zstd", "blosc", "lz4" and "gzip", and settings are '
            'given as {"name": "zstd", "configuration": {"level": 5}}'
        )
    return bare


def v2_codecs(filters: Any, compressors: Any, dtype: DType) -> Document:
    """Return v2's `filters` and `compressor`. It has one compressor, so any before the last become filters."""
    before = [_for_v2(spec, dtype) for spec in as_specs(filters, "filters")]
    if dtype.hasobject and not any(codec["id"] in _OBJECT_CODECS for codec in before):
        before.append({"id": "vlen-utf8" if dtype.kind == "T" else "vlen-bytes"})
    after = [_for_v2(spec, dtype) for spec in as_specs("zstd" if is_auto(compressors) else compressors, "compressors")]
    return {"filters": before + after[:-1] or None, "compressor": after[-1] if after else None}


def _for_v2(spec: CodecSpec, dtype: DType) -> Document:
    _check_settings(spec)
    name = spec.name.removeprefix(_PREFIX)
    settings = _DEFAULTS.get(name, {}) | spec.configuration
    if name == "zstd" and settings["checksum"] is False:  # tensorstore rejects the key
        del settings["checksum"]
    elif name == "blosc":
        if settings.get("shuffle") != -1:
            settings["shuffle"] = _SHUFFLES.index(_blosc(settings, dtype)["shuffle"])
        settings.pop("typesize", None)  # in v2 it is always the item's
    return {"id": name} | settings
