"""The public functions that open arrays and groups, and those that load and save them whole."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, Unpack, cast

from numpy.typing import ArrayLike

from zarr_gpu.api.creating import (
    WRITABLE,
    FromArrayKeywords,
    create,
    create_array,
    create_group,
    place_in,
    refuse_unknown,
)
from zarr_gpu.array import Array
from zarr_gpu.engine.context import LastCheck
from zarr_gpu.errors import NodeExistsError, NodeNotFoundError, ReadOnlyError, UnsupportedError, ZarrError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.consolidation import consolidate
from zarr_gpu.hierarchy.deletion import ZARR_FILES, node_files_at
from zarr_gpu.hierarchy.links import find_linked
from zarr_gpu.hierarchy.new_array import create_group_of, empty_like
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.nodes import ALL_FORMATS, Catalog, find_node, find_with_catalog
from zarr_gpu.hierarchy.place import Place, normal_path, stored_array, with_codecs_checked
from zarr_gpu.hierarchy.staging import is_half_replaced, settle
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_CONSOLIDATED_FILE
from zarr_gpu.options import ContentKeywords, LayoutKeywords, OptionKeywords, Options
from zarr_gpu.stores.resolve import format_named_by
from zarr_gpu.threads import cleaning_up

_MODES = ("r", "r+", "a", "w", "w-")
_READ_ONLY = Options()


class CreationKeywords(LayoutKeywords, ContentKeywords, total=False):
    """The keywords with which `open_array` creates an array."""

    codecs: Iterable[Any] | None
    chunk_shape: Any
    overwrite: bool


class OpenKeywords(CreationKeywords, OptionKeywords, total=False):
    pass


class OpenLikeKeywords(OpenKeywords, total=False):
    store: Any
    zarr_format: Format | None
    storage_options: Mapping[str, Any] | None


class GroupKeywords(OptionKeywords, total=False):
    attributes: Mapping[str, Any] | None
    overwrite: bool


_ARRAY_KEYWORDS = CreationKeywords.__optional_keys__
_GROUP_KEYWORDS = GroupKeywords.__optional_keys__


def open_array(
    store: Any = None,
    path: str | None = "",
    mode: str = "r",
    *,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    decode: str | None = None,
    encode: str | None = None,
    missing: str | None = None,
    durable: bool | None = None,
    write_empty_chunks: bool | None = None,
    config: Any = None,
    **keywords: Unpack[CreationKeywords],
) -> Array:
    """Open an array, by default for reading only. This reads its metadata, and does not start CUDA.

    Parameters
    ----------
    store : str, path, mapping or store, optional
        A folder, a zip file, a URL, a mapping, or a store of this library or zarr-python. None is a new store in
        memory.
    path : str, optional
        The array's path within the store. By default it is the store's root.
    mode : {"r", "r+", "a", "w", "w-"}
        "r" reads, and "r+" reads and writes. "a" also creates the array if it is not there. "w-" creates it, and fails
        if something is there. "w" creates it in place of any array or group that is there; no other mode deletes.
    zarr_format : {2, 3, "n5"}, optional
        The only format to look for. By default they are tried in the order 3, 2, N5.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    device : {"auto", "cpu", "cuda", "cuda:N"}, optional
        Where results go: NumPy arrays on the CPU, or CuPy arrays on a GPU. The default, "auto", follows the environment
        variable `ZARR_GPU_DEVICE`, or else takes the GPU if one is usable.
    decode : {"auto", "device", "host", "nvcomp"}, optional
        Where chunks are decoded. The default, "auto", chooses for each read. "nvcomp" uses nvCOMP's zstd decoder, which
        is safe only on data that you trust.
    encode : {"auto", "device", "host"}, optional
        Where chunks are encoded. The default, "auto", chooses for each write.
    missing : {"fill", "raise"}, optional
        Whether a chunk that is not stored reads as the fill value, which is the default, or raises `NodeNotFoundError`.
    durable : bool, optional
        Whether a write returns only once it is on stable storage. By default it does.
    write_empty_chunks : bool, optional
        Whether chunks that hold only the fill value are stored. By default they are not.
    config : mapping, optional
        The six options above as a dict, or zarr-python's array configuration. The keywords override it.
    **keywords
        For a mode that creates the array: the keywords of `create`, such as `shape`, `dtype`, `data`, `chunks` and
        `compressors`. An array that exists keeps its own.

    Returns
    -------
    Array
        The open array.

    Raises
    ------
    NodeNotFoundError
        If there is no array at the path, and the mode does not create one.
    NodeExistsError
        If the mode creates an array, and something is in its way.
    MetadataError
        If the array's metadata is invalid.
    UnsupportedError
        If the array needs a codec, data type or extension that is not available.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.save("scan.zarr", [[1, 2, 3], [4, 5, 6]])
    >>> scan = zg.open_array("scan.zarr")
    >>> scan[1].tolist()
    [4, 5, 6]
    >>> zg.open_array("scan.zarr", mode="r+")[1] = 0
    >>> zg.open_array("scan.zarr", device="cpu")[1]
    array([0, 0, 0])
    """
    options = OptionKeywords(
        device=device,
        decode=decode,
        encode=encode,
        missing=missing,
        durable=durable,
        write_empty_chunks=write_empty_chunks,
        config=config,
    )
    return cast(Array, _open("array", store, path, mode, zarr_format, storage_options, False, {**keywords, **options}))


def open_group(
    store: Any = None,
    mode: str = "r",
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **keywords: Unpack[GroupKeywords],
) -> Group:
    """Open a group, by default for reading only.

    Parameters
    ----------
    store : str, path, mapping or store, optional
        Where the group is, as for `open_array`.
    mode : {"r", "r+", "a", "w", "w-"}
        "r" reads, and "r+" reads and writes. "a" also creates the group if it is not there. "w-" creates it, and fails
        if something is there. "w" creates it in place of any array or group that is there.
    path : str, optional
        The group's path within the store. By default it is the store's root.
    zarr_format : {2, 3, "n5"}, optional
        The only format to look for. By default they are tried in the order 3, 2, N5.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    use_consolidated : bool or str, optional
        By default, mode "r" finds the members in the consolidated metadata if there is any, except in a local folder.
        False never does. True requires it, and a string also names a v2 file other than ".zmetadata". The other modes
        always read each member's own metadata.
    **keywords
        `device`, `decode`, `encode`, `missing`, `durable`, `write_empty_chunks` and `config`, as for `open_array`; the
        members inherit them. `attributes` are given to a group that the call creates. `overwrite` is accepted only
        with mode "w".

    Returns
    -------
    Group
        The open group.

    Raises
    ------
    NodeNotFoundError
        If there is no group at the path and the mode does not create one, or required consolidated metadata is missing.
    NodeExistsError
        If the mode creates a group, and something is in its way.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.open_group("survey.zarr", mode="a")["raw/depth"] = [1.5, 2.5]
    >>> zg.open_group("survey.zarr")["raw/depth"].shape
    (2,)
    """
    return cast(Group, _open("group", store, path, mode, zarr_format, storage_options, use_consolidated, {**keywords}))


def open(
    store: Any = None,
    mode: str | None = "r",
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **keywords: Unpack[OpenKeywords],
) -> Array | Group:
    """Open whatever is at a path, an array or a group, by default for reading only.

    Parameters
    ----------
    store : str, path, mapping or store, optional
        Where the node is, as for `open_array`.
    mode : {"r", "r+", "a", "w", "w-"}
        As for `open_array`. A mode that creates makes an array if `shape` or `data` is given, and otherwise a group.
    path : str, optional
        The node's path within the store. By default it is the store's root.
    zarr_format : {2, 3, "n5"}, optional
        The only format to look for.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    use_consolidated : bool or str, optional
        As for `open_group`.
    **keywords
        Those of `open_array`: options such as `device`, and for a new array `shape`, `dtype`, `chunks` and so on.

    Returns
    -------
    Array or Group
        The open node.

    Raises
    ------
    NodeNotFoundError
        If nothing is at the path, and the mode creates nothing.
    NodeExistsError
        If the mode creates a node, and something is in its way.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.open("scan.zarr", mode="w", shape=(4, 4), dtype="uint8")[0] = 1
    >>> zg.open("scan.zarr")[:, 0].tolist()
    [1, 0, 0, 0]
    """
    kind: Literal["array"] | None = "array" if keywords.keys() & {"shape", "data"} else None
    return _open(kind, store, path, mode or "r", zarr_format, storage_options, use_consolidated, {**keywords})


def open_consolidated(
    store: Any = None,
    mode: str = "r",
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str = True,
    **keywords: Unpack[GroupKeywords],
) -> Group:
    """Open a group that must have consolidated metadata, so that one request finds all its members.

    Parameters
    ----------
    store, mode, path, zarr_format, storage_options
        As for `open_group`.
    use_consolidated : bool or str
        A string names a v2 file other than ".zmetadata".
    **keywords
        Those of `open_group`, such as `device`.

    Returns
    -------
    Group
        The open group.

    Raises
    ------
    NodeNotFoundError
        If there is no group at the path, or it has no consolidated metadata.
    """
    return cast(Group, _open("group", store, path, mode, zarr_format, storage_options, use_consolidated, {**keywords}))


def group(
    store: Any = None,
    *,
    overwrite: bool = False,
    path: str | None = None,
    zarr_format: Format | None = None,
    attributes: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **options: Unpack[OptionKeywords],
) -> Group:
    """Open a group for reading and writing, and create it if it is not there.

    Parameters
    ----------
    store : str, path, mapping or store, optional
        Where the group is. None is a new store in memory.
    overwrite : bool
        Whether to replace any array or group at the path by an empty group.
    path, zarr_format, storage_options, use_consolidated
        As for `open_group`.
    attributes : mapping, optional
        The attributes of a group that the call creates.
    **options
        `device`, `decode`, `encode`, `missing`, `durable`, `write_empty_chunks` and `config`, as for `open_array`.

    Returns
    -------
    Group
        The open group.

    Raises
    ------
    NodeExistsError
        If an array is at the path and `overwrite` is false.
    """
    mode, keywords = "w" if overwrite else "a", {"attributes": attributes, **options}
    return cast(Group, _open("group", store, path, mode, zarr_format, storage_options, use_consolidated, keywords))


def open_like(a: Any, path: Any, *, mode: str = "a", **keywords: Unpack[OpenLikeKeywords]) -> Array:
    """Open an array, and create one like `a` if it is not there.

    Parameters
    ----------
    a : array_like
        The model for a new array, as for `empty_like`.
    path : str, path, mapping or store
        The array's path within `store`. Without that keyword, it is the store itself.
    mode : {"r", "r+", "a", "w", "w-"}
        As for `open_array`.
    **keywords
        Those of `open_array`, such as `store`, `chunks` and `device`. They override the model's.

    Returns
    -------
    Array
        The open array.
    """
    store, path = (keywords.pop("store"), path) if "store" in keywords else (path, "")
    return open_array(store, path, mode, **empty_like(a, dict(keywords)))


def consolidate_metadata(
    store: Any,
    path: str | None = None,
    zarr_format: Format | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **keywords: Unpack[GroupKeywords],
) -> Group:
    """Copy the metadata of everything below a group into one file, so that a single request opens it all.

    Later changes by this library keep the copy up to date. After another library's changes, call this again.

    Parameters
    ----------
    store, path, zarr_format, storage_options, use_consolidated
        Where the group is and how it is found, as for `open_group`.
    **keywords
        Those of `open_group`, such as `durable` and `device`.

    Returns
    -------
    Group
        The group, open for reading and writing.

    Raises
    ------
    NodeNotFoundError
        If there is no group at the path.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.save("survey.zarr", depth=zg.ones(3), speed=zg.zeros(3))
    >>> _ = zg.consolidate_metadata("survey.zarr")
    >>> list(zg.open_consolidated("survey.zarr"))
    ['depth', 'speed']
    """
    root = cast(Group, _open("group", store, path, "r+", zarr_format, storage_options, use_consolidated, {**keywords}))
    consolidate(root._place, root.zarr_format, root.config.durable)
    return cast(Group, _existing("group", root._place, root.zarr_format, root.config, None))


def save_array(store: Any, arr: ArrayLike, *, mode: str = "a", **keywords: Unpack[FromArrayKeywords]) -> None:
    """Store values as a new array.

    Parameters
    ----------
    store : str, path, mapping or store
        Where to store them, as for `create_array`.
    arr : array_like
        The values, on the host or on a GPU.
    mode : {"a", "w", "w-"}
        Only "w" replaces an array or group that is there, as `overwrite=True` does.
    **keywords
        Those of `create_array`, such as `path`, `chunks`, `compressors` and `zarr_format`.

    Raises
    ------
    NodeExistsError
        If an array or group is at the path, and is not to be replaced.
    """
    if mode not in ("a", "w", "w-"):
        raise ValueError(f'mode must be "a", "w" or "w-", not {mode!r}')
    keywords.setdefault("overwrite", mode == "w")
    create_array(store, data=arr, **keywords)


def save_group(
    store: Any,
    *args: ArrayLike,
    zarr_format: Format | None = None,
    path: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **arrays: ArrayLike,
) -> None:
    """Store several arrays in a group, which is created if it is not there.

    A new group appears only when it is complete. An existing one gains the arrays one by one, and they are deleted
    again if the call fails.

    Parameters
    ----------
    store : str, path, mapping or store
        Where the group is, as for `open_array`.
    *args : array
        Arrays to store as arr_0, arr_1 and so on.
    zarr_format : {2, 3}, optional
        The format of a new group. By default that of the nearest group above it, or else 3.
    path : str, optional
        The group's path within the store.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    **arrays : array
        Arrays to store under their names.

    Raises
    ------
    NodeExistsError
        If the group already has a member of one of the names.
    TypeError
        If a value is not an array.
    """
    arrays = {f"arr_{number}": values for number, values in enumerate(args)} | arrays
    if not arrays:
        raise ValueError("there is no array to save")
    for name, values in arrays.items():
        if not hasattr(values, "shape"):
            raise TypeError(f"{name} must be an array, not {type(values).__name__}")
    place, zarr_format = place_in(store, path, True, storage_options), format_named_by(store, zarr_format)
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
    store: Any,
    *args: ArrayLike,
    zarr_format: Format | None = None,
    path: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **arrays: ArrayLike,
) -> None:
    """Store one array as a Zarr array, or several as a group, with the default layout.

    Parameters
    ----------
    store : str, path, mapping or store
        Where to store them, as for `create_array`.
    *args : array_like
        A single one is stored as an array. Several are stored in a group, as arr_0, arr_1 and so on.
    zarr_format : {2, 3}, optional
        By default that of the nearest group above the path, or else 3.
    path : str, optional
        The path within the store.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    **arrays : array
        Arrays to store in a group, under their names.

    Raises
    ------
    NodeExistsError
        If an array is already where one was to be stored.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> zg.save("pair.zarr", x=np.arange(3), y=np.ones(2))
    >>> zg.load("pair.zarr")["x"].tolist()
    [0, 1, 2]
    """
    if len(args) == 1 and not arrays:
        save_array(store, args[0], zarr_format=zarr_format, path=path, storage_options=storage_options)
    else:
        save_group(store, *args, zarr_format=zarr_format, path=path, storage_options=storage_options, **arrays)


def load(
    store: Any,
    path: str | None = None,
    zarr_format: Format | None = None,
    *,
    mode: str | None = "r",
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **options: Unpack[OptionKeywords],
) -> Any:
    """Read a whole array, or all the arrays of a group, into memory.

    Parameters
    ----------
    store : str, path, mapping or store
        Where the array or group is, as for `open_array`.
    path, zarr_format, mode, storage_options, use_consolidated
        As for `open`.
    **options
        `device`, `decode`, `encode`, `missing`, `durable`, `write_empty_chunks` and `config`, as for `open_array`.

    Returns
    -------
    numpy.ndarray, cupy.ndarray or dict
        The array's values. For a group, a dict of its members' values by name, with a dict for each group within it.

    Raises
    ------
    NodeNotFoundError
        If nothing is at the path.
    UnfinishedError
        If a job is still writing one of the arrays, or was interrupted.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.save("counts.zarr", [3, 1, 2])
    >>> zg.load("counts.zarr", device="cpu")
    array([3, 1, 2])
    """
    node = open(
        store,
        mode,
        path=path,
        zarr_format=zarr_format,
        storage_options=storage_options,
        use_consolidated=use_consolidated,
        **options,
    )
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
    """Open or create a node as `mode` says. `keywords` has the options and those for creating, and is changed."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if zarr_format not in (None, *ALL_FORMATS):
        raise ValueError(f'zarr_format must be 2, 3 or "n5", not {zarr_format!r}')
    options = take_options(keywords, _READ_ONLY if mode == "r" else WRITABLE)
    allowed = _GROUP_KEYWORDS if kind == "group" else _ARRAY_KEYWORDS
    refuse_unknown(dict.fromkeys(keywords.keys() - allowed), f"open_{kind}" if kind else "open")
    if keywords.pop("overwrite", False) and mode != "w":
        raise ValueError(f'mode {mode!r} never deletes; use mode "w" to overwrite')
    place, zarr_format = place_in(store, path, mode != "r", storage_options), format_named_by(store, zarr_format)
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
    """Return advice on the likeliest mistake in a call that has found nothing."""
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
        return find_with_catalog(place, formats, file, is_optional=not use_consolidated)
    return find_node(place, formats), None


