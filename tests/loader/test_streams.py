"""The simulator runs a stream's work only when something waits for it, so a missing wait gives wrong values."""

import asyncio
import ctypes
import sys
import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import joined, numbered, stored

VALUES = numbered(48, 16)


def loader_of(shuffle, **options):
    rows = zg.Rows({"x": stored(VALUES, (2, 16), "cuda", compressors=None)}, buffer_bytes=256 * 16)
    return zg.Loader(rows, 4, shuffle=shuffle, **options)


def queue_copy(gpu, stream, target, source):
    runtime = gpu.xp.cuda.runtime
    runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDeviceToDevice, stream.ptr)


@pytest.mark.parametrize("shuffle", [True, "exact"])
@pytest.mark.parametrize("factor", [None, 3])
def test_a_dropped_batch_is_not_reused_under_the_consumers_queued_work(gpu, shuffle, factor):
    transform = factor and (lambda batch: {"x": batch["x"] * factor})
    expected = joined(loader_of(shuffle, framework="numpy"))["x"] * (factor or 1)
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        kept = gpu.empty((12, 4, 16), "int32")  # pooled memory is safe only on the stream that took it
        for number, batch in enumerate(loader_of(shuffle, transform=transform)):
            queue_copy(gpu, stream, kept[number], batch["x"])
        assert np.array_equal(kept.get().reshape(48, 16), expected)


def test_batches_and_their_views_stay_valid_while_they_are_held(gpu):
    loader = loader_of(False)
    views = [batch["x"][1:] for batch in loader]
    list(loader)
    zg.release_memory()
    assert [view.tolist() for view in views] == VALUES.reshape(12, 4, 16)[:, 1:].tolist()


def test_the_transform_runs_in_order_on_the_loaders_stream(gpu):
    calls = []

    def transform(batch):
        calls.append((threading.current_thread(), gpu.current_stream().ptr))
        return len(calls), batch["x"] + 1

    found = [(number, values.tolist()) for number, values in loader_of(False, transform=transform, prefetch=4)]
    assert found == list(enumerate((VALUES + 1).reshape(12, 4, 16).tolist(), 1))
    ((thread, stream),) = set(calls)
    assert thread is not threading.current_thread()
    assert stream != gpu.current_stream().ptr


def test_a_transform_sees_what_the_consumer_queued_before_the_epoch(gpu):
    stream = gpu.xp.cuda.Stream(non_blocking=True)
    source, mean = gpu.upload(VALUES[:4]), gpu.upload(np.zeros((4, 16), "int32"))
    gpu.synchronize()
    with stream:
        queue_copy(gpu, stream, mean, source)
        first = next(iter(loader_of(False, transform=lambda batch: batch["x"] - mean)))
        assert not first.get().any()


def test_the_gpu_is_the_one_that_is_current_in_the_consumers_thread(gpu, machine):
    with gpu.xp.cuda.Device(1):
        assert {batch["x"].device.id for batch in loader_of(True)} == {1}
    arrays = {name: stored(VALUES, (48, 16), name) for name in ("cuda:0", "cuda:1")}
    with pytest.raises(ValueError, match="share one GPU"):
        list(zg.Loader(zg.Rows(arrays)))


class Tensor:
    is_cuda, layout, device = True, "strided", 0

    def __init__(self, array):
        self.array, self.recorded = array, []

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=lambda: self.array.data.ptr)

    def record_stream(self, stream):
        self.recorded.append(stream.cuda_stream)


@pytest.fixture
def torch(gpu, machine, monkeypatch):
    """The calls that the loader makes, with a current stream for each thread. The model's is not CuPy's."""
    model, local = gpu.xp.cuda.Stream(non_blocking=True), threading.local()

    @contextmanager
    def use(stream):
        earlier, local.stream = cuda.current_stream(0), stream
        yield
        local.stream = earlier

    cuda = SimpleNamespace(
        current_stream=lambda device: getattr(local, "stream", SimpleNamespace(cuda_stream=model.ptr)),
        ExternalStream=lambda pointer, device: SimpleNamespace(cuda_stream=pointer),
        stream=use,
        is_available=lambda: False,
    )
    module = SimpleNamespace(cuda=cuda, Tensor=Tensor, from_dlpack=Tensor, strided="strided", model_stream=model)
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_batches_are_safe_on_pytorchs_stream(gpu, torch):
    def transform(batch):
        assert torch.cuda.current_stream(0).cuda_stream == gpu.current_stream().ptr
        return [SimpleNamespace(inputs=batch, made_by_torch=Tensor(kept))]

    kept = gpu.empty((12, 4, 16), "int32")
    for number, (batch,) in enumerate(loader_of(False, framework="torch", transform=transform)):
        assert (batch.inputs["x"].recorded, batch.made_by_torch.recorded) == ([], [torch.model_stream.ptr])
        queue_copy(gpu, torch.model_stream, kept[number], batch.inputs["x"].array)
    torch.model_stream.synchronize()
    assert np.array_equal(kept.get().reshape(48, 16), VALUES)


