"""The GPU's zstd decoders alone, with their input and output on the device."""

from collections.abc import Iterator

from benchmarks import decoders
from benchmarks.bench import Bench


def report(bench: Bench) -> Iterator[str]:
    if bench.memory.gpu and bench.wants("decoders"):
        yield decoders.table(small=bench.size.name != "full")
