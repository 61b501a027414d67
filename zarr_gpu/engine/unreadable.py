"""Keeps a user's function from reading the array that its results are replacing, block by block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from zarr_gpu.engine.stored import StoredArray

_name: ContextVar[str | None] = ContextVar("unreadable", default=None)


@contextmanager
def unreadable(target: StoredArray) -> Iterator[None]:
    """A staged target has the name of the array that it will replace, which stays whole."""
    token = _name.set(None if target.label else target.name)
    try:
        yield
    finally:
        _name.reset(token)


def check_readable(stored: StoredArray) -> None:
    if (name := _name.get()) is not None and name == stored.name:
        raise ValueError(
            f"the function reads its own target {name}, which holds old values in some blocks and new ones in "
            "others; read what it needs beforehand, or pass the array as a source"
        )
