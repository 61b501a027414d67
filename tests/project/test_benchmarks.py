"""Keeps the benchmark working, and checks its rules. Nothing here depends on how long anything takes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import harness
from benchmarks.__main__ import main, report
from benchmarks.bench import Bench
from benchmarks.harness import OURS, Row, Trial, WrongValuesError, comparison, race
from benchmarks.memory import Memory
from benchmarks.peers import Tensorstore, installed_peers
from benchmarks.suites import suite_names
from benchmarks.workloads import FULL, ODD_LAYOUTS, SMALL, Boxes
from zarr_gpu.array import Array


def tiny(layout):
    rank = len(layout.shape)
    shards = layout.shards and (8, 16, 16)[-rank:]
    return replace(layout, shape=(2, 2, 8, 16, 32)[-rank:], chunks=(1, 2, 8, 8, 16)[-rank:], shards=shards)


def few(boxes):
    return Boxes(boxes.layout, (2, 5, 7), 2)


TINY = replace(
    SMALL,
    layouts={name: tiny(layout) for name, layout in SMALL.layouts.items()},
    crops={name: few(boxes) for name, boxes in SMALL.crops.items()},
    window=few(SMALL.window),
    remote_crops=few(SMALL.remote_crops),
    points=20,
    rows=5,
    batches=2,
    arrays=12,
    repeats=0,
)


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    monkeypatch.setattr(harness, "gc", SimpleNamespace(collect=lambda: None))


def table_rows(suite, device, peers, folder, rows=()):
    lines = report(Bench(TINY, Memory(device), peers, folder, rows), [suite])
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


# The decoders' table has its own sizes and its own test.
@pytest.mark.parametrize("suite", sorted(set(suite_names()) - {"decoders"}))
def test_every_suite_fills_its_table(suite, device, tmp_path):
    header, *rows = table_rows(suite, device, installed_peers(), tmp_path)
    assert rows
    assert all(len(row) == len(header) for row in rows)
    if OURS in header:
        assert all(row[header.index(OURS)][0].isdigit() for row in rows)


def test_remote_rows_count_each_runs_own_requests(tmp_path):
    header, row = table_rows("remote", "cpu", installed_peers(), tmp_path, ["HTTP zstd-1M"])
    for library in (OURS, "tensorstore"):
        assert row[header.index(library)].endswith("4 requests)")  # one for each chunk


@pytest.mark.parametrize("suite", ["reads", "writes"])
def test_it_runs_without_peers(suite, tmp_path):
    header, *rows = table_rows(suite, "cpu", [], tmp_path, ["blosc-lz4"])
    assert header == ["", "unit", OURS, "against the fastest peer"]
    assert {row[-1] for row in rows} == {"-"}


def test_a_reader_gets_no_credit_for_what_an_earlier_run_left(device, tmp_path, monkeypatch):
    monkeypatch.setattr(Tensorstore, "read", lambda *args: None)
    with pytest.raises(WrongValuesError, match="tensorstore gave wrong values for gzip-1M"):
        table_rows("reads", device, installed_peers(), tmp_path, ["gzip"])


def test_a_writer_that_writes_nothing_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Array, "__setitem__", lambda *args: None)
    with pytest.raises(WrongValuesError, match="zarr_gpu gave wrong values"):
        table_rows("writes", "cpu", installed_peers(), tmp_path)


@pytest.fixture
def scripted(monkeypatch):
    """Makes trials that take given times on a false clock, and lists the order in which they ran."""
    clock, order = [0.0], []
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def trial(library, setting, *seconds):
        remaining = iter(seconds)

        def run():
            order.append(library + setting)
            clock[0] += next(remaining)

        return Trial(library, setting, run)

    return trial, order


def test_trials_take_turns_and_only_clearly_slower_settings_are_dropped(scripted):
    trial, order = scripted
    trials = [trial("a", "", 1, 1, 1), trial("b", "1", 2, 2, 2), trial("b", "2", 2.5, 1, 2), trial("b", "3", 9)]
    best = race(Row("row", "GB/s", 1, trials, lambda _: True), replace(FULL, repeats=2))
    assert order == ["a", "b1", "b2", "b3", "a", "b1", "b2", "b2", "b1", "a"]
    assert (best["b"].setting, best["b"].seconds) == ("2", 1)


@pytest.mark.parametrize(("unit", "figures"), [("GB/s", "4 | 2 | 1"), ("ms", "250 | 500 | 1,000")])
def test_the_ratio_is_to_the_fastest_peer(scripted, unit, figures):
    trial, _ = scripted
    row = Row("row", unit, 4, [trial(OURS, "", 1), trial("near", "", 2), trial("far", "", 4)], lambda _: True)
    assert list(comparison([row], ["near", "far", "absent"], TINY))[-1] == f"| row | {unit} | {figures} | - | 2.00x |"


@pytest.mark.parametrize(("size", "nbytes"), [(FULL, 2 << 30), (SMALL, 128 << 20)], ids=["full", "small"])
def test_arrays_have_the_stated_size_and_hold_their_boxes(size, nbytes):
    for layout in (layout for name, layout in size.layouts.items() if name not in ODD_LAYOUTS):
        assert np.prod(layout.shape) * layout.field((2, 2), np.random.default_rng(0)).itemsize == nbytes
    for boxes in (*size.crops.values(), size.window, size.remote_crops):
        shape = size.layouts[boxes.layout].shape
        assert (boxes.origins(shape) + boxes.shape <= shape).all()


def test_a_wrong_device_is_refused_before_any_work(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--device", "gpu"])
    assert "gpu" in capsys.readouterr().err
