"""A lock that works in every store and between machines: an object that names its holder, who rewrites it as it works.

Another writer takes it over if the holder's process has ended, or the object has stopped changing. The holder may
leave a note in it, which tells its successor what to clear up.
"""

import json
import os
import re
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.stores.base import Buffer, Parts, Store
from zarr_gpu.stores.writers import NoLocksError
from zarr_gpu.threads import check_cancelled, cleaning_up

# The first is as long as a request is retried for.
_EXPIRY_SECONDS, _RENEWAL_SECONDS = 30.0, 5.0
# The longest pauses between looks.
_LOCAL_PAUSE_SECONDS, _REMOTE_PAUSE_SECONDS = 0.005, 0.1
_TOKEN = re.compile(r"([0-9a-f]{8})-([1-9][0-9]{0,8})-[0-9a-f]{16}")


@cache
def _machine() -> str:
    """Return a name that is equal where process ids mean the same."""
    facts = [os.uname().nodename]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        facts += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return f"{zlib.crc32(repr(facts).encode()):08x}"


class Owner:
    """Names one change of a store. It is alive until it ends, is collected, or its process dies."""

    def __init__(self) -> None:
        self.token = f"{_machine()}-{os.getpid()}-{os.urandom(8).hex()}"
        self.thread, self.has_ended = threading.get_ident(), False
        _owners[self.token] = self


_owners = weakref.WeakValueDictionary[str, Owner]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_owners.clear)


def is_own(token: str) -> bool:
    """Whether the token names work that this process is doing."""
    return (owner := _owners.get(token)) is not None and not owner.has_ended


def is_this_threads(token: str) -> bool:
    """Whether the token names work that this thread has begun, and so cannot wait for."""
    return (owner := _owners.get(token)) is not None and owner.thread == threading.get_ident()


def is_alive(token: str) -> bool | None:
    """Whether the work is still going on. None where there is no telling, as for another machine's."""
    if not (match := _TOKEN.fullmatch(token)) or match[1] != _machine():
        return None
    if int(match[2]) == os.getpid():
        return is_own(token)
    try:
        os.kill(int(match[2]), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def parse_lease(text: Buffer | None) -> tuple[str, dict[str, Any] | None]:
    """Return the holder's token, and its note."""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(bytes(b"" if text is None else text))
        return str(fields.get("owner")), note if isinstance(note := fields.get("note"), dict) else None
    return "", None


class _TakenError(Exception):
    """Its argument is the text of another's lease."""


class Lease:
    """The lease on one node.

    `note` is at first what the last holder left. The object is deleted at the end only if there is no note.
    """

    def __init__(self, store: Store, prefix: str) -> None:
        self._name = f"{store.name}/{prefix}".removesuffix("/")
        self._store, self._key = store.uncached.lease_key(prefix)
        self._owner, self._lock, self._stop = Owner(), threading.Lock(), threading.Event()
        self._renewer: threading.Thread | None = None
        self._may_hold = False
        self.note: dict[str, Any] | None = None

    def _text(self) -> Parts:
        return [json.dumps({"owner": self._owner.token, "time": time.time(), "note": self.note}).encode()]

    def _acquire(self) -> None:
        seen, seen_at, lacked_locks = b"", time.monotonic(), False

        def take(old: Buffer | None) -> Parts:
            owner, note = parse_lease(old)
            if old is not None and owner != self._owner.token and is_alive(owner) is not False:
                has_expired = bytes(old) == seen and time.monotonic() - seen_at > _EXPIRY_SECONDS
                here = _owners.get(owner)  # a thread cannot wait for itself
                if not (here.thread == self._owner.thread if here else has_expired):
                    raise _TakenError(bytes(old))
            self.note, self._may_hold = note, True
            return self._text()

        while True:
            try:
                with self._store.writing(durable=False) as writer:
                    writer.update(self._key, take, MAX_METADATA_BYTES)
                break
            except NoLocksError:
                if lacked_locks:
                    raise
                lacked_locks = True  # the holder may have released it and ended since it was read
            except _TakenError as taken:
                if taken.args[0] != seen:
                    seen, seen_at = taken.args[0], time.monotonic()
            check_cancelled()
            longest = _REMOTE_PAUSE_SECONDS if self._store.concurrency else _LOCAL_PAUSE_SECONDS
            time.sleep(longest * os.urandom(1)[0] / 255)
        # Not on the I/O pool, which leaves the work to its caller when it has no thread to spare.
        renewer = threading.Thread(target=_keep_renewing, args=(weakref.ref(self), self._stop), daemon=True)
        with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            renewer.start()
            self._renewer = renewer

    def _check(self, text: Buffer | None) -> None:
        if parse_lease(text)[0] != self._owner.token:
            raise StoreError(f"{self._name}: another writer has deleted or taken over the node during this change")

    def check(self) -> None:
        """Raise if the lease has been lost."""
        self._check(*self._store.read([self._key], MAX_METADATA_BYTES))

    def write(self, durable: bool) -> None:
        """Renew the lease, and store `note`."""

        def renew(old: Buffer | None) -> Parts:
            self._check(old)
            return self._text()

        with self._lock, self._store.writing(durable) as writer:
            try:
                writer.update(self._key, renew, MAX_METADATA_BYTES)
            except NoLocksError:  # then nobody can take it over either
                writer.replace(self._key, self._text(), self.check)

    def _release(self) -> None:
        """Give the lease up; this may be repeated. One that stays behind harms nobody, so failures are ignored."""
        self._stop.set()
        if self._renewer:
            self._renewer.join()
        for _ in range(2 if self._may_hold and self.note is None else 0):
            with suppress(OSError):
                with self._store.writing(durable=False) as writer:
                    writer.replace(self._key, None, self.check)
                return


def _keep_renewing(reference: "weakref.ref[Lease]", stop: threading.Event) -> None:
    while not stop.wait(_RENEWAL_SECONDS) and (lease := reference()):
        with suppress(OSError):  # the holder finds out when it checks
            lease.write(durable=bool(lease.note))
        del lease


@contextmanager
def leased(store: Store, prefix: str) -> Iterator[Lease]:
    """Wait for the lease on the node at `prefix`, and hold it."""
    lease = Lease(store, prefix)
    try:
        lease._acquire()
        yield lease
        lease._release()
    except BaseException:
        with cleaning_up():
            lease._release()
        raise
    finally:
        lease._owner.has_ended = True
