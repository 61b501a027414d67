from importlib.util import find_spec

# `make test-gpu` may run offline, with whatever the machine has installed.
collect_ignore_glob = [] if find_spec("xarray") and find_spec("dask") else ["test_xarray_*"]
