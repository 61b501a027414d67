"""The benchmarks that reach into the simulator still run. Their figures mean nothing at this size."""

from tests.project.processes import CHECKOUT, run_python


def table_of(module, *arguments):
    result = run_python("-m", f"benchmarks.simulated.{module}", *arguments, "--size", "tiny", cwd=CHECKOUT)
    assert result.returncode == 0, result.stderr
    rows = (line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:])
    return {name: cells for name, *cells in rows}


def test_every_row_of_the_hosts_share_launches_kernels(machine, tmp_path):
    table = table_of("host_cost", "--repeats", "1", "--data", tmp_path)
    assert {"blosc-lz4-2M-v2", "zstd-256K-sharded, cached", "loader crops-3d", "write zstd-1M"} <= table.keys()
    assert all(int(launches) > 0 for _, _, launches, _, _ in table.values())


def test_instructions_are_counted_for_each_kernel(machine):
    table = table_of("instructions", "write", "zstd-1M", "--mebibytes", "0.01")
    assert float(table["encode_zstd"][0]) > float(table["gather_projections"][0]) > 0
