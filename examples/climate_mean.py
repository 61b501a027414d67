"""Averages packed temperatures over time with xarray, on the GPU if there is one, and appends a month.

python examples/climate_mean.py
"""

import tempfile

import numpy as np
import pandas as pd
import xarray as xr

import zarr_gpu as zg

PACKING = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768, "chunks": (8, 45, 90)}


def month(start):
    """Stands in for a model's output."""
    time, lat = pd.date_range(start, periods=pd.Timestamp(start).days_in_month), np.linspace(-88, 88, 45)
    noise = np.random.default_rng(0).normal(0, 2, (len(time), 45, 90))
    kelvin = 250 + 50 * np.cos(np.radians(lat))[:, None] + noise
    return xr.Dataset(
        {"t2m": (("time", "lat", "lon"), kelvin)}, {"time": time, "lat": lat, "lon": np.arange(0, 360, 4)}
    )


def main():
    with tempfile.TemporaryDirectory() as store:
        zg.to_zarr(month("2024-01-01"), store, encoding={"t2m": PACKING})
        zg.to_zarr(month("2024-02-01"), store, append_dim="time")

        dataset = xr.open_dataset(store, engine="zarr_gpu", chunks={"time": 16})
        mean = dataset.t2m.mean("time").compute()
        equator = mean.sel(lat=0).to_numpy().mean()
        print(f"{dataset.sizes['time']} days as {type(mean.data).__module__} arrays: {equator:.0f} K at the equator")


if __name__ == "__main__":
    main()
