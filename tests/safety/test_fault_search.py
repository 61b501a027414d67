"""Faults at random points of every change. zarr-python must then see the old data or the new, and a retry must work.

`ZARR_GPU_FAULT_POINTS` sets how many points are tried for each store, change and fault, and `ZARR_GPU_FAULT_SEED`
which. Without the first, one point is tried on a sample of the stores.
"""

import inspect
import itertools
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import dask
import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

import zarr_gpu as zg
from tests.safety.subjects import SUBJECTS, full_disk

pytestmark = pytest.mark.filterwarnings("ignore")

POINTS, SEED = int(os.environ.get("ZARR_GPU_FAULT_POINTS", 0)), os.environ.get("ZARR_GPU_FAULT_SEED", "0")
OLD, NEW = np.arange(1, 25, dtype="int32").reshape(6, 4), -np.arange(1, 25, dtype="float32").reshape(6, 4)
LAYOUT, BLOCKS = {"chunks": (4, 2)}, {"memory_bytes": 1}
PACKAGE = os.path.dirname(zg.__file__)


def nothing(store):
    pass


def one_array(store):
    zg.create_array(store, data=OLD, attributes={"old": 1}, **LAYOUT)


def sharded(store):
    zg.create_array(store, data=OLD, chunks=(2, 1), shards=LAYOUT["chunks"])


def hierarchy(store, zarr_format=3):
    root = zg.create_group(store, zarr_format=zarr_format)
    for path in ("g/a", "b"):
        root.create_array(path, data=OLD, attributes={"old": 1}, **LAYOUT)


def v2_hierarchy(store):
    hierarchy(store, 2)


def consolidated(store):
    hierarchy(store)
    zg.consolidate_metadata(store)


def image(store):
    zg.ome.write(store, OLD, levels=2)


def dataset(store):
    zg.to_zarr(table(OLD), store)


def table(values):
    return xr.Dataset(dict.fromkeys("uv", (("t", "x"), values)))


def opened(store, path=""):
    return zg.open(store, "r+", path=path)


def reversed_lazily(store):
    return dask.array.from_delayed(dask.delayed(zg.load)(store), OLD.shape, OLD.dtype)[::-1]


def label(store, **keywords):
    zg.label(NEW % 3, store, memory_bytes=1024, **LAYOUT, **keywords)


def both(store, paths, **keywords):
    zg.map_blocks(lambda block: (block, abs(block)), NEW, [store] * 2, path=paths, **LAYOUT, **BLOCKS, **keywords)


def into_both(store):
    """The dask array may read them, so they are staged."""
    targets = [opened(store, "g/a"), opened(store, "b")]
    zg.map_blocks(lambda block: (block, 2 * block), dask.array.from_array(NEW), targets, **BLOCKS)


hierarchy(SOURCE := {})


class Change(NamedTuple):
    prepare: Callable
    make: Callable
    may_be_marked: bool = False  # it writes in sight
    by_chunk: bool = False  # each is old or new
    needs_our_reader: bool = False  # after a kill or a full disk; the tests of the xarray engine try that


