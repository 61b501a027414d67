import codecs
import enum
import json
import math

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.metadata.documents import N5, V2, V3, named, open_v2, open_v3, rectilinear, regular, store_of
from zarr_gpu import MetadataError, UnsupportedError

SAVED_AS = {
    "byte order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n\t{text}\n\n".encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_document_was_saved_changes_nothing(save):
    text = json.dumps(V3 | {"fill_value": 3, "attributes": {"größe": "µm"}}, indent=2, ensure_ascii=False)
    array = zarr_gpu.open_array({"zarr.json": save(text)})
    assert (array[0], dict(array.attrs)) == (3, {"größe": "µm"})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_nan_and_the_text_nan_stay_apart_in_attributes(tmp_path, zarr_format):
    attributes = {"number": math.nan, "text": "NaN", "top": math.inf}
    zarr_gpu.create_group(tmp_path, attributes=attributes, zarr_format=zarr_format)
    for library in (zarr, zarr_gpu):
        assert repr(dict(library.open_group(tmp_path, mode="r").attrs)) == repr(attributes)


def test_numpy_values_become_plain_attributes():
    class Unit(enum.StrEnum):
        METRE = "m"

    given = {"a": np.float32(0.5), "b": np.arange(2), "c": (np.True_, Unit.METRE), "d": {np.int64(1): np.uint64(2**63)}}
    group = zarr_gpu.create_group(attributes=given)
    expected = {"a": 0.5, "b": [0, 1], "c": [True, "m"], "d": {"1": 2**63}}
    assert repr(dict(group.attrs)) == repr(dict(zarr_gpu.open_group(group.store).attrs)) == repr(expected)


@pytest.mark.parametrize("value", [b"x", 1j, {1, 2}, np.datetime64(1, "ns"), np.longdouble(1), object()], ids=type)
def test_an_attribute_that_json_cannot_hold_is_refused(value):
    group = zarr_gpu.create_group(attributes={"kept": 1})
    with pytest.raises(TypeError, match="JSON cannot hold"):
        group.attrs.update(fine=1, bad=[value])
    assert dict(zarr_gpu.open_group(group.store).attrs) == {"kept": 1}


def test_an_attribute_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(MetadataError, match="nests deeper"):
        zarr_gpu.create_group(attributes={"loop": loop})


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"null", b"\xff\xff", b'{"a": 1,}', b'{"a": ' + b"9" * 5000 + b"}"])
def test_what_is_no_json_object_is_named(text):
    with pytest.raises(MetadataError, match=r"a/zarr\.json"):
        zarr_gpu.open_array({"a/zarr.json": text}, "a")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("zarr_format", 2),
        ("node_type", "table"),
        ("shape", [-1]),
        ("shape", [1.5]),
        ("shape", [True]),
        ("shape", [2**63]),
        ("shape", 4),
        ("data_type", 4),
        ("data_type", named("fixed_length_utf32", length_bytes=6)),
        ("data_type", named("numpy.datetime64", unit="weeks", scale_factor=1)),
        ("data_type", named("struct", fields=[["a", "int8"], ["a", "int8"]])),
        ("data_type", named("struct", fields=[])),
        ("chunk_grid", regular(0)),
        ("chunk_grid", regular(2, 2)),
        ("chunk_grid", rectilinear([1, 2])),
        ("chunk_grid", rectilinear([[2, 0], 4])),
        ("chunk_grid", rectilinear([[2**40, 2**40]])),
        ("chunk_key_encoding", named("default", separator="/../")),
        ("fill_value", 2**15),
        ("fill_value", "NaN"),
        ("codecs", {}),
        ("codecs", []),
        ("dimension_names", ["x", "y"]),
        ("attributes", [1]),
    ],
    ids=str,
)
def test_an_invalid_v3_field_is_named_with_its_file(field, value):
    with pytest.raises(MetadataError, match=rf"zarr\.json: .*{field}"):
        open_v3(**{field: value})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("zarr_format", 3),
        ("chunks", [0]),
        ("dtype", "<i3"),
        ("dtype", "i4,i4"),
        ("dtype", [["a"]]),
        ("order", "K"),
        ("compressor", "zlib"),
        ("filters", [{}]),
        ("dimension_separator", "-"),
        ("fill_value", [1]),
    ],
    ids=str,
)
def test_an_invalid_v2_field_is_named_with_its_file(field, value):
    with pytest.raises(MetadataError, match=rf"\.zarray: .*{field}"):
        open_v2(**{field: value})


@pytest.mark.parametrize("field", V3)
def test_a_missing_field_is_named(field):
    with pytest.raises(MetadataError, match=f"{field} is missing"):
        zarr_gpu.open_array(store_of({"zarr.json": {name: V3[name] for name in V3 if name != field}}))


