"""Whole arrays and batches of crops from servers on this machine, which share its cores.

The HTTP server waits 30 ms before each answer. S3 is SeaweedFS, and is left out unless `weed` is on PATH and botocore
is installed. Each run starts from a newly opened array, so the requests include those for shard indexes.

zarrs has one request in flight for each thread of a process-wide pool. To see its best, run this suite by itself with
`RAYON_NUM_THREADS=64`.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

from benchmarks.bench import Bench, Dataset
from benchmarks.harness import Row, Trial
from benchmarks.reading import boxes_row, whole_row
from benchmarks.servers import Server, http_server, s3_server

LATENCY_SECONDS = 0.03
WHOLE_READS = ("zstd-256K-sharded", "zstd-1M")


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(_rows(bench))


def _rows(bench: Bench) -> Iterator[Row]:
    yield from _rows_from(bench, "HTTP", partial(http_server, bench.folder, LATENCY_SECONDS))
    if shutil.which("weed") and find_spec("botocore"):
        yield from _rows_from(bench, "S3", partial(s3_server, bench.folder / "seaweed"))


def _rows_from(bench: Bench, protocol: str, start: Callable[[], AbstractContextManager[Server]]) -> Iterator[Row]:
    crops = bench.size.remote_crops
    cases = [(f"{protocol} {layout}", layout, whole_row) for layout in WHOLE_READS]
    cases.append((f"{protocol} crops", crops.layout, partial(boxes_row, boxes=crops)))
    cases = [case for case in cases if bench.wants(case[0])]
    if not cases:
        return
    with start() as server:

        @cache
        def published(layout: str) -> Dataset:
            local = bench.dataset(layout)
            return replace(local, location=server.publish(local.location))

        for name, layout, make_row in cases:
            row = make_row(bench, name, published(layout))
            yield replace(row, trials=[_counted(trial, server) for trial in row.trials])


def _counted(trial: Trial, server: Server) -> Trial:
    before = 0

    def prepare() -> None:
        nonlocal before
        trial.prepare()
        before = server.requests()

    return replace(trial, prepare=prepare, remark=lambda: f"{server.requests() - before:,} requests")
