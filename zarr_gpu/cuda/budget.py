"""Lends workspaces under one memory budget per process and device, and keeps them between reads."""

import operator
import threading
from collections.abc import Iterable
from typing import Any, Self, TypeAlias, overload
from weakref import WeakValueDictionary

from numpy.typing import DTypeLike

from zarr_gpu.cuda.context import Device
from zarr_gpu.cuda.startup import forked_after_start
from zarr_gpu.cuda.workspace import Workspace, roomy
from zarr_gpu.limits import GiB, MiB, byte_count
from zarr_gpu.tables import Shape
from zarr_gpu.threads import blocking

Sizes: TypeAlias = tuple[int, int]  # device and pinned bytes

# Three waves of 128 MiB with zstd's scratch. A large GPU spares a share of its memory for larger waves.
_DEFAULT_BYTES, _SHARES_OF_DEVICE, _DEVICE_BYTES_PER_PINNED = 2 * GiB, 16, 4
# Below this, not even the tables of a wave would fit.
_SMALLEST_BUDGET = 1 * MiB

# What the user has set.
_limit: tuple[int | None, int | None] = (None, None)
# By device. They are kept in a forked child, where freeing the parent's memory would fail.
_lenders: dict[int, "_Lender"] = {}


def _budget(gpu: Device | None) -> Sizes:
    default = max(_DEFAULT_BYTES, 0 if gpu is None else min(gpu.total_bytes // _SHARES_OF_DEVICE, 3 * _DEFAULT_BYTES))
    return _limit[0] or default, _limit[1] or default // _DEVICE_BYTES_PER_PINNED


def _total(workspaces: Iterable[Workspace]) -> Sizes:
    held = [work.held for work in workspaces]
    return sum(device for device, _ in held), sum(pinned for _, pinned in held)


def _fits(sizes: Sizes, room: Sizes) -> bool:
    return sizes[0] <= room[0] and sizes[1] <= room[1]


class _Lender:
    """The workspaces of one device."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._idle: list[Workspace] = []
        self._lent: dict[Workspace, Sizes] = {}  # what each was asked for
        self._leases: WeakValueDictionary[Workspace, Lease] = WeakValueDictionary()
        self._contended = False
        self._changed = threading.Condition()

    def held(self) -> Sizes:
        with self._changed:
            return _total([*self._idle, *self._lent])

    def lend(self, need: Sizes, block: bool) -> "Lease | None":
        with self._changed:
            self.recover()
            while self._lent and not _fits(need, self._room()):
                self._contended = True
                if not block:
                    return None
                self._changed.wait(1)
                self.recover()
            work, room = self._choose(need), self._room()
            work.resize(*map(_size_for, need, work.held, room))
            taken = self._leases[work] = Lease(work)
            self._lent[work] = need
            self.trim()
            return taken

    def recover(self) -> None:
        """Take back the workspaces of leases lost to Ctrl-C. A CuPy pool that is just dropped keeps its memory."""
        with self._changed:
            for work in [work for work in self._lent if work not in self._leases]:
                Lease(work).release()

    def take_back(self, work: Workspace, reusable: bool) -> None:
        with self._changed:
            need = self._lent.pop(work)
            if reusable:
                if self._contended:  # one that is much too large for its waves must not keep the others out
                    work.resize(*map(_shrunk, need, work.held, _budget(self._gpu)))
                self._idle.append(work)
            self._contended = self._contended and bool(self._lent)
            self.trim()
            self._changed.notify_all()

    def trim(self, everything: bool = False) -> None:
        """Empty idle workspaces, the longest idle first, until the rest are within the budget."""
        with self._changed:
            for work in self._idle:
                if not everything and _fits(self.held(), _budget(self._gpu)):
                    return
                work.resize(0, 0)

    def _room(self) -> Sizes:
        (device, pinned), (most_device, most_pinned) = _total(self._lent), _budget(self._gpu)
        return most_device - device, most_pinned - pinned

    def _choose(self, need: Sizes) -> Workspace:
        """The smallest idle workspace that is large enough, or else the largest, or a new one."""
        if not self._idle:
            return Workspace(self._gpu)
        large_enough = [work for work in self._idle if _fits(need, work.held)]
        by_size = operator.attrgetter("held")
        work = min(large_enough, key=by_size) if large_enough else max(self._idle, key=by_size)
        self._idle.remove(work)
        return work


def _size_for(need: int, held: int, room: int) -> int:
    return held if need <= held <= room else max(need, min(roomy(need), room))


def _shrunk(need: int, held: int, limit: int) -> int:
    return roomy(need) if held > max(2 * roomy(need), limit // 3) else held


def _lender(gpu: Device) -> _Lender:
    return _lenders.get(gpu.number) or _lenders.setdefault(gpu.number, _Lender(gpu))


class Lease:
    """The use of a workspace, until it is released or its context ends."""

    def __init__(self, work: Workspace) -> None:
        self.work = work
        self._released = False

    def release(self) -> None:
        """Wait for the workspace's stream and give it back. A second call does nothing."""
        if self._released or forked_after_start():
            return
        self._released, reusable = True, False
        try:
            self.work.reset()
            reusable = True
        except KeyboardInterrupt:
            self.work.reset()  # the caller is about to drop the arrays that this stream writes to
            reusable = True
            raise
        finally:
            _lender(self.work.gpu).take_back(self.work, reusable)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


@overload
def lease(gpu: Device, device_bytes: int, pinned_bytes: int) -> Lease: ...
@overload
def lease(gpu: Device, device_bytes: int, pinned_bytes: int, *, block: bool) -> Lease | None: ...
def lease(gpu: Device, device_bytes: int, pinned_bytes: int, *, block: bool = True) -> Lease | None:
    """Lease a workspace with this much memory, once the budget has room; one larger than the budget runs alone.

    Raises MemoryError if the device is short. With `block=False`, gives None in both cases: a caller that holds
    a lease must not wait for another.
    """
    need = int(device_bytes), int(pinned_bytes)
    if (taken := _lender(gpu).lend(need, block=False)) is None and block:
        with blocking():
            taken = _lender(gpu).lend(need, block=True)
    if taken is None:
        return None
    try:
        _claim(taken.work, need)
    except BaseException as error:
        taken.work.resize(0, 0)
        taken.release()
        if block or not isinstance(error, MemoryError):
            raise
        return None
    return taken


def _claim(work: Workspace, need: Sizes) -> None:
    try:
        work.claim()
    except MemoryError:
        free_idle(work.gpu)
        with work.gpu.activate():
            work.gpu.xp.get_default_memory_pool().free_all_blocks()
        work.resize(need[0], work.held[1])
        work.claim()


def limits(gpu: Device | None, wanted_bytes: int | None = None) -> Sizes:
    """The device and pinned bytes that all leases together should plan for: the budget, or less if less is free.

    None stands for a GPU with room to spare. If the workspaces hold `wanted_bytes` already, the driver is not asked.
    """
    device_bytes, pinned_bytes = _budget(gpu)
    if gpu is not None and ((held := _lender(gpu).held()[0]) < (wanted_bytes or device_bytes)):
        device_bytes = min(device_bytes, held + gpu.free_bytes() * 3 // 4)
    return _without_headroom(device_bytes), _without_headroom(pinned_bytes)


def pinned_limit() -> int:
    """The pinned bytes that leases should plan for, on any GPU."""
    return limits(None)[1]


def _without_headroom(nbytes: int) -> int:
    return nbytes * 7 // 8


def empty(gpu: Device, shape: Shape | int, dtype: DTypeLike) -> Any:
    """A CuPy array, for which idle workspaces give up their memory if need be."""
    with gpu.activate():
        try:
            return gpu.xp.empty(shape, dtype)
        except MemoryError:
            free_idle(gpu)
            return gpu.xp.empty(shape, dtype)


def free_idle(gpu: Device) -> None:
    """Free the memory of the workspaces that are not leased."""
    _lender(gpu).trim(everything=True)


def set_memory_budget(*, device_bytes: int | None = None, pinned_bytes: int | None = None) -> None:
    """Set the most scratch memory that this process uses for each GPU.

    Reads and writes work in waves that fit this budget, and the host takes a chunk that does not fit. So a smaller
    budget only costs speed. Results and caches do not count. Idle memory beyond the new budget is freed at once.

    Parameters
    ----------
    device_bytes : int, optional
        The scratch memory on each GPU, at least 1 MiB. At first it is a sixteenth of the GPU's memory, within 2 to
        6 GiB. If it is left out, it stays as it is.
    pinned_bytes : int, optional
        The pinned host memory for each GPU, at least 1 MiB. At first it is a quarter of the default of `device_bytes`.
        If it is left out, it stays as it is.

    Raises
    ------
    TypeError
        If a size is not a whole number.
    ValueError
        If a size is less than 1 MiB.

    Examples
    --------
    Leave more of a large GPU to a model:

    >>> import zarr_gpu
    >>> zarr_gpu.set_memory_budget(device_bytes=2 * 1024**3)
    """
    global _limit
    _limit = (
        _limit[0] if device_bytes is None else byte_count(device_bytes, _SMALLEST_BUDGET, "device_bytes"),
        _limit[1] if pinned_bytes is None else byte_count(pinned_bytes, _SMALLEST_BUDGET, "pinned_bytes"),
    )
    for lender in _usable_lenders():
        lender.trim()


def release_memory() -> None:
    """Give back the device and pinned scratch memory that no read or write is using now."""
    for lender in _usable_lenders():
        lender.recover()
        lender.trim(everything=True)


def _usable_lenders() -> list[_Lender]:
    return [] if forked_after_start() else list(_lenders.values())
