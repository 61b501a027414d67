"""Seeded mutations of chunks and of configurations. ZARR_GPU_FUZZ_CASES sets how many per chain."""

import copy
import os
import random
from contextlib import suppress

import numpy as np
import pytest

from tests.codecs.support import BIG, LITTLE, codec, decode, layout_of, sample, shard, v3_chain, v3_document
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError

CASES = int(os.environ.get("ZARR_GPU_FUZZ_CASES", "150"))
SHAPE = (16, 24)
SWAP = codec("transpose", order=[1, 0])
BLOSC = {"clevel": 5, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
SCALAR_MAP = {"encode": [["NaN", 0]], "decode": [[-1, "NaN"]]}

CHAINS = [
    *(("float32", [LITTLE, codec("blosc", cname=cname, **BLOSC)]) for cname in ("lz4", "zstd", "blosclz", "snappy")),
    *(("float32", [LITTLE, codec(f"numcodecs.{name}", level=1)]) for name in ("zstd", "gzip", "zlib", "bz2")),
    ("float32", [LITTLE, codec("numcodecs.lz4", acceleration=1), codec("zstd", level=1, checksum=False)]),
    ("float32", [LITTLE, codec("numcodecs.lzma", format=3, filters=[{"id": 33, "dict_size": 4096}])]),
    ("float32", [LITTLE, codec("numcodecs.lzma", format=1, preset=0, check=0)]),
    ("float32", [LITTLE, codec("numcodecs.shuffle", elementsize=4), codec("numcodecs.base64")]),
    (
        "float32",
        [SWAP, shard([8, 8], [BIG, codec("zstd")], [LITTLE], index_location="start"), codec("numcodecs.shuffle")],
    ),
    ("float32", [codec("reshape", shape=[[0], 2, -1]), codec("zfp", mode="fixed_accuracy", tolerance=0.1)]),
    ("float32", [codec("bitround", keepbits=5), codec("zfp", mode="fixed_rate", rate=3)]),
    ("float32", [codec("numcodecs.zfpy", mode=3, precision=12)]),
    ("float32", [codec("numcodecs.pcodec", level=4)]),
    ("float32", [codec("numcodecs.json2", encoding="utf-8")]),
    ("float32", [codec("numcodecs.quantize", digits=1, dtype="<f4", astype="<f2"), codec("numcodecs.msgpack2")]),
    ("float32", [codec("n5_default", codecs=[SWAP, BIG, codec("gzip", level=1)])]),
    ("float32", [LITTLE, codec("conditional", codecs=[codec("zstd"), codec("numcodecs.fletcher32")], header_bits=8)]),
    (
        "float32",
        [codec("scale_offset", scale=3, offset=1), codec("cast_value", data_type="int8", scalar_map=SCALAR_MAP), BIG],
    ),
    (
        "float32",
        [
            codec("numcodecs.fixedscaleoffset", offset=1, scale=2, astype="<i2"),
            codec("numcodecs.delta", dtype="<i2"),
            BIG,
        ],
    ),
    (
        "int16",
        [codec("numcodecs.astype", encode_dtype="|i1"), codec("packbits", last_bit=7, padding_encoding="last_byte")],
    ),
    ("string", [codec("vlen-utf8")]),
    ("string", [codec("vlen-utf8"), codec("zstd")]),
    ("string", [codec("zarrs.vlen", data_codecs=["bytes"], index_codecs=[LITTLE], index_data_type="uint32")]),
]
EXTREMES = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\1\0\0\0"]
ODD_VALUES = [None, True, -1, 0, 1, 3, 1 << 40, 1 << 70, 10**400, 0.5, 1e308, float("nan"), "", "x", "|O", "T", "<U2"]
ODD_VALUES += [">f8", "<M8[s]", "|b1", "<c8", "string", "float16", [], [0], [[0]], [1, 1], {}, {"name": "bytes"}]

every_chain = pytest.mark.parametrize(
    ("data_type", "codecs"), CHAINS, ids=["+".join(each["name"] for each in codecs) for _, codecs in CHAINS]
)


def values_of(data_type):
    return sample(SHAPE, "i2").astype("T") if data_type == "string" else sample(SHAPE, data_type)


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        # Headers and trailers hold the sizes.
        at = rng.choice([rng.randrange(40), len(data) - rng.randrange(40), rng.randrange(len(data) + 1)])
        length = rng.randrange(1, 9)
        data[at : at + rng.choice([0, 1, 1, 1, 4, length, len(data)])] = rng.choice(
            [rng.randbytes(1), rng.randbytes(1), rng.choice(EXTREMES), rng.randbytes(length), b""]
        )
    return data


def mutate_document(codecs, rng):
    node = codecs = copy.deepcopy(codecs)
    while node:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not isinstance(node[key], dict | list) or rng.random() < 0.15:
            node[key] = rng.choice(rng.choice(CHAINS)[1] if node is codecs else ODD_VALUES)
            break
        node = node[key]
    return codecs


@every_chain
def test_a_mutated_chunk_decodes_or_is_corrupt(data_type, codecs):
    rng, chain = random.Random(0), v3_chain(codecs, data_type, SHAPE)
    sound = chain.encode(values_of(data_type)).tobytes()
    expected = decode(chain, sound, SHAPE)
    for _ in range(CASES):
        with suppress(CorruptChunkError):
            assert decode(chain, mutate_bytes(sound, rng), SHAPE).shape == SHAPE
    np.testing.assert_array_equal(decode(chain, sound, SHAPE), expected)


@every_chain
def test_a_mutated_configuration_binds_or_is_refused(data_type, codecs):
    rng, sound = random.Random(0), v3_chain(codecs, data_type, SHAPE).encode(values_of(data_type))
    for _ in range(CASES):
        with suppress(MetadataError, UnsupportedError, CorruptChunkError):
            layout = layout_of(v3_document(mutate_document(codecs, rng), data_type, SHAPE))
            hash(layout.chain.signature)
            shape = layout.grid.largest_shape
            with suppress(CorruptChunkError):
                assert layout.chain.decode(np.array(sound), shape).shape == shape
            layout.check_writable()
