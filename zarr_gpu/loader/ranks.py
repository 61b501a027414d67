"""This process's place among those that share an epoch."""

import os
import sys

from zarr_gpu.loader.arguments import at_least


def rank_and_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """As given, or else from torch.distributed, or else from the variables that torchrun sets."""
    if rank is None and world_size is None:
        rank, world_size = _of_this_process()
    elif rank is None and world_size == 1:
        rank = 0
    elif rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither")
    rank, world_size = at_least(rank, 0, "rank"), at_least(world_size, 1, "world_size")
    if rank >= world_size:
        raise ValueError(f"rank must be below the world_size of {world_size}, not {rank}")
    return rank, world_size


def _of_this_process() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if size in (None, "", "1"):
        return 0, 1
    if not (rank and size and rank.isdecimal() and size.isdecimal()):
        raise ValueError(f"the variables RANK={rank!r} and WORLD_SIZE={size!r} must both be numbers")
    return int(rank), int(size)
