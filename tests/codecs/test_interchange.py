"""Other libraries read what we write, and we read what they write."""

import json

import imagecodecs.numcodecs
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
from numpy.testing import assert_array_equal

from tests.codecs.support import (
    BIG,
    LITTLE,
    codec,
    open_ours,
    sample,
    save_document,
    shard,
    v2_document,
    v3_document,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SHAPE, CHUNKS = (13, 20), (8, 12)
ZLIB = {"id": "zlib", "level": 1}
SWAP = codec("transpose", order=[1, 0])
ZSTD = codec("zstd", level=1, checksum=True)


def open_zarr(path):
    return zarr.open_array(path, mode="r+")


def open_tensorstore(path):
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()


def check_both_ways(folder, document, values, open_peer=open_zarr):
    """With a lossy codec, the values to expect are those that the peer reads of its own."""
    theirs, ours = save_document(folder / "theirs", document), save_document(folder / "ours", document)
    open_peer(theirs)[...] = values
    open_ours(ours)[...] = values
    expected = np.asarray(open_peer(theirs)[...])
    assert_array_equal(open_ours(theirs)[...], expected)
    assert_array_equal(np.asarray(open_peer(ours)[...]), expected)


V2_CHAINS = [
    *(
        ("<i4", [{"id": name}])
        for name in [
            "zstd",
            "lz4",
            "gzip",
            "zlib",
            "bz2",
            "lzma",
            "blosc",
            "crc32",
            "crc32c",
            "adler32",
            "fletcher32",
            "jenkins_lookup3",
            "base64",
        ]
    ),
    ("<f4", [{"id": "pcodec"}]),
    (">u2", [{"id": "crc32", "location": "end"}, {"id": "zstd", "level": -5}]),
    ("<i2", [{"id": "lzma", "format": 3, "filters": [{"id": 3, "dist": 2}, {"id": 33, "preset": 1}]}]),
    ("<i2", [{"id": "lzma", "format": 2, "preset": 0}]),
    ("|u1", [{"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": -1}]),
    (">i4", [{"id": "delta", "dtype": ">i4"}, ZLIB]),
    ("<i8", [{"id": "delta", "dtype": "<i8", "astype": "|i1"}, ZLIB]),
    ("<f4", [{"id": "delta", "dtype": "<f4"}, ZLIB]),
    ("<f8", [{"id": "shuffle", "elementsize": 8}, {"id": "delta", "dtype": "|u1"}, ZLIB]),
    ("<i4", [ZLIB, {"id": "delta", "dtype": "|u1"}, {"id": "lz4"}]),
    ("<f4", [{"id": "fixedscaleoffset", "offset": -1.5, "scale": 9.1, "dtype": "<f4", "astype": "<u2"}, ZLIB]),
    ("<f8", [{"id": "quantize", "digits": 1, "dtype": "<f8", "astype": "<f2"}, ZLIB]),
    ("<f8", [{"id": "astype", "encode_dtype": ">f4", "decode_dtype": "<f8"}, ZLIB]),
    ("|b1", [{"id": "packbits"}, ZLIB]),
    ("<U2", [{"id": "categorize", "labels": list(map(str, range(100))), "dtype": "<U2", "astype": "|u1"}, ZLIB]),
]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "codecs"), V2_CHAINS, ids=lambda p: p if isinstance(p, str) else p[0]["id"])
def test_numcodecs_in_v2(tmp_path, dtype, codecs, order):
    check_both_ways(tmp_path, v2_document(codecs, dtype, SHAPE, CHUNKS, order=order), sample(SHAPE, dtype))


@pytest.mark.parametrize("compressor", [ZLIB, {"id": "pcodec"}], ids=str)
def test_bitround_in_v2(tmp_path, compressor):
    """In order C alone: in order F, zarr-python writes these chunks transposed, and misreads them itself."""
    document = v2_document([{"id": "bitround", "keepbits": 4}, compressor], "<f4", SHAPE, CHUNKS)
    check_both_ways(tmp_path, document, sample(SHAPE, "<f4"))


