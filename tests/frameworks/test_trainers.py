"""The loader under the real Lightning and Accelerate. A plain loop over the same loader says what each must get."""

import json

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.frameworks import two_ranks
from tests.frameworks.support import ENVIRONMENT, torchrun
from tests.frameworks.two_ranks import Recorder, loaders, step_of, trainer
from tests.project.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore")


def plain_steps(epochs, batch_size=4, limit=None):
    training, _ = loaders(batch_size)
    return [step for _ in range(epochs) for step in list(map(step_of, training))[:limit]]


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "accelerate"])
def test_two_ranks_share_each_epoch_validate_everything_and_resume_within_an_epoch(launcher, tmp_path, monkeypatch):
    start = torchrun() if launcher == "accelerate" else ()
    result = run_python(*start, two_ranks.__file__, launcher, tmp_path, env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    monkeypatch.setenv("WORLD_SIZE", "2")
    for run, skipped in (("whole", 0), ("resumed", 4)):
        saved = [json.loads((tmp_path / f"{run}-{rank}.json").read_text()) for rank in range(2)]
        assert sorted(saved[0][1] + saved[1][1]) == list(range(7))
        for rank, (steps, _) in enumerate(saved):
            monkeypatch.setenv("RANK", str(rank))
            assert steps == plain_steps(3)[skipped:]


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 9}])
@pytest.mark.parametrize(
    ("options", "saving"),
    [
        ({}, {"every_n_train_steps": 1}),
        ({"limit_val_batches": 0}, {"every_n_train_steps": 1}),
        ({}, {}),
        ({"val_check_interval": 1}, {}),
        ({"limit_train_batches": 3, "batch_size": 4}, {"every_n_train_steps": 1}),
        ({"limit_train_batches": 3, "batch_size": 4}, {}),
    ],
)
def test_lightning_resumes_from_every_checkpoint_with_the_next_batch(options, saving, length, tmp_path):
    options = options | length
    batch_size = options.pop("batch_size", 8)
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    trainer(tmp_path, callbacks=[checkpoints], **options).fit(whole := Recorder(), *loaders(batch_size))
    assert whole.steps == plain_steps(3, batch_size, 3)
    for path in sorted(tmp_path.glob("step=[1-6].ckpt")):
        resumed = trainer(tmp_path, enable_checkpointing=False, **options)
        resumed.fit(rest := Recorder(), *loaders(batch_size), ckpt_path=path)
        assert rest.steps == whole.steps[int(path.stem[-1]) :], path.name


def test_lightning_goes_on_after_each_stop_at_max_steps(tmp_path):
    steps, path = [], None
    for stop in (2, 4, 6, 7, 11):
        (stopped := trainer(tmp_path / str(stop), max_steps=stop)).fit(model := Recorder(), *loaders(8), ckpt_path=path)
        steps, path = steps + model.steps, stopped.checkpoint_callback.best_model_path
    assert steps == plain_steps(4, 8)[:11]


def test_lightning_sets_the_epoch_of_a_loader_that_it_makes_anew(tmp_path):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loaders()[0]

    trainer(tmp_path, max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(
        model := Recorder(), Data()
    )
    assert model.steps == plain_steps(3)


def test_a_short_loader_that_lightning_cycles_resumes_too(tmp_path):
    class Pairs(Recorder):
        def training_step(self, batch):
            return sum(super(Pairs, self).training_step(each) for each in batch)

    def run(path=None, **options):
        training = [loaders(4)[0], loaders(12)[0]]
        trainer(tmp_path, max_epochs=2, limit_val_batches=0, **options).fit(model := Pairs(), training, ckpt_path=path)
        return model.steps

    whole = run(callbacks=[ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)])
    for step in (3, 4, 6):
        assert run(tmp_path / f"step={step}.ckpt", enable_checkpointing=False) == whole[2 * step :]
