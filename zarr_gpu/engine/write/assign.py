"""`array[selection] = values`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from zarr_gpu.engine.cache.chunk_cache import changing
from zarr_gpu.engine.inventory import occupancy
from zarr_gpu.engine.job import Field
from zarr_gpu.engine.replacement import writing_in_place
from zarr_gpu.engine.stored import StoredArray, out_of_memory
from zarr_gpu.engine.write.casts import assign
from zarr_gpu.engine.write.chunks import ChunkEditor, keeps_empty_chunks
from zarr_gpu.engine.write.growth import ArrayGrewError, ShapeWatch
from zarr_gpu.engine.write.job import Job, make_job
from zarr_gpu.engine.write.rehearsal import Rehearsal, may_refuse_values, refusing_codecs
from zarr_gpu.engine.write.sink import Sink
from zarr_gpu.engine.write.values import assignable, broadcast, distinct, field_values, reshaped
from zarr_gpu.errors import ReadOnlyError, ZarrError
from zarr_gpu.plan.parts import split_selection
from zarr_gpu.plan.pieces import Plan
from zarr_gpu.plan.planner import plan_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import Writer
from zarr_gpu.threads import letting_go

Route = Callable[[Job, Sink], None]


def check_writable(stored: StoredArray) -> None:
    if stored.metadata.format == "n5":
        raise ReadOnlyError(f"{stored.name} is an N5 data set, which can only be read")
    if stored.options.read_only:
        raise ReadOnlyError(f'{stored.name} is open for reading; open it with mode "r+" to write')


def write_selection(stored: StoredArray, selection: Selection, values: Any, field: Field = None) -> None:
    """Broadcasts and casts as NumPy's assignment does. Values that are refused change nothing."""
    check_writable(stored)
    with naming_target(stored):
        _assign(stored, selection, values, field)


@contextmanager
def naming_target(stored: StoredArray) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(stored, error) from error.__cause__
    except (TypeError, ValueError, OverflowError) as error:
        if not isinstance(error, ZarrError):
            error.add_note(f"while writing to {stored.name}")  # NumPy's and the codecs' errors keep their class
        raise


@letting_go()
def _assign(stored: StoredArray, selection: Selection, values: Any, field: Field) -> None:
    from zarr_gpu.engine.write.routes import write_fields, write_values  # a reader never loads the encoders

    dtype, shape = stored.metadata.dtype, selection.shape
    if field is None:
        values = broadcast(assignable(values, dtype, selection), shape)
    else:
        values = field_values(values, dtype, field, selection)

    def planned(box: tuple[slice, ...], part: Selection) -> tuple[Plan, Route]:
        plan = plan_selection(part, stored.layout.grid)
        if field is None:
            return plan, partial(write_values, reshaped(values[box] if box else values, plan.shape))
        columns = {name: each[(*box, ...)].reshape(plan.shape + dtype[name].shape) for name, each in values.items()}
        return plan, partial(write_fields, columns)

    def each_part() -> Iterator[tuple[Plan, Route]]:
        """Where nothing is stored, the fill value need not be written."""
        is_needed = occupancy(stored) if field is None and _is_only_fill(stored, values) else lambda _: True
        parts = split_selection(selection, stored.layout.grids) or ()
        return (planned(box, part) for box, part in parts if is_needed(part))

    if selection.size:
        with writing_in_place(stored, selection) if stored.has_document else nullcontext():
            if split_selection(selection, stored.layout.grids) is None:
                _write(stored, *planned((), selection), whole_items=field is None)
            else:
                _write_parts(stored, each_part, whole_items=field is None)


def _is_only_fill(stored: StoredArray, values: Any) -> bool:
    item, fill = distinct(values), stored.metadata.fill
    if keeps_empty_chunks(stored) or not isinstance(item, np.ndarray) or item.size > 1 or fill.dtype.hasobject:
        return False
    assign(stack := np.empty(1, fill.dtype), item.reshape(1))
    return stack.tobytes() == fill.tobytes()


def _is_rehearsed(stored: StoredArray) -> bool:
    return may_refuse_values(stored) and not stored.label  # a staged array goes if a write fails


def _rehearse(job: Job, route: Route) -> bool:
    """Returns whether the write itself then need not check its chunks again."""
    stored, encoder = job.stored, refusing_codecs(job.stored)
    with closing(Sink(job, Rehearsal(stored.store), ShapeWatch(stored), ChunkEditor(stored, encoder))) as sink:
        try:
            route(job, sink)
        except ArrayGrewError:  # a merge has met an append; the write plans again, and checks for itself
            return False
    untried = stored.layout.chain.stages[len(encoder.stages) :]
    return bool(job.covered[0].all()) and not any(stage.is_checked for stage in untried)


def _write(stored: StoredArray, plan: Plan, route: Route, whole_items: bool) -> None:
    job = make_job(stored, plan, stored.metadata.shape, whole_items)
    is_tried = len(job.keys) > 1 and _is_rehearsed(stored) and _rehearse(job, route)
    with changing(stored.name, plan.chunks), stored.store.writing(stored.options.durable) as writer:
        _store(job, route, writer, whole_items, is_tried)


def _write_parts(stored: StoredArray, parts: Callable[[], Iterator[tuple[Plan, Route]]], whole_items: bool) -> None:
    for plan, route in parts() if _is_rehearsed(stored) else ():
        _rehearse(make_job(stored, plan, stored.metadata.shape, whole_items), route)
    with changing(stored.name), stored.store.writing(stored.options.durable) as writer:
        for plan, route in parts():
            _store(make_job(stored, plan, stored.metadata.shape, whole_items), route, writer, whole_items, False)


def _store(job: Job, route: Route, writer: Writer, whole_items: bool, is_tried: bool) -> None:
    stored, watch = job.stored, ShapeWatch(job.stored)
    # Once an axis has grown, nothing is covered thanks to its edge, so there is at most a further turn per axis.
    while True:
        if job.overhangs.any() and (bounds := watch.bounds()) != job.bounds:
            job, is_tried = make_job(stored, job.plan, bounds, whole_items), False
        editor = ChunkEditor(stored, checks=not is_tried)
        with suppress(ArrayGrewError), closing(Sink(job, writer, watch, editor)) as sink:
            return route(job, sink)
