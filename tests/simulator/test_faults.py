"""The simulator shows the mistakes that a GPU shows only now and then."""

import threading
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import zstandard

import zarr_gpu as zg
from tests.cuda.probes import ADD, LAST_WRITER, STALL, add
from tests.cuda.test_workspace import fetch, upload_blobs
from tests.project.processes import SIMULATE, run_python
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.errors import DeviceError
from zarr_gpu.testing import simulate_gpu
from zarr_gpu.testing.build import sanitizer_environment

pytestmark = pytest.mark.usefixtures("machine")
POISON = 0xA5A5A5A5

SOURCE = r"""
extern "C" {
__global__ void reverse(int* values, bool waits) {
    __shared__ int staged[32];
    staged[threadIdx.x] = values[threadIdx.x];
    if (waits) __syncwarp();
    values[threadIdx.x] = staged[31 - threadIdx.x];
}
__global__ void count(volatile int* total) { *total += 1; }
__global__ void load_pair(const char* bytes, int at, long long* found) { *found = *(const long long*)(bytes + at); }
__global__ void store(char* bytes, int at) { bytes[at] = 1; }
__global__ void store_shared(int at, int* found) {
    __shared__ volatile int first[8], second[8];
    first[at] = second[0] = 1;
    *found = second[1];
}
__global__ void check(int value) { assert(value < 3); }
__global__ void unknown(int which, int* found) {
    if (which == 1) asm volatile("pmevent 1;");
    if (which == 2) asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(*found) : "f"(1.f));
    if (which == 3) asm volatile("mov.u32 %0, %%pm0;" : "=r"(*found));
}
}
"""


@cache
def module():
    import cupy

    return cupy.RawModule(code=SOURCE)


def launch(name, threads, *arguments):
    """Launches one block, and waits for it."""
    module().get_function(name)((1,), (threads,), arguments)
    resolve("cuda").synchronize()


@contextmanager
def fault(match):
    """The mistake must both raise an error and be recorded."""
    with pytest.raises((RuntimeError, DeviceError), match=match) as caught:
        yield
    (recorded,) = simulate_gpu().take_faults()
    assert recorded in str(caught.value)


# Streams and events


def test_a_missing_event_gives_stale_values(gpu, work):
    gpu.xp.cuda.Device().synchronize()
    array = gpu.upload(np.ones(2, "u4"))
    assert fetch(work, array.data.ptr, 2) == [POISON] * 2
    work.wait_for(gpu.record_event())
    assert fetch(work, array.data.ptr, 2) == [1, 1]


def test_a_wait_that_is_removed_from_the_library_stores_wrong_values(gpu, monkeypatch):
    def round_trip(values):
        array = zg.create_array(None, shape=values.shape, dtype="u2", compressors=None, device="cuda", encode="device")
        array[...] = gpu.upload(values)
        return np.array_equal(array.with_device("cpu")[...], values)

    assert round_trip(np.arange(999, dtype="u2"))
    monkeypatch.setattr(Workspace, "wait_for", lambda self, mark: None)
    assert not round_trip(np.arange(1, 1000, dtype="u2"))


def test_a_staging_buffer_reused_too_soon_gives_the_later_values(work):
    staged, address = work.pinned(4), work.allocate(4)
    staged[:] = 1
    work.copy_in(address, staged)
    staged[:] = 2
    assert fetch(work, address, 4, "u1") == [2] * 4


def test_pinned_memory_freed_under_a_queued_copy_is_a_fault(gpu, work):
    pinned, runtime = gpu.xp.cuda.PinnedMemory(4), gpu.xp.cuda.runtime
    runtime.memcpyAsync(work.allocate(4), pinned.ptr, 4, runtime.memcpyHostToDevice, work.stream.ptr)
    del pinned
    with fault("source of a copy was freed"):
        work.wait()


def test_a_download_is_not_there_before_the_wait(work):
    address = work.upload(np.array([0x1234ABCD], "u4"))
    found = work.download(address, 1, "u4")
    assert found.tolist() != [0x1234ABCD]
    work.wait()
    assert found.tolist() == [0x1234ABCD]


def test_memory_from_a_busy_streams_pool_is_overwritten_by_its_earlier_work(gpu, work):
    with gpu.xp.cuda.Stream(non_blocking=True):
        gpu.empty(4, "u4").fill(7)
        array = gpu.empty(4, "u4")
        work.copy_in(array.data.ptr, np.ones(4, "u4").view("u1"))
        work.wait()
        assert array.tolist() == [POISON] * 4


