"""Opens what is in a store, and loads and saves whole arrays."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, cast

from zarr_gpu.api.creating import WRITABLE, create, create_array, create_group, place_in, refuse_unknown
from zarr_gpu.array import Array
from zarr_gpu.engine.deletions import LastCheck
from zarr_gpu.errors import NodeExistsError, NodeNotFoundError, ReadOnlyError, UnsupportedError, ZarrError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.consolidation import consolidate
from zarr_gpu.hierarchy.deletion import ZARR_FILES, node_files_at
from zarr_gpu.hierarchy.new_array import KEYWORDS, create_group_of, empty_like
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.nodes import ALL_FORMATS, Catalog, find_node, find_with_catalog
from zarr_gpu.hierarchy.place import Place, normal_path, stored_array, with_codecs_checked
from zarr_gpu.hierarchy.staging import is_half_replaced, settle
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_CONSOLIDATED_FILE
from zarr_gpu.options import Options
from zarr_gpu.threads import cleaning_up

# The modes: "r" reads; "r+" reads and writes; "a" also creates what is not there; "w-" creates, and fails if
# something is there; "w" creates, in place of an array or group that is there. Only "w" deletes.

_MODES = ("r", "r+", "a", "w", "w-")
_READ_ONLY = Options()
_ARRAY_KEYWORDS = KEYWORDS | {"codecs", "chunk_shape"}
_GROUP_KEYWORDS = {"attributes", "overwrite"}


def open_array(
    store: Any = None,
    path: str | None = "",
    mode: str = "r",
    *,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Array:
    """Opens the array at `path` in `store`: a folder, a zip file, a URL, a mapping or a store object.

    The options, among `keywords`:

    - `device`: "auto", "cpu", "cuda" or "cuda:N"; where values are read to.
    - `decode`, `encode`: "auto", or "device" or "host" to force a route. `decode` may be "nvcomp".
    - `missing`: "fill", or "raise" to make an absent chunk an error.
    - `durable`: False returns from a write before it has reached stable storage.
    - `write_empty_chunks`: True also stores chunks that hold only the fill value.

    A mode that creates takes the keywords of `create_array` too.
    """
    return cast(Array, _open("array", store, path, mode, zarr_format, storage_options, False, keywords))


def open_group(
    store: Any = None,
    mode: str = "r",
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **keywords: Any,
) -> Group:
    """Opens a group, with the options of `open_array` for its members.

    Mode "r" reads consolidated metadata where there is any, unless `use_consolidated` is False. True insists on it,
    and a string names a v2 copy other than ".zmetadata". The other modes always read the nodes' own documents.
    """
    return cast(Group, _open("group", store, path, mode, zarr_format, storage_options, use_consolidated, keywords))


def open(
    store: Any = None,
    mode: str | None = "r",
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **keywords: Any,
) -> Array | Group:
    """Opens an array or a group. A mode that creates makes an array if `shape` or `data` is given."""
    kind: Literal["array"] | None = "array" if keywords.keys() & {"shape", "data"} else None
    return _open(kind, store, path, mode or "r", zarr_format, storage_options, use_consolidated, keywords)


def open_consolidated(
    store: Any = None, mode: str = "r", *, use_consolidated: bool | str = True, **keywords: Any
) -> Group:
    """`open_group`, but a group without consolidated metadata is an error."""
    return open_group(store, mode, use_consolidated=use_consolidated, **keywords)


def group(store: Any = None, *, overwrite: bool = False, **keywords: Any) -> Group:
    """Opens a group for writing, and creates it if there is none."""
    return open_group(store, "w" if overwrite else "a", **keywords)


def open_like(a: Any, path: Any, *, mode: str = "a", **keywords: Any) -> Array:
    """Opens the array `path` in `store`, or the store `path`, and creates one like `a` if there is none."""
    store, path = (keywords.pop("store"), path) if "store" in keywords else (path, "")
    return open_array(store, path, mode, **empty_like(a, keywords))


def consolidate_metadata(
    store: Any, path: str | None = None, zarr_format: Format | None = None, **keywords: Any
) -> Group:
    """Copies the metadata of all that is below a group into one document, which later changes keep up to date."""
    root = open_group(store, "r+", path=path, zarr_format=zarr_format, **keywords)
    consolidate(root._place, root.zarr_format, root.config.durable)
    return cast(Group, _existing("group", root._place, root.zarr_format, root.config, None))


def _open(
    kind: Literal["array", "group"] | None,
    store: Any,
    path: str | None,
    mode: str,
    zarr_format: Format | None,
    storage_options: Mapping[str, Any] | None,
    use_consolidated: bool | str | None,
    keywords: dict[str, Any],
) -> Array | Group:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if zarr_format not in (None, *ALL_FORMATS):
        raise ValueError(f'zarr_format must be 2, 3 or "n5", not {zarr_format!r}')
    options = take_options(keywords, _READ_ONLY if mode == "r" else WRITABLE)
    allowed = _GROUP_KEYWORDS if kind == "group" else _ARRAY_KEYWORDS
    refuse_unknown(dict.fromkeys(keywords.keys() - allowed), f"open_{kind}" if kind else "open")
    if keywords.pop("overwrite", False) and mode != "w":
        raise ValueError(f'mode {mode!r} never deletes; use mode "w" to overwrite')
    place = place_in(store, path, mode != "r", storage_options)
    if mode in ("r", "r+", "a"):
        try:
            return _existing(kind, place, zarr_format, options, use_consolidated)
        except NodeNotFoundError as error:
            if mode == "r+" and _is_half_replaced(place) and settle(place, options.durable):
                return _existing(kind, place, zarr_format, options, use_consolidated)
            if mode != "a" or use_consolidated:
                raise NodeNotFoundError(f"{error}{_hint(place, mode, keywords)}") from None
    keywords |= {"path": place.path, "zarr_format": zarr_format, "overwrite": mode == "w", **vars(options)}
    del keywords["read_only"]
    try:
        if kind == "array":
            return create(keywords.pop("shape", None), store=place.store, **keywords)
        return create_group(place.store, **keywords)
    except NodeExistsError:
        if mode != "a" or not _is_kind(_find(place, zarr_format, options, False)[0], kind):
            raise
    return _existing(kind, place, zarr_format, options, False)  # another writer was quicker


def _hint(place: Place, mode: str, keywords: Mapping[str, Any]) -> str:
    """For the likeliest mistakes in a call that has found nothing."""
    if _is_half_replaced(place):
        return '; its replacement is under way, or was interrupted and is finished by opening it with mode "r+"'
    if place.path in _MODES:
        return f"; to give a mode, write mode={place.path!r}"
    if (file := place.name.rpartition("/")[2]) in ZARR_FILES:
        return f"; give the folder that holds {file}"
    return f'; mode {mode!r} creates nothing, and mode="a" does' if keywords and mode != "a" else ""


def _is_half_replaced(place: Place) -> bool:
    with suppress(ZarrError):  # a server may deny what it does not have
        return is_half_replaced(place) and not node_files_at(place)
    return False


def _is_kind(node: NodeMetadata | None, kind: str | None) -> bool:
    return node is not None and kind in (None, node.node_type)


def _find(
    place: Place, zarr_format: Format | None, options: Options, use_consolidated: bool | str | None
) -> tuple[NodeMetadata | None, Catalog | None]:
    formats = ALL_FORMATS if zarr_format is None else (zarr_format,)
    if use_consolidated or (use_consolidated is None and options.read_only):
        file = use_consolidated if isinstance(use_consolidated, str) else V2_CONSOLIDATED_FILE
        return find_with_catalog(place, formats, file)
    return find_node(place, formats), None


def _existing(
    kind: str | None, place: Place, zarr_format: Format | None, options: Options, use_consolidated: bool | str | None
) -> Array | Group:
    look = LastCheck.now()
    node, catalog = _find(place, zarr_format, options, use_consolidated)
    if node is None:
        version = f"v{zarr_format} " if zarr_format in (2, 3) else ""
        raise NodeNotFoundError(f"{place.name}: there is no Zarr {version}{kind or 'array or group'} here")
    if node.zarr_format == "n5" and not options.read_only:
        raise ReadOnlyError(f"{place.name} is N5, which can only be read")
    if not _is_kind(node, kind):
        found = "an array; open it with open_array" if kind == "group" else "a group; open it with open_group"
        raise NodeNotFoundError(f"{place.name} is {found}")
    if node.node_type == "array":
        return Array(with_codecs_checked(stored_array(place, node, options, look)))
    if use_consolidated and catalog is None:
        raise NodeNotFoundError(f"{place.name} has no consolidated metadata; consolidate_metadata writes it")
    if catalog and use_consolidated is None and place.store.uncached.holds_files:
        catalog = replace(catalog, is_checked=True)
        if node.zarr_format == 2:  # it has come from the copy
            node = find_node(place, [2]) or node
    return Group(place, node, options, catalog if options.read_only else None)


def save_array(store: Any, arr: Any, *, mode: str = "a", **keywords: Any) -> None:
    """Takes the keywords of `create_array`. Only mode "w" or `overwrite` replaces what is there."""
    if mode not in ("a", "w", "w-"):
        raise ValueError(f'mode must be "a", "w" or "w-", not {mode!r}')
    keywords.setdefault("overwrite", mode == "w")
    create_array(store, data=arr, **keywords)


def save_group(
    store: Any, *args: Any, zarr_format: Any = None, path: str | None = None, storage_options: Any = None, **arrays: Any
) -> None:
    """Stores `args` as arr_0, arr_1 and so on, and `arrays` under their names.

    A new group appears whole. Arrays are added to an older one in turn, and deleted again if the call fails.
    """
    arrays = {f"arr_{number}": values for number, values in enumerate(args)} | arrays
    if not arrays:
        raise ValueError("there is no array to save")
    for name, values in arrays.items():
        if not hasattr(values, "shape"):
            raise TypeError(f"{name} must be an array, not {type(values).__name__}")
    place = place_in(store, path, True, storage_options)
    if all(name and "/" not in name and normal_path(name) == name for name in arrays):
        with suppress(NodeExistsError):
            return create_group_of(place, WRITABLE, zarr_format, arrays)
    group = open_group(place.store, "a", path=place.path, zarr_format=zarr_format)
    if taken := next((name for name in arrays if name in group), None):
        raise NodeExistsError(f"{group._place.name} already has a member {taken!r}")
    created = []
    try:
        for name, values in arrays.items():
            group.create_array(name, data=values)
            created.append(name)
    except BaseException:
        with cleaning_up():
            for name in created:
                del group[name]
        raise
    return None


def save(
    store: Any, *args: Any, zarr_format: Any = None, path: str | None = None, storage_options: Any = None, **arrays: Any
) -> None:
    """One array without a name is stored as an array, and anything else as a group."""
    if len(args) == 1 and not arrays:
        save_array(store, args[0], zarr_format=zarr_format, path=path, storage_options=storage_options)
    else:
        save_group(store, *args, zarr_format=zarr_format, path=path, storage_options=storage_options, **arrays)


def load(store: Any, path: str | None = None, zarr_format: Any = None, **options: Any) -> Any:
    """An array's values, or for a group a dict of its members' values."""
    node = open(store, path=path, zarr_format=zarr_format, **options)
    nodes = node._all_below() if isinstance(node, Group) else {"": node}
    check_finished(nodes.values())
    if isinstance(node, Array):
        return node[...]
    result: dict[str, Any] = {}
    for member_path, member in list(nodes.items())[1:]:
        *parents, name = member_path.split("/")
        holder = reduce(lambda values, parent: values.setdefault(parent, {}), parents, result)
        if not isinstance(holder, dict):
            raise UnsupportedError(f"{member._place.name} lies within an array; load it by its own path")
        holder[name] = member[...] if isinstance(member, Array) else {}
    return result
