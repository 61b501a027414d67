"""Prints a pin at the lower bound of each package that the CPU route uses."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["remote"]:
    print(requirement.replace(">=", "=="))
