"""`label`: numbers the connected components of an array of any size.

The array is cut into tiles, and SciPy or cupyx labels each together with the plane of items before it along every axis.
So any two neighbouring items lie within one tile, and adjacent tiles have a face in common. A first pass, the survey,
counts each tile's parts and joins those that meet in a face. A second labels the tiles again, and writes the final ids.

Components are numbered by their first tile, and within it in C order. The tiles follow from the layout and the memory,
and not from who computes them.
"""

import math
import operator
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, Unpack

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import as_array, export, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.occupancy import SparseSource, blocks_near, listed
from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, ReductionJob, Write, blocks_of, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, block_source, new_block
from zarr_gpu.engine.blocks.tiling import Box, choose_tiling, items_with_halo, shape_of, within
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.chunks import keeps_empty_chunks
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy import staging
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import check_finished, stored_marks
from zarr_gpu.imaging.journal import digest, source_state
from zarr_gpu.imaging.progress import Report, reporting
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import name_of, one_array
from zarr_gpu.imaging.targets import TargetKeywords, array_target, like_source
from zarr_gpu.imaging.tiles import even_parts
from zarr_gpu.limits import GiB
from zarr_gpu.metadata.dtypes import kind_of
from zarr_gpu.tables import Flags, Shape, Table, offsets_of, sort_rows
from zarr_gpu.threads import cleaning_up, core_count, parallel_map

# A cube of this many items has a twentieth of them in its faces, and a block has enough of them for the threads.
_TILE_ITEMS = 1 << 21
# A tile takes about this much for each item while it is labelled. Those in work take half of the room at most.
_TILE_ITEM_BYTES = 32
# The neighbourhood has 3 ** rank entries.
_MOST_AXES = 12
_MOST_SAVED_BYTES = 1 * GiB


class Survey(NamedTuple):
    """What is needed of a tile that has parts. It is one table, so that it can be stored as it is."""

    corner: Shape
    parts: int
    #: Along each axis, the labels in the tile's first and last plane, one for each run of items.
    faces: list[Table]

    def table(self) -> Table:
        return np.concatenate([[*self.corner, self.parts, *map(len, self.faces)], *self.faces], dtype=np.int64)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.table().data)


def _surveys_in(table: Table, rank: int) -> Iterator[Survey]:
    """From the tables of several, back to back."""
    while len(table):
        head, table = table[: 3 * rank + 1].tolist(), table[3 * rank + 1 :]
        *faces, table = np.split(table, np.cumsum(head[rank + 1 :], dtype=np.int64))
        yield Survey(tuple(head[:rank]), head[rank], faces)


class SourceChangedError(ValueError):
    """Two looks at the same items have found other parts."""

    def __init__(self, name: str, corner: Shape) -> None:
        super().__init__(name, corner)

    def __str__(self) -> str:
        return "{} has changed near {} while it was being labelled".format(*self.args)


class _TooManyError(ValueError):
    """The target's type cannot hold the ids."""


@dataclass
class Numbering:
    """The final ids. Parts are counted from 0 through the tiles in C order; a component's root is its first part."""

    #: By corner: the tile's first part, and the checksum of its survey.
    tiles: dict[Shape, tuple[int, int]] = field(default_factory=dict)
    joined: Table = field(default_factory=lambda: np.empty(0, np.int64))  # the parts that are not roots, sorted
    roots: Table = field(default_factory=lambda: np.empty(0, np.int64))  # of those
    count: int = 0

    def ids(self, first: int, count: int) -> Table:
        """Of a tile's labels, the background's included."""
        roots, (begin, end) = np.arange(first, first + count), self.joined.searchsorted([first, first + count])
        is_joined = np.zeros(count, bool)
        is_joined[own := self.joined[begin:end] - first] = True
        ids = roots - begin - is_joined.cumsum() + 1
        ids[own] = self.roots[begin:end] - self.joined.searchsorted(self.roots[begin:end]) + 1
        return np.r_[0, ids]


