"""What the suites share: the data, the stores that hold it, and the contenders."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.fields import Field, Shape, generate
from benchmarks.harness import Row, comparison
from benchmarks.memory import Memory
from benchmarks.peers import Location, Peer
from benchmarks.workloads import Size, metadata


@dataclass(frozen=True)
class Dataset:
    location: Location
    values: np.ndarray


class Bench:
    def __init__(self, size: Size, memory: Memory, peers: Sequence[Peer], folder: Path, rows: Sequence[str]) -> None:
        """`folder` is empty scratch space. `rows` are parts of the names of the rows to run; none means all."""
        self.size, self.memory, self.peers, self.folder, self._rows = size, memory, peers, folder, rows
        self._values: dict[tuple[Field, Shape], np.ndarray] = {}
        self._datasets: dict[str, Dataset] = {}

    def wants(self, row: str) -> bool:
        return not self._rows or any(part in row for part in self._rows)

    def compare(self, rows: Iterable[Row]) -> Iterator[str]:
        return comparison(rows, list(dict.fromkeys(peer.library for peer in self.peers)), self.size)

    def open(self, location: Location, **options: Any) -> zarr_gpu.Array:
        return zarr_gpu.open_array(
            location.url, storage_options=location.storage_options, device=self.memory.device, **options
        )

    @property
    def referee(self) -> Peer | None:
        """Writes the stores that are read, and reads those that are written."""
        return self.peers[-1] if self.peers else None

    def values(self, layout_name: str) -> np.ndarray:
        layout = self.size.layouts[layout_name]
        key = (layout.field, layout.shape)
        if key not in self._values:
            self._values[key] = generate(*key)
        return self._values[key]

    def empty_store(self, layout_name: str, folder_name: str) -> Location:
        """An array with no chunks yet, in place of whatever the folder held."""
        layout, folder = self.size.layouts[layout_name], self.folder / folder_name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        name, document = metadata(layout, self.values(layout_name).dtype)
        (folder / name).write_text(json.dumps(document))
        return Location(str(folder), layout.zarr_format)

    def dataset(self, layout_name: str) -> Dataset:
        """Written on first use, and flushed so that no write-back disturbs the reads. It stays in the page cache."""
        if layout_name not in self._datasets:
            location, values = self.empty_store(layout_name, layout_name), self.values(layout_name)
            if self.referee:
                self.referee.write(location, values, durable=False)
                os.sync()
            else:
                self.open(location, mode="r+", encode="host")[...] = values
            self._datasets[layout_name] = Dataset(location, values)
        return self._datasets[layout_name]


def stored_files(location: Location) -> list[Path]:
    return [path for path in Path(location.url).rglob("*") if path.is_file()]
