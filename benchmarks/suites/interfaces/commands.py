"""The commands, and the start of a process."""

import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench, stored_bytes
from benchmarks.harness import Row, Trial
from benchmarks.results import OURS, ZARR_DEFAULT
from zarr_gpu.cli.main import main

# `zarr-gpu bench` runs for as long as it is told to, so its row shows what it adds to that.
BENCH_SECONDS = "0.01"
# zarr-python imports CuPy wherever it is installed, which is no cost of its own.
IMPORTS = {
    OURS: "import zarr_gpu",
    ZARR_DEFAULT: "import sys; sys.modules['cupy'] = None; import zarr",
    "tensorstore": "import tensorstore",
}
# Prints the seconds that it takes to import our own modules, once all others are loaded.
OWN_MODULES = """
import sys, time, zarr_gpu
for name in [name for name in sys.modules if name.partition(".")[0] == "zarr_gpu"]:
    del sys.modules[name]
start = time.perf_counter()
import zarr_gpu
print(time.perf_counter() - start)
"""


def _command(*arguments: str) -> Any:
    with redirect_stdout(io.StringIO()) as output:
        status = main([*arguments, "--json"])
    if status:
        raise RuntimeError(f"zarr-gpu {arguments[0]} failed: {output.getvalue()}")
    return json.loads(output.getvalue())


def _row(bench: Bench, arguments: list[str], is_right: Callable[[Any], bool]) -> Row:
    return Row([Trial(OURS, "", partial(_command, *arguments), bench.clear_target)], is_right)


def _chunk_bytes(bench: Bench, layout: str) -> int:
    location = bench.dataset(layout).location
    return stored_bytes(location) - Path(location.url, "zarr.json").stat().st_size


def _info_row(bench: Bench, layout: str) -> Row:
    expected = _chunk_bytes(bench, layout)
    arguments = ["info", bench.dataset(layout).location.url]
    return _row(bench, arguments, lambda report: report["nodes"][0]["stored"]["bytes"] == expected)


def _verify_row(bench: Bench, layout: str) -> Row:
    grids = bench.size.layouts[layout]
    chunks = np.prod(np.floor_divide(grids.shape, grids.chunks))
    arguments = ["verify", bench.dataset(layout).location.url]
    return _row(bench, arguments, lambda report: (report["chunks"], report["problems"]) == (chunks, []))


def _copy_row(bench: Bench, layout: str) -> Row:
    """Into chunks of twice the width."""
    dataset, (*chunks, width) = bench.dataset(layout), bench.size.layouts[layout].chunks
    options = ["--chunks", ",".join(map(str, (*chunks, 2 * width))), "--device", bench.memory.device]
    arguments = ["copy", dataset.location.url, bench.target.url, *options]
    return _row(bench, arguments, lambda _: bench.holds(bench.target, dataset.values))


def _preview_row(bench: Bench, layout: str) -> Row:
    dataset = bench.dataset(layout)
    low, high = np.percentile(dataset.values[0], [[0, 99], [1, 100]])
    arguments = ["preview", dataset.location.url, str(bench.folder / "preview.png"), "--slice", "0", "--overwrite"]
    return _row(bench, arguments, lambda report: all(low <= report["range"]) and all(report["range"] <= high))


def _bench_row(bench: Bench, layout: str) -> Row:
    options = ["--seconds", BENCH_SECONDS, "--device", bench.memory.device]
    arguments = ["bench", bench.dataset(layout).location.url, *options]
    return _row(bench, arguments, lambda report: min(row["reads"] for row in report["results"]) > 0)


def _python(bench: Bench, *arguments: str) -> subprocess.CompletedProcess[str]:
    """The first run leaves bytecode, as an installer would."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.folder / "bytecode")}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False)


def _import_row(bench: Bench) -> Row:
    @cache
    def own_share() -> str:
        seconds = min(float(_python(bench, "-c", OWN_MODULES).stdout) for _ in range(1 + bench.size.repeats // 2))
        return f"{1e3 * seconds:.0f} ms in its own modules"

    peers = [library for library in IMPORTS if any(peer.library == library for peer in bench.peers)]
    trials = [Trial(OURS, "", partial(_python, bench, "-c", IMPORTS[OURS]), remark=own_share)]
    trials += [Trial(library, "", partial(_python, bench, "-c", IMPORTS[library])) for library in peers]
    return Row(trials, lambda process: process.returncode == 0)


def _process_row(command: str, statuses: tuple[int, ...], bench: Bench) -> Row:
    run = partial(_python, bench, "-m", "zarr_gpu.cli", command)
    return Row([Trial(OURS, "", run)], lambda process: process.returncode in statuses)


WAYS = {
    "zarr-gpu info": _info_row,
    "zarr-gpu verify": _verify_row,
    "zarr-gpu copy": _copy_row,
    "zarr-gpu preview": _preview_row,
    "zarr-gpu bench": _bench_row,
}
PROCESSES = {
    "import": _import_row,
    "zarr-gpu doctor": partial(_process_row, "doctor", (0, 3)),  # 3 without a GPU
    "zarr-gpu demo": partial(_process_row, "demo", (0,)),
}
