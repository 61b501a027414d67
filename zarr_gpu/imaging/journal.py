"""Tells one job from another, and records on its target how far it has come.

The records are attributes. One claims the target for a job. One more for each rank says that all its blocks below a
number are in stable storage. A process adds its own only after it has computed a block of the others again, with the
same result.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import export
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, Write
from zarr_gpu.engine.blocks.sources import SlicedSource, Source
from zarr_gpu.engine.blocks.tiling import Box, box_text, choose_tiling
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.read.results import prepare_selection
from zarr_gpu.engine.write import write_selection
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.deletion import ZARR_FILES
from zarr_gpu.hierarchy.node import edit_attributes
from zarr_gpu.hierarchy.overlap import inputs_of, is_in_memory, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import MARK_PREFIX, marks_in, stored_marks, without_marks
from zarr_gpu.imaging.sources import TileDbArray
from zarr_gpu.limits import MiB
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import Format
from zarr_gpu.plan.selection import numpy_index
from zarr_gpu.stores.base import DeniedError, is_hidden
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.tables import Values

# Of an array in memory, so much is hashed at a time.
_HASHED_BYTES = 64 * MiB
# Between a rank's records, which rewrite one document: this long, and longer with many ranks.
_RECORD_SECONDS, _SECONDS_PER_RANK = 2.0, 0.2
# Version 0.2 named a job by a shorter digest of other things, so only its results can tell which job it is.
_EARLIER_CLAIM = re.compile(re.escape(MARK_PREFIX) + "[0-9a-f]{24}")

#: By rank and world size.
Progress: TypeAlias = dict[tuple[int, int], int]
#: Raises if the blocks that are done are not this job's. True if a block with varied values has shown that they are,
#: False if a plainer one agrees, and None if no block is done.
Check: TypeAlias = Callable[[Progress], bool | None]


def digest(value: Any) -> str:
    """Of plain data, arrays and sources. It is the same in every process."""
    hashed = hashlib.sha256()
    for part in _parts(value):
        hashed.update(part)
    return hashed.hexdigest()[:32]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, ArrayContext):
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
        return stored_state(place)
    if isinstance(source, TileDbArray):
        return int(digest(source.state), 16)
    with suppress(AttributeError, OSError, TypeError, ValueError):
        is_netcdf = type(source).__module__.startswith("netCDF4")
        status = os.stat(source.group().filepath() if is_netcdf else source.file.filename)  # or else h5py's
        return int(digest((source.name, status.st_size, status.st_mtime_ns)), 16)
    return 0


def stored_state(place: Place) -> int:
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
        for context, whole, result in self._job.compute(box, values, gpu):
            # The stored block has been cast, and its codecs may be lossy.
            twin = replace(context, store=MemoryStore(), cache=None, has_document=False)
            write_selection(twin, numpy_index((*whole, ...), context.metadata.shape), result)
            ours, theirs = _on_host(twin, whole), _on_host(context, whole)
            if not (_content(ours) == _content(theirs) or _are_equal_numbers(ours, theirs)):
                raise OtherResultsError(
                    f"{box_text(whole)} of {context.name} was finished with other values than this call computes, so "
                    "the function or the source differs. If the function is not deterministic, name the job from its "
                    'start, as in resume="denoise-1"'
                )
        return []


def _are_equal_numbers(first: Values, second: Values) -> bool:
    """Processors differ in the bits of their NaN."""
    return first.dtype.kind in "fc" and np.array_equal(first, second, equal_nan=True)


def _on_host(context: ArrayContext, box: Box) -> Values:
    plain = replace(context, options=replace(context.options, device="cpu", missing="fill"), cache=None)
    return np.asarray(prepare_selection(plain, numpy_index((*box, ...), context.metadata.shape), to_host=True).run())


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


def is_done(progress: Progress) -> Callable[[int], bool]:
    """For a block's number. The ranks of an earlier run with another world size count too."""
    sizes = {size for _, size in progress}
    return lambda number: any(number < progress.get((number % size, size), 0) for size in sizes)


def earlier_claim(place: Place) -> str | None:
    """The claim of a job that version 0.2 has left unfinished there."""
    return next(filter(_EARLIER_CLAIM.fullmatch, stored_marks(place)), None)


