"""Values that a codec would lose are refused, and nothing changes."""

import numpy as np
import pytest

import zarr_gpu as zg

SCALED = {"id": "fixedscaleoffset", "dtype": "<f8", "astype": "|u1", "scale": 1, "offset": 0}
NARROWED = {"id": "delta", "dtype": "<i8", "astype": "|i1"}
FLOAT_DELTA = {"id": "delta", "dtype": "<f8"}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("codec", "bad"), [(SCALED, 300), (NARROWED, 300), (FLOAT_DELTA, np.nan)], ids=str)
def test_a_value_refused_in_the_last_chunk_leaves_the_first(codec, bad, zarr_format):
    values = np.ones(400, codec["dtype"])
    array = zg.create_array(objects := {}, data=values, chunks=4, filters=[codec], zarr_format=zarr_format)
    before = dict(objects)
    values[:], values[-2] = 2, bad
    for write in (lambda: array.__setitem__(..., values), lambda: array.append(values)):
        with pytest.raises(ValueError, match="cannot store"):
            write()
        assert objects == before


def test_differences_are_taken_from_the_stored_neighbours():
    values = np.array([100, 200, 300, 400] * 2)
    array = zg.create_array(None, data=values, chunks=4, filters=[NARROWED], zarr_format=2, device="cpu")
    array[[2, 6]] = values[[2, 6]] = 310
    assert array[...].tolist() == values.tolist()


def test_a_value_after_a_nan_fill_is_not_lost_in_a_running_sum():
    array = zg.create_array(None, shape=6, chunks=4, dtype="f8", fill_value=np.nan, filters=[FLOAT_DELTA], device="cpu")
    with pytest.raises(ValueError, match="not finite"):
        array[1] = 1
    array[:] = range(6)  # the padding comes last
    assert array[...].tolist() == list(range(6))


def test_every_kind_of_byte_string_is_taken():
    array = zg.create_array(None, shape=3, dtype=bytes)
    array[0], array[1], array[2] = np.array([b"a"])[0], bytearray(b"b"), b"c"
    assert array[...].tolist() == [b"a", b"b", b"c"]
