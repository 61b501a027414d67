"""Resizes an array and appends to it, starting from the shape that is stored now and not from the one that was opened.

Changes of shape hold the array's lease, one at a time. A change that can leave values outside the shape notes that in
the lease, so that the next holder clears them after an interruption.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from zarr_gpu.engine.coherence import check_document, check_in_place
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write import discard_outside
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.place import Place, with_documents
from zarr_gpu.metadata import nczarr
from zarr_gpu.metadata.fields import Document, as_shape, naming
from zarr_gpu.metadata.grid import extend_grid, write_grid
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.plan.selection import Selection, numpy_index
from zarr_gpu.stores.lease import Lease, leased
from zarr_gpu.tables import Shape
from zarr_gpu.threads import cleaning_up


class _ShapeChangedError(Exception):
    """Another writer has resized the array since we read its metadata."""


class _NothingToWriteError(Exception):
    """The metadata was locked only to keep others from changing it."""


@contextmanager
def reshaping(context: ArrayContext) -> Iterator[Lease]:
    """Hold the array's lease for a change of shape. First clear what an interrupted change has left."""
    check_in_place(context)  # or the lease would be left where there is no array
    _check_resizable(context)
    with leased(context.store, context.prefix) as lease:
        if lease.note:
            with suppress(MetadataError):  # the note may be anything
                planned = as_shape(lease.note.get("shape", lease.note.get("old_shape")), "shape")
                if len(planned) == len(context.metadata.shape):
                    current = _stored_now(context)
                    _clear_outside(current, _reshaped(current, planned))
            lease.note = None
        yield lease


def announce(lease: Lease, shape: Shape) -> None:
    """Note the coming shape before values are written beyond the end, so that other writers keep them."""
    lease.note = {"shape": list(shape)}
    lease.write(durable=False)


def append(
    context: ArrayContext, lease: Lease, block: Shape, axis: int, write: Callable[[ArrayContext, Selection], None]
) -> ArrayContext:
    """Write the values beyond the array's end, where no reader looks, and only then store the longer shape."""
    lease.check()
    current = _stored_now(context)
    shape = _longer_shape(current, block, axis)
    longer = replace(_reshaped(current, shape), has_document=False)  # the caller holds the node lock
    region = (slice(None),) * axis + (slice(current.metadata.shape[axis], None),)
    grows_first, has_grown = context.store.hides_outside_shape, False  # Icechunk takes no chunk outside the shape

    def choose(now: ArrayContext) -> ArrayContext:
        nonlocal has_grown
        if now.metadata.shape != current.metadata.shape:
            raise ValueError(f"{context.name} was resized by another library during this append")
        lease.check()
        has_grown = True
        return _reshaped(now, shape)

    try:
        announce(lease, shape)
        grown = _change_shape(context, choose)[1] if grows_first else None
        write(longer, numpy_index(region, shape))
        grown = grown or _change_shape(context, choose)[1]
        lease.note = None
        return grown
    except BaseException:
        with cleaning_up():  # or else the note stays for the next writer
            lease.check()
            if has_grown and (now := _stored_now(context)).metadata.shape == shape:
                resize(now, current.metadata.shape)
            elif not grows_first:
                _clear_outside(_stored_now(context), longer)
            lease.note = None
        raise


def resize_with_note(context: ArrayContext, lease: Lease, shape: Shape) -> ArrayContext:
    """Call `resize`, with a note from which the lease's next holder finishes an interrupted shrink."""
    old = check_in_place(context)
    if not any(new < length for new, length in zip(shape, old, strict=True)):
        return resize(context, shape)
    try:
        lease.note = {"old_shape": list(old)}
        lease.write(durable=False)
        resized = resize(context, shape)
    except BaseException:
        with cleaning_up():
            if check_in_place(context) == old:
                lease.note = None
        raise
    lease.note = None
    return resized


def resize(context: ArrayContext, shape: Shape) -> ArrayContext:
    """Store a new shape. Chunks are deleted after the shape has shrunk, and any that remain before it grows."""

    def choose(current: ArrayContext) -> ArrayContext:
        now, known = current.metadata.shape, context.metadata.shape
        if any(length > max(new, seen) for length, new, seen in zip(now, shape, known, strict=True)):
            raise ValueError(
                f"{context.name} has grown from {known} to {now} since it was opened, so resizing it to {shape} "
                "would cut off values that this open array has not seen; open it again"
            )
        _clear_outside(current, resized := _reshaped(current, shape))
        if current.store.hides_outside_shape:  # Icechunk, where nobody sees a change before the commit
            discard_outside(current, shape, lambda: None)
        return resized

    before, after = _change_shape(context, choose)
    if any(new < old for new, old in zip(shape, before.metadata.shape, strict=True)):

        def clear(document: Document | None) -> Document | None:
            _clear_outside(_current(after, document), before)
            raise _NothingToWriteError

        try:
            with suppress(_NothingToWriteError):
                _update(context, clear)
        except Exception as error:
            error.add_note(f"{context.name} now has shape {shape}, but not all that was cut off has been removed")
            raise
    return after


