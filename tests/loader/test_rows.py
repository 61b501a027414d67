import ml_dtypes
import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.cuda.probes import launches_of_cupy
from tests.loader.support import joined, numbered, stored
from tests.values import assert_same, is_cupy, to_host

SHUFFLES = [True, False, "exact"]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_arrays_views_and_columns_in_memory_stay_together(device, shuffle, tmp_path):
    images, labels = numbered(30, 4, 3, dtype="uint16"), numbered(30, dtype="int8")
    names, picked = np.array([f"cell {i}" for i in range(30)]), np.random.default_rng(0).permutation(30)
    image = stored(images, (4, 2, 3), device, tmp_path / "x", shards=(8, 4, 3))
    arrays = {
        "image": image.lazy[:, [3, 0]],
        "picked": image.lazy[picked, :, 1],
        "label": stored(labels, (30,), device, tmp_path / "y"),
        "weight": (labels * 0.5).astype(">f4"),
        "name": names,
        "listed": labels.tolist(),
    }
    seen = []
    for batch in zg.Loader(zg.Rows(arrays, positions=True, buffer_bytes=256 * 20), 12, shuffle=shuffle):
        rows = to_host(batch["position"])
        expected = images[rows][:, [3, 0]], images[picked[rows], :, 1], labels[rows], arrays["weight"][rows]
        for name, values in zip(arrays, (*expected, names[rows], rows), strict=True):
            assert_same(batch[name], values, device)
        seen += rows.tolist()
    assert sorted(seen) == list(range(30))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_sources_lie_end_to_end_each_with_its_own_scale(device, shuffle):
    parts = [numbered(7, 2, dtype="uint8"), numbered(0, 2, dtype="uint8"), numbered(9, 2, dtype="int16")]
    casts = [zg.Cast(stored(values, (3, 2), device), scale=number + 1) for number, values in enumerate(parts)]
    sampler = zg.Rows({"x": casts, "row": np.arange(16)}, positions=True, indices=[15, 0, 0, 8, 7, 6])
    found = joined(zg.Loader(sampler, 4, shuffle=shuffle))
    assert sorted(found["row"]) == [0, 0, 6, 7, 8, 15]
    for x, row, source, position in zip(*found.values(), strict=True):
        assert (source, position) == ((0, row) if row < 7 else (2, row - 7))
        assert x.tolist() == (parts[source][position] * (source + 1)).tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", None])
@pytest.mark.parametrize("shape", [(3, 1), (5,), ()])
def test_scale_and_offset_broadcast_against_a_sample(device, dtype, shape):
    values, rng = numbered(6, 3, 5, dtype="uint8"), np.random.default_rng(0)
    scale, offset = rng.random(shape, "float32"), rng.random(shape, "float32")
    arrays = {"stored": stored(values, (4, 2, 3), device), "memory": values}
    sampler = zg.Rows({name: zg.Cast(array, dtype, scale=scale, offset=offset) for name, array in arrays.items()})
    (batch,) = zg.Loader(sampler, 6, shuffle=False)
    wanted = {"bfloat16": ml_dtypes.bfloat16, None: "float32"}.get(dtype, dtype)
    for name in arrays:
        assert_same(batch[name], (values.astype("float32") * scale + offset).astype(wanted), device)


def test_a_group_gives_its_arrays_and_strings_and_fields_are_read(device):
    group = zg.create_group(device=device)
    group.create_array("word", data=np.array(["a", "bb", "ccc"], "T"), chunks=(2,))
    records = np.array([(1, 2.5), (2, 3.5), (3, 4.5)], [("n", "i4"), ("f", "f8")])
    field = zg.create_array(data=records, chunks=(2,), zarr_format=2, device=device).lazy["f"]
    found = joined(zg.Loader(zg.Rows(group, positions=True), 2))
    assert [len(word) - 1 for word in found["word"]] == found["position"].tolist()
    assert_same(next(iter(zg.Loader(zg.Rows({"f": field}), 3, shuffle=False)))["f"], records["f"].copy(), device)


