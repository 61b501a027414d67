"""Changes of a node's attributes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from zarr_gpu.errors import NodeNotFoundError
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata import nczarr, v3
from zarr_gpu.metadata.fields import Document, naming
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, V3_FILE


def change_attributes(
    place: Place,
    zarr_format: Format,
    assigned: Mapping[str, Any],
    removed: Collection[str] | None,
    durable: bool,
    check: Callable[[NodeMetadata], None] = lambda _: None,
) -> Document:
    """Applies the change to the attributes that are stored now, and returns the result. None removes all others."""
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
    """Replaces them by `edit(old)` with no other writer's change lost, and returns the result.

    `check` sees the node that is there, and may refuse it.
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
