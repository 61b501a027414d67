"""Other libraries read what we write, and we change what they wrote."""

import warnings

import numcodecs
import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.layouts import codec, random_layout, random_values
from tests.writing.support import (
    BYTES,
    CRC32C,
    ZSTD,
    assert_others_read,
    blosc,
    create,
    declare,
    objects_in,
    open_with_tensorstore,
    open_with_zarr,
    put_on,
    regular,
    sharding,
    tensorstore_has_codecs,
)

SWAP, BIG = codec("transpose", order=[1, 0]), codec("bytes", endian="big")
LAYOUTS = {
    "index at start": [sharding((4, 6), index_location="start")],
    "nested": [sharding((8, 12), [sharding((4, 3))])],
    "nested, indexes at start": [sharding((8, 12), [sharding((4, 3), [BIG, CRC32C], "start")], "start")],
    "three levels": [sharding((8, 24), [sharding((8, 12), [sharding((2, 6), [BYTES], "start")])])],
    "transpose before a shard": [SWAP, sharding((8, 4))],
    "transposes at every level": [SWAP, sharding((8, 4), [SWAP, sharding((2, 4), [SWAP, BIG, blosc()])])],
    "checksum before compression": [BYTES, CRC32C, ZSTD, CRC32C],
    "compressed twice": [BYTES, blosc("zstd", "bitshuffle"), CRC32C, blosc()],
}


def write_and_change(array, device):
    """Covers some objects and cuts through others; returns what the array then holds."""
    rng = np.random.default_rng(0)
    model = random_values(rng, array.shape, array.dtype)
    model[:9, 10:] = 0
    array[...] = put_on(device, model)
    for key in (np.s_[3:30, 5:41], np.s_[::-3, [7, 30, 7]], np.s_[16:, :]):
        model[key] = values = random_values(rng, model[key].shape, array.dtype)
        array[key] = put_on(device, values)
    array[8:16, :12] = model[8:16, :12] = 0
    return model


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize("codecs", LAYOUTS.values(), ids=LAYOUTS)
def test_others_read_every_arrangement_of_shards(device, tmp_path, codecs):
    array = declare(tmp_path, (37, 45), regular(16, 24), codecs, device)
    model = write_and_change(array, device)
    np.testing.assert_array_equal(open_with_tensorstore(tmp_path).read().result(), model)
    array.resize((21, 31))
    array.resize((37, 45))
    model[21:], model[:, 31:] = 0, 0
    assert_others_read(tmp_path, model)


def test_a_shard_with_codecs_around_it_is_written_whole(device, tmp_path):
    array = declare(tmp_path, (37, 45), regular(16, 24), [sharding((4, 6), [BYTES]), ZSTD, CRC32C], device)
    model = write_and_change(array, device)
    np.testing.assert_array_equal(open_with_zarr(tmp_path)[...], model)


@pytest.mark.parametrize(
    "codecs", [[BYTES, ZSTD], [BYTES, blosc()], [sharding((4, 3))]], ids=["zstd", "blosc", "shards"]
)
def test_rectilinear_grids_are_written(device, tmp_path, codecs):
    grid = codec("rectilinear", kind="inline", chunk_shapes=[[4, [8, 2], 20], [30, 3, 15]])
    array = declare(tmp_path, (37, 45), grid, codecs, device)
    model = write_and_change(array, device)
    array.resize((10, 31))
    array.resize((37, 45))
    model[10:], model[:, 31:] = 0, 0
    np.testing.assert_array_equal(np.asarray(array), model)
    if not hasattr(zarr.core.metadata.v3, "RectilinearChunkGridMetadata"):
        pytest.skip("this zarr-python has no rectilinear grids")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        np.testing.assert_array_equal(open_with_zarr(tmp_path)[...], model)


@pytest.mark.parametrize("writer", ["zarr", "tensorstore"])
@pytest.mark.parametrize("seed", range(12))
def test_we_change_what_others_wrote(device, tmp_path, writer, seed):
    rng = np.random.default_rng([seed, len(writer)])
    layout = random_layout(rng)
    model = random_values(rng, layout["shape"], layout["dtype"])
    with warnings.catch_warnings(action="ignore"):
        theirs = zarr.create_array(tmp_path, **layout)
    if writer == "tensorstore" and tensorstore_has_codecs(tmp_path):
        theirs = open_with_tensorstore(tmp_path)
    theirs[...] = model.astype(model.dtype.name)
    key = tuple(slice(length // 3, None) for length in model.shape)
    model[key] = values = random_values(rng, model[key].shape, model.dtype.name)
    zg.open_array(tmp_path, mode="r+", device=device, durable=False)[key] = put_on(device, values)
    assert_others_read(tmp_path, model)


def test_order_f_is_stored_column_by_column(device, tmp_path):
    values = np.arange(12, dtype="<u2").reshape(3, 4)
    create(tmp_path, device, shape=(3, 4), chunks=(3, 4), zarr_format=2, order="F", compressors=None)[...] = put_on(
        device, values
    )
    assert objects_in(tmp_path) == {"0.0": values.tobytes("F")}


def test_lz4_has_the_framing_of_numcodecs(device, tmp_path):
    values = np.arange(3000, dtype="<u2") // 50
    array = create(tmp_path, device, shape=3000, chunks=1000, zarr_format=2, compressors={"id": "lz4"})
    array[...] = put_on(device, values)
    assert b"".join(numcodecs.LZ4().decode(objects_in(tmp_path)[key]) for key in "012") == values.tobytes()


@pytest.mark.parametrize("codecs", [[BYTES, ZSTD], [sharding(())]], ids=["plain", "sharded"])
def test_an_array_without_axes_is_written(device, tmp_path, codecs):
    array = declare(tmp_path, (), regular(), codecs, device)
    array[()] = put_on(device, np.array(7, "uint16"))
    assert open_with_tensorstore(tmp_path).read().result() == 7
    array[...] = 0
    assert not objects_in(tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (6,)}], ids=["v2", "v3", "sharded"])
@pytest.mark.parametrize(
    ("dtype", "items"),
    [
        (str, ["", "naïve", "x" * 300]),
        ("U5", ["", "naïve", "b"]),
        ("S3", [b"", b"a\0b", b"c"]),
        ("M8[s]", ["NaT", "2020-02-29T12:00:01", "1900-01-01"]),
        ([("id", "<i2"), ("x", "<f8")], [(0, 0.0), (-1, 0.5), (2, -0.0)]),
    ],
    ids=["text", "unicode", "bytes", "time", "record"],
)
def test_zarr_python_reads_types_that_are_not_numbers(device, tmp_path, layout, dtype, items):
    array = create(tmp_path, device, shape=14, chunks=3, dtype=dtype, **layout)
    model = np.array(items, array.dtype)[np.arange(14) // 2 % 3]
    array[...] = model
    array[[4, 13]] = model[[4, 13]] = model[2]
    assert np.asarray(array).tolist() == model.tolist()
    if model.dtype.names and "zarr_format" not in layout and not hasattr(zarr.dtype, "Struct"):
        pytest.skip("this zarr-python has no struct type")
    assert open_with_zarr(tmp_path)[...].tolist() == model.tolist()
