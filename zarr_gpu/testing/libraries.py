"""The parts of CuPy that ship only as GPU machine code: NumPy serves some, and the others raise an error."""

import ctypes
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import cupy
import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from zarr_gpu.tables import Shape, Values
from zarr_gpu.testing.runtime_library import DeviceMemory, Runtime

_ON_THE_HOST = {
    "fft": "fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn hfft ihfft",
    "linalg": "cholesky det eigh eigvalsh inv matrix_rank pinv qr slogdet solve svd",
}
_POINTERS_TO_HOST = 0  # cublasPointerMode_t
# cudaDataType_t
_CUDA_TYPES: dict[int, Any] = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}


def refusal(what: str) -> Callable[..., NoReturn]:
    """Return a function that says that `what` cannot run."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{what} ships only as GPU machine code, which the simulated GPU cannot run")

    return refuse


def replace_libraries(runtime: Runtime) -> None:
    # Without its accelerators, CuPy reduces and scans by kernels that it compiles.
    for kind in ("elementwise", "reduction", "routine"):
        getattr(cupy._core._accelerator, f"set_{kind}_accelerators")([])
    _replace(cupy.cuda.cub, "CUB")
    _replace(cupy.cuda.thrust, "Thrust", _Thrust(runtime))
    # CuPy's kernels for these lack `__syncwarp`, and count on lanes that run in step. Sorted values are partitioned.
    cupy.ndarray.partition = lambda self, kth, axis=-1: _check_kth(self, kth, axis).sort(axis)
    cupy.ndarray.argpartition = lambda self, kth, axis=-1: _check_kth(self, kth, axis).argsort(axis)
    _replace(import_module("cupy_backends.cuda.libs.cublas"), "cuBLAS", _Cublas(runtime))
    _replace(import_module("cupy_backends.cuda.libs.curand"), "cuRAND", _Curand(runtime))
    _replace(import_module("cupy_backends.cuda.libs.cusolver"), "cuSOLVER")
    _replace(import_module("cupy_backends.cuda.libs.cusparse"), "cuSPARSE", _Cusparse())
    _replace(cupy.random._generator_api, "cupy.random.Generator")
    cupy.random._generator.FeistelBijection = _Permutation
    sys.modules["cupy.cuda.cufft"] = cupy.cuda.cufft = _Cufft("cupy.cuda.cufft")
    for module, names in _ON_THE_HOST.items():
        for name in names.split():
            setattr(getattr(cupy, module), name, _on_the_host(module, name))


def _replace(module: ModuleType, title: str, stand_in: object = None) -> None:
    """Replace each compiled function of a module by the stand-in's method of that name, or by one that raises."""
    for name, member in list(vars(module).items()):
        is_function = callable(member) and not isinstance(member, type) and member.__module__ == module.__name__
        if is_function and not name.startswith(("_", "get_build_version", "is_")):
            setattr(module, name, getattr(stand_in, name, None) or refusal(f"{title}'s {name}"))


def _check_kth(array: Any, kth: Any, axis: int | None) -> Any:
    np.empty(array.size if axis is None else array.shape[normalize_axis_index(axis, array.ndim)], bool).partition(kth)
    return array