def reserve(context: ArrayContext, block: Shape, axis: int) -> ArrayContext:
    """Grow the array by a block that no other appender gets: the last `block[axis]` positions of the result."""
    return _change_shape(context, lambda current: _reshaped(current, _longer_shape(current, block, axis)))[1]


def _longer_shape(context: ArrayContext, block: Shape, axis: int) -> Shape:
    now = context.metadata.shape
    if (*block[:axis], now[axis], *block[axis + 1 :]) != now:
        raise ValueError(f"{context.name} has shape {now}; values of shape {block} do not fit along axis {axis}")
    return (*now[:axis], now[axis] + block[axis], *now[axis + 1 :])


def _check_resizable(context: ArrayContext) -> None:
    place = Place(context.store, context.path)
    if nczarr.dimension_names(context.metadata) is not None:
        raise UnsupportedError(f"{place.name} cannot be resized: netCDF shares its dimensions with other arrays")
    if place.read(file_of(2 if context.metadata.format == 3 else 3, "array")) is not None:
        raise UnsupportedError(f"{place.name} cannot be resized: it has both v2 and v3 metadata for the same chunks")


def _change_shape(
    context: ArrayContext, choose: Callable[[ArrayContext], ArrayContext]
) -> tuple[ArrayContext, ArrayContext]:
    """Store the shape of `choose(current)` atomically, and return the array before and after."""
    place = Place(context.store, context.path)
    before = after = context

    def change(document: Document | None) -> Document:
        nonlocal before, after
        before = _current(context, document)
        after = choose(before)
        return after.metadata.document

    with refreshing_copies(place, context.options.durable):
        _update(context, change)
    return before, after


def _update(context: ArrayContext, change: Callable[[Document | None], Document | None]) -> None:
    """Update the array's metadata file, and start again whenever another writer has changed the shape meanwhile."""
    place = Place(context.store, context.path)
    while True:
        with suppress(_ShapeChangedError):
            return place.update(file_of(context.metadata.format, "array"), change, context.options.durable)


def _clear_outside(current: ArrayContext, other: ArrayContext) -> None:
    """Reset what is stored outside the array's shape and inside that of `other`."""
    shape, document = current.metadata.shape, current.metadata.document

    def check_unchanged() -> None:
        # An object store does not lock the document, so what we found may be another writer's new values.
        now = Place(current.store, current.path).read(file_of(current.metadata.format, "array"))
        if now is None or now.get("shape") != document["shape"]:
            raise _ShapeChangedError

    if (extent := tuple(map(max, shape, other.metadata.shape))) != shape:
        discard_outside(other if extent == other.metadata.shape else _reshaped(current, extent), shape, check_unchanged)


def _stored_now(context: ArrayContext) -> ArrayContext:
    return _current(context, Place(context.store, context.path).read(file_of(context.metadata.format, "array")))


def _current(context: ArrayContext, document: Document | None) -> ArrayContext:
    check_document(context, document)
    return with_documents(context, document or {}, context.metadata.attributes)


def reshaped(context: ArrayContext, shape: Shape) -> ArrayContext:
    """Return the array with a shape that is not stored, so that values can be written before it grows."""
    result = _reshaped(context, shape)
    return replace(result, metadata=replace(result.metadata, is_stored=False))


def _reshaped(context: ArrayContext, shape: Shape) -> ArrayContext:
    metadata, grids = context.metadata, context.layout.grids
    with naming(context.name):
        document = metadata.document | {"shape": list(as_shape(list(shape), "shape"))}
    grid = extend_grid(metadata.grid, shape, grids[1].largest_shape if grids[1:] else (1,) * len(shape))
    if grid != metadata.grid or 0 in metadata.shape:  # an empty axis may have had chunks of no length
        document |= {"chunks": list(grid.largest_shape)} if metadata.format == 2 else {"chunk_grid": write_grid(grid)}
    result = with_documents(context, document, context.metadata.attributes)
    if grid != metadata.grid:
        result.layout.check_writable()
    return result
