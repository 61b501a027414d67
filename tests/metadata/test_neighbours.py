"""What xarray, netCDF, N5 and early zarr-python put in a store."""

import json

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.metadata.documents import N5, V2, in_tensorstore, store_of

REFERENCES = {"_nczarr_array": {"dimension_references": ["/g/x"], "storage": "chunked"}}


@pytest.mark.parametrize(
    ("fields", "attributes", "expected"),
    [
        ({}, {"_ARRAY_DIMENSIONS": ["x"]}, ("x",)),
        ({}, {"_ARRAY_DIMENSIONS": ["x", "y"]}, None),
        ({}, REFERENCES, ("x",)),
        ({"_NCZARR_ARRAY": {"dimrefs": ["/x"]}}, {}, ("x",)),
    ],
)
def test_v2_dimension_names(fields, attributes, expected):
    assert zarr_gpu.open_array(store_of({".zarray": V2 | fields, ".zattrs": attributes})).dimension_names == expected


def test_v2_dimension_names_are_written_for_xarray(tmp_path):
    zarr_gpu.create_array(tmp_path, shape=(2, 3), dtype="f4", zarr_format=2, dimension_names=("y", "x"))
    assert zarr.open_array(tmp_path, mode="r").attrs["_ARRAY_DIMENSIONS"] == ["y", "x"]


@pytest.mark.parametrize("shape", [[1], []])
def test_a_netcdf_scalar_keeps_its_stored_shape(shape):
    attributes = {"_nczarr_array": {"dimension_references": [], "scalar": 1}}
    store = store_of({".zarray": V2 | {"shape": shape, "chunks": [1]}, ".zattrs": attributes}) | {"0": b"\x07\x00"}
    values = zarr_gpu.open_array(store)[...]
    assert (values.shape, values.item()) == (tuple(shape), 7)


def netcdf_store():
    values = {"scale": 0.1, "range": [1, 2], "missing": "NaN", "text": "NaN", "wrong": "x"}
    types = {"scale": "<f4", "range": "<i2", "missing": "<f8", "text": ">S1", "wrong": "<i4"}
    return store_of({".zarray": V2, ".zattrs": values | REFERENCES | {"_nczarr_attr": {"types": types}}})


def test_netcdf_attributes_have_their_declared_types():
    attrs = zarr_gpu.open_array(netcdf_store()).attrs
    expected = [np.float32(0.1), [np.int16(1), np.int16(2)], np.float64("nan"), "NaN", "x"]
    assert repr([attrs[name] for name in ("scale", "range", "missing", "text", "wrong")]) == repr(expected)


def test_a_changed_netcdf_attribute_does_not_keep_its_old_type():
    store = netcdf_store()
    attrs = zarr_gpu.open_array(store, mode="r+").attrs
    attrs.update(scale=1e300, range=np.array([1, 2], "u8"))
    del attrs["missing"]
    assert json.loads(store[".zattrs"])["_nczarr_attr"]["types"] == {"range": "<u8", "text": ">S1", "wrong": "<i4"}
    assert attrs["scale"] == 1e300


def test_a_netcdf_array_is_not_resized_apart_from_its_dimensions():
    with pytest.raises(zarr_gpu.UnsupportedError, match="netCDF"):
        zarr_gpu.open_array(netcdf_store(), mode="r+").resize(8)


def test_n5_is_read_with_its_axes_reversed(tmp_path):
    values = np.arange(20, dtype="u2").reshape(5, 4)
    in_tensorstore(tmp_path / "group/data", "n5", create=True, shape=values.shape, dtype=values.dtype)[...] = values
    (tmp_path / "attributes.json").write_text('{"n5": "4.0.0", "by": "us"}')
    root = zarr_gpu.open_group(tmp_path)
    assert (dict(root.attrs), [path for path, _ in root.members(None)]) == ({"by": "us"}, ["group", "group/data"])
    np.testing.assert_array_equal(root["group"]["data"][:], values.T)


def test_n5_names_and_attributes():
    array = zarr_gpu.open_array(store_of({"attributes.json": N5 | {"axes": ["x", "y"]}}))
    assert (array.shape, array.dimension_names, list(array.attrs)) == ((3, 4), ("y", "x"), ["axes"])


@pytest.mark.parametrize("mode", ["r+", "a"])
def test_n5_cannot_be_opened_for_writing(mode):
    with pytest.raises(zarr_gpu.ReadOnlyError, match="N5"):
        zarr_gpu.open_array(store_of({"attributes.json": N5}), mode=mode)


def undeclared(path, separator, first_row):
    values = np.arange(16).reshape(4, 4) * (np.arange(4) >= first_row)[:, None]
    encoding = {"name": "v2", "separator": separator}
    zarr.create_array(path, data=values, chunks=(2, 2), zarr_format=2, chunk_key_encoding=encoding)
    document = json.loads((path / ".zarray").read_text())
    del document["dimension_separator"]
    (path / ".zarray").write_text(json.dumps(document))
    return values


@pytest.mark.parametrize("first_row", [0, 2])
@pytest.mark.parametrize("separator", [".", "/"])
def test_an_undeclared_separator_is_found_and_kept_to(tmp_path, separator, first_row):
    values = undeclared(tmp_path, separator, first_row)
    (tmp_path / "notes.txt").write_text("a stray file")
    array = zarr_gpu.open_array(tmp_path, mode="r+")
    np.testing.assert_array_equal(array[:], values)
    array.attrs["a"] = 1
    array.append(values)
    assert (tmp_path / f"3{separator}1").is_file()
    np.testing.assert_array_equal(zarr_gpu.open_array(tmp_path)[4:], values)


@pytest.mark.parametrize("separator", [".", "/"])
def test_finding_the_separator_lists_nothing_when_the_first_chunk_is_there(tmp_path, separator, monkeypatch):
    values = undeclared(tmp_path, separator, 0)
    monkeypatch.setattr(zarr_gpu.LocalStore, "list_sizes", None)
    monkeypatch.setattr(zarr_gpu.LocalStore, "list_dir", None)
    np.testing.assert_array_equal(zarr_gpu.open_array(tmp_path)[:], values)
