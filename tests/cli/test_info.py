import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.cli.helpers import contents, edit_document, flip, sample, write
from tests.stores.http_server import serve
from zarr_gpu.cli.commands import info
from zarr_gpu.cli.layouts import best_chunks, crop_cost
from zarr_gpu.tuning import tuning


def root_of(cli, *words):
    return cli("info", *words, "--json").json["nodes"][0]


def test_the_tree_shows_layouts_and_goes_past_what_cannot_be_opened(cli):
    root = zarr.open_group("g", mode="w", attributes={"title": "scan"})
    root.create_array("raw/0", data=sample((8, 8)), chunks=(2, 2), shards=(4, 8), dimension_names=["y", "x"])
    for name in ("cut", "odd"):
        root.create_array(name, data=sample(4))
    Path("g/cut/zarr.json").write_text("{")
    edit_document("g/odd/zarr.json", data_type="mystery")
    result = cli("info", "g")
    assert result.status == 3
    for text in ('{"title": "scan"}', "    └── 0  (8, 8) uint16, 128 B", "(2, 2) in shards of (4, 8); zstd", "y, x"):
        assert text in result.out
    nodes = cli("info", "g", "--json").json["nodes"]
    assert [(node["path"], node["type"], bool(node["error"])) for node in nodes] == [
        ("", "group", False),
        ("cut", None, True),
        ("odd", "array", True),
        ("raw", "group", False),
        ("raw/0", "array", False),
    ]
    assert "raw/0" not in [node["path"] for node in cli("info", "g", "--depth", 1, "--json").json["nodes"]]
    assert cli("info", "g", "--path", "raw").status == 0


@pytest.mark.parametrize("shards", [None, (40, 40)])
def test_the_ratio_leaves_out_what_was_never_written_and_padding(cli, shards):
    array = zg.create_array("a", shape=(10**7, 15), dtype="uint16", chunks=(10, 10), shards=shards, durable=False)
    array[:20] = sample((20, 15))
    stored_bytes = sum(map(len, contents("a/c").values()))
    stored = root_of(cli, "a")["stored"]
    assert (stored["bytes"], stored["ratio"]) == (stored_bytes, pytest.approx(20 * 15 * 2 / stored_bytes))


def test_a_quick_look_says_that_it_stopped(cli, monkeypatch):
    monkeypatch.setattr(info, "QUICK_OBJECTS", 4)
    monkeypatch.setattr(tuning, "listed_keys", 4)
    write("a", sample(20), chunks=1)
    assert "more than" in cli("info", "a").out
    stored = root_of(cli, "a", "--exact")["stored"]
    assert (stored["objects"], stored["complete"], stored["ratio_is_estimate"]) == (20, True, False)


def test_a_bad_index_gives_no_ratio(cli):
    write("a", sample(8), chunks=2, shards=4)
    flip("a/c/1", -1)
    assert "c/1" in root_of(cli, "a")["stored"]["error"]


def test_a_server_without_listings(cli, tmp_path):
    write("few", sample(8), chunks=2)
    zg.create_array("many", shape=(10**9,), dtype="uint8", chunks=1)
    with serve(tmp_path) as server:
        assert root_of(cli, f"{server.url}/few")["stored"]["objects"] == 4
        assert "cannot be listed" in root_of(cli, f"{server.url}/many")["stored"]["error"]


def blosc(name):
    return {"name": "blosc", "configuration": {"cname": name}}


@pytest.mark.parametrize(
    ("dtype", "compressors", "reason"),
    [
        ("uint16", "auto", None),
        ("float32", None, None),
        ("uint16", blosc("lz4"), None),
        ("uint16", blosc("zlib"), "blosc with zlib has no"),
        ("uint16", ["bz2", "crc32c"], "bz2 has no"),
        ("datetime64[s]", "auto", "CuPy cannot hold"),
    ],
)
def test_the_verdict_needs_no_gpu_and_is_what_a_read_does(cli, gpu, dtype, compressors, reason, monkeypatch):
    write("a", sample(64, dtype), chunks=16, compressors=compressors)
    route = zg.open_array("a", device="cuda", decode="device").explain().route
    monkeypatch.setattr("zarr_gpu.cuda.startup.start", lambda: pytest.fail("CUDA was started"))
    verdict = root_of(cli, "a")["gpu"]
    assert verdict["decodes"] == (route == "device") == (reason is None)
    assert (reason or "") in verdict["reason"]


