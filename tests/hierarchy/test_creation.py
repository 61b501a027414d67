import json
import math

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import zarr_gpu
from tests.hierarchy.helpers import contents
from tests.metadata.documents import in_tensorstore, named
from tests.values import assert_same
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tuning import tuning

VALUES = np.arange(8 * 12, dtype="i4").reshape(8, 12)
COMPRESSORS = [
    "auto",
    None,
    "zstd",
    "gzip",
    "blosc",
    numcodecs.Zstd(level=3),
    numcodecs.GZip(1),
    numcodecs.Blosc("lz4", shuffle=-1),
    codecs.ZstdCodec(level=1),
    [codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")],
    {"id": "zstd", "level": 1},
    named("blosc", cname="zstd", clevel=1, shuffle="noshuffle"),
]
V3_LAYOUTS = [
    {"compressors": "lz4"},
    {"compressors": numcodecs.LZ4()},
    {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    {"compressors": numcodecs.CRC32C(location="end")},
    {"shards": (8, 6)},
    {"shards": "auto"},
    {"shards": (8, 6), "chunks": "auto"},
    {"shards": {"shape": (4, 12), "index_location": "start"}, "order": "F"},
    {"serializer": codecs.BytesCodec(endian="big"), "filters": [codecs.TransposeCodec(order=(1, 0))]},
    {"serializer": codecs.ShardingCodec(chunk_shape=(2, 3), codecs=[codecs.BytesCodec(), codecs.BloscCodec()])},
    {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    {"chunk_key_encoding": named("default", separator="."), "dimension_names": ["y", None]},
    {"chunk_key_encoding": zarr.core.chunk_key_encodings.V2ChunkKeyEncoding(separator="/")},
]
V2_LAYOUTS = [{"order": "F"}, {"dimension_separator": "/"}, {"dtype": ">i4"}, {"compressor": numcodecs.Zlib(1)}]
PORTABLE = [{"compressors": each, "zarr_format": version} for each in COMPRESSORS for version in (2, 3)]
PORTABLE += V3_LAYOUTS + [layout | {"zarr_format": 2} for layout in V2_LAYOUTS]


@pytest.mark.parametrize("keywords", PORTABLE, ids=lambda keywords: str(keywords)[:90])
def test_zarr_python_and_tensorstore_read_what_we_create(tmp_path, keywords):
    array = zarr_gpu.create_array(tmp_path, data=VALUES, **{"chunks": (4, 3)} | keywords)
    np.testing.assert_array_equal(zarr.open_array(tmp_path, mode="r")[:], VALUES)
    np.testing.assert_array_equal(in_tensorstore(tmp_path, array.zarr_format).read().result(), VALUES)


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in")
@pytest.mark.parametrize("delta", [numcodecs.Delta("<i4"), named("numcodecs.delta", dtype="<i4")])
def test_numcodecs_filters_take_the_names_of_either_format(tmp_path, zarr_format, delta):
    zarr_gpu.create_array(tmp_path, data=VALUES, filters=[delta], compressors="zlib", zarr_format=zarr_format)
    np.testing.assert_array_equal(zarr.open_array(tmp_path, mode="r")[:], VALUES)


def test_data_is_written_from_the_device(tmp_path, device):
    source = zarr_gpu.create_array(data=VALUES, device=device)
    zarr_gpu.create_array(tmp_path, data=source[:], chunks=(4, 5), device=device).append(source[:])
    assert_same(zarr.open_array(tmp_path, mode="r")[:], np.concatenate([VALUES, VALUES]), "cpu")


def test_an_unknown_codec_is_answered_with_the_usual_ones():
    with pytest.raises(zarr_gpu.UnsupportedError, match=r"'zstd:5' is unknown.*\"gzip\""):
        zarr_gpu.create_array(data=VALUES, compressors="zstd:5")


def test_default_codecs():
    v3, v2 = (zarr_gpu.create_array(shape=4, dtype="f4", zarr_format=version) for version in (None, 2))
    assert [codec["name"] for codec in v3.metadata.to_dict()["codecs"]] == ["bytes", "zstd", "crc32c"]
    assert v2.compressors == ({"id": "zstd", "level": 0},)


@pytest.mark.parametrize("blosc", ["blosc", codecs.BloscCodec(), numcodecs.Blosc()])
def test_blosc_is_given_the_real_item_size(tmp_path, blosc, zarr_format):
    zarr_gpu.create_array(tmp_path, data=np.arange(999.0), compressors=blosc, zarr_format=zarr_format)
    frame = (tmp_path / ("c/0" if zarr_format == 3 else "0")).read_bytes()
    assert (frame[2] & 1, frame[3]) == (1, 8)  # byte shuffle, and the size


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16", "S7"])
@pytest.mark.parametrize("shape", [(10**7,), (3000, 3000), (10**6, 3), (2, 3, 70, 900, 900), (0, 50), (10**9,) * 3])
def test_automatic_chunks_are_small_and_large_arrays_get_shards(shape, dtype):
    array = zarr_gpu.create_array(shape=shape, dtype=dtype)
    assert 64 * KiB <= math.prod(array.chunks) * array.dtype.itemsize <= 256 * KiB
    assert (array.shards is not None) == (array.nbytes > 64 * MiB)


@pytest.mark.parametrize("keywords", [{"chunks": (99, 99)}, {"shards": None}, {"zarr_format": 2}])
def test_shards_are_automatic_only_when_all_is_left_to_us(keywords):
    assert zarr_gpu.create_array(shape=(10**5, 10**5), dtype="f4", **keywords).shards is None


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [(5, (5, 5)), ((-1, 2), (8, 2)), ([None, np.int64(2)], (8, 2)), (False, (8, 12)), (None, (8, 12))],
)
def test_spellings_of_chunks(chunks, expected):
    assert zarr_gpu.create_array(shape=(8, 12), dtype="f4", chunks=chunks).chunks == expected


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="this zarr-python has no rectilinear grids")
@pytest.mark.parametrize("layout", [{"chunks": [[1, 3, 4], 5]}, {"chunks": (2, 3), "shards": [[2, 6], [3, 3, 6]]}])
def test_rectilinear_arrays_grow_and_zarr_python_reads_them(tmp_path, layout):
    array = zarr_gpu.create_array(tmp_path / "a", data=VALUES, **layout)
    array.append(VALUES[:3])
    copy = zarr_gpu.from_array(tmp_path / "b", data=array)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        theirs = zarr.open_array(tmp_path / "b", mode="r")
        np.testing.assert_array_equal(theirs[:], np.concatenate([VALUES, VALUES[:3]]))
        assert array.write_chunk_sizes == copy.write_chunk_sizes == theirs.write_chunk_sizes


@pytest.mark.parametrize(
    "keywords",
    [
        {"shape": (-1,)},
        {"shape": (2.5,)},
        {"dtype": "nonsense"},
        {"dtype": None},
        {"chunks": (0,)},
        {"chunks": (2, 2)},
        {"chunks": "large"},
        {"chunks": (3,), "shards": (4,)},
        {"chunks": (2**30,), "compressors": "blosc"},
        {"shards": (4,), "zarr_format": 2},
        {"zarr_format": 4},
        {"compressors": "nonsense"},
        {"compressors": named("zstd", level="high")},
        {"compressors": {"id": "pickle"}, "zarr_format": 2},
        {"compressors": {"name": "zstd", "level": 9}},
        {"compressors": 3},
        {"filters": ["zstd"]},
        {"compressor": "zstd", "compressors": "gzip"},
        {"fill_value": "x"},
        {"order": "K"},
        {"attributes": {"a": ...}},
        {"dimension_names": ["x", "y"]},
        {"data": np.zeros(5)},
        {"data": np.array(["a", "b", "c", "d"])},
        {"data": np.array([b"a", b"b", b"c", 4], object), "dtype": bytes},
        {"device": "tpu"},
        {"config": {"nonsense": 1}},
        {"nonsense": 1},
    ],
    ids=str,
)
def test_a_rejected_creation_changes_nothing(tmp_path, keywords):
    zarr_gpu.create_array(tmp_path, "old", data=VALUES)
    before = contents(tmp_path)
    for name in ("old", "new/array"):
        with pytest.raises((ValueError, TypeError)):
            zarr_gpu.create_array(tmp_path, name, overwrite=True, **{"shape": 4, "dtype": "i4"} | keywords)
    assert contents(tmp_path) == before


def test_parents_are_created_in_the_format_of_the_group_above(tmp_path, zarr_format):
    zarr.create_group(tmp_path, zarr_format=zarr_format, attributes={"kept": 1})
    zarr_gpu.create_array(tmp_path, "a/größe/c", data=VALUES)
    theirs = zarr.open_group(tmp_path, mode="r")
    assert (dict(theirs.attrs), list(theirs["a"]["größe"])) == ({"kept": 1}, ["c"])


def test_an_array_cannot_be_a_parent(tmp_path):
    zarr_gpu.create_array(tmp_path, "a", data=VALUES)
    with pytest.raises(zarr_gpu.NodeExistsError, match="is an array"):
        zarr_gpu.create_group(tmp_path, path="a/c", overwrite=True)


@pytest.mark.parametrize(
    "name", ["..", "../out", "a/../../out", "..\\out", ".", "a\0", "zarr.json", "a/.zattrs", "x" * 300]
)
def test_names_cannot_escape_the_store_or_shadow_its_files(tmp_path, name):
    group = zarr_gpu.create_group(tmp_path / "store")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"name|path"):
        group.create_array(name, data=VALUES, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["...", "__zarr", "g/__zarr_x/a"])
