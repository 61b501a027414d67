"""Random numbers and permutations that are functions of a key and a position.

Any part can be computed alone, and the result is the same in every process and with every version of NumPy.
"""

import hashlib
import math

import numpy as np

from zarr_gpu.tables import Table, Values

# Up to here a permutation is a table: a Feistel network over a few values reaches only some of their orders.
_LISTED_COUNT = 4096
# Each changes both halves. Two such rounds make a strong permutation, and the third is margin.
_DOUBLE_ROUNDS = 3
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIXES = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))


def key_of(*parts: int | str) -> int:
    """64 bits that differ whenever a part does."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def random_integers(key: int, positions: Table) -> Table:
    """63 bits for each position: SplitMix64's output there, started from `key`."""
    bits = positions.astype(np.uint64)
    bits *= _GAMMA
    bits += np.uint64(key)
    for shift, factor in _MIXES:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> 31
    bits >>= 1
    return bits.view(np.int64)


def random_fractions(key: int, positions: Table) -> Values:
    """From 0 to just under 1."""
    return (random_integers(key, positions) >> 10) * 2.0**-53


def random_order(key: int, count: int) -> Table:
    return stable_order(random_integers(key, np.arange(count)))


def stable_order(numbers: Table) -> Table:
    """`numbers.argsort(kind="stable")`, ten times as quickly if they seldom agree in their high bits.

    NumPy sorts values with vector instructions, so each number's place rides in its low bits.
    """
    bits = len(numbers).bit_length()
    packed = numbers >> bits << bits | np.arange(len(numbers))
    packed.sort()
    order, high = packed & (1 << bits) - 1, packed >> bits
    tied = np.flatnonzero(high[1:] == high[:-1])
    tied = np.union1d(tied, tied + 1)
    order[tied] = order[tied][numbers[order[tied]].argsort(kind="stable")]
    return order


class Permutation:
    """Of `range(count)`, in constant memory.

    A number is split into two digits, and each is moved by a hash of the other. The few results past `count`
    go through again.
    """

    def __init__(self, key: int, count: int) -> None:
        self._count, self._base = count, math.isqrt(count) + 1
        self._listed = random_order(key, count) if count <= _LISTED_COUNT else None
        self._rounds = [(number % 2, key_of(key, number)) for number in range(2 * _DOUBLE_ROUNDS)]

    def at(self, places: Table) -> Table:
        return self._walk(places, 1) if self._listed is None else self._listed[places]

    def places_of(self, numbers: Table) -> Table:
        return self._walk(numbers, -1) if self._listed is None else self._listed.argsort()[numbers]

    def _walk(self, numbers: Table, direction: int) -> Table:
        digits = list(np.divmod(numbers, self._base))
        for digit, key in self._rounds[::direction]:
            move = random_integers(key, digits[1 - digit]) >> 1
            digits[digit] = (digits[digit] + direction * move) % self._base
        moved = digits[0] * self._base + digits[1]
        if (outside := moved >= self._count).any():
            moved[outside] = self._walk(moved[outside], direction)
        return moved
