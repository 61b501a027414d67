import itertools
import os
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.cli.helpers import contents, edit_document, flip, sample, write
from tests.stores.http_server import serve
from zarr_gpu.engine import inventory, verify
from zarr_gpu.tuning import tuning


def found(result):
    return sorted((problem["kind"], problem["path"], problem["key"]) for problem in result.json["problems"])


def sharding(chunks, codecs, location="end"):
    settings = {"chunk_shape": chunks, "codecs": codecs, "index_location": location}
    return {"name": "sharding_indexed", "configuration": settings}


CHECKED = ["bytes", "zstd", "crc32c"]
TRANSPOSE = {"name": "transpose", "configuration": {"order": [1, 0]}}
LAYOUTS = {
    "plain": {"chunks": (4, 3)},
    "v2": {"chunks": (4, 3), "zarr_format": 2, "compressors": "zlib"},
    "sharded": {"chunks": (4, 3), "shards": (8, 9)},
    "transposed": {"chunks": (8, 9), "filters": [TRANSPOSE], "serializer": sharding([3, 4], CHECKED, "start")},
    "nested": {"chunks": (8, 18), "serializer": sharding([8, 6], [sharding([4, 3], CHECKED)])},
    "rectilinear": {"chunks": (4, 3), "shards": ([4, 12], [3, 9, 9])},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_regions_listed_are_exactly_those_that_cannot_be_read(cli, layout, monkeypatch):
    monkeypatch.setattr(tuning, "listed_chunks", 5)
    monkeypatch.setattr(tuning, "listed_keys", 3)
    write("a", sample((14, 20)), **LAYOUTS[layout])
    intact = cli("verify", "a", "--json")
    assert (intact.status, intact.json["chunks"], intact.json["problems"]) == (0, 4 * 7, [])

    random = np.random.default_rng(1)
    files = sorted(path for path in contents("a") if path.name[0].isdigit())
    for file in [*random.choice(files, 6), files[-1]]:
        flip(file, random.integers(8, file.stat().st_size))
    before, result = contents("a"), cli("verify", "a", "--json")
    listed, unreadable, array = np.zeros((14, 20), int), np.zeros((14, 20), int), zg.open_array("a")
    for problem in result.json["problems"]:
        listed[tuple(slice(*ends) for ends in problem["region"])] += 1
    for y, x in itertools.product(range(0, 14, 4), range(0, 20, 3)):
        try:
            array[y, x]
        except zg.CorruptChunkError:
            unreadable[y : y + 4, x : x + 3] = 1
    assert result.status == 3
    np.testing.assert_array_equal(listed, unreadable)
    assert contents("a") == before


def test_each_kind_of_damage_is_named_by_its_key(cli):
    zarr.create_array("a", data=sample(40), chunks=(8,))
    Path("a/c/0").write_bytes(b"")
    os.truncate("a/c/1", 12)
    os.truncate("a/c/2", 1 << 40)
    os.remove("a/c/3")
    os.symlink("nowhere", "a/c/3")
    result = cli("verify", "a", "--json")
    assert found(result) == [
        ("chunk", "", "c/0"),
        ("chunk", "", "c/1"),
        ("chunk", "", "c/2"),
        ("unreadable", "", "c/3"),
    ]
    text = cli("verify", "a").out
    assert "c/0 [0:8]: is empty" in text
    assert "4 problems" in text
    assert "No checksum in 1 array" in text


@pytest.mark.parametrize("folder", ["c", "c/1"])
def test_a_folder_of_chunks_that_leads_nowhere_is_reported(cli, folder):
    write("a", sample((8, 8)), chunks=4)
    os.rename(f"a/{folder}", "unmounted")
    os.symlink("nowhere", f"a/{folder}")
    result = cli("verify", "a")
    assert (result.status != 0, f"a/{folder} is a link to nothing" in result.out) == (True, True)


def test_a_bad_index_does_not_hide_the_other_shards(cli):
    write("a", sample(48), chunks=4, shards=12)
    flip("a/c/0", -10)
    Path("a/c/1").write_bytes(b"")
    flip("a/c/3", 10)
    result = cli("verify", "a", "--json")
    assert found(result) == [("chunk", "", "c/3"), ("index", "", "c/0"), ("index", "", "c/1")]
    assert result.json["chunks"] == 6


@pytest.mark.parametrize("shards", [None, (40, 40)])
def test_a_vast_grid_costs_what_is_stored(cli, shards):
    array = zg.create_array("a", shape=(10**7, 10**7), dtype="uint8", chunks=(10, 10), shards=shards, durable=False)
    array[0, 0] = array[-1, -1] = 1
    last = max(path for path in contents("a/c"))
    flip(last, 5)
    Path("a/c/0/99999999999999999999999").write_bytes(b"outside the shape")
    Path("a/notes.txt").write_text("no chunk")
    result = cli("verify", "a", "--json")
    assert result.json["chunks"] == 2
    assert [problem["region"] for problem in result.json["problems"]] == [[[10**7 - 10, 10**7]] * 2]


def test_memory_does_not_follow_the_decoded_size(cli, monkeypatch):
    monkeypatch.setattr(tuning, "host_batch_bytes", 4 << 20)
    array = zg.create_array("a", shape=(256 << 20,), dtype="uint8", chunks=1 << 20, durable=False)
    array[: 1 << 20] = 1
    for number in range(1, 256):
        shutil.copy("a/c/0", f"a/c/{number}")
    zg.release_memory()
    tracemalloc.start()
    try:
        assert cli("verify", "a", "--json").json["chunks"] == 256
        assert tracemalloc.get_traced_memory()[1] < (16 + 6 * min(os.cpu_count(), 32)) << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("zarr_format", "array_file", "group_file"), [(3, "zarr.json", "zarr.json"), (2, ".zarray", ".zgroup")]
)
def test_bad_documents_do_not_hide_their_neighbours_or_members(cli, zarr_format, array_file, group_file):
    root = zarr.open_group("g", mode="w", zarr_format=zarr_format)
    for name in ("cut", "wrong", "sub/inner"):
        root.create_array(name, data=sample(4), chunk_key_encoding={"name": "v2", "separator": "."})
    Path("g/cut", array_file).write_text("{")
    edit_document(Path("g/wrong", array_file), shape="wide")
    for group in ("g", "g/sub"):
        Path(group, group_file).write_text("[]")
    os.truncate("g/sub/inner/0", 3)
    expected = [("chunk", "sub/inner", "0"), *(("metadata", path, None) for path in ("", "cut", "sub", "wrong"))]
    assert found(cli("verify", "g", "--json")) == expected


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_metadata_is_compared_with_the_documents(cli, zarr_format):
    root = zarr.open_group("g", mode="w", zarr_format=zarr_format)
    for name in ("same", "sub/grown", "gone"):
        root.create_array(name, data=sample(4))
    zarr.consolidate_metadata("g/sub")
    zarr.consolidate_metadata("g")
    assert cli("verify", "g").status == 0
    zarr.open_array("g/sub/grown").resize(9)
    zarr.create_array("g/new", data=sample(4), zarr_format=zarr_format)
    shutil.rmtree("g/gone")
    assert found(cli("verify", "g", "--json")) == [
        ("stale", path, None) for path in ("gone", "new", "sub/grown", "sub/grown")
    ]


