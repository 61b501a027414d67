"""A variable that has been read to a GPU is indexed and assigned to as xarray's own is in NumPy."""

import numpy as np
import pytest
import xarray as xr

from tests.integrations.datasets import QUIET, ours, theirs
from tests.values import assert_same

pytestmark = QUIET

STATES = {"lazy": lambda v: None, "cached": lambda v: v.data, "loaded": lambda v: v.load()}
KEYS = {
    "row": lambda v: 0,
    "item": lambda v: (1, 2, 3),
    "slices": lambda v: {"y": slice(None, None, -2), "x": slice(1, 3)},
    "two lists": lambda v: {"y": [0, 2], "x": [3, 1]},
    "points": lambda v: {"t": xr.Variable("p", [0, 2]), "x": xr.Variable("p", [3, 1])},
    "mask of its own": lambda v: {"x": (v[0, 0] > 1).variable},
    "bare mask of its own": lambda v: (v[:, 0, 0] > 1).data,
}
VALUES = {
    "number": lambda part: 7,
    "NumPy": lambda part: -part.to_numpy().astype("f8"),
    "its own kind": lambda part: -part.data,
    "transposed variable": lambda part: -part.variable.as_numpy().T,
    "data array": lambda part: -part,
    "masked": lambda part: np.ma.masked_greater(part.to_numpy(), 9),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexed")
    xr.Dataset({"v": (("t", "y", "x"), np.arange(60, dtype="f4").reshape(3, 4, 5))}).to_zarr(folder)
    return folder


@pytest.mark.parametrize("prepare", STATES.values(), ids=STATES)
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_selections(store, key, prepare, device):
    found, expected = ours(store, device=device).v, theirs(store).v.load()
    prepare(found)
    assert_same(found[key(found)].data, expected[key(expected)].data, device)


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_assignments(store, key, value, device):
    found, expected = ours(store, device=device).v, theirs(store).v.load()
    for array in (found, expected):
        array[key(array)] = value(array[key(array)])
    assert_same(found.data, expected.data, device)


def test_on_a_gpu_that_is_not_the_current_one(store, gpu):
    if gpu.xp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    found, expected = ours(store, device="cuda:1").v, theirs(store).v.load()
    assert found.data.device.id == 1
    assert_same(found[[2, 0]].data, expected[[2, 0]].data, "cuda")
    found[0], expected[0] = 7, 7
    found[1], expected[1] = ours(store, device="cuda:0").v[2], expected[2]
    found = found[:, [0, 2], [3, 1]]
    assert found.data.device.id == 1
    assert_same(found.data, expected[:, [0, 2], [3, 1]].data, "cuda")
