"""What users are likely to write either works, or fails with the right spelling."""

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import joined, numbered, stored


def test_a_cast_around_a_list_casts_each_source():
    values = numbered(7, 2)
    cast = zg.Cast([stored(values[:3], (2, 2)), stored(values[3:], (2, 2))], "float16", scale=2)
    for sampler in (zg.Rows({"x": cast}), zg.Patches({"x": cast}, (1, 2), stride=1)):
        found = joined(zg.Loader(sampler, 4, shuffle=False))["x"]
        assert (found.dtype, found.reshape(7, 2).tolist()) == ("float16", (values * 2).tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: zg.Loader(a), "such as Rows"),
        (lambda a: zg.Loader(zg.Rows({"x": a}), num_workers=4), "prefetch="),
        (lambda a: zg.Loader(zg.Rows({"x": a}), indices=[0]), "give it to the sampler"),
        (lambda a: zg.Rows({"x": a}, shuffle=True), "give it to the Loader"),
        (lambda a: zg.Rows({"x": a}, colour=1), "Rows has no option 'colour'$"),
        (lambda a: zg.Windows({"x": a}, 0, dtype="float16"), "in Cast"),
        (lambda a: zg.Patches({"x": a}, (2,), scale=2), "in Cast"),
        (lambda a: zg.Rows({"x": "x.zarr"}), "open_array"),
        (lambda a: zg.Rows([{"x": [a, a]}]), "a name or a source of its own"),
        (lambda a: zg.Rows({"x": a, "y": list(np.zeros((10, 3)))}), "np.stack"),
        (lambda a: zg.Loader(zg.Rows({"x": a}), weights=[1]), "give it to the sampler"),
        (lambda a: zg.Rows({"x": a}, count=3), "without weights"),
        (lambda a: zg.Patches({"x": a}, (2,), pad="mirror"), 'modes are "reflect" and "edge"'),
        (lambda a: zg.Patches({"x": a}, (2,), foreground=a), "the name of an array"),
    ],
)
def test_a_near_miss_names_the_right_spelling(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(stored(numbered(10), (4,)))
