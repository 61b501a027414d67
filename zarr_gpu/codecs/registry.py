"""Codec names to classes: ours, then plugins', then whatever numcodecs knows."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from zarr_gpu.codecs.base import Codec, Source
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.model import CodecSpec

ENTRY_POINT_GROUP = "zarr_gpu.codecs"
LEGACY_PREFIX = "numcodecs."

# Name in the metadata: module and class. A module, and its libraries, load when an array first needs it.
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
# Names from drafts and from early releases of zarrs, which stores still carry.
ALIASES = {
    "endian": "bytes",
    "zarrs.zfp": "zfp",
    "adler32": "numcodecs.adler32",
    "bz2": "numcodecs.bz2",
    "fletcher32": "numcodecs.fletcher32",
    "pcodec": "numcodecs.pcodec",
    "zfpy": "numcodecs.zfpy",
    "zlib": "numcodecs.zlib",
    "https://codec.zarrs.dev/array_to_array/bitround": "bitround",
    "https://codec.zarrs.dev/array_to_bytes/pcodec": "numcodecs.pcodec",
    "https://codec.zarrs.dev/array_to_bytes/vlen": "zarrs.vlen",
    "https://codec.zarrs.dev/array_to_bytes/vlen_array": "vlen-array",
    "https://codec.zarrs.dev/array_to_bytes/vlen_bytes": "vlen-bytes",
    "https://codec.zarrs.dev/array_to_bytes/vlen_utf8": "vlen-utf8",
    "https://codec.zarrs.dev/array_to_bytes/vlen_v2": "zarrs.vlen_v2",
    "https://codec.zarrs.dev/array_to_bytes/zfp": "zfp",
    "https://codec.zarrs.dev/array_to_bytes/zfpy": "numcodecs.zfpy",
    "https://codec.zarrs.dev/bytes_to_bytes/bz2": "numcodecs.bz2",
    "https://codec.zarrs.dev/bytes_to_bytes/fletcher32": "numcodecs.fletcher32",
}

_registered: dict[str, type[Codec]] = {}


def register_codec(name: str, codec: type[Codec]) -> None:
    """Makes `codec` serve `name` in this process. A v2 codec's name is `numcodecs.<id>`."""
    if not (isinstance(codec, type) and issubclass(codec, Codec)):
        raise TypeError(f"codec {name!r} must be a subclass of zarr_gpu.codecs.Codec, not {codec!r}")
    if ALIASES.get(name, name) in BUILT_IN:
        raise ValueError(f"codec {name!r} is built in, and cannot be replaced")
    _registered[name] = codec


def find_codec(name: str) -> type[Codec] | None:
    name = ALIASES.get(name, name)
    if name in BUILT_IN:
        return _load_built_in(BUILT_IN[name])
    if name not in _registered and (entry := _entry_points().get(name)):
        try:
            register_codec(name, entry.load())
        except Exception as error:
            raise UnsupportedError(f"its plugin {entry.value} failed to load: {error}") from error
    if name not in _registered and name.startswith(LEGACY_PREFIX):
        return _load_built_in("foreign.Foreign")
    return _registered.get(name)


@cache
def _load_built_in(path: str) -> type[Codec]:
    module, _, attribute = path.partition(".")
    return getattr(importlib.import_module(f"zarr_gpu.codecs.{module}"), attribute)


@cache
def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def understood(specs: Sequence[CodecSpec]) -> list[CodecSpec]:
    """Without the unknown codecs that their writer marked as safe to skip."""
    return [spec for spec in specs if spec.must_understand or find_codec(spec.name)]


def bind_codec(spec: CodecSpec, source: Source) -> Codec:
    name = ALIASES.get(spec.name, spec.name)
    with naming(f"codec {spec.name!r:.80}"):
        codec = find_codec(name)
        if codec is None:
            raise UnsupportedError(f"is unknown; a package can add it through the {ENTRY_POINT_GROUP} entry point")
        if source.form.dtype.hasobject and not codec.takes_objects:
            raise MetadataError("cannot take items of variable length")
        settings = Settings(spec.configuration, legacy=name.startswith(LEGACY_PREFIX))
        return codec(_stage_name(name), settings, source)


def _stage_name(name: str) -> str:
    """The device route knows built-in codecs by their short names, which no plugin may take."""
    if name in BUILT_IN:
        return name.removeprefix(LEGACY_PREFIX)
    return f"{name} (plugin)" if LEGACY_PREFIX + name in BUILT_IN else name
