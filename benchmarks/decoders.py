"""Our zstd decoder beside nvCOMP's, on the same chunks. Input and output are on the device; every byte is checked."""

import math
import statistics
import time
from collections.abc import Sequence

import numcodecs
import numpy as np

from benchmarks import fields
from zarr_gpu.codecs.device.nvcomp_decode import TrustedZstd
from zarr_gpu.codecs.device.streams import Decompressor, StreamDecoder
from zarr_gpu.codecs.device.zstd import Zstd
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.budget import release_memory
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.cuda.rows import Rows
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.tables import offsets_of
from zarr_gpu.threads import parallel_map

FIELDS = {"microscopy": (fields.microscopy, 2), "weather": (fields.weather, 4), "labels": (fields.labels, 4)}
CHUNK_BYTES = (64 * KiB, 256 * KiB, MiB, 4 * MiB, 32 * MiB)
LEVEL = 3
REPEATS = 5


def table(small: bool) -> str:
    """Markdown. Needs a GPU."""
    return measure(CHUNK_BYTES, *((128 * MiB, 32 * MiB) if small else (GiB, 64 * MiB)))


def measure(chunk_sizes: Sequence[int], batch_bytes: int, small_batch_bytes: int) -> str:
    """Rates for a large batch of each field, and times for a small batch of the first."""
    gpu = resolve("cuda")
    assert gpu is not None
    release_memory()
    rates: dict[int, list[str]] = {size: [] for size in chunk_sizes}
    times: dict[int, str] = {}
    for field, item_bytes in FIELDS.values():
        edge = min(1024, math.isqrt(batch_bytes // 4))
        data = fields.generate(field, (batch_bytes // item_bytes // edge**2, edge, edge)).view(np.uint8).ravel()
        for size in chunk_sizes:
            chunks = data.reshape(-1, size)
            blobs = parallel_map(numcodecs.Zstd(LEVEL).encode, list(chunks))
            rates[size].append(
                " / ".join(f"{batch_bytes / seconds / 1e9:.1f}" for seconds in _race(gpu, chunks, blobs))
            )
            if size not in times:
                count = max(1, small_batch_bytes // size)
                times[size] = " / ".join(
                    f"{1e3 * seconds:.1f}" for seconds in _race(gpu, chunks[:count], blobs[:count])
                )
    header = ["Chunk", *(f"{name}, {_text(batch_bytes)}, GB/s" for name in FIELDS)]
    header.append(f"{next(iter(FIELDS))}, {_text(small_batch_bytes)}, ms")
    lines = [header, ["---"] * len(header), *([_text(size), *rates[size], times[size]] for size in chunk_sizes)]
    return f"zstd level {LEVEL}, ours / nvCOMP's.\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(nbytes: int) -> str:
    return f"{nbytes // MiB} MiB" if nbytes >= MiB else f"{nbytes // KiB} KiB"


def _race(gpu: Gpu, chunks: np.ndarray, blobs: Sequence[bytes]) -> list[float]:
    """Seconds for our decoder, then for nvCOMP's."""
    sizes = np.array([len(blob) for blob in blobs])
    with gpu.activate():
        stored = gpu.upload(np.frombuffer(b"".join(blobs) + bytes(64), np.uint8))
        tables = [gpu.upload(table) for table in (address_of(stored) + offsets_of(sizes), sizes, np.zeros_like(sizes))]
        gpu.synchronize()
    addresses, stored_sizes, statuses = map(address_of, tables)
    rows, work = Rows(len(blobs), addresses, stored_sizes, statuses, sizes), Workspace(gpu)
    try:
        return [_seconds(work, decompressor, rows, chunks) for decompressor in (Zstd(), TrustedZstd())]
    finally:
        work.reset()
        work.resize(0, 0)


def _seconds(work: Workspace, decompressor: Decompressor, rows: Rows, chunks: np.ndarray) -> float:
    """The median time from the first call to an idle device."""
    decoder, capacities = StreamDecoder(decompressor), np.full(rows.count, chunks.shape[1])
    times = []
    for _ in range(2 + REPEATS):  # the first two compile the kernels and grow the workspace
        work.reset()
        work.zeros(int(decoder.scratch_bytes(capacities).sum()))  # no earlier output can pass for this one's
        work.reset()
        start = time.perf_counter()
        decoded = decoder.decode(work, rows, capacities)
        work.wait()
        times.append(time.perf_counter() - start)
    _check(work, decoded, chunks)
    return statistics.median(times[2:])


def _check(work: Workspace, rows: Rows, chunks: np.ndarray) -> None:
    addresses, sizes = (work.download(table, rows.count, np.int64) for table in (rows.addresses, rows.sizes))
    statuses = work.download(rows.statuses, rows.count, np.int32)
    work.wait()
    found = work.download(int(addresses[0]), chunks.size, np.uint8)  # equal rows lie back to back
    work.wait()
    if statuses.any() or (sizes != chunks.shape[1]).any() or not np.array_equal(found, chunks.ravel()):
        raise AssertionError("a zstd decoder refused a chunk or gave wrong bytes")
