"""The `zarr-gpu` command."""
