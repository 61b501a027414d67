"""Hands over arrays that are made on a stream of ours and used on the consumer's.

A pool gives memory out again as soon as it is dropped, though the consumer's kernels may still be queued. So CuPy
memory that was handed over comes back through a queue, and our stream waits for the consumer's before it is reused.
PyTorch's allocator does the same for its own memory, once `record_stream` has told it of the consumer's streams.
"""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any

from zarr_gpu.cuda.arrays import import_framework
from zarr_gpu.cuda.context import OwnsHandles
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.startup import forked_after_start
from zarr_gpu.cuda.torch_memory import torch_allocator

# CuPy's streams that PyTorch has been told of, by address. It records an event on them whenever a tensor is freed.
_recorded_streams: dict[int, Any] = {}


@cache
def _stream_of(gpu: Gpu) -> Any:
    """Return our stream, which lasts as long as the process: PyTorch caches memory for each that it has seen."""
    with gpu.activate():
        return gpu.xp.cuda.Stream(non_blocking=True)


class Loan(OwnsHandles):
    """The CuPy memory of one batch. It has no streams until it is handed over."""

    def __init__(self) -> None:
        self.streams: tuple[Any, ...] = ()
        self.addresses: set[int] = set()


class _Owner:
    """Owns one allocation. It may be dropped on any thread, so the consumer's streams are left to `reclaim`."""

    def __init__(self, pointer: Any, loan: Loan, producer: "Producer") -> None:
        loan.addresses.add(pointer.ptr)
        # Unlike `__del__`, this holds the memory, so the collector cannot free it along with a cycle.
        weakref.finalize(self, _give_back, [pointer], loan, producer).atexit = False


def _give_back(held: list[Any], loan: Loan, producer: "Producer") -> None:
    pointer = held.pop()  # so that it goes before the producer, which frees the pool when it goes
    loan.addresses.discard(pointer.ptr)
    if loan.streams and producer.is_open:
        producer.returned.append((pointer, loan.streams))


class Producer(OwnsHandles):
    """The stream and the memory pool on which one epoch's batches are made."""

    def __init__(self, gpu: Gpu, framework: str | None) -> None:
        self._gpu, self._framework, self._stream = gpu, framework, _stream_of(gpu)
        self._pool, self.is_open = gpu.xp.cuda.MemoryPool(), True
        # Batches may outlive the epoch, and CuPy does not free the split blocks of a pool that is dropped.
        weakref.finalize(self, _free, gpu, self._pool).atexit = False
        self.returned: deque[tuple[Any, tuple[Any, ...]]] = deque()
        self._wait_for(self._consumer_streams())  # a transform may use what the consumer has just queued

    @contextmanager
    def working(self, loan: Loan) -> Iterator[None]:
        """Send CuPy's work in this thread to our stream. What it allocates belongs to `loan`."""
        with self._gpu.using(self._stream), self._gpu.xp.cuda.using_allocator(partial(self._allocate, loan)):
            yield

    def with_torch(self) -> AbstractContextManager[Any]:
        """Send PyTorch's work in this thread to our stream too."""
        return nullcontext() if (torch := self._torch()) is None else torch.cuda.stream(self._stream_for_torch())

    def framework_allocator(self) -> AbstractContextManager[Any]:
        """Within `working`, take the memory for batches from PyTorch if they are for PyTorch."""
        return torch_allocator(self._gpu, self._stream_for_torch() if self._framework == "torch" else None)

    def wait(self) -> None:
        """Sleep until our work so far is done, after which it is safe on every stream."""
        with self._gpu.activate():
            self._stream.record(self._gpu.xp.cuda.Event(block=True, disable_timing=True)).synchronize()

    def hand_over(self, loan: Loan, batch: Any, exported: Any = None) -> None:
        """Tie a batch's memory to the streams that are current in this thread, which is the consumer's.

        `batch` is what the consumer gets, and `exported` has the tensors from which a transform made that.
        """
        if (torch := self._torch()) is not None:
            for tensor in _owned_by_torch(torch, (batch, exported), loan):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            for tensor in _owned_by_torch(torch, exported, loan):
                tensor.record_stream(self._cupys_stream_for(torch))
        loan.streams = self._consumer_streams()

    def reclaim(self) -> None:
        """Let the pool have what was dropped, once the work queued so far is done. The consumer calls this."""
        returned = [self.returned.popleft() for _ in range(len(self.returned))]
        self._wait_for(stream for _, streams in returned for stream in streams)

    def close(self) -> None:
        """Give the pool's memory back to the driver, which first waits for the device. No thread may still work."""
        self.is_open = False
        self.returned.clear()
        _free(self._gpu, self._pool)

    def _stream_for_torch(self) -> Any:
        return self._torch().cuda.ExternalStream(self._stream.ptr, self._gpu.number)

    def _cupys_stream_for(self, torch: Any) -> Any:
        stream = self._gpu.current_stream()
        if stream.ptr in (0, self._gpu.xp.cuda.runtime.streamLegacy):
            return torch.cuda.default_stream(self._gpu.number)
        _recorded_streams[stream.ptr] = stream
        return torch.cuda.ExternalStream(stream.ptr, self._gpu.number)

    def _consumer_streams(self) -> tuple[Any, ...]:
        own = self._gpu.current_stream()
        if (torch := self._torch()) is None:
            return (own,)
        with self._gpu.activate():
            return own, self._gpu.wrap_stream(torch.cuda.current_stream(self._gpu.number).cuda_stream)

    def _wait_for(self, streams: Iterable[Any]) -> None:
        with self._gpu.activate():
            for stream in {stream.ptr: stream for stream in streams}.values():
                self._stream.wait_event(stream.record(self._gpu.xp.cuda.Event(disable_timing=True)))

    def _allocate(self, loan: Loan, nbytes: int) -> Any:
        pointer, cuda = self._pool.malloc(nbytes), self._gpu.xp.cuda
        if not nbytes:
            return pointer
        owner = _Owner(pointer, loan, self)
        return cuda.MemoryPointer(cuda.UnownedMemory(pointer.ptr, nbytes, owner, pointer.device_id), 0)

    def _torch(self) -> Any:
        """Return PyTorch, if this process uses it on a GPU. A transform may do so whatever the framework."""
        if self._framework == "torch":
            return import_framework("torch")
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return sys.modules["torch"] if getattr(cuda, "is_initialized", bool)() else None


def _free(gpu: Gpu, pool: Any) -> None:
    if not forked_after_start():
        with gpu.activate():
            pool.free_all_blocks()


def _owned_by_torch(torch: Any, batch: Any, loan: Loan) -> Iterator[Any]:
    for tensor in _find(batch, torch.Tensor, {}):
        is_dense = tensor.is_cuda and tensor.layout == torch.strided
        if is_dense and tensor.untyped_storage().data_ptr() not in loan.addresses:
            yield tensor


def _find(value: Any, kind: type, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield the instances of `kind` within containers and the attributes of plain objects."""
    if isinstance(value, kind):
        yield value
    elif id(value) not in seen and not isinstance(value, type | ModuleType):
        seen[id(value)] = value
        slots = [getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())]
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        for item in (*items, *slots, *getattr(value, "__dict__", {}).values()):
            yield from _find(item, kind, seen)
