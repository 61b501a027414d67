"""Makes the array that a read fills, or checks the caller's, and the job that fills it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda.arrays import FRAMEWORKS, address_of, as_array, gpu_of, on_device_of
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.job import Field, Padding, ReadJob, Target, check_cast, field_dtype
from zarr_gpu.engine.read.loop import read_jobs
from zarr_gpu.metadata.dtypes import numpy_dtype
from zarr_gpu.plan.boxes import Boxes, folding_mode, plan_boxes, plan_padding
from zarr_gpu.plan.planner import ChunkPlan, plan_selection, split_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape


@dataclass(frozen=True, eq=False)
class PendingRead:
    """Run `job`, alone or among others, and then take `result()`."""

    job: ReadJob
    values: Any  # NumPy or CuPy, of the result's shape
    out: Any = None  # as the caller gave it
    later_jobs: Iterable[ReadJob] = ()  # for a selection of very many chunks, whose parts are planned one by one

    def run(self) -> Any:
        read_jobs([self.job])
        return self.result()

    def result(self) -> Any:
        for job in self.later_jobs:
            read_jobs([job])
        if self.out is None:
            return self.values
        filled = self.job.target.values
        if filled.size and _address(filled) != _address(self.values):  # its strides did not allow the plan's shape
            with on_device_of(filled):
                self.values[...] = filled.reshape(self.values.shape)
        if self.out is not self.values and not isinstance(self.values, np.ndarray):
            gpu_of(self.values).synchronize()  # its owner's stream is unknown
        return self.out


def prepare_selection(
    context: ArrayContext,
    selection: Selection,
    field: Field = None,
    out: Any = None,
    dtype: DTypeLike | None = None,
    to_host: bool = False,
) -> PendingRead:
    """Prepare the read of a selection, into `out` or a new array. With `to_host` that is NumPy's on any device."""
    # The result comes first: one that is too large for memory fails at once, and its plan would be large too.
    values = _result_array(context, selection.shape, field, out, dtype, to_host)
    if (parts := split_selection(selection, context.layout.grids)) is None:
        return PendingRead(_job(context, selection, field, values), values, out)
    jobs = (_job(context, part, field, values[box]) for box, part in parts)
    return PendingRead(next(jobs), values, out, jobs)


def _job(context: ArrayContext, selection: Selection, field: Field, values: Any) -> ReadJob:
    plan = plan_selection(selection, context.layout.grid)
    return ReadJob(context, plan, _target(values, len(selection.shape), plan), field)


def prepare_boxes(
    context: ArrayContext,
    boxes: Boxes,
    field: Field = None,
    out: Any = None,
    dtype: DTypeLike | None = None,
    pad: Any = None,
) -> PendingRead:
    """Prepare the read of a batch of boxes. `pad` is the value outside the array, or "reflect" or "edge"."""
    values = _result_array(context, boxes.result_shape, field, out, dtype)
    mode = folding_mode(pad, values.dtype)
    plan = plan_boxes(boxes if mode is None else boxes.folded(mode), context.layout.grid)
    padding = None if pad is None or mode else Padding(plan_padding(boxes, plan), pad_value(pad, values.dtype))
    target = _target(values, len(boxes.result_shape), plan)
    return PendingRead(ReadJob(context, plan, target, field, padding), values, out)


def gpu_for(context: ArrayContext, dtype: np.dtype[Any]) -> Gpu | None:
    """Return the GPU that the array's results of this type go to, or None for the host."""
    gpu = resolve(context.options.device)
    return gpu if gpu is not None and gpu.holds(dtype) else None


def check_destination(out: Any, framework: str | None) -> None:
    """Raise unless `out` and `framework` are valid, and at most one of them is given."""
    if framework not in (None, *FRAMEWORKS):
        raise ValueError(f"framework must be one of {', '.join(map(repr, FRAMEWORKS))}, not {framework!r}")
    if out is None:
        return
    if framework is not None:
        raise ValueError("out and framework cannot be combined: the result is out itself")
    if not (hasattr(out, "__dlpack__") or hasattr(out, "__cuda_array_interface__")):
        raise TypeError(f"out must be a NumPy, CuPy or DLPack array, not {type(out).__name__}")


def _result_array(
    context: ArrayContext, shape: Shape, field: Field, out: Any, dtype: DTypeLike | None, to_host: bool = False
) -> Any:
    source = field_dtype(context.metadata.dtype, field)
    shape += source.shape
    if out is None:
        wanted = source.base if dtype is None else numpy_dtype(dtype)
        wanted = wanted if wanted.isnative else wanted.newbyteorder("=")
        check_cast(source.base, wanted)
        gpu = None if to_host else gpu_for(context, wanted)
        return np.empty(shape, wanted) if gpu is None else gpu.empty(shape, wanted)
    values = _writable_view(out)
    if values.shape != shape:
        raise ValueError(f"{context.name}: out has shape {values.shape}, and the selection has {shape}")
    if dtype is not None and numpy_dtype(dtype) != values.dtype:
        raise ValueError(f"{context.name}: out has type {values.dtype}, and dtype is {numpy_dtype(dtype)}")
    check_cast(source.base, values.dtype)
    return values


def _writable_view(out: Any) -> Any:
    check_destination(out, None)
    values = as_array(out)
    repeats = any(size > 1 and not stride for size, stride in zip(values.shape, values.strides, strict=True))
    if (repeats and values.size) or (isinstance(values, np.ndarray) and not values.flags.writeable):
        raise ValueError("out is read-only, or repeats its items by broadcasting")
    return values


def _target(values: Any, rank: int, plan: ChunkPlan) -> Target:
    """View the result in the plan's shape. Axes past `rank` are those of a record's field."""
    plain = np.asarray(values) if isinstance(values, np.ndarray) else values  # a subclass may reshape in its own way
    with on_device_of(plain):
        return Target(plain.reshape(plan.shape + values.shape[rank:]))


def pad_value(pad: Any, dtype: np.dtype[Any]) -> Any:
    """Return `pad` as a 0-d array of `dtype`, or raise `ValueError` if that type cannot hold it."""
    # NumPy checks Python's numbers against the type's range, and lets its own wrap around.
    is_numpy_number = isinstance(pad, np.ndarray | np.generic) and pad.dtype.kind in "iufc"
    try:
        if isinstance(pad, str) and dtype.kind == "b":  # NumPy would take any word for True
            raise ValueError
        value = np.array(pad.item() if is_numpy_number else pad, dtype).reshape(())
    except (ValueError, OverflowError, TypeError) as error:
        cause = 'the modes are "reflect" and "edge"' if isinstance(pad, str) else error
        raise ValueError(f"pad={pad!r} is not a value of {dtype}: {cause}") from None
    return value


def _address(values: Any) -> int:
    return values.ctypes.data if isinstance(values, np.ndarray) else address_of(values)
