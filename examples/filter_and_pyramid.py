"""Smooths a zyx OME-Zarr volume of any size and saves its pyramid: python filter_and_pyramid.py SOURCE TARGET"""

import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import zarr_gpu as zg

if len(sys.argv) != 3:
    sys.exit(__doc__)
image = zg.ome.open(sys.argv[1])
ndimage = import_module("scipy.ndimage" if image[0].device == "cpu" else "cupyx.scipy.ndimage")
with TemporaryDirectory(dir=Path(sys.argv[2]).parent) as folder:
    # The filter reaches four sigmas, which is the halo.
    smooth = zg.map_blocks(lambda block: ndimage.gaussian_filter(block, 2), image[0], folder, halo=8, progress=True)
    zg.ome.write(sys.argv[2], smooth, like=image, progress=True)
