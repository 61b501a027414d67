"""Arrays that other libraries write, for us to read."""

import numpy as np
import tensorstore
import zarr

import zarr_gpu as zg
from tests.layouts import codec, random_values

BYTES, CRC32C = codec("bytes", endian="little"), {"name": "crc32c"}
ZSTD = codec("zstd", level=3, checksum=False)
BLOSC = codec("blosc", cname="lz4", clevel=5, shuffle="shuffle", typesize=2, blocksize=0)
GZIP = codec("gzip", level=1)
BZ2 = codec("numcodecs.bz2", level=1)  # has no device form


def by_zarr(path, values=None, **keywords):
    """Returns the values, which are random unless given."""
    if values is None:
        values = random_values(np.random.default_rng(0), keywords.pop("shape"), keywords.pop("dtype", "uint16"))
    keywords.setdefault("compressors", [ZSTD] if keywords.get("zarr_format", 3) == 3 else {"id": "zstd"})
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, **keywords)[...] = values
    return values


def shard_of(chunk_shape, *codecs, index_codecs=(BYTES, CRC32C), index_location="end"):
    return codec(
        "sharding_indexed",
        chunk_shape=chunk_shape,
        codecs=list(codecs),
        index_codecs=list(index_codecs),
        index_location=index_location,
    )


def by_tensorstore(path, values, chunk_shape, codecs, **metadata):
    metadata |= {
        "chunk_grid": codec("regular", chunk_shape=chunk_shape),
        "codecs": codecs,
        "data_type": values.dtype.name,
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    spec["context"] = {"file_io_sync": False}
    array = tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype).result()
    array.write(values).result()
    return array


class GatedStore(zg.MemoryStore):
    """Counts fetches, and calls `on_fetch` before each."""

    def __init__(self):
        super().__init__()
        self.fetches, self.on_fetch = 0, lambda: None

    def snapshot(self):
        return zg.stores.base.Store.snapshot(self)

    def fetch(self, *arguments):
        self.fetches += 1
        self.on_fetch()
        return super().fetch(*arguments)
