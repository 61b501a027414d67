import errno
import fcntl
import multiprocessing
import os
import pickle
import resource
import signal
import time
import warnings

import numpy as np
import pytest
import tensorstore
import zarr

from tests.stores.helpers import LIMIT, expected, fetch, finish, forked, increment, noise, put, whole
from zarr_gpu.errors import StoreError
from zarr_gpu.stores import LocalStore
from zarr_gpu.stores.base import WHOLE, ByteRanges
from zarr_gpu.stores.local import files, linux, reader
from zarr_gpu.stores.local import writer as staging
from zarr_gpu.tables import CHANGED, MISSING, NO_ROOM, VALID

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path)


def failing(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture(params=["unnamed files", "named files", "no hard links", "only plain renames"])
def file_system(request, monkeypatch):
    if request.param != "unnamed files":
        monkeypatch.setattr(linux, "open_unnamed", lambda folder: None)
    if request.param == "only plain renames":
        monkeypatch.setattr(staging, "_renameat2", lambda: None)
    if request.param in ("no hard links", "only plain renames"):
        monkeypatch.setattr(os, "link", failing(errno.EPERM))


@pytest.fixture(params=[1, 40], ids=["few ranges", "a table"])
def ranges(request):
    return lambda key: [(key, start, 1) for start in range(request.param)]


@pytest.fixture(params=[0, 1, 40], ids=["whole", "few ranges", "a table"])
def rows_of(request):
    return lambda key: [(key, start, 1) for start in range(request.param)] or [whole(key)]


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


@pytest.mark.parametrize("batched", [True, False])
def test_long_and_short_reads_on_threads(store, monkeypatch, batched):
    if not batched:
        monkeypatch.setattr(linux, "_numbers", None)
        monkeypatch.setattr(linux, "_idle", list)
    objects = {"long": noise(5 << 20), "other": noise(3 << 20, 1)}
    put(store, objects)
    small = [("other", start * 1001, start) for start in range(700)]
    for rows in [whole("long")], [whole("long"), whole("other")], [("long", 3, 5 << 20), *small, ("other", -9, 9)]:
        assert fetch(store, rows, room=9 << 20, threads=3)[0] == expected(objects, rows)


@pytest.mark.parametrize("is_in_memory", [True, False, None])
def test_long_whole_files_on_threads(store, monkeypatch, is_in_memory):
    monkeypatch.setattr(linux, "is_in_memory", lambda *_: is_in_memory)
    objects = {f"c/{number:02}": noise(140_000 + number, number) for number in range(40)} | {"c/empty": b""}
    put(store, objects | {"large": noise(200_000)})
    keys = ["large", "gone", *objects]
    requests = ByteRanges(keys, np.arange(43), np.zeros(43, np.int64), np.full(43, WHOLE), limit_bytes=150_000)
    answers = store.fetch(requests, buffer := np.empty(sum(map(len, objects.values())), np.uint8), threads=4)
    assert answers.status.tolist() == [NO_ROOM, MISSING, *[VALID] * 41]
    assert answers.size[0] == 200_000
    found = [
        buffer[offset : offset + size].tobytes() for offset, size in zip(answers.offset, answers.size, strict=True)
    ]
    assert found[2:] == list(objects.values())


def test_many_small_ranges_are_not_read_one_by_one(store, monkeypatch):
    if linux._take_queue() is None:
        pytest.skip("the system refuses io_setup")
    put(store, objects := {"a": noise(9000)})
    monkeypatch.setattr(os, "preadv", failing(errno.EIO))
    rows = [("a", start * 9, 5) for start in range(1000)]
    assert fetch(store, rows)[0] == expected(objects, rows)


def test_ranges_past_the_buffer_get_no_room(store):
    put(store, {"a": bytes(range(100))})
    assert fetch(store, [("a", start, 2) for start in range(40)], room=5)[0] == [b"\0\1", b"\1\2", *[NO_ROOM] * 38]


def test_short_reads_and_writes_are_continued(store, monkeypatch):
    preadv, pwritev = os.preadv, os.pwritev
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: preadv(file, [parts[0][:7]], at))
    monkeypatch.setattr(os, "pwritev", lambda file, parts, at: pwritev(file, [b"".join(parts)[:7]], at))
    with store.writing() as writer:
        writer.replace("a", [b"abc", noise(100), b"de"])
    assert fetch(store, [whole("a")])[0] == [b"abc" + noise(100) + b"de"]
    monkeypatch.setattr(files, "MAX_CALL_BYTES", 20)
    assert store.read(["a"], LIMIT) == [b"abc" + noise(100) + b"de"]


