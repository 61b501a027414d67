"""Two emulated GPUs behind stand-ins for CuPy and nvCOMP. `docs/testing.md` says what they check."""

import os
import subprocess
import sys

from tests.emulator.state import Fault, machine

__all__ = ["Fault", "install", "installed", "machine", "sanitizer_environment"]


def install():
    """Puts the stand-ins in `sys.modules`. Call it before the library first uses a GPU; a second call does nothing."""
    if installed():
        return
    from tests.emulator.packages import modules

    for name in [name for name in sys.modules if name.split(".")[0] in ("cupy", "cupyx")]:
        del sys.modules[name]  # zarr-python's pytest plugin imports the real CuPy, where it is installed
    sys.modules.update(modules())


def installed():
    return getattr(sys.modules.get("cupy"), "emulated", False)


def sanitizer_environment():
    """For a new process, in which the emulator builds kernels with AddressSanitizer and UBSan."""
    runtime = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    # AddressSanitizer looks for the C++ runtime when it starts, and Python does not link to one.
    return os.environ | {"LD_PRELOAD": f"{runtime.stdout.strip()} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
