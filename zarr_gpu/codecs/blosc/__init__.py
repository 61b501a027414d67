"""Blosc 1. Decoding follows the frame's header, never the metadata.

A frame is a header, the offsets of its blocks, and the blocks. Each block is shuffled, split into streams and
compressed by itself. This is the host form. `decoder.py` and `encoder.py` have the device forms, and load when a GPU
first needs them.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.codecs import lz4
from zarr_gpu.codecs.base import BYTE, COPY_RATES, Codec, Form, Rates, Source, as_bytes, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch, Size
from zarr_gpu.codecs.device_decoding import StageDecoder
from zarr_gpu.codecs.device_encoding import MAX_STREAM_BYTES, StageEncoder
from zarr_gpu.codecs.partial import Access, StoredPart, Wanted, copied_parts
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tables import Bytes, Values, offsets_of
from zarr_gpu.threads import parallel_map

COMPRESSORS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
DEVICE_COMPRESSORS = ("lz4", "lz4hc", "zstd")
SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
# numcodecs' numbers, also as netCDF-C quotes them, and GDAL's words. -1 chooses by the item size.
LEGACY_SHUFFLES = {-1: -1, 0: 0, 1: 1, 2: 2, "-1": -1, "0": 0, "1": 1, "2": 2, "NONE": 0, "BYTE": 1, "BIT": 2}

HEADER = struct.Struct("<BBBBiii")
WORD = struct.Struct("<i")
COPIED, UNSPLIT = 0x02, 0x10  # flags; the top three bits name the compressor
LZ4_FORMAT, SNAPPY_FORMAT, ZLIB_FORMAT, ZSTD_FORMAT = 1, 2, 3, 4
MAX_TYPESIZE = 255
# A whole block is split into a stream per byte of the type, within these limits.
MAX_SPLITS, MIN_SPLIT_BYTES = 16, 128
# Copying a larger chunk into a common frame takes longer than a call of its own.
MAX_MERGED_BYTES = 64 * KiB
# A smaller block is not worth the Python that takes it to another library.
MIN_RECODED_BYTES = 16 * KiB
# Past this share of a frame, copying its blocks into a new one costs more than decoding the others.
MOST_PARTIAL_SHARE = 0.9
# Threads share a large chunk in runs of this size, whose copies stay in a core's cache.
MOST_RUN_BYTES = 1 * MiB
# The streams of the library's default blocks.
USUAL_STREAM_BYTES = 128 * KiB


class Header(NamedTuple):
    version: int
    compressor_version: int
    flags: int
    typesize: int
    decoded_bytes: int
    block_bytes: int
    frame_bytes: int

    @property
    def blocks(self) -> int:
        return -(-self.decoded_bytes // self.block_bytes)

    @property
    def splits(self) -> int:
        splittable = self.typesize <= MAX_SPLITS and self.block_bytes // self.typesize >= MIN_SPLIT_BYTES
        return self.typesize if splittable and not self.flags & UNSPLIT else 1


class Blosc(Codec):
    """The codecs `blosc` and `numcodecs.blosc`. Its `configuration` is in the former's terms under either name."""

    max_bytes = (1 << 31) - 1 - HEADER.size

    def configure(self, settings: Settings, source: Source) -> None:
        self._blosc = require("numcodecs.blosc")
        # Left to itself, numcodecs serves the main thread from a pool of its own, under a global lock.
        if self._blosc.use_threads is None:
            self._blosc.use_threads = False
        settings.ignore_unknown()
        self._compressor = settings.choice("cname", COMPRESSORS, "lz4")
        self._level = settings.integer("clevel", 0, 9, 5)
        self._block_bytes = settings.integer("blocksize", 0, (1 << 31) - 1, 0)
        typesize = settings.integer("typesize", 0, 1 << 62, 0) or self.dtype.itemsize
        self._typesize = settings.keep("typesize", typesize if typesize <= MAX_TYPESIZE else 1)
        if settings.legacy:
            shuffle = LEGACY_SHUFFLES[settings.choice("shuffle", tuple(LEGACY_SHUFFLES), 1)]
            self._shuffle = shuffle if shuffle >= 0 else 2 if typesize == 1 else 1
        else:
            self._shuffle = SHUFFLES.index(settings.choice("shuffle", SHUFFLES, "noshuffle"))
        settings.keep("shuffle", SHUFFLES[self._shuffle])

    @property
    def description(self) -> str:
        return f"{self.name} with {self._compressor}"

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + HEADER.size

    def encode(self, values: Values) -> Values:
        return wrap(self._frame_of(as_bytes(values).data))

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        return ChunkBatch.join(map(self._frame_of, batch.views()))

    def _frame_of(self, data: memoryview) -> Any:
        if self._compressor != "snappy":
            return self._compress(data, self._compressor, self._level)
        frame = wrap(self._compress(data, "lz4", self._level))
        if not frame[2] & COPIED:
            frame = _recode(frame, Header(*HEADER.unpack_from(frame.data)), SNAPPY_FORMAT, _lz4_to_snappy)
        return frame if len(frame) <= self.encoded_bound(len(data)) else self._compress(data, "lz4", 0)

    def _compress(self, data: memoryview, compressor: str, level: int) -> bytes:
        return self._blosc.compress(data, compressor.encode(), level, self._shuffle, self._block_bytes, self._typesize)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        frame = as_bytes(values)
        header, _ = _checked_header(frame, len(frame), form)
        frame = frame[: header.frame_bytes]  # z5py leaves bytes after it
        out = np.empty(header.decoded_bytes, BYTE) if out is None else out
        if header.flags & COPIED:
            out[:] = frame[HEADER.size :]
        else:
            self._decompress(frame, header, out)
        return out

    def _decompress(self, frame: Bytes, header: Header, out: Bytes) -> None:
        if decode_stream := _stream_decoder(header):
            frame = _recode(frame, header, LZ4_FORMAT, decode_stream)
        self._blosc.decompress(frame, out)

    def access(self, is_verified: bool) -> Access:
        return Access.BLOCKS

    def decode_part(self, values: Values, form: Form, out: Bytes, wanted: Wanted) -> Values:
        frame = as_bytes(values)
        with suppress(CorruptChunkError):  # the whole frame has the last word
            parts = self.stored_parts(frame, len(frame), form, wanted)
            if len(parts) > 1 or (parts[0].stop - parts[0].start) / len(frame) < MOST_PARTIAL_SHARE:
                parallel_map(lambda part: part.decode(frame[part.start : part.stop], out), parts, wanted.threads)
                return out
        return self.decode(values, form, out)

    def stored_parts(self, head: Bytes, stored_bytes: int, form: Form, wanted: Wanted) -> list[StoredPart]:
        """A part for each run of blocks. Writers with several threads store the blocks in any order."""
        header, offsets = _checked_header(head, stored_bytes, form)
        if header.flags & COPIED:
            return copied_parts(wanted, HEADER.size)
        ends, parts = [*sorted(offsets), header.frame_bytes], []
        for first, end in _block_runs(wanted, header.block_bytes):
            own = offsets[first:end]
            start, stop = min(own), ends[bisect_right(ends, max(own))]
            parts.append(StoredPart(start, stop, partial(self._decode_blocks, header, first, own)))
        return parts

    def _decode_blocks(self, whole: Header, first: int, offsets: tuple[int, ...], data: Bytes, out: Bytes) -> None:
        """Give successive blocks a header of their own. `data` starts at the lowest of their offsets."""
        out = out[first * whole.block_bytes : (first + len(offsets)) * whole.block_bytes]
        table_end = HEADER.size + WORD.size * len(offsets)
        # A short last block is never split, and no frame may be shorter than its blocks.
        flags = whole.flags | UNSPLIT * (len(out) < whole.block_bytes)
        sizes = len(out), min(len(out), whole.block_bytes), table_end + len(data)
        header, shift = Header(whole.version, whole.compressor_version, flags, whole.typesize, *sizes), min(offsets)
        table = struct.pack(f"<{len(offsets)}i", *[offset - shift + table_end for offset in offsets])
        try:
            self._decompress(wrap(b"".join([HEADER.pack(*header), table, data.data])), header, out)
        except (MemoryError, CorruptChunkError):
            raise
        except Exception as error:  # each library has its own classes
            raise CorruptChunkError(f"failed: {error}") from error

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        """Decode small chunks of one block each by one call, as the blocks of a common frame."""
        first = batch.buffer[batch.offsets[0] :][: batch.sizes[0]]
        header, _ = _checked_header(first, len(first), form)
        if form.size is not None and form.size <= MAX_MERGED_BYTES and _are_alike(batch):
            if header.flags & COPIED:
                return batch.trimmed(HEADER.size)
            if header.blocks == 1 and not _stream_decoder(header) and _hold_their_block(batch, header.splits):
                self._blosc.decompress(_merged(batch, header), out)
                return ChunkBatch.split(out, len(out))
        return super().decode_many(batch, encoded, form, out)

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        from zarr_gpu.codecs.blosc.decoder import BloscDecoder
        from zarr_gpu.codecs.zstd.device import decompressor

        if self._compressor not in DEVICE_COMPRESSORS:
            return None
        return BloscDecoder(decompressor(trusted), expects_zstd=self._compressor == "zstd")

    def device_encoder(self, form: Form) -> StageEncoder | None:
        from zarr_gpu.codecs.blosc.encoder import BloscEncoder

        if self._compressor not in DEVICE_COMPRESSORS or not self._level:
            return None
        encoder = BloscEncoder(self.configuration)
        return encoder if encoder.streams(form.bound)[1] <= MAX_STREAM_BYTES else None

    def decoding_rates(self) -> Rates:
        from zarr_gpu.codecs import zstd

        if self._compressor not in DEVICE_COMPRESSORS:
            return COPY_RATES
        rates = zstd.DECODING_RATES if self._compressor == "zstd" else lz4.DECODING_RATES
        return rates.divided_at(USUAL_STREAM_BYTES)

    def encoding_rates(self) -> Rates | None:
        from zarr_gpu.codecs import zstd
        from zarr_gpu.codecs.blosc.encoder import BloscEncoder

        if self._compressor == "lz4":
            return lz4.ENCODING_RATES.divided_at(BloscEncoder(self.configuration).stream_bytes)
        if self._compressor == "zstd" and 2 * self._level - 1 <= zstd.HIGHEST_DEVICE_LEVEL:  # as the library maps it
            return zstd.ENCODING_RATES.divided_at(BloscEncoder(self.configuration).stream_bytes)
        return None


