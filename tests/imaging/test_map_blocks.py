import itertools
import os
import threading
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import zarr
from scipy import ndimage

import zarr_gpu
from tests.imaging.support import PLAIN, count_writes, files, noise, smear, stored, xp_of
from tests.stores.http_server import serve
from tests.values import is_cupy
from zarr_gpu import map_blocks
from zarr_gpu.engine.blocks import pipeline
from zarr_gpu.engine.blocks.sources import StoredSource

VALUES = noise((13, 18))
SMALL = {"memory_bytes": 4000, "chunks": (4, 3), **PLAIN}


def assert_holds(array, expected):
    np.testing.assert_array_equal(np.asarray(array), expected, strict=True)


@pytest.mark.parametrize("mode", ["reflect", "nearest", "constant", "mirror"])
def test_a_gaussian_filter_equals_scipy_on_the_whole_array(tmp_path, mode):
    values, blur = noise((19, 22, 17), "float32"), partial(ndimage.gaussian_filter, sigma=1, mode=mode)
    map_blocks(blur, stored(None, values, 5), tmp_path, 4, chunks=3, shards=(6, 9, 6), memory_bytes=1 << 17)
    assert_holds(zarr.open_array(tmp_path), blur(values))


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_gives_the_whole_result_and_writes_each_object_once(device, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    shape, halo = tuple(rng.integers(3, 28 // rank + 2, rank).tolist()), rng.integers(0, 3, rank)
    chunks, values = rng.integers(2, 5, rank), noise(shape, seed=seed)
    source, writes = stored(None, values, rng.integers(1, 9, rank), device=device), count_writes(monkeypatch)
    keywords = {"shards": chunks * 2 if seed % 2 else None, "block_shape": 2 * halo + 3 if seed % 4 > 1 else None}
    if seed % 4 > 1:
        keywords["pad"] = "symmetric"
    target = map_blocks(partial(smear, halo=halo), source, None, halo, **SMALL | keywords | {"chunks": chunks})
    assert_holds(target, smear(values, halo))
    assert set(writes.values()) == {1}


def test_threads_share_a_block_and_may_change_their_arguments(monkeypatch):
    monkeypatch.setattr("zarr_gpu.imaging.tiles._LEAST_ITEMS", 4)
    shapes = []

    def destructive(block):
        shapes.append(block.shape)
        result, block[...] = smear(block), -1
        return result

    values = VALUES.copy()
    assert_holds(map_blocks(destructive, values, None, 1, threads=4), smear(VALUES))
    assert len(shapes) == 4
    assert_holds(map_blocks(destructive, values, None, 1, threads=1), smear(VALUES))
    assert_holds(values, VALUES)


def test_blocks_arrive_on_the_sources_device(device):
    kinds, source = set(), stored(None, VALUES, device=device)
    target = map_blocks(lambda block: kinds.add(is_cupy(block)) or block, source, None, **SMALL)
    assert kinds == {device == "cuda"}
    assert target.device == source.device


def test_work_is_ordered_on_the_callers_own_stream(gpu):
    cupy, streams = gpu.xp, set()

    def function(block):
        streams.add(cupy.cuda.get_current_stream().ptr)
        return smear(block)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.asarray(VALUES) * 2
        target = map_blocks(function, source, None, 1, **SMALL)
    assert streams == {stream.ptr}
    assert_holds(target, smear(VALUES * 2))


def test_a_model_may_return_the_same_buffer_each_time(device):
    source = stored(None, VALUES, device=device)
    buffer = source.xp.empty((6, 6), "int32")

    def model(block):
        buffer[...] = smear(block)
        return buffer

    assert_holds(map_blocks(model, source, None, 1, block_shape=6, **SMALL), smear(VALUES))


def test_a_host_function_serves_a_gpu_array(gpu):
    source = stored(None, VALUES, device="cuda")
    target = map_blocks(lambda block: np.asarray(block) + 1, source, None, framework="numpy", **SMALL)
    assert_holds(target, VALUES + 1)


def test_reading_computing_and_writing_overlap(monkeypatch):
    """Each waits for the other two, which would never come if they took turns."""
    together, read, write = threading.Barrier(3, timeout=60), StoredSource.read, pipeline.write_selection
    source = stored(None, noise(3), 1)

    def meet(start, wanted):
        if start == wanted:
            together.wait()

    monkeypatch.setattr(StoredSource, "read", lambda self, box, out: meet(box[0].start, 2) or read(self, box, out))
    monkeypatch.setattr(pipeline, "write_selection", lambda a, at, v: meet(at.maps[0].start, 0) or write(a, at, v))
    target = map_blocks(
        lambda block, region: meet(region[0].start, 1) or block,
        source,
        None,
        pass_region=True,
        chunks=1,
        memory_bytes=32,
    )
    assert_holds(target, noise(3))


def test_several_inputs_of_any_kind(device, tmp_path):
    wide = stored(None, noise((26, 20)), device=device)
    theirs = zarr.create_array(tmp_path, data=VALUES.astype(">i2"), chunks=(5, 5), zarr_format=2)
    sources = [wide.lazy[::-2, 1:19], VALUES > 50, theirs]
    target = map_blocks(lambda a, mask, b: smear(a) * mask + b, sources, None, 1, dtype="float64", **SMALL)
    assert_holds(target, (smear(noise((26, 20))[::-2, 1:19]) * (VALUES > 50) + VALUES).astype("float64"))


@pytest.mark.parametrize(
    ("shape", "axis", "function"),
    [
        ((3, 9, 10), 0, lambda x: smear(x, (0, 1, 1))[::-1]),
        ((3, 9, 10), 0, lambda x: smear(x[0] - x[2])),
        ((9, 9, 3), -1, lambda x: smear(x[..., 1])),
        ((9, 10), 0, lambda x: xp_of(x).stack([smear(x), x])),
        ((9, 2, 10), 1, lambda x: xp_of(x).concatenate([x, smear(x, (1, 0, 1))], axis=1)),
    ],
)
def test_channels_are_never_cut_and_may_change_in_number(device, shape, axis, function):
    expected = function(noise(shape))
    target = zarr_gpu.create_array(shape=expected.shape, dtype="int32", chunks=(2, 5, 3)[: expected.ndim], **PLAIN)
    source = stored(None, noise(shape), 2, device=device)
    assert map_blocks(function, source, target, 1, channel_axis=axis, memory_bytes=9000) is target
    assert_holds(target, expected)


@pytest.mark.parametrize(("pad", "padded"), [(0, [1, 2, 0, 0]), (9, [1, 2, 9, 9]), ("symmetric", [1, 2, 2, 1])])
def test_only_a_short_axis_is_padded(device, pad, padded):
    values, seen = np.tile(np.int32([1, 2]), (7, 1)), []
    source = stored(None, values, device=device)
    target = map_blocks(lambda block: seen.append(block.tolist()) or block, source, None, block_shape=(3, 4), pad=pad)
    assert seen == [[padded] * 3] * 3
    assert_holds(target, values)


def test_fixed_windows_do_not_depend_on_the_layout():
    def centred(block):
        return block - block.max()

    first, second = (map_blocks(centred, VALUES, None, 1, block_shape=7, **SMALL | {"chunks": n}) for n in (3, 8))
    assert_holds(first, second[...])


def test_rectilinear_empty_scalar_and_text_arrays(device):
    varying = map_blocks(smear, VALUES, None, 1, device=device, **SMALL | {"chunks": [[1, 9, 3], [10, 8]]})
    assert_holds(varying, smear(VALUES))
    assert map_blocks(smear, stored(None, noise((0, 3)), device=device), None, 1).shape == (0, 3)
    assert_holds(map_blocks(lambda x: x + 1, stored(None, np.int32(4), (), device=device), None), np.int32(5))
    text = zarr_gpu.create_array(data=np.array(["a", "bcd"], "T"), device=device)
    assert map_blocks(np.strings.str_len, text, None, dtype="uint8")[...].tolist() == [1, 3]


def test_in_place_without_a_halo(device):
    array = stored(None, VALUES, device=device)
    map_blocks(lambda block: block + 1, array, array, memory_bytes=4000)
    assert_holds(array, VALUES + 1)


def other_ways_to(folder, url):
    os.symlink(folder / "root" / "a", folder / "link")
    os.symlink(folder / "root" / "a", folder / "root" / "alias")
    array = zarr_gpu.open_array(folder / "root" / "a")
    return [
        array,
        array.lazy[...],
        array.cached(1 << 20, "host"),
        zarr_gpu.open_array(folder / "link"),
        zarr_gpu.open_group(folder / "root")["alias"],
        zarr_gpu.open_array(f"{url}/root/a"),
        zarr.open_array(folder / "root", path="a"),
    ]


def test_in_place_with_a_halo_is_refused_however_the_array_is_reached(tmp_path):
    target = stored(tmp_path / "root", VALUES, name="a")
    before = files(tmp_path / "root" / "a")
    with serve(tmp_path) as server:
        for source in other_ways_to(tmp_path, server.url):
            with pytest.raises(ValueError, match="both source and target"):
                map_blocks(lambda a, b: smear(b), [VALUES, source], target, 1)
            if server.url not in repr(source):
                with pytest.raises(ValueError, match="its own source"):
                    map_blocks(smear, source, tmp_path / "root" / "a", 1, overwrite=True)
        assert files(tmp_path / "root" / "a") == before
        twin = stored(tmp_path / "twin", VALUES)
        assert_holds(map_blocks(smear, zarr_gpu.open_array(f"{server.url}/root/a"), twin, 1), smear(VALUES))


def test_a_source_whose_name_does_not_tell_that_it_is_the_target_gives_the_right_result(tmp_path):
    layout = {"halo": 1, "memory_bytes": 1}
    with serve(tmp_path) as server:
        stored(tmp_path, VALUES)
        served = zarr_gpu.open_array(server.url)
        assert_holds(map_blocks(smear, served, tmp_path, overwrite=True, chunks=4, **layout), smear(VALUES))
    for keywords in {}, {"resume": True}:
        target = stored(tmp_path, VALUES, overwrite=True)
        assert_holds(map_blocks(smear, zarr_gpu.to_dask(target) + 1, target, **layout | keywords), smear(VALUES + 1))


@pytest.mark.parametrize("keywords", [{"resume": True}, {"client": object()}, {"block_shape": 4}, {"flipped": True}])
def test_in_place_is_refused_where_an_item_could_be_read_after_it_is_written(keywords):
    objects = {}
    target, source = stored(objects, VALUES), zarr_gpu.open_array(objects)
    with pytest.raises(ValueError, match="both source and target"):
        map_blocks(abs, source.lazy[::-1] if keywords.pop("flipped", False) else source, target, **keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"halo": -1}, ValueError, "halo must be 0 or more"),
        ({"halo": (1, 1, 1)}, ValueError, "each of the 2 axes"),
        ({"halo": 1.5}, TypeError, "halo must be an integer"),
        ({"halo": 2, "block_shape": 4}, ValueError, "over twice"),
        ({"shape": (3, 13, 18)}, ValueError, "channel_axis names"),
        ({"channel_axis": 2}, ValueError, "out of bounds"),
        ({"pad": "zeros"}, ValueError, "pad must be"),
        ({"threads": 0}, ValueError, "threads must be"),
        ({"framework": "keras"}, ValueError, "framework must be"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be"),
        ({"world_size": 2}, ValueError, "each rank would delete"),
        ({"memory_bytes": 0}, ValueError, "memory_bytes must be"),
        ({"progress": "yes"}, TypeError, "progress must be"),
        ({"device": "cuda:99"}, zarr_gpu.DeviceError, "cuda:99" if find_spec("cupy") else "needs CuPy"),
        ({"depth": 1}, TypeError, "depth"),
    ],
)
def test_bad_arguments_change_nothing(tmp_path, keywords, error, message):
    stored(tmp_path, VALUES)
    before = files(tmp_path)
    with pytest.raises(error, match=message):
        map_blocks(abs, VALUES, tmp_path, overwrite=True, **keywords)
    assert files(tmp_path) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_call_that_fails_at_once_can_be_mended(tmp_path, resume):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TypeError, match="give the target's dtype"):
        map_blocks(np.sqrt, VALUES, tmp_path, resume=resume)
    assert files(tmp_path) == {"notes.txt": b"mine"}
    result = map_blocks(np.sqrt, VALUES, tmp_path, resume=resume, dtype="float64")
    np.testing.assert_array_equal(result[...], np.sqrt(VALUES))


