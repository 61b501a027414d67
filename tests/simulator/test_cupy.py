"""Users' CuPy code against NumPy and SciPy. Most of these run on a real GPU too."""

import ctypes
import pickle
from importlib import import_module

import numpy as np
import pytest
from scipy import ndimage

from tests.values import assert_same, is_cupy

VALUES = np.random.default_rng(0).normal(size=(12, 70))
WITH_NAN = np.where(VALUES > 1, np.nan, VALUES.round(1) + 0.05)
EXACT = {
    "slices": lambda xp, x: x[1:, ::-2].T.reshape(-1)[[0, 3]],
    "a mask": lambda xp, x: x[x > 0.5].astype("f2"),
    "assignment": lambda xp, x: (x.__setitem__((xp.asarray([1, 2]), 0), 9), x)[-1],
    "argmax": lambda xp, x: x.argmax(axis=1),
    "sort": lambda xp, x: xp.sort(x, axis=0),
    "argsort": lambda xp, x: xp.argsort(x.astype("i1"), kind="stable"),
    "lexsort": lambda xp, x: xp.lexsort(x[:3].astype("i1")),
    "argpartition": lambda xp, x: xp.argpartition(x.ravel(), 5)[5],
    "median": lambda xp, x: xp.median(x.ravel().repeat(19)[: 40 * 399].reshape(40, 399), axis=1),
    "unique": lambda xp, x: xp.unique(x.astype("i1")),
    "histogram": lambda xp, x: xp.histogram(x, xp.asarray([-1.0, 0.0, 2.0]))[0],
    "pickle and DLPack": lambda xp, x: pickle.loads(pickle.dumps(xp.from_dlpack(x))),
}
ROUNDED = {
    "functions": lambda xp, x: xp.exp(xp.sin(x * 1e6)),
    "sums": lambda xp, x: x.sum(axis=0) + x.cumsum()[-1],
    "dot": lambda xp, x: x[:5].T @ x[5:10, :9],
    "stacked products": lambda xp, x: x.reshape(4, 3, 70) @ x.reshape(4, 70, 3),
    "broadcast products": lambda xp, x: x.reshape(2, 2, 3, 70) @ x[:6].reshape(2, 1, 70, 3),
    "Fortran order": lambda xp, x: xp.asfortranarray(x).T.ravel(),
    "fft": lambda xp, x: xp.fft.irfft2(xp.fft.rfft2(x, norm="ortho")),
    "solve": lambda xp, x: xp.linalg.solve(x[:, :12], x[:, 12:]),
}


@pytest.mark.parametrize("name", EXACT)
def test_cupy_gives_numpys_bits(gpu, name):
    assert_same(EXACT[name](gpu.xp, gpu.xp.asarray(VALUES)), EXACT[name](np, VALUES.copy()), "cuda")


@pytest.mark.parametrize("name", ROUNDED)
def test_cupy_gives_numpys_values(gpu, machine, name):
    """Only on the simulator: a real GPU needs cuBLAS, cuFFT and cuSOLVER, which our extras do not bring."""
    found = ROUNDED[name](gpu.xp, gpu.xp.asarray(VALUES))
    assert is_cupy(found)
    np.testing.assert_allclose(found.get(), ROUNDED[name](np, VALUES), rtol=1e-9, atol=1e-11)


def test_nan_sorts_last_in_both_directions(gpu, machine):
    values = gpu.xp.asarray(WITH_NAN)
    assert_same(gpu.xp.sort(values), np.sort(WITH_NAN), "cuda")
    np.testing.assert_array_equal(gpu.xp.sort(values, descending=True).get(), -np.sort(-WITH_NAN))


@pytest.mark.parametrize(
    "program",
    [
        lambda module, x: module.median_filter(x, 3),
        lambda module, x: module.zoom(x, 1.5, order=1),
        lambda module, x: module.label(x > 0.5)[0],
    ],
    ids=["median_filter", "zoom", "label"],
)
def test_ndimage_gives_scipys_values(gpu, program):
    found = program(import_module("cupyx.scipy.ndimage"), gpu.xp.asarray(VALUES))
    np.testing.assert_allclose(found.get(), program(ndimage, VALUES), atol=1e-12)


