"""How far an unfinished job has come, kept in the marks on its target.

One mark claims the target for a job. One more for each rank says that all its blocks below a number are in stable
storage. A process adds its own only after it has computed a block of the others again, with the same result.
"""

import re
import time
from collections.abc import Callable
from typing import TypeAlias

from zarr_gpu.hierarchy.attributes import edit_attributes
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import MARK_PREFIX, marks_in, stored_marks, without_marks
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format

# Between a rank's records, which rewrite one document: this long, and longer with many ranks.
_RECORD_SECONDS, _SECONDS_PER_RANK = 2.0, 0.2
# Version 0.2 named a job by a shorter digest of other things, so only its results can tell which job it is.
_EARLIER_CLAIM = re.compile(re.escape(MARK_PREFIX) + "[0-9a-f]{24}")

#: By rank and world size.
Progress: TypeAlias = dict[tuple[int, int], int]
#: Raises if the blocks that are done are not this job's. True if a block with varied values has shown that they are,
#: False if a plainer one agrees, and None if no block is done.
Check: TypeAlias = Callable[[Progress], bool | None]


def is_done(progress: Progress) -> Callable[[int], bool]:
    """For a block's number. The ranks of an earlier run with another world size count too."""
    sizes = {size for _, size in progress}
    return lambda number: any(number < progress.get((number % size, size), 0) for size in sizes)


def earlier_claim(place: Place) -> str | None:
    return next(filter(_EARLIER_CLAIM.fullmatch, stored_marks(place)), None)


class _UncheckedError(Exception):
    """Another rank has recorded blocks since this one looked."""


class Journal:
    def __init__(
        self, place: Place, zarr_format: Format, claim: str, rank: int, world_size: int, check: Check | None
    ) -> None:
        """Without `check`, the claim alone says whose the blocks are."""
        self._place, self._format, self._rank, self._world_size = place, zarr_format, rank, world_size
        self.claim, self._check = claim, check
        self._key = f"{claim}/{rank}/{world_size}"
        self.done: Progress = {}
        self._seen: Progress = {}
        self._agreement: bool | None = None
        self._reached = self._recorded = 0
        self._recorded_at = time.monotonic()

    def _parse(self, attributes: Document) -> Progress:
        pattern = re.compile(re.escape(self.claim) + r"/([0-9]{1,9})/([1-9][0-9]{0,8})")
        found = ((pattern.fullmatch(name), value) for name, value in attributes.items())
        return {(int(match[1]), int(match[2])): value for match, value in found if match and type(value) is int}

    def _of_others(self, attributes: Document) -> Progress:
        return self._parse({name: value for name, value in attributes.items() if name != self._key})

    def _compare(self, progress: Progress) -> None:
        if self._check and progress != self._seen and (agreement := self._check(progress)) is not None:
            self._agreement = agreement
        self._seen = progress

    def join(self, continues: bool) -> None:
        """On a target that has the claim. Unless it `continues`, this rank starts anew."""
        marks = stored_marks(self._place)
        self._compare(self._parse(marks) if continues else self._of_others(marks))
        if continues:
            self.done = self._parse(marks)
            self._reached = self._recorded = self.done.get((self._rank, self._world_size), 0)
        elif self._key in marks:
            self._drop_record()

    def begin(self, keeps_records: bool) -> None:
        """Claims the target, and drops the marks of other jobs, whose blocks are about to be written over."""

        def claimed(old: Document) -> Document:
            kept = {name: value for name, value in old.items() if keeps_records and name.startswith(self.claim)}
            return without_marks(old) | kept | {self.claim: True}

        self._edit(claimed)

    def reach(self, number: int) -> None:
        """This rank's blocks through `number` are in stable storage."""
        self._reached = number + 1
        if time.monotonic() - self._recorded_at >= max(_RECORD_SECONDS, _SECONDS_PER_RANK * self._world_size):
            self.record()

    def record(self, may_compute: bool = True) -> Document:
        """Returns the marks, if there was anything to record."""

        def recorded(old: Document) -> Document:
            if self._check and self._agreement is None and self._of_others(old).items() - self._seen.items():
                raise _UncheckedError
            return old | {self._key: self._reached} if self.claim in old else old

        while self._reached > self._recorded:
            try:
                marks = marks_in(self._edit(recorded))
            except _UncheckedError:
                if not may_compute:
                    break
                self._compare_with_others()
                continue
            self._recorded, self._recorded_at = self._reached, time.monotonic()
            return marks
        return {}

    def _compare_with_others(self) -> None:
        try:
            self._compare(self._of_others(stored_marks(self._place)))
        except ValueError:
            self._drop_record()
            raise

    def _drop_record(self) -> None:
        self._reached = self._recorded = 0
        self._edit(lambda old: {name: value for name, value in old.items() if name != self._key})

    def finish(self, count: int) -> bool:
        """Whether all ranks have now done their part of the `count` blocks."""
        if self._world_size > 1 and not self._agreement:
            self._compare_with_others()
        self._reached, self._recorded = count, -1
        marks = self.record() if self._world_size > 1 else stored_marks(self._place)
        if marks and self.claim not in marks:
            raise ValueError(f"{self._place.name} was taken over by another job while this one was writing to it")
        done, size = self._parse(marks), self._world_size
        return bool(marks) and (size == 1 or all(done.get((rank, size)) == count for rank in range(size)))

    def _edit(self, edit: Callable[[Document], Document]) -> Document:
        return edit_attributes(self._place, self._format, edit, durable=True)
