import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import zarr_gpu
from tests.project.processes import run_python
from zarr_gpu.array import Array
from zarr_gpu.cli.commands import demo
from zarr_gpu.cli.main import main
from zarr_gpu.testing import is_simulated


@pytest.fixture
def tiny_demo(monkeypatch):
    sizes = {"SHAPE": (16, 32, 32), "SHARDS": (8, 16, 32), "CHUNKS": (8, 8, 16), "CROP": (5, 6, 7), "CROP_COUNT": 3}
    for name, size in sizes.items():
        monkeypatch.setattr(demo, name, size)


def test_the_demo_runs_and_leaves_no_file(tmp_path):
    result = run_python("-m", "zarr_gpu.cli", "demo", cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stderr) == (0, "")
    assert "GB/s" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_demo_names_its_device_and_route(tiny_demo, device, capsys):
    assert main(["demo", "--device", device]) == 0
    printed = capsys.readouterr().out
    assert f"device  {device}" in printed
    assert ("a simulated GPU" in printed) == (device == "cuda" and is_simulated())
    assert f"on the {'host' if device == 'cpu' else 'device'} route" in printed


@pytest.mark.parametrize("method", ["read", "read_boxes"])
def test_the_demo_notices_a_wrong_value(tiny_demo, method, monkeypatch, capsys):
    read = getattr(Array, method)

    def misread(*args, **kwargs):
        values = read(*args, **kwargs)
        values.flat[-1] += 1
        return values

    monkeypatch.setattr(Array, method, misread)
    assert main(["demo"]) == 1
    assert "differ" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_a_wrong_device_is_one_line_of_text(name, capsys):
    assert main(["demo", "--device", name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("zarr-gpu: ")
    assert (name if name == "gpu" or find_spec("cupy") else "needs CuPy") in line


@pytest.mark.parametrize("argv", [[], ["nonsense"], ["demo", "--nonsense"]])
def test_a_wrong_command_line_shows_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: zarr-gpu" in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.strip() == zarr_gpu.__version__


def test_ctrl_c_ends_quietly(monkeypatch, capsys):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "_volume", interrupt)
    assert main(["demo"]) == 130
    assert capsys.readouterr().err == ""


def test_a_reader_that_leaves_while_lines_are_printed_causes_no_traceback(tmp_path):
    zarr_gpu.create_group(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "zarr_gpu.cli", "info", tmp_path]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=600)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")
