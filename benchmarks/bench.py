"""What the suites share: the data, the stores that hold it, and the contenders."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.fields import Field, Shape, generate
from benchmarks.harness import Trial
from benchmarks.memory import Memory
from benchmarks.peers import Location, Peer, ZarrPython
from benchmarks.workloads import Size, metadata


@dataclass(frozen=True)
class Dataset:
    location: Location
    values: np.ndarray


class Bench:
    def __init__(self, size: Size, memory: Memory, peers: Sequence[Peer], folder: Path) -> None:
        """`folder` is empty scratch space."""
        self.size, self.memory, self.peers, self.folder = size, memory, peers, folder
        self._values: dict[tuple[Field, Shape], np.ndarray] = {}
        self._datasets: dict[str, Dataset] = {}

    def open(self, location: Location, **options: Any) -> zarr_gpu.Array:
        return zarr_gpu.open_array(
            location.url, storage_options=location.storage_options, device=self.memory.device, **options
        )

    def peers_for(self, location: Location) -> list[Peer]:
        return [peer for peer in self.peers if peer.suits(location)]

    def through_zarr(
        self, runs: dict[str, Callable[[], Any]], prepare: Callable[[], Any] = lambda: None
    ) -> list[Trial]:
        """Runs, by setting, that reach local stores through zarr-python: each with each of its pipelines."""

        def trial(peer: ZarrPython, setting: str) -> Trial:
            settings = ", ".join(filter(None, (peer.setting, setting)))
            return Trial(peer.library, settings, runs[setting], lambda: (peer.configure(remote=False), prepare()))

        peers = [peer for peer in self.peers_for(Location(str(self.folder))) if isinstance(peer, ZarrPython)]
        return [trial(peer, setting) for peer in peers for setting in runs]

    @property
    def referee(self) -> Peer | None:
        """Writes the stores that are read, and reads those that are written."""
        return self.peers[-1] if self.peers else None

    def holds(self, location: Location, values: np.ndarray, key: Any = ...) -> bool:
        if not self.referee:
            return np.array_equal(self.open(location).with_device("cpu")[key], values)
        return np.array_equal(self.referee.index(self.referee.open(location), "", key), values)

    def values(self, layout_name: str) -> np.ndarray:
        layout = self.size.layouts[layout_name]
        key = (layout.field, layout.shape)
        if key not in self._values:
            self._values[key] = generate(*key)
        return self._values[key]

    @property
    def target(self) -> Location:
        """Where a run writes."""
        return Location(str(self.folder / "written"))

    def clear_target(self) -> None:
        shutil.rmtree(self.target.url, ignore_errors=True)

    def empty_target(self, layout_name: str) -> Location:
        """An array with no chunks yet, in place of what the last run wrote."""
        self.clear_target()
        return self._create(layout_name, Path(self.target.url))

    def _create(self, layout_name: str, folder: Path) -> Location:
        layout = self.size.layouts[layout_name]
        name, document = metadata(layout)
        folder.mkdir()
        (folder / name).write_text(json.dumps(document))
        return Location(str(folder), layout.zarr_format)

    def dataset(self, layout_name: str) -> Dataset:
        """Written on first use, and flushed so that no write-back disturbs the reads. It stays in the page cache."""
        if layout_name not in self._datasets:
            location = self._create(layout_name, self.folder / f"array-{len(self._datasets)}")
            values = self.values(layout_name)
            if self.referee:
                self.referee.assign(self.referee.open(location, writable=True), "", ..., values)
            else:
                self.open(location, mode="r+", encode="host", durable=False)[...] = values
            os.sync()
            self._datasets[layout_name] = Dataset(location, values)
        return self._datasets[layout_name]


def stored_files(location: Location) -> dict[str, Path]:
    """By key."""
    paths = (Path(folder, name) for folder, _, names in os.walk(location.url) for name in names)
    return {path.relative_to(location.url).as_posix(): path for path in paths}


def stored_bytes(location: Location) -> int:
    return sum(os.stat(f"{folder}/{name}").st_size for folder, _, names in os.walk(location.url) for name in names)
