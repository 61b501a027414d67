"""Runs a blocking read for a coroutine."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from zarr_gpu.cuda import startup
from zarr_gpu.cuda.arrays import as_array, consumer_stream, export, gpu_of, is_device_array
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.cuda.torch_memory import current_torch_stream, torch_allocator
from zarr_gpu.threads import PerProcess, cancellable

R = TypeVar("R")

# A loop may await thousands of reads at once, and they queue here. In the I/O pool they would take all the threads that
# they themselves wait for. This many keep a slow store's requests in flight.
_callers = PerProcess(lambda: ThreadPoolExecutor(32, "zarr_gpu-async"))


async def read_in_background(read: Callable[[Any], Any], device: str, out: Any, framework: str | None) -> Any:
    """Call `read` on another thread with a view of `out`, or None. It uses the device and streams of this thread."""
    if device != "cpu" and not startup.has_started():
        await _in_background(lambda: resolve(device))  # importing CuPy takes a second
    values = None if out is None else as_array(out)
    gpu = gpu_of(values) if is_device_array(values) else resolve(device)
    with consumer_stream(gpu, framework):
        stream = None if gpu is None else gpu.current_stream()
    torch_stream = current_torch_stream(gpu, framework)

    def read_on_stream() -> Any:
        if gpu is None or stream is None:
            return read(values)
        with gpu.using(stream), torch_allocator(gpu, torch_stream):
            result = read(values)
            gpu.synchronize()
        return result

    result = await _in_background(read_on_stream, finish_on_cancel=out is not None)
    if out is not None:
        return out
    with consumer_stream(gpu, framework):
        return export(result if framework is None else as_array(result), framework)


async def _in_background(function: Callable[[], R], finish_on_cancel: bool = False) -> R:
    """Await `function` on another thread.

    Cancelling stops it at its next step. With `finish_on_cancel`, it has stopped by the time the error is raised.
    """
    import asyncio  # 30 ms that most programs do not need

    stop = threading.Event()

    def run() -> R:
        with cancellable(stop):
            return function()

    future = _callers().submit(run)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        stop.set()
        if finish_on_cancel:
            await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
        raise
