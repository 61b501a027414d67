"""The deletion of a node waits for the changes that are under way in it, and later changes wait for the deletion.

That holds among a process's threads in every store, and among a machine's processes in a folder. Each side shows its
mark before it looks for the other's, so they cannot miss each other. Turns must not be nested.
"""

import itertools
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from zarr_gpu.metadata.parse import V2_GROUP_FILE, V3_FILE
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.local.marks import FolderMarks
from zarr_gpu.threads import PerProcess, check_cancelled

_CHANGING, _DELETING = range(2)
# The longest pause between looks. Pauses vary, so that two who would delete the same node get out of step.
_PAUSE_SECONDS = 0.005


class _Turn:
    def __init__(self, store: Store, path: str, mark: int) -> None:
        store = store.uncached
        name = f"{store.name}/{path}" if path else store.name
        self.prefix, self.mark = f"{name}/", mark
        self._folders: list[FolderMarks] = []
        # For the node and each group around it: the folders that bear its marks, and where in them.
        self._places: list[list[tuple[FolderMarks, int]]] = []
        if isinstance(store, LocalStore):
            line = [name.rsplit("/", up)[0] for up in range(path.count("/") + bool(path))]
            line += with_groups_around(store.name)
            self._folders = list(map(FolderMarks, [*line, os.path.dirname(line[-1])]))
            pairs = zip(line, itertools.pairwise(self._folders), strict=True)
            self._places = [[(own, 0), (parent, _place_in_parent(folder))] for folder, (own, parent) in pairs]
            if mark == _DELETING and name.startswith(f"{os.path.realpath(name)}/"):
                del self._places[0][0]  # a link to a group around it, where it would wait for its own mark

    def open(self) -> None:
        for folder in self._folders:
            folder.open()

    def show(self) -> None:
        _shown().add(self)
        for height, places in enumerate(self._places):
            for folder, start in places:
                folder.set(start + (_CHANGING if height else self.mark))

    def close(self) -> None:
        _shown().discard(self)
        for folder in self._folders:
            folder.close()

    def _others(self) -> set["_Turn"]:
        return _shown() - {self}

    def meets_deletion(self) -> bool:
        """Of this node, or of a group around it."""
        here = any(other.mark == _DELETING and self.prefix.startswith(other.prefix) for other in self._others())
        return here or self._is_marked(_DELETING, len(self._places))

    def meets_change(self) -> bool:
        """Of this node, or of anything in it."""
        here = any(other.prefix.startswith(self.prefix) for other in self._others())
        return here or self._is_marked(_CHANGING, 1)

    def _is_marked(self, mark: int, heights: int) -> bool:
        return any(folder.is_set_by_another(start + mark) for each in self._places[:heights] for folder, start in each)


_shown = PerProcess(set[_Turn])


def _place_in_parent(folder: str) -> int:
    """Marks there outlast the folder, which an overwrite removes. Those on the folder itself are seen through links."""
    return 2 * (1 + zlib.crc32(os.fsencode(os.path.basename(folder))))


def with_groups_around(folder: str) -> list[str]:
    """The folder, and then each parent for as long as that is a node."""
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1] and _is_node(parent):
        folders.append(parent)
    return folders


def _is_node(folder: str) -> bool:
    return os.access(f"{folder}/{V3_FILE}", os.F_OK) or os.access(f"{folder}/{V2_GROUP_FILE}", os.F_OK)


@contextmanager
def turn(store: Store, path: str, to_delete: bool = False) -> Iterator[None]:
    """Any number may change a node together."""
    for attempt in itertools.count():
        own = _Turn(store, path, _DELETING if to_delete else _CHANGING)
        try:
            own.open()
            # The brief marks of many who wait would keep the deletion from ever starting.
            if not (attempt and own.meets_deletion()):
                own.show()
                if not own.meets_deletion():
                    while to_delete and own.meets_change():
                        _pause()
                    yield
                    return
        finally:
            try:
                own.close()
            finally:
                own.close()  # Ctrl-C may have cut the first short
        _pause()


def _pause() -> None:
    check_cancelled()
    time.sleep(_PAUSE_SECONDS * os.urandom(1)[0] / 255)
