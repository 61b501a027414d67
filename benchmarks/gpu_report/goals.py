"""The speed goals on an H100 with 16 cores. Each is also to be twice as fast as the fastest peer in the same run."""

from typing import NamedTuple

from benchmarks.results import OURS, Result

TIMES_THE_FASTEST_PEER = 2


class Goal(NamedTuple):
    name: str
    suite: str
    row: str
    figure: float  # in the row's unit: the least rate, or the most seconds

    def seconds(self, result: Result) -> float:
        """The time that it allows for one run of the row."""
        return self.figure * result.amount if result.unit == "s" else result.amount / self.figure

    def is_met(self, result: Result) -> bool:
        speedup = result.speedup()
        is_ahead = speedup is None or speedup >= TIMES_THE_FASTEST_PEER
        return is_ahead and result.timings[OURS].seconds <= self.seconds(result)


_READS = {
    "zstd-32K-sharded": 60,
    "zstd-64K-sharded": 70,
    "zstd-256K-sharded": 70,
    "zstd-1M": 50,
    "zstd-16M": 55,
    "zstd-1M-labels": 110,
    "blosc-zstd-256K-sharded": 70,
    "blosc-lz4-2M-v2": 40,
    "gzip-1M": 5,
    "zstd-256K-sharded, cached": 130,
}
_CROPS = {"crops-3d": 5_000, "crops-2d": 61_000, "timesteps": 1_500}
_WRITES = {"zstd-64K-sharded": 8, "zstd-1M": 4.5, "blosc-lz4-2M-v2": 27}

GOALS = [
    *(Goal(row, "reads", row, rate) for row, rate in _READS.items()),
    *(Goal(row, "loader", row, rate) for row, rate in _CROPS.items()),
    Goal("window", "crops", "window", 290e-6),
    *(Goal(f"write {row}", "writes", f"{row}, no fsync", rate) for row, rate in _WRITES.items()),
]
