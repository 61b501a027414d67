"""Our zstd decoder beside nvCOMP's, on the same chunks of level 3. Input and output are on the device."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial

import numcodecs
import numpy as np

from benchmarks import fields
from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.markdown import byte_size, first_against_the_rest
from benchmarks.results import OURS
from zarr_gpu.codecs.device_decoding import StreamDecoder
from zarr_gpu.codecs.zstd.device import NvcompDecompressor, ZstdDecompressor
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.budget import release_memory
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.tables import offsets_of
from zarr_gpu.threads import parallel_map

TABLE = first_against_the_rest((OURS, "nvCOMP"), "against nvCOMP")
FIELDS = (fields.microscopy, fields.weather, fields.labels)
LEVEL = 3


def cases(bench: Bench) -> Iterator[Case]:
    """A large batch of each field, and a small batch of the first."""
    if not (gpu := bench.memory.gpu):
        return
    large, small = bench.size.decoder_batches
    data, work = lru_cache(1)(_data), Workspace(gpu)

    def row(field: fields.Field, batch_bytes: int, chunk_bytes: int) -> Row:
        release_memory()
        return _row(gpu, work, data(field, batch_bytes).reshape(-1, chunk_bytes))

    try:
        for field, batch_bytes in (*((field, large) for field in FIELDS), (FIELDS[0], small)):
            for chunk_bytes in bench.size.decoder_chunks:
                name, variant = f"{byte_size(batch_bytes)} of {field.__name__}", f"chunks of {byte_size(chunk_bytes)}"
                yield Case(name, variant, partial(row, field, batch_bytes, chunk_bytes))
    finally:
        work.reset()
        work.resize(0, 0)


def _data(field: fields.Field, nbytes: int) -> np.ndarray:
    edge = min(1024, math.isqrt(nbytes // 4))
    shape = (nbytes // fields.dtype_of(field).itemsize // edge**2, edge, edge)
    return fields.generate(field, shape).view(np.uint8).ravel()


def _row(gpu: Gpu, work: Workspace, chunks: np.ndarray) -> Row:
    blobs = parallel_map(numcodecs.Zstd(LEVEL).encode, list(chunks))
    sizes, capacities = np.array([len(blob) for blob in blobs]), np.full(len(blobs), chunks.shape[1])
    stored = gpu.upload(np.frombuffer(b"".join(blobs) + bytes(64), np.uint8))
    tables = [gpu.upload(table) for table in (address_of(stored) + offsets_of(sizes), sizes, np.zeros_like(sizes))]
    gpu.synchronize()
    rows = DeviceBatch(len(blobs), *map(address_of, tables), sizes)

    def trial(library: str, decoder: StreamDecoder) -> Trial:
        def prepare(_kept_alive: object = (stored, tables)) -> None:  # `rows` has only their addresses
            work.reset()
            work.zeros(int(decoder.scratch_bytes(capacities).sum()))  # no earlier output can pass for this one's
            work.reset()

        def run() -> DeviceBatch:
            decoded = decoder.decode(work, rows, capacities)
            work.wait()
            return decoded

        return Trial(library, "", run, prepare)

    trials = [trial(OURS, StreamDecoder(ZstdDecompressor())), trial("nvCOMP", StreamDecoder(NvcompDecompressor()))]
    return Row(trials, partial(_is_right, work, chunks), "GB/s", chunks.nbytes / 1e9)


def _is_right(work: Workspace, chunks: np.ndarray, rows: DeviceBatch) -> bool:
    addresses, sizes = (work.download(table, rows.count, np.int64) for table in (rows.addresses, rows.sizes))
    statuses = work.download(rows.statuses, rows.count, np.int32)
    work.wait()
    found = work.download(int(addresses[0]), chunks.size, np.uint8)  # equal rows lie back to back
    work.wait()
    return not statuses.any() and (sizes == chunks.shape[1]).all() and np.array_equal(found, chunks.ravel())
