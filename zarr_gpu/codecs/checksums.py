"""Codecs that add a 32-bit checksum."""

import zlib
from collections.abc import Callable
from typing import Any

import fastcrc
import numpy as np

from zarr_gpu.codecs.base import Codec, Form, Size, Source, as_bytes, join, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Values

CHECKSUM_BYTES = 4
# The function, and where its value goes by default. Each reads in place and releases the GIL.
CHECKSUMS: dict[str, tuple[Callable[[Any], int], str]] = {
    "crc32c": (fastcrc.crc32.iscsi, "end"),
    "crc32": (fastcrc.crc32.iso_hdlc, "start"),
    "adler32": (zlib.adler32, "start"),
}


class Checksum(Codec):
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


class Hdf5Checksum(Codec):
    """fletcher32 and jenkins_lookup3."""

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
