"""Logins, which the vendors' libraries make and renew, and which all the stores of a process share.

A store is pickled into every task of a dask graph, so what it has logged in to cannot be kept in the store itself.
"""

import base64
import importlib.util
import math
import netrc
import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote

from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.importing import imported
from zarr_gpu.stores.remote.secrets import describe, digest
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.threads import PerProcess

T = TypeVar("T")

# A token is renewed this long before it expires, which allows for clocks that differ.
_RENEWAL_MARGIN_SECONDS = 120
# After a failed renewal, the old token serves this long before the next try.
_RENEWAL_PAUSE_SECONDS = 10
# A metadata service that gave no credentials may only have been busy, so it is asked again after this long.
_INSTANCE_PAUSE_SECONDS = 60
# Far more accounts and buckets than a program uses at once.
_MOST_SHARED = 1024

_shared = PerProcess(dict[Hashable, Any])


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """Return this process's value for `key`, which the first caller makes. A failure is not remembered."""
    values = _shared()
    with key_lock((shared, key)):
        if (value := values.pop(key, None)) is None:
            value = make()
        values[key] = value
    for unused in list(values)[:-_MOST_SHARED]:
        values.pop(unused, None)
    return value


def configuration_version(prefixes: str | tuple[str, ...], *paths: str) -> int:
    """Return a number that changes with these files, and with the environment variables that have these prefixes."""
    facts: list[object] = [(name, os.environ.get(name)) for name in sorted(os.environ) if name.startswith(prefixes)]
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            facts.append((path, status.st_size, status.st_mtime_ns))
    return digest(facts)


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:  # its parent is not
        return False


def library(module: str, package: str, name: str) -> ModuleType:
    """Import a vendor's module for the store called `name`."""
    try:
        return imported(module)
    except ImportError:
        advice = 'install the remote extra, give credentials in storage_options, or pass {"anon": True} there'
        raise UnsupportedError(f"{name}: looking for credentials needs {package}; {advice}") from None


def obtain(name: str, find: Callable[[], T]) -> T:
    """Call a vendor's library, and report its failure without the secrets that it may quote."""
    try:
        return find()
    except (UnsupportedError, StoreError):
        raise
    except Exception as error:
        cause = describe(error)
    raise StoreError(f'{name}: no credentials ({cause}). For public data, pass storage_options={{"anon": True}}')


class DefaultLogin(Generic[T]):
    """The credentials that are configured on this machine or, failing those, the role of its cloud instance.

    Outside a cloud the metadata service takes seconds to time out. So it is asked only once a request needs a login.
    """

    def __init__(self, found: T | None, ask_instance: Callable[[], T | None]) -> None:
        self.found, self._ask_instance = found, ask_instance
        self._asked_at: float | None = None
        self._lock = threading.Lock()

    def search(self, name: str, may_repeat: bool = True) -> T | None:
        with self._lock:
            pause_seconds = _INSTANCE_PAUSE_SECONDS if may_repeat else math.inf
            if self.found is None and (self._asked_at is None or time.monotonic() - self._asked_at > pause_seconds):
                self.found = obtain(name, self._ask_instance)
                self._asked_at = time.monotonic()
            return self.found

    def advice(self, missing_package: str | None) -> str:
        """Say what to do about a denial."""
        if self.found is not None:
            return 'check the credentials, or for public data pass storage_options={"anon": True}'
        remedy = f"; to search for them, install {missing_package} or the remote extra" if missing_package else ""
        return f"no credentials were found, so the request was not signed{remedy}"


class Token(NamedTuple):
    text: str
    expiry: float = math.inf  # as `time.time` counts


class BearerToken:
    """Keeps a token between calls of a vendor's library, each of which may start a process or make a request.

    `renew` is told whether a server has rejected the last token.
    """

    def __init__(self, renew: Callable[[bool], Token], token: Token | None = None) -> None:
        self._renew, self._token = renew, token or Token("", 0)
        self._due = self._token.expiry - _RENEWAL_MARGIN_SECONDS
        self._lock = threading.Lock()

    def _replace(self, name: str, was_rejected: bool) -> None:
        self._token = obtain(name, partial(self._renew, was_rejected))
        self._due = self._token.expiry - _RENEWAL_MARGIN_SECONDS

    def _header(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token.text}"} if self._token.text else {}

    def header(self, name: str) -> dict[str, str]:
        with self._lock:
            if time.time() > self._due:
                try:
                    self._replace(name, was_rejected=False)
                except StoreError:
                    if time.time() >= self._token.expiry:
                        raise
                    self._due = min(time.time() + _RENEWAL_PAUSE_SECONDS, self._token.expiry)
            return self._header()

    def replace_rejected(self, name: str, authorization: str | None) -> bool:
        """Renew the token, unless another thread has. Return whether it now differs from the rejected one."""
        with self._lock:
            if self._header().get("Authorization") == authorization:
                self._replace(name, was_rejected=True)
            return self._header().get("Authorization") != authorization


def basic_login(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def login_in_url(url: SplitResult) -> tuple[str, str] | None:
    return (unquote(url.username), unquote(url.password or "")) if url.username else None


def login_in_netrc(host: str, or_default: bool = False) -> tuple[str, str] | None:
    """Look a host up in `$NETRC` or `~/.netrc`. A file that cannot be read has no logins."""
    path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        hosts = _netrc_hosts(path, os.stat(path).st_mtime_ns)
        if entry := hosts.get(host) or (or_default and hosts.get("default")):
            user, account, password = entry
            return user or account or "", password or ""
    return None


@lru_cache(maxsize=1)
def _netrc_hosts(path: str, modified_ns: int) -> dict[str, Any]:
    return {host.lower(): entry for host, entry in netrc.netrc(path).hosts.items()}
