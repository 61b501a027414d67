"""How far an unfinished job has come, kept among the attributes of its target.

There it changes atomically, is nothing new to other tools, and goes when the target is replaced. One attribute
claims the target for a job. One more for each rank says that all its blocks below a number are in stable storage.
"""

import re
import time
from collections.abc import Mapping
from typing import Any

from zarr_gpu.hierarchy.attributes import change_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format

_PREFIX = "zarr_gpu_unfinished/"
# Between a rank's records, which rewrite one document: this long, and longer with many ranks.
_RECORD_SECONDS, _SECONDS_PER_RANK = 2.0, 0.2


def without_journal(attributes: Mapping[str, Any]) -> Document:
    return {name: value for name, value in attributes.items() if not name.startswith(_PREFIX)}


def _stored_entries(place: Place) -> Document:
    node = find_node(place, ZARR_FORMATS)
    return {name: value for name, value in (node.attributes if node else {}).items() if name.startswith(_PREFIX)}


def forget_jobs(place: Place, zarr_format: Format) -> None:
    """Before a job writes over blocks that an unfinished one counts as done."""
    if entries := _stored_entries(place):
        change_attributes(place, zarr_format, {}, entries, durable=True)


def abandon_jobs(place: Place) -> None:
    """No job goes on from its records, but the target still counts as unfinished."""
    node = find_node(place, ZARR_FORMATS)
    if node and _stored_entries(place):
        Journal(place, node.zarr_format, "abandoned", 0, 1).begin(continues=False)


class Journal:
    def __init__(self, place: Place, zarr_format: Format, job: str, rank: int, world_size: int) -> None:
        self._place, self._format, self._rank, self._world_size = place, zarr_format, rank, world_size
        self.claim = _PREFIX + job
        self._done: dict[tuple[int, int], int] = {}  # by rank and world size
        self._world_sizes: set[int] = set()
        self._reached = self._recorded = 0
        self._recorded_at = time.monotonic()

    def has_claim(self) -> bool:
        return self.claim in _stored_entries(self._place)

    def progress(self) -> dict[tuple[int, int], int]:
        return self._parse(_stored_entries(self._place))

    def _parse(self, attributes: Document) -> dict[tuple[int, int], int]:
        pattern = re.compile(re.escape(self.claim) + r"/([0-9]{1,9})/([1-9][0-9]{0,8})")
        found = ((pattern.fullmatch(name), value) for name, value in attributes.items())
        return {(int(match[1]), int(match[2])): value for match, value in found if match and type(value) is int}

    def begin(self, continues: bool) -> None:
        """Claims the target, and drops the records of other jobs. Unless it `continues`, this rank starts anew."""
        entries = _stored_entries(self._place)
        stale = [name for name in entries if not name.startswith(self.claim) or (name == self._key and not continues)]
        if stale or self.claim not in entries:
            entries = self._change({self.claim: True}, stale)
        self._done = self._parse(entries) if continues else {}
        self._world_sizes = {size for _, size in self._done}
        self._reached = self._recorded = self._done.get((self._rank, self._world_size), 0)

    def forget_progress(self) -> None:
        self._change({}, [name for name in _stored_entries(self._place) if name != self.claim])

    def is_done(self, number: int) -> bool:
        """Also by the ranks of an earlier run with another world size."""
        return any(number < self._done.get((number % size, size), 0) for size in self._world_sizes)

    def reach(self, number: int) -> None:
        """This rank's blocks through `number` are in stable storage."""
        self._reached = number + 1
        if time.monotonic() - self._recorded_at >= max(_RECORD_SECONDS, _SECONDS_PER_RANK * self._world_size):
            self.record()

    def record(self) -> None:
        if self._reached > self._recorded and self.has_claim():
            self._change({self._key: self._reached}, [])
            self._recorded, self._recorded_at = self._reached, time.monotonic()

    def finish_rank(self, count: int) -> bool:
        """Whether all ranks have now done their part of the `count` blocks."""
        if self._world_size == 1 or not self.has_claim():
            return self._world_size == 1
        done = self._parse(self._change({self._key: count}, []))
        return all(done.get((rank, self._world_size)) == count for rank in range(self._world_size))

    @property
    def _key(self) -> str:
        return f"{self.claim}/{self._rank}/{self._world_size}"

    def _change(self, assigned: Document, removed: list[str]) -> Document:
        return change_attributes(self._place, self._format, assigned, removed, durable=True)
