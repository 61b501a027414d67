"""The location of a node in a store, and the reading and updating of the metadata there."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from zarr_gpu.engine.context import ArrayContext, LastCheck
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document, as_document, dump_document, load_document, parse_json, too_large
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import file_of, parse_array
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.options import Options
from zarr_gpu.stores.base import Buffer, ObjectTooLargeError, Parts, Store


def normal_path(path: str | None) -> str:
    """Return a path without slashes at either end, or doubled ones. A backslash is a slash, as in zarr-python."""
    if path is not None and not isinstance(path, str):
        raise TypeError(f"a path in a store is a string, not {type(path).__name__}")
    names = [name for name in (path or "").replace("\\", "/").split("/") if name]
    if any(name in (".", "..") or "\0" in name for name in names):
        raise ValueError(f'the path {path!r} has a part that is "." or "..", or a NUL')
    return "/".join(names)


def join(*paths: str) -> str:
    return "/".join(filter(None, paths))


class Place(NamedTuple):
    """A path in a store, where there may be a node."""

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
        """Return the places from the store's root down to the parent."""
        names = self.path.split("/") if self.path else []
        return [Place(self.store, "/".join(names[:depth])) for depth in range(len(names))]

    def relative_to(self, ancestor: "Place") -> str:
        return self.path[len(ancestor.prefix) :]

    def read(self, file: str) -> Document | None:
        return read_documents([self], file)[0]

    def update(self, file: str, change: Callable[[Document | None], Document | None], durable: bool) -> None:
        """Replace a document by `change(old)` without losing another writer's change. None is no document.

        `change` sees the standard form, and the fields that it leaves alone keep their writer's spelling.
        """
        name = f"{self.name}/{file}"

        def change_text(old: Buffer | None) -> Parts | None:
            stored = None if old is None else parse_json(bytes(old), name)
            standard = {} if old is None else as_document(stored, name)
            new = change(None if old is None else dict(standard))
            if new and stored:
                new = new | {key: stored[key] for key in new.keys() & stored.keys() if new[key] is standard[key]}
            return None if new is None else [dump_document(new, name)]

        try:
            with self.store.writing(durable) as writer:
                writer.update(self.prefix + file, change_text, MAX_METADATA_BYTES)
        except ObjectTooLargeError:
            raise too_large(name) from None


def read_documents(places: Sequence[Place], *files: str) -> list[Document | None]:
    """Read the first file at each of `places`, which share a store, then the next, in one round of requests."""
    return read_keys(places[0].store, [place.prefix + file for file in files for place in places]) if places else []


def read_keys(store: Store, keys: Sequence[str]) -> list[Document | None]:
    root = store.name
    try:
        texts = store.read(keys, MAX_METADATA_BYTES)
    except ObjectTooLargeError as error:
        raise MetadataError(f"{root}: a document is too large: {error}") from None
    pairs = zip(keys, texts, strict=True)
    return [None if text is None else load_document(text, f"{root}/{key}") for key, text in pairs]


def stored_array(place: Place, node: NodeMetadata, options: Options, look: LastCheck | None = None) -> ArrayContext:
    """Return what the engine needs of an array. `look` is from before `node` was read, by default from now."""
    last_check = LastCheck.now() if look is None else replace(look)
    return ArrayContext(place.store, place.path, parse_array(node, place.name), options, last_check=last_check)


def with_codecs_checked(context: ArrayContext) -> ArrayContext:
    """Bind the codecs now, and not at the first read, so that a fault is reported with its file."""
    try:
        _ = context.layout
    except (MetadataError, UnsupportedError) as error:
        file = f"{context.name}/{file_of(context.metadata.format, 'array')}"
        raise type(error)(str(error).replace(context.name, file, 1)) from error.__cause__
    return context


def with_documents(context: ArrayContext, document: Document, attributes: Document) -> ArrayContext:
    """Return the same array after a change of its metadata. It keeps the separator that was found in the store."""
    metadata = parse_array(NodeMetadata(context.metadata.format, "array", document, attributes), context.name)
    if may_have_nested_keys(metadata):
        metadata = replace(metadata, key_encoding=context.metadata.key_encoding)
    look = replace(context.last_check, stamp=None, document=(None, ()))  # what it saw may be older than this
    changed, old = replace(context, metadata=metadata, last_check=look), context.metadata
    if "layout" in vars(context) and (metadata.grid, metadata.codecs) == (old.grid, old.codecs):
        vars(changed)["layout"] = context.layout  # binding the codecs takes longer than all the rest
    return changed
