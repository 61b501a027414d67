import json
import zipfile
from collections import Counter

import fsspec
import numcodecs
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, count_writes, files, noise, stored
from tests.stores.http_server import serve
from zarr_gpu import copy
from zarr_gpu.engine.blocks.sources import StoredSource

VALUES = noise((12, 10, 9), "uint16")
RECORDS = np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f4")])
MEMBERS = {
    "volume": VALUES,
    "deep/er/line": np.linspace(0, 1, 7),
    "deep/text": np.array(["a", "", "ü"], "T"),
    "scalar": np.array(5, "int8"),
    "empty": np.zeros((0, 3), "bool"),
    "times": np.array(["2020-01-01", "NaT"], "M8[s]"),
}
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrFutureWarning", "ignore::zarr.errors.ZarrUserWarning")


def hierarchy(folder, zarr_format):
    root = zarr_gpu.create_group(folder, zarr_format=zarr_format, attributes={"title": "all"}, durable=False)
    root.create_group("deep", attributes={"level": 1})
    for path, values in MEMBERS.items():
        root.create_array(path, data=values, chunks=4, attributes={"path": path})
    return root


def assert_is_copy(folder, zarr_format=3):
    root = zarr.open_group(folder, mode="r")
    assert (root.metadata.zarr_format, dict(root.attrs)) == (zarr_format, {"title": "all"})
    assert dict(root["deep"].attrs) == {"level": 1}
    for path, values in MEMBERS.items():
        np.testing.assert_array_equal(root[path][...], values, strict=True)
        assert dict(root[path].attrs) == {"path": path}


def reads_of(monkeypatch):
    boxes, read = [], StoredSource.read
    monkeypatch.setattr(StoredSource, "read", lambda self, box, out: boxes.append(box) or read(self, box, out))
    return boxes


@pytest.mark.parametrize(("old", "asked", "new"), [(2, None, 3), (3, None, 3), (3, 2, 2), (2, 2, 2)])
def test_a_hierarchy_is_copied_with_its_attributes(tmp_path, old, asked, new):
    hierarchy(tmp_path / "a", old)
    result = copy(tmp_path / "a", tmp_path / "b", zarr_format=asked, durable=False)
    assert (result.read_only, result["volume"].chunks) == (False, (4, 4, 4))
    assert_is_copy(tmp_path / "b", new)


def test_from_and_to_zip_files(tmp_path):
    hierarchy(tmp_path / "a", 2)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for key, data in files(tmp_path / "a").items():
            archive.writestr(key, data)
    copy(tmp_path / "a.zip", tmp_path / "b.zip", durable=False)
    with zarr.storage.ZipStore(tmp_path / "b.zip") as store:
        assert_is_copy(store)


def test_from_a_server_that_cannot_list_and_consolidated_again(tmp_path):
    zarr_gpu.consolidate_metadata(hierarchy(tmp_path / "a", 2).store)
    with serve(tmp_path) as server:
        copy(f"{server.url}/a", tmp_path / "b", memory_bytes=8000, resume=True)
    assert_is_copy(tmp_path / "b")
    assert len(zarr.open_consolidated(tmp_path / "b").members(max_depth=None)) == len(MEMBERS) + 2


def test_from_n5(tmp_path):
    metadata = {"dimensions": [9, 10, 12], "blockSize": [3, 4, 5], "dataType": "uint16", "axes": ["x", "y", "z"]}
    spec = {
        "driver": "n5",
        "kvstore": f"file://{tmp_path}/a/raw",
        "metadata": metadata | {"compression": {"type": "gzip"}},
    }
    tensorstore.open(spec, create=True).result()[:3, 4:, 5:] = VALUES.T[:3, 4:, 5:]
    (tmp_path / "a" / "attributes.json").write_text('{"n5": "2.0.0"}')
    copy(tmp_path / "a", tmp_path / "b", memory_bytes=1000)
    result, expected = zarr.open_group(tmp_path / "b")["raw"], np.zeros_like(VALUES)
    expected[5:, 4:, :3] = VALUES[5:, 4:, :3]
    np.testing.assert_array_equal(result[...], expected)
    assert result.metadata.dimension_names == ("z", "y", "x")


