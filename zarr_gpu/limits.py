"""Limits on input. Whatever exceeds one is rejected before memory is allocated for it."""

from typing import Any

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

# Consolidated metadata takes about 1 KiB a node, so this holds some 250,000 nodes.
MAX_METADATA_BYTES = 256 * MiB
# Each takes some 70 bytes once parsed, however short its text. Those 250,000 nodes have about 12 million.
MAX_METADATA_VALUES = 1 << 24
# Real documents nest about 10 deep; Python's parser and our own walks recurse.
MAX_METADATA_DEPTH = 100
# NumPy holds 64 axes, and a selection may add its own.
MAX_RANK = 32
# A chunk is decoded whole. Several codecs stop at 2 GiB.
MAX_CHUNK_BYTES = 16 * GiB
# An index is read whole, at 16 bytes an entry.
MAX_SHARD_ENTRIES = 1 << 24
# Nothing in the metadata bounds a chunk of strings; the vlen codecs count in 32 bits.
MAX_VARIABLE_CHUNK_BYTES = 2 * GiB
# One item, such as a fixed-length string or a record, is held as the fill value of every open array.
MAX_ITEM_BYTES = 64 * MiB
# Groups within groups. Real hierarchies have under 10 levels, and each costs a round of requests.
MAX_HIERARCHY_DEPTH = 256


def byte_count(value: Any, least: int, what: str) -> int:
    """Check a size in bytes that the user gave, perhaps as `4e9`, and return it as an integer."""
    if not hasattr(value, "__int__") or value % 1:
        raise TypeError(f"{what} must be a whole number of bytes, not {value!r}")
    if value < least:
        raise ValueError(f"{what} must be at least {least:,}, not {value}")
    return int(value)
