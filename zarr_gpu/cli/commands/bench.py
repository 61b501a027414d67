"""Time whole reads and random crops of an array on this machine, by each route.

Only reads, at most 512 MiB at a time. Data that fits the page cache is timed from there.
"""

import argparse
from collections.abc import Iterator
from typing import Any

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_device, add_store, crop_within, finite_number, lengths
from zarr_gpu.cli.layouts import large_read_route
from zarr_gpu.cli.output import DONE
from zarr_gpu.cli.survey import one_array
from zarr_gpu.cli.timing import Timing, check_crop, sample_stored_objects, time_blocks, time_crops
from zarr_gpu.tables import Shape, Table
from zarr_gpu.testing import is_simulated
from zarr_gpu.threads import core_count

# The default crop, by the number of axes. Any further axes get a length of 1.
_CROPS = {1: (4096,), 2: (256, 256), 3: (64, 64, 64)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_device(parser)
    parser.add_argument("--crop", type=lengths, metavar="SHAPE", help="as in 1,all,256 (default: 64,64,64 or 256,256)")
    parser.add_argument("--seconds", type=finite_number, default=2, help="to time each row for (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.seconds <= 0:
        arguments.parser.error("--seconds must be above 0")
    array = one_array(arguments).with_device(arguments.device)
    name = array._opened.name
    if not (array.ndim and array.size) or array.dtype.hasobject:
        raise ValueError(f"{name}: {array.dtype} of shape {array.shape} has no rate in bytes to time")
    crop = crop_within(arguments.crop or _default_crop(array.ndim), array.shape)
    check_crop(array, crop)
    routes, remark = _routes(array)
    sample, rows = sample_stored_objects(array), []
    simulated = is_simulated() and array.device != "cpu"
    if not arguments.json:
        hardware = output.counted(core_count(), "core") + " and a simulated GPU, whose rates mean nothing" * simulated
        output.say(f"{name}  {array.shape} {array.dtype}, on {hardware}")
        output.say(f"{'read':<7}{'to':<8}{'decode':<8}{'GB/s':>8}{'crops/s':>10}  each read")
    for row in (row for route in routes for row in _rows(route, sample, crop, arguments.seconds)):
        rows.append(row)
        if not arguments.json:
            output.say(_line(row))
    document = {"array": name, "cores": core_count(), "simulated": simulated, "crop": crop}
    document |= {"remark": remark, "results": rows}
    output.show(arguments.json, document, [remark] if remark else [])
    return DONE


def _default_crop(rank: int) -> Shape:
    crop = _CROPS[min(rank, 3)]
    return (1,) * (rank - len(crop)) + crop


def _routes(array: Array) -> tuple[list[Array], str | None]:
    """Return the array with the options of each route, and the reason if a route is missing."""
    routes = [array.with_config({"device": "cpu", "decode": "host"})]
    if array.device == "cpu":
        return routes, "No GPU rows: this array is read to the CPU here. zarr-gpu doctor and info say why."
    forced = large_read_route(array._opened, "device")
    if forced.decoder is None:
        return [*routes, array.with_config({"decode": "host"})], f"No device route: {forced.reason}."
    return routes + [array.with_config({"decode": decode}) for decode in ("host", "device", "auto")], None


def _rows(array: Array, sample: Table, crop: Shape, seconds: float) -> Iterator[dict[str, Any]]:
    def row(kind: str, timing: Timing) -> dict[str, Any]:
        return {
            "read": kind,
            "device": array.device,
            "decode": array.config.decode,
            "shape": timing.shape,
            "reads": timing.reads,
            "seconds": timing.seconds,
            "bytes_per_second": timing.nbytes / timing.seconds,
            "crops_per_second": timing.reads * timing.shape[0] / timing.seconds if kind == "crops" else None,
        }

    timing = time_blocks(array, sample, seconds)
    yield row("whole" if timing.shape == array.shape else "blocks", timing)
    yield row("crops", time_crops(array, sample, crop, seconds))


def _line(row: dict[str, Any]) -> str:
    rate = row["crops_per_second"]
    crops = "" if rate is None else f"{rate:,.{int(rate < 100)}f}"
    route = f"{row['read']:<7}{row['device']:<8}{row['decode']:<8}"
    return f"{route}{row['bytes_per_second'] / 1e9:>8.3g}{crops:>10}  {row['shape']}"
