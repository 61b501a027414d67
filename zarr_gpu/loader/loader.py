"""Epochs of batches, read ahead of the training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Never

import numpy as np

from zarr_gpu.cuda.arrays import import_framework
from zarr_gpu.cuda.handover import Loan
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.errors import ZarrError
from zarr_gpu.loader.arguments import MAX_POSITION, at_least, checksum, refuse_options
from zarr_gpu.loader.moving import take_rows
from zarr_gpu.loader.order import Buffering, Permutation, Pool, Pools, Share, key_of, rank_and_size
from zarr_gpu.loader.pipeline import Pending, Pipeline, Stats
from zarr_gpu.loader.requests import Sampler, destination_of, requests_of
from zarr_gpu.loader.samplers import Rows
from zarr_gpu.tables import Table


class Mixer:
    """Runs in the pipeline's finishing thread, and holds two buffers at most."""

    def __init__(self, pipeline: Pipeline, pools: Pools, begin: int, end: int) -> None:
        self._pipeline, self._pools, self._end = pipeline, pools, end
        self._values: dict[str, Any] | None = None
        self._pool = Pool(begin, np.arange(0), np.arange(0))
        self._next: tuple[list[Pool], Pending] | None = self._start(begin)

    def batch(self, begin: int, end: int) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        position = begin
        while position < end:
            if position >= self._pool.end:
                self._advance()
                continue
            rows = self._pool.order[position - self._pool.begin : end - self._pool.begin]
            self._deal(rows, batch, position - begin, end - begin)
            position += len(rows)
        return batch

    def release(self) -> None:
        self._values = self._next = None

    def _deal(self, rows: Table, batch: dict[str, Any], place: int, size: int) -> None:
        held = self._values
        if held is None:
            samples, rows = self._pool.samples[rows], np.arange(len(rows))
            held = self._pipeline.wait_for(self._pipeline.read(lambda: samples))
        for name, values in held.items():
            if name not in batch:
                batch[name] = self._pipeline.destination.empty_rows(values, size)
            take_rows(values, rows, batch[name][place : place + len(rows)])

    def _start(self, position: int) -> tuple[list[Pool], Pending]:
        """The list gets the pool in the reading thread, because ordering a large one takes a while."""
        found: list[Pool] = []

        def samples() -> Table:
            found.append(self._pools.holding(position))
            return found[0].samples

        return found, self._pipeline.read(samples)

    def _advance(self) -> None:
        assert self._next is not None
        (found, reading), self._values = self._next, None
        # If the buffer cannot be read its batches are read one by one, so that the error comes with its own.
        with suppress(ZarrError):
            self._values = self._pipeline.wait_for(reading)
        self._pool = found[0]
        self._next = self._start(self._pool.end) if self._pool.end < self._end else None


# Rises whenever a seed would give another order, so that an older state is refused.
_ORDER_VERSION = 1


@dataclass
class _Progress:
    epoch: int = 0
    batches: int = 0  # that the consumer has taken
    has_begun: bool = False  # so the next iteration is another epoch
    is_restored: bool = False
    stats: Stats = field(default_factory=Stats)


