"""Trains a small classifier on rows that are stored sorted by class, in one process or in several.

python examples/train_rows.py
torchrun --standalone --nproc-per-node 2 examples/train_rows.py
"""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import zarr_gpu as zg

CLASSES, ROWS = 4, 2001


def write_images(path):
    """Stands in for a data set. Its labels stay in memory."""
    rng, labels = np.random.default_rng(0), np.arange(ROWS) * CLASSES // ROWS
    images = rng.integers(100, 140, (CLASSES, 3, 8, 8))[labels] + rng.integers(-100, 100, (ROWS, 3, 8, 8))
    zg.create_array(path, data=images.astype("uint8"), chunks=(25, 3, 8, 8))
    return labels


def choose_device():
    """The GPU of this process, if every process on the machine can have one."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return "cpu"
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return "auto"


def train(images, labels):
    mean, deviation = np.full((3, 1, 1), 120.0), np.full((3, 1, 1), 60.0)
    arrays = {"image": zg.Cast(images, "float32", scale=1 / deviation, offset=-mean / deviation), "label": labels}
    held_out = np.arange(ROWS) % 10 == 0
    # The rank and the world size come from torch.distributed, so each process has a part of both sets.
    training = zg.Loader(zg.Rows(arrays, indices=~held_out), batch_size=50, framework="torch")
    validation = zg.Loader(zg.Rows(arrays, indices=held_out), 100, shuffle=False, remainder="pad", framework="torch")
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 32), nn.ReLU(), nn.Linear(32, CLASSES)).to(images.device)
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(3):
        for batch in training:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        right, seen = count_right(network, validation)
        if training.rank == 0:
            print(f"epoch {epoch}: accuracy {right / seen:.3f}; of {seen} held out; {training.stats}")


@torch.no_grad()
def count_right(network, validation):
    """Over all the processes. One that has a sample fewer repeats its last, which must not count twice."""
    counts = 0
    for batch in validation:
        is_right = (network(batch["image"]).argmax(1) == batch["label"])[~batch["repeated"]]
        counts += torch.stack([is_right.sum(), (~batch["repeated"]).sum()])
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts.tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    device = choose_device()
    with tempfile.TemporaryDirectory() as folder:
        labels = write_images(folder)
        images = zg.open_array(folder, device=device)
        if dist.is_torchelastic_launched():
            dist.init_process_group("gloo" if images.device == "cpu" else "nccl")
        train(images, labels)
    if dist.is_initialized():
        dist.destroy_process_group()
