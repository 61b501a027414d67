"""Trains a small 3D segmentation network on random patches of several volumes, on a GPU if there is one.

python examples/train_patches.py
"""

import tempfile

import numpy as np
import torch
from torch import nn

import zarr_gpu as zg


def write_volume(path, shape, rng):
    """Bright blobs in noise, and their mask at half resolution."""
    coarse = rng.random([size // 8 for size in shape]) < 0.3
    mask = np.kron(coarse, np.ones((8, 8, 8), "uint8"))
    image = (rng.normal(1000, 200, shape) + 300.0 * mask).astype("uint16")
    group = zg.create_group(path)
    group.create_array("image", data=image[None], chunks=(1, 16, 16, 16))
    group.create_array("mask", data=mask[None, ::2, ::2, ::2], chunks=(1, 16, 16, 16))


def open_volume(path):
    group = zg.open_group(path)
    return {
        "image": zg.Cast(group["image"], "float32", scale=1 / 250, offset=-1100 / 250),
        "mask": zg.Cast(group["mask"], "float32"),
    }


def flip(batch, seed):
    """Runs on the loader's stream, while the model works on an earlier batch. The seed makes it repeatable."""
    axes = [
        axis for axis, flips in zip((-3, -2, -1), np.random.default_rng(seed).random(3) < 0.5, strict=True) if flips
    ]
    return {name: values.flip(axes) for name, values in batch.items()}


def train(paths):
    patches = zg.Patches([open_volume(path) for path in paths], (16, 16, 16), count=160, downsample={"mask": 2})
    loader = zg.Loader(patches, batch_size=8, transform=flip, framework="torch")
    device = torch.device(zg.open_group(paths[0])["image"].device)
    model = nn.Sequential(nn.Conv3d(1, 8, 4, stride=2, padding=1), nn.ReLU(), nn.Conv3d(8, 1, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(3):
        total = torch.zeros((), device=device)
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), batch["mask"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total.item() / len(loader):.4f}; {loader.stats}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        shapes = {f"{folder}/a.zarr": (32, 48, 64), f"{folder}/b.zarr": (64, 32, 40)}
        for number, (path, shape) in enumerate(shapes.items()):
            write_volume(path, shape, np.random.default_rng(number))
        train(list(shapes))
