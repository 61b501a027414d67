"""What may be assigned, and what NumPy would refuse."""

import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest

import zarr_gpu as zg
from tests.layouts import codec
from tests.values import assert_same
from tests.writing.support import BYTES, create, declare, objects_in, put_on, regular, sharding
from zarr_gpu.tuning import tuning

RECORD = np.dtype([("id", "i2"), ("at", "f4", (2,)), ("tag", "S2")])


@pytest.mark.parametrize(
    "values",
    [
        3,
        2.9,
        True,
        np.float32(4.5),
        "12",
        [1, 2, 3, 4, 5],
        [[1], [2], [3], [4]],
        range(5),
        np.ones((1, 1, 4, 5), ">f8"),
    ],
    ids=repr,
)
def test_values_are_converted_and_broadcast_as_numpy_does(device, values):
    array, model = create(None, device, shape=(6, 5), chunks=(2, 3)), np.zeros((6, 5), "uint16")
    array[1:5] = model[1:5] = values
    assert_same(np.asarray(array), model, "cpu")


@pytest.mark.parametrize(
    "values",
    [
        65536,
        -1,
        float("nan"),
        1j,
        None,
        [1, 2],
        [[1] * 5] * 3 + [[1, 1, 1, 1, 70000]],
        [[1, 2], [3]],
        np.ones((2, 4, 5)),
        np.ones(0),
        np.array([["1"] * 5] * 3 + [["x"] * 5]),
        np.array([[1] * 5] * 3 + [[None] * 5]),
    ],
    ids=lambda values: repr(values)[:20],
)
def test_what_numpy_refuses_changes_nothing(device, tmp_path, values):
    array = create(tmp_path, device, data=np.full((6, 5), 9, "uint16"), chunks=(2, 3))
    before = objects_in(tmp_path)
    with pytest.raises((TypeError, ValueError, OverflowError)) as refusal:
        np.zeros((4, 5), "uint16")[...] = values
    with pytest.raises(refusal.type):
        array[1:5] = values
    assert objects_in(tmp_path) == before


@pytest.mark.parametrize("last", [np.nan, 1e30, 1j])
def test_a_cast_warns_before_anything_changes(tmp_path, last):
    array = create(tmp_path, shape=8, chunks=2, dtype="int32")
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        array[...] = np.array([1] * 7 + [last])
    assert not objects_in(tmp_path)


def test_complex_values_lose_their_imaginary_part_with_a_warning(device):
    array = create(None, device, shape=7, chunks=2, dtype="float32")
    with pytest.warns(np.exceptions.ComplexWarning):
        array[1:] = put_on(device, np.arange(6) + 2j)
    assert np.asarray(array).tolist() == [0, 0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("sharded", [False, True])
def test_values_that_a_codec_refuses_change_nothing(device, tmp_path, sharded):
    codecs = [codec("cast_value", data_type="uint8"), BYTES]
    array = declare(tmp_path, (64,), regular(4), [sharding((2,), codecs)] if sharded else codecs, device)
    with pytest.raises(ValueError, match=f"(?s)300 cannot be cast.*{tmp_path.name}"):
        array[...] = put_on(device, np.array([1] * 63 + [300], "uint16"))
    assert not objects_in(tmp_path)
    array[...] = 200
    assert np.asarray(array).tolist() == [200] * 64


def test_an_item_that_is_not_bytes_changes_nothing(tmp_path):
    array = declare(tmp_path, (64,), regular(2), [{"name": "vlen-bytes"}], data_type="bytes", fill_value="")
    with pytest.raises(TypeError):
        array[...] = [b"a"] * 63 + [5]
    assert not objects_in(tmp_path)
    array[:3], array[3] = [b"a\0", b"", b"b"], b"cd"
    assert array[:5].tolist() == [b"a\0", b"", b"b", b"cd", b""]


def test_an_array_opened_for_reading_refuses(tmp_path):
    create(tmp_path, shape=4)
    with pytest.raises(zg.ReadOnlyError, match=tmp_path.name):
        zg.open_array(tmp_path)[...] = 1
    assert not objects_in(tmp_path)


@pytest.mark.parametrize("encode", ["device", "host"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float64", "float16"),
        ("int64", "uint8"),
        ("uint8", "bool"),
        ("float32", ml_dtypes.float8_e4m3fn),
        ("i4", "m8[s]"),
    ],
)
def test_strided_values_of_another_type_are_cast(device, encode, source, target):
    values = (np.random.default_rng(0).random((70, 90)) * 300).astype("int32").astype(source)
    array = create(None, device, shape=(91, 35), chunks=(16, 8), shards=(32, 16), dtype=target, encode=encode)
    model = np.asarray(array)
    array[1:] = put_on(device, values)[::-2].T
    model[1:] = values[::-2].T
    assert_same(np.asarray(array), model, "cpu")


def test_the_last_of_repeated_indices_wins(device):
    array, model = create(None, device, shape=8, chunks=4), np.zeros(8, "uint16")
    indices = np.random.default_rng(0).integers(0, 8, 500)
    model[indices] = values = np.arange(1, 501, dtype="uint16")
    array[indices] = put_on(device, values)
    assert_same(np.asarray(array), model, "cpu")


def test_a_view_of_the_same_array_is_read_before_it_changes(device):
    array = create(None, device, data=np.arange(40, dtype="uint16"), chunks=4)
    array[1:] = array.lazy[:-1]
    assert np.asarray(array).tolist() == [0, *range(39)]
    other = create(None, device, shape=(2, 40), chunks=(1, 7), dtype="float32")
    other[...] = array
    assert np.asarray(other).tolist() == [[0, *range(39)]] * 2


def test_record_fields_are_written_apart(device):
    array, model = create(None, device, shape=9, chunks=4, dtype=RECORD, zarr_format=2), np.zeros(9, RECORD)
    array[...] = model[...] = (1, (2, 3), b"ab")
    array["id"], model["id"] = put_on(device, np.arange(9)), np.arange(9)
    array["at", [7, 1]] = model["at"][[7, 1]] = [[0.5], [1.5]]
    array[["tag", "id"], 4:8] = model[["tag", "id"]][4:8] = (b"z", -4)
    assert_same(np.asarray(array), model, "cpu")
    with pytest.raises(IndexError, match="no field 'size'"):
        array["size"] = 1


@pytest.mark.parametrize("chunk_items", [4, 1 << 17])
def test_the_store_keeps_nothing_of_the_callers_values(device, chunk_items):
    array = create(None, device, shape=2 * chunk_items, chunks=chunk_items, compressors=None)
    values = put_on(device, np.ones(array.shape, "uint16"))
    array[...] = values
    values[...] = 2
    assert (np.asarray(array) == 1).all()


@pytest.mark.parametrize("kind", ["broadcast", "cast"])
def test_neither_the_values_nor_a_covered_shard_are_copied_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("zarr_gpu.engine.write.host.thread_count", lambda stored: 2)
    monkeypatch.setattr(tuning, "stack_bytes", 1 << 19)
    shape = (1024, 8192)
    array = create(tmp_path, shape=shape, chunks=(16, 1024), shards=shape, dtype="float32", compressors=None)
    values = np.arange(shape[1]) if kind == "broadcast" else np.ones(shape, "uint8")
    tracemalloc.start()
    try:
        array[...] = values
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < array.nbytes / 4
    assert array[-1, -1] == values.flat[-1]
