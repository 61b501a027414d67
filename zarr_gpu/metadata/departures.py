"""Turns the harmless ways in which real writers depart from the specifications into standard metadata.

Every stored document passes through here as it is loaded, and the metadata of a new array does not. So the parsers can
be strict, a mistake in `create_array` is an error, and a copy of an odd array is standard.

A departure belongs here only if it has one meaning, and cannot change the values. Nothing here raises: whatever is not
recognised stays as it is, for the parsers to report.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

_Object: TypeAlias = dict[str, Any]

#: Codec names from drafts of v3 and from early releases of zarrs, and the names that they have now.
CODEC_ALIASES = {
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
# The compressors whose streams describe themselves, and their standard settings. Any other setting can matter only to
# its writer's encoder, unless it is a preset dictionary.
_COMPRESSORS = {
    "blosc": {"cname", "clevel", "shuffle", "typesize", "blocksize"},
    "bz2": {"level"},
    "gzip": {"level"},
    "lz4": {"acceleration"},
    "lzma": {"format", "check", "preset", "filters"},
    "zlib": {"level"},
    "zstd": {"level", "checksum"},
}
_V3_COMPRESSORS = ("blosc", "gzip", "zstd")
_ALWAYS_STANDARD = {"bytes", "crc32c"}  # in nearly every array, so they are passed over quickly
_V3_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
# Blosc's number for each of v3's words and GDAL's.
_SHUFFLE_NUMBERS = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2, "NONE": 0, "BYTE": 1, "BIT": 2}
# zlib's level -1 stands for its default. libdeflate's levels go past zlib's highest.
_DEFAULT_DEFLATE_LEVEL, _HIGHEST_DEFLATE_LEVEL = 6, 9
# R's JSON writers cannot tell null, an empty object and an empty list apart. N5's writer had a codec for no codec.
_EMPTY: tuple[Any, ...] = (None, {}, [])
_NO_COMPRESSOR = (*_EMPTY, {"type": "raw"}, {"id": "raw"})
_QUOTED_INTEGER = re.compile(r"-?[0-9]{1,10}")
_TYPE_NAME = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def standardize(document: Any, key: str) -> Any:
    """Return the parsed JSON of the object at `key` in its standard form. The argument is left unchanged."""
    file = key.rpartition("/")[2]
    if file == ".zattrs":
        return {} if document in _EMPTY else document
    return _BY_FILE[file](document) if file in _BY_FILE and isinstance(document, dict) else document


def nonstandard_settings(v2_name: str, settings: _Object) -> list[str]:
    """Return those of a compressor's settings that we would read past, and other libraries would reject."""
    return sorted(settings.keys() - _COMPRESSORS[v2_name]) if v2_name in _COMPRESSORS else []


def _unquoted(value: Any) -> Any:
    return int(value) if isinstance(value, str) and _QUOTED_INTEGER.fullmatch(value) else value


def _v2_group(document: _Object) -> _Object:
    """The file's name already tells the format."""
    return document | {"zarr_format": _unquoted(document.get("zarr_format", 2))}


def _v2_array(document: _Object) -> _Object:
    array = _v2_group(document)
    compressor, filters, dtype = array.get("compressor"), array.get("filters"), array.get("dtype")
    array["compressor"] = None if compressor in _NO_COMPRESSOR else _v2_codec(compressor)
    if isinstance(filters, list):
        array["filters"] = list(map(_v2_codec, filters))
    elif isinstance(filters, dict):
        array["filters"] = [_v2_codec(filters)] if filters else None
    for field in ("shape", "chunks"):  # R writes a list of one number as that number
        if type(array.get(field)) is int:
            array[field] = [array[field]]
    if isinstance(chunks := array.get("chunks"), list) and sum(length != 1 for length in chunks) <= 1:
        array.setdefault("order", "C")  # both orders give the same bytes
    if dtype != "|O" and array.get("fill_value") == {}:
        array["fill_value"] = None
    if isinstance(dtype, str) and _TYPE_NAME.fullmatch(dtype):
        array["dtype"] = np.dtype(dtype).str
    return array


def _v2_codec(codec: Any) -> Any:
    if not (isinstance(codec, dict) and isinstance(name := codec.get("id"), str) and name in _COMPRESSORS):
        return codec
    return {"id": name} | _compressor_settings(name, codec)


