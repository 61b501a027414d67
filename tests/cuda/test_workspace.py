import ctypes

import google_crc32c
import numcodecs
import numpy as np
import pytest

from tests.cuda.probes import ADD, RUNNING_SUM, InlineProgram, add, busy_stream
from zarr_gpu.cuda import nvcomp
from zarr_gpu.errors import DeviceError
from zarr_gpu.tables import offsets_of


def fetch(work, address, count, dtype="u4"):
    found = work.download(address, count, dtype)
    work.wait()
    return found.tolist()


def test_a_table_may_change_once_it_is_uploaded(work):
    table = np.arange(12, dtype="u4").reshape(3, 4)
    address = work.upload(table.T)
    expected, table[:] = table.T.ravel().tolist(), 0
    assert fetch(work, address, 12) == expected


def test_nothing_is_a_valid_amount(work):
    add(work, work.upload(np.empty(0, "u4")), 0, 1)
    assert fetch(work, work.zeros(0), 0) == []


def test_zeros_are_zero_in_reused_memory(work):
    for _ in range(2):
        address = work.zeros(400)
        add(work, address, 100, 3)
        assert fetch(work, address, 100) == [3] * 100
        work.reset()


def test_warps_and_barriers_work_together(work):
    address = work.upload(np.arange(64, dtype="u4"))
    work.launch(RUNNING_SUM, 1, 64, shared_bytes=64 << 10, values=address)
    assert fetch(work, address, 64) == np.arange(64).cumsum().tolist()


def test_overlapped_work_follows_what_came_before_and_precedes_what_comes_after(work):
    address = work.upload(np.zeros(2, "u4"))
    work.overlap(lambda: add(work, address, 1, 1), lambda: add(work, address + 4, 1, 2))
    add(work, address, 2, 10)
    assert fetch(work, address, 2) == [11, 12]


def test_work_waits_for_an_event_on_the_callers_stream(gpu, work):
    with busy_stream(gpu):
        array = gpu.empty(4, "u4")
        array.fill(5)
        work.wait_for(gpu.record_event())
    add(work, array.data.ptr, 4, 1)
    assert fetch(work, array.data.ptr, 4) == [6] * 4


def test_scratch_can_be_a_cupy_array(gpu, work):
    array = work.array(6)
    with gpu.using(work.stream):
        array[...] = 9
    assert fetch(work, array.data.ptr, 6, "u1") == [9] * 6


def test_fields_are_checked(work):
    with pytest.raises(TypeError, match=r"add has no field \['cuont'\]"):
        work.launch(ADD, 1, 64, cuont=1)
    with pytest.raises(OverflowError, match="does not fit the field count"):
        work.launch(ADD, 1, 64, count=1 << 32)


def test_a_host_struct_of_the_wrong_size_does_not_compile(work):
    class Short(ctypes.Structure):
        _fields_ = [("values", ctypes.c_uint64)]

    kernel = InlineProgram("KERNEL(1) idle(const Probe probe) {}").kernel("idle", Short)
    with pytest.raises(DeviceError, match="the host struct differs"):
        work.launch(kernel, 1, 1)


def upload_blobs(work, blobs):
    sizes = np.array([len(blob) for blob in blobs])
    return work.upload(work.upload(np.frombuffer(b"".join(blobs), "u1")) + offsets_of(sizes)), work.upload(sizes)


def download_blobs(work, addresses, written, statuses):
    assert fetch(work, statuses, len(addresses), "i4") == [0] * len(addresses)
    sizes = fetch(work, written, len(addresses), "u8")
    return [bytes(fetch(work, address, size, "u1")) for address, size in zip(addresses, sizes, strict=True)]


CHUNKS = [bytes(4), bytes(range(256)) * 40, np.random.default_rng(0).bytes(3000)]
HOST_ENCODERS = {"Zstd": numcodecs.Zstd().encode, "LZ4": lambda data: numcodecs.LZ4().encode(data)[4:]}


@pytest.mark.parametrize("codec", HOST_ENCODERS)
def test_nvcomp_reads_what_numcodecs_writes(work, codec):
    encode, sizes = HOST_ENCODERS[codec], [len(chunk) for chunk in CHUNKS]
    targets = [work.allocate(size) for size in sizes]
    table, load = work.upload(np.array(targets)), (max(sizes), sum(sizes))
    sources = upload_blobs(work, list(map(encode, CHUNKS)))
    outcome = nvcomp.decompress(work, codec, 3, *sources, table, work.upload(np.array(sizes)), *load)
    assert download_blobs(work, targets, *outcome) == CHUNKS


def test_nvcomp_decodes_only_the_first_zstd_frame(work):
    target, frames = work.allocate(8), numcodecs.Zstd().encode(b"abcd") * 2
    tables = *upload_blobs(work, [frames]), work.upload(np.array([target])), work.upload(np.array([8]))
    assert download_blobs(work, [target], *nvcomp.decompress(work, "Zstd", 1, *tables, 8, 8)) == [b"abcd"]


@pytest.mark.parametrize("blobs", [[b""], [b"", b"a", *CHUNKS]])
def test_crc32c_at_any_address(work, blobs):
    found = nvcomp.crc32c(work, len(blobs), *upload_blobs(work, blobs), max(map(len, blobs)))
    assert fetch(work, found, len(blobs)) == list(map(google_crc32c.value, blobs))