def test_a_bad_consolidated_copy_does_not_hide_the_arrays(cli):
    zg.create_group("g", zarr_format=2).create_array("a", data=sample(4))
    Path("g/.zmetadata").write_text("{")
    result = cli("verify", "g", "--json")
    assert (found(result), result.json["chunks"]) == ([("metadata", "", None)], 1)


def test_an_unknown_codec_is_unchecked_and_no_pass(cli):
    write("a", sample(4, "uint8"))
    edit_document("a/zarr.json", codecs=[{"name": "bytes"}, {"name": "mystery"}])
    result = cli("verify", "a", "--json")
    assert (result.status, found(result)) == (3, [("unchecked", "", None)])


def test_n5_keys_are_reversed(cli):
    import tensorstore

    metadata = {"dimensions": [9, 2], "blockSize": [3, 2], "dataType": "uint16", "compression": {"type": "gzip"}}
    spec = {"driver": "n5", "kvstore": f"file://{os.getcwd()}/n/a", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(sample((9, 2))).result()
    Path("n/attributes.json").write_text("{}")
    shutil.copytree("n/a", "n/b")
    Path("n/b/attributes.json").write_text("{")
    flip("n/a/2/0", -6)
    result = cli("verify", "n", "--json")
    assert found(result) == [("chunk", "a", "2/0"), ("metadata", "b", None)]
    assert result.json["problems"][-1]["region"] == [[0, 2], [6, 9]]


@pytest.mark.parametrize("values", [np.array(7), np.array(["a", "bc"], "T")], ids=["0-d", "text"])
def test_scalars_and_strings(cli, values):
    write("a", values)
    assert cli("verify", "a", "--json").json["chunks"] == 1
    flip(next(path for path in contents("a") if path.name != "zarr.json"), 6)
    assert [kind for kind, *_ in found(cli("verify", "a", "--json"))] == ["chunk"]


def test_a_member_that_a_zip_cannot_inflate_does_not_hide_the_others(cli):
    write("a", sample(3000), chunks=1000, compressors=None)
    os.truncate("a/c/2", 5)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(contents("a")):
            archive.write(path, path.relative_to("a"))
    flip("a.zip", 300)
    assert [key for *_, key in sorted(found(cli("verify", "a.zip", "--json")), key=lambda row: row[2])] == [
        "c/0",
        "c/2",
    ]


def test_a_server_without_listings_is_asked_for_each_key(cli, tmp_path):
    root = zg.create_group("g")
    root.create_array("a", shape=(40,), dtype="uint8", chunks=2, shards=4)[:20] = 1
    root.create_array("vast", shape=(10**12,), dtype="uint8", chunks=1)
    flip("g/a/c/3", 5)
    with serve(tmp_path) as server:
        assert found(cli("verify", f"{server.url}/g", "--json")) == [("unchecked", "", None)]
        zg.consolidate_metadata("g")
        result = cli("verify", f"{server.url}/g", "--json")
    assert (found(result), result.json["chunks"]) == ([("chunk", "a", "c/3"), ("unchecked", "vast", None)], 10)


def test_a_server_that_has_gone_is_not_asked_for_every_chunk(cli, tmp_path, monkeypatch):
    write("a", sample(100), chunks=1)
    with serve(tmp_path) as server:

        def list_then_fail(*arguments):
            objects = list(inventory.stored_objects(*arguments))
            server.faults.extend([500] * 10_000)
            return objects

        monkeypatch.setattr(verify, "stored_objects", list_then_fail)
        result = cli("verify", f"{server.url}/a", "-O", "retry_seconds=0", "--json")
    assert [kind for kind, *_ in found(result)] == ["unchecked", *["unreadable"] * 4]


def test_a_shard_that_changes_meanwhile_is_not_called_damaged(cli, tmp_path, monkeypatch):
    array, decode = write("a", sample(8), chunks=2, shards=8), verify._decode

    def rewrite_then_decode(*arguments):
        array[:2] = 0
        return decode(*arguments)

    monkeypatch.setattr(verify, "_decode", rewrite_then_decode)
    with serve(tmp_path) as server:
        (problem,) = cli("verify", f"{server.url}/a", "--json").json["problems"]
    assert (problem["kind"], problem["cause"]) == ("unreadable", "it was replaced while it was being checked")


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize("checksum", [True, False])
def test_a_checksum_within_a_compressed_shard_counts(cli, checksum):
    inner = [zarr.codecs.BytesCodec(), zarr.codecs.ZstdCodec(checksum=checksum)]
    zarr.create_array("a", data=sample(8), serializer=zarr.codecs.ShardingCodec(chunk_shape=(4,), codecs=inner))
    assert cli("verify", "a", "--json").json["arrays_without_checksum"] == (not checksum)
