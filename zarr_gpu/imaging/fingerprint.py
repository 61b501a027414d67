"""A digest of a job, the same in every run of one program: of a function's code, and of all that the code refers to."""

import copyreg
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, EllipsisType, FunctionType, MappingProxyType, ModuleType, NoneType
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import as_array, export
from zarr_gpu.engine.blocks.sources import StoredSource, block_source
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.hierarchy.overlap import is_installed, names_in
from zarr_gpu.hierarchy.place import Place

_PLAIN = (NoneType, EllipsisType, bool, int, float, complex, str, range)
_PROTOCOL = 4


def fingerprint(value: Any) -> str:
    try:
        return _Digester().digest(value).hex()
    except Exception as error:  # whatever an object raises when it is asked for its state
        raise ValueError(
            f'resume=True cannot tell this job from another ({error}); give it a name, as in resume="denoise-1"'
        ) from error


class _Digester:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # holding a value keeps its id from being reused

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return _hash(b"plain", repr(value).encode())
        if isinstance(value, bytes | bytearray | memoryview):
            return _hash(b"bytes", value)
        if id(value) not in self._known:
            self._known[id(value)] = value, _hash(b"cycle")
            parts = [self.digest(part) for part in _parts(value)]
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            self._known[id(value)] = value, _hash(type(value).__qualname__.encode(), *parts)
        return self._known[id(value)][1]


def _hash(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:12]


def _parts(value: Any) -> Any:
    """What makes the value what it is."""
    if type(value) in (list, tuple, set, frozenset):
        return value
    if type(value) in (dict, MappingProxyType):
        return value.items()
    if isinstance(value, ModuleType | type | FunctionType | CodeType | staticmethod | classmethod | property):
        return _program_parts(value)
    if isinstance(value, StoredArray):
        document = {name: field for name, field in value.metadata.document.items() if name != "attributes"}
        return Place(value.store, value.path).name, document
    if isinstance(value, StoredSource):
        return value.stored, value.selection, value.field
    if hasattr(value, "_stored"):
        return [block_source(value)]
    if hasattr(value, "__dlpack__") and not np.ma.isMaskedArray(value):
        values = export(as_array(value), "numpy")
        content = values.tolist() if values.dtype.hasobject else values.ravel().view(np.uint8).data
        return str(values.dtype), values.shape, content
    reduce = copyreg.dispatch_table.get(type(value))
    state = reduce(value) if reduce else value.__reduce_ex__(_PROTOCOL)
    if isinstance(state, str):  # the name of a global, which may be a wrapper around the user's function
        return state, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _program_parts(value: Any) -> Any:
    """Installed packages count by name, and the user's own code by what it says."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    name, module = (value.__module__, value.__qualname__), sys.modules.get(value.__module__)
    if isinstance(value, type):
        return name if is_installed(module) else (name, value.__bases__, _members(value))
    if is_installed(module) and getattr(module, value.__qualname__, None) is value:
        return name
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return name, value.__code__, value.__defaults__, value.__kwdefaults__, cells, _globals(value)


def _members(kind: type) -> dict[str, Any]:
    return {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType | staticmethod | classmethod | property)
        or not (name.startswith(("__", "_abc_")) or hasattr(member, "__get__"))
    }


def _globals(function: FunctionType) -> list[Any]:
    """Those that the code names, also within the user's other modules."""
    names, found = sorted(names_in(function.__code__)), []
    modules = [] if is_installed(sys.modules.get(function.__globals__.get("__name__", ""))) else [function.__globals__]
    for members in modules:
        found.append({name: members[name] for name in names if name in members})
        for value in found[-1].values():
            is_own = isinstance(value, ModuleType) and not is_installed(value)
            if is_own and all(vars(value) is not known for known in modules):
                modules.append(vars(value))
    return found
