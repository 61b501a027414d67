"""Parses the metadata of Zarr v2, Zarr v3 and N5 into one plain model, and writes the parts of new metadata."""
