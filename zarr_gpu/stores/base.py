"""The batched interface that every store serves.

Keys are relative and use "/". Stores can be pickled, shared by threads, and used after a fork.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from zarr_gpu.errors import ReadOnlyError, StoreError
from zarr_gpu.limits import MAX_CHUNK_BYTES
from zarr_gpu.tables import MISSING, Bytes, Flags, Table
from zarr_gpu.threads import parallel_map

#: The objects that make a folder an array or a group.
DOCUMENT_NAMES = frozenset({"zarr.json", ".zarray", ".zgroup", "attributes.json"})

#: Ends the names of what is no part of any node. tensorstore gives its own temporary files this ending, and leaves them
#: out of its listings.
HIDDEN_SUFFIX = ".__lock"
LEASE_FILE = f".lease{HIDDEN_SUFFIX}"

Buffer: TypeAlias = bytes | bytearray | memoryview | Bytes
Parts: TypeAlias = Sequence[Buffer]
Guard: TypeAlias = Callable[[], None]

WHOLE = -1  # as a request's size
ANY_VERSION = 0  # as expected: take what is there; as answered: the store has no versions
# Over a network. One more request in so many seconds costs a busy reader nothing.
REMOTE_RECHECK_SECONDS = 3.0
# Reads in flight that keep a disk's queue full, or hide the round trips of a network file system.
COLD_CONCURRENCY = 32

_ESCAPE = re.compile(r"/\.{0,2}/|\0")


def is_hidden(key: str) -> bool:
    """Whether it, or a folder above it, is."""
    return f"{HIDDEN_SUFFIX}/" in f"{key}/"


def check_keys(keys: Sequence[str]) -> None:
    """Refuses keys that could name something outside a store, in one pass over all of them."""
    if len(keys) and _ESCAPE.search(f"/{'/'.join(keys)}/"):
        key = next(key for key in keys if _ESCAPE.search(f"/{key}/"))
        raise ValueError(f'{key!r} is not a key: it has a part that is empty, "." or "..", or a NUL')


def check_prefix(prefix: str) -> None:
    if prefix:
        check_keys([prefix.removesuffix("/")])


def children(keys: Iterable[str], prefix: str) -> tuple[list[str], list[str]]:
    """Do `Store.list_dir` for a store that is a flat list of keys."""
    objects, folders = set[str](), set[str]()
    for key in keys:
        if key.startswith(prefix):
            name, slash, _ = key[len(prefix) :].partition("/")
            if name:
                (folders if slash else objects).add(name)
    return sorted(objects), sorted(folders)


@dataclass(frozen=True, eq=False)
class ByteRanges:
    """The requests of one fetch.

    A row is a range, a suffix (`start` is minus `size`) or a whole object (`start` 0, `size` WHOLE). A range of no
    bytes asks only for the object's status, size and version.
    """

    keys: Sequence[str]  # distinct; each has at least one row
    object: Table  # each row's index into `keys`; sorted
    start: Table
    size: Table
    version: Table | None = None  # per key: answer CHANGED if the object now has another, or is gone
    limit_bytes: int | None = None  # a whole object larger than this is NO_ROOM, however large the buffer


@dataclass(frozen=True, eq=False)
class Answers:
    """The results of one fetch. All the found rows of one key come from one version of its object."""

    status: Table  # per row; MISSING only for a definite not-found
    offset: Table  # per row, in the buffer
    size: Table  # per row; less than asked where the object ends first; for NO_ROOM, the room needed
    object_size: Table  # per key
    version: Table  # per key
    settled: Flags  # per key: the version may be remembered after this snapshot, as no later content can share it


class Medium(Enum):
    """Where the bytes of a file are."""

    MEMORY = auto()
    DISK = auto()
    #: A file system such as NFS or Lustre, where opening a file takes a round trip too.
    NETWORK = auto()


class Reader(ABC):
    """Fetches byte ranges: a store, a snapshot of one, or a cache."""

    #: Part of an object costs only its share, and skips no check that the whole would get, such as a zip entry's CRC.
    serves_parts: bool = False

    def medium_of(self, key: str, position: int) -> Medium:
        """Say where a fetch of this byte would come from. It is asked only if the store's `concurrency` is 0."""
        return Medium.MEMORY

    def prefetch(self, requests: ByteRanges) -> None:  # noqa: B027
        """Start to bring these ranges from the disk into memory, without waiting. It is only a hint."""

    @abstractmethod
    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        """Fills `buffer` from its start, without gaps, so ranges fit if their sizes' sum does.

        Rows may lie in any order. `threads` is how many cores the call may use; a slow store keeps its
        requests in flight together regardless. Failures raise `StoreError`.
        """


class Upload(ABC):
    """An object that is written in steps, and seen by no reader before `commit`."""

    @abstractmethod
    def append(self, parts: Parts) -> None:
        """Add bytes to the object. The parts may be reused when this returns."""

    @abstractmethod
    def commit(self, head: Buffer = b"", guard: Guard | None = None) -> None:
        """Replaces the object, as `Writer.replace` does. `head` fills the bytes that `begin` kept free."""

    @abstractmethod
    def abort(self) -> None:
        """Discards the upload; does nothing after `commit`."""


