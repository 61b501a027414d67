"""What the loader needs to know of xarray's and Lightning's insides. It imports neither."""

import inspect
import os
import sys
from typing import Any

# Lightning's fit loop calls `set_epoch` through one helper function.
_MOST_FRAMES = 5
_LIGHTNING_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")


def is_xarray_variable(array: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(array, xarray.DataArray | xarray.Variable)


def variable_contents(array: Any) -> tuple[Any, Any]:
    """Return the lazy view behind an xarray variable, and the `Unpacking` that decodes it or None.

    A variable that is in memory gives its values. So does any with one axis, such as a time or a label.
    """
    variable = getattr(array, "variable", array)
    wrapper, indexing = variable._data, sys.modules["xarray.core.indexing"]
    # These only cache or protect the values. Any other wrapper may change them.
    while isinstance(wrapper, indexing.MemoryCachedArray | indexing.CopyOnWriteArray) or _is_ours(
        wrapper, "Convertible"
    ):
        wrapper = wrapper.array
    is_indexed = isinstance(wrapper, indexing.LazilyIndexedArray | indexing.LazilyVectorizedIndexedArray)
    if is_indexed and _is_ours(values := wrapper.array, "LazyValues"):
        view, unpacking = values._view(wrapper.key), values._unpacking
        return view, None if unpacking is None or unpacking == type(unpacking)(view.dtype, view.dtype) else unpacking
    is_lazy = not isinstance(wrapper, indexing.IndexingAdapter) and isinstance(wrapper, indexing.ExplicitlyIndexed)
    if (is_lazy or variable.chunks is not None) and variable.ndim > 1:
        raise TypeError(
            f"the xarray variable {getattr(array, 'name', None) or variable.dims!r} is not a selection of a stored "
            'array of numbers; open its dataset with engine="zarr_gpu" and without chunks=, and give several files '
            "as a list, or else call load() on it"
        )
    return variable.to_numpy(), None


def _is_ours(wrapper: Any, name: str) -> bool:
    """Whether it is of this class of our xarray integration, which lies in a layer above the loader."""
    return type(wrapper).__module__.startswith("zarr_gpu.") and type(wrapper).__name__.lstrip("_") == name


def is_before_lightning_launch() -> bool:
    """Whether this is a copy of a script that Lightning started, and that has not reached the trainer yet.

    It has `WORLD_SIZE` but no `RANK`. The first process ran the same lines with neither, and they must agree.
    """
    return "LOCAL_RANK" in os.environ and any(name in sys.modules for name in _LIGHTNING_PACKAGES)


def lightning_batches_left() -> int | None:
    """If the caller is Lightning, and it is resuming an epoch, return how many of that epoch's batches are left.

    The number that it passes to `set_epoch` does not tell: after a stop at `max_steps` that is the next epoch's,
    though it goes on with the present one.
    """
    frame = inspect.currentframe()
    for _ in range(_MOST_FRAMES):
        if frame is None or (frame := frame.f_back) is None:
            break
        if frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
            return _batches_left(frame.f_locals.get("self"))
    return None


def _batches_left(loop: Any) -> int | None:
    try:
        progress, count = loop.epoch_loop.batch_progress.current, loop.trainer.num_training_batches
        # From a checkpoint that was saved within an epoch's last step, it starts the next epoch.
        if not loop.restarting or progress.completed < count <= progress.ready:
            return None
        return int(max(count - progress.ready, 0))
    except (AttributeError, OverflowError):  # another release of Lightning, or an epoch without a length
        return None
