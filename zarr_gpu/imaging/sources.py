"""What a user may pass as the values of a job."""

from typing import Any

from zarr_gpu.api.opening import open as open_node
from zarr_gpu.array import Array
from zarr_gpu.engine.coherence import shape_now
from zarr_gpu.errors import MetadataError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.new_array import as_source
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.imaging.ome.reading import Image, Level


def opened(source: Any) -> Any:
    """A group, or something that can be sliced. A store is opened."""
    if isinstance(source, Group):
        return source
    if isinstance(source, Level):
        return opened(source.array)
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