def test_the_default_stream_waits_for_blocking_streams_only(gpu):
    for non_blocking, expected in ((False, 1), (True, POISON)):
        stream = gpu.xp.cuda.Stream(non_blocking=non_blocking)
        with stream:
            array = gpu.upload(np.ones(1, "u4"))
        assert array.item() == expected


def test_each_thread_has_its_own_per_thread_default_stream(gpu):
    def upload():
        with gpu.xp.cuda.Stream.ptds:
            gpu.upload(np.ones(1, "u4"), out=array)

    array = gpu.empty(1, "u4")
    gpu.synchronize()
    thread = threading.Thread(target=upload)
    thread.start(), thread.join()
    assert (array.get(gpu.xp.cuda.Stream.ptds).item(), array.item()) == (POISON, 1)


def test_a_destroyed_event_or_stream_is_a_fault(gpu):
    runtime = gpu.xp.cuda.runtime
    event, stream = gpu.xp.cuda.Event().ptr, gpu.xp.cuda.Stream().ptr
    with fault(r"the event \w+ has been destroyed"):
        runtime.eventRecord(event, 0)
    with fault(r"the stream \w+ has been destroyed"):
        runtime.streamSynchronize(stream)


def test_an_event_of_another_device_cannot_be_recorded(gpu):
    with gpu.xp.cuda.Device(1):
        event = gpu.xp.cuda.Event()
    with fault("an event of device 1 is recorded on a stream of device 0"):
        event.record()


def test_polling_ends_and_a_host_function_runs_without_a_wait(gpu):
    stream, called = gpu.xp.cuda.Stream(non_blocking=True), threading.Event()
    with stream:
        gpu.upload(np.ones(1))
    answers = [stream.done for _ in range(10)]
    assert (answers[0], answers[-1]) == (False, True)
    stream.launch_host_func(lambda _: called.set(), None)
    assert called.wait(60)
    stream.add_callback(lambda _, status, event: status or event.clear(), called)
    stream.synchronize()
    assert not called.is_set()


# Memory


def test_pointers_must_be_live_memory_of_the_current_device(work):
    elsewhere, on_host, freed = resolve("cuda:1").empty(1, "u4"), np.zeros(1, "u4"), work.allocate(4)
    work.reset()
    cases = {elsewhere.data.ptr: "another device", on_host.ctypes.data: "not in device", freed: "freed", 0: "at 0 "}
    for address, why in cases.items():
        add(work, address, 1, 1)
        with fault(why):
            work.wait()
    with fault("copy's source .* past the end"):
        work.download(work.allocate(4), 1000, "u1")


def test_a_store_past_an_array_is_seen_within_cupys_pool_on_any_thread(gpu):
    arrays = []
    thread = threading.Thread(target=lambda: arrays.append(gpu.xp.empty(5, "u1")))
    thread.start(), thread.join()
    launch("store", 1, arrays[0], np.int32(4))
    with fault("store: the store of 1 bytes .* is past the end"):
        launch("store", 1, arrays[0], np.int32(5))


def test_a_misaligned_load_is_a_fault(gpu):
    values, found = gpu.upload(np.arange(2)), gpu.empty(1, "i8")
    launch("load_pair", 1, values, np.int32(8), found)
    assert found.tolist() == [1]
    with fault("cudaErrorMisalignedAddress: load_pair: the load of 8 bytes"):
        launch("load_pair", 1, values, np.int32(4), found)


def test_shared_memory_starts_as_poison_and_has_bounds(gpu):
    found = gpu.empty(1, "u4")
    found.fill(0)
    launch("store_shared", 1, np.int32(7), found)
    assert found.item() == POISON
    with fault("outside the block's shared memory"):
        launch("store_shared", 1, np.int32(8), found)


def test_memory_runs_out(gpu, machine):
    machine.memory_bytes = machine.device_bytes[0] + (1 << 20)
    with pytest.raises(gpu.xp.cuda.memory.OutOfMemoryError):
        gpu.xp.cuda.MemoryPool().malloc(2 << 20)


