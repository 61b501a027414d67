import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, count_writes, files, noise, smear, stop_at, stored
from tests.project.processes import run_python
from zarr_gpu import copy, map_blocks
from zarr_gpu.engine.blocks import pipeline

VALUES = noise((16, 12))
# Twelve blocks of one chunk each.
BLOCKS = {"memory_bytes": 520}
NEW = {"chunks": 4, **BLOCKS, **PLAIN}


def blank(store, **keywords):
    return zarr_gpu.create_array(store, shape=VALUES.shape, dtype="int32", chunks=4, **PLAIN | keywords)


def interrupt(job, *arguments, **keywords):
    with pytest.raises(Interruption):
        job(*arguments, progress=stop_at(0.5), **{"resume": True} | keywords)


def assert_finished(store, expected, attributes=None):
    array = zarr.open_array(store, mode="r")
    np.testing.assert_array_equal(array[...], expected)
    assert dict(array.attrs) == (attributes or {})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_same_call_continues_and_leaves_no_trace(device, tmp_path, monkeypatch, zarr_format):
    source, keywords = stored(None, VALUES, device=device), NEW | {"zarr_format": zarr_format, "attributes": {"a": 1}}
    interrupt(map_blocks, smear, source, tmp_path / "a", 1, **keywords)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[:8], smear(VALUES)[:8])
    writes, reports = count_writes(monkeypatch), []
    map_blocks(smear, source, tmp_path / "a", 1, resume=True, progress=lambda done, _: reports.append(done), **keywords)
    assert 0 < len(writes) <= 6
    assert reports[0] >= VALUES.nbytes // 2
    assert_finished(tmp_path / "a", smear(VALUES), {"a": 1})
    map_blocks(smear, source, tmp_path / "b", 1, **keywords)
    assert files(tmp_path / "a").keys() == files(tmp_path / "b").keys()


def test_a_block_whose_write_failed_is_not_skipped_though_later_ones_were_written(monkeypatch):
    target, write, later = blank(objects := {}), pipeline.write_selection, threading.Event()

    def failing(array, selection, values):
        assert array.options.durable
        if (start := tuple(line.start for line in selection.maps)) == (4, 0):
            later.wait(60)
            raise OSError("the disk is full")
        write(array, selection, values)
        if start == (4, 4):
            later.set()

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write_selection", failing)
        with pytest.raises(OSError, match="disk is full"):
            copy(VALUES, target, resume=True, **BLOCKS)
    assert "c/1/1" in objects
    writes = count_writes(monkeypatch)
    np.testing.assert_array_equal(copy(VALUES, target, resume=True, **BLOCKS)[...], VALUES)
    assert len(writes) == 9


KILLED = """
import os, sys, zarr_gpu
from zarr_gpu.imaging import journal

journal._RECORD_SECONDS = journal._SECONDS_PER_RANK = 0
OFFSETS = {"left", "right", "up", "down"}

def report(done, total):
    print(done)
    if sys.argv[1] == "kill" and done >= total / 2:
        os.kill(os.getpid(), 9)

source = zarr_gpu.open_array("source")
shift = lambda block: block + len(OFFSETS)
zarr_gpu.map_blocks(shift, source, "target", chunks=4, memory_bytes=520, resume=True, progress=report)
"""


