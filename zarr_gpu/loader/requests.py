"""What a sampler asks for under each name, and the one read that serves all of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from zarr_gpu.cuda.arrays import export, gpu_of, import_framework
from zarr_gpu.cuda.devices import Gpu, numbered, resolve
from zarr_gpu.engine.job import ReadJob
from zarr_gpu.engine.read.loop import read_jobs
from zarr_gpu.hierarchy.unfinished import check_finished_once
from zarr_gpu.loader.arguments import MAX_POSITION, on_host
from zarr_gpu.loader.cast import UNCHANGED, Cast, Conversion, unwrap
from zarr_gpu.loader.moving import SparseRows, take_rows
from zarr_gpu.loader.sources import Filling, Source
from zarr_gpu.tables import Shape, Table, Values
from zarr_gpu.threads import clocked
from zarr_gpu.views import Indexable


class Sampler(Protocol):
    """What a `Loader` needs of a sampler: it numbers its samples from 0, and says what to read for any of them.

    The loader chooses their order. `Rows`, `Windows` and `Patches` are samplers, and so is any object with these two
    methods. If it also has `fingerprint()`, a saved state is refused where the number that this returns differs.
    """

    def __len__(self) -> int:
        """Return the number of samples in an epoch."""

    def select(self, samples: Table, seed: int) -> Mapping[str, Any]:
        """Say what to read for one batch.

        The answer must depend on the arguments alone, because several threads ask, and may ask twice.

        Parameters
        ----------
        samples : numpy.ndarray of int64
            The numbers of the batch's samples.
        seed : int
            For random choices. It changes with the loader's seed and with the epoch.

        Returns
        -------
        dict
            For each name a lazy view, a list of views to stack, or values in memory. An xarray variable may stand for
            a view, and any of them may be in a `Cast`.
        """


def check_sampler(sampler: Any) -> None:
    if not (hasattr(sampler, "select") and hasattr(sampler, "__len__")):
        raise TypeError(
            'expected a sampler, such as Rows({"x": array}), Windows, Patches or an object with select and __len__, '
            f"not {type(sampler).__name__}"
        )
    if len(sampler) > MAX_POSITION:
        raise ValueError(f"a sampler has at most {MAX_POSITION} samples, not {len(sampler)}")


@dataclass(frozen=True)
class Destination:
    """Where batches go. Its GPU, if it has one, must be active."""

    gpu: Gpu | None
    framework: str | None = None
    on_host: Callable[[Shape, np.dtype[Any]], Values] = np.empty

    def empty(self, shape: Shape, dtype: np.dtype[Any], device: str) -> Any:
        if self.gpu is None or not self.gpu.holds(dtype) or (wanted := resolve(device)) is None:
            return self.on_host(shape, dtype)
        if wanted is not self.gpu:
            raise ValueError(f"the arrays of a batch must share one GPU, and are on {self.gpu} and {wanted}")
        return self.gpu.empty(shape, dtype)

    def empty_rows(self, like: Any, count: int) -> Any:
        """Allocate `count` dense rows, on the device of `like`."""
        values, shape = like.data if isinstance(like, SparseRows) else like, (count, *like.shape[1:])
        return (self.on_host if isinstance(values, np.ndarray) else gpu_of(values).empty)(shape, values.dtype)

    def dense(self, read: Mapping[str, Any]) -> dict[str, Any]:
        batch = dict(read)
        for name, values in read.items():
            if isinstance(values, SparseRows):
                batch[name], count = self.empty_rows(values, values.shape[0]), len(values.indptr) - 1
                take_rows(values, np.arange(count), batch[name].reshape(count, values.shape[-1]))
        return batch

    def place(self, values: Values) -> Any:
        if self.framework == "jax" and values.dtype == np.int64:  # labels and positions, which JAX holds in 32 bits
            narrow = values.astype(_dtype_in_jax(values))
            values = narrow if (narrow == values).all() else values
        return self.gpu.upload(values) if self.gpu is not None and self.gpu.holds(values.dtype) else values

    def export(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return the batch in the framework's arrays. Strings, dates and records stay NumPy arrays."""
        return {name: self._export(name, values) for name, values in batch.items()}

    def _export(self, name: str, values: Any) -> Any:
        if not Gpu.holds(values.dtype):
            return values
        if self.framework == "jax" and (narrow := _dtype_in_jax(values)) != values.dtype:
            remedy = f'use Cast(array, "{narrow}"), or set jax_enable_x64'
            raise ValueError(f"{name!r}: JAX would cut {values.dtype} to 32 bits; {remedy}")
        return export(values, self.framework)


