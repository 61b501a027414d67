"""The quicker ways to copy on the host, on boxes large enough to take them."""

import numpy as np
import pytest

from zarr_gpu.engine.host_gather import copy_box


@pytest.mark.parametrize("dtypes", [("u2", "u2"), (">u2", "<u2"), ("u2", "f4"), ("M8[s]", "M8[s]"), ("i2,i1", "i2,i1")])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("key", [..., np.s_[::-1, 1:, 3:], np.s_[:, :, ::2], np.s_[..., None]], ids=str)
def test_boxes_are_copied_as_numpy_assigns(dtypes, order, key):
    source = np.asarray(np.random.default_rng(0).integers(0, 100, (32, 64, 37)).astype(dtypes[0]), order=order)[key]
    found, expected = np.zeros((2, *(length + 2 for length in source.shape)), dtypes[1])
    inside = (slice(1, -1),) * source.ndim
    copy_box(found[inside], source)
    expected[inside] = source
    assert found.tobytes() == expected.tobytes()
