"""What `zarr_gpu.ome` is made of."""
