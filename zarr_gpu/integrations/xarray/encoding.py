"""Turns variables into the numbers to store, and refuses values that would not come back.

xarray encodes what is on the host. For values on a GPU it encodes one sample, from which a `Packing` is worked out
that a kernel applies with the same bits.
"""

import ctypes
import datetime
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.dtypes import StringDType

from zarr_gpu.cuda.arrays import address_of, export, gpu_of, is_device_array, on_device_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.values import check_none_missing
from zarr_gpu.integrations.dask_compat import meta_of
from zarr_gpu.integrations.xarray.compat import TIME_UNITS, CFScaleOffsetCoder, encode_zarr_variable
from zarr_gpu.metadata.dtypes import STRING, DType

PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_THREADS, _ITEMS = 256, 4
# CF's names of the units that NumPy's times may have in xarray, from coarse to fine.
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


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
    """Return the kernel that packs with these types."""
    types = {"SOURCE": source, "WORKING": working, "STORED": stored, "OFFSET": offset, "SCALE": scale}
    constants: dict[str, Any] = {name: number_code(dtype) for name, dtype in types.items()}
    constants |= {"ROUNDS": working.kind == "f" and stored.kind in "iu", "THREADS": _THREADS, "ITEMS": _ITEMS}
    return Program(["numbers.cu", "pack_cf.cu"], constants).kernel("pack_cf", _Arguments)


def missing_sample(variable: xr.Variable) -> xr.Variable:
    """Return the variable with one value on the host: the missing one, if its type has any.

    By encoding it, xarray gives the stored type, attributes and fill value without touching the device.
    """
    missing = np.nan if variable.dtype.kind == "f" else np.iinfo(np.int64).min if variable.dtype == np.int64 else 0
    values = np.full((1,) * variable.ndim, missing, variable.dtype)
    return xr.Variable(variable.dims, values, variable.attrs, variable.encoding)


def packing_for(sample: xr.Variable, encoded: xr.Variable) -> Packing | None:
    """Work out the packing from a `missing_sample` before and after encoding. None where only xarray can do it."""
    source, dtype, encoding = sample.dtype, encoded.dtype, sample.encoding
    offset, scale, missing = encoding.get("add_offset"), encoding.get("scale_factor"), missing_values(encoding)
    factors = [value for value in (offset, scale) if value is not None]
    if not Gpu.holds(dtype) or ("_Unsigned" in encoding and dtype.kind not in "iu"):
        return None
    if source == dtype and not (missing or factors):
        return Packing(source, dtype, dtype)
    if source.kind not in "biuf" or dtype.kind not in "biuf" or any(map(np.ndim, missing + factors)):
        return None
    working = CFScaleOffsetCoder().encode(sample).dtype
    if factors and not all(np.result_type(working, factor).char in "efd" for factor in factors):
        return None
    # Where the units are a time's, xarray rounds packed floats whose fill value is an integer.
    if factors and dtype.kind == "f" and any(isinstance(value, int | np.integer) for value in missing):
        return None
    fill = encoded.to_numpy().ravel()[0]
    has_fill = missing and (source.kind == "f" or (source == np.int64 and fill != np.iinfo(np.int64).min))
    return Packing(working, meant_dtype(encoding, dtype), dtype, fill if has_fill else None, offset, scale)


def meant_dtype(encoding: Mapping[Any, Any], default: DType) -> DType:
    """Return the type of the stored numbers, with the sign that `_Unsigned` gives them."""
    dtype: DType = np.dtype(encoding.get("dtype", default))
    kind = {"true": "u", "false": "i"}.get(str(encoding.get("_Unsigned"))) if dtype.kind in "iu" else None
    return np.dtype(f"{kind}{dtype.itemsize}") if kind else dtype


def missing_values(encoding: Mapping[Any, Any]) -> list[Any]:
    """Return the values that are stored for missing ones, but for NaN."""
    given = (encoding.get(key) for key in ("_FillValue", "missing_value"))
    return [value for value in given if value is not None and not np.isnan(value).all()]


def with_fixed_meaning(array: ArrayContext) -> ArrayContext:
    """Make an array's reads and writes fail once the attributes that say what its numbers mean have changed."""
    last_check = replace(array.last_check, stamp=None, document=(None, ()))
    return replace(array, fixed_attributes=(*PACKING_KEYS, "units", "calendar"), last_check=last_check)


def time_unit_of(units: str) -> str:
    """Return the unit, in the plural, of CF's units such as "day since 2000-01-01"."""
    return f"{units.split()[0].lower().rstrip('s')}s"


def with_time_unit(units: str, unit: str) -> str:
    """Return CF's units with the same origin and another unit."""
    return " ".join([unit, *units.split()[1:]])


def is_time(variable: xr.Variable) -> bool:
    """Return whether it holds dates or durations, of NumPy or of cftime."""
    if variable.dtype.kind != "O" or not variable.size:
        return variable.dtype.kind in "Mm"
    return hasattr(variable[(0,) * variable.ndim].to_numpy().item(), "calendar")


