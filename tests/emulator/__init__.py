"""Two emulated GPUs behind stand-ins for CuPy and nvCOMP. `docs/testing.md` says what they check."""

import os
import subprocess
import sys

from tests.emulator.state import Fault, machine

__all__ = ["Fault", "install", "installed", "machine", "sanitizer_environment"]


def install():
    """Puts the stand-ins in `sys.modules`. Call it before anything imports CuPy; a second call does nothing."""
    if installed():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("the real CuPy is already imported")
    from tests.emulator.packages import modules

    sys.modules.update(modules())


def installed():
    return getattr(sys.modules.get("cupy"), "emulated", False)


def sanitizer_environment():
    """For a new process, in which the emulator builds kernels with AddressSanitizer and UBSan."""
    runtime = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    # AddressSanitizer looks for the C++ runtime when it starts, and Python does not link to one.
    return os.environ | {"LD_PRELOAD": f"{runtime.stdout.strip()} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
