import gzip
import zlib

import numpy as np
import pytest

from tests.decoders import deflate_streams
from tests.decoders.deflate_streams import GZIP_BITS, with_zlib
from tests.decoders.harness import MISSING, REJECTED, chain_of, decode, wrong_cases

GZIP = chain_of({"id": "gzip"})


@pytest.mark.parametrize("writer", deflate_streams.WRITERS)
def test_each_writers_streams(work, writer):
    assert wrong_cases(work, GZIP, deflate_streams.cases(3000, [writer])) == []


def test_long_streams_with_long_codes_and_the_farthest_distance(work):
    rng = np.random.default_rng(0)
    page = rng.bytes(300).ljust(32768, b"\0")
    datas = [page * 2 + b"!", np.minimum(rng.geometric(0.4, 70_000), 255).astype("u1").tobytes(), b"\xff" * 300_001]
    writers = [deflate_streams.WRITERS[name] for name in ("libdeflate 12", "gzip 9", "stored")]
    assert wrong_cases(work, GZIP, [(len(data), write(data), data) for data in datas for write in writers]) == []


def test_every_short_length(work):
    datas = [bytes(range(size)) for size in range(1, 70)]
    cases = [(len(data), with_zlib(data, bits=bits), data) for data in datas for bits in (15, GZIP_BITS)]
    assert wrong_cases(work, chain_of({"id": "zlib"}), cases) == []


def flipped(stream, at):
    changed = bytearray(stream)
    changed[at] ^= 1
    return bytes(changed)


def test_damage_and_too_many_blocks_are_rejected(work):
    data = bytes(range(200)) * 3
    member, plain = gzip.compress(data), zlib.compress(data)
    borrower = zlib.compressobj(wbits=-15, zdict=data[:300])
    second_half = gzip.compress(data[300:])
    reaching_back = second_half[:10] + borrower.compress(data[300:]) + borrower.flush() + second_half[-8:]
    damaged = {
        "crc": flipped(member, -8),
        "size": flipped(member, -4),
        "adler": flipped(plain, -1),
        "cut trailer": member[:-1],
        "cut block": member[:100],
        "only a header": member[:10],
        "trailing byte": plain + b"x",
        "too long": gzip.compress(data + b"x"),
        "too short": gzip.compress(data[:-1]),
        "a match into the member before": gzip.compress(data[:300]) + reaching_back,
        "a block for each byte": with_zlib(data, flush_bytes=1),
        "empty": b"",
    }
    *found, absent, valid = decode(work, GZIP, [*damaged.values(), MISSING, member], [len(data)] * (len(damaged) + 2))
    assert dict(zip(damaged, found, strict=True)) == dict.fromkeys(damaged, REJECTED)
    assert (absent, valid) == (MISSING, data)