def encoded(name: str, variable: xr.Variable, may_round: bool) -> xr.Variable:
    """Encode a variable. Numbers stay on their GPU or in dask. `may_round` lets fractions become plain integers."""
    variable = variable.to_base_variable()
    if is_time(variable):
        return _encoded_times(name, variable.compute(), variable.chunks is not None)
    wanted = np.dtype(variable.encoding.get("dtype", variable.dtype))
    if variable.dtype.kind in "OT" and variable.encoding.get("_FillValue") is None:
        check = partial(_without_missing_text, name=name)
        data = variable.data
        variable = variable.copy(
            deep=False, data=check(data) if variable.chunks is None else data.map_blocks(check, meta=meta_of(data))
        )
    if wanted.kind == "T":  # xarray may fix the length, which the codecs in the encoding are not for
        text = variable if variable.dtype.kind == "T" else encode_zarr_variable(variable, name=name)
        return variable.copy(deep=False, data=text.data.astype(StringDType()))
    if Gpu.holds(variable.dtype):
        variable = variable.copy(deep=False, data=variable.data)  # lazy values are read once
    if variable.dtype.kind in "iuf" and wanted.kind in "iuf":
        may_hold_nat = str(variable.attrs.get("units")) in TIME_UNITS
        check = partial(_checked, name=name, encoding=variable.encoding, may_round=may_round, may_hold_nat=may_hold_nat)
        data = variable.data
        data = data.map_blocks(check, meta=meta_of(data)) if variable.chunks is not None else check(data)
        variable = variable.copy(deep=False, data=data)
    if Gpu.holds(variable.dtype) and is_device_array(
        variable.data if variable.chunks is None else meta_of(variable.data)
    ):
        result = _encoded_on_device(name, variable)
    else:
        result = encode_zarr_variable(variable, name=name)
    if "_Unsigned" in result.encoding and result.dtype.kind in "iu":  # xarray stores it only with a fill value
        result.attrs["_Unsigned"] = result.encoding["_Unsigned"]
    return result


def _encoded_on_device(name: str, variable: xr.Variable) -> xr.Variable:
    """xarray never sees the values: it gives CuPy scalars that it refuses, and CuPy's casts differ from NumPy's."""
    sample = missing_sample(variable)
    with np.errstate(all="ignore"):
        model = encode_zarr_variable(sample, name=name)
    packing = packing_for(sample, model)
    pack = partial(_packed, name=name, sample=sample, packing=packing)
    if variable.chunks is None:
        data = pack(variable.data)
    else:
        meta = meta_of(variable.data)
        empty = np.empty(meta.shape, model.dtype) if packing is None else gpu_of(meta).empty(meta.shape, model.dtype)
        data = variable.data.map_blocks(pack, meta=empty)
    return xr.Variable(variable.dims, data, model.attrs, model.encoding)


def _packed(values: Any, name: str, sample: xr.Variable, packing: Packing | None) -> Any:
    if packing is not None and is_device_array(values):
        return packing.apply(values)
    on_host = export(values, "numpy") if is_device_array(values) else values
    return encode_zarr_variable(xr.Variable(sample.dims, on_host, sample.attrs, sample.encoding), name=name).data


def _without_missing_text(values: Any, name: str) -> Any:
    """xarray would store a missing string as an empty one, or as a word."""
    if values.dtype.kind == "T" or any(isinstance(item, str | bytes) for item in values.flat):
        try:
            check_none_missing(values, STRING)
        except ValueError as error:
            raise ValueError(f"{name}: {error}, as fillna does") from None
    return values


def _encoded_times(name: str, times: xr.Variable, was_in_dask: bool) -> xr.Variable:
    """Encode times, and check by decoding them. Floats and packed numbers may round them, but merge no two."""
    if np.dtype(times.encoding.get("dtype", "int64")).kind in "mM":
        return _as_native_times(name, times)
    result = _counted(name, times)
    if units := _units_for_later_steps(times, result, was_in_dask):
        result = _counted(name, xr.Variable(times.dims, times.data, times.attrs, times.encoding | {"units": units}))
    if not times.size or (decoded := _decoded_like(times, result)).equals(times):
        return result
    may_round = result.dtype.kind == "f" or "scale_factor" in result.attrs
    if not (may_round and _are_rounded(times, decoded, result)):
        raise ValueError(f"{name}: the times do not fit {result.dtype} in {result.attrs['units']!r}")
    return result


def _counted(name: str, times: xr.Variable) -> xr.Variable:
    """xarray would divide by zero to count in a finer unit than the times' type has."""
    wanted, order = time_unit_of(times.encoding.get("units", "days")), list(_TIME_UNITS.values())
    if times.dtype.kind != "O" and wanted in order[order.index(_TIME_UNITS[np.datetime_data(times.dtype)[0]]) + 1 :]:
        finer = np.dtype(f"{times.dtype.kind}8[{list(_TIME_UNITS)[order.index(wanted)]}]")
        times = xr.Variable(times.dims, _cast_times(name, times, finer), times.attrs, times.encoding)
    return encode_zarr_variable(times, name=name)