def test_offsets_past_4_gib(store, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(5 << 30)
        file.write(bytes(range(50)))
    for count in 1, 40:
        found, answers = fetch(store, [*[("sparse", (5 << 30) + at, 1) for at in range(count)], ("sparse", -1, 1)])
        assert found == [bytes([at]) for at in [*range(count), 49]]
        assert answers.object_size[0] == (5 << 30) + 50


def test_more_files_than_descriptors(store):
    objects = {f"c/{number}": b"%04d" % number for number in range(400)}
    put(store, objects)

    def read():
        used = len(os.listdir("/dev/fd"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * used + 100, 2 * used + 100))
        for rows in [whole(key) for key in objects], [(key, at, 2) for key in objects for at in (0, 2)]:
            with store.snapshot() as snapshot:
                assert fetch(snapshot, rows, threads=4)[0] == expected(objects, rows)
        assert len(os.listdir("/dev/fd")) == used

    finish(forked(read))


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("c/0", lambda path: path.mkdir()),
        ("c/0", lambda path: path.symlink_to("nowhere")),
        ("c/0/1/2", lambda path: path.symlink_to("nowhere")),
        ("c/0/1", lambda path: path.write_bytes(b"x")),
        ("c/0", lambda path: path.symlink_to("0")),
        ("c/0", os.mkfifo),
    ],
    ids=["folder", "dangling link", "dangling folder", "file as folder", "link loop", "pipe"],
)
def test_something_else_in_a_chunks_place_is_not_missing(store, tmp_path, rows_of, key, make):
    (tmp_path / "c").mkdir()
    make(tmp_path / "c/0")
    with pytest.raises(StoreError, match=key):
        fetch(store, [*rows_of("c/absent"), *rows_of(key)])


def test_a_vanished_root_is_not_missing(tmp_path, rows_of):
    store = LocalStore(tmp_path / "gone")
    assert store.read(["zarr.json"], LIMIT) == [None]
    with pytest.raises(StoreError, match="folder is gone"):
        fetch(store, rows_of("c/0"))


@pytest.mark.parametrize(("call", "number"), [("open", errno.EACCES), ("preadv", errno.EIO), ("open", errno.EMFILE)])
def test_system_errors_are_not_missing(store, monkeypatch, rows_of, call, number):
    put(store, {"a": bytes(50), "b": bytes(50)})
    monkeypatch.setattr(linux, "_take_queue", lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(number))
        with pytest.raises(StoreError, match=f"/b: {os.strerror(number)}") as caught:
            fetch(store, rows_of("b"))
    assert caught.value.errno == number


def test_a_relative_path_survives_chdir_and_pickling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(store := LocalStore("data"), {"a": b"1"})
    monkeypatch.chdir("data")
    copy = pickle.loads(pickle.dumps(store))
    assert copy.read(["a"], LIMIT) == [b"1"]
    assert {store, copy, LocalStore(".")} == {store}


def test_a_fresh_file_is_settled_only_when_the_clock_has_moved(store, tmp_path, monkeypatch):
    put(store, {"a": b"1"})
    changed = (tmp_path / "a").stat().st_ctime_ns
    for age, settled in (-(10**12), False), (10**6, False), (3 * 10**9, True):
        monkeypatch.setattr(time, "time_ns", lambda age=age: changed + age)
        assert fetch(store, [whole("a")])[1].settled[0] == settled


