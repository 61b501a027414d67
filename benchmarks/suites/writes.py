"""Whole arrays, into new stores, with each store's compression ratio.

With a GPU the values start there, and the peers copy them to pinned memory first. zarr-python and zarrs cannot
fsync, so in those rows the benchmark does it for them, once they have written everything.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.bench import Bench, stored_files
from benchmarks.harness import OURS, Row, Trial
from benchmarks.peers import Location, Peer

LAYOUTS = ("zstd-64K-sharded", "zstd-1M", "blosc-lz4-2M-v2")


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(
        _row(bench, name, layout, durable)
        for layout in LAYOUTS
        for durable in (False, True)
        if bench.wants(name := f"write {layout}, {'fsync' if durable else 'no fsync'}")
    )


def _row(bench: Bench, name: str, layout: str, durable: bool) -> Row:
    memory, values = bench.memory, bench.values(layout)
    source = memory.wait(memory.xp.asarray(values))
    host = memory.host_empty(values.shape, values.dtype) if memory.gpu else values
    empty_store = partial(bench.empty_store, layout, "written")
    location = empty_store()

    def ours() -> None:
        bench.open(location, mode="r+", durable=durable)[...] = source

    def theirs(peer: Peer) -> None:
        if memory.gpu:
            memory.download(source, host)
        peer.write(location, host, durable)

    def ratio() -> str:
        return f"ratio {values.nbytes / sum(path.stat().st_size for path in stored_files(location)):.2f}"

    def trial(library: str, setting: str, write: Callable[[], None]) -> Trial:
        return Trial(library, setting, write, empty_store, ratio)

    trials = [trial(OURS, "", ours), *(trial(p.library, p.setting, partial(theirs, p)) for p in bench.peers)]
    return Row(name, "GB/s", values.nbytes / 1e9, trials, lambda _: _holds(bench, location, values))


def _holds(bench: Bench, location: Location, values: np.ndarray) -> bool:
    if not bench.referee:
        return np.array_equal(np.asarray(bench.open(location)), values)
    found = np.empty_like(values)
    bench.referee.read(bench.referee.open(location), [...], [found])
    return np.array_equal(found, values)
