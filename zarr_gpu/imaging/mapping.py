"""`map_blocks`: a function of whole arrays, applied to arrays larger than memory."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import as_array, export, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.pipeline import BlockJob, Write, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, StoredSource, block_source, new_block
from zarr_gpu.engine.blocks.tiling import Box, choose_tiling, items_with_halo, shape_of, within
from zarr_gpu.engine.coherence import unreadable
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.engine.write.values import assign
from zarr_gpu.hierarchy.new_array import KEYWORDS, dtype_of, plan_array
from zarr_gpu.hierarchy.new_layout import as_lengths
from zarr_gpu.hierarchy.node import OPTION_KEYWORDS
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import one_array
from zarr_gpu.imaging.targets import (
    NewTarget,
    OpenTarget,
    as_target,
    check_apart,
    creation_options,
    device_for,
    opened_for_job,
    place_for,
    reopened,
)
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape
from zarr_gpu.threads import core_count, parallel_map

# A smaller tile is not worth a call and a thread.
_LEAST_ITEMS = 1 << 16
# SciPy's filters slow down on larger tiles, and a halo is still a small part of this.
_MOST_ITEMS = 1 << 24
# They are quicker still on tiles of this size, which pays while those with their halos hold this many times the block.
_BEST_ITEMS, _MOST_OVERLAP = 1 << 21, 1.3
# Rows this much longer than the halo are cut first, so that their length is not round.
_LEAST_HALOS_TO_CUT_ROWS = 16


class Tile(NamedTuple):
    core: Box  # what is kept of the result
    window: Box  # what the function sees; within the array


def _tiles(spans: list[list[tuple[slice, slice]]]) -> list[Tile]:
    return [
        Tile(tuple(core for core, _ in parts), tuple(window for _, window in parts))
        for parts in itertools.product(*spans)
    ]


def whole_tile(box: Box, shape: Shape, halo: Shape) -> list[Tile]:
    """A window ends where the array does."""
    return _tiles([_even_spans(*axis, count=1) for axis in zip(box, shape, halo, strict=True)])


def host_tiles(box: Box, shape: Shape, halo: Shape, threads: int) -> list[Tile]:
    """Enough for the threads, and small enough for the processor's caches; cut where that adds least halo."""
    lengths, counts = shape_of(box), [1] * len(box)
    items = math.prod(lengths)
    while math.prod(counts) < max(threads, items / _BEST_ITEMS) and items >= 2 * _LEAST_ITEMS * math.prod(counts):
        axis = min(range(len(box)), key=lambda axis: (halo[axis] + 0.5) * counts[axis] / lengths[axis])
        if counts[-1] == 1 and 0 < halo[-1] * _LEAST_HALOS_TO_CUT_ROWS <= lengths[-1]:
            axis = -1
        if lengths[axis] < 2 * counts[axis] * max(2 * halo[axis], 1):
            break
        more = list(counts)
        more[axis] *= 2
        overlap = math.prod(1 + 2 * reach * (n - 1) / size for reach, n, size in zip(halo, more, lengths, strict=True))
        if overlap > _MOST_OVERLAP and math.prod(counts) >= max(threads, items / _MOST_ITEMS):
            break
        counts = more
    return _tiles(list(map(_even_spans, box, shape, halo, counts)))


