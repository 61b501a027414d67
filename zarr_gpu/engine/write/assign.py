"""`array[selection] = values`, from the top.

`write_selection` brings the values to the selection's shape and plans it. If a codec may refuse some values, a dry run
tries them all before anything is stored. `_write_values` then takes the device route (`device.py`) or the host route
(`host.py`), and either hands its encoded chunks to an `ObjectSink`, which stores the objects.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine import waves
from zarr_gpu.engine.cache import changing
from zarr_gpu.engine.coherence import ArrayGrewError, ShapeWatch, writing_in_place
from zarr_gpu.engine.context import ArrayContext, out_of_memory
from zarr_gpu.engine.inventory import occupancy
from zarr_gpu.engine.job import Field
from zarr_gpu.engine.route import take_encoder
from zarr_gpu.engine.write.chunks import ArraySource, ChunkEditor, FieldSource, keeps_empty_chunks
from zarr_gpu.engine.write.device import WaveMaker, WaveWriter
from zarr_gpu.engine.write.host import write_on_host
from zarr_gpu.engine.write.job import WriteJob, make_write_job
from zarr_gpu.engine.write.sink import ObjectSink
from zarr_gpu.engine.write.values import assign, assignable, broadcast, distinct, field_values, reshaped, whole_on_host
from zarr_gpu.errors import ReadOnlyError, ZarrError
from zarr_gpu.plan.planner import ChunkPlan, plan_selection, split_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import Buffer, Parts, Store, Upload, Writer
from zarr_gpu.tables import Values
from zarr_gpu.threads import release_locks_on_interrupt
from zarr_gpu.tuning import tuning

# Values this much smaller than a wave cross the bus in one copy.
_SMALL_VALUES_SHARE = 8

#: Writes the values of one plan, given its job and a sink.
WriteStep = Callable[[WriteJob, ObjectSink], None]


def check_writable(context: ArrayContext) -> None:
    if context.metadata.format == "n5":
        raise ReadOnlyError(f"{context.name} is an N5 data set, which can only be read")
    if context.options.read_only:
        raise ReadOnlyError(f'{context.name} is open for reading; open it with mode "r+" to write')


def write_selection(context: ArrayContext, selection: Selection, values: Any, field: Field = None) -> None:
    """Write the values, broadcast and cast as in NumPy's assignment. Values that are refused change nothing."""
    check_writable(context)
    with naming_target(context):
        _assign(context, selection, values, field)


