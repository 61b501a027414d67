"""Finds every node below a group, for `copy`, `load` and `verify`, which must miss none.

A group's members leave out what a path still leads to: nodes of another format, nodes below a folder that is no group
or below an array, and nodes that a consolidated copy lacks.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from zarr_gpu.engine.inventory import ANY_CHUNK
from zarr_gpu.errors import MetadataError, UnfinishedError, UnsupportedError
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, Catalog, check_no_loop, find_nodes, folders_in, walk
from zarr_gpu.hierarchy.place import Place, join
from zarr_gpu.hierarchy.staging import stored_note
from zarr_gpu.limits import MAX_HIERARCHY_DEPTH
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.stores.base import DeniedError
from zarr_gpu.threads import parallel_map

Find = Callable[[Sequence[Place], Sequence[Format]], list[NodeMetadata | None]]


def every_node(group: Place, root: NodeMetadata, catalog: Catalog | None, find: Find = find_nodes) -> Nodes:
    """Return the group and all below it by path, parents first. `catalog` names them if the store has no listings."""
    if root.zarr_format == "n5":  # where every folder is a group
        return {"": root} | walk(group, "n5", None, find)
    formats = sorted(ZARR_FORMATS, key=lambda other: other != root.zarr_format)
    prefix = group.prefix[len(catalog.root.prefix) :] if catalog else ""
    copied = {
        path[len(prefix) :]: node
        for path, node in (catalog.nodes if catalog else {}).items()
        if path.startswith(prefix)
    }
    copied.pop("", None)
    found = {"": find([group], formats)[0] or root}
    try:
        found |= _listed(group, formats, find)
    except (UnsupportedError, DeniedError):
        if not catalog:
            raise
    unlisted = [path for path in copied if path not in found]
    nodes = find([group.child(path) for path in unlisted], formats[:1]) if unlisted else []
    found |= {path: node for path, node in zip(unlisted, nodes, strict=True) if node}
    if len(found) == 1 and copied and _may_hold_chunks(group):  # the copy stands in for all documents
        found |= copied
    return dict(sorted(found.items(), key=lambda item: (item[0].count("/"), item[0])))


def _may_hold_chunks(group: Place) -> bool:
    with suppress(UnsupportedError, DeniedError):
        return bool(folders_in(group))
    return True


def _listed(group: Place, formats: Sequence[Format], find: Find) -> Nodes:
    found: Nodes = {}

    def inside(parent: str) -> list[str]:
        place, node = group.child(parent), found.get(parent)
        if not parent or (node and node.node_type == "group"):
            if parent:
                check_no_loop(place)
            return [join(parent, name) for name in folders_in(place)]
        with suppress(MetadataError, UnsupportedError, PermissionError):  # not every folder is Zarr's
            check_no_loop(place)
            return [join(parent, name) for name in folders_in(place) if not (node and ANY_CHUNK.fullmatch(name))]
        return []

    def check_is_no_node(path: str) -> None:
        with suppress(DeniedError):
            if "stage" in (stored_note(group.child(path)) or {}):
                raise UnfinishedError(
                    f"{group.child(path).name} is being replaced; if that was interrupted, opening it with mode "
                    '"r+" finishes it'
                )

    paths, threads = [""], group.store.concurrency or 1
    for _ in range(MAX_HIERARCHY_DEPTH):
        if not (paths := [path for level in parallel_map(inside, paths, threads) for path in level]):
            return found
        nodes = find([group.child(path) for path in paths], formats)
        found |= {path: node for path, node in zip(paths, nodes, strict=True) if node}
        parallel_map(check_is_no_node, [path for path in paths if path not in found], threads)
    raise MetadataError(f"{group.name}: folders nest deeper than the limit of {MAX_HIERARCHY_DEPTH}")
