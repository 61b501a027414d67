"""Codec names to classes: ours, then plugins', then whatever numcodecs knows."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from zarr_gpu.codecs.base import Codec, Source
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.metadata.model import CodecSpec

ENTRY_POINT_GROUP = "zarr_gpu.codecs"
LEGACY_PREFIX = "numcodecs."

# Name in the metadata: module and class. A module, and its libraries, load when an array first needs it.
BUILT_IN = {
    "blosc": "blosc.Blosc",
    "bytes": "raw.Raw",
    "crc32c": "checksums.Checksum",
    "gzip": "streams.Deflate",
    "sharding_indexed": "sharding.Sharding",
    "transpose": "reorder.Transpose",
    "zstd": "zstd.Zstd",
    "numcodecs.adler32": "checksums.Checksum",
    "numcodecs.blosc": "blosc.Blosc",
    "numcodecs.bz2": "streams.Bz2",
    "numcodecs.crc32": "checksums.Checksum",
    "numcodecs.crc32c": "checksums.Checksum",
    "numcodecs.gzip": "streams.Deflate",
    "numcodecs.lz4": "lz4.Lz4",
    "numcodecs.lzma": "streams.Lzma",
    "numcodecs.zlib": "streams.Deflate",
    "numcodecs.zstd": "zstd.Zstd",
}
# Names from drafts of the specifications, which stores still carry.
ALIASES = {
    "endian": "bytes",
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
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name].partition(".")
        return getattr(importlib.import_module(f"zarr_gpu.codecs.{module}"), attribute)
    if name not in _registered:
        _load_plugin(name)
    return _registered.get(name)


def _load_plugin(name: str) -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            register_codec(name, entry.load())
        except Exception as error:
            raise UnsupportedError(f"its plugin {entry.value} failed to load: {error}") from error


def bind_codec(spec: CodecSpec, source: Source) -> Codec:
    name = ALIASES.get(spec.name, spec.name)
    with naming(f"codec {spec.name!r:.80}"):
        codec = find_codec(name)
        if codec is None:
            raise UnsupportedError(f"is unknown; a package can add it through the {ENTRY_POINT_GROUP} entry point")
        if source.form.dtype.hasobject and not codec.takes_objects:
            raise MetadataError("cannot take items of variable length")
        settings = Settings(spec.configuration, legacy=name.startswith(LEGACY_PREFIX))
        # The device route knows built-in codecs by their short names, which no other codec may take.
        return codec(name.removeprefix(LEGACY_PREFIX) if name in BUILT_IN else name, settings, source)


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Says what an error in the metadata is about."""
    try:
        yield
    except (MetadataError, UnsupportedError) as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__