CHANGES = {
    "create": Change(nothing, lambda s: zg.create_array(s, data=NEW, **LAYOUT)),
    "create v2": Change(nothing, lambda s: zg.create_array(s, shape=3, dtype="i1", zarr_format=2, attributes={"a": 1})),
    "overwrite": Change(one_array, lambda s: zg.create_array(s, data=NEW, overwrite=True, **LAYOUT)),
    "mode w": Change(v2_hierarchy, lambda s: zg.open_group(s, "w")),
    "set member": Change(consolidated, lambda s: opened(s).__setitem__("g/a", NEW)),
    "delete": Change(v2_hierarchy, lambda s: opened(s).__delitem__("g")),
    "copy group": Change(one_array, lambda s: zg.copy(SOURCE, s, overwrite=True, zarr_format=2)),
    "copy to member": Change(hierarchy, lambda s: zg.copy(NEW, s, path="g/new", **LAYOUT, **BLOCKS)),
    "copy into": Change(one_array, lambda s: zg.copy(NEW, opened(s), **BLOCKS), may_be_marked=True),
    "map in place": Change(one_array, lambda s: zg.map_blocks(np.negative, (a := opened(s)), a, **BLOCKS)),
    "from_dask in place": Change(
        v2_hierarchy, lambda s: zg.from_dask(zg.to_dask(a := opened(s, "b"), chunks=3)[::-1], a)
    ),
    "save_group": Change(nothing, lambda s: zg.save_group(s, a=NEW, b=OLD)),
    "copy onto its source": Change(one_array, lambda s: zg.copy(reversed_lazily(s), s, overwrite=True)),
    "resumable copy": Change(nothing, lambda s: zg.copy(SOURCE, s, resume=True, **BLOCKS), may_be_marked=True),
    "resumable overwrite": Change(
        one_array, lambda s: zg.map_blocks(abs, NEW, s, resume=True, overwrite=True, **LAYOUT, **BLOCKS), True
    ),
    "label": Change(one_array, lambda s: label(s, overwrite=True)),
    "resumable label": Change(nothing, lambda s: label(s, resume=True), may_be_marked=True),
    "resumable label over": Change(one_array, lambda s: label(s, resume=True, overwrite=True), may_be_marked=True),
    "two new targets": Change(v2_hierarchy, lambda s: both(s, ["p", "q"]), may_be_marked=True),
    "two old targets": Change(hierarchy, lambda s: both(s, ["g/a", "b"], overwrite=True), may_be_marked=True),
    "two resumable targets": Change(hierarchy, lambda s: both(s, ["p", "q"], resume=True), may_be_marked=True),
    "two open targets": Change(hierarchy, into_both, may_be_marked=True),
    "from_dask": Change(one_array, lambda s: zg.from_dask(dask.array.from_array(NEW), s, overwrite=True, **LAYOUT)),
    "from_dask region": Change(
        one_array, lambda s: zg.from_dask(dask.array.from_array(NEW[:5]), opened(s), region=np.s_[:5]), True
    ),
    "to_zarr": Change(dataset, lambda s: zg.to_zarr(table(NEW), s, "w")),
    "new dataset": Change(nothing, lambda s: zg.to_zarr(table(NEW), s, zarr_format=2)),
    "add variables": Change(dataset, lambda s: zg.to_zarr(table(NEW).rename(u="p", v="q"), s, "a"), may_be_marked=True),
    "replace variables": Change(dataset, lambda s: zg.to_zarr(table(-OLD).rename(u="p"), s, "a"), may_be_marked=True),
    "dataset region": Change(dataset, lambda s: zg.to_zarr(table(-OLD[1:3]), s, region={"t": slice(1, 3)}), True),
    "ome.write": Change(image, lambda s: zg.ome.write(s, NEW, levels=2, overwrite=True)),
    "append": Change(one_array, lambda s: opened(s).append(NEW)),
    "append to member": Change(consolidated, lambda s: opened(s, "b").append(NEW, axis=1)),
    "append to dataset": Change(dataset, lambda s: zg.to_zarr(table(-OLD), s, append_dim="t"), needs_our_reader=True),
    "shrink": Change(one_array, lambda s: opened(s).resize((3, 4))),
    "assign": Change(one_array, lambda s: opened(s).__setitem__(np.s_[1:], NEW[1:]), by_chunk=True),
    "assign to shards": Change(sharded, lambda s: opened(s).__setitem__(np.s_[1:], NEW[1:]), by_chunk=True),
}


def seen_by_zarr(subject, use_consolidated):
    """Each node's attributes and values, by path."""
    store = subject.for_zarr()
    try:
        root = zarr.open_array(store, mode="r")
    except (FileNotFoundError, ValueError):
        try:
            root = zarr.open_group(store, mode="r", use_consolidated=use_consolidated)
        except FileNotFoundError:
            return {}
    nodes = [("", root), *(members(root, use_consolidated) if isinstance(root, zarr.Group) else ())]
    return {
        path: (dict(node.attrs), (str(node.dtype), node[...].tolist()) if isinstance(node, zarr.Array) else None)
        for path, node in nodes
    }


def members(group, use_consolidated):
    return group.members(max_depth=None, use_consolidated_for_children=use_consolidated is not False)