class _Cufft(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        refusal("cuFFT")()


def _on_the_host(module: str, name: str) -> Callable[..., Any]:
    @wraps(getattr(getattr(cupy, module), name))
    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = *args, *kwargs.values()
        if any(isinstance(each, np.ndarray) for each in arguments) or cupy.get_array_module(*arguments) is np:
            raise TypeError(f"cupy.{module}.{name} takes only CuPy's arrays")
        named = dict(zip(kwargs, map(_to_host, kwargs.values()), strict=True))
        result = getattr(getattr(np, module), name)(*map(_to_host, args), **named)
        return tuple(map(cupy.asarray, result)) if isinstance(result, tuple) else cupy.asarray(result)

    return run


def _to_host(value: Any) -> Any:
    return value.get() if isinstance(value, cupy.ndarray) else value


class _Thrust:
    """The functions of `cupy.cuda.thrust`. They sort along the last axis, stably, with NaN last in either direction."""

    def __init__(self, runtime: Runtime) -> None:
        self._enqueue = runtime.enqueue

    def sort(self, dtype: Any, data: int, keys: int, shape: Sequence[int], descending: bool = False) -> None:
        def run(memory: DeviceMemory) -> None:
            values = memory.write(data, math.prod(shape), dtype).reshape(shape)
            values[...] = np.take_along_axis(values, _order(values, descending), -1)

        self._enqueue("thrust::sort", run)

    def argsort(
        self, dtype: Any, indices: int, data: int, keys: int, shape: Sequence[int], descending: bool = False
    ) -> None:
        def run(memory: DeviceMemory) -> None:
            values = memory.read(data, math.prod(shape), dtype).reshape(shape)
            memory.write(indices, values.size, np.intp)[:] = _order(values, descending).ravel()

        self._enqueue("thrust::argsort", run)

    def lexsort(self, dtype: Any, indices: int, keys: int, key_count: int, count: int) -> None:
        def run(memory: DeviceMemory) -> None:
            values = memory.read(keys, key_count * count, dtype).reshape(key_count, count)
            memory.write(indices, count, np.intp)[:] = np.lexsort(values)

        self._enqueue("thrust::lexsort", run)


def _order(values: Values, descending: bool) -> Values:
    if values.dtype == ml_dtypes.bfloat16:  # its own comparison does not put NaN last
        values = values.astype(np.float32)
    if descending:
        values = ~values if values.dtype.kind in "biu" else -values
    return np.argsort(values, kind="stable")


class _Cublas:
    """What is behind `dot`, `matmul`, `tensordot`, `einsum` and `asfortranarray`. Matrices are in Fortran order."""

    def __init__(self, runtime: Runtime) -> None:
        self._enqueue = runtime.enqueue
        for letter, dtype in zip("sdcz", ("f4", "f8", "c8", "c16"), strict=True):
            setattr(self, f"{letter}gemmBatched", partial(self._gemm_by_pointers, np.dtype(dtype)))
            setattr(self, f"{letter}geam", partial(self._geam, np.dtype(dtype)))

    def create(self) -> int:
        return 1

    def destroy(self, handle: int) -> None:
        """Do nothing, since our cuBLAS handle has no state."""

    def getPointerMode(self, handle: int) -> int:
        return _POINTERS_TO_HOST

    def setPointerMode(self, handle: int, mode: int) -> None:
        if mode != _POINTERS_TO_HOST:
            refusal("cuBLAS with factors on the device")()

    def gemmEx(self, *arguments: int) -> None:
        head, a, b, beta, c = arguments[:7], arguments[7:10], arguments[10:13], arguments[13], arguments[14:17]
        self.gemmStridedBatchedEx(*head, *a, 0, *b, 0, beta, *c, 0, 1)

    def gemmStridedBatchedEx(self, *arguments: int) -> None:
        matrices, count = (arguments[7:11], arguments[11:15], arguments[16:20]), arguments[20]
        starts, cuda_types, leading, strides = zip(*matrices, strict=True)
        dtypes = [np.dtype(_CUDA_TYPES[cuda_type]) for cuda_type in cuda_types]
        steps = np.multiply(strides, [dtype.itemsize for dtype in dtypes])
        addresses = (starts + np.arange(count)[:, None] * steps).tolist()
        self._gemm(arguments[1:6], (arguments[6], arguments[15]), dtypes, leading, lambda memory: addresses)

    def _gemm_by_pointers(self, dtype: np.dtype[Any], *arguments: int) -> None:
        alpha, a, lda, b, ldb, beta, c, ldc, count = arguments[6:]

        def addresses(memory: DeviceMemory) -> list[list[int]]:
            return np.column_stack([memory.read(table, count, np.uint64) for table in (a, b, c)]).tolist()

        self._gemm(arguments[1:6], (alpha, beta), [dtype] * 3, (lda, ldb, ldc), addresses)

    def _gemm(
        self,
        layout: Sequence[int],
        factors: Sequence[int],
        dtypes: Sequence[np.dtype[Any]],
        leading: Sequence[int],
        addresses: Callable[[DeviceMemory], list[list[int]]],
    ) -> None:
        """Queue `c = alpha * a @ b + beta * c` for each row of three addresses."""
        operation_a, operation_b, m, n, k = layout
        working = dtypes[2] if dtypes[2].itemsize > 2 else np.dtype(np.float32)
        alpha, beta = _factors(factors, working)

        def run(memory: DeviceMemory) -> None:
            for a, b, c in addresses(memory):
                left = _matrix(memory.read, a, dtypes[0], leading[0], (m, k), operation_a).astype(working)
                right = _matrix(memory.read, b, dtypes[1], leading[1], (k, n), operation_b).astype(working)
                result = _matrix(memory.write, c, dtypes[2], leading[2], (m, n))
                result[...] = _combined(alpha, left @ right, beta, result)

        self._enqueue("cublasGemm", run)

    def _geam(self, dtype: np.dtype[Any], handle: int, *arguments: int) -> None:
        """Queue `c = alpha * a + beta * b`."""
        operation_a, operation_b, m, n, alpha_at, a, lda, beta_at, b, ldb, c, ldc = arguments
        alpha, beta = _factors((alpha_at, beta_at), dtype)

        def run(memory: DeviceMemory) -> None:
            first = _matrix(memory.read, a, dtype, lda, (m, n), operation_a)
            second = _matrix(memory.read, b, dtype, ldb, (m, n), operation_b) if beta else first
            _matrix(memory.write, c, dtype, ldc, (m, n))[...] = _combined(alpha, first, beta, second)

        self._enqueue("cublasGeam", run)


def _factors(host_addresses: Sequence[int], dtype: np.dtype[Any]) -> list[Any]:
    return [np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0] for address in host_addresses]


