"""Builds the coarser levels of an image on a first level that is already stored.

Every new level is staged beside its path, so the image does not change while they are computed. A job that has ranks
or can be resumed splits the first few levels into independent parts, and keeps a journal on its stage. Whoever finishes
the last part builds the small levels that remain, and publishes them all. Ranks never wait for each other.

Publishing takes several steps, and after each the image lists a whole pyramid. If it has an old one, it first lists
copies of the new levels under interim paths, so that the old paths are out of use while the new arrays take them.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from zarr_gpu.array import Array
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.blocks.pipeline import blocks_of
from zarr_gpu.engine.blocks.sources import StoredSource, block_source
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import MetadataError, NodeExistsError, NodeNotFoundError, StoreError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy import staging
from zarr_gpu.hierarchy.building import Build, delete_node
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.creation import create_parents
from zarr_gpu.hierarchy.node import change_attributes, edit_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node, from_top
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import MARK_PREFIX, check_finished, remove_marks, stored_marks, with_attributes
from zarr_gpu.imaging.journal import Journal, OtherResultsError, Progress, compare_blocks, digest, is_done, source_state
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.geometry import Geometry, chosen_geometry, label_geometry, level_like, stored_geometry
from zarr_gpu.imaging.ome.metadata import Axis, Channel
from zarr_gpu.imaging.ome.multiscales import Placement, dataset_document
from zarr_gpu.imaging.ome.plates import field_at, format_at
from zarr_gpu.imaging.ome.pyramid import FirstHalving, PyramidJob, PyramidParts
from zarr_gpu.imaging.ome.reading import Image, Level, Plate, Series
from zarr_gpu.imaging.ome.writing import (
    LabelEntry,
    LevelKeywords,
    check_dtype,
    image_fields,
    label_fields,
    method_fields,
    omero_fields,
    plan_level,
    split_layout,
)
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run, Tally
from zarr_gpu.imaging.targets import as_target, place_for, reopened
from zarr_gpu.metadata.fields import Document, as_list, naming
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V3_FILE
from zarr_gpu.options import Options
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.lease import leased
from zarr_gpu.threads import carry_through, cleaning_up, release_locks_on_interrupt

# While levels are being published, this attribute of the image holds their paths, which a retry may then replace.
_PUBLISHING_KEY = "zarr_gpu_publishing_levels"
# Ranks share as many levels as leave this many parts. It cannot depend on their number, which a resumed job may change.
_LEAST_PARTS = 32
_JOB_NAME = re.compile("[0-9a-f]{32}")
# With a world size and a rank after it, this mark on a job's stage says that the rank has taken part.
_RANK_MARK = f"{MARK_PREFIX}rank/"


def build_pyramid(
    image: Any,
    *,
    like: Image | Level | None = None,
    axes: str | Sequence[str | Axis] | None = None,
    scale: Iterable[float] | Mapping[str, float] | None = None,
    translation: Iterable[float] | Mapping[str, float] | None = None,
    unit: str | None = None,
    channels: Sequence[str | Channel] | None = None,
    name: str | None = None,
    levels: int | None = None,
    halved_axes: Iterable[str] | None = None,
    version: str | None = None,
    acquisition: int | None = None,
    resume: bool | str = False,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
    path: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **layout: Unpack[LevelKeywords],
) -> Image | None:
    """Build the coarser levels of an image on a first level that is already stored, without rewriting that.

    The levels are those that `ome.write` makes. A plain array becomes an image, and is listed if it lies in a well or
    in the ``labels`` group of an image. The label images of an image get the same levels.

    Parameters
    ----------
    image : Image or Array or store or Group or Plate
        An image that is open for writing; or an array in a group, which becomes the image; or a store or a group
        that is an image or holds the array ``"0"``.
    like, axes, scale, translation, unit, channels, name, version, acquisition
        Describe a plain array, as for `ome.write`. For an image, they must agree with what it states, except that
        `channels` and `name` replace its own.
    levels : int, optional
        The number of arrays, with the first. By default they go on until no axis of space is longer than 256.
    halved_axes : iterable of str, optional
        The axes to halve at every level, as for `ome.write`.
    resume : bool or str
        Record what is done, so that the same call continues after an interruption. A string names the job.
    progress : bool or callable
        True shows a bar. A function is called with the bytes that are done and all bytes.
    client : distributed.Client, optional
        Compute on this dask cluster.
    rank, world_size : int
        Do only this share of the work. The rank that finishes last publishes the levels.
    memory_bytes : int, optional
        The most that the blocks in flight may take. By default the GPU's budget, or 2 GiB.
    path : str, optional
        The path of the image within a store or a group.
    overwrite : bool
        Replace the coarser levels that are there, as after the first has changed.
    storage_options : mapping, optional
        Settings for a store that is given as a URL.
    **layout
        The layout and the options of the new levels, as for `ome.write`. By default they have the chunks and codecs
        of the first.

    Returns
    -------
    Image or None
        The image with its new levels, open for writing. None if other ranks have yet to finish.

    Raises
    ------
    NodeExistsError
        If the image has coarser levels or other nodes at their paths, and `overwrite` is False.
    UnfinishedError
        If a job is still writing the first level, or was interrupted.
    ValueError
        If a keyword contradicts what the image states, or other ranks have begun with other arguments or other values
        of the first level.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> first = zg.create_array("cells.ome.zarr", "0", data=np.ones((8, 64, 64), "uint16"))
    >>> image = zg.ome.build_pyramid(first, scale=(2, 0.5, 0.5), levels=3, resume=True)
    >>> [level.array.shape for level in image.levels]
    [(8, 64, 64), (8, 32, 32), (8, 16, 16)]
    """
    run = Run("ome.build_pyramid", progress, memory_bytes, resume, client, rank, world_size)
    place, first_path, opened = _locate(image, path, storage_options)
    options, keywords = split_layout(layout, run.label, opened)
    stored = _image_at(place, options)
    first = _first_level(place, first_path, stored, options)
    label_entry = _label_entry(place, options)
    field = field_at(place, version, acquisition, is_required=isinstance(image, Plate | Series))
    version = _version(place, first, version, stored or label_entry or field)
    describes = any(given is not None for given in (like, axes, scale, translation, unit))
    if label_entry:
        if describes or levels is not None or halved_axes is not None:
            raise TypeError(f"{place.name} is a label image, which takes its axes and levels from its image")
        label_entry.check()
        geometry = label_geometry(stored_geometry(label_entry.image), first, label_entry.image.group._place.name)
    elif stored is None or describes:
        model = stored if like is None else like
        level = None if model is None else level_like(model, first, has_scale=scale is not None)
        geometry = chosen_geometry(first, level, axes, unit, scale, translation).with_pyramid(levels, halved_axes)
        if stored and (geometry.axes, geometry.placement) != (stored.axes, Placement(stored.scale, stored.translation)):
            raise ValueError(f"{place.name} is an image with other axes, units, scale or translation than those given")
    else:
        geometry = _first_geometry(stored).with_pyramid(levels, halved_axes)
    like = like.image if isinstance(like, Level) else like
    fields = omero_fields(channels, None if stored else like, geometry, first.dtype)
    if stored is None:
        fields |= label_entry.fields() if label_entry else label_fields(like, version)
        name = label_entry.path if label_entry and name is None else like.name if like and name is None else name
    is_label = (
        bool(label_entry) or "image-label" in fields or (stored is not None and stored.label_metadata is not None)
    )
    enter = label_entry.enter if label_entry else field.enter if field else None
    pyramid = _Pyramid(place, first, stored, geometry, version, is_label, name, fields, enter)
    if stored and enter:  # a process may have been killed before it could
        enter(options.durable)
    pyramids = [*_following_labels(pyramid, overwrite), pyramid]
    writing = replace(options, durable=options.durable or bool(resume))
    is_finished = _PyramidRun(run, pyramids, overwrite, writing, keywords).run()
    return Image(reopened(place, options)) if is_finished else None


def _locate(image: Any, path: str | None, storage_options: Mapping[str, Any] | None) -> tuple[Place, str | None, Any]:
    """The place of the image, the path of its first level if the user has named that, and the node that was passed."""
    node = as_target(image.group if isinstance(image, Image | Plate | Series) else image)
    if isinstance(node, Array):
        node._check_writable()
        if path is not None or storage_options:
            raise TypeError(f"{node._place.name} is an open array, so it takes no path and no storage_options")
        if not (place := node._place if node.path else from_top(node._place)).path:
            raise ValueError(f'{place.name} lies in no group; pass the store above it, in which it has the path "0"')
        return place.ancestors()[-1], place.path.rpartition("/")[2], node
    if isinstance(node, Group) and not path and not storage_options:
        node._check_writable()
        return node._place, None, node
    return place_for(getattr(node, "store_path", node), path, storage_options), None, node  # zarr-python's group


def _image_at(place: Place, options: Options) -> Image | None:
    """As it is stored now. Raises if the node is something else that cannot become an image."""
    if (node := find_node(Place(place.store.uncached, place.path), ZARR_FORMATS)) is None:
        return None
    if node.node_type == "array":
        raise ValueError(f"{place.name} is an array; pass the group around it, or the open array")
    kind = next(filter(ome.ome_part(node.attributes).__contains__, ome.KINDS), None)
    if kind not in (None, "multiscales"):
        raise ValueError(f"{place.name} has {kind!r} in its attributes, so it is no image and cannot become one")
    return Image(Group(place, node, options)) if kind else None


def _first_level(place: Place, path: str | None, stored: Image | None, options: Options) -> Array:
    if stored is not None:
        if path not in (None, stored._multiscale.paths[0]):
            raise ValueError(f"{place.name} is an image whose first level is not {path!r}")
        return stored[0]
    node = find_node(place.child(path or "0"), ZARR_FORMATS)
    if node is None or node.node_type != "array":
        raise NodeNotFoundError(f"{place.name} is no image, and has no array {path or '0'!r} to be its first level")
    first: Array = reopened(place.child(path or "0"), options)
    return first


def _label_entry(place: Place, options: Options) -> LabelEntry | None:
    """If the place lies in the `labels` group of an image."""
    place = from_top(place)
    for folder in place, *reversed(place.ancestors()):
        image = None
        if folder.path.rpartition("/")[2] == "labels":
            with suppress(ValueError):
                image = _image_at(folder.ancestors()[-1], options)
        if image and folder == place:
            raise ValueError(f'{place.name} holds label images; the first level of one has a path such as "cells/0"')
        if image:
            return LabelEntry(image, place.relative_to(folder))
    return None


def _version(place: Place, first: Array, asked: str | None, around: Any) -> str:
    """`around` is whatever has a version already."""
    if around is not None and around.version not in ome.FORMATS:
        raise UnsupportedError(f"{place.name} is of version {around.version}; copy converts it to a later one")
    if around is not None and asked not in (None, around.version):
        raise ValueError(f"{place.name} is of version {around.version}, not {asked!r}; copy converts it")
    version: str = around.version if around is not None else asked or ("0.4" if first.zarr_format == 2 else "0.5")
    if not isinstance(around, Image) and format_at(place, version) != first.zarr_format:
        raise ValueError(f"{first._place.name} is Zarr v{first.zarr_format}, which OME-Zarr {version} is not")
    return version


def _first_geometry(image: Image) -> Geometry:
    """Only the choice of the axes to halve needs its whole placement, and can do without."""
    ome.check_axes(image.axes)
    if not all(image.shape):
        raise ValueError(f"{image.group._place.name} is empty: its shape is {image.shape}")
    try:
        return Geometry(image.axes, image.shape, image._placement(0, scale_only=True))
    except UnsupportedError:
        return Geometry(image.axes, image.shape, Placement.identity(len(image.axes)))


@dataclass
class _Pyramid:
    """One image or label image, as it is and as it will be."""

    place: Place
    first: Array
    stored: Image | None  # None for a plain array
    geometry: Geometry
    version: str
    is_label: bool
    name: str | None = None
    fields: Document | None = None  # to be set beside "multiscales"
    enter: Callable[[bool], None] | None = None  # lists it in its well, or among its image's labels

    def __post_init__(self) -> None:
        check_dtype(self.first.dtype, self.is_label, self.first._place)
        self._first_path = self.first._place.relative_to(self.place)
        self.paths = [_level_path(self._first_path, level) for level in range(1, len(self.geometry.shapes))]
        self.multiscale(self.paths)  # to raise before any work is done

    def multiscale(self, paths: list[str]) -> Document:
        """Its entry in "multiscales", with the new levels at these paths."""
        first = self._first_path
        if self.stored is None:
            fields = image_fields(self.geometry, self.version, self.name, self.is_label, [first, *paths])
            return fields["multiscales"][0]
        old = self.stored._multiscale
        with naming(self.place.name):
            own, *placements = replace(self.geometry, placement=old.own_placement(0)).placements
            new = [dataset_document(path, at.steps(), old.system) for path, at in zip(paths, placements, strict=True)]
            kept = old.datasets[0] | ({} if old.own_steps(0) else dataset_document(first, own.steps(), old.system))
        name = {} if self.name is None else {"name": ome.parse_text(self.name, "name")}
        return old.document | {"datasets": [kept, *new]} | method_fields(self.is_label) | name

    @property
    def zarr_format(self) -> Format:
        return self.first.zarr_format

    def _stored_paths(self) -> tuple[list[list[str]], list[str]]:
        """The levels that each of its multiscales lists now, and the paths of an interrupted publication."""
        node = find_node(Place(self.place.store.uncached, self.place.path), [self.zarr_format])
        attributes = node.attributes if node else {}
        with naming(self.place.name):
            left = as_list(attributes.get(_PUBLISHING_KEY, []), _PUBLISHING_KEY)
            listed = [ome.parse_paths(each, "datasets") for each in self._multiscales(attributes)] or [[]]
            return listed, [ome.parse_path(path, _PUBLISHING_KEY) for path in left]

    def has_levels(self) -> bool:
        return len(self._stored_paths()[0][0]) > 1

    def old_paths(self, overwrite: bool) -> list[str]:
        """The coarser levels that it has, or that an interrupted publication has left. Raises if they must stay."""
        (own, *others), left = self._stored_paths()
        if own[1:] and not overwrite:
            raise NodeExistsError(f"{self.place.name} already has coarser levels; overwrite=True builds them anew")
        in_use = {self._first_path, *(path for other in others for path in other)}
        arrays = (path for path in dict.fromkeys([*own[1:], *left]) if path not in in_use)
        return [path for path in arrays if not _is_group(self.place.child(path), self.zarr_format)]

    def _multiscales(self, attributes: Document) -> list[Document]:
        return ome.parse_objects(ome.ome_part(attributes).get("multiscales", []), "multiscales")

    def note_paths(self, noted: list[str], durable: bool) -> None:
        """Records the paths that a retry may replace or delete."""
        create_parents(self.first._place, self.zarr_format, durable)
        edit_attributes(self.place, self.zarr_format, partial(_with_noted, noted), durable)

    def name_axes(self, durable: bool) -> None:
        """From 0.5 on, every level must have the axes' names as its dimension names."""
        names = [axis.name for axis in self.geometry.axes]
        if self.stored is None and self.zarr_format == 3 and [*(self.first.dimension_names or ())] != names:
            with refreshing_copies(self.first._place, durable):
                self.first._place.update(V3_FILE, lambda old: old and old | {"dimension_names": names}, durable)

    def list_levels(self, paths: list[str], noted: list[str], durable: bool) -> None:
        def listed(attributes: Document) -> Document:
            multiscales = [self.multiscale(paths), *self._multiscales(attributes)[1:]]
            fields = {"multiscales": multiscales} | (self.fields or {})
            return ome.with_fields(_with_noted(noted, attributes), self.version, fields)

        edit_attributes(self.place, self.zarr_format, listed, durable)