def test_a_snapshot_keeps_to_the_file_it_first_saw(store, ranges):
    put(store, {"a": b"0" * 50})
    with store.snapshot() as snapshot:
        versions = fetch(snapshot, [("a", -4, 4)])[1].version
        put(store, {"a": b"1" * 50})
        assert set(fetch(snapshot, ranges("a"), versions=versions)[0]) == {b"0"}
    assert set(fetch(store, ranges("a"), versions=versions)[0]) == {CHANGED}


def test_a_snapshot_notices_a_file_rewritten_in_place(store, tmp_path):
    put(store, {"a": b"old"})
    with store.snapshot() as snapshot:
        versions = fetch(snapshot, [("a", 0, 1)])[1].version
        (tmp_path / "a").write_bytes(b"newer")
        assert fetch(snapshot, [("a", 1, 1)], versions=versions)[0] == [CHANGED]


def test_a_reused_inode_is_noticed_when_no_descriptor_can_be_held(store, monkeypatch, ranges):
    describe = files.describe

    def by_coarse_clock(descriptor):
        """As if every file had one inode, and times moved in ticks of 10 ms."""
        return describe(descriptor)._replace(version=os.fstat(descriptor).st_ctime_ns // 10**7)

    monkeypatch.setattr(reader.LocalReader, "_may_hold", lambda self, changing: False)
    monkeypatch.setattr(files, "describe", by_coarse_clock)
    for _ in range(5):
        put(store, {"a": b"0" * 50})
        with store.snapshot() as snapshot:
            versions = fetch(snapshot, ranges("a"))[1].version
            put(store, {"a": b"1" * 50})
            assert set(fetch(snapshot, ranges("a"), versions=versions)[0]) == {CHANGED}


def rewrite_forever(store, key, started, size=100_000):
    for number in range(10**9):
        with store.writing(False) as writer:
            writer.update(key, lambda old, number=number: [bytes([number % 256]) * size], LIMIT)
        started.set()


def test_a_reader_beside_a_writer_sees_old_or_new(store):
    child = forked(rewrite_forever, store, "a", started := FORK.Event(), 1000)
    try:
        assert started.wait(60)
        for _ in range(500):
            with store.snapshot() as snapshot:
                (end,), answers = fetch(snapshot, [("a", -1, 1)], room=1)
                assert fetch(snapshot, [("a", 0, 1000)], 1000, versions=answers.version)[0] == [end * 1000]
    finally:
        child.kill()


def test_a_killed_writer_tears_nothing_and_blocks_nobody(store, tmp_path):
    for number in range(8):
        child = forked(rewrite_forever, store, "c/0", started := FORK.Event())
        assert started.wait(60)
        time.sleep(number / 1000)
        child.kill()
        child.join()
        (data,) = store.read(["c/0"], LIMIT)
        assert data == data[:1] * 100_000
        assert list(store.list_sizes("")) == [("c/0", 100_000)]
        put(store, {"c/0": b"next"})
        assert names_in(tmp_path) == ["c/0"] or not linux._can_name_files()


def test_other_tools_list_a_group_whose_writer_was_killed(store, tmp_path):
    zarr.create_group(tmp_path).create_array("x", shape=(1,), dtype="u1")
    before = names_in(tmp_path)

    def die_while_writing():
        with store.writing() as writer:
            writer.begin("zarr.json").append([b"{"])
            writer.update("zarr.json", lambda old: os.kill(os.getpid(), signal.SIGKILL), LIMIT)

    forked(die_while_writing).join()
    if linux._can_name_files():
        with warnings.catch_warnings(action="error"):
            assert list(zarr.open_group(tmp_path, mode="r")) == ["x"]
    listed = tensorstore.KvStore.open(f"file://{tmp_path}/").result().list().result()
    assert sorted(key.decode() for key in listed) == before


def test_nine_writers_at_different_roots_lose_nothing(store, tmp_path, file_system):
    ways = [(store, "group/x/c/0"), (LocalStore(tmp_path / "group/x"), "c/0"), (LocalStore(tmp_path / "link"), "x/c/0")]
    finish(*(forked(increment, *way, 30) for way in ways[:2] * 3))
    (tmp_path / "link").symlink_to("group")
    finish(*(forked(increment, *way, 30) for way in ways * 3))
    assert (tmp_path / "group/x/c/0").read_bytes() == b"450"
    assert os.listdir(tmp_path / "group/x/c") == ["0"]


@pytest.mark.parametrize("new", [b"covering", None])
def test_covering_writes_and_deletes_wait_for_an_update(store, new):
    put(store, {"a": b"old"})
    children = []

    def change(old):
        children.append(forked(put, store, {"a": new}))
        children[0].join(0.1)
        return [b"updated"]

    with store.writing() as writer:
        writer.update("a", change, LIMIT)
    finish(*children)
    assert store.read(["a"], LIMIT) == [new]


def test_a_child_does_not_keep_the_lock_of_a_parent_that_died(store):
    put(store, {"a": b"0"})
    stay, leave = os.pipe()

    def fork_and_die(old):
        if os.fork() == 0:
            os.read(stay, 1)
            os._exit(0)
        os._exit(0)

    parent = forked(lambda: store.writing().update("a", fork_and_die, LIMIT))
    try:
        while parent.exitcode is None:
            time.sleep(0.005)
        finish(forked(increment, store, "a", 1))
    finally:
        os.write(leave, b"x")
        os.close(stay)
        os.close(leave)


def test_a_write_that_runs_out_of_space_leaves_the_old_content(store, tmp_path, file_system):
    put(store, {"a": b"old"})

    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for key in "a", "b":
            with pytest.raises(StoreError, match=f"/{key}: File too large"):
                put(store, {key: bytes(5000)})

    finish(forked(write))
    assert names_in(tmp_path) == ["a"]
    assert store.read(["a"], LIMIT) == [b"old"]


def test_without_locks_only_updates_of_existing_files_are_rejected(store, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOSYS))
    increment(store, "a", 1)
    put(store, {"a": b"5"})
    with pytest.raises(StoreError, match="needs locks"):
        increment(store, "a", 1)
    assert store.read(["a"], LIMIT) == [b"5"]


