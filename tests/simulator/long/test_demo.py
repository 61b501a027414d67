import json

from tests.project.processes import run_on_gpu


def test_the_demo_at_its_full_size_takes_the_device_route(machine):
    """The demo compares every value, and exits with 1 if one is wrong."""
    result = run_on_gpu("-m", "zarr_gpu.cli", "demo", "--device", "cuda", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    assert (found["module"], found["route"], found["simulated"]) == ("cupy", "device", True)
