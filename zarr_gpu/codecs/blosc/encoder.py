"""The device encoder of Blosc 1 frames with LZ4 or zstd inside. `kernels/blosc_format.cu` describes the container."""

from typing import Any

import numpy as np

from zarr_gpu.codecs.blosc import (
    COPIED,
    HEADER,
    LZ4_FORMAT,
    MAX_SPLITS,
    MIN_SPLIT_BYTES,
    SHUFFLES,
    UNSPLIT,
    WORD,
    ZSTD_FORMAT,
)
from zarr_gpu.codecs.device_decoding import open_step
from zarr_gpu.codecs.device_encoding import RANGE_TABLE_BYTES, DeviceRanges, contiguous, join_ranges
from zarr_gpu.codecs.lz4 import LZ4
from zarr_gpu.codecs.shuffle import LAYOUT, SHUFFLE_PROGRAM, rearrange
from zarr_gpu.codecs.zstd.device import ZSTD
from zarr_gpu.cuda.program import ceil_div
from zarr_gpu.cuda.workspace import ROW_ALIGNMENT, DeviceBatch, Workspace
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Flags, Table, expand, offsets_of

_COMPRESSORS = {"lz4": (LZ4, LZ4_FORMAT), "lz4hc": (LZ4, LZ4_FORMAT), "zstd": (ZSTD, ZSTD_FORMAT)}
# A stream has one warp, here and in a reader, so a wave needs thousands. LZ4 finds nearly all its matches nearby.
_STREAM_BYTES = {"lz4": 32 * KiB, "zstd": 128 * KiB}
_VERSIONS = 2 | 1 << 8  # of the container and of the compressor's format
_SHUFFLE_FLAGS = (0, 0x01, 0x04)
_HEADER_WORDS = HEADER.size // WORD.size


