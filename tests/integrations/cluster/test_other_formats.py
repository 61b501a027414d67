"""Arrays of HDF5 and TileDB as sources. They are here with the other tests that need large packages."""

import h5py
import numpy as np
import pytest
import tiledb
import zarr

import zarr_gpu
from tests.imaging.support import Interruption, noise, stop_at

VALUES = noise((20, 30), "uint16")


@pytest.mark.parametrize("layout", [{}, {"chunks": (5, 10), "compression": "gzip", "dtype": ">u2"}])
def test_hdf5(tmp_path, layout):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES, **layout)
    with h5py.File(tmp_path / "a.h5") as file:
        zarr_gpu.copy(file["a"], tmp_path / "a", memory_bytes=1)
        assert zarr_gpu.statistics(file["a"]).max == VALUES.max()
    found = zarr.open_array(tmp_path / "a")
    np.testing.assert_array_equal(found[...], VALUES)
    assert (found.chunks, bool(found.compressors)) == (layout.get("chunks", VALUES.shape), True)


def write_tiledb(folder, names, start=0):
    axes = [tiledb.Dim(name, (start, start + size - 1), 10, dtype="int32") for name, size in (("y", 20), ("x", 30))]
    schema = tiledb.ArraySchema(tiledb.Domain(*axes), [tiledb.Attr(name, "uint16") for name in names])
    tiledb.Array.create(uri := str(folder / "tiles"), schema)
    with tiledb.open(uri, "w") as array:
        array[:] = {name: VALUES + index for index, name in enumerate(reversed(names))} if names[0] else VALUES
    return uri


@pytest.mark.parametrize(("names", "start"), [([""], 0), (["a"], 1), (["a", "b"], -5)])
def test_tiledb(tmp_path, names, start):
    uri = write_tiledb(tmp_path, names, start)
    with tiledb.open(uri, attr=names[-1] if len(names) > 1 else None) as array:
        zarr_gpu.copy(array, tmp_path / "a", memory_bytes=1)
    found = zarr.open_array(tmp_path / "a")
    np.testing.assert_array_equal(found[...], VALUES, strict=True)
    assert (found.chunks, bool(found.compressors)) == ((10, 10), True)


def test_tiledb_needs_one_attribute(tmp_path):
    with tiledb.open(write_tiledb(tmp_path, ["a", "b"])) as array, pytest.raises(TypeError, match="attr=name"):
        zarr_gpu.copy(array, None)


@pytest.mark.parametrize("changes", [False, True])
def test_a_resumed_copy_notices_a_write_to_tiledb(tmp_path, changes):
    uri, keywords = write_tiledb(tmp_path, [""]), {"resume": "named", "memory_bytes": 1, "overwrite": True}
    with tiledb.open(uri) as array, pytest.raises(Interruption):
        zarr_gpu.copy(array, tmp_path / "a", progress=stop_at(0.6), **keywords)
    if changes:
        with tiledb.open(uri, "w") as array:
            array[:1, :1] = np.full((1, 1), 999, "uint16")
    reports = []
    with tiledb.open(uri) as array:
        copied = zarr_gpu.copy(array, tmp_path / "a", progress=lambda done, _: reports.append(done), **keywords)
        np.testing.assert_array_equal(copied[...], array[:])
    assert (reports[0] == 0) == changes
