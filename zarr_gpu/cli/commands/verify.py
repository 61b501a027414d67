"""Decode every stored chunk, and list each damaged chunk, shard index, metadata document and link.

Changes nothing. The time follows what is stored, however large the arrays' shapes.
"""

import argparse
import shutil
import sys
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_store
from zarr_gpu.cli.output import DONE, FOUND_PROBLEMS, counted, size_text
from zarr_gpu.cli.survey import Node, Survey, is_unfinished, place_of
from zarr_gpu.codecs.sharding import Sharding
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import stored_objects
from zarr_gpu.engine.verify import verify
from zarr_gpu.errors import MetadataError, NodeNotFoundError, UnfinishedError, UnsupportedError, ZarrError
from zarr_gpu.hierarchy.links import LinkResolver, Target
from zarr_gpu.hierarchy.nodes import Catalog, find_with_catalog
from zarr_gpu.hierarchy.place import join, stored_array
from zarr_gpu.hierarchy.unfinished import check_places_finished
from zarr_gpu.limits import MiB
from zarr_gpu.options import Options

# The codecs that notice a changed bit by themselves.
_CHECKSUMS = {"crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3", "gzip", "zlib", "bz2"}
# JSON is printed only at the end, so that an error can take its place. Past this size it waits in a file.
_SPOOL_BYTES = 8 * MiB


class Problem(NamedTuple):
    path: str  # of the node, from the root
    kind: str
    key: str | None
    cause: str
    region: list[tuple[int, int]] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)


def run(arguments: argparse.Namespace) -> int:
    root = place_of(arguments)
    survey = Survey(root, own_documents=True)
    arrays = {path: node.array for path, node in survey.nodes.items() if node.array is not None}
    totals = Counter(arrays=len(arrays), chunks=0, stored_bytes=0, problem_count=0)
    totals["arrays_without_checksum"] = sum(not _has_checksum(array) for array in arrays.values())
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
    yield from _metadata_problems(survey)
    yield from _broken_links(survey)
    total_bytes = sum(map(_listed_bytes, arrays.values())) if output.shows_progress() else 0
    with output.tally("verify", total_bytes) as add:
        for path, array in arrays.items():
            try:
                for step in verify(array._context):
                    totals.update(chunks=step.chunks, stored_bytes=step.stored_bytes)
                    yield from (Problem(path, *finding) for finding in step.findings)
                    add(step.stored_bytes)
            except (ZarrError, MemoryError) as error:
                yield _problem_from(path, error)


def _line(problem: Problem) -> str:
    region = f" [{', '.join(f'{start}:{stop}' for start, stop in problem.region)}]" if problem.region else ""
    return f"{problem.kind:<10} {join(problem.path, problem.key or '') or '.'}{region}: {problem.cause}"


def _problem_from(path: str, error: Exception) -> Problem:
    kinds = {MetadataError: "metadata", UnfinishedError: "unfinished"}
    kind = next((name for error_type, name in kinds.items() if isinstance(error, error_type)), "unchecked")
    return Problem(path, kind, None, str(error))


def _metadata_problems(survey: Survey) -> Iterator[Problem]:
    paths = sorted(survey.nodes)
    if not is_unfinished((root := survey.nodes[""]).metadata):
        try:
            check_places_finished([(root.place, survey.zarr_format)])  # a group above it may be marked
        except UnfinishedError as error:
            yield _problem_from("", error)
        except ZarrError:  # damaged metadata is reported below
            pass
    for path, node in survey.nodes.items():
        if is_unfinished(node.metadata):
            yield Problem(
                path, "unfinished", None, "a job or an append that writes it was interrupted, or is still running"
            )
        if node.error:
            yield _problem_from(path, node.error)
        elif node.array is None or not path:
            try:
                catalog = find_with_catalog(node.place, [survey.zarr_format])[1]
            except ZarrError as error:
                yield _problem_from(path, error)
                continue
            if catalog:
                yield from _stale_entries(survey, path, catalog, _below(path, paths))


