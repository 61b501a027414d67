import itertools

import numcodecs
import numpy as np
import pytest

from tests.decoders.harness import MISSING, REJECTED, chain_of, decode, source_of
from tests.decoders.samples import samples
from zarr_gpu.codecs import Codec, registry
from zarr_gpu.codecs.chain import bind_chain
from zarr_gpu.metadata.model import CodecSpec

DATA = samples(3000)
STAGES = [
    {"id": "zstd", "level": 3},
    {"id": "lz4"},
    {"id": "blosc", "cname": "lz4"},
    {"id": "blosc", "cname": "zstd", "shuffle": 2},
    {"id": "crc32c"},
    {"id": "crc32c", "location": "start"},
    {"id": "delta", "dtype": "u1"},
]


def encode(codecs, data):
    for configuration in codecs:
        data = numcodecs.get_codec(configuration).encode(data)
    return bytes(data)


@pytest.mark.parametrize("first", STAGES, ids=lambda stage: "-".join(map(str, stage.values())))
def test_stages_decode_in_any_order_and_skip_what_is_not_valid(work, first):
    originals = [DATA["counts"], DATA["random"][:1001], b"x"]
    for codecs in ([first], *([first, second] for second in STAGES)):
        blobs = [encode(codecs, data) for data in originals]
        blobs += [MISSING, REJECTED, encode(codecs, bytes(99)), encode(codecs, bytes(101)), b""]
        found = decode(work, chain_of(*codecs), blobs, [len(data) for data in originals] + [100] * 5)
        assert found == [*originals, MISSING, *[REJECTED] * 4], codecs


def test_a_long_chain_of_filters_and_compressors(work):
    codecs = [
        {"id": "bitround", "keepbits": 9},
        {"id": "fixedscaleoffset", "dtype": "<f4", "astype": "<i4", "scale": 100, "offset": 280},
        {"id": "delta", "dtype": "<i4", "astype": ">i2"},
        {"id": "shuffle", "elementsize": 2},
        *STAGES[:5],
    ]
    chain, values = chain_of(*codecs, dtype="<f4"), np.frombuffer(DATA["temperatures"], "<f4")
    stored = decoded = chain.encode(values).tobytes()
    for configuration in reversed(codecs):
        decoded = numcodecs.get_codec(configuration).decode(decoded)
    assert decode(work, chain, [stored], [values.nbytes]) == [decoded.tobytes()]


def test_uncompressed_chunks_only_have_their_size_checked(work):
    blobs = [b"abcd", b"abc", b"abcde", b"", MISSING]
    assert decode(work, chain_of(), blobs, [4] * 5) == [b"abcd", REJECTED, REJECTED, REJECTED, MISSING]


@pytest.mark.parametrize("location", ["start", "end"])
def test_any_flipped_bit_fails_the_crc32c(work, location):
    codec = {"id": "crc32c", "location": location}
    good = np.frombuffer(encode([codec], b"some values"), "u1")
    blobs = [good ^ flip for flip in np.eye(len(good), dtype="u1")] + [good[:length] for length in range(5)]
    assert decode(work, chain_of(codec), [good, *blobs], [11] * (1 + len(blobs))) == [b"some values"] + [REJECTED] * 20


@pytest.mark.parametrize(("stage", "trusted"), list(itertools.product(STAGES[:5], (False, True))), ids=str)
def test_waves_with_nothing_to_decode(work, stage, trusted):
    assert decode(work, chain_of(stage), [], [], trusted) == []
    assert decode(work, chain_of(stage), [MISSING, REJECTED], [9, 9], trusted) == [MISSING, REJECTED]


@pytest.mark.parametrize("stage", STAGES, ids=str)
def test_launches_do_not_grow_with_the_number_of_chunks(work, machine, stage):
    blob, counts = encode([stage], DATA["labels"][:600]), []
    for chunks in (2, 60):
        machine.reset_counters()
        assert decode(work, chain_of(stage), [blob] * chunks, [600] * chunks) == [DATA["labels"][:600]] * chunks
        counts.append(dict(machine.launches))
    assert counts[0] == counts[1] != {}


class HostOnly(Codec):
    def encode(self, values):
        return values.ravel().view("u1") ^ 0x5A

    def decode(self, values, form, out):
        return self.encode(values)


class Xor(HostOnly):
    def encoded_bytes(self, decoded_bytes):
        return decoded_bytes

    def device(self, encoded, sizes, decoded):
        decoded[...] = encoded ^ 0x5A


class Padded(HostOnly):
    """Its device form drops a last byte, and reports the lengths."""

    def device(self, encoded, sizes, decoded):
        decoded[...] = encoded[:, : decoded.shape[1]]
        return sizes.astype("i4") - 1


@pytest.fixture
def plugin_chain(monkeypatch):
    def bind(codec, *later, name="example.plugin"):
        monkeypatch.setitem(registry._registered, name, codec)
        return bind_chain([CodecSpec("bytes"), CodecSpec(name), *map(CodecSpec, later)], source_of("u1", 3))

    return bind


def test_a_plugin_decodes_chunks_of_several_sizes_with_plain_cupy(work, plugin_chain):
    chain = plugin_chain(Xor, "zstd")
    originals = [DATA["text"][at : at + size] for at, size in enumerate((100, 7, 100, 2000, 7))]
    blobs = [chain.encode(np.frombuffer(data, "u1")) for data in originals]
    found = decode(work, chain, [*blobs, MISSING, blobs[1]], [len(data) for data in originals] + [100, 100])
    assert found == [*originals, MISSING, REJECTED]


def test_a_plugin_reports_the_bytes_that_it_wrote(work, plugin_chain):
    blobs = [b"abcd.", b"abc.", b"abcde.", b"", bytes(5000), MISSING]
    assert decode(work, plugin_chain(Padded), blobs, [4] * 6) == [b"abcd", *[REJECTED] * 4, MISSING]


class CountingXor(Xor):
    def device(self, encoded, sizes, decoded):
        super().device(encoded, sizes, decoded)
        return (sizes > 0) * (sizes + 1) - 1  # -1 for an empty row, which needs signed sizes


@pytest.mark.parametrize("codec", [Xor, CountingXor])
def test_a_plugin_after_a_compressor_decodes_on_the_device_if_it_counts(work, monkeypatch, codec):
    monkeypatch.setitem(registry._registered, "example.plugin", codec)
    chain = bind_chain(list(map(CodecSpec, ["bytes", "zstd", "example.plugin"])), source_of("u1", 3))
    data = DATA["text"][:2000]
    found = decode(work, chain, [chain.encode(np.frombuffer(data, "u1")), b""], [len(data)] * 2)
    assert found == [data if codec is CountingXor else REJECTED, REJECTED]


@pytest.mark.parametrize("name", ["example.plugin", "lz4", "shuffle"])
def test_a_plugin_without_a_device_form_takes_the_host_route_under_any_name(plugin_chain, name):
    assert plugin_chain(HostOnly, name=name).device_decoder() is None
