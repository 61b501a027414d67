"""Decode every stored chunk, and list each damaged chunk, shard index and metadata document.

Changes nothing. The time follows what is stored, however large the arrays' shapes.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_store
from zarr_gpu.cli.audit import Problem, document_problems, failure, has_checksum, listed_bytes
from zarr_gpu.cli.output import DONE, FOUND_PROBLEMS, counted, size_text
from zarr_gpu.cli.survey import Survey, place_of
from zarr_gpu.engine.verify import verify
from zarr_gpu.errors import ZarrError
from zarr_gpu.hierarchy.place import join
from zarr_gpu.limits import MiB

# JSON is printed only at the end, so that an error can take its place. Past this size it waits in a file.
_SPOOL_BYTES = 8 * MiB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)


def run(arguments: argparse.Namespace) -> int:
    root = place_of(arguments)
    survey = Survey(root, own_documents=True)
    arrays = {path: node.array for path, node in survey.nodes.items() if node.array is not None}
    totals = Counter(arrays=len(arrays), chunks=0, stored_bytes=0, problem_count=0)
    totals["arrays_without_checksum"] = sum(not has_checksum(array) for array in arrays.values())
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES, "w+") as spool:
        for problem in _problems(survey, arrays, totals):
            if arguments.json:
                spool.write(", " * bool(totals["problem_count"]) + output.json_text(problem._asdict()))
            else:
                output.say(_line(problem), over_bar=True)
            totals["problem_count"] += 1
        if arguments.json:
            _print_json({"store": root.name, **totals}, spool)
        else:
            _print_summary(totals)
    return FOUND_PROBLEMS if totals["problem_count"] else DONE


def _problems(survey: Survey, arrays: dict[str, Array], totals: Counter[str]) -> Iterator[Problem]:
    yield from document_problems(survey)
    total_bytes = sum(map(listed_bytes, arrays.values())) if output.shows_progress() else 0
    with output.tally("verify", total_bytes) as add:
        for path, array in arrays.items():
            try:
                for step in verify(array._stored):
                    totals.update(chunks=step.chunks, stored_bytes=step.stored_bytes)
                    yield from (Problem(path, *finding) for finding in step.findings)
                    add(step.stored_bytes)
            except (ZarrError, MemoryError) as error:
                yield failure(path, error)


def _line(problem: Problem) -> str:
    region = f" [{', '.join(f'{start}:{stop}' for start, stop in problem.region)}]" if problem.region else ""
    return f"{problem.kind:<10} {join(problem.path, problem.key or '') or '.'}{region}: {problem.cause}"


def _print_json(summary: dict[str, object], problems: IO[str]) -> None:
    print(output.json_text(summary).removesuffix("}"), end=', "problems": [')
    problems.seek(0)
    shutil.copyfileobj(problems, sys.stdout)
    print("]}")


def _print_summary(totals: Counter[str]) -> None:
    verdict = counted(totals["problem_count"], "problem") if totals["problem_count"] else "No problems"
    amount = f"{counted(totals['chunks'], 'chunk')} ({size_text(totals['stored_bytes'])})"
    output.say(f"{verdict} in {amount} of {counted(totals['arrays'], 'array')}.")
    if count := totals["arrays_without_checksum"]:
        output.say(
            f"No checksum in {counted(count, 'array')}: damage that still decodes to the right size is not seen."
        )
