"""What fsspec says of files and folders, with no failure taken for absence."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from zarr_gpu.stores.remote.foreign import causes

#: The `info` of each name.
Listing: TypeAlias = dict[str, Mapping[str, Any]]

# Each with the attribute that holds the file system within it.
_WRAPPERS = {"AsyncFileSystemWrapper": "sync_fs", "CachingFileSystem": "fs", "DirFileSystem": "fs"}


@cache
def _names_of(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_a(filesystem: object, class_name: str) -> bool:
    return class_name in _names_of(type(filesystem))  # type: ignore[arg-type]


@contextmanager
def unless_absent() -> Iterator[None]:
    """fsspec's HTTP turns every failure into FileNotFoundError; only one with no other cause is believed."""
    try:
        yield
    except FileNotFoundError as error:
        for cause in causes(error.__cause__):
            of_network = isinstance(cause, ConnectionError | TimeoutError) or "aiohttp" in type(cause).__module__
            if of_network and getattr(cause, "status", None) != 404:
                raise


def has_own_find(filesystem: Any) -> bool:
    """The inherited one goes from folder to folder, and leaves out those that it fails to list."""
    for wrapper, attribute in _WRAPPERS.items():
        if is_a(filesystem, wrapper):
            return has_own_find(getattr(filesystem, attribute))
    kinds = (kind for kind in type(filesystem).__mro__ if kind.__module__ not in ("fsspec.spec", "fsspec.asyn"))
    return any("find" in vars(kind) or "_find" in vars(kind) for kind in kinds)


def listing_under(path: str, ask: Callable[..., Iterable[Mapping[str, Any]]], filesystem: Any) -> Listing:
    """By name from `path` on. `ask` takes what `ls` takes."""
    folder, start = path.rstrip("/") or path, path.lstrip("/")
    filesystem.invalidate_cache(folder)
    with unless_absent():
        names = ((info["name"].lstrip("/"), info) for info in ask(folder, detail=True))
        return {
            rest: info for name, info in names if name.startswith(start) and (rest := name[len(start) :].rstrip("/"))
        }
    return {}


def walk(list_folder: Callable[[str], Listing], prefix: str) -> Iterator[tuple[str, int]]:
    """The key and size of each file that is listed for `prefix`, or for a folder in it."""
    for name, info in sorted(list_folder(prefix).items()):
        if info["type"] == "directory":
            yield from walk(list_folder, f"{prefix}{name}/")
        else:
            yield prefix + name, int(info.get("size") or 0)
