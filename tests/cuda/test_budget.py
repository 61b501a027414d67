import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import zarr_gpu as zg
from tests.cuda.probes import add, launches_of_cupy
from tests.values import assert_same
from zarr_gpu.cuda import budget
from zarr_gpu.limits import MiB
from zarr_gpu.tuning import tuning


@pytest.fixture
def empty_machine(set_budget, machine, gpu):
    """With nothing cached, and the counters at what other tests still hold."""
    gc.collect()
    gpu.xp.get_default_memory_pool().free_all_blocks()
    machine.reset_counters()
    return machine


def wave(gpu, nbytes, asked=None):
    with budget.lease(gpu, asked or nbytes, asked or nbytes) as lease:
        for _ in range(4):
            lease.work.copy_in(lease.work.allocate(nbytes // 4), lease.work.pinned(nbytes // 4))


@pytest.mark.parametrize("asked", [None, 1000], ids=["as asked", "more than asked"])
def test_similar_waves_allocate_nothing(gpu, empty_machine, asked):
    for _ in range(2):
        wave(gpu, MiB, asked)
    empty_machine.reset_counters()
    for nbytes in np.random.default_rng(0).integers(0.5 * MiB, 1.1 * MiB, 20).tolist():
        wave(gpu, nbytes, asked)
    assert empty_machine.allocations == 0


def test_waves_of_any_size_from_many_threads_stay_within_the_budget(gpu, empty_machine, set_budget):
    set_budget(device_bytes=4 * MiB, pinned_bytes=3 * MiB)
    device_bytes, pinned_bytes = empty_machine.peak_device_bytes, empty_machine.peak_pinned_bytes

    def run(nbytes):
        with budget.lease(gpu, nbytes + 4096, nbytes + 4096) as lease:
            address = lease.work.upload(np.full(nbytes // 4, nbytes, "u4"))
            add(lease.work, address, 1, 1)
            found = lease.work.download(address, 2, "u4")
            lease.work.wait()
            found = found.tolist()  # a view that outlived the lease would keep its pinned block
            return found

    sizes = (2 ** np.random.default_rng(1).uniform(10, 21.3, 100)).astype(int).tolist()
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, sizes)) == [[nbytes + 1, nbytes] for nbytes in sizes]
    assert empty_machine.peak_device_bytes - device_bytes <= 4 * MiB
    assert empty_machine.peak_pinned_bytes - pinned_bytes <= 3 * MiB


def test_three_leases_of_a_third_of_the_limits_fit_even_after_a_large_one(gpu, set_budget):
    set_budget(device_bytes=16 * MiB, pinned_bytes=8 * MiB)
    budget.lease(gpu, *budget.limits(gpu)).release()
    for _ in range(2):
        leases = [budget.lease(gpu, *(limit // 3 for limit in budget.limits(gpu)), block=False) for _ in range(3)]
        for lease in filter(None, leases):
            lease.release()
    assert all(leases)


def test_a_lease_past_the_budget_runs_alone_and_is_not_kept(gpu, empty_machine, set_budget):
    set_budget(device_bytes=MiB)
    before = empty_machine.device_bytes[0]
    with budget.lease(gpu, 3 * MiB, 0):
        assert budget.lease(gpu, 1, 0, block=False) is None
    assert empty_machine.device_bytes[0] == before


def test_a_lease_that_was_lost_does_not_block_others(gpu, set_budget):
    set_budget(device_bytes=MiB)
    budget.lease(gpu, MiB, 0)
    with budget.lease(gpu, MiB, 0, block=False) as lease:
        assert lease.work.held[0] == MiB


def test_the_memory_of_a_lost_lease_is_given_back(gpu, empty_machine):
    before = empty_machine.device_bytes[0]
    budget.lease(gpu, MiB, 0)
    budget.release_memory()
    assert empty_machine.device_bytes[0] == before


def test_ctrl_c_while_a_lease_ends_loses_no_memory(gpu, empty_machine):
    before, lease = empty_machine.device_bytes[0], budget.lease(gpu, MiB, 0)
    lease.work.zeros(8)
    with mock.patch.object(lease.work, "wait", side_effect=[KeyboardInterrupt, None]), pytest.raises(KeyboardInterrupt):
        lease.release()
    budget.release_memory()
    assert empty_machine.device_bytes[0] == before


def test_release_memory_gives_everything_back(gpu, empty_machine):
    before = empty_machine.device_bytes[0], empty_machine.pinned_bytes
    wave(gpu, MiB)
    assert empty_machine.device_bytes[0] > before[0]
    budget.release_memory()
    assert (empty_machine.device_bytes[0], empty_machine.pinned_bytes) == before


def test_a_short_device_lowers_the_limit_and_refuses_more(gpu, empty_machine):
    empty_machine.memory_bytes = empty_machine.device_bytes[0] + 8 * MiB
    assert 4 * MiB < budget.limits(gpu)[0] < 8 * MiB
    with pytest.raises(MemoryError):
        budget.lease(gpu, 9 * MiB, 0)
    assert budget.lease(gpu, 9 * MiB, 0, block=False) is None
    wave(gpu, budget.limits(gpu)[0])


def test_results_and_scratch_take_each_others_idle_memory(gpu, empty_machine):
    empty_machine.memory_bytes = empty_machine.device_bytes[0] + 8 * MiB
    wave(gpu, 6 * MiB)
    assert gpu.empty(6 * MiB, "u1").nbytes == 6 * MiB
    wave(gpu, 6 * MiB)


def test_a_repeated_read_allocates_nothing_and_launches_only_our_kernels(gpu, empty_machine, monkeypatch):
    values = np.arange(64 * 64, dtype="u2").reshape(64, 64)
    array = zg.create_array(None, shape=values.shape, dtype="u2", chunks=(32, 32), device="cpu")
    array[...] = values
    array = array.with_device("cuda").with_config({"decode": "device"})
    out = array[...]
    empty_machine.reset_counters()
    monkeypatch.setattr(gpu, "free_bytes", lambda: pytest.fail("the driver was asked what is free"))
    assert_same(array.read(out=out), values, "cuda")
    assert (empty_machine.allocations, launches_of_cupy(empty_machine)) == (0, set())
    assert empty_machine.launches["gather_projections"] == 1


def test_a_budget_too_small_for_a_wave_is_refused(set_budget):
    with pytest.raises(ValueError, match="pinned_bytes must be at least 1,048,576, not 0"):
        set_budget(pinned_bytes=0)


@pytest.mark.parametrize("shards", [None, (4, 1024)])
@pytest.mark.parametrize("route", ["device", "host"])
def test_dropped_arrays_are_freed_without_the_collector(gpu, monkeypatch, route, shards):
    monkeypatch.setattr(tuning, "wave_bytes", 4096)
    layout = {"shape": (8, 1024), "dtype": "u2", "chunks": (1, 1024), "shards": shards}
    array, pool = zg.create_array(**layout, device="cuda", decode=route, encode=route), gpu.xp.get_default_memory_pool()
    gc.collect()
    gc.disable()
    try:
        before = pool.used_bytes()
        array[...] = gpu.xp.ones(array.shape, "u2")
        assert array[...].shape == array.shape
        assert pool.used_bytes() == before
    finally:
        gc.enable()
