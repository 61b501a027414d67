"""Each target damages a wave of inputs, and checks that whatever the device accepts, the host decodes alike."""

import itertools
from functools import cache, partial
from unittest import mock

import numcodecs
import numpy as np

from tests.decoders import blosc_frames, deflate_streams, harness, shards, zstd_frames
from tests.decoders.harness import MISSING, REJECTED, chain_of
from tests.decoders.samples import samples
from zarr_gpu.codecs.shard_index import check_entries
from zarr_gpu.codecs.zstd import device as zstd
from zarr_gpu.errors import CorruptChunkError

WAVE_CASES = 50
SAMPLE_BYTES = 6000


def pick(rng, options):
    return options[rng.integers(len(options))]


def mutate(blob, rng):
    """Mostly small changes, often near an end, where headers and checksums are."""
    blob = bytearray(blob)
    for _ in range(pick(rng, [0, 1, 1, 1, 1, 1, 2, 2, 5])):
        if not blob:
            break
        at = int(rng.integers(min(len(blob), pick(rng, [24, 120, len(blob), len(blob)]))))
        at = len(blob) - 1 - at if rng.random() < 0.15 else at
        kind = rng.integers(14)
        if kind < 7:
            blob[at] ^= 1 << int(rng.integers(8))
        elif kind < 9:
            blob[at] = pick(rng, [0, 255, int(rng.integers(256))])
        elif kind < 10:
            blob[at : at + 8] = rng.bytes(len(blob[at : at + 8]))
        elif kind < 11:
            word = pick(rng, [0, 2**31 - 1, 2**31, 2**32 - 1, len(blob) - 1, len(blob), len(blob) + 1])
            blob[at & ~3 : (at & ~3) + 4] = word.to_bytes(4, "little")
        elif kind < 12:
            blob[at:at] = rng.bytes(pick(rng, [1, 4, 16]))
        else:
            del blob[at : at + pick(rng, [1, 8, len(blob)])]
    return bytes(blob)


def verdict(found, expected, blob):
    if found == REJECTED:
        return "rejected by both" if expected == REJECTED else "left to the host"
    assert found == expected, (
        f"the device accepts {blob.hex()}, and the host {'rejects' if expected == REJECTED else 'differs'}"
    )
    return "decoded alike"


