"""Arrays of layouts that no keywords give, and the other readers as oracles."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import zarr_gpu as zg
from tests.layouts import codec
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.stores.memory import MemoryStore

BYTES, CRC32C = codec("bytes", endian="little"), {"name": "crc32c"}
ZSTD = codec("zstd", level=3, checksum=False)


def blosc(cname="lz4", shuffle="shuffle", typesize=2, blocksize=0, clevel=3):
    return codec("blosc", cname=cname, clevel=clevel, shuffle=shuffle, typesize=typesize, blocksize=blocksize)


def sharding(chunk_shape, codecs=(BYTES, ZSTD), index_location="end"):
    index = {"index_codecs": [BYTES, CRC32C], "index_location": index_location}
    return codec("sharding_indexed", chunk_shape=list(chunk_shape), codecs=list(codecs), **index)


def regular(*chunk_shape):
    return codec("regular", chunk_shape=list(chunk_shape))


def declare(path, shape, grid, codecs, device="cpu", data_type="uint16", fill_value=0, **options):
    """Writes a v3 document, and opens it for writing."""
    document = {"zarr_format": 3, "node_type": "array", "shape": list(shape), "data_type": data_type}
    document |= {"chunk_grid": grid, "chunk_key_encoding": {"name": "default"}, "fill_value": fill_value}
    Path(path).mkdir(parents=True, exist_ok=True)
    Path(path, "zarr.json").write_text(json.dumps(document | {"codecs": list(codecs)}))
    return zg.open_array(path, mode="r+", device=device, durable=False, **options)


def create(store, device="cpu", **keywords):
    return zg.create_array(store, device=device, **{"durable": False, "dtype": "uint16", **keywords})


def put_on(device, values):
    return values if device == "cpu" else resolve(device).upload(np.asarray(values))


def objects_in(path):
    """The bytes of every chunk and shard, by key."""
    files = (file for file in Path(path).rglob("*") if file.is_file() and not file.name.startswith((".", "zarr.")))
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def open_with_zarr(path, mode="r"):
    import zarr

    with warnings.catch_warnings(action="ignore"):  # about what the specification has not settled
        return zarr.open_array(path, mode=mode)


def open_with_tensorstore(path):
    import tensorstore

    driver = "zarr3" if Path(path, "zarr.json").exists() else "zarr"
    return tensorstore.open({"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}).result()


def tensorstore_has_codecs(path):
    document = Path(path, ".zarray")
    return not document.exists() or (json.loads(document.read_text())["compressor"] or {}).get("id") != "lz4"


def assert_others_read(path, expected):
    np.testing.assert_array_equal(open_with_zarr(path)[...], expected)
    if tensorstore_has_codecs(path):
        np.testing.assert_array_equal(open_with_tensorstore(path).read().result(), expected)


def shard_entries(shard, count):
    """The bytes of each chunk of a shard whose index, with a checksum, is at its end."""
    index = np.frombuffer(shard[-16 * count - 4 : -4], "<i8").reshape(count, 2).tolist()
    return [None if offset < 0 else shard[offset : offset + size] for offset, size in index]


class WatchedStore(MemoryStore):
    """Records the keys that are read in order to be changed, and calls `before_change` ahead of each change."""

    def __init__(self, objects=None):
        super().__init__(objects)
        self.updated, self.replaced, self.before_change = [], [], lambda key: None

    @contextmanager
    def writing(self, durable=True):
        with super().writing(durable) as writer:
            writer.update = self._watched(writer.update, self.updated)
            writer.replace = self._watched(writer.replace, self.replaced)
            yield writer

    def _watched(self, change, keys):
        def watched(key, *arguments):
            keys.append(key)
            self.before_change(key)
            return change(key, *arguments)

        return watched
