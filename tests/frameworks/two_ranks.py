"""Trains in two processes on gloo, and saves what each was served: `two_ranks.py TRAINER FOLDER`."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch

import zarr_gpu as zg


def with_seed(batch, seed):
    return batch | {"seed": seed}


def loaders(batch_size=4):
    """With 24 rows to train on, and 7 to validate."""
    ids = zg.create_array(None, data=np.arange(24), chunks=4, device="cpu")
    training = zg.Loader(zg.Rows({"id": ids}), batch_size, transform=with_seed, framework="torch")
    return training, zg.Loader(zg.Rows({"id": ids}, indices=range(7)), 2, shuffle=False, framework="torch")


def step_of(batch):
    return [batch["id"].tolist(), batch["seed"]]


def own_ids(batch):
    return batch["id"][~batch["repeated"]].tolist() if "repeated" in batch else batch["id"].tolist()


class Recorder(lightning.LightningModule):
    def __init__(self, path=None):
        super().__init__()
        self.weight, self.path, self.steps, self.validated = torch.nn.Parameter(torch.ones(())), path, [], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        self.steps.append(step_of(batch))
        return self.weight * 1

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += own_ids(batch)

    def on_train_end(self):
        if self.path:
            Path(f"{self.path}-{self.global_rank}.json").write_text(json.dumps([self.steps, self.validated]))


def trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **quiet, **options)


def with_lightning(strategy, folder):
    """The loaders are made before the ranks exist."""
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    ranks, (training, validation), again = {"max_epochs": 3, "devices": 2, "strategy": strategy}, loaders(), loaders()
    trainer(folder, callbacks=[saving], **ranks).fit(Recorder(folder / "whole"), training, validation)
    resumed = trainer(folder, enable_checkpointing=False, **ranks)
    resumed.fit(Recorder(folder / "resumed"), *again, ckpt_path=folder / "step=4.ckpt")


def with_accelerate(folder):
    from accelerate import Accelerator

    for run in ("whole", "resumed"):
        made, accelerator, steps = loaders(), Accelerator(cpu=True), []
        training, validation = accelerator.prepare(*made)
        accelerator.register_for_checkpointing(training)
        if run == "resumed":
            accelerator.load_state(folder / "state")
        for epoch in range(training.epoch, 3):
            training.set_epoch(epoch)
            for batch in training:
                steps.append(step_of(batch))
                if run == "whole" and len(steps) == 4:
                    accelerator.save_state(folder / "state")
        gathered = [own_ids(accelerator.gather_for_metrics(batch)) for batch in validation]
        validated = [number for numbers in gathered for number in numbers] if accelerator.is_main_process else []
        (folder / f"{run}-{accelerator.process_index}.json").write_text(json.dumps([steps, validated]))
        accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    if sys.argv[1] == "accelerate":
        with_accelerate(Path(sys.argv[2]))
    else:
        with_lightning(sys.argv[1], Path(sys.argv[2]))