@pytest.mark.parametrize(
    "compressor",
    [
        {"id": "zfpy", "tolerance": 0.1},
        {"id": "zfpy", "mode": 2, "rate": 9},
        {"id": "zfpy", "mode": 3, "precision": 12},
        {"id": "zfpy"},
    ],
    ids=str,
)
def test_zfpy(tmp_path, compressor):
    check_both_ways(tmp_path, v2_document([compressor], "<f4", SHAPE, CHUNKS), sample(SHAPE, "<f4"))


@pytest.mark.parametrize("order", "CF")
def test_an_image_codec_registered_at_run_time(tmp_path, monkeypatch, order):
    monkeypatch.setitem(numcodecs.registry.codec_registry, "imagecodecs_png", imagecodecs.numcodecs.Png)
    values = sample(SHAPE, "<u2")
    path = save_document(tmp_path, v2_document([{"id": "imagecodecs_png"}], "<u2", SHAPE, CHUNKS, order=order))
    open_ours(path)[...] = values
    assert_array_equal(open_zarr(path)[...], values)
    assert_array_equal(open_ours(path)[...], values)
    image = imagecodecs.png_decode((tmp_path / "0.0").read_bytes())
    assert_array_equal(image if order == "C" else image.T, values[:8, :12])


@pytest.mark.parametrize("before", [[], [LITTLE]], ids=["as serializer", "as compressor"])
def test_an_image_codec_in_v3(tmp_path, monkeypatch, before):
    monkeypatch.setitem(numcodecs.registry.codec_registry, "imagecodecs_png", imagecodecs.numcodecs.Png)
    values = sample(SHAPE, "<u2")
    path = save_document(tmp_path, v3_document([*before, codec("numcodecs.imagecodecs_png")], "uint16", SHAPE))
    open_ours(path)[...] = values
    assert_array_equal(imagecodecs.png_decode((tmp_path / "c/0/0").read_bytes()), values)
    assert_array_equal(open_ours(path)[...], values)


@pytest.mark.parametrize(
    "codecs",
    [
        [LITTLE, codec("numcodecs.shuffle"), codec("numcodecs.lz4"), codec("numcodecs.fletcher32")],
        [codec("numcodecs.fixedscaleoffset", offset=1, scale=10, astype="<i2"), LITTLE, ZSTD],
        [codec("numcodecs.quantize", digits=1), SWAP, LITTLE],
        [codec("numcodecs.astype", encode_dtype="<f2"), LITTLE],
        [codec("numcodecs.bitround", keepbits=3), BIG],
        [codec("numcodecs.pcodec"), {"name": "crc32c"}],
        [codec("numcodecs.zfpy", tolerance=0.5)],
        [shard([4, 4], [LITTLE, ZSTD]), codec("gzip", level=1)],
        [shard([4, 4], index_location="start"), {"name": "crc32c"}],
        [codec("numcodecs.quantize", digits=1), shard([4, 6])],
    ],
    ids=lambda codecs: "+".join(each["name"] for each in codecs),
)
def test_v3_chains_with_zarr_python(tmp_path, codecs):
    values = sample(SHAPE, "f4")
    values[:4, :6] = 3
    check_both_ways(tmp_path, v3_document(codecs, "float32", SHAPE, CHUNKS, fill=3), values)


@pytest.mark.parametrize(
    ("data_type", "codecs"),
    [
        ("complex64", [BIG, codec("gzip", level=0)]),
        ("int16", [SWAP, BIG, ZSTD, {"name": "crc32c"}]),
        ("int16", [SWAP, shard([3, 4], [SWAP, BIG], [BIG])]),
        ("int16", [shard([4, 6], [SWAP, shard([3, 2], [LITTLE, ZSTD], index_location="start")])]),
        ("int16", [shard([4, 6], index_codecs=[codec("transpose", order=[2, 0, 1]), LITTLE])]),
        ("bfloat16", [BIG]),
        ("int4", [{"name": "bytes"}]),
        ("float8_e5m2", [{"name": "bytes"}, ZSTD]),
    ],
)
def test_v3_chains_with_tensorstore(tmp_path, data_type, codecs):
    values = (sample(SHAPE, "i2") % 15 - 7).astype(getattr(ml_dtypes, data_type, data_type))
    document = v3_document(codecs, data_type, SHAPE, CHUNKS, fill=[0, 0] if "complex" in data_type else 0)
    check_both_ways(tmp_path, document, values, open_tensorstore)


