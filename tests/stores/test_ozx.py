"""What RFC 9 of OME-Zarr asks of an .ozx file, as Python's zipfile sees it."""

import json
import zipfile

import numpy as np
import pytest
import zarr

import zarr_gpu
from zarr_gpu import ome

# Larger than a file that is rewritten whole at each change.
PIXELS = np.random.default_rng(0).integers(0, 256, (600, 600), "uint8")


def assert_ozx(path, version="0.5", lies_in_order=False):
    with zipfile.ZipFile(path) as archive:
        entries, comment = archive.infolist(), json.loads(archive.comment)
        assert archive.testzip() is None
    assert comment == {"ome": {"version": version, "zipFile": {"centralDirectory": {"jsonFirst": True}}}}
    documents = [entry for entry in entries if entry.filename.endswith("zarr.json")]
    depths = [entry.filename.count("/") for entry in documents]
    assert (entries[: len(documents)], depths[0], depths) == (documents, 0, sorted(depths))
    assert {entry.compress_type for entry in entries} == {zipfile.ZIP_STORED}
    assert len({entry.filename for entry in entries}) == len(entries)
    assert b"PK\6\6" in path.read_bytes()[-300:]  # the end record of ZIP64
    if lies_in_order:
        assert sorted(entries, key=lambda entry: entry.header_offset)[: len(documents)] == documents


@pytest.mark.parametrize("version", ["0.5", "0.6"])
def test_an_image_is_one_file_with_its_metadata_first(tmp_path, version):
    for overwrite in False, True:
        ome.write(path := tmp_path / "cells.ozx", PIXELS, version=version, overwrite=overwrite)
        assert_ozx(path, version, lies_in_order=True)
    assert list(tmp_path.iterdir()) == [path]
    with zarr.storage.ZipStore(path) as store:
        np.testing.assert_array_equal(zarr.open_group(store, mode="r")["0"][...], PIXELS)


def test_the_comment_stays_true_through_changes_under_any_name(tmp_path):
    image = ome.write(tmp_path / "cells.ozx", PIXELS)
    ome.write_labels(image, "bright", PIXELS > 200)
    assert_ozx(tmp_path / "cells.ozx")
    path = (tmp_path / "cells.ozx").rename(tmp_path / "cells.zip")
    ome.write_labels(ome.open(path, "r+"), "dark", PIXELS < 9)
    assert_ozx(path)
    assert list(ome.open(path).labels) == ["bright", "dark"]


def test_a_plate_and_a_copy_are_ozx_files(tmp_path):
    plate = ome.create_plate(tmp_path / "plate.ozx", ["A/1", "B/1"])
    ome.write(plate, PIXELS, path="A/1/0")
    assert_ozx(tmp_path / "plate.ozx")
    zarr_gpu.copy(plate, tmp_path / "copy.ozx")
    assert_ozx(tmp_path / "copy.ozx", lies_in_order=True)


def test_version_0_4_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"0\.5 or later"):
        ome.write(tmp_path / "cells.ozx", PIXELS, version="0.4")
    assert not list(tmp_path.iterdir())