class Joiner:
    """Takes the surveys in any order, and keeps a face only until its twin arrives."""

    def __init__(self, name: str) -> None:
        self._name, self._parts = name, 0
        self._tiles, self._links = array("q"), array("q")  # with parts counted in the order of arrival
        self._faces: dict[tuple[int, Shape], Table] = {}

    def add(self, survey: Survey, stops: Shape) -> None:
        corner = survey.corner
        self._tiles.extend([*corner, self._parts, survey.parts, survey.checksum])
        for index, face in enumerate(survey.faces):
            if not len(face):
                continue
            axis, is_last = divmod(index, 2)
            key = axis, (*corner[:axis], (stops if is_last else corner)[axis], *corner[axis + 1 :])
            if (twin := self._faces.pop(key, None)) is None:
                self._faces[key] = face + (self._parts - 1)
            elif len(twin) != len(face):
                raise SourceChangedError(self._name, corner)
            else:
                order, is_new = sort_rows([twin - twin.min(), face], len(face))
                distinct = order[is_new]
                self._links.frombytes(np.column_stack([twin[distinct], face[distinct] + (self._parts - 1)]).tobytes())
        self._parts += survey.parts

    def finish(self, numbering: Numbering, rank: int) -> None:
        from scipy.sparse import coo_array, csgraph

        for _, corner in self._faces:
            raise SourceChangedError(self._name, corner)
        tiles = np.frombuffer(self._tiles, np.int64).reshape(-1, rank + 3)
        corners, (arrived, counts, checksums) = tiles[:, :rank], tiles[:, rank:].T
        order, firsts = sort_rows(list(corners.T), len(tiles))[0], np.empty_like(counts)
        firsts[order] = offsets_of(counts[order])
        links = np.frombuffer(self._links, np.int64)
        links += (firsts - arrived)[arrived.searchsorted(links, "right") - 1]
        parts = np.unique(links)
        ends = parts.searchsorted(links).astype(np.int32 if len(parts) < 1 << 31 else np.int64)
        del links, self._links
        if len(parts):
            graph = coo_array((np.ones(len(ends) // 2, bool), (ends[::2], ends[1::2])), (len(parts),) * 2)
            components = csgraph.connected_components(graph, directed=False)[1]
            roots = parts[np.unique(components, return_index=True)[1][components]]
            numbering.joined, numbering.roots = parts[roots != parts], roots[roots != parts]
        rows = zip(firsts.tolist(), checksums.tolist(), strict=True)
        numbering.tiles = dict(zip(map(tuple, corners.tolist()), rows, strict=True))
        numbering.count = self._parts - len(numbering.joined)


class LabelJob(BlockJob):
    """The second pass. It needs `numbering` to have been filled in."""

    def __init__(
        self, source: Source, name: str, target: ArrayContext, is_blank: bool, structure: Flags, device: str, room: int
    ) -> None:
        """Where a target that `is_blank` is not written, it reads as 0."""
        self.source, self.name, self.targets, self.device = source, name, [target], device
        self._structure, self.numbering, shape = structure, Numbering(), source.shape
        self.item_bytes, self._halo = target.metadata.dtype.itemsize, (1,) * len(shape)
        items = min(_TILE_ITEMS, max(room // 2 // _TILE_ITEM_BYTES, 1))
        self._threads = max(room // 2 // _TILE_ITEM_BYTES // items, 1)
        # Tiles are whole stored objects or parts of one, and blocks are whole tiles, whatever their size.
        self._cells = choose_tiling(shape, target.metadata.grid, self._halo, self._halo, items, items)
        lengths = [max(length, 1) for length in self._cells.largest_shape]
        while math.prod(lengths) > items:
            longest = lengths.index(max(lengths))
            lengths[longest] = -(-lengths[longest] // 2)
        self._tile_shape, most_bytes = tuple(lengths), max(self.item_bytes, source.dtype.itemsize)
        limits = usual_block_bytes(room // 2) // most_bytes, room // 4 // most_bytes
        self.tiling = choose_tiling(shape, self._cells.as_grid(), source.chunks, self._halo, *limits)
        self.identity = structure, self._cells.steps, self._tile_shape, self.tiling.steps
        self._stored, self._is_blank = None, is_blank
        if isinstance(source, SparseSource) and source.context.metadata.fill == 0:
            self._stored = blocks_near(source.occupancy.extents(), self.tiling, self._halo)

    def boxes(self) -> Iterator[tuple[int, Box]]:
        return self.stored_boxes() if self._is_blank else self.tiling.boxes()

    def stored_boxes(self) -> Iterator[tuple[int, Box]]:
        """The blocks that may have parts."""
        return self.tiling.boxes() if self._stored is None else iter(self._stored)

    def held_bytes(self, depth: int) -> int:
        items = items_with_halo(self.tiling.largest_shape, self._halo, self.source.shape)
        tile_bytes = min(self._threads, core_count()) * math.prod(self._tile_shape) * _TILE_ITEM_BYTES
        return (depth + 1) * items * (self.source.dtype.itemsize + self.item_bytes) + tile_bytes

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return [(self.source, _with_planes_before(box))]

    def tiles(self, box: Box) -> list[Box]:
        cells = map(self._cells.box_at, self._cells.numbers_in(box))
        return [tile for cell in cells for tile in even_parts(cell, self._tile_shape)]

    def threads(self, gpu: Gpu | None) -> int:
        return 1 if gpu is not None else min(self._threads, core_count())

    def labeled(self, tile: Box, box: Box, values: Any) -> tuple[Any, Survey | None]:
        """The labels of a tile of the block, without the planes before it, and its survey if it has parts."""
        wide = _with_planes_before(tile)
        mask = _foreground(values[(*within(wide, _with_planes_before(box)), ...)])
        if not mask.any():
            return None, None
        ndimage = import_module("cupyx.scipy.ndimage" if is_device_array(mask) else "scipy.ndimage")
        labels, parts = ndimage.label(mask, self._structure)
        faces = [
            self._face(labels, axis, end) if is_inner else np.empty(0, np.int64)
            for axis, (part, size) in enumerate(zip(tile, self.source.shape, strict=True))
            for end, is_inner in ((0, part.start > 0), (-1, part.stop < size))
        ]
        return labels[(*within(tile, wide), ...)], Survey(tuple(part.start for part in tile), int(parts), faces)

    def _face(self, labels: Any, axis: int, end: int) -> Table:
        """Neighbours along a row have one label in both tiles, so the first of each run stands for it."""
        plane = export(labels[(slice(None),) * axis + (end, ...)], "numpy")
        is_wanted = plane > 0
        if plane.ndim:
            along = labels.ndim - 1 - (axis == labels.ndim - 1)
            if self._structure[tuple(int(index != along) for index in range(labels.ndim))]:
                is_wanted[..., 1:] &= plane[..., :-1] == 0
        return plane[is_wanted].astype(np.int64)

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        dtype = self.targets[0].metadata.dtype
        block = new_block(shape_of(box), dtype, gpu if is_device_array(values[0]) else None)

        def fill(tile: Box) -> None:
            corner, (labels, survey) = tuple(part.start for part in tile), self.labeled(tile, box, values[0])
            first, checksum = self.numbering.tiles.get(corner, (0, None))
            if checksum != (survey and survey.checksum):
                raise SourceChangedError(self.name, corner)
            if survey is None:
                block[within(tile, box)] = 0
            else:
                ids = self.numbering.ids(first, survey.parts).astype(dtype)
                block[within(tile, box)] = (gpu_of(block).upload(ids) if is_device_array(block) else ids).take(labels)

        parallel_map(fill, self.tiles(box), self.threads(gpu))
        return [Write(self.targets[0], box, block)]


def _with_planes_before(box: Box) -> Box:
    return tuple(slice(max(part.start - 1, 0), part.stop) for part in box)


def _foreground(values: Any) -> Any:
    """Where the values are not zero, in C order, which SciPy then numbers in."""
    if is_device_array(values) and kind_of(values.dtype) == "f":  # CuPy would take a subnormal float for zero
        return values.copy().view(f"u{values.itemsize}") << np.uint8(1) != 0
    return values != 0


class SurveyJob(ReductionJob):
    """The first pass. The value of a block is the tables of its tiles' surveys, back to back."""

    def __init__(self, job: LabelJob) -> None:
        self._job, self.tiling, self.item_bytes, self.device = job, job.tiling, job.item_bytes, job.device

    def boxes(self) -> Iterator[tuple[int, Box]]:
        return self._job.stored_boxes()

    def held_bytes(self, depth: int) -> int:
        return self._job.held_bytes(depth)

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return self._job.inputs(box)

    def reduce(self, box: Box, values: list[Any], gpu: Gpu | None) -> Table:
        job = self._job
        surveys = parallel_map(lambda tile: job.labeled(tile, box, values[0])[1], job.tiles(box), job.threads(gpu))
        return np.concatenate([np.empty(0, np.int64), *(each.table() for each in surveys if each)])


class SavedSurveys:
    """The surveys of blocks, hidden beside the target, so that ranks and later runs share the first pass.

    One that is lost or damaged is made again, and the second pass checks each against the source.
    """

    def __init__(self, place: Place) -> None:
        self._place = place

    def numbers(self) -> set[int]:
        names = self._place.store.list_dir(self._place.prefix)[0]
        return {int(name) for name in names if name.isdecimal()}

    def has(self, number: int) -> bool:
        return self._place.store.holds_any([f"{self._place.prefix}{number}"])

    def save(self, block: Block) -> None:
        data = block.value.astype("<i8").tobytes()
        with suppress(OSError), self._place.store.writing(durable=False) as writer:
            writer.replace(f"{self._place.prefix}{block.number}", [zlib.crc32(data).to_bytes(8), data])

    def load(self, number: int) -> Table | None:
        (saved,) = self._place.store.read([f"{self._place.prefix}{number}"], _MOST_SAVED_BYTES)
        if saved is None or len(saved) % 8 or saved[:8] != zlib.crc32(saved[8:]).to_bytes(8):
            return None
        return np.frombuffer(saved, "<i8")[1:].astype(np.int64)

    def remove(self) -> None:
        staging.remove_stage(self._place)


def _survey(job: LabelJob, run: Run, saved: SavedSurveys | None) -> None:
    """Fills in the job's numbering. Raises if the target's type cannot hold it."""
    first_pass, joiner, rank = SurveyJob(job), Joiner(job.name), len(job.source.shape)
    blocks = partial(blocks_of, [first_pass])

    def join(block: Block) -> None:
        stops = {tuple(part.start for part in tile): tuple(part.stop for part in tile) for tile in job.tiles(block.box)}
        for survey in _surveys_in(block.value, rank):
            joiner.add(survey, stops[survey.corner])

    if saved is None:
        run.reduce(first_pass, blocks, join)
    else:
        _share_survey(first_pass, run, saved)
        for block in blocks():
            if (table := saved.load(block.number)) is None:
                run.stream([first_pass], partial(list, [block]), join)
            else:
                join(block._replace(value=table))
    joiner.finish(job.numbering, rank)
    target = job.targets[0]
    if job.numbering.count > np.iinfo(target.metadata.dtype).max:
        raise _TooManyError(
            f"{job.name} has {job.numbering.count:,} components, which {target.name} cannot number in "
            f"{target.metadata.dtype}; give a larger dtype"
        )


def _share_survey(job: SurveyJob, run: Run, saved: SavedSurveys) -> None:
    """Does this rank's blocks, and then from the end those that nobody has done, so that no rank waits for another."""
    done = saved.numbers()
    own = [
        block for block in blocks_of([job]) if block.number % run.world_size == run.rank and block.number not in done
    ]
    run.reduce(job, lambda: own, saved.save)
    done = saved.numbers()
    left = [block for block in blocks_of([job]) if block.number not in done]
    left.sort(key=lambda block: ((block.number - run.rank) % run.world_size, -block.number))
    run.stream([job], lambda: (block for block in left if not saved.has(block.number)), saved.save)


def label(
    source: Any,
    target: Any,
    connectivity: int = 1,
    *,
    structure: Any = None,
    resume: bool | str = False,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
    path: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **layout: Unpack[TargetKeywords],
) -> tuple[Array, int]:
    """Number the connected components of an array of any size, as `scipy.ndimage.label` does.

    The components are SciPy's, with the ids 1 to their count in another order. That order does not depend on the
    threads, workers, ranks or device. The source is read twice, and the target written once.

    Parameters
    ----------
    source : array, view, store, or OME-Zarr image or level
        Items that are not zero are the foreground. Anything else that can be sliced serves too.
    target : Array, store or Group
        An open array of integers, or where to create one.
    connectivity : int
        Along how many axes two neighbours may differ: 1 joins items that share a face, and the number of axes also
        those that share only a corner.
    structure : array_like, optional
        In place of `connectivity`, which neighbours are joined: a symmetric array of length 3 along each axis.
    resume : bool or str
        Records the progress of both passes, so that the same call continues after an interruption.
    progress : bool or callable
        True for a progress bar, or a function of the bytes that are done and of all bytes.
    client : distributed.Client, optional
        The dask cluster that labels the blocks.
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
        For a new target, as for `create_array`. `dtype` is by default int32, or int64 for a source of 2**31 items or
        more. `device` says where to compute.

    Returns
    -------
    labels : Array
        The target, open for writing. It holds 0 for the background.
    count : int
        The number of components.

    Raises
    ------
    ValueError
        If the target's type cannot hold the count, or the source changes meanwhile. An old target is then unchanged,
        or marked as unfinished.
    NodeExistsError
        If a new target's path is taken, and `overwrite` is not set.
    UnfinishedError
        If the source is still being written, or its job was interrupted.
    UnsupportedError
        If SciPy is not installed.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> mask = zg.create_array("mask.zarr", data=np.array([1, 1, 0, 1, 1, 1], bool), chunks=2)
    >>> labels, count = zg.label(mask, "labels.zarr")
    >>> labels[...].tolist(), count
    ([1, 1, 0, 2, 2, 2], 2)
    """
    run, given = Run("label", progress, memory_bytes, resume, client, rank, world_size), one_array(source)
    values, name = block_source(given), name_of(given)
    _require_scipy()
    if unknown := layout.keys() - TargetKeywords.__annotations__.keys():
        raise TypeError(f"label() got an unexpected keyword argument {min(unknown)!r}")
    if kind_of(values.dtype) not in "biuf":
        raise TypeError(f"{name}: only booleans and real numbers can be labelled, not {values.dtype}")
    neighbours = _structure(structure, connectivity, len(values.shape))
    dtype = np.int32 if math.prod(values.shape) < 1 << 31 else np.int64
    keywords = {"path": path, "overwrite": overwrite, "storage_options": storage_options, **layout}
    output = array_target(target, [given], keywords, bool(resume), lambda _, own: like_source(given, dtype, own))
    context = output.context
    if context.metadata.dtype.kind not in "iu":
        raise TypeError(f"{context.name}: labels are integers, not {context.metadata.dtype}")
    if context.metadata.shape != values.shape:
        raise ValueError(f"{context.name} has shape {context.metadata.shape}, and the source has {values.shape}")
    check_finished([given])  # or the listing might be of an earlier state
    is_blank = output.new is not None and context.metadata.fill == 0 and not keeps_empty_chunks(context)
    job = LabelJob(listed(values), name, context, is_blank, neighbours, output.device, run.room_bytes(output.device))
    saved = None
    if run.is_recorded and (areas := staging.staging_areas(output.place)):
        saved = SavedSurveys(areas[0].child(digest(("survey", values, source_state(given), context, job.identity))))
    with reporting(progress, run.label) as report:
        half = math.prod(values.shape) * job.item_bytes // world_size
        first, second = (report and partial(_report_pass, report, before, half) for before in (0, half))
        prepare = cache(partial(_survey, job, replace(run, progress=first), saved))
        try:
            replace(run, progress=second, prepare=prepare).start([job], output.with_hazard("labelling"), [given])
        except (SourceChangedError, _TooManyError):
            with cleaning_up():
                if saved:
                    saved.remove()
            raise
    if saved and (world_size == 1 or not stored_marks(output.place)):
        saved.remove()
    return output.result(), job.numbering.count


def _report_pass(report: Report, before: int, half: int, done_bytes: int, total_bytes: int) -> None:
    """Each pass counts as half of the work."""
    report(before + (half * done_bytes // total_bytes if total_bytes else half), 2 * half)


def _require_scipy() -> None:
    try:
        for module in "scipy.ndimage", "scipy.sparse.csgraph":
            import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"label needs SciPy; install the label extra ({error})") from error


def _structure(given: Any, connectivity: int, rank: int) -> Flags:
    if rank > _MOST_AXES:
        raise ValueError(f"an array of up to {_MOST_AXES} axes can be labelled, not one of {rank}")
    if not 1 <= operator.index(connectivity) <= max(rank, 1):
        raise ValueError(f"connectivity must be from 1 to the number of axes, {rank}, not {connectivity}")
    if given is None:
        return import_module("scipy.ndimage").generate_binary_structure(rank, connectivity)
    structure = np.array(export(as_array(given), "numpy"), bool)
    if connectivity != 1:
        raise ValueError("give either connectivity or structure, not both")
    if structure.shape != (3,) * rank or not np.array_equal(structure, np.flip(structure)):
        raise ValueError(f"structure must have the shape {(3,) * rank}, and be symmetric about its centre")
    return structure