@pytest.mark.parametrize("shuffle", ["noshuffle", "shuffle", "bitshuffle"])
@pytest.mark.parametrize("cname", ["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"])
@pytest.mark.parametrize(("typesize", "length"), [(4, 70_001), (3, 1001)])
def test_every_blosc_compressor_with_a_tail(tmp_path, cname, shuffle, typesize, length):
    blosc = codec("blosc", cname=cname, clevel=1, shuffle=shuffle, typesize=typesize, blocksize=0)
    check_both_ways(tmp_path, v3_document([LITTLE, blosc], "int32", [length]), sample(length, "i4"), open_tensorstore)
    ours, theirs = ((tmp_path / side / "c/0").read_bytes() for side in ("ours", "theirs"))
    assert ours[3] == typesize
    assert ours[2] & 0x02 or ours[2] >> 5 == theirs[2] >> 5


@pytest.mark.parametrize("codecs", [[codec("vlen-utf8"), ZSTD], [SWAP, shard([2, 1], [codec("vlen-utf8")]), ZSTD]])
def test_strings(tmp_path, codecs):
    values = np.array([["", "é", "日本語"], ["a\0b", "x" * 300, "?"]], np.dtypes.StringDType())
    check_both_ways(tmp_path, v3_document(codecs, "string", (2, 3), (2, 2), fill="?"), values)


@pytest.mark.parametrize(
    ("encoder", "items"),
    [
        (numcodecs.VLenBytes(), [b"", b"\xff\0", b"abc", b"d"]),
        (numcodecs.VLenUTF8(), ["", "é", "abc", "d"]),
        (numcodecs.VLenArray("<i2"), [np.arange(n, dtype="i2") for n in (2, 0, 3, 1)]),
        (numcodecs.JSON(), [[1, 2], {"a": None}, "b", 1.5]),
        (numcodecs.MsgPack(), [[1, 2], [3, 4], [5, 6], [7, 8]]),
        (numcodecs.Categorize(["a", "b"], object), ["a", "", "b", "a"]),
    ],
    ids=lambda p: getattr(p, "codec_id", ""),
)
def test_object_arrays_in_v2(tmp_path, encoder, items):
    values = np.fromiter(items, object).reshape(2, 2)
    document = json.loads(json.dumps(v2_document([encoder.get_config(), None], "|O", (2, 2))))
    theirs, ours = save_document(tmp_path / "theirs", document), save_document(tmp_path / "ours", document)
    (tmp_path / "theirs/0.0").write_bytes(bytes(encoder.encode(values)))
    read = open_ours(theirs)[...]
    assert list(map(repr, read.ravel().tolist())) == list(map(repr, items))
    open_ours(ours)[...] = read
    assert (tmp_path / "ours/0.0").read_bytes() == (tmp_path / "theirs/0.0").read_bytes()


@pytest.mark.parametrize("kind", ["raw", "gzip", "bzip2", "xz", "zstd", "blosc"])
def test_n5_blocks_from_tensorstore(tmp_path, kind):
    options = {"cname": "lz4", "clevel": 5, "shuffle": 1} if kind == "blosc" else {}
    metadata = {
        "dimensions": SHAPE,
        "blockSize": CHUNKS,
        "dataType": "uint16",
        "compression": {"type": kind, **options},
    }
    spec = {"driver": "n5", "kvstore": f"file://{tmp_path}", "metadata": metadata}
    tensorstore.open(spec, create=True).result()[...] = values = sample(SHAPE, "u2")
    assert_array_equal(open_ours(tmp_path, "r")[...], values.T)
