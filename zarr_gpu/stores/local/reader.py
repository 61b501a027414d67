"""Fetching from files, each as it was when a read first saw it."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np

from zarr_gpu.limits import KiB, MiB
from zarr_gpu.stores.base import ANY_VERSION, COLD_CONCURRENCY, WHOLE, Answers, ByteRanges, Medium, Reader, check_keys
from zarr_gpu.stores.filling import Copy, Filling, clip
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.files import FEW_READS, SHORT_READ_BYTES, OpenFile, failure
from zarr_gpu.tables import CHANGED, MISSING, NO_ROOM, VALID, Bytes, offsets_of
from zarr_gpu.threads import PerProcess, parallel_map, serialized

# Longer reads keep the disk busy by themselves.
_SHORT_COLD_BYTES = 512 * KiB
# The kernel cuts a hint down to about the disk's longest request, and shorter ones cost more.
_PREFETCH_BYTES = 2 * MiB
# Opening a file and reading a byte takes longer than this only over a network.
_SLOW_SECONDS = 250e-6
# Several times what a small file in memory takes, and little beside one on a network.
_SMALL_FILE_SECONDS = 25e-6
# A probe costs as much as one more row.
_FEW_ROWS = 4
# However high the limit on descriptors, no more are held.
_MAX_HELD_FILES = 4096

_ABSENT = MISSING, 0, 0, ANY_VERSION, False

# The descriptors that all snapshots hold, and those that are open only until their table has been read.
_held_in_process, _tabled_in_process = PerProcess(set[int]), PerProcess(set[int])


def _probe(path: str, start: int, size: int) -> tuple[int | None, Medium]:
    """The size of a range of a file, and where its first byte is. The size is None if the file cannot be read."""
    began = time.perf_counter()
    with suppress(OSError):
        if file := files.open_file(path):
            try:
                start, size = clip(start, size, file.size)
                if (is_in_memory := linux.is_in_memory(file.descriptor, start)) is not None:
                    return size, Medium.MEMORY if is_in_memory else Medium.DISK
                os.pread(file.descriptor, 1, start)
            finally:
                os.close(file.descriptor)
            return size, Medium.NETWORK if time.perf_counter() - began > _SLOW_SECONDS else Medium.MEMORY
    return None, Medium.NETWORK if time.perf_counter() - began > _SLOW_SECONDS else Medium.MEMORY


def fetch_whole_files(root: str, requests: ByteRanges, buffer: Bytes, known_folders: set[str]) -> Answers:
    """Fetch whole files one by one, for requests with one row a key and no versions."""
    room, used, rows = buffer.data, 0, []
    limit = len(room) if requests.limit_bytes is None else requests.limit_bytes
    # Keys mostly come in order, so those under an absent folder follow each other.
    absent_folder = "\0"
    try:
        for key in requests.keys:
            path = f"{root}/{key}"
            if path.startswith(absent_folder):
                rows.append(_ABSENT)
            elif (descriptor := files.open_descriptor(path)) is None:
                rows.append(_ABSENT)
                absent_folder = files.absent_folder_of(path, root, known_folders) or "\0"
            else:
                try:
                    size, _, version, unsettled_ns = files.facts_of(descriptor)
                    if size > limit or used + size > len(room):
                        rows.append((NO_ROOM, 0, size, version, not unsettled_ns))
                        continue
                    if size > files.MAX_CALL_BYTES or os.preadv(descriptor, [room[used : used + size]], 0) < size:
                        files.read_into(descriptor, 0, buffer[used : used + size])
                finally:
                    os.close(descriptor)
                rows.append((VALID, used, size, version, not unsettled_ns))
                used += size
    except OSError as error:
        raise files.failure(path, error) from None
    status, offset, sizes, versions, settled = np.array(rows, np.int64).reshape(-1, 5).T.copy()
    return Answers(status, offset, sizes, sizes.copy(), versions, settled.astype(bool))


class LocalReader(Reader):
    """Fetches from the files in a folder.

    As a context, it holds open the files that are read by range, so that a rename does not change them.
    """

    serves_parts = True

    def __init__(self, root: str) -> None:
        self._root = root
        self._held: dict[str, OpenFile] = {}
        self._holding, self._share = False, 0
        self._known_folders: set[str] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._holding = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holding = False
            held, self._held = self._held, {}
        for file in held.values():
            _held_in_process().discard(file.descriptor)
            os.close(file.descriptor)

    def medium_of(self, key: str, position: int) -> Medium:
        return _probe(f"{self._root}/{key}", position, 1)[1]

    def prefetch(self, requests: ByteRanges) -> None:
        rows = zip(requests.object.tolist(), requests.start.tolist(), requests.size.tolist(), strict=True)
        for index, own_rows in groupby(rows, itemgetter(0)):
            with suppress(OSError):  # the fetch will say what is wrong
                if file := files.open_file(f"{self._root}/{requests.keys[index]}"):
                    try:
                        for _, start, size in own_rows:
                            start, size = clip(start, size, file.size)
                            for done in range(0, size, _PREFETCH_BYTES):
                                length = min(size - done, _PREFETCH_BYTES)
                                os.posix_fadvise(file.descriptor, start + done, length, os.POSIX_FADV_WILLNEED)
                    finally:
                        os.close(file.descriptor)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        keys, rows = requests.keys, len(requests.object)
        row_bytes, medium = None, Medium.MEMORY
        if rows > _FEW_ROWS:  # the middle row stands for all
            path = f"{self._root}/{keys[requests.object[rows // 2]]}"
            row_bytes, medium = _probe(path, requests.start.item(rows // 2), requests.size.item(rows // 2))
        if medium is Medium.DISK and (row_bytes or 0) <= _SHORT_COLD_BYTES:
            self.prefetch(requests)
        has_many_ranges = rows > len(keys) + FEW_READS and requests.size.min() != WHOLE
        are_short = row_bytes is not None and row_bytes < SHORT_READ_BYTES
        if are_short and not has_many_ranges and medium is not Medium.NETWORK:
            threads = 1
        elif threads > 1 and medium is not Medium.MEMORY:
            threads = max(threads, COLD_CONCURRENCY)
        # Threads that each open files fight for the GIL, so they do that only where opening or reading may wait.
        opens_on_threads = threads > 1 and medium is not Medium.MEMORY and len(keys) > _FEW_ROWS
        if (has_many_ranges or threads > 1) and not opens_on_threads:
            with serialized() if threads > 1 and medium is Medium.MEMORY else nullcontext():
                return self._fetch_table(requests, buffer, threads)
        is_plain = threads <= 1 and requests.version is None and not self._held and rows == len(keys)
        if is_plain and requests.size.tolist() == [WHOLE] * len(keys):
            are_small = rows > FEW_READS and (row_bytes or 0) < SHORT_READ_BYTES and medium is Medium.MEMORY
            with serialized(rows * _SMALL_FILE_SECONDS) if are_small else nullcontext():
                return fetch_whole_files(self._root, requests, buffer, self._known_folders)
        filling = Filling(requests, buffer)
        if threads <= 1 or len(keys) <= 1:
            for index, key in enumerate(keys):
                self._fetch_key(key, index, filling, threads)
        else:
            each = -(-threads // len(keys))
            parallel_map(lambda index: self._fetch_key(keys[index], index, filling, each), range(len(keys)), threads)
        return filling.answers()

    def _open(self, key: str, ranged: bool, expected: int) -> tuple[OpenFile | None, bool]:
        """Open a key's file, or take the one that is held. Returns it, and whether the caller has to close it."""
        if (file := self._held.get(key)) is not None:
            # Losing its name moves a file's ctime; only a tool that writes in place moves these.
            now = files.describe(file.descriptor)
            if (now.size, now.modified_ns) != (file.size, file.modified_ns):
                file = self._held[key] = now
            return file, False
        path = f"{self._root}/{key}"
        if (file := files.open_file(path)) is None:
            files.absent_folder_of(path, self._root, self._known_folders)
            return None, False
        if not (ranged and self._holding):
            return file, True
        with self._lock:
            if key not in self._held:
                if not self._may_hold(file.unsettled_ns > 0 or expected not in (ANY_VERSION, file.version)):
                    return file, True
                self._held[key] = file
                _held_in_process().add(file.descriptor)
                return file, False
            os.close(file.descriptor)  # another thread was first
            return self._held[key], False

    def _may_hold(self, changing: bool) -> bool:
        """Whether one more file may be held open.

        All snapshots share a quarter of the descriptors. Half of that is kept for files that are being written.
        """
        self._share = self._share or min(_MAX_HELD_FILES, files.descriptor_limit() // 4)
        return self._holding and len(_held_in_process()) < (self._share if changing else self._share // 2)

    def _close(self, passing: Sequence[OpenFile], ranged: bool) -> None:
        """Close files that are not held, first waiting until their versions have settled.

        An inode is not reused while it is open. Once the clock has moved on, its next file gets another version.
        """
        try:
            if ranged and self._holding and (wait_ns := max((file.unsettled_ns for file in passing), default=0)):
                time.sleep(wait_ns / 1e9)
        finally:
            for file in passing:
                _tabled_in_process().discard(file.descriptor)
                os.close(file.descriptor)

    def _fetch_key(self, key: str, index: int, filling: Filling, threads: int) -> None:
        ranged = filling.is_ranged(index)
        try:
            file, passing = self._open(key, ranged, filling.expected[index])
            if file is None:
                filling.missing(index)
                return
            try:
                copies = filling.found(index, file.size, file.version, not file.unsettled_ns)
                self._copy(file.descriptor, copies, threads)
            finally:
                if passing:
                    self._close([file], ranged)
        except OSError as error:
            raise failure(f"{self._root}/{key}", error) from None

    def _copy(self, descriptor: int, copies: Sequence[Copy], threads: int) -> None:
        if threads > 1:
            step = files.PIECE_BYTES
            copies = [(start + at, part[at : at + step]) for start, part in copies for at in range(0, len(part), step)]
            parallel_map(lambda copy: files.read_into(descriptor, *copy), copies, threads)
            return
        for start, target in copies:
            files.read_into(descriptor, start, target)

    def _fetch_table(self, requests: ByteRanges, buffer: Bytes, threads: int) -> Answers:
        """Fetch with no Python for each row. This thread opens the files, and others help to read them."""
        table = _RangeTable(requests, buffer)
        opened: list[OpenFile | None] = []
        passing: list[OpenFile] = []
        ranged, expected = bool((requests.size != WHOLE).any()), table.expected.tolist()
        most_passing = files.batch_file_count() if threads > 1 else files.FEW_FILES
        # The tables of all threads share a quarter of the descriptors.
        tabled, most_tabled = _tabled_in_process(), files.descriptor_limit() // 4
        try:
            for index, key in enumerate(requests.keys):
                file, must_close = self._open(key, ranged, expected[index])
                opened.append(file)
                if file and must_close:
                    passing.append(file)
                    tabled.add(file.descriptor)
                is_full = len(passing) == most_passing or (must_close and len(tabled) >= most_tabled)
                if is_full or index == len(requests.keys) - 1:
                    table.read(index + 1 - len(opened), opened, threads)
                    closing, opened, passing = passing, [], []
                    self._close(closing, ranged)
        except OSError as error:
            raise failure(f"{self._root}/{key}", error) from None
        except files.TableReadError as error:
            descriptor, cause = error.args
            key = requests.keys[index + 1 - len(opened) + [file and file[0] for file in opened].index(descriptor)]
            raise failure(f"{self._root}/{key}", cause) from None
        finally:
            self._close(passing, ranged=False)
        return table.answers


class _RangeTable:
    """Does what `Filling` does, for the rows of many keys at once."""

    def __init__(self, requests: ByteRanges, buffer: Bytes) -> None:
        keys = len(requests.keys)
        self._requests, self._buffer, self._used = requests, buffer, 0
        self._limit_bytes = len(buffer) if requests.limit_bytes is None else requests.limit_bytes
        self.expected = np.zeros(keys, np.int64) if requests.version is None else requests.version
        status, offset, size = np.zeros((3, len(requests.object)), np.int64)
        object_size, version = np.zeros((2, keys), np.int64)
        self.answers = Answers(status, offset, size, object_size, version, np.zeros(keys, bool))

    def read(self, first_key: int, opened: Iterable[OpenFile | None], threads: int) -> None:
        requests, answers = self._requests, self.answers
        absent = OpenFile(-1, 0, 0, ANY_VERSION, 1)
        descriptors, sizes, _, versions, unsettled = np.array([file or absent for file in opened], np.int64).T
        keys = slice(first_key, first_key + len(sizes))
        answers.object_size[keys], answers.version[keys], answers.settled[keys] = sizes, versions, unsettled == 0
        changed = (self.expected[keys] != ANY_VERSION) & (self.expected[keys] != versions)

        rows = slice(*requests.object.searchsorted([keys.start, keys.stop]))
        owner = requests.object[rows] - first_key
        status = np.where(changed, CHANGED, np.where(descriptors < 0, MISSING, VALID))[owner]
        end, start = np.where(changed, 0, sizes)[owner], requests.start[rows]
        start = np.where(start < 0, np.maximum(end + start, 0), start)
        is_whole = requests.size[rows] == WHOLE
        size = np.where(is_whole, end, np.maximum(np.minimum(requests.size[rows], end - start), 0))
        fits = ~is_whole | (size <= self._limit_bytes)
        fits &= (self._used + (size * fits).cumsum() <= len(self._buffer)) | (size == 0)
        taken = size * fits
        offset = self._used + offsets_of(taken)
        self._used += int(taken.sum())
        answers.status[rows], answers.offset[rows], answers.size[rows] = np.where(fits, status, NO_ROOM), offset, size
        files.read_table(descriptors[owner], start, taken, offset, self._buffer, threads)
