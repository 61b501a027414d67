"""What open arrays and groups have in common: their path, their options and their attributes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from zarr_gpu.engine.coherence import node_lock, replaced
from zarr_gpu.errors import NodeNotFoundError, ReadOnlyError
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata import nczarr, v3
from zarr_gpu.metadata.fields import Document, naming, to_json
from zarr_gpu.metadata.model import ArrayMetadata, Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, V3_FILE
from zarr_gpu.options import Options
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.threads import release_locks_on_interrupt

_OPTIONS = ("device", "decode", "encode", "missing", "durable", "write_empty_chunks")
OPTION_KEYWORDS = (*_OPTIONS, "config")
# Results are always in C order, and requests are merged as suits each store.
_CONFIG_WITHOUT_EFFECT = ("order", "sharding_coalesce_max_gap_bytes", "sharding_coalesce_max_bytes")


def change_attributes(
    place: Place,
    zarr_format: Format,
    assigned: Mapping[str, Any],
    removed: Collection[str] | None,
    durable: bool,
    check: Callable[[NodeMetadata], None] = lambda _: None,
) -> Document:
    """Set and remove attributes in the stored metadata, and return all of them as they then are.

    `removed=None` removes all that are not assigned.
    """
    values = to_json(assigned, f"{place.name}: attributes")

    def edit(old: Document) -> Document:
        new = {} if removed is None else {name: value for name, value in old.items() if name not in removed}
        new |= values
        nczarr.retype_attributes(new, assigned)
        return new

    return edit_attributes(place, zarr_format, edit, durable, check)


def edit_attributes(
    place: Place,
    zarr_format: Format,
    edit: Callable[[Document], Document],
    durable: bool,
    check: Callable[[NodeMetadata], None] = lambda _: None,
) -> Document:
    """Replace the stored attributes by `edit(old)` without losing another writer's change, and return the result.

    `check` is given the node that is stored, and may raise.
    """
    result: Document = {}

    def change(document: Document | None) -> Document:
        nonlocal result
        if zarr_format == 2:
            node = find_node(place, [2])
        else:
            with naming(f"{place.name}/{V3_FILE}"):
                node = None if document is None else v3.parse_node(document)
        if node is None:
            raise NodeNotFoundError(f"{place.name} has been deleted since it was opened")
        check(node)
        result = edit((document or {}) if zarr_format == 2 else node.attributes)
        return result if zarr_format == 2 else node.document | {"attributes": result}

    with refreshing_copies(place, durable):
        place.update(V2_ATTRIBUTES_FILE if zarr_format == 2 else V3_FILE, change, durable)
    return result


def take_options(keywords: dict[str, Any], base: Options) -> Options:
    """Remove the option keywords and `config` from `keywords`, and return `base` with their changes."""
    named = {name: value for name in OPTION_KEYWORDS if (value := keywords.pop(name, None)) is not None}
    if not named:
        return base
    config = named.pop("config", None) or {}
    given = dict(config if isinstance(config, Mapping) else vars(config))
    if "read_missing_chunks" in given:
        given["missing"] = "fill" if given.pop("read_missing_chunks") else "raise"
    if unknown := given.keys() - {*_OPTIONS, *_CONFIG_WITHOUT_EFFECT}:
        raise ValueError(f"config has the unknown key {min(unknown)!r}")
    given |= named
    return replace(base, **{name: given[name] for name in _OPTIONS if name in given})


class Node(ABC):
    """The base class of arrays and groups. It holds the metadata as it was opened, and as it changed it."""

    @property
    @abstractmethod
    def metadata(self) -> ArrayMetadata | NodeMetadata: ...

    @property
    @abstractmethod
    def _place(self) -> Place: ...

    @property
    @abstractmethod
    def config(self) -> Options: ...

    @abstractmethod
    def _with_options(self, options: Options) -> Self: ...

    @abstractmethod
    def _remember(self, document: Document, attributes: Document) -> None: ...

    def __eq__(self, other: object) -> bool:
        """Return whether both are the same stored node, with the same options and metadata."""
        if not isinstance(other, Node):
            return NotImplemented
        return self is other or self._state() == other._state()

    def __hash__(self) -> int:
        return hash(self._place)

    def _state(self) -> tuple[Any, ...]:
        return self._place, self.config, self.metadata.document, self.metadata.attributes

    @property
    def store(self) -> Store:
        """The store that holds the array or group."""
        return self._place.store

    @property
    def path(self) -> str:
        """The path within the store, with no slash at either end. It is empty for the root."""
        return self._place.path

    @property
    def name(self) -> str:
        """The path within the store, with a leading slash."""
        return f"/{self.path}"

    @property
    def basename(self) -> str:
        """The last part of the path."""
        return self.path.rpartition("/")[2]

    @property
    def zarr_format(self) -> Format:
        """The format: 2, 3 or "n5"."""
        return self.metadata.zarr_format

    @property
    def read_only(self) -> bool:
        """Whether it was opened for reading only."""
        return self.config.read_only

    @property
    def attrs(self) -> "Attributes":
        """The attributes, as a mutable mapping that stores each change at once.

        `attrs.update(...)` makes several changes in one write, and `attrs.put(mapping)` replaces them all.
        """
        return Attributes(self)

    def update_attributes(self, new_attributes: Mapping[str, Any]) -> Self:
        """Set several attributes in one write, and keep the others.

        Parameters
        ----------
        new_attributes : mapping
            The names and values, which must have a JSON form.

        Returns
        -------
        Array or Group
            This object.

        Raises
        ------
        ReadOnlyError
            If it was opened for reading only.
        """
        self._change_attributes(new_attributes, ())
        return self

    def with_device(self, device: str) -> Self:
        """Return the same array or group, with its results on another device.

        Parameters
        ----------
        device : {"auto", "cpu", "cuda", "cuda:N"}
            Where results go.

        Returns
        -------
        Array or Group
            A new object. This one is unchanged.
        """
        return self.with_config({"device": device})

    def with_config(self, config: Any) -> Self:
        """Return the same array or group with other options.

        Parameters
        ----------
        config : mapping
            Any of "device", "decode", "encode", "missing", "durable" and "write_empty_chunks", as for `open_array`.
            zarr-python's array configuration is accepted too.

        Returns
        -------
        Array or Group
            A new object. This one is unchanged.

        Raises
        ------
        ValueError
            If a key or a value is unknown.
        """
        return self._with_options(take_options({"config": config}, self.config))

    def _check_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(f'{self._place.name} is open for reading; open it with mode "r+" to write')

    def _check_same(self, node: NodeMetadata) -> None:
        """Raise if the stored `node` is another one, which has replaced this since it was opened."""
        if (node.node_type == "array") != isinstance(self.metadata, ArrayMetadata):
            raise replaced(self._place.name)

    @release_locks_on_interrupt()
    def _change_attributes(self, assigned: Mapping[str, Any], removed: Collection[str] | None) -> None:
        self._check_writable()
        with self._changing():
            attributes = change_attributes(
                self._place, self.zarr_format, assigned, removed, self.config.durable, self._check_same
            )
            document = self.metadata.document
            self._remember(document | {"attributes": attributes} if self.zarr_format == 3 else document, attributes)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Lock the node, so that threads which share this object update it in the order of their stored changes."""
        with key_lock(id(self)), node_lock(self.store, self.path):
            yield


class Attributes(MutableMapping[str, Any]):
    """A node's attributes. Each change is applied to what is stored then, so other writers' attributes are kept."""

    def __init__(self, owner: Node) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return nczarr.typed_attribute(self._owner.metadata.attributes, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner.metadata.attributes)

    def __len__(self) -> int:
        return len(self._owner.metadata.attributes)

    def __setitem__(self, name: str, value: Any) -> None:
        self._owner._change_attributes({name: value}, ())

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._owner._change_attributes({}, [name])

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set several attributes in one write."""
        self._owner._change_attributes(dict(other, **more), ())

    def put(self, attributes: Mapping[str, Any]) -> None:
        """Replace all attributes."""
        self._owner._change_attributes(attributes, None)

    def clear(self) -> None:
        """Remove all attributes."""
        self.put({})

    def asdict(self) -> dict[str, Any]:
        """Return the attributes as a plain dict."""
        return dict(self)

    def __repr__(self) -> str:
        return repr(self.asdict())
