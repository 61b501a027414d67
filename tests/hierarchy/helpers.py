import threading
from concurrent.futures import ThreadPoolExecutor

import zarr_gpu


def contents(folder):
    """Every file's bytes, and None for every folder."""
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def together(function, count):
    """`function(i)` on threads that start at once."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


class CountingStore(zarr_gpu.MemoryStore):
    """Notes each round of requests for documents, and each listing."""

    def __init__(self, objects):
        super().__init__(objects)
        self.rounds = []

    def read(self, keys, limit_bytes):
        self.rounds.append(list(keys))
        return super().read(keys, limit_bytes)

    def list_dir(self, prefix):
        self.rounds.append([prefix])
        return super().list_dir(prefix)
