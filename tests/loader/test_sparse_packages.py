"""A package that a sparse matrix needs is asked for before the matrix is read."""

import sys

import numpy as np
import pytest

import zarr_gpu as zg


def unreadable(folder, kind, device):
    group = zg.create_group(folder, attributes={"encoding-type": kind, "shape": [2, 2]})
    group["data"], group["indices"], group["indptr"] = np.ones(1, "f4"), np.array([1]), np.array([0, 1, 1])
    (folder / "data/c/0").write_bytes(b"reading this raises CorruptChunkError")
    return zg.open_group(folder, mode="r", device=device)


def test_cusparse_is_named_with_its_extra(tmp_path, gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupyx.cusparse", None)
    monkeypatch.delitem(vars(sys.modules["cupyx"]), "cusparse", raising=False)
    with pytest.raises(
        zg.DeviceError, match="needs cuSPARSE and nvJitLink; install the sparse-cuda12 or sparse-cuda13"
    ):
        zg.read_sparse(unreadable(tmp_path, "csr_matrix", "cuda"))


@pytest.mark.parametrize(("kind", "rows"), [("csr_matrix", None), ("csc_matrix", [0])])
def test_scipy_is_named_with_its_extra(tmp_path, kind, rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(zg.UnsupportedError, match="install the sparse extra"):
        zg.read_sparse(unreadable(tmp_path, kind, "cpu"), rows)
