"""Our calls against the real nvCOMP's headers and library."""

import ctypes
import re
import subprocess
from contextlib import nullcontext
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest

from zarr_gpu.cuda import nvcomp

WHEEL = next(found for found in distributions() if re.fullmatch(r"nvidia.libnvcomp.cu\d+", found.name))
FOLDER = WHEEL.locate_file("nvidia/libnvcomp")
LIBRARY = ctypes.CDLL(str(FOLDER / "lib64/libnvcomp.so.6"))
HEADERS = ["shared_types.h", "lz4.h", "zstd.h", "crc32.h"]
DECLARATIONS = re.sub(
    r"(?s)/\*.*?\*/|//[^\n]*", "", "".join((FOLDER / "include/nvcomp" / name).read_text() for name in HEADERS)
)
COUNT, SOURCES, SIZES, TARGETS, CAPACITIES, LARGEST, TOTAL, STREAM, TEMP_BYTES = 3, *range(1001, 1009)


def parameters(function):
    listed = re.search(rf"\b{function}\((.*?)\)", DECLARATIONS, re.DOTALL)[1]
    return [re.fullmatch(r"(?s)(.*?)(\w+)", parameter.strip()).groups() for parameter in listed.split(",")]


class Recorder:
    """Stands for both the library and a workspace. An allocation's address tells its size."""

    def __init__(self):
        self.gpu, self.stream = SimpleNamespace(activate=nullcontext), SimpleNamespace(ptr=STREAM)
        self.passed = {}

    def allocate(self, nbytes):
        return at(nbytes)

    def __getattr__(self, function):
        assert hasattr(LIBRARY, function)

        def call(*arguments):
            for (kind, name), argument in zip(parameters(function), arguments, strict=True):
                self._check_type(kind.strip(), argument)
                if name == "temp_bytes" and "*" in kind:
                    argument._obj.value = TEMP_BYTES
                elif isinstance(argument, ctypes.c_void_p | ctypes.c_size_t):
                    assert self.passed.setdefault(name, argument.value) == argument.value

        return call

    @staticmethod
    def _check_type(kind, argument):
        if "*" in kind or kind == "cudaStream_t":
            assert argument is None or isinstance(argument, ctypes.c_void_p | type(ctypes.byref(ctypes.c_int())))
        else:
            structs = {"nvcompBatchedCRC32Opts_t": nvcomp.CrcOptions}
            expected = {"size_t": ctypes.c_size_t, "nvcompCRC32SegmentKind_t": int, **structs}.get(kind, nvcomp.Options)
            assert isinstance(argument, expected)


def at(nbytes):
    return 1 << 40 | nbytes


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(nvcomp, "_library", lambda: recorder)
    return recorder


SHARED = {"num_chunks": COUNT, "max_uncompressed_chunk_bytes": LARGEST, "max_total_uncompressed_bytes": TOTAL}
SHARED |= {"device_temp_ptr": at(TEMP_BYTES), "temp_bytes": TEMP_BYTES, "device_statuses": at(12), "stream": STREAM}


@pytest.mark.parametrize("codec", ["Zstd", "LZ4"])
def test_decompress_passes_each_argument_in_its_place(recorder, codec):
    outcome = nvcomp.decompress(recorder, codec, COUNT, SOURCES, SIZES, TARGETS, CAPACITIES, LARGEST, TOTAL)
    assert outcome == (at(24), at(12))
    assert recorder.passed == SHARED | {
        "device_compressed_chunk_ptrs": SOURCES,
        "device_compressed_chunk_bytes": SIZES,
        "device_uncompressed_chunk_ptrs": TARGETS,
        "device_uncompressed_buffer_bytes": CAPACITIES,
        "device_uncompressed_chunk_bytes": at(24),
    }


def test_crc32c_passes_each_argument_in_its_place(recorder):
    assert nvcomp.crc32c(recorder, COUNT, SOURCES, SIZES, LARGEST) == at(12)
    assert recorder.passed == {
        "device_input_chunk_ptrs": SOURCES,
        "device_input_chunk_bytes": SIZES,
        "num_chunks": COUNT,
        "max_input_chunk_bytes": LARGEST,
        "device_crc32_ptr": at(12),
        "stream": STREAM,
    }


def test_option_structs_and_constants_match_the_headers():
    crc = nvcomp.CrcOptions
    facts = {"NVCOMP_DECOMPRESS_BACKEND_CUDA": nvcomp.CUDA_BACKEND, "nvcompCRC32OnlySegment": 0, "NVCOMP_TYPE_CHAR": 0}
    facts["sizeof(nvcompBatchedCRC32Opts_t)"] = ctypes.sizeof(crc)
    facts["offsetof(nvcompBatchedCRC32Opts_t, kernel_conf)"] = crc.kernel_conf.offset
    for field in ("poly", "init", "ref_in", "ref_out", "xorout"):
        facts[f"offsetof(nvcompBatchedCRC32Opts_t, spec.{field})"] = getattr(crc, field).offset
    for codec in ("Zstd", "LZ4"):
        facts[f"offsetof(nvcompBatched{codec}DecompressOpts_t, backend)"] = nvcomp.Options.backend.offset
        facts[f"sizeof(nvcompBatched{codec}DecompressOpts_t)"] = ctypes.sizeof(nvcomp.Options)
    source = "typedef void* cudaStream_t;\n#define NVCOMP_EXPORT\n" + DECLARATIONS.replace('#include "nvcomp.h"', "")
    source += "".join(f"static_assert({name} == {value});\n" for name, value in facts.items())
    result = subprocess.run(["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=source, text=True)
    assert result.returncode == 0
