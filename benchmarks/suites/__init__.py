"""A module per suite. Its docstring says what is timed, and its `report(bench)` yields lines of Markdown."""

import importlib
import pkgutil
from types import ModuleType


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_suite(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
