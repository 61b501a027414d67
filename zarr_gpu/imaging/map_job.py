"""The job behind `map_blocks`: plans its blocks, calls the function on their tiles, and puts the results in place.

Boxes are in the coordinates of the sources, without the channels. A block depends only on its box, so any process may
compute any block. Where one process does them in order, results that later blocks need are kept for them.
"""

import copy
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import as_array, export, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.pipeline import BLOCKS_IN_ROOM, BlockJob, Write, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, new_block
from zarr_gpu.engine.blocks.tiling import (
    Box,
    Tiling,
    box_text,
    choose_tiling,
    items_with_halo,
    overlap,
    shape_of,
    whole_box,
    within,
)
from zarr_gpu.engine.coherence import unreadable
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.values import assign
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.imaging.tiles import Channels, StoredRegion, Tile, WindowAxis, fixed_tiles, host_cores, with_halo
from zarr_gpu.metadata.dtypes import DType, kind_of
from zarr_gpu.metadata.grid import ChunkGrid, GridAxis, RegularAxis, VaryingAxis
from zarr_gpu.tables import Shape, Values
from zarr_gpu.threads import core_count, parallel_map

#: Where a window starts, which names it.
Corner: TypeAlias = tuple[int, ...]

# What Python takes to keep one result, beside its values.
_KEPT_OVERHEAD_BYTES = 1024
# The model waits for the first block's read and the last one's write, so even a small job has this many blocks.
_LEAST_BLOCKS = 8
# But a block should fill most of its batches, and be worth starting a read and a write for.
_LEAST_BATCHES, _LEAST_BLOCK_ITEMS = 4, 1 << 20


@dataclass(frozen=True)
class Call:
    """How the function is called."""

    function: Callable[..., Any]
    channels: Channels
    halo: Shape
    block_shape: Shape | None
    pad: Any
    pass_region: bool
    framework: str | None
    threads: int | None
    batch_size: int | None
    blend: str | None
    returns_tuple: bool

    @property
    def steps(self) -> Shape:
        """From one window to the next; 1 if they are not fixed."""
        if self.block_shape is None:
            return (1,) * len(self.halo)
        return tuple(length - 2 * reach for length, reach in zip(self.block_shape, self.halo, strict=True))


