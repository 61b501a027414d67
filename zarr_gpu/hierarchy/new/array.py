"""Creates an array. A call that fails changes nothing."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.hierarchy.building import Build, create_node
from zarr_gpu.hierarchy.creation import format_for, group_node
from zarr_gpu.hierarchy.new.codecs import is_auto
from zarr_gpu.hierarchy.new.document import Blueprint
from zarr_gpu.hierarchy.new.grids import as_lengths
from zarr_gpu.hierarchy.new.items import as_dtype
from zarr_gpu.hierarchy.new.sources import as_source, checked_for, dtype_of, write_source
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.stored_arrays import stored_array
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import Options

_LAYOUT_KEYWORDS = {field.name for field in fields(Blueprint)}
KEYWORDS = _LAYOUT_KEYWORDS | {"data", "compressor", "overwrite", "write_data"}


def plan_array(
    place: Place,
    options: Options,
    *,
    shape: Any = None,
    dtype: Any = None,
    compressor: Any = "auto",
    zarr_format: Format | None = None,
    **layout: Any,
) -> tuple[NodeMetadata, StoredArray]:
    """The array as it would be created. Nothing is written."""
    if unknown := layout.keys() - _LAYOUT_KEYWORDS:
        raise TypeError(f"create_array() got an unexpected keyword argument {min(unknown)!r}")
    if not is_auto(compressor):
        if not is_auto(layout.get("compressors", "auto")):
            raise ValueError("give either compressor or compressors, not both")
        layout["compressors"] = compressor
    if shape is None or dtype is None:
        raise ValueError(f"{place.name}: a new array needs shape and dtype, or data")
    chosen_format = format_for(place, zarr_format)
    with naming(place.name):
        node = Blueprint(as_lengths(shape, "shape"), as_dtype(dtype), **layout).node(chosen_format)
    stored = stored_array(place, node, options)
    stored.layout.check_writable()
    return node, stored


def create_array(
    place: Place,
    options: Options,
    *,
    shape: Any = None,
    dtype: Any = None,
    data: Any = None,
    overwrite: bool = False,
    write_data: bool = True,
    **layout: Any,
) -> StoredArray:
    source = None if data is None else as_source(data, dtype)
    if source is not None:
        shape, dtype = source.shape if shape is None else shape, dtype_of(source) if dtype is None else dtype
    node, stored = plan_array(place, options, shape=shape, dtype=dtype, **layout)
    if source is None or not write_data:
        create_node(place, node, overwrite, options.durable)
        return stored
    resolve(options.device)  # a GPU that is not there is refused now
    source, build = checked_for(source, stored, overwrite), Build(place, {"": node}, overwrite, options.durable)
    build.run(lambda: write_source(build.target(stored), source))
    return stored


def create_group_of(place: Place, options: Options, zarr_format: Format | None, arrays: Mapping[str, Any]) -> None:
    """A new group with an array for each of the values, which appears whole."""
    zarr_format, planned = format_for(place, zarr_format), []
    nodes = {"": group_node(zarr_format, None)}
    for name, data in arrays.items():
        source = as_source(data, None)
        nodes[name], stored = plan_array(
            place.child(name), options, shape=source.shape, dtype=dtype_of(source), zarr_format=zarr_format
        )
        planned.append((stored, checked_for(source, stored, False)))
    build = Build(place, nodes, False, options.durable)

    def fill() -> None:
        for stored, source in planned:
            write_source(build.target(stored), source)

    build.run(fill)