def _v3_node(document: _Object) -> _Object:
    node = dict(document)
    if "zarr_format" in node:
        node["zarr_format"] = _unquoted(node["zarr_format"])
    if node.get("attributes") == []:
        node["attributes"] = {}
    if not isinstance(shape := node.get("shape"), list):
        return node
    if isinstance(names := node.get("dimension_names"), str):
        node["dimension_names"] = [names]
    elif names == {} or (names == [] and shape):
        node["dimension_names"] = None
    if isinstance(encoding := node.get("chunk_key_encoding"), dict) and encoding.get("configuration") == []:
        node["chunk_key_encoding"] = encoding | {"configuration": {}}
    if isinstance(codecs := node.get("codecs"), list):
        node["codecs"] = codecs = [_v3_codec(codec, len(shape)) for codec in codecs]
        # zarrita.js leaves out the `bytes` codec, and with it the byte order of any wider type.
        if node.get("data_type") in ("bool", "int8", "uint8") and all(map(_is_v3_compressor, codecs)):
            codecs.insert(0, {"name": "bytes"})
    return node


def _is_v3_compressor(codec: Any) -> bool:
    return isinstance(codec, dict) and codec.get("name") in _V3_COMPRESSORS


def _v3_codec(codec: Any, rank: int) -> Any:
    if not (isinstance(codec, dict) and isinstance(name := codec.get("name"), str)):
        return codec
    if name in _ALWAYS_STANDARD and codec.get("configuration") != []:
        return codec
    name = CODEC_ALIASES.get(name, name)
    settings = {} if codec.get("configuration") == [] else codec.get("configuration")
    if not isinstance(settings, dict):
        return codec | {"name": name}
    if name in _V3_COMPRESSORS:
        settings = _in_v3_terms(name, _compressor_settings(name, settings))
    elif name.startswith("numcodecs.") and (v2_name := name.removeprefix("numcodecs.")) in _COMPRESSORS:
        settings = _compressor_settings(v2_name, settings)
    elif name == "transpose" and settings.get("order") in ("C", "F"):  # from a draft
        settings = settings | {"order": sorted(range(rank), reverse=settings["order"] == "F")}
    elif name == "sharding_indexed":
        settings = dict(settings)
        for field, inner_rank in (("codecs", rank), ("index_codecs", rank + 1)):
            if isinstance(settings.get(field), list):
                settings[field] = [_v3_codec(inner, inner_rank) for inner in settings[field]]
    return codec | {"name": name, "configuration": settings}


def _compressor_settings(name: str, given: _Object) -> _Object:
    """Drop the writer's own settings, and spell the others as numcodecs does. netCDF-C quotes its numbers."""
    standard = _COMPRESSORS[name]
    settings = {
        key: _unquoted(value) if type(value) is str else value
        for key, value in given.items()
        if key in standard or (key != "id" and _may_matter(key, value))
    }
    if isinstance(shuffle := settings.get("shuffle"), str):
        settings["shuffle"] = _SHUFFLE_NUMBERS.get(shuffle, shuffle)
    if (checksum := settings.get("checksum")) in (0, 1, "NO", "YES"):
        settings["checksum"] = checksum in (1, "YES")
    if name in ("gzip", "zlib") and settings.get("level") in (10, 11, 12):
        settings["level"] = _HIGHEST_DEFLATE_LEVEL
    return settings


def _may_matter(key: str, value: Any) -> bool:
    is_demanded = isinstance(value, dict) and value.get("must_understand") is True
    return is_demanded or (bool(value) and "dict" in key.lower())


def _in_v3_terms(name: str, settings: _Object) -> _Object:
    if name == "gzip" and settings.get("level") == -1:
        return settings | {"level": _DEFAULT_DEFLATE_LEVEL}
    if (shuffle := settings.get("shuffle")) in (-1, 0, 1, 2):  # -1 lets the encoder choose
        return settings | {"shuffle": _V3_SHUFFLES[abs(int(shuffle))]}
    return settings


_BY_FILE: dict[str, Callable[[_Object], _Object]] = {".zgroup": _v2_group, ".zarray": _v2_array, "zarr.json": _v3_node}
