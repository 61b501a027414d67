"""Where a job writes: an open array, or nodes that are planned in full before the first is created."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from zarr_gpu.hierarchy.new_array import plan_array
from zarr_gpu.hierarchy.new_layout import as_lengths
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.overlap import holds, place_of
from zarr_gpu.hierarchy.place import Place, normal_path
from zarr_gpu.hierarchy.unfinished import with_attributes
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import LayoutKeywords, OptionKeywords, Options


class TargetKeywords(LayoutKeywords, OptionKeywords, total=False):
    """The keywords of `create_array` that a job takes for a new target."""

    shape: Any
    dtype: Any
    fill_value: Any
    zarr_format: Format | None


@dataclass(frozen=True)
class NewTarget:
    """An array, or a group with its members, that is yet to be created."""

    place: Place
    nodes: Mapping[str, NodeMetadata]  # by path from there
    overwrite: bool
    durable: bool
    is_consolidated: bool = False

    @property
    def zarr_format(self) -> Format:
        return self.nodes[""].zarr_format

    def marked_nodes(self, mark: str) -> dict[str, NodeMetadata]:
        """The nodes, with their root marked as unfinished."""
        root = self.nodes[""]
        return {**self.nodes, "": with_attributes(root, root.attributes | {mark: True})}


@dataclass(frozen=True)
class OpenTarget:
    """An array that exists, and whose values a job replaces."""

    context: ArrayContext
    #: Why the job would go wrong if a source were this array, if it would.
    hazard: str | None = None

    @property
    def zarr_format(self) -> Format:
        return self.context.metadata.format

    @property
    def durable(self) -> bool:
        return self.context.options.durable

    @property
    def place(self) -> Place:
        return Place(self.context.store, self.context.path)


def check_apart(sources: Iterable[Place | None], target: Place) -> None:
    """Refuses a new target that is a source, holds one or lies in one, since that is most likely a mistake."""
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
    """The options of a new target. They are removed from `keywords`."""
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
    """Checks that a job can write the array. `creation` holds the keywords for a new one, and must be empty."""
    if given := [name for name, value in creation.items() if value is not None and value is not False]:
        raise TypeError(f"{given[0]} is for a target that is to be created, and {target._place.name} is an open array")
    check_writable(context := target._context)
    check_in_place(context)
    return replace(context, options=replace(context.options, durable=True)) if durable else context


@dataclass(frozen=True)
class ArrayTarget:
    """The one array that a job computes into, whether it is open or is to be created."""

    context: ArrayContext
    device: str  # on which its blocks are computed
    given: Array | None = None
    new: NewTarget | None = None
    options: Options = WRITABLE  # with which a new one is returned

    @property
    def place(self) -> Place:
        return Place(self.context.store, self.context.path)

    def with_hazard(self, hazard: str | None) -> NewTarget | OpenTarget:
        return self.new or OpenTarget(self.context, hazard)

    def result(self) -> Array:
        return self.given or reopened(self.place, self.options)


def array_target(
    target: Any,
    sources: Sequence[Any],
    keywords: Mapping[str, Any],
    durable: bool,
    complete: Callable[[Place, dict[str, Any]], dict[str, Any]],
) -> ArrayTarget:
    """Checks an open array, or plans a new one. Nothing is written.

    `keywords` are the user's, with `path`, `overwrite` and `storage_options`. `complete` adds what they leave open of
    a new array's layout.
    """
    target, layout = as_target(target), dict(keywords)
    if isinstance(target, Array):
        device = device_for(sources, layout.pop("device", None), target.config.device)
        return ArrayTarget(opened_for_job(target, layout, durable), device, given=target)
    options, overwrite = creation_options(layout, *sources), layout.pop("overwrite")
    place = place_for(target, layout.pop("path"), layout.pop("storage_options"))
    check_apart(map(place_of, sources), place)
    writing = replace(options, durable=options.durable or durable)
    node, context = plan_array(place, writing, **complete(place, layout))
    new = NewTarget(place, {"": node}, overwrite, writing.durable)
    return ArrayTarget(context, options.device, new=new, options=options)


def like_source(source: Any, dtype: Any, layout: Mapping[str, Any]) -> dict[str, Any]:
    """`layout` with the source's shape and names as defaults. Its codecs and fill value may not suit the results."""
    given = {name: value for name, value in layout.items() if value is not None or name not in ("shape", "dtype")}
    keywords = {"shape": tuple(source.shape), "dtype": dtype} | given
    names = getattr(source, "dimension_names", None)
    if names and all(names) and len(as_lengths(keywords["shape"], "shape")) == len(names):
        keywords.setdefault("dimension_names", names)
    return keywords
