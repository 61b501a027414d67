"""Changes of a node's attributes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from zarr_gpu.errors import NodeNotFoundError
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata import nczarr
from zarr_gpu.metadata.fields import Document, as_object, naming
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.metadata.model import Format
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, V3_FILE


def change_attributes(
    place: Place, zarr_format: Format, assigned: Mapping[str, Any], removed: Collection[str] | None, durable: bool
) -> Document:
    """Applies the change to the attributes that are stored now, and returns the result. None removes all others."""
    values = to_json(assigned, f"{place.name}: attributes")

    def edit(old: Document) -> Document:
        new = {} if removed is None else {name: value for name, value in old.items() if name not in removed}
        new |= values
        nczarr.retype_attributes(new, assigned)
        return new

    return edit_attributes(place, zarr_format, edit, durable)


def edit_attributes(place: Place, zarr_format: Format, edit: Callable[[Document], Document], durable: bool) -> Document:
    """Replaces them by `edit(old)` with no other writer's change lost, and returns the result."""
    result: Document = {}

    def change(old: Document | None) -> Document:
        nonlocal result
        result = edit(old or {})
        return result

    def change_v2(old: Document | None) -> Document:
        if find_node(place, [2]) is None:
            raise NodeNotFoundError(f"{place.name} has been deleted")
        return change(old)

    def change_v3(document: Document | None) -> Document:
        if document is None:
            raise NodeNotFoundError(f"{place.name} has been deleted")
        with naming(f"{place.name}/{V3_FILE}"):
            return document | {"attributes": change(as_object(document.get("attributes"), "attributes"))}

    with refreshing_copies(place, durable):
        if zarr_format == 2:
            place.update(V2_ATTRIBUTES_FILE, change_v2, durable)
        else:
            place.update(V3_FILE, change_v3, durable)
    return result
