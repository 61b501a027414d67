"""What OME-Zarr asks of a zip file that holds it, which is named .ozx. https://ngff.openmicroscopy.org/rfc/9/

Its metadata comes first, so that a reader finds the whole hierarchy at the start of the directory, and its comment
says so.
"""

import json
from collections.abc import Collection
from contextlib import suppress

SUFFIX = ".ozx"
ROOT_DOCUMENT = "zarr.json"


def is_ozx(path: str, comment: bytes = b"") -> bool:
    """A comment that promises the order must stay true under any name of the file."""
    return path.lower().endswith(SUFFIX) or b'"jsonFirst"' in comment


def is_document(name: str) -> bool:
    return name.rpartition("/")[2] == ROOT_DOCUMENT


def in_order(names: Collection[str]) -> list[str]:
    """The documents in breadth-first order, and then the other entries as they were."""
    documents = sorted(filter(is_document, names), key=lambda name: (name.count("/"), name.split("/")))
    return [*documents, *(name for name in names if not is_document(name))]


def comment_for(root_document: bytes) -> bytes | None:
    """None if the root is no OME-Zarr."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        version = json.loads(root_document)["attributes"]["ome"]["version"]
        about = {"version": str(version)[:100], "zipFile": {"centralDirectory": {"jsonFirst": True}}}
        return json.dumps({"ome": about}).encode()
    return None