def test_xarray_sees_the_same_data_set_in_v3(tmp_path):
    values = np.array([[1.5, np.nan], [0, 4]])
    dataset = xarray.Dataset(dict.fromkeys("abc", (("y", "x"), values)), {"x": [0, 1], "t": 3})
    encoding = {"a": {"_FillValue": -9.0}, "b": {"_FillValue": -1, "dtype": "int16", "scale_factor": 0.5}}
    dataset.to_zarr(tmp_path / "a", zarr_format=2, encoding=encoding)
    copy(tmp_path / "a", tmp_path / "b")
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path / "b", chunks=None), dataset)


@pytest.mark.parametrize("memory_bytes", [1, 3000, None])
def test_rechunking_resharding_and_recompressing(device, tmp_path, monkeypatch, memory_bytes):
    source = stored(None, VALUES, (1, 10, 9), device=device, fill_value=7, dimension_names=["z", "y", "x"])
    writes = count_writes(monkeypatch)
    copy(source, tmp_path, chunks=(6, 2, 3), shards=(12, 4, 6), compressors="lz4", memory_bytes=memory_bytes)
    result = zarr.open_array(tmp_path)
    np.testing.assert_array_equal(result[...], VALUES)
    assert (result.chunks, result.shards, result.fill_value) == ((6, 2, 3), (12, 4, 6), 7)
    assert result.metadata.dimension_names == ("z", "y", "x")
    assert list(writes.values()) == [1] * 6


