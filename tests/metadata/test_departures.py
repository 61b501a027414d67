"""What real writers put in their metadata against the specifications, and what stays an error."""

import json

import numcodecs
import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.metadata.documents import V2, V3, named, open_v2, open_v3, store_of
from tests.stores.bucket_server import serve_bucket
from zarr_gpu import MetadataError, UnsupportedError

VALUES = np.arange(4, dtype="<i2")
BYTES = V3["codecs"][0]
BLOSC = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
COMPRESSORS = {"blosc": numcodecs.Blosc(), "gzip": numcodecs.GZip(), "zlib": numcodecs.Zlib(), "zstd": numcodecs.Zstd()}
COMPRESSORS["lzma"] = numcodecs.LZMA()


def stored(file, document, compressor=None, values=VALUES):
    encode = COMPRESSORS[compressor].encode if compressor else bytes
    prefix = "c/" if file == "zarr.json" else ""
    return store_of({file: document}) | {f"{prefix}{at}": bytes(encode(values[2 * at :][:2])) for at in (0, 1)}


def assert_reads_and_copies_as_standard(store, tmp_path, device="cpu", values=VALUES):
    array = zarr_gpu.open_array(store, device=device)
    assert array[:].tolist() == values.tolist()
    zarr_gpu.copy(array, tmp_path / "copy", zarr_format=array.zarr_format)
    assert zarr.open_array(tmp_path / "copy", mode="r")[:].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("blosc", BLOSC | {"nthreads": 1}),
        ("blosc", BLOSC | {"level": 6, "shuffle": 1}),
        ("blosc", BLOSC | {"shuffle": -1, "clevel": "5"}),
        ("gzip", {"level": -1, "useZlib": False}),
        ("zstd", {"level": 3, "checksum": 0, "nbWorkers": 2, "dictionary": None}),
    ],
    ids=str,
)
def test_a_v3_compressor_may_have_its_writers_own_settings(tmp_path, device, name, settings):
    store = stored("zarr.json", V3 | {"codecs": [BYTES, named(name, **settings)]}, name)
    assert_reads_and_copies_as_standard(store, tmp_path, device)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressor", [named("blosc", nthreads=1), {"id": "zlib", "nthreads": 1}], ids=str)
def test_a_new_array_takes_only_standard_settings(zarr_format, compressor):
    with pytest.raises(UnsupportedError, match="nthreads"):
        zarr_gpu.create_array(shape=4, dtype="i2", compressors=compressor, zarr_format=zarr_format)


def test_departures_are_found_within_shards_and_consolidated_metadata(tmp_path):
    root = zarr_gpu.create_group()
    root.create_array("a", data=VALUES, chunks=2, shards=4, compressors="blosc", order="F")
    store = zarr_gpu.consolidate_metadata(root.store).store.objects
    for key in ("zarr.json", "a/zarr.json"):
        store[key] = store[key].replace(b'"cname"', b'"nthreads": 1, "cname"')
    assert zarr_gpu.open_consolidated(store)["a"][:].tolist() == VALUES.tolist()
    zarr_gpu.copy(zarr_gpu.open_group(store), tmp_path)
    assert zarr.open_array(tmp_path / "a", mode="r")[:].tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    "codecs",
    [
        [BYTES, named("zstd", dictionary="abc")],
        [BYTES, named("gzip", novel={"must_understand": True})],
        [named("bytes", endian="little", novel=1)],
        [named("transpose", order=[0], novel=1), BYTES],
        [named("scale_offset", scale=2, novel=1), BYTES],
        [BYTES, named("crc32c", novel=1)],
    ],
    ids=str,
)
def test_an_unknown_setting_that_could_change_the_values_stays_an_error(codecs):
    with pytest.raises(UnsupportedError, match="unknown configuration key"):
        open_v3(codecs=codecs)


@pytest.mark.parametrize(
    "fields",
    [
        {"zarr_format": "3"},
        {"attributes": [], "dimension_names": [], "chunk_key_encoding": {"name": "default", "configuration": []}},
        {"dimension_names": "x", "consolidated_metadata": None, "extensions": []},
        {"codecs": [named("transpose", order="F"), named("endian", endian="little")]},
    ],
    ids=str,
)
def test_v3_fields_in_other_spellings(tmp_path, fields):
    assert_reads_and_copies_as_standard(stored("zarr.json", V3 | fields), tmp_path)