@pytest.mark.parametrize(
    ("change", "resume"),
    [
        *itertools.product(["replace", "replace with an empty one", "replace with a like one"], [False, True]),
        ("write", True),
    ],
)
def test_a_call_that_fails_at_once_spares_what_another_has_put_there(tmp_path, change, resume):
    kept = {}

    def overtaken(block):
        if change == "write":
            zarr.open_array(tmp_path)[...] = VALUES
        elif change == "replace with a like one":
            map_blocks(abs, VALUES, tmp_path, overwrite=True)
        else:
            zarr.create_array(tmp_path, shape=3, dtype="int8", overwrite=True)[...] = change == "replace"
        kept.update(files(tmp_path))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        map_blocks(overtaken, VALUES, tmp_path, resume=resume)
    assert files(tmp_path) == kept


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("attributes", [None, {"b": (1, np.nan), "a": np.float32(0.1)}])
def test_a_call_that_fails_at_once_knows_its_own_array(tmp_path, zarr_format, resume, attributes):
    layout = {"attributes": attributes, "zarr_format": zarr_format, "shards": (8, 6) if zarr_format == 3 else None}
    with pytest.raises(TypeError, match="give the target's dtype"):
        map_blocks(np.sqrt, VALUES, tmp_path, resume=resume, chunks=(4, 3), order="F", **layout)
    assert files(tmp_path) == {}