def test_each_array_keeps_its_own_device(gpu):
    arrays = {"small": stored(numbered(4), (2,), "cpu"), "bulk": stored(numbered(4), (2,), "cuda")}
    for framework, on_gpu in ((None, [False, True]), ("numpy", [False, False]), ("cupy", [True, True])):
        (batch,) = zg.Loader(zg.Rows(arrays), 4, framework=framework)
        assert list(map(is_cupy, batch.values())) == on_gpu
        assert to_host(batch["small"]).tolist() == to_host(batch["bulk"]).tolist()


@pytest.mark.parametrize("row_bytes", [1, 2, 12, 24, 48, 5000])
def test_buffered_rows_of_any_alignment_move_by_our_own_kernels(gpu, machine, row_bytes):
    values = np.random.default_rng(0).integers(0, 256, (21, row_bytes), "uint8")
    sampler = zg.Rows(
        {"x": stored(values, (2, row_bytes), "cuda")}, positions=True, buffer_bytes=16 * max(row_bytes + 16, 256)
    )
    found = joined(zg.Loader(sampler, 5))
    assert np.array_equal(found["x"], values[found["position"]])
    assert machine.launches["take_rows"]
    assert not launches_of_cupy(machine)


def test_a_change_to_a_batch_does_not_reach_the_column():
    labels = numbered(4)
    for batch in zg.Loader(zg.Rows({"y": labels}), 4, shuffle=False):
        batch["y"][:] = -1
    assert labels.tolist() == [0, 1, 2, 3]


def test_no_rows_make_no_batches():
    assert list(zg.Loader(zg.Rows({"x": stored(numbered(4), (2,))}, indices=[]))) == []


X = stored(numbered(6, 2), (2, 2))


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        (X, {}, TypeError, "expected a dict"),
        ([X], {}, TypeError, "each source must be a dict"),
        ({}, {}, ValueError, "at least one array"),
        ({"x": X, "y": np.arange(5)}, {}, ValueError, "'y' has 5 rows, and 'x' 6"),
        ({"x": [X, X.lazy[:2]], "y": [X.lazy[:2], X]}, {}, ValueError, r"2 \+ 6 rows"),
        ([{"x": X}, {"y": X}], {}, ValueError, "source 1 has the arrays"),
        ({"x": [X, X.lazy[:, 0]]}, {}, ValueError, r"shape \(2,\) .* but of shape \(\)"),
        ({"x": [X, numbered(6, 2)]}, {}, TypeError, "all stored"),
        ({"x": X.lazy[0, 0]}, {}, ValueError, "no axes"),
        ({"x": zarr.zeros((3,))}, {}, TypeError, "must be opened by zarr_gpu"),
        ({"x": zg.Cast(X, scale=[1, 2, 3])}, {}, ValueError, "does not broadcast"),
        ({"x": zg.Cast(np.array(["a"]), scale=2)}, {}, TypeError, "only real numbers"),
        ({"source": X}, {"positions": True}, ValueError, "takes the names"),
        ({"x": X}, {"indices": [6]}, IndexError, "indices has 6"),
        ({"x": X}, {"indices": [-1]}, IndexError, "indices has -1"),
        ({"x": X}, {"indices": range(7)}, IndexError, "indices has 6"),
        ({"x": X}, {"indices": [0.5]}, TypeError, "must be integers"),
        ({"x": X}, {"indices": [True]}, ValueError, "mask of length 1"),
    ],
)
def test_bad_arrays_are_refused_at_once(arrays, options, error, message):
    with pytest.raises(error, match=message):
        zg.Rows(arrays, **options)


def test_a_cache_serves_later_epochs(device, tmp_path):
    values = numbered(12, 4)
    cached = stored(values, (2, 4), device, tmp_path).cached(1 << 20, on="host" if device == "cpu" else "device")
    loader = zg.Loader(zg.Rows({"x": cached}, positions=True), 5, shuffle="exact")
    first = joined(loader)
    for chunk in (tmp_path / "c").glob("*/0"):
        chunk.write_bytes(b"damaged")
    for found in (first, joined(loader)):
        assert np.array_equal(found["x"], values[found["position"]])