@pytest.mark.parametrize("compressor", [None, "gzip"])
def test_the_bytes_codec_may_be_left_out_where_there_is_no_byte_order(tmp_path, compressor):
    codecs, values = [named(compressor, level=1)] if compressor else [], VALUES.astype("u1")
    store = stored("zarr.json", V3 | {"data_type": "uint8", "codecs": codecs}, compressor, values)
    assert_reads_and_copies_as_standard(store, tmp_path, values=values)
    with pytest.raises(MetadataError, match="array-to-bytes"):
        open_v3(codecs=codecs)


@pytest.mark.parametrize(
    ("fields", "compressor"),
    [
        ({"zarr_format": "2"}, None),
        ({"compressor": {"type": "raw"}}, None),
        ({"compressor": {}, "filters": {}, "fill_value": {}, "shape": 4, "chunks": 2}, None),
        ({"dtype": "int16"}, None),
        ({"compressor": {"id": "zlib", "level": "4"}}, "zlib"),
        ({"filters": {"id": "zlib", "level": 12}}, "zlib"),
        ({"compressor": {"id": "blosc", "cname": "lz4", "shuffle": "BYTE", "nthreads": 1}}, "blosc"),
        ({"compressor": {"id": "lzma", "preset": 6, "delta": 1}}, "lzma"),
    ],
    ids=str,
)
def test_v2_fields_in_other_spellings(tmp_path, fields, compressor):
    assert_reads_and_copies_as_standard(stored(".zarray", V2 | fields, compressor), tmp_path)


def test_v2_fields_may_be_left_out_unless_they_say_where_the_values_are():
    square = {"shape": [2, 2], "chunks": [2, 2]}
    least = {key: V2[key] for key in ("shape", "chunks", "dtype", "order")}
    assert zarr_gpu.open_array(stored(".zarray", least))[:].tolist() == VALUES.tolist()
    with pytest.raises(MetadataError, match="order is missing"):
        zarr_gpu.open_array(stored(".zarray", {key: V2[key] for key in V2 if key != "order"} | square))
    with pytest.raises(MetadataError, match="compressor"):
        open_v2(compressor={"type": "gzip"})


@pytest.mark.parametrize("attributes", [[], None])
@pytest.mark.parametrize("group", [{"zarr_format": "2"}, {}])
def test_odd_v2_groups_open_and_take_changes(group, attributes):
    store = store_of({".zgroup": group, ".zattrs": attributes, "a/.zarray": V2, "a/.zattrs": attributes})
    root = zarr_gpu.open_group(store, "r+")
    root.attrs["a"] = root["a"].attrs["a"] = 1
    assert dict(zarr_gpu.open_group(store).attrs) == dict(zarr_gpu.open_array(store, "a").attrs) == {"a": 1}


@pytest.mark.parametrize("chunks", [[1, 3], [2, 1]])
def test_the_order_may_be_left_out_where_both_give_the_same_bytes(tmp_path, chunks):
    values = np.arange(6).reshape(2, 3)
    zarr.create_array(tmp_path, data=values, chunks=tuple(chunks), order="F", zarr_format=2)
    document = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps({key: document[key] for key in document if key != "order"}))
    np.testing.assert_array_equal(zarr_gpu.open_array(tmp_path, device="cpu")[:], values)


@pytest.mark.parametrize("text", [b"", b"\n"])
def test_an_empty_file_of_attributes_has_none_and_takes_some(text):
    array = zarr_gpu.open_array(store := store_of({".zarray": V2}) | {".zattrs": text}, mode="r+")
    assert not array.attrs
    array.attrs["a"] = 1
    assert json.loads(store[".zattrs"]) == {"a": 1}


def test_text_may_hold_a_line_break_that_is_not_escaped():
    store = store_of({".zarray": V2}) | {".zattrs": b'{"history": "a\nb\tc", "_ARRAY_DIMENSIONS": "x"}'}
    array = zarr_gpu.open_array(store)
    assert (array.attrs["history"], array.dimension_names) == ("a\nb\tc", ("x",))


