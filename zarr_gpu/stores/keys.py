"""Checks and listings of keys."""

import re
from collections.abc import Iterable, Sequence

#: The objects that make a folder an array or a group.
DOCUMENT_NAMES = frozenset({"zarr.json", ".zarray", ".zgroup", "attributes.json"})

#: Ends the names of what is no part of any node. tensorstore gives its own temporary files this ending, and leaves them
#: out of its listings.
HIDDEN_SUFFIX = ".__lock"
LEASE_FILE = f".lease{HIDDEN_SUFFIX}"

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
    """`Store.list_dir` for a store that is a flat list of keys."""
    objects, folders = set[str](), set[str]()
    for key in keys:
        if key.startswith(prefix):
            name, slash, _ = key[len(prefix) :].partition("/")
            if name:
                (folders if slash else objects).add(name)
    return sorted(objects), sorted(folders)
