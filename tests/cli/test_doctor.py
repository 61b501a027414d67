from types import SimpleNamespace

import pytest

from zarr_gpu.cli.commands import doctor
from zarr_gpu.cuda import startup
from zarr_gpu.cuda.startup import Card, Driver
from zarr_gpu.engine.read.device import DeviceRead
from zarr_gpu.errors import DeviceError

H100, V100 = Card("H100", (9, 0)), Card("V100", (7, 0))
CUDA_13 = {"cupy-cuda13x": "14.0.1", "nvidia-libnvcomp-cu13": "6.0.0.1", "nvidia-cuda-nvrtc": "13.0.1"}
CONDA_12 = {"cupy": "14.0.1", "cuda-version": "12.9", "cuda-nvrtc": "12.9.86", "nvidia-libnvcomp-cu12": "6.0.0.1"}
CONDA_13 = {"cupy": "14.0.1", "cuda-version": "13.2", "cuda-nvrtc": "13.2.78"}


@pytest.fixture
def examine(cli, monkeypatch):
    def run(found, installed, *words):
        monkeypatch.setattr(doctor, "ask_driver", lambda: found)
        monkeypatch.setattr(doctor, "installed_versions", lambda: installed)
        return cli("doctor", *words)

    return run


def problems(result):
    return {check["name"]: check for check in result.json["checks"] if check["status"] == "problem"}


def test_a_working_gpu_decodes_and_encodes(examine, gpu):
    result = examine(Driver((13, 0), [H100], None), CUDA_13, "--json")
    assert (result.status, result.json["ready"], problems(result)) == (0, True, {})
    assert [check["name"] for check in result.json["checks"]][-3:] == ["decode", "decode", "encode"]


def test_packages_from_elsewhere_are_no_problem_if_they_work(examine, gpu):
    result = examine(Driver((13, 0), [H100], None), {})
    assert (result.status, "pip" in result.out) == (0, False)


@pytest.mark.parametrize("fault", ["refuses", "wrong values"])
def test_the_host_does_not_cover_for_a_broken_decoder(examine, gpu, fault, monkeypatch):
    def run(self):
        for located in self._jobs:
            located.refused[:] = fault == "refuses"
            located.job.target.values[...] = 0

    monkeypatch.setattr(DeviceRead, "run", run)
    result = examine(Driver((13, 0), [H100], None), CUDA_13, "--json")
    assert (result.status, list(problems(result))) == (3, ["decode"])


def test_no_driver(examine):
    result = examine(None, CUDA_13)
    assert result.status == 3
    assert "install NVIDIA's driver" in result.out


@pytest.mark.parametrize(
    ("version", "card", "installed", "texts"),
    [
        ((13, 1), H100, {}, ["install", "cupy-cuda13x", "nvidia-libnvcomp-cu13"]),
        ((12, 4), H100, {}, ["install", "cupy-cuda12x"]),
        ((13, 0), V100, {}, ["install", "cupy-cuda12x"]),
        ((13, 0), H100, {"cupy-cuda12x": "14.0.0"}, ["nvidia-libnvcomp-cu12"]),
        ((12, 4), H100, CUDA_13, ["uninstall", "cupy-cuda13x && ", "cupy-cuda12x"]),
        ((13, 0), H100, CUDA_13 | {"cupy-cuda12x": "14.0.0"}, ["uninstall", "cupy-cuda12x cupy-cuda13x && "]),
        ((13, 0), H100, CUDA_13 | {"nvidia-libnvcomp-cu13": "5.0.0"}, ["nvidia-libnvcomp-cu13"]),
        ((12, 4), H100, CONDA_13, ["conda install", "cuda-version=12"]),
        ((11, 8), V100, {}, ["update NVIDIA's driver"]),
    ],
)
def test_the_fix_suits_the_driver_and_the_gpu(examine, version, card, installed, texts, monkeypatch):
    def fail():
        raise DeviceError("CUDA did not start")

    monkeypatch.setattr("zarr_gpu.cuda.startup.start", fail)
    monkeypatch.delenv("ZARR_GPU_DEVICE")
    result = examine(Driver(version, [card], None), installed, "--json")
    assert result.status == 3
    assert [text for text in texts if text not in result.json["fixes"][0]] == []


@pytest.mark.parametrize(("installed", "missing"), [(CONDA_12, []), (CONDA_13, ["nvidia-libnvcomp-cu13"])])
def test_condas_packages_count_and_are_not_overwritten_by_pips(installed, missing):
    fixes = [check.fix for check in doctor.package_checks(Driver((13, 0), [H100], None), installed) if check.fix]
    assert [fix.partition(" install ")[2].strip("'")[:21] for fix in fixes] == missing


def test_the_versions_are_those_that_would_be_loaded(tmp_path, monkeypatch):
    for folder, version in (("shadowed", "13.0"), ("first", "14.1")):
        (tmp_path / folder / f"cupy-{version}.dist-info").mkdir(parents=True)
        (tmp_path / folder / f"cupy-{version}.dist-info/METADATA").write_text(f"Name: cupy\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / folder)
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/cuda-nvrtc-13.2.78-hecca717_0.json").touch()
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    installed = doctor.installed_versions()
    assert (installed["cupy"], installed["cuda-nvrtc"]) == ("14.1", "13.2.78")


def test_settings_that_hide_the_gpu(examine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fixes = examine(Driver((13, 0), [], "no device"), CUDA_13, "--json").json["fixes"]
    assert fixes == ["unset ZARR_GPU_DEVICE", "unset CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize("status", [0, 100])
def test_the_drivers_answers_are_understood(status, monkeypatch):
    def answer(value):
        return lambda pointer, *arguments: setattr(pointer.contents, "value", value(*arguments))

    library = SimpleNamespace(
        cuDriverGetVersion=answer(lambda: 12040),
        cuInit=lambda flags: status,
        cuGetErrorString=lambda code, pointer: setattr(pointer.contents, "value", b"no device"),
        cuDeviceGetCount=answer(lambda: 1),
        cuDeviceGet=answer(lambda number: number),
        cuDeviceGetName=lambda name, size, device: setattr(name, "value", b"H100"),
        cuDeviceGetAttribute=answer(lambda attribute, device: {75: 9, 76: 0}[attribute]),
    )
    monkeypatch.setattr(startup, "_load", lambda: library)
    assert startup.ask_driver() == (Driver((12, 4), [], "no device") if status else Driver((12, 4), [H100], None))


def test_this_machine(cli):
    result = cli("doctor", "--json")
    assert result.status == (0 if result.json["ready"] else 3)
    assert "CPU" not in problems(result)