def test_a_chunk_too_large_for_the_budget(cli):
    zg.create_array("a", shape=(1 << 30,), dtype="uint8", chunks=1 << 30)
    assert "memory budget" in root_of(cli, "a")["gpu"]["reason"]


def test_the_cost_of_a_crop_is_the_mean_over_all_its_places():
    random = np.random.default_rng(0)
    for _ in range(200):
        size = int(random.integers(1, 40))
        length, crop = int(random.integers(1, 50)), int(random.integers(1, size + 1))
        touched = [len(set(np.arange(start, start + crop) // length)) for start in range(size - crop + 1)]
        assert crop_cost((size,), (length,), (crop,), 2).chunks == pytest.approx(np.mean(touched))


@pytest.mark.parametrize("crop", [(64, 64, 64), (1, 512, 512), (1000, 1, 1), (5, 300, 20)])
def test_the_advice_is_near_the_best_of_all_powers_of_two(crop):
    shape = (1000, 2048, 2048)
    candidates = [lengths for lengths in itertools.product(2 ** np.arange(11), repeat=3) if np.prod(lengths) <= 1 << 17]
    least = min(crop_cost(shape, lengths, crop, 2).total for lengths in candidates)
    assert crop_cost(shape, best_chunks(shape, crop, 2), crop, 2).total <= 1.1 * least


def words_of(command):
    """As a shell would split it."""
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]


@pytest.mark.parametrize("name", ["plain", "-it's $(touch made) `x`", "new\nline\x1b[2J'!\u202e"])
def test_the_suggested_command_makes_the_better_layout(cli, name):
    values = sample((40, 128, 128))
    layout = {"chunks": (1, 128, 128), "filters": {"id": "delta", "dtype": "<u2"}, "compressors": "bz2"}
    zg.create_group("my store", zarr_format=2).create_array(name, data=values, **layout)
    better = cli("info", "my store", "--crop", "all,2,2", "--json").json["nodes"][1]["crop"]["better"]
    assert better["command"] in cli("info", "my store", "--crop", "all,2,2").out
    assert cli(*words_of(better["command"])[1:]).status == 0
    assert sorted(os.listdir()) == ["my store", "rechunked.zarr"]
    np.testing.assert_array_equal(zarr.open_array("rechunked.zarr")[...], values)
    after = root_of(cli, "rechunked.zarr", "--crop", "all,2,2")
    assert (after["chunks"], after["gpu"]["decodes"], after["crop"]["better"]) == (better["chunks"], True, None)


def test_a_crop_with_too_many_axes(cli):
    zg.create_group("g").create_array("a", data=sample(4))
    assert cli("info", "g", "--crop", "2,2").status == 0
    assert "does not suit" in cli("info", "g/a", "--crop", "2,2").err


@pytest.mark.parametrize("shape", [(), (0, 3), (2**61,) * 32])
def test_extreme_shapes(cli, shape):
    zg.create_group("g").create_array("a", shape=shape, dtype="uint8", chunks=(1,) * len(shape))
    result = cli("info", "g", "--crop", ",".join("1" * max(len(shape), 1)))
    assert (result.status, result.err) == (0, "")


def test_statistics_of_each_array_of_numbers(cli):
    values, root = sample((8, 9)), zg.create_group("g")
    for name, data in {"a": values, "nan": np.full(3, np.nan), "text": np.array(["x"]), "worn": values}.items():
        root.create_array(name, data=data, chunks=4)
    flip("g/worn/c/0/0", -1)
    result = cli("info", "g", "--statistics")
    assert result.status == 3
    for text in f"count 72, min {values.min()}, max {values.max()}", "(exact)", "only NaN", "c/0/0":
        assert text in result.out
    found, nan, text, _ = (node["statistics"] for node in cli("info", "g", "--statistics", "--json").json["nodes"][1:])
    assert (found["mean"], found["std"]) == pytest.approx((values.mean(), values.std()))
    assert list(found["percentiles"].values()) == pytest.approx(np.percentile(values, (1, 50, 99)))
    assert (nan["count"], nan["mean"], text) == (0, "NaN", None)
    assert cli("info", "g").status == 0
