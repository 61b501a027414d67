"""Hands blocks to the workers of a dask.distributed client, a few at a time."""

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, stream_blocks

# Within a task, reading, computing and writing overlap; a task that is lost is done again whole.
_MOST_BLOCKS_PER_TASK = 8
# So that no worker idles while the oldest task is waited for.
_TASKS_PER_THREAD = 4


class _Parcel:
    """Opaque to dask, which would look through a list for futures. Each worker gets it once."""

    def __init__(self, jobs: Sequence[BlockJob], memory_bytes: int | None) -> None:
        self.jobs, self.memory_bytes = jobs, memory_bytes


def _deliver(parcel: _Parcel) -> _Parcel:
    """As a task's result it outlives a worker, which scattered data would not."""
    return parcel


def _run_task(parcel: _Parcel, blocks: list[tuple[Any, ...]]) -> None:
    stream_blocks(parcel.jobs, itertools.starmap(Block, blocks), parcel.memory_bytes)


def stream_on_cluster(
    client: Any,
    jobs: Sequence[BlockJob],
    blocks: Iterator[Block],
    count: int,
    memory_bytes: int | None,
    on_written: Callable[[Block], None],
) -> None:
    """As `stream_blocks`, for `count` blocks."""
    name = f"zarr_gpu_blocks-{uuid.uuid4().hex}"
    parcel = client.submit(_deliver, _Parcel(jobs, memory_bytes), key=f"{name}-job")
    tasks = deque[tuple[Any, list[Block]]]()

    def end_tasks(left: int) -> None:
        while tasks and (len(tasks) > left or tasks[0][0].done()):
            tasks[0][0].result()
            for block in tasks.popleft()[1]:
                on_written(block)

    try:
        while batch := list(itertools.islice(blocks, _task_size(count, window := _window(client)))):
            arguments = [tuple(block) for block in batch]
            tasks.append((client.submit(_run_task, parcel, arguments, key=f"{name}-{batch[0].number}"), batch))
            end_tasks(window)
        end_tasks(0)
    except Exception:
        for task, _ in tasks:  # a task that has started cannot be stopped, and must not write after we return
            with suppress(Exception):
                task.exception()
        raise
    except BaseException:
        client.cancel([task for task, _ in tasks])
        raise


def _window(client: Any) -> int:
    """Asked anew each time, as workers come and go."""
    return _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)


def _task_size(count: int, window: int) -> int:
    return min(max(count // window, 1), _MOST_BLOCKS_PER_TASK)
