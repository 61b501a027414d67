"""Binding codec lists: shards, their indexes, and what is refused."""

import pickle
import sys

import numcodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import zarr_gpu
from tests.codecs.support import (
    BIG,
    LITTLE,
    codec,
    decode,
    layout_of,
    sample,
    shard,
    v2_chain,
    v2_document,
    v3_chain,
    v3_document,
)
from zarr_gpu.codecs.shard_index import check_entries
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError

ALL_ONES = (1 << 64) - 1
ROLL = codec("transpose", order=[2, 0, 1])


def test_shapes_pass_through_transposes_at_every_level():
    inner = shard([2, 3, 1], [codec("transpose", order=[1, 0, 2]), BIG, codec("zstd")], [BIG], index_location="start")
    layout = layout_of(v3_document([ROLL, shard([6, 4, 2], [ROLL, inner])], "int16", (8, 6, 12)))
    assert [grid.largest_shape for grid in layout.grids] == [(8, 6, 12), (4, 2, 6), (1, 2, 3)]
    assert [level.axes for level in layout.levels] == [(2, 0, 1), (1, 2, 0)]
    assert [level.index_format for level in layout.levels] == [(False, True), (True, False)]
    assert [level.index_bytes(3) for level in layout.levels] == [52, 48]
    assert (layout.chain.axes, layout.chain.stored_dtype) == ((2, 1, 0), ">i2")
    assert [stage.name for stage in layout.chain.stages] == ["zstd"]


def rectilinear(codecs, lengths):
    grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [lengths]}}
    return layout_of(v3_document(codecs, "int16", [sum(lengths)]) | {"chunk_grid": grid})


@pytest.mark.parametrize("codecs", [[LITTLE, codec("zstd")], [shard([2]), codec("zstd")]])
def test_one_chain_serves_every_shape_of_a_rectilinear_grid(codecs):
    chain = rectilinear(codecs, [4, 10]).chain
    for length in (4, 10):
        data = chain.encode(sample(length, "i2"))
        assert_array_equal(decode(chain, data, (length,)), sample(length, "i2"))
        with pytest.raises(CorruptChunkError):
            decode(chain, data, (14 - length,))


def test_inner_chunks_must_divide_every_rectilinear_shard():
    assert rectilinear([shard([2])], [4, 10]).grid.largest_shape == (2,)
    with pytest.raises(MetadataError, match="divide every shard"):
        rectilinear([shard([2])], [3, 10])


def index_of(entries):
    level = layout_of(v3_document([shard([1], index_codecs=[LITTLE])], "uint8", [len(entries)])).levels[0]
    return level.decode_index(np.frombuffer(b"x" + np.array(entries, "<u8").tobytes(), np.uint8)[1:], (len(entries),))


def test_all_ones_means_absent():
    table = index_of([(ALL_ONES, ALL_ONES), (90, 10)])
    assert table.tolist() == [[-1, -1], [90, 10]]
    check_entries(table, 100)


@pytest.mark.parametrize(
    "entry", [(ALL_ONES, 1), (0, ALL_ONES), (1 << 63, 1 << 63), ((1 << 63) - 1, (1 << 63) - 1), (91, 10), (101, 0)]
)
def test_an_entry_outside_the_shard_is_corrupt(entry):
    with pytest.raises(CorruptChunkError, match="shard index"):
        check_entries(index_of([(0, 1), entry]), 100)


@pytest.mark.parametrize(("entry", "at_start"), [((15, 1), True), ((80, 5), False)])
def test_an_entry_within_the_index_is_corrupt(entry, at_start):
    with pytest.raises(CorruptChunkError, match="shard index"):
        check_entries(index_of([entry]), 100, 16, at_start)


@pytest.mark.parametrize(
    ("codecs", "message"),
    [
        ([], "array-to-bytes"),
        ([codec("zstd"), LITTLE], "before"),
        ([LITTLE, LITTLE], "after"),
        ([LITTLE, codec("transpose", order=[0, 1])], "after"),
        ([codec("bytes")], "endian"),
        ([codec("transpose", order=[0, 0]), LITTLE], "permutation"),
        ([LITTLE, codec("zstd", level="3")], "level"),
        ([LITTLE, codec("blosc", cname="brotli")], "cname"),
        ([LITTLE, *[codec("crc32c")] * 64], "limit"),
        ([shard([3, 4])], "divide"),
        ([shard([0, 4])], "positive"),
        ([shard([2, 2], index_codecs=[LITTLE, codec("gzip")])], "fixed size"),
        ([shard([2, 2], [codec("zstd")]), codec("zstd")], "before"),
        ([codec("vlen-utf8")], "variable length"),
        ([codec("reshape", shape=[3, -1]), LITTLE], "does not fit"),
        ([codec("reshape", shape=[[1], [0]]), LITTLE], "rising"),
        ([codec("reshape", shape=[2, [0], 2]), LITTLE], "does not fit"),
        ([codec("scale_offset", scale=0), LITTLE], "scale"),
        ([codec("cast_value", data_type="float32", out_of_range="wrap"), LITTLE], "out_of_range"),
    ],
)
def test_invalid_codec_lists_name_the_array_and_the_cause(codecs, message):
    with pytest.raises(MetadataError, match=f"^sample: .*{message}"):
        v3_chain(codecs, "int16", (4, 4))


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(MetadataError, match="chunks in a shard are past the limit"):
        v3_chain([shard([1, 1])], "uint8", (1 << 20, 1 << 20))
    with pytest.raises(MetadataError, match="past the limit"):
        v3_chain([shard([1 << 20, 1 << 20])], "uint8", (1 << 20, 1 << 20))
    with pytest.raises(MetadataError, match="past the limit"):
        v2_chain([{"id": "astype", "encode_dtype": "|S1000000000", "decode_dtype": "|u1"}], "|u1", [100])


