"""A path in a store, and the documents there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.json_text import dump_document, load_document, too_large
from zarr_gpu.stores.base import Buffer, ObjectTooLargeError, Parts, Store


def normal_path(path: str | None) -> str:
    """Without slashes at either end, or doubled. A backslash is a slash, as in zarr-python."""
    if path is not None and not isinstance(path, str):
        raise TypeError(f"a path in a store is a string, not {type(path).__name__}")
    names = [name for name in (path or "").replace("\\", "/").split("/") if name]
    if any(name in (".", "..") or "\0" in name for name in names):
        raise ValueError(f'the path {path!r} has a part that is "." or "..", or a NUL')
    return "/".join(names)


def join(*paths: str) -> str:
    return "/".join(filter(None, paths))


class Place(NamedTuple):
    store: Store
    path: str  # normal; empty for the store's root

    @property
    def name(self) -> str:
        return f"{self.store.name}/{self.path}" if self.path else self.store.name

    @property
    def prefix(self) -> str:
        return f"{self.path}/" if self.path else ""

    def child(self, path: str) -> "Place":
        return Place(self.store, self.prefix + path) if path else self

    def ancestors(self) -> list["Place"]:
        """From the store's root down to the parent."""
        names = self.path.split("/") if self.path else []
        return [Place(self.store, "/".join(names[:depth])) for depth in range(len(names))]

    def relative_to(self, ancestor: "Place") -> str:
        return self.path[len(ancestor.prefix) :]

    def read(self, file: str) -> Document | None:
        return read_documents([self], file)[0]

    def update(self, file: str, change: Callable[[Document | None], Document | None], durable: bool) -> None:
        """Replaces a document by `change(old)` with no other writer's change lost. None is no document."""
        name = f"{self.name}/{file}"

        def change_text(old: Buffer | None) -> Parts | None:
            new = change(None if old is None else load_document(bytes(old), name))
            return None if new is None else [dump_document(new, name)]

        try:
            with self.store.writing(durable) as writer:
                writer.update(self.prefix + file, change_text, MAX_METADATA_BYTES)
        except ObjectTooLargeError:
            raise too_large(name) from None


def read_documents(places: Sequence[Place], *files: str) -> list[Document | None]:
    """The first file at each of `places`, which share a store, then the next. It takes one round of requests."""
    return read_keys(places[0].store, [place.prefix + file for file in files for place in places]) if places else []


def read_keys(store: Store, keys: Sequence[str]) -> list[Document | None]:
    root = store.name
    try:
        texts = store.read(keys, MAX_METADATA_BYTES)
    except ObjectTooLargeError as error:
        raise MetadataError(f"{root}: a document is too large: {error}") from None
    pairs = zip(keys, texts, strict=True)
    return [None if text is None else load_document(text, f"{root}/{key}") for key, text in pairs]
