"""Device and pinned memory. Every allocation is a malloc of its own, of the exact size, filled with poison."""

import bisect
import ctypes
import weakref
from collections import defaultdict
from contextlib import contextmanager

import numpy as np

from tests.emulator.state import DEVICES, CUDARuntimeError, driver_call, machine
from tests.emulator.streams import Device, current_queue, get_device, queue_at

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
POISON = 0xA5
_ALIGNMENT = 512
# A pool keeps this many freed blocks, and none larger, to hand out again.
_KEPT_BLOCKS, _KEPT_BLOCK_BYTES = 256, 1 << 20

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]

_starts = []
_blocks = weakref.WeakValueDictionary()


class OutOfMemoryError(MemoryError):
    pass


class Block:
    """Lives while a pointer, a NumPy view or waiting work refers to it. Pinned memory has no `device`."""

    def __init__(self, size, device, queue=None):
        self.queue = queue  # of the stream that device memory was allocated on
        found = ctypes.c_void_p()
        if _libc.posix_memalign(ctypes.byref(found), _ALIGNMENT, size):
            raise MemoryError
        self.address, self.size, self.device = found.value, size, device
        self.in_use = self.settled = True
        self.poison()
        bisect.insort(_starts, self.address)
        _blocks[self.address] = self
        weakref.finalize(self, machine.dropped.append, lambda address=self.address: _forget(address)).atexit = False

    @property
    def __array_interface__(self):
        return {"data": (self.address, False), "shape": (self.size,), "typestr": "|u1", "version": 3}

    def poison(self):
        ctypes.memset(self.address, POISON, self.size)


def _forget(address):
    del _starts[bisect.bisect_left(_starts, address)]
    _libc.free(address)


def block_at(address):
    """The block that the address is in or just past, if any."""
    at = bisect.bisect_right(_starts, address)
    block = _blocks.get(_starts[at - 1]) if at else None
    return block if block and address <= block.address + block.size else None


def device_block(address, nbytes, device, what):
    """The block that holds this range, which must be allocated, and on the device."""
    block = block_at(address)
    if not block or block.device is None:
        machine.fault(f"{what}: {address:#x} is not device memory")
    if not block.in_use:
        machine.fault(f"{what}: {address:#x} has been freed")
    if block.device != device:
        machine.fault(f"{what}: memory of device {block.device} is used on device {device}")
    if address + nbytes > block.address + block.size:
        machine.fault(f"{what}: {nbytes} bytes at offset {address - block.address} overrun a block of {block.size}")
    return block


class Segment:
    """What one cudaMalloc gave a pool, which splits it for one stream. Only its size is emulated."""

    def __init__(self, size):
        self.size, self.used = size, 0


class _DevicePool:
    """As in CuPy, one that is dropped never frees its segments."""

    def __init__(self, device):
        self.device = device
        self.segments = defaultdict(list)  # by queue
        self.freed = []  # (queue, block), oldest first

    def total(self):
        return sum(segment.size for segments in self.segments.values() for segment in segments)

    def reserve(self, queue, size):
        fitting = [segment for segment in self.segments[queue] if segment.size - segment.used >= size]
        segment = min(fitting, key=lambda segment: segment.size - segment.used) if fitting else self._grow(queue, size)
        segment.used += size
        return segment

    def _grow(self, queue, size):
        if machine.device_bytes[self.device] + size > machine.memory_bytes:
            self.free_all_blocks()
        if machine.device_bytes[self.device] + size > machine.memory_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        machine.allocations += 1
        machine.device_bytes[self.device] += size
        machine.peak_device_bytes = max(machine.peak_device_bytes, machine.device_bytes[self.device])
        self.segments[queue].append(Segment(size))
        return self.segments[queue][-1]

    def block(self, queue, size):
        """A block that this stream freed, though its work may still be using it; or a new one."""
        for at in reversed(range(len(self.freed))):
            if self.freed[at][0] is queue and self.freed[at][1].size == size:
                block = self.freed.pop(at)[1]
                block.in_use = True
                if block.settled:
                    block.poison()
                return block
        return Block(size, self.device, queue)

    def take_back(self, queue, segment, size, block):
        segment.used -= size
        if block is None:
            return
        block.in_use, block.settled = False, queue.finished == queue.given
        if not block.settled:
            queue.add(lambda: _settle(block))
        if block.size <= _KEPT_BLOCK_BYTES:
            self.freed.append((queue, block))
            del self.freed[:-_KEPT_BLOCKS]

    def free_all_blocks(self):
        before = self.total()
        for segments in self.segments.values():
            segments[:] = [segment for segment in segments if segment.used]
        _cuda_free(self.device, before - self.total())
        self.freed.clear()


def _settle(block):
    """Stands for the last work of the earlier owner, which would overwrite what another stream has put there."""
    block.settled = True
    if block.in_use:
        block.poison()


