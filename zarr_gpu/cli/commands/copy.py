"""Copy an array or a whole hierarchy, from Zarr v2, v3, N5 or a zip file, into another format or layout.

Memory is bounded. What is not given is kept from the source; a change of format gives zstd.
"""

import argparse
import re
from typing import Any

from zarr_gpu.api.opening import open as open_node
from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_device, add_storage_options, add_store, json_value, lengths, whole_number
from zarr_gpu.cli.output import DONE
from zarr_gpu.cli.survey import is_unfinished, open_location, place_of
from zarr_gpu.errors import MetadataError, NodeExistsError
from zarr_gpu.hierarchy.creation import format_for
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.imaging.copying import run_copy
from zarr_gpu.imaging.ome.conversion import format_for_version
from zarr_gpu.imaging.ome.metadata import FORMATS
from zarr_gpu.imaging.running import Run
from zarr_gpu.metadata.model import Format

_COMPRESSOR = re.compile(r"(zstd|gzip|blosc-(?:lz4|lz4hc|zstd))(?::(-?[0-9]{1,6}))?")
_COMPRESSORS = "zstd, gzip, blosc-lz4, blosc-lz4hc or blosc-zstd, each with an optional :LEVEL; none; or JSON"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser, "SOURCE")
    parser.add_argument("target", metavar="TARGET", help="a new folder, zip file or URL")
    add_storage_options(parser, "TARGET", "--target-option")
    unset = argparse.SUPPRESS
    text = "as in 1,all,256, for the arrays with that many axes; or auto"
    parser.add_argument("--chunks", type=_chunks, default=unset, metavar="SHAPE", help=text)
    text = "a shape, auto or none (default: none with --chunks, and otherwise kept)"
    parser.add_argument("--shards", type=_shards, default=unset, metavar="SHAPE", help=text)
    parser.add_argument("--compressor", type=_compressors, default=unset, metavar="CODEC", help=_COMPRESSORS)
    parser.add_argument("--no-filters", action="store_true", help="drop the source's filters and serializer")
    parser.add_argument("--zarr-format", type=int, choices=(2, 3), help="(default: that of the group above, or 3)")
    parser.add_argument("--ome-version", choices=FORMATS, help="convert OME-Zarr to this version")
    parser.add_argument("--overwrite", action="store_true", help="replace an array or group at TARGET")
    parser.add_argument("--resume", action="store_true", help="go on with this copy if it was interrupted")
    parser.add_argument("--rank", type=whole_number, default=0, metavar="N", help="this job's share, from 0")
    parser.add_argument("--world-size", type=whole_number, default=1, metavar="N", help="jobs that share the copy")
    add_device(parser)


def _chunks(text: str) -> Any:
    return text if text == "auto" else lengths(text)


def _shards(text: str) -> Any:
    return None if text == "none" else _chunks(text)


def _compressors(text: str) -> Any:
    """Parse --compressor, into a dict if one codec was named, and otherwise into the whole list."""
    if text == "none":
        return []
    if text.startswith(("[", "{")):
        codecs = json_value(text, "the codec")
        codecs = codecs if isinstance(codecs, list) else [codecs]
        if all(isinstance(codec, str | dict) for codec in codecs):
            return codecs
    if not (match := _COMPRESSOR.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"expected {_COMPRESSORS}")
    name, _, inner = match[1].partition("-")
    level = {} if match[2] is None else {"clevel" if inner else "level": int(match[2])}
    return {"name": name, "configuration": ({"cname": inner} if inner else {}) | level}


def _layout(arguments: argparse.Namespace, is_array: bool, zarr_format: Format) -> dict[str, Any]:
    layout = {name: getattr(arguments, name) for name in ("chunks", "shards") if name in arguments}
    if is_array:  # one length is for every axis
        layout |= {name: given[0] for name, given in layout.items() if isinstance(given, tuple) and len(given) == 1}
    if "compressor" in arguments:
        codecs = arguments.compressor
        wants_checksum = isinstance(codecs, dict) and zarr_format == 3  # as a new array has by default
        layout["compressors"] = [codecs, "crc32c"] if wants_checksum else codecs
    if arguments.no_filters:
        layout |= {"filters": None, "serializer": "auto"}
    return layout | {"zarr_format": zarr_format}


def _can_record(target: Place, overwrite: bool) -> bool:
    """Return whether a first run will create the target, and so can record its progress there."""
    try:
        node = find_node(target, ZARR_FORMATS)
    except MetadataError:  # a damaged target can be overwritten, but not asked for its records
        return False
    if node and is_unfinished(node) and not overwrite:
        raise NodeExistsError(f"{target.name} is unfinished; --resume goes on, and --overwrite starts anew")
    return node is None or overwrite


def run(arguments: argparse.Namespace) -> int:
    origin = place_of(arguments)
    source = open_node(origin.store, path=origin.path, device=arguments.device)
    target = Place(open_location(arguments.target, arguments.target_option, writable=True), "")
    zarr_format = format_for(target, format_for_version(arguments.ome_version, arguments.zarr_format))
    layout = _layout(arguments, isinstance(source, Array), zarr_format)
    restarts = arguments.world_size == 1 and not arguments.resume and _can_record(target, arguments.overwrite)
    manner = {"resume": arguments.resume or restarts, "rank": arguments.rank, "world_size": arguments.world_size}
    with output.progress("copy") as advance:
        job = Run("copy", advance, restarts=restarts, **manner)
        run_copy(job, source, target.store, None, arguments.overwrite, None, layout, arguments.ome_version)
    share = f"share {arguments.rank} of " if arguments.world_size > 1 else ""
    document = {"source": origin.name, "target": target.name}
    output.show(arguments.json, document, [f"Copied {share}{origin.name} to {target.name}"])
    return DONE
