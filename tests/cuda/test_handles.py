"""No copy of an object, and no garbage cycle, destroys a CUDA handle that is still in use."""

import copy
import gc
import pickle

import numpy as np
import pytest

import zarr_gpu as zg
from tests.values import assert_same
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.handover import Loan, Producer

VALUES = np.arange(64 * 64, dtype="u2").reshape(64, 64)


def on_device(path):
    zg.create_array(path, data=VALUES, chunks=(16, 16), device="cpu")
    return zg.open_array(path, device="cuda", decode="device")


def test_reads_work_after_an_error_was_collected(gpu, tmp_path):
    valid, damaged = on_device(tmp_path / "a"), on_device(tmp_path / "b")
    (tmp_path / "b/c/0/0").write_bytes(b"xx")

    def keep_error():
        with pytest.raises(zg.CorruptChunkError) as caught:
            damaged[...]
        return caught.type  # the frame and the traceback now refer to each other

    keep_error()
    gc.collect()
    assert_same(valid[...], VALUES, "cuda")


def test_batch_memory_in_a_garbage_cycle_is_kept_until_the_consumer_is_done(gpu):
    producer, loan = Producer(gpu, None), Loan()
    with producer.working(loan):
        cycle = [gpu.empty(1024, "u1")]
    address = cycle[0].data.ptr
    producer.hand_over(loan, cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    with producer.working(Loan()):
        assert gpu.empty(1024, "u1").data.ptr != address
    producer.close()


def test_a_gpu_pickles_by_its_number(gpu, tmp_path):
    array = on_device(tmp_path)
    array[...]  # leaves an idle event
    assert pickle.loads(pickle.dumps(gpu)) is copy.deepcopy(gpu) is gpu
    gc.collect()
    assert_same(array[...], VALUES, "cuda")


def test_what_owns_handles_refuses_to_be_copied(gpu):
    with budget.lease(gpu, 0, 0) as lease:
        for owner in (gpu.record_event(), lease.work, Producer(gpu, None), Loan()):
            for duplicate in (pickle.dumps, copy.copy):
                with pytest.raises(TypeError, match="owns CUDA handles"):
                    duplicate(owner)
