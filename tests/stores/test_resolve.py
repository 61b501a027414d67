"""What `open_store` makes of each thing that a user may pass."""

import base64
import json
import tarfile
import types

import fsspec
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from tests.stores.helpers import LIMIT, everything_said, fetch, put, whole
from tests.stores.http_server import serve
from zarr_gpu.errors import ReadOnlyError, StoreError, ZarrError
from zarr_gpu.stores import LocalStore, MemoryStore, ZipStore
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import CHANGED, MISSING


def test_every_spelling_of_a_folder_is_one_store(tmp_path):
    folder = tmp_path / "a b"
    spellings = [folder, str(folder), f"{folder}/", f"file://{folder}", folder.as_uri(), fsspec.get_mapper(str(folder))]
    spellings += [zarr.storage.LocalStore(folder), zarr.storage.StorePath(zarr.storage.LocalStore(tmp_path), "a b")]
    spellings += [zarr.storage.FsspecStore.from_url(f"file://{folder}")]
    assert {open_store(spelling) for spelling in spellings} == {LocalStore(folder)}


def test_every_spelling_of_a_zip_file_is_one_store(tmp_path):
    put(store := ZipStore(path := tmp_path / "a.zip"), {"in/key": b"1"})
    spellings = [path, f"zip::{path}", f"zip://::file://{path}", zarr.storage.ZipStore(path, mode="r")]
    assert {open_store(spelling) for spelling in spellings} == {store}
    assert open_store(path / "in") == open_store(f"zip://in::{path}") == ZipStore(path, root="in") != store
    assert open_store(path.rename(tmp_path / "image.ozx")).read(["in/key"], LIMIT) == [b"1"]
    path.mkdir()
    assert open_store(path / "new") == LocalStore(path / "new")


def test_an_ozx_file_is_a_zip_file_anywhere(tmp_path):
    put(store := open_store(tmp_path / "new.OZX"), {"in side/key": b"1"})
    assert store == ZipStore(tmp_path / "new.OZX")
    assert open_store(tmp_path / "new.OZX/in side").read(["key"], LIMIT) == [b"1"]
    fsspec.filesystem("memory").pipe_file(path := f"{tmp_path}/a.ozx", (tmp_path / "new.OZX").read_bytes())
    with serve(tmp_path) as server:
        for url in f"{server.url}/new.OZX?v=1", f"{server.url}/new.OZX/", f"memory://{path}":
            assert open_store(url).read(["in side/key"], LIMIT) == [b"1"]
        assert open_store(f"{server.url}/new.OZX/in%20side?v=1").read(["key"], LIMIT) == [b"1"]


def test_a_chain_reaches_into_a_remote_zip_file(tmp_path):
    put(ZipStore(tmp_path / "a.bin"), {"in/key": b"1"})
    with serve(tmp_path) as server:
        store = open_store(f"zip://in::{server.url}/a.bin", storage_options={"http": {"headers": {"X-Key": "k"}}})
        assert store.read(["key"], LIMIT) == [b"1"]
        assert server.requests[0].headers["X-Key"] == "k"
        with pytest.raises(ReadOnlyError, match="upload"):
            put(store, {"key": b"2"})


def test_other_chains_go_through_fsspec(tmp_path):
    put(LocalStore(tmp_path / "in"), {"c/0": b"12345"})
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "in", "in")
    cache = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    for url, options in (f"tar://in::{tmp_path}/a.tar", {}), (f"simplecache::file://{tmp_path}/in", cache):
        store = open_store(url, storage_options=options)
        assert fetch(store, [("c/0", -2, 2), whole("c/1")])[0] == [b"45", MISSING]
        assert (store.list_dir(""), list(store.list_sizes("c/"))) == (([], ["c"]), [("c/0", 5)])
    put(store, {"c/0": b"new", "d/0": b"1"})
    assert store.read(["c/0", "d/0"], LIMIT) == [b"new", b"1"]