def test_a_call_that_fails_at_once_leaves_no_consolidated_member(tmp_path):
    zarr_gpu.create_group(tmp_path)
    zarr_gpu.consolidate_metadata(tmp_path)
    with pytest.raises(TypeError):
        map_blocks(np.sqrt, VALUES, tmp_path, path="a")
    assert list(zarr_gpu.open_group(tmp_path, "r", use_consolidated=True)) == []


def test_an_open_target_must_be_writable_and_takes_no_layout(tmp_path):
    target = stored(tmp_path, VALUES)
    with pytest.raises(TypeError, match="chunks is for a target that is to be created"):
        map_blocks(abs, VALUES, target, chunks=2)
    with pytest.raises(zarr_gpu.ReadOnlyError):
        map_blocks(abs, VALUES, zarr_gpu.open_array(tmp_path))
    with pytest.raises(zarr_gpu.NodeExistsError):
        map_blocks(abs, VALUES, tmp_path)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda block: block[1:], ValueError, "returned shape"),
        (lambda block: None, TypeError, "must return an array"),
        (lambda block: block / 2, TypeError, "give the target's dtype"),
        (lambda block: 1 // 0, ZeroDivisionError, r"while computing \[0:\d+, 0:\d+\] of memory"),
    ],
)
def test_a_wrong_result_is_reported_with_its_place(device, function, error, message):
    with pytest.raises(error, match=message):
        map_blocks(function, stored(None, VALUES, device=device), None, **SMALL)


@pytest.mark.host_fallback
def test_damage_in_the_source_is_reported(device):
    source = stored(objects := {}, VALUES, device=device)
    objects["c/2/2"] = b"short"
    with pytest.raises(zarr_gpu.CorruptChunkError, match="c/2/2"):
        map_blocks(abs, source, None, **SMALL)


def test_progress_rises_to_the_whole_on_the_callers_thread(capsys):
    reports = []
    map_blocks(abs, VALUES, None, progress=lambda *counts: reports.append((*counts, threading.get_ident())), **SMALL)
    done, totals, threads = zip(*reports, strict=True)
    assert (done[0], done[-1], len(done) > 2) == (0, VALUES.nbytes, True)
    assert (sorted(set(done)), set(totals), set(threads)) == (list(done), {VALUES.nbytes}, {threading.get_ident()})
    map_blocks(abs, VALUES, None, progress=True)
    assert "map_blocks: 100%" in capsys.readouterr().err
