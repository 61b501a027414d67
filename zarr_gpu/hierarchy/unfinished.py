"""Marks a node as unfinished while a job writes it in sight of others, and checks sources for that mark.

The mark is an attribute. So it changes atomically, is nothing new to other tools, and goes when the node is replaced.

A *brief* mark lasts only while finished values are put in place. It names its owner, so that readers can wait for it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
from zarr_gpu.stores.lease import Owner, is_alive, is_this_threads
from zarr_gpu.threads import carry_through, check_cancelled, parallel_map

MARK_PREFIX = "zarr_gpu_unfinished/"
#: The mark of a job that writes every item, and keeps no record of its progress.
WHOLE_MARK = f"{MARK_PREFIX}whole"
#: The mark on the group of a dataset whose arrays are growing, one by one.
APPENDING_KEY = "zarr_gpu_appending"
# A brief mark that is older has probably been left by a failure that cannot be seen from here.
_BRIEF_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25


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


def set_mark(place: Place, zarr_format: Format, mark: str, durable: bool, value: Any = True) -> None:
    """Add a mark. `WHOLE_MARK` replaces all others, since its job writes over what they count as done."""
    if mark == WHOLE_MARK:
        edit_attributes(place, zarr_format, lambda old: without_marks(old) | {mark: value}, durable)
    else:
        change_attributes(place, zarr_format, {mark: value}, (), durable)


@contextmanager
def brief_mark() -> Iterator[Document]:
    """Yield a value for `set_mark` that makes readers wait for the mark to go, for as long as the context lasts."""
    owner = Owner()
    try:
        yield {"owner": owner.token, "since": time.time()}
    finally:
        owner.has_ended = True


def is_brief(value: Any) -> bool:
    """Return whether a mark's value is one that `brief_mark` gave."""
    return isinstance(value, dict) and isinstance(value.get("owner"), str) and isinstance(value.get("since"), float)


def _may_soon_go(value: Any) -> bool:
    is_recent = is_brief(value) and abs(time.time() - value["since"]) < _BRIEF_SECONDS
    return is_recent and is_alive(value["owner"]) is not False and not is_this_threads(value["owner"])


def _wait_for_removal(place: Place, marks: Document) -> bool:
    """Return whether these marks have gone. Later ones do not count, or busy writers would keep a reader out."""
    pause_seconds = _FIRST_PAUSE_SECONDS
    while marks:
        is_lasting = {name: not _may_soon_go(value) for name, value in marks.items()}
        stored = stored_marks(place)  # only now, since an owner ends after it has removed its mark
        marks = {name: value for name, value in marks.items() if stored.get(name) == value}
        if any(is_lasting[name] for name in marks):
            return False
        check_cancelled()
        time.sleep(pause_seconds if marks else 0)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
    return True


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
    """Raise if one of the nodes is marked, or lies in a group that is. Brief marks are waited for."""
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
                marks = marks_in(node.attributes) if node else {}
                if not (all(map(is_brief, marks.values())) and _wait_for_removal(place, marks)):
                    raise unfinished(names[place, zarr_format], place)
