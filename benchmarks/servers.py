"""The tests' servers, each in a process of its own on loopback, holding the benchmark's stores."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch
from urllib.request import ProxyHandler, build_opener

from benchmarks.bench import stored_files
from benchmarks.peers import Location
from tests.remote.seaweed import run_seaweed
from tests.stores.http_server import serve
from zarr_gpu.stores.resolve import open_store

# SeaweedFS counts a request just after it has answered.
SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Server:
    publish: Callable[[Location], Location]  # from a local store to the same bytes on the server
    requests: Callable[[], int]  # since it started


@contextmanager
def http_server(folder: Path, latency_seconds: float) -> Iterator[Server]:
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=_serve_http, args=(folder, latency_seconds, other_end), daemon=True)
    process.start()
    other_end.close()

    def publish(local: Location) -> Location:
        return replace(local, url=f"{url}/{Path(local.url).relative_to(folder)}")

    def requests() -> int:
        pipe.send(None)
        return pipe.recv()

    try:
        url = pipe.recv()
        yield Server(publish, requests)
    finally:
        process.kill()
        process.join()
        pipe.close()


def _serve_http(folder: Path, latency_seconds: float, pipe: Connection) -> None:
    with serve(folder, latency_seconds) as server:
        pipe.send(server.url)
        while True:
            pipe.recv()
            pipe.send(len(server.requests))


@contextmanager
def s3_server(folder: Path) -> Iterator[Server]:
    """Every client is given its address and keys, so that none looks for credentials."""

    def publish(local: Location) -> Location:
        url = f"s3://{seaweed.bucket}/{Path(local.url).name}"
        with open_store(url, writable=True, storage_options=options).writing() as writer:
            for key, path in stored_files(local).items():
                writer.replace(key, [path.read_bytes()])
        return replace(local, url=url, storage_options=options)

    def requests() -> int:
        time.sleep(SETTLE_SECONDS)
        with build_opener(ProxyHandler({})).open(seaweed.metrics_url) as page:
            lines = page.read().decode().splitlines()
        return round(sum(float(line.split()[-1]) for line in lines if line.startswith("SeaweedFS_s3_request_total{")))

    with run_seaweed(folder) as seaweed:
        options = seaweed.storage_options
        # tensorstore takes keys only from the environment, and the user's own AWS settings must not apply.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        environment |= {"AWS_ACCESS_KEY_ID": options["key"], "AWS_SECRET_ACCESS_KEY": options["secret"]}
        with patch.dict(os.environ, environment, clear=True):
            yield Server(publish, requests)
