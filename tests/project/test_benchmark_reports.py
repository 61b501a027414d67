"""The tables and the chart, from made-up timings."""

from xml.etree import ElementTree

import pytest

from benchmarks import render
from benchmarks.markdown import BESIDE_PEERS
from benchmarks.results import OURS, PEERS, Result, Run, Timing
from benchmarks.suites import routes, scaling


def result(*seconds, name="row", variant="", position=0, unit="s", suite="writes", libraries=(OURS, *PEERS)):
    timings = {library: Timing(each) for library, each in zip(libraries, seconds, strict=False) if each}
    return Result(suite, position, name, variant, unit, 4, timings)


def saved(path, *results, conditions="Here."):
    run = Run(conditions)
    for each in results:
        run.add(each)
    run.save(path)
    return str(path)


@pytest.mark.parametrize(
    ("unit", "figures"),
    [("GB/s", "4 GB/s | 0.5 GB/s | 1 GB/s | - | 2 GB/s"), ("s", "250 ms | 2 s | 1 s | - | 500 ms")],
)
def test_the_ratio_is_to_the_fastest_peer(unit, figures):
    assert BESIDE_PEERS.line(result(1, 8, 4, None, 2, unit=unit)) == f"| row | {figures} | 2.0x |"


def test_the_best_of_zarr_python_may_be_its_default():
    assert BESIDE_PEERS.line(result(4, 8, 12)) == "| row | 1 s | 2 s | 2 s | - | - | 2.0x |"


@pytest.mark.parametrize(("auto", "behind"), [(0.9, "0%"), (1.1, "10%"), (1.5, "**50%**")])
def test_auto_is_set_against_the_better_route(auto, behind):
    assert routes.TABLE.last_cell(result(auto, 3, 1, libraries=routes.ROUTES)) == behind


def test_scaling_shows_how_the_time_grows():
    assert scaling.TABLE.last_cell(result(2, 30, libraries=["1x", "10x"])) == "15x"


def test_partial_runs_merge_into_one_table_in_the_order_of_the_suites(tmp_path, capsys):
    first = saved(tmp_path / "1", result(9, 9, variant="b", position=1), result(4, name="alone", suite="reads"))
    second = saved(tmp_path / "2", result(4, 8, 6, None, 2, variant="b", position=1), result(4, 40, variant="a"))
    render.main([first, second])
    assert capsys.readouterr().out.partition("---|\n")[2].splitlines() == [
        "| **Whole reads** |  |  |  |  |  |",
        "| alone | 1 s | - | - | - | - |",
        "| **Whole writes: a · b** |  |  |  |  |  |",
        "| row | 1 s · 1 s | 10x · 2.0x | 10x · 1.50x | 10x · **0.50x** | zarr-python, tensorstore |",
    ]


def test_runs_of_different_machines_are_not_merged(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        render.main([saved(tmp_path / "1"), saved(tmp_path / "2", conditions="There.")])
    assert "cannot be merged:\nHere.\nThere." in capsys.readouterr().err


def test_the_chart_names_each_row_that_has_a_peer(tmp_path):
    pytest.importorskip("matplotlib")
    rows = result(1, 2, name="gain"), result(2, 1, name="loss", suite="reads"), result(1, name="alone", position=1)
    render.main([saved(tmp_path / "1", *rows), "--chart", str(tmp_path / "chart.svg")])
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()}
    assert texts & {"gain", "loss", "alone"} == {"gain", "loss"}
