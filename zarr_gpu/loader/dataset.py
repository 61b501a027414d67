"""A sampler as a map-style dataset, for PyTorch's DataLoader and its like."""

import operator
import random
from collections.abc import Sequence
from typing import Any

from zarr_gpu.cuda.arrays import consumer_stream
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.loader.arguments import as_indices, at_least, listed
from zarr_gpu.loader.loader import check_sampler, epoch_seed
from zarr_gpu.loader.requests import Sampler, destination_of, read_requests, requests_of


class Samples(list[dict[str, Any]]):
    """Views of `batch`, one for each sample."""

    batch: dict[str, Any]


class Dataset:
    """Samples are dicts of NumPy arrays, read on the CPU, unless `framework` names another or is None.

    With a `seed`, a random sample is always the same. Without one, every call draws from Python's `random`,
    which a DataLoader seeds for each worker and epoch.
    """

    def __init__(self, sampler: Sampler, *, seed: int | None = None, framework: str | None = "numpy") -> None:
        check_sampler(sampler)
        check_destination(None, framework)
        self._sampler, self._framework = sampler, framework
        self._seed = None if seed is None else at_least(seed, 0, "seed")

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, sample: int) -> dict[str, Any]:
        number = operator.index(sample)
        return self.__getitems__([number + len(self) if -len(self) <= number < 0 else number])[0]

    def __getitems__(self, samples: Sequence[int]) -> Samples:
        """One read for all of them, so that each chunk is decoded once."""
        numbers = listed(as_indices(samples, len(self), "samples"))
        seed = random.getrandbits(64) if self._seed is None else epoch_seed(self._seed, 0)
        requests = requests_of(self._sampler, numbers, seed)
        destination = destination_of(requests.values(), self._framework)
        with consumer_stream(destination.gpu, self._framework):
            batch = destination.export(destination.dense(read_requests(requests, destination)))
        items = Samples({name: values[place] for name, values in batch.items()} for place in range(len(numbers)))
        items.batch = batch
        return items

    @staticmethod
    def collate(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A `collate_fn` that saves stacking the samples again."""
        if not isinstance(samples, Samples):
            raise TypeError("these samples were not read together, as under a ConcatDataset; leave collate_fn out")
        return samples.batch
