"""Opening a dataset with xarray and taking its mean over time, beside `xarray.open_zarr`.

Each contender has its best choice of `chunks`. The mean is a small array, and ends on the host for both.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.harness import OURS, Row, Trial, comparison

LAYOUT = "zstd-1M"
PEER = "xarray.open_zarr"


def report(bench: Bench) -> Iterator[str]:
    if not all(map(find_spec, ("xarray", "dask", "zarr"))):
        return iter(["Needs xarray, dask and zarr-python."])
    names = {"time mean, float32": False, "time mean, packed int16": True}
    rows = (_row(bench, name, is_packed) for name, is_packed in names.items() if bench.wants(name))
    return comparison(rows, [PEER], bench.size)


def _row(bench: Bench, name: str, is_packed: bool) -> Row:
    import xarray as xr

    values, store = bench.values(LAYOUT), bench.folder / f"climate-{'packed' if is_packed else 'float'}"
    encoding: dict[str, Any] = {"chunks": bench.size.layouts[LAYOUT].chunks}
    low, high = float(values.min()), float(values.max())
    step = (high - low) / 65000
    if is_packed:
        encoding |= {"dtype": "int16", "scale_factor": step, "add_offset": (low + high) / 2, "_FillValue": -32768}
    dataset = xr.Dataset({"field": (("time", "y", "x"), values)})
    dataset.to_zarr(store, encoding={"field": encoding}, consolidated=False)
    expected = values.mean(axis=0, dtype=np.float64)

    def mean(opener: Any, chunks: Any) -> np.ndarray:
        return opener(store, chunks=chunks, consolidated=False).field.mean("time").to_numpy()

    openers = {OURS: partial(xr.open_dataset, engine="zarr_gpu", device=bench.memory.device), PEER: xr.open_zarr}
    trials = [
        Trial(library, f"chunks={chunks!r}", partial(mean, opener, chunks))
        for library, opener in openers.items()
        for chunks in (None, {}, {"time": 16}, "auto")
    ]
    return Row(name, "GB/s", values.nbytes / 1e9, trials, partial(np.allclose, b=expected, rtol=1e-4, atol=step))