def _with_noted(paths: list[str], attributes: Document) -> Document:
    kept = {key: value for key, value in attributes.items() if key != _PUBLISHING_KEY}
    return kept | ({_PUBLISHING_KEY: [*dict.fromkeys(paths)]} if paths else {})


def _level_path(first: str, level: int) -> str:
    """Named as the first is: "0" leads to "1", "s0" to "s1", and "raw" to "raw_1"."""
    path, count = re.subn("(?<![0-9])0(?![0-9])", str(level), first, count=1)
    return path if count else f"{first}_{level}"


def _is_group(place: Place, zarr_format: Format) -> bool:
    with suppress(MetadataError):  # a damaged level can be replaced
        return (node := find_node(place, [zarr_format])) is not None and node.node_type == "group"
    return False


def _following_labels(pyramid: _Pyramid, overwrite: bool) -> Iterator[_Pyramid]:
    """A label image must have as many levels as its image. One that does not fit the first level is left as it is."""
    for name in (listed := pyramid.stored.labels if pyramid.stored else {}):
        with suppress(ValueError, NodeNotFoundError):
            labels = listed[name]
            geometry = label_geometry(pyramid.geometry, labels[0], pyramid.place.name)
            differs = geometry.shapes != [each.array.shape for each in labels.levels]
            if (overwrite or len(labels) == 1) and (differs or _PUBLISHING_KEY in labels.group.attrs):
                yield _Pyramid(labels.group._place, labels[0], labels, geometry, pyramid.version, is_label=True)