def test_a_dangling_link_can_be_replaced_but_not_updated(store, tmp_path):
    (tmp_path / "a").symlink_to("nowhere")
    with pytest.raises(StoreError, match="link to nothing"):
        increment(store, "a", 1)
    put(store, {"a": b"1"})
    assert names_in(tmp_path) == ["a"]
    assert store.read(["a"], LIMIT) == [b"1"]


def test_durable_writes_sync_each_file_and_folder_once(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(staging, "sync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    store = LocalStore(tmp_path / "new")

    def inodes(*names):
        return sorted((tmp_path / name).stat().st_ino for name in names)

    put(store, {"c/0": b"0", "c/1": b"1"}, durable=True)
    assert sorted(synced) == inodes(".", "new", "new/c", "new/c/0", "new/c/1")
    synced.clear()
    put(store, {"c/2": b"2"}, durable=False)
    put(store, {"c/0": None}, durable=True)
    assert synced == inodes("new/c")


def test_the_umask_is_respected(store, tmp_path, file_system):
    old = os.umask(0o027)
    try:
        put(store, {"c/0": b""})
        put(store, {"c/0": b"", "c/1": b""})
    finally:
        os.umask(old)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("c", "c/0", "c/1")] == [0o750, 0o640, 0o640]


def test_temporary_files_are_hidden_and_go_with_their_writer(store, tmp_path, file_system):
    with store.writing() as writer:
        writer.begin("a").append([np.zeros(5, np.uint8)])
        assert (store.list_dir(""), list(store.list_sizes(""))) == (([], []), [])
    assert names_in(tmp_path) == []


def test_reads_cannot_escape(store):
    for read in lambda: fetch(store, [whole("../a")]), lambda: store.read(["/a"], 1), lambda: store.delete_tree("../"):
        with pytest.raises(ValueError, match="not a key"):
            read()


def test_deleting_a_tree_follows_no_link(tmp_path):
    put(LocalStore(tmp_path), {"outside/kept": b"1", "store/a/c/0/0": b"2"})
    store = LocalStore(tmp_path / "store")
    for name, target in ("a/c/link", "outside"), ("b", "outside"), ("a/file", "outside/kept"), ("a/loop", "store/a"):
        (store.root / name).symlink_to(tmp_path / target)
    assert ("b/kept", 1) in list(store.list_sizes(""))
    store.delete_tree("b/")
    store.delete_tree("")
    assert (os.listdir(store.root), names_in(tmp_path)) == ([], ["outside/kept"])
    assert fetch(store, [whole("a/c/0/0")])[0] == [MISSING]


def test_whole_files_are_found_beside_absent_folders_and_through_links(tmp_path):
    put(store := LocalStore(tmp_path), {"c/10/0": b"a", "c/2/1": b"b"})
    (tmp_path / "c/2/2").symlink_to("1")
    (tmp_path / "c/3").symlink_to("2")
    keys = ["c/1/0", "c/1/1/0", "c/10/0", "c/2/0", "c/2/1", "c/2/2", "c/3/0", "c/3/2", "d/0"]
    found, _ = fetch(store, [whole(key) for key in keys])
    assert found == [MISSING, MISSING, b"a", MISSING, b"b", b"b", MISSING, b"b", MISSING]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
@pytest.mark.parametrize("is_cold", [False, True])
def test_reads_that_must_wait_for_the_disk_are_announced_together(tmp_path, monkeypatch, is_cold):
    put(store := LocalStore(tmp_path), objects := {"a": noise(100), "b": noise(50)})
    announced, rows = [], [("a", 0, 0), ("a", 5, 10), ("a", -4, 4), ("a", 90, 50), whole("b")]
    monkeypatch.setattr(linux, "is_in_memory", lambda *_: not is_cold)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, advice: announced.append((start, size)))
    assert fetch(store, [*rows, whole("absent")])[0] == [*expected(objects, rows), MISSING]
    assert announced == [(5, 10), (96, 4), (90, 10), (0, 50)] * is_cold


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("has_batches", [True, False])
def test_many_files_are_created_at_once_but_none_is_replaced(store, tmp_path, monkeypatch, durable, has_batches):
    if not linux._can_name_files():
        pytest.skip("needs O_TMPFILE")
    if not has_batches:
        monkeypatch.setattr(linux, "_take_queue", lambda: None)
    monkeypatch.setattr(files, "batch_file_count", lambda: 7)
    sizes = np.random.default_rng(0).integers(1, 900_000, 20)
    data, offsets = np.frombuffer(noise(int(sizes.sum())), np.uint8), sizes.cumsum() - sizes
    keys = [f"c/{row // 6}/{row}" for row in range(20)]
    put(store, {keys[3]: b"old"})
    with store.writing(durable) as writer:
        created = writer.create_many(keys, data, offsets, sizes)
    assert created.tolist() == [row != 3 for row in range(20)]
    for row, key in enumerate(keys):
        assert (tmp_path / key).read_bytes() == (b"old" if row == 3 else data[offsets[row] :][: sizes[row]].tobytes())


def test_a_full_disk_leaves_none_of_many_new_files(store, tmp_path, monkeypatch):
    if not linux._can_name_files():
        pytest.skip("needs O_TMPFILE")
    monkeypatch.setattr(linux, "submit_batch", lambda opcode, descriptors, *_: np.zeros_like(descriptors))
    monkeypatch.setattr(os, "pwritev", failing(errno.ENOSPC))
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(StoreError, match="/a: No space"), store.writing() as writer:
        writer.create_many(["a", "b"], np.ones(8, np.uint8), np.array([0, 4]), np.array([4, 4]))
    assert (os.listdir(tmp_path), len(os.listdir("/proc/self/fd"))) == ([], descriptors)
