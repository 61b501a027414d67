import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, noise, stop_at
from zarr_gpu import ome

FIELD = noise((2, 9, 12), "uint16")


def write(store, path, values=FIELD, **keywords):
    return ome.write(store, values, path=path, axes="cyx", **{"device": "cpu"} | PLAIN | keywords)


def fields_of(store, path=""):
    attributes = zarr.open_group(store, mode="r", path=path).attrs
    return attributes.get("ome", attributes)


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_a_plate_lists_its_wells_and_a_well_its_images(device, tmp_path, version):
    plate = ome.create_plate(tmp_path, ["B/10", "AA/2", "B/2"], name="screen", version=version)
    assert (plate.rows, plate.columns, len(plate["AA/2"])) == (("B", "AA"), ("2", "10"), 0)
    for path in "B/10/10", "B/10/2", "B/2/0":
        assert write(plate, path, device=device).version == version
    assert fields_of(tmp_path, "B/10")["well"]["images"] == [{"path": "2"}, {"path": "10"}]
    stored = fields_of(tmp_path)["plate"]
    assert (stored["wells"][0], stored["field_count"]) == ({"path": "B/10", "rowIndex": 0, "columnIndex": 1}, 2)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "B/10/2/0")[...], FIELD)
    assert list(plate["B/2"]) == list(ome.open(tmp_path)["B/2"]) == ["0"]


def test_an_image_is_listed_however_its_place_is_named(tmp_path):
    plate = ome.create_plate(tmp_path, ["A/1"], rows="AB", columns=range(1, 4))
    places = [(tmp_path, "A/1/0"), (plate.group, "A/1/1"), (plate["A/1"], "2"), (tmp_path / "A/1/3", None)]
    for store, path in [*places, (pickle.loads(pickle.dumps(plate)), "A/1/4")]:
        write(store, path)
    write(plate, "A/1/0", FIELD + 1, overwrite=True)
    assert (list(plate["A/1"]), plate.columns) == ([*"01234"], ("1", "2", "3"))


def write_fields(folder, rank):
    plate = ome.create_plate(folder, ["A/1", "A/2"], exist_ok=True)
    for number in range(rank, 8, 2):
        write(plate, f"A/{number // 6 + 1}/{number}", FIELD + number)


def assert_all_fields(store):
    plate = ome.open(store, device="cpu")
    assert [list(well) for well in plate.values()] == [[*"012345"], [*"67"]]
    assert [image[0][0, 0, 0] - FIELD[0, 0, 0] for well in plate.values() for image in well.values()] == [*range(8)]
    assert plate.group.attrs["ome"]["plate"]["field_count"] == 6


def test_processes_create_and_fill_one_plate(tmp_path):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(write_fields, [(tmp_path / "plate", rank) for rank in range(2)])
    assert_all_fields(tmp_path / "plate")


@pytest.mark.parametrize("name", [None, "plate.ozx"])
def test_threads_fill_one_plate_in_any_store(tmp_path, name):
    store = {} if name is None else tmp_path / name
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_fields, [store] * 2, range(2)))
    assert_all_fields(store)


def test_an_interrupted_image_is_not_listed_and_an_unlisted_one_is_by_a_retry():
    plate = ome.create_plate(objects := {}, ["A/1"])
    before = dict(objects)
    with pytest.raises(Interruption):
        write(plate, "A/1/0", chunks=4, memory_bytes=1, progress=stop_at(0.5))
    assert objects == before
    write(plate, "A/1/0")
    objects["A/1/zarr.json"] = before["A/1/zarr.json"]  # as after a kill
    with pytest.raises(zarr_gpu.NodeExistsError):
        write(plate, "A/1/0")
    assert list(plate["A/1"]) == ["0"]


def test_a_field_names_its_acquisition():
    plate = ome.create_plate(None, ["A/1"], acquisitions=["before", "after"])
    for wrong in None, 2:
        with pytest.raises(ValueError, match=r"one of the ids \[0, 1\]"):
            write(plate, "A/1/0", acquisition=wrong)
    write(plate, "A/1/0", acquisition=1)
    assert plate["A/1"].group.attrs["ome"]["well"]["images"] == [{"path": "0", "acquisition": 1}]


def test_a_well_that_another_writer_only_listed_is_created():
    del (plate := ome.create_plate(None, ["A/1", "B/1"], version="0.4")).group["B"]
    write(plate, "B/1/0")
    assert plate["B/1"].group.attrs["well"] == {"images": [{"path": "0"}], "version": "0.4"}


@pytest.mark.parametrize(
    ("path", "keywords", "message"),
    [
        ("A/2/0", {}, "no field of view"),
        ("A/1", {}, "no field of view"),
        ("A", {}, "no field of view"),
        ("A/1/0/0", {}, "no field of view"),
        ("A/1/fov_0", {}, "letters and digits"),
        ("A/1/0", {"version": "0.4"}, "must be of version 0.5"),
        ("A/1/0", {"acquisition": 0}, "acquisition must be"),
    ],
)
def test_a_wrong_field_changes_nothing(path, keywords, message):
    plate = ome.create_plate(objects := {}, ["A/1"])
    before = dict(objects)
    for store in [plate, objects][: 1 + (path != "A/1/0/0")]:
        with pytest.raises(ValueError, match=message):
            write(store, path, overwrite=True, **keywords)
    assert objects == before


@pytest.mark.parametrize(
    ("wells", "keywords", "message"),
    [
        ("A/1", {}, "list of names"),
        ([], {}, "at least one"),
        (["A1"], {}, "its row and its column"),
        (["A/1", "A/1"], {}, "none twice"),
        (["A/1", "a/1"], {}, "their case"),
        (["../1"], {}, "letters and digits"),
        (["C/1"], {"rows": "AB"}, "not among the rows"),
        (["A/1"], {"version": "0.3"}, "version must be"),
        (["A/1"], {"chunks": 3}, "unexpected keyword"),
        (["A/1"], {}, "already holds"),
        (["A/2"], {"exist_ok": True}, "already holds"),
        (["A/1"], {"exist_ok": True, "version": "0.6"}, "already holds"),
    ],
)
def test_a_wrong_plate_changes_nothing(wells, keywords, message):
    ome.create_plate(objects := {}, ["A/1"])
    before = dict(objects)
    with pytest.raises((ValueError, TypeError), match=message):
        ome.create_plate(objects, wells, **keywords)
    assert objects == before
