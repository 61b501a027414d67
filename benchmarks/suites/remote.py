"""Whole arrays and batches of crops from servers on this machine, which share its cores.

The HTTP server waits 30 ms before each answer. S3 is SeaweedFS, and is left out unless `weed` is on PATH and botocore
is installed. Each run starts from a newly opened array, so the requests include those for shard indexes.

zarrs has one request in flight for each thread of a process-wide pool. To see its best, run this suite by itself with
`RAYON_NUM_THREADS=64`.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

from benchmarks.bench import Bench, Dataset
from benchmarks.harness import Case, Row, Trial
from benchmarks.reading import boxes_row, whole_row
from benchmarks.servers import Server, http_server, s3_server

LATENCY_SECONDS = 0.03
WHOLE_READS = ("zstd-256K-sharded", "zstd-1M")


def cases(bench: Bench) -> Iterator[Case]:
    starts = {"HTTP": partial(http_server, bench.folder, LATENCY_SECONDS)}
    if shutil.which("weed") and find_spec("botocore"):
        starts["S3"] = partial(s3_server, bench.folder / "seaweed")
    crops = bench.size.remote_crops
    rows = [
        *((layout, layout, whole_row) for layout in WHOLE_READS),
        ("crops", crops.layout, partial(boxes_row, boxes=crops)),
    ]
    with ExitStack() as stack:
        makers = {protocol: _row_maker(bench, stack, start) for protocol, start in starts.items()}
        for name, layout, local_row in rows:
            for protocol, make in makers.items():
                yield Case(name, protocol, partial(make, layout, local_row))


def _row_maker(
    bench: Bench, stack: ExitStack, start: Callable[[], AbstractContextManager[Server]]
) -> Callable[..., Row]:
    """The server starts with the first row that needs it."""
    server = cache(lambda: stack.enter_context(start()))

    @cache
    def published(layout: str) -> Dataset:
        local = bench.dataset(layout)
        return replace(local, location=server().publish(local.location))

    def make(layout: str, local_row: Callable[[Bench, Dataset], Row]) -> Row:
        row = local_row(bench, published(layout))
        return replace(row, trials=[_counted(trial, server()) for trial in row.trials])

    return make


def _counted(trial: Trial, server: Server) -> Trial:
    before = 0

    def prepare() -> None:
        nonlocal before
        trial.prepare()
        before = server.requests()

    return replace(trial, prepare=prepare, remark=lambda: f"{server.requests() - before:,} requests")
