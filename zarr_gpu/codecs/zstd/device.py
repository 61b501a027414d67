"""zstd on the device: our decoder (`kernels/zstd`), nvCOMP's for trusted data, and our encoder (`kernels/encode`).

Our decoder works on every block of every frame at once, and is safe on damaged input. It rejects dictionaries, streams
near 1 GiB and those with more than a block per KiB, which the host then decodes.
"""

import ctypes
import math
from dataclasses import dataclass

from zarr_gpu.codecs.batch import Size
from zarr_gpu.codecs.device_decoding import (
    NVCOMP_FIXED_BYTES,
    NVCOMP_STREAM_BYTES,
    Decompressor,
    Load,
    Outcome,
    Streams,
    decompress_with_nvcomp,
)
from zarr_gpu.codecs.device_encoding import Compressor, DeviceRanges, Segments, contiguous
from zarr_gpu.codecs.zstd import BLOCK_BYTES as SEGMENT_BYTES
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.program import WARP, Kernel, Program, ceil_div, words
from zarr_gpu.cuda.workspace import ALLOCATION_BYTES, Workspace
from zarr_gpu.limits import GiB, KiB

# A stream may have capacity / BYTES_PER_BLOCK + SPARE_BLOCKS blocks.
BYTES_PER_BLOCK, SPARE_BLOCKS = 1024, 16
# Positions and distances fit 30 bits, with room for two blocks.
MAX_CHUNK = GiB - 256 * KiB
SEQUENCE_LANES = 16  # blocks per warp in decode_sequences; a multiple of 8
SPAN = 512  # output bytes per warp and tile
RESOLVE_ROWS = 4  # cells per thread in resolve_wave
CHUNK_THREADS, COPY_THREADS, INDEX_THREADS, RESOLVE_THREADS = 128, 256, 256, 256
RESOLVE_TILE = RESOLVE_THREADS * RESOLVE_ROWS
WAVE_WARPS = 64  # per multiprocessor: fills the GPU, and a wave's cells still fit the L2 cache
WAVE_TILE_WARPS = 16
# A wave takes at most this share of the output, since its cells have four bytes for each of its bytes.
MIN_WAVES = 8
# Streams up to this size finish sooner with a thread block each, however few they are.
MAX_UNSPREAD_BYTES = 512 * KiB
BLOCK_BYTES, CHUNK_BYTES, USAGE_BYTES, CELL_BYTES = 96, 24, 40, 4
OUTCOME_BYTES = 12
# The smallest streams that Blosc writes take about 20 passes. More would be slower than the host.
MAX_PASSES = 64
# The sums of `_scratch_sizes` but for the cells, rounded up: 2.8 bytes for each decoded byte, and the spare blocks.
SCRATCH_SIXTEENTHS, STREAM_SCRATCH_BYTES = 45, 1920
FIXED_SCRATCH_BYTES = 7 * ALLOCATION_BYTES + MAX_PASSES * USAGE_BYTES

# nvCOMP 6.0 asks for 3.1 times the output and 7 KiB a stream: this much more than our own decoder.
NVCOMP_MORE_SIXTEENTHS, NVCOMP_MORE_STREAM_BYTES = 5, 5 * KiB
# A frame header and a raw block, which decode to one zero byte.
STAND_IN = bytes.fromhex("28b52ffd 20 01 090000 00")

# An encoding warp's history is in shared memory. A larger one finds more matches, and leaves room for fewer warps.
_HISTORY = {"SHORT_HASH_LOG": 13, "LONG_HASH_LOG": 11}
_SEGMENT_HEADER_BYTES = 13


class Batch(ctypes.Structure):
    _fields_ = (
        *words("sources", "source_sizes", "targets", "capacities", "written", "statuses"),
        *words("used", "chunks", "blocks", "queues", "words", "spans", "cells"),
        *words("room_spans", "room_blocks", "room_words"),
        *((name, ctypes.c_uint32) for name in ("count", "largest", "wave_start", "wave_size")),
        *((name, ctypes.c_uint32) for name in ("wave_first", "wave_chunks")),
    )


