"""NumPy's assignment and indexing, arranged for the small boxes that chunks are."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.tables import Values

# With fewer items than this, arranging a copy takes longer than it saves.
_FEW_ITEMS = 8192
# NumPy starts a loop for each row. Rows this short are copied a quarter quicker as single items of one loop.
_SHORT_ROW_BYTES = 512
# Items this far apart share a few cache sets. In strips that those hold, a transposing copy is up to 3x as quick.
_ALIASING_BYTES, _STRIP_ITEMS = 1024, 16


def copy_box(target: Values, source: Values) -> None:
    """`target[...] = source`."""
    if source.size < _FEW_ITEMS or source.shape != target.shape or source.dtype.hasobject:
        target[...] = source
        return
    target, source = target.squeeze(), source.squeeze()
    length, strides = source.shape[-1], (source.strides[-1], target.strides[-1])
    if strides == (source.itemsize,) * 2 and source.dtype == target.dtype and length * strides[0] <= _SHORT_ROW_BYTES:
        row = _opaque(length * source.itemsize)
        target.view(row)[...] = source.view(row)
    elif strides[0] and strides[0] % _ALIASING_BYTES == 0 and source.size >= _FEW_ITEMS * length // _STRIP_ITEMS:
        for start in range(0, length, _STRIP_ITEMS):
            target[..., start : start + _STRIP_ITEMS] = source[..., start : start + _STRIP_ITEMS]
    else:
        target[...] = source


def windows(array: Values, first_axis: int, counts: Sequence[int], steps: Sequence[int]) -> Values:
    """A view that an index of a box's corner turns into the box, which spans the axes from `first_axis` on.

    It has the array's axes up to the last of the box's, then the box's, then the array's others. Only a corner whose
    box lies within the array may be asked for.
    """
    end = first_axis + len(counts)
    box_axes = zip(array.strides[first_axis:end], steps, counts, strict=True)
    box_strides = [stride * step if count > 1 else 0 for stride, step, count in box_axes]  # a step may be 2**62
    shape = *array.shape[:end], *counts, *array.shape[end:]
    strides = *array.strides[:end], *box_strides, *array.strides[end:]
    # NumPy's array interface cannot describe every type.
    return as_strided(array.view(_opaque(array.itemsize)), shape, strides).view(array.dtype)


@cache
def _opaque(size_bytes: int) -> np.dtype[Any]:
    return np.dtype((np.void, size_bytes))


def take_outer(source: Values, key: tuple[Any, ...], count: int) -> Values:
    """`source[key]`, where the key's first `count` items are index arrays that each vary along their own axis.

    An axis at a time is several times quicker. Those that shrink the most go first.
    """
    piece = source[(slice(None),) * count + key[count:]]
    for axis in sorted(range(count), key=lambda axis: len(key[axis]) / piece.shape[axis]):
        piece = piece.take(key[axis].ravel(), axis)
    return piece
