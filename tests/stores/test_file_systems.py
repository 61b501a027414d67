"""File systems that lack locks, links or renames, as patched system calls that fail in the way that each does."""

import errno
import fcntl
import os
import random
import threading

import numpy as np
import pytest
import xarray as xr
import zarr

import zarr_gpu as zg
from tests.project.processes import run_python
from tests.stores.contract import Contract, Subject
from tests.stores.helpers import LIMIT, finish, forked, increment, put
from zarr_gpu.errors import ReadOnlyError, StoreError
from zarr_gpu.stores import LocalStore, ZipStore
from zarr_gpu.stores.lease import leased
from zarr_gpu.stores.local import linux, mounts, writer
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.threads import parallel_map

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")

SWITCH = "ZARR_GPU_SINGLE_WRITER"
VALUES = np.arange(1, 131, dtype="i4").reshape(10, 13)
SHARDED = {"chunks": (2, 2), "shards": (4, 6)}


def failing(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


def mount(monkeypatch, folder, file_system, source):
    folder.mkdir()
    table = folder.parent / "mountinfo"
    point = str(folder).replace(" ", r"\040")
    table.write_text(f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 / {point} rw shared:1 - {file_system} {source} rw\n")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(table))
    return folder


@pytest.fixture
def dvs(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(524))
    return tmp_path


@pytest.fixture
def lustre(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOSYS))
    monkeypatch.setattr(linux, "open_unnamed", lambda folder: None)
    return tmp_path


@pytest.fixture
def no_rename(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "open_unnamed", lambda folder: None)
    monkeypatch.setattr(writer, "_renameat2", lambda: None)
    for name, number in ("rename", errno.ENOSYS), ("link", errno.EPERM), ("fchmod", errno.EPERM):
        monkeypatch.setattr(os, name, failing(number))
    return tmp_path


@pytest.fixture
def mountpoint(no_rename, monkeypatch):
    """Mountpoint for Amazon S3, as its doc/SEMANTICS.md describes it."""
    folder, real_open, real_write = mount(monkeypatch, no_rename / "a b", "fuse", "mountpoint-s3"), os.open, os.pwritev

    def open_file(path, flags, *arguments, **keywords):
        changes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & (os.O_TRUNC | os.O_EXCL)
        if changes and str(path).startswith(str(folder)) and os.path.exists(path):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real_open(path, flags, *arguments, **keywords)

    def write(descriptor, parts, position):
        if position != os.fstat(descriptor).st_size:
            raise OSError(errno.EINVAL, "out of order")
        return real_write(descriptor, parts, position)

    monkeypatch.setattr(os, "open", open_file)
    monkeypatch.setattr(os, "pwritev", write)
    return folder


@pytest.fixture(params=["lustre", "mountpoint"])
def without_locks(request):
    return request.getfixturevalue(request.param)


def stored(path):
    return zarr.open_array(path, mode="r")[...].tolist()


@pytest.mark.skipif(not hasattr(fcntl, "F_OFD_SETLK"), reason="needs Linux")
class TestWithFcntlLocksOnly(Contract):
    @pytest.fixture
    def subject(self, dvs):
        return Subject(LocalStore(dvs / "store"), orders_processes=True)

    def test_writers_of_a_zip_file_lose_nothing(self, dvs):
        finish(*(forked(increment, ZipStore(dvs / "a.zip"), "n", 10) for _ in range(3)))
        assert ZipStore(dvs / "a.zip").read(["n"], LIMIT) == [b"30"]

    def test_a_reader_that_closes_the_file_releases_no_lock(self, dvs):
        put(store := LocalStore(dvs), {"a": b"1"})
        with locked(f"{dvs}/a"):
            store.read(["a"], LIMIT)
            with pytest.raises(BlockingIOError), locked(f"{dvs}/a", wait=False):
                pass

    def test_the_disk_cache_keeps_what_it_reads(self, dvs):
        cache = zg.DiskCache(origin := {"a": b"1"}, dvs, 1 << 20, immutable=True)
        cache.read(["a"], LIMIT)
        origin.clear()
        assert cache.read(["a"], LIMIT) == [b"1"]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Object at deep")  # the real Mountpoint drops an empty folder
def test_new_nodes_and_whole_chunks_need_no_lock(without_locks, zarr_format):
    folder, layout = without_locks, {"zarr_format": zarr_format} | (SHARDED if zarr_format == 3 else {"chunks": (4, 6)})
    dataset = xr.Dataset({"v": (("y", "x"), VALUES)}, {"y": np.arange(10)}, {"title": "t"})
    zg.to_zarr(dataset, folder / "d", zarr_format=zarr_format)
    assert xr.open_zarr(folder / "d").load().identical(dataset)

    group = zg.create_group(folder / "g", zarr_format=zarr_format)
    array = zg.create_array(folder / "g", name="deep/a", shape=VALUES.shape, dtype="i4", attributes={"a": 1}, **layout)
    array[...] = -VALUES
    array[...] = VALUES
    assert stored(folder / "g/deep/a") == VALUES.tolist()
    zg.create_array(folder / "g/deep/a", data=VALUES + 1, overwrite=True, **layout)
    assert stored(folder / "g/deep/a") == (VALUES + 1).tolist()
    del group["deep"]
    assert list(zarr.open_group(folder / "g", mode="r")) == []


def test_jobs_into_new_arrays_need_no_lock(without_locks, device):
    folder = without_locks
    source = zg.create_array(None, data=VALUES, device=device, chunks=(3, 3))
    zg.copy(source, folder / "copy", **SHARDED)
    zg.map_blocks(lambda block: block + 1, source, folder / "mapped")
    zg.ome.write(folder / "image", source, axes="yx")
    assert stored(folder / "copy") == stored(folder / "image/0") == VALUES.tolist()
    assert stored(folder / "mapped") == (VALUES + 1).tolist()


def test_a_new_zip_file_needs_no_lock(lustre):
    zg.create_array(lustre / "a.zip", data=VALUES, **SHARDED)
    assert stored(zarr.storage.ZipStore(lustre / "a.zip", mode="r")) == VALUES.tolist()
    with pytest.raises(StoreError, match=f"{SWITCH}=1"):
        zg.open_array(lustre / "a.zip", mode="r+")[...] = 0


def test_an_update_without_locks_takes_the_switch_that_its_error_names(without_locks, monkeypatch):
    array = zg.create_array(path := without_locks / "a", data=VALUES, **SHARDED)
    changes = [lambda: array.__setitem__((0, 0), 0), lambda: array.attrs.update(a=1), lambda: array.append(VALUES)]
    for change in changes:
        with pytest.raises(StoreError, match=f"needs locks.*{SWITCH}=1"):
            change()
        assert stored(path) == VALUES.tolist()
    monkeypatch.setenv(SWITCH, "1")
    for change in changes:
        change()
    assert stored(path) == [[0, *VALUES[0, 1:]], *VALUES[1:].tolist(), *VALUES.tolist()]
    assert zarr.open_array(path).attrs["a"] == 1


def test_the_threads_of_a_single_writer_lose_nothing(without_locks, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    ways = [(LocalStore(without_locks), "a/n"), (LocalStore(without_locks / "a"), "n")] * 2
    parallel_map(lambda way: increment(*way, 25), ways, 4)
    assert (without_locks / "a/n").read_bytes() == b"100"


def test_without_locks_one_process_creates_a_file_and_the_others_are_told(lustre):
    def try_once():
        try:
            increment(LocalStore(lustre), "n", 1)
        except StoreError:
            os._exit(3)

    children = [forked(try_once) for _ in range(4)]
    for child in children:
        child.join(60)
    assert (sorted(child.exitcode for child in children), (lustre / "n").read_bytes()) == ([0, 3, 3, 3], b"1")


@pytest.mark.skipif(not hasattr(fcntl, "F_OFD_SETLK"), reason="needs Linux")
def test_without_flock_and_hard_links_a_file_is_still_created_once(dvs, monkeypatch):
    monkeypatch.setattr(linux, "open_unnamed", lambda folder: None)
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    finish(*(forked(lambda: [increment(LocalStore(dvs), str(key), 1) for key in range(30)]) for _ in range(3)))
    assert [path.read_bytes() for path in dvs.iterdir()] == [b"3"] * 30


def test_a_lease_is_waited_for_and_renewed_without_locks(lustre):
    store, order = LocalStore(lustre), []

    def wait():
        with leased(store, ""):
            order.append("second")

    with leased(store, "") as lease:
        (rival := threading.Thread(target=wait)).start()
        rival.join(0.05)
        lease.write(durable=False)
        order.append("first")
    rival.join(60)
    assert (order, os.listdir(lustre)) == (["first", "second"], [])


def test_on_smb_a_lock_covers_no_byte_of_the_file(tmp_path, monkeypatch):
    if not hasattr(fcntl, "F_OFD_SETLK"):
        pytest.skip("needs Linux")
    folder, flock = mount(monkeypatch, tmp_path / "share", "cifs", "//server/share"), fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda file, kind: flock(file, kind) if kind == fcntl.LOCK_UN else 1 / 0)
    finish(*(forked(increment, LocalStore(folder), "n", 20) for _ in range(3)))
    with locked(f"{folder}/n") as held, open(folder / "n", "rb") as reader:
        fcntl.lockf(reader, fcntl.LOCK_SH | fcntl.LOCK_NB, 1 << 50)  # as SMB checks each read
        assert (held.exclusive, reader.read()) == (True, b"60")


def test_mountpoint_takes_an_index_at_the_start_and_explains_what_it_cannot_do(mountpoint, monkeypatch):
    shards = {"shape": (4, 6), "index_location": "start"}
    array = zg.create_array(mountpoint / "a", data=VALUES, chunks=(2, 2), shards=shards)
    assert stored(mountpoint / "a") == VALUES.tolist()
    with pytest.raises(ReadOnlyError, match="local zip file"):
        zg.create_group(mountpoint / "a.zip")
    monkeypatch.setattr(os, "unlink", failing(errno.EPERM))
    with pytest.raises(PermissionError, match="--allow-delete"):
        array[...] = 0


def test_files_are_written_on_an_unknown_file_system_without_rename(no_rename):
    put(store := LocalStore(no_rename), {"c/0": b"first"})
    put(store, {"c/0": b"1"})
    increment(store, "c/0", 1)
    assert (store.read(["c/0"], LIMIT), os.listdir(no_rename / "c")) == ([b"2"], ["0"])


def test_a_node_is_built_on_an_unknown_file_system_without_rename(no_rename):
    for values in VALUES, -VALUES:
        zg.create_array(no_rename / "a", data=values, overwrite=True, **SHARDED)
        assert stored(no_rename / "a") == values.tolist()


def test_a_mount_within_another_has_its_own_kind(tmp_path, monkeypatch):
    share = mount(monkeypatch, tmp_path / "share", "smb3", "//server/share")
    with open(mounts._MOUNT_TABLE, "a") as table:
        table.write(f"3 2 0:7 / {share}/local rw - tmpfs tmpfs rw\n")
    paths = [share, share / "a/b", share / "local/a", f"{share}d", "/"]
    assert [mounts.kind_at(str(path)) for path in paths] == ["smb", "smb", None, None, None]


def test_fuzzed_mount_tables_parse():
    rng, line = random.Random(0), rb"2 1 0:9 / /a\040b rw shared:1 - cifs //s/t rw"
    assert mounts.parse_mounts(line) == {"/a b/": "smb"}
    for _ in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 300))):
        at = rng.randrange(len(line))
        damaged = line[:at] + bytes(rng.choices(b" -\\79\n\xff", k=rng.randrange(4))) + line[at + rng.randrange(9) :]
        assert set(mounts.parse_mounts(damaged).values()) <= {"smb", None}


def test_without_the_fcntl_module_the_library_imports_and_writes(tmp_path):
    code = """
import sys
sys.modules["fcntl"] = None
import zarr_gpu as zg
assert zg.create_array(sys.argv[1], data=[1, 2], device="cpu")[:].tolist() == [1, 2]
"""
    result = run_python("-c", code, tmp_path / "a")
    assert result.returncode == 0, result.stderr
