"""Finds the class for a codec's name: a built-in one, a plugin, or an adapter for numcodecs or zarr-python."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from zarr_gpu.codecs.base import Codec, Source
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.importing import imported
from zarr_gpu.metadata.departures import CODEC_ALIASES
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.model import CodecSpec

ENTRY_POINT_GROUP = "zarr_gpu.codecs"
ZARR_PYTHON_ENTRY_POINT_GROUP = "zarr.codecs"
LEGACY_PREFIX = "numcodecs."

# The module and the class for each name in the metadata. A module and its libraries load when an array first needs it.
BUILT_IN = {
    "bitround": "bitround.BitRound",
    "blosc": "blosc.Blosc",
    "bytes": "raw.Raw",
    "cast_value": "arithmetic.CastValue",
    "conditional": "conditional.Conditional",
    "crc32c": "checksums.Checksum",
    "gzip": "streams.Deflate",
    "n5": "n5.N5",
    "n5_default": "n5.N5Default",
    "packbits": "packbits.PackBits",
    "reshape": "reorder.Reshape",
    "scale_offset": "arithmetic.ScaleOffset",
    "sharding_indexed": "sharding.Sharding",
    "transpose": "reorder.Transpose",
    "vlen-array": "vlen.Interleaved",
    "vlen-bytes": "vlen.Interleaved",
    "vlen-utf8": "vlen.Interleaved",
    "zarrs.squeeze": "reorder.Squeeze",
    "zarrs.vlen": "vlen.Indexed",
    "zarrs.vlen_v2": "vlen.Interleaved",
    "zfp": "zfp.Zfp",
    "zstd": "zstd.Zstd",
    "numcodecs.adler32": "checksums.Checksum",
    "numcodecs.astype": "filters.AsType",
    "numcodecs.base64": "documents.Base64",
    "numcodecs.bitround": "bitround.BitRound",
    "numcodecs.blosc": "blosc.Blosc",
    "numcodecs.bz2": "streams.Bz2",
    "numcodecs.categorize": "filters.Categorize",
    "numcodecs.crc32": "checksums.Checksum",
    "numcodecs.crc32c": "checksums.Checksum",
    "numcodecs.delta": "filters.Delta",
    "numcodecs.fixedscaleoffset": "filters.FixedScaleOffset",
    "numcodecs.fletcher32": "checksums.Hdf5Checksum",
    "numcodecs.gzip": "streams.Deflate",
    "numcodecs.jenkins_lookup3": "checksums.Hdf5Checksum",
    "numcodecs.json2": "documents.Json",
    "numcodecs.lz4": "lz4.Lz4",
    "numcodecs.lzma": "streams.Lzma",
    "numcodecs.msgpack2": "documents.MsgPack",
    "numcodecs.packbits": "packbits.PackBools",
    "numcodecs.pcodec": "pcodec.Pcodec",
    "numcodecs.quantize": "filters.Quantize",
    "numcodecs.shuffle": "shuffle.Shuffle",
    "numcodecs.vlen-array": "vlen.Interleaved",
    "numcodecs.vlen-bytes": "vlen.Interleaved",
    "numcodecs.vlen-utf8": "vlen.Interleaved",
    "numcodecs.zfpy": "zfp.Zfp",
    "numcodecs.zlib": "streams.Deflate",
    "numcodecs.zstd": "zstd.Zstd",
}

_registered: dict[str, type[Codec]] = {}


def register_codec(name: str, codec: type[Codec]) -> None:
    """Add a codec to this process, as a package does with an entry point in the group "zarr_gpu.codecs".

    Parameters
    ----------
    name : str
        The codec's name in the metadata. That of a v2 codec is `numcodecs.<id>`.
    codec : type
        A subclass of `zarr_gpu.codecs.Codec`. It comes before a codec of that name in numcodecs or zarr-python.

    Raises
    ------
    TypeError
        If `codec` is no such subclass.
    ValueError
        If `name` is that of a built-in codec.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> from zarr_gpu.codecs import Codec, as_bytes
    >>> class Reverse(Codec):
    ...     def encode(self, values):
    ...         return as_bytes(values)[::-1].copy()
    ...
    ...     def decode(self, values, form, out):
    ...         return self.encode(values)
    >>> zg.register_codec("example.reverse", Reverse)
    >>> zg.create_array(data=[1, 2, 3], compressors="example.reverse")[:].tolist()
    [1, 2, 3]
    """
    if not (isinstance(codec, type) and issubclass(codec, Codec)):
        raise TypeError(f"codec {name!r} must be a subclass of zarr_gpu.codecs.Codec, not {codec!r}")
    if CODEC_ALIASES.get(name, name) in BUILT_IN:
        raise ValueError(f"codec {name!r} is built in, and cannot be replaced")
    _registered[name] = codec


def find_codec(name: str) -> type[Codec] | None:
    """Return the class that serves `name`, or None. Whether numcodecs has a codec shows only when it is bound."""
    name = CODEC_ALIASES.get(name, name)
    if name in BUILT_IN:
        return _load_built_in(BUILT_IN[name])
    if name not in _registered and (entry := _entry_points(ENTRY_POINT_GROUP).get(name)):
        try:
            register_codec(name, entry.load())
        except Exception as error:
            raise UnsupportedError(f"its plugin {entry.value} failed to load: {error}") from error
    if name in _registered:
        return _registered[name]
    if name.startswith(LEGACY_PREFIX):
        from numcodecs.registry import codec_registry

        if name.removeprefix(LEGACY_PREFIX) in codec_registry:
            return _load_built_in("foreign.NumcodecsCodec")
        return find_zarr_python_codec(name) or _load_built_in("foreign.NumcodecsCodec")
    return find_zarr_python_codec(name)


def find_zarr_python_codec(name: str) -> type[Codec] | None:
    """Return an adapter for the codec that a program or a package has registered with zarr-python, or None."""
    if "zarr" not in sys.modules and name not in _entry_points(ZARR_PYTHON_ENTRY_POINT_GROUP):
        return None  # without the time that importing it takes
    from zarr_gpu.codecs.foreign import adapter_for

    return adapter_for(name)


@cache
def _load_built_in(path: str) -> type[Codec]:
    module, _, attribute = path.partition(".")
    return getattr(imported(f"zarr_gpu.codecs.{module}"), attribute)


@cache
def _entry_points(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=group)}


def understood(specs: Sequence[CodecSpec]) -> list[CodecSpec]:
    """Leave out the unknown codecs whose writer has declared them safe to skip."""
    return [spec for spec in specs if spec.must_understand or find_codec(spec.name)]


def bind_codec(spec: CodecSpec, source: Source) -> Codec:
    """Configure a codec for its place in a chain."""
    name = CODEC_ALIASES.get(spec.name, spec.name)
    with naming(f"codec {spec.name!r:.80}"):
        codec = find_codec(name)
        if codec is None:
            raise UnsupportedError(f"is unknown; {_remedy(name)}")
        if source.form.dtype.hasobject and not codec.takes_objects:
            raise MetadataError("cannot take items of variable length")
        settings = Settings(spec.configuration, legacy=name.startswith(LEGACY_PREFIX))
        return codec(_stage_name(name), settings, source)


def _remedy(name: str) -> str:
    if name.startswith("imagecodecs_") or name == "jpeg":
        return "install imagecodecs and zarr, and call imagecodecs.zarr.register_codecs()"
    return f"install a package that adds it to {ENTRY_POINT_GROUP} or to zarr-python, or register it with either"


def _stage_name(name: str) -> str:
    """Return the name of a bound codec. Built-in codecs go by their short names, which no other may take."""
    if name in BUILT_IN:
        return name.removeprefix(LEGACY_PREFIX)
    return f"{name} (plugin)" if LEGACY_PREFIX + name in BUILT_IN else name
