"""zarr-python's arrays, read and written through our pipeline. NumPy and the default pipeline are the oracles."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import zarr
import zarr.api.asynchronous
from zarr.codecs import ZstdCodec
from zarr.core.codec_pipeline import BatchedCodecPipeline
from zarr.storage import FsspecStore, GpuMemoryStore, MemoryStore, WrapperStore

import zarr_gpu as zg
from tests.project.processes import run_python
from tests.stores.http_server import serve
from tests.values import assert_same
from zarr_gpu.integrations import zarr_pipeline

OURS = {"codec_pipeline.path": "zarr_gpu.ZarrGpuCodecPipeline"}
SHAPE = (13, 9, 11)
LAYOUTS = {
    "plain": {"chunks": (4, 4, 5)},
    "sharded": {"chunks": (2, 2, 3), "shards": (4, 6, 6)},
    "v2": {"chunks": (5, 9, 2), "zarr_format": 2, "order": "F"},
}


@pytest.fixture
def calls(monkeypatch):
    """Turns our pipeline on, and lists who served each batch."""
    served = []

    def watch(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: served.append(label) or function(*args, **kwargs))

    watch(zarr_pipeline, "read_in_background", "engine")
    watch(BatchedCodecPipeline, "read", "zarr")
    watch(BatchedCodecPipeline, "write", "zarr")
    with zarr.config.set(OURS):
        yield served


def by_default_pipeline(array):
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}):
        return zarr.open_array(array.store, path=array.path, mode="r")[...]


def random_selection(rng):
    """The name of zarr-python's accessor, its key, and NumPy's key for the same items."""
    kind = rng.choice(["basic", "outer", "outer", "points", "mask"])
    if kind == "mask":
        return "vindex", (mask := rng.random(SHAPE) < 0.1), mask
    if kind == "points":
        key = np.unravel_index(rng.choice(np.prod(SHAPE), 12, replace=False), SHAPE)
        return "vindex", key, key
    key = []
    for size in SHAPE:
        start = int(rng.integers(size))
        choices = [start, slice(None), slice(start, None, int(rng.integers(1, 7)))]
        if kind == "outer":
            choices += [rng.permutation(size)[: start + 1], np.arange(size) % 3 == start % 3]
        key.append(choices[rng.integers(len(choices))])
    axes = [np.arange(size)[part] for size, part in zip(SHAPE, key, strict=True)]
    grids = iter(np.ix_(*(axis for axis in axes if axis.ndim)))
    return "oindex", tuple(key), tuple(next(grids) if axis.ndim else axis for axis in axes)


@pytest.mark.parametrize("store", ["local", "memory"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_selection_is_one_call_of_the_engine(tmp_path, layout, store, calls):
    rng, expected = np.random.default_rng(1), np.full(SHAPE, 7, np.int32)
    where = tmp_path if store == "local" else MemoryStore()
    array = zarr.create_array(where, name="c/0/c", shape=SHAPE, dtype="i4", fill_value=7, **LAYOUTS[layout])
    for _ in range(15):
        accessor, key, numpy_key = random_selection(rng)
        values = rng.integers(0, 999, expected[numpy_key].shape if rng.random() < 0.8 else (), np.int32)
        getattr(array, accessor)[key] = expected[numpy_key] = values
        accessor, key, numpy_key = random_selection(rng)
        assert_same(getattr(array, accessor)[key], expected[numpy_key], "cpu")
    assert calls == ["engine"] * 30
    assert_same(by_default_pipeline(array), expected, "cpu")


@pytest.mark.filterwarnings("ignore:.*does not have a Zarr V3 specification")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", [">f4", "M8[s]", "U3", "T", "i2,f8", "?"])
def test_data_types(dtype, version, calls):
    values = np.arange(7).astype(dtype)
    array = zarr.create_array({}, shape=(7,), chunks=(3,), dtype=values.dtype, zarr_format=version)
    array[:] = values
    assert array[1:].tolist() == values[1:].tolist()
    assert calls == ["engine"] * 2
    assert by_default_pipeline(array).tolist() == values.tolist()


def test_an_array_without_axes(calls):
    array = zarr.create_array({}, shape=(), dtype="f8")
    array[()] = 3
    assert (array[()], calls) == (3, ["engine"] * 2)
    assert by_default_pipeline(array) == 3


@pytest.mark.parametrize("shards", [None, (8,)])
def test_a_write_after_a_resize_keeps_the_new_values(shards, calls):
    array = zarr.create_array({}, data=np.arange(5), chunks=(4,), shards=shards)
    array.append(np.arange(5, 11))
    array[4:5] = 44
    assert array[:].tolist() == [0, 1, 2, 3, 44, *range(5, 11)]
    assert set(calls) == {"engine"}


@pytest.mark.parametrize(
    ("layout", "store"),
    [("plain", None), ("sharded", None), ("v2", None), ("plain", MemoryStore), ("sharded", GpuMemoryStore)],
)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.filterwarnings("ignore:Creating a zarr.buffer.gpu")  # GpuMemoryStore warns of every host buffer
def test_gpu_buffers(tmp_path, layout, store, calls, device, gpu):
    expected = np.random.default_rng(0).random(SHAPE, np.float32)
    with zarr.config.enable_gpu():
        array = zarr.create_array(store() if store else tmp_path, shape=SHAPE, dtype="f4", **LAYOUTS[layout])
        array[:] = gpu.upload(expected)
        array[3, 2:] = gpu.upload(expected[4, 2:])
        expected[3, 2:] = expected[4, 2:]
        assert_same(array[1:, ::2], expected[1:, ::2], device)
        assert_same(array.oindex[[7, 1], 2, :], expected[[7, 1], 2], device)
        assert_same(array.vindex[expected > 0.9], expected[expected > 0.9], device)
    assert calls == ["engine"] * 5
    if store is None:
        assert_same(by_default_pipeline(array), expected, "cpu")


@dataclass(frozen=True, init=False)
class Reversing(ZstdCodec):
    """Goes by the name of zstd, and stores something else."""

    async def _encode_single(self, data, spec):
        return spec.prototype.buffer.from_bytes(data.to_bytes()[::-1])

    _decode_single = _encode_single


def test_another_packages_codec_is_left_to_zarr_python(tmp_path, calls):
    array = zarr.create_array(tmp_path, shape=(3,), dtype="u1", compressors=Reversing())
    array[:] = [1, 2, 3]
    assert array[:].tolist() == [1, 2, 3]
    assert (tmp_path / "c/0").read_bytes() == b"\3\2\1"
    assert calls == ["zarr"] * 2


def test_zarr_pythons_settings_and_errors_hold(tmp_path, calls):
    for keeps in (False, True):
        array = zarr.create_array({}, shape=(4,), chunks=(2,), dtype="u1", config={"write_empty_chunks": keeps})
        array[:] = 0
        assert array.nchunks_initialized == 2 * keeps
    zarr.create_array(tmp_path, data=np.ones(4))
    with pytest.raises(ValueError, match="read-only"):
        zarr.open_array(tmp_path, mode="r")[:] = 2
    (tmp_path / "c/0").write_bytes(b"damaged")
    with pytest.raises(zg.CorruptChunkError, match="c/0"):
        zarr.open_array(tmp_path)[:]


@pytest.mark.skipif(not hasattr(zarr.errors, "ChunkNotFoundError"), reason="this zarr-python always fills")
def test_missing_chunks_are_reported_as_zarr_python_does(calls):
    array = zarr.create_array({}, shape=(4,), chunks=(2,), dtype="u1", config={"read_missing_chunks": False})
    array[:2] = 1
    assert array[:2].tolist() == [1, 1]
    with pytest.raises(zarr.errors.ChunkNotFoundError, match="c/1"):
        array[:]


class SlowStore(WrapperStore):
    """Needs the event loop, and that loop's own threads, while the engine waits for it."""

    async def get(self, *args, **kwargs):
        await asyncio.to_thread(lambda: None)
        return await super().get(*args, **kwargs)


