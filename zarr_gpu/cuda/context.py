"""One CUDA device: its context, its streams and its events."""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.startup import DRIVER

# Of the names of the threads that this library starts.
_THREAD_PREFIX = "zarr_gpu"
_CAPTURE_MODE_RELAXED = 2  # CUstreamCaptureMode
_UNCHANGED = nullcontext()


class OwnsHandles:
    """Refuses to be pickled or copied. CuPy copies a stream's or event's raw handle, and the copy then destroys it."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} owns CUDA handles, and cannot be pickled or copied")


class _Thread(threading.local):
    has_context = False  # which a launch needs: unlike the runtime's calls, it does not bind one

    def __init__(self) -> None:
        self.is_ours = self.needs_relaxing = threading.current_thread().name.startswith(_THREAD_PREFIX)

    def relax_capture_mode(self) -> None:
        """Let this thread call CUDA while another captures a graph. The thread must have a context.

        In the default mode, an allocation or a wait in any thread makes the capture fail. Ours use streams of their
        own, which no capture includes.
        """
        self.needs_relaxing = False
        ctypes.CDLL(DRIVER).cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


_thread = _Thread()


class Event(OwnsHandles):
    """A point in a stream. It may be dropped on any thread, so its event is used again rather than destroyed."""

    def __init__(self, event: Any, idle: list[Any]) -> None:
        self.event = event
        # Unlike `__del__`, this holds the event, so the collector cannot destroy it along with a cycle.
        weakref.finalize(self, idle.append, event).atexit = False

    def synchronize(self) -> None:
        self.event.synchronize()


class Device:
    """One CUDA device. "The current stream" is the calling thread's current CuPy stream on this device."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.xp, self.number = cupy, number
        self._idle_events: list[Any] = []
        self._device, self._current_number = cupy.cuda.Device(number), cupy.cuda.runtime.getDevice
        with self.activate():
            # This needs a context, so a device that cannot be used fails here.
            self.total_bytes: int = cupy.cuda.runtime.memGetInfo()[1]
            self.processors: int = self._device.attributes["MultiProcessorCount"]

    def __repr__(self) -> str:
        return f"cuda:{self.number}"

    def activate(self) -> AbstractContextManager[Any]:
        """Make this the thread's current device, and restore the earlier one afterwards.

        Most of CUDA's calls, an event's destructor included, otherwise make a context on the current device.
        """
        switch: AbstractContextManager[Any] = _UNCHANGED
        if self._current_number() == self.number:
            if not _thread.has_context:
                self._device.use()
            _thread.has_context = True
        elif self.xp.cuda.driver.ctxGetCurrent():
            switch = self._device
        elif _thread.is_ours:  # it has nothing to go back to
            self._device.use()
            _thread.has_context = True
        else:
            return self._visit()
        if _thread.needs_relaxing:
            _thread.relax_capture_mode()
        return switch

    @contextmanager
    def _visit(self) -> Iterator[None]:
        """Lend our context to a thread without one. Selecting its earlier device again would make a context there."""
        cuda, earlier = self.xp.cuda, self._current_number()
        try:
            cuda.driver.ctxSetCurrent(self._context)
            _thread.has_context = True
            yield
        finally:
            _thread.has_context = False
            cuda.driver.ctxSetCurrent(0)
            if self._current_number() != earlier:  # other code has selected a device meanwhile
                cuda.runtime.setDevice(earlier)

    @cached_property
    def _context(self) -> int:
        """The primary context. CuPy gives it only to a thread that selects the device."""
        with ThreadPoolExecutor(1) as other:
            other.submit(self._device.use).result()
            other.submit(lambda: self._device.compute_capability).result()  # the first to ask selects the device too
            return other.submit(self.xp.cuda.driver.ctxGetCurrent).result()

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        """Make the device and this stream current."""
        if self.activate() is _UNCHANGED and self.xp.cuda.get_current_stream() is stream:
            return _UNCHANGED
        return self._switch_to(stream)

    @contextmanager
    def _switch_to(self, stream: Any) -> Iterator[None]:
        """Switch streams and back. `with stream:` alone would undo the caller's `Stream.use()`."""
        with self.activate():
            earlier = self.xp.cuda.get_current_stream()
            try:
                with stream:
                    yield
            finally:
                earlier.use()

    def free_bytes(self) -> int:
        """Return the free memory, counting what CuPy's pool would give back."""
        with self.activate():
            return self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()

    @staticmethod
    def holds(dtype: DTypeLike) -> bool:
        return np.dtype(dtype).isnative and number_code(dtype) is not None

    def current_stream(self) -> Any:
        """Return the current stream, in a form that any thread may use.

        The legacy default stream stands in for a per-thread one, since each waits for the other.
        """
        cuda = self.xp.cuda
        stream = cuda.get_current_stream(self.number)
        return self.wrap_stream(cuda.runtime.streamLegacy) if stream.ptr == cuda.runtime.streamPerThread else stream

    def wrap_stream(self, pointer: int) -> Any:
        """Return another library's stream as CuPy's, which may take 0 for the per-thread default stream."""
        pointer = pointer or self.xp.cuda.runtime.streamLegacy
        return self.xp.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))

    def record_event(self) -> Event:
        """Record an event after all that the current stream has been given."""
        with self.activate():
            try:
                event = self._idle_events.pop()
            except IndexError:
                event = self.xp.cuda.Event(disable_timing=True)
            return Event(self.xp.cuda.get_current_stream().record(event), self._idle_events)

    def synchronize(self) -> None:
        """Wait for the current stream, for a consumer whose own stream is unknown."""
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()