def test_random_numbers_follow_their_seed_and_their_distribution(gpu, machine):
    def draw(seed):
        state = gpu.xp.random.RandomState(seed)
        return state.normal(3, 2, 9999).get(), state.rand(9999).get(), state.choice(50, 50, replace=False).get()

    normal, uniform, chosen = draw(1)
    assert all(map(np.array_equal, draw(1), (normal, uniform, chosen)))
    assert not any(map(np.array_equal, draw(2), (normal, uniform, chosen)))
    np.testing.assert_allclose([normal.mean(), normal.std(), uniform.mean()], [3, 2, 0.5], rtol=0.05)
    assert sorted(chosen) == list(range(50))


@pytest.mark.parametrize(
    ("library", "program"),
    [
        ("cupy.random.Generator", lambda xp, x: xp.random.default_rng(0).random(3)),
        ("cuSOLVER", lambda xp, x: import_module("cupyx.scipy.linalg").lu_factor(x)),
        ("cuFFT", lambda xp, x: import_module("cupyx.scipy.fft").fft(x)),
        ("cuBLAS", lambda xp, x: import_module("cupy.cublas").nrm2(x[0])),
        ("cuSPARSE", lambda xp, x: import_module("cupyx.scipy.sparse").csr_matrix((70, 70)) @ x[0]),
        ("nvCOMP", lambda xp, x: import_module("nvidia.libnvcomp").load_library().nvcompBatchedLZ4CompressAsync()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_machine_code_is_refused_by_name(gpu, machine, library, program):
    with pytest.raises(NotImplementedError, match=f"{library}.* ships only as GPU machine code"):
        program(gpu.xp, gpu.xp.asarray(VALUES))


def test_what_numpy_serves_takes_no_numpy_arrays(gpu, machine):
    with pytest.raises(TypeError, match="only CuPy's arrays"):
        gpu.xp.fft.fft(VALUES)


def test_a_raw_module_has_templates_variables_grids_and_printf(gpu, capfd):
    code = r"""
    __device__ int scale;
    template <class T> __global__ void transpose(const T* values, T* found, int rows) {
        __shared__ T tile[4][5];
        int x = blockIdx.x * 4, y = blockIdx.y * 4, i = threadIdx.y, j = threadIdx.x;
        tile[i][j] = values[(y + i) * gridDim.x * 4 + x + j];
        __syncthreads();
        found[(x + i) * rows + y + j] = tile[j][i] * scale;
        if (x + y + i + j == 0) printf("%d%% of %s, %.1f, %lld\n", scale, "all", 2.5, 1LL << 40);
    }"""
    cupy, values = gpu.xp, np.arange(96.0).reshape(8, 12)
    module, found = cupy.RawModule(code=code, name_expressions=["transpose<double>"]), cupy.empty((12, 8))
    cupy.ndarray((), "i4", module.get_global("scale")).set(np.array(3, "i4"))
    module.get_function("transpose<double>")((3, 2), (4, 4), (cupy.asarray(values), found, np.int32(8)))
    assert_same(found, values.T * 3, "cuda")
    cupy.cuda.Device().synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"3% of all, 2.5, {1 << 40}\n"


def test_events_time_work_and_arrays_move_between_devices(gpu, machine):
    cuda, start, end = gpu.xp.cuda, gpu.xp.cuda.Event(), gpu.xp.cuda.Event()
    start.record()
    array = gpu.xp.asarray(VALUES)
    end.record()
    end.synchronize()
    assert cuda.get_elapsed_time(start, end) > 0
    with cuda.Device(1):
        moved = array.copy()
    assert moved.device.id == 1
    assert_same(moved, VALUES, "cuda")
