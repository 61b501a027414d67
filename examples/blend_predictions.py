"""Blends a model's predictions for overlapping windows of a 2-D image: python blend_predictions.py SOURCE TARGET

A model is least sure at a window's border, so each prediction is weighted by a taper. The windows lie on one grid
over the whole image, and the halo holds every window that touches a block, so no seam shows between blocks.
"""

import itertools
import sys

import numpy as np

import zarr_gpu as zg

WINDOW, STRIDE, CLASSES = 32, 16, 2


def model(patch, xp):
    """Stands in for a network: the chance of each class, which depends on the whole window."""
    bright = 1 / (1 + xp.exp((patch.mean() - patch) / (patch.std() + 1)))
    return xp.stack([1 - bright, bright])


def window_starts(part, size):
    """Of the windows that lie within a slice of an axis. The image's last one ends at its edge."""
    last = size - WINDOW
    starts = sorted({min(start, last) for start in range(part.start // STRIDE * STRIDE, part.stop, STRIDE)})
    return [start - part.start for start in starts if part.start <= start <= part.stop - WINDOW]


def blend(block, region, shape, xp):
    ramp = np.hanning(WINDOW + 2)[1:-1]
    taper = xp.asarray(np.outer(ramp, ramp), "float32")
    total, weight = xp.zeros((CLASSES, *block.shape), "float32"), xp.zeros(block.shape, "float32")
    for y, x in itertools.product(*map(window_starts, region, shape)):
        window = (..., slice(y, y + WINDOW), slice(x, x + WINDOW))
        total[window] += taper * model(block[window].astype("float32"), xp)
        weight[window] += taper
    return total / xp.where(weight > 0, weight, 1)  # only the halo has places that no window covers


def predict(image, target, **keywords):
    if image.ndim != 2 or min(image.shape) < WINDOW:
        raise ValueError(f"the image must have two axes of at least {WINDOW}, not the shape {image.shape}")
    return zg.map_blocks(
        lambda block, region: blend(block, region, image.shape, image.xp),
        image,
        target,
        halo=WINDOW - 1,
        pass_region=True,
        channel_axis=0,
        shape=(CLASSES, *image.shape),
        dtype="float32",
        **keywords,
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    predict(zg.open_array(sys.argv[1]), sys.argv[2], progress=True, resume=True)