class Storage:
    """Memory of `Allocator`. As in PyTorch, it is reused after the work of the streams that were recorded for it."""

    def __init__(self, pointer, gpu, stream):
        def free(pointer, recorded):
            for other in recorded:
                gpu.wrap_stream(stream).wait_event(gpu.wrap_stream(other).record())

        self.pointer, self.recorded = pointer, set()
        weakref.finalize(self, free, pointer, self.recorded).atexit = False

    def data_ptr(self):
        return self.pointer.ptr


class Allocator:
    """Stands in for `torch.empty`, with a pool of its own, and fails after `room` allocations."""

    def __init__(self, gpu, torch):
        self.pool, self.room = gpu.xp.cuda.MemoryPool(), 10**9
        allocator = self

        class OwnTensor(Tensor):
            def __init__(self, nbytes, dtype, device):
                stream, self.dtype, allocator.room = torch.cuda.current_stream(0).cuda_stream, dtype, allocator.room - 1
                if allocator.room < 0:
                    raise torch.cuda.OutOfMemoryError("CUDA out of memory")
                with gpu.using(gpu.wrap_stream(stream)):
                    self.storage = Storage(allocator.pool.malloc(nbytes), gpu, stream)

            def set_(self, storage, offset, shape, strides):
                size, self.storage = self.dtype.itemsize, storage
                strides = [stride * size for stride in strides]
                self.array = gpu.xp.ndarray(shape, self.dtype, storage.pointer + offset * size, strides)
                return self

            def untyped_storage(self):
                return self.storage

            def data_ptr(self):
                return self.storage.data_ptr()

            def record_stream(self, stream):
                self.storage.recorded.add(stream.cuda_stream)

        torch.empty, torch.uint8, torch.int32 = OwnTensor, np.dtype("u1"), np.dtype("i4")
        torch.cuda.is_available, torch.cuda.default_stream = lambda: True, lambda _: SimpleNamespace(cuda_stream=0)
        torch.cuda.OutOfMemoryError = type("OutOfMemoryError", (RuntimeError,), {})


@pytest.fixture
def allocator(gpu, torch):
    return Allocator(gpu, torch)


@pytest.mark.parametrize("shuffle", [True, "exact"])
@pytest.mark.parametrize("user", ["torch", "cupy"])
def test_batches_come_from_pytorchs_allocator_and_are_safe_to_drop(gpu, torch, allocator, shuffle, user):
    def hidden(batch):
        return lambda: batch["x"]

    expected = joined(loader_of(shuffle, framework="numpy"))["x"]
    with gpu.xp.cuda.Stream(non_blocking=True) as own:
        stream, kept = torch.model_stream if user == "torch" else own, gpu.empty((12, 4, 16), "int32")
        for number, batch in enumerate(loader_of(shuffle, framework="torch", transform=hidden)):
            assert isinstance(batch(), torch.empty)
            queue_copy(gpu, stream, kept[number], batch().array)
        stream.synchronize()
        assert np.array_equal(kept.get().reshape(48, 16), expected)
    del batch
    assert allocator.pool.used_bytes() == 0 < allocator.pool.total_bytes() < 12 * 512


def test_results_come_from_pytorchs_allocator(gpu, torch, allocator):
    array, before = stored(VALUES, (2, 16), "cuda"), gpu.xp.get_default_memory_pool().used_bytes()
    found = [
        array.read(np.s_[3], framework="torch"),
        asyncio.run(array.read_async(np.s_[3], framework="torch")),
    ]
    assert gpu.xp.get_default_memory_pool().used_bytes() == before
    torch.model_stream.synchronize()
    assert [(type(tensor), tensor.array.tolist()) for tensor in found] == [(torch.empty, VALUES[3].tolist())] * 2
    allocator.room = 0
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        array.read(framework="torch")
    assert array[3].tolist() == VALUES[3].tolist()


def test_our_threads_may_call_cuda_during_a_capture_and_the_users_thread_is_left_alone(gpu):
    def capture_mode():
        exchange, mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode, ctypes.c_int(0)
        exchange(ctypes.byref(mode))
        found = mode.value
        exchange(ctypes.byref(mode))
        return ["global", "thread local", "relaxed"][found]

    class Noting(zg.Rows):
        def select(self, samples, seed):
            modes.add((threading.current_thread() is threading.main_thread(), capture_mode()))
            return super().select(samples, seed)

    modes, rows = set(), Noting({"x": stored(VALUES, (2, 16), "cuda")})
    assert set(zg.Loader(rows, 16, shuffle="exact", transform=lambda batch: capture_mode())) == {"relaxed"}
    assert modes == {(True, "global"), (False, "relaxed")}


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_device_memory_is_flat_and_all_comes_back(gpu, machine, shuffle):
    def in_use():
        zg.release_memory()
        return machine.device_bytes[0]

    rows = zg.Rows({"x": stored(numbered(600, 4), (2, 4), "cuda", compressors=None)}, buffer_bytes=256 * 16)
    list(zg.Loader(zg.Rows({"x": stored(VALUES, (48, 16), "cuda")}), 48))
    gpu.xp.get_default_memory_pool().free_all_blocks()
    before = in_use()
    for number, batch in enumerate(zg.Loader(rows, 4, shuffle=shuffle)):
        assert batch["x"].shape == (4, 4)
        if number == 140:
            assert in_use() - before <= 20 * 512  # each allocation here is the least that a pool makes
            break
    del batch
    assert in_use() == before
