"""Finds the hidden places where nodes are built, and recovers from what an interrupted change has left.

A node whose own metadata file is there is whole. Whoever changes a path in more than one step holds its lease, deletes
that file first and writes it last, and notes in the lease what lies there meanwhile.
"""

import errno
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from zarr_gpu.engine.cache import changing
from zarr_gpu.engine.context import note_deletion
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.deletion import NODE_FILES, ZARR_FILES, delete_leftovers, node_files_at
from zarr_gpu.hierarchy.place import Place, join
from zarr_gpu.limits import MAX_METADATA_BYTES, GiB
from zarr_gpu.metadata.fields import Document
from zarr_gpu.stores.base import HIDDEN_SUFFIX, Writer
from zarr_gpu.stores.lease import Lease, Owner, is_alive, leased, parse_lease
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.local import writer as folders
from zarr_gpu.stores.local.writer import reporting
from zarr_gpu.stores.zip import ZipStore
from zarr_gpu.threads import parallel_map

#: Ends the name of a folder that has been moved aside for another, where the two cannot be exchanged.
ASIDE = ".old"
_STAGE_NAME = re.compile(r"[0-9a-z-]+(\.old)?")
# Of the objects that pass through this process together, where a store cannot copy them itself.
_COPYING_BYTES = 1 * GiB


def staging_areas(place: Place) -> list[Place]:
    """Return the places that hold a stage for each build of the node. A folder has one beside it, and one within."""
    store = place.store.uncached
    if isinstance(store, ZipStore):
        return [Place(LocalStore(os.path.dirname(store.file)), store.hidden_name(place.prefix, "build"))]
    within = [Place(store, join(place.path, f".build{HIDDEN_SUFFIX}"))] if store.takes_hidden_keys else []
    if not isinstance(store, LocalStore):
        return within
    parent, name = os.path.split(_area_beside(place.name))
    return [Place(store.at(parent), name), *within]


def _area_beside(folder: str) -> str:
    parent, name = os.path.split(folder)
    return os.path.join(parent, f".{name[:50]}.{zlib.crc32(os.fsencode(name)):08x}.build{HIDDEN_SUFFIX}")


def is_unused(place: Place) -> bool:
    """Return True for a new name in an existing folder, where there is nothing to recover and nothing in the way."""
    if not isinstance(place.store.uncached, LocalStore) or not os.path.isdir(os.path.dirname(place.name)):
        return False
    return not (os.path.lexists(place.name) or os.path.lexists(_area_beside(place.name)))


def _stages(place: Place) -> Iterator[Place]:
    for area in staging_areas(place):
        with suppress(PermissionError):  # another user's
            names = area.store.list_dir(area.prefix)[1]
            yield from map(area.child, filter(_STAGE_NAME.fullmatch, names))
            if not names and area.store.holds_files:
                folders.remove_if_empty(area.name)


def _has_owner(stage: Place) -> bool | None:
    """Return whether the stage's builder is still at work, or None if that cannot be told from here."""
    return is_alive(stage.path.rpartition("/")[2].removesuffix(ASIDE))


def remove_stage(stage: Place) -> None:
    """Delete a stage. A folder is renamed first, so that its owner cannot publish a part of it."""
    if not stage.store.holds_files:
        return stage.store.delete_tree(stage.prefix, durable=False)
    remover = Owner()
    area = Place(stage.store, stage.path.rpartition("/")[0])
    try:
        with reporting(stage.name), suppress(FileNotFoundError, NotADirectoryError):
            try:
                os.rename(stage.name, (removed := area.child(remover.token)).name)
            except OSError as error:
                if error.errno != errno.ENOSYS:
                    raise
                removed = stage  # the file system renames nothing
            area.store.delete_tree(removed.prefix, durable=False)
    finally:
        remover.has_ended = True
    folders.remove_if_empty(area.name)
    return None


