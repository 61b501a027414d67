"""`map_blocks`: a function of whole arrays, applied to arrays larger than memory."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.sources import Source, StoredSource, block_source
from zarr_gpu.engine.results import check_destination
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.hierarchy.handle import OPTION_KEYWORDS
from zarr_gpu.hierarchy.new.array import KEYWORDS, plan_array
from zarr_gpu.hierarchy.new.grids import as_lengths
from zarr_gpu.hierarchy.new.sources import dtype_of
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.imaging.map_job import Call, Channels, MapJob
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
from zarr_gpu.tables import Shape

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
        stored, node = opened_for_job(target, creation, bool(resume)), None
    else:
        options = creation_options(layout, *arrays)
        place, device = place_for(target, path, storage_options), options.device
        check_apart(map(place_of, arrays), place)
        writing = replace(options, durable=options.durable or bool(resume))
        node, stored = plan_array(place, writing, **_like(arrays[0], layout))
    sources = [block_source(array) for array in arrays]
    channels = _channels(channel_axis, [source.shape for source in sources], stored)
    halo, block_shape = _extents(halo, block_shape, channels)
    threads = _threads(threads, is_model=block_shape is not None or framework is not None or client is not None)
    call = Call(function, channels, halo, block_shape, _checked_pad(pad), pass_region, framework, threads, may_cast)
    job = MapJob(call, sources, stored, device, run.room_bytes(device))
    if node is None:
        run.start([job], OpenTarget(stored, _hazard(sources, call, run)), arrays)
    else:
        run.start([job], NewTarget(place, {"": node}, overwrite, stored.options.durable), arrays)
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


def _channels(axis: int | None, shapes: list[Shape], target: StoredArray) -> Channels:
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
