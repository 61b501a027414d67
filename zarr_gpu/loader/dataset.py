"""A sampler as a map-style dataset, for PyTorch's DataLoader and its like."""

import operator
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import consumer_stream, gpu_of, is_device_array
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.loader.arguments import Transform, as_indices, at_least, listed
from zarr_gpu.loader.order import epoch_seed, transform_seed
from zarr_gpu.loader.requests import Sampler, check_sampler, destination_of, read_requests, requests_of


class Samples(list[Any]):
    """The samples of one read, which are views of its arrays until something replaces them."""

    def __init__(self, batch: dict[str, Any], count: int) -> None:
        super().__init__({name: values[place] for name, values in batch.items()} for place in range(count))
        self._batch = batch
        self._views = [[(name, view, _layout(view)) for name, view in sample.items()] for sample in self]

    def __reduce__(self) -> tuple[Any, ...]:
        """Make copies plain lists, since a deep copy's samples are no views of its batch."""
        return list, (list(self),)

    def unchanged_batch(self) -> dict[str, Any] | None:
        """Return the arrays that were read, if stacking the samples would give the same."""
        is_unchanged = len(self) == len(self._views) and all(map(_has_only, self, self._views))
        return dict(self._batch) if is_unchanged else None


def _layout(view: Any) -> Any:
    """Return what a method such as `Tensor.t_` changes of a view, without changing the values in the batch."""
    if isinstance(view, np.ndarray):
        return view.shape, view.dtype
    return (view.shape, view.stride(), view.data_ptr()) if hasattr(view, "data_ptr") else getattr(view, "shape", None)


def _has_only(sample: Any, views: list[tuple[str, Any, Any]]) -> bool:
    return (
        type(sample) is dict
        and len(sample) == len(views)
        and all(sample.get(name) is view and _layout(view) == layout for name, view, layout in views)
    )


class _SharedRead:
    """Serves a batch to a subclass's `__getitem__`, which asks for one sample at a time, from one read."""

    def __init__(self, dataset: "Dataset", numbers: list[int]) -> None:
        self.dataset, self.numbers, self.place = dataset, numbers, 0
        self._samples: dict[int, Any] | None = None

    def take(self, number: int) -> Any:
        """Return None for another sample than the DataLoader's, since the subclass may number them in its own way."""
        count = len(self.dataset._sampler)
        if number != self.numbers[self.place] or not 0 <= number < count:
            return None
        if self._samples is None:
            places = [place for place in range(self.place, len(self.numbers)) if 0 <= self.numbers[place] < count]
            found = self.dataset._read_samples([self.numbers[place] for place in places])
            self._samples = dict(zip(places, found, strict=True))
        return self._samples.pop(self.place, None)


_shared_read = ContextVar[_SharedRead | None]("shared_read", default=None)


