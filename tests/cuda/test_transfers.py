import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from tests.cuda.probes import busy_stream
from tests.values import assert_same
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.arrays import as_array, consumer_stream, export, is_device_array
from zarr_gpu.tuning import tuning


@pytest.fixture(params=["direct", "staged"])
def either_way(request, monkeypatch):
    if request.param == "staged":
        monkeypatch.setattr(tuning, "staging_thread_bytes", 48)
        monkeypatch.setattr(tuning, "staging_bytes", 160)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", ml_dtypes.bfloat16, "f8", ">c16"])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 31)])
def test_arrays_go_there_and_back(gpu, either_way, dtype, shape):
    values = np.random.default_rng(0).integers(0, 100, shape).astype(dtype).T
    array = gpu.upload(values)
    assert_same(array, values, "cuda")
    assert_same(gpu.download(array), values, "cpu")


@pytest.mark.parametrize("dtype", ["u1", "f2", "c8", "c16"])
def test_strided_arrays_go_there_and_back(gpu, either_way, dtype):
    def view(array):
        return array[1:, ::-2, 2:9].transpose(2, 0, 1)

    expected = np.arange(5 * 6 * 11).reshape(5, 6, 11).astype(dtype)
    array = gpu.upload(expected)
    assert_same(gpu.download(view(array)), view(expected), "cpu")
    view(expected)[...] += 1
    gpu.upload(view(expected), out=view(array))
    assert_same(array, expected, "cuda")


def test_an_output_of_another_shape_is_refused(gpu):
    with pytest.raises(ValueError, match=r"shape \(4,\) into an array of shape \(3,\)"):
        gpu.upload(np.zeros(4), out=gpu.empty(3, "f8"))


def test_even_pinned_values_may_change_once_upload_returns(gpu, work, either_way):
    values = work.pinned(1000)
    with busy_stream(gpu):
        values[:] = 1
        array = gpu.upload(values)
        values[:] = 2
        assert array.tolist() == [1] * 1000


def test_transfers_keep_their_place_in_the_current_stream(gpu, either_way):
    with busy_stream(gpu):
        array = gpu.empty(500, "u2")
        array.fill(3)
        assert gpu.download(array).tolist() == [3] * 500
        array.fill(4)
        assert gpu.upload(np.full(500, 5, "u2"), out=array).tolist() == [5] * 500


def test_a_large_transfer_does_not_wait_for_the_budget(gpu, set_budget):
    set_budget(pinned_bytes=4 << 20)
    values = np.arange(1 << 19)
    with budget.lease(gpu, 0, 4 << 20):
        assert_same(gpu.download(gpu.upload(values)), values, "cpu")


def test_a_small_upload_is_one_copy(gpu, machine):
    gpu.upload(np.zeros((64, 64), "u2"))
    assert (machine.copies, machine.launches) == (1, {})
    assert machine.peak_pinned_bytes == machine.pinned_bytes


class Foreign:
    """An array of some other library, made on a stream of its own."""

    def __init__(self, array, stream):
        self._array, self._stream = array, stream

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self._stream:
            return self._array.__dlpack__(**options)


def test_a_foreign_array_is_viewed_after_its_producer(gpu):
    with busy_stream(gpu) as producer:
        array = gpu.empty(8, "i4")
        array.fill(7)
    foreign = Foreign(array, producer)
    with gpu.xp.cuda.Stream(non_blocking=True):
        view = as_array(foreign)
        assert (view.data.ptr, view.tolist()) == (array.data.ptr, [7] * 8)
    assert [is_device_array(x) for x in (foreign, array, np.zeros(1), [1], 1.0)] == [True, True, False, False, False]


class Tensor(Foreign):
    """With the refusals of PyTorch's `__dlpack__`. PyTorch may have a current device of its own."""

    is_cuda, is_conj, is_neg, current_device = True, bool, bool, None

    def detach(self):
        self.device = self._array.device.id
        return self

    def __dlpack__(self, stream, **options):
        if stream == 2 or Tensor.current_device != self.device:
            raise BufferError
        return super().__dlpack__(stream=stream, **options)


def test_a_tensor_is_viewed_whatever_stream_and_device_are_current(gpu, monkeypatch):
    cuda = SimpleNamespace(device=partial(mock.patch.object, Tensor, "current_device"))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    with busy_stream(gpu) as producer:
        array = gpu.empty(8, "i4")
        array.fill(7)
    with gpu.xp.cuda.Stream.ptds:
        assert as_array(Tensor(array, producer)).tolist() == [7] * 8


def test_jax_gets_values_that_outlast_our_array(gpu, monkeypatch):
    """Its queued work does not keep another library's memory alive."""
    stream, runtime = gpu.xp.cuda.Stream(non_blocking=True), gpu.xp.cuda.runtime

    class Array:
        def __init__(self, array):
            self.address = array.data.ptr
            stream.wait_event(gpu.record_event().event)

        def copy(self):
            runtime.memcpyAsync(own.data.ptr, self.address, own.nbytes, runtime.memcpyDeviceToDevice, stream.ptr)
            return Array(own)

        def block_until_ready(self):
            stream.synchronize()
            return self

    dtypes = SimpleNamespace(canonicalize_dtype=np.dtype)
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(dtypes=dtypes, numpy=SimpleNamespace(from_dlpack=Array)))
    own, ours = gpu.empty(8, "i4"), gpu.upload(np.full(8, 7, "i4"))
    exported = export(ours, "jax")
    ours.fill(0)  # as its next owner might
    assert (ours.tolist(), exported.address, own.tolist()) == ([0] * 8, own.data.ptr, [7] * 8)


def test_export_moves_between_numpy_and_cupy(gpu):
    values = np.arange(5)
    with consumer_stream(gpu, "cupy"):
        array = export(values, "cupy")
    assert_same(array, values, "cuda")
    assert_same(export(array, "numpy"), values, "cpu")
    assert export(array, None) is export(array, "cupy") is array
    with pytest.raises(ValueError, match="framework must be one of"):
        export(values, "tensorflow")
