"""Save a plane of an array as a PNG picture.

By default the last two axes at the middle of the others, in colour if the last axis has three channels. NaN is magenta.
"""

import argparse
import math
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import deflate
import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_store, finite_number, selection, whole_number
from zarr_gpu.cli.output import DONE, counted
from zarr_gpu.cli.survey import one_array
from zarr_gpu.engine.inventory import all_objects
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.imaging.progress import Report
from zarr_gpu.plan.selection import Line, numpy_index
from zarr_gpu.tables import Bytes, Table, Values, run_starts

# A float64 plane of this side takes 512 MiB.
MAX_SIDE = 8192
# A long, thin plane keeps this many pixels across.
_THINNEST = 32
# Each pixel may lie in a chunk of its own, so the plane is planned and read in bands of this many.
_BAND_CHUNKS = 4096
# The listing that may spare most of those reads is given up once it has cost a good part of them.
_READS_PER_LISTED = 8
# A few hot pixels must not darken all the others.
_PERCENTILES = (0.5, 99.5)
# Values that are held as float64 at a time, and about as many as the percentiles are taken of.
_BAND_ITEMS = 1 << 20
NAN_COLOUR = (255, 0, 255)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by channels: grey, RGB, RGBA


@dataclass(frozen=True)
class Plane:
    """The selection that is shown, and which of the array's axes are the picture's rows, columns and colours."""

    key: tuple[int | range, ...]  # one per axis of the array
    rows: int
    columns: int
    channels: int | None  # the axis of colours

    def __str__(self) -> str:
        return ",".join(_index_text(_as_index(item)) for item in self.key)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("picture", type=Path, metavar="PICTURE.png")
    text = "as between NumPy's brackets: 10,:,100:200; write --slice=-1 where it starts with a minus"
    parser.add_argument("--slice", type=selection, metavar="SELECTION", help=text)
    parser.add_argument("--field", help="of an array of records")
    text = "the values for black and white (default: percentiles 0.5 and 99.5)"
    parser.add_argument("--range", type=finite_number, nargs=2, metavar=("LOW", "HIGH"), help=text)
    text = f"larger planes are sampled down to this side (default: %(default)s; at most {MAX_SIDE})"
    parser.add_argument("--size", type=whole_number, default=1024, metavar="PIXELS", help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    array = one_array(arguments)
    fill = _fill_of(array, arguments.field)
    plane = choose_plane(array, arguments.slice, fill.dtype, arguments.size)
    with output.progress("preview") as advance:
        values = read_plane(array, plane, arguments.field, advance)
    low, high = arguments.range or choose_range(values, fill)
    pixels, nan_pixels = to_pixels(values, low, high)
    data = encode_png(pixels)
    with arguments.picture.open("wb" if arguments.overwrite else "xb") as file:
        file.write(data)
    document = {
        "picture": str(arguments.picture),
        "array": array._opened.name,
        "selection": str(plane),
        "width": pixels.shape[1],
        "height": pixels.shape[0],
        "colour": plane.channels is not None,
        "range": [low, high],
        "nan_pixels": nan_pixels,
    }
    output.show(arguments.json, document, _lines(document))
    return DONE


def _check(arguments: argparse.Namespace) -> None:
    """Check the arguments before a read that may be long."""
    picture = arguments.picture
    if picture.suffix.lower() != ".png":
        arguments.parser.error("the picture's name must end in .png")
    if not 1 <= arguments.size <= MAX_SIDE:
        arguments.parser.error(f"--size must be 1 to {MAX_SIDE}")
    if os.path.lexists(picture) and not arguments.overwrite:
        raise FileExistsError(f"{picture} exists; --overwrite replaces it")
    if not picture.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {picture.parent}")


def _fill_of(array: Array, field: str | None) -> Values:
    """Return the fill value of what is shown. Raise if that cannot be shown."""
    name, fields, fill = array._opened.name, array.dtype.names or (), array.metadata.fill
    if field is not None and not fields:
        raise ValueError(f"{name} holds {array.dtype}, which has no fields")
    if fields and field not in fields:
        raise ValueError(f"{name} holds records; choose with --field one of {', '.join(fields)}")
    fill = fill if field is None else fill[field]
    if fill.ndim or not can_show(fill.dtype):
        raise ValueError(f"{name}: {array.dtype if field is None else array.dtype[field]} cannot be shown as a picture")
    return fill


def _lines(document: dict[str, Any]) -> Iterator[str]:
    low, high = document["range"]
    size = f"{document['width']} x {document['height']}"
    yield f"{document['picture']}: {size} pixels of {document['array']}[{document['selection']}]"
    nan = f"; magenta is NaN, in {counted(document['nan_pixels'], 'pixel')}" if document["nan_pixels"] else ""
    yield (f"every finite value is {low:g}" if low == high else f"black is {low:g} and white is {high:g}") + nan


def _as_index(item: int | range) -> int | slice:
    if isinstance(item, int):
        return item
    stop = item[-1] + (1 if item.step > 0 else -1)
    return slice(item.start, stop if stop >= 0 else None, item.step)


def _index_text(index: int | slice) -> str:
    if isinstance(index, int):
        return str(index)
    return f"{index.start}:{'' if index.stop is None else index.stop}" + (f":{index.step}" if index.step != 1 else "")


def choose_plane(array: Array, key: tuple[Any, ...] | None, dtype: np.dtype[Any], most_pixels: int) -> Plane:
    """Choose the last two axes that `key` leaves, with colours where there are any, at the middle of the others."""
    items = _positions(array, key)
    spans = {axis: item for axis, item in enumerate(items) if isinstance(item, range)}
    if len(spans) < 2 or not all(spans.values()):
        shape = tuple(map(len, spans.values()))
        raise ValueError(f"{array._opened.name}: a picture needs two axes with values, and this has the shape {shape}")
    free, channels = [axis for axis, span in spans.items() if len(span) > 1], None
    if len(free) > 2 and len(spans[free[-1]]) in ((3, 4) if dtype == np.uint8 else (3,)):
        channels = free.pop()
    elif len(free) == 3 and len(spans[free[0]]) == 3 and key is not None:
        channels = free.pop(0)
    rows, columns = sorted([*(axis for axis, span in spans.items() if len(span) == 1), *free][-2:])
    step = -(-max(len(spans[rows]), len(spans[columns])) // most_pixels)
    for axis, span in spans.items():
        if axis in (rows, columns):
            items[axis] = span[:: min(step, -(-len(span) // min(_THINNEST, most_pixels)))]
        elif axis != channels:
            items[axis] = span[len(span) // 2]
    return Plane(tuple(items), rows, columns, channels)


def _positions(array: Array, key: tuple[Any, ...] | None) -> list[int | range]:
    try:
        chosen = numpy_index(... if key is None else key, array.shape)
    except IndexError as error:
        raise ValueError(f"{array._opened.name}: {error}") from None
    return [
        start if dim is None else range(start, start + step * chosen.shape[dim], step)
        for start, step, dim in cast(tuple[Line, ...], chosen.maps)
    ]


def read_plane(array: Array, plane: Plane, field: str | None, advance: Report) -> Values:
    """Read the plane, in the shape (height, width, channels)."""
    axes = [plane.rows, plane.columns] + ([] if plane.channels is None else [plane.channels])
    view = array.lazy[(*map(_as_index, plane.key), *([field] if field else []))]
    order = [sorted(axes).index(axis) for axis in axes]
    fill = array.metadata.fill[field] if field else array.metadata.fill
    values = np.full(view.shape, fill, view.dtype).transpose(order)
    rows, columns = _stored_lines(array, plane)
    key: list[Any] = [slice(None)] * len(axes)
    for band in _bands(array, plane, rows, columns):
        key[order[0]], key[order[1]] = band, columns
        values[np.ix_(band, columns)] = np.asarray(view.lazy.oindex[tuple(key)]).transpose(order)
        advance(values[: band[-1] + 1].nbytes, values.nbytes)
    return values if values.ndim == 3 else values[..., None]


def _stored_lines(array: Array, plane: Plane) -> list[Table]:
    """Return the picture's rows and columns, less those that a listing shows to hold only the fill value."""
    axes = [plane.rows, plane.columns]
    touched = [array.metadata.grid.axes[axis].chunk_at(np.array(plane.key[axis])) for axis in axes]
    reads = math.prod(int(run_starts(objects).sum()) for objects in touched)
    stored = _few_objects(array, reads // _READS_PER_LISTED) if reads > _BAND_CHUNKS else None
    if stored is None:
        return [np.arange(len(objects)) for objects in touched]
    return [np.flatnonzero(np.isin(objects, stored[:, axis])) for axis, objects in zip(axes, touched, strict=True)]


def _few_objects(array: Array, most: int) -> Table | None:
    """Return the coordinates of all stored objects, unless they are more than `most` or cannot be listed."""
    found = np.empty((0, array.ndim), np.int64)
    with suppress(UnsupportedError, StoreError):
        for objects in all_objects(array._context, with_sizes=False):
            if len(found := np.concatenate([found, objects.coordinates])) > most:
                return None
        return found
    return None


def _bands(array: Array, plane: Plane, rows: Table, columns: Table) -> list[Table]:
    """Split `rows` into groups that are whole rows of chunks, so that none is decoded twice."""
    if not (len(rows) and len(columns)):
        return []
    down, across = (
        run_starts(array._opened.layout.grid.axes[axis].chunk_at(np.array(plane.key[axis])[lines]))
        for axis, lines in ((plane.rows, rows), (plane.columns, columns))
    )
    return np.split(rows, np.flatnonzero(down)[:: max(1, _BAND_CHUNKS // int(across.sum()))][1:])


def can_show(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmM" or (dtype.kind == "V" and dtype.names is None and np.can_cast(dtype, np.float64))


def _as_real(values: Values) -> Values:
    with np.errstate(all="ignore"):
        if values.dtype.kind in "mM":
            return np.where(np.isnat(values), np.nan, values.astype(np.int64))
        return np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values.astype(np.float64)


def _row_bands(values: Values) -> Iterator[tuple[slice, Values]]:
    rows = max(1, _BAND_ITEMS // values[0].size)
    for begin in range(0, len(values), rows):
        yield slice(begin, begin + rows), _as_real(values[begin : begin + rows])


def choose_range(values: Values, fill: Values) -> tuple[float, float]:
    """Return the values for black and white. A fill value far from the data, such as -9999, does not count."""
    if values.dtype.kind == "b":
        return 0.0, 1.0
    if values.dtype == np.uint8 and values.shape[2] > 1:
        return 0.0, 255.0
    blank, has_blank, samples = float(_as_real(fill)), False, []
    for _, band in _row_bands(values):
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
    """Return the pixels, and how many of them are NaN.

    If `low` equals `high`, that one value is black if it is 0, and otherwise grey.
    """
    pixels: Bytes = np.empty(values.shape, np.uint8)
    unknown = np.empty(values.shape[:2], bool)
    scale = 0.5 if np.isinf(high - low) else 1.0
    for rows, band in _row_bands(values):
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


def encode_png(pixels: Bytes) -> bytes:
    """Return the PNG file for pixels of the shape (height, width, channels)."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter type, none
    sections = (b"IHDR", header), (b"IDAT", deflate.zlib_compress(rows.tobytes())), (b"IEND", b"")
    return _PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(name)))
        for name, data in sections
    )
