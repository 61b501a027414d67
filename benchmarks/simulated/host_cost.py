"""Times the host's own share of reads, writes and loading on the device route.

Kernels, copies and the bytes of chunk files are skipped. What remains is Python, NumPy and opening files, nearly all
under the GIL. So it is timed on one core, with the threads of a machine that has 16, and no GPU lifts the ceiling that
this sets. The arrays have their full size, and their files are links to one. No values are read, so none are checked.

The loader's rows are too high by the simulator's own `cudaMalloc`, which each epoch calls for its batches.
"""

import argparse
import ctypes
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import zarr_gpu
from benchmarks import fields
from benchmarks.simulated import build_library, declare_array
from benchmarks.workloads import SIZES, WHOLE_READS, Boxes, Layout, Size
from zarr_gpu.codecs.blosc import USUAL_STREAM_BYTES
from zarr_gpu.codecs.blosc import decoder as blosc_decoder
from zarr_gpu.codecs.device_decoding import Load
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import GiB, KiB
from zarr_gpu.testing import simulate_gpu

STUBS = "idle_device"
CORES, PROCESSORS, DEVICE_BYTES = 16, 132, 80 * GiB  # an H100's machine
CACHED_LAYOUT = "zstd-256K-sharded"
WRITTEN_LAYOUTS = ("zstd-64K-sharded", "zstd-1M", "blosc-lz4-2M-v2")
LOADER_BATCHES = 8
# What the idle encoders say that each segment came to. The smallest segments have 32 KiB.
COMPRESSED_BYTES = 16 * KiB


class Work(NamedTuple):
    run: Callable[[], object]
    amount: float  # of one run
    unit: str
    prepare: Callable[[], object] = lambda: None  # before each run, and not timed
    batches: int = 1  # the figures are for one of them


