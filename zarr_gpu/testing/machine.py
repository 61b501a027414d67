"""The simulated machine as tests see it: its settings, its counters and its faults."""

import ctypes
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it imports CuPy
    from zarr_gpu.testing.runtime_library import Runtime


class _Field:
    """An attribute that lives in the runtime's `State`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, machine: "Machine | None", owner: type) -> int:
        found: Any = self if machine is None else getattr(machine._state, self._name)
        return found

    def __set__(self, machine: "Machine", value: int) -> None:
        setattr(machine._state, self._name, value)


class Machine:
    """Two simulated GPUs. `simulate_gpu` returns the process's only instance.

    Attributes
    ----------
    memory_bytes : int
        The memory of each device, 16 GiB at first. Lower it to test running out.
    shared_bytes : int
        The most shared memory that a block can be allowed. It is an H100's 227 KiB at first; a T4 has 64 KiB.
    switch_interval : int
        The mean number of loads and stores after which another thread of the block runs, 16 at first. With 0, threads
        switch only where they must wait.
    bytes_to_device, bytes_to_host, copies : int
        What was copied since `reset_counters`.
    allocations : int
        The calls of `cudaMalloc` and `cudaHostAlloc` since `reset_counters`.
    peak_device_bytes, peak_pinned_bytes : int
        The most memory that was held since `reset_counters`, on one device and on the host.
    pinned_bytes : int
        The pinned memory that is held now.
    """

    memory_bytes = _Field()
    shared_bytes = _Field()
    switch_interval = _Field()
    bytes_to_device = _Field()
    bytes_to_host = _Field()
    copies = _Field()
    allocations = _Field()
    peak_device_bytes = _Field()
    peak_pinned_bytes = _Field()
    pinned_bytes = _Field()

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._state = runtime, runtime.state

    @property
    def device_bytes(self) -> list[int]:
        """The memory that is held now on each device, including what pools keep."""
        return list(self._state.device_bytes)

    @property
    def contexts(self) -> set[int]:
        """The devices on which the process has made a context. Each takes hundreds of megabytes on a GPU."""
        return {device for device in range(len(self.device_bytes)) if self._state.context_bits >> device & 1}

    @property
    def launches(self) -> Counter[str]:
        """How often each kernel, and each function of a library such as nvCOMP, was queued since `reset_counters`."""
        count = ctypes.c_uint64()
        while name := self._runtime.library.sim_take_launches(ctypes.byref(count)):
            self._runtime.launches[name.decode()] += count.value
        return self._runtime.launches.copy()

    def reset_counters(self) -> None:
        """Set the counters to zero, and the peaks to what is held now."""
        self._runtime.launches -= self.launches
        self.bytes_to_device = self.bytes_to_host = self.copies = self.allocations = 0
        self.peak_device_bytes, self.peak_pinned_bytes = max(self.device_bytes), self.pinned_bytes

    def seed(self, seed: int) -> None:
        """Choose the order in which blocks and threads run from now on.

        Parameters
        ----------
        seed : int
            The same seed and the same launches give the same order.
        """
        self._state.random_state = seed

    def take_faults(self) -> list[str]:
        """Return the mistakes that were seen since the last call, and forget them.

        Each also raised an error, but a handler or a destructor may have swallowed that.

        Returns
        -------
        list of str
            A description of each, up to 64.
        """
        faults: list[str] = []
        while text := self._runtime.library.sim_fault_text(len(faults)):
            faults.append(text.decode(errors="replace"))
        self._runtime.library.sim_clear_faults()
        return faults
