"""What every store must do. A suite subclasses these and gives a `subject` fixture."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.stores.helpers import LIMIT, expected, fetch, finish, forked, increment, noise, put, whole
from zarr_gpu.stores.base import ANY_VERSION, ObjectTooLargeError, Store
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import CHANGED, MISSING, NO_ROOM

OBJECTS = {"a/c/0": noise(5000, 1), "a/c/1": noise(70_000, 2), "a/empty": b"", "é ü/100% a+b&c=d": b"odd", "top": b"1"}


@dataclass
class Subject:
    store: Store
    source: Store | None = None  # writes what `store` reads, if that cannot
    has_versions: bool = True
    can_list: bool = True
    orders_processes: bool = False
    survives_fork: bool = True

    def put(self, objects):
        put(self.source or self.store, objects)


class ReadContract:
    @pytest.fixture
    def store(self, subject):
        subject.put(OBJECTS)
        return subject.store

    def test_whole_objects_ranges_and_suffixes(self, store):
        rows = [("a/c/0", 10, 20), ("a/c/0", 15, 4985), ("a/c/0", -16, 16), whole("a/c/1"), whole("a/empty")]
        rows += [whole("é ü/100% a+b&c=d")]
        found, answers = fetch(store, rows)
        assert found == expected(OBJECTS, rows)
        assert answers.object_size.tolist() == [5000, 70_000, 0, 3]

    def test_a_row_gets_less_where_the_object_ends(self, store):
        rows = [("a/c/0", 4990, 100), ("a/c/0", 5000, 1), ("a/c/0", 9000, 5), ("a/empty", -4, 4), ("a/empty", 0, 4)]
        rows += [("top", -16, 16)]
        found, answers = fetch(store, rows)
        assert found == expected(OBJECTS, rows)
        assert answers.object_size.tolist() == [5000, 0, 1]

    def test_an_empty_range_gives_the_size(self, store):
        found, answers = fetch(store, [("a/c/1", 0, 0), ("a/empty", 0, 0), ("a/none", 0, 0)], room=0)
        assert found == [b"", b"", MISSING]
        assert answers.object_size[:2].tolist() == [70_000, 0]

    def test_absent_keys_are_missing(self, store):
        found, _ = fetch(store, [whole("a/c/2"), ("b/c/0", 0, 4), ("b/c/0", -4, 4), whole("top")])
        assert found == [MISSING, MISSING, MISSING, b"1"]
        assert fetch(store, [])[0] == []

    @pytest.mark.parametrize("threads", [1, 4])
    def test_many_ranges_fit_a_buffer_of_their_sum(self, store, threads):
        random = np.random.default_rng(threads)
        rows = [
            (key, int(random.integers(4000)), int(random.integers(1000))) for key in ["a/c/0"] * 15 + ["a/c/1"] * 15
        ]
        found, _ = fetch(store, [*rows, ("gone", 0, 0)], sum(size for _, _, size in rows), threads)
        assert found == [*expected(OBJECTS, rows), MISSING]

    def test_an_object_without_room_says_how_much_it_needs(self, store):
        found, answers = fetch(store, [whole("a/c/0"), whole("a/c/1")], room=6000)
        assert found == [OBJECTS["a/c/0"], NO_ROOM]
        assert answers.size[1] == 70_000

    def test_an_object_past_the_limit_is_refused(self, store):
        found, answers = fetch(store, [whole("a/c/0"), whole("a/c/1")], limit_bytes=5000)
        assert found == [OBJECTS["a/c/0"], NO_ROOM]
        assert answers.size[1] > 5000
        with pytest.raises(ObjectTooLargeError, match="a/c/1"):
            store.read(["a/c/1"], 69_999)

    def test_a_replaced_or_deleted_object_is_noticed(self, subject, store):
        rows = [("a/c/0", 0, 8), ("a/c/1", 0, 8), ("top", 0, 1)]
        versions = fetch(store, rows)[1].version.tolist()
        assert fetch(store, rows, versions=versions)[0] == expected(OBJECTS, rows)
        subject.put({"a/c/0": noise(5000, 9), "a/c/1": None})
        if subject.has_versions:
            assert fetch(store, rows, versions=versions)[0][:2] == [CHANGED, CHANGED]
        else:
            assert versions == [ANY_VERSION] * 3
        assert fetch(store, rows)[0] == [noise(5000, 9)[:8], MISSING, b"1"]

    def test_small_objects_are_read_together(self, store):
        assert store.read(["top", "nothing/zarr.json", "a/empty", "a/c/0"], 5000) == [b"1", None, b"", OBJECTS["a/c/0"]]

    def test_listings(self, subject, store):
        if not subject.can_list:
            with pytest.raises(zarr_gpu.UnsupportedError, match="cannot be listed"):
                store.list_dir("")
            return
        assert store.list_dir("") == (["top"], ["a", "é ü"])
        assert store.list_dir("a/") == (["empty"], ["c"])
        assert store.list_dir("nothing/") == ([], [])
        assert dict(store.list_sizes("")) == {key: len(data) for key, data in OBJECTS.items()}
        assert dict(store.list_sizes("a/c/")) == {"a/c/0": 5000, "a/c/1": 70_000}
        assert sorted(store.list_keys("a/")) == ["a/c/0", "a/c/1", "a/empty"]
        assert list(store.list_sizes("nothing/")) == list(store.list_keys("nothing/")) == []

    def test_reads_after_pickling_after_a_fork_and_in_an_event_loop(self, subject, store):
        rows = [("a/c/0", -9, 9), whole("a/c/1"), *[("top", 0, 1)] * 20]

        def check(store):
            with store.snapshot() as reader:
                assert fetch(reader, rows, threads=2)[0] == expected(OBJECTS, rows)

        async def check_in_loop():
            check(store)

        check(store)
        check(pickle.loads(pickle.dumps(store)))
        if subject.survives_fork:
            finish(forked(check, store))
        asyncio.run(check_in_loop())

    def test_threads_share_a_snapshot(self, store):
        with store.snapshot() as reader, ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda start: fetch(reader, [("a/c/1", start, 100)])[0][0], range(8)))
        assert found == [OBJECTS["a/c/1"][start : start + 100] for start in range(8)]

    @pytest.mark.parametrize("shards", [None, (16, 32)])
    def test_reads_an_array_that_zarr_python_wrote(self, subject, device, shards):
        values = np.arange(30 * 32, dtype="u2").reshape(30, 32)
        values[16:] = 0
        objects = {}
        zarr.create_array(objects, name="x", data=values, chunks=(8, 16), shards=shards)
        subject.put({key: value.to_bytes() for key, value in objects.items()})
        array = zarr_gpu.open_array(subject.store, path="x", device=device)
        for selection in np.s_[:], np.s_[3:20, 17:]:
            assert array[selection].tolist() == values[selection].tolist()


class Contract(ReadContract):
    def test_parts_are_joined_and_copied(self, store):
        values = np.arange(4, dtype=np.uint8)
        with store.writing() as writer:
            writer.replace("new/key", [b"a", bytearray(b"b"), b"", memoryview(b"c"), values, *[b"x"] * 3000])
            values[:] = 9
            writer.replace("top", None)
            writer.replace("never/there", None)
        assert store.read(["new/key", "top"], LIMIT) == [b"abc\0\1\2\3" + b"x" * 3000, None]

    def test_an_upload_is_seen_only_when_committed(self, store):
        with store.writing() as writer:
            kept, dropped, part = writer.begin("top", head_bytes=4), writer.begin("dropped"), bytearray(b"12")
            for upload in kept, dropped, kept:
                upload.append([part])
                part[0] += 1
            assert store.read(["top"], LIMIT) == [b"1"]
            kept.commit(b"head")
            kept.abort()
            dropped.abort()
        assert store.read(["top", "dropped"], LIMIT) == [b"head1232", None]

    def test_updates_create_change_and_delete(self, store):
        with store.writing() as writer:
            writer.update("new", lambda old: [b"absent" if old is None else b"?"], LIMIT)
            writer.update("new", lambda old: [old, b"!"], LIMIT)
            writer.update("top", lambda old: None, LIMIT)
            writer.update("nothing", lambda old: None, LIMIT)
            with pytest.raises(ObjectTooLargeError):
                writer.update("a/c/0", lambda old: None, 4999)
        assert store.read(["new", "top", "nothing", "a/c/0"], LIMIT) == [b"absent!", None, None, OBJECTS["a/c/0"]]

    def test_a_refused_change_changes_nothing(self, store):
        def refuse(*_):
            raise ZeroDivisionError

        with store.writing() as writer:
            upload = writer.begin("top")
            for change in (
                lambda: writer.update("top", refuse, LIMIT),
                lambda: writer.replace("top", [b"2"], refuse),
                lambda: writer.replace("top", None, refuse),
                lambda: writer.replace("new", [b"2"], refuse),
                lambda: upload.commit(guard=refuse),
            ):
                with pytest.raises(ZeroDivisionError):
                    change()
            upload.abort()
            writer.replace("guarded", [b"3"], lambda: store.read(["top"], LIMIT))
        assert store.read(["top", "new", "guarded"], LIMIT) == [b"1", None, b"3"]

    def test_an_update_may_wait_for_threads_that_write_other_keys(self, store):
        def change(old):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(put, store, {"other": b"2"}).result(60)
            return [old, b"1"]

        with store.writing() as writer:
            writer.update("top", change, LIMIT)
        assert store.read(["top", "other"], LIMIT) == [b"11", b"2"]

    @pytest.mark.parametrize("key", ["../out", "a/../../out", "/out", "a//b", "", "a/\0"])
    def test_keys_cannot_escape(self, subject, key):
        with subject.store.writing() as writer, pytest.raises(ValueError, match="not a key"):
            writer.replace(key, [b"x"])

    def test_concurrent_updates_lose_nothing(self, subject):
        store = subject.store
        children = [forked(increment, store, "n/count", 8) for _ in range(3 * subject.orders_processes)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: increment(store, "n/count", 8), range(3)))
        finish(*children)
        assert store.read(["n/count"], LIMIT) == [b"%d" % (24 + 8 * len(children))]

    def test_deleting_a_tree_spares_its_neighbours(self, store):
        put(store, {"ab/0": b"x"})
        store.delete_tree("a/")
        store.delete_tree("nothing/")
        assert {key for key, _ in store.list_sizes("")} == {"ab/0", "top", "é ü/100% a+b&c=d"}
        store.delete_tree("")
        assert list(store.list_sizes("")) == []

    def test_many_keys_are_deleted_together(self, store):
        put(store, many := {f"a/c/<{number}>&": b"x" for number in range(70)})
        store.delete([*many, "top", "never/there"])
        assert set(store.list_keys("")) == OBJECTS.keys() - {"top"}

    def test_writes_an_array_that_zarr_python_reads(self, subject, device):
        store = open_store(subject.store, writable=True)
        values = np.arange(30 * 32, dtype="u2").reshape(30, 32)
        layout = {"shape": values.shape, "dtype": "u2", "chunks": (8, 16), "shards": (16, 32)}
        array = zarr_gpu.create_array(store, name="x", device=device, **layout)
        array[:] = values
        array[3:20, 5] = values[3:20, 5] = 7
        assert array[:].tolist() == values.tolist()
        keys = [key for key, _ in store.list_sizes("")]
        objects = dict(zip(keys, map(zarr.core.buffer.cpu.Buffer.from_bytes, store.read(keys, LIMIT)), strict=True))
        assert zarr.open_array(objects, path="x")[:].tolist() == values.tolist()
