"""Opening every array of a hierarchy. tensorstore has no groups, so it is given the arrays' paths."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.peers import Location
from benchmarks.results import OURS
from benchmarks.workloads import WHOLE_READS, metadata

GROUPS = 10
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def cases(bench: Bench) -> Iterator[Case]:
    for variant, consolidated in {"plain": False, "consolidated": True}.items():
        yield Case(f"{bench.size.arrays:,} arrays", variant, partial(_row, bench, consolidated))


def _row(bench: Bench, consolidated: bool) -> Row:
    shapes = {f"g{number % GROUPS}/a{number}": (number + 1, 1024, 1024) for number in range(bench.size.arrays)}
    root = bench.folder / ("consolidated" if consolidated else "hierarchy")
    _write_hierarchy(root, shapes, consolidated)

    def ours() -> dict[str, Any]:
        group = zarr_gpu.open_group(root, mode="r", use_consolidated=consolidated, device=bench.memory.device)
        members = group.members(max_depth=None)
        return {path: member for path, member in members if isinstance(member, zarr_gpu.Array)}

    def is_right(arrays: dict[str, Any]) -> bool:
        return {path: tuple(array.shape) for path, array in arrays.items()} == shapes

    trials = [Trial(OURS, "", ours)] + [
        Trial(peer.library, peer.setting, partial(peer.open_arrays, Location(str(root)), list(shapes), consolidated))
        for peer in bench.peers_for(Location(str(root)))
    ]
    return Row(trials, is_right)


def _write_hierarchy(root: Path, shapes: dict[str, tuple[int, ...]], consolidated: bool) -> None:
    documents = {path.partition("/")[0]: GROUP for path in shapes}
    for path, shape in shapes.items():
        _, documents[path] = metadata(replace(WHOLE_READS["zstd-1M"], shape=shape))
    documents = dict(sorted(documents.items()))  # zarr-python 3.1 needs each group's members side by side
    summary = {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": documents}}
    for path, document in {"": GROUP | summary if consolidated else GROUP, **documents}.items():
        (root / path).mkdir()
        (root / path / "zarr.json").write_text(json.dumps(document))
