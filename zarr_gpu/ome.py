"""OME-Zarr 0.4 and 0.5: images with their pyramids, labels, and plates."""

from zarr_gpu.imaging.ome.metadata import Axis, Channel
from zarr_gpu.imaging.ome.plates import create_plate
from zarr_gpu.imaging.ome.reading import Image, Level, Plate, Series, open
from zarr_gpu.imaging.ome.writing import write, write_labels

__all__ = ["Axis", "Channel", "Image", "Level", "Plate", "Series", "create_plate", "open", "write", "write_labels"]
