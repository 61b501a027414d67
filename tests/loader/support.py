import numpy as np
import zarr

import zarr_gpu as zg
from tests.values import to_host


def stored(values, chunks, device="cpu", path=None, **keywords):
    """Written by zarr-python if it has a path, and else by us in memory."""
    if path is None:
        return zg.create_array(data=values, chunks=chunks, device="cpu", **{"shards": None, **keywords}).with_device(
            device
        )
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=chunks, **keywords)[...] = values
    return zg.open_array(path, device=device)


def numbered(*shape, dtype="int32", first=0):
    return np.arange(first, first + np.prod(shape)).astype(dtype).reshape(shape)


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([to_host(batch[name]) for batch in batches]) for name in batches[0]}


def as_lists(batches):
    return [{name: to_host(values).tolist() for name, values in batch.items()} for batch in batches]
