"""What a user may pass as the values of a job."""

import sys
from typing import Any

from zarr_gpu.api.opening import open as open_node
from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.tiling import Box, shape_of
from zarr_gpu.engine.coherence import shape_now
from zarr_gpu.errors import MetadataError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.new_array import as_source
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.imaging.ome.reading import Image, Level


class TileDbArray:
    """One attribute of a dense TileDB array, sliced from 0 wherever its domain starts."""

    def __init__(self, array: Any) -> None:
        if array.schema.sparse or (array.nattr != 1 and array.view_attr is None):
            raise TypeError(
                f"{array.uri}: the source is one attribute of a dense TileDB array, as from tiledb.open(uri, attr=name)"
            )
        self._array, dimensions = array, list(array.domain)
        self._starts = [int(dimension.domain[0]) for dimension in dimensions]
        attribute = array.attr(array.view_attr or 0)
        self._name, self.shape, self.dtype = attribute.name, array.shape, attribute.dtype
        self.chunks = tuple(min(int(each.tile), size) for each, size in zip(dimensions, self.shape, strict=True))

    @property
    def state(self) -> tuple[Any, ...]:
        """Changes with the values, since each write adds a fragment."""
        fragments = sys.modules["tiledb"].array_fragments(self._array.uri, ctx=self._array.ctx)
        return self._name, [(each.uri, each.timestamp_range[1] <= self._array.timestamp_range[1]) for each in fragments]

    def __getitem__(self, box: Box) -> Any:
        # Plain indexing would count negative coordinates from the end. These ranges include their last item.
        ranges = tuple(slice(a.start + at, a.stop + at - 1) for a, at in zip(box, self._starts, strict=True))
        return self._array.query(attrs=[self._name]).multi_index[ranges][self._name].reshape(shape_of(box))


def opened(source: Any) -> Any:
    """A group, or something that can be sliced. A store is opened."""
    if isinstance(source, Group):
        return source
    if isinstance(source, Level):
        return opened(source.array)
    if isinstance(source, getattr(sys.modules.get("tiledb"), "Array", ())):
        return TileDbArray(source)
    if isinstance(source, Array) and not source._context.last_check.is_from_own_document:
        _check_shape(source)
    if hasattr(source, "shape") and hasattr(source, "dtype"):
        return as_source(source, None)
    if isinstance(group := getattr(source, "group", None), Group):  # an OME-Zarr image, plate or series
        return group
    if type(source).__module__.startswith("xarray."):
        raise TypeError("the source is one variable or a store; zarr_gpu.to_zarr writes a dataset")
    holds_arrays = isinstance(source, dict) and any(hasattr(value, "dtype") for value in source.values())
    if source is None or isinstance(source, list | tuple) or holds_arrays:
        raise TypeError(
            f"the source is an array, a view or a store (map_blocks takes a list), not {type(source).__name__}"
        )
    return open_node(getattr(source, "store_path", source))  # zarr-python's groups have one


def _check_shape(array: Array) -> None:
    """Raises if the consolidated metadata that described the array has an outdated shape."""
    if (shape := shape_now(array._context)) != array.shape:
        raise MetadataError(
            f"{array._place.name} has shape {shape}, and was opened with {array.shape}; open it by its own path"
        )


def one_array(source: Any) -> Any:
    """Something that can be sliced. An OME-Zarr image stands for its finest level."""
    found = opened(source[0] if isinstance(source, Image) else source)
    if isinstance(found, Group):
        raise TypeError(f"{found._place.name} is a group; pass one of its arrays, or the image from zarr_gpu.ome.open")
    return found


def all_arrays(source: Any, function: str) -> list[Any]:
    """From one source or a list of them."""
    if not (sources := source if isinstance(source, list | tuple) else [source]):
        raise TypeError(f"the source of {function} is an array, a view, or a list of them that is not empty")
    return [one_array(each) for each in sources]


def name_of(source: Any) -> str:
    """For a message."""
    return place.name if (place := place_of(source)) else "the source"