def _broken_links(survey: Survey) -> Iterator[Problem]:
    """Yield the links of an NWB file that lead nowhere. One that leads to another file is valid, and not followed."""
    resolver = LinkResolver([survey.zarr_format], known=[Target(n.place, n.metadata) for n in survey.nodes.values()])
    nodes = {path: node.metadata for path, node in survey.nodes.items()}
    for path, link in resolver.links_below(survey.nodes[""].place, nodes):
        try:
            with suppress(UnsupportedError):
                resolver.resolve(link.group, link.place)
        except (MetadataError, NodeNotFoundError) as error:
            yield Problem(path, "metadata", None, str(error))


def _below(group: str, paths: list[str]) -> set[str]:
    """Return the paths below a group. `paths` is sorted, and "0" is the character after the slash."""
    return set(paths[bisect_left(paths, f"{group}/") : bisect_left(paths, f"{group}0")] if group else paths[1:])


def _stale_entries(survey: Survey, group: str, catalog: Catalog, present: set[str]) -> Iterator[Problem]:
    """Yield the errors in a group's consolidated metadata, which would make its readers miss or mistake members."""
    copied = {join(group, path) for path in catalog.nodes if path}
    for path in sorted(copied | present):
        if path not in present:
            cause = "has it, and the store does not"
        elif survey.nodes[path].error or (path not in copied and not _is_member(survey, path, group)):
            continue
        elif path not in copied:
            cause = "lacks it"
        elif not _agrees(survey.nodes[path], catalog):
            cause = "differs from its own document"
        else:
            continue
        yield Problem(path, "stale", None, f"the consolidated metadata of {catalog.root.name} {cause}")


def _is_member(survey: Survey, path: str, group: str) -> bool:
    """Return whether a node belongs in a group's consolidated metadata: it has its format, and only groups above."""
    parent = path.rpartition("/")[0]
    if survey.nodes[path].metadata.zarr_format != survey.zarr_format or parent not in survey.nodes:
        return False
    return parent == group or (survey.nodes[parent].array is None and _is_member(survey, parent, group))


def _agrees(node: Node, catalog: Catalog) -> bool:
    copy = catalog.find(node.place)
    if copy is None or copy.node_type != node.metadata.node_type:
        return False
    if node.array is None:
        return True
    try:
        return _meaning(stored_array(node.place, copy, Options())) == _meaning(node.array._opened)
    except ZarrError:
        return False


def _meaning(context: ArrayContext) -> Hashable:
    """Return what decides the values that are read, since writers spell the same metadata differently."""
    metadata, layout = context.metadata, context.layout
    fill = repr(metadata.fill) if metadata.dtype.hasobject else metadata.fill.tobytes()
    levels = tuple((level.axes, level.index_at_start, level.index_chain.signature) for level in layout.levels)
    return metadata.shape, metadata.dtype, metadata.key_encoding, fill, layout.grids, levels, layout.chain.signature


def _has_checksum(array: Array) -> bool:
    stages = array._opened.layout.chain.stages
    within_shards = [spec for stage in stages if isinstance(stage, Sharding) for spec in stage.specs]
    return any(_is_checksum(stage.name, stage.configuration) for stage in stages) or any(
        _is_checksum(spec.name.removeprefix("numcodecs."), spec.configuration) for spec in within_shards
    )


def _is_checksum(name: str, configuration: Mapping[str, Any]) -> bool:
    return name in _CHECKSUMS or (name == "zstd" and bool(configuration.get("checksum")))


def _listed_bytes(array: Array) -> int:
    """Return the stored bytes by a listing, or 0 if there is none."""
    with suppress(ZarrError):
        return sum(int(objects.sizes.sum()) for objects in stored_objects(array._context, most_probes=0))
    return 0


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
