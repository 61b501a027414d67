"""PyTorch's and JAX's arrays on the CPU, taken in and handed over."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from tests.values import assert_same
from zarr_gpu.cuda.arrays import as_array, export, is_device_array

TYPES = ["?", "u2", "f2", ml_dtypes.bfloat16, "c8"]


@pytest.mark.parametrize("dtype", TYPES)
def test_pytorch_shares_memory_both_ways(dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = export(values, "torch")
    assert (tensor.data_ptr(), str(tensor.dtype)) == (values.ctypes.data, f"torch.{values.dtype.name}")
    assert not is_device_array(tensor)
    assert np.shares_memory(as_array(tensor.T), values)
    assert_same(as_array(tensor.T), values.T, "cpu")


def test_a_tensor_may_need_gradients_but_not_be_a_lazy_view():
    assert as_array(torch.ones(2, requires_grad=True)).tolist() == [1, 1]
    with pytest.raises(ValueError, match="resolve_neg"):
        as_array(torch.tensor([1j]).conj().imag)


@pytest.mark.parametrize("dtype", TYPES)
def test_jax_gets_and_gives_the_same_values(dtype):
    values = np.arange(6).astype(dtype)
    array = export(values, "jax")
    assert isinstance(array, jnp.ndarray)
    assert_same(as_array(array), values, "cpu")


def test_jax_is_not_given_values_that_it_would_cut():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        export(np.array([1 << 40]), "jax")
