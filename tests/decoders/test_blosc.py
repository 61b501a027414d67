import itertools
import struct

import numcodecs
import numpy as np
import pytest
import tensorstore

from tests.decoders.blosc_frames import BIT, BYTE, NONE, assemble, compress, patched, shuffled
from tests.decoders.harness import MISSING, REJECTED, chain_of, decode, fetch, place, wrong_cases
from tests.decoders.samples import samples
from zarr_gpu.codecs.device_decoding import open_step
from zarr_gpu.codecs.shuffle import LAYOUT, rearrange

DATA = samples(8192)
COUNTS = DATA["counts"]
SHUFFLES = (NONE, BYTE, BIT)


def blosc(cname):
    return chain_of({"id": "blosc", "cname": cname})


def repeating(typesize, size):
    """Compressible under every shuffle, so that Blosc does not just copy it."""
    items = np.random.default_rng(typesize).integers(0, 256, (3, typesize), "u1")
    return items[np.arange(size) // 5 % 3].tobytes()[:size]


@pytest.mark.parametrize("cname", ["lz4", "lz4hc", "zstd"])
def test_every_shuffle_and_type_size_decodes_in_one_wave(work, cname):
    cases = []
    for shuffle, typesize in itertools.product(SHUFFLES, (1, 2, 3, 4, 8, 12, 16, 17, 255)):
        whole = 8 * typesize * (1 + 1024 // (8 * typesize))
        for size in (whole, whole + typesize - 1, whole + 3 * typesize + 1):
            data = repeating(typesize, size)
            cases.append(((shuffle, typesize, size), compress(data, cname, shuffle, typesize), data))
    assert sum(not frame[2] & 2 for _, frame, _ in cases) > 60
    assert wrong_cases(work, blosc(cname), cases) == []


@pytest.mark.parametrize("declared", ["lz4", "zstd"])
def test_frames_follow_their_own_headers_whatever_the_metadata_says(work, declared):
    cases = []
    for cname, shuffle, split in itertools.product(("lz4", "zstd"), SHUFFLES, (False, True)):
        for typesize, blocksize, size in ((2, 1024, 3001), (4, 516, 2100), (3, 408, 1297)):
            frame = assemble(COUNTS[:size], cname, shuffle, typesize, blocksize, split)
            cases.append(((cname, shuffle, split, typesize), frame, COUNTS[:size]))
    assert wrong_cases(work, blosc(declared), cases) == []


def test_copied_frames_raw_streams_and_trailing_bytes(work):
    half_random = DATA["random"][:3000] + bytes(3000)
    cases = [
        ("level 0", compress(COUNTS, level=0), COUNTS),
        ("incompressible", compress(DATA["random"], "zstd", BIT), DATA["random"]),
        ("copied by another compressor", compress(COUNTS, "zlib", level=0), COUNTS),
        ("one byte", compress(b"x"), b"x"),
        ("raw blocks", compress(half_random, "zstd", NONE, 1, 1001), half_random),
        ("only raw streams", assemble(DATA["random"], "lz4", BYTE, 2, 1026, True), DATA["random"]),
        ("trailing bytes", compress(COUNTS, typesize=2) + bytes(16), COUNTS),
    ]
    assert wrong_cases(work, blosc("lz4"), cases) == []
    for case in cases:
        assert wrong_cases(work, blosc("zstd"), [case]) == []


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(("blocksize", "typesize"), [(128, 65), (128, 2), (4096, 2)])
def test_the_smallest_blocks_decode_within_the_scratch(work, blocksize, typesize, trusted):
    data = np.arange(60, dtype="u1").repeat(200).tobytes()
    frame = compress(data, "zstd", NONE, typesize, blocksize)
    assert not frame[2] & 2
    assert decode(work, blosc("zstd"), [frame], [len(data)], trusted) == [data]


def test_large_frames_of_default_blocks_decode(work):
    data = COUNTS * 36 + b"odd"
    for cname, shuffle, declared in (("lz4", BYTE, "lz4"), ("zstd", BIT, "lz4")):
        assert decode(work, blosc(declared), [compress(data, cname, shuffle, 2)], [len(data)]) == [data]


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_chunks_that_tensorstore_writes_decode(work, cname):
    cases = []
    for shuffle, dtype in itertools.product(SHUFFLES, ("<u2", "<f8")):
        values = np.frombuffer(DATA["labels"], dtype)[:1001]
        compressor = {"id": "blosc", "cname": cname, "clevel": 5, "shuffle": shuffle, "blocksize": 0}
        metadata = {"shape": [1001], "chunks": [1001], "dtype": dtype, "compressor": compressor}
        array = tensorstore.open({"driver": "zarr", "kvstore": "memory://", "metadata": metadata}, create=True).result()
        array.write(values).result()
        cases.append(((shuffle, dtype), array.kvstore.read("0").result().value, values.tobytes()))
    assert wrong_cases(work, blosc(cname), cases) == []


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_damaged_frames_are_rejected_beside_valid_ones(work, cname):
    data = DATA["labels"][:3000]
    good = assemble(data, cname, BYTE, 2, 1024, True)
    (first,) = struct.unpack_from("<i", good, 16)
    (size,) = struct.unpack_from("<i", good, first)
    bad = {
        "empty": b"",
        "cut header": good[:15],
        "cut": good[:-1],
        "version": patched(good, 0, 3, "B"),
        "compressor version": patched(good, 1, 2, "B"),
        "reserved flag": patched(good, 2, good[2] | 8, "B"),
        "copied flag": patched(good, 2, good[2] | 2, "B"),
        "compressor without a device form": compress(data, "zlib"),
        "type size 0": patched(good, 3, 0, "B"),
        "uneven split": patched(good, 3, 3, "B"),
        "too long": compress(data + b"x", cname),
        "too short": compress(data[:-1], cname),
        "copied, too short": compress(data[:-1], level=0),
        "copied, cut": compress(data, level=0)[:-1],
        **{f"decoded size {value}": patched(good, 4, value) for value in (0, -1, 2999)},
        **{f"block size {value}": patched(good, 8, value) for value in (0, -1, 1, 512, 3002)},
        **{f"stored size {value}": patched(good, 12, value) for value in (0, -1, 20, len(good) - 1)},
        **{f"offset {value}": patched(good, 16, value) for value in (0, -1, len(good) - 3, 1 << 30)},
        **{f"stream size {value}": patched(good, first, value) for value in (0, -1, size - 1, len(good))},
        "stream": good[: first + 4] + b"\xff" * size + good[first + 4 + size :],
    }
    found = decode(work, blosc(cname), [good, *bad.values(), MISSING, good], [len(data)] * (len(bad) + 3))
    assert dict(zip(bad, found[1:-2], strict=True)) == dict.fromkeys(bad, REJECTED)
    assert [found[0], *found[-2:]] == [data, MISSING, data]


@pytest.mark.parametrize("shuffle", [BYTE, BIT])
@pytest.mark.parametrize("typesize", [1, 2, 3, 4, 8, 16])
def test_shuffling_forward_gives_what_blosc_unshuffles(work, shuffle, typesize):
    blocksize = 64 * typesize
    originals = [DATA["random"][: 2 * blocksize + rest] for rest in (0, 1, 8 * typesize + 1, 11 * typesize)]
    rows = place(work, originals)
    step = open_step(work, rows, rows.bounds)
    rearrange(work, step, work.upload(np.array([(blocksize, typesize, shuffle)], LAYOUT)), forward=True)
    for data, found in zip(originals, fetch(work, step.results(rows.bounds)), strict=True):
        blocks = [shuffled(data[at : at + blocksize], shuffle, typesize) for at in range(0, len(data), blocksize)]
        assert found == b"".join(blocks)
        assert numcodecs.Blosc().decode(assemble(data, "lz4", shuffle, typesize, blocksize, False)) == data
