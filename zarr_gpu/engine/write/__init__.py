"""Writing: values -> plan -> scatter -> encode -> pack -> put. `assign.py` is the way in."""

from zarr_gpu.engine.write.assign import write_selection
from zarr_gpu.engine.write.discard import discard_outside

__all__ = ["discard_outside", "write_selection"]