def _dtype_in_jax(values: Any) -> np.dtype[Any]:
    return import_framework("jax").dtypes.canonicalize_dtype(values.dtype)


class Reading(NamedTuple):
    """A request whose array has been allocated."""

    jobs: Sequence[ReadJob]
    result: Callable[[], Any]  # once the jobs have run


class Request(NamedTuple):
    """One array of a batch, before it is known where that goes."""

    device: str | None  # None: wherever the others go
    start: Callable[[Destination], Reading]


def requests_of(sampler: Sampler, samples: Table, seed: int) -> dict[str, Request]:
    selected = sampler.select(samples, seed)
    if not isinstance(selected, Mapping):
        raise TypeError(f"{type(sampler).__name__}.select must return a dict, not {type(selected).__name__}")
    return {name: _as_request(wanted, name) for name, wanted in selected.items()}


def read_requests(requests: Mapping[str, Request], destination: Destination) -> dict[str, Any]:
    with clocked("plan"):
        readings = {name: request.start(destination) for name, request in requests.items()}
    read_jobs([job for reading in readings.values() for job in reading.jobs])
    return {name: reading.result() for name, reading in readings.items()}


def destination_of(requests: Iterable[Request], framework: str | None) -> Destination:
    """Choose the first GPU among the arrays' devices, as the calling thread sees them."""
    if framework == "numpy":
        return Destination(None, framework)
    gpu = next(filter(None, (resolve(request.device) for request in requests if request.device)), None)
    return Destination(numbered(None) if gpu is None and framework == "cupy" else gpu, framework)


def in_memory(values: Values, conversion: Conversion = UNCHANGED) -> Request:
    """Request values in memory. Without a conversion, `values` itself may become part of the batch."""

    def start(destination: Destination) -> Reading:
        as_given = conversion is UNCHANGED and values.dtype.isnative
        placed = destination.place(values if as_given else conversion.apply(values))
        return Reading((), lambda: placed)

    return Request(None, start)


def from_sources(like: Source, shape: Shape, fill: Callable[[Any], Filling]) -> Request:
    """Request an array of this shape, with the type and device of `like`. `fill(values)` says how to fill it."""

    def start(destination: Destination) -> Reading:
        values = destination.empty(shape, like.dtype, like.device)
        filling = fill(values) if values.size else Filling()

        def result() -> Any:
            for step in filling.steps:
                step()
            return values

        return Reading(filling.jobs, result)

    return Request(like.device, start)


def check_alike(kinds: Iterable[tuple[str, Shape, np.dtype[Any]]], name: str) -> None:
    """Raise unless the kinds agree. Each is a source's name, and the shape and type of its samples."""
    (first_name, *first), *others = kinds
    for other_name, *other in others:
        if other != first:
            raise ValueError(
                f"{name!r} has samples of shape {first[0]} and type {first[1]} in {first_name}, "
                f"but of shape {other[0]} and type {other[1]} in {other_name}"
            )


def _as_request(wanted: Any, name: str) -> Request:
    if isinstance(wanted, Request):
        return wanted
    array, conversion = unwrap(wanted)
    if isinstance(array, Indexable):
        source = _checked_source(array, conversion)
        return from_sources(source, source.shape, lambda values: _fill_each([source], [values]))
    if isinstance(array, list | tuple) and array and isinstance(unwrap(array[0])[0], Indexable):
        return _stacked([unwrap(wanted.around(item) if isinstance(wanted, Cast) else item) for item in array], name)
    values = np.array(on_host(array))
    conversion.check(values.shape, name)
    return in_memory(values, conversion)


def _stacked(items: list[tuple[Any, Conversion]], name: str) -> Request:
    if not all(isinstance(view, Indexable) for view, _ in items):
        raise TypeError(f"{name!r}: a list of views must hold only views, with a Cast around each or around the list")
    sources = [_checked_source(*item) for item in items]
    check_alike(((source.name, source.shape, source.dtype) for source in sources), name)

    def fill(values: Any) -> Filling:
        return _fill_each(sources, [values[place, ...] for place in range(len(sources))])

    return from_sources(sources[0], (len(sources), *sources[0].shape), fill)


def _fill_each(sources: list[Source], arrays: list[Any]) -> Filling:
    filling = Filling()
    for source, values in zip(sources, arrays, strict=True):
        source.fill_whole(values, filling)
    return filling


def _checked_source(view: Indexable, conversion: Conversion) -> Source:
    check_finished_once(view)
    source = Source(view, conversion)
    conversion.check(source.shape, source.name)
    return source