def test_another_process_continues_after_a_kill(tmp_path):
    stored(tmp_path / "source", VALUES)
    assert run_python("-c", KILLED, "kill", cwd=tmp_path).returncode == -9
    second = run_python("-c", KILLED, "finish", cwd=tmp_path)
    assert second.stdout.split()[0] == str(VALUES.nbytes // 2), second.stderr
    assert_finished(tmp_path / "target", VALUES + 4)


def adding(amount):
    return lambda block: block + amount


@pytest.mark.parametrize("change", ["function", "source", "view", "memory", "name", "replaced", "other job"])
def test_the_progress_of_another_job_is_never_used(tmp_path, change):
    source, target = stored(None, VALUES), blank(tmp_path)
    first = {"function": adding(1), "source": source, "target": target, "resume": True, **BLOCKS}
    second = first | {
        "function": {"function": adding(2)},
        "source": {"source": stored(None, -VALUES)},
        "view": {"source": source.lazy[::-1]},
        "memory": {"memory_bytes": 8 * 4 * 48},
        "name": {"resume": "another", "function": adding(2)},
    }.get(change, {})
    interrupt(map_blocks, **first)
    if change == "replaced":
        blank(tmp_path, overwrite=True)
    elif change == "other job":
        copy(-VALUES, target)
    map_blocks(**second)
    assert_finished(tmp_path, second["function"](second["source"][...]))


def test_a_new_target_of_another_job_is_only_replaced_on_request(tmp_path):
    interrupt(map_blocks, adding(1), VALUES, tmp_path, **NEW)
    with pytest.raises(zarr_gpu.NodeExistsError, match="no unfinished run of this job"):
        map_blocks(adding(2), VALUES, tmp_path, resume=True, **NEW)
    map_blocks(adding(2), VALUES, tmp_path, resume=True, overwrite=True, **NEW)
    assert_finished(tmp_path, VALUES + 2)


def test_a_function_that_is_not_deterministic_takes_a_name(tmp_path, monkeypatch):
    counter = itertools.count()

    def numbered(block):
        return block + 1000 * next(counter)

    interrupt(map_blocks, numbered, VALUES, tmp_path, threads=1, **NEW)
    with pytest.raises(zarr_gpu.NodeExistsError, match="not deterministic, name the job"):
        map_blocks(numbered, VALUES, tmp_path, resume=True, threads=1, **NEW)
    interrupt(map_blocks, numbered, VALUES, tmp_path, resume="add", overwrite=True, threads=1, **NEW)
    writes = count_writes(monkeypatch)
    map_blocks(numbered, VALUES, tmp_path, resume="add", overwrite=True, threads=1, **NEW)
    assert len(writes) <= 6
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...] % 1000, VALUES)


def test_other_weights_are_noticed_though_the_last_blocks_are_background(tmp_path):
    values, weights = VALUES.copy(), [2]
    values[4:] = 0

    def scaled(block):
        return block * weights[0] + 1

    interrupt(map_blocks, scaled, values, tmp_path, **NEW)
    weights[0] = 30
    map_blocks(scaled, values, tmp_path, resume=True, overwrite=True, **NEW)
    assert_finished(tmp_path, values * 30 + 1)


@pytest.mark.parametrize("resume", [True, "named"])
@pytest.mark.parametrize("kind", ["folder", "zip", "memory", "numpy"])
def test_a_change_of_one_item_of_the_source_is_noticed(tmp_path, kind, resume):
    stores = {"folder": tmp_path / "source", "zip": tmp_path / "source.zip", "memory": None}
    source, target = VALUES.copy() if kind == "numpy" else stored(stores[kind], VALUES), blank(tmp_path / "target")
    interrupt(copy, source, target, resume=resume, **BLOCKS)
    source[0, 0] = -1
    copy(source, target, resume=resume, **BLOCKS)
    assert_finished(tmp_path / "target", source[...])


def test_a_lossy_codec_does_not_make_a_job_another(tmp_path, monkeypatch):
    lossy = NEW | {"filters": [{"name": "bitround", "configuration": {"keepbits": 3}}], "dtype": "float32"}
    interrupt(map_blocks, np.sqrt, VALUES, tmp_path, **lossy)
    writes = count_writes(monkeypatch)
    map_blocks(np.sqrt, VALUES, tmp_path, resume=True, **lossy)
    assert len(writes) <= 6


def test_an_interrupted_replacement_leaves_the_old_array_and_continues(tmp_path, monkeypatch):
    stored(tmp_path / "a", -VALUES)
    interrupt(copy, VALUES, tmp_path / "a", overwrite=True, **NEW)
    assert_finished(tmp_path / "a", -VALUES)
    writes = count_writes(monkeypatch)
    copy(VALUES, tmp_path / "a", resume=True, overwrite=True, **NEW)
    assert len(writes) <= 6
    assert_finished(tmp_path / "a", VALUES)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("overlaps", [False, True])
