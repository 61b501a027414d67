"""Arrays that are made on a stream of ours and used on the consumer's.

A pool hands memory out again as soon as it is dropped, though the consumer's kernels may still be queued. So memory
that was handed over comes back through a queue, and our stream waits for the consumer's before it is reused.
"""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any

from zarr_gpu.cuda.arrays import consumer_stream, import_framework
from zarr_gpu.cuda.context import OwnsHandles
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.startup import forked_after_start


@cache
def _stream_of(gpu: Gpu) -> Any:
    """One for the life of the process, since PyTorch caches memory for every stream that it has seen."""
    with gpu.activate():
        return gpu.xp.cuda.Stream(non_blocking=True)


class Loan(OwnsHandles):
    """All that is allocated for one batch. It has no streams until it is handed over."""

    def __init__(self) -> None:
        self.streams: tuple[Any, ...] = ()
        self.addresses: set[int] = set()


class _Owner:
    """Of one allocation. It may be dropped on any thread, so the consumer's streams are left to `reclaim`."""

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
    def __init__(self, gpu: Gpu, framework: str | None) -> None:
        self._gpu, self._framework, self._stream = gpu, framework, _stream_of(gpu)
        self._pool, self.is_open = gpu.xp.cuda.MemoryPool(), True
        # Batches may outlive the epoch, and CuPy does not free the split blocks of a pool that is dropped.
        weakref.finalize(self, _free, gpu, self._pool).atexit = False
        self.returned: deque[tuple[Any, tuple[Any, ...]]] = deque()
        self._wait_for(self._consumer_streams())  # a transform may use what the consumer has just queued

    @contextmanager
    def working(self, loan: Loan) -> Iterator[None]:
        """CuPy's work in this thread goes to our stream, and what it allocates belongs to `loan`."""
        with self._gpu.using(self._stream), self._gpu.xp.cuda.using_allocator(partial(self._allocate, loan)):
            yield

    def with_torch(self) -> AbstractContextManager[Any]:
        """PyTorch's work too."""
        if (torch := self._torch()) is None:
            return nullcontext()
        return torch.cuda.stream(torch.cuda.ExternalStream(self._stream.ptr, self._gpu.number))

    def wait(self) -> None:
        """Sleeps until our work so far is done, after which it is safe on every stream."""
        with self._gpu.activate():
            self._stream.record(self._gpu.xp.cuda.Event(block=True, disable_timing=True)).synchronize()

    def hand_over(self, loan: Loan, batch: Any) -> None:
        """In the consumer's thread."""
        if (torch := self._torch()) is not None:
            for tensor in _find(batch, torch.Tensor, {}):
                is_dense = tensor.is_cuda and tensor.layout == torch.strided
                if is_dense and tensor.untyped_storage().data_ptr() not in loan.addresses:  # PyTorch's own memory
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
        loan.streams = self._consumer_streams()

    def reclaim(self) -> None:
        """In the consumer's thread: lets the pool have what was dropped, once the work queued so far is done."""
        returned = [self.returned.popleft() for _ in range(len(self.returned))]
        self._wait_for(stream for _, streams in returned for stream in streams)

    def close(self) -> None:
        """When no thread works any more. Memory goes back to the driver, which first waits for the device."""
        self.is_open = False
        self.returned.clear()
        _free(self._gpu, self._pool)

    def _consumer_streams(self) -> tuple[Any, ...]:
        own = self._gpu.current_stream()
        if self._torch() is None:
            return (own,)
        with consumer_stream(self._gpu, "torch"):
            return own, self._gpu.current_stream()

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
        """PyTorch, if this process uses it on a GPU. A transform may do so whatever the framework."""
        if self._framework == "torch":
            return import_framework("torch")
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return sys.modules["torch"] if getattr(cuda, "is_initialized", bool)() else None


def _free(gpu: Gpu, pool: Any) -> None:
    if not forked_after_start():
        with gpu.activate():
            pool.free_all_blocks()


def _find(value: Any, kind: type, seen: dict[int, Any]) -> Iterator[Any]:
    """Within containers and the attributes of plain objects."""
    if isinstance(value, kind):
        yield value
    elif id(value) not in seen and not isinstance(value, type | ModuleType):
        seen[id(value)] = value
        slots = [getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())]
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        for item in (*items, *slots, *getattr(value, "__dict__", {}).values()):
            yield from _find(item, kind, seen)
