"""Arrays of other libraries, which share their memory through DLPack or the CUDA Array Interface."""

from types import SimpleNamespace

import numpy as np
import pytest

import zarr_gpu as zg
from tests.values import assert_same
from zarr_gpu.cuda.arrays import as_array, is_device_array
from zarr_gpu.cuda.devices import resolve

VALUES = np.arange(48, dtype="u2").reshape(6, 8)
PROTOCOLS = {"DLPack": ("__dlpack__", "__dlpack_device__"), "interface": ("__cuda_array_interface__",)}


def foreign(array, protocol):
    return SimpleNamespace(owner=array, **{name: getattr(array, name) for name in PROTOCOLS[protocol]})


def gpu_numbered(gpu, number):
    if number >= gpu.xp.cuda.runtime.getDeviceCount():
        pytest.skip("needs two GPUs")
    return resolve(f"cuda:{number}")


@pytest.fixture
def array(gpu):
    return zg.create_array(None, data=VALUES, chunks=(4, 4), device="cuda:0")


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_out_is_filled_where_it_is(array, gpu, protocol, number):
    owner = gpu_numbered(gpu, number)
    memory, expected = owner.upload(np.zeros((6, 16), "u2")), np.zeros((6, 16), "u2")
    out = foreign(memory[:, ::2], protocol)
    assert array.read(out=out) is out
    expected[:, ::2] = VALUES
    assert_same(owner.download(memory), expected, "cpu")
    assert resolve("cuda") is gpu


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_their_values_are_written(array, gpu, protocol, number):
    array[...] = foreign(gpu_numbered(gpu, number).upload(VALUES + 1), protocol)
    assert_same(array[...], VALUES + 1, "cuda")


def test_an_empty_interface_has_no_address(array, gpu):
    out = foreign(gpu.empty((0, 8), "u2"), "interface")
    assert array.read(np.s_[:0], out=out) is out


def test_out_is_refused_if_cupy_would_copy_it(array, gpu, monkeypatch):
    out = foreign(gpu.empty(VALUES.shape, "u2"), "interface")
    monkeypatch.setattr(gpu.xp, "asarray", gpu.xp.array)
    with pytest.raises(ValueError, match="cannot share its memory on cuda:0"):
        array.read(out=out)


def test_an_interface_to_host_memory_is_refused(array, gpu):
    out, memory = foreign(gpu.empty(VALUES.shape, "u2"), "interface"), np.zeros_like(VALUES)
    out.__cuda_array_interface__ |= {"data": (memory.ctypes.data, False)}
    with pytest.raises(ValueError, match="points to no GPU's memory"):
        array.read(out=out)


def test_a_cupy_array_is_not_asked_for_its_device(gpu):
    """To answer, CuPy calls cudaPointerGetAttributes, which makes a context on the current device."""

    class Unasked(gpu.xp.ndarray):
        def __dlpack_device__(self):
            pytest.fail("__dlpack_device__ was called")

    assert is_device_array(Unasked((3,), "u2"))


def test_dlpack_is_never_asked_for_a_per_thread_default_stream(gpu):
    """PyTorch refuses it, and to an exporter that works on another thread it means another stream."""
    memory, streams = gpu.upload(VALUES), []

    def export(*, stream, **options):
        streams.append(stream)
        return memory.__dlpack__(stream=stream, **options)

    with gpu.xp.cuda.Stream.ptds:
        view = as_array(SimpleNamespace(__dlpack__=export, __dlpack_device__=memory.__dlpack_device__))
    assert (streams, view.data.ptr) == ([gpu.xp.cuda.runtime.streamLegacy], memory.data.ptr)
