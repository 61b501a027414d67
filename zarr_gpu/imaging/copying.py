"""`copy`: an array or a whole hierarchy into another store, format or layout."""

import base64
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.copier import CopyJob
from zarr_gpu.engine.blocks.sources import Source, StoredSource, block_source
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.creation import format_for, group_node
from zarr_gpu.hierarchy.new_array import empty_like, plan_array
from zarr_gpu.hierarchy.new_layout import as_specs
from zarr_gpu.hierarchy.overlap import is_same_node, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import check_finished, without_marks
from zarr_gpu.imaging.ome import conversion
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import opened
from zarr_gpu.imaging.targets import (
    NewTarget,
    OpenTarget,
    TargetKeywords,
    as_target,
    check_apart,
    creation_options,
    device_for,
    opened_for_job,
    place_for,
    reopened,
)
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document, naming
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import Options

_XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_FOR_ONE_ARRAY = ("attributes", "dimension_names", "dtype", "fill_value", "shape")


def xarray_in_v3(attributes: Document, source: Any, keywords: Mapping[str, Any]) -> Document:
    """A v2 array's attributes for v3. They lose the names of the axes, and gain the fill value as the one to mask."""
    if _XARRAY_NAMES not in attributes:
        return attributes
    moved = dict(attributes)
    if keywords.get("dimension_names") is not None or not source.shape:
        del moved[_XARRAY_NAMES]
    fill, kind = source.fill_value, source.dtype.kind
    if fill is not None and kind in "iuf" and fill == fill and keywords["dtype"] == source.dtype:
        moved["_FillValue"] = base64.b64encode(struct.pack("<d", fill)).decode() if kind == "f" else int(fill)
    return moved


def xarray_in_v2(attributes: Document, keywords: Mapping[str, Any]) -> tuple[Document, dict[str, Any]]:
    """A v3 array's attributes and keywords for v2, where xarray masks the fill value. That is `_FillValue`, or null."""
    names, dtype, fill = keywords.get("dimension_names"), np.dtype(keywords["dtype"]), keywords.get("fill_value")
    if names is None or len(names) != len(keywords["shape"]):
        return attributes, dict(keywords)
    moved = attributes | {_XARRAY_NAMES: list(names)}
    if "_FillValue" not in moved:
        return moved, {**keywords, "fill_value": fill or None}
    masked = moved.pop("_FillValue")
    try:
        return moved, {**keywords, "fill_value": _decoded_fill(masked, dtype)}
    except (ValueError, TypeError, struct.error):
        raise MetadataError(f"_FillValue {masked!r:.80} is not valid for {dtype}") from None


