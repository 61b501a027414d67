"""`copy` of a hierarchy with the links of hdmf-zarr."""

import pytest
import zarr

import zarr_gpu
from tests.metadata.test_links import DATA, assert_links_resolve, write


@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 3), (2, 2)])
def test_links_stay_links_and_lead_into_the_copy(tmp_path, old, new):
    source = write(tmp_path / "source", old)
    copy = zarr_gpu.copy(source, tmp_path / "copy", zarr_format=new)
    assert_links_resolve(copy["series/b"])
    assert copy["series/b/data"] == copy["series/a/data"]
    assert dict(copy["series/b"].attrs) == dict(zarr.open_group(source / "series/b").attrs)


@pytest.mark.parametrize("root_attributes", [None, {"neurodata_type": "NWBFile"}])
def test_a_copy_within_a_larger_hierarchy_keeps_to_its_own_nodes(tmp_path, root_attributes):
    source, everything = write(tmp_path / "source", root_attributes=root_attributes), write(tmp_path / "all")
    zarr.open_array(everything / "series/a/data")[:] = 0
    zarr_gpu.copy(source, everything, path="sessions/first")
    assert_links_resolve(zarr_gpu.open_group(everything)["sessions/first/series/b"])


def test_a_link_out_of_the_copied_group_becomes_its_array_or_is_refused(tmp_path):
    root = zarr_gpu.open_group(write(tmp_path / "source"), "r+")
    with pytest.raises(zarr_gpu.UnsupportedError, match="probe is a link to a group outside"):
        zarr_gpu.copy(root["series/b"], tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    del root["series/b/gain"], root["series/b/probe"]
    copy = zarr_gpu.copy(root["series/b"], tmp_path / "copy")
    assert zarr.open_array(tmp_path / "copy/data")[:].tolist() == DATA
    assert copy["again"] == copy["data"]
