"""Opening a dataset with xarray and taking its mean over time, beside `xarray.open_zarr` with each pipeline.

Each contender has its best choice of `chunks`. The mean is a small array, and ends on the host for both.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.results import OURS

LAYOUT = "zstd-1M"


def cases(bench: Bench) -> Iterator[Case]:
    if all(map(find_spec, ("xarray", "dask", "zarr"))):
        for variant, is_packed in {"float32": False, "packed int16": True}.items():
            yield Case("mean over time", variant, partial(_row, bench, is_packed))


def _row(bench: Bench, is_packed: bool) -> Row:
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

    def runs(opener: Any) -> dict[str, Any]:
        return {f"chunks={chunks!r}": partial(mean, opener, chunks) for chunks in (None, {}, {"time": 16}, "auto")}

    ours = runs(partial(xr.open_dataset, engine="zarr_gpu", device=bench.memory.device))
    trials = [*(Trial(OURS, setting, run) for setting, run in ours.items()), *bench.through_zarr(runs(xr.open_zarr))]
    return Row(trials, partial(np.allclose, b=expected, rtol=1e-4, atol=step), "GB/s", values.nbytes / 1e9)
