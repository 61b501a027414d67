"""Where a job writes: an open array, or nodes that are planned in full before the first is created."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from zarr_gpu.api.creating import WRITABLE, place_in
from zarr_gpu.api.opening import open as open_node
from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.engine.coherence import check_in_place
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.assign import check_writable
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.overlap import holds
from zarr_gpu.hierarchy.place import Place, normal_path
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.options import Options


@dataclass(frozen=True)
class NewTarget:
    place: Place
    nodes: Mapping[str, NodeMetadata]  # by path from there
    overwrite: bool
    durable: bool
    is_consolidated: bool = False


@dataclass(frozen=True)
class OpenTarget:
    context: ArrayContext
    #: Why the job would go wrong if a source were this array, if it would.
    hazard: str | None = None

    @property
    def place(self) -> Place:
        return Place(self.context.store, self.context.path)


def check_apart(sources: Iterable[Place | None], target: Place) -> None:
    """The copy would be right, but whoever names such a target is more likely to have mistaken it."""
    for source in filter(None, sources):
        if holds(source, target) or holds(target, source):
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


def opened_for_job(target: Array, creation: Mapping[str, Any], durable: bool) -> ArrayContext:
    """`creation` holds what the user has said about a new array."""
    if given := [name for name, value in creation.items() if value is not None and value is not False]:
        raise TypeError(f"{given[0]} is for a target that is to be created, and {target._place.name} is an open array")
    check_writable(context := target._context)
    check_in_place(context)
    return replace(context, options=replace(context.options, durable=True)) if durable else context
