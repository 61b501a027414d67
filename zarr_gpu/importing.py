"""Imports at first use, which may be in several threads at once."""

from importlib import import_module
from itertools import accumulate
from types import ModuleType


def imported(module: str) -> ModuleType:
    """Its packages come first. Python locks a module before its package, whose `__init__` may be waiting for it."""
    return [import_module(name) for name in accumulate(module.split("."), "{}.{}".format)][-1]
