"""`array[selection] = values`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from zarr_gpu.codecs.chain import Chain
from zarr_gpu.engine.cache.chunk_cache import changing
from zarr_gpu.engine.job import Field
from zarr_gpu.engine.replacement import writing_in_place
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write.chunks import ChunkEditor
from zarr_gpu.engine.write.growth import ArrayGrewError, ShapeWatch
from zarr_gpu.engine.write.job import Job, make_job
from zarr_gpu.engine.write.rehearsal import Rehearsal, may_refuse_values, refusing_codecs
from zarr_gpu.engine.write.sink import Sink
from zarr_gpu.engine.write.values import assignable, broadcast, field_values
from zarr_gpu.errors import ReadOnlyError, ZarrError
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
    except (TypeError, ValueError, OverflowError) as error:
        if not isinstance(error, ZarrError):
            error.add_note(f"while writing to {stored.name}")  # NumPy's and the codecs' errors keep their class
        raise


@letting_go()
def _assign(stored: StoredArray, selection: Selection, values: Any, field: Field) -> None:
    from zarr_gpu.engine.write.routes import write_fields, write_values  # a reader never loads the encoders

    dtype, plan = stored.metadata.dtype, plan_selection(selection, stored.layout.grid)
    if field is None:
        values = broadcast(assignable(values, dtype, selection), selection.shape, plan.shape)
        route: Route = partial(write_values, values)
    else:
        route = partial(write_fields, field_values(values, dtype, field, selection, plan.shape))
    if selection.size:
        with writing_in_place(stored, selection) if stored.has_document else nullcontext():
            _write(stored, plan, route, whole_items=field is None)


def _write(stored: StoredArray, plan: Plan, route: Route, whole_items: bool) -> None:
    watch = ShapeWatch(stored)

    def run(writer: Writer, encoder: Chain | None = None) -> None:
        with closing(Sink(job, writer, watch, ChunkEditor(stored, encoder, not is_tried))) as sink:
            route(job, sink)

    job, is_tried = make_job(stored, plan, stored.metadata.shape, whole_items), False
    if len(job.keys) > 1 and may_refuse_values(stored) and not stored.label:  # a staged array goes if a write fails
        run(Rehearsal(stored.store), encoder := refusing_codecs(stored))
        untried = stored.layout.chain.stages[len(encoder.stages) :]
        is_tried = bool(job.covered[0].all()) and not any(stage.is_checked for stage in untried)
    with changing(stored.name, plan.chunks), stored.store.writing(stored.options.durable) as writer:
        # Once an axis has grown, nothing is covered thanks to its edge, so there is at most a further turn per axis.
        while True:
            if job.overhangs.any() and (bounds := watch.bounds()) != job.bounds:
                job, is_tried = make_job(stored, plan, bounds, whole_items), False
            with suppress(ArrayGrewError):
                return run(writer)
