"""Sources with the same chunks are planned as one, beside others that are not."""

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import joined, numbered, stored
from zarr_gpu.tuning import tuning


def mixed_sources(rng, device):
    """Each has its own length, scale and values; most share their chunks, as arrays or as views."""
    sources, expected = [], []
    for number, kind in enumerate(rng.choice(["plain", "plain", "other chunks", "channel", "reversed"], 9)):
        values = numbered(int(rng.integers(1, 12)), 6, first=100 * number)
        if kind == "channel":
            array = stored(np.stack([-values, values], axis=1), (4, 1, 4), device).lazy[:, 1]
        elif kind == "reversed":
            array = stored(values[::-1], (4, 4), device).lazy[::-1]
        else:
            array = stored(values, (4, 4) if kind == "plain" else (3, 6), device)
        sources.append(zg.Cast(array, "float32", scale=number + 1))
        expected.append(values * (number + 1))
    return sources, expected


@pytest.mark.parametrize("seed", range(3))
def test_patches_overhang_their_own_volume_and_never_reach_the_next(device, seed):
    rng = np.random.default_rng(seed)
    sources, expected = mixed_sources(rng, device)
    origins = rng.integers((0, -8, -4), (len(sources), 14, 7), (60, 3))
    found = joined(zg.Loader(zg.Patches({"x": sources}, (7, 3), origins=origins, pad=-1), 50, shuffle=False))
    for (volume, row, column), patch in zip(origins, found["x"], strict=True):
        padded = np.pad(expected[volume], 20, constant_values=-1)
        np.testing.assert_array_equal(patch, padded[20 + row : 27 + row, 20 + column : 23 + column])


def test_a_batch_of_nothing_but_padding(device):
    volumes = [stored(numbered(4, 4), (2, 2), device) for _ in range(2)]
    (batch,) = zg.Loader(zg.Patches({"x": volumes}, (2, 2), origins=[[0, 4, 0], [1, -2, 0]], pad=7), 2)
    assert batch["x"].tolist() == np.full((2, 2, 2), 7).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_rows_come_from_their_own_source(device, seed):
    rng = np.random.default_rng(seed)
    sources, expected = mixed_sources(rng, device)
    expected = np.concatenate(expected)
    rows = np.r_[rng.integers(0, len(expected), 40), : len(expected)]
    found = joined(zg.Loader(zg.Rows({"x": sources}, indices=rows), 50, shuffle=False))
    np.testing.assert_array_equal(found["x"], expected[rows])


@pytest.mark.parametrize("codecs", [("bz2", "bz2", "bz2"), ("zstd", "bz2", None), ("bz2", "zstd", "bz2")])
def test_a_small_batch_that_the_host_decodes_has_every_sources_rows(device, codecs, monkeypatch):
    monkeypatch.setattr(tuning, "wave_bytes", 1 << 27)
    parts = [numbered(5, 3, first=100 * number) for number in range(3)]
    sources = [stored(part, (2, 3), device, compressors=codec) for part, codec in zip(parts, codecs, strict=True)]
    (batch,) = zg.Loader(zg.Rows({"x": sources}), 15, shuffle=False)
    assert batch["x"].tolist() == np.concatenate(parts).tolist()
