"""The options that several commands share, and the parsers of their values. No text is ever evaluated."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

from zarr_gpu.tables import Shape

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_JSON_VALUE = re.compile(r'true|false|null|[\[{"].*', re.DOTALL)
# Only these take a number, so that a password or a bucket of digits stays text.
_NUMERIC_OPTION = re.compile(r".*(timeout|seconds|concurrency|retries|size|bytes|port)")


class _Merge(argparse.Action):
    """Merges the dicts of an option that is repeated."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest) | values)


def add_store(parser: argparse.ArgumentParser, metavar: str = "STORE") -> None:
    parser.add_argument("store", metavar=metavar, help="a folder, a zip file or a URL")
    parser.add_argument("--path", default="", help=f"an array or group within {metavar}")
    add_storage_options(parser, metavar, "-O", "--storage-option")


def add_storage_options(parser: argparse.ArgumentParser, subject: str, *flags: str) -> None:
    text = f"for a {subject} that is a URL, such as anon=true; @FILE reads a JSON object of them; may be repeated"
    parser.add_argument(*flags, type=storage_options, action=_Merge, default={}, metavar="NAME=VALUE", help=text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def storage_options(text: str) -> dict[str, Any]:
    """Parse NAME=VALUE or @FILE. The errors never repeat a value, which may be a credential."""
    if text.startswith("@"):
        try:
            options = json_value(Path(text[1:]).read_bytes(), text[1:])
        except OSError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not isinstance(options, dict):
            raise argparse.ArgumentTypeError(f"{text[1:]} must hold a JSON object")
        return options
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError("expected NAME=VALUE or @FILE")
    is_json = _JSON_VALUE.fullmatch(value) or _NUMERIC_OPTION.fullmatch(name)
    return {name: json_value(value, f"the value of {name}") if is_json else value}


def json_value(text: str | bytes, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{subject} is not valid JSON: {error}") from None


def lengths(text: str) -> Shape:
    """Parse a shape such as "64,64,64" or "64x64x64". A whole axis is "all", and is returned as -1."""
    words = [word.strip() for word in re.split("[,x]", text.strip("()[] ").removesuffix(","))]
    if not all(word in ("all", "-1") or (_INTEGER.fullmatch(word) and int(word) > 0) for word in words):
        raise argparse.ArgumentTypeError(f"expected positive lengths or 'all', as in 1,all,256, not {text!r}")
    return tuple(-1 if word == "all" else int(word) for word in words)


def crop_within(crop: Shape, shape: Shape) -> Shape:
    """Cut a crop to the array. As for `read_boxes`, a shorter crop means the trailing axes."""
    if len(crop) > len(shape):
        raise ValueError(f"a crop of {len(crop)} axes does not suit an array of shape {shape}")
    padded = (-1,) * (len(shape) - len(crop)) + crop
    return tuple(size if length < 0 else min(length, size) for length, size in zip(padded, shape, strict=True))


def selection(text: str) -> tuple[Any, ...]:
    """Parse integers, slices and an ellipsis, written as between NumPy's brackets."""
    items = text.strip().removeprefix("[").removesuffix("]").removesuffix(",").split(",")
    return tuple(_index(item.strip()) for item in items)


def _index(text: str) -> Any:
    parts = [part.strip() for part in text.split(":")]
    if text == "...":
        return ...
    if not text or len(parts) > 3 or not all(_INTEGER.fullmatch(part) for part in parts if part):
        raise argparse.ArgumentTypeError(f"{text!r} is no integer, slice or '...'; write it as in 10,:,100:200")
    numbers = [int(part) if part else None for part in parts]
    if numbers[2:] == [0]:
        raise argparse.ArgumentTypeError(f"the step of {text!r} must not be 0")
    return slice(*numbers) if len(numbers) > 1 else numbers[0]


def whole_number(text: str) -> int:
    if not _INTEGER.fullmatch(text) or int(text) < 0:
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def finite_number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise argparse.ArgumentTypeError(f"expected a finite number, not {text!r}")
    return number
