"""A peer in the worker processes of a PyTorch DataLoader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from benchmarks.harness import Trial
from benchmarks.peers import Location, Peer, installed_peers
from zarr_gpu.threads import core_count

# A worker makes this share of a batch at a time, so that all are busy from the start and shared memory stays small.
PARTS = 8


@dataclass
class PeerBoxes:
    """A map-style dataset. With `together`, the boxes of a request are read at once, and else in turn."""

    peer: tuple[str, str]  # library and setting
    location: Location
    selections: Sequence[tuple[slice, ...]]
    together: bool

    @cached_property
    def _opened(self) -> tuple[Peer, Any]:
        peer = next(peer for peer in installed_peers() if (peer.library, peer.setting) == self.peer)
        return peer, peer.open(self.location)

    def __len__(self) -> int:
        return len(self.selections)

    def __getitems__(self, numbers: list[int]) -> np.ndarray:
        (peer, array), selections = self._opened, [self.selections[number] for number in numbers]
        boxes = np.empty((len(numbers), *(part.stop - part.start for part in selections[0])), array.dtype)
        step = len(numbers) if self.together else 1
        for first in range(0, len(numbers), step):
            peer.read(array, selections[first : first + step], boxes[first : first + step])
        return boxes


def dataloader_trials(
    peer: Peer,
    location: Location,
    selections: Sequence[tuple[slice, ...]],
    batch_size: int,
    device: str,
    excerpt: Callable[[Any], Any],
) -> list[Trial]:
    """Boxes travel in their stored type, and become float32 on `device`."""
    import torch

    def trial(together: bool) -> Trial | None:
        dataset = PeerBoxes((peer.library, peer.setting), location, selections, together)
        size = batch_size if together and batch_size < 2 * PARTS else max(1, batch_size // PARTS)
        setting = "threads" if together else ""
        return dataloader_trial(
            peer, setting, dataset, size, torch.from_numpy, device, lambda x: excerpt(x.float()).clone()
        )

    return [each for each in (trial(together=False), trial(together=True)) if each]


def dataloader_trial(
    peer: Peer,
    setting: str,
    dataset: Any,
    batch_size: int,
    collate: Callable[[Any], Any] | None,
    device: str,
    excerpt: Callable[[Any], Any],
) -> Trial | None:
    """One pass, by workers that were started beforehand. None if PyTorch cannot use `device`."""
    import torch

    if device != "cpu" and not torch.cuda.is_available():
        return None
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size,
        num_workers=core_count(),
        collate_fn=collate,
        pin_memory=device != "cpu",
        persistent_workers=True,
        multiprocessing_context="spawn",  # tensorstore, in this process, forbids a fork
    )
    started = []

    def moved(batch: Any) -> Any:
        if isinstance(batch, dict):
            return {name: moved(values) for name, values in batch.items()}
        return batch.to(device, non_blocking=True)

    def run() -> list[Any]:
        excerpts = [excerpt(moved(batch)) for batch in loader]
        if device != "cpu":
            torch.cuda.synchronize(device)
        return excerpts

    def prepare() -> None:
        if not started:
            started.append(run())

    return Trial(
        peer.library, ", ".join(filter(None, (peer.setting, f"{core_count()} workers", setting))), run, prepare
    )
