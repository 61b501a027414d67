"""The host decodes and gathers small chunks many at a time."""

import ml_dtypes
import numpy as np
import pytest

import zarr_gpu as zg

SHAPE, CHUNKS = (12, 20, 18), (2, 4, 3)
POINTS = tuple(np.random.default_rng(0).integers(0, size, 300) for size in SHAPE)
KEYS = [
    ...,
    np.s_[::-1, 1::2, ::-4],
    np.s_[None, 3],
    POINTS,
    np.s_[POINTS[0][:9], :, 1:],
    np.ix_(*(p[:9] for p in POINTS)),
]


def partly_written(values, store=None, **layout):
    array = zg.create_array(store, shape=SHAPE, dtype=values.dtype, chunks=CHUNKS, device="cpu", **layout)
    array[:, :12] = values[:, :12]
    values[:, 12:] = array.fill_value
    return array


@pytest.mark.parametrize("layout", [{}, {"shards": (6, 20, 9), "compressors": None}, {"zarr_format": 2, "order": "F"}])
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ("uint16", "uint16"),
        ("int16", "float32"),
        ("uint8", object),
        (ml_dtypes.float8_e5m2, "int8"),
        ("M8[s]", "M8[ms]"),
    ],
)
def test_every_kind_of_selection_fills_a_result_of_any_strides(layout, stored, wanted):
    if "order" in layout and stored is ml_dtypes.float8_e5m2:
        stored = "float16"
    values = np.random.default_rng(1).integers(0, 100, SHAPE).astype(stored)
    array = partly_written(values, **layout)
    for key in KEYS:
        expected = values[key].astype(wanted)
        out = np.empty(expected.shape[::-1], wanted).T[::-1]
        np.testing.assert_array_equal(array.read(key, out=out), expected, strict=True)


def test_fields_with_axes_of_their_own():
    values = np.zeros(SHAPE, [("mass", "f4"), ("place", "i2", (2, 3))])
    values["place"] = np.random.default_rng(2).integers(1, 100, (*SHAPE, 2, 3))
    array = partly_written(values, zarr_format=2, fill_value=np.zeros((), values.dtype))
    for key in KEYS:
        np.testing.assert_array_equal(array.lazy[key]["place"], values[key]["place"], strict=True)


def test_damage_among_many_is_put_down_to_its_chunk(tmp_path):
    array = partly_written(np.ones(SHAPE, "int32"), tmp_path)
    damaged = tmp_path / "c/3/1/4"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    with pytest.raises(zg.CorruptChunkError, match="chunk c/3/1/4"):
        array[...]


def test_a_result_with_as_many_axes_as_numpy_allows():
    values, key = np.arange(40), (*[None] * 63, slice(None))
    np.testing.assert_array_equal(zg.create_array(None, data=values, chunks=(2,), device="cpu")[key], values[key])
