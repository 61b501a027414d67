"""Runs a script on the simulator, whose memory PyTorch and JAX cannot use: `python -m tests.frameworks.by_copy SCRIPT`.

The library's side runs as on a GPU, up to the hand-over. There the frameworks get copies, and compute on the CPU.
"""

import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import jax
import torch

from zarr_gpu.testing import simulate_gpu


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Takes every CUDA device that is named to PyTorch for the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


def main():
    machine = simulate_gpu()
    torch.from_dlpack = lambda array: torch.from_numpy(array.get())
    torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda number: None
    torch.cuda.current_stream = torch.cuda.ExternalStream = lambda *_: SimpleNamespace(cuda_stream=0)
    torch.cuda.stream = nullcontext
    jax.default_backend, jax.numpy.from_dlpack = lambda: "gpu", lambda array: jax.numpy.asarray(array.get())
    del sys.argv[0]
    with OnTheCpu():
        runpy.run_path(sys.argv[0], run_name="__main__")
    assert machine.bytes_to_host, "no value came from the simulated GPU"


if __name__ == "__main__":
    main()
