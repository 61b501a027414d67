"""The real kvikio has the stand-in's names, and opens files as the library relies on. It needs a GPU for the rest."""

import inspect
import subprocess
import sys

from tests.emulator import kvikio

METHODS = ("__init__", "close", "raw_read", "raw_write")
# In another process, since this one has the stand-in.
CHECK = f"""
import inspect, os, kvikio
from kvikio._lib.arr import Array
from zarr_gpu.cuda.storage import DeviceBytes

for name in {METHODS}:
    print(*((each.name, each.default) for each in inspect.signature(getattr(kvikio.CuFile, name)).parameters.values()))

parsed = Array(DeviceBytes(None, 1 << 40, 5 << 30)[3:])
print(parsed.cuda, parsed.ptr - (1 << 40), parsed.nbytes - (5 << 30), parsed.contiguous)

descriptor = os.open("file", os.O_RDWR | os.O_CREAT)
os.write(descriptor, b"12345")
os.unlink("file")
for flags in "r", "r+", "w":
    file = kvikio.CuFile(f"/proc/self/fd/{{descriptor}}", flags)
    print(flags, os.path.sameopenfile(file.fileno(), descriptor), os.fstat(descriptor).st_size)
    file.close()

try:
    kvikio.CuFile("file")
except RuntimeError:
    print("RuntimeError")
"""


def parameters(name):
    signature = inspect.signature(getattr(kvikio.CuFile, name))
    return " ".join(str((each.name, each.default)) for each in signature.parameters.values())


def test_the_real_kvikio_has_the_stand_ins_signatures_and_reopens_a_file_without_a_name(tmp_path):
    result = subprocess.run([sys.executable, "-c", CHECK], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        *map(parameters, METHODS),
        "True 3 -3 True",
        "r True 5",
        "r+ True 5",
        "w True 0",
        "RuntimeError",
    ], result.stderr
