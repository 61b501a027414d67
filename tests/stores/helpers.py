"""Short ways to use a store's batched interface, and to run code in other processes."""

import multiprocessing
import traceback
import warnings

import numpy as np

from zarr_gpu.stores.base import WHOLE, ByteRanges
from zarr_gpu.tables import VALID

LIMIT = 1 << 26


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def put(store, objects, durable=False):
    with store.writing(durable) as writer:
        for key, data in objects.items():
            writer.replace(key, None if data is None else [data])


def requests_for(rows, versions=None, limit_bytes=None):
    """`rows` are (key, start, size), those of a key together."""
    keys = list(dict.fromkeys(key for key, _, _ in rows))
    numbers = {key: number for number, key in enumerate(keys)}
    table = np.array([(numbers[key], start, size) for key, start, size in rows], np.int64).reshape(-1, 3)
    return ByteRanges(keys, *table.T.copy(), None if versions is None else np.array(versions, np.int64), limit_bytes)


def fetch(reader, rows, room=1 << 20, threads=1, **options):
    """Each row's bytes, or its status if it was not found; and the answers."""
    memory = np.full(room + 16, 0xA5, np.uint8)
    answers = reader.fetch(requests_for(rows, **options), memory[8:-8], threads)
    assert bytes(memory[:8]) == bytes(memory[-8:]) == b"\xa5" * 8
    table = zip(answers.status.tolist(), answers.offset.tolist(), answers.size.tolist(), strict=True)
    return [
        memory[8 + at : 8 + at + size].tobytes() if status == VALID else status for status, at, size in table
    ], answers


def whole(key):
    return key, 0, WHOLE


def expected(objects, rows):
    return [objects[key][start:][: None if size == WHOLE else size] for key, start, size in rows]


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads is the point
        process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def increment(store, key, times):
    for _ in range(times):
        with store.writing(False) as writer:
            writer.update(key, lambda old: [b"%d" % (int(bytes(old or b"0")) + 1)], LIMIT)


def everything_said(error):
    """All the text that a traceback or a crash reporter could show."""
    chain = []
    while error is not None:
        chain += [*traceback.format_exception_only(error), repr(error)]
        error = error.__cause__ or error.__context__
    return "".join(chain)