class Search:
    def __init__(self, subject, change):
        self.subject, self.change = subject, change
        subject.restore({})
        change.prepare(subject.store)
        self.start, self.old = subject.save(), seen_by_zarr(subject, False)
        self.kills, self.puts, self.calls = [], 0, itertools.count()
        subject.hook = self._note
        self.run(lambda: next(self.calls))
        self.end, self.new, self.names = subject.save(), seen_by_zarr(subject, False), subject.names()
        assert self.new != self.old
        assert not [name for name in self.names if ".__lock" in name]
        self.calls = next(self.calls)

    def _note(self, takes_room):
        self.kills.append(self.subject.save())
        self.puts += takes_room

    def run(self, at_call=None):
        def profile(frame, event, _):
            code = frame.f_code  # an error from here would skip the `finally` of a generator, as no signal does
            if event == "call" and code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR:
                at_call()

        sys.setprofile(profile if at_call else None)
        try:
            self.change.make(self.subject.store)
        finally:
            sys.setprofile(None)
            self.subject.hook = None

    def fail_at_call(self, number, error):
        calls, kept = itertools.count(), None

        def fail():
            if next(calls) == number:
                raise error

        self.subject.restore(self.start)
        try:
            self.run(fail)
        except BaseException as raised:
            kept = raised  # as a notebook keeps it
        self.check(f"{error!r} at call {number}", has_failed=kept is not None, could_clean_up=True)

    def fill_disk(self, number):
        puts, has_failed = itertools.count(), True

        def hook(takes_room):
            if takes_room and next(puts) >= number:
                raise full_disk()

        self.subject.restore(self.start)
        self.subject.hook = hook
        with suppress(OSError):
            self.run()
            has_failed = False
        self.check(f"a full disk at put {number}", has_failed, could_clean_up=False)

    def kill(self, number):
        self.subject.restore(self.kills[number])
        self.check(f"a kill at change {number}", has_failed=True, could_clean_up=False)

    def check(self, fault, has_failed, could_clean_up):
        try:
            self._check(has_failed, could_clean_up)
        except BaseException as error:
            error.add_note(f"after {fault}")
            raise

    def _check(self, has_failed, could_clean_up):
        subject = self.subject
        # Only a process that lives on can bring a consolidated copy up to date.
        found = seen_by_zarr(subject, None if could_clean_up else False)
        absent = self.old.keys() - found.keys()
        if absent and found != self.new and all(self.old.get(path) == node for path, node in found.items()):
            assert not subject.is_atomic  # another is being copied over it, and opening it ends that
            assert not could_clean_up
            zg.open(subject.store, "r+", path=min(absent))
            found = seen_by_zarr(subject, False)
        if found == self.new:
            if has_failed and self.is_repeatable:
                self._retry()
            return
        assert has_failed
        is_marked = any(
            name.startswith("zarr_gpu_unfinished/") for attributes, _ in found.values() for name in attributes
        )
        if is_marked:
            assert self.change.may_be_marked
            with pytest.raises(zg.UnfinishedError):
                zg.copy(subject.store, None)
        elif self.change.by_chunk and found != self.old:
            assert not isinstance(subject.store, str) or not subject.store.endswith(".zip")
            now, old, new = (np.array(state[""][1][1]) for state in (found, self.old, self.new))
            for chunk in itertools.product(np.s_[:4, 4:], np.s_[:2, 2:]):
                assert (now[chunk] == old[chunk]).all() or (now[chunk] == new[chunk]).all()
        else:
            assert found == self.old
        self._retry()

    def _retry(self):
        self.run()
        assert seen_by_zarr(self.subject, None) == self.new
        assert self.subject.names() == self.names

    @cached_property
    def is_repeatable(self):
        """Whether the change may be made again after it has succeeded, with the same result."""
        state, result = self.subject.save(), False
        self.subject.restore(self.end)
        with suppress(zg.ZarrError):
            self.run()
            result = seen_by_zarr(self.subject, False) == self.new
        self.subject.restore(state)
        return result


PAIRS = [*itertools.product(SUBJECTS, CHANGES)]
SAMPLE = [pair for pair in PAIRS if pair[0] == "folder" or random.Random(f"{SEED} {pair}").random() < 0.15]


@pytest.mark.parametrize(("store", "change"), PAIRS if POINTS else SAMPLE)
def test_faults_leave_the_old_data_or_the_new(tmp_path, store, change):
    chance, points = random.Random(f"{SEED} {store} {change}"), max(POINTS, 1)

    def some(count):
        return chance.sample(range(count), min(points, count))

    with SUBJECTS[store](tmp_path / "subject") as subject, dask.config.set(scheduler="synchronous"):
        search = Search(subject, CHANGES[change])
        for error in KeyboardInterrupt, MemoryError:
            for number in some(search.calls):
                search.fail_at_call(number, error())
        if CHANGES[change].needs_our_reader:
            return
        for number in some(search.puts):
            search.fill_disk(number)
        for number in some(len(search.kills)):
            search.kill(number)
