import math

import pytest

import zarr_gpu as zg
from tests.cli.helpers import contents, flip, sample, write
from zarr_gpu import create_array
from zarr_gpu.array import Array
from zarr_gpu.cli import timing

BRIEFLY = ("--seconds", "1e-9")


def test_each_route_has_its_rows_and_nothing_is_written(cli, device):
    write("a", sample((32, 32)), chunks=(8, 8), shards=(16, 32))
    before = contents("a")
    rows = cli("bench", "a", "--device", device, "--crop", "4,4", *BRIEFLY, "--json").json["results"]
    routes = [("cpu", "host")] + [("cuda:0", decode) for decode in ("host", "device", "auto") if device != "cpu"]
    assert [(row["device"], row["decode"]) for row in rows[::2]] == routes
    for row in rows:
        assert row["bytes_per_second"] == pytest.approx(row["reads"] * math.prod(row["shape"]) * 2 / row["seconds"])
    assert {tuple(row["shape"][1:]) for row in rows[1::2]} == {(4, 4)}
    assert contents("a") == before


def test_a_codec_without_a_device_form_has_no_row_that_claims_one(cli, gpu):
    write("a", sample(64), compressors="bz2")
    result = cli("bench", "a", "--device", "cuda", *BRIEFLY)
    assert [line.split()[1:3] for line in result.out.splitlines()[2:-1:2]] == [["cpu", "host"], ["cuda:0", "host"]]
    assert "bz2 has no device form" in result.out


def test_reads_keep_to_the_stored_part_and_to_the_limit(cli, monkeypatch):
    array = zg.create_array("a", shape=(10**7, 10**7), dtype="uint8", chunks=(10, 10), durable=False)
    array[4000:4040, 8000:8040] = 1
    monkeypatch.setattr(timing, "MAX_READ_BYTES", 1600)
    monkeypatch.setattr(timing, "_READ_SHARE", math.inf)
    results = []
    for name in ("read", "read_boxes"):

        def watched(*arguments, method=getattr(Array, name)):  # noqa: B008
            results.append(method(*arguments))
            return results[-1]

        monkeypatch.setattr(Array, name, watched)
    rows = cli("bench", "a", "--crop", "8,8", *BRIEFLY, "--json").json["results"]
    assert (rows[0]["read"], rows[0]["shape"]) == ("blocks", [40, 40])
    assert all(values.any() and values.nbytes <= 1600 for values in results)


def test_reads_stop_growing_when_they_are_slow(cli):
    write("a", sample(4096), chunks=64)
    assert cli("bench", "a", *BRIEFLY, "--json").json["results"][0]["shape"] == [64]


def test_what_cannot_be_timed_is_refused(cli):
    zg.create_array("unwritten", shape=(10**5, 10**5), dtype="uint8")
    write("scalar", sample(()))
    write("damaged", sample(8))
    flip("damaged/c/0", 5)
    assert "no stored chunk" in cli("bench", "unwritten").err
    assert "past the limit" in cli("bench", "unwritten", "--crop", "all,all").err
    assert "no rate" in cli("bench", "scalar").err
    assert cli("bench", "damaged", "--json").json["error"]["type"] == "CorruptChunkError"
    assert cli("bench", "damaged", "--seconds", 0).status == 2


def test_a_simulated_gpu_is_named(cli, machine):
    create_array("a.zarr", data=[1, 2, 3])
    for device in ("cpu", "cuda"):
        result = cli("bench", "a.zarr", "--device", device, "--seconds", 0.01)
        assert (result.status, "a simulated GPU" in result.out) == (0, device == "cuda")
