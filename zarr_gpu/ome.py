"""OME-Zarr: images with their pyramids, labels, and plates. Versions 0.1 to 0.6 are read, and 0.4 to 0.6 written."""

from zarr_gpu.imaging.ome.levels import build_pyramid
from zarr_gpu.imaging.ome.metadata import Axis, Channel
from zarr_gpu.imaging.ome.plates import create_plate
from zarr_gpu.imaging.ome.reading import Image, Level, Plate, Series, open
from zarr_gpu.imaging.ome.writing import write, write_labels

__all__ = [
    "Axis",
    "Channel",
    "Image",
    "Level",
    "Plate",
    "Series",
    "build_pyramid",
    "create_plate",
    "open",
    "write",
    "write_labels",
]
