"""Work on arrays larger than memory: `map_blocks`, `copy` and OME-Zarr."""
