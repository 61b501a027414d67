"""Devices, streams and events. A stream's work runs only when something waits for it."""

import itertools
import weakref
from collections import deque

from tests.emulator.state import DEVICES, driver_call, machine

LEGACY, PER_THREAD = 1, 2  # the default streams' pointers


def get_device():
    machine.check_started()
    return machine.thread.device


class Device:
    def __init__(self, device=None):
        self.id = get_device() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        earlier = get_device()
        if earlier != self.id:
            self.use()
        machine.thread.earlier_devices.append(earlier)
        return self

    def __exit__(self, *_):
        machine.use_device(machine.thread.earlier_devices.pop())

    def use(self):
        machine.use_device(self.id)
        return self

    @property
    def attributes(self):
        return {"MultiProcessorCount": machine.processors}

    @property
    def compute_capability(self):
        if self.id not in _asked_for_capability:
            _asked_for_capability.add(self.id)
            with self:
                pass
        return "75"

    @driver_call
    def synchronize(self):
        for queue in [queue for queue in _busy if queue.device == self.id]:
            queue.run()


class Queue:
    """The work of one stream."""

    def __init__(self, device, blocking=False):
        self.device, self.blocking = device, blocking
        self.given = self.finished = 0
        self._waiting = deque()

    def add(self, work):
        self._follow_default_stream()
        self._append(work)

    def position(self):
        """What an event recorded now stands for."""
        self._follow_default_stream()
        return self, self.given

    def run(self, until=None):
        until = self.position()[1] if until is None else until
        while self.finished < until:
            work = self._waiting.popleft()
            self.finished += 1
            if not self._waiting:
                del _busy[self]
            work()

    def _append(self, work):
        self._waiting.append(work)
        self.given += 1
        _busy[self] = None

    def _follow_default_stream(self):
        """The default stream and the streams that are not `non_blocking` wait for each other."""
        default = _default_queues[self.device]
        if self is default:
            others = [queue for queue in _busy if queue.blocking and queue.device == self.device]
        else:
            others = [default] if self.blocking and default in _busy else []
        for other in others:
            self._append(lambda other=other, until=other.given: other.run(until))


_asked_for_capability = set()  # CuPy remembers the answer
_busy = {}  # the queues with work waiting, in order
_default_queues = [Queue(device) for device in range(DEVICES)]
_queues = weakref.WeakValueDictionary()  # by stream pointer
_pointers = itertools.count(0x1000, 0x10)


def queue_at(pointer, device=None):
    """The queue of a stream pointer, which must belong to the current device unless `device` is "any"."""
    if pointer in (None, 0, LEGACY):
        return _default_queues[get_device()]
    if pointer == PER_THREAD:
        return machine.thread.own_queues.setdefault(get_device(), Queue(get_device(), blocking=True))
    if pointer not in _queues:
        machine.fault(f"{pointer:#x} is not a stream")
    queue = _queues[pointer]
    if device != "any" and queue.device != get_device():
        machine.fault(f"a stream of device {queue.device} is used while device {get_device()} is current")
    return queue


def current_queue():
    return queue_at(get_current_stream().ptr)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device, self._position = get_device(), None
        machine.need_context()

    def __del__(self, need_context=machine.need_context):
        need_context()

    @driver_call
    def record(self, stream=None):
        queue = queue_at((stream or get_current_stream()).ptr, "any")
        if queue.device != self._device:
            machine.fault(f"an event of device {self._device} is recorded on a stream of device {queue.device}")
        self._position = queue.position()

    @driver_call
    def synchronize(self):
        if self._position:
            self._position[0].run(self._position[1])

    @property
    def done(self):
        """Asking makes the work run, so that a polling loop ends; but the answer is from before."""
        done = not self._position or self._position[0].finished >= self._position[1]
        self.synchronize()
        return done


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = PER_THREAD if ptds else 0, -1
        if not (null or ptds):
            with machine:
                self.ptr, self.device_id = next(_pointers), get_device()
                self._queue = _queues[self.ptr] = Queue(self.device_id, blocking=not non_blocking)

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        stream.ptr, stream._owner = obj.__cuda_stream__()[1], obj
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        machine.thread.entered.append((get_device(), self.use()))
        return self

    def __exit__(self, *_):
        """As in CuPy, it goes back to the stream of the enclosing `with`, and so forgets a `use()`."""
        device, _ = machine.thread.entered.pop()
        outer = [stream for number, stream in machine.thread.entered if number == device]
        machine.thread.streams[device] = outer[-1] if outer else Stream.null

    def use(self):
        if self.device_id not in (-1, get_device()):
            raise RuntimeError(f"the stream's device ({self.device_id}) is not the current one ({get_device()})")
        machine.thread.streams[get_device()] = self
        return self

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    @driver_call
    def wait_event(self, event):
        if event._position:
            queue, until = event._position
            queue_at(self.ptr, "any").add(lambda: queue.run(until))

    @driver_call
    def launch_host_func(self, callback, arg):
        queue_at(self.ptr, "any").add(lambda: callback(arg))

    @driver_call
    def synchronize(self):
        queue_at(self.ptr, "any").run()

    @property
    @driver_call
    def done(self):
        queue = queue_at(self.ptr, "any")
        done = queue.finished == queue.given
        queue.run()
        return done


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


def get_current_stream(device_id=-1):
    return machine.thread.streams.get(get_device() if device_id == -1 else device_id, Stream.null)
