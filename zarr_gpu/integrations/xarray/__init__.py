"""The xarray engine "zarr_gpu", and the writing of datasets."""
