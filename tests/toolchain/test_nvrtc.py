"""Every kernel compiles under the real NVRTC, for the oldest GPU that we support and for an H100."""

import importlib
import pkgutil
import re

import numpy as np
import pytest
from cuda.bindings import nvrtc

import zarr_gpu.codecs
import zarr_gpu.engine
from tests.cuda.probes import PROGRAM
from tests.cuda.test_gather import CASTS
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import FOLDER, OPTIONS, PROGRAMS
from zarr_gpu.engine.device_gather import kernel_for
from zarr_gpu.engine.write import values
from zarr_gpu.imaging.ome import pyramid
from zarr_gpu.integrations.xarray import decoding, encoding
from zarr_gpu.loader.moving import spread_kernel
from zarr_gpu.metadata.dtypes import numpy_dtype

ARCHITECTURES = ("sm_75", "sm_90")


def all_programs():
    for package in (zarr_gpu.codecs, zarr_gpu.engine):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gathers = [(*pair.split(":"), None) for pair in CASTS.split()]
    gathers += [(name, name, None) for name in ("u1", "u2", "u4", "u8", "c8", "c16")]
    gathers += [("u1", "f2", np.dtype("f4")), ("i8", "f8", np.dtype("f8"))]
    for source, target, working in gathers:
        kernel_for(np.dtype(source), np.dtype(target), working)
    for pair in ("f4:u1", "f8:f2", "c8:i8"):
        values.kernel_for(*map(number_code, pair.split(":")))
    for name in ("bool", "int16", "float16", "bfloat16", "float32", "complex128"):
        spread_kernel(numpy_dtype(name))
    for name in ("uint8", "uint16", "int64", "float16", "float32", "float64"):
        pyramid.kernel_for(name, False)
    pyramid.kernel_for("uint32", True)
    for pair in ("i2:f8", "u1:f4", "f2:f2", "f4:f4", "i4:i8", "i1:?"):
        decoding.kernel_for(*map(np.dtype, pair.split(":")))
    for types in ("f8:f8:i2:f8:f8", "f4:f4:u1:f4:f8", "f2:f2:f4:f4:f4", "i8:i8:i4:f4:f4", "?:?:i1:f4:f4"):
        encoding.kernel_for(*map(np.dtype, types.split(":")))
    return [*PROGRAMS, PROGRAM]


def compile_to_ptx(source, architecture):
    """With the options that CuPy adds. Asking for a real architecture also runs the assembler."""
    added = "-ftz=true", "--device-as-default-execution-space", f"-arch={architecture}"
    options = [option.encode() for option in (*OPTIONS, *added)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("program", all_programs(), ids=lambda program: program.files[-1])
def test_program_compiles(program, architecture):
    ptx = compile_to_ptx(program.source(), architecture)
    assert set(program.kernels) <= set(re.findall(r"\.entry (\w+)", ptx))
    if "numbers.cu" in program.files:  # only tests for NaN and range may flush
        assert not re.findall(r"\b(?:fma|mad)\.[\w.]*f(?:32|64)|\b(?:add|sub|mul|div)\.[\w.]*ftz", ptx)
        assert not re.findall(r"\bcvt\.[\w.]*ftz\.f\d+\.f\d+", ptx)


def test_every_kernel_file_is_compiled():
    files = {path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*.cu")}
    assert files == {name for program in all_programs() for name in program.files}


def test_gather_moves_16_bytes_at_a_time_and_divides_in_32_bits():
    ptx = compile_to_ptx(kernel_for(np.dtype("u2"), np.dtype("u2"), None).program.source(), "sm_90")
    assert re.search(r"\bld\.global\.nc\.v4\.[ub]32", ptx)
    assert re.search(r"\bst\.(global\.)?v4\.[ub]32", ptx)
    assert not re.search(r"\b(div|rem)\.[su]64|\.local\b", ptx)
