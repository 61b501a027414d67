"""Takes in the arrays of NumPy, CuPy, PyTorch and JAX, and exports ours to those frameworks."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from zarr_gpu.cuda import startup
from zarr_gpu.cuda.devices import Gpu, numbered
from zarr_gpu.cuda.torch_memory import current_torch_stream, tensor_of, torch_allocator
from zarr_gpu.errors import UnsupportedError

FRAMEWORKS = ("numpy", "cupy", "torch", "jax")
_DLPACK_ON_GPU = (2, 13)  # kDLCUDA, kDLCUDAManaged


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_device_array(value: Any) -> bool:
    """Whether `value` is in the memory of one GPU, whichever library owns it."""
    if isinstance(value, np.ndarray | type):
        return False
    if _is_instance(value, "cupy", "ndarray"):  # its __dlpack_device__ makes a context on the current device
        return True
    if hasattr(value, "__dlpack_device__"):
        try:
            return value.__dlpack_device__()[0] in _DLPACK_ON_GPU
        except BufferError:  # such as a JAX array over several devices, which only `__array__` puts together
            return False
    return hasattr(value, "__cuda_array_interface__")


def as_array(value: Any) -> Any:
    """Return `value` as a NumPy or CuPy array.

    GPU memory is viewed where it is, and the current stream waits for the work that produces it.
    """
    if isinstance(value, np.ndarray) or _is_instance(value, "cupy", "ndarray"):
        return value
    if _is_instance(value, "torch", "Tensor"):
        return _from_torch(value.detach())
    if is_device_array(value):
        return _from_dlpack(value) if hasattr(value, "__dlpack_device__") else _from_cuda_array_interface(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def gpu_of(array: Any) -> Gpu:
    return numbered(array.device.id)


def on_device_of(array: Any) -> AbstractContextManager[Any]:
    """Select the device of a CuPy array, since CuPy computes and copies on the current one. Ignores other arrays."""
    return gpu_of(array).activate() if _is_instance(array, "cupy", "ndarray") else nullcontext()


def address_of(array: Any) -> int:
    return array.data.ptr


def export(array: Any, framework: str | None) -> Any:
    """Return a NumPy or CuPy array as an array of `framework`.

    It must be ready on the current stream, and the result is ready on the framework's stream.
    """
    if framework is None:
        return array
    if framework not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}, not {framework!r}")
    if isinstance(array, np.ndarray):
        return _export_from_host(array, framework)
    if framework == "cupy":
        return array
    gpu = gpu_of(array)
    if framework == "numpy":
        return gpu.download(array)
    with gpu.activate():  # CuPy orders an export after the current stream of the current device
        if framework == "torch":
            torch = import_framework("torch")
            return torch.from_dlpack(array) if (tensor := tensor_of(gpu, array)) is None else tensor
        # JAX lets go of another library's memory while its kernels are still queued, and CuPy would reuse it.
        return _jax_for(array).from_dlpack(array).copy().block_until_ready()


@contextmanager
def consumer_stream(gpu: Gpu | None, framework: str | None) -> Iterator[None]:
    """Make the framework's stream and allocator the current ones, for what will be exported to it.

    An array's memory is reused as soon as it is dropped, which is safe only on the stream that allocated it.
    JAX needs nothing, since it gets a copy.
    """
    if gpu is None or framework != "torch":
        yield
        return
    import_framework(framework)
    stream = current_torch_stream(gpu, framework)
    with gpu.using(gpu.wrap_stream(stream.cuda_stream)), torch_allocator(gpu, stream):
        yield


def import_framework(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"framework={name!r} needs the package {name}: {error}") from error


def _from_dlpack(value: Any) -> Any:
    gpu = numbered(value.__dlpack_device__()[1])
    with gpu.using(gpu.current_stream()):  # an exporter may refuse a per-thread default stream, as PyTorch does
        return gpu.xp.from_dlpack(value)


def _from_cuda_array_interface(value: Any) -> Any:
    """The interface names no device, and CuPy copies what is not on the current one."""
    cupy, address = startup.start(), value.__cuda_array_interface__["data"][0]
    number = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
    if number is not None and number < 0:
        raise ValueError(f"the __cuda_array_interface__ of this {type(value).__name__} points to no GPU's memory")
    with numbered(number).activate():
        view = cupy.asarray(value)
    if view.size and address_of(view) != address:
        raise ValueError(f"CuPy can copy this {type(value).__name__}, but cannot share its memory on cuda:{number}")
    return view


def _from_torch(tensor: Any) -> Any:
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("this tensor is a lazy conjugate or negative; call resolve_conj() and resolve_neg() on it")
    torch = sys.modules["torch"]
    if tensor.is_cuda:
        number = tensor.__dlpack_device__()[1]
        with numbered(number).activate(), torch.cuda.device(number):  # PyTorch exports only from its current device
            return _from_dlpack(tensor)
    if tensor.dtype == torch.bfloat16:  # PyTorch and NumPy share it only as bits
        return tensor.view(torch.int16).numpy().view(import_module("ml_dtypes").bfloat16)
    return tensor.numpy()


def _export_from_host(array: Any, framework: str) -> Any:
    if framework == "numpy":
        return array
    if framework == "cupy":
        return numbered(None).upload(array)
    if framework == "jax":
        return _jax_for(array).asarray(array)
    torch = import_framework("torch")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _jax_for(array: Any) -> Any:
    jax = import_framework("jax")
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(f"JAX would cut {array.dtype} to 32 bits; ask for a smaller dtype, or set jax_enable_x64")
    return jax.numpy
