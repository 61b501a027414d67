"""An open group."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.engine.context import LastCheck
from zarr_gpu.errors import NodeExistsError, NodeNotFoundError, UnsupportedError
from zarr_gpu.hierarchy import reports
from zarr_gpu.hierarchy.building import create_node, delete_node
from zarr_gpu.hierarchy.census import every_node
from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.links import Link, LinkResolver, Target, links_in, relinked, with_links_changed
from zarr_gpu.hierarchy.new_array import create_array, empty_like
from zarr_gpu.hierarchy.new_layout import as_dtype, as_lengths
from zarr_gpu.hierarchy.node import Node, edit_attributes, take_options
from zarr_gpu.hierarchy.nodes import Catalog, find_member, walk
from zarr_gpu.hierarchy.place import Place, normal_path, stored_array, with_codecs_checked
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import check_group
from zarr_gpu.options import ContentKeywords, LayoutKeywords, OptionKeywords, Options
from zarr_gpu.threads import release_locks_on_interrupt

_Member = TypeVar("_Member", bound=Node)


class MemberKeywords(LayoutKeywords, OptionKeywords, total=False):
    """The keywords that every method which creates an array takes."""

    overwrite: bool
    zarr_format: Format | None


class CreateKeywords(MemberKeywords, ContentKeywords, total=False):
    pass


class RequireKeywords(MemberKeywords, total=False):
    data: Any
    fill_value: Any
    write_data: bool


class FullKeywords(MemberKeywords, total=False):
    dtype: Any


class EmptyKeywords(FullKeywords, total=False):
    fill_value: Any


class ZerosLikeKeywords(FullKeywords, total=False):
    shape: int | Iterable[int]


class EmptyLikeKeywords(ZerosLikeKeywords, total=False):
    fill_value: Any


class Group(Node):
    """A Zarr group, which maps names to arrays and other groups.

    Get one from `open_group` or `create_group`. Its members are opened with its options, such as its device. A name
    may be a path that leads several levels down, and may pass through the links of an NWB file.

    `group[name]` opens a member, and `name in group` tests for one. `group[name] = values` stores an array in place of
    any member of that name. `del group[name]` deletes a member's metadata, chunks and members, and leaves other files
    in its folder.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> survey = zg.create_group("survey.zarr", attributes={"ship": "Aurora"})
    >>> survey["raw/depth"] = [10.5, 12.0]
    >>> list(survey), "raw/depth" in survey
    (['raw'], True)
    >>> survey["raw"]["depth"][:].tolist()
    [10.5, 12.0]
    >>> del survey["raw/depth"]
    """

    def __init__(self, place: Place, node: NodeMetadata, options: Options, catalog: Catalog | None = None) -> None:
        check_group(node, place.name)
        self._location, self._node, self._options, self._catalog = place, node, options, catalog

    def __repr__(self) -> str:
        return f"<Group {reports.printable(self._place.name)}>"

    @property
    def metadata(self) -> NodeMetadata:
        """The group's metadata, as of when it was opened or last changed through this object."""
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

    # Finding members

    def _find(self, place: Place) -> NodeMetadata | None:
        """Return the node that is stored at a place, without following links."""
        if place.path == self.path:
            return self._node
        return self._catalog.find(place) if self._catalog else find_member(place, self.zarr_format)

    def _with_current_links(self) -> NodeMetadata:
        """Return the group's metadata, read again if it has links: like other members, they may have been deleted."""
        if not links_in(self._node) or (self._catalog and self._catalog.is_used):
            return self._node
        return find_member(self._place, self.zarr_format) or self._node

    def _resolver(self, known: Nodes | None = None) -> LinkResolver:
        known = known or {"": self._with_current_links()}
        targets = [Target(self._place.child(path), node) for path, node in known.items()]
        return LinkResolver([self.zarr_format], self._catalog, targets)

    def _walk(self, max_depth: int | None) -> Nodes:
        """Return the nodes that are stored below this group, by path."""
        if max_depth is not None and max_depth < 0:
            raise ValueError(f"max_depth must be None, or 0 or more, not {max_depth}")
        if self._catalog:
            return self._catalog.walk(self._place, max_depth)
        return walk(self._place, self.zarr_format, max_depth)

    def _linked(self, nodes: Nodes, max_depth: int | None) -> dict[str, Target]:
        """Return the targets of the links among the members, given those members that are stored."""
        nodes = {"": self._with_current_links()} | nodes
        groups = {path: node for path, node in nodes.items() if node.node_type == "group" and links_in(node)}
        if max_depth is not None:
            groups = {path: node for path, node in groups.items() if not path or path.count("/") < max_depth}
        return self._resolver(nodes).targets_below(self._place, groups) if groups else {}

    def _listing(self, max_depth: int | None) -> tuple[Nodes, dict[str, Target]]:
        """Return all members by path with parents first, and the targets of those that are links."""
        linked = self._linked(nodes := self._walk(max_depth), max_depth)
        if linked:
            nodes = nodes | {path: target.node for path, target in linked.items()}
            nodes = {path: nodes[path] for path in sorted(nodes, key=lambda path: (path.count("/"), path.split("/")))}
        return nodes, linked

    def _last_check(self) -> LastCheck:
        """Take this before a member's metadata is read."""
        return LastCheck(self._catalog.deletions) if self._catalog and self._catalog.is_used else LastCheck.now()

    def _open(self, place: Place, node: NodeMetadata, last_check: LastCheck) -> Any:
        if node.node_type == "array":
            return Array(stored_array(place, node, self._options, last_check))
        return Group(place, node, self._options, self._catalog if self._catalog and self._catalog.has(place) else None)

    def _members(self, max_depth: int | None, node_type: str | None = None) -> Iterator[tuple[str, Any]]:
        last_check, child = self._last_check(), self._place.child
        nodes, linked = self._listing(max_depth)
        for path, node in nodes.items():
            if node_type in (None, node.node_type):
                yield path, self._open(linked[path].place if path in linked else child(path), node, last_check)

    def _names(self, node_type: str | None = None) -> Iterator[str]:
        return iter([name for name, node in self._listing(0)[0].items() if node_type in (None, node.node_type)])

    def _all_below(self, copy: Place | None = None) -> "dict[str, Array | Group]":
        """Open this group at "", and every node that a path from it leads to, by the metadata that is stored now.

        A link to an array counts as that array, unless the nodes are for a `copy` in which it can stay a link.
        """
        last_check, nodes = LastCheck(), every_node(self._place, self._node, self._catalog)
        plain = Group(self._place, nodes[""], self._options)
        if copy is None:
            targets = {path: Target(self._place.child(path), node) for path, node in nodes.items()}
            targets |= {path: to for path, to in plain._linked(nodes, None).items() if to.node.node_type == "array"}
        else:
            targets = relinked(self._place, nodes, copy)
        return {path: plain._open(*targets[path], last_check) for path in sorted(targets)}

    def get(self, path: str, default: Any = None) -> Any:
        """Open a member if there is one.

        Parameters
        ----------
        path : str
            The member's name, or its path from this group.
        default : optional
            What to return if there is no such member.

        Returns
        -------
        Array, Group or the default
            The member, with this group's options. For a link it is the target, with the target's own path.

        Raises
        ------
        MetadataError, UnsupportedError
            If the member's metadata cannot be used, or a link on the way makes a cycle or leaves the store.
        """
        try:
            return self[path]
        except NodeNotFoundError:
            return default

    def __getitem__(self, path: str) -> "Array | Group":
        place, last_check = self._place.child(normal_path(path)), self._last_check()
        node = self._find(place)
        target = Target(place, node) if node else self._resolver().resolve(self._place, place)
        if target is None:
            hint = " in its consolidated metadata; use_consolidated=False looks in the store"
            hint = hint if self._catalog and self._catalog.is_used else ""
            raise NodeNotFoundError(f"{self._place.name} has no member {path!r}{hint}")
        member: Array | Group = self._open(*target, last_check)
        if isinstance(member, Array):
            with_codecs_checked(member._opened)
        return member

    def get_array(self, path: str) -> Array:
        """Open a member that must be an array.

        Parameters
        ----------
        path : str
            The member's name, or its path from this group.

        Returns
        -------
        Array
            The member.

        Raises
        ------
        NodeNotFoundError
            If there is no such member, or it is a group.
        """
        if not isinstance(member := self[path], Array):
            raise NodeNotFoundError(f"{member._place.name} is a group, not an array")
        return member

    def get_group(self, path: str) -> "Group":
        """Open a member that must be a group.

        Parameters
        ----------
        path : str
            The member's name, or its path from this group.

        Returns
        -------
        Group
            The member.

        Raises
        ------
        NodeNotFoundError
            If there is no such member, or it is an array.
        """
        if not isinstance(member := self[path], Group):
            raise NodeNotFoundError(f"{member._place.name} is an array, not a group")
        return member

    def __contains__(self, path: object) -> bool:
        if not isinstance(path, str):
            return False
        place = self._place.child(normal_path(path))
        return self._find(place) is not None or self._resolver().leads_to_node(self._place, place)

    def __iter__(self) -> Iterator[str]:
        return self._names()

    def __len__(self) -> int:
        return self.nmembers()

    def nmembers(self, max_depth: int | None = 0) -> int:
        """Count the members.

        Parameters
        ----------
        max_depth : int or None
            How far down to go, as for `members`.

        Returns
        -------
        int
            The number of arrays and groups.
        """
        return len(self._listing(max_depth)[0])

    def members(self, max_depth: int | None = 0) -> "tuple[tuple[str, Array | Group], ...]":
        """Open the members.

        Parameters
        ----------
        max_depth : int or None
            How far down to go. 0 gives the direct members, 1 their members too, and None everything below the group.
            A link to a group is a member, but is not entered.

        Returns
        -------
        tuple of (str, Array or Group)
            Each member with its path from this group. Parents come first.

        Raises
        ------
        UnsupportedError
            If the store cannot be listed, and the group has no consolidated metadata.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> survey = zg.create_group()
        >>> survey["raw/depth"] = [10.5, 12.0]
        >>> [path for path, member in survey.members(max_depth=None)]
        ['raw', 'raw/depth']
        """
        return tuple(self._members(max_depth))

    def keys(self) -> Iterator[str]:
        """Iterate over the names of the direct members, in sorted order."""
        return self._names()

    def array_keys(self) -> Iterator[str]:
        """Iterate over the names of the direct members that are arrays."""
        return self._names("array")

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Iterate over the direct members that are arrays, as pairs of a name and an array."""
        return self._members(0, "array")

    def array_values(self) -> Iterator[Array]:
        """Iterate over the direct members that are arrays."""
        return (array for _, array in self.arrays())

    def group_keys(self) -> Iterator[str]:
        """Iterate over the names of the direct members that are groups."""
        return self._names("group")

    def groups(self) -> "Iterator[tuple[str, Group]]":
        """Iterate over the direct members that are groups, as pairs of a name and a group."""
        return self._members(0, "group")

    def group_values(self) -> "Iterator[Group]":
        """Iterate over the direct members that are groups."""
        return (group for _, group in self.groups())

    # Reports

    def tree(self, level: int | None = None, *, max_nodes: int = 500) -> reports.Report:
        """Draw the hierarchy as text, with the shape and the type of each array.

        Parameters
        ----------
        level : int, optional
            How far down to go, as `max_depth` does in `members`. By default all the way.
        max_nodes : int
            The most members to show. The deepest are left out first.

        Returns
        -------
        str
            Text that a prompt shows without quotes.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> survey = zg.create_group()
        >>> survey["raw/depth"] = [10.5, 12.0]
        >>> survey.tree()
        /
        └── raw
            └── depth (2,) float64
        """
        nodes, linked = self._listing(level)
        labelled = {f"{path} (link)" if path in linked else path: node for path, node in nodes.items()}
        return reports.tree(self.name, labelled, max_nodes)

    @property
    def info(self) -> reports.Report:
        """The group's location, format and options, as text."""
        return reports.table(self._facts())

    def info_complete(self) -> reports.Report:
        """Describe the group as `info` does, and count the arrays and groups that are stored below it.

        Returns
        -------
        str
            Text that a prompt shows without quotes.
        """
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

    # Creating and deleting members

    def _to_change(self, name: str) -> tuple[Place, Link | None]:
        """Return where a member is to be created or deleted, and the link of that name if there is one."""
        self._check_writable()
        if not (path := normal_path(name)):
            raise ValueError(f"a member of {self._place.name} needs a name, not {name!r}")
        place = self._place.child(path)
        link = self._resolver().first_link(self._place, place)
        if link and link.place != place:
            cause = "through which nothing is created or deleted; open its target, and do it there"
            raise UnsupportedError(f"{link.place.name} is a link, {cause}")
        return place, link

    @contextmanager
    def _creating(self, name: str, overwrite: bool) -> Iterator[Place]:
        """Yield the place of a new member. It may overwrite a link, whose target stays as it is."""
        place, link = self._to_change(name)
        if link and not overwrite:
            raise NodeExistsError(f"{place.name} is a link; overwrite=True replaces it, and leaves its target")
        yield place
        if link:
            self._unlink(link)

    @release_locks_on_interrupt()
    def _unlink(self, link: Link) -> None:
        def edit(attributes: Document) -> Document:
            return with_links_changed(attributes, {link.entry["name"]: None})

        group = self if link.group == self._place else self.get_group(link.group.relative_to(self._place))
        with group._changing():
            attributes = edit_attributes(link.group, self.zarr_format, edit, self.config.durable)
            own = {"attributes": attributes} if self.zarr_format == 3 else {}
            group._remember(group._node.document | own, attributes)

    def __setitem__(self, name: str, values: Any) -> None:
        self.create_array(name, data=values, overwrite=True)

    def __delitem__(self, name: str) -> None:
        place, link = self._to_change(name)
        if link:
            self._unlink(link)
        if not delete_node(place, self.config.durable) and not link:
            raise NodeNotFoundError(f"{self._place.name} has no member {name!r}")

    def create_group(
        self, name: str, *, overwrite: bool = False, attributes: Mapping[str, Any] | None = None
    ) -> "Group":
        """Create a group in this one, with any missing groups between the two.

        Parameters
        ----------
        name : str
            The new group's name, or its path from this group.
        overwrite : bool
            Whether to replace a member of that name. Files that are not Zarr's are never deleted.
        attributes : mapping, optional
            The new group's attributes, which must have a JSON form.

        Returns
        -------
        Group
            The new group, with this one's format and options.

        Raises
        ------
        NodeExistsError
            If there is a member of that name and `overwrite` is false.
        ReadOnlyError
            If this group is open for reading.
        """
        with self._creating(name, overwrite) as place:
            node = group_node(self.zarr_format, attributes)
            create_node(place, node, overwrite, self.config.durable)
        return Group(place, node, self._options)

    def require_group(
        self, name: str, *, overwrite: bool = False, attributes: Mapping[str, Any] | None = None
    ) -> "Group":
        """Open a group in this one, and create it if there is none. Several processes may do so at once.

        Parameters
        ----------
        name : str
            The group's name, or its path from this group.
        overwrite : bool
            Whether to replace a member of that name by a new group.
        attributes : mapping, optional
            The attributes of a new group. Those of an existing one stay as they are.

        Returns
        -------
        Group
            The existing or the new group.

        Raises
        ------
        TypeError
            If the member of that name is an array.
        """
        if not overwrite and name in self:
            return self._existing(name, Group)
        try:
            return self.create_group(name, overwrite=overwrite, attributes=attributes)
        except NodeExistsError:
            if overwrite or name not in self:
                raise
        return self.require_group(name)  # another writer was quicker

    def require_groups(self, *names: str) -> "tuple[Group, ...]":
        """Open several groups in this one, and create those that are missing.

        Parameters
        ----------
        *names : str
            Each group's name, or its path from this group.

        Returns
        -------
        tuple of Group
            The groups, in the order of their names.
        """
        return tuple(map(self.require_group, names))

    def _existing(self, name: str, kind: type[_Member]) -> _Member:
        if not isinstance(member := self[name], kind):
            raise TypeError(f"{member._place.name} exists, and is no {kind.__name__.lower()}")
        return member

    def create_array(self, name: str, **keywords: Unpack[CreateKeywords]) -> Array:
        """Create an array in this group, with any missing groups between the two.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        **keywords
            `shape` and `dtype`, or `data`, and the other keywords of `zarr_gpu.create_array`. The array has the
            group's format, and by default the group's options.

        Returns
        -------
        Array
            The new array.

        Raises
        ------
        NodeExistsError
            If there is a member of that name and `overwrite` is false.
        ReadOnlyError
            If this group is open for reading.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> survey = zg.create_group("survey.zarr")
        >>> survey.create_array("depth", shape=(1000, 500), dtype="float32", chunks=(100, 500)).nchunks
        10
        """
        return self._create_array(name, dict(keywords))

    create = create_array

    def _create_array(self, name: str, keywords: dict[str, Any]) -> Array:
        with self._creating(name, keywords.get("overwrite", False)) as place:
            if (keywords.pop("zarr_format", None) or self.zarr_format) != self.zarr_format:
                cause = f"is a Zarr v{self.zarr_format} group, and its members must be so too"
                raise ValueError(f"{self._place.name} {cause}")
            options = take_options(keywords, self._options)
            return Array(create_array(place, options, zarr_format=self.zarr_format, **keywords))

    def require_array(
        self,
        name: str,
        *,
        shape: int | Iterable[int],
        dtype: Any = None,
        exact: bool = False,
        **keywords: Unpack[RequireKeywords],
    ) -> Array:
        """Open an array in this group, and create it if there is none. Several processes may do so at once.

        Parameters
        ----------
        name : str
            The array's name, or its path from this group.
        shape : int or tuple of int
            The shape that it must have.
        dtype : data-type, optional
            The type of a new array, by default float64. That of an existing one must cast to it safely.
        exact : bool
            Whether an existing array must have exactly that type.
        **keywords
            The keywords of `zarr_gpu.create_array`. For an existing array only its options count, such as `device`.

        Returns
        -------
        Array
            The existing or the new array.

        Raises
        ------
        TypeError
            If the member of that name is a group, or has another shape or an unsuitable type.
        """
        if name not in self:
            try:
                new = {"shape": shape, "dtype": "float64" if dtype is None else dtype}
                return self._create_array(name, {**new, **keywords})
            except NodeExistsError:
                if name not in self:
                    raise
        array = self._existing(name, Array)
        if array.shape != as_lengths(shape, "shape"):
            raise TypeError(f"{array._place.name} has shape {array.shape}, not {shape}")
        if dtype is not None and not np.can_cast(array.dtype, native(as_dtype(dtype)), "no" if exact else "safe"):
            raise TypeError(f"{array._place.name} has data type {array.dtype}, not {dtype}")
        return array._with_options(take_options(dict(keywords), self._options))

    def empty(self, name: str, shape: int | Iterable[int], **keywords: Unpack[EmptyKeywords]) -> Array:
        """Create an array in this group that reads as its fill value until it is written.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        shape : int or tuple of int
            The length of each axis.
        **keywords
            The keywords of `zarr_gpu.create_array`. The default `dtype` is float64.

        Returns
        -------
        Array
            The new array.
        """
        return self._create_array(name, {"shape": shape, "dtype": "float64", **keywords})

    def full(self, name: str, shape: int | Iterable[int], fill_value: Any, **keywords: Unpack[FullKeywords]) -> Array:
        """Create an array in this group that reads as one value until it is written.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        shape : int or tuple of int
            The length of each axis.
        fill_value : scalar
            That value.
        **keywords
            The keywords of `zarr_gpu.create_array`. The default `dtype` is float64.

        Returns
        -------
        Array
            The new array.
        """
        return self.empty(name, shape, fill_value=fill_value, **keywords)

    def zeros(self, name: str, shape: int | Iterable[int], **keywords: Unpack[FullKeywords]) -> Array:
        """Create an array in this group that reads as 0 until it is written.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        shape : int or tuple of int
            The length of each axis.
        **keywords
            The keywords of `zarr_gpu.create_array`. The default `dtype` is float64.

        Returns
        -------
        Array
            The new array.
        """
        return self.full(name, shape, 0, **keywords)

    def ones(self, name: str, shape: int | Iterable[int], **keywords: Unpack[FullKeywords]) -> Array:
        """Create an array in this group that reads as 1 until it is written.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        shape : int or tuple of int
            The length of each axis.
        **keywords
            The keywords of `zarr_gpu.create_array`. The default `dtype` is float64.

        Returns
        -------
        Array
            The new array.
        """
        return self.full(name, shape, 1, **keywords)

    def empty_like(self, name: str, data: Any, **keywords: Unpack[EmptyLikeKeywords]) -> Array:
        """Create an array in this group with the shape and the type of another, and with its fill value if it has one.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        data : array_like
            The model, whose values are not copied. A Zarr array also gives its chunks, shards and codecs.
        **keywords
            The keywords of `zarr_gpu.create_array`, for what is to differ from the model.

        Returns
        -------
        Array
            The new array.
        """
        return self._create_array(name, empty_like(data, {"zarr_format": self.zarr_format, **keywords}))

    full_like = empty_like

    def zeros_like(self, name: str, data: Any, **keywords: Unpack[ZerosLikeKeywords]) -> Array:
        """Create an array in this group with the shape and the type of another, that reads as 0 until it is written.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        data : array_like
            The model, whose values are not copied. A Zarr array also gives its chunks, shards and codecs.
        **keywords
            The keywords of `zarr_gpu.create_array`, for what is to differ from the model.

        Returns
        -------
        Array
            The new array.
        """
        return self.empty_like(name, data, fill_value=0, **keywords)

    def ones_like(self, name: str, data: Any, **keywords: Unpack[ZerosLikeKeywords]) -> Array:
        """Create an array in this group with the shape and the type of another, that reads as 1 until it is written.

        Parameters
        ----------
        name : str
            The new array's name, or its path from this group.
        data : array_like
            The model, whose values are not copied. A Zarr array also gives its chunks, shards and codecs.
        **keywords
            The keywords of `zarr_gpu.create_array`, for what is to differ from the model.

        Returns
        -------
        Array
            The new array.
        """
        return self.empty_like(name, data, fill_value=1, **keywords)
