import weakref

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import numbered, stored
from zarr_gpu.loader import pipeline

BYTE = np.dtype("u1")


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(pipeline, "LEAST_BYTES", 1)


@pytest.mark.parametrize("shuffle", [False, True, "exact"])
@pytest.mark.parametrize(
    "hold", [lambda x: x[1:].T[::2].T, lambda x: memoryview(x[1:, ::2]), lambda x: np.from_dlpack(x)[1:, ::2]]
)
def test_any_view_keeps_a_batch_from_being_reused(shuffle, hold):
    values = numbered(120, 6)
    loader = zg.Loader(zg.Rows({"x": stored(values, (4, 6))}, positions=True, buffer_bytes=1), 3, shuffle=shuffle)
    held = [(batch["position"][1:].tolist(), hold(batch["x"])) for step, batch in enumerate(loader) if step % 3 == 0]
    for rows, view in held:
        np.testing.assert_array_equal(view, values[rows, ::2])


def test_dropped_memory_is_reused_displaced_by_other_sizes_and_freed_at_the_end():
    kept = pipeline.BufferPool()

    def memory_of(values):
        return weakref.ref(values.base.base.obj)

    first = memory_of(kept.empty((8,), BYTE))
    assert memory_of(kept.empty((2, 4), BYTE))() is first() is not None
    second = memory_of(held := kept.empty((9,), BYTE))
    third = memory_of(kept.empty((9,), BYTE))
    assert first() is None
    kept.close()
    del held
    assert second() is third() is None