def test_ranks_with_different_functions_never_finish_a_result(tmp_path, is_open, overlaps):
    target, layout = (blank(tmp_path), BLOCKS) if is_open else (tmp_path, NEW)
    run = partial(map_blocks, source=VALUES, target=target, world_size=2, **layout)

    def first_rank(done, total):
        if overlaps and not done:
            run(adding(1), rank=0)

    if not overlaps:
        run(adding(1), rank=0)
    with pytest.raises(ValueError, match="finished with other values"):
        run(adding(2), rank=1, progress=first_rank)
    with pytest.raises(zarr_gpu.UnfinishedError):
        copy(tmp_path, None)
    run(adding(1), rank=1)
    assert_finished(tmp_path, VALUES + 1)


@pytest.mark.parametrize("resume", [True, "named"])
@pytest.mark.parametrize("amount", [1, 2])
def test_a_job_that_version_0_2_left_unfinished_continues(tmp_path, monkeypatch, resume, amount):
    """Its marks are as that version wrote them. With `amount` 2 the function has changed since."""
    claim = "zarr_gpu_unfinished/5d0b1c9e4f6a7b8c2d3e1f00"
    blank(tmp_path, attributes={claim: True, f"{claim}/0/1": 6})[:8] = VALUES[:8] + 1
    writes = count_writes(monkeypatch)
    map_blocks(adding(amount), VALUES, tmp_path, resume=resume, overwrite=amount == 2, **NEW)
    assert len(writes) == 6 * amount
    assert_finished(tmp_path, VALUES + amount)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ranks_create_one_target_and_share_its_blocks(tmp_path, monkeypatch, zarr_format):
    writes = count_writes(monkeypatch)
    run = partial(map_blocks, smear, VALUES, tmp_path, 1, world_size=5, zarr_format=zarr_format, **NEW)
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda rank: run(rank=rank), range(5)))
    assert list(writes.values()) == [1] * 12
    assert_finished(tmp_path, smear(VALUES))
    with pytest.raises(zarr_gpu.NodeExistsError):
        run(rank=0)


def test_ranks_agree_on_the_blocks_whatever_their_devices_and_budgets(gpu, monkeypatch):
    values = noise((600, 600))
    target = zarr_gpu.create_array(shape=values.shape, dtype="int32", chunks=100, **PLAIN)
    monkeypatch.setattr("zarr_gpu.cuda.budget._limit", (1 << 20, 1 << 20))
    for rank, device in enumerate(["cuda", "cpu"]):
        map_blocks(abs, values, target, rank=rank, world_size=2, device=device)
    np.testing.assert_array_equal(target[...], values)


def test_other_ranks_continue_where_some_stopped(tmp_path, monkeypatch):
    run = partial(copy, stored(None, VALUES), tmp_path, resume=True, **BLOCKS)
    run(rank=0, world_size=3)
    interrupt(run, rank=1, world_size=3)
    writes = count_writes(monkeypatch)
    for rank in (1, 0):
        run(rank=rank, world_size=2)
    assert 4 <= writes.total() <= 6
    assert_finished(tmp_path, VALUES)


@pytest.mark.parametrize("deleted", [False, True])
def test_a_hierarchy_continues_past_its_finished_members(tmp_path, monkeypatch, deleted):
    source = zarr_gpu.create_group(attributes={"a": 1})
    for name in "abc":
        source.create_array(f"g/{name}", data=VALUES, chunks=4)
    interrupt(copy, source, tmp_path, **BLOCKS)
    for unfinished in tmp_path, tmp_path / "g/a":
        with pytest.raises(zarr_gpu.UnfinishedError):
            copy(unfinished, None)
    if deleted:
        del zarr_gpu.open_group(tmp_path, "r+")["g/a"]
    writes = count_writes(monkeypatch)
    assert dict(copy(source, tmp_path, resume=True, **BLOCKS).attrs) == {"a": 1}
    assert len(writes) == 36 if deleted else len(writes) <= 18
    for name in "abc":
        assert_finished(tmp_path / "g" / name, VALUES)
