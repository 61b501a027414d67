import jax
import numpy as np
import pytest
import torch

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, count_writes, noise, stop_at, stored

VALUES = noise((2, 30, 27), "float32")
LAYOUT = {"shape": (3, 30, 27), "chunks": (3, 8, 8), "channel_axis": 0, "memory_bytes": 1, **PLAIN}


def network(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(2, 4, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(4, 3, 3, padding=1)
    return torch.nn.Sequential(*layers)


def test_a_network_gives_what_it_gives_on_the_whole_image():
    model, seen = network(0), set()

    def predict(block):
        seen.add((block.shape, torch.is_grad_enabled()))
        return model(block)

    with torch.no_grad():
        result = zarr_gpu.map_blocks(
            predict, stored(None, VALUES), None, 2, block_shape=12, framework="torch", **LAYOUT
        )
        np.testing.assert_allclose(result[...], model(torch.from_numpy(VALUES)), atol=1e-4)
    assert seen == {((2, 12, 12), False)}


def test_a_network_without_padding_takes_batches():
    torch.manual_seed(0)
    model = torch.nn.Conv2d(2, 3, 5)
    with torch.no_grad():
        keywords = {"block_shape": 12, "batch_size": 3, "framework": "torch"} | LAYOUT | {"memory_bytes": None}
        result = zarr_gpu.map_blocks(model, VALUES, None, 2, **keywords)
        expected = model(torch.nn.functional.pad(torch.from_numpy(VALUES), (2, 2, 2, 2)))
    np.testing.assert_allclose(result[...], expected, atol=1e-4)


def test_a_job_resumes_only_with_the_same_weights(tmp_path, monkeypatch):
    def run(model, **keywords):
        return zarr_gpu.map_blocks(model, VALUES, tmp_path, 2, framework="torch", resume=True, **LAYOUT | keywords)

    with pytest.raises(Interruption):
        run(network(0), progress=stop_at(0.5))
    with pytest.raises(zarr_gpu.NodeExistsError):
        run(network(1))
    writes = count_writes(monkeypatch)
    np.testing.assert_allclose(run(network(0))[...], network(0)(torch.from_numpy(VALUES)).detach(), atol=1e-4)
    assert len(writes) <= 9


def test_a_jax_function():
    result = zarr_gpu.map_blocks(jax.jit(lambda block: block * 2), stored(None, VALUES), None, framework="jax")
    np.testing.assert_array_equal(result[...], VALUES * 2)
