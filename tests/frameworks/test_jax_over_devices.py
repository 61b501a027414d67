"""JAX arrays that are spread over several devices, which DLPack cannot describe."""

import os

from tests.project.processes import run_python

# In another process, since JAX counts its devices once.
SCRIPT = """
import jax, numpy as np, pytest, zarr_gpu as zg
from jax.sharding import Mesh, NamedSharding, PartitionSpec

values, mesh = np.arange(24, dtype="f4").reshape(6, 4), Mesh(jax.devices("cpu"), "x")
for spec in PartitionSpec("x"), PartitionSpec():
    spread = lambda values: jax.device_put(values, NamedSharding(mesh, spec))
    assert len(spread(values).devices()) == 2
    array = zg.create_array(None, data=spread(values), chunks=(4, 4), device="cpu")
    np.testing.assert_array_equal(array[spread(np.array([5, 0]))], values[[5, 0]])
    array[...] = spread(-values)
    np.testing.assert_array_equal(array[...], -values)
    with pytest.raises(ValueError, match="read-only"):
        array.read(out=spread(values))
"""


def test_they_serve_as_values_and_indices_but_not_as_out():
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    result = run_python("-c", SCRIPT, env=environment)
    assert result.returncode == 0, result.stderr
