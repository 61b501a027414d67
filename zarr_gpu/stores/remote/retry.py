"""Trying again after failures that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from zarr_gpu.errors import StoreError
from zarr_gpu.threads import check_cancelled

T = TypeVar("T")

RETRY_SECONDS = 30.0
# How soon a thread that waits notices Ctrl-C on another.
POLL_SECONDS = 0.1
# Too many requests, a request timeout, and every server error but "not implemented".
PASSING_STATUSES = frozenset({408, 429, *range(500, 600)} - {501})

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# An address that has never answered is more likely mistyped than busy.
_TRIES_OF_UNKNOWN_HOST = 3

_jitter = random.SystemRandom()  # leaves the user's seed alone, and differs between forked workers


class PassingError(Exception):
    """Its text holds no credentials."""

    def __init__(self, cause: str, *, wait_seconds: float = 0.0, connected: bool = True, refused: bool = False) -> None:
        super().__init__(cause)
        self.wait_seconds, self.connected = wait_seconds, connected
        self.may_have_acted = connected and not refused


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, POLL_SECONDS))


def backoff_seconds(tries: int) -> float:
    return min(_FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 20), _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.5, 1)


def retrying(
    attempt: Callable[[], T],
    name: str,
    seconds: float,
    pause: Callable[[float], None] = sleep,
    known_host: bool = True,
) -> T:
    """Gives up `seconds` after the first failure."""
    tries, deadline = 0, None
    while True:
        try:
            return attempt()
        except PassingError as error:
            cause, wait_seconds, connected = str(error), error.wait_seconds, error.connected
        tries += 1
        deadline = deadline or time.monotonic() + seconds
        left = deadline - time.monotonic()
        if left <= 0 or (tries >= _TRIES_OF_UNKNOWN_HOST and not (connected or known_host)):
            raise StoreError(f"{name}: {cause}; gave up after {tries} {'try' if tries == 1 else 'tries'}")
        pause(min(left, max(wait_seconds, backoff_seconds(tries))))
