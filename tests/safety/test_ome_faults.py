"""The fault search for changes that end by listing a node. What OME-Zarr lists must always be whole and right."""

import random
from contextlib import suppress

import pytest

import zarr_gpu as zg
from tests.safety.subjects import SUBJECTS
from tests.safety.test_fault_search import NEW, OLD, POINTS, SEED, Change, Search, nothing, seen_by_zarr

pytestmark = pytest.mark.filterwarnings("ignore")


def plate(store):
    zg.ome.write(zg.ome.create_plate(store, ["A/1"]), OLD, path="A/1/0")


def first_level(store):
    zg.create_array(store, "0", data=NEW, chunks=2)


def outdated_pyramid(store):
    zg.ome.write(store, OLD, levels=4)[0][...] = NEW


def two_ranks(store):
    """With `overwrite`, a rank that starts after the job has finished would begin it again."""
    for rank in range(2):
        if zg.ome.build_pyramid(store, levels=3, overwrite=True, resume=True, rank=rank, world_size=2):
            return


CHANGES = {
    "plate": Change(nothing, lambda s: zg.ome.create_plate(s, ["A/1", "B/1"])),
    "field": Change(plate, lambda s: zg.ome.write(s, NEW, path="A/1/1", levels=2)),
    "pyramid": Change(first_level, lambda s: zg.ome.build_pyramid(s, levels=3)),
    "pyramid anew": Change(outdated_pyramid, lambda s: zg.ome.build_pyramid(s, levels=3, overwrite=True)),
    "pyramid by ranks": Change(outdated_pyramid, two_ranks),
}


def listed(nodes, path=""):
    """The values of each array that the attributes lead to, by its image and its level."""
    fields = nodes.get(path, ({},))[0].get("ome", {})
    parts = [("plate", "wells"), ("well", "images")]
    groups = [each["path"] for part, key in parts for each in fields.get(part, {}).get(key, ())]
    levels = [each["path"] for image in fields.get("multiscales", ()) for each in image["datasets"]]
    found = {(path, number): nodes[f"{path}/{level}".lstrip("/")][1] for number, level in enumerate(levels)}
    for group in groups:
        found |= listed(nodes, f"{path}/{group}".lstrip("/"))
    return found


class ListingSearch(Search):
    def _check(self, has_failed, could_clean_up):
        found = seen_by_zarr(self.subject, False)
        assert listed(found) in (listed(self.old), listed(self.new))
        if found == self.new:
            return
        assert has_failed
        with suppress(zg.NodeExistsError):  # it was published, and is now listed too
            self.run()
        assert seen_by_zarr(self.subject, None) == self.new
        assert self.subject.names() == self.names


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("store", SUBJECTS if POINTS else ["folder"])
def test_faults_never_leave_a_listed_node_unfinished(tmp_path, store, change):
    rng = random.Random(f"{SEED} {store} {change}")

    def some(count):
        return rng.sample(range(count), min(max(POINTS, 1), count))

    with SUBJECTS[store](tmp_path / "subject") as subject:
        search = ListingSearch(subject, CHANGES[change])
        for error in KeyboardInterrupt, MemoryError:
            for number in some(search.calls):
                search.fail_at_call(number, error())
        for number in some(search.puts):
            search.fill_disk(number)
        for number in some(len(search.kills)):
            search.kill(number)
