"""`map_blocks`: checks its arguments, plans its targets, and starts the job."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any, Unpack

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.occupancy import listed
from zarr_gpu.engine.blocks.sources import Source, StoredSource, block_source
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.engine.write.chunks import keeps_empty_chunks
from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.creation import format_for
from zarr_gpu.hierarchy.new_array import dtype_of
from zarr_gpu.hierarchy.new_layout import DEFAULT, SHARD_BYTES, as_dtype, as_lengths, choose_grids, is_auto
from zarr_gpu.hierarchy.overlap import holds
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.imaging.journal import earlier_claim
from zarr_gpu.imaging.map_job import Call, MapJob, Output
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import all_arrays
from zarr_gpu.imaging.targets import ArrayTarget, TargetKeywords, array_target, as_target, like_source
from zarr_gpu.imaging.tiles import BLENDS, Channels, StoredRegion, thread_count
from zarr_gpu.metadata.dtypes import kind_of
from zarr_gpu.tables import Shape

_PAD_MODES = ("edge", "reflect", "symmetric", "wrap")
# With several targets, each of these may be a list with an entry for each.
_FOR_EACH_TARGET = ("path", "shape", "dtype", "fill_value", "attributes")
# A shard that holds whole windows may be this many times the usual size.
_MOST_SHARD_GROWTH = 4


def map_blocks(
    function: Callable[..., Any],
    source: Any,
    target: Any,
    halo: int | Iterable[int] = 0,
    *,
    channel_axis: int | None = None,
    block_shape: int | Iterable[int] | None = None,
    batch_size: int | None = None,
    blend: bool | str = False,
    pad: Any = 0,
    skip_empty: bool = False,
    pass_region: bool = False,
    framework: str | None = None,
    threads: int | None = None,
    resume: bool | str = False,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
    path: str | Sequence[str | None] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **layout: Unpack[TargetKeywords],
) -> Any:
    """Apply a function to an array of any size, a block at a time, and store its results.

    The result equals the function on the whole array if no item depends on one further away than `halo`. If the call
    fails, an old target is left as it was, or an open one is marked as unfinished.

    Parameters
    ----------
    function : callable
        Gets a block of each source with its halo, as a NumPy or CuPy array, and returns an array of the same extent.
        It may leave out up to `halo` items at both ends of an axis, as a convolution without padding does.
    source : array, view, store, OME-Zarr image or level, or a list of them
        Anything else that can be sliced serves too, such as a NumPy, CuPy, HDF5 or dask array.
    target : Array, store or Group, or a list of them
        An open array, or where to create one. With a list, the function returns a tuple with an array for each.
    halo : int or sequence of int
        How many more items the function sees on each side of a block, as far as the array goes.
    channel_axis : int, optional
        An axis that is never cut. Its length may differ between the arrays, and those with one axis fewer lack it.
    block_shape : int or sequence of int, optional
        The fixed shape of the windows that the function sees, halo included.
    batch_size : int, optional
        Stacks up to this many windows along a new first axis, for one call. It needs `block_shape`.
    blend : bool or str
        Averages the windows where they overlap, in place of cutting off their halos. The weights are "linear" (or
        True), "gaussian" or "mean". It needs `block_shape`.
    pad : scalar or str
        What fills a window outside the array: a value, or "edge", "reflect", "symmetric" or "wrap" of `numpy.pad`.
    skip_empty : bool
        Does not call the function where no source has a stored chunk. The target holds its fill value there,
        which for floats is by default NaN if the first source's is.
    pass_region : bool
        Gives the function the keyword `region`: the slices of the source that its block holds, without the channels.
        With `batch_size` it is a list of those.
    framework : {"numpy", "cupy", "torch", "jax"}, optional
        The kind of array that the function gets. It may return any of them.
    threads : int, optional
        How many threads call the function at once on the CPU. The default is one for each core, but one in all with
        `block_shape`, `framework` or `client`.
    resume : bool or str
        Records the progress, so that the same call continues after an interruption. True recognises the job by its
        arguments, its sources and its results. A string names it, for a function that is not deterministic.
    progress : bool or callable
        True for a progress bar, or a function of the bytes that are done and of all bytes.
    client : distributed.Client, optional
        The dask cluster that computes the blocks.
    rank, world_size : int
        This process does only its share of the blocks, as number `rank` of `world_size` that make the same call.
    memory_bytes : int, optional
        The most that the blocks in flight take. The default is the GPU's memory budget, or 2 GiB on the CPU.
    path : str, optional
        Where to create the target within its store or group.
    overwrite : bool
        Replaces an array or group that is there, once the new array is whole.
    storage_options : dict, optional
        For a target that is a URL.
    **layout
        For a new target, as for `create_array`. `shape` and `dtype` are by default the first source's. A `shape` that
        is the source's divided by whole factors takes results of lower resolution. `device` says where to compute.
        With several targets, `path`, `shape`, `dtype`, `fill_value` and `attributes` may be lists, one entry for each.

    Returns
    -------
    Array or tuple of Array
        The target, or the targets, open for writing.

    Raises
    ------
    ValueError
        If the shapes do not fit, or if a target is a source and an item could be read after it is written.
    TypeError
        If a result does not fit the source's type, and no `dtype` is given.
    NodeExistsError
        If a new target's path is taken, and `overwrite` is not set.
    UnfinishedError
        If a source is still being written, or its job was interrupted.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> raw = zg.create_array("raw.zarr", data=np.arange(6), chunks=2)
    >>> zg.map_blocks(lambda block: block * 2, raw, "twice.zarr")[...].tolist()
    [0, 2, 4, 6, 8, 10]
    """
    if not callable(function):
        raise TypeError(f"the first argument of map_blocks is a function, not {type(function).__name__}")
    run = Run("map_blocks", progress, memory_bytes, resume, client, rank, world_size)
    arrays, is_list = all_arrays(source, "map_blocks"), isinstance(target, list | tuple)
    check_destination(None, framework)
    if unknown := layout.keys() - TargetKeywords.__annotations__.keys():
        raise TypeError(
            f"map_blocks() got an unexpected keyword argument {min(unknown)!r}; the overlap is halo=, an old target "
            "is replaced with overwrite=True, and functools.partial gives the function its own keywords"
        )
    given = [as_target(each) for each in (target if is_list else [target])]
    keywords = {"path": path, "overwrite": overwrite, "storage_options": storage_options, **layout}
    own_keywords = _for_each_target(keywords, len(given)) if is_list else [keywords]
    shapes = [
        each.shape if isinstance(each, Array) else as_lengths(like_source(arrays[0], None, own)["shape"], "shape")
        for each, own in zip(given, own_keywords, strict=True)
    ]
    sources = [block_source(array) for array in arrays]
    channels = Channels.among(channel_axis, [*shapes, *(each.shape for each in sources)])
    channels.check_alike([each.shape for each in sources])
    halo, block_shape = _extents(halo, block_shape, channels)
    threads = thread_count(threads, is_model=block_shape is not None or framework is not None or client is not None)
    batch_size, weights = _window_options(batch_size, blend, block_shape)
    call = Call(
        function,
        channels,
        halo,
        block_shape,
        _checked_pad(pad),
        pass_region,
        framework,
        threads,
        batch_size,
        weights,
        is_list,
    )
    factors, units = zip(*(_factors(call, sources[0].shape, shape) for shape in shapes), strict=True)
    keeps_nan = skip_empty and _fills_with_nan(sources[0])
    targets = [
        array_target(each, arrays, own, bool(resume), partial(_new_layout, call, arrays[0], scale, run, keeps_nan))
        for each, own, scale in zip(given, own_keywords, factors, strict=True)
    ]
    outputs = list(map(_output, targets, own_keywords, factors, units))
    _check_targets(targets, call)
    if skip_empty:
        check_finished(arrays)  # or the listing might be of an earlier state
        sources = [listed(each, by_chunk=True) for each in sources]
    job = MapJob(
        call,
        sources,
        outputs,
        targets[0].device,
        run.room_bytes(targets[0].device),
        stored=StoredRegion.of(sources, channels),
        aligns=not _continues_earlier_version(run, targets[0].place),
        is_shared=run.is_shared,
        # A model's results may depend on the batch in their last bits, and a block that is checked must repeat them.
        keeps_results=client is None and world_size == 1 and not (resume is True and (batch_size or 1) > 1),
    )
    run.start([job], [each.with_hazard(_hazard(sources, call, run)) for each in targets], arrays)
    results = tuple(each.result() for each in targets)
    return results if is_list else results[0]


def _for_each_target(keywords: dict[str, Any], count: int) -> list[dict[str, Any]]:
    if not count:
        raise TypeError("the target of map_blocks is an array, a store, or a list of them that is not empty")
    lists = {name: keywords[name] for name in _FOR_EACH_TARGET if isinstance(keywords.get(name), list | tuple)}
    if all(hasattr(length, "__index__") for length in lists.get("shape", [None])):  # one shape for all
        del lists["shape"]
    for name, entries in lists.items():
        if len(entries) != count:
            raise ValueError(f"{name} has {len(entries)} entries, and there are {count} targets")
    return [keywords | {name: entries[index] for name, entries in lists.items()} for index in range(count)]


def _extents(halo: Any, block_shape: Any, channels: Channels) -> tuple[Shape, Shape | None]:
    halo = channels.per_axis(halo, "halo")
    if block_shape is not None:
        block_shape = channels.per_axis(block_shape, "block_shape")
        if any(length <= 2 * reach for length, reach in zip(block_shape, halo, strict=True)):
            raise ValueError(f"block_shape {block_shape} includes the halo {halo}, so it must be over twice that")
    return halo, block_shape


def _window_options(
    batch_size: int | None, blend: bool | str, block_shape: Shape | None
) -> tuple[int | None, str | None]:
    if batch_size is not None and operator.index(batch_size) < 1:
        raise ValueError(f"batch_size must be positive, not {batch_size}")
    if blend not in (True, False, None, *BLENDS):
        raise ValueError(f"blend must be True, False or one of {', '.join(map(repr, BLENDS))}, not {blend!r}")
    if (batch_size or blend) and not block_shape:
        raise ValueError(f"{'blend' if blend else 'batch_size'} is for windows of one shape; give block_shape")
    return batch_size, blend if isinstance(blend, str) else BLENDS[0] if blend else None


def _checked_pad(pad: Any) -> Any:
    if not (pad in _PAD_MODES if isinstance(pad, str) else np.isscalar(pad)):
        raise ValueError(f"pad must be a value or one of {', '.join(map(repr, _PAD_MODES))}, not {pad!r}")
    return pad


def _factors(call: Call, source: Shape, target: Shape) -> tuple[Shape, Shape]:
    """By how much the target's resolution is lower than the source's along each axis, and where that may be cut.

    Twelve items may be the months of 365 days, or their runs of 32. Such an axis is left whole, so either is right.
    """
    sizes, lengths = call.channels.without(source), call.channels.without(target)
    multiples = list(map(math.gcd, call.halo, call.block_shape or call.halo))
    factors = tuple(map(_factor, sizes, lengths, multiples))
    if len(sizes) != len(lengths) or not all(factors):
        raise ValueError(
            f"the target has shape {target}, and a source has {source}{call.channels.hint}. A smaller target must have "
            "the source's lengths divided by whole numbers, of which halo and block_shape are multiples"
        )
    units = [
        -(-size // f) * f if f * length != size and not multiple and _has_rival(size, length, f) else f
        for size, length, f, multiple in zip(sizes, lengths, factors, multiples, strict=True)
    ]
    return factors, tuple(units)


def _has_rival(size: int, length: int, factor: int) -> bool:
    return any(_reduces(size, length, other) for other in (factor - 1, factor + 1))


def _reduces(size: int, length: int, factor: int) -> bool:
    return factor > 1 and length in (size // factor, -(-size // factor))


def _factor(size: int, length: int, multiple: int) -> int:
    """The divisor of `multiple` that takes `size` to `length`, rounded either way, or else 0.

    Where several do, an exact one comes first, and then a power of two.
    """
    if not 0 < length < size:
        return int(length == size)
    exact = [] if size % length else [size // length]
    nearest = round(size / length)
    candidates = [*exact, *(1 << bits for bits in range(1, 63)), nearest, nearest - 1, nearest + 1]
    return next((f for f in candidates if _reduces(size, length, f) and not multiple % f), 0)


def _continues_earlier_version(run: Run, place: Place) -> bool:
    """Whether version 0.2 has left a job there. Its records count blocks that take no account of the windows."""
    with suppress(MetadataError):
        return run.is_recorded and earlier_claim(place) is not None
    return False


def _fills_with_nan(source: Source) -> bool:
    if not isinstance(source, StoredSource):
        return False
    return kind_of((fill := source.context.metadata.fill).dtype) == "f" and math.isnan(float(fill))


def _new_layout(
    call: Call, source: Any, factors: Shape, run: Run, keeps_nan: bool, place: Place, given: dict[str, Any]
) -> dict[str, Any]:
    """Automatic shards, or without them automatic chunks, end where the cores of the windows do.

    If it `keeps_nan`, that is the fill value of floats, so that what is skipped does not turn into plausible zeros.
    """
    layout = like_source(source, dtype_of(source), given)
    if keeps_nan and kind_of(as_dtype(layout["dtype"])) == "f":
        layout.setdefault("fill_value", math.nan)
    chunks, shards = layout.get("chunks", "auto"), layout.get("shards", DEFAULT)
    is_free = is_auto(shards) or (is_auto(chunks) and (shards is None or shards is DEFAULT))
    if not (call.block_shape and is_free) or "serializer" in layout or _continues_earlier_version(run, place):
        return layout
    shape, dtype = as_lengths(layout["shape"], "shape"), as_dtype(layout["dtype"])
    usual = choose_grids(shape, dtype, chunks, shards, format_for(place, layout.get("zarr_format")) == 3)
    if not all(shape) or dtype.hasobject:
        return layout
    steps = call.channels.inserted(tuple(map(int.__floordiv__, call.steps, factors)), 1, shape)
    units = usual.inner if usual.inner and not is_auto(chunks) else (1,) * len(shape)
    ends = [-(-size // unit) * unit for size, unit in zip(shape, units, strict=True)]
    lengths = list(map(min, map(math.lcm, steps, units), ends))
    if not is_auto(chunks) and math.prod(lengths) * dtype.itemsize > _MOST_SHARD_GROWTH * SHARD_BYTES:
        return layout
    # The shortest axis grows first, for as long as the whole is no larger than usual.
    most_items, least = math.prod(usual.stored.largest_shape), tuple(lengths)
    while growing := [
        axis for axis, n in enumerate(lengths) if n < ends[axis] and 2 * math.prod(lengths) <= most_items
    ]:
        axis = min(reversed(growing), key=lengths.__getitem__)
        lengths[axis] = min(2 * lengths[axis], -(-ends[axis] // least[axis]) * least[axis])
    if usual.inner is None:  # a chunk that would be too large is divided
        return layout | {"chunks": choose_grids(shape, dtype, "auto", lengths, may_shard=True).inner}
    return layout | {"shards": lengths}


def _output(target: ArrayTarget, keywords: Mapping[str, Any], factors: Shape, units: Shape) -> Output:
    may_cast = target.new is None or keywords.get("dtype") is not None
    is_blank = target.new is not None and not keeps_empty_chunks(target.context)
    return Output(target.context, factors, units, may_cast, is_blank)


def _check_targets(targets: Sequence[ArrayTarget], call: Call) -> None:
    for first, second in combinations((target.place for target in targets), 2):
        if holds(first, second) or holds(second, first):
            raise ValueError(f"the targets {first.name} and {second.name} are one, or one lies within the other")
    for target in targets if call.blend else ():
        if kind_of(dtype := target.context.metadata.dtype) not in "biufc":
            raise TypeError(f"{target.context.name}: only numbers can be blended, not {dtype}")


def _hazard(sources: Sequence[Source], call: Call, run: Run) -> str | None:
    """In place, each item must be read only by the block that writes it, and that block must run only once."""
    reasons = {
        "a halo": any(call.halo),
        "block_shape": call.block_shape is not None,
        "a view that moves items": any(isinstance(source, StoredSource) and not source.is_whole for source in sources),
        "resume, which may do a block twice": run.resume,
        "a client, which may do a block twice": run.client is not None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
