"""Runs a chain's device form on stored chunks."""

import numpy as np

from zarr_gpu import tables as statuses
from zarr_gpu.codecs.base import Form, Source
from zarr_gpu.codecs.chain import bind_chain
from zarr_gpu.cuda.workspace import DeviceBatch
from zarr_gpu.metadata.model import CodecSpec

MISSING, REJECTED = "absent", "rejected"


def chain_of(*codecs, dtype="u1"):
    """The chain of a v2 array with these numcodecs configurations, in encoding order."""
    specs = [CodecSpec(f"numcodecs.{codec['id']}", {k: v for k, v in codec.items() if k != "id"}) for codec in codecs]
    return bind_chain(specs, source_of(dtype, 2))


def scale_offset_chain(dtype, scale, offset, endian="little"):
    specs = [CodecSpec("scale_offset", {"scale": scale, "offset": offset}), CodecSpec("bytes", {"endian": endian})]
    return bind_chain(specs, source_of(dtype, 3, offset))


def source_of(dtype, version, fill=0):
    dtype = np.dtype(dtype)
    return Source(Form.array(dtype, (1680,)), np.array(fill, dtype.newbyteorder("=")), version)


def place(work, blobs):
    """Each blob at the end of its own allocation, at a varying alignment. MISSING and REJECTED rows point nowhere."""
    table = np.zeros((3, len(blobs)), np.int64)
    for row, blob in enumerate(blobs):
        if isinstance(blob, str):
            table[:, row] = 8, 1000, statuses.MISSING if blob == MISSING else statuses.REJECTED
        else:
            skew = row % 17
            table[:2, row] = work.upload(np.frombuffer(bytes(skew) + bytes(blob), np.uint8)) + skew, len(blob)
    return DeviceBatch(
        len(blobs), work.upload(table[0]), work.upload(table[1]), work.upload(table[2].astype("i4")), table[1]
    )


def fetch(work, rows):
    """The bytes of each row, or MISSING or REJECTED."""
    columns = [work.download(at, rows.count, "i8") for at in (rows.addresses, rows.sizes)]
    found = work.download(rows.statuses, rows.count, "i4")
    work.wait()
    results = [
        work.download(address, size, "u1") if status == statuses.VALID else (MISSING, REJECTED)[int(status > 1)]
        for address, size, status in zip(*columns, found, strict=True)
    ]
    work.wait()
    return [result if isinstance(result, str) else result.tobytes() for result in results]


def decode(work, chain, blobs, sizes, trusted=False, bounded=True):
    """What the device makes of each blob. If `bounded`, it may take no more memory than `scratch_bytes` says."""
    decoder, sizes = chain.device_decoder(trusted), np.array(sizes, np.int64)
    work.reset()
    rows = place(work, blobs)
    before = work.used[0]
    decoded = decoder.decode(work, rows, sizes)
    assert not bounded or work.used[0] - before <= decoder.scratch_bytes(sizes).sum()
    found = zip(fetch(work, decoded), sizes, strict=True)
    return [got if isinstance(got, str) or len(got) == size else REJECTED for got, size in found]  # as in the gather


def wrong_cases(work, chain, cases, trusted=False):
    """The names of the (name, stored, decoded) cases that the device gets wrong or rejects, all in one wave."""
    names, blobs, expected = zip(*cases, strict=True)
    found = decode(work, chain, blobs, [len(data) for data in expected], trusted)
    return [(name, got == REJECTED) for name, got, data in zip(names, found, expected, strict=True) if got != data]
