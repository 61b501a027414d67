"""Adds up the time that a read's threads spend in each stage, for a caller who asks."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

_laps: ContextVar[list[tuple[str, float]] | None] = ContextVar("laps", default=None)
_UNCLOCKED = nullcontext()


def clocked(stage: str) -> AbstractContextManager[None]:
    """Count the time within the context for a stage, if anybody asks."""
    return _UNCLOCKED if (laps := _laps.get()) is None else _lap(stage, laps)


@contextmanager
def _lap(stage: str, laps: list[tuple[str, float]]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    laps.append((stage, time.perf_counter() - start))


@contextmanager
def stage_seconds() -> Iterator[dict[str, float]]:
    """Filled when the context ends."""
    laps: list[tuple[str, float]] = []
    totals, token = defaultdict[str, float](float), _laps.set(laps)
    try:
        yield totals
    finally:
        _laps.reset(token)
        for stage, seconds in laps:
            totals[stage] += seconds
