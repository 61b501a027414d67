import gc
import multiprocessing
import os
import resource
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import tensorstore
import zarr

import zarr_gpu
from tests.stores.helpers import LIMIT, expected, fetch, finish, forked, noise, put, whole
from tests.stores.http_server import serve
from zarr_gpu.errors import CorruptChunkError, StoreError, ZarrError
from zarr_gpu.stores import ZipStore
from zarr_gpu.stores import zip as zip_format
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import CHANGED, NO_ROOM

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
LARGE = {"large": noise(600_000)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zip"


def make_zip(path, objects, method=zipfile.ZIP_STORED, mode="w"):
    with zipfile.ZipFile(path, mode, method) as archive, warnings.catch_warnings(action="ignore"):
        for key, data in objects.items():
            archive.writestr(key, data)


def contents(path):
    with zipfile.ZipFile(path) as archive:
        assert len(set(archive.namelist())) == len(archive.namelist())
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("method", METHODS)
def test_reads_and_extends_what_zipfile_wrote(path, monkeypatch, method):
    monkeypatch.setattr(zip_format, "BLOCK_BYTES", 1000)
    monkeypatch.setattr("zarr_gpu.stores.zip.BLOCK_BYTES", 700)
    objects = {"a": noise(3000) * 3, "folder/": b"", "folder/é": b"", "old": b"x"}
    make_zip(path, objects, method)
    make_zip(path, {"plain": b"stored"}, mode="a")
    objects["plain"] = b"stored"
    rows = [("a", 2500, 4000), ("a", -3, 3), whole("a"), whole("folder/é"), ("plain", 1, 3)]
    store = ZipStore(path)
    assert fetch(store, rows, threads=2)[0] == expected(objects, rows)
    assert store.list_dir("") == (["a", "old", "plain"], ["folder"])
    put(store, {"old": b"new"})
    assert contents(path) == {**objects, "old": b"new"}


def test_the_last_duplicate_wins_and_none_is_written(path):
    make_zip(path, {"a": b"first", "b": b"kept"})
    make_zip(path, {"a": b"second"}, mode="a")
    store = ZipStore(path)
    assert (store.read(["a"], LIMIT), store.list_dir("")) == ([b"second"], (["a", "b"], []))
    put(store, {"b": b"again"})
    assert contents(path) == {"a": b"second", "b": b"again"}
    assert path.read_bytes().count(b"PK\3\4") == 2


def test_the_comment_is_kept_and_a_write_of_nothing_leaves_the_file_alone(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = b'{"ome": {}}'
        archive.writestr("a", b"1")
    before = path.stat()
    put(ZipStore(path), {"absent": None})
    assert os.path.samestat(path.stat(), before)
    put(ZipStore(path), {"a": b"2"})
    with zipfile.ZipFile(path) as archive:
        assert (archive.comment, archive.read("a")) == (b'{"ome": {}}', b"2")


def test_other_tools_read_an_array_that_was_never_closed(path):
    values = np.arange(24).reshape(4, 6)
    array = zarr_gpu.create_array(path, shape=values.shape, dtype=values.dtype, chunks=(2, 2))
    array[:] = values
    array.attrs["note"] = "x"
    with zarr.storage.ZipStore(path, mode="r") as store:
        theirs = zarr.open_array(store, mode="r")
        assert (theirs[:].tolist(), dict(theirs.attrs)) == (values.tolist(), {"note": "x"})
    spec = {"driver": "zarr3", "kvstore": {"driver": "zip", "base": f"file://{path}"}}
    assert tensorstore.open(spec).result().read().result().tolist() == values.tolist()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("folder", ["run.zarr", "home/me/run"])
def test_a_zip_file_of_the_stores_folder_opens_with_or_without_its_name(path, folder, zarr_format):
    source = path.parent / "source"
    zarr.create_group(source / folder, zarr_format=zarr_format).create_array("g/v", data=np.arange(6), chunks=(4,))
    shutil.make_archive(path.with_suffix(""), "zip", source, folder)
    make_zip(path, {f"__MACOSX/{folder}/._g": b"", ".DS_Store": b""}, mode="a")
    with serve(path.parent) as server:
        for location in path, f"{server.url}/{path.name}", path / folder:
            group = zarr_gpu.open_group(location, mode="r")
            assert (list(group), group["g/v"][:].tolist()) == (["g"], list(range(6)))
    for location, inner in (path, f"{folder}/g/v"), (path, "g/v"), (path / "g", "v"):
        assert zarr_gpu.open_array(location, path=inner)[5] == 5

    zarr_gpu.open_array(path / "g/v", mode="r+")[0] = 9
    zarr_gpu.open_group(path, mode="a").create_array("w", data=np.arange(2))
    theirs = zarr.open_group(zarr.storage.ZipStore(path, mode="r"), path=folder, mode="r")
    assert (theirs["g/v"][0], theirs["w"][1]) == (9, 1)
    assert {name.partition("/")[0] for name in contents(path)} == {folder.partition("/")[0], "__MACOSX", ".DS_Store"}


def test_nodes_that_are_created_side_by_side_in_a_zip_file_stay_so(path):
    for name in "ab":
        zarr_gpu.create_array(path / name, data=[1])
    assert sorted(contents(path)) == ["a/c/0", "a/zarr.json", "b/c/0", "b/zarr.json"]


def test_a_folder_with_a_member_of_its_own_name_must_be_named(path):
    zarr_gpu.create_group(path / "a").create_array("a", data=[1])
    assert zarr_gpu.open_group(path, path="a", mode="r")["a"][0] == 1
    with pytest.raises(zarr_gpu.errors.NodeNotFoundError):
        zarr_gpu.open_group(path, mode="r")


def test_random_changes_match_a_dict(path):
    random, model, store = np.random.default_rng(0), {}, ZipStore(path)
    for step in range(80):
        size = int(random.choice([0, 10, 150_000]))
        changes = {f"k{random.integers(12)}": None if random.random() < 0.2 else noise(size, step) for _ in range(2)}
        put(store, changes)
        model = {key: data for key, data in (model | changes).items() if data is not None}
        if step % 25 == 24:
            make_zip(path, {f"other{step}": b"x"}, mode="a")
            model[f"other{step}"] = b"x"
        assert contents(path) == dict(zip(model, store.read(list(model), LIMIT), strict=True)) == model
        assert path.stat().st_size <= 1.5 * sum(map(len, model.values())) + 5000


def test_small_writes_do_not_copy_a_large_file_each_time(path, monkeypatch):
    put(store := ZipStore(path), LARGE)
    written, pwritev = [], os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: written.append(pwritev(*arguments)) or written[-1])
    monkeypatch.setattr(zip_format, "read_directory", None)
    for number in range(50):
        put(store, {f"c/{number}": noise(100, number)})
        assert store.read([f"c/{number}"], LIMIT) == [noise(100, number)]
    assert sum(written) < 2 * len(LARGE["large"])
    assert contents(path) == LARGE | {f"c/{number}": noise(100, number) for number in range(50)}


@pytest.mark.parametrize("how", ["close", "collect"])
def test_the_standby_file_goes_with_the_store(path, how):
    put(store := ZipStore(path), LARGE)
    put(store, {"a": b"1"})
    assert len(os.listdir(path.parent)) == 2
    if how == "close":
        store.close()
    else:
        del store
        gc.collect()
    assert os.listdir(path.parent) == [path.name]


def test_the_standby_file_goes_at_exit(path):
    code = "import sys, zarr_gpu.stores as s; z = s.ZipStore(sys.argv[1])\nfor key in 'abc':\n"
    code += " with z.writing(False) as w: w.replace(key, [bytes(500_000)])"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert (os.listdir(path.parent), list(contents(path))) == ([path.name], ["a", "b", "c"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is open")
def test_an_open_or_linked_earlier_version_stays_as_it_was(path):
    put(store := ZipStore(path), LARGE)
    for keep in (lambda: None), (lambda: os.link(path, path.with_name("backup"))):
        put(store, {"a": b"0"})
        keep()
        before = path.read_bytes()
        with path.open("rb") as file:
            for number in range(4):
                put(store, {"a": b"%d" % number})
            assert file.read() == before
    assert path.with_name("backup").read_bytes() == before


def test_a_killed_writer_leaves_a_whole_zip_file(path):
    def write(started):
        store = ZipStore(path)
        for number in range(10**9):
            put(store, dict.fromkeys("ab", noise(20_000, number)))
            started.set()

    put(ZipStore(path), LARGE)
    for step in range(6):
        child = forked(write, started := multiprocessing.Event())
        assert started.wait(60)
        time.sleep(step / 300)
        child.kill()
        child.join()
        found = contents(path)
        assert (found["a"], found["large"]) == (found["b"], LARGE["large"])
    put(ZipStore(path), {"c": b""})
    assert not [name for name in os.listdir(path.parent) if name != path.name]


def test_a_reader_beside_a_writer_sees_whole_entries(path):
    def write():
        store = ZipStore(path)
        for number in range(60):
            put(store, {"a": bytes([number]) * 3000})

    put(store := ZipStore(path), {**LARGE, "a": bytes(3000)})
    child = forked(write)
    while child.is_alive():
        with store.snapshot() as snapshot:
            (end,), answers = fetch(snapshot, [("a", -1, 1)], 1)
            assert fetch(snapshot, [whole("a")], 3000, versions=answers.version)[0][0] in (end * 3000, CHANGED)
    finish(child)
    assert store.read(["a"], LIMIT) == [bytes([59]) * 3000]


def test_a_write_that_runs_out_of_space_leaves_the_old_file(path):
    def write():
        store = ZipStore(path)
        put(store, LARGE)
        put(store, {"a": b"1"})
        resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))
        for size in 200_000, 99_900:  # the entry does not fit; the directory does not
            with pytest.raises(StoreError, match="too large"):
                put(store, {"a": bytes(size)})
            assert contents(path) == {**LARGE, "a": b"1"}
        put(store, {"b": b"2"})

    finish(forked(write))
    assert contents(path) == {**LARGE, "a": b"1", "b": b"2"}


def test_records_past_4_gib_and_65535_entries(path):
    entry = zip_format.new_entry(5 << 30, 2, zip_format.checksum(b"hi"))
    start = entry.offset + len(local := zip_format.local_header("far", entry) + b"hi")
    with path.open("wb") as file:
        file.seek(entry.offset)
        file.write(local + zip_format.directory_bytes([zip_format.central_header("far", entry)], start))
    assert contents(path) == {"far": b"hi"}
    assert fetch(ZipStore(path), [whole("far")])[0] == [b"hi"]
    tail = zip_format.directory_bytes([b""] * 70_000, 0)
    assert struct.unpack_from("<2Q", tail, 24) == (70_000, 70_000)


def test_another_kind_of_file_is_neither_read_nor_overwritten(path):
    path.write_bytes(b"precious")
    for use in lambda store: store.read(["a"], LIMIT), lambda store: put(store, {"a": b"1"}):
        with pytest.raises(StoreError, match="not a valid zip file"):
            use(ZipStore(path))
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"precious", [path.name])


