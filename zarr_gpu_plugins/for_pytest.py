"""The pytest plugin: the option `--simulate-gpu`, and the fixture `simulated_gpu`."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from zarr_gpu.testing import Machine

_SETTINGS = ("memory_bytes", "shared_bytes", "switch_interval")


def _machine() -> Machine | None:
    """Return the simulated machine if something has switched it on, and import nothing."""
    testing = sys.modules.get("zarr_gpu.testing")
    return testing.simulate_gpu() if testing and testing.is_simulated() else None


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
        from zarr_gpu.errors import DeviceError
        from zarr_gpu.testing import simulate_gpu

        try:
            simulate_gpu()
        except DeviceError as error:
            raise pytest.UsageError(f"--simulate-gpu: {error}") from error


def pytest_report_header() -> list[str]:
    return ["GPU: simulated on the CPU by zarr_gpu.testing"] if _machine() else []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A test then meets the same order of threads whether it runs alone or after others."""
    if machine := _machine():
        machine.seed(item.config.getoption("simulate_gpu_seed"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    """A fault fails the test even if its error was caught."""
    outcome = yield
    faults = machine.take_faults() if (machine := _machine()) else []
    if faults and outcome.excinfo is None and (report := outcome.get_result()).passed:
        report.outcome, report.longrepr = "failed", "\n".join(["The simulated GPU found faults:", *faults])


@pytest.fixture
def simulated_gpu() -> Iterator[Machine]:
    """Give the `Machine` with its counters at zero, and restore its settings afterwards. Skip the test without one."""
    if (machine := _machine()) is None:
        pytest.skip("needs the simulated GPU")
    settings = {name: getattr(machine, name) for name in _SETTINGS}
    machine.reset_counters()
    yield machine
    for name, value in settings.items():
        setattr(machine, name, value)
