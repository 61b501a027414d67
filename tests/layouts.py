"""Seeded random arrays and layouts, as keywords that zarr-python's `create_array` and ours both take."""

import numpy as np

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]
SHUFFLES = ["noshuffle", "shuffle", "bitshuffle"]


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def random_values(rng, shape, dtype):
    """Few distinct values, so that chunks compress."""
    dtype = np.dtype(dtype)
    values = rng.integers(0, 2 if dtype.kind == "b" else 40, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-3, 3, shape)
    return np.asarray(values / 4 - 2 if dtype.kind in "fc" else values).astype(dtype)


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _v2_keywords(rng, dtype):
    blosc = {"id": "blosc", "cname": _pick(rng, ["lz4", "lz4hc", "zstd"]), "shuffle": int(rng.integers(3))}
    compressors = [None, {"id": "zstd", "level": 3}, {"id": "lz4"}, blosc, blosc, {"id": "zlib", "level": 1}]
    return {
        "dtype": dtype.newbyteorder(_pick(rng, "<>")),
        "compressors": _pick(rng, compressors),
        "order": _pick(rng, "CF"),
        "chunk_key_encoding": {"name": "v2", "separator": _pick(rng, "./")},
    }


def _v3_keywords(rng, dtype, chunks):
    cname, shuffle = _pick(rng, ["lz4", "lz4hc", "zstd"]), _pick(rng, SHUFFLES)
    blosc = codec("blosc", cname=cname, clevel=3, shuffle=shuffle, typesize=dtype.itemsize, blocksize=0)
    zstd, crc32c = codec("zstd", level=3, checksum=bool(rng.integers(2))), {"name": "crc32c"}
    keywords = {
        "dtype": dtype,
        "filters": [codec("transpose", order=rng.permutation(len(chunks)).tolist())] * int(rng.integers(2)),
        "serializer": codec("bytes", endian=_pick(rng, ["little", "big"])),
        "compressors": _pick(rng, [[], [zstd], [zstd, crc32c], [blosc], [crc32c], [codec("gzip", level=1)]]),
        "chunk_key_encoding": codec(_pick(rng, ["default", "v2"]), separator=_pick(rng, "./")),
    }
    if rng.random() < 0.5:
        shape = tuple(int(length * rng.integers(1, 4)) for length in chunks)
        keywords["shards"] = {"shape": shape, "index_location": _pick(rng, ["start", "end"])}
    return keywords


def random_layout(rng, dtypes=DTYPES):
    """At most a few dozen chunks, with edge chunks more often than not."""
    rank = int(rng.integers(1, 5))
    longest = {1: 120, 2: 24, 3: 9, 4: 5}[rank]
    chunks = tuple(rng.integers(max(1, longest // 4), longest + 1, rank).tolist())
    shape = tuple(int(rng.integers(1, length * (4 if rank < 3 else 2) + 2)) for length in chunks)
    dtype, zarr_format = np.dtype(_pick(rng, dtypes)), _pick(rng, [2, 3, 3])
    keywords = _v2_keywords(rng, dtype) if zarr_format == 2 else _v3_keywords(rng, dtype, chunks)
    fill_value = random_values(rng, (), dtype).item()
    return {"shape": shape, "chunks": chunks, "zarr_format": zarr_format, "fill_value": fill_value, **keywords}
