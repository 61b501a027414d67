"""The simulator finds a race that is put into the library's own kernels."""

import shutil

import pytest

from tests.project.processes import CHECKOUT, SIMULATE, run_python
from zarr_gpu.cuda.program import FOLDER

DECODE = """
import pathlib, sys
from tests.decoders.harness import chain_of, wrong_cases
from tests.decoders.zstd_frames import small_cases
from zarr_gpu.cuda import budget, devices, program
program.FOLDER = pathlib.Path(sys.argv[1])
with budget.lease(devices.resolve("cuda"), 0, 0) as lease:
    print(len(wrong_cases(lease.work, chain_of({"id": "zstd"}), small_cases(9000, (3, 19)))))
"""


@pytest.mark.parametrize("damaged", [None, "zstd/execute.cu", "zstd/literals.cu"])
def test_the_zstd_decoder_is_right_only_with_its_syncwarps(machine, tmp_path, damaged):
    shutil.copytree(FOLDER, tmp_path / "kernels")
    if damaged:
        path = tmp_path / "kernels" / damaged
        path.write_text(path.read_text().replace("__syncwarp();", ""))
    result = run_python("-c", SIMULATE + DECODE, tmp_path / "kernels", cwd=CHECKOUT)
    assert result.returncode == 0, result.stderr
    assert (int(result.stdout) > 0) == bool(damaged)
