"""The engine of `xarray.open_dataset(store, engine="zarr_gpu")`. It imports the library only when it is used."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

#: The keywords that say how a node is opened, and then all that the engine takes.
OPTIONS = ("device", "decode", "missing", "zarr_format")
KEYWORDS = (
    *("mask_and_scale", "decode_times", "concat_characters", "decode_coords", "use_cftime", "decode_timedelta"),
    *("drop_variables", "group", "consolidated", "storage_options", "use_zarr_fill_value_as_mask"),
    *OPTIONS,
)


class ZarrGpuBackend(BackendEntrypoint):
    """Opens Zarr for xarray. It is never guessed, so nothing changes for a program that names no engine."""

    description = "Open Zarr v2 and v3 with data variables in GPU memory"
    supports_groups = True
    open_dataset_parameters = ("filename_or_obj", *KEYWORDS)

    def open_dataset(self, filename_or_obj: Any, **keywords: Any) -> xr.Dataset:
        return _datasets().open_dataset(filename_or_obj, **keywords)

    def open_groups_as_dict(self, filename_or_obj: Any, **keywords: Any) -> dict[str, xr.Dataset]:
        return _datasets().open_groups(filename_or_obj, **keywords)

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))


def _datasets() -> ModuleType:
    return import_module("zarr_gpu").importing.imported("zarr_gpu.integrations.xarray.datasets")