class Writer(ABC):
    """Changes a store's objects. Threads may share it.

    Each change is atomic, and ordered with other writers' changes of its key. Readers see a change by the end of the
    writer's context at the latest.
    """

    @abstractmethod
    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        """Start an object that is written in steps, with `head_bytes` kept free at its start."""

    @abstractmethod
    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        """Stores the joined parts without reading the old object, or deletes it for None.

        `guard` is called, perhaps more than once, with no other writer's change of the key between its
        last call and this one. If it raises, nothing changes.
        """

    def create_many(self, keys: Sequence[str], data: Bytes, offsets: Table, sizes: Table) -> Flags:
        """Stores ranges of `data` under keys that nothing has, if the store has a quicker way than `replace` for each.

        Returns which it stored.
        """
        return np.zeros(len(keys), bool)

    @abstractmethod
    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        """Replaces the object by `change(old)`, with no other writer's change lost in between.

        `change` may be called more than once. An old object past the limit raises `ObjectTooLargeError`.
        """

    def copy(self, source: "Store", source_key: str, key: str) -> None:
        """Replaces the object by one that nobody changes meanwhile, without moving its bytes where that can be."""
        (data,) = source.read([source_key], MAX_CHUNK_BYTES)
        if data is None:
            raise StoreError(f"{source.name}/{source_key} was deleted before it could be copied")
        self.replace(key, [data])


class DeniedError(StoreError):
    """The credentials do not reach this key."""


class ObjectTooLargeError(ValueError):
    """The caller knows what the object should have been, and reports it."""


def check_size(key: str, size: int, limit_bytes: int) -> None:
    if size > limit_bytes:
        raise ObjectTooLargeError(f"{key} has {size} bytes; the limit is {limit_bytes}")


class Store(Reader):
    """Keys and their bytes. The base of every store, whatever it was opened from."""

    #: Requests worth keeping in flight together, or 0 where cores and not latency bound the rate.
    concurrency: int = 0
    #: Two ranges of an object are cheaper as one request when no more than this lies between them.
    gap_bytes: int = 0
    #: Chunks outside an array's shape cannot be seen but come back when it grows, so a shrink must clear them first.
    hides_outside_shape: bool = False
    #: A fetch's buffer, and parts for `replace` and `append`, may be `cuda.storage.DeviceBytes` that no stream uses.
    takes_device_bytes: bool = False
    #: False where no answer is ever `settled`.
    settles_versions: bool = True
    #: False where only documents and their arrays' chunks can be stored, or nothing can be deleted.
    takes_hidden_keys: bool = True
    #: Each object is the file at its key under `name`.
    holds_files: bool = False
    #: For how long a read relies on an array's document before it looks again.
    recheck_seconds: float = 0

    @property
    @abstractmethod
    def name(self) -> str:
        """The store's name for messages and reprs, free of credentials."""

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Equal for stores of one class that hold the same objects; free of credentials."""

    @property
    def uncached(self) -> "Store":
        """The store behind any cache."""
        return self

    def address(self) -> Hashable | None:
        """Tells these objects from all others in every process, by its repr; None if nothing does. Never shown."""
        return None

    def parent(self) -> "tuple[Store, str] | None":
        """For a remote store that can be written: the one a folder further up, and this one's name in it."""
        return None

    def forget(self, keys: Sequence[str]) -> None:
        """Drops whatever a cache has of these objects, since one of them does not decode."""

    def stamp(self, key: str) -> Hashable | None:
        """Changes whenever the object does, and costs no more than a `stat`. None where there is no such thing."""
        return None

    def lease_key(self, prefix: str) -> "tuple[Store, str]":
        """Where the lease on the node at `prefix` is kept."""
        return self, prefix + LEASE_FILE

    def holds_any(self, keys: Sequence[str]) -> bool:
        nothing = np.zeros(len(keys), np.int64)
        answers = self.fetch(ByteRanges(keys, np.arange(len(keys)), nothing, nothing), np.empty(0, np.uint8))
        return bool((answers.status != MISSING).any())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def snapshot(self) -> AbstractContextManager[Reader]:
        """The reader for one read, shared by its threads. Where it can, it keeps to the versions it first saw."""
        return nullcontext(self)

    @abstractmethod
    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        """Whole small objects, None where missing. One past the limit raises `ObjectTooLargeError`."""

    @abstractmethod
    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        """The names of the objects and of the folders directly under `prefix`, which is empty or ends in a slash."""

    @abstractmethod
    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The key and size of every object under `prefix`."""

    def list_keys(self, prefix: str) -> Iterator[str]:
        """Quicker than `list_sizes` where each size takes a call."""
        return (key for key, _ in self.list_sizes(prefix))

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        """With each key, what tells most cheaply that its object has changed. Its repr is the same on every machine."""
        return self.list_sizes(prefix)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        """Open a writer. With `durable`, every change has reached stable storage when the context ends."""
        raise ReadOnlyError(f"{self.name} cannot be written to")

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        """Deletes those of the objects that exist, in any order."""
        with self.writing(durable) as writer:
            parallel_map(lambda key: writer.replace(key, None), keys, self.concurrency or 1)

    def delete_tree(self, prefix: str, durable: bool = True) -> None:
        """Deletes every object under `prefix`."""
        keys = list(self.list_keys(prefix))
        # Documents go first, so that what an interruption leaves passes for no node.
        documents = {key for key in keys if key.rpartition("/")[2] in DOCUMENT_NAMES}
        for part in filter(None, (list(documents), [key for key in keys if key not in documents])):
            self.delete(part, durable)
