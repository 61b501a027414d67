"""Counts what each shuffle costs and how well it mixes, over one epoch. Nothing is timed.

python -m benchmarks.shuffles
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.markdown import figure, table_head, table_line

ROW_BYTES, CLASSES = 256, 16


class CountingObjects(dict[str, bytes]):
    """Each chunk that is fetched is decoded, once."""

    def __init__(self) -> None:
        self.fetched: list[str] = []

    def get(self, key: str, default: Any = None) -> Any:
        self.fetched += [key] * key.startswith("c/")
        return super().get(key, default)


def table(chunks: int = 1024, chunk_rows: int = 256, batch_size: int = 256) -> Iterator[str]:
    """The rows are stored sorted by class, which is the worst case for a shuffle."""
    objects, rows = CountingObjects(), chunks * chunk_rows
    values, store = np.ones((rows, ROW_BYTES - 8), "uint8"), zarr_gpu.MemoryStore(objects)
    array = zarr_gpu.create_array(store, data=values, chunks=(chunk_rows, ROW_BYTES - 8), shards=None, device="cpu")
    ways = {"`False`": (False, chunks // 32)}
    ways |= {f"`True`, a buffer of {held} chunks": (True, held) for held in (chunks // 64, chunks // 16, chunks // 4)}
    ways |= {'`"exact"`': ("exact", chunks)}
    yield from table_head("`shuffle`", "chunks decoded per sample", "chunks in a batch", "class entropy of a batch")
    for name, (shuffle, held) in ways.items():
        sampler = zarr_gpu.Rows({"x": array, "row": np.arange(rows)}, buffer_bytes=held * chunk_rows * ROW_BYTES)
        objects.fetched.clear()
        loader = zarr_gpu.Loader(sampler, batch_size, shuffle=shuffle, world_size=1)
        batches = [batch["row"] for batch in loader]
        distinct = np.mean([len(np.unique(batch // chunk_rows)) for batch in batches])
        entropy = np.mean([_entropy_bits(batch * CLASSES // rows) for batch in batches])
        yield table_line(name, figure(len(objects.fetched) / rows), figure(distinct), f"{entropy:.2f} bits")


def _entropy_bits(labels: np.ndarray) -> float:
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float((shares * np.log2(1 / shares)).sum())


if __name__ == "__main__":
    print(*table(), sep="\n")
