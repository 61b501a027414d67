"""Fits a one-step forecast with JAX, from time windows of a drifting field.

python examples/train_jax.py
"""

import os
import tempfile

# Otherwise JAX takes three quarters of the GPU's memory at its start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import zarr_gpu as zg

RUNS, STEPS, WIDTH = 8, 50, 16


def write_runs(path):
    """In each run a random field moves east by one cell a step."""
    starts = np.random.default_rng(0).normal(280, 10, (RUNS, 4, WIDTH))
    fields = [np.roll(start, step, axis=-1) for start in starts for step in range(STEPS)]
    zg.create_array(path, data=np.array(fields, "float32"), chunks=(10, 4, WIDTH))


@jax.jit
def step(weights, batch):
    def error(weights):
        return jnp.mean((jnp.einsum("btyx,txz->byz", batch["past"], weights) - batch["next"]) ** 2)

    loss, gradient = jax.value_and_grad(error)(weights)
    return weights - 2 * gradient, loss


def train(path):
    device = "auto" if jax.default_backend() == "gpu" else "cpu"
    field = zg.Cast(zg.open_array(path, device=device), scale=0.1, offset=-28)
    offsets = {"past": [-1, 0], "next": 1}
    windows = zg.Windows({"past": field, "next": field}, offsets, boundaries=range(0, RUNS * STEPS, STEPS))
    loader, weights = zg.Loader(windows, batch_size=32, framework="jax"), jnp.zeros((2, WIDTH, WIDTH))
    for epoch in range(3):
        total = 0
        for batch in loader:
            weights, loss = step(weights, batch)
            total += loss
        print(f"epoch {epoch}: loss {total / len(loader):.4f}; {loader.stats}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_runs(folder)
        train(folder)
