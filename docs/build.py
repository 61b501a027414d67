"""Builds the manual into site/ with Zensical. A broken link or anchor, or a page outside the navigation, fails it.

Pages link to files outside docs/, such as the examples, so that the links work in a clone too. Zensical sees only one
folder, so it is given a copy of the pages in which each of those files has become a page.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
OUTWARD_LINK = re.compile(r"\]\(\.\./([^)#]+)\)")
# These functions share their names with modules, which mkdocstrings would show in their place.
SHADOWED = {"zarr_gpu.array": "zarr_gpu.api.creating.array", "zarr_gpu.group": "zarr_gpu.api.opening.group"}


def pages_in(nav):
    if isinstance(nav, str):
        return {nav}
    return {page for entry in (nav.values() if isinstance(nav, dict) else nav) for page in pages_in(entry)}


def add_page_for(name, folder):
    """If the file is not there, neither is its page, and Zensical reports the link."""
    source, page = CHECKOUT / name, folder / f"{name}.md"
    if source.is_file():
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(f"# {name}\n\n````{source.suffix[1:]}\n{source.read_text('utf-8')}````\n", "utf-8")


def main():
    project = tomllib.loads((CHECKOUT / "zensical.toml").read_text("utf-8"))["project"]
    folder = CHECKOUT / project["docs_dir"]
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(CHECKOUT / "docs", folder, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    pages = {page.relative_to(folder).as_posix(): page for page in folder.rglob("*.md")}
    if unmatched := pages.keys() ^ pages_in(project["nav"]):
        sys.exit(f"docs/ and the nav of zensical.toml differ in {', '.join(sorted(unmatched))}")
    for page in pages.values():
        text = page.read_text("utf-8")
        for name, path in SHADOWED.items():
            text = text.replace(f"::: {name}\n", f"::: {path}\n")
        page.write_text(OUTWARD_LINK.sub(r"](\1.md)", text), "utf-8")
        for name in OUTWARD_LINK.findall(text):
            add_page_for(name, folder)
    return subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=CHECKOUT)


if __name__ == "__main__":
    sys.exit(main())
