"""`ome.build_pyramid`. The oracle is the halving of whole arrays, which test_downsample.py checks item by item."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, count_writes, files, noise, stop_at, stored
from tests.imaging.test_ome import ABOUT, FACTORS, VOLUME, assert_pyramid
from zarr_gpu import ome
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.memory import MemoryStore

PLANE = noise((43, 50), "uint16")
HALVES = [(2, 2)] * 3
# Two levels are split into 42 parts, and the last is left to whoever finishes.
SMALL = {"levels": 4, "chunks": 2, "memory_bytes": 4000, "durable": False}


def first_level(store, values=PLANE, path="0", **keywords):
    return zarr_gpu.create_array(store, path, data=values, **{"chunks": 8, "device": "cpu"} | PLAIN | keywords)


def attributes(folder):
    return zarr.open_group(folder, mode="r").attrs.asdict()


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_a_plain_array_becomes_the_image_that_write_makes(device, tmp_path, monkeypatch, version):
    about = ABOUT | {"channels": ["a", "b"], "name": "cells", "version": version}
    ome.write(tmp_path / "whole", VOLUME, device="cpu", **about)
    first = first_level(tmp_path / "built", VOLUME, device=device, zarr_format=2 if version == "0.4" else 3)
    writes = count_writes(monkeypatch)
    image = ome.build_pyramid(first, **about)
    assert attributes(tmp_path / "built") == attributes(tmp_path / "whole")
    assert_pyramid(zarr.open_group(tmp_path / "built"), VOLUME, FACTORS)
    assert writes.total() == sum(level.array.nchunks_initialized for level in image.levels[1:])
    assert (image[1].chunks, image[1].compressors, image[1].config.device) == ((2, 5, 8, 8), (), device)
    assert version == "0.4" or image[0].dimension_names == tuple("czyx")
    np.testing.assert_array_equal(np.asarray(first), VOLUME)
    assert not [name for name in files(tmp_path) if "__lock" in name]


def test_the_nodes_of_zarr_python_are_taken(tmp_path):
    group = zarr.create_group(tmp_path)
    for node in group.create_array("0", data=PLANE), group:
        assert_pyramid(ome.build_pyramid(node, levels=4, overwrite=True, device="cpu").group, PLANE, HALVES)


def test_an_array_needs_no_group_around_it(tmp_path):
    alone = stored(tmp_path / "0", PLANE, device="cpu")
    with pytest.raises(ValueError, match="pass the store above it"):
        ome.build_pyramid(alone)
    assert_pyramid(ome.build_pyramid(tmp_path, levels=4, device="cpu").group, PLANE, HALVES)


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_layout_and_number_of_ranks_gives_the_same_levels(seed):
    rng = np.random.default_rng(seed)
    values = noise(rng.integers(1, [30, 14][seed % 2], 2 + seed % 2), "float32")
    first_level(objects := {}, values, chunks=rng.integers(2, 7, values.ndim))
    keywords = {"chunks": rng.integers(1, 4, values.ndim), "memory_bytes": int(rng.integers(1, 9000)), "levels": 4}
    ranks = rng.permutation(rng.integers(1, 4)).tolist()
    *early, image = [ome.build_pyramid(objects, rank=k, world_size=len(ranks), device="cpu", **keywords) for k in ranks]
    assert early == [None] * len(early)
    assert_pyramid(image.group, values, [(2,) * values.ndim] * 3)


@pytest.mark.parametrize("name", ["image", "image.ozx"])
def test_ranks_run_at_once_and_write_each_object_once(tmp_path, monkeypatch, name):
    first, writes = first_level(tmp_path / name), count_writes(monkeypatch)
    keywords = SMALL | ({"chunks": 8} if name.endswith("ozx") else {})
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda rank: ome.build_pyramid(first, rank=rank, world_size=3, **keywords), range(3)))
    (image,) = filter(None, results)
    assert_pyramid(image.group, PLANE, HALVES)
    assert writes.total() == sum(level.array.nchunks_initialized for level in image.levels[1:])
    assert [path.name for path in tmp_path.iterdir() if "__lock" not in path.name or path.is_dir()] == [name]


def test_parts_run_on_the_gpu(gpu):
    first = first_level(None, PLANE[:20, :20], device="cuda")
    ome.build_pyramid(first, rank=1, world_size=2, levels=3, chunks=4, memory_bytes=2000)
    image = ome.build_pyramid(first, rank=0, world_size=2, levels=3, chunks=4, memory_bytes=2000)
    assert_pyramid(image.group, PLANE[:20, :20], HALVES[:2])


def test_an_interrupted_job_shows_nothing_and_continues_with_other_ranks(monkeypatch):
    first, reports = first_level(objects := {}), []
    with pytest.raises(Interruption):
        ome.build_pyramid(first, resume=True, progress=stop_at(0.6), **SMALL)
    assert list(zarr_gpu.copy(objects, None)) == ["0"]
    ome.build_pyramid(first, resume=True, world_size=2, progress=lambda *done: reports.append(done), **SMALL)
    assert reports[0][0] > reports[0][1] / 2
    assert reports[-1][0] == reports[-1][1]
    assert_pyramid(ome.build_pyramid(first, resume=True, rank=1, world_size=2, **SMALL).group, PLANE, HALVES)
    assert not [key for key in objects if "__lock" in key]
    assert not any(b"zarr_gpu" in bytes(value) for value in objects.values())


def test_parts_from_an_earlier_first_level_are_not_used():
    first = first_level(objects := {})
    with pytest.raises(Interruption):
        ome.build_pyramid(first, resume=True, progress=stop_at(0.6), **SMALL)
    first[...] = PLANE[::-1]
    assert_pyramid(ome.build_pyramid(first, resume=True, **SMALL).group, PLANE[::-1], HALVES)
    assert not [key for key in objects if "__lock" in key]


@pytest.fixture
def only_sizes(monkeypatch):
    """As in a store whose listing has no times, tags or checksums."""
    monkeypatch.setattr(MemoryStore, "list_versions", Store.list_versions)


@pytest.mark.parametrize("shards", [None, 4])
def test_a_change_that_no_listing_shows_is_found_in_a_finished_part(device, only_sizes, shards):
    first, keywords = first_level({}, PLANE[:19, :14], device=device), SMALL | {"levels": 3, "shards": shards}
    with pytest.raises(Interruption):
        ome.build_pyramid(first, resume=True, progress=stop_at(0.6), **keywords)
    first[...] = values = PLANE[18::-1, :14]
    assert_pyramid(ome.build_pyramid(first, resume=True, **keywords).group, values, HALVES[:2])


def test_ranks_do_not_mix_two_first_levels(only_sizes):
    first = first_level({})
    ome.build_pyramid(first, rank=0, world_size=2, **SMALL)
    first[...] = PLANE[::-1]
    with pytest.raises(ValueError, match="has changed since this job began"):
        ome.build_pyramid(first, rank=1, world_size=2, **SMALL)
    results = [ome.build_pyramid(first, rank=rank, world_size=2, resume="again", **SMALL) for rank in (1, 0)]
    assert_pyramid(results[1].group, PLANE[::-1], HALVES)


@pytest.mark.parametrize("other", [{"levels": 3}, {"chunks": 16}, {"resume": "a"}, {"scale": (2, 2)}, {"name": "b"}])
@pytest.mark.parametrize("name", ["image", "image.ozx"])
def test_a_rank_with_other_arguments_is_refused_and_harms_nothing(tmp_path, name, other):
    first, keywords = first_level(tmp_path / name), {"levels": 4, "world_size": 2, "durable": False}
    assert ome.build_pyramid(first, rank=0, **keywords) is None
    with pytest.raises(ValueError, match=r"rank 0 has begun .* with other arguments than rank 1"):
        ome.build_pyramid(first, rank=1, **keywords | other)
    assert_pyramid(ome.build_pyramid(first, rank=1, **keywords).group, PLANE, HALVES)


def test_a_rank_gives_up_its_own_job_for_one_with_other_arguments():
    first = first_level(objects := {})
    ome.build_pyramid(first, rank=1, world_size=2, levels=2)
    results = [ome.build_pyramid(first, rank=rank, world_size=2, levels=4) for rank in (1, 0)]
    assert_pyramid(results[1].group, PLANE, HALVES)
    assert not [key for key in objects if "__lock" in key]


@pytest.mark.parametrize("version", ["0.4", "0.6"])
def test_an_image_lists_the_old_pyramid_or_the_new_after_every_write(version):
    class Watched(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            states.append(dict(self))

    def pyramids(objects):
        image = ome.open(objects, device="cpu")
        return [[level.array[...].tolist() for level in each.levels] for each in (image, image.labels["ids"])]

    states, values = [], PLANE[:8, :8]
    image = ome.write(objects := Watched(), values, levels=4, version=version, device="cpu")
    ome.write_labels(image, "ids", values % 3)
    image[0][...] = values[::-1]
    old = pyramids(objects)
    states.clear()
    ome.build_pyramid(objects, levels=3, overwrite=True, device="cpu")
    new = pyramids(objects)
    for state in states:
        assert all(found in either for found, *either in zip(pyramids(state), old, new, strict=True))
    interim = next(state for state in states if len(ome.open(state).labels["ids"]) == 3)
    ome.build_pyramid(interim, levels=3, overwrite=True, device="cpu")
    assert {key: bytes(value) for key, value in interim.items()} == {key: bytes(objects[key]) for key in objects}


def test_a_first_level_that_changes_meanwhile_or_is_unfinished_is_refused():
    first = first_level(objects := {})

    def change(done, total):
        first[0, 0] = done % 7

    with pytest.raises(zarr_gpu.StoreError, match="changed while"):
        ome.build_pyramid(first, resume=True, progress=change, levels=2)
    with pytest.raises(Interruption):
        zarr_gpu.copy(PLANE, first, memory_bytes=1, progress=stop_at(0.5))
    with pytest.raises(zarr_gpu.UnfinishedError):
        ome.build_pyramid(objects, levels=2)


@pytest.mark.parametrize("resume", [False, True])
def test_old_levels_stay_until_the_new_ones_are_whole(tmp_path, resume):
    image = ome.write(tmp_path, PLANE, levels=5, device="cpu", **PLAIN)
    image[0][...] = PLANE[::-1]
    image.group.attrs["by"] = "me"
    before = files(tmp_path)
    with pytest.raises(zarr_gpu.NodeExistsError, match="already has coarser levels"):
        ome.build_pyramid(image)
    with pytest.raises(Interruption):
        ome.build_pyramid(image, overwrite=True, resume=resume, progress=stop_at(0.5), levels=4, memory_bytes=1)
    assert {name: data for name, data in files(tmp_path).items() if not (resume and "__lock" in name)} == before
    image = ome.build_pyramid(image, overwrite=True, resume=resume, levels=4, memory_bytes=1)
    assert (sorted(path.name for path in tmp_path.iterdir()), image.group.attrs["by"]) == ([*"0123", "zarr.json"], "me")
    assert_pyramid(image.group, PLANE[::-1], HALVES)


def test_a_publication_that_failed_leaves_a_valid_image_and_needs_no_overwrite(monkeypatch):
    first = first_level(objects := {})

    def fail(*_):
        raise Interruption

    with monkeypatch.context() as patch:
        patch.setattr("zarr_gpu.imaging.ome.levels._Pyramid.list_levels", fail)
        with pytest.raises(Interruption):
            ome.build_pyramid(first, levels=4)
    assert list(ome.build_pyramid(objects, levels=2, device="cpu").group) == ["0", "1"]


def test_another_array_at_the_path_of_a_level_stays():
    first = first_level(objects := {})
    first_level(objects, path="1")
    before = dict(objects)
    with pytest.raises(zarr_gpu.NodeExistsError):
        ome.build_pyramid(first, levels=3)
    assert objects == before


def test_the_image_of_another_writer_keeps_its_names_and_transformations():
    level = {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    common = {"coordinateTransformations": [{"type": "scale", "scale": [4, 2]}], "datasets": [level]}
    multiscale = {"axes": [{"name": name, "type": "space"} for name in "yx"], "version": "0.4"} | common
    zarr_gpu.create_group(objects := {}, zarr_format=2, attributes={"multiscales": [multiscale]})
    first_level(objects, path="s0")
    with pytest.raises(ValueError, match="other axes, units, scale"):
        ome.build_pyramid(objects, scale=(1, 1))
    image = ome.build_pyramid(objects, levels=3, channels=["DAPI"])
    found = [(level.array.path, level.scale, level.translation) for level in image.levels]
    assert found == [("s0", (4, 2), (0, 0)), ("s1", (4, 4), (0, 1)), ("s2", (8, 8), (2, 3))]
    assert image.channels[0].label == "DAPI"


def test_labels_get_the_levels_of_their_image_and_arrays_are_listed_where_they_lie():
    plate, ids = ome.create_plate(None, ["A/1"], device="cpu"), noise(PLANE.shape, "uint8") % 3 * 100
    image = ome.build_pyramid(plate.group.create_array("A/1/0/0", data=PLANE[None]), axes="cyx", levels=1)
    ome.write_labels(image, "early", ids)
    for rank in range(2):
        ome.build_pyramid(plate, path="A/1/0", levels=4, rank=rank, world_size=2)
    ome.build_pyramid(plate.group.create_array("A/1/0/labels/late/0", data=ids))
    labels = plate["A/1"]["0"].labels
    assert [(name, len(each)) for name, each in labels.items()] == [("early", 4), ("late", 4)]
    for each in labels.values():
        assert each.label_metadata["source"] == {"image": "../../"}
        assert_pyramid(each.group, ids, HALVES, labels=True)


def test_labels_get_the_levels_that_their_image_has_now():
    image, ids = ome.write(None, PLANE, levels=1, device="cpu"), noise(PLANE.shape, "uint8") % 3
    ome.build_pyramid(image, levels=4)
    assert_pyramid(ome.write_labels(image, "ids", ids).group, ids, HALVES, labels=True)


@pytest.mark.parametrize("path", ["A/1/0/labels/cells", "A/1/1", "A/2/0/0", "A/1/0/other"])
def test_a_group_that_is_something_else_does_not_become_an_image(path):
    ome.write(ome.create_plate(objects := {}, ["A/1"]), PLANE, path="A/1/0")
    array, before = first_level(objects, path=path), dict(objects)
    with pytest.raises(ValueError, match=r"holds label images|is no image|no field of view|first level is not"):
        ome.build_pyramid(array, levels=2)
    assert objects == before


def test_shards_shrink_with_the_levels():
    layout = {"shape": (2, 1 << 15, 1 << 15), "dtype": "uint8", "chunks": (1, 512, 512), "shards": (1, 8192, 8192)}
    first, plans = zarr_gpu.create_array(None, "0", **layout), []

    def note(done, total):
        stage = (key for key in first.store.list_keys("") if "__lock/" in key)
        plans.extend(zarr_gpu.open_array(first.store, path=key.removesuffix("/zarr.json")) for key in sorted(stage))
        raise Interruption

    with pytest.raises(Interruption):
        ome.build_pyramid(first, axes="cyx", levels=4, progress=note)
    assert [(plan.chunks, np.prod(plan.shards) >> 20) for plan in plans] == [((1, 512, 512), n) for n in (32, 16, 8)]
