"""What the machine can do, on all its cores. A read is bounded by the page cache times the compression ratio."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numcodecs
import numpy as np

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.markdown import Table, quantity
from zarr_gpu.threads import core_count, parallel_map

TABLE = Table((), "rate", lambda result: quantity(result, *result.timings.values()))
PIECE_BYTES = 1 << 20


class Jobs:
    """Each public method handles all of `data` once."""

    def __init__(self, bench: Bench) -> None:
        self._memory, self._folder, self._zstd = bench.memory, bench.folder, numcodecs.Zstd(3)
        self.data = bench.values("zstd-256K-sharded").reshape(-1).view("uint8")
        self._host = self._memory.host_empty(self.data.shape, self.data.dtype)
        self._array = self._memory.xp.empty(self.data.shape, self.data.dtype)
        self._pieces = [slice(start, start + PIECE_BYTES) for start in range(0, len(self.data), PIECE_BYTES)]
        self._frames = self.encode()
        self.write()

    def copy(self) -> None:
        parallel_map(lambda piece: np.copyto(self._host[piece], self.data[piece]), self._pieces)

    def write(self) -> None:
        def write_one(piece: slice) -> None:
            with open(self._folder / f"ceiling-{piece.start}", "wb") as file:
                file.write(self.data[piece])
                file.flush()
                os.fsync(file.fileno())

        parallel_map(write_one, self._pieces, threads=4 * core_count())

    def read(self) -> None:
        def read_one(piece: slice) -> None:
            with open(self._folder / f"ceiling-{piece.start}", "rb", buffering=0) as file:
                file.readinto(self._host[piece])

        parallel_map(read_one, self._pieces)

    def decode(self) -> None:
        parallel_map(
            lambda piece: self._zstd.decode(self._frames[piece.start // PIECE_BYTES], self._host[piece]), self._pieces
        )

    def encode(self) -> list[bytes]:
        return parallel_map(lambda piece: self._zstd.encode(self.data[piece]), self._pieces)

    def upload(self) -> None:
        self._memory.wait(self._memory.upload(self._host, self._array))

    def download(self) -> None:
        self._memory.download(self._array, self._host)


ON_THE_HOST = {
    "copying memory": Jobs.copy,
    "writing files of 1 MiB with fsync": Jobs.write,
    "reading them from the page cache": Jobs.read,
    "decoding zstd": Jobs.decode,
    "encoding zstd (level 3)": Jobs.encode,
}
WITH_A_GPU = {"pinned memory to the GPU": Jobs.upload, "the GPU to pinned memory": Jobs.download}


def cases(bench: Bench) -> Iterator[Case]:
    jobs = cache(partial(Jobs, bench))

    def row(job: Callable[[Jobs], Any]) -> Row:
        return Row([Trial("machine", "", partial(job, jobs()))], lambda _: True, "GB/s", jobs().data.nbytes / 1e9)

    for name, job in (ON_THE_HOST | WITH_A_GPU if bench.memory.gpu else ON_THE_HOST).items():
        yield Case(name, "", partial(row, job))