_FILES = ("format", "batch", "bits", "scan", "literals", "sequences", "execute", "checksum")
_PROGRAM = Program(
    [f"zstd/{name}.cu" for name in _FILES],
    {
        "BYTES_PER_BLOCK": BYTES_PER_BLOCK,
        "SPARE_BLOCKS": SPARE_BLOCKS,
        "MAX_CHUNK": MAX_CHUNK,
        "SEQUENCE_LANES": SEQUENCE_LANES,
        "SPAN": SPAN,
        "RESOLVE_ROWS": RESOLVE_ROWS,
        "CHUNK_THREADS": CHUNK_THREADS,
        "COPY_THREADS": COPY_THREADS,
        "INDEX_THREADS": INDEX_THREADS,
        "RESOLVE_THREADS": RESOLVE_THREADS,
        "BLOCK_BYTES": BLOCK_BYTES,
        "CHUNK_BYTES": CHUNK_BYTES,
        "USAGE_BYTES": USAGE_BYTES,
    },
)
_SCAN_CHUNKS = _PROGRAM.kernel("scan_chunks", Batch)
_DECODE_SEQUENCES = _PROGRAM.kernel("decode_sequences", Batch, prefer_shared=True)  # to fit beside literals
_DECODE_LITERALS = _PROGRAM.kernel("decode_literals", Batch)
_COPY_LITERALS = _PROGRAM.kernel("copy_literals", Batch)
_PLACE_BLOCKS = _PROGRAM.kernel("place_blocks", Batch)
_INDEX_SPANS = _PROGRAM.kernel("index_spans", Batch)
_EXECUTE_CHUNKS = _PROGRAM.kernel("execute_chunks", Batch)
_EXPAND_WAVE = _PROGRAM.kernel("expand_wave", Batch)
_RESOLVE_WAVE = _PROGRAM.kernel("resolve_wave", Batch)
_VERIFY_CHECKSUMS = _PROGRAM.kernel("verify_checksums", Batch)

_ENCODE_ZSTD = Program(
    ["zstd/format.cu", *(f"encode/{name}.cu" for name in ("matches", "fse", "huffman", "sequences", "zstd"))],
    {**_HISTORY, "SEGMENT_BYTES": SEGMENT_BYTES, "SEGMENT_HEADER_BYTES": _SEGMENT_HEADER_BYTES},
).kernel("encode_zstd", Segments, prefer_shared=True)
ZSTD = Compressor("zstd", _ENCODE_ZSTD, SEGMENT_BYTES, scratch_factor=2)


def decompressor(trusted: bool) -> Decompressor:
    return NvcompDecompressor() if trusted else ZstdDecompressor()


