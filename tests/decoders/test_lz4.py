import numcodecs

from tests.decoders.harness import MISSING, REJECTED, chain_of, decode, wrong_cases
from tests.decoders.samples import samples

CHAIN = chain_of({"id": "lz4"})
encode = numcodecs.LZ4().encode


def test_blocks_of_every_kind_decode(work):
    lengths = (1, 4, 5, 12, 13, 15, 16, 270, 271, 70_000)
    cases = [((name, n), encode(data[:n]), data[:n]) for name, data in samples(70_000).items() for n in lengths]
    assert wrong_cases(work, CHAIN, cases) == []


def test_damaged_blocks_never_reach_nvcomp(work):
    """The simulator fails the test if nvCOMP is handed one."""
    size = (32).to_bytes(4, "little")
    good = size + b"\x4fabcd\x04\x00\x04" + b"\x5012345"
    bad = {
        "empty": b"",
        "cut size": size[:3],
        "size alone": size,
        "size zero": bytes(4) + b"\0",
        "size too large": (33).to_bytes(4, "little") + good[4:],
        "too short": encode(bytes(31)),
        "too long": encode(bytes(33)),
        "cut": good[:-1],
        "trailing byte": good + b"\0",
        "distance zero": size + b"\x4fabcd\x00\x00\x04" + b"\x5012345",
        "distance before the start": size + b"\x4fabcd\x05\x00\x04" + b"\x5012345",
        "match past the end": size + b"\x4fabcd\x04\x00\xfe" + b"\x5012345",
        "endless length": size + b"\xf0" + b"\xff" * 500,
        "ends in a match": size + b"\x4fabcd\x04\x00\x09",
        "too few last literals": size + b"\x4fabcd\x04\x00\x05" + b"\x401234",
        "last match too late": size + b"\xf0\x08" + bytes(23) + b"\x04\x00" + b"\x5012345",
    }
    found = decode(work, CHAIN, [good, *bad.values(), MISSING, REJECTED], [32] * (len(bad) + 3))
    assert dict(zip(bad, found[1:-2], strict=True)) == dict.fromkeys(bad, REJECTED)
    assert [found[0], *found[-2:]] == [numcodecs.LZ4().decode(good), MISSING, REJECTED]
