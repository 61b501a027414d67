"""Takes the memory of CuPy arrays from PyTorch's allocator, and returns such arrays as ordinary tensors.

Each library's pool keeps what has been freed. Tensors from CuPy's pool would leave that memory out of PyTorch's reach,
and out of its statistics.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

from zarr_gpu.cuda.context import Device


def current_torch_stream(gpu: Device | None, framework: str | None) -> Any:
    """Return PyTorch's current stream on the GPU if results are for PyTorch, which is imported. Else return None."""
    return sys.modules["torch"].cuda.current_stream(gpu.number) if gpu is not None and framework == "torch" else None


def torch_allocator(gpu: Device, stream: Any) -> AbstractContextManager[Any]:
    """Serve what CuPy allocates in this thread on PyTorch's `stream` from PyTorch's pool. With None, do nothing."""
    if stream is None or not sys.modules["torch"].cuda.is_available():
        return nullcontext()
    cuda = gpu.xp.cuda
    return cuda.using_allocator(partial(_allocate, gpu, stream, cuda.get_allocator()))


def tensor_of(gpu: Device, array: Any) -> Any:
    """Return a tensor that shares the array's memory, if that is PyTorch's and both libraries use one stream.

    Unlike a tensor from DLPack, it works with `record_stream` and can be sent to another process.
    """
    memory, torch = array.data.mem, sys.modules["torch"]
    if not isinstance(memory, _memory_class(gpu.xp)) or not _is_current(gpu, torch.cuda.current_stream(gpu.number)):
        return None
    steps = [divmod(nbytes, array.itemsize) for nbytes in (array.data.ptr - memory.ptr, *array.strides)]
    if any(items < 0 or rest for items, rest in steps) or not hasattr(torch, array.dtype.name):
        return None
    offset, *strides = (items for items, _ in steps)
    tensor = torch.empty(0, dtype=getattr(torch, array.dtype.name), device=memory.tensor.device)
    return tensor.set_(memory.tensor.untyped_storage(), offset, array.shape, strides)


def _is_current(gpu: Device, stream: Any) -> bool:
    """Whether PyTorch's `stream` is CuPy's current one."""
    runtime = gpu.xp.cuda.runtime
    addresses = {address or runtime.streamLegacy for address in (stream.cuda_stream, gpu.current_stream().ptr)}
    return len(addresses) == 1 and runtime.getDevice() == gpu.number


def _allocate(gpu: Device, stream: Any, otherwise: Any, nbytes: int) -> Any:
    # Both pools reuse memory in the order of the stream that took it, so they must agree on that stream.
    if not nbytes or not _is_current(gpu, stream):
        return otherwise(nbytes)
    try:
        tensor = _empty(gpu, stream, nbytes)
    except MemoryError:
        gpu.xp.get_default_memory_pool().free_all_blocks()
        tensor = _empty(gpu, stream, nbytes)
    memory = _memory_class(gpu.xp)(tensor.data_ptr(), nbytes, tensor, gpu.number)
    memory.tensor = tensor
    return gpu.xp.cuda.MemoryPointer(memory, 0)


def _empty(gpu: Device, stream: Any, nbytes: int) -> Any:
    torch = sys.modules["torch"]
    try:
        with torch.cuda.stream(stream):
            return torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{gpu.number}")
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None  # on which our callers free their scratch, or need less


@cache
def _memory_class(cupy: Any) -> Any:
    """Return the class of memory that belongs to its `tensor`."""
    return type("TorchMemory", (cupy.cuda.UnownedMemory,), {"__slots__": ("tensor",)})