@pytest.mark.parametrize("name", ["blosc", "numcodecs.lz4"])
def test_chunks_that_a_codec_cannot_hold_are_refused_at_creation(tmp_path, name):
    with pytest.raises(UnsupportedError, match="holds at most"):
        zarr_gpu.create_array(tmp_path / "a", shape=1 << 31, chunks=1 << 31, dtype="u1", compressors=[codec(name)])
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("elementsize", [0, 3])
def test_a_shuffle_that_others_misread_is_refused_at_creation(elementsize):
    with pytest.raises(MetadataError, match="elementsize"):
        layout_of(v2_document([{"id": "shuffle", "elementsize": elementsize}], "<i4", [4])).check_writable()


def test_what_is_unknown_is_refused_unless_marked_as_optional():
    with pytest.raises(UnsupportedError, match="'magic': is unknown"):
        v3_chain([LITTLE, codec("magic")], "int16", [4])
    with pytest.raises(UnsupportedError, match="dictionary"):
        v3_chain([LITTLE, codec("zstd", dictionary="abc")], "int16", [4])
    optional = {"must_understand": False}
    codecs = [shard([2], [LITTLE, codec("magic") | optional, codec("zstd", note=optional) | optional])]
    layout = layout_of(v3_document([*codecs, codec("magic") | optional], "int16", [4]))
    assert (len(layout.levels), [stage.name for stage in layout.chain.stages]) == (1, ["zstd"])


@pytest.mark.parametrize(("name", "package"), [("zfpy", "zfpy"), ("pcodec", "pcodec"), ("msgpack2", "msgpack")])
def test_a_missing_package_is_named(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UnsupportedError, match=f"needs the package {package}"):
        v2_chain([{"id": name}], "<f4", [4])


class Wrapper(numcodecs.abc.Codec):
    """Builds another codec from its configuration."""

    codec_id = "wrapper"

    def __init__(self, inner):
        self.inner = numcodecs.get_codec(inner)

    def encode(self, buf):
        return self.inner.encode(buf)

    def decode(self, buf, out=None):
        return self.inner.decode(buf)


@pytest.fixture
def wrapper(monkeypatch):
    monkeypatch.setitem(numcodecs.registry.codec_registry, "wrapper", Wrapper)
    monkeypatch.setitem(numcodecs.registry.codec_registry, "harmless", numcodecs.Pickle)


@pytest.mark.usefixtures("wrapper")
@pytest.mark.parametrize(
    "bind",
    [
        lambda: v2_chain([{"id": "pickle", "protocol": pickle.HIGHEST_PROTOCOL}, None], "|O", [4]),
        lambda: v2_chain([{"id": "harmless"}], "<i4", [4]),
        lambda: v2_chain([{"id": "wrapper", "inner": {"id": "pickle"}}], "<i4", [4]),
        lambda: v3_chain([shard([2], [codec("numcodecs.pickle")])], "int32", [4]),
        lambda: v3_chain([LITTLE, codec("conditional", codecs=[codec("numcodecs.pickle")])], "int32", [4]),
    ],
)
def test_pickle_is_refused_wherever_it_hides(bind):
    with pytest.raises(UnsupportedError, match="unpickling"):
        bind()


@pytest.mark.parametrize(
    ("dtype", "codecs"),
    [
        ("|O", [None]),
        ("|O", [{"id": "zlib"}]),
        ("|O", [{"id": "astype", "encode_dtype": "<i8", "decode_dtype": "<i8"}]),
        ("|O", [{"id": "vlen-array", "dtype": "|O"}]),
        ("<i8", [{"id": "astype", "encode_dtype": "|O", "decode_dtype": "<i8"}]),
        ("<i8", [{"id": "astype", "encode_dtype": "<i8", "decode_dtype": "|O"}]),
        ("<i8", [{"id": "delta", "dtype": "O,O"}]),
        ("<i8", [{"id": "categorize", "labels": ["a"], "dtype": "|O"}]),
    ],
)
def test_no_configuration_reads_bytes_as_pointers(dtype, codecs):
    with pytest.raises(MetadataError):
        v2_chain(codecs, dtype, [4])


@pytest.mark.usefixtures("wrapper")
def test_a_foreign_codec_cannot_pass_bytes_off_as_objects():
    with pytest.raises(CorruptChunkError):
        decode(v2_chain([{"id": "wrapper", "inner": {"id": "base64"}}], "|O", [4]), b"A" * 44, (4,))


@pytest.mark.usefixtures("wrapper")
def test_a_foreign_filter_in_v3_keeps_the_array_form():
    chain = v3_chain([codec("numcodecs.wrapper", inner={"id": "delta", "dtype": "<i2"}), BIG], "int16", [3])
    data = np.array([5, 1, -4], ">i2").tobytes()
    assert chain.encode(np.array([5, 6, 2], "i2")).tobytes() == data
    assert decode(chain, data, (3,)).tolist() == [5, 6, 2]


def test_signatures_tell_chains_apart():
    def signature(offset, fill=0):
        return v3_chain([codec("scale_offset", offset=offset), shard([2])], "int16", [4], fill).signature

    assert len({signature(1), signature(1), signature(2), signature(1, fill=5)}) == 3
