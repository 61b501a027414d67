"""Every ```python block of the README and docs/ runs: in order within its page, in an empty folder."""

import os
import re
import textwrap
from importlib.util import find_spec

import pytest

import zarr_gpu
from benchmarks.suites import suite_names
from tests.project.processes import CHECKOUT, run_on_gpu, run_python
from zarr_gpu.testing import is_simulated

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1``` *$", re.MULTILINE | re.DOTALL)

# Only `make test-frameworks` or `make test-remote` installs these, and each runs this file again.
FRAMEWORKS = {"torch", "jax"}
LARGE_PACKAGES = {*FRAMEWORKS, "icechunk", "virtualizarr", "kerchunk"}


def script_of(page):
    """The page's code, on the lines where it stands, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(page):
        script += "\n" * (page.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


def test_blocks_keep_their_lines_and_other_languages_are_left_out():
    page = "text\n```python\na = 1\n```\n```py\nb\n```\n- item\n  ```python\n  if a:\n      c\n  ```\n"
    assert script_of(page).splitlines() == ["", "", "a = 1", "", "", "", "", "", "", "if a:", "    c"]


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p.read_text("utf-8"))], ids=lambda page: page.name)
def test_examples_run(page, device, tmp_path):
    code = script_of(page.read_text("utf-8"))
    packages = LARGE_PACKAGES.intersection(re.findall(r'(?:import |from |framework=")(\w+)', code))
    by_copy = device == "cuda" and is_simulated() and packages & FRAMEWORKS
    for package in packages | (FRAMEWORKS if by_copy else set()):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    script, folder = tmp_path / f"{page.stem}_examples.py", tmp_path / "empty"
    script.write_text(code, "utf-8")
    folder.mkdir()
    environment = os.environ | {"ZARR_GPU_DEVICE": device}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT), environment.get("PYTHONPATH")]))
    run = run_python if device == "cpu" else run_on_gpu
    result = run(*["-m", "tests.frameworks.by_copy"] * bool(by_copy), script, cwd=folder, env=environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def page_text(name):
    return (CHECKOUT / "docs" / name).read_text("utf-8")


def test_the_api_page_has_every_public_name():
    names = {*zarr_gpu.__all__, *zarr_gpu._LAZY, *(f"ome.{name}" for name in zarr_gpu.ome.__all__)}
    listed = re.findall(r"^::: zarr_gpu\.(\S+)$", page_text("api.md"), re.MULTILINE)
    assert names - set(listed) == {"__version__", "ome"}


def test_every_benchmark_suite_is_described():
    assert [name for name in suite_names() if f"| `{name}` |" not in page_text("benchmarks.md")] == []


def test_every_make_target_is_described():
    targets = set(re.findall(r"^([a-z-]+):", (CHECKOUT / "Makefile").read_text("utf-8"), re.MULTILINE))
    assert {name for name in targets if f"| `make {name}` |" not in page_text("testing.md")} == {"compiler"}
