"""Marks a node as unfinished while a job writes it in sight of others, and checks sources for that mark.

The mark is an attribute. So it changes atomically, is nothing new to other tools, and goes when the node is replaced.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from zarr_gpu.errors import UnfinishedError
from zarr_gpu.hierarchy.node import change_attributes, edit_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node, from_top
from zarr_gpu.hierarchy.overlap import inputs_of, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, V3_FILE
from zarr_gpu.stores.base import DeniedError, Store
from zarr_gpu.threads import carry_through, parallel_map

MARK_PREFIX = "zarr_gpu_unfinished/"
#: The mark of a job that writes every item, and keeps no record of its progress.
WHOLE_MARK = f"{MARK_PREFIX}whole"
#: The mark on the group of a dataset whose arrays are growing, one by one.
APPENDING_KEY = "zarr_gpu_appending"


def marks_in(attributes: Mapping[str, Any]) -> Document:
    return {name: value for name, value in attributes.items() if name.startswith(MARK_PREFIX)}


def without_marks(attributes: Mapping[str, Any]) -> Document:
    return {name: value for name, value in attributes.items() if not name.startswith(MARK_PREFIX)}


def stored_marks(place: Place) -> Document:
    """Return the marks that the node has now, past any cache."""
    node = find_node(Place(place.store.uncached, place.path), ZARR_FORMATS)
    return marks_in(node.attributes) if node else {}


def with_attributes(node: NodeMetadata, attributes: Document) -> NodeMetadata:
    document = node.document | ({"attributes": attributes} if node.zarr_format == 3 else {})
    return replace(node, document=document, attributes=attributes)


def set_mark(place: Place, zarr_format: Format, mark: str, durable: bool) -> None:
    """Add a mark. `WHOLE_MARK` replaces all others, since its job writes over what they count as done."""
    if mark == WHOLE_MARK:
        edit_attributes(place, zarr_format, lambda old: without_marks(old) | {mark: True}, durable)
    else:
        change_attributes(place, zarr_format, {mark: True}, (), durable)


def remove_marks(place: Place, zarr_format: Format, marks: Collection[str], durable: bool) -> None:
    carry_through(lambda: change_attributes(place, zarr_format, {}, marks, durable))


def unfinished(name: str, marked: Place) -> UnfinishedError:
    """Return the error for the array `name`, which is the marked node or lies within it."""
    where = "it" if name == marked.name else marked.name
    return UnfinishedError(
        f"{name} is unfinished: a job that writes {where} is running or was interrupted. Let that finish or run it "
        f'again, or take the values as they are by deleting the attributes of {where} that start with "{MARK_PREFIX}"'
    )


def check_finished(sources: Iterable[Any]) -> None:
    """Ask the stores, and raise if a node that the sources read is marked, or lies in a group that is."""
    inputs = (each for source in sources for each in inputs_of(source))
    places = [(getattr(each, "_place", None) or place_of(each), each) for each in inputs]
    check_places_finished(
        (place, getattr(each, "_context", each).metadata.zarr_format) for place, each in places if place
    )


def check_finished_once(view: Any) -> None:
    """Check a view that may be one of many. Its array is checked only until it has passed."""
    if not (last_check := view._context.last_check).was_finished:
        check_finished([view])
        last_check.was_finished = True


def check_places_finished(nodes: Iterable[tuple[Place, Format]]) -> None:
    """Raise if one of the nodes is marked, or lies in a group that is."""
    by_store = defaultdict[Store, dict[tuple[str, Format], None]](dict)
    for place, zarr_format in nodes:
        if zarr_format in ZARR_FORMATS:
            by_store[place.store][place.path, zarr_format] = None
    in_flight = max((store.concurrency for store in by_store), default=0)
    parallel_map(lambda store: _check_store(store, by_store[store]), list(by_store), in_flight or 1)


def _check_store(store: Store, nodes: Iterable[tuple[str, Format]]) -> None:
    is_immutable = math.isinf(store.recheck_seconds)  # then only what opening has read is sure to be at hand
    top = Place(store, "") if is_immutable else from_top(Place(store, ""))
    own, above = dict[tuple[Place, Format], str](), dict[tuple[Place, Format], str]()
    for path, zarr_format in nodes:
        own[top.child(path), zarr_format] = name = Place(store, path).name
        above |= {(group, zarr_format): name for group in top.child(path).ancestors()}
    for names in filter(None, (own, {} if is_immutable else above)):
        keys = [place.prefix + (V3_FILE if zarr_format == 3 else V2_ATTRIBUTES_FILE) for place, zarr_format in names]
        with suppress(DeniedError):  # a server may deny what it does not have
            for (place, zarr_format), text in zip(names, top.store.read(keys, MAX_METADATA_BYTES), strict=True):
                # Another writer may escape the slash.
                node = find_node(place, [zarr_format]) if MARK_PREFIX[:-1].encode() in (text or b"") else None
                if node and marks_in(node.attributes):
                    raise unfinished(names[place, zarr_format], place)
