"""Our LZ4 and zstd encoders. The reference libraries decode what they write, and so do our own decoders."""

import os

import numcodecs
import numpy as np
import pytest

from tests.decoders import harness
from tests.decoders.samples import samples
from zarr_gpu.codecs.device_encoding import DeviceRanges, back_to_back
from zarr_gpu.codecs.lz4 import LZ4
from zarr_gpu.codecs.zstd.device import ZSTD
from zarr_gpu.cuda import budget
from zarr_gpu.limits import KiB

FUZZ_CASES = int(os.environ.get("ZARR_GPU_FUZZ_CASES", "300")) // 5
both = pytest.mark.parametrize("compressor", [LZ4, ZSTD], ids=lambda compressor: compressor.name)


@pytest.fixture
def work(gpu):
    with budget.lease(gpu, 0, 0) as lease:
        yield lease.work


def compressed(work, compressor, blobs):
    """Each blob starts at another alignment. LZ4 blocks get the size that numcodecs puts before them."""
    work.reset()
    skews = np.arange(len(blobs)) % 5
    addresses = [work.upload(np.frombuffer(bytes(skew) + blob, "u1")) for skew, blob in zip(skews, blobs, strict=True)]
    streams = compressor.compress(work, DeviceRanges.whole(addresses + skews, np.array(list(map(len, blobs)))))
    data = work.download(back_to_back(work, streams), streams.sizes.sum(), "u1")
    work.wait()
    found = [part.tobytes() for part in np.split(data, streams.chunk_sizes.cumsum()[:-1])]
    prefixes = [len(blob).to_bytes(4, "little") if compressor is LZ4 else b"" for blob in blobs]
    return [prefix + stream for prefix, stream in zip(prefixes, found, strict=True)]


def assert_round_trip(work, compressor, blobs):
    """Returns the compressed sizes."""
    streams, reference = compressed(work, compressor, blobs), numcodecs.get_codec({"id": compressor.name})
    assert [n for n, blob in enumerate(blobs) if reference.decode(streams[n]) != blob] == []
    assert all(len(stream) <= compressor.room(len(blob)) + 4 for stream, blob in zip(streams, blobs, strict=True))
    cases = list(zip(range(len(blobs)), streams, blobs, strict=True))
    assert harness.wrong_cases(work, harness.chain_of({"id": compressor.name}), cases) == []
    return list(map(len, streams))


@both
def test_samples_compress_about_as_well_as_with_the_reference(work, compressor):
    named = samples(24 * KiB)
    reference = numcodecs.LZ4() if compressor is LZ4 else numcodecs.Zstd(1)
    sizes = dict(zip(named, assert_round_trip(work, compressor, list(named.values())), strict=True))
    assert [name for name, data in named.items() if sizes[name] > 1.15 * len(reference.encode(data)) + 32] == []


@both
def test_every_short_length(work, compressor):
    rng = np.random.default_rng(0)
    sizes = [*range(1, 40), 63, 64, 65, 255, 256, 270, 1023, 1024, 4095, 4096]
    makers = bytes, rng.bytes, lambda size: rng.geometric(0.3, size).astype("u1").tobytes()
    assert_round_trip(work, compressor, [make(size) for size in sizes for make in makers])


@both
def test_streams_of_several_blocks_and_distances_at_the_limit(work, compressor):
    rng, block = np.random.default_rng(0), ZSTD.segment_bytes
    page = rng.bytes(100)
    blobs = [bytes(block + extra) for extra in (-1, 0, 1, 3, 4)]
    blobs += [(page + bytes(distance - 100)) * 3 for distance in (65535, 65536, 65537)]
    blobs += [bytes(block - 50) + page * 700, bytes(block - 9) + rng.bytes(300), samples(2 * block + 77)["periodic"]]
    assert_round_trip(work, compressor, blobs)


def test_huffman_trees_of_each_shape(work):
    """Too deep for the format; of equal weights, for which FSE has no code; and with the last symbol alone."""
    rng, fibonacci = np.random.default_rng(0), [1, 1]
    while len(fibonacci) < 20:
        fibonacci.append(sum(fibonacci[-2:]))
    counts = [
        np.concatenate([fibonacci[:12], np.full(100, 200)]),
        np.array(fibonacci),
        np.append(np.full(192, 20), 1280),
        np.full(64, 30),
        np.full(256, 8),
        rng.integers(1, 40, 256) ** 2 // 20 + 1,
        np.bincount([0] * 70 + [255] * 30),
    ]
    blobs = [rng.permutation(np.arange(len(each)).repeat(each)).astype("u1").tobytes() for each in counts]
    assert_round_trip(work, ZSTD, blobs)


def test_literals_and_sequences_share_the_scratch_at_its_fullest(work):
    """Matches of four bytes back to back, since no pair of words comes twice."""
    vocabulary = np.random.default_rng(0).integers(0, 256, (128, 4), "u1")
    blob = vocabulary[np.arange(1, 128, 2).repeat(128).cumsum() % 128].tobytes()
    assert max(assert_round_trip(work, ZSTD, [blob, blob[:-1], blob[:-3]])) < len(blob) / 2


@both
def test_the_same_input_gives_the_same_bytes(work, compressor):
    assert len(set(compressed(work, compressor, [samples(4 * KiB)["text"]] * 6))) == 1


def random_stream(rng):
    """Literals of a random alphabet among copies, of which many repeat a recent distance."""
    size, data = int(2 ** rng.uniform(0, 13.5)), bytearray()
    symbols, skew = rng.permutation(256)[: rng.integers(1, 257)].astype("u1"), rng.uniform(0.003, 0.9)
    distances, (literal_bits, match_bits) = [1, 4, 8], rng.uniform(0, 9, 2)
    while len(data) < size:
        data += symbols[rng.geometric(skew, int(2 ** rng.uniform(0, literal_bits)) - bool(data)) % len(symbols)].data
        distances.append(distances[-rng.integers(1, 4)] if rng.random() < 0.5 else rng.integers(1, len(data) + 1))
        length = 3 + int(2 ** rng.uniform(0, match_bits))
        data += (data[-distances[-1] :] * (length // min(distances[-1], len(data)) + 1))[:length]
    return bytes(data[:size])


@both
def test_fuzz_streams(work, compressor):
    rng = np.random.default_rng(0)
    assert_round_trip(work, compressor, [random_stream(rng) for _ in range(FUZZ_CASES)])