class _UncheckedError(Exception):
    """Another rank has recorded blocks since this one looked."""


class Journal:
    """One rank's view of the records on a target."""

    def __init__(
        self, place: Place, zarr_format: Format, claim: str, rank: int, world_size: int, check: Check | None
    ) -> None:
        """Without `check`, the claim alone says whose the blocks are."""
        self._place, self._format, self._rank, self._world_size = place, zarr_format, rank, world_size
        self.claim, self._check = claim, check
        self._key = f"{claim}/{rank}/{world_size}"
        self.done: Progress = {}
        self._seen: Progress = {}
        self._agreement: bool | None = None
        self._reached = self._recorded = 0
        self._recorded_at = time.monotonic()

    def _parse(self, attributes: Document) -> Progress:
        pattern = re.compile(re.escape(self.claim) + r"/([0-9]{1,9})/([1-9][0-9]{0,8})")
        found = ((pattern.fullmatch(name), value) for name, value in attributes.items())
        return {(int(match[1]), int(match[2])): value for match, value in found if match and type(value) is int}

    def _of_others(self, attributes: Document) -> Progress:
        return self._parse({name: value for name, value in attributes.items() if name != self._key})

    def _compare(self, progress: Progress) -> None:
        if self._check and progress != self._seen and (agreement := self._check(progress)) is not None:
            self._agreement = agreement
        self._seen = progress

    def join(self, continues: bool) -> None:
        """On a target that has the claim. Unless it `continues`, this rank starts anew."""
        marks = stored_marks(self._place)
        self._compare(self._parse(marks) if continues else self._of_others(marks))
        if continues:
            self.done = self._parse(marks)
            self._reached = self._recorded = self.done.get((self._rank, self._world_size), 0)
        elif self._key in marks:
            self._drop_record()

    def begin(self, keeps_records: bool) -> None:
        """Claims the target, and drops the marks of other jobs, whose blocks are about to be written over."""

        def claimed(old: Document) -> Document:
            kept = {name: value for name, value in old.items() if keeps_records and name.startswith(self.claim)}
            return without_marks(old) | kept | {self.claim: True}

        self._edit(claimed)

    def reach(self, number: int) -> None:
        """This rank's blocks through `number` are in stable storage."""
        self._reached = number + 1
        if time.monotonic() - self._recorded_at >= max(_RECORD_SECONDS, _SECONDS_PER_RANK * self._world_size):
            self.record()

    def record(self, may_compute: bool = True) -> Document:
        """Returns the marks, if there was anything to record."""

        def recorded(old: Document) -> Document:
            if self._check and self._agreement is None and self._of_others(old).items() - self._seen.items():
                raise _UncheckedError
            return old | {self._key: self._reached} if self.claim in old else old

        while self._reached > self._recorded:
            try:
                marks = marks_in(self._edit(recorded))
            except _UncheckedError:
                if not may_compute:
                    break
                self._compare_with_others()
                continue
            self._recorded, self._recorded_at = self._reached, time.monotonic()
            return marks
        return {}

    def _compare_with_others(self) -> None:
        try:
            self._compare(self._of_others(stored_marks(self._place)))
        except ValueError:
            self._drop_record()
            raise

    def _drop_record(self) -> None:
        self._reached = self._recorded = 0
        self._edit(lambda old: {name: value for name, value in old.items() if name != self._key})

    def finish(self, count: int) -> bool:
        """Whether all ranks have now done their part of the `count` blocks."""
        if self._world_size > 1 and not self._agreement:
            self._compare_with_others()
        self._reached, self._recorded = count, -1
        marks = self.record() if self._world_size > 1 else stored_marks(self._place)
        if marks and self.claim not in marks:
            raise ValueError(f"{self._place.name} was taken over by another job while this one was writing to it")
        done, size = self._parse(marks), self._world_size
        return bool(marks) and (size == 1 or all(done.get((rank, size)) == count for rank in range(size)))

    def _edit(self, edit: Callable[[Document], Document]) -> Document:
        return edit_attributes(self._place, self._format, edit, durable=True)
