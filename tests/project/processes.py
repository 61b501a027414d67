import subprocess
import sys
from pathlib import Path

from zarr_gpu.testing import is_simulated

CHECKOUT = Path(__file__).resolve().parents[2]
SIMULATE = "from zarr_gpu.testing import simulate_gpu; machine = simulate_gpu()\n"
_RUN = """
import runpy, sys
is_module = sys.argv[1] == "-m"
del sys.argv[: 1 + is_module]
(runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
"""


def run_python(*arguments, **options):
    """A new interpreter's result, with its output as text."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def run_on_gpu(script, *arguments, **options):
    """Runs a script, or with "-m" a module, in a new interpreter that has the same kind of GPU as this one."""
    if not is_simulated():
        return run_python(script, *arguments, **options)
    return run_python("-c", SIMULATE + _RUN, script, *arguments, **options)
