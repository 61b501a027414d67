"""CF's masking and scaling, where the values are, with the types and bits that xarray's own decoding gives."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.tables import Values
from zarr_gpu.threads import parallel_map

# They travel in the kernel's argument. A variable has one or two, unless its missing_value is a list.
MAX_FILLS = 8
_THREADS, _ITEMS = 256, 4
# On the host every step is a pass over the values, so they are taken in parts that stay in a core's cache.
_PART_ITEMS = 1 << 16
_PARTS_PER_TURN = 16

_UNSIGNED_KINDS = {("i", "true"): "u", ("u", "false"): "i"}


@dataclass(frozen=True)
class Unpacking:
    """The stored items are seen as `source` and cast to `dtype`; `fills` are masked; then come scale and offset."""

    source: DType
    dtype: DType
    fills: tuple[Any, ...] = ()
    scale: float | None = None
    offset: float | None = None

    @property
    def masked(self) -> Any:
        """xarray keeps a count of days or seconds as integers, and masks it with the bits of NaT."""
        return np.nan if self.dtype.kind == "f" else np.iinfo(np.int64).min

    def apply(self, stored: Any) -> Any:
        """`stored` is a C-ordered NumPy or CuPy array, which this may overwrite."""
        flat = stored.reshape(-1).view(self.source)
        if self != Unpacking(self.source, self.source):
            flat = self._on_host(flat) if isinstance(flat, np.ndarray) else self._on_device(flat)
        return flat.reshape(stored.shape)

    def _on_host(self, stored: Values) -> Values:
        result = stored if self.dtype == self.source else np.empty(stored.shape, self.dtype)

        def unpack(first: int) -> None:
            with np.errstate(all="ignore"):
                for start in range(first, min(first + _PART_ITEMS * _PARTS_PER_TURN, len(stored)), _PART_ITEMS):
                    self._unpack_part(stored[start : start + _PART_ITEMS], result[start : start + _PART_ITEMS])

        parallel_map(unpack, range(0, len(stored), _PART_ITEMS * _PARTS_PER_TURN))
        return result

    def _unpack_part(self, stored: Values, result: Values) -> None:
        if self.dtype != self.source:
            result[...] = stored
        for fill in self.fills:
            np.copyto(result, self.masked, where=result == fill)
        if self.scale is not None:
            result *= self.scale
        if self.offset is not None:
            result += self.offset

    def _on_device(self, stored: Any) -> Any:
        gpu = gpu_of(stored)
        result = stored if self.dtype == self.source else gpu.empty(stored.shape, self.dtype)
        fields: dict[str, Any] = {"stored": address_of(stored), "result": address_of(result), "count": stored.size}
        fields |= {"fills": tuple(map(self._bits, self.fills)), "fill_count": len(self.fills)}
        fields |= {"masked": self._bits(self.masked) if self.fills else 0}
        for name, value in (("scale", self.scale), ("offset", self.offset)):
            if value is not None:
                fields |= {name: self._bits(value), f"has_{name}": 1}
        blocks = -(-stored.size // (_THREADS * _ITEMS))
        kernel = kernel_for(self.source, self.dtype)
        with gpu.activate():
            kernel.launch(gpu, gpu.current_stream(), blocks, _THREADS, 0, kernel.pack(fields))
        return result

    def _bits(self, value: Any) -> int:
        with np.errstate(over="ignore"):
            return int.from_bytes(np.array(value, self.dtype).tobytes(), "little")


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("stored", "result", "count")),
        ("fills", ctypes.c_uint64 * MAX_FILLS),
        *((name, ctypes.c_uint64) for name in ("masked", "scale", "offset")),
        *((name, ctypes.c_uint32) for name in ("fill_count", "has_scale", "has_offset")),
    )


@cache
def kernel_for(source: DType, result: DType) -> Kernel:
    constants: dict[str, Any] = {"STORED": number_code(source), "RESULT": number_code(result)}
    constants |= {"MAX_FILLS": MAX_FILLS, "THREADS": _THREADS, "ITEMS": _ITEMS}
    return Program(["numbers.cu", "unpack.cu"], constants).kernel("unpack", _Arguments)


def unpacking_for(stored: DType, dtype: DType, encoding: Mapping[Any, Any]) -> Unpacking | None:
    """From the type and the encoding of the variable that xarray has decoded. None where only xarray can do it."""
    kind = _UNSIGNED_KINDS.get((stored.kind, str(encoding.get("_Unsigned"))))
    source = stored if kind is None else np.dtype(f"{kind}{stored.itemsize}")
    scale, offset = encoding.get("scale_factor"), encoding.get("add_offset")
    factors = [value for value in (scale, offset) if value is not None]
    if (marks := _marks(stored, source, encoding)) is None:
        return None
    if not marks and not factors:
        return Unpacking(source, dtype) if dtype == source or (dtype.kind == "b" and source.kind in "iu") else None
    results = ("float32", "float64") if factors else ("float16", "float32", "float64", "int64")
    if source.kind not in "iuf" or dtype.name not in results or len(marks) > MAX_FILLS:
        return None
    if not all(type(factor) in (int, float) for factor in factors):
        return None
    with np.errstate(all="ignore"):
        fills = [fill for mark in marks if (fill := _cast(mark, source, dtype)) is not None]
    return Unpacking(source, dtype, tuple(fills), scale, offset)


def _marks(stored: DType, source: DType, encoding: Mapping[Any, Any]) -> list[Any] | None:
    """The numbers that stand for missing values, but for NaN, which needs no masking."""
    given = [np.ravel(encoding[name]) for name in ("_FillValue", "missing_value") if name in encoding]
    if any(values.dtype.kind not in "iufc" for values in given):
        return None
    marks = {mark for values in given for mark in values if mark == mark}
    if any(np.iscomplexobj(mark) for mark in marks):
        return None
    if source != stored and "_FillValue" in encoding:
        fill = encoding["_FillValue"]
        marks = marks - {fill} | {np.asarray(fill).astype(stored).view(source)[()]}
    return list(marks)


def _cast(mark: Any, source: DType, dtype: DType) -> Any:
    """The value of `dtype` that equals the mark, if there is one. A float is first rounded as the stored ones were."""
    if source.kind == mark.dtype.kind == "f" and abs(mark) <= np.finfo(source).max:
        mark = source.type(mark)
    fill = mark.astype(dtype)
    return fill if fill == mark else None
