"""Times zarr_gpu beside other Zarr libraries. Run `python -m benchmarks --help` in a checkout."""
