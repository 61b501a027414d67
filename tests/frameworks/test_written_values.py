"""PyTorch and JAX arrays as the values of a write."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from tests.values import assert_same
from tests.writing.support import create

VALUES = np.arange(60, dtype="float32").reshape(6, 10) / 4
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(values):
    return torch.tensor(values, device=TORCH_DEVICE)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        pytest.param(lambda: tensor(VALUES), VALUES, id="torch"),
        pytest.param(lambda: tensor(VALUES.T.copy()).T, VALUES, id="torch transposed"),
        pytest.param(lambda: tensor(VALUES)[2].expand(6, 10), VALUES[2], id="torch expanded"),
        pytest.param(lambda: tensor(VALUES).requires_grad_() * 2, VALUES * 2, id="torch with gradient"),
        pytest.param(lambda: tensor(VALUES).bfloat16(), VALUES, id="torch bfloat16"),
        pytest.param(lambda: tensor(VALUES).max(), VALUES.max(), id="torch without axes"),
        pytest.param(lambda: jnp.asarray(VALUES), VALUES, id="jax"),
        pytest.param(lambda: jnp.asarray(VALUES, jnp.bfloat16)[:, :1], VALUES[:, :1], id="jax bfloat16 column"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_their_arrays_are_written(device, make, expected, dtype):
    array, model = create(None, device, shape=(7, 10), chunks=(2, 4), dtype=dtype), np.zeros((7, 10), dtype)
    array[1:], model[1:] = make(), expected
    assert_same(np.asarray(array), model, "cpu")


def test_a_tensor_may_change_as_soon_as_it_is_written(device):
    array, values = create(None, device, shape=VALUES.shape, dtype="float32", compressors=None), tensor(VALUES)
    array[...] = values
    values.zero_()
    assert_same(np.asarray(array), VALUES, "cpu")