def _cuda_free(device, nbytes):
    if nbytes:
        Device(device).synchronize()
        machine.device_bytes[device] -= nbytes


class PooledMemory:
    def __init__(self, pool, size):
        self._segment = self._block = None
        self._pool, self._queue, self.size, self.device_id = pool, current_queue(), size, pool.device
        self._rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
        if size:
            self._segment = pool.reserve(self._queue, self._rounded)

    @property
    def block(self):
        """Made at first use, so that reserving a gigabyte costs nothing."""
        if self._block is None and self.size:
            with machine:
                self._block = self._block or self._pool.block(self._queue, self.size)
        return self._block

    @property
    def ptr(self):
        return self.block.address if self.size else 0

    def __del__(self, dropped=machine.dropped):
        if self._segment:
            state = self._queue, self._segment, self._rounded, self._block
            dropped.append(lambda pool=self._pool: pool.take_back(*state))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self._offset, self.device_id = mem, offset, mem.device_id

    @property
    def ptr(self):
        return self.mem.ptr + self._offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self._offset + offset)


class MemoryPool:
    def __init__(self):
        self._pools = [_DevicePool(device) for device in range(DEVICES)]

    @driver_call
    def malloc(self, size):
        return MemoryPointer(PooledMemory(self._pools[get_device()], size), 0)

    @driver_call
    def free_all_blocks(self):
        self._pools[get_device()].free_all_blocks()

    @driver_call
    def total_bytes(self):
        return self._pools[get_device()].total()

    @driver_call
    def used_bytes(self):
        return sum(segment.used for segments in self._pools[get_device()].segments.values() for segment in segments)

    @driver_call
    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()


default_pool = MemoryPool()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id
        self.block = device_block(ptr, size, device_id, "UnownedMemory")


@contextmanager
def using_allocator(allocator):
    machine.thread.allocators.append(allocator)
    try:
        yield
    finally:
        machine.thread.allocators.pop()


def alloc(size):
    return (machine.thread.allocators or [default_pool.malloc])[-1](size)


class PinnedMemory:
    block = None

    @driver_call
    def __init__(self, size, flags=0):
        self.block = Block(size, None)
        self.size, self.ptr = size, self.block.address
        machine.allocations += 1
        machine.pinned_bytes += size
        machine.peak_pinned_bytes = max(machine.peak_pinned_bytes, machine.pinned_bytes)

    def __del__(self, dropped=machine.dropped, need_context=machine.need_context):
        if self.block:
            need_context()
            dropped.append(lambda block=self.block: _free_pinned(block))


def _free_pinned(block):
    """Poisoned before waiting copies run, because nothing promises that cudaFreeHost waits for them."""
    block.poison()
    block.in_use = False
    machine.pinned_bytes -= block.size


def pinned_memory_pointer(mem, offset):
    """A buffer that keeps `mem` alive. A Python class cannot be one before 3.12."""
    view = np.asarray(mem.block)[offset:].view(_PinnedBytes)
    view.mem, view.ptr = mem, mem.ptr + offset
    return memoryview(view)


class _PinnedBytes(np.ndarray):
    pass


@driver_call
def mem_get_info():
    machine.set_context(get_device() + 1)
    return max(0, machine.memory_bytes - machine.device_bytes[get_device()]), machine.memory_bytes


@driver_call
def memcpy_async(target, source, size, kind, stream):
    """Pinned memory is read or written when the stream gets there; pageable memory before this returns."""
    if kind not in (HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE):
        raise CUDARuntimeError(1)
    queue = queue_at(stream)
    ends = [(source, kind != HOST_TO_DEVICE), (target, kind != DEVICE_TO_HOST)]
    blocks = [_end_of_copy(address, size, on_device, queue.device) for address, on_device in ends]
    machine.copies += 1
    machine.bytes_to_device += size * (kind == HOST_TO_DEVICE)
    machine.bytes_to_host += size * (kind == DEVICE_TO_HOST)
    if blocks[0] is None:
        source = ctypes.string_at(source, size)
    queue.add(lambda alive=blocks: ctypes.memmove(target, source, size))
    if blocks[1] is None:
        queue.run()


def _end_of_copy(address, size, on_device, device):
    if on_device:
        return device_block(address, size, device, "copy")
    block = block_at(address)
    if block and address < block.address + block.size:
        if block.device is not None or not block.in_use or address + size > block.address + block.size:
            machine.fault(f"copy: {size} bytes at {address:#x} are not host memory")
        return block
    return None


@driver_call
def memset_async(address, value, size, stream):
    queue = queue_at(stream)
    block = device_block(address, size, queue.device, "memset")
    queue.add(lambda alive=block: ctypes.memset(address, value, size))
