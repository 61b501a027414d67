import re
from dataclasses import replace

import numpy as np
import pytest

import zarr_gpu as zg
from benchmarks.bench import Bench
from benchmarks.memory import Memory
from benchmarks.peers import installed_peers
from benchmarks.suites import loader as loader_suite
from tests.frameworks.support import ENVIRONMENT, torchrun
from tests.loader.support import numbered, stored
from tests.project.processes import CHECKOUT, run_python
from tests.project.test_benchmarks import TINY
from zarr_gpu.testing import is_simulated

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

EXAMPLES = CHECKOUT / "examples"


def figures(name, *arguments):
    result = run_python(*arguments, cwd=CHECKOUT, env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    return [float(figure) for figure in re.findall(rf"{name} ([0-9.]+);", result.stdout)], result.stdout


@pytest.mark.parametrize("example", ["train_patches.py", "train_jax.py"])
def test_the_loss_falls(example):
    (first, _, last), _ = figures("loss", EXAMPLES / example)
    assert last < first / 2


@pytest.mark.parametrize(
    ("example", "name"), [("train_patches.py", "loss"), ("train_jax.py", "loss"), ("train_rows.py", "accuracy")]
)
def test_the_examples_learn_from_batches_of_the_simulated_gpu(machine, example, name):
    (first, _, last), _ = figures(name, "-m", "tests.frameworks.by_copy", EXAMPLES / example)
    assert last < first / 2 if name == "loss" else last > 0.7


@pytest.mark.parametrize("processes", [1, 2])
def test_rows_train_a_classifier_alone_and_under_torchrun(processes):
    accuracies, output = figures("accuracy", *(torchrun() if processes > 1 else ()), EXAMPLES / "train_rows.py")
    assert accuracies[-1] > 0.7
    assert output.count("of 201 held out") == 3
    assert output.count(f"; {36 // processes} batches") == 3


def test_the_lightning_example_learns_in_two_processes_and_resumes():
    result = run_python(EXAMPLES / "train_lightning.py", "--devices", 2, "--accelerator", "cpu", env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    epochs = re.findall(r"epoch (\d): Dice ([0-9.]+) over 27 patches", result.stdout)
    assert [epoch for epoch, _ in epochs] == ["0", "1", "2"]
    assert float(epochs[-1][1]) > 0.6


def test_the_rank_comes_from_the_process_group_before_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name, value in (("is_initialized", True), ("get_rank", 2), ("get_world_size", 3)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert [batch["x"].tolist() for batch in zg.Loader(zg.Rows({"x": numbered(6)}), 2, shuffle=False)] == [[4, 5]]


def test_batches_are_tensors_and_strings_stay_arrays():
    values = numbered(6, 4, dtype="uint8")
    arrays = {"x": zg.Cast(stored(values, (4, 4)), torch.bfloat16, scale=0.5), "name": list("abcdef")}
    (batch,) = zg.Loader(zg.Rows(arrays), 6, shuffle=False, framework="torch")
    assert torch.equal(batch["x"], (torch.from_numpy(values) * 0.5).bfloat16())
    assert batch["name"].tolist() == list("abcdef")


def test_jax_gets_labels_and_positions_in_32_bits_unless_that_would_change_them():
    sampler = zg.Rows({"x": zg.Cast(stored(numbered(6), (4,)), "bfloat16"), "y": np.arange(6)}, positions=True)
    (batch,) = zg.Loader(sampler, 6, framework="jax")
    assert all(isinstance(values, jax.Array) for values in batch.values())
    assert batch["x"].tolist() == batch["y"].tolist() == batch["position"].tolist()
    with pytest.raises(ValueError, match="JAX would cut int64"):
        list(zg.Loader(zg.Rows({"y": np.array([1 << 40])}), framework="jax"))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataloader_works_with_workers(start, tmp_path):
    values = numbered(12, 3)
    array = stored(values, (5, 3), "auto", tmp_path)
    array[...]  # so that the parent has threads and open files
    dataset = zg.Dataset(zg.Rows({"x": array}, positions=True))
    loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=1, multiprocessing_context=start)
    batches = list(loader)
    assert sorted(row for batch in batches for row in batch["position"].tolist()) == list(range(12))
    assert all(batch["x"].tolist() == values[batch["position"]].tolist() for batch in batches)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataloaders_random_patches_change_with_the_epoch_and_follow_its_seed():
    dataset = zg.Dataset(zg.Patches({"x": stored(numbered(9999), (9999,))}, (1,), count=6), framework="torch")
    loader = torch.utils.data.DataLoader(
        dataset, 6, num_workers=1, collate_fn=dataset.collate, multiprocessing_context="fork"
    )
    epochs = []
    for _ in range(2):
        torch.manual_seed(0)
        epochs += [batch["x"].tolist() for _ in range(2) for batch in loader]
    assert epochs[0] != epochs[1]
    assert epochs[:2] == epochs[2:]


@pytest.mark.skipif(is_simulated() or not torch.cuda.is_available(), reason="needs PyTorch on a GPU")
@pytest.mark.parametrize("transform", [None, lambda batch: {"x": batch["x"] + 0}])
def test_dropped_tensors_are_not_reused_under_a_slow_model(transform):
    values, kept = numbered(64, 1 << 14), []
    rows = zg.Rows({"x": stored(values, (1, 1 << 14), "cuda")})
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in zg.Loader(rows, 2, shuffle=False, framework="torch", transform=transform):
            torch.cuda._sleep(20_000_000)
            kept.append(batch["x"].clone())
        assert np.array_equal(torch.cat(kept).cpu().numpy(), values)


@pytest.mark.parametrize(("name", "trials"), [("dates", 2), ("reflected patches", 1), ("xarray patches", 1)])
def test_the_benchmark_runs_zarr_python_in_a_dataloader(name, trials, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.workers.core_count", lambda: 1)
    bench = Bench(replace(TINY, dataloaders=True), Memory("cpu"), installed_peers()[:1], tmp_path)
    (row,) = (case.make() for case in loader_suite.cases(bench) if case.name == name)
    assert [row.is_right(trial.run()) for trial in row.trials if "1 workers" in trial.setting] == [True] * trials


def test_a_dataloader_keeps_changes_that_pytorch_makes_in_place():
    def collate(samples):
        for sample in samples:
            sample["x"].t_()
        return dataset.collate(samples)

    values = numbered(4, 2, 2)
    dataset = zg.Dataset(zg.Rows({"x": stored(values, (3, 2, 2))}), framework="torch")
    (batch,) = torch.utils.data.DataLoader(dataset, 4, collate_fn=collate)
    assert batch["x"].tolist() == values.transpose(0, 2, 1).tolist()


def test_a_module_is_a_transform_and_gets_a_seed_if_its_forward_takes_one():
    class Seeded(torch.nn.Module):
        def forward(self, batch, seed):
            return seed

    rows = zg.Rows({"x": numbered(4)})
    assert list(zg.Loader(rows, transform=Seeded())) == list(zg.Loader(rows, transform=lambda batch, seed: seed))
    assert len(list(zg.Loader(rows, transform=torch.nn.Identity()))) == 4
