import itertools

import numpy as np
import pytest

from tests.decoders.harness import MISSING, REJECTED, chain_of, decode, wrong_cases
from tests.decoders.samples import samples
from tests.decoders.zstd_frames import assembled, compress, flushed, large_cases, small_cases
from zarr_gpu.codecs.device_decoding import Load
from zarr_gpu.codecs.zstd import device as zstd
from zarr_gpu.limits import GiB, KiB, MiB

CHAIN = chain_of({"id": "zstd"})
TEXT = samples(6000)["text"]


@pytest.fixture(params=["thread block per chunk", "waves"])
def plan(request, monkeypatch):
    """Waves are for large chunks, which the simulator cannot afford."""
    if request.param == "waves":
        monkeypatch.setattr(zstd, "plan_execution", lambda load, processors: (2, 4 * KiB))
        monkeypatch.setattr(zstd, "STREAM_SCRATCH_BYTES", zstd.STREAM_SCRATCH_BYTES + 16 * KiB)


@pytest.mark.usefixtures("plan")
def test_frames_of_every_kind_decode(work):
    assert wrong_cases(work, CHAIN, small_cases(9000, (-5, 3, 19))) == []


@pytest.mark.usefixtures("plan")
def test_frames_with_whole_blocks_decode(work):
    assert wrong_cases(work, CHAIN, large_cases()) == []


def test_literals_and_records_fit_together_in_the_densest_frames(work):
    layouts = itertools.product((1, 3, 801), (1, 2, 14), range(8, 14))
    cases = [(str(layout), *assembled([(layout[0], 0, 0)] * layout[1], layout[2])) for layout in layouts]
    assert wrong_cases(work, CHAIN, cases) == []


@pytest.mark.parametrize("size", [6000, 64 * KiB, MiB])
def test_trusted_chunks_do_reach_nvcomp(work, machine, size):
    assert decode(work, CHAIN, [compress(bytes(size))] * 3, [size] * 3, trusted=True) == [bytes(size)] * 3
    assert machine.launches["nvcompZstdDecompress"] == 1


def test_one_large_chunk_is_spread_over_the_gpu(work, monkeypatch):
    monkeypatch.setattr(work.gpu, "processors", 132)
    data = b"".join(samples(3000).values()) * 15
    assert zstd.plan_execution(Load(1, len(data), len(data)), 132)[1]
    assert decode(work, CHAIN, [compress(data, write_checksum=1)], [len(data)]) == [data]


@pytest.mark.usefixtures("plan")
def test_damaged_and_unsupported_frames_are_rejected_beside_valid_ones(work):
    good, streamed = compress(TEXT), flushed(TEXT, 2000)
    distant = flushed(TEXT, 500)
    bad = {
        "empty": b"",
        "cut": good[:-1],
        "trailing byte": good + b"\0",
        "too long": compress(TEXT + b"x"),
        "too long, undeclared": flushed(TEXT + TEXT, 9000),
        "too short": compress(TEXT[:-1]),
        "checksum": compress(TEXT, write_checksum=1)[:-4] + b"abcd",
        "first frame's checksum": compress(TEXT[:99], write_checksum=1)[:-4] + b"abcd" + compress(TEXT[99:]),
        "dictionary": good[:4] + bytes([good[4] | 1, 7]) + good[5:],
        "window too large": streamed[:5] + b"\xff" + streamed[6:],
        "block larger than the window": streamed[:5] + b"\x00" + streamed[6:],
        "match from beyond the window": distant[:5] + b"\x00" + distant[6:],
        "too many blocks": flushed(TEXT, 10),
    }
    found = decode(work, CHAIN, [good, *bad.values(), good], [len(TEXT)] * (len(bad) + 2))
    assert dict(zip(bad, found[1:-1], strict=True)) == dict.fromkeys(bad, REJECTED)
    assert found[0] == found[-1] == TEXT


def test_a_chunk_past_the_decoders_reach_is_rejected(work, monkeypatch):
    monkeypatch.setattr(zstd, "MAX_CHUNK", 8000)
    originals = [np.random.default_rng(3).bytes(9000), b"ab" * 4500, TEXT]
    blobs = [flushed(data, 9000) for data in originals]
    assert decode(work, CHAIN, blobs, [len(data) for data in originals]) == [REJECTED, REJECTED, TEXT]


def test_nvcomp_decodes_trusted_frames_and_their_sizes_are_compared(work):
    two_frames = compress(TEXT[:100]) + compress(TEXT[100:])
    blobs = [compress(TEXT), MISSING, two_frames, REJECTED, compress(TEXT[:-1]), b"", flushed(TEXT, 1000)]
    expected = [TEXT, MISSING, REJECTED, REJECTED, REJECTED, REJECTED, TEXT]
    assert decode(work, CHAIN, blobs, [len(TEXT)] * len(blobs), trusted=True) == expected


@pytest.mark.parametrize("small", [0, 3, 40])
@pytest.mark.parametrize("count", [1, 2, 7, 59, 60, 5000])
@pytest.mark.parametrize("size", [1, 1023, 64 * KiB, 513 * KiB, MiB + 1, 32 * MiB, GiB // 2])
def test_scratch_bound_covers_the_plan_for_a_large_gpu(monkeypatch, small, count, size):
    monkeypatch.setattr(zstd._Run, "_waves", lambda *_: None)

    class Counter:
        gpu, taken = type("Gpu", (), {"processors": 132}), 0

        def allocate(self, nbytes):
            self.taken += nbytes + zstd.ALLOCATION_BYTES
            return 0

        zeros = allocate

        def launch_packed(self, *arguments):
            pass

        overlap = launch_packed

    counter, sizes = Counter(), [size] * count + [min(size, 500 * KiB)] * small
    load = Load(len(sizes), sum(sizes), size)
    zstd.ZstdDecompressor().decompress(counter, zstd.Streams(count=load.streams), load)
    assert 0 < counter.taken <= zstd.ZstdDecompressor().scratch_bound(*load)
    assert counter.taken <= sum(zstd.ZstdDecompressor().scratch_bound(1, each, each) for each in sizes)