def _even_spans(part: slice, size: int, halo: int, count: int) -> list[tuple[slice, slice]]:
    """A filter steps across rows, which is up to three times as slow if their length is round. So cuts are uneven."""
    inner = [part.start + (part.stop - part.start) * index // count for index in range(1, count)]
    cuts = [part.start, *(cut - (halo > 0 and index % 2 == 0) for index, cut in enumerate(inner)), part.stop]
    return [(slice(a, b), slice(max(a - halo, 0), min(b + halo, size))) for a, b in itertools.pairwise(cuts)]


def fixed_tiles(box: Box, shape: Shape, halo: Shape, window_shape: Shape) -> list[Tile]:
    """Those that reach into `box`, of one grid over the whole array, so that results do not depend on the blocks.

    At the array's edge a window moves inwards. It is short only along an axis that is shorter than it.
    """
    return _tiles(list(map(_fixed_spans, box, shape, halo, window_shape)))


def _fixed_spans(part: slice, size: int, halo: int, length: int) -> list[tuple[slice, slice]]:
    if size <= length:
        return [(part, slice(0, size))]
    step, spans = length - 2 * halo, []
    for start in range(part.start // step * step, part.stop, step):
        first = min(max(start - halo, 0), size - length)
        spans.append((slice(max(start, part.start), min(start + step, part.stop)), slice(first, first + length)))
    return spans


def around(tiles: list[Tile]) -> Box:
    """The box that holds all their windows."""
    return tuple(slice(a.start, b.stop) for a, b in zip(tiles[0].window, tiles[-1].window, strict=True))


T = TypeVar("T")


@dataclass(frozen=True)
class Channels:
    """The axis that is never cut, in those arrays that have all `rank` axes."""

    axis: int | None
    rank: int

    def without(self, per_axis: tuple[T, ...]) -> tuple[T, ...]:
        if self.axis is None or len(per_axis) < self.rank:
            return per_axis
        return per_axis[: self.axis] + per_axis[self.axis + 1 :]

    def count(self, shape: Shape) -> int:
        return 1 if self.axis is None or len(shape) < self.rank else shape[self.axis]

    def whole(self, box: Box, shape: Shape) -> Box:
        """`box` with all the channels of an array of `shape`."""
        if self.axis is None or len(shape) < self.rank:
            return box
        return (*box[: self.axis], slice(0, shape[self.axis]), *box[self.axis :])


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
    may_cast: bool  # False: the user has not chosen the target's type, so the results must fit it


class MapJob(BlockJob):
    def __init__(self, call: Call, sources: Sequence[Source], target: ArrayContext, device: str, room: int) -> None:
        self._call, self._sources, self.targets = call, sources, [target]
        self.device, self.framework = device, call.framework
        self.identity = call.channels, call.halo, call.block_shape, call.pad
        channels, metadata = call.channels, target.metadata
        self._shape = channels.without(metadata.shape)
        self.item_bytes = channels.count(metadata.shape) * metadata.dtype.itemsize
        self._input_bytes = sum(channels.count(source.shape) * source.dtype.itemsize for source in sources)
        self._reach = call.halo if call.block_shape is None else tuple(map(int.__sub__, call.block_shape, call.halo))
        item_bytes = max(self.item_bytes, self._input_bytes, 1)
        # Without any overlap, a block is held three times: as read, in tiles, and as the result.
        limits = usual_block_bytes(room) // item_bytes, room // 3 // item_bytes
        grid, chunks = ChunkGrid(channels.without(metadata.grid.axes)), channels.without(sources[0].chunks)
        self.tiling = choose_tiling(self._shape, grid, chunks, self._reach, *limits)

    @property
    def _target(self) -> ArrayContext:
        return self.targets[0]

    def written_box(self, box: Box) -> Box:
        return self._call.channels.whole(box, self._target.metadata.shape)

    def held_bytes(self, depth: int) -> int:
        lengths = self.tiling.largest_shape
        input_bytes = items_with_halo(lengths, self._reach, self._shape) * self._input_bytes
        return (depth + 2) * input_bytes + (depth + 1) * math.prod(lengths) * self.item_bytes

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        outer = around(self._tiles(box, None))
        return [(source, self._call.channels.whole(outer, source.shape)) for source in self._sources]

    def _tiles(self, box: Box, host_threads: int | None) -> list[Tile]:
        if self._call.block_shape is not None:
            return fixed_tiles(box, self._shape, self._call.halo, self._call.block_shape)
        if host_threads is None:
            return whole_tile(box, self._shape, self._call.halo)
        return host_tiles(box, self._shape, self._call.halo, host_threads)

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        """Results are copied out at once, so the function may reuse the array that it returns."""
        channels, metadata = self._call.channels, self._target.metadata
        threads = None if gpu is not None else self._call.threads or core_count()
        tiles, whole = self._tiles(box, threads), self.written_box(box)
        outer, block = around(tiles), new_block(shape_of(whole), metadata.dtype, gpu)

        def apply(tile: Tile) -> None:
            windows = [each[(*channels.whole(within(tile.window, outer), each.shape), ...)] for each in values]
            # Windows overlap, and the function may change its arguments.
            arguments = [self._padded(each if len(tiles) == 1 else each.copy(), gpu) for each in windows]
            out = block[(*channels.whole(within(tile.core, box), metadata.shape), ...)]
            self._apply(arguments, tile, out)

        parallel_map(apply, tiles, threads or 1)
        return [Write(self._target, whole, block)]

    def _padded(self, window: Any, gpu: Gpu | None) -> Any:
        shape = self._seen_shape(self._call.channels.without(window.shape), window.shape)
        if shape == window.shape:
            return window
        xp, pad = gpu.xp if gpu is not None and is_device_array(window) else np, self._call.pad
        widths = [(0, wanted - length) for wanted, length in zip(shape, window.shape, strict=True)]
        return xp.pad(window, widths, pad) if isinstance(pad, str) else xp.pad(window, widths, constant_values=pad)

    def _seen_shape(self, window_shape: Shape, like: Shape) -> Shape:
        """With the channels of an array of shape `like`."""
        box = tuple(slice(0, length) for length in self._call.block_shape or window_shape)
        return shape_of(self._call.channels.whole(box, like))

    def _apply(self, arguments: list[Any], tile: Tile, out: Any) -> None:
        call = self._call
        try:
            keywords = {"region": tile.window} if call.pass_region else {}
            with unreadable(self._target):
                returned = call.function(*(export(argument, call.framework) for argument in arguments), **keywords)
            result = self._checked(returned, tile)
        except Exception as error:
            where = ", ".join(f"{part.start}:{part.stop}" for part in tile.window)
            error.add_note(f"while computing [{where}] of {self._target.name}")
            raise
        assign(out, result[(*call.channels.whole(within(tile.core, tile.window), result.shape), ...)])
        if result is not returned and is_device_array(result) and call.framework != "torch":
            gpu_of(result).synchronize()  # its owner may reuse the memory on a stream that we do not know

    def _checked(self, returned: Any, tile: Tile) -> Any:
        if not hasattr(returned, "shape"):
            raise TypeError(f"the function must return an array, not {type(returned).__name__}")
        result, metadata = as_array(returned), self._target.metadata
        if result.shape != (wanted := self._seen_shape(shape_of(tile.window), metadata.shape)):
            raise ValueError(
                f"the function returned shape {result.shape}, and with the halo it must be {wanted}; "
                "for other channels, give channel_axis and the target's shape"
            )
        if not (self._call.may_cast or np.can_cast(result.dtype, metadata.dtype)):
            raise TypeError(
                f"the function returned {result.dtype}, which does not fit the source's {metadata.dtype}; "
                "give the target's dtype"
            )
        return result


_PAD_MODES = ("edge", "reflect", "symmetric", "wrap")


def map_blocks(
    function: Callable[..., Any],
    source: Any,
    target: Any,
    halo: int | Iterable[int] = 0,
    *,
    channel_axis: int | None = None,
    block_shape: int | Iterable[int] | None = None,
    pad: Any = 0,
    pass_region: bool = False,
    framework: str | None = None,
    threads: int | None = None,
    resume: bool | str = False,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
    path: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **layout: Any,
) -> Array:
    """Stores `function(source)` in `target`, a block at a time, and returns the target.

    The function gets a block of each source (one array or view, or a list of them) with `halo` more items on every
    side, as far as the array goes, and returns as many. `target` is an open array, or a store in which one is created
    with the keywords of `create_array`.

    - `channel_axis` is never cut, and its length may differ between the arrays; some may lack it.
    - `block_shape` fixes what the function sees, halo included. An axis shorter than that is padded at its end with
      `pad`: a value, or "edge", "reflect", "symmetric" or "wrap".
    - `pass_region` adds the keyword `region`: the slices of the array that the block holds.
    - `threads` call the function at once on the CPU. By default that is one per core, but one in all with
      `block_shape`, `framework` or `client`.
    - `resume` keeps track of what is done, so that the same call continues after an interruption. A string names
      the job; True recognises it by its arguments and sources, and by computing a finished block again.
    - `progress` is True for a bar, or a function of the bytes done and of all bytes.
    - `client` runs the blocks on a dask.distributed cluster. `rank` of `world_size` does only its share of them.
    - `memory_bytes` bounds the blocks in flight; by default it is the GPU's budget, or 2 GiB.
    """
    if not callable(function):
        raise TypeError(f"the first argument of map_blocks is a function, not {type(function).__name__}")
    run = Run("map_blocks", progress, memory_bytes, resume, client, rank, world_size)
    arrays, target = _as_arrays(source), as_target(target)
    check_destination(None, framework)
    if unknown := layout.keys() - {*KEYWORDS, *OPTION_KEYWORDS, "zarr_format"}:
        raise TypeError(
            f"map_blocks() got an unexpected keyword argument {min(unknown)!r}; the overlap is halo=, an old target "
            "is replaced with overwrite=True, and functools.partial gives the function its own keywords"
        )
    may_cast = isinstance(target, Array) or layout.get("dtype") is not None
    if isinstance(target, Array):
        device = device_for(arrays, layout.pop("device", None), target.config.device)
        creation = {"path": path, "overwrite": overwrite, "storage_options": storage_options} | layout
        context, node = opened_for_job(target, creation, bool(resume)), None
    else:
        options = creation_options(layout, *arrays)
        place, device = place_for(target, path, storage_options), options.device
        check_apart(map(place_of, arrays), place)
        writing = replace(options, durable=options.durable or bool(resume))
        node, context = plan_array(place, writing, **_like(arrays[0], layout))
    sources = [block_source(array) for array in arrays]
    channels = _channels(channel_axis, [source.shape for source in sources], context)
    halo, block_shape = _extents(halo, block_shape, channels)
    threads = _threads(threads, is_model=block_shape is not None or framework is not None or client is not None)
    call = Call(function, channels, halo, block_shape, _checked_pad(pad), pass_region, framework, threads, may_cast)
    job = MapJob(call, sources, context, device, run.room_bytes(device))
    if node is None:
        run.start([job], OpenTarget(context, _hazard(sources, call, run)), arrays)
    else:
        run.start([job], NewTarget(place, {"": node}, overwrite, context.options.durable), arrays)
    return target if isinstance(target, Array) else reopened(place, options)


def _as_arrays(source: Any) -> list[Any]:
    if not (sources := source if isinstance(source, list | tuple) else [source]):
        raise TypeError("the source of map_blocks is an array, a view, or a list of them that is not empty")
    return [one_array(each) for each in sources]


def _like(model: Any, layout: dict[str, Any]) -> dict[str, Any]:
    """The model's codecs and fill value may not suit the results, so only its shape, type and names are taken."""
    given = {name: value for name, value in layout.items() if value is not None or name not in ("shape", "dtype")}
    keywords = {"shape": tuple(model.shape), "dtype": dtype_of(model)} | given
    names = getattr(model, "dimension_names", None)
    if names and all(names) and len(as_lengths(keywords["shape"], "shape")) == len(names):
        keywords.setdefault("dimension_names", names)
    return keywords


def _channels(axis: int | None, shapes: list[Shape], target: ArrayContext) -> Channels:
    rank = max(map(len, [*shapes, target.metadata.shape]))
    channels = Channels(None if axis is None else normalize_axis_index(operator.index(axis), rank), rank)
    for shape in shapes:
        if channels.without(shape) != channels.without(target.metadata.shape):
            hint = "; channel_axis names an axis in which they may differ" if axis is None else " beyond the channels"
            raise ValueError(f"{target.name} has shape {target.metadata.shape}, and a source has {shape}{hint}")
    return channels


def _per_axis(value: Any, channels: Channels, name: str) -> Shape:
    """An entry for the channels, which are never cut, may be given and means nothing."""
    rank = channels.rank - (channels.axis is not None)
    lengths = as_lengths(value, name) * (1 if np.iterable(value) else rank)
    lengths = channels.without(lengths) if len(lengths) == channels.rank else lengths
    if len(lengths) != rank or min(lengths, default=0) < 0:
        raise ValueError(
            f"{name} must be 0 or more, once or for each of the {rank} axes other than channels: {value!r}"
        )
    return lengths


def _extents(halo: Any, block_shape: Any, channels: Channels) -> tuple[Shape, Shape | None]:
    halo = _per_axis(halo, channels, "halo")
    if block_shape is not None:
        block_shape = _per_axis(block_shape, channels, "block_shape")
        if any(length <= 2 * reach for length, reach in zip(block_shape, halo, strict=True)):
            raise ValueError(f"block_shape {block_shape} includes the halo {halo}, so it must be over twice that")
    return halo, block_shape


def _threads(threads: int | None, is_model: bool) -> int | None:
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads must be positive, not {threads}")
    return threads or (1 if is_model else None)


def _checked_pad(pad: Any) -> Any:
    if not (pad in _PAD_MODES if isinstance(pad, str) else np.isscalar(pad)):
        raise ValueError(f"pad must be a value or one of {', '.join(map(repr, _PAD_MODES))}, not {pad!r}")
    return pad


def _hazard(sources: list[Source], call: Call, run: Run) -> str | None:
    """In place, each item must be read only by the block that writes it, and that block must run only once."""
    reasons = {
        "a halo": any(call.halo),
        "block_shape": call.block_shape is not None,
        "a view that moves items": any(isinstance(source, StoredSource) and not source.is_whole for source in sources),
        "resume, which may do a block twice": run.resume,
        "a client, which may do a block twice": run.client is not None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