@contextmanager
def naming_target(context: ArrayContext) -> Iterator[None]:
    """Add the array's name to the errors of NumPy and the codecs, which keep their class."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(context, error) from error.__cause__
    except (TypeError, ValueError, OverflowError) as error:
        if not isinstance(error, ZarrError):
            error.add_note(f"while writing to {context.name}")
        raise


@release_locks_on_interrupt()
def _assign(context: ArrayContext, selection: Selection, values: Any, field: Field) -> None:
    dtype, shape = context.metadata.dtype, selection.shape
    if field is None:
        values = broadcast(assignable(values, dtype, selection), shape)
    else:
        values = field_values(values, dtype, field, selection)

    def planned(box: tuple[slice, ...], part: Selection) -> tuple[ChunkPlan, WriteStep]:
        plan = plan_selection(part, context.layout.grid)
        if field is None:
            return plan, partial(_write_values, reshaped(values[box] if box else values, plan.shape))
        columns = {name: each[(*box, ...)].reshape(plan.shape + dtype[name].shape) for name, each in values.items()}
        return plan, partial(_write_fields, columns)

    def each_part() -> Iterator[tuple[ChunkPlan, WriteStep]]:
        """Plan each part, leaving out those that would only write the fill value where nothing is stored."""
        is_needed = occupancy(context) if field is None and _is_only_fill(context, values) else lambda _: True
        parts = split_selection(selection, context.layout.grids) or ()
        return (planned(box, part) for box, part in parts if is_needed(part))

    if selection.size:
        with writing_in_place(context, selection) if context.has_document else nullcontext():
            if split_selection(selection, context.layout.grids) is None:
                _write(context, *planned((), selection), whole_items=field is None)
            else:
                _write_parts(context, each_part, whole_items=field is None)


def _is_only_fill(context: ArrayContext, values: Any) -> bool:
    item, fill = distinct(values), context.metadata.fill
    if keeps_empty_chunks(context) or not isinstance(item, np.ndarray) or item.size > 1 or fill.dtype.hasobject:
        return False
    assign(stack := np.empty(1, fill.dtype), item.reshape(1))
    return stack.tobytes() == fill.tobytes()


def _write(context: ArrayContext, plan: ChunkPlan, step: WriteStep, whole_items: bool) -> None:
    job = make_write_job(context, plan, context.metadata.shape, whole_items)
    is_tried = len(job.keys) > 1 and _needs_dry_run(context) and _dry_run(job, step)
    with changing(context.name, plan.chunks), context.store.writing(context.options.durable) as writer:
        _store(job, step, writer, whole_items, is_tried)


def _write_parts(
    context: ArrayContext, parts: Callable[[], Iterator[tuple[ChunkPlan, WriteStep]]], whole_items: bool
) -> None:
    """Write a selection that has too many chunks for one plan."""
    for plan, step in parts() if _needs_dry_run(context) else ():
        _dry_run(make_write_job(context, plan, context.metadata.shape, whole_items), step)
    with changing(context.name), context.store.writing(context.options.durable) as writer:
        for plan, step in parts():
            job = make_write_job(context, plan, context.metadata.shape, whole_items)
            _store(job, step, writer, whole_items, is_tried=False)


def _store(job: WriteJob, step: WriteStep, writer: Writer, whole_items: bool, is_tried: bool) -> None:
    """Run the step, and again with wider bounds if another writer has appended meanwhile."""
    context, watch = job.context, ShapeWatch(job.context)
    # Once an axis has grown, nothing is covered thanks to its edge, so there is at most one more try for each axis.
    while True:
        if job.overhangs.any() and (bounds := watch.bounds()) != job.bounds:
            job, is_tried = make_write_job(context, job.plan, bounds, whole_items), False
        editor = ChunkEditor(context, checks=not is_tried)
        with suppress(ArrayGrewError), closing(ObjectSink(job, writer, watch, editor)) as sink:
            return step(job, sink)


def _write_fields(fields: dict[str, Values], job: WriteJob, sink: ObjectSink) -> None:
    write_on_host(job, sink, FieldSource(job, fields), 0, len(job.shapes))


def _write_values(values: Any, job: WriteJob, sink: ObjectSink) -> None:
    """Encode and store the values by either route. They are a NumPy or CuPy array of the plan's shape."""
    with take_encoder(job, values) as chosen:
        if chosen is not None:
            gpu, encoder = chosen
            # NumPy takes any byte but 0 for true, and Zarr allows only 1, which a cast from numbers gives.
            numbers = values.view(np.uint8) if values.dtype == job.context.metadata.dtype == np.bool_ else values
            if _fits(gpu, maker := WaveMaker(job, numbers, encoder)):
                return WaveWriter(gpu, maker, sink).run()
        on_device = is_device_array(values)
        is_large = on_device and distinct(values).nbytes * _SMALL_VALUES_SHARE > tuning.wave_bytes
        if is_large and _fits(gpu_of(values), maker := WaveMaker(job, values, None)):
            return WaveWriter(gpu_of(values), maker, sink).run()
        source = ArraySource(job, whole_on_host(values) if on_device else values)
        return write_on_host(job, sink, source, 0, len(job.shapes))


def _fits(gpu: Gpu, maker: WaveMaker) -> bool:
    return waves.fits(gpu, int(maker.costs.device_bytes.max()), int(maker.costs.pinned_bytes.max()))


def may_refuse_values(context: ArrayContext) -> bool:
    """Whether encoding may raise. An array of objects takes anything, and only its codec finds out what it is."""
    return context.metadata.dtype.kind == "O" or context.layout.chain.may_refuse_values


def _refusing_codecs(context: ArrayContext) -> CodecChain:
    """The chain up to its last codec that may refuse values. The compressors after that take most of the time."""
    chain = context.layout.chain
    if context.metadata.dtype.kind == "O":
        return chain
    last = max(position for position, stage in enumerate(chain.stages) if stage.may_refuse_values)
    return CodecChain(chain.axes, chain.stored_dtype, chain.stages[: last + 1])


class _DryRunWriter(Writer, Upload):
    """Stores nothing. Old values are read, since a difference from them may be what is refused."""

    def __init__(self, store: Store) -> None:
        self._store = store.uncached

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        return self

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        change(*self._store.read([key], limit_bytes))

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    replace = append = commit = abort = _ignore


def _needs_dry_run(context: ArrayContext) -> bool:
    return may_refuse_values(context) and not context.label  # a staged array goes if a write fails


def _dry_run(job: WriteJob, step: WriteStep) -> bool:
    """Encode everything and store nothing. Returns whether the write itself then need not check its chunks again."""
    context, encoder = job.context, _refusing_codecs(job.context)
    sink = ObjectSink(job, _DryRunWriter(context.store), ShapeWatch(context), ChunkEditor(context, encoder))
    with closing(sink):
        try:
            step(job, sink)
        except ArrayGrewError:  # a merge has met an append; the write plans again, and checks for itself
            return False
    untried = context.layout.chain.stages[len(encoder.stages) :]
    return bool(job.covered[0].all()) and not any(stage.is_checked for stage in untried)
