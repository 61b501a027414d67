"""Reads of files that are not in the page cache, or that lie on a network file system."""

import os
import threading
import time

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.values import assert_same
from zarr_gpu.stores.base import ByteRanges
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.reader import LocalReader
from zarr_gpu.threads import parallel_map
from zarr_gpu.tuning import tuning

VALUES = np.random.default_rng(0).integers(0, 1000, (64, 512), "uint16")


@pytest.fixture(params=[None, (8, 512)], ids=["files", "shards"])
def path(request, tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=VALUES, chunks=(1, 512), shards=request.param)
    for name, value in {"cold_read_bytes": 0, "host_batch_bytes": 4096, "prefetch_bytes": 8192}.items():
        monkeypatch.setattr(tuning, name, value)
    return tmp_path


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_the_disk_is_asked_for_each_chunk_a_bounded_way_ahead(path, monkeypatch):
    monkeypatch.setattr(linux, "is_in_memory", lambda *_: False)
    monkeypatch.setattr("zarr_gpu.engine.read.host.core_share", lambda: 1)
    calls = []
    for name in "prefetch", "fetch":
        method = getattr(LocalReader, name)

        def watched(self, requests, *rest, name=name, method=method):
            if requests.start.min() >= 0:  # not an index
                calls.append((name, tuple(requests.keys), requests.start.tolist()))
            return method(self, requests, *rest)

        monkeypatch.setattr(LocalReader, name, watched)
    assert_same(zg.open_array(path)[...], VALUES, "cpu")
    hints, fetches = ([call[1:] for call in calls if call[0] == name] for name in ("prefetch", "fetch"))
    assert hints == fetches
    lead = np.cumsum([1 if call[0] == "prefetch" else -1 for call in calls])
    assert lead[: len(lead) // 2].min() > 0
    assert 2 < lead.max() < len(fetches) // 2


def test_a_warm_read_gives_no_hints(path, monkeypatch):
    monkeypatch.setattr(LocalReader, "prefetch", None)
    assert_same(zg.open_array(path)[...], VALUES, "cpu")


def slow_opens(monkeypatch):
    """Returns a list whose item becomes the most threads that were opening files at once."""
    open_descriptor, opening, most = files.open_descriptor, set(), [0]

    def slow(name):
        opening.add(threading.get_ident())
        most[0] = max(most[0], len(opening))
        time.sleep(0.02)
        opening.discard(threading.get_ident())
        return open_descriptor(name)

    monkeypatch.setattr(linux, "is_in_memory", lambda *_: None)
    monkeypatch.setattr(files, "open_descriptor", slow)
    return most


def test_slow_opens_overlap_whatever_the_number_of_cores(path, device, monkeypatch):
    array, most = zg.open_array(path, device=device), slow_opens(monkeypatch)
    assert_same(array[...], VALUES, device)
    assert most[0] >= 6


def test_slow_opens_overlap_when_chunks_are_read_in_part(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=VALUES, chunks=(1, 512), compressors=None)
    for name, value in {"cold_read_bytes": 0, "host_batch_bytes": 4096, "small_chunk_bytes": 0}.items():
        monkeypatch.setattr(tuning, name, value)
    array, most = zg.open_array(tmp_path), slow_opens(monkeypatch)
    assert_same(array[:, 7], VALUES[:, 7], "cpu")
    assert most[0] >= 6


def test_threads_that_read_ranges_of_many_files_share_the_descriptors(tmp_path, monkeypatch):
    threads, keys, limit = 8, [str(number) for number in range(32)], 64
    for key in keys:
        (tmp_path / key).write_bytes(b"0123")
    monkeypatch.setattr(files, "descriptor_limit", lambda: limit)
    read_table, counts = files.read_table, []

    def slow(*arguments):
        time.sleep(0.01)
        counts.append(len(os.listdir("/dev/fd")))
        read_table(*arguments)

    def fetch(_):
        owner, buffer = np.arange(32).repeat(2), np.empty(64, np.uint8)
        LocalReader(str(tmp_path)).fetch(ByteRanges(keys, owner, np.tile([0, 3], 32), np.ones_like(owner)), buffer)
        return buffer.tobytes()

    monkeypatch.setattr(files, "read_table", slow)
    before = len(os.listdir("/dev/fd"))
    assert parallel_map(fetch, range(threads), threads) == [b"03" * 32] * threads
    assert max(counts) - before < limit
