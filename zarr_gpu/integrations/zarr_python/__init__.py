"""A codec pipeline that gives zarr-python's arrays this engine."""
