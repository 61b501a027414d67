"""The device route: its formats, what crosses the bus, its memory and its streams."""

import struct
from types import SimpleNamespace

import numcodecs
import numpy as np
import pytest
import zstandard

from tests.cuda.probes import launches_of_cupy
from tests.layouts import codec
from tests.writing.support import (
    BYTES,
    CRC32C,
    ZSTD,
    assert_others_read,
    blosc,
    create,
    declare,
    objects_in,
    open_with_zarr,
    regular,
    sharding,
)
from zarr_gpu.codecs.zstd.device import ZstdEncoder
from zarr_gpu.cuda import budget
from zarr_gpu.engine import route
from zarr_gpu.engine.waves import WaveScheduler
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tuning import tuning


@pytest.fixture(autouse=True)
def _small_waves(monkeypatch):
    monkeypatch.setattr(tuning, "wave_bytes", 64 * KiB)


def on_gpu(path, shape, grid, codecs, **keywords):
    return declare(path, shape, grid, codecs, "cuda", **{"encode": "device", **keywords})


def smooth(*shape):
    return (np.arange(np.prod(shape)) // 40 % 1000 + 1).astype("uint16").reshape(shape)


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
@pytest.mark.parametrize("shuffle", ["noshuffle", "shuffle", "bitshuffle"])
@pytest.mark.parametrize(
    ("typesize", "blocksize", "chunk_bytes"),
    [
        (1, 0, 1),
        (8, 0, 5),
        (2, 0, 1030),
        (2, 0, 33_000),
        (3, 1000, 4001),
        (4, 512, 2048),
        (16, 1, 4500),
        (24, 600, 2500),
    ],
)
def test_blosc_frames_are_read_by_c_blosc(gpu, tmp_path, monkeypatch, cname, shuffle, typesize, blocksize, chunk_bytes):
    monkeypatch.delattr("numcodecs.blosc.compress")
    rng = np.random.default_rng(0)
    values = np.tile(np.arange(chunk_bytes) // (50 * typesize) % 200 + 1, (3, 1)).astype("uint8")
    values[1, ::typesize][: chunk_bytes // 2] = rng.integers(1, 256, len(values[1, ::typesize][: chunk_bytes // 2]))
    values[2] = rng.integers(1, 256, chunk_bytes)
    codecs = [BYTES, blosc(cname, shuffle, typesize, blocksize)]
    on_gpu(tmp_path, values.shape, regular(1, chunk_bytes), codecs, data_type="uint8")[...] = gpu.upload(values)
    frames = [frame for _, frame in sorted(objects_in(tmp_path).items())]
    assert [numcodecs.Blosc().decode(frame) for frame in frames] == list(map(bytes, values))
    assert [struct.unpack_from("<3xBi4xi", frame) for frame in frames] == [
        (typesize, chunk_bytes, len(f)) for f in frames
    ]
    assert max(map(len, frames)) <= chunk_bytes + 16
    assert len(frames[0]) < max(chunk_bytes * 0.7, 32)
    assert_others_read(tmp_path, values)


def test_blosc_shuffles_by_the_real_item_size(device, tmp_path):
    values = np.arange(4096, dtype="int64") + (1 << 40)
    compressor = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": -1}
    create(tmp_path, device, data=values, dtype="int64", chunks=4096, zarr_format=2, compressors=compressor)
    (frame,) = objects_in(tmp_path).values()
    assert (frame[3], numcodecs.Blosc().decode(frame)) == (8, values.tobytes())
    assert len(frame) < values.nbytes / 10


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("items", [1, 100, 40_000])
def test_a_zstd_chunk_is_one_frame_with_its_size_and_the_checksum_asked_for(gpu, tmp_path, items, checksum):
    values = smooth(items)
    on_gpu(tmp_path, (items,), regular(items), [BYTES, codec("zstd", level=3, checksum=checksum)])[...] = gpu.upload(
        values
    )
    (frame,) = objects_in(tmp_path).values()
    parameters = zstandard.get_frame_parameters(frame)
    assert (parameters.content_size, parameters.has_checksum) == (values.nbytes, checksum)
    assert zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False) == values.tobytes()


def test_a_checksum_may_come_first(gpu, tmp_path):
    compressor = {"id": "crc32c", "location": "start"}
    keywords = {"chunks": 33, "zarr_format": 2, "compressors": compressor, "encode": "device"}
    create(tmp_path, "cuda", data=gpu.upload(smooth(99)), **keywords)
    np.testing.assert_array_equal(open_with_zarr(tmp_path)[...], smooth(99))


@pytest.mark.parametrize("codecs", [[BYTES, ZSTD, CRC32C], [BYTES, blosc()]], ids=["zstd", "blosc"])
def test_only_stored_bytes_cross_the_bus(gpu, machine, tmp_path, codecs):
    values = gpu.upload(smooth(128, 1000))
    array = on_gpu(tmp_path, values.shape, regular(128, 1024), [sharding((16, 256), codecs)])
    machine.reset_counters()
    array[...] = values
    stored_bytes = sum(map(len, objects_in(tmp_path).values()))
    assert machine.bytes_to_host <= stored_bytes + 32 * 32 < values.nbytes / 8
    assert not launches_of_cupy(machine)
    assert_others_read(tmp_path, smooth(128, 1000))


def test_only_the_partly_covered_chunks_of_an_unaligned_write_come_to_the_host(gpu, machine, tmp_path):
    model = np.full((64, 2048), 5, "uint16")
    array = on_gpu(tmp_path, model.shape, regular(64, 1024), [sharding((64, 64))])
    array[...] = model
    model[:, 10:-10] = smooth(64, 2028)
    values = gpu.upload(smooth(64, 2028))
    machine.reset_counters()
    array[:, 10:-10] = values
    assert machine.bytes_to_host <= 2 * 64 * 64 * 2 + sum(map(len, objects_in(tmp_path).values()))
    assert_others_read(tmp_path, model)


def test_the_calls_into_cuda_do_not_grow_with_the_chunks_of_a_wave(gpu, machine, tmp_path):
    calls = []
    for chunks in (2, 64):
        array = on_gpu(tmp_path / str(chunks), (chunks, 64), regular(1, 64), [BYTES, ZSTD, CRC32C])
        values = gpu.upload(smooth(chunks, 64))
        machine.reset_counters()
        array[...] = values
        calls.append((machine.copies, machine.launches))
    assert calls[0] == calls[1]


@pytest.mark.parametrize("source", ["device", "host"])
@pytest.mark.parametrize(
    "codecs",
    [[BYTES, ZSTD, CRC32C], [BYTES, blosc(), CRC32C], [BYTES, codec("gzip", level=1)]],
    ids=["zstd", "blosc", "gzip"],
)
def test_a_shard_larger_than_the_budget_is_written_within_it(gpu, machine, tmp_path, monkeypatch, codecs, source):
    monkeypatch.setattr(tuning, "wave_bytes", MiB)
    monkeypatch.setattr(budget, "_limit", (MiB, MiB))
    model = np.random.default_rng(0).integers(0, 1 << 16, (96, 8192), "uint16")
    array = on_gpu(tmp_path, model.shape, regular(96, 8192), [sharding((1, 8192), codecs)])
    values = gpu.upload(model) if source == "device" else model
    budget.release_memory()
    machine.reset_counters()
    device_bytes, pinned_bytes = machine.peak_device_bytes, machine.peak_pinned_bytes
    array[...] = values
    assert machine.peak_device_bytes - device_bytes <= MiB
    assert machine.peak_pinned_bytes - pinned_bytes <= MiB
    assert_others_read(tmp_path, model)


@pytest.mark.parametrize("free_bytes", [0, 150 * KiB])
def test_a_write_gets_by_when_memory_is_shorter_than_it_seemed(gpu, machine, tmp_path, monkeypatch, free_bytes):
    monkeypatch.setattr(budget, "limits", lambda *_: (1024 * MiB, 512 * MiB))
    array = on_gpu(tmp_path, (32, 2048), regular(32, 2048), [sharding((1, 2048))])
    values = gpu.upload(smooth(32, 2048))
    budget.release_memory()
    gpu.xp.get_default_memory_pool().free_all_blocks()
    machine.reset_counters()
    machine.memory_bytes = machine.device_bytes[0] + free_bytes
    array[...] = values
    assert (machine.launches["encode_zstd"] > 2) == bool(free_bytes)
    assert_others_read(tmp_path, smooth(32, 2048))


def test_a_wave_that_runs_out_of_memory_half_way_is_divided(gpu, tmp_path, monkeypatch):
    compress = ZstdEncoder.encode

    def short_of_memory(self, work, chunks):
        if len(chunks.sizes) > 3 or chunks.sizes.size == 1:
            raise MemoryError
        return compress(self, work, chunks)

    monkeypatch.setattr(ZstdEncoder, "encode", short_of_memory)
    on_gpu(tmp_path, (37, 2048), regular(37, 2048), [sharding((1, 2048))])[...] = gpu.upload(smooth(37, 2048))
    assert_others_read(tmp_path, smooth(37, 2048))


@pytest.mark.parametrize("encode", ["device", "host"])
def test_the_callers_stream_is_waited_for(gpu, tmp_path, encode):
    array = on_gpu(tmp_path, (8, 4096), regular(1, 4096), [BYTES, ZSTD], encode=encode)
    with gpu.xp.cuda.Stream(non_blocking=True):
        values = gpu.upload(smooth(8, 4096))
        values += 1
        array[...] = values
        values[...] = 0
    assert_others_read(tmp_path, smooth(8, 4096) + 1)


def test_values_are_encoded_on_their_own_gpu(gpu, machine, tmp_path):
    with gpu.xp.cuda.Device(1):
        values = gpu.xp.asarray(smooth(3, 1, 64))
    array = on_gpu(tmp_path, (6, 64), regular(1, 64), [BYTES, ZSTD])
    array[np.arange(6).reshape(3, 2)] = values
    assert (machine.launches["encode_zstd"], gpu.xp.cuda.runtime.getDevice()) == (1, 0)
    assert_others_read(tmp_path, smooth(3, 64).repeat(2, axis=0))


@pytest.mark.parametrize(("encode", "launches"), [("auto", 0), ("host", 0), ("device", 1)])
def test_a_small_write_takes_the_host_route_unless_forced(gpu, machine, tmp_path, encode, launches):
    on_gpu(tmp_path, (64,), regular(64), [BYTES, ZSTD], encode=encode)[...] = gpu.upload(smooth(64))
    assert machine.launches["encode_zstd"] == launches
    assert_others_read(tmp_path, smooth(64))


@pytest.mark.parametrize(
    ("compressor", "chunk_bytes", "chunks", "from_device", "from_host"),
    [
        (ZSTD, 64 * KiB, 32768, True, True),
        (ZSTD, MiB, 2048, True, True),
        (ZSTD, 64 * KiB, 4, False, False),
        (ZSTD, 16 * MiB, 16, True, True),
        (codec("zstd", level=19, checksum=False), 64 * KiB, 32768, False, False),
        (blosc(), 2 * MiB, 1024, True, True),
        (blosc("lz4hc"), 2 * MiB, 1024, False, False),
        (blosc("zstd", clevel=9), 2 * MiB, 1024, False, False),
        (CRC32C, MiB, 1024, True, False),
    ],
)
def test_the_cost_model_on_sixteen_cores(
    tmp_path, monkeypatch, compressor, chunk_bytes, chunks, from_device, from_host
):
    monkeypatch.setattr(tuning, "wave_bytes", 128 * MiB)
    monkeypatch.setattr(route, "core_count", lambda: 16)
    chain = declare(tmp_path, (1,), regular(chunk_bytes // 2), [BYTES, compressor])._context.layout.chain
    places = SimpleNamespace(processors=132), None
    estimates = [route.estimate_encoding(chain, np.full(chunks, chunk_bytes), place) for place in places]
    assert [estimate.prefers_device for estimate in estimates] == [from_device, from_host]


@pytest.mark.parametrize(
    ("compressor", "has_form"), [(ZSTD, False), (blosc(), True), (blosc(blocksize=3 << 29, typesize=1), False)]
)
def test_no_stream_passes_the_kernels_limit(tmp_path, compressor, has_form):
    chain = declare(tmp_path, (1,), regular(768 * MiB), [BYTES, compressor])._context.layout.chain
    assert (chain.device_encoder((768 * MiB,)) is not None) == has_form


@pytest.mark.parametrize("source", ["device", "host"])
@pytest.mark.parametrize("compressor", ["lz4", "zstd"])
def test_chunks_that_grow_are_packed_over_their_input_and_downloaded_in_steps(gpu, tmp_path, compressor, source):
    """Beside them lie chunks of the fill value, and partly covered ones."""
    model = np.random.default_rng(0).integers(1, 1 << 16, (9, 700), "uint16")
    model[2:4] = model[:, :3] = 0
    keywords = {"chunks": (1, 200), "zarr_format": 2, "compressors": {"id": compressor}, "encode": "device"}
    array = create(tmp_path, "cuda", shape=model.shape, dtype="uint16", **keywords)
    array[:, 3:] = gpu.upload(model[:, 3:]) if source == "device" else model[:, 3:]
    np.testing.assert_array_equal(open_with_zarr(tmp_path)[...], model)
    assert len(objects_in(tmp_path)) == 7 * 4


@pytest.mark.parametrize(("compressor", "least"), [("lz4", 800), ("zstd", 420)])
def test_the_least_budget_holds_hundreds_of_large_chunks(gpu, monkeypatch, compressor, least):
    """Counted as the chunks of 1 MiB in three full waves."""
    monkeypatch.setattr(tuning, "wave_bytes", 128 * MiB)
    monkeypatch.setattr(budget, "_limit", (2048 * MiB, 512 * MiB))
    found = []
    monkeypatch.setattr(WaveScheduler, "tasks", lambda waves: found.append(waves._weight_before) or iter(()))
    keywords = {"chunks": (1, MiB), "zarr_format": 2, "compressors": {"id": compressor}, "encode": "device"}
    create(None, "cuda", shape=(4096, MiB), dtype="u1", **keywords)[...] = gpu.upload(np.ones(1, "u1"))
    assert found[0].searchsorted(3) >= least
