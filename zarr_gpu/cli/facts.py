"""What `info` says of one array, as JSON's types."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.cli.arguments import crop_within
from zarr_gpu.cli.layouts import best_chunks, crop_cost, large_read_route
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.inventory import BadIndex, Objects, Spans, stored_chunks, stored_objects
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.verify import MAX_PROBES
from zarr_gpu.errors import ZarrError
from zarr_gpu.hierarchy.new.grids import SHARD_BYTES
from zarr_gpu.metadata.grid import RegularAxis
from zarr_gpu.tables import Shape

Facts = dict[str, Any]

# A quick look at an array stops after listing this many objects, or asking for this many where there is no listing.
QUICK_OBJECTS, _QUICK_PROBES = 20_000, 256
# Of each batch of shards, it reads this many indexes.
_QUICK_INDEXES = 32
# A smaller saving is not worth a copy.
_WORTHWHILE = 1.25


def layout_facts(array: Array) -> Facts:
    layout = array._opened.layout
    return {
        "shape": array.shape,
        "dtype": "str" if array.dtype.kind == "T" else str(array.dtype),
        "bytes": None if array.dtype.hasobject else array.nbytes,
        "fill_value": array.metadata.document.get("fill_value"),
        "dimension_names": array.dimension_names,
        "chunks": layout.grid.largest_shape,
        "shards": layout.grids[0].largest_shape if layout.levels else None,
        "rectilinear": not layout.grids[0].is_regular,
        "codecs": [_codec_name(stage.name, stage.configuration) for stage in layout.chain.stages],
        "gpu": _gpu_facts(array),
    }


def _codec_name(name: str, configuration: dict[str, Any]) -> str:
    if name == "blosc":
        return f"blosc({configuration['cname']}, {configuration['shuffle']})"
    return name


def _gpu_facts(array: Array) -> Facts | None:
    if not array.size:
        return None
    if not Gpu.holds(array.dtype):
        return {"decodes": False, "chosen": False, "reason": "CuPy cannot hold this type, so reads give NumPy arrays"}
    route = large_read_route(array._opened, "auto")
    forced = large_read_route(array._opened, "device") if route.decoder is None else route
    reason = forced.reason if forced.decoder is None else route.reason
    return {"decodes": forced.decoder is not None, "chosen": route.decoder is not None, "reason": reason}


def storage_facts(array: Array, exact: bool, on_listed: Callable[[int], None]) -> Facts:
    """The ratio is of the chunks that are stored, less their padding, so an unwritten part does not raise it."""
    count, stored_bytes, decoded_bytes, is_complete, is_sampled = 0, 0, 0.0, True, False
    try:
        stored = array._stored
        for objects in stored_objects(stored, MAX_PROBES if exact else _QUICK_PROBES):
            if count >= QUICK_OBJECTS and not exact:
                is_complete = False
                break
            step = 1 if exact or not stored.layout.levels else -(-len(objects.sizes) // _QUICK_INDEXES)
            sample, batch_bytes = objects.take(slice(None, None, step)), int(objects.sizes.sum())
            decoded_bytes += sum(_decoded_bytes(stored, sample)) * batch_bytes / max(int(sample.sizes.sum()), 1)
            count, stored_bytes = count + len(objects.sizes), stored_bytes + batch_bytes
            is_sampled |= step > 1
            on_listed(batch_bytes)
    except ZarrError as error:
        return {"error": str(error)}
    return {
        "objects": count,
        "grid_objects": math.prod(array.metadata.grid.counts(array.shape)),
        "bytes": stored_bytes,
        "complete": is_complete,
        "ratio": decoded_bytes / stored_bytes if decoded_bytes and not array.dtype.hasobject else None,
        "ratio_is_estimate": is_sampled or not is_complete,
    }


def _decoded_bytes(stored: StoredArray, objects: Objects) -> Iterator[float]:
    grid, shape = stored.layout.grid, np.array(stored.metadata.shape, np.int64)
    for found in stored_chunks(stored, stored.store, Spans.of(stored, objects)):
        if isinstance(found, BadIndex):
            raise ZarrError(f"{found.key}: {found.cause}; zarr-gpu verify lists all damage")
        inside = np.minimum(grid.shapes_of(grid.chunks_at(found.origins)), shape - found.origins)
        yield float(inside.prod(axis=1, dtype=float).sum()) * stored.metadata.dtype.itemsize


def crop_facts(array: Array, crop: Shape, gpu: Facts) -> Facts:
    """`better` is None where the layout already serves the crop."""
    shape, item_bytes, grid = array.shape, array.dtype.itemsize, array._opened.layout.grid
    crop = crop_within(crop, shape)
    typical = [
        axis.length if isinstance(axis, RegularAxis) else -(-size // count)
        for axis, size, count in zip(grid.axes, shape, grid.counts(shape), strict=True)
    ]
    if (wanted_bytes := math.prod(crop) * item_bytes) >> 63:
        raise ValueError(f"a crop of {crop} is larger than any memory")
    chunks = best_chunks(shape, crop, item_bytes)
    now, then = crop_cost(shape, typical, crop, item_bytes), crop_cost(shape, chunks, crop, item_bytes)
    needs_codec = Gpu.holds(array.dtype) and not gpu["decodes"]
    better = {
        "chunks": chunks,
        "sharded": array.nbytes > SHARD_BYTES,
        "compressor": "zstd" if needs_codec else None,
        "chunks_read": then.chunks,
        "amplification": then.decoded_bytes / wanted_bytes,
    }
    return {
        "shape": crop,
        "chunks_read": now.chunks,
        "amplification": now.decoded_bytes / wanted_bytes,
        "better": better if needs_codec or now.total > _WORTHWHILE * then.total else None,
    }