def xarray_scalars(arrays: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    """Keywords for the scalars of datasets, by path. In v2 xarray wants an empty list of names even on those."""
    datasets = {path.rpartition("/")[0] for path, array in arrays.items() if array.dimension_names}
    return {
        path: {"dimension_names": ()}
        for path, a in arrays.items()
        if not a.ndim and path.rpartition("/")[0] in datasets
    }


def _decoded_fill(masked: Any, dtype: DType) -> Any:
    if dtype.kind == "c" and isinstance(masked, list):
        return complex(*(_decoded_fill(part, np.dtype(float)) for part in masked))
    if dtype.kind in "fS" and isinstance(masked, str):
        data = base64.b64decode(masked, validate=True)
        return data if dtype.kind == "S" else struct.unpack("<d", data)[0]
    return masked


def copy(
    source: Any,
    target: Any,
    *,
    path: str | None = None,
    overwrite: bool = False,
    resume: bool | str = False,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    ome_version: str | None = None,
    **layout: Unpack[TargetKeywords],
) -> Array | Group:
    """Copy an array of any size, or a group with all below it, into another store, format or layout.

    If the call fails, an old target is left as it was, or an open one is marked as unfinished.

    Parameters
    ----------
    source : array, view, Group or store
        Zarr v2, v3 or N5, or anything else that can be sliced, such as a NumPy, HDF5 or TileDB array.
    target : Array, store or Group
        An open array, or where to create the copy.
    path : str, optional
        Where to create the copy within its store or group.
    overwrite : bool
        Replaces an array or group that is there, once the copy is whole.
    resume : bool or str
        Records the progress, so that the same call continues after an interruption. A string names the job.
    progress : bool or callable
        True for a progress bar, or a function of the bytes that are done and of all bytes.
    client : distributed.Client, optional
        The dask cluster that copies the blocks.
    rank, world_size : int
        This process does only its share of the blocks, as number `rank` of `world_size` that make the same call.
    memory_bytes : int, optional
        The most that the blocks in flight take. The default is the GPU's memory budget, or 2 GiB on the CPU.
    storage_options : dict, optional
        For a target that is a URL.
    ome_version : {"0.4", "0.5", "0.6"}, optional
        Converts the OME-Zarr in a group to this version, which decides the Zarr format.
    **layout
        For a new target, as for `create_array`. What is not given is kept from the source, but the format is v3. In a
        group, a tuple of `chunks` or `shards` is for the arrays with that many axes.

    Returns
    -------
    Array or Group
        The copy, open for writing.

    Raises
    ------
    ValueError
        If the shapes differ, or the target is the source, lies within it or holds it.
    NodeExistsError
        If a new target's path is taken, and `overwrite` is not set.
    UnfinishedError
        If the source is still being written, or its job was interrupted.
    UnsupportedError
        If the target's format cannot hold one of the arrays.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> rows = zg.create_array("rows.zarr", data=np.eye(8), chunks=(1, 8))
    >>> zg.copy(rows, "columns.zarr", chunks=(8, 1)).chunks
    (8, 1)
    """
    run = Run("copy", progress, memory_bytes, resume, client, rank, world_size)
    return run_copy(run, source, target, path, overwrite, storage_options, dict(layout), ome_version)


def run_copy(
    run: Run,
    source: Any,
    target: Any,
    path: str | None,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    layout: dict[str, Any],
    ome_version: str | None = None,
) -> Array | Group:
    source, target = opened(source), as_target(target)
    if ome_version is not None:
        run = replace(run, label=f"{run.label} as OME-Zarr {ome_version}")  # a job of its own, if it is resumed
    if ome_version is not None and not isinstance(source, Group):
        raise TypeError(
            "ome_version converts a group of OME-Zarr, and the source is an array; ome.write makes an image"
        )
    if isinstance(target, Array):
        creation = {"path": path, "overwrite": overwrite, "storage_options": storage_options} | layout
        _copy_into(source, opened_for_job(target, creation, bool(run.resume)), run)
        return target
    options = creation_options(layout, source)
    place = place_for(target, path, storage_options)
    zarr_format = format_for(place, conversion.format_for_version(ome_version, layout.pop("zarr_format", None)))
    writing = replace(options, durable=options.durable or bool(run.resume))
    new = NewTarget(place, {}, overwrite, writing.durable)
    if isinstance(source, Group):
        _copy_group(source, new, zarr_format, writing, layout, run, ome_version)
    else:
        _copy_array(source, new, zarr_format, writing, layout, run)
    return reopened(place, options)


def _copy_into(source: Any, context: ArrayContext, run: Run) -> None:
    place = Place(context.store, context.path)
    if isinstance(source, Group):
        raise TypeError(f"a group cannot be copied into the array {place.name}")
    if (origin := place_of(source)) and is_same_node(origin, place):
        raise ValueError(f"the target {place.name} is its own source")
    values = block_source(source)
    job = _job(values, context, False, run, device_for([source], None, context.options.device))
    moves_items = isinstance(values, StoredSource) and not values.is_whole
    run.start([job], OpenTarget(context, "a view that moves items" if moves_items else None), [source])


def _copy_array(
    source: Any, new: NewTarget, zarr_format: Format, options: Options, layout: dict[str, Any], run: Run
) -> None:
    check_apart([place_of(source)], new.place)
    node, stored = _planned(source, new.place, zarr_format, options, layout)
    run.start([_job(block_source(source), stored, True, run, options.device)], replace(new, nodes={"": node}), [source])


def _copy_group(
    source: Group,
    new: NewTarget,
    zarr_format: Format,
    options: Options,
    layout: dict[str, Any],
    run: Run,
    ome_version: str | None,
) -> None:
    if given := [name for name in _FOR_ONE_ARRAY if name in layout]:
        raise TypeError(f"{given[0]} is for the copy of one array, and {source._place.name} is a group")
    check_apart([source._place], place := new.place)
    (_, root), *members = source._all_below(copy=place).items()
    check_apart([member._place for _, member in members if _is_link(member._place)], place)
    check_finished([source, *(member for _, member in members if isinstance(member, Group))])
    _check_ranks(layout, {member.ndim for _, member in members if isinstance(member, Array)}, source)
    arrays = {path: member for path, member in members if isinstance(member, Array)}
    if inner := next((path for path, _ in members if not arrays.keys().isdisjoint(_paths_above(path))), None):
        raise UnsupportedError(f"{source._place.child(inner).name} lies within an array, which a copy cannot hold")
    groups: dict[str, Document] = {above: {} for path, _ in members for above in _paths_above(path)}
    groups |= {
        path: without_marks(node.metadata.attributes) for path, node in [("", root), *members] if path not in arrays
    }
    groups, special = conversion.convert(source._place, groups, arrays, (source.zarr_format, zarr_format), ome_version)
    special |= xarray_scalars(arrays) if (source.zarr_format, zarr_format) == (3, 2) else {}
    nodes = {path: group_node(zarr_format, attributes) for path, attributes in groups.items()}
    jobs = []
    for path, array in arrays.items():
        keywords = special.get(path, {}) | _for_rank(layout, array)
        nodes[path], stored = _planned(array, place.child(path), zarr_format, options, keywords)
        jobs.append(_job(block_source(array), stored, True, run, options.device))
    run.start(jobs, replace(new, nodes=nodes, is_consolidated=source._catalog is not None), list(arrays.values()))


def _paths_above(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(len(names))]


def _is_link(place: Place) -> bool:
    return os.path.islink(place.name)


def _ranks(layout: Mapping[str, Any]) -> dict[str, int]:
    """Of those keywords that have an entry for each axis."""
    grids = {name: layout.get(name) for name in ("chunks", "shards")}
    return {name: len(grid) for name, grid in grids.items() if isinstance(grid, Sequence) and not isinstance(grid, str)}


def _check_ranks(layout: Mapping[str, Any], present: set[int], source: Group) -> None:
    for name, rank in _ranks(layout).items():
        if rank not in present:
            raise ValueError(f"{name} has {rank} entries, and no array in {source._place.name} has that many axes")


def _for_rank(layout: dict[str, Any], member: Array) -> dict[str, Any]:
    fits = member.ndim > 0 and all(rank == member.ndim for rank in _ranks(layout).values())
    return {name: value for name, value in layout.items() if fits or name not in ("chunks", "shards")}


def _planned(
    source: Any, place: Place, zarr_format: Format, options: Options, layout: dict[str, Any]
) -> tuple[NodeMetadata, ArrayContext]:
    keywords = empty_like(source, layout | {"zarr_format": zarr_format})
    if hasattr(source, "metadata") and hasattr(source, "attrs"):
        attributes = without_marks(source.metadata.attributes)
        if (source.metadata.zarr_format, zarr_format) == (2, 3):
            _check_has_v3_type(source, place)
            attributes = xarray_in_v3(attributes, source, keywords)
        elif (source.metadata.zarr_format, zarr_format) == (3, 2) and "fill_value" not in layout:
            with naming(place.name):
                attributes, keywords = xarray_in_v2(attributes, keywords)
        keywords.setdefault("attributes", attributes)
    return plan_array(place, options, **keywords)


def _check_has_v3_type(source: Any, place: Place) -> None:
    holds_bytes = any(spec.name.endswith("vlen-bytes") for spec in as_specs(source.filters, "filters"))
    if source.dtype == "O" and not holds_bytes:
        raise UnsupportedError(f"{place.name}: Zarr v3 has no type for the source's objects; pass zarr_format=2")


def _job(source: Source, context: ArrayContext, is_new: bool, run: Run, device: str) -> CopyJob:
    if source.shape != context.metadata.shape:
        raise ValueError(f"{context.name} has shape {context.metadata.shape}, and the source has {source.shape}")
    return CopyJob(source, context, is_new, device, run.room_bytes(device))
