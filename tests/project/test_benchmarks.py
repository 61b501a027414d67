"""Keeps the benchmark working, and checks its rules. Nothing here depends on how long anything takes."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import benchmarks.suites
from benchmarks import harness
from benchmarks.__main__ import main
from benchmarks.bench import Bench
from benchmarks.harness import Row, Trial, race
from benchmarks.markdown import BESIDE_PEERS
from benchmarks.memory import Memory
from benchmarks.peers import Tensorstore, installed_peers
from benchmarks.results import OURS, ZARR_DEFAULT, load
from benchmarks.suites import COMPARISONS, load_suite, measure, routes, suite_names
from benchmarks.suites.scaling import scratch_bytes
from benchmarks.workloads import FIXED_SIZE, FULL, SIZES, SMALL, TINY
from zarr_gpu.array import Array


@pytest.fixture(autouse=True)
def _quick_and_without_traces(monkeypatch):
    monkeypatch.setattr(harness, "gc", SimpleNamespace(collect=int, freeze=int, unfreeze=int))
    monkeypatch.setattr("benchmarks.bench.os.sync", int)
    monkeypatch.setitem(SIZES, "small", TINY)
    with zarr.config.set({key: zarr.config.get(key) for key in ("codec_pipeline.path", "async.concurrency")}):
        yield


def results(suite, device, peers, folder, wants=lambda row: True):
    return list(measure(Bench(TINY, Memory(device), peers, folder), suite, lambda _, row: wants(row)))


def test_every_suite_is_listed():
    modules = {path.stem for path in Path(benchmarks.suites.__file__).parent.glob("[a-z]*")}
    assert sorted(suite_names()) == sorted(modules)


@pytest.mark.parametrize("suite", suite_names())
def test_every_suite_fills_its_table(suite, device, tmp_path):
    # The large input is the tiny one here, and a new process has no simulator.
    found = results(suite, device, installed_peers(), tmp_path, lambda row: not row.endswith(("large", "process")))
    assert bool(found) == (device == "cuda" or suite not in ("routes", "decoders"))
    assert len({result.title for result in found}) == len(found)
    table = getattr(load_suite(suite), "TABLE", BESIDE_PEERS)
    for result in found:
        assert table.line(result).split(" | ")[1][0].isdigit()
        assert suite not in COMPARISONS or set(result.timings) <= set(table.columns)


def test_new_processes_are_timed(tmp_path):
    start, doctor = results(
        "interfaces", "cpu", installed_peers(), tmp_path, lambda row: "import" in row or "doc" in row
    )
    assert set(start.timings) == {OURS, ZARR_DEFAULT, "tensorstore"}
    assert start.timings[OURS].remark.endswith("ms in its own modules")
    assert set(doctor.timings) == {OURS}


def test_the_loader_has_every_peer_without_pytorch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (result,) = results("loader", "cpu", installed_peers(), tmp_path, "dates".__eq__)
    assert {OURS, ZARR_DEFAULT, "tensorstore"} <= set(result.timings)


def test_remote_rows_count_each_runs_own_requests(tmp_path):
    (result,) = results("remote", "cpu", installed_peers(), tmp_path, "zstd-1M, HTTP".__eq__)
    assert result.timings[OURS].remark == result.timings["tensorstore"].remark == "4 requests"  # one for each chunk


@pytest.mark.parametrize("suite", ["reads", "writes"])
def test_it_runs_without_peers(suite, tmp_path):
    found = results(suite, "cpu", [], tmp_path, lambda row: "blosc-lz4" in row)
    assert {BESIDE_PEERS.line(result).partition(" - | ")[2] for result in found} == {"- | - | - | - |"}


def test_the_default_of_zarr_python_is_its_own_whichever_peer_ran_before(tmp_path):
    bench, defaults = Bench(TINY, Memory("cpu"), installed_peers(), tmp_path), zarr.config.defaults[0]
    (trial,) = (each for each in bench.through_zarr({"": int}) if each.library == ZARR_DEFAULT)
    zarr.config.set({"codec_pipeline.path": "zarr_gpu.ZarrGpuCodecPipeline", "async.concurrency": 3})
    trial.prepare()
    assert zarr.config.get("codec_pipeline.path") == defaults["codec_pipeline"]["path"]
    assert zarr.config.get("async.concurrency") == defaults["async"]["concurrency"]


def test_a_reader_gets_no_credit_for_what_an_earlier_run_left(device, tmp_path, monkeypatch):
    monkeypatch.setattr(Tensorstore, "read", lambda *args: None)
    with pytest.raises(SystemExit, match="tensorstore gave wrong values for gzip-1M"):
        results("reads", device, installed_peers(), tmp_path, "gzip-1M".__eq__)


@pytest.mark.parametrize(
    ("suite", "row"),
    [("writes", "zstd-1M"), ("interfaces", "strided write"), ("interfaces", "zip write"), ("scaling", "whole write")],
)
def test_a_writer_that_writes_nothing_is_caught(suite, row, tmp_path, monkeypatch):
    monkeypatch.setattr(Array, "__setitem__", lambda *args: None)
    with pytest.raises(SystemExit, match=f"(zarr_gpu|1x) gave wrong values for {row}"):
        results(suite, "cpu", installed_peers(), tmp_path, lambda name: name.startswith(row))


def test_scratch_leaves_out_the_result():
    def run():
        return np.ones(3 << 20, "uint8")[: 1 << 20].copy()

    assert scratch_bytes(Trial(OURS, "", run)) == pytest.approx(3 << 20, abs=1 << 16)


@pytest.fixture
def scripted(monkeypatch):
    """Races trials that take given times on a false clock. Gives the best runs, and the order of all."""
    clock, order = [0.0], []
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def trial(name, seconds):
        def run():
            clock[0] += seconds[min(order.count(name), len(seconds) - 1)]
            order.append(name)

        return Trial(name[0], name[1:], run)

    def scripted_race(repeats, **times):
        row = Row([trial(name, seconds) for name, seconds in times.items()], lambda _: True)
        return race(row, replace(FULL, repeats=repeats, trial_seconds=10)), " ".join(order)

    return scripted_race


def test_trials_take_turns_and_only_clearly_slower_settings_are_dropped(scripted):
    best, order = scripted(2, a=[1], b1=[2], b2=[2.5, 2.5, 1], b3=[4])
    assert order == "a b1 b2 b3 b3 b2 b1 a a b1 b2"
    assert (best["b"].setting, best["b"].seconds) == ("2", 1)


def test_a_cold_first_run_does_not_count_against_a_setting(scripted):
    best, _ = scripted(2, a1=[20, 1], a2=[2])
    assert (best["a"].setting, best["a"].seconds) == ("1", 1)


def test_quick_trials_are_repeated_more_and_slow_ones_less(scripted):
    _, order = scripted(3, q=[1e-3], m=[1], s=[6], z=[31])
    assert [order.count(name) for name in "qmsz"] == [19, 4, 2, 1]


@pytest.mark.parametrize(("size", "nbytes"), [(FULL, 2 << 30), (SMALL, 128 << 20)], ids=["full", "small"])
def test_arrays_have_the_stated_size_and_hold_their_boxes(size, nbytes):
    for name in size.layouts.keys() - FIXED_SIZE:
        assert np.prod(size.layouts[name].shape) * size.layouts[name].dtype.itemsize == nbytes
    for boxes in (*size.crops.values(), size.window, size.remote_crops):
        shape = size.layouts[boxes.layout].shape
        assert (boxes.origins(shape) + boxes.shape <= shape).all()


def test_the_routes_go_from_one_chunk_to_the_whole_array(gpu, tmp_path):
    cases = routes.cases(Bench(SMALL, Memory("cuda"), [], tmp_path))
    sizes = [case.variant for case in cases if case.name == "read zstd-256K-sharded"]
    assert sizes == ["256 KiB", "1 MiB", "4 MiB", "16 MiB", "64 MiB", "128 MiB"]


def test_a_saved_run_is_added_to_and_resumed(tmp_path, capsys):
    file = tmp_path / "run.json"
    common = ["--device", "cpu", "--only", "reads", "--peers", "tensorstore", "--save", str(file)]
    main([*common, "--rows", "gzip"])
    first = load([file]).results["reads", "gzip-1M"]
    capsys.readouterr()
    main([*common, "--rows", "1M$", "--resume", "--list"])
    assert capsys.readouterr().out == "reads: zstd-1M\n"
    main([*common, "--rows", "1M$", "--resume"])
    earlier, later = load([file]).of_suite("reads")
    assert (earlier.name, set(earlier.timings), later) == ("zstd-1M", {OURS, "tensorstore"}, first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device gpu", "gpu"),
        ("--rows (", "unterminated"),
        ("--save no/run.json", "no/run"),
        ("--save a", "a does not"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("notes")
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
    assert Path("a").read_text() == "notes"
