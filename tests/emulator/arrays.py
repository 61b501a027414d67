"""A strict stand-in for `cupy.ndarray`: NumPy does the sums, but nothing mixes with NumPy's arrays.

An operation runs the current stream's earlier work, and leaves the storing of its own result waiting there.
"""

import copy
import math
import operator
import sys

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.emulator import memory
from tests.emulator.state import driver_call, machine
from tests.emulator.streams import Device, current_queue, get_current_stream, get_device, queue_at

_NO_CONVERSION = "Implicit conversion to a NumPy array is not allowed. Please use `.get()` to construct one explicitly."
_DLPACK_CUDA = 2


def _checked_dtype(dtype):
    dtype = np.dtype(dtype)
    if not dtype.isnative or not (dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16"):
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype = _checked_dtype(dtype)
        shape = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
        pointer = memptr or memory.alloc(math.prod(shape) * dtype.itemsize)
        self._memory, self.base = pointer.mem, None
        buffer = np.asarray(pointer.mem.block) if pointer.mem.size else np.empty(0, np.uint8)
        self._values = np.ndarray(shape, dtype, buffer, pointer.ptr - pointer.mem.ptr, strides, order)

    def _view(self, values):
        view = object.__new__(ndarray)
        view._memory, view._values, view.base = self._memory, values, self if self.base is None else self.base
        return view

    @property
    def data(self):
        offset = self._values.ctypes.data - self._memory.ptr if self._memory.size else 0
        return memory.MemoryPointer(self._memory, offset)

    @property
    def device(self):
        return Device(self._memory.device_id)

    @driver_call
    def get(self, stream=None, order="C", out=None):
        with self.device:
            queue_at((stream or get_current_stream()).ptr).run()
        machine.copies += 1
        machine.bytes_to_host += self.nbytes
        if out is None:
            return self._values.copy(order)
        out[...] = self._values
        return out

    @driver_call
    def set(self, arr, stream=None):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise ValueError(f"cannot set {self.dtype}{self.shape} to {arr.dtype}{arr.shape}")
        machine.copies += 1
        machine.bytes_to_device += self.nbytes
        with self.device:
            _store(self._values, arr.copy(), queue_at((stream or get_current_stream()).ptr))

    def __array__(self, *args, **kwargs):
        raise TypeError(_NO_CONVERSION)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if not all(isinstance(value, ndarray | np.ndarray) or np.isscalar(value) for value in inputs):
            return NotImplemented
        return compute(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        module = sys.modules.get(function.__module__.replace("numpy", "cupy", 1))
        if not hasattr(module, function.__name__) or not all(issubclass(t, ndarray | np.ndarray) for t in types):
            return NotImplemented
        return getattr(module, function.__name__)(*args, **kwargs)

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.device.id

    @driver_call
    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """The consumer waits for the current stream, not for the one that made the array."""
        if stream != -1:
            producer, until = current_queue().position()
            queue_at(stream, "any").add(lambda: producer.run(until))
        return Capsule(self)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if all(map(_is_basic, key)):
            return self._view(self._values[key if any(part is ... for part in key) else (*key, ...)])
        return compute(lambda values: values[_host_key(key)], self)

    @driver_call
    def __setitem__(self, key, value):
        key = _host_key(key if isinstance(key, tuple) else (key,))
        if isinstance(value, np.ndarray | list | tuple) and np.ndim(value):
            value = sys.modules["cupy"].asarray(value)
        target, source = _unwrap(self), _unwrap(value)
        rehearsal = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, [0] * self.ndim)
        machine.array_operations += 1
        for values, run in ((rehearsal, operator.call), (target, current_queue().add)):  # errors are raised now
            run(lambda values=values: _quietly(operator.setitem, values, key, source))

    def fill(self, value):
        self[...] = value

    def sort(self, axis=-1):
        self[...] = compute(np.sort, self, axis)

    def view(self, dtype=None):
        return self._view(self._values.view(self.dtype if dtype is None else _checked_dtype(dtype)))

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __reduce__(self):
        return sys.modules["cupy"].array, (self.get(),)

    def __repr__(self):
        return repr(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)


class Capsule:
    def __init__(self, array):
        self.array = array


def _is_basic(part):
    return part is None or part is ... or (isinstance(part, slice | int | np.integer) and not isinstance(part, bool))


def _host_key(key):
    if any(isinstance(part, ndarray) for part in key):
        current_queue().run()
    return tuple(copy.copy(_unwrap(part) if isinstance(part, ndarray) else part) for part in key)


def _quietly(function, *args, **kwargs):
    with np.errstate(all="ignore"):  # a GPU raises no warnings
        return function(*args, **kwargs)


def _store(target, values, queue):
    queue.add(lambda: _quietly(np.copyto, target, values, casting="unsafe"))


def _unwrap(value, arrays=None):
    if isinstance(value, ndarray):
        if value.size and value.device.id != get_device():
            raise ValueError(f"the array is on device {value.device.id}, and device {get_device()} is current")
        if arrays is not None:
            arrays.append(value)
        return value._values
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, arrays) for item in value)
    return value