def on_host(chain, blob, size):
    try:
        return chain.decode(np.frombuffer(blob, np.uint8), (size // chain.stored_dtype.itemsize,)).tobytes()
    except CorruptChunkError:
        return REJECTED


def compare(work, rng, chain, cases):
    """`cases` are (stored, decoded size)."""
    chosen = [pick(rng, cases) for _ in range(WAVE_CASES)]
    blobs, sizes = [mutate(blob, rng) for blob, _ in chosen], [size for _, size in chosen]
    *found, absent = harness.decode(work, chain, [*blobs, MISSING], [*sizes, sizes[0]], bounded=False)
    assert absent == MISSING
    return [verdict(got, on_host(chain, blob, size), blob) for got, blob, size in zip(found, blobs, sizes, strict=True)]


@cache
def zstd_cases():
    cases = zstd_frames.small_cases(SAMPLE_BYTES, (-5, 1, 3, 19))
    return [(blob, len(data)) for name, blob, data in cases if "first" not in name or len(data) > 500]


def fuzz_zstd(work, rng):
    plan = pick(rng, [(4, 0), (2, 4096)])
    with mock.patch.object(zstd, "plan_execution", return_value=plan):
        return compare(work, rng, chain_of({"id": "zstd"}), zstd_cases())


@cache
def blosc_cases():
    cases = []
    layouts = [(1, 700, False), (2, 512, True), (3, 408, True), (4, 1024, True), (8, 1024, False), (24, 384, False)]
    datas = itertools.cycle(data[:2500] for data in samples(SAMPLE_BYTES).values())
    for cname, shuffle, layout in itertools.product(("lz4", "zstd"), range(3), layouts):
        cases.append(blosc_frames.assemble(next(datas), cname, shuffle, *layout))
        cases.append(blosc_frames.compress(next(datas), cname, shuffle, *layout[:2]))
    return [(frame, 2500) for frame in cases]


def fuzz_blosc(work, rng):
    return compare(work, rng, chain_of({"id": "blosc", "cname": pick(rng, ["lz4", "zstd"])}), blosc_cases())


@cache
def deflate_cases():
    return [(blob, len(data)) for size in (100, 2000) for _, blob, data in deflate_streams.cases(size)]


def fuzz_deflate(work, rng):
    return compare(work, rng, chain_of({"id": "gzip"}), deflate_cases())


@cache
def sample_arrays():
    return [np.frombuffer(data[:size], np.uint8) for data in samples(SAMPLE_BYTES).values() for size in (24, 1680)]


def fuzz_chains(chains, work, rng):
    codecs = pick(rng, chains)
    encoded = []
    for values in sample_arrays():
        data = values
        for codec in codecs:
            data = numcodecs.get_codec(codec).encode(data)
        encoded.append((bytes(data), values.nbytes))
    return compare(work, rng, chain_of(*codecs), encoded)


def fuzz_filters(work, rng):
    """Any bytes of the right length are a filter's valid input."""
    chain = pick(rng, filter_chains())
    stored = chain.forms((1680 // chain.stored_dtype.itemsize,))[-1].size
    cases = [(data[:stored], 1680) for data in samples(8 * 1680).values()]
    return compare(work, rng, chain, cases)


@cache
def filter_chains():
    chains = [chain_of({"id": "shuffle", "elementsize": size}) for size in (2, 3, 4, 8, 11, 2000)]
    for one, other in itertools.product(("i1", ">u2", "<i4", "<u8", "<f2", ">f4", "<f8"), repeat=2):
        chains.append(chain_of({"id": "delta", "dtype": one, "astype": other}))
        chains.append(chain_of({"id": "astype", "decode_dtype": one, "encode_dtype": other}))
        chains.append(chain_of({"id": "fixedscaleoffset", "dtype": one, "astype": other, "scale": 3, "offset": 0.5}))
    for dtype in ("i1", "u2", "i8", "u8", "f2", "f4", "f8"):
        chains += [harness.scale_offset_chain(dtype, scale, 7) for scale in (1, 2)]
    return chains


def on_host_index(level, shard, entry, bound):
    index_bytes = level.index_bytes(4)
    if len(shard) < index_bytes:
        return REJECTED
    index = np.frombuffer(shard[:index_bytes] if level.index_at_start else shard[-index_bytes:], np.uint8)
    try:
        table = level.index_chain.decode(index, (4, 2))[entry : entry + 1].astype(np.int64)
        offset, size = table[0].tolist()
        if (offset, size) == (-1, -1):
            return MISSING
        check_entries(table, len(shard), index_bytes, level.index_at_start)
    except CorruptChunkError:
        return REJECTED
    return shard[offset : offset + size] if offset >= 0 and 0 <= size <= bound else REJECTED


def fuzz_shard_index(work, rng):
    level = shards.level_of(*(rng.random(3) < (0.5, 0.5, 0.25)).tolist())
    blobs = [mutate(shards.shard_of(level, [rng.bytes(9), None, b"x", rng.bytes(30)]), rng) for _ in range(WAVE_CASES)]
    wanted = list(itertools.product(range(WAVE_CASES), range(4)))
    work.reset()
    found = shards.look_up(work, level, blobs, [4] * WAVE_CASES, wanted, 32)
    return [
        verdict(got, on_host_index(level, blobs[shard], entry, 32), blobs[shard])
        for got, (shard, entry) in zip(found, wanted, strict=True)
    ]


LZ4, ZSTD, CRC32C, BLOSC = ({"id": name} for name in ("lz4", "zstd", "crc32c", "blosc"))
TARGETS = {
    "zstd": fuzz_zstd,
    "lz4": partial(fuzz_chains, [[LZ4]]),
    "blosc": fuzz_blosc,
    "deflate": fuzz_deflate,
    "crc32c": partial(fuzz_chains, [[CRC32C], [CRC32C | {"location": "start"}]]),
    "stacked": partial(fuzz_chains, [[CRC32C, LZ4], [LZ4, ZSTD], [ZSTD, BLOSC], [BLOSC, LZ4], [ZSTD, ZSTD]]),
    "shard-index": fuzz_shard_index,
    "filters": fuzz_filters,
}
