"""Reads of files that are not in the page cache, or that lie on a network file system."""

import os
import threading
import time

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.values import assert_same
from zarr_gpu.stores.local import files, linux
from zarr_gpu.stores.local.reader import LocalReader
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


def test_slow_opens_overlap_whatever_the_number_of_cores(path, device, monkeypatch):
    array, open_descriptor = zg.open_array(path, device=device), files.open_descriptor
    opening, most = set(), [0]

    def slow(name):
        opening.add(threading.get_ident())
        most[0] = max(most[0], len(opening))
        time.sleep(0.02)
        opening.discard(threading.get_ident())
        return open_descriptor(name)

    monkeypatch.setattr(linux, "is_in_memory", lambda *_: None)
    monkeypatch.setattr(files, "open_descriptor", slow)
    assert_same(array[...], VALUES, device)
    assert most[0] >= 6
