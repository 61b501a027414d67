"""Rows that write a whole array into a new store."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.bench import Bench, stored_files
from benchmarks.harness import OURS, Row, Trial
from benchmarks.peers import Location, Peer


def write_row(bench: Bench, name: str, layout: str, durable: bool) -> Row:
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