def test_the_sanitizer_sees_a_store_past_a_local_array():
    script = """
import cupy, numpy
code = 'extern "C" __global__ void run(int at, int* out) { int own[5] = {}; own[at] = 1; *out = own[*out]; }'
for at in (4, 5):
    found = cupy.asarray([4], "i4")
    cupy.RawKernel(code, "run")((1,), (1,), (numpy.int32(at), found))
    print(found.item(), flush=True)
"""
    result = run_python("-c", SIMULATE + script, env=sanitizer_environment())
    assert result.stdout == "1\n", result.stderr
    assert "AddressSanitizer" in result.stderr


# Threads


def test_a_removed_syncwarp_gives_wrong_values(gpu):
    def reverses(waits):
        values = gpu.upload(np.arange(32, dtype="i4"))
        launch("reverse", 32, values, np.bool_(waits))
        return values.tolist() == list(range(32))[::-1]

    assert (reverses(True), reverses(False)) == (True, False)


def test_threads_switch_between_a_load_and_a_store(gpu, machine):
    totals = []
    for machine.switch_interval in (0, 16):
        total = gpu.upload(np.zeros(1, "i4"))
        launch("count", 1024, total)
        totals.append(total.item())
    assert totals[0] == 1024 > totals[1]


def test_the_seed_chooses_the_order_of_blocks_and_threads(work, machine):
    def last_writer(seed):
        machine.seed(seed)
        work.launch(LAST_WRITER, 3, 40, values=address)
        return fetch(work, address, 1)[0]

    address = work.allocate(4)
    writers = list(map(last_writer, range(20)))
    assert writers == list(map(last_writer, range(20)))
    assert {writer // 40 for writer in writers} == {0, 1, 2}
    assert len({writer % 40 for writer in writers}) > 5


def test_what_would_crash_or_hang_a_kernel_is_a_fault_and_later_kernels_run(work):
    with fault("cannot run 1 blocks of 128 threads"):
        work.launch(ADD, 1, 128)
    with pytest.raises(RuntimeError, match="cannot have 65537 bytes of shared memory"):
        work.launch(ADD, 1, 64, shared_bytes=65537)
    work.launch(STALL, 1, 64)
    with fault("deadlock"):
        work.wait()
    with fault("the assertion `value < 3`"):
        launch("check", 1, np.int32(3))
    address = work.zeros(4)
    add(work, address, 1, 1)
    assert fetch(work, address, 1) == [1]


# What is not simulated, and nvCOMP


@pytest.mark.parametrize(("which", "text"), [(1, "pmevent 1"), (2, "cvt.rna.tf32.f32"), (3, "mov.u32 .*%pm0")])
def test_unknown_ptx_fails_the_kernel_that_reaches_it(gpu, which, text):
    launch("unknown", 1, np.int32(0), gpu.empty(1, "i4"))
    with fault(f"`{text}.*` is not simulated"):
        launch("unknown", 1, np.int32(which), gpu.empty(1, "i4"))


@pytest.mark.parametrize(
    ("image", "why"),
    [(b"\x7fELF\0", "GPU machine code"), (b".version 9.0\n.global .texref t;", "'.global .texref t' is not simulated")],
)
def test_a_module_that_cannot_be_translated_is_refused(gpu, image, why):
    with fault(why):
        gpu.xp.cuda.Module().load(image)


def test_an_unknown_call_is_named(gpu):
    with fault("cudaErrorNotSupported: cudaStreamBeginCapture is not simulated"):
        gpu.xp.cuda.Stream().begin_capture()


@pytest.mark.parametrize("codec", ["Zstd", "LZ4"])
def test_damaged_input_to_nvcomp_is_a_fault(work, codec):
    targets = work.upload(np.array([work.allocate(99)])), work.upload(np.array([99]))
    nvcomp.decompress(work, codec, 1, *upload_blobs(work, [b"\xf0\x01abc"]), *targets, 99, 99)
    with fault("damaged input"):
        work.wait()


def test_too_little_scratch_for_nvcomp_is_a_fault(work, monkeypatch):
    monkeypatch.setattr(nvcomp, "temp_bytes", lambda *_: 8)
    targets = work.upload(np.array([work.allocate(99)])), work.upload(np.array([99]))
    nvcomp.decompress(work, "Zstd", 1, *upload_blobs(work, [zstandard.compress(bytes(99))]), *targets, 99, 99)
    with fault(r"needs \d+ bytes of scratch, and has 8"):
        work.wait()