@dataclass(frozen=True)
class ZstdDecompressor:
    """Our decoder. To stay within a `scratch_limit` it takes several passes, and rejects what those cannot serve."""

    scratch_limit: int | None = None
    programs = (_PROGRAM,)

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        cells = total * CELL_BYTES // MIN_WAVES * (largest > MAX_UNSPREAD_BYTES)
        return total * SCRATCH_SIXTEENTHS // 16 + cells + streams * STREAM_SCRATCH_BYTES + FIXED_SCRATCH_BYTES

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        usages = work.zeros(USAGE_BYTES * MAX_PASSES + OUTCOME_BYTES * streams.count)
        written = usages + USAGE_BYTES * MAX_PASSES
        outcome = Outcome(written, written + 8 * streams.count)
        share = self._share(load._replace(largest=max(1, min(load.largest, MAX_CHUNK))))
        if share.streams > 0:
            run = _Run(work, share)
            for number, first in enumerate(range(0, streams.count, share.streams)[:MAX_PASSES]):
                count = min(share.streams, streams.count - first)
                run.decode(streams, outcome, first, count, usages + USAGE_BYTES * number)
        return outcome

    def _share(self, load: Load) -> Load:
        """What one pass takes."""
        if self.scratch_limit is None or self.scratch_bound(*load) <= self.scratch_limit:
            return load
        room = self.scratch_limit - FIXED_SCRATCH_BYTES - OUTCOME_BYTES * load.streams
        count = min(room // (self.scratch_bound(1, load.largest, load.largest) - FIXED_SCRATCH_BYTES), load.streams)
        return Load(count, count * load.largest, load.largest)


def plan_execution(load: Load, processors: int) -> tuple[int, int]:
    """Warps in a tile, and the bytes of each stream in a wave: zero gives each stream one thread block instead."""
    # Waves do twice the work, so they pay only if whole streams would leave most of the GPU idle.
    if load.largest > MAX_UNSPREAD_BYTES and 2.2 * load.total < processors * load.largest:
        warps = processors * (WAVE_WARPS if load.streams == 1 else WAVE_WARPS * 3 // 2)
        step = math.lcm(WAVE_TILE_WARPS * SPAN, RESOLVE_TILE)
        most = _bytes_in_large_streams(load) // MIN_WAVES // load.streams // step
        if steps := min(max(warps * SPAN // load.streams // step, 1), most):
            return WAVE_TILE_WARPS, steps * step
    return min(32, max(4, load.largest // (16 * SPAN))), 0


def _bytes_in_large_streams(load: Load) -> int:
    """At least. Only streams past `MAX_UNSPREAD_BYTES` bring scratch for cells."""
    if load.total == load.streams * load.largest:
        return load.total
    return max(load.largest, load.total - (load.streams - 1) * MAX_UNSPREAD_BYTES)


class _Run:
    """The scratch and the launch plan for any streams within a load."""

    def __init__(self, work: Workspace, load: Load) -> None:
        tile_warps, wave_size = plan_execution(load, work.gpu.processors)
        self._work, self._tile_threads, self._tile = work, tile_warps * WARP, tile_warps * SPAN
        # Only the device knows how many blocks there are; the kernels loop if this is too few.
        self._likely_blocks = load.total // (64 * KiB) + load.streams
        blocks = load.total // BYTES_PER_BLOCK + load.streams * SPARE_BLOCKS
        # One struct serves all launches.
        self._batch = Batch(
            largest=load.largest,
            wave_size=wave_size,
            room_spans=load.total // SPAN + load.streams,
            room_blocks=blocks,
            room_words=min(load.total // 3 + blocks + 2 * load.streams, 2**32 - 1),  # the format's worst case
        )
        for name, size in self._scratch_sizes(load.streams).items():
            setattr(self._batch, name, work.allocate(size))

    def _scratch_sizes(self, streams: int) -> dict[str, int]:
        batch = self._batch
        return {
            "chunks": streams * CHUNK_BYTES,
            "blocks": batch.room_blocks * BLOCK_BYTES,
            "queues": batch.room_blocks * 3 * 4,
            "words": batch.room_words * 8,
            "spans": batch.room_spans * 8,
            "cells": streams * batch.wave_size * CELL_BYTES,
        }

    def decode(self, streams: Streams, outcome: Outcome, first: int, count: int, usage: int) -> None:
        batch = self._batch
        batch.sources, batch.source_sizes = streams.sources + 8 * first, streams.sizes + 8 * first
        batch.targets, batch.capacities = streams.targets + 8 * first, streams.capacities + 8 * first
        batch.written, batch.statuses = outcome.written + 8 * first, outcome.failures + 4 * first
        batch.used, batch.count = usage, count
        self._launch(_SCAN_CHUNKS, ceil_div(count * WARP, CHUNK_THREADS), CHUNK_THREADS)
        self._work.overlap(self._sequences, self._literals)
        self._launch(_PLACE_BLOCKS, ceil_div(count * WARP, CHUNK_THREADS), CHUNK_THREADS)
        spans = count * ceil_div(self._batch.largest, SPAN)
        self._launch(_INDEX_SPANS, ceil_div(spans, INDEX_THREADS), INDEX_THREADS)
        self._execute(count)
        self._launch(_VERIFY_CHECKSUMS, count, WARP)

    def _sequences(self) -> None:
        self._launch(_DECODE_SEQUENCES, ceil_div(self._likely_blocks, SEQUENCE_LANES), SEQUENCE_LANES)

    def _literals(self) -> None:
        self._launch(_DECODE_LITERALS, ceil_div(4 * self._likely_blocks, WARP), WARP)
        self._launch(_COPY_LITERALS, self._likely_blocks, COPY_THREADS)

    def _execute(self, count: int) -> None:
        half = count // 2
        if not self._batch.wave_size:
            self._launch(_EXECUTE_CHUNKS, count, self._tile_threads, CELL_BYTES * self._tile)
        elif half:  # each half fills the gaps between the other's launches
            self._work.overlap(lambda: self._waves(0, half), lambda: self._waves(half, count - half))
        else:
            self._waves(0, count)

    def _waves(self, first: int, count: int) -> None:
        batch, size = self._batch, count * self._batch.wave_size
        batch.wave_first, batch.wave_chunks = first, count
        gpu, stream, shared_bytes = self._work.gpu, self._work.stream, CELL_BYTES * self._tile
        with gpu.activate():  # large streams take hundreds of launches
            expand = _EXPAND_WAVE.launcher(gpu, stream, size // self._tile, self._tile_threads, shared_bytes, batch)
            resolve = _RESOLVE_WAVE.launcher(gpu, stream, size // RESOLVE_TILE, RESOLVE_THREADS, 0, batch)
            for start in range(0, batch.largest, batch.wave_size):
                batch.wave_start = start
                expand()
                resolve()

    def _launch(self, kernel: Kernel, blocks: int, threads: int, shared_bytes: int = 0) -> None:
        self._work.launch_packed(kernel, blocks, threads, shared_bytes, self._batch)


class NvcompDecompressor:
    """nvCOMP's decoder, which is unsafe on damaged frames and ignores their checksums."""

    programs = ()

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        more = total * NVCOMP_MORE_SIXTEENTHS // 16 + streams * NVCOMP_MORE_STREAM_BYTES
        return ZstdDecompressor().scratch_bound(streams, total, largest) + more

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        asked = nvcomp.temp_bytes(work, "Zstd", load.streams, load.largest, load.total)
        asked += load.streams * NVCOMP_STREAM_BYTES + NVCOMP_FIXED_BYTES
        if asked > self.scratch_bound(load.streams, load.total, 0):  # it charges many small streams as the largest
            return ZstdDecompressor().decompress(work, streams, load)
        return decompress_with_nvcomp(work, "Zstd", streams, load, STAND_IN)


class ZstdEncoder:
    """Writes one frame for each chunk, with its size and without a checksum."""

    programs, frees_input = (_ENCODE_ZSTD.program,), True

    def scratch_bytes(self, size: int) -> int:
        return ZSTD.scratch_bytes(size)

    def encode(self, work: Workspace, chunks: DeviceRanges) -> DeviceRanges:
        return ZSTD.compress(work, contiguous(work, chunks, 1))
