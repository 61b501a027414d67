"""The pytest plugin: the option `--simulate-gpu`, and the fixture `simulated_gpu`."""

from collections.abc import Generator, Iterator

import pytest

from zarr_gpu.errors import DeviceError
from zarr_gpu.testing import Machine, is_simulated, simulate_gpu

_SETTINGS = ("memory_bytes", "shared_bytes", "switch_interval")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("zarr_gpu")
    group.addoption("--simulate-gpu", action="store_true", help="run CuPy on a simulated GPU")
    group.addoption(
        "--simulate-gpu-seed", type=int, default=0, metavar="N", help="choose the order of a simulated GPU's threads"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This is early enough for a conftest.py that uses the GPU when it is imported."""
    if early_config.known_args_namespace.simulate_gpu:
        try:
            simulate_gpu()
        except DeviceError as error:
            raise pytest.UsageError(f"--simulate-gpu: {error}") from error


def pytest_report_header() -> list[str]:
    return ["GPU: simulated on the CPU by zarr_gpu.testing"] if is_simulated() else []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A test then meets the same order of threads whether it runs alone or after others."""
    if is_simulated():
        simulate_gpu().seed(item.config.getoption("simulate_gpu_seed"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A fault fails the test even if its error was caught."""
    report = yield
    faults = simulate_gpu().take_faults() if is_simulated() else []
    if faults and report.passed:
        report.outcome, report.longrepr = "failed", "\n".join(["The simulated GPU found faults:", *faults])
    return report


@pytest.fixture
def simulated_gpu() -> Iterator[Machine]:
    """Give the `Machine` with its counters at zero, and restore its settings afterwards. Skip the test without one."""
    if not is_simulated():
        pytest.skip("needs the simulated GPU")
    machine = simulate_gpu()
    settings = {name: getattr(machine, name) for name in _SETTINGS}
    machine.reset_counters()
    yield machine
    for name, value in settings.items():
        setattr(machine, name, value)
