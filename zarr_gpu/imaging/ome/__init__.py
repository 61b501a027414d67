"""OME-Zarr, whose public names are in `zarr_gpu.ome`. https://ngff.openmicroscopy.org"""
