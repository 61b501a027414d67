"""Prints the commands' output and progress, escaped so that stored text can steer neither a terminal nor a shell."""

import json
import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from zarr_gpu.hierarchy.reports import printable
from zarr_gpu.imaging.progress import Bar, Report

DONE, FAILED, MISUSED, FOUND_PROBLEMS = range(4)
# Work that is over sooner needs no progress bar.
_QUIET_SECONDS = 0.5


def say(line: str, over_bar: bool = False) -> None:
    """Print a line. With `over_bar`, first erase a progress bar that is on the same terminal."""
    if over_bar and shows_progress() and sys.stdout.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    print(printable(line))


def note(message: str) -> None:
    """Print a line on stderr."""
    print(printable(f"zarr-gpu: {message}"), file=sys.stderr)


def show(as_json: bool, document: dict[str, Any], lines: Iterable[str]) -> None:
    """Print a command's result, as JSON or as lines of text."""
    if as_json:
        print(json_text(document))
    else:
        for line in lines:
            say(line)


def json_text(value: Any) -> str:
    return json.dumps(_strict(value), allow_nan=False)


def _strict(value: Any) -> Any:
    """Replace NaN and infinities, which attributes may hold and JSON has no numbers for, by Zarr's strings."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def without_credentials(location: str) -> str:
    if "://" not in location:
        return location
    from zarr_gpu.stores.remote.secrets import public

    return public(location)


def shell_command(words: Iterable[str]) -> str:
    """Quote words so that a shell reads them back as they are."""
    return " ".join(shlex.quote(word) if word.isprintable() else _as_escapes(word) for word in words)


def _as_escapes(word: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\!" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"


def size_text(nbytes: int) -> str:
    power = (nbytes.bit_length() - 1) // 10
    if power > 6:
        return f"about 2^{nbytes.bit_length()} bytes"
    return f"{nbytes} B" if power < 1 else f"{nbytes / (1 << 10 * power):.1f} {' KMGTPE'[power]}iB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shows_progress() -> bool:
    return sys.stderr.isatty()


@contextmanager
def progress(label: str) -> Iterator[Report]:
    """Yield a function of the bytes done and of all bytes, which draws a bar if stderr is a terminal."""
    due = time.monotonic() + _QUIET_SECONDS if shows_progress() else math.inf
    with closing(Bar(label)) as bar:
        yield lambda done, total: bar(done, total) if time.monotonic() >= due else None


@contextmanager
def tally(label: str, total_bytes: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function of the bytes just done, for threads to share. It draws a bar, or without a total a count."""
    lock, done_bytes = threading.Lock(), 0

    def add(nbytes: int) -> None:
        nonlocal done_bytes
        with lock:
            done_bytes += nbytes
            advance(done_bytes, total_bytes and max(total_bytes, done_bytes))

    with progress(label) as advance:
        yield add