def _are_alike(frames: ChunkBatch) -> bool:
    """Whether the headers differ only in the frame's size, which is that of its chunk."""
    headers = frames.peek(frames.offsets, HEADER.size).view("<i4")
    return bool((headers[:, :-1] == headers[0, :-1]).all() and (headers[:, -1] == frames.sizes).all())


def _hold_their_block(frames: ChunkBatch, splits: int) -> bool:
    """Whether each frame's streams end with it. In a common frame, a stream could run on into the next chunk."""
    first = stops = frames.offsets + HEADER.size + WORD.size
    for _ in range(splits):
        stops = stops + WORD.size + frames.words(stops)
    starts = frames.offsets + frames.words(frames.offsets + HEADER.size)
    return bool(((starts == first) & (stops == frames.offsets + frames.sizes)).all())


def _merged(frames: ChunkBatch, header: Header) -> bytes:
    """Join frames of one block into one frame. Their own headers stay, as unused bytes between the blocks."""
    count = len(frames.sizes)
    first = HEADER.size + WORD.size * count
    starts = first + offsets_of(frames.sizes) + HEADER.size + WORD.size
    header = header._replace(decoded_bytes=count * header.decoded_bytes, frame_bytes=first + int(frames.sizes.sum()))
    return b"".join([HEADER.pack(*header), starts.astype("<i4").data, *frames.runs()])


