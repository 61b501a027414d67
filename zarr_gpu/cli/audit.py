"""What `verify` finds in a hierarchy: bad documents, consolidated copies that are out of date, and damaged chunks."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from zarr_gpu.array import Array
from zarr_gpu.cli.survey import Node, Survey, is_unfinished
from zarr_gpu.codecs.sharding import Sharding
from zarr_gpu.engine.inventory import stored_objects
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import MetadataError, UnfinishedError, ZarrError
from zarr_gpu.hierarchy.catalog import Catalog, find_with_catalog
from zarr_gpu.hierarchy.place import join
from zarr_gpu.hierarchy.stored_arrays import stored_array
from zarr_gpu.hierarchy.unfinished import check_places_finished
from zarr_gpu.options import Options

# Each finds a changed bit by itself.
_CHECKSUMS = {"crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3", "gzip", "zlib", "bz2"}


class Problem(NamedTuple):
    path: str  # of the node, from the root
    kind: str
    key: str | None
    cause: str
    region: list[tuple[int, int]] | None = None


def failure(path: str, error: Exception) -> Problem:
    kind = (
        "metadata"
        if isinstance(error, MetadataError)
        else "unfinished"
        if isinstance(error, UnfinishedError)
        else "unchecked"
    )
    return Problem(path, kind, None, str(error))


def document_problems(survey: Survey) -> Iterator[Problem]:
    paths = sorted(survey.nodes)
    if not is_unfinished((root := survey.nodes[""]).metadata):
        try:
            check_places_finished([(root.place, survey.zarr_format)])  # a group above it may be marked
        except UnfinishedError as error:
            yield failure("", error)
        except ZarrError:  # a damaged document is reported below
            pass
    for path, node in survey.nodes.items():
        if is_unfinished(node.metadata):
            yield Problem(
                path, "unfinished", None, "a job or an append that writes it was interrupted, or is still running"
            )
        if node.error:
            yield failure(path, node.error)
        elif node.array is None or not path:
            try:
                catalog = find_with_catalog(node.place, [survey.zarr_format])[1]
            except ZarrError as error:
                yield failure(path, error)
                continue
            if catalog:
                yield from _stale_entries(survey, path, catalog, _below(path, paths))


def _below(group: str, paths: list[str]) -> set[str]:
    """`paths` is sorted, and "0" is the character after the slash."""
    return set(paths[bisect_left(paths, f"{group}/") : bisect_left(paths, f"{group}0")] if group else paths[1:])


def _stale_entries(survey: Survey, group: str, catalog: Catalog, present: set[str]) -> Iterator[Problem]:
    """Readers believe the copy, so they would miss a member or misread its chunks."""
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
    """Only those belong in a copy that have its format, and groups all the way up."""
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


def _meaning(stored: StoredArray) -> Hashable:
    """What decides the values that are read. Writers spell the same documents differently in their copies."""
    metadata, layout = stored.metadata, stored.layout
    fill = repr(metadata.fill) if metadata.dtype.hasobject else metadata.fill.tobytes()
    levels = tuple((level.axes, level.index_at_start, level.index_chain.signature) for level in layout.levels)
    return metadata.shape, metadata.dtype, metadata.key_encoding, fill, layout.grids, levels, layout.chain.signature


def has_checksum(array: Array) -> bool:
    stages = array._opened.layout.chain.stages
    within_shards = [spec for stage in stages if isinstance(stage, Sharding) for spec in stage.specs]
    return any(_is_checksum(stage.name, stage.configuration) for stage in stages) or any(
        _is_checksum(spec.name.removeprefix("numcodecs."), spec.configuration) for spec in within_shards
    )


def _is_checksum(name: str, configuration: Mapping[str, Any]) -> bool:
    return name in _CHECKSUMS or (name == "zstd" and bool(configuration.get("checksum")))


def listed_bytes(array: Array) -> int:
    """0 where it cannot be had from a listing."""
    with suppress(ZarrError):
        return sum(int(objects.sizes.sum()) for objects in stored_objects(array._stored, most_probes=0))
    return 0
