"""What the machine can do, on all its cores. A read is bounded by the page cache times the compression ratio."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numcodecs
import numpy as np

from benchmarks.bench import Bench
from benchmarks.harness import figure, table_head, table_line
from zarr_gpu.threads import core_count, parallel_map

PIECE_BYTES = 1 << 20


def report(bench: Bench) -> Iterator[str]:
    data = bench.values("zstd-256K-sharded").reshape(-1).view("uint8")
    yield from table_head("", "GB/s")
    for name, run in _jobs(bench, data):
        seconds = min(_seconds(run) for _ in range(1 + bench.size.repeats // 2))
        yield table_line(name, figure(data.nbytes / 1e9 / seconds))


def _jobs(bench: Bench, data: np.ndarray) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each job handles all of `data` once."""
    memory, zstd = bench.memory, numcodecs.Zstd(3)
    host = memory.host_empty(data.shape, data.dtype)
    pieces = [slice(start, start + PIECE_BYTES) for start in range(0, len(data), PIECE_BYTES)]
    frames = parallel_map(lambda piece: zstd.encode(data[piece]), pieces)

    def on_all_cores(function: Callable[[slice], Any], threads: int | None = None) -> Callable[[], Any]:
        return partial(parallel_map, function, pieces, threads)

    def write(piece: slice) -> None:
        with open(bench.folder / f"ceiling-{piece.start}", "wb") as file:
            file.write(data[piece])
            file.flush()
            os.fsync(file.fileno())

    def read(piece: slice) -> None:
        with open(bench.folder / f"ceiling-{piece.start}", "rb", buffering=0) as file:
            file.readinto(host[piece])

    yield "Memory copy", on_all_cores(lambda piece: np.copyto(host[piece], data[piece]))
    yield "Writing files of 1 MiB, with fsync", on_all_cores(write, threads=4 * core_count())
    yield "Reading them from the page cache", on_all_cores(read)
    yield "zstd decoding", on_all_cores(lambda piece: zstd.decode(frames[piece.start // PIECE_BYTES], host[piece]))
    yield "zstd encoding, level 3", on_all_cores(lambda piece: zstd.encode(data[piece]))
    if memory.gpu:
        array = memory.xp.empty(data.shape, data.dtype)
        yield "Pinned memory to the GPU", lambda: memory.wait(memory.upload(host, array))
        yield "The GPU to pinned memory", lambda: memory.download(array, host)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
