"""The codecs that a user asks for, in the spelling that other tools read.

A codec may be a name, a v2 or v3 dict, or an object of numcodecs or zarr-python, for either format.
"""

from collections.abc import Mapping
from typing import Any

from zarr_gpu.codecs.registry import find_codec
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document, as_extension, as_list, invalid
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.tables import Shape

_PREFIX = "numcodecs."
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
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


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def as_specs(value: Any, field: str) -> list[CodecSpec]:
    """None, one codec, or several."""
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
    # zarr-python's blosc holds stand-ins for what the user left open, until it has seen the data type.
    for setting in getattr(codec, "_tunable_attrs", ()):
        document["configuration"].pop(setting, None)
    if document.get("name") == "sharding_indexed":
        document["configuration"]["codecs"] = [_document_of(inner) for inner in codec.codecs]
    return document


def _blosc(settings: Document, dtype: DType) -> Document:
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
    before, chosen = as_specs(filters, "filters"), as_specs(serializer, "serializer")
    if not chosen and not any(spec.name.removeprefix(_PREFIX) in _OBJECT_CODECS for spec in before):
        chosen = [CodecSpec("vlen-utf8" if dtype.kind == "T" else "vlen-bytes" if dtype.hasobject else "bytes")]
    after = as_specs(compressors, "compressors")
    if is_auto(compressors) and not any(spec.name == "sharding_indexed" for spec in chosen):
        after = [CodecSpec("zstd"), CodecSpec("crc32c")]
    return [_for_v3(spec, dtype) for spec in (*before, *chosen, *after)]


def sharded(codecs: list[Document], chunk_shape: Shape, index_location: str, dtype: DType) -> Document:
    settings = {"chunk_shape": list(chunk_shape), "codecs": codecs, "index_location": index_location}
    return _for_v3(CodecSpec("sharding_indexed", settings), dtype)


def _for_v3(spec: CodecSpec, dtype: DType) -> Document:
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

    if bare in registry.codec_registry:
        return _PREFIX + bare
    if find_codec(bare) is None:
        raise UnsupportedError(
            f'the codec {bare!r} is unknown. The usual ones are "zstd", "blosc", "lz4" and "gzip", and settings are '
            'given as {"name": "zstd", "configuration": {"level": 5}}'
        )
    return bare


def v2_codecs(filters: Any, compressors: Any, dtype: DType) -> Document:
    """The document's `filters` and `compressor`. v2 has one compressor, so any before the last become filters."""
    before = [_for_v2(spec, dtype) for spec in as_specs(filters, "filters")]
    if dtype.hasobject and not any(codec["id"] in _OBJECT_CODECS for codec in before):
        before.append({"id": "vlen-utf8" if dtype.kind == "T" else "vlen-bytes"})
    after = [_for_v2(spec, dtype) for spec in as_specs("zstd" if is_auto(compressors) else compressors, "compressors")]
    return {"filters": before + after[:-1] or None, "compressor": after[-1] if after else None}


def _for_v2(spec: CodecSpec, dtype: DType) -> Document:
    name = spec.name.removeprefix(_PREFIX)
    settings = _DEFAULTS.get(name, {}) | spec.configuration
    if name == "zstd" and settings["checksum"] is False:  # tensorstore refuses the key
        del settings["checksum"]
    elif name == "blosc":
        if settings.get("shuffle") != -1:
            settings["shuffle"] = _SHUFFLES.index(_blosc(settings, dtype)["shuffle"])
        settings.pop("typesize", None)  # in v2 it is always the item's
    return {"id": name} | settings
