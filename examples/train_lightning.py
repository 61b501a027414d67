"""Trains a small segmentation network with Lightning, stops within an epoch, and resumes from the checkpoint.

python examples/train_lightning.py
python examples/train_lightning.py --devices 2
"""

import argparse
import os
import tempfile

import lightning
import numpy as np
import torch
from torch import nn

import zarr_gpu as zg

PATCH = (16, 16, 16)


def write_volume(path, seed):
    """A few bright blobs in noise, and their mask."""
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.random((10, 10, 10)) < 0.02, np.ones((4, 4, 4), "uint8"))
    group = zg.create_group(path, device="cpu")
    group.create_array("image", data=(rng.normal(1000, 100, mask.shape) + 500.0 * mask).astype("uint16")[None])
    group.create_array("mask", data=mask[None])


def open_volume(path, device):
    group = zg.open_group(path, device=device)
    return {
        "image": zg.Cast(group["image"], "float32", scale=1 / 250, offset=-4),
        "mask": zg.Cast(group["mask"], "float32"),
    }


def flip(batch, seed):
    """The seed is the same after resuming, so the flips are too."""
    axis = int(np.random.default_rng(seed).integers(-3, 0))
    return {name: values.flip(axis) for name, values in batch.items()}


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 1, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-2)

    def training_step(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(self.network(batch["image"]), batch["mask"])

    def on_validation_start(self):
        self.counts = torch.zeros(3, device=self.device)

    def validation_step(self, batch):
        own = ~batch["repeated"]  # a process that has a patch fewer repeats its last
        found, mask = self.network(batch["image"][own]) > 0, batch["mask"][own]
        self.counts += torch.stack([2 * (found * mask).sum(), found.sum() + mask.sum(), own.sum()])

    def on_validation_epoch_end(self):
        both, either, patches = self.trainer.strategy.reduce(self.counts, reduce_op="sum").tolist()
        self.print(f"epoch {self.current_epoch}: Dice {both / either:.3f} over {patches:.0f} patches")


def train(folder, accelerator, devices):
    # "auto" means each process's own GPU. Lightning selects that, and starts the ranks, after the loaders are made.
    device = "auto" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"
    volume, held_out = open_volume(f"{folder}/train.zarr", device), open_volume(f"{folder}/test.zarr", device)
    patches = zg.Patches(volume, PATCH, count=160, foreground="mask", foreground_share=0.5)
    training = zg.Loader(patches, batch_size=4, transform=flip, framework="torch")
    grid = zg.Patches(held_out, PATCH, stride=PATCH, pad={"image": "reflect", "mask": "reflect"})
    validation = zg.Loader(grid, batch_size=4, shuffle=False, remainder="pad", framework="torch")

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator=accelerator, devices=devices, num_sanity_val_steps=0, **quiet, **options)

    checkpoints = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=25)
    trainer(max_steps=25, callbacks=[checkpoints]).fit(Segmenter(), training, validation)
    # The checkpoint has the loader's state, so this goes on with the 26th batch.
    resumed = trainer(max_epochs=3, enable_checkpointing=False)
    resumed.fit(Segmenter(), training, validation, ckpt_path=checkpoints.best_model_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()
    lightning.seed_everything(0)
    # Lightning runs this script again for each further process, and those use the first one's folder.
    with tempfile.TemporaryDirectory() as own_folder:
        if (folder := os.environ.setdefault("EXAMPLE_FOLDER", own_folder)) == own_folder:
            write_volume(f"{folder}/train.zarr", 0)
            write_volume(f"{folder}/test.zarr", 1)
        train(folder, arguments.accelerator, arguments.devices)