@dataclass(frozen=True)
class Output:
    """One of the function's results, and the array that takes it."""

    context: ArrayContext
    factors: Shape  # items of the sources for one of its own, along each axis
    units: Shape  # blocks are cut at multiples of these: the factor, or the whole axis where that is in doubt
    may_cast: bool  # False: the user has not chosen its type, so the results must fit it
    is_blank: bool  # what is not written reads as the fill value

    @property
    def shape(self) -> Shape:
        return self.context.metadata.shape

    def scaled(self, box: Box) -> Box:
        return tuple(slice(a.start // f, -(-a.stop // f)) for a, f in zip(box, self.factors, strict=True))


class Part(NamedTuple):
    """Some of one result."""

    box: Box  # in the coordinates of its output
    values: Any
    crops: Shape  # by how much the whole result is short of its window at each end, in items of the sources


class _CroppedError(Exception):
    """The function returns less than its window, so windows must overhang the array's edge to cover it."""


class KeptResults:
    """Parts of the windows' results, by the block that needs them. The latest blocks' are dropped first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self._bytes, self._lock = most_bytes, 0, threading.Lock()
        self._parts: dict[int, dict[Corner, list[Part]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptResults, (self.most_bytes,)

    def take(self, number: int) -> dict[Corner, list[Part]]:
        """Those for a block, which count against the limit until `release`."""
        return dict(self._parts.get(number, {}))

    def release(self, number: int) -> None:
        """Drops those of this block and of all before it."""
        with self._lock:
            for done in [each for each in self._parts if each <= number]:
                self._bytes -= sum(map(_kept_bytes, self._parts.pop(done).values()))

    def keep(self, number: int, corner: Corner, parts: list[Part], copied: Callable[[], list[Part]]) -> None:
        """`copied` makes the copy of `parts` that is kept, if there is room for it."""
        with self._lock:
            if corner in self._parts.get(number, ()):
                return
            while self._bytes + _kept_bytes(parts) > self.most_bytes:
                if (latest := max(self._parts, default=number)) <= number:
                    return
                self._bytes -= _kept_bytes(self._parts[latest].popitem()[1])
                if not self._parts[latest]:
                    del self._parts[latest]
            self._parts.setdefault(number, {})[corner] = own = copied()
            self._bytes += _kept_bytes(own)


def _kept_bytes(parts: list[Part]) -> int:
    return sum(part.values.nbytes + _KEPT_OVERHEAD_BYTES for part in parts)


def working_dtype(dtype: DType, blends: bool) -> DType:
    """That in which the results are gathered."""
    if not blends:
        return dtype
    return np.result_type(dtype, np.float32) if dtype.kind in "biufc" and dtype.itemsize > 2 else np.dtype(np.float32)


def _without_sliver(blocks: GridAxis, windows: WindowAxis) -> GridAxis:
    """Joins a last block to the one before if it is no longer than the halo, since both then need the same window."""
    whole, rest = divmod(windows.size, blocks.longest)
    if not (isinstance(blocks, RegularAxis) and whole and 0 < rest <= windows.halo):
        return blocks
    return VaryingAxis(tuple(run for run in ((blocks.length, whole - 1), (blocks.length + rest, 1)) if run[1]))


class MapJob(BlockJob):
    """Plans the blocks of one call of `map_blocks`. `_Block` computes each of them."""

    def __init__(
        self,
        call: Call,
        sources: Sequence[Source],
        outputs: Sequence[Output],
        device: str,
        room: int,
        *,
        stored: StoredRegion | None,
        aligns: bool,
        is_shared: bool,
        keeps_results: bool,
    ) -> None:
        """With `stored`, the function is called only there. `aligns` cuts blocks between windows where it can.

        If the job `is_shared`, other processes or runs may do some blocks. One that `keeps_results` does its blocks in
        order, and passes on to each what it needs of earlier windows.
        """
        self.call, self.sources, self.outputs, self.stored = call, sources, outputs, stored
        self.targets, self._written = [output.context for output in outputs], range(len(outputs))
        self.device, self.framework, channels = device, call.framework, call.channels
        self.identity = channels, call.halo, call.block_shape, call.pad, call.blend, stored is not None
        self.shape = channels.without(sources[0].shape)
        self.units = tuple(map(math.lcm, *(output.units for output in outputs)))
        self._input_bytes = channels.item_bytes(sources)
        self.item_bytes = self._output_bytes(blends=False)
        self._reach = call.halo if call.block_shape is None else tuple(map(int.__sub__, call.block_shape, call.halo))
        self._cuts_windows = call.block_shape is not None
        self.tiling = self._choose_tiling(room, aligns and call.block_shape is not None, is_shared)
        self.kept = KeptResults(0)
        if keeps_results and call.block_shape is not None:
            depths = (1, 0) if self._cuts_windows else (2,)  # a window costs more than a wait for a read
            self.kept = KeptResults(next((room - n for n in map(self.held_bytes, depths) if n <= room), 0))
        self._boxes = None
        if stored is not None and all(output.is_blank for output in outputs):
            self._boxes = stored.blocks(self.tiling, call.block_shape or self._cell_reach())
        # Learned from the results, and shared with the copies of this job: along which axes windows overhang the
        # array, and for each such choice how the function crops.
        self.overhangs = [(False,) * len(self.shape)]
        self.crops: dict[tuple[bool, ...], list[Shape] | None] = {}

    def _output_bytes(self, blends: bool) -> int:
        """For each item of the sources, rounded up."""
        total = 0.0
        for output in self.outputs:
            dtype = working_dtype(output.context.metadata.dtype, blends)
            total += self.call.channels.count(output.shape) * dtype.itemsize / math.prod(output.factors)
        return math.ceil(total)

    def _cell_reach(self) -> Shape:
        """How far from a stored chunk anything is computed, without fixed windows."""
        chunks = self.call.channels.without(self.sources[0].chunks)
        return tuple(map(sum, zip(chunks, self.units, self.call.halo, strict=True)))

    def _grid(self) -> ChunkGrid:
        """Its cells hold whole stored objects of every output."""
        grids = [ChunkGrid(self.call.channels.without(each.context.metadata.grid.axes)) for each in self.outputs]
        if len(grids) == 1 and math.prod(self.units) == 1:
            return grids[0]
        if not all(grid.is_regular for grid in grids):
            raise UnsupportedError(f"{self.targets[0].name}: several or smaller targets need chunks of one shape")
        lengths = (map(int.__mul__, a.largest_shape, b.factors) for a, b in zip(grids, self.outputs, strict=True))
        return ChunkGrid.regular(
            tuple(map(min, map(math.lcm, self.units, *lengths), (max(size, 1) for size in self.shape)))
        )

    def _choose_tiling(self, room: int, aligns: bool, is_shared: bool) -> Tiling:
        call, grid = self.call, self._grid()
        item_bytes = max(self._output_bytes(bool(call.blend)), self._input_bytes, 1)
        # Without any overlap, a block is held three times: as read, in tiles, and as the result.
        usual, most = usual_block_bytes(room) // item_bytes, room // 3 // item_bytes
        if aligns:
            grid, is_aligned = self._aligned(grid, room // BLOCKS_IN_ROOM // item_bytes)
            reach = [
                length if call.blend else halo if between else length - halo
                for length, halo, between in zip(call.block_shape or (), call.halo, is_aligned, strict=True)
            ]
            self._reach, self._cuts_windows = tuple(reach), bool(call.blend) or not all(is_aligned)
            if self._cuts_windows and is_shared:  # nothing is kept, so only larger blocks save calls
                usual = room // BLOCKS_IN_ROOM // item_bytes
            else:
                batches = _LEAST_BATCHES * (call.batch_size or 1) * math.prod(call.block_shape or ())
                usual = min(usual, max(math.prod(self.shape) // _LEAST_BLOCKS, batches, _LEAST_BLOCK_ITEMS))
        chunks = call.channels.without(self.sources[0].chunks)
        tiling = choose_tiling(self.shape, grid, chunks, self._reach, usual, most)
        if not (aligns and tiling.count):
            return tiling
        axes = map(_without_sliver, tiling.as_grid().axes, self.axes([False] * len(self.shape)))
        return Tiling(self.shape, ChunkGrid(tuple(axes)), (1,) * len(self.shape))

    def _aligned(self, grid: ChunkGrid, most_items: int) -> tuple[ChunkGrid, list[bool]]:
        """Joins cells until they end where a window's core does, along as many axes as `most_items` allows."""
        axes, is_aligned = list(grid.axes), []
        for index, (axis, step, size) in enumerate(zip(grid.axes, self.call.steps, self.shape, strict=True)):
            longer = RegularAxis(min(math.lcm(axis.longest, step), max(size, axis.longest)))
            lengths = ChunkGrid((*axes[:index], longer, *axes[index + 1 :])).largest_shape
            fits = isinstance(axis, RegularAxis) and items_with_halo(lengths, self.call.halo, self.shape) <= most_items
            is_aligned.append(fits or axis == longer)
            axes[index] = longer if fits else axis
        return ChunkGrid(tuple(axes)), is_aligned

    def for_target(self, index: int) -> BlockJob:
        job = copy.copy(self)
        job.targets, job._written, job.identity = [self.targets[index]], range(index, index + 1), (self.identity, index)
        return job

    def boxes(self) -> Iterator[tuple[int, Box]]:
        return self.tiling.boxes() if self._boxes is None else iter(self._boxes)

    def box_in(self, output: Output, box: Box) -> Box:
        """The items of an output that come from `box`."""
        return overlap(output.scaled(box), whole_box(self.call.channels.without(output.shape)))

    def written_box(self, box: Box) -> Box:
        output = self.outputs[self._written[0]]
        return self.call.channels.whole(self.box_in(output, box), output.shape)

    def held_bytes(self, depth: int) -> int:
        call, lengths = self.call, self.tiling.largest_shape
        read = tuple(map(max, lengths, call.steps))  # at an edge, a short block still needs a whole window
        input_bytes = items_with_halo(read, self._reach, self.shape) * self._input_bytes
        held = (depth + 2) * input_bytes + (depth + 1) * math.prod(lengths) * self.item_bytes + self.kept.most_bytes
        if call.blend:
            held += (math.prod(lengths) + 2 * math.prod(call.block_shape or ())) * self._output_bytes(True)
        return held + (call.batch_size or 0) * math.prod(call.block_shape or ()) * self._input_bytes

    def axes(self, overhangs: Iterable[bool]) -> list[WindowAxis]:
        assert self.call.block_shape is not None
        return list(map(WindowAxis, self.shape, self.call.block_shape, self.call.halo, self.units, overhangs))

    def read_box(self, box: Box) -> Box:
        """What a block needs of the sources. Windows that overhang need no more than those that move inwards."""
        if self.call.block_shape is None:
            return with_halo(box, self.call.halo, self.shape)
        axes = self.axes([False] * len(box))
        spans = [axis.spans(part, bool(self.call.blend)) for part, axis in zip(box, axes, strict=True)]
        return overlap(tuple(slice(each[0][1].start, each[-1][1].stop) for each in spans), whole_box(self.shape))

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        outer = self.read_box(box)
        return [(source, self.call.channels.whole(outer, source.shape)) for source in self.sources]

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        while True:
            try:
                blocks = _Block(self, box, values, gpu).compute()
                break
            except _CroppedError:
                self.kept.release(self.tiling.count)
        return [
            Write(target, self.call.channels.whole(self.box_in(output, box), output.shape), blocks[index])
            for index, target, output in zip(
                self._written, self.targets, (self.outputs[index] for index in self._written), strict=True
            )
        ]


class _Block:
    """The computing of one block. Results are copied out at once, so the function may reuse what it returns."""

    def __init__(self, job: MapJob, box: Box, values: list[Any], gpu: Gpu | None) -> None:
        self._job, self._call, self._box, self._values, self._gpu = job, job.call, box, values, gpu
        self._channels, self._outer, self._overhangs = job.call.channels, job.read_box(box), job.overhangs[0]
        self._threads = 1 if gpu is not None else job.call.threads or core_count()
        self._axes = job.axes(self._overhangs) if job.call.block_shape else []
        self._number = next(job.tiling.numbers_in(box)) if job.kept.most_bytes else 0
        self._boxes = [job.box_in(output, box) for output in job.outputs]
        self._blocks = [self._new(output, part) for output, part in zip(job.outputs, self._boxes, strict=True)]
        # The sum of the weights, which is 1 unless windows are skipped.
        self._covered = [
            self._xp.zeros(shape_of(part), block.real.dtype) if job.call.blend and job.stored else None
            for part, block in zip(self._boxes, self._blocks, strict=True)
        ]
        self._tiles = self._fixed_tiles() if self._axes else self._free_tiles()

    @property
    def _xp(self) -> Any:
        return np if self._gpu is None else self._gpu.xp

    def _new(self, output: Output, box: Box) -> Any:
        dtype = working_dtype(output.context.metadata.dtype, bool(self._call.blend))
        return new_block(shape_of(self._channels.whole(box, output.shape)), dtype, self._gpu)

    def _free_tiles(self) -> list[Tile]:
        job, halo = self._job, self._call.halo
        cores = [self._box] if job.stored is None else job.stored.cores(self._box, halo, job.units)
        if self._gpu is None:
            cores = [part for core in cores for part in self._for_threads(core, -(-self._threads // len(cores)))]
        tiles = []
        for core in cores:
            axes = zip(core, with_halo(core, halo, job.shape), halo, job.units, self._overhangs, strict=True)
            window = [
                slice(a.start - reach, -(-a.stop // unit) * unit + reach) if overhangs else inside
                for a, inside, reach, unit, overhangs in axes
            ]
            tiles.append(Tile(core, tuple(window)))
        return tiles

    def _for_threads(self, core: Box, threads: int) -> Iterator[Box]:
        """Cuts it only between the items of every output."""
        units = self._job.units
        coarse = tuple(slice(a.start // unit, -(-a.stop // unit)) for a, unit in zip(core, units, strict=True))
        halo = tuple(map(int.__floordiv__, self._call.halo, units))
        for part in host_cores(coarse, halo, threads, math.prod(units)):
            yield overlap(tuple(slice(a.start * n, a.stop * n) for a, n in zip(part, units, strict=True)), core)

    def _fixed_tiles(self) -> list[Tile]:
        blends = bool(self._call.blend)
        tiles = fixed_tiles(self._box, self._axes, blends)
        if self._job.stored is None:
            return tiles
        windows = [[w for _, w in axis.spans(part, blends)] for part, axis in zip(self._box, self._axes, strict=True)]
        return list(itertools.compress(tiles, self._job.stored.touches(windows).flat))

    def compute(self) -> list[Any]:
        """The block of each output."""
        kept = self._job.kept.take(self._number)
        new, size = [tile for tile in self._tiles if _corner(tile) not in kept], self._call.batch_size or 1
        batches = [new[begin : begin + size] for begin in range(0, len(new), size)]
        if self._call.blend:
            self._blend(batches, kept)
        else:
            self._assemble(batches, kept)
        self._job.kept.release(self._number)
        return self._blocks

    def _assemble(self, batches: list[list[Tile]], kept: dict[Corner, list[Part]]) -> None:
        def place(parts: list[Part]) -> None:
            for part, block, box in zip(parts, self._blocks, self._boxes, strict=True):
                own = self._cut(part, box)
                assign(self._channels.part(block, within(own.box, box)), own.values)

        def apply(batch: list[Tile]) -> None:
            for parts in self._results(batch):
                place(parts)

        for output, block in zip(self._job.outputs, self._blocks, strict=True) if self._job.stored else ():
            block[...] = _beside(block, output.context.metadata.fill)
        for parts in kept.values():
            place(parts)
        parallel_map(apply, batches, self._threads)

    def _blend(self, batches: list[list[Tile]], kept: dict[Corner, list[Part]]) -> None:
        """Adds the windows up in one order, whatever the blocks and the threads, since floats round."""

        def copies(batch: list[Tile]) -> list[list[Part]]:
            return list(map(self._copied, self._results(batch)))

        def in_order() -> Iterator[list[Part]]:
            for begin in range(0, len(batches), self._threads):
                if self._threads == 1:
                    yield from self._results(batches[begin])
                else:
                    yield from itertools.chain(
                        *parallel_map(copies, batches[begin : begin + self._threads], self._threads)
                    )

        for block in self._blocks:
            block[...] = 0
        results = in_order()
        for tile in self._tiles:
            for index, part in enumerate(kept.get(_corner(tile)) or next(results)):
                self._add(index, tile, self._cut(part, self._boxes[index]))
        next(results, None)  # lets the last batch end
        self._blocks = list(map(self._blended, self._job.outputs, self._blocks, self._covered))

    def _add(self, index: int, tile: Tile, part: Part) -> None:
        if not part.values.size:
            return
        output, block, place = self._job.outputs[index], self._blocks[index], within(part.box, self._boxes[index])
        ramps = []
        for axis, window, crop, factor, own in zip(
            self._axes, tile.window, part.crops, output.factors, part.box, strict=True
        ):
            first = own.start - (window.start + crop) // factor
            ramp = _weights(axis, window.start, self._call.blend, crop, factor)[first : first + own.stop - own.start]
            ramps.append(_beside(block, ramp.astype(block.real.dtype)))
        weights = reduce(lambda outer, ramp: outer[..., None] * ramp, ramps)
        weighted = self._new(output, part.box)
        assign(weighted, part.values)
        weighted *= weights.reshape(self._channels.inserted(weights.shape, 1, output.shape))
        total = self._channels.part(block, place)
        total += weighted
        if (covered := self._covered[index]) is not None:
            covered[place] += weights

    def _blended(self, output: Output, total: Any, covered: Any) -> Any:
        metadata = output.context.metadata
        if covered is not None:
            covered = covered.reshape(self._channels.inserted(covered.shape, 1, output.shape))
            total /= self._xp.where(covered > 0, covered, 1)
        if kind_of(metadata.dtype) in "biu":
            self._xp.rint(total, out=total)
        block = total
        if total.dtype != metadata.dtype:
            assign(block := new_block(total.shape, metadata.dtype, self._gpu), total)
        if covered is not None:
            is_skipped = covered == 0 if is_device_array(block) else export(covered == 0, "numpy")
            (self._xp if is_device_array(block) else np).copyto(block, _beside(block, metadata.fill), where=is_skipped)
        return block

    def _cut(self, part: Part, box: Box) -> Part:
        inside = overlap(part.box, box)
        return Part(inside, self._channels.part(part.values, within(inside, part.box)), part.crops)

    def _copied(self, parts: list[Part]) -> list[Part]:
        copies = [
            part._replace(values=self._new(a, part.box)) for a, part in zip(self._job.outputs, parts, strict=True)
        ]
        for part, own in zip(parts, copies, strict=True):
            assign(own.values, part.values)
        return copies

    def _results(self, batch: list[Tile]) -> Iterator[list[Part]]:
        """Calls the function once, and yields what is used of each tile's results."""
        call, windows = self._call, [tile.window for tile in batch]
        try:
            arguments = [export(self._argument(values, windows), call.framework) for values in self._values]
            regions = [tuple(map(slice, _corner(tile), (a.stop for a in self._inside(tile.window)))) for tile in batch]
            keywords = {"region": regions if call.batch_size else regions[0]} if call.pass_region else {}
            with ExitStack() as guards:
                for target in self._job.targets:
                    guards.enter_context(unreadable(target))
                returned = self._one_for_each(call.function(*arguments, **keywords))
            results = list(map(self._checked, returned, self._job.outputs))
            crops = [self._crops(a.shape, b, batch) for a, b in zip(results, self._job.outputs, strict=True)]
            self._learn(crops)
        except Exception as error:
            more = f" and {len(batch) - 1} more" if len(batch) > 1 else ""
            error.add_note(f"while computing {box_text(self._inside(windows[0]))}{more} of {self._job.targets[0].name}")
            raise
        for index, tile in enumerate(batch):
            own = [result[index, ...] for result in results] if call.batch_size else results
            parts = [self._used(tile, *each) for each in zip(self._job.outputs, own, crops, strict=True)]
            self._keep(tile, parts)
            yield parts
        for given, result in zip(returned, results, strict=True):
            if result is not given and is_device_array(result) and call.framework != "torch":
                gpu_of(result).synchronize()  # its owner may reuse the memory on a stream that we do not know

    def _inside(self, window: Box) -> Box:
        return overlap(window, whole_box(self._job.shape))

    def _argument(self, values: Any, windows: list[Box]) -> Any:
        """The function may change it, so it is a copy unless nothing else will be cut from the block."""
        xp, views = self._xp if is_device_array(values) else np, []
        for window in windows:
            view = self._channels.part(values, within(inside := self._inside(window), self._outer))
            if inside != window:
                ends = tuple((a.start - b.start, b.stop - a.stop) for a, b in zip(inside, window, strict=True))
                widths, pad = self._channels.inserted(ends, (0, 0), view.shape), self._call.pad
                view = xp.pad(view, widths, pad) if isinstance(pad, str) else xp.pad(view, widths, constant_values=pad)
            views.append(view)
        if self._call.batch_size:
            return xp.stack(views)
        may_restart = any(self._call.halo) and not self._job.crops.get(self._overhangs)
        return views[0].copy() if len(self._tiles) > 1 or may_restart else views[0]

    def _one_for_each(self, returned: Any) -> Sequence[Any]:
        count = len(self._job.outputs)
        if not self._call.returns_tuple:
            return [returned]
        if not isinstance(returned, tuple | list) or len(returned) != count:
            found = f"{len(returned)} values" if isinstance(returned, tuple | list) else type(returned).__name__
            raise TypeError(f"the function must return a tuple of an array for each of {count} targets, not {found}")
        return returned

    def _checked(self, returned: Any, output: Output) -> Any:
        if not hasattr(returned, "shape"):
            hint = "; several results need a list of targets" if isinstance(returned, tuple | list) else ""
            raise TypeError(f"the function must return an array, not {type(returned).__name__}{hint}")
        result, dtype = as_array(returned), output.context.metadata.dtype
        if not (output.may_cast or np.can_cast(result.dtype, dtype)):
            raise TypeError(
                f"the function returned {result.dtype}, which does not fit the source's {dtype}; "
                "give the target's dtype"
            )
        return result

    def _crops(self, shape: Shape, output: Output, batch: list[Tile]) -> Shape:
        """By how much a result of this shape is short of its window at each end. Raises unless that is in the halo."""
        channels, window = self._channels, batch[0].window
        lead = (len(batch),) if self._call.batch_size else ()
        scaled = output.scaled(window)
        wanted = lead + shape_of(channels.whole(scaled, output.shape))
        if len(shape) == len(wanted):
            # A last item that covers only part of a factor may be left out, if the target leaves it out too.
            ends = zip(self._job.box_in(output, window), scaled, strict=True)
            is_ragged = [used.stop < part.stop and not self._axes for used, part in ends]
            lengths = channels.without(shape[len(lead) :])
            crops = list(map(_crop, lengths, shape_of(scaled), self._call.halo, output.factors, is_ragged))
            if (
                shape == lead + channels.inserted(lengths, channels.count(output.shape), output.shape)
                and min(crops, default=0) >= 0
            ):
                return tuple(crops)
        raise ValueError(
            f"the function returned shape {shape}, and with the halo it must be {wanted}, or less by up to the halo at "
            "both ends; for other channels give channel_axis and the target's shape, "
            "and for a lower resolution its shape"
        )

    def _learn(self, crops: list[Shape]) -> None:
        """Has the block begin again if these are the first results to show that windows must overhang."""
        job = self._job
        overhangs = tuple(map(any, zip(self._overhangs, *crops, strict=True)))
        found = crops if overhangs == self._overhangs else None
        if job.crops.setdefault(self._overhangs, found) != found:
            raise ValueError("the function returned shapes that are shorter than their windows by varying amounts")
        if found is None:
            if isinstance(self._call.pad, str) and self._call.pad == "wrap":
                raise ValueError('the function returns less than its window, which cannot be padded with "wrap"')
            job.overhangs[0] = overhangs
            raise _CroppedError

    def _used(self, tile: Tile, output: Output, result: Any, crops: Shape) -> Part:
        starts = [(a.start + crop) // f for a, crop, f in zip(tile.window, crops, output.factors, strict=True)]
        box = tuple(slice(at, at + n) for at, n in zip(starts, self._channels.without(result.shape), strict=True))
        return self._cut(
            Part(box, result, crops), self._job.box_in(output, tile.window if self._call.blend else tile.core)
        )

    def _keep(self, tile: Tile, parts: list[Part]) -> None:
        job, used = self._job, self._inside(tile.window) if self._call.blend else tile.core
        if not job.kept.most_bytes or overlap(used, self._box) == used:
            return
        for number in job.tiling.numbers_in(used):
            if number > self._number:
                box = job.tiling.box_at(number)
                cut = [self._cut(part, job.box_in(a, box)) for a, part in zip(job.outputs, parts, strict=True)]
                job.kept.keep(number, _corner(tile), cut, partial(self._copied, cut))


def _crop(length: int, full: int, halo: int, factor: int, is_ragged: bool) -> int:
    """The items of the sources that a result lacks at each end of an axis. Negative if its length cannot be right."""
    if not length and halo and not is_ragged and full * factor <= 2 * halo:  # nothing is left of a short window
        return halo
    crop, odd = divmod(full - length, 2)
    return crop * factor if crop * factor <= halo and odd <= is_ragged else -1


def _corner(tile: Tile) -> Corner:
    return tuple(part.start for part in tile.window)


def _beside(block: Any, values: Values) -> Any:
    """`values` on the device of `block`."""
    return gpu_of(block).upload(values) if is_device_array(block) else values


@lru_cache(256)
def _weights(axis: WindowAxis, start: int, blend: str, crop: int, factor: int) -> Values:
    return axis.weights(slice(start, start + axis.length), blend, crop, factor)
