"""Corrects the cost model's estimates by the timings of this process's own reads and writes.

The cost model knows one machine. So each read or write under `"auto"` is timed, and compared with its estimate. Work of
one kind and about one size shares a `History` of those ratios, and takes the route that has been the quicker. Now and
then it tries the other route, since a route that is never taken is never found to be better.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple

# A route is judged by the best of its last few timings. One alone may have met a cold cache, or had to pin memory.
_KEPT_TIMINGS = 3
# Trials may lose this share of the time that is spent on the better route.
_TRIAL_SHARE = 0.05
# A trial is expected to lose at least this share of the work, and this long, so that close calls are not all trials.
_LEAST_LOSS_SHARE, _LEAST_LOSS_SECONDS = 0.1, 5e-3
# Each trial that the better route wins doubles the wait for the next, up to this many times.
_MOST_DOUBLINGS = 5
# A process has a few kinds of work, each in some ten sizes.
_KEPT_HISTORIES = 1024


class Seconds(NamedTuple):
    """The time that each route takes. Indexed by whether the route is the device."""

    host: float
    device: float

    @property
    def prefers_device(self) -> bool:
        return self.device < self.host


class History:
    """The timings of one kind of work. Threads share it without a lock, since a lost update only delays a lesson."""

    def __init__(self) -> None:
        #: For the host and for the device: measured over estimated seconds.
        self.ratios = [deque[float](maxlen=_KEPT_TIMINGS) for _ in Seconds._fields]
        #: What the next trial may lose.
        self.credit_seconds = 0.0
        self.lost_trials = 0


@lru_cache(_KEPT_HISTORIES)
def history_of(kind: Hashable) -> History:
    return History()


def size_class(size: int) -> int:
    """Group sizes by powers of four. Those of one class share the error of their estimates."""
    return size.bit_length() // 2


class Forecast:
    """The choice of a route for one read or write. Making it changes nothing; `timed` adds to the history."""

    def __init__(self, estimate: Seconds, history: History | None = None) -> None:
        self._estimate, self._history = estimate, history
        self.expected, self.on_device, self.is_trial = estimate, estimate.prefers_device, False
        if history is None:
            return
        ratios = [tuple(each) for each in history.ratios]
        self.expected = Seconds(*(guess * min(each, default=1) for guess, each in zip(estimate, ratios, strict=True)))
        # One route's timings alone decide nothing. They hold time that both would spend, such as waiting for the store.
        better = self.expected.prefers_device if all(ratios) else estimate.prefers_device
        best, other = self.expected[better], self.expected[not better]
        loss_seconds = max(other - best, best * _LEAST_LOSS_SHARE, _LEAST_LOSS_SECONDS)
        # A route's first timing may have been a cold one, so it gets a second without credit.
        was_cold = len(ratios[not better]) == 1 < len(ratios[better])
        self.is_trial = was_cold or history.credit_seconds >= loss_seconds * 2**history.lost_trials
        self.on_device = better != self.is_trial

    @property
    def reason(self) -> str:
        side = "device" if self.on_device else "host"
        if self.is_trial:
            return f"the {side} gets a trial, to compare the routes"
        return f"the {side} is quicker for these chunks"

    @property
    def saved_seconds(self) -> float:
        """The time that the device is expected to save. It is negative if the host is quicker."""
        return self.expected.host - self.expected.device

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Time work that follows this forecast, and add that to the history. Work that fails is not counted."""
        start = perf_counter()
        yield
        seconds, history = perf_counter() - start, self._history
        if history is None:
            return
        history.ratios[self.on_device].append(seconds / self._estimate[self.on_device])
        if self.is_trial:
            has_won = seconds < self.expected[not self.on_device]
            history.credit_seconds = 0
            history.lost_trials = 0 if has_won else min(history.lost_trials + 1, _MOST_DOUBLINGS)
        else:
            history.credit_seconds += seconds * _TRIAL_SHARE