def sweep(place: Place) -> None:
    """Remove the stages that a change of the node has outdated: all but those whose owners are known to be at work."""
    for stage in list(_stages(place)):
        if not _has_owner(stage):
            with suppress(OSError):  # its owner may be writing to it, and then finds it gone
                remove_stage(stage)


def stored_note(place: Place) -> Document | None:
    """Return the note in the lease on the path, or None if there is no lease."""
    store, key = place.store.uncached.lease_key(place.prefix)
    (text,) = store.read([key], MAX_METADATA_BYTES)
    return None if text is None else parse_lease(text)[1] or {}


def is_half_replaced(place: Place) -> bool:
    """Return whether a path that has no node is in the middle of a replacement."""
    if "stage" in (stored_note(place) or {}):
        return True
    return place.store.uncached.holds_files and any(stage.path.endswith(ASIDE) for stage in _stages(place))


def settle(place: Place, durable: bool) -> bool:
    """Finish or undo an interrupted change of the path, and wait for one that is under way there.

    Return whether there was any.
    """
    stages = {stage: _has_owner(stage) for stage in _stages(place)}
    is_unsettled = (note := stored_note(place)) is not None and ("nodes" in note or not node_files_at(place))
    if is_unsettled:
        with leased(place.store, place.prefix) as lease:
            recover(place, lease, durable)
    for stage, has_owner in stages.items():
        if stage.path.endswith(ASIDE) and not has_owner and not os.path.lexists(place.name):
            with reporting(place.name):
                os.rename(stage.name, place.name)
            is_unsettled = True
        elif has_owner is False:
            with suppress(PermissionError):
                remove_stage(stage)
    return is_unsettled


@contextmanager
def replacing(place: Place, durable: bool) -> Iterator[None]:
    """Surround a change of the node at a path, to tell this process's open arrays and the consolidated metadata."""
    with refreshing_copies(place, durable, members_too=True), changing(place.name):
        note_deletion(place.name)  # for the reads that are under way
        try:
            yield
        finally:
            note_deletion(place.name)  # for the arrays that were opened meanwhile


def recover(place: Place, lease: Lease, durable: bool) -> None:
    """Carry out the lease's note: clear the path, and copy the staged node there if the note names one."""
    if lease.note and not node_files_at(place):
        with replacing(place, durable):
            delete_leftovers(place, lease.note, durable)
            name = str(lease.note.get("stage"))
            stages = [area.child(name) for area in staging_areas(place) if _STAGE_NAME.fullmatch(name)]
            if stage := next(filter(node_files_at, stages), None):
                copy_node(stage, place, durable)
    lease.note = None


def copy_steps(source: Place) -> list[list[tuple[str, int]]]:
    """Return the keys and sizes of a staged node in three steps: chunks, members' metadata, and its own."""
    steps: list[list[tuple[str, int]]] = [[], [], []]
    for full_key, size in source.store.list_sizes(source.prefix):
        key = full_key[len(source.prefix) :]
        steps[(key.rpartition("/")[2] in ZARR_FILES) + (key in NODE_FILES)].append((key, size))
    return steps


def copy_objects(source: Place, objects: Sequence[tuple[str, int | None]], target: Place, writer: Writer) -> None:
    """Copy objects, each given as a key and a size. One without a size is deleted from the target."""

    def copy(each: tuple[str, int | None]) -> None:
        if each[1] is None:
            writer.replace(target.prefix + each[0], None)
        else:
            writer.copy(source.store, source.prefix + each[0], target.prefix + each[0])

    fitting = _COPYING_BYTES // max((size or 1 for _, size in objects), default=1)
    parallel_map(copy, objects, max(1, min(target.store.concurrency, fitting)))


def copy_node(source: Place, target: Place, durable: bool) -> None:
    """Copy a staged node to its path, so that it becomes visible with the last step."""
    steps = copy_steps(source)
    # Icechunk takes no chunk of an array that is not there.
    for objects in reversed(steps) if target.store.hides_outside_shape else steps:
        with target.store.writing(durable) as writer:
            copy_objects(source, objects, target, writer)