def _owner(result, arrays):
    """The array that `result` is a view of, if any."""
    return next((array for array in arrays if np.may_share_memory(result, array._values)), None)


def _wrap(result, arrays):
    if isinstance(result, list | tuple):
        items = [_wrap(item, arrays) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    if (owner := _owner(result, arrays)) is not None:
        return owner if result is owner._values else owner._view(result)
    array = ndarray(result.shape, result.dtype, order="F" if result.flags.fnc else "C")
    _store(array._values, result, current_queue())
    return array


@driver_call
def compute(function, *args, out=None, **kwargs):
    """A NumPy function of stand-in arrays."""
    arrays = []
    args, kwargs = _unwrap(args, arrays), {name: _unwrap(value, arrays) for name, value in kwargs.items()}
    if arrays:
        current_queue().run()
    machine.array_operations += 1
    result = _quietly(function, *args, **kwargs)
    if out is None:
        return _wrap(result, arrays)
    (out,) = out if isinstance(out, tuple) else (out,)
    if isinstance(getattr(function, "__self__", function), np.ufunc) and not np.can_cast(
        result.dtype, out.dtype, kwargs.get("casting", "same_kind")
    ):
        raise TypeError(f"cannot cast {result.dtype} to {out.dtype}")
    _store(_unwrap(out), np.broadcast_to(result, out.shape), current_queue())
    return out


def rearrange(function, array, *args, **kwargs):
    """A function that gives a view where it can. A view needs no stream, and works on any current device."""
    if not isinstance(array, ndarray):
        raise TypeError(f"Unsupported type {type(array)}")
    result = _quietly(function, array._values, *args, **kwargs)
    if result is array._values:
        return array
    if (result.dtype == array.dtype and not result.size) or np.may_share_memory(result, array._values):
        return array._view(result)
    return compute(function, array, *args, **kwargs)


def _add_members():
    for name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags"):
        setattr(ndarray, name, property(operator.attrgetter(f"_values.{name}")))
    for name in ("T", "mT", "real", "imag"):
        setattr(ndarray, name, property(lambda self, name=name: rearrange(operator.attrgetter(name), self)))
    computed = "all any argmax argmin argsort clip conj copy cumprod cumsum dot flatten max mean min nonzero prod "
    computed += "repeat round searchsorted std sum take var"
    for names, run in (("astype ravel reshape squeeze swapaxes transpose", rearrange), (computed, compute)):
        for name in names.split():
            method = getattr(np.ndarray, name)
            setattr(ndarray, name, lambda *args, _run=run, _method=method, **kwargs: _run(_method, *args, **kwargs))
    for name in ("item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__complex__"):
        setattr(ndarray, name, lambda self, *args, name=name: getattr(self.get(), name)(*args))


_add_members()
