"""Checks the docstrings of everything on the API page.

    python -m tests.project.docstrings [NAME ...]             # each has one, and it lists the right parameters
    python -m tests.project.docstrings --examples [NAME ...]  # their examples run, each in an empty folder

With names, such as `Loader` or `ome`, only what starts with one of them is checked.
"""

import argparse
import contextlib
import dataclasses
import doctest
import functools
import importlib
import inspect
import os
import re
import sys
import tempfile
import typing
from pathlib import Path

import yaml

import zarr_gpu

API_PAGE = Path(__file__).resolve().parents[2] / "docs" / "api.md"
PAGE_ENTRY = re.compile(r"^::: zarr_gpu\.(\S+)\n(?: +options: (.*)\n)?", re.MULTILINE)
SECTION_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}$", re.MULTILINE)
SECTION_ENTRY = re.compile(r"^(\S.*?)(?: :.*)?$((?:\n(?: .*)?$)*)", re.MULTILINE)
PROPERTIES = (property, functools.cached_property)


@dataclasses.dataclass
class Public:
    """A function, class, method or property. `parameters` is None for what users do not call."""

    name: str
    docstring: str
    parameters: list[inspect.Parameter] | None = None
    namespace: dict = dataclasses.field(default_factory=dict)  # in which its annotations are evaluated
    is_record: bool = False  # a dataclass or a named tuple, which may list its fields as attributes


def public_names():
    for name, options in PAGE_ENTRY.findall(API_PAGE.read_text("utf-8")):
        yield from described(name, resolve(name), yaml.safe_load(options) or {})


def resolve(name):
    """Attributes come before modules, since `zarr_gpu.array` and `zarr_gpu.group` are both."""
    item = zarr_gpu
    for part in name.split("."):
        item = getattr(item, part, None) or importlib.import_module(f"{item.__name__}.{part}")
    return item


def described(name, item, options):
    """The item, and for a class the members that the page's `options` show."""
    if not inspect.isclass(item):
        yield public_function(name, item)
        return
    is_record = dataclasses.is_dataclass(item) or hasattr(item, "_fields")
    is_generated = is_record and (item.__doc__ or "").startswith(f"{item.__name__}(")
    public = Public(name, "" if is_generated else inspect.cleandoc(item.__doc__ or ""), is_record=is_record)
    ours = [base for base in item.__mro__ if base.__module__.partition(".")[0] == item.__module__.partition(".")[0]]
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    has_constructor = is_record or ("__init__" in members and members["__init__"].__module__ != "typing")  # a Protocol
    if has_constructor and options.get("merge_init_into_class", True):
        public.parameters = list(inspect.signature(item).parameters.values())
        public.namespace = vars(sys.modules[item.__module__])
    yield public
    shown = options.get("members", True)
    for key in shown or () if shown is not True else [key for key in members if not key.startswith("_")]:
        if isinstance(member := members.get(key), PROPERTIES):
            yield Public(f"{name}.{key}", inspect.getdoc(member) or "")
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield public_function(f"{name}.{key}", getattr(item, key), skipped=int(inspect.isfunction(member)))


def public_function(name, function, skipped=0):
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    return Public(name, inspect.getdoc(function) or "", parameters, inspect.unwrap(function).__globals__)


def documented_parameters(public):
    """The description of each by its name. One entry may have several names, as in `x, y : int`."""
    parts = SECTION_HEADING.split(public.docstring)
    headings = {"Parameters", "Other Parameters"}
    if public.is_record and not headings.intersection(parts[1::2]):
        headings = {"Attributes"}
    text = "".join(body for heading, body in zip(parts[1::2], parts[2::2], strict=True) if heading in headings)
    return {name.strip(" *"): body.strip() for names, body in SECTION_ENTRY.findall(text) for name in names.split(",")}


def annotation_of(parameter, public):
    annotation = parameter.annotation
    return eval(annotation, public.namespace) if isinstance(annotation, str) else annotation


def unpacked_keywords(parameter, public):
    """The keys of the TypedDict in `**keywords: Unpack[...]`."""
    if parameter.kind is parameter.VAR_KEYWORD:
        annotation = annotation_of(parameter, public)
        if typing.get_origin(annotation) is typing.Unpack:
            return set(typing.get_args(annotation)[0].__annotations__)
    return set()


def accepted_names(public):
    return {name for each in public.parameters or () for name in (each.name, *unpacked_keywords(each, public))}


def problems_of(public, by_name):
    """The entry of `**keywords` must name each key in backticks, or a public callable that takes the key."""
    if not public.docstring:
        yield "has no docstring"
        return
    if public.parameters is None:
        return
    documented = documented_parameters(public)
    known = accepted_names(public)
    for name in documented if not public.is_record else ():
        if name not in known:
            yield f"documents {name}, which is no parameter"
    for parameter in public.parameters:
        if parameter.name.startswith("_"):
            continue
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic and annotation_of(parameter, public) in (typing.Any, object, parameter.empty):
            yield f"has the untyped catch-all {parameter}; name its keywords, or use Unpack[...]"
        if keys := unpacked_keywords(parameter, public):
            cited = set(re.findall(r"`(?:zarr_gpu\.)?([\w.]+)=?`", documented.get(parameter.name, "")))
            owner = public.name.rpartition(".")[0]
            others = {name for each in cited for name in (each, f"{owner}.{each}")} & by_name.keys() - {public.name}
            missing = keys.difference(documented, cited, *(accepted_names(by_name[name]) for name in others))
            if missing:
                yield f"does not document {', '.join(sorted(missing))} of **{parameter.name}"
        elif not documented.get(parameter.name):
            yield f"does not document {parameter.name}"


def run_examples(public):
    """Returns the numbers of the examples that failed, and of those that ran."""
    test = doctest.DocTestParser().get_doctest(public.docstring, {"__name__": "example"}, public.name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return runner.run(test)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", action="store_true")
    parser.add_argument("names", nargs="*", default=[""])
    arguments = parser.parse_args()
    os.environ["ZARR_GPU_DEVICE"] = "cpu"
    by_name = {public.name: public for public in public_names()}
    chosen = [public for name, public in by_name.items() if name.startswith(tuple(arguments.names))]
    if arguments.examples:
        results = [run_examples(public) for public in chosen if ">>>" in public.docstring]
        print(f"{sum(result.attempted for result in results)} examples ran")
        return int(any(result.failed for result in results))
    problems = [f"zarr_gpu.{public.name} {problem}" for public in chosen for problem in problems_of(public, by_name)]
    print(*problems, f"{len(chosen)} docstrings checked, with {len(problems)} problems", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