class Loader:
    """Each iteration is an epoch: dicts of arrays, in an order that only `seed` and the epoch decide.

    `shuffle` is False, "exact", or True, which for `Rows` mixes whole chunks in a buffer and is otherwise exact.
    Each of `world_size` ranks gets the same number of samples, so fewer than `world_size` sit out each epoch.
    `prefetch` batches are read ahead. `transform(batch)` runs in one background thread, in order, on the loader's
    stream. `framework` is "numpy", "cupy", "torch" or "jax"; by default batches are what the arrays return.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int = 1,
        *,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 2,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        framework: str | None = None,
        **unknown: Never,
    ) -> None:
        refuse_options(unknown, "Loader")
        check_sampler(sampler)
        check_destination(None, framework)
        if framework in ("torch", "jax"):
            import_framework(framework)
        if shuffle not in (True, False, "exact"):
            raise ValueError(f'shuffle must be True, False or "exact", not {shuffle!r}')
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function, not {type(transform).__name__}")
        self._sampler, self._transform, self._framework = sampler, transform, framework
        self._count, self._shuffled, self._seed = len(sampler), bool(shuffle), at_least(seed, 0, "seed")
        self._prefetch, batch_size = at_least(prefetch, 0, "prefetch"), at_least(batch_size, 1, "batch_size")
        self.rank, self.world_size = rank_and_size(rank, world_size)
        self._share = Share.of(self._count, batch_size, self.rank, self.world_size, drop_last)
        if self._count and not self._share.size:
            raise ValueError(
                f"{self._count} samples make no batch of {batch_size} for each of {self.world_size} rank(s)"
            )
        buffering = sampler.buffering(self._shuffled) if isinstance(sampler, Rows) and shuffle != "exact" else None
        self._buffering: Buffering | None = buffering and buffering.fitted(self._shuffled, batch_size)
        self._progress = _Progress()

    def __len__(self) -> int:
        """The batches of a whole epoch, which every rank has as many of."""
        return self._share.batches

    @property
    def batch_size(self) -> int:
        return self._share.batch_size

    @property
    def epoch(self) -> int:
        """The one that was begun last, or that was set or restored since."""
        return self._progress.epoch

    @property
    def stats(self) -> Stats:
        return self._progress.stats

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration this epoch. A state that was just loaded for it keeps its place."""
        epoch, now = at_least(epoch, 0, "epoch"), self._progress
        self._progress = _Progress(epoch, now.batches if epoch == now.epoch and not now.has_begun else 0)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, and the same on every rank. Batches that were only read ahead do not count."""
        return {"seed": self._seed, "epoch": self.epoch, "batches": self._progress.batches, "order": {**self._order}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration starts with the batch after the state's last."""
        if not isinstance(state, Mapping) or not isinstance(state.get("order"), Mapping):
            raise ValueError("this is not what a loader's state_dict() returns")
        for name, own in self._order.items():
            if (saved := state["order"].get(name)) != own:
                raise ValueError(f"the state has {name}={saved!r} and this loader {own!r}, so their orders differ")
        seed, epoch, batches = (at_least(state.get(name), 0, name) for name in ("seed", "epoch", "batches"))
        if batches > len(self):
            raise ValueError(f"the state is after {batches} batches, and an epoch has {len(self)}")
        self._seed, self._progress = seed, _Progress(epoch, batches, is_restored=True)

    @cached_property
    def _order(self) -> dict[str, Any]:
        """What the order depends on besides the seed and the epoch."""
        buffering = self._buffering if self._shuffled else None
        return {
            "version": _ORDER_VERSION,
            "samples": self._count,
            "batch_size": self.batch_size,
            "world_size": self.world_size,
            "samples_per_rank": self._share.size,
            "shuffle": self._shuffled and (buffering is not None or "exact"),
            "buffer_rows": buffering and buffering.rows,
            "chunks": buffering and checksum(buffering.blocks.runs),
            "fingerprint": self._sampler.fingerprint() if hasattr(self._sampler, "fingerprint") else None,
        }

    def __iter__(self) -> Iterator[Any]:
        now = self._progress
        is_over = now.has_begun or (now.is_restored and now.batches == len(self))
        progress = _Progress(now.epoch + 1) if is_over else _Progress(now.epoch, now.batches)
        self._progress, progress.has_begun = progress, True
        if progress.batches == len(self):
            return
        asked = time.perf_counter()
        epoch = _Epoch(self, progress)
        try:
            while progress.batches < len(self):
                yield epoch.take(asked)
                asked = time.perf_counter()
                progress.stats.working_seconds += asked - epoch.taken
        finally:
            epoch.close()


class _Epoch:
    """What is left of one, from the batch that `progress` has come to."""

    def __init__(self, loader: Loader, progress: _Progress) -> None:
        self._share, self._prefetch, self._progress = loader._share, loader._prefetch, progress
        seed, (begin, _) = epoch_seed(loader._seed, progress.epoch), self._share.span(progress.batches)
        key = key_of(seed, "order") if loader._shuffled else None
        self._permutation = None if key is None else Permutation(key, loader._count)
        # The current GPU is a matter of the consumer's thread, so one sample is selected here to learn the device.
        requests = requests_of(loader._sampler, self._samples(begin, begin + 1), seed)
        destination = destination_of(requests.values(), loader._framework)
        pools = None if loader._buffering is None else Pools(loader._buffering, self._share, key)
        self._pipeline = Pipeline(loader._sampler, seed, destination, loader._transform, self._prefetch + 1)
        end = self._share.first + self._share.size
        self._mixer = None if pools is None else Mixer(self._pipeline, pools, begin, end)
        self.taken = 0.0  # when the last batch was

    def take(self, asked: float) -> Any:
        pipeline, done = self._pipeline, self._progress.batches
        pipeline.prepare()
        for batch in range(done + len(pipeline.ahead), min(done + 1 + self._prefetch, self._share.batches)):
            if self._mixer is None:
                pipeline.add_read(partial(self._samples, *self._share.span(batch)))
            else:
                pipeline.add(partial(self._mixer.batch, *self._share.span(batch)), Loan())
        values, stage_seconds = pipeline.take()
        self._progress.batches, self.taken = done + 1, time.perf_counter()
        self._progress.stats.count(self.taken - asked, stage_seconds)
        return values

    def close(self) -> None:
        self._pipeline.close(self._drop_buffers)

    def _drop_buffers(self) -> None:
        if self._mixer is not None:
            self._mixer.release()

    def _samples(self, begin: int, end: int) -> Table:
        positions = np.arange(begin, end)
        return positions if self._permutation is None else self._permutation.at(positions)


def epoch_seed(seed: int, epoch: int) -> int:
    return key_of(seed, epoch)


def check_sampler(sampler: Any) -> None:
    if not (hasattr(sampler, "select") and hasattr(sampler, "__len__")):
        raise TypeError(
            'expected a sampler, such as Rows({"x": array}), Windows, Patches or an object with select and __len__, '
            f"not {type(sampler).__name__}"
        )
    if len(sampler) > MAX_POSITION:
        raise ValueError(f"a sampler has at most {MAX_POSITION} samples, not {len(sampler)}")
