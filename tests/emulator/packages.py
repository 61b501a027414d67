"""Assembles the stand-in modules. Every name here is checked against the real packages in `tests/toolchain`."""

from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from tests.emulator import kernels, kvikio, memory, streams
from tests.emulator.arrays import Capsule, compute, ndarray, rearrange
from tests.emulator.state import DEVICES, CUDARuntimeError, driver_call, machine

_SHARED_WITH_NUMPY = """bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64
complex128 dtype finfo iinfo issubdtype promote_types broadcast_shapes integer floating e inf nan newaxis pi"""
_DESCRIBING = "shape ndim size result_type can_cast iscomplexobj may_share_memory shares_memory"
_REARRANGING = "broadcast_to expand_dims flip imag moveaxis ravel real reshape squeeze swapaxes transpose"
_COMPUTING = """abs absolute add all allclose amax amin any append arange arctan2 argmax argmin argsort argwhere around
array_equal array_split atleast_1d atleast_2d average bincount bitwise_and bitwise_or bitwise_xor broadcast_arrays cbrt
ceil clip concatenate conj copy cos count_nonzero cumprod cumsum diff divide dot einsum equal exp expm1 eye flatnonzero
floor floor_divide full full_like gradient greater greater_equal histogram hstack hypot indices invert isclose isfinite
isin isinf isnan left_shift less less_equal linspace log log10 log1p log2 logical_and logical_not logical_or
logical_xor matmul max maximum mean median meshgrid min minimum mod multiply nan_to_num nanargmax nanargmin nancumsum
nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar negative nonzero not_equal ones ones_like outer pad
percentile power prod quantile remainder repeat right_shift rint roll rot90 round searchsorted sign signbit sin sort
split sqrt square stack std subtract sum take_along_axis tan tanh tensordot tile true_divide trunc unique var
vstack where zeros zeros_like"""


def array(obj, dtype=None, copy=True, order="K", ndmin=0):
    if isinstance(obj, ndarray) and obj.device.id == streams.get_device():
        return rearrange(np.array, obj, dtype, copy=copy or None, order=order, ndmin=ndmin)
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        return compute(np.array, obj, dtype)
    values = np.array(obj.get() if isinstance(obj, ndarray) else obj, dtype, order=order, ndmin=ndmin)
    values = values.astype(values.dtype.newbyteorder("="), copy=False) if not values.dtype.isnative else values
    result = ndarray(values.shape, values.dtype, order="F" if values.flags.fnc else "C")
    result.set(values)
    return result


array.__module__, array.__qualname__ = "cupy", "array"  # for pickle


def asarray(a, dtype=None, order=None):
    return array(a, dtype, False, order or "K")


def asnumpy(a, stream=None, order="C"):
    return a.get(stream, order) if isinstance(a, ndarray) else np.asarray(a, order=order)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(a, dtype=None, order="K", shape=None):
    return ndarray(a.shape if shape is None else shape, a.dtype if dtype is None else dtype)


def copyto(dst, src, casting="same_kind"):
    if isinstance(src, np.ndarray) and src.ndim:
        raise TypeError(f"Unsupported type {type(src)}")
    dst[...] = src.astype(dst.dtype, casting=casting, copy=False) if isinstance(src, ndarray) else src


def take(a, indices, axis=None, out=None):
    return compute(np.take, a, asarray(indices), axis, mode="wrap", out=out)


def frombuffer(*args, **kwargs):
    return asarray(np.frombuffer(*args, **kwargs))


def from_dlpack(array):
    if isinstance(array, Capsule):
        return array.array.view()
    kind, device = array.__dlpack_device__()
    if kind != 2:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    with streams.Device(device):
        return from_dlpack(
            array.__dlpack__(stream=streams.get_current_stream().ptr or 1, max_version=(1, 0), copy=None)
        )


def gaussian_filter(*args, **kwargs):
    from scipy import ndimage

    return compute(ndimage.gaussian_filter, *args, **kwargs)


def _describe(function, *args, **kwargs):
    return function(*(value._values if isinstance(value, ndarray) else value for value in args), **kwargs)


def _array_namespace():
    names = {name: getattr(np, name) for name in _SHARED_WITH_NUMPY.split()}
    for group, run in ((_DESCRIBING, _describe), (_REARRANGING, rearrange), (_COMPUTING, compute)):
        names |= {name: partial(run, getattr(np, name)) for name in group.split()}
    own = array, asarray, asnumpy, copyto, empty, empty_like, from_dlpack, frombuffer, ndarray, take, kernels.RawModule
    return names | {
        **{member.__name__: member for member in own},
        "asanyarray": asarray,
        "ascontiguousarray": lambda a, dtype=None: array(a, dtype, False, "C", 1),
        "asfortranarray": lambda a, dtype=None: array(a, dtype, False, "F", 1),
        "get_default_memory_pool": lambda: memory.default_pool,
    }


def _load_nvcomp():
    from tests.emulator.nvcomp import load_library

    return load_library()


def namespaces():
    """The members of each module."""
    return {
        "cupy": _array_namespace(),
        "cupy.cuda": {
            "Device": streams.Device,
            "Event": streams.Event,
            "Stream": streams.Stream,
            "get_current_stream": streams.get_current_stream,
            "is_available": driver_call(lambda: True, needs_context=False),
            "MemoryPointer": memory.MemoryPointer,
            "MemoryPool": memory.MemoryPool,
            "UnownedMemory": memory.UnownedMemory,
            "using_allocator": memory.using_allocator,
            "PinnedMemory": memory.PinnedMemory,
            "PinnedMemoryPointer": memory.pinned_memory_pointer,
        },
        "cupy.cuda.compiler": {"CompileException": kernels.CompileException},
        "cupy.cuda.driver": {
            "ctxGetCurrent": machine.get_context,
            "ctxSetCurrent": machine.set_context,
            "launchKernel": kernels.launch_kernel,
        },
        "cupy.cuda.memory": {"OutOfMemoryError": memory.OutOfMemoryError},
        "cupy.cuda.runtime": {
            "CUDARuntimeError": CUDARuntimeError,
            "deviceSynchronize": lambda: streams.Device().synchronize(),
            "getDevice": streams.get_device,
            "getDeviceCount": driver_call(lambda: DEVICES, needs_context=False),
            "setDevice": machine.use_device,
            "streamLegacy": streams.LEGACY,
            "streamPerThread": streams.PER_THREAD,
            "memGetInfo": memory.mem_get_info,
            "memcpyAsync": memory.memcpy_async,
            "memsetAsync": memory.memset_async,
            "memcpyHostToDevice": memory.HOST_TO_DEVICE,
            "memcpyDeviceToHost": memory.DEVICE_TO_HOST,
            "memcpyDeviceToDevice": memory.DEVICE_TO_DEVICE,
        },
        "cupyx": {},  # so that dask does not import the real one on top of the stand-in
        "cupyx.scipy": {},
        "cupyx.scipy.ndimage": {"gaussian_filter": gaussian_filter},
        "nvidia.libnvcomp": {"load_library": _load_nvcomp},
    }


def modules():
    made = {}
    for name, members in namespaces().items():
        module = made[name] = ModuleType(name)
        vars(module).update(members, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent in made:
            setattr(made[parent], child, module)
    made["kvikio"] = kvikio
    cupy = made["cupy"]
    cupy.emulated, cupy.__version__, made["nvidia.libnvcomp"].__version__ = True, "14.0.0+emulated", "6.0.0+emulated"
    cupy.get_array_module = lambda *args: cupy if any(isinstance(value, ndarray) for value in args) else np
    return made
