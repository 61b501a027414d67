"""`reduce_blocks`: makes a value of each block of an array, and combines the values in order."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from zarr_gpu.cuda.arrays import export
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.occupancy import listed
from zarr_gpu.engine.blocks.pipeline import Block, ReductionJob, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, block_source
from zarr_gpu.engine.blocks.tiling import Box, Tiling, box_text, choose_tiling, items_with_halo, whole_box, within
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import all_arrays
from zarr_gpu.imaging.targets import device_for
from zarr_gpu.imaging.tiles import Channels, StoredRegion, host_cores, thread_count, with_halo
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape
from zarr_gpu.threads import parallel_map

# On the CPU a block is cut into this many tiles however many threads there are, so that floats add up alike.
_TILES_PER_BLOCK = 16


def tiling_by_chunks(shape: Shape, chunks: Shape, halo: Shape, usual_items: int, most_items: int) -> Tiling:
    """For a job that only reads. Its blocks hold whole chunks, unless one chunk has more than `most_items`."""
    units = chunks if math.prod(map(min, chunks, shape)) <= most_items else (1,) * len(shape)
    return choose_tiling(shape, ChunkGrid.regular(units), chunks, halo, usual_items, most_items)


def share_of(run: Run, tiling: Tiling, boxes: Sequence[tuple[int, Box]] | None) -> Iterator[Block]:
    """This rank's run of successive blocks, among `boxes` or else among all."""
    count = tiling.count if boxes is None else len(boxes)
    for index in range(count * run.rank // run.world_size, count * (run.rank + 1) // run.world_size):
        yield Block(0, index, tiling.box_at(index)) if boxes is None else Block(0, *boxes[index])


class _ReduceJob(ReductionJob):
    """The value of a block is a list: of its tiles' combined values, or empty if it has no tile."""

    def __init__(
        self,
        apply: Callable[[list[Any], Box, Box], Any],
        combine: Callable[[Any, Any], Any],
        sources: Sequence[Source],
        channels: Channels,
        halo: Shape,
        stored: StoredRegion | None,
        threads: int | None,
        room: int,
    ) -> None:
        self._apply, self._combine, self._sources, self._channels = apply, combine, sources, channels
        self._halo, self._stored, self._threads = halo, stored, threads
        self._shape, self.item_bytes = channels.without(sources[0].shape), max(channels.item_bytes(sources), 1)
        limits = usual_block_bytes(room) // self.item_bytes, room // 3 // self.item_bytes
        self.tiling = tiling_by_chunks(self._shape, channels.without(sources[0].chunks), halo, *limits)

    def held_bytes(self, depth: int) -> int:
        return (depth + 2) * items_with_halo(self.tiling.largest_shape, self._halo, self._shape) * self.item_bytes

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        outer = with_halo(box, self._halo, self._shape)
        return [(source, self._channels.whole(outer, source.shape)) for source in self._sources]

    def reduce(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Any]:
        halo, outer = self._halo, with_halo(box, self._halo, self._shape)
        cores = [box] if self._stored is None else self._stored.cores(box, (0,) * len(box), (1,) * len(box))
        if gpu is None:
            cores = [part for core in cores for part in host_cores(core, halo, -(-_TILES_PER_BLOCK // len(cores)))]

        def apply(core: Box) -> Any:
            window = with_halo(core, halo, self._shape)
            views = [self._channels.part(each, within(window, outer)) for each in values]
            try:
                # Windows overlap, and the function may change its arguments.
                return self._apply([view.copy() if len(cores) > 1 else view for view in views], window, core)
            except Exception as error:
                error.add_note(f"while reducing {box_text(window)}")
                raise

        results = parallel_map(apply, cores, 1 if gpu is not None else self._threads)
        return [functools.reduce(self._combine, results)] if results else []


def _call(
    function: Callable[..., Any], framework: str | None, names: list[str], arguments: list[Any], window: Box, core: Box
) -> Any:
    keywords = {"region": window, "core": within(core, window)}
    return function(*(export(each, framework) for each in arguments), **{name: keywords[name] for name in names})


def reduce_blocks(
    function: Callable[..., Any],
    source: Any,
    combine: Callable[[Any, Any], Any],
    halo: int | Iterable[int] = 0,
    *,
    initial: Any = None,
    channel_axis: int | None = None,
    skip_empty: bool = False,
    pass_region: bool = False,
    pass_core: bool = False,
    framework: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
) -> Any:
    """Make a value of each block of an array of any size, and combine those values into one.

    The function sees every item once, besides the halos. The values are combined in a fixed order, so the result does
    not depend on the threads or workers.

    Parameters
    ----------
    function : callable
        Gets a block of each source, as a NumPy or CuPy array, and returns any value.
    source : array, view, store, OME-Zarr image or level, or a list of them
        As for `map_blocks`. Chunks that are not stored are filled in without a read.
    combine : callable
        Makes one value of two, such as `numpy.add`. It must be associative.
    halo : int or sequence of int
        How many more items the function sees on each side of a block, as far as the array goes.
    initial : optional
        The value that the first block's is combined with, and the result if there is no block to reduce.
    channel_axis : int, optional
        An axis that is never cut. Its length may differ between the sources, and some may lack it.
    skip_empty : bool
        Leaves out the places where no source has a stored chunk.
    pass_region : bool
        Gives the function the keyword `region`: the slices of the source that its block holds, without the channels.
    pass_core : bool
        Gives the function the keyword `core`: the slices of its block that are not halo, without the channels.
    framework : {"numpy", "cupy", "torch", "jax"}, optional
        The kind of array that the function gets.
    threads : int, optional
        How many threads call the function at once on the CPU. The default is one for each core, but one in all with
        `framework` or `client`.
    device : str, optional
        Where to compute, in place of the first source's device.
    progress : bool or callable
        True for a progress bar, or a function of the bytes that are done and of all bytes.
    client : distributed.Client, optional
        The dask cluster that calls the function. Arrays among its values come back as NumPy's.
    rank, world_size : int
        Reduces only the share of number `rank` of `world_size`. Combine the ranks' results in their order.
    memory_bytes : int, optional
        The most that the blocks in flight take. The default is the GPU's memory budget, or 2 GiB on the CPU.

    Returns
    -------
    object
        The combined value.

    Raises
    ------
    ValueError
        If the shapes of the sources differ.
    UnfinishedError
        If a source is still being written, or its job was interrupted.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> raw = zg.create_array("raw.zarr", data=np.arange(10), chunks=4)
    >>> int(zg.reduce_blocks(lambda block: (block > 6).sum(), raw, np.add))
    3
    """
    for name, given in ("first", function), ("third", combine):
        if not callable(given):
            raise TypeError(f"the {name} argument of reduce_blocks is a function, not {type(given).__name__}")
    run = Run("reduce_blocks", progress, memory_bytes, False, client, rank, world_size)
    arrays = all_arrays(source, "reduce_blocks")
    check_destination(None, framework)
    shapes = [tuple(array.shape) for array in arrays]
    (channels := Channels.among(channel_axis, shapes)).check_alike(shapes)
    halo, device = channels.per_axis(halo, "halo"), device_for(arrays, device, "auto")
    threads, room = thread_count(threads, framework is not None or client is not None), run.room_bytes(device)
    check_finished(arrays)
    sources = [listed(block_source(array), by_chunk=skip_empty) for array in arrays]
    stored = StoredRegion.of(sources, channels) if skip_empty else None
    apply = functools.partial(_call, function, framework, ["region"] * pass_region + ["core"] * pass_core)
    job = _ReduceJob(apply, combine, sources, channels, halo, stored, threads, room)
    job.device, job.framework = device, framework
    boxes = None if stored is None else stored.blocks(job.tiling, (0,) * len(halo))
    if not job.tiling.count:  # the function says what becomes of an empty array
        boxes = [(0, whole_box(job.tiling.shape))]
    total = [] if initial is None else [initial]

    def add(block: Block) -> None:
        total[:] = [combine(*total, *block.value)] if total and block.value else total or block.value

    run.reduce(job, lambda: share_of(run, job.tiling, boxes), add)
    return total[0] if total else None
