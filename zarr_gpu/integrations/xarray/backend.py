"""`xarray.open_dataset(store, engine="zarr_gpu")`. xarray loads this file whichever engine is asked for."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from zarr_gpu.api.opening import open_group
from zarr_gpu.errors import NodeNotFoundError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.place import normal_path
from zarr_gpu.integrations.xarray.datasets import dataset_of
from zarr_gpu.stores.resolve import open_store

_DECODERS = ("mask_and_scale", "decode_times", "concat_characters", "decode_coords", "use_cftime", "decode_timedelta")
_OPTIONS = ("device", "decode", "missing", "zarr_format")
_OTHERS = ("drop_variables", "group", "consolidated", "storage_options", "use_zarr_fill_value_as_mask")


class ZarrGpuBackend(BackendEntrypoint):
    """It is never guessed, so that installing this library changes nothing for those who name no engine."""

    description = "Open Zarr v2 and v3 with data variables in GPU memory"
    supports_groups = True
    open_dataset_parameters = ("filename_or_obj", *_DECODERS, *_OPTIONS, *_OTHERS)

    def open_dataset(self, filename_or_obj: Any, **keywords: Any) -> xr.Dataset:
        group, read = _open(filename_or_obj, **keywords)
        return read(group)

    def open_groups_as_dict(self, filename_or_obj: Any, **keywords: Any) -> dict[str, xr.Dataset]:
        """As with xarray's own engine, paths are absolute unless `group` is given."""
        top, read = _open(filename_or_obj, **keywords)
        below = {path: member for path, member in top.members(None) if isinstance(member, Group)}
        own, prefix = (".", "") if keywords.get("group") else ("/", "/")
        return {own: read(top)} | {prefix + path: read(group) for path, group in below.items()}

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))


def _open(
    source: Any,
    group: str | None = None,
    consolidated: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_zarr_fill_value_as_mask: bool | None = None,
    **keywords: Any,
) -> tuple[Group, Callable[[Group], xr.Dataset]]:
    if unknown := keywords.keys() - {*_DECODERS, *_OPTIONS, "drop_variables"}:
        raise TypeError(f'the engine "zarr_gpu" got an unexpected keyword argument {min(unknown)!r}')
    options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
    if not isinstance(dropped := keywords.get("drop_variables"), str | None):
        keywords["drop_variables"] = set(dropped)  # an iterator would serve only the first group
    store = open_store(source, storage_options=storage_options)
    found = _find(partial(open_group, store, use_consolidated=consolidated, **options), normal_path(group or ""))
    return found, partial(dataset_of, fill_value_masks=use_zarr_fill_value_as_mask, **keywords)


def _find(open_at: Callable[..., Group], path: str) -> Group:
    """xarray keeps consolidated metadata at the root, also for a dataset in a group below."""
    if path:
        with suppress(NodeNotFoundError):
            return open_at().get_group(path)
    return open_at(path=path)
