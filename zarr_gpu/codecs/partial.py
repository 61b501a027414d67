"""The terms in which a codec decodes part of a chunk."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes

#: The first bytes of a chunk, which say where its blocks are. This is one page, with the offsets of 1,020 of Blosc's.
HEAD_BYTES = 4 * KiB


class Access(Enum):
    """What must be decoded to get at some of a chunk's bytes."""

    WHOLE = auto()
    #: All up to the last wanted byte.
    PREFIX = auto()
    #: The blocks that hold them.
    BLOCKS = auto()
    #: Nothing, since the chunk is stored as it is.
    BYTES = auto()


class Wanted(NamedTuple):
    """The part of one decoded chunk that a read needs."""

    #: The start and stop of each range of bytes, in order.
    spans: Sequence[tuple[int, int]]
    #: How many cores may work on the chunk.
    threads: int = 1
    #: A checksum has vouched for all the stored bytes, so one within the stream may go unread.
    is_verified: bool = False


class StoredPart(NamedTuple):
    """A range of a stored chunk that decodes by itself."""

    start: int
    stop: int
    #: Takes those bytes and the room for the whole decoded chunk, and fills its own share of that.
    decode: Callable[[Bytes, Bytes], None]


def copied_parts(wanted: Wanted, header_bytes: int = 0) -> list[StoredPart]:
    """Make a part of each span, for a chunk whose decoded bytes are stored as they are after a header."""

    def part(start: int, stop: int) -> StoredPart:
        def copy(data: Bytes, out: Bytes) -> None:
            out[start:stop] = data

        return StoredPart(header_bytes + start, header_bytes + stop, copy)

    return [part(*span) for span in wanted.spans]
