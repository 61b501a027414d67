"""Datasets for the xarray tests, and their comparison with what xarray's own engine gives."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from tests.values import assert_same

# zarr-python's remarks on what the v3 specification lacks, and xarray's on attributes that the tests choose.
QUIET = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning",
    "ignore::zarr.errors.UnstableSpecificationWarning",
    "ignore::xarray.SerializationWarning",
)
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


def weather(start="2000-01-01", days=6, seed=0):
    rng = np.random.default_rng(seed)
    time = pd.date_range(start, periods=days)
    temperature = np.round(rng.uniform(250, 310, (days, 5, 7)), 2)
    temperature[rng.random(temperature.shape) < 0.2] = np.nan
    grid = ("time", "lat", "lon")
    dataset = xr.Dataset(
        {
            "temperature": (grid, temperature, {"units": "K"}),
            "rain": (grid, rng.random((days, 5, 7), np.float32)),
            "count": ("time", rng.integers(0, 100, days, np.int32)),
            "land": (("lat", "lon"), np.arange(35).reshape(5, 7) % 3 == 0),
            "station": ("time", np.array([f"s{day % 7}" for day in range(days)])),
            "note": ("time", np.array(["é" * day for day in range(days)], object)),
            "issued": ("time", time + pd.Timedelta(hours=6)),
            "lead": ("time", pd.to_timedelta(np.arange(days), "h")),
            "crs": ((), 4326),
        },
        {
            "time": time,
            "lat": np.linspace(-60, 60, 5),
            "lon": np.arange(7.0),
            "area": (("lat", "lon"), np.ones((5, 7))),
        },
        {"title": "weather", "levels": [1, 2]},
    )
    dataset.temperature.encoding = PACKED | {"chunks": (4, 2, 4)}
    dataset.rain.encoding = {"_FillValue": np.float32(1e20), "chunks": (4, 3, 3)}
    return dataset


def ours(store, **keywords):
    return xr.open_dataset(store, engine="zarr_gpu", **keywords)


def theirs(store, **keywords):
    return xr.open_dataset(store, engine="zarr", **{"consolidated": False} | keywords)


def assert_as_expected(found, expected, device):
    """The same dataset, bit for bit. Only the numbers of data variables are on the device."""
    found, expected = found.compute(), expected.compute()
    for name, variable in expected.variables.items():
        where = device if name in expected.data_vars else "cpu"
        assert found.variables[name].dtype == variable.dtype, name
        assert_same(found.variables[name].data, variable.data, where)
    xr.testing.assert_identical(found.as_numpy(), expected)


def plain_encoding(variable):
    """Codecs as their documents, and other values as text, so that NaN equals NaN."""

    def plain(value):
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if hasattr(value, "get_config"):
            return plain(value.get_config())
        if hasattr(value, "to_dict"):
            return plain({"configuration": {}} | value.to_dict())
        if isinstance(value, dict):  # zarr-python leaves a default out of the document that its object then has
            return {key: plain(item) for key, item in value.items() if item not in (False, None)}
        return value.str if isinstance(value, np.dtype) and value.kind != "T" else repr(value)

    return plain(variable.encoding)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
