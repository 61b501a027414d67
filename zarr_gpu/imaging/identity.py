"""Tells one job from another: by a digest of its arguments and its sources, and by computing a finished block again."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import export
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, Write
from zarr_gpu.engine.blocks.sources import SlicedSource, Source
from zarr_gpu.engine.blocks.tiling import Box, choose_tiling
from zarr_gpu.engine.results import prepare_selection
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write import write_selection
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.deletion import ZARR_FILES
from zarr_gpu.hierarchy.overlap import inputs_of, is_in_memory, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.limits import MiB
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.indexing import numpy_index
from zarr_gpu.stores.base import DeniedError
from zarr_gpu.stores.keys import is_hidden
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.tables import Values

# Of an array in memory, so much is hashed at a time.
_HASHED_BYTES = 64 * MiB


def digest(value: Any) -> str:
    """Of plain data, arrays and sources. It is the same in every process."""
    hashed = hashlib.sha256()
    for part in _parts(value):
        hashed.update(part)
    return hashed.hexdigest()[:32]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, StoredArray):
        document = {name: field for name, field in value.metadata.document.items() if name != "attributes"}
        yield repr((value.name, document)).encode()
    elif is_in_memory(value):
        yield repr((value.shape, str(value.dtype))).encode()
        ones, items = (1,) * value.ndim, _HASHED_BYTES // max(value.dtype.itemsize, 1)
        for _, box in choose_tiling(
            value.shape, ChunkGrid.regular(ones), ones, (0,) * value.ndim, items, items
        ).boxes():
            yield _content(export(value[(*box, ...)], "numpy"))
    elif isinstance(value, SlicedSource):
        place = place_of(value.data)
        yield from _parts(value.data if is_in_memory(value.data) else (value.shape, value.dtype, place and place.name))
    elif is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, list | tuple):
        yield b"%d:" % len(value)
        for item in value:
            yield from _parts(item)
    else:
        yield repr(value.item() if isinstance(value, np.generic) else value).encode() + b","


def _content(values: Values) -> Any:
    return repr(values.tolist()).encode() if values.dtype.hasobject else values.ravel().view(np.uint8).data


def source_state(source: Any) -> int:
    """A number that changes with the values of a source, as far as that can be told without reading stored ones."""
    _, *inputs = inputs_of(source)
    hashed = (int(digest(each), 16) if is_in_memory(each) else _own_state(each) for each in inputs)
    return _own_state(source) + sum(hashed)  # in any order


def _own_state(source: Any) -> int:
    if place := place_of(source):
        return _stored_state(place)
    with suppress(AttributeError, OSError, TypeError, ValueError):
        is_netcdf = type(source).__module__.startswith("netCDF4")
        status = os.stat(source.group().filepath() if is_netcdf else source.file.filename)  # or else h5py's
        return int(digest((source.name, status.st_size, status.st_mtime_ns)), 16)
    return 0


def _stored_state(place: Place) -> int:
    """A number that changes with any chunk of the array there, as far as a listing tells."""
    total = 0
    with suppress(UnsupportedError, DeniedError):
        for key, version in place.store.uncached.list_versions(place.prefix):
            if not (key.endswith(ZARR_FILES) or is_hidden(key[len(place.prefix) :])):
                total += int.from_bytes(hashlib.blake2b(repr((key, version)).encode(), digest_size=12).digest())
    return total


class OtherResultsError(ValueError):
    """A finished block differs from what this job makes of it."""


class _Recomputing(BlockJob):
    """Writes nothing, and raises if a block would differ from the stored one."""

    def __init__(self, job: BlockJob) -> None:
        self._job, self.tiling, self.item_bytes, self.targets = job, job.tiling, job.item_bytes, job.targets
        self.device, self.framework = job.device, job.framework

    def held_bytes(self, depth: int) -> int:
        return self._job.held_bytes(depth)

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return self._job.inputs(box)

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        for stored, whole, result in self._job.compute(box, values, gpu):
            # The stored block has been cast, and its codecs may be lossy.
            twin = replace(stored, store=MemoryStore(), cache=None, has_document=False)
            write_selection(twin, numpy_index((*whole, ...), stored.metadata.shape), result)
            ours, theirs = _on_host(twin, whole), _on_host(stored, whole)
            if not (_content(ours) == _content(theirs) or _are_equal_numbers(ours, theirs)):
                where = ", ".join(f"{part.start}:{part.stop}" for part in whole)
                raise OtherResultsError(
                    f"[{where}] of {stored.name} was finished with other values than this call computes, so the "
                    "function or the source differs. If the function is not deterministic, name the job from its "
                    'start, as in resume="denoise-1"'
                )
        return []


def _are_equal_numbers(first: Values, second: Values) -> bool:
    """Processors differ in the bits of their NaN."""
    return first.dtype.kind in "fc" and np.array_equal(first, second, equal_nan=True)


def _on_host(stored: StoredArray, box: Box) -> Values:
    plain = replace(stored, options=replace(stored.options, device="cpu", missing="fill"), cache=None)
    return np.asarray(prepare_selection(plain, numpy_index((*box, ...), stored.metadata.shape), to_host=True).run())


def _variety(job: BlockJob, box: Box) -> int:
    """Of a stored block: 0 if it holds only the fill value, 1 if only another one, and otherwise 2."""
    (target,) = job.targets
    items = _on_host(target, job.written_box(box)).reshape(-1)
    if _content(items[1:]) != _content(items[:-1]):
        return 2
    return int(_content(items[:1]) != _content(target.metadata.fill.reshape(1)))


def compare_blocks(
    jobs: Sequence[BlockJob], done: Sequence[Block], stream: Callable[[Sequence[BlockJob], list[Block]], None]
) -> bool | None:
    """Has `stream` compute the last of the finished blocks again, and the last with varied values, which tells most.

    Returns whether there was such a block, or None if none is finished.
    """
    if not done:
        return None
    best, variety = done[-1], 0
    for block in reversed(done):
        if (found := _variety(jobs[block.job], block.box)) > variety:
            best, variety = block, found
        if variety == 2:
            break
    stream([_Recomputing(job) for job in jobs], [best] if best is done[-1] else [best, done[-1]])
    return variety == 2
