"""Codecs that are registered with zarr-python, which is the oracle."""

import asyncio
import json
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pytest
import zarr
from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
from zarr.codecs import ZstdCodec
from zarr.dtype import Int32
from zarr.registry import register_codec

import zarr_gpu
from tests.codecs.support import LITTLE, codec, sample, v3_chain


class Named:
    """Has only the asynchronous interface."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data):
        return cls(**data.get("configuration", {}))

    def to_dict(self):
        return {"name": f"test.{type(self).__name__.lower()}", "configuration": vars(self)}

    def compute_encoded_size(self, input_byte_length, chunk_spec):
        raise NotImplementedError


@dataclass(frozen=True)
class Packed(Named, BytesBytesCodec):
    level: int = 1

    async def _encode_single(self, chunk, spec):
        return spec.prototype.buffer.from_bytes(await asyncio.to_thread(zlib.compress, chunk.to_bytes(), self.level))

    async def _decode_single(self, chunk, spec):
        return spec.prototype.buffer.from_bytes(zlib.decompress(chunk.to_bytes()))


@dataclass(frozen=True)
class Columns(Named, ArrayBytesCodec):
    """Decodes to another type and order than the chunk's, as image codecs may."""

    async def _encode_single(self, chunk, spec):
        return spec.prototype.buffer.from_bytes(chunk.as_numpy_array().astype(">i8").tobytes("F"))

    async def _decode_single(self, chunk, spec):
        values = np.frombuffer(chunk.to_bytes(), ">i8").reshape(spec.shape, order="F")
        return spec.prototype.nd_buffer.from_numpy_array(values)


@dataclass(frozen=True)
class Flat(Named, ArrayArrayCodec):
    offset: int = 0

    def resolve_metadata(self, spec):
        return replace(spec, shape=(int(np.prod(spec.shape)),), dtype=Int32(), fill_value=np.int32(spec.fill_value))

    async def _encode_single(self, chunk, spec):
        return spec.prototype.nd_buffer.from_numpy_array(chunk.as_numpy_array().astype("i4").ravel() + self.offset)

    async def _decode_single(self, chunk, spec):
        values = (chunk.as_numpy_array() - self.offset).astype(spec.dtype.to_native_dtype())
        return spec.prototype.nd_buffer.from_numpy_array(values.reshape(spec.shape))


class Reversed(ZstdCodec):
    """Inherits a synchronous interface that does something else."""

    @classmethod
    def from_dict(cls, data):
        return cls()

    async def _encode_single(self, chunk, spec):
        return spec.prototype.buffer.from_bytes(chunk.to_bytes()[::-1])

    _decode_single = _encode_single


for each in (Packed, Columns, Flat, Reversed):
    register_codec(f"test.{each.__name__.lower()}", each)

VALUES = sample((5, 6), "i2")
LAYOUTS = {
    "bytes": {"compressors": [Packed(3)]},
    "after another": {"compressors": [ZstdCodec(), Packed()]},
    "serializer": {"serializer": Columns(), "compressors": [ZstdCodec()]},
    "array": {"filters": [Flat(70000)], "compressors": None},
    "all in shards": {"filters": [Flat(1)], "serializer": Columns(), "compressors": [Packed()], "shards": (4, 8)},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_both_libraries_read_what_the_other_wrote(tmp_path, device, layout):
    zarr.create_array(tmp_path / "theirs", data=VALUES, chunks=(2, 4), **layout)
    theirs = zarr_gpu.open_array(tmp_path / "theirs", mode="r+", device=device)
    assert theirs[:].tolist() == VALUES.tolist()
    zarr_gpu.copy(theirs, tmp_path / "copy")
    zarr_gpu.create_array(tmp_path / "ours", data=VALUES, chunks=(2, 4), device=device, **layout)
    codecs = [zarr.open_array(tmp_path / name, mode="r").metadata.codecs for name in ("theirs", "copy")]
    assert codecs[0] == codecs[1]
    for name in ("copy", "ours"):
        assert zarr.open_array(tmp_path / name, mode="r")[:].tolist() == VALUES.tolist()


def test_a_thread_with_a_running_event_loop_can_read():
    array = zarr_gpu.create_array(data=VALUES, compressors=Packed(), device="cpu")

    async def in_a_notebook():
        return array[:]

    assert asyncio.run(in_a_notebook()).tolist() == VALUES.tolist()


def test_an_inherited_synchronous_form_is_not_used():
    store = zarr_gpu.create_array(data=np.array([1, 2, 3], "u1"), compressors="test.reversed").store
    assert bytes(store.objects["c/0"]) == b"\3\2\1"


def test_damage_and_values_that_do_not_come_back_are_errors():
    array = zarr_gpu.create_array(data=VALUES, compressors=Packed(), device="cpu")
    for damaged in (b"junk", zlib.compress(b"short")):
        array.store.objects["c/0/0"] = damaged
        with pytest.raises(zarr_gpu.CorruptChunkError, match=r"c/0/0.*test\.packed"):
            array[:]
    with pytest.raises(ValueError, match="cannot store"):
        zarr_gpu.create_array(data=[0.25, 0.5], serializer=Columns())


@pytest.mark.parametrize(
    ("spec", "error", "text"),
    [
        (codec("test.packed", novel=1), zarr_gpu.MetadataError, "invalid configuration.*novel"),
        (codec("test.packed", level={"id": "pickle"}), zarr_gpu.UnsupportedError, "unpickling"),
        (codec("test.columns"), zarr_gpu.MetadataError, "cannot come after"),
        (codec("imagecodecs_novel"), zarr_gpu.UnsupportedError, r"imagecodecs\.zarr\.register_codecs"),
    ],
)
def test_what_cannot_be_bound_is_named(spec, error, text):
    with pytest.raises(error, match=text):
        v3_chain([LITTLE, spec], "int16", [4])


@pytest.mark.parametrize("name", ["Jpeg2k", "Jpegxl"])
def test_the_image_codecs_of_imagecodecs(tmp_path, name):
    imagecodecs = pytest.importorskip("imagecodecs.zarr")
    imagecodecs.register_codecs(verbose=False)
    pytest.importorskip("imagecodecs.numcodecs").register_codecs(verbose=False)  # under the same names
    pixels = sample((2, 40, 40), "u2")
    layout = {"serializer": getattr(imagecodecs, name)(), "compressors": None, "chunks": (1, 32, 32)}
    expected = zarr.create_array(tmp_path / "theirs", data=pixels, **layout)[:]
    assert zarr_gpu.open_array(tmp_path / "theirs")[:].tolist() == expected.tolist()
    zarr_gpu.copy(tmp_path / "theirs", tmp_path / "copy")
    assert json.loads((tmp_path / "copy/zarr.json").read_text())["codecs"][0]["name"] == f"imagecodecs_{name.lower()}"
    assert zarr.open_array(tmp_path / "copy", mode="r")[:].tolist() == expected.tolist()