def _combined(alpha: Any, first: Values, beta: Any, second: Values) -> Values:
    """Return the weighted sum. With `beta` at zero, `second` is not read, and may hold NaN."""
    return alpha * first + beta * second if beta else alpha * first


def _matrix(
    view: Callable[..., Values], address: int, dtype: np.dtype[Any], leading: int, shape: Shape, operation: int = 0
) -> Values:
    """Return a matrix of `shape`. `operation` is a cublasOperation_t: 1 transposes, and 2 conjugates too."""
    rows, columns = shape[::-1] if operation else shape
    flat = view(address, leading * (columns - 1) + rows if rows and columns else 0, dtype).view(np.uint8)
    stored = np.ndarray((rows, columns), dtype, flat, 0, (dtype.itemsize, dtype.itemsize * leading))
    return stored.T.conj() if operation == 2 and dtype.kind == "c" else stored.T if operation else stored


class _Cusparse:
    """Enough of cuSPARSE to make a sparse matrix, and to use the methods for which CuPy compiles kernels."""

    def createMatDescr(self) -> int:
        return 1

    def destroyMatDescr(self, descriptor: int) -> None:
        """Only cuSPARSE's own functions would read the descriptor, so it holds nothing."""


class _Curand:
    """The generators behind `cupy.random`'s functions. A seed repeats its numbers, but they are not a GPU's."""

    def __init__(self, runtime: Runtime) -> None:
        self._enqueue, self._handles = runtime.enqueue, itertools.count(1)
        self._generators: dict[int, np.random.Generator] = {}
        self.generate = partial(self._fill, "u4", lambda rng, count: rng.integers(0, 1 << 32, count))
        for suffix, dtype in (("", "f4"), ("Double", "f8")):
            draws: dict[str, Callable[..., Any]] = {
                "Uniform": lambda rng, count, dtype=dtype: 1 - rng.random(count, dtype),  # in (0, 1], as cuRAND's
                "Normal": lambda rng, count, mean, deviation: rng.normal(mean, deviation, count),
                "LogNormal": lambda rng, count, mean, deviation: rng.lognormal(mean, deviation, count),
            }
            for name, draw in draws.items():
                setattr(self, f"generate{name}{suffix}", partial(self._fill, dtype, draw))

    def createGenerator(self, kind: int) -> int:
        handle = next(self._handles)
        self.setPseudoRandomGeneratorSeed(handle, 0)
        return handle

    def destroyGenerator(self, handle: int) -> None:
        del self._generators[handle]

    def setPseudoRandomGeneratorSeed(self, handle: int, seed: int) -> None:
        self._generators[handle] = np.random.default_rng(int(seed))

    def setGeneratorOffset(self, handle: int, offset: int) -> None:
        if offset:
            refusal("cuRAND's skipping ahead")()

    def _fill(self, dtype: str, draw: Callable[..., Any], handle: int, address: int, count: int, *rest: Any) -> None:
        values = draw(self._generators[handle], count, *map(float, rest))

        def run(memory: DeviceMemory) -> None:
            memory.write(address, count, dtype)[:] = values

        self._enqueue("curandGenerate", run)


class _Permutation:
    """Stands in for the kernel behind `cupy.random.choice(count, size, replace=False)`."""

    num_rounds = cupy.random._generator.FeistelBijection.num_rounds

    def __init__(self, count: int, keys: Values) -> None:
        self._count, self._generator = count, np.random.default_rng(keys)

    def __call__(self, size: int) -> Any:
        return cupy.asarray(self._generator.choice(self._count, size, replace=False))