class Dataset:
    """A sampler as a map-style dataset, for code that needs PyTorch's `DataLoader`.

    The samples of a batch are read together, so each chunk is decoded once. That also holds for a subclass that
    overrides `__getitem__`. A sample is a dict of arrays.

    Parameters
    ----------
    sampler : Sampler
        What a sample is: `Rows`, `Windows`, `Patches` or your own.
    seed : int, optional
        With a seed, a random sample is always the same. Without one, each read draws from Python's `random`, which a
        DataLoader seeds for each worker and epoch.
    framework : {"numpy", "cupy", "torch", "jax"} or None, default "numpy"
        The kind of array in a sample. "numpy" reads on the CPU, and the others on the arrays' device. None gives what
        the arrays return.
    transform : callable, optional
        A function of one sample, whose result takes the sample's place. If it takes a `seed`, it gets an integer that
        differs between samples, and follows the dataset's `seed` or else Python's `random`.

    Raises
    ------
    TypeError
        If `sampler` is not a sampler, or `transform` cannot be called with a sample.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> rows = zg.Rows({"x": zg.create_array(None, data=np.arange(6).reshape(3, 2))})
    >>> dataset = zg.Dataset(rows, transform=lambda sample: {"x": sample["x"] * 10})
    >>> len(dataset), dataset[1]["x"].tolist()
    (3, [20, 30])
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        seed: int | None = None,
        framework: str | None = "numpy",
        transform: Callable[..., Any] | None = None,
    ) -> None:
        check_sampler(sampler)
        check_destination(None, framework)
        self._sampler, self._framework, self._sample_transform = sampler, framework, Transform.of(transform)
        self._seed = None if seed is None else at_least(seed, 0, "seed")

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, sample: int) -> Any:
        number, shared = operator.index(sample), _shared_read.get()
        if shared is not None and shared.dataset is self and (found := shared.take(number)) is not None:
            return found
        if -len(self._sampler) <= number < 0:
            number += len(self._sampler)
        # A subclass that overrides only `__getitems__` has its say here too.
        read = self.__getitems__ if type(self).__getitem__ is Dataset.__getitem__ else self._read_samples
        return read([number])[0]

    def __getitems__(self, samples: Sequence[int]) -> list[Any]:
        """Return several samples. A DataLoader calls this in place of `__getitem__`."""
        if not _overrides_getitem_last(type(self)):
            return self._read_samples(samples)
        shared, found = _SharedRead(self, [*map(operator.index, samples)]), []
        token = _shared_read.set(shared)
        try:
            for place, number in enumerate(shared.numbers):
                shared.place = place
                found.append(self[number])
        finally:
            _shared_read.reset(token)
        return found

    @staticmethod
    def collate(samples: Sequence[Any]) -> Any:
        """Stack samples into a batch, as a DataLoader's `collate_fn`.

        Samples that were read together and have not been replaced are in one array already, which is not copied.

        Parameters
        ----------
        samples : list
            Dicts of arrays, or what a transform has made of them: arrays and numbers, in dicts and tuples.

        Returns
        -------
        dict
            The batch. It has the structure of a sample, with a new first axis in each array.
        """
        batch = samples.unchanged_batch() if isinstance(samples, Samples) else None
        return _stacked(list(samples)) if batch is None else batch

    def _read_samples(self, samples: Sequence[int]) -> list[Any]:
        numbers = listed(as_indices(samples, len(self._sampler), "samples"))
        seed = random.getrandbits(64) if self._seed is None else epoch_seed(self._seed, 0)
        requests = requests_of(self._sampler, numbers, seed)
        destination = destination_of(requests.values(), self._framework)
        with consumer_stream(destination.gpu, self._framework):
            batch = destination.export(destination.dense(read_requests(requests, destination)))
        found = Samples(batch, len(numbers))
        if (transform := self._sample_transform) is None:
            return found
        # Without a seed of the dataset's, a sample that is drawn twice is transformed in two ways.
        keys = range(len(found)) if self._seed is None else numbers.tolist()
        return [transform(sample, transform_seed(seed, key)) for sample, key in zip(found, keys, strict=True)]


def _overrides_getitem_last(kind: type) -> bool:
    """Whether a class has a `__getitem__` that its `__getitems__` knows nothing of."""
    return "__getitems__" not in next(
        members for members in map(vars, kind.__mro__) if "__getitem__" in members or "__getitems__" in members
    )


def _stacked(items: list[Any]) -> Any:
    if not items:
        raise ValueError("a batch needs at least one sample")
    first = items[0]
    if isinstance(first, Mapping):
        if any(item.keys() != first.keys() for item in items):
            raise ValueError(f"the samples of a batch must all have the same names, and the first has {list(first)}")
        return {name: _stacked([item[name] for item in items]) for name in first}
    if isinstance(first, tuple | list):
        columns = [_stacked(list(column)) for column in zip(*items, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    if hasattr(first, "data_ptr"):
        return sys.modules["torch"].stack(items)
    if type(first).__module__.startswith("jax"):
        return sys.modules["jax"].numpy.stack(items)
    if is_device_array(first):
        with (gpu := gpu_of(first)).activate():
            return gpu.xp.stack(items)
    return np.stack(items)
