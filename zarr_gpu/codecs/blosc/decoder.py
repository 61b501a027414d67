"""The device decoder of Blosc 1 frames with LZ4 or zstd inside.

Only the frames' headers say how many streams there are and how large, and the decompressors plan their launches from
that. So `decode` waits once, for a survey of eighty bytes.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.device_decoding import (
    NVCOMP_FIXED_BYTES,
    NVCOMP_STREAM_BYTES,
    PART_THREADS,
    STEP_BYTES,
    STREAM_TABLE_BYTES,
    STREAMS_PROGRAM,
    Decompressor,
    Load,
    Step,
    Streams,
    count_parts,
    decode_streams,
    launch_threads,
    open_step,
    open_view,
    step_program,
)
from zarr_gpu.codecs.lz4 import Lz4Decompressor
from zarr_gpu.codecs.shuffle import LAYOUT, SHUFFLE_PROGRAM, rearrange
from zarr_gpu.codecs.zstd.device import ZstdDecompressor
from zarr_gpu.cuda.program import WARP, Program, words
from zarr_gpu.cuda.workspace import ALLOCATION_BYTES, DeviceBatch, Workspace
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table

METHODS = 3  # raw, LZ4, zstd
SURVEY_WORDS = 3 * METHODS + 1
# Blosc's smallest block is 128 bytes, less what rounding to whole items takes. A last block adds one stream.
MIN_STREAM_BYTES, SPARE_STREAMS = 64, 1
# A stream's place in the tables, whichever decompressor takes it.
STREAM_BYTES = STREAM_TABLE_BYTES + NVCOMP_STREAM_BYTES
# zstd streams of this size or more are decoded in one pass. It is the least that Blosc picks by itself.
USUAL_ZSTD_STREAM_BYTES = 32 * KiB
# Where the metadata says LZ4, each chunk still brings scratch for a zstd block of Blosc's default size.
STRAY_ZSTD_BYTES = 256 * KiB
# Two steps; the layouts, the survey, the counters and three tables of streams; nvCOMP's allocations for LZ4.
FIXED_BYTES = 2 * STEP_BYTES + 6 * ALLOCATION_BYTES + 128 + NVCOMP_FIXED_BYTES


class Frames(ctypes.Structure):
    _fields_ = (
        ("step", Step),
        *words("wanted", "layouts", "survey"),
        ("streams", Streams * METHODS),
        *words("listed", "results"),
    )


class Copying(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("parts"))


_PROGRAM = step_program(
    "stream_table.cu",
    "shuffle_layout.cu",
    "blosc_format.cu",
    "blosc_decode.cu",
    constants={"MIN_STREAM_BYTES": MIN_STREAM_BYTES, "SPARE_STREAMS": SPARE_STREAMS},
)
_SURVEY_FRAMES = _PROGRAM.kernel("survey_frames", Frames)
_LIST_STREAMS = _PROGRAM.kernel("list_streams", Frames)
_COPY_STREAMS = _PROGRAM.kernel("copy_streams", Copying)


@dataclass(frozen=True)
class BloscDecoder:
    zstd: Decompressor
    expects_zstd: bool  # as the metadata has it; this only sizes the scratch

    @property
    def programs(self) -> Sequence[Program]:
        expected = self.zstd if self.expects_zstd else Lz4Decompressor()
        return _PROGRAM, STREAMS_PROGRAM, SHUFFLE_PROGRAM, *expected.programs

    def scratch_bytes(self, capacities: Table) -> Table:
        return 2 * capacities + FIXED_BYTES + self._stream_room(capacities)

    def _stream_room(self, capacities: Table) -> Table:
        """The scratch for the tables of streams, and then for zstd.

        With tiny streams the tables grow, and zstd takes more passes.
        """
        covered = capacities if self.expects_zstd else np.minimum(capacities, STRAY_ZSTD_BYTES)
        streams = 2 + covered // USUAL_ZSTD_STREAM_BYTES
        listed = streams + (capacities - covered) // MIN_STREAM_BYTES
        return self.zstd.scratch_bound(streams, covered, covered) + STREAM_BYTES * listed

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        layouts = work.allocate(LAYOUT.itemsize * rows.count)
        loads, any_shuffled = _survey(work, step, rows.wanted, layouts)
        final = (open_step if any_shuffled else open_view)(work, step.results(capacities), capacities)
        streams = (Streams * METHODS)(*(Streams.allocate(work, load.streams, rows) for load in loads))
        fields = {"streams": streams, "listed": work.zeros(4 * METHODS), "results": final.targets}
        launch_threads(work, _LIST_STREAMS, rows.count * WARP, step=step, wanted=rows.wanted, **fields)
        room = int(self._stream_room(capacities).sum()) - STREAM_BYTES * sum(load.streams for load in loads)
        self._decompress(work, list(streams), loads, room)
        if any_shuffled:
            rearrange(work, final, layouts, forward=False, per_row=True)
        return DeviceBatch(rows.count, final.targets, step.target_sizes, rows.statuses, capacities)

    def _decompress(self, work: Workspace, streams: list[Streams], loads: list[Load], room: int) -> None:
        raw, lz4, zstd = loads
        if raw.streams:
            parts = count_parts(raw.streams, raw.largest, raw.total)
            work.launch(_COPY_STREAMS, raw.streams * parts, PART_THREADS, streams=streams[0], parts=parts)
        if lz4.streams:
            decode_streams(work, Lz4Decompressor(), streams[1], lz4, exact=True)
        if zstd.streams:
            fits = self.zstd.scratch_bound(*zstd) <= room
            decompressor = self.zstd if fits else ZstdDecompressor(scratch_limit=room)
            decode_streams(work, decompressor, streams[2], zstd, exact=True)


def _survey(work: Workspace, step: Step, wanted: int, layouts: int) -> tuple[list[Load], bool]:
    """Reject damaged frames. Of the others, return the streams of each method, and whether any frame is shuffled."""
    survey = work.zeros(8 * SURVEY_WORDS)
    fields = {"wanted": wanted, "layouts": layouts, "survey": survey}
    launch_threads(work, _SURVEY_FRAMES, step.rows.count * WARP, step=step, **fields)
    found = work.download(survey, SURVEY_WORDS, np.uint64)
    work.wait()
    return [Load(*tally) for tally in found[:-1].reshape(METHODS, 3).tolist()], bool(found[-1])
