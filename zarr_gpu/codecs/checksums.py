"""Codecs that add a 32-bit checksum. crc32c also has device forms, for which nvCOMP computes the sums."""

import ctypes
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fastcrc
import numpy as np

from zarr_gpu.codecs.base import Codec, Form, Source, as_bytes, join, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch, Size
from zarr_gpu.codecs.device_decoding import STEP_BYTES, StageDecoder, Step, launch_threads, open_view, step_program
from zarr_gpu.codecs.device_encoding import RANGE_TABLE_BYTES, DeviceRanges, StageEncoder, contiguous, join_ranges
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.program import words
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Table, Values

CHECKSUM_BYTES = 4
# The function, and where its value goes by default. Each reads in place and releases the GIL.
CHECKSUMS: dict[str, tuple[Callable[[Any], int], str]] = {
    "crc32c": (fastcrc.crc32.iscsi, "end"),
    "crc32": (fastcrc.crc32.iso_hdlc, "start"),
    "adler32": (zlib.adler32, "start"),
}


class _Checksums(ctypes.Structure):
    _fields_ = (("step", Step), *words("computed", "at_start"))


_PROGRAM = step_program("crc32c.cu")
_TRIM_CHECKSUMS = _PROGRAM.kernel("trim_checksums", _Checksums)
_COMPARE_CHECKSUMS = _PROGRAM.kernel("compare_checksums", _Checksums)


class Checksum(Codec):
    """crc32c, crc32 and adler32."""

    is_checksum = True

    def configure(self, settings: Settings, source: Source) -> None:
        self._compute, default = CHECKSUMS[self.name]
        choices = ("start", "end") if settings.legacy else (default,)
        self._at_end = settings.choice("location", choices, default) == "end"

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + CHECKSUM_BYTES

    def encode(self, values: Values) -> Values:
        data = as_bytes(values)
        checksum = self._compute(data).to_bytes(CHECKSUM_BYTES, "little")
        return join(data, checksum) if self._at_end else join(checksum, data)

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        chunks = batch.views()
        checksums = [self._compute(chunk).to_bytes(CHECKSUM_BYTES, "little") for chunk in chunks]
        pairs = zip(chunks, checksums, strict=True) if self._at_end else zip(checksums, chunks, strict=True)
        return ChunkBatch.join(map(b"".join, pairs))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        if len(data) < CHECKSUM_BYTES:
            raise CorruptChunkError(f"has {len(data)} bytes, too few for a checksum")
        if self._at_end:
            payload, stored = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
        else:
            stored, payload = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
        found, expected = self._compute(payload), int.from_bytes(stored.data, "little")
        if found != expected:
            raise CorruptChunkError(f"is {found:#010x}, expected {expected:#010x}")
        return payload

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        payloads = batch.trimmed(0, CHECKSUM_BYTES) if self._at_end else batch.trimmed(CHECKSUM_BYTES)
        stored = batch.words(batch.offsets + payloads.sizes if self._at_end else batch.offsets)
        found = np.fromiter(map(self._compute, payloads.views()), np.int64, len(stored))
        return payloads if payloads.sizes.min() >= 0 and (found == stored).all() else None

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        return Crc32cDecoder(at_start=not self._at_end) if self.name == "crc32c" else None

    def device_encoder(self, form: Form) -> StageEncoder | None:
        return Crc32cEncoder(at_start=not self._at_end) if self.name == "crc32c" else None


@dataclass(frozen=True)
class Crc32cDecoder:
    """Verifies and removes the checksum, and copies no bytes. A later stage, or the gather, rejects too long a row."""

    at_start: bool
    programs = (_PROGRAM,)

    def scratch_bytes(self, capacities: Table) -> Table:
        return np.full_like(capacities, STEP_BYTES)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_view(work, rows, capacities)
        launch_threads(work, _TRIM_CHECKSUMS, rows.count, step=step, at_start=self.at_start)
        computed = nvcomp.crc32c(work, rows.count, step.targets, step.target_sizes, int(rows.bounds.max()))
        launch_threads(work, _COMPARE_CHECKSUMS, rows.count, step=step, computed=computed, at_start=self.at_start)
        return step.results(rows.bounds)


@dataclass(frozen=True)
class Crc32cEncoder:
    at_start: bool
    programs, frees_input = (), False

    def scratch_bytes(self, size: int) -> int:
        return 2 * RANGE_TABLE_BYTES

    def encode(self, work: Workspace, chunks: DeviceRanges) -> DeviceRanges:
        chunks = contiguous(work, chunks, 1)
        count, table = len(chunks.sizes), work.upload(np.array([chunks.addresses, chunks.sizes]))
        found = nvcomp.crc32c(work, count, table, table + 8 * count, int(chunks.sizes.max()))
        checksums = DeviceRanges.whole(found + 4 * np.arange(count), np.full(count, 4))
        return join_ranges(checksums, chunks) if self.at_start else join_ranges(chunks, checksums)


class Hdf5Checksum(Codec):
    """fletcher32 and jenkins_lookup3."""

    is_checksum = True

    def configure(self, settings: Settings, source: Source) -> None:
        if self.name == "fletcher32":
            self._codec = require("numcodecs").Fletcher32()
        else:
            settings.choice("prefix", (), None)  # bytes, which JSON cannot hold
            self._codec = require("numcodecs").JenkinsLookup3(settings.integer("initval", 0, (1 << 32) - 1, 0))

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + 4

    def encode(self, values: Values) -> Values:
        return wrap(self._codec.encode(as_bytes(values)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        if values.nbytes <= self.encoded_bytes(0):
            raise CorruptChunkError(f"has {values.nbytes} bytes, too few for data and a checksum")
        return wrap(self._codec.decode(as_bytes(values)))
