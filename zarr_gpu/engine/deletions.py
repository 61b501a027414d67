"""The nodes that this process has deleted of late, and when each open array was last seen in its place."""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from zarr_gpu.tables import Shape

# An array that has not been read for longer than this asks its store.
_KEPT = 1024

_numbers = itertools.count(1)
_recent = deque[tuple[tuple[str, ...], int]]([((), 0)], _KEPT)


def names_of(node_name: str) -> tuple[str, str]:
    """A node's names as prefixes: its own, and where it leads if a folder within its store is a link."""
    return f"{node_name}/", f"{os.path.realpath(node_name) if os.path.isabs(node_name) else node_name}/"


def note_deletion(node_name: str) -> None:
    _recent.extend(zip([names_of(node_name)], _numbers, strict=False))  # one step, so that the numbers stay in order


def deletion_count() -> int:
    return _recent[-1][1]


def may_be_deleted(node_name: str, known_count: int) -> bool:
    """Whether the node, or a group above it, may be among those after the first `known_count`."""
    later = [names for names, number in _recent.copy() if number > known_count]
    return len(later) == _KEPT or any(own.startswith(names) for own in names_of(node_name) for names in later)


@dataclass
class LastCheck:
    """When an array was last known to be in its place, and the document that showed it."""

    deletions: int = field(default_factory=deletion_count)
    #: On the monotonic clock. Never, for metadata from a consolidated copy or a pickle.
    time: float = -math.inf
    is_from_own_document: bool = False
    #: Counts the reads that `cached` did not serve alone.
    fetches: int = 0
    stamp: Hashable | None = None
    document: tuple[int | None, Shape] = (None, ())  # the hash of its text, and its shape
    #: It has been found without the mark of an unfinished job.
    was_finished: bool = False

    @classmethod
    def now(cls) -> "LastCheck":
        """To be made before the array's own document is read."""
        return cls(time=time.monotonic(), is_from_own_document=True)