@pytest.mark.parametrize(
    "fields",
    [
        {"novel": 1},
        {"novel": {"must_understand": True}},
        {"data_type": {"name": "novel", "must_understand": False}},
        {"chunk_grid": {"name": "novel", "must_understand": False}},
        {"chunk_key_encoding": "novel"},
        {"storage_transformers": [{"name": "novel"}]},
        {"codecs": [*V3["codecs"], "novel"]},
        {"codecs": [V3["codecs"][0] | {"novel": 1}]},
        {"data_type": named("int16", novel=1)},
        {"data_type": named("numpy.datetime64", unit="s", scale_factor=1, novel=1)},
        {"data_type": named("struct", fields=[{"name": "a", "data_type": "int16", "novel": 1}])},
        {"chunk_grid": named("regular", chunk_shape=[2], novel=[1])},
        {"chunk_grid": named("rectilinear", kind="inline", chunk_shapes=[2], novel=[1])},
        {"chunk_key_encoding": named("default", novel=".")},
        {"chunk_key_encoding": {"name": "default", "novel": "."}},
    ],
    ids=str,
)
def test_an_extension_that_must_be_understood_is_refused_by_name(fields):
    with pytest.raises(UnsupportedError, match="novel"):
        open_v3(**fields)


@pytest.mark.parametrize(("field", "value"), [("novel", {}), ("consolidated_metadata", {"kind": "remote"})])
def test_a_group_is_refused_for_a_field_that_must_be_understood(field, value):
    group = {"zarr_format": 3, "node_type": "group", "consolidated_metadata": None}
    with pytest.raises(UnsupportedError, match=field):
        zarr_gpu.open_group(store_of({"zarr.json": group | {field: value}}))
    optional = group | {field: value | {"must_understand": False}}
    assert list(zarr_gpu.open_group(store_of({"zarr.json": optional, "a/zarr.json": V3}))) == ["a"]


def test_records_of_objects_are_refused():
    with pytest.raises(UnsupportedError, match="no fixed size"):
        open_v2(dtype=[["a", "|O"]], fill_value="AQEBAQEBAQE=")


def test_whole_numbers_may_have_a_decimal_point():
    store = zarr_gpu.create_array(data=np.arange(8), chunks=2, shards=4).store.objects
    store["zarr.json"] = json.dumps(json.loads(store["zarr.json"], parse_int=float)).encode()
    assert zarr_gpu.open_array(store)[:].tolist() == list(range(8))


def test_extensions_may_be_given_by_name_alone():
    store = store_of({"zarr.json": V3 | {"data_type": "int8", "chunk_key_encoding": "v2", "codecs": ["bytes"]}})
    assert zarr_gpu.open_array(store | {"1": b"\x05\x06"})[:].tolist() == [0, 0, 5, 6]


@pytest.mark.parametrize(
    ("file", "document"),
    [
        ("zarr.json", V3 | {"novel": {"must_understand": False, "x": [1]}, "attributes": {"a": 1}}),
        ("zarr.json", V3 | {"storage_transformers": [{"name": "x", "must_understand": False}], "attributes": {"a": 1}}),
        (".zarray", V2 | {"novel": [1]}),
    ],
)
def test_unknown_fields_survive_a_rewrite(file, document):
    store = store_of({file: document})
    array = zarr_gpu.open_array(store, mode="r+")
    array.attrs["a"] = 1
    array.resize(6)
    assert json.loads(store[file]) == document | {"shape": [6]}


def test_v3_wins_in_a_folder_that_has_both_formats():
    store = store_of({"zarr.json": V3 | {"fill_value": 3}, ".zarray": V2 | {"fill_value": 2}})
    assert [zarr_gpu.open_array(store, zarr_format=asked)[0] for asked in (None, 2, 3)] == [3, 2, 3]
    with pytest.raises(UnsupportedError, match="both v2 and v3"):
        zarr_gpu.open_array(store, mode="r+").resize(2)


def test_an_empty_axis_may_have_chunks_of_no_length():
    store = store_of({".zarray": V2 | {"shape": [0], "chunks": [0]}})
    zarr_gpu.open_array(store, mode="r+").append([1, 2])
    assert zarr_gpu.open_array(store)[:].tolist() == [1, 2]


def test_more_items_than_64_bits_can_count():
    array = open_v3(shape=[2**40, 2**40], chunk_grid=regular(2, 2), fill_value=9)
    assert (array.size, array[-1, -1]) == (2**80, 9)


def test_runs_of_a_rectilinear_grid_are_not_expanded():
    array = open_v3(shape=[10**15 + 3], chunk_grid=rectilinear([3, [1, 10**15]]), fill_value=9)
    assert (array.nchunks, array[-1]) == (10**15 + 1, 9)


def test_rectilinear_grids_take_every_spelling_of_the_specification():
    array = open_v3(shape=[6] * 5, chunk_grid=rectilinear(4, [1, 2, 3], [[4, 2]], [[1, 3], 3], [4, 4, 4]))
    assert array.read_chunk_sizes == ((4, 2), (1, 2, 3), (4, 2), (1, 1, 1, 3), (4, 2))


@pytest.mark.parametrize(("field", "value"), [("blockSize", [2]), ("compression", "raw"), ("dimensions", [-1, 1])])
def test_an_invalid_n5_field_is_named_with_its_file(field, value):
    with pytest.raises(MetadataError, match=rf"attributes\.json: .*{field}"):
        zarr_gpu.open_array(store_of({"attributes.json": N5 | {field: value}}))
