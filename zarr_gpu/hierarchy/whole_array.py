"""The selections that a view lacks: by the array's own grid, and by zarr-python's methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

from zarr_gpu.engine.job import Field
from zarr_gpu.plan.indexing import Indexer, block_index, numpy_index, outer_index, points_index
from zarr_gpu.views import Accessor, Indexable


def _getter(indexer: Callable[["WholeArray"], Indexer]) -> Callable[..., Any]:
    def get(self: "WholeArray", selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        return self._get(indexer(self), selection, _listed(fields), out)

    return get


def _setter(indexer: Callable[["WholeArray"], Indexer]) -> Callable[..., None]:
    def assign(self: "WholeArray", selection: Any, value: Any, *, fields: Field = None) -> None:
        self._set(indexer(self), selection, value, _listed(fields))

    return assign


def _listed(fields: Field | tuple[str, ...]) -> Field:
    return list(fields) if isinstance(fields, tuple) else fields


def _by_blocks(array: "WholeArray") -> Indexer:
    return partial(block_index, grid=array._stored.metadata.grid)


class WholeArray(Indexable):
    def __bool__(self) -> bool:
        """True, as in zarr-python, so that `if group.get(name):` tells whether there is an array."""
        return True

    @property
    def blocks(self) -> Accessor:
        """Integers and slices count stored objects: shards, or chunks where there are none."""
        return Accessor(self, _by_blocks(self))

    get_basic_selection = get_mask_selection = _getter(lambda _: numpy_index)
    set_basic_selection = set_mask_selection = _setter(lambda _: numpy_index)
    get_orthogonal_selection, set_orthogonal_selection = _getter(lambda _: outer_index), _setter(lambda _: outer_index)
    get_coordinate_selection = _getter(lambda _: points_index)
    set_coordinate_selection = _setter(lambda _: points_index)
    get_block_selection, set_block_selection = _getter(_by_blocks), _setter(_by_blocks)
