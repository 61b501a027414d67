"""`to_zarr`: checks its arguments, and chooses between creating, updating and appending."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Unpack

import xarray as xr

from zarr_gpu.api.creating import WRITABLE, place_in, refuse_unknown
from zarr_gpu.errors import NodeExistsError, NodeNotFoundError, UnfinishedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.creation import format_for
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.place import Place, normal_path
from zarr_gpu.hierarchy.unfinished import MARK_PREFIX, check_finished, is_brief, marks_in
from zarr_gpu.integrations.dask import delayed_call
from zarr_gpu.integrations.dask_compat import is_constant
from zarr_gpu.integrations.xarray.appending import append, open_for_writing, open_settled
from zarr_gpu.integrations.xarray.changes import Change, check_no_replacement_waits
from zarr_gpu.integrations.xarray.compat import DATAARRAY_NAME, DATAARRAY_VARIABLE
from zarr_gpu.integrations.xarray.creating import Source, new_group
from zarr_gpu.integrations.xarray.updating import Region, plan_region, plan_variables
from zarr_gpu.metadata.model import Format
from zarr_gpu.options import OptionKeywords, Options


def to_zarr(
    dataset: xr.Dataset | xr.DataArray | xr.DataTree,
    store: Any,
    mode: str | None = None,
    *,
    group: str | None = None,
    append_dim: str | None = None,
    region: Region | None = None,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    compute: bool = True,
    zarr_format: Format | None = None,
    consolidated: bool | None = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> Any:
    """Write an xarray object from NumPy, CuPy or dask arrays, in the layout of xarray's own `to_zarr`.

    Values that their encoding cannot hold are refused. A call that fails leaves the old dataset, or if it was changing
    several stored variables, one that is marked as unfinished until the call is repeated.

    Parameters
    ----------
    dataset : xarray.Dataset, DataArray or DataTree
        What to write. Each node of a tree becomes a group. Its variables may read from the dataset that they replace.
    store : path, URL, mapping or store
        As for `open_array`.
    mode : str, optional
        `"w-"` creates a dataset, and `"w"` replaces one. `"a"` adds variables to a dataset and gives new values to
        those that it has; it creates one if there is none. `"r+"` only gives new values. By default it is `"w-"`, with
        `append_dim` `"a"`, and with `region` `"r+"`.
    group : str, optional
        The dataset's path in the store.
    append_dim : str, optional
        Append to the stored dataset along this dimension.
    region : mapping or "auto", optional
        Write part of the stored variables. It maps dimensions to slices, or to `"auto"` to find the place by the
        coordinate's labels. `"auto"` alone does that for every dimension.
    encoding : mapping, optional
        For each new variable, as in xarray: `chunks`, `shards`, `compressors`, `dtype`, `scale_factor`, `units` and so
        on. For a tree, such a mapping for each node's path. Stored variables keep their encoding.
    compute : bool
        If False, return a dask object that writes when it is computed. New variables that replace nothing are created
        at once, and are unfinished until that object has been computed or regions have covered them.
    zarr_format : {2, 3}, optional
        By default that of the stored dataset or the group above, and else 3.
    consolidated : bool, optional
        Whether a new dataset gets consolidated metadata at the store's root. An existing copy is always kept current.
    storage_options : mapping, optional
        For a store that is given as a URL.
    **options
        `device`, `encode`, `durable` and the other options, as for `open_array`.

    Returns
    -------
    Group or dask.delayed.Delayed
        The group, open for writing, or with `compute=False` the dask object.

    Raises
    ------
    NodeExistsError
        If the mode is `"w-"` and a node is there.
    NodeNotFoundError
        If `append_dim`, `region` or mode `"r+"` is given and no group is there.
    ValueError
        If values do not fit their encoding, or dimensions and coordinates do not match the stored ones.
    KeyError
        If a label of an automatic region is not stored.
    UnfinishedError
        If `dataset` reads from an unfinished array, or the stored one waits for a delayed replacement.

    Examples
    --------
    >>> import xarray as xr
    >>> import zarr_gpu as zg
    >>> ds = xr.Dataset({"t": ("day", [280.0, 281.0, 282.0])}, {"day": [1, 2, 3]})
    >>> group = zg.to_zarr(ds, "t.zarr")
    >>> group = zg.to_zarr(ds.isel(day=[1]) + 10, "t.zarr", region="auto")
    >>> group = zg.to_zarr((ds.t > 280).rename("warm"), "t.zarr", mode="a")
    >>> xr.open_dataset("t.zarr", engine="zarr_gpu").t.to_numpy()
    array([280., 291., 282.])
    """
    sources = _sources_of(dataset, encoding or {})
    _check_mode(mode, append_dim, region, bool(encoding), len(sources) > 1)
    chosen = take_options(keywords := dict(options), WRITABLE)
    refuse_unknown(keywords, "to_zarr")
    place = place_in(store, group, True, storage_options)
    consolidates = consolidated is not False and getattr(store, "supports_consolidated_metadata", True)
    in_dask = [
        each.data
        for source in sources.values()
        for each in source.dataset.variables.values()
        if each.chunks is not None
    ]
    check_finished(in_dask)
    for source in sources.values():
        # The writer of a region may take its coordinates and attributes from the template that it fills.
        if region is None or source.dataset.encoding.get("source") not in (place.name, place.store.name):
            _check_has_no_mark(source.dataset, allows_brief=region is not None)
    creates = mode in (None, "w-", "w") and append_dim is None and region is None
    check_no_replacement_waits(place.ancestors()[-1:] if creates else map(place.child, sources))

    def plan_addition() -> Change:
        try:
            groups = _stored_groups(place, sources, zarr_format, chosen)
        except NodeNotFoundError:
            return _plan_dataset(place, sources, zarr_format, chosen, False, consolidates)
        return plan_variables(groups, sources)

    def write(change: Change) -> Any:
        if not compute:
            return change.delayed(bool(in_dask) and all(map(is_constant, in_dask)))
        change.run()
        return open_for_writing(place, change.zarr_format, chosen)

    try:
        if append_dim is not None:
            appending = partial(append, sources[""].dataset, open_for_writing(place, zarr_format, chosen), append_dim)
            return appending() if compute else delayed_call(appending)
        if region is not None:
            return write(plan_region(_stored_groups(place, sources, zarr_format, chosen), sources, region))
        if mode == "r+":
            return write(plan_variables(_stored_groups(place, sources, zarr_format, chosen), sources, may_add=False))
        if mode != "a":
            return write(_plan_dataset(place, sources, zarr_format, chosen, mode == "w", consolidates))
        with suppress(NodeExistsError):  # another writer was quicker to create the group, or a coordinate
            return write(plan_addition())
        return write(plan_addition())
    except NodeExistsError as error:
        advice = 'mode="w" replaces it, and mode="a", append_dim and region change it'
        raise NodeExistsError(str(error).replace("overwrite=True replaces it", advice)) from None
    except (TypeError, ValueError) as error:
        error.add_note(f"while writing a dataset to {place.name}")
        raise


def _sources_of(dataset: Any, encoding: Mapping[str, Any]) -> dict[str, Source]:
    """Return what is to be written to each group, by its path from the top one. A group precedes those below it."""
    if isinstance(dataset, xr.Dataset):
        return {"": Source(dataset, encoding)}
    if isinstance(dataset, xr.DataArray):  # under the names by which `xarray.open_dataarray` restores it
        is_taken = dataset.name in dataset.coords or dataset.name in dataset.dims
        named = dataset.to_dataset(name=DATAARRAY_VARIABLE if dataset.name is None or is_taken else dataset.name)
        return {"": Source(named.assign_attrs({DATAARRAY_NAME: dataset.name} if is_taken else {}), encoding)}
    if not isinstance(dataset, xr.DataTree):
        raise TypeError(f"to_zarr takes an xarray.Dataset, DataArray or DataTree, not {type(dataset).__name__}")
    if unknown := encoding.keys() - set(dataset.groups):
        raise ValueError(f"encoding names {min(unknown)!r}, which is not the path of a node of the tree")
    sources = {}
    for path, node in dataset.subtree_with_keys:
        if node is not dataset and normal_path(path) != path:
            raise ValueError(f"{path!r} cannot name a group")
        own = Source(node.to_dataset(inherit=node is dataset), encoding.get(node.path, {}))
        sources["" if node is dataset else path] = own
    return sources


def _check_mode(
    mode: str | None, append_dim: str | None, region: Region | None, has_encoding: bool, is_tree: bool
) -> None:
    if append_dim is not None and region is not None:
        raise ValueError("give either append_dim or region, not both")
    if append_dim is not None and is_tree:
        raise ValueError("append_dim is for one group; append each node's dataset with group=")
    if region is not None and mode not in (None, "r+", "a"):
        raise ValueError(f'mode {mode!r} writes no region; leave it out, or give "r+" or "a"')
    if region is None and mode not in ((None, "w-", "w", "a", "r+") if append_dim is None else (None, "a", "a-")):
        raise ValueError(f'mode must be "w-", "w", "a" or "r+", and with append_dim "a", not {mode!r}')
    if has_encoding and not (append_dim is None and region is None):
        raise ValueError("an append or a region keeps the stored encoding, and takes no other")


def _check_has_no_mark(dataset: xr.Dataset, allows_brief: bool) -> None:
    """Refuse a dataset that another engine has opened from an unfinished one, and so shows the mark.

    The writer of a region may have opened it just while another region was put in place, which left a brief mark.
    """
    attributes = {"the dataset": dataset.attrs} | {name: each.attrs for name, each in dataset.variables.items()}
    for name, keys in attributes.items():
        marks = marks_in({str(key): value for key, value in keys.items()})
        if marks and not (allows_brief and all(map(is_brief, marks.values()))):
            raise UnfinishedError(f'{name} was opened from an unfinished job: it has an attribute "{MARK_PREFIX}..."')


def _plan_dataset(
    place: Place,
    sources: Mapping[str, Source],
    zarr_format: Format | None,
    options: Options,
    overwrite: bool,
    consolidates: bool,
) -> Change:
    zarr_format = format_for(place, zarr_format)
    node = new_group(place, sources, zarr_format, options)
    return Change(place, zarr_format, options.durable, overwrite, consolidates, [node])


def _stored_groups(
    place: Place, sources: Mapping[str, Source], zarr_format: Format | None, options: Options
) -> dict[str, Group]:
    """Open the top group, which must exist, and those of the others that do."""
    groups = {"": open_settled(place, zarr_format, options)}
    for path in filter(None, sources):
        with suppress(NodeNotFoundError):
            groups[path] = open_settled(place.child(path), groups[""].zarr_format, options)
    return groups
