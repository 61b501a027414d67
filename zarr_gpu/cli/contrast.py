"""Values to pixels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zarr_gpu.tables import Bytes, Values

# A few hot pixels must not darken all the others.
_PERCENTILES = (0.5, 99.5)
# Values that are held as float64 at a time, and about as many as the percentiles are taken of.
_BAND_ITEMS = 1 << 20
NAN_COLOUR = (255, 0, 255)


def can_show(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmM" or (dtype.kind == "V" and dtype.names is None and np.can_cast(dtype, np.float64))


def _as_real(values: Values) -> Values:
    with np.errstate(all="ignore"):
        if values.dtype.kind in "mM":
            return np.where(np.isnat(values), np.nan, values.astype(np.int64))
        return np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values.astype(np.float64)


def _bands(values: Values) -> Iterator[tuple[slice, Values]]:
    rows = max(1, _BAND_ITEMS // values[0].size)
    for begin in range(0, len(values), rows):
        yield slice(begin, begin + rows), _as_real(values[begin : begin + rows])


def choose_range(values: Values, fill: Values) -> tuple[float, float]:
    """The values for black and white. A fill value far from the data, such as -9999, does not count."""
    if values.dtype.kind == "b":
        return 0.0, 1.0
    if values.dtype == np.uint8 and values.shape[2] > 1:
        return 0.0, 255.0
    blank, has_blank, samples = float(_as_real(fill)), False, []
    for _, band in _bands(values):
        has_blank |= bool(np.isfinite(blank) and (band == blank).any())
        if len(data := band[np.isfinite(band) & (band != blank)]):
            samples += [data[:: -(-values.size // _BAND_ITEMS) | 1].copy(), np.array([data.min(), data.max()])]
    if not samples:
        return (blank, blank) if has_blank else (0.0, 0.0)
    sample = np.concatenate(samples)
    low, high = np.percentile(sample, _PERCENTILES, method="nearest").tolist()
    if low == high:
        low, high = float(sample.min()), float(sample.max())
    if has_blank and (low == high or low - (high - low) <= blank <= high + (high - low)):
        return min(low, blank), max(high, blank)
    return low, high


def to_pixels(values: Values, low: float, high: float) -> tuple[Bytes, int]:
    """And how many pixels are NaN. With no range at all, that one value is black if it is 0, and otherwise grey."""
    pixels: Bytes = np.empty(values.shape, np.uint8)
    unknown = np.empty(values.shape[:2], bool)
    scale = 0.5 if np.isinf(high - low) else 1.0
    for rows, band in _bands(values):
        with np.errstate(all="ignore"):
            shares = (band * scale - low * scale) / (high * scale - low * scale)
        if low == high:
            shares[band == low] = 0.5 if low else 0
        pixels[rows] = np.rint(np.nan_to_num(shares).clip(0, 1) * 255)
        unknown[rows] = np.isnan(band).any(axis=2)
    if values.shape[2] == 4:
        pixels[..., 3] = values[..., 3]
    if unknown.any():
        pixels = pixels.repeat(3 // pixels.shape[2], axis=2)
        pixels[unknown] = NAN_COLOUR
    return pixels, int(unknown.sum())
