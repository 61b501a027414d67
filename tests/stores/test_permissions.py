import errno
import os

import pytest

import zarr_gpu as zg


@pytest.mark.parametrize("shards", [None, 4])
@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode, shards):
    array = zg.create_array(tmp_path, data=range(1, 9), chunks=4, shards=shards, durable=False)
    files = [tmp_path / name for name in ("zarr.json", "c/0", "c/1")]
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for file in files:
        os.chown(file, *owner)
        file.chmod(mode)
    array[2:] = 9
    array.attrs["changed"] = True
    assert {(found.st_mode & 0o777, found.st_uid, found.st_gid) for found in map(os.stat, files)} == {(mode, *owner)}


def test_a_denied_write_is_a_permission_error(tmp_path, monkeypatch):
    def deny(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    array = zg.create_array(tmp_path, data=[1, 2], durable=False)
    monkeypatch.setattr(os, "rename", deny)
    with pytest.raises(PermissionError, match="c/0: Permission denied") as caught:
        array[0] = 3
    assert isinstance(caught.value, zg.StoreError)
