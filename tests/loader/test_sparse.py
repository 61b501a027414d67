import pickle
import tracemalloc
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.loader.support import joined
from tests.project.processes import run_python
from tests.values import assert_same, is_cupy, to_host

sparse = pytest.importorskip("scipy.sparse")


def as_scipy(matrix, device):
    assert is_cupy(matrix.data) == (device != "cpu")
    parts = to_host(matrix.data), to_host(matrix.indices), to_host(matrix.indptr)
    return getattr(sparse, f"{matrix.format}_matrix")(parts, shape=matrix.shape)


def random_matrix(shape=(20, 45), dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    density = rng.choice([0, 0.1, 1], (shape[0], 1))
    return sparse.csr_matrix((rng.integers(1, 100, shape) * (rng.random(shape) < density)).astype(dtype))


def write(path, matrix, device="cpu", index_dtype="int32", attributes=None, **replaced):
    attributes = {"encoding-type": f"{matrix.format}_matrix", "shape": list(matrix.shape)} | (attributes or {})
    group = zarr.create_group(path, attributes=attributes)
    parts = {"data": matrix.data, "indices": matrix.indices.astype(index_dtype), "indptr": matrix.indptr}
    for name, values in (parts | replaced).items():
        group.create_array(name, shape=values.shape, dtype=values.dtype, chunks=(100,) * values.ndim)[...] = values
    return zg.open_group(path, mode="r", device=device)


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_a_matrix_is_read_whole_or_by_rows_in_its_own_format(device, format, tmp_path, monkeypatch):
    monkeypatch.setattr("zarr_gpu.loader.sparse.SLAB_ENTRIES", 100)
    matrix = random_matrix().asformat(format)
    group = write(tmp_path, matrix, device, "int64" if format == "csr" else "uint16")
    for rows in (None, slice(3, 11), [19, 0, 1, 1, 7], np.arange(20) % 3 == 0, []):
        found = as_scipy(zg.read_sparse(group, rows), device)
        assert (found.format, found.dtype) == (format, "float32")
        assert np.array_equal(found.toarray(), matrix.toarray()[slice(None) if rows is None else rows])


def test_integers_become_floats_only_where_the_matrix_class_lacks_them(device, tmp_path):
    group = write(tmp_path, random_matrix(dtype="int32"), device)
    assert zg.read_sparse(group).data.dtype == ("int32" if device == "cpu" else "float64")
    assert zg.read_sparse(group, dtype="float32").data.dtype == "float32"


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_a_matrix_may_be_empty(device, format, shape, tmp_path):
    group = write(tmp_path, sparse.csr_matrix(shape, dtype="float32").asformat(format), device)
    for rows in (None, slice(None)):
        assert np.array_equal(as_scipy(zg.read_sparse(group, rows), device).toarray(), np.zeros(shape))
    assert sum(to_host(batch["x"]).size for batch in zg.Loader(zg.Rows({"x": group}), 2)) == np.prod(shape)


@pytest.mark.skipif(not find_spec("anndata"), reason="needs anndata")
def test_what_anndata_writes_is_read(tmp_path):
    matrix = random_matrix()
    sparse.save_npz(tmp_path / "x.npz", matrix)
    script = """
import anndata, scipy.sparse
x = scipy.sparse.load_npz("x.npz")
anndata.AnnData(x, layers={"by_gene": x.tocsc()}).write_zarr("cells.zarr")
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for path in ("X", "layers/by_gene"):
        assert np.array_equal(zg.read_sparse(tmp_path / "cells.zarr" / path).toarray(), matrix.toarray())


@pytest.mark.parametrize("shuffle", [True, False, "exact"])
def test_rows_makes_dense_batches_of_several_matrices(device, shuffle, tmp_path):
    matrices = [random_matrix((9, 45), "uint8", seed) for seed in range(3)]
    groups = [write(tmp_path / "a", matrices[0], device), write(tmp_path / "b", matrices[1].tocsc(), device)]
    casts = [zg.Cast(each, "float16", scale=0.5) for each in (*groups, matrices[2])]
    expected, seen = (sparse.vstack(matrices).toarray() * 0.5).astype("float16"), []
    for batch in zg.Loader(zg.Rows({"x": casts, "row": np.arange(27)}, buffer_bytes=256 * 16), 10, shuffle=shuffle):
        assert_same(batch["x"], expected[to_host(batch["row"])], device)
        seen += batch["row"].tolist()
    assert sorted(seen) == list(range(27))


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
@pytest.mark.parametrize("slab_entries", [60, 10**6])
def test_a_csc_matrix_is_turned_by_rows_a_slab_at_a_time(device, dtype, slab_entries, tmp_path, monkeypatch):
    monkeypatch.setattr("zarr_gpu.loader.sparse.SLAB_ENTRIES", slab_entries)
    monkeypatch.setattr("zarr_gpu.loader.sparse._CHUNK_ENTRIES", 50)
    rng = np.random.default_rng(0)
    values = (rng.integers(1, 99, (30, 25)) * (rng.random((30, 25)) < 0.3)).astype(dtype)
    values[:2] = values[:, -3:] = 0
    matrix = sparse.csc_matrix(values.astype("float32"))
    group = zg.create_group(tmp_path, attributes={"encoding-type": "csc_matrix", "shape": [30, 25]})
    group["data"], group["indices"], group["indptr"] = matrix.data.astype(dtype), matrix.indices, matrix.indptr
    sampler = zg.Rows({"x": zg.open_group(tmp_path, device=device), "row": np.arange(30)})
    for each in (sampler, pickle.loads(pickle.dumps(sampler))):
        (batch,) = zg.Loader(each, 30)
        assert_same(batch["x"], values[to_host(batch["row"])], device)


def test_a_large_csc_matrix_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("zarr_gpu.loader.sparse.SLAB_ENTRIES", 1 << 17)
    matrix = sparse.csc_matrix(np.ones((1000, 1000)))
    group = zg.create_group(tmp_path, attributes={"encoding-type": "csc_matrix", "shape": [1000, 1000]})
    for name in ("data", "indices", "indptr"):
        group.create_array(name, data=getattr(matrix, name), chunks=(1 << 15,), shards=None)
    tracemalloc.start()
    try:
        sampler = zg.Rows({"x": group})
        assert tracemalloc.get_traced_memory()[1] < matrix.data.nbytes + matrix.indices.nbytes
    finally:
        tracemalloc.stop()
    assert zg.Dataset(sampler)[999]["x"].sum() == 1000


def test_a_group_gives_its_sparse_members_too(tmp_path):
    matrix, group = random_matrix((5, 7)), zg.create_group(tmp_path)
    group["y"] = np.arange(5)
    group.create_group("notes")
    alone = write(tmp_path / "X", matrix, "cpu")
    found = joined(zg.Loader(zg.Rows(zg.open_group(tmp_path)), 5))
    assert list(found) == ["X", "y"]
    assert np.array_equal(found["X"], matrix.toarray()[found["y"]])
    with pytest.raises(TypeError, match="needs a name"):
        zg.Rows(alone)


def test_windows_of_a_sparse_matrix_are_dense(device, tmp_path):
    matrix = random_matrix((5, 7))
    found = joined(zg.Loader(zg.Windows({"x": write(tmp_path, matrix, device)}, [0, 1]), 4, shuffle=False))
    assert np.array_equal(found["x"], matrix.toarray()[np.arange(4)[:, None] + [0, 1]])


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "bfloat16", "complex128"])
def test_unsorted_and_repeated_columns_add_up(device, dtype, tmp_path):
    rng, falling = np.random.default_rng(0), np.arange(40)[::-1]
    indices = np.concatenate([rng.integers(0, 40, 70), falling, np.sort(rng.integers(0, 40, 50))])
    matrix = sparse.csr_matrix((rng.integers(0, 5, 160).astype("float32"), indices, [0, 70, 110, 160]), shape=(3, 40))
    (batch,) = zg.Loader(zg.Rows({"x": zg.Cast(write(tmp_path, matrix, device), dtype)}), 3, shuffle=False)
    assert_same(batch["x"], matrix.toarray().astype(getattr(ml_dtypes, dtype, dtype)), device)


SMALL = sparse.csr_matrix(np.array([[1, 0, 2], [0, 3, 0]], "float32"))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        ({"indices": np.array([0, 3, 1], "int32")}, zg.CorruptChunkError, r"indices\[1\] is not from 0 to 2"),
        ({"indices": np.array([0, 2, -1], "int32")}, zg.CorruptChunkError, r"indices\[2\]"),
        ({"indices": np.array([1 << 32, 2, 1])}, zg.CorruptChunkError, r"indices\[0\]"),
        ({"indptr": np.array([0, 3, 2])}, zg.CorruptChunkError, "indptr does not rise"),
        ({"indptr": np.array([0, 2, 1 << 50])}, zg.CorruptChunkError, "indptr does not rise"),
        ({"indptr": np.array([-1, 2, 3])}, zg.CorruptChunkError, "indptr does not rise"),
        ({"indptr": np.array([0, 3])}, zg.MetadataError, "have the shapes"),
        ({"indices": np.array([0.0, 2, 1])}, zg.MetadataError, "must hold integers"),
        ({"attributes": {"shape": [2, 3, 1]}}, zg.MetadataError, "cannot have the shape"),
        ({"attributes": {"shape": "2x3"}}, zg.MetadataError, "shape"),
        ({"attributes": {"encoding-type": "dataframe"}}, zg.MetadataError, "encoding-type"),
    ],
)
def test_damage_is_named(device, damage, error, message, tmp_path):
    group = write(tmp_path / "X", SMALL, device, **damage)
    for read in (zg.read_sparse, lambda group: list(zg.Loader(zg.Rows({"x": group}), 2))):
        with pytest.raises(error, match=f"X: .*{message}"):
            read(group)


def test_an_offset_would_fill_the_zeros_and_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no offset"):
        zg.Rows({"x": zg.Cast(write(tmp_path, SMALL), offset=1)})


def test_a_matrix_too_wide_for_cupy_is_refused(gpu, tmp_path):
    group = write(tmp_path, SMALL, "cuda", attributes={"shape": [2, 1 << 31]})
    with pytest.raises(zg.UnsupportedError, match="at most 2,147,483,647"):
        zg.read_sparse(group)
    assert zg.read_sparse(group.with_device("cpu")).shape == (2, 1 << 31)
