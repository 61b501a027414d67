"""Plans the groups and arrays of new datasets and variables, in the layout of xarray's own writer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.new_array import plan_array
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.place import Place, join, normal_path
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY
from zarr_gpu.integrations.dask_compat import layer_names
from zarr_gpu.integrations.xarray.changes import NewNode, Write
from zarr_gpu.integrations.xarray.compat import FillValueCoder, encode_dataset_coordinates, was_chunked_by_opening
from zarr_gpu.integrations.xarray.decoding import DIMENSIONS_KEY
from zarr_gpu.integrations.xarray.encoding import PACKING_KEYS, encoded, with_fixed_meaning
from zarr_gpu.metadata.model import Format
from zarr_gpu.options import Options

_LAYOUT_KEYS = ("chunks", "shards", "compressors", "filters", "serializer", "chunk_key_encoding", "fill_value")
_OTHER_KEYS = ("dtype", "units", "calendar", "coordinates", "write_empty_chunks", "preferred_chunks")


class Source(NamedTuple):
    """The dataset to be written to one group, and the user's encoding for its variables."""

    dataset: xr.Dataset
    encoding: Mapping[str, Mapping[str, Any]]

    def contents(self) -> tuple[dict[str, xr.Variable], dict[str, Any]]:
        """Return the variables and the attributes, which between them name the coordinates as CF does."""
        variables, attributes = encode_dataset_coordinates(self.dataset)
        for name in variables:
            if not (isinstance(name, str) and name and "/" not in name and normal_path(name) == name):
                raise ValueError(f"{name!r} cannot name an array in a group")
        for name, chosen in self.encoding.items():
            if name not in variables:
                raise ValueError(f"encoding names {name!r}, which is not in the dataset")
            if unknown := chosen.keys() - {*_LAYOUT_KEYS, *PACKING_KEYS, *_OTHER_KEYS}:
                raise ValueError(f"the encoding of {name} has the unknown key {min(unknown)!r}")
            variables[name].encoding = dict(chosen)
        # xarray's own engine shows the key of an unfinished append.
        return variables, {name: value for name, value in attributes.items() if name != APPENDING_KEY}


def new_group(place: Place, sources: Mapping[str, Source], zarr_format: Format, options: Options) -> NewNode:
    """Plan a group and those below it. `sources` has their datasets by their paths from it."""
    nodes, writes = {}, []
    for path, source in sources.items():
        variables, attributes = source.contents()
        nodes[path] = group_node(zarr_format, attributes)
        for name, variable in variables.items():
            array = new_array(place.child(join(path, name)), variable, zarr_format, options)
            nodes[join(path, name)] = array.nodes[""]
            writes += array.writes
    return NewNode(place, nodes, writes)


def new_array(place: Place, variable: xr.Variable, zarr_format: Format, options: Options) -> NewNode:
    """Plan the array of a variable, and encode its values."""
    values = encoded(place.path.rpartition("/")[2], variable, may_round=True)
    layout = _layout(values, zarr_format)
    node, context = plan_array(place, take_options(layout, options), zarr_format=zarr_format, **layout)
    return NewNode(place, {"": node}, [Write(with_fixed_meaning(context), (), values)])


def _layout(variable: xr.Variable, zarr_format: Format) -> dict[str, Any]:
    """Return the keywords of `create_array`. An encoding may have come from an array of another format or rank."""
    layout = {key: variable.encoding[key] for key in (*_LAYOUT_KEYS, "write_empty_chunks") if key in variable.encoding}
    grids = [layout.get("chunks"), layout.get("shards")]
    if any(isinstance(grid, tuple | list) and len(grid) != variable.ndim for grid in grids):
        layout = {key: value for key, value in layout.items() if key not in ("chunks", "shards", "filters")}
    blocks = tuple(max(*lengths, 1) for lengths in variable.chunks or ())
    if layout.get("chunks") is None:
        layout["chunks"] = blocks or "auto"
    elif _was_rechunked(variable, blocks):
        inner = layout["chunks"]
        keeps_chunks = zarr_format == 3 and layout.get("shards") and all(type(length) is int for length in inner)
        keeps_chunks = keeps_chunks and not any(block % length for block, length in zip(blocks, inner, strict=True))
        layout |= {"shards": blocks} if keeps_chunks else {"chunks": blocks, "shards": None}
    attributes = dict(variable.attrs)
    missing = attributes.pop("_FillValue", None)
    if zarr_format == 2:
        layout |= {"fill_value": missing, "shards": None, "serializer": None}
    else:
        if missing is not None:
            attributes["_FillValue"] = FillValueCoder.encode(missing, variable.dtype)
        if layout.get("fill_value") is None and variable.dtype.kind == "f":
            layout["fill_value"] = np.nan
    if zarr_format == 2 and not variable.dims:
        attributes[DIMENSIONS_KEY] = []
    dtype = str if (variable.dtype.metadata or {}).get("element_type") is str else variable.dtype
    described = {"shape": variable.shape, "dtype": dtype, "dimension_names": variable.dims, "attributes": attributes}
    return layout | described


def _was_rechunked(variable: xr.Variable, blocks: tuple[int, ...]) -> bool:
    """Return whether `chunk` has given an opened variable other blocks than the chunks in its encoding.

    Opening notes those chunks twice. If the two differ, the user has chosen the encoding's, which then hold.
    """
    encoding, preferred = variable.encoding, variable.encoding.get("preferred_chunks")
    if not (blocks and preferred and isinstance(encoding["chunks"], tuple)):
        return False
    if tuple(preferred.values()) not in (encoding["chunks"], encoding.get("shards")):
        return False
    if was_chunked_by_opening(layer_names(variable.data)):
        return False
    old = zip(preferred.values(), variable.shape, strict=True)
    return blocks != tuple(min(int(np.max(lengths)), max(size, 1)) for lengths, size in old)
