"""Whatever the stand-in for CuPy has, the real one has. The library runs on the stand-in, so it uses nothing else."""

import inspect
import json
import subprocess
import sys

from tests.emulator.packages import namespaces

# Members of the stand-in's classes that only the emulator itself uses.
INTERNAL = {"cupy.cuda.PinnedMemory.block"}
# Of objects that the stand-in's namespaces do not name.
FURTHER = {
    "cupy.RawKernel.kernel": [],
    "cupy.RawKernel.max_dynamic_shared_size_bytes": [],
    "cupy.RawKernel.preferred_shared_memory_carveout": [],
    "cupy.cuda.Function.ptr": [],
    "cupy.cuda.Device.id": [],
    "cupy.cuda.MemoryPointer.device_id": [],
}
# In another process, since this one has the stand-in.
CHECK = """
import functools, inspect, json, re, sys
import cupy, cupyx, nvidia.libnvcomp

def parameters(member):
    try:
        return list(inspect.signature(member).parameters)
    except ValueError:  # Cython puts the signature in the docstring
        return re.findall(r"(\\w+)(?:=[^,]*)?[,)]", member.__doc__.partition("\\n")[0].replace("=()", ""))

for name, keywords in json.load(sys.stdin).items():
    top, *rest = name.split(".")
    try:
        member = functools.reduce(getattr, rest, sys.modules[top])
    except AttributeError:
        print("missing", name)
        continue
    for keyword in keywords:
        if keyword not in parameters(member):
            print("no keyword", name, keyword)

runtime = cupy.cuda.runtime
print(runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice)
for status in (2, 3, 100):
    error = runtime.CUDARuntimeError(status)
    print(error.status, str(error).partition(":")[0])
print(issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError))
for function in (runtime.memcpyAsync, runtime.memsetAsync, cupy.cuda.driver.launchKernel):
    print(*parameters(function))
"""


def stand_in_names():
    """Each name, with the keywords that the library may pass to it."""
    names = dict(FURTHER)
    for module, members in namespaces().items():
        for name, member in members.items():
            names[f"{module}.{name}"] = []
            if inspect.isclass(member) and member.__module__.startswith(("tests.", "cupy")):
                names |= {f"{module}.{name}.{inner}": [] for inner in vars(member) if not inner.startswith("_")}
                if name in ("Event", "Stream", "RawModule"):
                    names[f"{module}.{name}"] = list(inspect.signature(member).parameters)
    return {name: keywords for name, keywords in names.items() if name not in INTERNAL}


def test_the_real_cupy_has_the_stand_ins_names_and_meanings():
    command = [sys.executable, "-c", CHECK]
    result = subprocess.run(command, input=json.dumps(stand_in_names()), capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "1 2 3",
        "2 cudaErrorMemoryAllocation",
        "3 cudaErrorInitializationError",
        "100 cudaErrorNoDevice",
        "True",
        "dst src size kind stream",
        "ptr value size stream",
        "f grid_dim_x grid_dim_y grid_dim_z block_dim_x block_dim_y block_dim_z "
        "shared_mem_bytes stream kernel_params extra",
    ], result.stderr
