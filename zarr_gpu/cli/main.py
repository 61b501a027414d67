"""Finds the commands, runs one, and turns a user's mistake into a line of text."""

import argparse
import importlib
import io
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from zarr_gpu import __version__
from zarr_gpu.cli import commands, output
from zarr_gpu.cli.output import FAILED, MISUSED
from zarr_gpu.errors import ZarrError

# What a wrong argument, path or store raises. Anything else is a fault of ours, and keeps its traceback.
_MISTAKES = (ZarrError, OSError, ValueError, MemoryError)
_EXIT_CODES = "Exit codes: 0 done, 1 failed, 2 wrong command line, 3 done and found problems, 130 interrupted."


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise _UsageError(" ".join(map(output.without_credentials, message.split(" "))))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `zarr-gpu` command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except OSError as error:
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # the reader has left, as `head` does
            return 128 + signal.SIGPIPE
        return _fail(False, "OSError", f"cannot write the output: {error}", FAILED)
    return status


def _run(argv: Sequence[str]) -> int:
    as_json = "--json" in argv
    try:
        arguments = _parse(argv)
        return int(arguments.run(arguments))
    except _UsageError as error:
        raise SystemExit(_fail(as_json, "UsageError", str(error), MISUSED)) from None
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
        return _fail(True, "KeyboardInterrupt", "interrupted", status) if as_json else status
    except BrokenPipeError:
        raise
    except _MISTAKES as error:
        return _fail(as_json, type(error).__name__, _with_options(str(error)) or "out of memory", FAILED)


def _with_options(message: str) -> str:
    """Replace the Python keywords in the library's advice by the command's options."""
    return re.sub(r"\bzarr_format=(?=[23])", "--zarr-format ", message).replace("overwrite=True", "--overwrite")


def _fail(as_json: bool, kind: str, message: str, status: int) -> int:
    if as_json:
        print(output.json_text({"error": {"type": kind, "message": message}}))
    else:
        output.note(message)
    return status


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("zarr-gpu", description="Read and write Zarr in GPU memory.", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", required=True)
    names = [found.name for found in pkgutil.iter_modules(commands.__path__)]
    for name in set(argv[:1]).intersection(names) or names:  # importing the others would only delay it
        command = importlib.import_module(f"{commands.__name__}.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(
            name, help=summary, description=command.__doc__, epilog=_EXIT_CODES, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print one JSON object, for an error too")
        subparser.set_defaults(run=command.run, parser=subparser)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:  # only an option's name is repeated, since what follows it may be a credential
        names = [word.partition("=")[0] if word[:2] == "--" else word[:2] for word in unknown if word[:1] == "-"]
        arguments.parser.error(f"unknown option {names[0]}" if names else "too many arguments")
    return arguments
