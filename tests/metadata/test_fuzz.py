"""Whatever a document holds, opening it succeeds or raises one of our errors."""

import copy
import json
import os
import random
from contextlib import suppress

import pytest

import zarr_gpu
from tests.metadata.documents import N5, V2, V3, named, rectilinear, store_of

CASES = int(os.environ.get("ZARR_GPU_FUZZ_CASES", "400"))
GROUP = {"zarr_format": 3, "node_type": "group"}
TIME = named("numpy.datetime64", unit="ms", scale_factor=10)
SHARDED = named("sharding_indexed", chunk_shape=[1], codecs=V3["codecs"], index_codecs=[*V3["codecs"], "crc32c"])
NETCDF = {"a": [1], "_nczarr_attr": {"types": {"a": "<i2"}}, "_nczarr_array": {"dimension_references": ["/x"]}}
SEEDS = {
    "v3": {"zarr.json": V3 | {"dimension_names": ["x"], "storage_transformers": [], "attributes": {"a": 1}}},
    "v3 record": {
        "zarr.json": V3
        | {"data_type": named("struct", fields=[{"name": "t", "data_type": TIME}, ["z", "complex64"]])}
        | {"fill_value": {"t": "NaT", "z": ["NaN", "0x7fc00001"]}, "codecs": [SHARDED]}
    },
    "v3 rectilinear": {"zarr.json": V3 | {"chunk_grid": rectilinear([1, [2, 2]]), "data_type": "bfloat16"}},
    "v3 text": {"zarr.json": V3 | {"data_type": named("fixed_length_utf32", length_bytes=8), "fill_value": "a"}},
    "v3 consolidated": {
        "zarr.json": GROUP | {"consolidated_metadata": {"kind": "inline", "metadata": {"g": GROUP, "g/a": V3}}},
        "g/a/zarr.json": V3,
    },
    "v2": {".zarray": V2 | {"compressor": {"id": "zlib", "level": 1}, "dimension_separator": "/"}, ".zattrs": NETCDF},
    "v2 record": {".zarray": V2 | {"dtype": [["a", ">i2", [1]], ["b", [["c", "|S1"]]]], "fill_value": "AAAA"}},
    "v2 ragged": {".zarray": V2 | {"dtype": "|O", "filters": [{"id": "vlen-array", "dtype": "<i4"}]}},
    "v2 consolidated": {
        ".zmetadata": {
            "zarr_consolidated_format": 1,
            "metadata": {".zgroup": {"zarr_format": 2}, "a/.zarray": V2, "a/.zattrs": NETCDF},
        },
        "a/.zarray": V2,
    },
    "v3 departures": {
        "zarr.json": V3
        | {"zarr_format": "3", "attributes": [], "dimension_names": "x"}
        | {"codecs": [named("transpose", order="F"), *V3["codecs"], named("blosc", shuffle=1, clevel="1", nthreads=1)]}
    },
    "v2 departures": {
        ".zarray": V2 | {"shape": 4, "compressor": {"type": "raw"}, "filters": {"id": "zstd", "checksum": "NO"}}
    },
    "links": {
        ".zgroup": {},
        ".zattrs": {"zarr_link": [{"name": "b", "source": ".", "path": "/a"}, {"name": "c", "path": "/b"}]},
        "a/.zarray": V2,
    },
    "n5": {"attributes.json": N5 | {"axes": ["x", "y"]}},
}
ODD = [None, True, False, 0, 1, -1, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf"), [], {}, [[]], [0, 0]]
ODD += ["", "..", "/", "\0", "\ud800", "NaN", "0x", "AA==", "r0", "r7", "string", "bytes", "bool", "|O", "<U0", "|V1"]
ODD += ["<M8[0s]", "<M8[9999999999s]", "<m8", "<f16", "<c32", "float8_e9m9", "complex_float", "complex_float16", "int2"]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


PARTS = [parent[key] for parent, key in slots(SEEDS)]


def mutated(documents, rng):
    documents = json.loads(json.dumps(documents))
    for _ in range(rng.choice([1, 1, 2, 3])):
        parent, key = rng.choice([slot for document in documents.values() for slot in slots(document)] or [({0: 0}, 0)])
        if rng.random() < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice(rng.choice([ODD, ODD, PARTS])))
    store = store_of(documents)
    if rng.random() < 0.05:
        key = rng.choice(list(store))
        at = rng.randrange(len(store[key]))
        store[key] = store[key][:at] + rng.randbytes(1) + store[key][at + rng.randrange(9) :]
    return store


def first_element(array):
    try:
        return array[(slice(1),) * array.ndim]
    except IndexError as error:
        # An array's own document may give a smaller shape than its consolidated copy does.
        if "has shrunk" not in str(error):
            raise
        return None


def look_at(node):
    shown = [repr(node), node.info, dict(node.attrs)]
    if isinstance(node, zarr_gpu.Group):
        return [*shown, node.tree(), *(look_at(member) for _, member in node.members())]
    return [*shown, node.nchunks, first_element(node)]


@pytest.mark.parametrize("name", SEEDS)
def test_fuzzed_documents_open_or_raise_our_errors(name):
    assert look_at(zarr_gpu.open(store_of(SEEDS[name])))
    for case in range(CASES):
        store = mutated(SEEDS[name], random.Random(f"{name} {case}"))
        try:
            with suppress(zarr_gpu.MetadataError, zarr_gpu.UnsupportedError, zarr_gpu.NodeNotFoundError):
                look_at(zarr_gpu.open(store))
        except Exception as error:
            error.add_note(f"case {case}: {store}")
            raise
