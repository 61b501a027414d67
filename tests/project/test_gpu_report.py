"""The report's own machinery: what it says when rows and tests pass, fail, crash or hang."""

import json
from contextlib import closing

import pytest

from benchmarks.gpu_report import tests as report_tests
from benchmarks.gpu_report.goals import GOALS, Goal
from benchmarks.gpu_report.report import Report
from benchmarks.gpu_report.rows import RowProcess, RowSettings, time_rows
from benchmarks.results import OURS, Result, Timing, load
from tests.project.processes import CHECKOUT

ODD_TESTS = """
import os, pytest

def test_crashes(): os.abort()
def test_passes(): assert True
def test_fails(): assert 1 + 1 == 3
def test_skips(): pytest.skip("not today")
def test_needs_a_package(): import a_package_that_is_not_here
"""


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path / "report", "Conditions.")


@pytest.mark.parametrize(
    ("unit", "figure", "ours", "peer", "is_met"),
    [("GB/s", 10, 0.1, 0.2, True), ("GB/s", 10, 0.3, 9, False), ("GB/s", 10, 0.1, 0.19, False), ("s", 1, 3, 9, False)],
)
def test_a_goal_needs_its_figure_and_twice_the_fastest_peer(unit, figure, ours, peer, is_met):
    timings = {OURS: Timing(ours), "zarrs": Timing(peer), "tensorstore": Timing(99)}
    assert Goal("", "", "", figure).is_met(Result("reads", 0, "", "", unit, 2, timings)) == is_met


def test_rows_go_on_after_one_fails_and_after_their_process_dies(report, tmp_path):
    first, second, third = GOALS[:3]
    with closing(RowProcess(RowSettings("tiny", "cpu", (), tmp_path), 300)) as process:
        time_rows(report, process, [first._replace(suite="missing")])
        process.describe()
        process._process.kill()
        time_rows(report, process, [second, third])
    assert "No module named 'benchmarks.suites.missing'" in report.failed_rows[first.name]
    assert report.failed_rows[second.name] == "the process ended with status -9"
    assert list(load([report.json_path]).results) == [("reads", third.row)]
    text = report.markdown_path.read_text()
    assert (text.count("**failed**"), text.count("| not run |"), "has not finished" in text) == (2, 14, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.json", "report.md"]


def test_a_row_that_hangs_is_ended(report, tmp_path):
    with closing(RowProcess(RowSettings("tiny", "cpu", (), tmp_path), 0)) as process:
        time_rows(report, process, GOALS[:1])
    assert report.failed_rows == {GOALS[0].name: "hung for 0 s"}


def test_each_outcome_is_listed_though_a_test_crashes(report, tmp_path, monkeypatch):
    (tmp_path / "tests/frameworks").mkdir(parents=True)
    (tmp_path / "tests/test_odd.py").write_text(ODD_TESTS)
    (tmp_path / "tests/frameworks/test_model.py").write_text("import a_framework_that_is_not_here")
    conftest = "def pytest_addoption(parser): parser.addoption('--gpu', action='store_true')"
    (tmp_path / "conftest.py").write_text(conftest)
    monkeypatch.setattr(report_tests, "_CHECKOUT", tmp_path)
    monkeypatch.setattr(report_tests, "core_count", lambda: 1)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    report_tests.run_tests(report, ["-p", "xdist.plugin"], 300)
    found = json.loads(report.json_path.read_text())["tests"]
    assert found["passed"] == 1
    assert sorted(found["failed"]) == ["tests/test_odd.py::test_crashes", "tests/test_odd.py::test_fails"]
    reasons = {"not today", "needs a_package_that_is_not_here", "needs a_framework_that_is_not_here"}
    assert reasons < set(found["skipped"].values())
    assert all(f"| 1 | {reason} |" in report.markdown_path.read_text() for reason in reasons)
    assert report.has_failures