def test_more_callers_than_threads_do_not_deadlock(calls):
    array = zarr.create_array(SlowStore(MemoryStore()), shape=(80,), chunks=(16,), dtype="i2")

    def write_and_read(index):
        array[index] = index
        return array[index]

    with ThreadPoolExecutor(80) as pool:
        assert list(pool.map(write_and_read, range(80), timeout=120)) == list(range(80))
    assert array[:].tolist() == list(range(80))
    assert set(calls) == {"engine"}


def test_a_store_stays_on_the_loop_of_its_user(tmp_path, calls):
    async def use(store):
        array = await zarr.api.asynchronous.create_array(store, shape=(4,), chunks=(2,), dtype="u1")
        await array.setitem(slice(3), 5)
        return (await array.getitem(...)).tolist()

    assert asyncio.run(use(tmp_path)) == asyncio.run(use(SlowStore(MemoryStore()))) == [5, 5, 5, 0]
    assert calls == ["engine", "engine", "zarr", "zarr"]


def test_the_setting_alone_is_enough_and_arrays_pickle(tmp_path, calls):
    array = zarr.create_array(tmp_path, data=np.arange(4))
    assert pickle.loads(pickle.dumps(array))[:].tolist() == [0, 1, 2, 3]
    assert calls == ["engine"] * 2
    code = f"""
import sys, zarr
zarr.config.set({OURS})
array = zarr.open_array(sys.argv[1])
assert array[:].tolist() == [0, 1, 2, 3]
assert type(array._async_array.codec_pipeline).__name__ == "ZarrGpuCodecPipeline"
"""
    result = run_python("-c", code, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def served(tmp_path):
    """The URL of an array whose last chunk is missing, and its server."""
    pytest.importorskip("aiohttp")
    zarr.create_array(tmp_path / "a", shape=(6,), chunks=(2,), dtype="u1")[:4] = 5
    with serve(tmp_path) as server:
        yield f"{server.url}/a", server


async def client_with_a_token(**keywords):
    import aiohttp

    return aiohttp.ClientSession(headers={"Token": "t"}, **keywords)


@pytest.mark.parametrize(
    "keywords",
    [
        {"storage_options": {"get_client": client_with_a_token}},
        {"storage_options": {"client_kwargs": {"cookies": {"a": "b"}}}},
        {"storage_options": {"client_kwargs": {"trust_env": False}}},
        {"allowed_exceptions": (FileNotFoundError, PermissionError)},
    ],
    ids=["session", "cookies", "session's settings", "absences"],
)
def test_a_store_with_its_own_session_or_settings_is_left_to_zarr_python(served, keywords, calls):
    array = zarr.open_array(FsspecStore.from_url(served[0], read_only=True, **keywords), mode="r")
    assert (array[:].tolist(), calls) == ([5, 5, 5, 5, 0, 0], ["zarr"])


def test_a_store_that_only_zarr_python_can_use_is_left_to_it_after_one_try(served, calls):
    url, server = served
    array = zarr.open_array(url, mode="r")
    assert (array[:2].tolist(), calls) == ([5, 5], ["engine"])
    server.faults.append(401)
    assert [array[:2].tolist(), array[4:].tolist()] == [[5, 5], [0, 0]]
    assert calls == ["engine", "engine", "zarr", "zarr"]


def test_a_failure_is_not_read_as_the_fill_value(served, calls):
    url, server = served
    array = zarr.open_array(url, mode="r")
    server.faults.extend([401, 404, 404, 404])
    with pytest.raises(zg.StoreError, match="401"):
        array[:2]


class QuotaError(Exception):
    pass


class FullStore(WrapperStore):
    async def set(self, key, value):
        if not key.endswith("zarr.json"):
            raise QuotaError
        await super().set(key, value)


def test_a_stores_own_error_reaches_the_program(calls):
    with pytest.raises(QuotaError):
        zarr.create_array(FullStore(MemoryStore()), data=np.arange(4))


def test_a_write_that_the_engine_cannot_make_is_made_by_zarr_python(tmp_path, calls, monkeypatch):
    array = zarr.create_array(tmp_path, data=np.arange(8), chunks=(2,), shards=(4,))

    def refuse(*_):
        raise zg.StoreError("this file system has no locks")

    monkeypatch.setattr(zarr_pipeline, "write_selection", refuse)
    array[3:5] = -1
    assert by_default_pipeline(array).tolist() == [0, 1, 2, -1, -1, 5, 6, 7]