def _units_for_later_steps(times: xr.Variable, counts: xr.Variable, was_in_dask: bool) -> str | None:
    """Choose fine units where xarray would guess coarse ones from a single step or from a template's constant.

    Microseconds are the finest that cftime reads. A duration is decoded to its own type, and so takes no finer unit.
    """
    may_mislead = min(times.shape, default=2) <= 1 or (was_in_dask and counts.min() == counts.max())
    is_guessed = "units" not in times.encoding and counts.dtype == np.int64 and may_mislead
    if not is_guessed or times.encoding.keys() & {"scale_factor", "add_offset"}:
        return None
    own = _TIME_UNITS[np.datetime_data(times.dtype)[0]] if times.dtype.kind == "m" else "microseconds"
    if time_unit_of(counts.attrs["units"]) == "nanoseconds":
        return None
    return with_time_unit(counts.attrs["units"], "microseconds" if own == "nanoseconds" else own)


def _cast_times(name: str, times: xr.Variable, dtype: DType) -> Any:
    values = times.to_numpy().astype(dtype)
    if not np.array_equal(values.astype(times.dtype), times.to_numpy(), equal_nan=True):
        raise ValueError(f"{name}: the times do not fit {dtype}")
    return values


def _as_native_times(name: str, times: xr.Variable) -> xr.Variable:
    """Zarr's own types of time need no units. xarray would store its counts of some unit as if they were times."""
    dtype = np.dtype(times.encoding["dtype"])
    if dtype.kind != times.dtype.kind:
        raise ValueError(f"{name}: times of type {times.dtype} cannot be stored as {dtype}")
    return xr.Variable(times.dims, _cast_times(name, times, dtype), times.attrs, times.encoding)


def _are_rounded(times: xr.Variable, decoded: xr.Variable, numbers: xr.Variable) -> bool:
    """Return whether times have moved by at most a millisecond or half a step of their scale, and stay distinct."""
    given, got = times.to_numpy().ravel(), decoded.to_numpy().ravel()
    is_known = ~times.isnull().to_numpy().ravel()
    if not np.array_equal(is_known, ~decoded.isnull().to_numpy().ravel()):
        return False
    given, got = given[is_known], got[is_known]
    tolerance: Any = datetime.timedelta(milliseconds=1) if given.dtype.kind == "O" else np.timedelta64(1, "ms")
    if "scale_factor" in numbers.attrs:
        plain = {key: value for key, value in numbers.attrs.items() if key in ("units", "calendar")}
        half_step = xr.Variable("step", [0, abs(float(numbers.attrs["scale_factor"])) / 2], plain)
        tolerance = np.diff(_decoded_like(times, half_step).to_numpy())[0]
    return len(np.unique(got)) == len(np.unique(given)) and bool((abs(got - given) <= tolerance).all())


def _decoded_like(times: xr.Variable, numbers: xr.Variable) -> xr.Variable:
    unit: Any = "ns" if times.dtype.kind == "O" else np.datetime_data(times.dtype)[0]
    return xr.decode_cf(
        xr.Dataset({"": numbers}),
        decode_times=xr.coders.CFDatetimeCoder(True if times.dtype.kind == "O" else None, unit),
        decode_timedelta=xr.coders.CFTimedeltaCoder(unit),
        decode_coords=False,
    ).variables[""]


def _checked(values: Any, name: str, encoding: Mapping[str, Any], may_round: bool, may_hold_nat: bool) -> Any:
    """Return `values`, if they keep their meaning in the encoding's type."""
    with on_device_of(values):
        _check(values, name, encoding, may_round, may_hold_nat)
    return values


def _check(values: Any, name: str, encoding: Mapping[str, Any], may_round: bool, may_hold_nat: bool) -> None:
    dtype, is_packed = meant_dtype(encoding, values.dtype), "scale_factor" in encoding or "add_offset" in encoding
    if not values.size or (not is_packed and np.can_cast(values.dtype, dtype)):
        return
    missing, known = missing_values(encoding), values
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        if dtype.kind != "f" and (not missing or np.isinf(values).any()):
            raise ValueError(f"{name}: {dtype} holds no infinity, and NaN only with a _FillValue in the encoding")
        known = values[finite]
    elif missing and may_hold_nat and values.dtype == np.int64:
        known = values[values != np.iinfo(np.int64).min]
    if dtype.kind != "f" and values.dtype.kind == "f" and not (may_round or is_packed) and (known % 1).any():
        raise ValueError(f"{name}: the values have fractions, and are stored as {dtype}")
    for extreme in (known.min().item(), known.max().item()) if known.size else ():
        number = (extreme - encoding.get("add_offset", 0)) / encoding.get("scale_factor", 1) if is_packed else extreme
        if not _fits(number, dtype) or (is_packed and dtype.kind != "f" and np.isin(round(number), missing)):
            packing = " with this scale_factor, add_offset and _FillValue" if is_packed else ""
            raise ValueError(f"{name}: {extreme} is outside the range of {dtype}{packing}")


def _fits(number: float, dtype: DType) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(dtype.type(number)))
    return bool(np.iinfo(dtype).min <= round(number) <= np.iinfo(dtype).max)
