"""Values that a codec would lose are refused, and nothing changes."""

import numpy as np
import pytest
import zarr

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


@pytest.mark.parametrize(
    ("first", "fill"),
    [
        ({"id": "fixedscaleoffset", "dtype": "<f8", "scale": 2, "offset": 1000}, 0),
        ({"id": "quantize", "dtype": "<f8", "digits": 1}, -9999.1),
        ({"id": "bitround", "keepbits": 20}, 1e20),
    ],
    ids=str,
)
def test_padding_need_not_fit_after_an_earlier_filter_has_changed_it(tmp_path, first, fill):
    filters = [first, {"id": "astype", "decode_dtype": "<f8", "encode_dtype": "<u2"}]
    values = 1000 + np.arange(25.0).reshape(5, 5)
    array = zg.create_array(tmp_path, data=values, chunks=(3, 3), fill_value=fill, filters=filters, zarr_format=2)
    with pytest.raises(ValueError, match="cannot store"):
        array[4, 4] = 1e6
    assert zarr.open_array(tmp_path)[...].tolist() == values.tolist()


@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_values_are_not_lost_in_a_running_sum_after_a_huge_fill(dtype):
    values = np.linspace(270, 300, 25, dtype=dtype).reshape(5, 5)
    keywords = {"data": values, "chunks": (3, 3), "filters": [{"id": "delta", "dtype": dtype}], "zarr_format": 2}
    with pytest.raises(ValueError, match="the fill value counts too"):
        zg.create_array(None, fill_value=1e20, **keywords)
    np.testing.assert_allclose(zg.create_array(None, fill_value=-9999, **keywords)[...], values, atol=0.01)


def test_every_kind_of_byte_string_is_taken():
    array = zg.create_array(None, shape=3, dtype=bytes)
    array[0], array[1], array[2] = np.array([b"a"])[0], bytearray(b"b"), b"c"
    assert array[...].tolist() == [b"a", b"b", b"c"]
