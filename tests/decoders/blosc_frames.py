"""Blosc frames from numcodecs, and assembled here in layouts that today's library no longer writes."""

import struct

import numcodecs
import numpy as np

from tests.decoders import zstd_frames

NONE, BYTE, BIT = range(3)


def compress(data, cname="lz4", shuffle=BYTE, typesize=4, blocksize=0, level=5):
    return bytes(numcodecs.blosc.compress(data, cname.encode(), level, shuffle, blocksize, typesize))


def shuffled(block, shuffle, typesize):
    count = len(block) // typesize
    items = np.frombuffer(block, "u1", count * typesize).reshape(count, typesize)
    if shuffle == NONE or (shuffle == BIT and count % 8):
        return block
    if shuffle == BIT:
        items = np.packbits(np.unpackbits(items, axis=1, bitorder="little"), axis=0, bitorder="little")
    return items.T.tobytes() + block[count * typesize :]


def assemble(data, cname, shuffle, typesize, blocksize, split):
    """With the blocks in reverse order, as threads may leave them. numcodecs vouches for the result."""
    encode = zstd_frames.compress if cname == "zstd" else lambda stream: numcodecs.LZ4().encode(stream)[4:]
    blocks = [shuffled(data[at : at + blocksize], shuffle, typesize) for at in range(0, len(data), blocksize)]
    body, offsets = b"", []
    for block in reversed(blocks):
        offsets.insert(0, 16 + 4 * len(blocks) + len(body))
        share = len(block) // (typesize if split and len(block) == blocksize else 1)
        for at in range(0, len(block), share):
            stream = min(block[at : at + share], encode(block[at : at + share]), key=len)
            body += struct.pack("<i", len(stream)) + stream
    flags = (0, 1, 4)[shuffle] | (not split) << 4 | (4 if cname == "zstd" else 1) << 5
    sizes = len(data), blocksize, 16 + 4 * len(blocks) + len(body)
    frame = struct.pack(f"<4B{3 + len(blocks)}i", 2, 1, flags, typesize, *sizes, *offsets) + body
    assert numcodecs.Blosc().decode(frame) == data
    return frame


def patched(frame, at, value, layout="<i"):
    frame = bytearray(frame)
    struct.pack_into(layout, frame, at, value)
    return bytes(frame)