def test_names_that_v3_reserves_are_refused(name):
    with pytest.raises(ValueError, match="reserves"):
        zarr_gpu.create_group(objects := {}, path=name)
    assert not objects
    assert zarr_gpu.create_group(objects, path=name, zarr_format=2).path == name


def test_an_absolute_name_stays_inside_the_store(tmp_path):
    zarr_gpu.create_array(tmp_path / "store", str(tmp_path / "out"), data=VALUES)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize(("config", "stored"), [(None, 0), ({"write_empty_chunks": True}, 2)])
def test_config_decides_whether_empty_chunks_are_written(config, stored):
    assert zarr_gpu.create_array(data=np.zeros(4), chunks=2, config=config).nchunks_initialized == stored


@pytest.mark.parametrize("library", [zarr, zarr_gpu])
def test_from_array_keeps_the_layout_and_copies_in_blocks(tmp_path, library, zarr_format, monkeypatch):
    monkeypatch.setattr(tuning, "block_bytes", 200)
    layout = {"shards": (4, 6), "compressors": codecs.GzipCodec()} if zarr_format == 3 else {"order": "F"}
    layout |= {"chunks": (2, 3), "fill_value": 7, "attributes": {"a": 1}, "zarr_format": zarr_format}
    source = library.create_array(tmp_path / "a", data=VALUES, **layout)
    zarr_gpu.from_array(tmp_path / "b", data=source)
    theirs, copy = (zarr.open_array(tmp_path / name, mode="r") for name in "ab")
    assert json.dumps(copy.metadata.to_dict(), default=str) == json.dumps(theirs.metadata.to_dict(), default=str)
    np.testing.assert_array_equal(copy[:], VALUES)
    other = zarr_gpu.from_array(None, data=source, zarr_format=5 - zarr_format)
    assert (other.chunks, other[:].tolist()) == ((2, 3), VALUES.tolist())


@pytest.mark.parametrize("library", [zarr, zarr_gpu])
def test_an_array_is_not_overwritten_from_itself(tmp_path, library):
    source = library.create_array(tmp_path, name="g/a", data=VALUES)
    with pytest.raises(ValueError, match="its own values"):
        zarr_gpu.from_array(tmp_path / "g", data=source, overwrite=True)
    np.testing.assert_array_equal(source[:], VALUES)


def test_a_lazy_source_is_read_before_what_it_may_depend_on_is_overwritten(tmp_path):
    class Doubled:
        shape, dtype = VALUES.shape, VALUES.dtype

        def __getitem__(self, key):
            return 2 * old[key]

        def __array__(self, dtype=None, copy=None):
            return self[...]

    old = zarr_gpu.create_array(tmp_path, data=VALUES)
    np.testing.assert_array_equal(zarr_gpu.create_array(tmp_path, data=Doubled(), overwrite=True)[:], 2 * VALUES)
