"""Filters on elements, equal bit for bit to their host forms. NumPy itself says which type each works in.

A chunk for which NumPy's result depends on the processor, such as a float cast to an integer that cannot hold it,
is refused, so the host decides.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.codecs.base import ElementCodec
from zarr_gpu.codecs.device.steps import (
    ALLOCATION_BYTES,
    PART_BYTES,
    PART_THREADS,
    STEP_BYTES,
    StageDecoder,
    Step,
    launch_parts,
    open_step,
    size_targets,
    step_program,
    words,
)
from zarr_gpu.cuda.numbers import NUMBER_TYPES
from zarr_gpu.cuda.program import Kernel
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.tables import Table

# Each part of a running sum adds up the sums of all parts before it.
MAX_SUM_PARTS = 1024


class ElementType(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("code", "bytes", "swapped"))

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "ElementType":
        return cls(NUMBER_TYPES.index(dtype.name), dtype.itemsize, not dtype.isnative)


class Filter(ctypes.Structure):
    _fields_ = (
        ("step", Step),
        *((name, ElementType) for name in ("source", "working", "target")),
        *words("scale", "offset", "part_sums"),
    )


_MAPS = step_program("numbers.cu", "elements.cu", "filters.cu")
_ASTYPE = _MAPS.kernel("decode_astype", Filter)
_FIXED_SCALE_OFFSET = _MAPS.kernel("decode_fixed_scale_offset", Filter)
_FLOAT_SCALE_OFFSET = _MAPS.kernel("decode_float_scale_offset", Filter)
_INTEGER_SCALE_OFFSET = _MAPS.kernel("decode_integer_scale_offset", Filter)
_SUMS = step_program("numbers.cu", "elements.cu", "delta.cu")
_SUM_PARTS = _SUMS.kernel("sum_parts", Filter)
_INTEGER_DELTA = _SUMS.kernel("decode_integer_delta", Filter)
_FLOAT_DELTA = _SUMS.kernel("decode_float_delta", Filter)


@dataclass(frozen=True)
class FilterDecoder:
    kernel: Kernel
    source: np.dtype[Any]
    working: np.dtype[Any]
    target: np.dtype[Any]
    scale: int = 0  # as the bits of a value of the working type
    offset: int = 0

    def scratch_bytes(self, capacities: Table) -> Table:
        return capacities + STEP_BYTES

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        size_targets(work, step, self.source.itemsize, self.target.itemsize)
        types = {name: ElementType.of(getattr(self, name)) for name in ("source", "working", "target")}
        self._launch(work, step, types | {"scale": self.scale, "offset": self.offset})
        return step.results(capacities)

    def _launch(self, work: Workspace, step: Step, fields: dict[str, Any]) -> None:
        launch_parts(work, self.kernel, step, **fields)


class IntegerDeltaDecoder(FilterDecoder):
    def scratch_bytes(self, capacities: Table) -> Table:
        # A row has at most eight times the parts of an average one.
        return super().scratch_bytes(capacities) + ALLOCATION_BYTES + 8 * (8 * capacities // PART_BYTES + 2)

    def _launch(self, work: Workspace, step: Step, fields: dict[str, Any]) -> None:
        step.parts = min(step.parts, MAX_SUM_PARTS)
        part_sums = work.allocate(8 * step.rows.count * step.parts)
        for kernel in (_SUM_PARTS, self.kernel):
            launch_parts(work, kernel, step, part_sums=part_sums, **fields)


class FloatDeltaDecoder(FilterDecoder):
    def _launch(self, work: Workspace, step: Step, fields: dict[str, Any]) -> None:
        work.launch(self.kernel, step.rows.count, PART_THREADS, step=step, **fields)


def filter_decoder(codec: ElementCodec) -> StageDecoder | None:
    """None for a filter or a type that the kernels do not know."""
    source, target = codec.encoded_dtype, codec.dtype
    if not all(dtype.char in "?bhilqBHILQefd" for dtype in (source, target)):
        return None
    match codec.name:
        case "astype" | "quantize" | "bytes":  # for these types, bytes only changes the order
            return FilterDecoder(_ASTYPE, source, target, target)
        case "delta" if "b" not in (source.kind, target.kind):
            working = np.result_type(source, target)  # a float also for uint64 with a signed type
            if working.kind == "f":
                return FloatDeltaDecoder(_FLOAT_DELTA, source, working, target)
            return IntegerDeltaDecoder(_INTEGER_DELTA, source, working, target)
        case "fixedscaleoffset":
            working = (np.empty(0, source) / 1.0).dtype
            return _scaling(_FIXED_SCALE_OFFSET, codec, working)
        case "scale_offset":
            return _scaling(_FLOAT_SCALE_OFFSET if target.kind == "f" else _INTEGER_SCALE_OFFSET, codec, target)
    return None


def _scaling(kernel: Kernel, codec: ElementCodec, working: np.dtype[Any]) -> FilterDecoder:
    with np.errstate(over="ignore"):  # as on the host, a number too large for float16 becomes infinite
        scale, offset = (working.type(codec.configuration[key]).tobytes() for key in ("scale", "offset"))
    bits = (int.from_bytes(value, "little") for value in (scale, offset))
    return FilterDecoder(kernel, codec.encoded_dtype, working, codec.dtype, *bits)