@pytest.mark.parametrize(
    ("old", "new", "memory_bytes", "most"),
    [((1, 48, 48), (48, 4, 4), 48**3, 1), ((1, 48, 48), (48, 4, 4), 48**3 // 3, 4), ((6,) * 3, (4,) * 3, 8 * 12**3, 1)],
)
def test_source_chunks_are_decoded_no_more_often_than_memory_demands(monkeypatch, old, new, memory_bytes, most):
    source, boxes = zarr_gpu.create_array(shape=(48,) * 3, dtype="uint8", chunks=old), reads_of(monkeypatch)
    copy(source, None, chunks=new, fill_value=1, memory_bytes=memory_bytes, **PLAIN)
    decodes = np.zeros(source.cdata_shape, int)
    for box in boxes:
        decodes[tuple(slice(part.start // n, -(-part.stop // n)) for part, n in zip(box, old, strict=True))] += 1
    assert 1 <= decodes.min() <= decodes.mean() <= most


def test_a_vast_sparse_array_costs_what_is_stored(device, monkeypatch):
    source = zarr_gpu.create_array(shape=(10**15, 10**15), dtype="int16", chunks=(4, 4), fill_value=3, device=device)
    corners = [(0, 0), (10**15 - 4, 10**9), (10**7, 10**15 - 4)]
    for y, x in corners:
        source[y : y + 4, x : x + 4] = noise((4, 4))
    boxes = reads_of(monkeypatch)
    result = copy(source, None, chunks=(3, 5), progress=lambda done, total: None)
    assert sum((y.stop - y.start) * (x.stop - x.start) for y, x in boxes) <= 3 * 6 * 10
    np.testing.assert_array_equal(result.with_device("cpu").read_boxes(corners, (4, 4)), [noise((4, 4))] * 3)


def half_stored(store, **keywords):
    array = zarr_gpu.create_array(store, shape=(8, 8), dtype="float32", chunks=2, **keywords)
    array[1:3, 5:] = 2
    return array


@pytest.mark.parametrize(
    ("old", "layout"),
    [
        (7, {}),
        (7, {"fill_value": 0}),
        (-0.0, {"fill_value": 0}),
        (np.nan, {"dtype": "float64"}),
        (7, {"dtype": "uint8"}),
    ],
)
def test_absent_chunks_keep_their_value(old, layout):
    source = half_stored(None, fill_value=old)
    result = copy(source, None, chunks=(3, 3), memory_bytes=300, **layout)
    assert result[...].tobytes() == source[...].astype(result.dtype).tobytes()


def test_absent_chunks_clear_an_open_target_or_raise_if_asked():
    source, target = half_stored(None), stored(None, noise((8, 8)), 2)
    np.testing.assert_array_equal(copy(source, target, memory_bytes=300)[...], source[...])
    assert copy(source, None, memory_bytes=300, write_empty_chunks=True).nchunks_initialized == 16
    with pytest.raises(zarr_gpu.NodeNotFoundError):
        copy(source.with_config({"missing": "raise"}), None, memory_bytes=300)


@pytest.mark.parametrize("seed", range(12))
def test_a_few_chunks_in_large_shards_are_copied_without_the_rest(monkeypatch, seed):
    rng, read, items = np.random.default_rng(seed), StoredSource.read, []
    source = zarr_gpu.create_array(
        {}, shape=(250, 190), dtype="int64", chunks=(8, 8), shards=[(64, 96), None][seed % 2]
    )
    for y, x in [*rng.integers(0, 60, (1, 2)), *rng.integers((130, 100), (250, 190), (1, 2))]:
        source[y, x] = 7
    monkeypatch.setattr(StoredSource, "read", lambda self, box, out: items.append(out.size) or read(self, box, out))
    result = copy(source, None, chunks=(6, 5), shards=(60, 50), memory_bytes=1)
    np.testing.assert_array_equal(result[...], source[...])
    assert sum(items) <= 2 * 18 * 15


def test_a_damaged_index_of_a_sparse_shard_is_not_taken_for_an_empty_one():
    source = zarr_gpu.create_array(objects := {}, shape=2000, dtype="int32", chunks=100, shards=1000)
    objects["c/1"] = b"torn"
    with pytest.raises(zarr_gpu.CorruptChunkError, match="c/1"):
        copy(source, None, memory_bytes=1)


def test_zeros_are_stored_in_a_copy_that_has_no_fill_value():
    source = stored(None, np.zeros((8, 8), "int32"), 2)
    assert copy(source, None, zarr_format=2, fill_value=None, memory_bytes=300).nchunks_initialized == 16


def test_a_listing_that_shows_nothing_is_not_believed(monkeypatch):
    source = half_stored(None)
    monkeypatch.setattr(source.store, "list_keys", lambda prefix: iter(()))
    np.testing.assert_array_equal(copy(source, None, memory_bytes=300)[...], source[...])


@pytest.mark.parametrize("folder", ["c", "c/0"])
def test_chunks_behind_a_link_to_nothing_are_not_taken_for_absent(tmp_path, folder):
    source = half_stored(tmp_path / "a")
    (tmp_path / "a" / folder).rename(tmp_path / "unmounted")
    (tmp_path / "a" / folder).symlink_to(tmp_path / "disk")
    with pytest.raises(zarr_gpu.StoreError, match="link to nothing"):
        copy(source, None, memory_bytes=300)


def test_chunks_behind_a_link_that_a_listing_does_not_follow_are_copied(tmp_path):
    expected = half_stored(tmp_path / "a")[...]
    (tmp_path / "a/c").rename(tmp_path / "disk")
    (tmp_path / "a/c").symlink_to(tmp_path / "disk")
    source = zarr_gpu.open_array(fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file").get_mapper("a"))
    np.testing.assert_array_equal(copy(source, None, memory_bytes=300)[...], expected)


def test_views_fields_and_other_arrays(device, tmp_path):
    source = stored(None, VALUES, device=device)
    theirs = zarr.create_group(tmp_path).create_array("a", data=VALUES, attributes={"k": 1})
    for given, expected in [
        (source.lazy[2:, ::-3, 4], VALUES[2:, ::-3, 4]),
        (source.lazy.oindex[[5, 1, 1], :, [0, 8]], VALUES[[5, 1, 1]][:, :, [0, 8]]),
        (stored(None, RECORDS, zarr_format=2), RECORDS),
        (stored(None, RECORDS, device=device).lazy["b"], RECORDS["b"]),
        (source[...], VALUES),
        (theirs, VALUES),
    ]:
        result = copy(given, None, chunks=6, memory_bytes=8000, **PLAIN)
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)
    assert dict(result.attrs) == dict(copy(zarr.open_group(tmp_path), None)["a"].attrs) == {"k": 1}


def test_codecs_are_kept_within_a_format_and_objects_need_theirs(tmp_path):
    source = stored(tmp_path / "a", VALUES, shards=8, compressors="gzip", order="F", attributes={"k": [1]})
    copy(source, tmp_path / "b")
    assert json.loads(files(tmp_path / "b")["zarr.json"]) == json.loads(files(tmp_path / "a")["zarr.json"])
    objects = np.array([{"a": 1}, [2, 3]], object)
    source = stored(None, objects, filters=[numcodecs.JSON()], zarr_format=2)
    assert copy(source, None, zarr_format=2)[...].tolist() == objects.tolist()
    with pytest.raises(zarr_gpu.UnsupportedError, match="pass zarr_format=2"):
        copy(source, None)
    assert copy(stored(None, np.array([b"ab", b""], object), zarr_format=2), None)[...].tolist() == [b"ab", b""]


def test_a_grid_in_a_hierarchy_is_for_the_arrays_of_its_rank(tmp_path):
    result = copy(hierarchy(None, 3), tmp_path, chunks=(2, 5, 3), shards=(4, 5, 9), durable=False)
    assert (result["volume"].shards, result["deep/er/line"].chunks) == ((4, 5, 9), (4,))
    assert_is_copy(tmp_path)
    assert copy(result, None, chunks="auto", shards="auto")["volume"].chunks == VALUES.shape


@pytest.mark.parametrize("overwrite", [False, True])
def test_nothing_is_copied_onto_or_into_its_source(tmp_path, overwrite):
    root = hierarchy(tmp_path / "a", 3)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    zarr_gpu.create_group(tmp_path / "other")
    (tmp_path / "other" / "member").symlink_to(tmp_path / "a" / "deep")
    before = files(tmp_path / "a")
    for source, target, path in [
        (root, tmp_path / "a", None),
        (root, tmp_path / "link", "backup"),
        (root["volume"], tmp_path, "link"),
        (root["volume"].lazy[1:], tmp_path / "a" / "volume", None),
        (root["volume"], tmp_path / "a" / "volume" / "c" / "new", None),
        (tmp_path / "link" / "deep", f"file://{tmp_path}/a", None),
        (tmp_path / "other", tmp_path / "a" / "deep", None),
    ]:
        with pytest.raises(ValueError, match="its own source"):
            copy(source, target, path=path, overwrite=overwrite)
    with pytest.raises(ValueError, match="its own source"):
        copy(root["volume"].lazy[::-1], root["volume"])
    assert files(tmp_path / "a") == before
    np.testing.assert_array_equal(copy(root["volume"], tmp_path / "a", path="volume2")[...], VALUES)


@pytest.mark.parametrize(
    ("layout", "error", "message"),
    [
        ({"shards": (5, 5, 5)}, zarr_gpu.MetadataError, "volume"),
        ({"chunks": (1, 1, 1, 1)}, ValueError, "no array"),
        ({"dtype": "uint8"}, TypeError, "is a group"),
        ({"compressors": "nonsense"}, zarr_gpu.UnsupportedError, "nonsense"),
        ({"chunk": 3}, TypeError, "chunk"),
    ],
)
def test_a_layout_that_one_member_refuses_changes_nothing(layout, error, message):
    stored(objects := {}, VALUES)
    before = Counter(objects.items())
    with pytest.raises(error, match=message):
        copy(hierarchy(None, 3), objects, overwrite=True, **layout)
    assert Counter(objects.items()) == before


def test_an_existing_target_needs_overwrite():
    stored(objects := {}, VALUES)
    with pytest.raises(zarr_gpu.NodeExistsError):
        copy(half_stored(None), objects)
    with pytest.raises(ValueError, match="has shape"):
        copy(half_stored(None), zarr_gpu.open_array(objects, mode="r+"))
    assert copy(half_stored(None), objects, overwrite=True)[...].sum() == 12


@pytest.mark.parametrize("opening", [lambda store: store, zarr_gpu.open, lambda store: zarr.open(store, mode="r")])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_compressed_tiff_stays_compressed(tmp_path, opening, zarr_format):
    values = noise((5, 40, 48), "uint16")
    tifffile.imwrite(tmp_path / "a.tif", values, compression="zlib", tile=(16, 16))
    with tifffile.imread(tmp_path / "a.tif", aszarr=True) as store:
        copy(opening(store), tmp_path / "a", zarr_format=zarr_format)
        assert copy(opening(store), None, compressors=None).compressors == ()
        for array in zarr.open_array(store, mode="r"), zarr_gpu.open_array(store):
            for made in zarr_gpu.from_array(None, data=array), zarr_gpu.create_array(None, data=array):
                assert "zstd" in repr(made.compressors)
                np.testing.assert_array_equal(np.asarray(made), values, strict=True)
            assert "zstd" in repr(zarr_gpu.zeros_like(array).compressors)
    found = zarr.open_array(tmp_path / "a")
    np.testing.assert_array_equal(found[...], values, strict=True)
    assert "zstd" in repr(found.compressors).lower()
    assert copy(zarr.create_array({}, data=values, compressors=None), None).compressors == ()


def test_a_source_that_gives_less_than_it_is_asked_for_is_refused():
    class Short:
        shape, dtype = (4, 3), np.dtype("int32")

        def __getitem__(self, box):
            return noise((1, 3))

    with pytest.raises(ValueError, match=r"of the Short has the shape \(1, 3\)"):
        copy(Short(), None)
