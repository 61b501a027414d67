"""Calls into the cloud vendors' libraries, which find and refresh credentials."""

import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.importing import imported
from zarr_gpu.stores.remote.secrets import describe

T = TypeVar("T")

# A token is renewed this long before it ends, which allows for clocks that differ.
_MARGIN_SECONDS = 120


def library(module: str, package: str, name: str) -> ModuleType:
    try:
        return imported(module)
    except ImportError:
        advice = 'install the remote extra, give credentials in storage_options, or pass {"anon": True} there'
        raise UnsupportedError(f"{name}: looking for credentials needs {package}; {advice}") from None


def obtain(name: str, find: Callable[[], T]) -> T:
    try:
        return find()
    except UnsupportedError:
        raise
    except Exception as error:
        cause = describe(error)
    raise StoreError(f'{name}: no credentials ({cause}). For public data, pass storage_options={{"anon": True}}')


class BearerToken:
    """`renew` gives a token and the time at which it ends."""

    def __init__(self, name: str, renew: Callable[[], tuple[str, float]]) -> None:
        self._name, self._renew = name, renew
        self._token, self._end = "", 0.0
        self._lock = threading.Lock()

    def header(self) -> str:
        with self._lock:
            if time.time() > self._end - _MARGIN_SECONDS:
                self._token, self._end = obtain(self._name, self._renew)
            return f"Bearer {self._token}"
