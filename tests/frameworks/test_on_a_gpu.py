"""PyTorch's and JAX's arrays and streams on a real GPU, which no simulator can give them."""

import asyncio
import threading

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import zarr_gpu as zg

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")

VALUES = np.random.default_rng(0).integers(0, 200, (256, 512))
TYPES = ["?", "u1", "i4", "f2", ml_dtypes.bfloat16, "c8"]
# About 50 ms, for which the stream's later work stays queued.
BUSY_CYCLES = 100_000_000


def stored(dtype, **options):
    return zg.create_array(None, data=VALUES.astype(dtype), chunks=(32, 128), device="cuda", **options)


@pytest.fixture(params=["device", "host"])
def route(request):
    return {"decode": request.param, "encode": request.param}


@pytest.mark.parametrize("dtype", TYPES)
def test_pytorch_gets_a_tensor_on_the_gpu(dtype, route):
    tensor = stored(dtype, **route).read(framework="torch")
    assert (tensor.is_cuda, str(tensor.dtype)) == (True, f"torch.{np.dtype(dtype).name}")
    assert tensor.cpu().view(torch.uint8).numpy().tobytes() == VALUES.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", TYPES)
def test_jax_gets_and_gives_arrays_on_the_gpu(dtype, route):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a GPU")
    array = stored(dtype, **route)
    found = array.read(framework="jax")
    assert {device.platform for device in found.devices()} == {"gpu"}
    assert np.asarray(found).tobytes() == VALUES.astype(dtype).tobytes()
    array[...] = found[::-1]
    assert array.with_device("cpu")[...].tobytes() == VALUES.astype(dtype)[::-1].tobytes()


def test_a_read_into_a_tensor_waits_for_its_busy_stream(route):
    array = stored("i4", **route)
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.empty(VALUES.shape, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(BUSY_CYCLES)
        out.fill_(-1)
        array.read(out=out)
        np.testing.assert_array_equal(out.cpu().numpy(), VALUES)


def test_a_write_waits_for_the_stream_that_makes_its_tensor(route):
    array = stored("i4", **route)
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(VALUES.shape, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(BUSY_CYCLES)
        array[...] = values.fill_(7)
    assert (array.with_device("cpu")[...] == 7).all()


def test_a_dropped_result_is_not_reused_while_its_stream_reads_it(route):
    array, sums = stored("i4", **route), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for row in range(0, 256, 64):
            tensor = array.read(np.s_[row : row + 64], framework="torch")
            torch.cuda._sleep(BUSY_CYCLES // 4)
            sums.append(tensor.sum())
            del tensor
        assert [int(each) for each in sums] == VALUES.reshape(4, -1).sum(axis=1).tolist()


def test_results_and_batches_are_pytorchs_own_memory(route):
    import cupy

    array, reads = stored("i4", **route), []
    reads.append(lambda: array.read(framework="torch"))
    reads.append(lambda: asyncio.run(array.read_async(framework="torch")))
    reads.append(lambda: next(iter(zg.Loader(zg.Rows({"x": array}), 256, shuffle=False, framework="torch")))["x"])
    reads.append(
        lambda: zg.Dataset.collate(zg.Dataset(zg.Rows({"x": array}), framework="torch").__getitems__(range(256)))["x"]
    )
    for read in reads:
        before, in_cupy = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
        tensor = read()
        assert torch.cuda.memory_allocated() - before >= tensor.nbytes
        assert cupy.get_default_memory_pool().used_bytes() == in_cupy
        np.testing.assert_array_equal(tensor.cpu().numpy(), VALUES)
        del tensor
        assert torch.cuda.memory_allocated() == before


def test_record_stream_protects_a_result_on_another_stream(route):
    array, other, sums = stored("i4", **route), torch.cuda.Stream(), []
    for row in range(0, 256, 64):
        tensor = array.read(np.s_[row : row + 64], framework="torch")
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(BUSY_CYCLES // 4)
            sums.append(tensor.sum())
        tensor.record_stream(other)
        del tensor
    other.synchronize()
    assert [int(each) for each in sums] == VALUES.reshape(4, -1).sum(axis=1).tolist()


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_a_graph_is_captured_while_the_loader_reads_and_allocates(route, shuffle):
    capturing, overlapped, finished = threading.Event(), threading.Event(), []
    array = stored("i4", **route)

    def transform(batch):
        if len(finished) == 1:  # the second batch, which is made while the first is in the loop
            assert capturing.wait(60)
            zg.release_memory()  # so that this read allocates, pins, copies and waits
            array.read(framework="torch")
            overlapped.set()
        finished.append(True)
        return batch["x"] + 0

    batches = iter(zg.Loader(zg.Rows({"x": array}), 64, shuffle=shuffle, transform=transform, framework="torch"))
    static, graph = next(batches).clone(), torch.cuda.CUDAGraph()
    sums = [int(static.sum())]
    with torch.cuda.graph(graph):
        capturing.set()
        assert overlapped.wait(60)
        total = static.sum()
    for batch in batches:
        static.copy_(batch)
        graph.replay()
        sums.append(int(total))
    assert (len(sums), sum(sums)) == (4, VALUES.sum())