def _existing(
    kind: str | None, place: Place, zarr_format: Format | None, options: Options, use_consolidated: bool | str | None
) -> Array | Group:
    """Open the node that is at `place`, which must be of `kind` if that is given."""
    last_check = LastCheck.now()
    node, catalog = _find(place, zarr_format, options, use_consolidated)
    if node is None and (target := find_linked(place, zarr_format)):
        return _existing(kind, target.place, target.node.zarr_format, options, use_consolidated)
    if node is None:
        version = f"v{zarr_format} " if zarr_format in (2, 3) else ""
        raise NodeNotFoundError(f"{place.name}: there is no Zarr {version}{kind or 'array or group'} here")
    if node.zarr_format == "n5" and not options.read_only:
        raise ReadOnlyError(f"{place.name} is N5, which can only be read")
    if not _is_kind(node, kind):
        found = "an array; open it with open_array" if kind == "group" else "a group; open it with open_group"
        raise NodeNotFoundError(f"{place.name} is {found}")
    if node.node_type == "array":
        return Array(with_codecs_checked(stored_array(place, node, options, last_check)))
    if use_consolidated and catalog is None:
        raise NodeNotFoundError(f"{place.name} has no consolidated metadata; consolidate_metadata writes it")
    if catalog and use_consolidated is None and place.store.uncached.holds_files:
        catalog = replace(catalog, is_checked=True)
        if node.zarr_format == 2:  # it has come from the copy
            node = find_node(place, [2]) or node
    return Group(place, node, options, catalog if options.read_only else None)
