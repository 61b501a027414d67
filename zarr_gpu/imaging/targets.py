"""Where a job writes: an open array, or nodes that are planned in full before the first is created."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zarr_gpu.api.creating import WRITABLE, place_in
from zarr_gpu.api.opening import open as open_node
from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.engine.replacement import check_in_place
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.turns import turn
from zarr_gpu.engine.write.assign import check_writable
from zarr_gpu.errors import NodeExistsError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.attributes import change_attributes
from zarr_gpu.hierarchy.consolidation import consolidate, refreshing_copies
from zarr_gpu.hierarchy.creation import create_node
from zarr_gpu.hierarchy.deletion import survey
from zarr_gpu.hierarchy.handle import take_options
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.overlap import holds, overwrites
from zarr_gpu.hierarchy.place import Place, normal_path
from zarr_gpu.imaging.journal import Journal, forget_jobs, without_journal
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import Options
from zarr_gpu.threads import core_count, parallel_map

# In v2 a node's attributes follow its document, so a rank may look in between. Each pause is twice the last.
_CLAIM_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


def check_apart(sources: Iterable[Place], target: Place, overwrite: bool) -> None:
    for source in sources:
        if holds(source, target) or holds(target, source) or (overwrite and overwrites(target, source)):
            raise ValueError(f"the target {target.name} is its own source {source.name}, or one lies within the other")


def device_for(sources: Iterable[Any], chosen: str | None, default: str) -> str:
    """Unless the user has chosen, work is done where the first stored or GPU source is read to."""
    for source in sources if chosen is None else ():
        if isinstance(config := getattr(source, "config", None), Options):
            return config.device
        if is_device_array(source):
            return repr(gpu_of(source))
    return Options(device=chosen or default).device


def creation_options(keywords: dict[str, Any], *sources: Any) -> Options:
    """Removes them from `keywords`."""
    return take_options(keywords, replace(WRITABLE, device=device_for(sources, None, "auto")))


def as_target(target: Any) -> Any:
    """An open array as one of ours, and all else as it is."""
    if hasattr(target, "store_path") and hasattr(target, "shape") and not isinstance(target, Array):
        return open_node(target.store_path, "r" if target.read_only else "r+")  # zarr-python's
    if hasattr(target, "dtype") and not isinstance(target, Array):
        raise TypeError(f"the target is a store or a whole Zarr array, not {type(target).__name__}")
    return target


def place_for(target: Any, path: str | None, storage_options: Mapping[str, Any] | None) -> Place:
    """Of a new node at `path` in a store or an open group."""
    if not isinstance(target, Group):
        return place_in(target, path, True, storage_options)
    if not normal_path(path) or storage_options:
        raise TypeError(f"{target._place.name} is an open group: give the new member's path, and no storage_options")
    target._check_writable()
    return target._place.child(normal_path(path))


def reopened(place: Place, options: Options) -> Any:
    """The array or group as the job has left it."""
    return open_node(place.store, "r+", path=place.path)._with_options(options)


def opened_for_job(target: Array, creation: Mapping[str, Any], durable: bool) -> StoredArray:
    """`creation` holds what the user has said about a new array."""
    if given := [name for name, value in creation.items() if value is not None and value is not False]:
        raise TypeError(f"{given[0]} is for a target that is to be created, and {target._place.name} is an open array")
    check_writable(stored := target._stored)
    check_in_place(stored)
    return replace(stored, options=replace(stored.options, durable=True)) if durable else stored


def _as_planned(node: NodeMetadata) -> str:
    """As text, in which NaN equals itself."""
    return repr((node.document | {"attributes": None}, without_journal(node.attributes)))


@dataclass(frozen=True)
class Destination:
    place: Place
    zarr_format: Format
    root: NodeMetadata | None = None  # to be created; None for an open array
    overwrite: bool = False
    durable: bool = True
    members: Mapping[str, NodeMetadata] = field(default_factory=dict)  # by path from the root
    consolidated: bool = False

    def prepare(self, journal: Journal | None, shared: bool) -> bool:
        """Returns whether the root is this call's own.

        With a journal, the nodes may be there from an earlier run; if `shared`, from another rank too.
        """
        if self.root is None:
            if journal is None:
                forget_jobs(self.place, self.zarr_format)
            return False
        if journal is None:
            create_node(self.place, self.root, self.overwrite, self.durable)
            self._create_members()
            return True
        is_new = not journal.has_claim() and self._claim_root(self.root, journal, shared)
        had_progress = journal.progress()
        if self._create_members() and had_progress:  # one has been deleted since
            journal.forget_progress()
        return is_new and not shared

    def withdraw(self) -> None:
        """Deletes a new array, which would be in the way of the mended call. A group may hold older nodes.

        The array stays if it has chunks or has been replaced, since that may be another writer's work.
        """
        place = self.place
        if self.root is None or self.root.node_type != "array":
            return
        with turn(place.store, place.path, to_delete=True):
            contents, found = survey(place), find_node(place, ZARR_FORMATS)
            if found and _as_planned(found) == _as_planned(self.root) and not contents.chunks:
                with refreshing_copies(place, self.durable, members_too=True):
                    contents.delete(self.durable)

    def complete(self, journaled: bool) -> None:
        if self.consolidated:
            consolidate(self.place, self.zarr_format, self.durable)
        if journaled:
            forget_jobs(self.place, self.zarr_format)

    def _claim_root(self, root: NodeMetadata, journal: Journal, shared: bool) -> bool:
        """False if another rank was first."""
        attributes = root.attributes | {journal.claim: True}
        document = root.document | ({"attributes": attributes} if self.zarr_format == 3 else {})
        try:
            create_node(self.place, replace(root, document=document, attributes=attributes), self.overwrite, True)
        except NodeExistsError as error:
            for pause in _CLAIM_PAUSES if shared and self.zarr_format == 2 else (0,):
                time.sleep(pause)
                if journal.has_claim():
                    return False
            raise NodeExistsError(f"{error}; it is no unfinished run of this job") from None
        return True

    def _create_members(self) -> bool:
        """Parents first. Returns whether any was missing."""
        levels: dict[int, list[str]] = {}
        for path in self.members:
            levels.setdefault(path.count("/"), []).append(path)
        threads = self.place.store.concurrency or core_count()
        created = [parallel_map(self._create_member, levels[depth], threads) for depth in sorted(levels)]
        return any(map(any, created))

    def _create_member(self, path: str) -> bool:
        place, node = self.place.child(path), self.members[path]
        try:
            create_node(place, node, False, self.durable)
        except NodeExistsError:
            found = find_node(place, ZARR_FORMATS)
            if found is None or repr(found.document) != repr(node.document):
                raise
            if node.attributes and not found.attributes:  # a v2 node whose creation was cut short
                change_attributes(place, self.zarr_format, node.attributes, (), self.durable)
            return False
        return True