class BloscEncoder:
    frees_input = False  # what does not compress is stored from where it lies

    def __init__(self, configuration: dict[str, Any]) -> None:
        self._compressor, format_number = _COMPRESSORS[configuration["cname"]]
        self._item_bytes: int = configuration["typesize"]
        self._shuffle = SHUFFLES.index(configuration["shuffle"])
        self._flags = _SHUFFLE_FLAGS[self._shuffle] | format_number << 5
        self._planes = self._item_bytes if self._shuffle and self._item_bytes <= MAX_SPLITS else 1
        # The bit shuffle takes eight items at a time.
        wanted = configuration["blocksize"] or _STREAM_BYTES[self._compressor.name] * self._planes
        self._block_bytes = max(wanted // (8 * self._item_bytes), MIN_SPLIT_BYTES // 8) * 8 * self._item_bytes
        self.stream_bytes = self._block_bytes // self._planes
        self.programs = [self._compressor.kernel.program, *[SHUFFLE_PROGRAM] * bool(self._shuffle)]

    def streams(self, size: int) -> tuple[int, int]:
        """How many streams a chunk of this size has, and the size of the largest."""
        block = min(size, self._block_bytes)
        splits = int(self._splits(np.array(block)))
        return size // block * splits + bool(size % block), max(block // splits, size % block)

    def scratch_bytes(self, size: int) -> int:
        count, largest = self.streams(size)
        shuffled = size + ROW_ALIGNMENT if self._shuffle else 0
        joined = size * (largest > self._compressor.segment_bytes)
        tables = RANGE_TABLE_BYTES * (2 + ceil_div(size, self._block_bytes))
        return shuffled + joined + tables + count * self._compressor.scratch_bytes(largest)

    def encode(self, work: Workspace, chunks: DeviceRanges) -> DeviceRanges:
        chunks = contiguous(work, chunks, ROW_ALIGNMENT)
        block_bytes = np.minimum(chunks.sizes, self._block_bytes)
        splits = self._splits(block_bytes)
        plain, opens_block = _cut_into_streams(self._shuffled(work, chunks), block_bytes, splits)
        streams = _smaller_of(plain, contiguous(work, self._compressor.compress(work, plain), 1))
        head_words = _HEADER_WORDS + -(-chunks.sizes // block_bytes)
        frame_bytes, block_starts = _lay_out(streams, opens_block, WORD.size * head_words)
        # A frame may be no larger than its header and the chunk.
        copied = frame_bytes >= HEADER.size + chunks.sizes
        flags = self._flags | UNSPLIT * (splits == 1) | COPIED * copied
        header = [_VERSIONS | flags << 16 | self._item_bytes << 24, chunks.sizes, block_bytes]
        header.append(np.minimum(frame_bytes, HEADER.size + chunks.sizes))
        heads = _heads(work, np.column_stack(header), block_starts, head_words)
        heads.sizes[copied] = HEADER.size
        framed = _with_sizes(work, streams)
        return join_ranges(heads, framed.where(~copied[framed.chunk]), chunks.where(copied))

    def _splits(self, block_bytes: Table) -> Table:
        """A stream for each byte of the item lets noisy bytes be stored raw, and the others compress better."""
        even = block_bytes % self._planes == 0
        return np.where(even & (block_bytes >= MIN_SPLIT_BYTES * self._planes), self._planes, 1)

    def _shuffled(self, work: Workspace, chunks: DeviceRanges) -> DeviceRanges:
        if not self._shuffle:
            return chunks
        count, table = len(chunks.sizes), work.upload(np.array([chunks.addresses, chunks.sizes]))
        rows = DeviceBatch(count, table, table + 8 * count, work.zeros(4 * count), chunks.sizes)
        targets = work.allocate_rows(chunks.sizes)
        layout = work.upload(np.array([(self._block_bytes, self._item_bytes, self._shuffle)], LAYOUT))
        rearrange(work, open_step(work, rows, chunks.sizes, targets), layout, forward=True)
        return DeviceRanges.whole(targets, chunks.sizes)


def _cut_into_streams(chunks: DeviceRanges, block_bytes: Table, splits: Table) -> tuple[DeviceRanges, Flags]:
    """The streams, and which are the first of their block. A shorter last block is never split."""
    whole_streams, rest = chunks.sizes // block_bytes * splits, chunks.sizes % block_bytes
    chunk, number = expand(whole_streams + (rest > 0))
    stream_bytes = (block_bytes // splits)[chunk]
    sizes = np.where(number < whole_streams[chunk], stream_bytes, rest[chunk])
    return DeviceRanges(chunk, chunks.addresses[chunk] + number * stream_bytes, sizes), number % splits[chunk] == 0


def _smaller_of(plain: DeviceRanges, compressed: DeviceRanges) -> DeviceRanges:
    """A stream of its decoded size is read as raw."""
    addresses = np.where(compressed.sizes < plain.sizes, compressed.addresses, plain.addresses)
    return DeviceRanges(plain.chunk, addresses, np.minimum(compressed.sizes, plain.sizes))


def _lay_out(streams: DeviceRanges, opens_block: Flags, head_bytes: Table) -> tuple[Table, Table]:
    """The size of each frame, and the offset of each block in its frame."""
    body_bytes = streams.chunk_sizes + WORD.size * np.bincount(streams.chunk)
    offsets = offsets_of(WORD.size + streams.sizes) + (head_bytes - offsets_of(body_bytes))[streams.chunk]
    return head_bytes + body_bytes, offsets[opens_block]


def _heads(work: Workspace, headers: Table, block_starts: Table, head_words: Table) -> DeviceRanges:
    _, position = expand(head_words)
    table = np.empty(len(position), "<u4")
    table[position < _HEADER_WORDS], table[position >= _HEADER_WORDS] = headers.reshape(-1), block_starts
    return DeviceRanges.uploaded(work, table, head_words)


def _with_sizes(work: Workspace, streams: DeviceRanges) -> DeviceRanges:
    sizes = DeviceRanges.uploaded(work, streams.sizes.astype("<u4"))
    pairs = join_ranges(sizes, DeviceRanges.whole(streams.addresses, streams.sizes))
    return DeviceRanges(streams.chunk.repeat(2), pairs.addresses, pairs.sizes)
