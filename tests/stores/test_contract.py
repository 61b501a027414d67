import uuid

import fsspec
import pytest
import zarr

from tests.stores.bucket_server import serve_bucket
from tests.stores.contract import Contract, ReadContract, Subject
from tests.stores.http_server import serve
from zarr_gpu.stores import LocalStore, MemoryStore, ZipStore
from zarr_gpu.stores.resolve import open_store


class TestLocal(Contract):
    @pytest.fixture
    def subject(self, tmp_path):
        return Subject(LocalStore(tmp_path / "store"), orders_processes=True)


class TestMemory(Contract):
    @pytest.fixture
    def subject(self):
        return Subject(MemoryStore())


class TestZip(Contract):
    @pytest.fixture
    def subject(self, tmp_path):
        return Subject(ZipStore(tmp_path / "new/store.zip", root="inner"), orders_processes=True)


class TestGoogleDialect(Contract):
    @pytest.fixture
    def subject(self, tmp_path):
        with serve_bucket(tmp_path) as server:
            yield Subject(open_store("gs://bucket/root", storage_options=server.gs_options), orders_processes=True)


class TestFsspec(Contract):
    @pytest.fixture
    def subject(self):
        root = f"/{uuid.uuid4().hex}"
        store = open_store(fsspec.filesystem("memory").get_mapper(root))
        yield Subject(store)
        store.delete_tree("")


class TestZarrPythonStore(Contract):
    @pytest.fixture
    def subject(self):
        return Subject(open_store(zarr.storage.StorePath(zarr.storage.MemoryStore(), "inner")), has_versions=False)


class TestZarrPythonStoreWithSizes(ReadContract):
    @pytest.fixture
    def subject(self, tmp_path):
        store = zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path))
        return Subject(open_store(store), has_versions=False)


SERVERS = {
    "plain": {},
    "ignores ranges": {"ranges": False},
    "no suffixes or tags": {"suffix_status": 400, "etags": False},
    "chunked, short ranges": {"chunked": True, "longest_range": 3000},
    "gzip": {"gzip": True},
}


class TestWeb(ReadContract):
    @pytest.fixture(params=SERVERS)
    def subject(self, request, tmp_path):
        with serve(tmp_path, **SERVERS[request.param]) as server:
            yield Subject(open_store(server.url), LocalStore(tmp_path), has_versions=server.etags, can_list=False)


class TestZipOnTheWeb(ReadContract):
    @pytest.fixture
    def subject(self, tmp_path):
        with serve(tmp_path) as server:
            yield Subject(open_store(f"{server.url}/my store.zip?signature=1"), ZipStore(tmp_path / "my store.zip"))
