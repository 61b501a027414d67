"""An open group."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.engine.deletions import LastCheck
from zarr_gpu.errors import NodeExistsError, NodeNotFoundError
from zarr_gpu.hierarchy import reports
from zarr_gpu.hierarchy.building import create_node, delete_node
from zarr_gpu.hierarchy.census import every_node
from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.new_array import create_array, empty_like
from zarr_gpu.hierarchy.new_layout import as_dtype, as_lengths
from zarr_gpu.hierarchy.node import Node, take_options
from zarr_gpu.hierarchy.nodes import Catalog, find_member, walk
from zarr_gpu.hierarchy.place import Place, normal_path, stored_array, with_codecs_checked
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import check_group
from zarr_gpu.options import Options

_Member = TypeVar("_Member", bound=Node)


class Group(Node):
    """A Zarr group: a mapping of names to arrays and groups, which are opened with the group's options."""

    def __init__(self, place: Place, node: NodeMetadata, options: Options, catalog: Catalog | None = None) -> None:
        check_group(node, place.name)
        self._location, self._node, self._options, self._catalog = place, node, options, catalog

    def __repr__(self) -> str:
        return f"<Group {reports.printable(self._place.name)}>"

    @property
    def metadata(self) -> NodeMetadata:
        return self._node

    @property
    def _place(self) -> Place:
        return self._location

    @property
    def config(self) -> Options:
        """The options that its members are opened with."""
        return self._options

    def _with_options(self, options: Options) -> Self:
        return type(self)(self._place, self._node, options, self._catalog)

    def _remember(self, document: Document, attributes: Document) -> None:
        self._node = replace(self._node, document=document, attributes=attributes)

    def _child(self, path: str) -> Place:
        if not (normal := normal_path(path)):
            raise ValueError(f"a member of {self._place.name} needs a name, not {path!r}")
        return self._place.child(normal)

    def _find(self, place: Place) -> NodeMetadata | None:
        if place.path == self.path:
            return self._node
        return self._catalog.find(place) if self._catalog else find_member(place, self.zarr_format)

    def _walk(self, max_depth: int | None) -> Nodes:
        if max_depth is not None and max_depth < 0:
            raise ValueError(f"max_depth must be None, or 0 or more, not {max_depth}")
        if self._catalog:
            return self._catalog.walk(self._place, max_depth)
        return walk(self._place, self.zarr_format, max_depth)

    def _look(self) -> LastCheck:
        """To be taken before a member's document is read."""
        return LastCheck(self._catalog.deletions) if self._catalog and self._catalog.is_used else LastCheck.now()

    def _open(self, place: Place, node: NodeMetadata, look: LastCheck) -> Any:
        if node.node_type == "array":
            return Array(stored_array(place, node, self._options, look))
        return Group(place, node, self._options, self._catalog)

    def _members(self, max_depth: int | None, node_type: str | None = None) -> Iterator[tuple[str, Any]]:
        look, child = self._look(), self._place.child
        for path, node in self._walk(max_depth).items():
            if node_type in (None, node.node_type):
                yield path, self._open(child(path), node, look)

    def _all_below(self) -> "dict[str, Array | Group]":
        """This group at "", and every node that a path from it leads to, by the documents that are stored now."""
        look, nodes = LastCheck(), every_node(self._place, self._node, self._catalog)
        plain = Group(self._place, nodes[""], self._options)
        return {path: plain._open(self._place.child(path), node, look) for path, node in sorted(nodes.items())}

    def get(self, path: str, default: Any = None) -> Any:
        """The member at `path`, which may lie several levels down, or else `default`."""
        place, look = self._place.child(normal_path(path)), self._look()
        if (node := self._find(place)) is None:
            return default
        if isinstance(member := self._open(place, node, look), Array):
            with_codecs_checked(member._opened)
        return member

    def __getitem__(self, path: str) -> "Array | Group":
        member: Array | Group | None = self.get(path)
        if member is None:
            hint = " in its consolidated metadata; use_consolidated=False looks in the store"
            hint = hint if self._catalog and self._catalog.is_used else ""
            raise NodeNotFoundError(f"{self._place.name} has no member {path!r}{hint}")
        return member

    def get_array(self, path: str) -> Array:
        """`self[path]`, which must be an array."""
        if not isinstance(member := self[path], Array):
            raise NodeNotFoundError(f"{member._place.name} is a group, not an array")
        return member

    def get_group(self, path: str) -> "Group":
        """`self[path]`, which must be a group."""
        if not isinstance(member := self[path], Group):
            raise NodeNotFoundError(f"{member._place.name} is an array, not a group")
        return member

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._find(self._place.child(normal_path(path))) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._walk(0))

    def __len__(self) -> int:
        return self.nmembers()

    def nmembers(self, max_depth: int | None = 0) -> int:
        """The number of `members`."""
        return len(self._walk(max_depth))

    def members(self, max_depth: int | None = 0) -> "tuple[tuple[str, Array | Group], ...]":
        """Each member's path from here, and the member. Depth 0 is the direct members, and None all."""
        return tuple(self._members(max_depth))

    def keys(self) -> Iterator[str]:
        return iter(self)

    def _of_type(self, node_type: str) -> list[str]:
        return [name for name, node in self._walk(0).items() if node.node_type == node_type]

    def array_keys(self) -> Iterator[str]:
        return iter(self._of_type("array"))

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """The direct members that are arrays, with their names."""
        return self._members(0, "array")

    def array_values(self) -> Iterator[Array]:
        return (array for _, array in self.arrays())

    def group_keys(self) -> Iterator[str]:
        return iter(self._of_type("group"))

    def groups(self) -> "Iterator[tuple[str, Group]]":
        """The direct members that are groups, with their names."""
        return self._members(0, "group")

    def group_values(self) -> "Iterator[Group]":
        return (group for _, group in self.groups())

    def tree(self, level: int | None = None, *, max_nodes: int = 500) -> reports.Report:
        """The hierarchy as text, down to `level` as for `members`."""
        return reports.tree(self.name, self._walk(level), max_nodes)

    @property
    def info(self) -> reports.Report:
        return reports.table(self._facts())

    def info_complete(self) -> reports.Report:
        """`info`, with counts of all that is below the group."""
        kinds = [node.node_type for node in self._walk(None).values()]
        return reports.table(self._facts() | {"Arrays": kinds.count("array"), "Groups": kinds.count("group")})

    def _facts(self) -> dict[str, object]:
        return {
            "Type": "Group",
            "Location": self._place.name,
            "Zarr format": self.zarr_format,
            "Consolidated": self._catalog is not None,
            "Read-only": self.read_only,
            "Device": self.config.device,
        }

    def create_group(
        self, name: str, *, overwrite: bool = False, attributes: Mapping[str, Any] | None = None
    ) -> "Group":
        """Creates a member, with any groups between this one and it."""
        self._check_writable()
        place, node = self._child(name), group_node(self.zarr_format, attributes)
        create_node(place, node, overwrite, self.config.durable)
        return Group(place, node, self._options)

    def require_group(self, name: str, **keywords: Any) -> "Group":
        """The group of this name, which is created if there is none."""
        if not keywords.get("overwrite") and name in self:
            return self._existing(name, Group)
        try:
            return self.create_group(name, **keywords)
        except NodeExistsError:
            if keywords.get("overwrite") or name not in self:
                raise
        return self.require_group(name)  # another writer was quicker

    def require_groups(self, *names: str) -> "tuple[Group, ...]":
        """`require_group` for each name."""
        return tuple(map(self.require_group, names))

    def _existing(self, name: str, kind: type[_Member]) -> _Member:
        if not isinstance(member := self[name], kind):
            raise TypeError(f"{member._place.name} exists, and is no {kind.__name__.lower()}")
        return member

    def create_array(self, name: str, **keywords: Any) -> Array:
        """Takes the keywords of `zarr_gpu.create_array`. The array has the group's format."""
        self._check_writable()
        if (keywords.pop("zarr_format", None) or self.zarr_format) != self.zarr_format:
            raise ValueError(f"{self._place.name} is a Zarr v{self.zarr_format} group, and its members must be so too")
        options = take_options(keywords, self._options)
        return Array(create_array(self._child(name), options, zarr_format=self.zarr_format, **keywords))

    create = create_array

    def require_array(self, name: str, *, shape: Any, dtype: Any = None, exact: bool = False, **keywords: Any) -> Array:
        """The array of this name, which is created if there is none. It must have `shape`, and fit in `dtype`."""
        if name not in self:
            try:
                return self.create_array(name, shape=shape, dtype="float64" if dtype is None else dtype, **keywords)
            except NodeExistsError:
                if name not in self:
                    raise
        array = self._existing(name, Array)
        if array.shape != as_lengths(shape, "shape"):
            raise TypeError(f"{array._place.name} has shape {array.shape}, not {shape}")
        if dtype is not None and not np.can_cast(array.dtype, native(as_dtype(dtype)), "no" if exact else "safe"):
            raise TypeError(f"{array._place.name} has data type {array.dtype}, not {dtype}")
        return array._with_options(take_options(keywords, self._options))

    def __setitem__(self, name: str, values: Any) -> None:
        """Stores `values` as an array, in place of any member of that name."""
        self.create_array(name, data=values, overwrite=True)

    def __delitem__(self, name: str) -> None:
        """Deletes a member's documents, chunks and members. Other files in its folder stay."""
        self._check_writable()
        if not delete_node(self._child(name), self.config.durable):
            raise NodeNotFoundError(f"{self._place.name} has no member {name!r}")

    def empty(self, name: str, shape: Any, **keywords: Any) -> Array:
        return self.create_array(name, shape=shape, **{"dtype": "float64"} | keywords)

    def full(self, name: str, shape: Any, fill_value: Any, **keywords: Any) -> Array:
        return self.empty(name, shape, fill_value=fill_value, **keywords)

    def zeros(self, name: str, shape: Any, **keywords: Any) -> Array:
        return self.full(name, shape, 0, **keywords)

    def ones(self, name: str, shape: Any, **keywords: Any) -> Array:
        return self.full(name, shape, 1, **keywords)

    def empty_like(self, name: str, data: Any, **keywords: Any) -> Array:
        return self.create_array(name, **empty_like(data, {"zarr_format": self.zarr_format} | keywords))

    full_like = empty_like

    def zeros_like(self, name: str, data: Any, **keywords: Any) -> Array:
        return self.empty_like(name, data, fill_value=0, **keywords)

    def ones_like(self, name: str, data: Any, **keywords: Any) -> Array:
        return self.empty_like(name, data, fill_value=1, **keywords)
