"""Epochs of batches, read ahead of the training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from zarr_gpu.cuda.arrays import import_framework
from zarr_gpu.cuda.handover import Loan
from zarr_gpu.engine.read.results import check_destination
from zarr_gpu.errors import ZarrError
from zarr_gpu.loader.arguments import Transform, at_least, checksum, explains_unknown_options
from zarr_gpu.loader.compat import lightning_batches_left
from zarr_gpu.loader.moving import take_rows
from zarr_gpu.loader.order import (
    REMAINDERS,
    Buffer,
    Buffering,
    Buffers,
    Permutation,
    Ranks,
    Share,
    epoch_seed,
    key_of,
    transform_seed,
)
from zarr_gpu.loader.pipeline import Pending, Pipeline, Stats
from zarr_gpu.loader.requests import Sampler, check_sampler, destination_of, requests_of
from zarr_gpu.loader.samplers import Rows
from zarr_gpu.tables import Table

# Rises whenever a seed would give another order, so that an older state is refused.
_ORDER_VERSION = 1
# The name under which a batch says which of its samples only even out the ranks.
_REPEATED = "repeated"


@dataclass
class _Progress:
    """How far one pass has come."""

    epoch: int = 0
    batches: int = 0  # that the consumer has taken; at the end, those of the rank that has the most
    share: Share | None = None  # in which they are counted, once there are any
    has_begun: bool = False  # so the next pass is another epoch
    is_restored: bool = False
    stats: Stats = field(default_factory=Stats)

    @property
    def is_at_end(self) -> bool:
        return self.share is not None and self.batches >= self.share.most_batches


class Loader:
    """Reads batches for a training loop, ahead of it, on other threads and a CUDA stream of its own.

    Each pass over the loader is an epoch, and yields dicts of arrays. Only `seed` and the epoch decide their order.

    Parameters
    ----------
    sampler : Sampler
        What a sample is: `Rows`, `Windows`, `Patches` or your own.
    batch_size : int, default 1
        The samples in a batch of each rank.
    shuffle : bool or "exact", default True
        "exact" permutes all the samples. For `Rows`, True mixes whole chunks in a buffer, which decodes far fewer. For
        other samplers it is exact.
    seed : int, default 0
        With the epoch, it decides the order, the random draws and the transform's seeds. All ranks need the same.
    drop_last : bool, default False
        Whether to leave out a short last batch.
    rank, world_size : int, optional
        This process's place among those that share the samples. By default they are looked up when a pass starts, in
        `torch.distributed` or else in the variables `RANK` and `WORLD_SIZE`.
    remainder : {"pad", "uneven", "drop"}, optional
        What to do if the samples do not divide evenly among the ranks. "pad" serves them all, and the ranks that are
        one short repeat a sample, for which `batch["repeated"]` is true. "uneven" serves each once, so some ranks may
        have a batch more. "drop" leaves the rest out. The default is "pad" with `shuffle=False`, unless `drop_last` is
        set, and otherwise "drop".
    prefetch : int, default 2
        The batches that are read ahead.
    transform : callable, optional
        A function of the batch, whose result the loop gets. It runs in one background thread, in order, on the
        loader's stream. If it takes a `seed`, it gets an integer that differs between batches, ranks and epochs, and is
        the same after resuming.
    framework : {"numpy", "cupy", "torch", "jax"}, optional
        The kind of array in a batch. By default it is what the arrays return.

    Raises
    ------
    TypeError
        If `sampler` is not a sampler, or `transform` cannot be called with a batch.
    ValueError
        If an option is not valid, or the samples make no batch.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> rows = zg.Rows({"x": zg.create_array(None, data=np.arange(5), chunks=2)})
    >>> [batch["x"].tolist() for batch in zg.Loader(rows, batch_size=2, shuffle=False)]
    [[0, 1], [2, 3], [4]]
    >>> (batch,) = zg.Loader(rows, batch_size=3, shuffle=False, rank=1, world_size=2)
    >>> batch["x"].tolist(), batch["repeated"].tolist()
    ([3, 4, 4], [False, False, True])
    """

    #: Lightning looks for this wherever it finds a `sampler`.
    batch_sampler = None

    @explains_unknown_options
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
        remainder: Literal["pad", "uneven", "drop"] | None = None,
        prefetch: int = 2,
        transform: Callable[..., Any] | None = None,
        framework: str | None = None,
    ) -> None:
        check_sampler(sampler)
        check_destination(None, framework)
        if framework in ("torch", "jax"):
            import_framework(framework)
        if shuffle not in (True, False, "exact"):
            raise ValueError(f'shuffle must be True, False or "exact", not {shuffle!r}')
        if remainder not in (None, *REMAINDERS):
            raise ValueError(f'remainder must be "pad", "uneven" or "drop", not {remainder!r}')
        self._sampler, self._transform, self._framework = sampler, Transform.of(transform), framework
        self._count, self._shuffled, self._seed = len(sampler), bool(shuffle), at_least(seed, 0, "seed")
        self._prefetch, self._batch_size = at_least(prefetch, 0, "prefetch"), at_least(batch_size, 1, "batch_size")
        self._remainder = remainder or ("drop" if shuffle or drop_last else "pad")
        self._always_flags_repeats, self._drop_last = remainder == "pad", bool(drop_last)
        self._given_ranks = Ranks.given(rank, world_size)
        self._share_among(self._given_ranks or Ranks(0, 1))  # to refuse too few samples now
        buffering = sampler.buffering(self._shuffled) if isinstance(sampler, Rows) and shuffle != "exact" else None
        self._buffering: Buffering | None = buffering and buffering.fitted(self._shuffled, self._batch_size)
        self._progress = _Progress()
        # The epoch that a trainer set last, and how far the trainer's numbers are ahead of ours.
        self._trainer_epoch: int | None = None
        self._trainer_lead = 0

    def __len__(self) -> int:
        """Return the number of this rank's batches in a whole epoch."""
        return self._share().batches

    @property
    def batch_size(self) -> int:
        """The samples in a full batch of each rank."""
        return self._batch_size

    @property
    def rank(self) -> int:
        """This process's number among those that share the samples."""
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        """The number of processes that share the samples."""
        return self._ranks().world_size

    @property
    def epoch(self) -> int:
        """The epoch that was begun last, or that was set or restored since."""
        return self._progress.epoch

    @property
    def stats(self) -> Stats:
        """Where the time of the latest pass went."""
        return self._progress.stats

    @property
    def sampler(self) -> "EpochSetter":
        """An object with `set_epoch`, where Lightning and loops that were written for a DataLoader look for it."""
        return EpochSetter(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A state that was just loaded for the same epoch keeps its place.

        Parameters
        ----------
        epoch : int
            Its number, from 0.
        """
        epoch, now = at_least(epoch, 0, "epoch"), self._progress
        keeps_place = epoch == now.epoch and not now.has_begun
        self._progress = _Progress(epoch, now.batches, now.share) if keeps_place else _Progress(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place, for a checkpoint. Batches that were only read ahead do not count.

        Returns
        -------
        dict
            Plain JSON, which is the same on every rank.
        """
        now = self._progress
        state = {"seed": self._seed, "epoch": now.epoch, "batches": now.batches}
        if self._trainer_epoch not in (None, now.epoch):  # a trainer goes through a short loader several times
            state["trainer_epoch"] = self._trainer_epoch or 0
        return {**state, "order": self._order(now.share or self._share())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start with the batch after the state's last.

        Parameters
        ----------
        state : dict
            What `state_dict` returned, on any rank.

        Raises
        ------
        ValueError
            If the state is damaged, or comes from a loader whose order differs.
        """
        if not isinstance(state, Mapping) or not isinstance(order := state.get("order"), Mapping):
            raise ValueError("this is not what a loader's state_dict() returns")
        # An epoch that names no remainder has dropped it, and is finished in that way.
        share = self._share_among(self._ranks(), None if "remainder" in order else "drop")
        for name, own in self._order(share).items():
            if (saved := order.get(name, "drop" if name == "remainder" else None)) != own:
                raise ValueError(f"the state has {name}={saved!r} and this loader {own!r}, so their orders differ")
        seed, epoch, batches = (at_least(state.get(name), 0, name) for name in ("seed", "epoch", "batches"))
        if batches > share.most_batches:
            raise ValueError(f"the state is after {batches} batches, and an epoch has {share.most_batches}")
        self._trainer_epoch = at_least(state["trainer_epoch"], 0, "trainer_epoch") if "trainer_epoch" in state else None
        self._seed, self._progress = seed, _Progress(epoch, batches, share if batches else None, is_restored=True)

    def __iter__(self) -> Iterator[Any]:
        # This is a generator, so nothing happens before the first batch is asked for. Trainers rely on that: they call
        # `iter` to check a loader, and before they set the epoch.
        progress, share = self._begin_pass()
        if progress.batches >= share.batches:
            progress.batches = share.most_batches
            return
        asked = time.perf_counter()
        epoch = _Epoch(self, progress, share)
        try:
            while progress.batches < share.batches:
                yield epoch.take(asked)
                asked = time.perf_counter()
                progress.stats.working_seconds += asked - epoch.taken
        finally:
            epoch.close()

    def _begin_pass(self) -> tuple[_Progress, Share]:
        now, share = self._progress, self._share()
        if now.has_begun or (now.is_restored and now.is_at_end):
            now = _Progress(now.epoch + 1)
        elif now.share is not None:
            if now.share.ranks.world_size != share.ranks.world_size:
                raise ValueError(
                    f"the state has world_size={now.share.ranks.world_size} and this loader now "
                    f"{share.ranks.world_size}, so their orders differ"
                )
            share = self._share_among(share.ranks, now.share.remainder)
        self._progress = _Progress(now.epoch, now.batches, share, has_begun=True)
        return self._progress, share

    def _follow_trainer(self, number: int) -> None:
        """Set the epoch that a trainer knows by this number."""
        now = self._progress
        if now.is_restored and now.batches and (left := lightning_batches_left()) is not None:
            assert now.share is not None
            self._trainer_epoch = now.epoch if self._trainer_epoch is None else self._trainer_epoch
            self._trainer_lead = number - self._trainer_epoch
            self._progress = _Progress(now.epoch, now.batches if left else now.share.most_batches, now.share)
            return
        if number < self._trainer_lead:  # another trainer has started afresh
            self._trainer_lead = 0
        self._trainer_epoch = number - self._trainer_lead
        self.set_epoch(self._trainer_epoch)

    def _ranks(self) -> Ranks:
        return self._given_ranks or Ranks.of_this_process()

    def _share(self) -> Share:
        return self._share_among(self._ranks())

    def _share_among(self, ranks: Ranks, remainder: str | None = None) -> Share:
        return Share.of(self._count, self._batch_size, ranks, self._drop_last, remainder or self._remainder)

    def _order(self, share: Share) -> dict[str, Any]:
        """Return what the order depends on besides the seed and the epoch."""
        buffering = self._buffering if self._shuffled else None
        is_own_remainder = share.remainder == self._share_among(share.ranks).remainder
        return {
            "version": _ORDER_VERSION,
            "samples": self._count,
            "batch_size": self._batch_size,
            "world_size": share.ranks.world_size,
            **({"remainder": share.remainder} if is_own_remainder else {}),
            "samples_per_rank": share.largest_size,
            "shuffle": self._shuffled and (buffering is not None or "exact"),
            "buffer_rows": buffering and buffering.rows,
            **self._checksums,
        }

    @cached_property
    def _checksums(self) -> dict[str, Any]:
        return {
            "chunks": checksum(self._buffering.blocks.runs) if self._buffering and self._shuffled else None,
            "fingerprint": self._sampler.fingerprint() if hasattr(self._sampler, "fingerprint") else None,
        }


class EpochSetter:
    """Stands where a DataLoader has its `DistributedSampler`, through which trainers set the epoch."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """Return the number of this rank's samples in an epoch."""
        return self._loader._share().size

    def set_epoch(self, epoch: int) -> None:
        self._loader._follow_trainer(at_least(epoch, 0, "epoch"))


class _Epoch:
    """The rest of one pass, from the batch that `progress` has come to."""

    def __init__(self, loader: Loader, progress: _Progress, share: Share) -> None:
        self._share, self._prefetch, self._progress, self._queued = share, loader._prefetch, progress, progress.batches
        self._seed = epoch_seed(loader._seed, progress.epoch)
        key = key_of(self._seed, "order") if loader._shuffled else None
        self._permutation = None if key is None else Permutation(key, loader._count)
        # The current GPU is a matter of the consumer's thread, so one sample is selected here to learn the device.
        requests = requests_of(loader._sampler, self._samples(progress.batches, slice(1)), self._seed)
        self._flags_repeats = loader._always_flags_repeats or loader._share_among(share.ranks).remainder == "pad"
        if self._flags_repeats and _REPEATED in requests:
            raise ValueError(f'remainder="pad" takes the name "{_REPEATED}"; rename that array, or pass "uneven"')
        destination = destination_of(requests.values(), loader._framework)
        self._pipeline, self._mixer = Pipeline(loader._sampler, self._seed, destination, loader._transform), None
        if loader._buffering is not None and share.own:
            self._mixer = _Mixer(self._pipeline, Buffers(loader._buffering, share, key), share.end)
            self._pipeline.on_close = self._mixer.release
        self.taken = 0.0  # when the last batch was

    def take(self, asked: float) -> Any:
        share, progress = self._share, self._progress
        self._pipeline.prepare()
        while self._queued < min(progress.batches + 1 + self._prefetch, share.batches):
            self._queue(self._queued)
            self._queued += 1
        values, stage_seconds = self._pipeline.take()
        if progress.batches + 1 < share.batches:
            progress.batches += 1
        else:
            self.close()  # Lightning counts the batches, and never asks for one past the last
            progress.batches = share.most_batches
        self.taken = time.perf_counter()
        progress.stats.count(self.taken - asked, stage_seconds)
        return values

    def close(self) -> None:
        self._pipeline.close()

    def _queue(self, batch: int) -> None:
        pipeline, share, mixer = self._pipeline, self._share, self._mixer
        reading = None if mixer is not None else pipeline.read(partial(self._samples, batch))

        def make() -> dict[str, Any]:
            if reading is not None:
                values = pipeline.destination.dense(pipeline.wait_for(reading))
            elif mixer is not None:
                values = mixer.batch(share.positions(batch))
            if self._flags_repeats:
                values[_REPEATED] = pipeline.destination.place(share.repeats(batch))
            return values

        seed = transform_seed(self._seed, batch * share.ranks.world_size + share.ranks.rank)
        pipeline.add(make, Loan() if reading is None else reading.loan, seed)

    def _samples(self, batch: int, part: slice = slice(None)) -> Table:
        positions = self._share.positions(batch)[part]
        return positions if self._permutation is None else self._permutation.at(positions)


class _Mixer:
    """Deals batches out of shuffling buffers, of which it holds two at most. It runs in the finishing thread."""

    def __init__(self, pipeline: Pipeline, buffers: Buffers, end: int) -> None:
        self._pipeline, self._buffers, self._end = pipeline, buffers, end
        self._values: dict[str, Any] | None = None
        self._buffer = Buffer(0, np.arange(0), np.arange(0))
        self._next: tuple[list[Buffer], Pending] | None = None

    def batch(self, positions: Table) -> dict[str, Any]:
        """Return the samples at these positions, which never fall from one call to the next."""
        batch: dict[str, Any] = {}
        place = 0
        while place < len(positions):
            if positions[place] >= self._buffer.end:
                self._advance(int(positions[place]))
                continue
            end = int(positions.searchsorted(self._buffer.end))
            self._deal(self._buffer.order[positions[place:end] - self._buffer.begin], batch, place, len(positions))
            place = end
        return batch

    def release(self) -> None:
        self._values = self._next = None

    def _deal(self, rows: Table, batch: dict[str, Any], place: int, size: int) -> None:
        held = self._values
        if held is None:
            samples, rows = self._buffer.samples[rows], np.arange(len(rows))
            held = self._pipeline.wait_for(self._pipeline.read(lambda: samples))
        for name, values in held.items():
            if name not in batch:
                batch[name] = self._pipeline.destination.empty_rows(values, size)
            take_rows(values, rows, batch[name][place : place + len(rows)])

    def _start(self, position: int) -> tuple[list[Buffer], Pending]:
        """Start to read a buffer. The list gets its order in the reading thread, since a large one takes a while."""
        found: list[Buffer] = []

        def samples() -> Table:
            found.append(self._buffers.holding(position))
            return found[0].samples

        return found, self._pipeline.read(samples)

    def _advance(self, position: int) -> None:
        (found, reading), self._values = self._next or self._start(position), None
        self._next = None
        # If the buffer cannot be read its batches are read one by one, so that the error comes with its own.
        with suppress(ZarrError):
            self._values = self._pipeline.wait_for(reading)
        self._buffer = found[0]
        if self._buffer.end < self._end:
            self._next = self._start(self._buffer.end)
