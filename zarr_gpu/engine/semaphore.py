"""A semaphore for the threads of one `parallel_map`."""

from contextlib import suppress
from queue import Empty, SimpleQueue

from zarr_gpu.threads import check_cancelled

# How long a waiter takes to notice that it has been cancelled.
_POLL_SECONDS = 0.05


class Semaphore:
    """Ctrl-C can leave the lock within `threading.Semaphore` held, and the other threads waiting for ever.

    Here it can only lose a permit, and the waiters end when they are cancelled.
    """

    def __init__(self, permits: int) -> None:
        self._unused, self._returned = iter(range(permits)), SimpleQueue[None]()

    def __enter__(self) -> None:
        if next(self._unused, None) is not None:
            return
        while True:
            with suppress(Empty):
                return self._returned.get(timeout=_POLL_SECONDS)
            check_cancelled()

    def __exit__(self, *_: object) -> None:
        self._returned.put(None)
