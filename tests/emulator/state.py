"""The emulated machine: its settings, its counters, and the lock that every call takes."""

import ctypes
import functools
import os
import threading
from collections import Counter, deque

DEVICES = 2
SHARED_BYTES = 64 << 10  # a T4's, the least of the GPUs that we support
_ERRORS = {
    1: "cudaErrorInvalidValue: invalid argument",
    2: "cudaErrorMemoryAllocation: out of memory",
    3: "cudaErrorInitializationError: initialization error",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
}


class Fault(AssertionError):
    """Something that is undefined, or a crash, on a real GPU."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


class ThreadState(threading.local):
    def __init__(self):
        self.device = self.selected = 0  # the current one, and the runtime's choice for when no context is current
        self.has_context = False
        self.own_queues = {}  # the per-thread default stream of each device
        self.earlier_devices = []
        self.allocators = []
        self.streams = {}  # the current one of each device
        self.entered = []  # the device and stream of each open `with stream:`


class Machine:
    def __init__(self):
        self.memory_bytes = 16 << 30  # of each device
        self.processors = 2
        self.reverse = os.environ.get("ZARR_GPU_EMULATOR_REVERSE") == "1"
        self.sanitize = hasattr(ctypes.CDLL(None), "__asan_init")
        self.faults = []  # kept, so that one that the library swallows still fails the test
        self.device_bytes = [0] * DEVICES
        self.pinned_bytes = 0
        self.contexts = set()  # the devices that have one
        self.thread = ThreadState()
        self.lock = threading.RLock()
        # Destructors run at any moment, so they only leave their work here for the next call.
        self.dropped = deque()
        self._depth = 0
        self._started = self._forked_after_start = False
        self._clear_counters()
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self):
        self._started, self._forked_after_start = False, self._started or self._forked_after_start

    def reset_counters(self):
        self.settle()
        self._clear_counters()

    def _clear_counters(self):
        self.bytes_to_device = self.bytes_to_host = self.copies = 0
        self.allocations = 0  # calls of cudaMalloc and cudaHostAlloc
        self.launches = Counter()  # by the name of the kernel or nvCOMP function
        self.array_operations = 0  # which CuPy would run kernels of its own for
        self.peak_device_bytes, self.peak_pinned_bytes = max(self.device_bytes), self.pinned_bytes

    def settle(self):
        """Brings the counts of memory up to date."""
        if self._started:
            with self:
                pass

    def fault(self, message):
        self.faults.append(message)
        raise Fault(message)

    def __enter__(self):
        if self._forked_after_start:
            raise CUDARuntimeError(3)
        self._started = True
        self.lock.acquire()
        self._depth += 1
        try:
            while self._depth == 1 and self.dropped:
                self.dropped.popleft()()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self._depth -= 1
        self.lock.release()

    def check_started(self):
        """For calls that touch only the thread's own state, and so need not wait for a running kernel."""
        if not self._started:
            with self:
                pass

    def use_device(self, number):
        self.check_started()
        if not 0 <= number < DEVICES:
            raise CUDARuntimeError(101)
        self.thread.selected = number
        self.set_context(number + 1)
        self.contexts.add(number)

    def get_context(self):
        """A context is its device's number plus one."""
        return self.thread.device + 1 if self.thread.has_context else 0

    def set_context(self, context):
        self.thread.device, self.thread.has_context = context - 1 if context else self.thread.selected, bool(context)

    def need_context(self):
        """Most of the runtime's calls make one on the current device."""
        self.contexts.add(self.thread.device)


machine = Machine()


def driver_call(function, needs_context=True):
    """Starts CUDA, fails in a child forked after that, and runs one at a time."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with machine:
            if needs_context:
                machine.need_context()
            return function(*args, **kwargs)

    return call