def _checked_header(frame: Bytes, stored_bytes: int, form: Form) -> tuple[Header, tuple[int, ...]]:
    """Read and check a frame's header and block offsets. The library trusts them, and checks only the streams.

    `frame` may be just the start of the `stored_bytes` that there are.
    """
    if len(frame) < HEADER.size:
        raise CorruptChunkError(f"has {len(frame)} bytes, too few for its header")
    header = Header._make(HEADER.unpack_from(frame.data))
    version, _, flags, typesize, decoded_bytes, block_bytes, frame_bytes = header
    if version != 2 or not typesize or not 0 < block_bytes <= decoded_bytes:
        raise CorruptChunkError(f"has an invalid {header}")
    form.check_size(decoded_bytes)
    if frame_bytes > stored_bytes:
        raise CorruptChunkError(f"has {stored_bytes} of its {frame_bytes} bytes")
    if flags & COPIED:
        if frame_bytes != HEADER.size + decoded_bytes:
            raise CorruptChunkError(f"has an invalid {header}")
        return header, ()
    blocks = header.blocks
    first = HEADER.size + WORD.size * blocks
    # With an uneven split the library would leave the end of each block unwritten.
    if first > min(frame_bytes, len(frame)) or block_bytes % header.splits:
        raise CorruptChunkError(f"has an invalid {header}")
    offsets = struct.unpack_from(f"<{blocks}i", frame.data, HEADER.size)
    if min(offsets) < first or max(offsets) > frame_bytes - WORD.size:
        raise CorruptChunkError("has a block offset outside its frame")
    return header, offsets


