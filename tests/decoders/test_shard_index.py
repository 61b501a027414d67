import itertools

import pytest

from tests.decoders.harness import MISSING, REJECTED
from tests.decoders.shards import NO_CHUNK, level_of, look_up, shard_of

CHUNKS = [b"first", None, b"x", b"the last chunk"]


@pytest.fixture(params=itertools.product((False, True), repeat=3), ids="start={0[0]},big={0[1]},crc={0[2]}".format)
def level(request):
    return level_of(*request.param)


def test_chunks_are_found_in_shards_of_any_size_and_alignment(work, level):
    contents = [(CHUNKS * 9)[number : 2 * number + 1] for number in range(17)]
    wanted = [(shard, entry) for shard, chunks in enumerate(contents) for entry in range(len(chunks))][::-1]
    found = look_up(work, level, [shard_of(level, c) for c in contents], [len(c) for c in contents], wanted, 14)
    assert found == [contents[shard][entry] or MISSING for shard, entry in wanted]


def test_chunks_take_the_status_of_their_shard(work, level):
    shards = [MISSING, REJECTED, b"", shard_of(level, CHUNKS)[: level.index_bytes(4) - 1], shard_of(level, CHUNKS)]
    found = look_up(work, level, shards, [4] * 5, [(shard, 0) for shard in range(5)], 99)
    assert found == [MISSING, REJECTED, REJECTED, REJECTED, b"first"]
    assert look_up(work, level, shards, [4] * 5, [], 99) == []


def test_entries_outside_the_shards_data_or_past_their_bound_are_rejected(work, level):
    start = level.index_bytes(4) * level.index_at_start
    entries = [(start + 19, 2), (start + 21, 0), (start, 15), (NO_CHUNK, 1), (start, NO_CHUNK), (2**63, 2**63)]
    entries += [(start - 1, 2)] * level.index_at_start
    shards = [shard_of(level, CHUNKS, {0: entry}) for entry in entries]
    wanted = list(itertools.product(range(len(shards)), (0, 3)))
    assert look_up(work, level, shards, [4] * len(shards), wanted, 14) == [REJECTED, CHUNKS[3]] * len(shards)


@pytest.mark.parametrize("at_start", [False, True])
def test_a_wrong_checksum_rejects_every_chunk_of_the_shard(work, at_start):
    level = level_of(at_start, False, True)
    good = shard_of(level, CHUNKS)
    bad = bytearray(good)
    bad[40 if at_start else -28] ^= 1
    found = look_up(work, level, [bad, good], [4, 4], [(0, 0), (0, 1), (1, 0)], 99)
    assert found == [REJECTED, REJECTED, b"first"]