def test_a_remote_entry_that_is_read_whole_costs_one_request_unless_its_header_is_longer(path):
    padded = zipfile.ZipInfo("padded")
    padded.extra = struct.pack("<2H3x", 0xD935, 3)
    make_zip(path, {"a": b"1", padded: b"2", "z": b"3"})
    with serve(path.parent) as server, open_store(f"{server.url}/{path.name}").snapshot() as reader:
        assert fetch(reader, [whole("a"), whole("padded"), whole("z")])[0] == [b"1", b"2", b"3"]
        assert len(server.requests) == 1 + 1 + 3  # the directory, one header, the entries


def test_a_damaged_entry_fails_its_checksum(path):
    make_zip(path, {"c/0": b"payload"})
    path.write_bytes(path.read_bytes().replace(b"payload", b"paylOad"))
    with pytest.raises(CorruptChunkError, match=r"c/0.*checksum"):
        fetch(ZipStore(path), [whole("c/0")])


def test_an_entry_is_not_inflated_past_its_limit_or_its_stated_size(path):
    make_zip(path, {"bomb": bytes(40 << 20)}, zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        assert fetch(ZipStore(path), [whole("bomb")], limit_bytes=1000)[0] == [NO_ROOM]
        path.write_bytes(path.read_bytes().replace(struct.pack("<I", 40 << 20), struct.pack("<I", 100)))
        with pytest.raises(CorruptChunkError, match="bomb"):
            fetch(ZipStore(path), [whole("bomb")])
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_fuzzed_zip_files_read_right_or_raise_our_errors(path):
    objects = {f"k{method}": noise(20, method) * 4 for method in METHODS}
    for method in METHODS:
        make_zip(path, {f"k{method}": objects[f"k{method}"]}, method, mode="a")
    valid, random = path.read_bytes(), np.random.default_rng(0)
    for _ in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 300))):
        damaged = np.frombuffer(valid, np.uint8).copy()
        damaged[random.integers(len(valid), size=2)] = random.choice([0, 255, random.integers(256)], 2)
        path.write_bytes(damaged[: random.integers(len(valid))] if random.random() < 0.1 else damaged)
        try:
            found, _ = fetch(ZipStore(path), [whole(key) for key in objects], room=1000)
        except ZarrError:
            continue
        assert all(isinstance(data, int) or data in objects.values() for data in found)


@pytest.mark.parametrize("objects", [{"a": b"0"}, LARGE], ids=["small", "large"])
def test_a_writer_that_fails_changes_nothing_and_keeps_no_lock(path, objects):
    for _ in range(2):
        put(store := ZipStore(path), objects)

    def write():
        with store.writing() as writer:
            writer.replace("a", [b"1"])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:
        write()
    assert contents(path) == objects, kept
    put(store, {"b": b"2"})
    assert contents(path) == objects | {"b": b"2"}


def test_a_writer_that_could_not_start_does_not_wait_for_its_own_lock(path):
    path.write_bytes(b"no zip file")
    with ZipStore(path).writing() as writer:
        for key in "ab":  # as two of its threads would
            with pytest.raises(StoreError, match="zip file"):
                writer.replace(key, [b"1"])
