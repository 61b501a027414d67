"""Imports modules at first use, which may come in several threads at once, and beside a fork."""

import os
import sys
import threading
import time
from importlib import import_module
from itertools import accumulate
from types import FrameType, ModuleType

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
# An import takes far less, unless it is waiting for the thread that forks.
_PATIENCE_SECONDS = 10


def imported(module: str) -> ModuleType:
    """Import a module after its packages. Python locks it first, and a package's `__init__` may be waiting for it."""
    return [import_module(name) for name in accumulate(module.split("."), "{}.{}".format)][-1]


def _is_importing_for_us(frame: FrameType | None) -> bool:
    is_importing = False
    while frame is not None:
        if is_importing and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
            return True
        is_importing = is_importing or frame.f_code.co_filename.startswith("<frozen importlib")
        frame = frame.f_back
    return False


def _wait_for_imports() -> None:
    """A child would wait for ever for a module that another thread of its parent was importing."""
    own, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and any(
        _is_importing_for_us(frame) for thread, frame in sys._current_frames().items() if thread != own
    ):
        time.sleep(0.001)


os.register_at_fork(before=_wait_for_imports)
