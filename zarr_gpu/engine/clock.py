"""Adds up the time that a read's threads spend in each stage, for a caller who asks."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_laps: ContextVar[list[tuple[str, float]] | None] = ContextVar("laps", default=None)


@contextmanager
def clocked(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if (laps := _laps.get()) is not None:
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
