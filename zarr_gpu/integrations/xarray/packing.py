"""CF's scaling and filling on the device, with the types and bits that xarray's own encoding gives."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import xarray as xr
from xarray.coding.variables import CFScaleOffsetCoder

from zarr_gpu.cuda.arrays import address_of, gpu_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.metadata.dtypes import DType

_THREADS, _ITEMS = 256, 4


@dataclass(frozen=True)
class Packing:
    """Values are cast to `working`, lose the offset and are divided by the scale. Then they are rounded to `meant`.

    The result is seen as `dtype`, which differs from `meant` under `_Unsigned`. `fill` is stored for a missing value.
    """

    working: DType
    meant: DType
    dtype: DType
    fill: Any = None
    offset: Any = None
    scale: Any = None

    def apply(self, values: Any) -> Any:
        """Pack a CuPy array, which is left as it is."""
        if values.dtype == self.meant and self.fill is None and self.offset is None and self.scale is None:
            return values.view(self.dtype)
        gpu = gpu_of(values)
        fields: dict[str, Any] = {"count": values.size}
        if self.fill is not None:
            fields |= {"fill": int.from_bytes(self.fill.tobytes(), "little"), "has_fill": 1}
        steps = []
        for name, factor in (("offset", self.offset), ("scale", self.scale)):
            # A Python number takes the type of the values, and NumPy computes float16 as float32.
            dtype = np.dtype(np.float32) if factor is None else np.result_type(self.working, factor)
            steps.append(np.promote_types(dtype, np.float32))
            if factor is not None:
                fields |= {name: float(dtype.type(factor)), f"has_{name}": 1}
        kernel = kernel_for(values.dtype, self.working, self.meant, *steps)
        with gpu.activate():
            source, stored = gpu.xp.ascontiguousarray(values), gpu.empty(values.shape, self.dtype)
            argument = kernel.pack(fields | {"source": address_of(source), "stored": address_of(stored)})
            kernel.launch(gpu, gpu.current_stream(), -(-values.size // (_THREADS * _ITEMS)), _THREADS, 0, argument)
        return stored


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("source", "stored", "count", "fill")),
        *((name, ctypes.c_double) for name in ("offset", "scale")),
        *((name, ctypes.c_uint32) for name in ("has_fill", "has_offset", "has_scale")),
    )


@cache
def kernel_for(source: DType, working: DType, stored: DType, offset: DType, scale: DType) -> Kernel:
    types = {"SOURCE": source, "WORKING": working, "STORED": stored, "OFFSET": offset, "SCALE": scale}
    constants: dict[str, Any] = {name: number_code(dtype) for name, dtype in types.items()}
    constants |= {"ROUNDS": working.kind == "f" and stored.kind in "iu", "THREADS": _THREADS, "ITEMS": _ITEMS}
    return Program(["numbers.cu", "pack_cf.cu"], constants).kernel("pack_cf", _Arguments)


def missing_sample(variable: xr.Variable) -> xr.Variable:
    """The variable with one value on the host: the missing one, if its type has any.

    By encoding it, xarray gives the stored type, attributes and fill value without touching the device.
    """
    missing = np.nan if variable.dtype.kind == "f" else np.iinfo(np.int64).min if variable.dtype == np.int64 else 0
    values = np.full((1,) * variable.ndim, missing, variable.dtype)
    return xr.Variable(variable.dims, values, variable.attrs, variable.encoding)


def packing_for(sample: xr.Variable, encoded: xr.Variable) -> Packing | None:
    """From a `missing_sample`, before and after xarray has encoded it. None where only xarray can do it."""
    source, dtype, encoding = sample.dtype, encoded.dtype, sample.encoding
    offset, scale, marks = encoding.get("add_offset"), encoding.get("scale_factor"), missing_marks(encoding)
    factors = [value for value in (offset, scale) if value is not None]
    if not Gpu.holds(dtype) or ("_Unsigned" in encoding and dtype.kind not in "iu"):
        return None
    if source == dtype and not (marks or factors):
        return Packing(source, dtype, dtype)
    if source.kind not in "biuf" or dtype.kind not in "biuf" or any(map(np.ndim, marks + factors)):
        return None
    working = CFScaleOffsetCoder().encode(sample).dtype
    if factors and not all(np.result_type(working, factor).char in "efd" for factor in factors):
        return None
    # Where the units are a time's, xarray rounds packed floats whose fill value is an integer.
    if factors and dtype.kind == "f" and any(isinstance(mark, int | np.integer) for mark in marks):
        return None
    fill = encoded.to_numpy().ravel()[0]
    has_fill = marks and (source.kind == "f" or (source == np.int64 and fill != np.iinfo(np.int64).min))
    return Packing(working, meant_dtype(encoding, dtype), dtype, fill if has_fill else None, offset, scale)


def meant_dtype(encoding: Mapping[Any, Any], default: DType) -> DType:
    """The type of the stored numbers, with the sign that `_Unsigned` gives them."""
    dtype: DType = np.dtype(encoding.get("dtype", default))
    kind = {"true": "u", "false": "i"}.get(str(encoding.get("_Unsigned"))) if dtype.kind in "iu" else None
    return np.dtype(f"{kind}{dtype.itemsize}") if kind else dtype


def missing_marks(encoding: Mapping[Any, Any]) -> list[Any]:
    """The values that are stored for missing ones, but for NaN."""
    given = (encoding.get(key) for key in ("_FillValue", "missing_value"))
    return [value for value in given if value is not None and not np.isnan(value).all()]
