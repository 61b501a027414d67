"""Comparing arrays that may be on either side."""

import sys

import numpy as np


def is_cupy(values):
    return isinstance(values, getattr(sys.modules.get("cupy"), "ndarray", ()))


def to_host(values):
    return values.get() if is_cupy(values) else np.asarray(values)


def assert_same(found, expected, device):
    """`found` is where `device` puts results, and has the type, shape and bits of `expected`."""
    expected = to_host(expected)
    dtype = expected.dtype if expected.dtype.isnative else expected.dtype.newbyteorder("=")
    if device != "cpu" and (dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16"):
        assert is_cupy(found), f"expected a CuPy array, found {type(found)}"
    else:
        scalars = (np.generic, str, bytes) if not expected.ndim else ()
        assert isinstance(found, (np.ndarray, *scalars)), f"expected a NumPy array, found {type(found)}"
    found = np.asarray(found, dtype) if isinstance(found, str | bytes) else to_host(found)
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    _assert_same_bits(found, expected.astype(dtype, copy=False))


def _assert_same_bits(found, expected):
    if expected.dtype.names:  # the padding between fields means nothing
        for name in expected.dtype.names:
            _assert_same_bits(found[name], expected[name])
    elif expected.dtype.kind in "OT":
        assert found.tolist() == expected.tolist()
    elif found.tobytes() != expected.tobytes():
        bits = [np.frombuffer(values.tobytes(), np.uint8).reshape(*values.shape, -1) for values in (found, expected)]
        wrong = np.argwhere((bits[0] != bits[1]).any(axis=-1))
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {found.size} values differ; at {at}, found {found[at]!r} ({bits[0][at].tobytes().hex()}),"
            f" expected {expected[at]!r} ({bits[1][at].tobytes().hex()})"
        )
