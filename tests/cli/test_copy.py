import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr

from tests.cli.helpers import contents, sample, write
from zarr_gpu.cli.commands import copy

VALUES = sample((16, 24))


def inner_codecs(folder):
    codecs = json.loads(Path(folder, "zarr.json").read_text())["codecs"]
    return codecs[0]["configuration"]["codecs"] if codecs[0]["name"] == "sharding_indexed" else codecs


@pytest.mark.parametrize("source", ["old", "old.zip"])
def test_a_v2_hierarchy_becomes_v3_in_a_new_layout(cli, device, source):
    root = zarr.open_group("old", mode="w", zarr_format=2, attributes={"title": "scan"})
    root.create_array("raw/0", data=VALUES, chunks=(3, 24))
    root.create_array("time", data=np.arange(5.0))
    shutil.make_archive("old", "zip", "old")
    result = cli("copy", source, "new", "--chunks", "all,4", "--shards", "16x8", "--device", device, "--json")
    assert (result.status, result.json["target"]) == (0, os.path.abspath("new"))
    new = zarr.open_group("new", mode="r", zarr_format=3)
    assert (dict(new.attrs), new["raw/0"].chunks, new["raw/0"].shards) == ({"title": "scan"}, (16, 4), (16, 8))
    np.testing.assert_array_equal(new["raw/0"][...], VALUES)
    np.testing.assert_array_equal(new["time"][...], np.arange(5.0))


def test_n5_into_a_zip_of_v2(cli):
    metadata = {"dimensions": [16, 24], "blockSize": [5, 5], "dataType": "uint16", "compression": {"type": "gzip"}}
    spec = {"driver": "n5", "kvstore": f"file://{os.getcwd()}/n", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(VALUES).result()
    assert cli("copy", "n", "new.zip", "--zarr-format", 2, "--compressor", "gzip:1", "--no-filters").status == 0
    with zarr.storage.ZipStore("new.zip", mode="r") as store:
        np.testing.assert_array_equal(zarr.open_array(store, mode="r", zarr_format=2)[...], VALUES.T)


@pytest.mark.parametrize(
    ("words", "names", "settings"),
    [
        ([], ["transpose", "bytes", "gzip"], {}),
        (["--compressor", "none", "--no-filters"], ["bytes"], {}),
        (["--compressor", "zstd:7"], ["transpose", "bytes", "zstd", "crc32c"], {"level": 7}),
        (["--compressor", "blosc-lz4:2"], ["transpose", "bytes", "blosc", "crc32c"], {"cname": "lz4", "clevel": 2}),
        (["--compressor", '{"name": "zstd"}'], ["transpose", "bytes", "zstd"], {}),
    ],
)
def test_codecs_are_kept_or_replaced(cli, words, names, settings):
    transpose = {"name": "transpose", "configuration": {"order": [1, 0]}}
    write("a", VALUES, chunks=(4, 4), shards=(8, 8), filters=[transpose], compressors="gzip")
    assert cli("copy", "a", "b", *words).status == 0
    codecs = inner_codecs("b")
    assert [codec["name"] for codec in codecs] == names
    assert {name: codecs[2]["configuration"][name] for name in settings} == settings
    assert zarr.open_array("b").shards == (8, 8)
    np.testing.assert_array_equal(zarr.open_array("b")[...], VALUES)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["a", "--overwrite"], "own source"),
        (["link", "--overwrite"], "own source"),
        (["a/inside"], "own source"),
        ([".", "--overwrite"], "own source"),
        ([""], "empty"),
        (["taken"], "--overwrite"),
        (["taken", "--overwrite", "--chunks", "2,2,2"], "chunks"),
        (["taken", "--overwrite", "--compressor", "zstd:99999"], "level"),
        (["new", "--compressor", "rar"], "expected zstd"),
        (["new", "--compressor", "[1]"], "expected zstd"),
        (["new", "--compressor", '["mystery"]'], "mystery"),
        (["new", "--chunks", "3,3", "--shards", "4,4"], "divide"),
        (["new", "--zarr-format", "2", "--shards", "auto"], "no shards; use --zarr-format 3"),
        (["new", "--rank", "2", "--world-size", "2"], "rank"),
        (["new", "--device", "cuda:99"], "cuda"),
    ],
)
def test_a_mistake_changes_nothing(cli, words, text):
    write("a", VALUES)
    write("taken", sample(3))
    os.symlink("a", "link")
    before, result = contents("."), cli("copy", "a", *words)
    assert result.status in (1, 2)
    assert text in result.err.splitlines()[-1]
    assert contents(".") == before


@pytest.fixture(params=[["new"], ["new", "--resume"], ["new.zip"], ["new", "--zarr-format", "2"]], ids=" ".join)
def interrupted(request, cli, monkeypatch):
    """The words of a copy of "g" that stopped after its first array."""

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    root = zarr.open_group("g", mode="w")
    for name in "abc":
        root.create_array(name, data=VALUES)
    with monkeypatch.context() as patch:
        patch.setattr(copy.output, "progress", lambda label: nullcontext(interrupt))
        assert cli("copy", "g", *request.param).status == 130
    return [word for word in request.param if word != "--resume"]


def assert_holds(target, values):
    group = zarr.open_group(zarr.storage.ZipStore(target) if target.endswith(".zip") else target, mode="r")
    assert dict(group.attrs) == {}
    for name in "abc":
        np.testing.assert_array_equal(group[name][...], values)


def test_an_interrupted_copy_is_known_as_such_and_can_be_finished(cli, interrupted):
    assert [problem["kind"] for problem in cli("verify", interrupted[0], "--json").json["problems"]] == ["unfinished"]
    result = cli("copy", "g", *interrupted)
    assert (result.status, "--resume" in result.err) == (1, True)
    assert cli("copy", "g", *interrupted, "--resume").status == 0
    assert_holds(interrupted[0], VALUES)


def test_overwriting_keeps_nothing_of_an_interrupted_copy(cli, interrupted):
    for name in "abc":
        zarr.open_array(f"g/{name}")[...] = VALUES + 1
    assert cli("copy", "g", *interrupted, "--overwrite").status == 0
    assert_holds(interrupted[0], VALUES + 1)


def test_a_mistake_in_an_overwrite_leaves_an_interrupted_copy_to_be_finished(cli, interrupted):
    assert cli("copy", "g", *interrupted, "--overwrite", "--chunks", "1,1,1,1,1").status == 1
    assert cli("copy", "g", *interrupted, "--resume").status == 0
    assert_holds(interrupted[0], VALUES)


def test_a_damaged_target_can_be_overwritten(cli):
    write("a", VALUES)
    write("b", VALUES + 1)
    Path("b/zarr.json").write_text("{")
    assert cli("copy", "a", "b", "--overwrite").status == 0
    np.testing.assert_array_equal(zarr.open_array("b")[...], VALUES)


def test_a_copy_into_a_v2_group_is_a_member_of_it(cli):
    zarr.open_group("g", mode="w", zarr_format=2).create_array("a", data=VALUES)
    assert cli("copy", "g/a", "g/b", "--compressor", "gzip").status == 0
    np.testing.assert_array_equal(zarr.open_group("g")["b"][...], VALUES)


def test_jobs_share_a_copy(cli):
    write("a", VALUES, chunks=(4, 4))
    assert [cli("copy", "a", "b", "--rank", rank, "--world-size", 2).status for rank in (1, 0)] == [0, 0]
    np.testing.assert_array_equal(zarr.open_array("b")[...], VALUES)
