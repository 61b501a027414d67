"""What can be measured of the GPU route without a GPU: the host's share of the time, and the kernels' instructions.

Each module is a command that changes the simulated GPU for its own process. Neither predicts a GPU's speed.
"""

import json
import subprocess
from pathlib import Path

from benchmarks.workloads import Layout, metadata


def build_library(source: str, folder: Path) -> Path:
    """Compile a C file of this package into a shared library."""
    target = folder / Path(source).with_suffix(".so")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", Path(__file__).with_name(source), "-o", target], check=True)
    return target


def declare_array(layout: Layout, folder: Path) -> Path:
    """Write the metadata of an array that has no chunks yet."""
    name, document = metadata(layout)
    folder.mkdir(parents=True)
    (folder / name).write_text(json.dumps(document))
    return folder