def test_a_rewrite_leaves_the_writers_spelling_of_what_it_does_not_change():
    document = V3 | {"codecs": [BYTES, named("blosc", **BLOSC, nthreads=1)], "attributes": []}
    array = zarr_gpu.open_array(store := stored("zarr.json", document, "blosc"), mode="r+")
    array.append(VALUES)
    array.attrs["a"] = 1
    assert json.loads(store["zarr.json"]) == document | {"shape": [8], "attributes": {"a": 1}}
    assert array[:].tolist() == 2 * VALUES.tolist()


ENTRIES = {".zgroup": {"zarr_format": 2}, "a/.zarray": V2, "a/.zattrs": {"unit": "m"}}


@pytest.mark.parametrize(
    "copy",
    [
        {"metadata": ENTRIES, "record_size": 10000},
        {"metadata": {key: json.dumps(entry) for key, entry in ENTRIES.items()}, "zarr_consolidated_format": "1"},
        {"metadata": {f"/{key}": entry for key, entry in ENTRIES.items()} | {"a/0": "base64:AA==", ".zattrs": []}},
    ],
)
def test_other_writers_consolidated_metadata_is_used(copy):
    root = zarr_gpu.open_consolidated(store_of({".zmetadata": copy}))
    assert [(name, dict(array.attrs)) for name, array in root.arrays()] == [("a", {"unit": "m"})]


@pytest.mark.parametrize(
    "text",
    [b"", b"{", b"[]", b"{}", b'{"metadata": {"a/.zarray": 1}}', b'{"metadata": {}, "zarr_consolidated_format": 2}'],
)
def test_a_useless_v2_copy_gives_way_to_the_nodes_own_metadata(text):
    store = store_of(ENTRIES) | {".zmetadata": text, "a/.zmetadata": text}
    assert (list(zarr_gpu.open_group(store)), zarr_gpu.open(store, path="a").shape) == (["a"], (4,))
    with pytest.raises(MetadataError, match="zmetadata"):
        zarr_gpu.open_consolidated(store)


def test_a_v2_copy_of_nothing_does_not_hide_the_members():
    assert list(zarr_gpu.open_group(store_of(ENTRIES | {".zmetadata": {"metadata": {}}}))) == ["a"]


@pytest.mark.parametrize("entries", [5, {"a": V2}, {"a": None}, {"../a": V3}])
def test_a_useless_v3_copy_gives_way_to_the_nodes_own_metadata(entries):
    group = {"zarr_format": 3, "node_type": "group", "consolidated_metadata": {"kind": "inline", "metadata": entries}}
    store = store_of({"zarr.json": group, "a/zarr.json": V3})
    assert list(zarr_gpu.open_group(store)) == ["a"]
    with pytest.raises(MetadataError, match="consolidated_metadata"):
        zarr_gpu.open_consolidated(store)


@pytest.mark.parametrize("copy", [{}, [], {"metadata": {}}, {"kind": "inline", "metadata": []}])
def test_a_v3_group_opens_whatever_stands_in_for_no_consolidated_metadata(copy):
    group = {"zarr_format": 3, "node_type": "group", "consolidated_metadata": copy}
    assert list(zarr_gpu.open_group(store_of({"zarr.json": group}))) == []


@pytest.mark.parametrize("separator", "./")
def test_an_undeclared_separator_is_found_in_a_bucket_that_denies_listings_and_absent_keys(tmp_path, device, separator):
    folder = tmp_path / "bucket/a"
    expected = np.arange(16, dtype="i2").reshape(4, 4) * (np.arange(4) >= 2)[:, None]
    zarr.create_array(
        folder, data=expected, chunks=(2, 2), zarr_format=2, chunk_key_encoding={"name": "v2", "separator": separator}
    )
    document = json.loads((folder / ".zarray").read_text())
    del document["dimension_separator"]
    (folder / ".zarray").write_text(json.dumps(document))
    with serve_bucket(tmp_path) as server:
        server.missing_status, server.denies = 403, lambda method, path: "list-type" in path
        options = server.s3_options | {"missing_on_403": True}
        array = zarr_gpu.open_array("s3://bucket/a", storage_options=options, device=device)
        assert array[:2].tolist() == expected[:2].tolist()
        assert array[:].tolist() == expected.tolist()
        with pytest.raises(zarr_gpu.StoreError, match="missing_on_403"):
            zarr_gpu.open_array("s3://bucket/a", storage_options=server.s3_options, zarr_format=2)[:]
