"""Work on arrays larger than memory: mapping, copying, reducing and labelling them, and OME-Zarr."""
