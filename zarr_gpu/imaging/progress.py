"""Tells the user how far a long job has come."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeAlias

Report: TypeAlias = Callable[[int, int], object]  # of the bytes that are done, and of all


class Bar:
    """A progress bar on standard error, which appears at its first report."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Any = None

    def __call__(self, done_bytes: int, total_bytes: int) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc=self._label, total=total_bytes, initial=done_bytes, unit="B", unit_scale=True)
        self._bar.total = total_bytes
        self._bar.update(done_bytes - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def reporting(progress: bool | Report | None, label: str) -> Iterator[Report | None]:
    if progress is True:
        with closing(Bar(label)) as bar:
            yield bar
    else:
        yield progress or None