class IdleDevice:
    """The simulated GPU, on which nothing runs. What the host downloads says that all went well."""

    def __init__(self) -> None:
        from zarr_gpu.testing.runtime_library import Runtime

        self._stubs, self._waits, self.blosc_layout = ctypes.CDLL(None), 0, WHOLE_READS["blosc-lz4-2M-v2"]
        simulated = Runtime._function_for
        Runtime._function_for = lambda own, name: getattr(self._stubs, f"idle_{name}", None) or simulated(own, name)
        Runtime._watch_pools = lambda own: None
        Runtime.enqueue = lambda *_: self._stubs.idle_cuLaunchKernel()
        simulate_gpu().memory_bytes = DEVICE_BYTES
        resolve("cuda").processors = PROCESSORS
        Workspace.download = _followed_by(Workspace.download, self._answer)
        Workspace.wait = _followed_by(Workspace.wait, self._count_wait)
        blosc_decoder._survey = _followed_by(blosc_decoder._survey, self._survey)

    def counters(self) -> np.ndarray:
        """Launches, copies and waits so far."""
        names = "launch_count", "copy_count"
        return np.array([*(ctypes.c_ulong.in_dll(self._stubs, name).value for name in names), self._waits])

    def _answer(self, found: np.ndarray, *_: object) -> np.ndarray:
        """By its type, a table has the sizes of segments, whether chunks differ from the fill, or statuses."""
        if found.dtype.char != "B":
            found.fill({"l": COMPRESSED_BYTES, "I": 1}.get(found.dtype.char, 0))
        return found

    def _count_wait(self, *_: object) -> None:
        self._waits += 1

    def _survey(self, _: object, work: Workspace, step: Any, *others: object) -> tuple[list[Load], bool]:
        """Shuffled frames. With LZ4, half of their streams are stored raw."""
        chunk_bytes = math.prod(self.blosc_layout.chunks) * self.blosc_layout.dtype.itemsize
        total, largest = step.rows.count * chunk_bytes, min(chunk_bytes, USUAL_STREAM_BYTES)
        shares = (0, 0, total) if self.blosc_layout.codec == "blosc-zstd" else (total // 2, total // 2, 0)
        return [Load(-(-share // largest), share, largest) for share in shares], True


def _followed_by(first: Callable[..., Any], then: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: then(first(*arguments), *arguments)


class Rows:
    def __init__(self, size: Size, folder: Path, device: IdleDevice) -> None:
        self._size, self._folder, self._device = size, folder, device

    def all(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        yield from ((name, partial(self._whole_read, name)) for name in WHOLE_READS)
        yield f"{CACHED_LAYOUT}, cached", partial(self._whole_read, CACHED_LAYOUT, is_cached=True)
        yield from ((name, partial(self._crops, boxes)) for name, boxes in self._size.crops.items())
        yield from ((f"loader {name}", partial(self._loader, boxes)) for name, boxes in self._size.crops.items())
        yield from ((f"write {name}", partial(self._write, name)) for name in WRITTEN_LAYOUTS)

    def _open(self, name: str) -> zarr_gpu.Array:
        layout = self._device.blosc_layout = self._size.layouts[name]
        if not (path := self._folder / self._size.name / name).exists():
            _store_linked(layout, path)
        return zarr_gpu.open_array(path, device="cuda", decode="device")

    def _whole_read(self, name: str, is_cached: bool = False) -> Work:
        array = self._open(name)
        source = array.cached(2 * array.nbytes, on="device") if is_cached else array
        return Work(source.read, array.nbytes / 1e9, "GB/s")

    def _crops(self, boxes: Boxes) -> Work:
        array = self._open(boxes.layout)
        read = partial(array.read_boxes, boxes.origins(array.shape), boxes.shape, dtype="float32")
        return Work(read, boxes.count, "boxes/s")

    def _loader(self, boxes: Boxes) -> Work:
        array = self._open(boxes.layout)
        origins = Boxes(boxes.layout, boxes.shape, boxes.count * LOADER_BATCHES).origins(array.shape)
        sampler = zarr_gpu.Patches({"x": zarr_gpu.Cast(array, "float32")}, boxes.shape, origins=origins)
        loader = zarr_gpu.Loader(sampler, boxes.count, shuffle=False, world_size=1)
        return Work(lambda: sum(1 for _ in loader), boxes.count, "boxes/s", batches=LOADER_BATCHES)

    def _write(self, name: str) -> Work:
        layout, path = self._size.layouts[name], self._folder / "written"
        values, arrays = resolve("cuda").empty(layout.shape, layout.dtype), []

        def prepare() -> None:
            shutil.rmtree(path, ignore_errors=True)
            options = {"device": "cuda", "encode": "device", "durable": False}
            arrays[:] = [zarr_gpu.open_array(declare_array(layout, path), mode="r+", **options)]

        return Work(lambda: arrays[0].__setitem__(..., values), values.nbytes / 1e9, "GB/s", prepare)


def _store_linked(layout: Layout, path: Path) -> None:
    """Write the first chunk or shard, and link every other key to it."""
    unit, staged = layout.shards or layout.chunks, Path(tempfile.mkdtemp(dir=path.parents[1]), "array")
    array = zarr_gpu.open_array(declare_array(layout, staged), mode="r+", device="cpu", durable=False)
    array[tuple(map(slice, unit))] = fields.generate(layout.field, unit)
    indexes = (list(map(str, index)) for index in np.ndindex(*np.floor_divide(layout.shape, unit)))
    keys = ("/".join(["c", *index]) if layout.zarr_format == 3 else ".".join(index) for index in indexes)
    first, *others = (staged / key for key in keys)
    for other in others:
        other.parent.mkdir(parents=True, exist_ok=True)
        os.link(first, other)
    path.parent.mkdir(exist_ok=True)
    staged.rename(path)
    staged.parent.rmdir()


def measure(name: str, work: Work, device: IdleDevice, repeats: int) -> str:
    """A row of the table. The first run compiles kernels and takes memory, so it is left out."""
    times = []
    for _ in range(1 + repeats):
        work.prepare()
        before, start = device.counters(), time.process_time()
        work.run()
        times.append((time.process_time() - start) / work.batches)
    seconds, counts = statistics.median(times[1:]), (device.counters() - before) // work.batches
    cells = name, f"{seconds * 1e3:.2f}", f"{work.amount / seconds:,.0f} {work.unit}", *map(str, counts)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated.host_cost", description=__doc__)
    parser.add_argument("rows", nargs="*", help="the names of the rows to time; by default all")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--data", type=Path, default=Path("build/host-cost"), help="where the arrays are kept")
    arguments = parser.parse_args()
    arguments.data.mkdir(parents=True, exist_ok=True)
    if STUBS not in os.environ.get("LD_PRELOAD", ""):
        stubs = build_library(f"{STUBS}.c", arguments.data)
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": str(stubs.resolve())})
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.sched_getaffinity = lambda _: set(range(CORES))
    device = IdleDevice()
    rows = dict(Rows(SIZES[arguments.size], arguments.data, device).all())
    if unknown := set(arguments.rows) - rows.keys():
        parser.error(f"there is no row {unknown.pop()!r}; the rows are {', '.join(map(repr, rows))}")
    print("| Row | Host ms | Ceiling | Launches | Copies | Waits |\n|---|---|---|---|---|---|")
    for name in arguments.rows or rows:
        print(measure(name, rows[name](), device, max(arguments.repeats, 1)), flush=True)


if __name__ == "__main__":
    main()
