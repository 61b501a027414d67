"""What a cache keeps of one origin: the head of each object, its blocks, and documents.

A block's name includes its object's size and version, so blocks of two versions cannot be mistaken for each other.
"""

import struct
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import KiB
from zarr_gpu.metadata.json_text import load_document
from zarr_gpu.stores.base import ANY_VERSION, Buffer
from zarr_gpu.stores.disk_cache.folder import NAME_BYTES, Folder
from zarr_gpu.tables import Bytes

# About a chunk. A block is fetched and checked whole; smaller ones would make millions of files.
BLOCK_BYTES = 256 * KiB

_HEAD = struct.Struct("<qq")


class Head(NamedTuple):
    size: int
    version: int

    def block_bytes(self, number: int) -> int:
        return min(BLOCK_BYTES, self.size - number * BLOCK_BYTES)


ABSENT = Head(-1, ANY_VERSION)


class Entries:
    def __init__(self, folder: Folder, origin: Hashable) -> None:
        self._folder, self._origin = folder, origin

    def _name(self, *parts: object) -> bytes:
        import hashlib  # loads OpenSSL, which would slow every import of the library

        return hashlib.blake2b(repr((self._origin, BLOCK_BYTES, parts)).encode(), digest_size=NAME_BYTES).digest()

    def head(self, key: str) -> Head | None:
        data = self._folder.get(self._name("head", key), _HEAD.size)
        return None if data is None else Head(*_HEAD.unpack(data))

    def forget_head(self, key: str) -> None:
        self._folder.discard(self._name("head", key))

    def forget(self, key: str) -> None:
        """With its blocks, since the sound object may have the same size and no version."""
        if head := self.head(key):
            for number in range(-(-head.size // BLOCK_BYTES)):
                self._folder.discard(self._name("block", key, *head, number))
            self.forget_head(key)

    def block(self, key: str, head: Head, number: int) -> Bytes | None:
        return self._folder.get(self._name("block", key, *head, number), BLOCK_BYTES)

    def keep(self, heads: Iterable[tuple[str, Head]], blocks: Iterable[tuple[str, Head, int, Bytes]]) -> None:
        entries: list[tuple[bytes, Buffer]]
        entries = [(self._name("block", key, *head, number), data) for key, head, number, data in blocks]
        self._folder.put(entries + [(self._name("head", key), _HEAD.pack(*head)) for key, head in heads])

    def documents(self, keys: Iterable[str], limit_bytes: int) -> dict[str, bytes | None]:
        """Those that are known, with None for one that is known to be absent."""
        found = ((key, self._folder.get(self._name("document", key), 1 + limit_bytes)) for key in keys)
        texts = {key: data[1:].tobytes() if len(data) else None for key, data in found if data is not None}
        return {key: text for key, text in texts.items() if _may_be_kept(key, text)}

    def keep_documents(self, documents: dict[str, bytes | None]) -> None:
        """A first byte tells an empty document from an absent one."""
        sound = {key: text for key, text in documents.items() if _may_be_kept(key, text)}
        self._folder.put(
            [(self._name("document", key), b"" if text is None else b"+" + text) for key, text in sound.items()]
        )


def _may_be_kept(key: str, text: bytes | None) -> bool:
    """A server may answer for a document with a maintenance page, or cut it short."""
    if text is None or not key.rpartition("/")[2].startswith((".z", "zarr.json", "attributes.json")):
        return True
    try:
        load_document(text, key)
    except MetadataError:
        return False
    return True