def _block_runs(wanted: Wanted, block_bytes: int) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of blocks that hold wanted bytes, cut up so that all threads have work."""
    runs: list[list[int]] = []
    for start, stop in wanted.spans:
        first, end = start // block_bytes, -(-stop // block_bytes)
        if runs and first <= runs[-1][1]:
            runs[-1][1] = end
        else:
            runs.append([first, end])
    step = -(-sum(end - first for first, end in runs) // wanted.threads)
    if wanted.threads > 1:
        step = min(step, max(1, MOST_RUN_BYTES // block_bytes))
    return ((at, min(at + step, end)) for first, end in runs for at in range(first, end, step))


def _stream_decoder(header: Header) -> Callable[[Bytes, int], Bytes] | None:
    """Another library's decoder for the frame's streams, if need be: numcodecs has no snappy, and a slow zlib."""
    if header.flags >> 5 == ZLIB_FORMAT and header.block_bytes >= MIN_RECODED_BYTES:
        return _zlib_to_raw
    return _snappy_to_raw if header.flags >> 5 == SNAPPY_FORMAT else None


def _recode(frame: Bytes, header: Header, format: int, convert: Callable[[Bytes, int], Any]) -> Bytes:
    """Convert each compressed stream of a frame, so that numcodecs still does the blocks and shuffles."""
    recoded = bytearray(HEADER.size + WORD.size * header.blocks)
    for block in range(header.blocks):
        (position,) = WORD.unpack_from(frame.data, HEADER.size + WORD.size * block)
        WORD.pack_into(recoded, HEADER.size + WORD.size * block, len(recoded))
        block_bytes = min(header.block_bytes, header.decoded_bytes - block * header.block_bytes)
        splits = header.splits if block_bytes == header.block_bytes else 1
        for _ in range(splits):
            (size,) = WORD.unpack_from(frame.data, position)
            position += WORD.size + size
            if size <= 0 or position > len(frame):
                raise CorruptChunkError("has a stream outside its frame")
            stream = frame[position - size : position]
            if size != block_bytes // splits:  # a stream of its decoded size is stored raw
                stream = convert(stream, block_bytes // splits)
            recoded += WORD.pack(len(stream))
            recoded += stream.data
    HEADER.pack_into(recoded, 0, *header._replace(flags=header.flags & 0x1F | format << 5, frame_bytes=len(recoded)))
    return wrap(recoded)


def _zlib_to_raw(stream: Bytes, size: int) -> Bytes:
    from isal import igzip_lib

    decoder = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    raw = decoder.decompress(stream, size + 1)
    if len(raw) != size or not decoder.eof:
        raise CorruptChunkError(f"has a zlib stream that does not hold {size} bytes")
    return wrap(raw)


def _snappy_to_raw(stream: Bytes, size: int) -> Bytes:
    from cramjam import snappy

    if snappy.decompress_raw_len(stream.tobytes()) != size:
        raise CorruptChunkError(f"has a snappy stream that does not hold {size} bytes")
    return wrap(snappy.decompress_raw(stream.tobytes()))


def _lz4_to_snappy(stream: Bytes, size: int) -> Bytes:
    from cramjam import snappy

    raw = lz4.decode_block(stream, size)
    compressed = wrap(snappy.compress_raw(raw.tobytes()))
    return compressed if len(compressed) < size else raw
