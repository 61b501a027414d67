"""From TIFF volumes to measured objects on an OME-Zarr plate: python segment_plate.py PLATE A/1=first.tif B/2=...

Each zyx volume is copied into its well, normalised, run through a model, labelled and measured. Every step streams
blocks, so a volume may be larger than memory, and runs on a GPU if there is one. The measurements go to PLATE-A1.csv.
"""

import csv
import operator
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile

import zarr_gpu as zg

WINDOW, HALO = (16, 48, 48), (2, 4, 4)


def model(windows):
    """Stands in for a network: for a batch of normalised windows, the chance that each voxel is in an object."""
    xp = array_module(windows)
    ndimage = import_module("scipy.ndimage" if xp is np else "cupyx.scipy.ndimage")
    return 1 / (1 + xp.exp(10 - 20 * ndimage.uniform_filter(windows, (1, 1, 3, 3))))


def array_module(values):
    return np if isinstance(values, np.ndarray) else import_module("cupy")


def segment(volume, folder):
    """The label of each voxel, in a temporary folder."""
    low, high = zg.statistics(volume, percentiles=(1, 99.8), progress=True).percentiles.tolist()
    chances = zg.map_blocks(
        lambda windows: model(((windows.astype("float32") - low) / ((high - low) or 1)).clip(0, 1)),
        volume,
        folder / "chances",
        HALO,
        block_shape=WINDOW,
        batch_size=8,
        blend=True,
        pad="edge",
        dtype="float32",
        progress=True,
    )
    mask = zg.map_blocks(lambda block: block > 0.5, chances, folder / "mask", dtype=bool)
    return zg.label(mask, folder / "labels", progress=True)[0]


def by_object(ids, sizes, sums, starts, stops):
    """Joins the rows that have one id."""
    xp = array_module(ids)
    ids, first, row = xp.unique(ids, return_index=True, return_inverse=True)
    least, most = starts[first], stops[first]
    xp.minimum.at(least, row, starts)
    xp.maximum.at(most, row, stops)
    return ids, xp.bincount(row, sizes), xp.bincount(row, sums), least, most


def measure_block(labels, values, region):
    """A list of one table, or of none, with a row for each object's part in this block."""
    xp, inside = array_module(labels), labels > 0
    if not inside.any():
        return []
    places = (xp.argwhere(inside) + xp.asarray([part.start for part in region])).astype("int32")
    table = by_object(labels[inside], xp.ones(len(places)), values[inside].astype(float), places, places + 1)
    return [[column if xp is np else column.get() for column in table]]


def measure(labels, volume):
    """The id, size, mean value, and the two corners of the box of each object."""
    tables = zg.reduce_blocks(measure_block, [labels, volume], operator.add, pass_region=True, progress=True)
    if not tables:
        return [], [], [], [], []
    ids, sizes, sums, starts, stops = by_object(*map(np.concatenate, zip(*tables, strict=True)))
    return ids, sizes.astype(int), sums / sizes, starts, stops


def main(target, files):
    plate = zg.ome.create_plate(target, wells=list(files))
    for well, file in files.items():
        with tifffile.imread(file, aszarr=True) as tiff:
            image = zg.ome.write(plate, tiff, path=f"{well}/0", axes="zyx", progress=True)
        with TemporaryDirectory(dir=Path(target).parent) as folder:
            objects = zg.ome.write_labels(image, "objects", segment(image[0], Path(folder)), progress=True)
        with open(f"{target}-{well.replace('/', '')}.csv", "w", newline="") as table:
            writer = csv.writer(table)
            writer.writerow(["id", "size", "mean", *(f"{axis}_{end}" for end in ("start", "stop") for axis in "zyx")])
            rows = zip(*measure(objects[0], image[0]), strict=True)
            writer.writerows([number, size, mean, *start, *stop] for number, size, mean, start, stop in rows)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not all("=" in argument for argument in sys.argv[2:]):
        sys.exit(__doc__)
    main(sys.argv[1], dict(argument.split("=", 1) for argument in sys.argv[2:]))
