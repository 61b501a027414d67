"""Save a plane of an array as a PNG picture.

By default the last two axes at the middle of the others, in colour if the last axis has three channels. NaN is magenta.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_store, finite_number, selection, whole_number
from zarr_gpu.cli.contrast import can_show, choose_range, to_pixels
from zarr_gpu.cli.output import DONE, counted
from zarr_gpu.cli.planes import choose_plane, read_plane
from zarr_gpu.cli.png import encode_png
from zarr_gpu.cli.survey import one_array
from zarr_gpu.tables import Values

# A float64 plane of this side takes 512 MiB.
MAX_SIDE = 8192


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
    """Before a read that may be long."""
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
    """Of the values that are shown."""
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
