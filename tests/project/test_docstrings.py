"""The examples of the public docstrings run, and the check of their parameters finds what it should."""

import re
from typing import Any, TypedDict, Unpack

import pytest

from tests.project.docstrings import Public, described, problems_of, public_function, run_examples
from tests.project.processes import CHECKOUT, run_python


class Colours(TypedDict, total=False):
    red: int
    green: int


def named(x, y=0): ...
def untyped(**keywords: Any): ...
def typed(**colours: Unpack[Colours]): ...
def paint(red, green): ...


def test_the_examples_run():
    result = run_python("-m", "tests.project.docstrings", "--examples", cwd=CHECKOUT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_wrong_example_fails():
    assert run_examples(Public("sum", ">>> 1 + 1\n3")).failed == 1


@pytest.mark.parametrize(
    ("function", "entries", "problem"),
    [
        (named, "x : int\n    One.\n\n    More.\ny\n    Two.", None),
        (named, "x, y : int\n    Both.\n\nReturns\n-------\nz : int\n    Three.", None),
        (named, "x : int\n    One.", "does not document y"),
        (named, "x : int\n    One.\ny : int", "does not document y"),
        (named, "x, y, z : int\n    All.", "documents z"),
        (untyped, "**keywords\n    Anything.", "untyped catch-all"),
        (typed, "**colours\n    `red` and `green`.", None),
        (typed, "red, green : int\n    Levels.", None),
        (typed, "**colours\n    As for `paint`.", None),
        (typed, "**colours\n    Such as `red`.", "does not document green"),
    ],
)
def test_parameters_must_match_the_signature(function, entries, problem):
    public = public_function("f", function)
    public.docstring = f"Do it.\n\nParameters\n----------\n{entries}"
    problems = list(problems_of(public, {"paint": public_function("paint", paint)}))
    assert problems == [] if problem is None else len(problems) == 1 and re.search(problem, problems[0])


def test_a_class_is_checked_with_its_constructor_and_members():
    class Brush:
        """Paints."""

        def __init__(self, width): ...
        def clean(self): ...
        def _dry(self): ...

        @property
        def colour(self): ...

    found = [(each.name, *problems_of(each, {})) for each in described("Brush", Brush, {})]
    assert found == [
        ("Brush", "does not document width"),
        ("Brush.clean", "has no docstring"),
        ("Brush.colour", "has no docstring"),
    ]