def test_references_are_read_and_an_absent_target_is_not_a_missing_chunk(tmp_path):
    (target := tmp_path / "target").write_bytes(b"0123456789")
    references = {"a": [str(target), 2, 4], "b": "base64:" + base64.b64encode(b"\xff\0").decode(), "c": [str(target)]}
    (tmp_path / "refs.json").write_text(json.dumps({"version": 1, "refs": references}))
    for store in (
        open_store(f"reference::{tmp_path}/refs.json"),
        open_store("reference://", storage_options={"fo": references}),
    ):
        rows = [whole("a"), ("a", -1, 1), whole("b"), ("c", 8, 5), whole("d")]
        assert fetch(store, rows)[0] == [b"2345", b"5", b"\xff\0", b"89", MISSING]
    target.unlink()
    for key in "ac":
        with pytest.raises(StoreError, match=f"/{key}: "):
            fetch(store, [whole(key)])


class Faulty(MemoryFileSystem):
    cachable = False

    def cat_file(self, path, start=None, end=None):
        if self.faults:
            raise self.faults.pop()
        return super().cat_file(path) if self.ignores_ranges else super().cat_file(path, start, end)


@pytest.fixture
def faulty():
    filesystem = Faulty(password="SECRET1")
    filesystem.store, filesystem.faults, filesystem.ignores_ranges = {}, [], False
    filesystem.pipe_file("/root/a", b"12345")
    return filesystem


def test_a_file_systems_faults_are_retried_or_reported_without_secrets(faulty):
    store, disguised = open_store(faulty.get_mapper("/root")), FileNotFoundError("a")
    disguised.__cause__ = ConnectionResetError()
    faulty.faults = [TimeoutError(), disguised]
    assert store.read(["a"], LIMIT) == [b"12345"]
    faulty.faults = [PermissionError("SECRET1 at https://me:SECRET2@host/a?sig=SECRET3")]
    with pytest.raises(StoreError, match="root/a: PermissionError") as caught:
        fetch(store, [whole("a")])
    assert "SECRET" not in everything_said(caught.value)


def test_a_file_system_that_ignores_ranges_is_noticed(faulty):
    faulty.ignores_ranges = True
    with pytest.raises(StoreError, match="ignores byte ranges"):
        fetch(open_store(faulty.get_mapper("/root")), [("a", 1, 2)])


def test_a_zarr_python_stores_faults_are_retried_or_name_their_key():
    faults = {"b": [ConnectionResetError()] * 2, "c": [PermissionError()] * 9}

    class Failing(zarr.storage.MemoryStore):
        async def get(self, key, *arguments):
            if faults.get(key):
                raise faults[key].pop()
            return await super().get(key, *arguments)

    put(store := open_store(Failing()), {"a": b"1", "b": b"2"})
    assert fetch(store, [whole("a"), whole("b")])[0] == [b"1", b"2"]
    with pytest.raises(StoreError, match="/c: PermissionError"):
        fetch(store, [whole("a"), whole("c")])


def test_a_dict_is_used_in_place_and_changes_to_it_are_noticed():
    objects = {"a": b"old", "b": bytearray(b"old")}
    put(store := open_store(objects), {"c": b"new"})
    assert (objects["c"], store) == (b"new", MemoryStore(objects))
    rows = [("a", 0, 1), ("b", 0, 1)]
    versions = fetch(store, rows)[1].version
    objects["a"], objects["b"][0] = b"new", 0
    assert fetch(store, rows, versions=versions)[0] == [CHANGED, CHANGED]
    assert open_store(None) != open_store(None)


def test_read_only_things_stay_so(tmp_path):
    with pytest.raises(ReadOnlyError):
        open_store(zarr.storage.LocalStore(tmp_path, read_only=True), writable=True)
    for store in zarr.storage.MemoryStore(read_only=True), types.MappingProxyType({}):
        with pytest.raises(ReadOnlyError):
            put(open_store(store), {"a": b""})


def test_nonsense_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not int"):
        open_store(5)
    with pytest.raises(TypeError, match="storage_options"):
        open_store(tmp_path, storage_options={"anon": True})
    with pytest.raises(ZarrError, match="nonsense"):
        open_store("nonsense://a").read(["a"], LIMIT)