@dataclass(frozen=True)
class _NewLevel:
    build: Build
    node: NodeMetadata  # without the job's mark
    context: ArrayContext  # at its path in the image

    @property
    def staged(self) -> ArrayContext:
        return self.build.target(self.context)


class _PyramidRun:
    """Stages, computes and publishes the levels of an image, which is the last of `pyramids`, and of its labels."""

    def __init__(
        self, run: Run, pyramids: list[_Pyramid], overwrite: bool, options: Options, layout: dict[str, Any]
    ) -> None:
        self._run, self._pyramids, self._overwrite, self._durable = run, pyramids, overwrite, options.durable
        self._place = pyramids[-1].place
        self._check(options)
        self._room = run.room_bytes(options.device)
        plans = [self._plan(each, options, layout if each is pyramids[-1] else {}) for each in pyramids]
        self._state = self._source_state()
        arrays = [[context for _, context in plan] for plan in plans]
        sources = [(block_source(each.first), each.geometry.factors, each.is_label) for each in pyramids]
        tilings = [(job.tiling.steps, job.parts.steps) for job in map(self._first_job, pyramids, arrays) if job]
        described = [(each.multiscale(each.paths), each.fields) for each in pyramids]
        job_name = run.resume if isinstance(run.resume, str) else None
        name = digest((run.label, job_name, sources, arrays, tilings, described))
        name = digest((name, self._state)) if self._run.is_recorded else uuid.uuid4().hex
        self._claim = MARK_PREFIX + name
        self._levels = [self._stages(each, plan, name) for each, plan in zip(pyramids, plans, strict=True)]
        # The first holds the journal. It is the image's own, which any other job on this image stages too.
        self._builds = [level.build for levels in reversed(self._levels) for level in levels]

    def _check(self, options: Options) -> None:
        run, place = self._run, self._place
        check_finished([each.first for each in self._pyramids])
        if run.client is None:
            resolve(options.device)
        elif place.name.startswith("memory:"):
            raise ValueError(f"{place.name} is in this process's memory, where a cluster's workers cannot write")
        if (run.world_size > 1 or run.client is not None) and not staging.staging_areas(place):
            raise UnsupportedError(f"{place.name}: this store cannot hold the stage that several processes would share")

    def _source_state(self) -> list[int]:
        return [source_state(each.first) for each in self._pyramids] if self._run.is_recorded else []

    def _plan(
        self, pyramid: _Pyramid, options: Options, layout: dict[str, Any]
    ) -> list[tuple[NodeMetadata, ArrayContext]]:
        first, geometry = pyramid.first, pyramid.geometry
        return [
            plan_level(
                pyramid.place.child(path), geometry, level, first.dtype, first.zarr_format, options, layout, first
            )
            for level, path in enumerate(pyramid.paths, 1)
        ]

    def _stages(self, pyramid: _Pyramid, plan: list[tuple[NodeMetadata, ArrayContext]], name: str) -> list[_NewLevel]:
        """A level carries the job's mark until it has been published."""
        old_paths, levels = pyramid.old_paths(self._overwrite), []
        for path, (node, context) in zip(pyramid.paths, plan, strict=True):
            marked = {"": with_attributes(node, node.attributes | {self._claim: True})}
            replaces, job = self._overwrite or path in old_paths, name if self._run.is_recorded else None
            build = Build(pyramid.place.child(path), marked, replaces, self._durable, job=job)
            build.check()
            build.choose_stage()
            levels.append(_NewLevel(build, node, context))
        return levels

    def _first_job(self, pyramid: _Pyramid, arrays: Sequence[ArrayContext]) -> PyramidJob | None:
        """It makes all levels, or those that are split into parts."""
        source, job = block_source(pyramid.first), None
        for count in range(len(arrays), 0, -1):
            job = PyramidJob(source, arrays[:count], pyramid.geometry.factors[:count], pyramid.is_label, self._room)
            if not self._run.is_shared or job.parts.count >= _LEAST_PARTS:
                break
        return job

    def _last_job(self, pyramid: _Pyramid, levels: list[_NewLevel], done: int) -> PyramidJob:
        """It makes the levels after the first `done` new ones."""
        last, *rest = (level.staged for level in levels[done - 1 :])
        last = replace(last, options=replace(last.options, missing="fill"))
        source = StoredSource(last, Selection.whole(last.metadata.shape), None)
        return PyramidJob(source, rest, pyramid.geometry.factors[done:], pyramid.is_label, self._room)

    @release_locks_on_interrupt()
    def run(self) -> bool:
        """Returns whether the levels have been published."""
        journal = None
        try:
            work = [(each, levels) for each, levels in zip(self._pyramids, self._levels, strict=True) if levels]
            jobs = [job for each, levels in work if (job := self._first_job(each, [level.staged for level in levels]))]
            journal = self._begin(jobs)
            count = self._compute(jobs, journal)
            if journal and not journal.finish(count):
                return False
            with leased(self._place.store, self._place.prefix):
                if not self._is_staged():
                    return self._check_published()
                for (pyramid, levels), job in zip(work, jobs, strict=True):
                    if len(job.targets) < len(levels):
                        last = [self._last_job(pyramid, levels, len(job.targets))]
                        replace(self._run, client=None).stream(last, partial(blocks_of, last))
                self._publish()
        except BaseException:
            with cleaning_up():
                if journal and self._is_staged():
                    journal.record(may_compute=False)
                for build in self._builds:
                    build.abandon()
            raise
        return True

    def _is_staged(self) -> bool:
        return all(self._claim in stored_marks(build.site) for build in self._builds)

    def _begin(self, jobs: list[PyramidJob]) -> Journal | None:
        """Makes the stages, or joins those of an earlier run or another rank."""
        run, zarr_format = self._run, self._pyramids[-1].zarr_format
        if not (run.is_recorded and self._builds):
            for build in self._builds:
                build.begin()
            return None
        site = self._builds[0].site
        with leased(self._place.store, self._place.prefix):
            self._pyramids[-1].old_paths(self._overwrite)  # another rank may just have finished
            if not self._is_staged():
                self._drop_other_jobs()
                self._stage_anew()
            if run.world_size > 1:
                change_attributes(site, zarr_format, {f"{_RANK_MARK}{run.world_size}/{run.rank}": True}, (), True)
            journal = Journal(site, zarr_format, self._claim, run.rank, run.world_size, partial(self._compare, jobs))
            try:
                journal.join(continues=bool(run.resume))
            except OtherResultsError:
                if run.world_size > 1:  # others may be building on those parts
                    raise
                self._stage_anew()
        return journal

    def _stage_anew(self) -> None:
        self._builds[0].remove_stage()  # its journal must not outlive what any other stage held
        for build in reversed(self._builds):
            build.begin()

    def _drop_other_jobs(self) -> None:
        """A rank may give up a job in which it has taken part. Any other job of as many ranks is waiting for it."""
        run, place, prefix = self._run, self._builds[0].place, f"{_RANK_MARK}{self._run.world_size}/"
        if run.world_size == 1:
            return
        names = {name for area in staging.staging_areas(place) for name in area.store.list_dir(area.prefix)[1]}
        for name in filter(_JOB_NAME.fullmatch, names):
            (other := Build(place, {}, True, True, job=name)).choose_stage()
            ranks = [mark.removeprefix(prefix) for mark in stored_marks(other.site) if mark.startswith(prefix)]
            if ranks and str(run.rank) not in ranks:
                raise ValueError(
                    f"rank {ranks[0]} has begun the levels of {self._place.name} with other arguments than rank "
                    f"{run.rank}, or before the first level changed. All ranks must make the same call. To give up "
                    f"that job, start this one with rank {ranks[0]}"
                )
            other.remove_stage()

    def _compare(self, jobs: list[PyramidJob], progress: Progress) -> bool | None:
        """Computes a chunk of a finished part again, since a listing need not show that the first level has changed."""
        halvings, was_done = list(map(FirstHalving, jobs)), is_done(progress)
        parts = (part for part in blocks_of([PyramidParts(job, None) for job in jobs]) if was_done(part.number))
        done = [part._replace(box=halvings[part.job].chunk_under(part.box)) for part in parts]
        try:
            return compare_blocks(halvings, done, lambda checks, blocks: self._run.stream(checks, lambda: blocks))
        except OtherResultsError:
            raise OtherResultsError(
                f"the first level of {self._place.name} has changed since this job began. To begin again, give all its "
                'ranks a new name for it, as in resume="pyramid-2"'
            ) from None

    def _compute(self, whole_jobs: list[PyramidJob], journal: Journal | None) -> int:
        """Does this rank's blocks, but for those that the journal has. Returns the number of all ranks' blocks."""
        run = self._run
        jobs = [PyramidParts(job, run.memory_bytes) if run.is_shared else job for job in whole_jobs]
        run.write(jobs, Tally(jobs), [journal] if journal else [])
        return sum(job.tiling.count for job in jobs)

    def _check_published(self) -> bool:
        """A stage is gone. Ranks that are run again may all find their parts done, and only one publishes."""
        pyramid = self._pyramids[-1]
        may_be = self._run.world_size > 1 and not any(stored_marks(build.site) for build in self._builds)
        image = _image_at(pyramid.place, pyramid.first.config) if may_be else None
        if image is None or image._multiscale.paths[1:] != pyramid.paths:
            raise StoreError(f"{pyramid.place.name} was changed by another writer while its levels were being built")
        return True

    def _publish(self) -> None:
        """Each step can be repeated, so after an exception the rest gets one more try."""
        if self._source_state() != self._state:
            raise StoreError(f"the first level of {self._place.name} changed while the others were being built")
        steps = [step for each in zip(self._pyramids, self._levels, strict=True) for step in self._steps(*each)]

        def take_steps() -> None:
            while steps:
                steps[0](self._durable)
                del steps[0]

        carry_through(take_steps)

    def _steps(self, pyramid: _Pyramid, levels: list[_NewLevel]) -> Iterator[Callable[[bool], object]]:
        place, paths, old_paths = pyramid.place, pyramid.paths, pyramid.old_paths(self._overwrite)
        has_levels, suffix = pyramid.has_levels(), uuid.uuid4().hex[:8]
        interim = [f"{path}_{suffix}" for path in paths] if has_levels else []
        noted = [*old_paths, *paths, *interim]
        yield from (partial(pyramid.note_paths, noted), pyramid.name_axes)
        if has_levels:
            yield from (partial(_copy_level, *each) for each in zip(levels, map(place.child, interim), strict=True))
            yield partial(pyramid.list_levels, interim, noted)
        for level in levels:
            yield from (partial(self._publish_level, level.build), partial(_unmark, level.build, pyramid.zarr_format))
        yield from (partial(delete_node, place.child(path)) for path in old_paths if path not in paths)
        yield partial(pyramid.list_levels, paths, interim)
        if interim:
            yield from (partial(delete_node, place.child(path)) for path in interim)
            yield partial(pyramid.note_paths, [])
        yield from filter(None, [pyramid.enter])

    def _publish_level(self, build: Build, durable: bool) -> None:
        staging.settle(build.place, durable)
        with suppress(MetadataError):  # a damaged level can be replaced
            if self._claim in stored_marks(build.place):
                return build.remove_stage()
        return build.publish()


def _copy_level(level: _NewLevel, place: Place, durable: bool) -> None:
    """Copies a staged level. A folder takes hard links, and a bucket copies within the server."""

    def fill() -> None:
        with build.site.store.writing(durable) as writer:
            staging.copy_objects(level.build.site, staging.copy_steps(level.build.site)[0], build.site, writer)

    (build := Build(place, {"": level.node}, True, durable)).run(fill)


def _unmark(build: Build, zarr_format: Format, durable: bool) -> None:
    remove_marks(build.place, zarr_format, stored_marks(build.place), durable)
