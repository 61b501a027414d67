"""Show a store's tree: each array's layout, its compression ratio, and whether it decodes on a GPU.

Needs no GPU, and reads no chunk unless --statistics is given. With --crop, it also shows the layout that would serve
such reads better.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_device, add_store, crop_within, lengths, whole_number
from zarr_gpu.cli.layouts import best_chunks, crop_cost, large_read_route
from zarr_gpu.cli.output import DONE, FOUND_PROBLEMS, counted, size_text
from zarr_gpu.cli.survey import Node, Survey, place_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import BadIndex, Objects, StoredRanges, stored_chunks, stored_objects
from zarr_gpu.engine.verify import MAX_PROBES
from zarr_gpu.errors import DeviceError, ZarrError
from zarr_gpu.hierarchy.new_layout import SHARD_BYTES
from zarr_gpu.imaging.statistics import has_statistics, statistics
from zarr_gpu.metadata.grid import RegularAxis
from zarr_gpu.tables import Shape
from zarr_gpu.threads import parallel_map

Facts = dict[str, Any]

# A quick look at an array stops after listing this many objects, or asking for this many where there is no listing.
QUICK_OBJECTS, _QUICK_PROBES = 20_000, 256
# Of each batch of shards, it reads this many indexes.
_QUICK_INDEXES = 32
# A smaller saving is not worth a copy.
_WORTHWHILE = 1.25
# The text shows this much of a node's attributes; JSON has them all.
_ATTRIBUTE_CHARACTERS = 100
# Arrays of a remote store that are looked at together.
_MOST_AT_ONCE = 16
_PERCENTILES = (1, 50, 99)


def layout_facts(array: Array) -> Facts:
    layout = array._opened.layout
    return {
        "shape": array.shape,
        "dtype": "str" if array.dtype.kind == "T" else str(array.dtype),
        "bytes": None if array.dtype.hasobject else array.nbytes,
        "fill_value": array.metadata.document.get("fill_value"),
        "dimension_names": array.dimension_names,
        "chunks": layout.grid.largest_shape,
        "shards": layout.grids[0].largest_shape if layout.levels else None,
        "rectilinear": not layout.grids[0].is_regular,
        "codecs": [_codec_name(stage.name, stage.configuration) for stage in layout.chain.stages],
        "gpu": _gpu_facts(array),
    }


def _codec_name(name: str, configuration: dict[str, Any]) -> str:
    if name == "blosc":
        return f"blosc({configuration['cname']}, {configuration['shuffle']})"
    return name


def _gpu_facts(array: Array) -> Facts | None:
    if not array.size:
        return None
    if not Gpu.holds(array.dtype):
        return {"decodes": False, "chosen": False, "reason": "CuPy cannot hold this type, so reads give NumPy arrays"}
    route = large_read_route(array._opened, "auto")
    forced = large_read_route(array._opened, "device") if route.decoder is None else route
    reason = forced.reason if forced.decoder is None else route.reason
    return {"decodes": forced.decoder is not None, "chosen": route.decoder is not None, "reason": reason}


def storage_facts(array: Array, exact: bool, on_listed: Callable[[int], None]) -> Facts:
    """What the store holds. The ratio is of the stored chunks less their padding, so gaps do not raise it."""
    count, stored_bytes, decoded_bytes, is_complete, is_sampled = 0, 0, 0.0, True, False
    try:
        context = array._context
        for objects in stored_objects(context, MAX_PROBES if exact else _QUICK_PROBES):
            if count >= QUICK_OBJECTS and not exact:
                is_complete = False
                break
            step = 1 if exact or not context.layout.levels else -(-len(objects.sizes) // _QUICK_INDEXES)
            sample, batch_bytes = objects.take(slice(None, None, step)), int(objects.sizes.sum())
            decoded_bytes += sum(_decoded_bytes(context, sample)) * batch_bytes / max(int(sample.sizes.sum()), 1)
            count, stored_bytes = count + len(objects.sizes), stored_bytes + batch_bytes
            is_sampled |= step > 1
            on_listed(batch_bytes)
    except ZarrError as error:
        return {"error": str(error)}
    return {
        "objects": count,
        "grid_objects": math.prod(array.metadata.grid.counts(array.shape)),
        "bytes": stored_bytes,
        "complete": is_complete,
        "ratio": decoded_bytes / stored_bytes if decoded_bytes and not array.dtype.hasobject else None,
        "ratio_is_estimate": is_sampled or not is_complete,
    }


def _decoded_bytes(context: ArrayContext, objects: Objects) -> Iterator[float]:
    grid, shape = context.layout.grid, np.array(context.metadata.shape, np.int64)
    for found in stored_chunks(context, context.store, StoredRanges.of(context, objects)):
        if isinstance(found, BadIndex):
            raise ZarrError(f"{found.key}: {found.cause}; zarr-gpu verify lists all damage")
        inside = np.minimum(grid.shapes_of(grid.chunks_at(found.origins)), shape - found.origins)
        yield float(inside.prod(axis=1, dtype=float).sum()) * context.metadata.dtype.itemsize


def crop_facts(array: Array, crop: Shape, gpu: Facts) -> Facts:
    """What a read of this shape costs, and a `better` layout, which is None where the present one serves it well."""
    shape, item_bytes, grid = array.shape, array.dtype.itemsize, array._opened.layout.grid
    crop = crop_within(crop, shape)
    typical = [
        axis.length if isinstance(axis, RegularAxis) else -(-size // count)
        for axis, size, count in zip(grid.axes, shape, grid.counts(shape), strict=True)
    ]
    if (wanted_bytes := math.prod(crop) * item_bytes) >> 63:
        raise ValueError(f"a crop of {crop} is larger than any memory")
    chunks = best_chunks(shape, crop, item_bytes)
    now, then = crop_cost(shape, typical, crop, item_bytes), crop_cost(shape, chunks, crop, item_bytes)
    needs_codec = Gpu.holds(array.dtype) and not gpu["decodes"]
    better = {
        "chunks": chunks,
        "sharded": array.nbytes > SHARD_BYTES,
        "compressor": "zstd" if needs_codec else None,
        "chunks_read": then.chunks,
        "amplification": then.decoded_bytes / wanted_bytes,
    }
    return {
        "shape": crop,
        "chunks_read": now.chunks,
        "amplification": now.decoded_bytes / wanted_bytes,
        "better": better if needs_codec or now.total > _WORTHWHILE * then.total else None,
    }


def value_facts(array: Array, device: str) -> Facts:
    """The statistics of all values, which takes reading them."""
    try:
        with output.progress("statistics") as report:
            found = statistics(array, percentiles=_PERCENTILES, device=device, progress=report)
    except DeviceError:
        raise
    except (ZarrError, ValueError) as error:
        return {"error": str(error)}
    names = list(map(str, _PERCENTILES))
    return {name: getattr(found, name).item() for name in ("count", "min", "max", "mean", "std")} | {
        "percentiles": dict(zip(names, found.percentiles.tolist(), strict=True)),
        "percentile_errors": dict(zip(names, found.percentile_errors.tolist(), strict=True)),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--crop", type=lengths, metavar="SHAPE", help="of the reads that you plan, as in 1,all,256")
    parser.add_argument("--depth", type=whole_number, metavar="N", help="levels of the tree to show (default: all)")
    text = f"list every object and read every shard index (default: about {QUICK_OBJECTS:,} objects an array)"
    parser.add_argument("--exact", action="store_true", help=text)
    text = "read every array of numbers, and show its limits, mean, deviation and percentiles"
    parser.add_argument("--statistics", action="store_true", help=text)
    add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    root = place_of(arguments)
    survey = Survey(root, arguments.depth)
    if arguments.crop and (array := survey.nodes[""].array) is not None:
        crop_within(arguments.crop, array.shape)
    at_once = min(root.store.concurrency or 1, _MOST_AT_ONCE)
    with output.tally("info") as on_listed:
        nodes = parallel_map(lambda item: _describe(*item, arguments, on_listed), list(survey.nodes.items()), at_once)
    for facts, node in zip(nodes, survey.nodes.values(), strict=True):
        if arguments.statistics and node.array is not None and has_statistics(node.array.dtype):
            facts["statistics"] = value_facts(node.array, arguments.device)
    document = {
        "store": root.name,
        "zarr_format": survey.zarr_format,
        "consolidated": survey.catalog is not None,
        "consolidated_error": survey.catalog_error and str(survey.catalog_error),
        "nodes": nodes,
    }
    output.show(arguments.json, document, _lines(document))
    has_errors = any(node["error"] or "error" in (node.get("statistics") or {}) for node in nodes)
    return FOUND_PROBLEMS if survey.catalog_error or has_errors else DONE


def _describe(path: str, node: Node, arguments: argparse.Namespace, on_listed: Callable[[int], None]) -> Facts:
    facts: Facts = {
        "path": path,
        "type": node.metadata.node_type if node.metadata.document or not node.error else None,
        "error": node.error and str(node.error),
        "attributes": node.metadata.attributes,
    }
    if (array := node.array) is None:
        return facts
    facts |= layout_facts(array) | {"stored": storage_facts(array, arguments.exact, on_listed), "crop": None}
    facts["statistics"] = None
    if arguments.crop and array.size and array.ndim >= len(arguments.crop) and not array.dtype.hasobject:
        facts["crop"] = crop_facts(array, arguments.crop, facts["gpu"])
        if better := facts["crop"]["better"]:
            better["command"] = _copy_command(arguments.store, node.place.path, better)
    return facts


def _copy_command(store: str, path: str, better: Facts) -> str:
    source = output.without_credentials(store)
    words = ["zarr-gpu", "copy", f"./{source}" if source.startswith("-") else source, "rechunked.zarr"]
    words += [f"--path={path}"] if path else []
    words += ["--chunks", ",".join(map(str, better["chunks"])), "--shards", "auto" if better["sharded"] else "none"]
    words += ["--compressor", better["compressor"], "--no-filters"] if better["compressor"] else []
    return output.shell_command(words)


def _lines(document: Facts) -> Iterator[str]:
    members: dict[str, list[Facts]] = {}
    for node in document["nodes"][1:]:
        members.setdefault(node["path"].rpartition("/")[0], []).append(node)

    def branch(node: Facts, title: str, indent: str) -> Iterator[str]:
        below = members.get(node["path"], [])
        yield f"{title}  {_headline(node)}"
        for label, text in _details(node):
            yield f"{indent}{'│' if below else ' '} {label:<7} {text}"
        for member in below:
            twig, stem = ("└── ", "    ") if member is below[-1] else ("├── ", "│   ")
            yield from branch(member, indent + twig + member["path"].rpartition("/")[2], indent + stem)

    kind = "N5" if document["zarr_format"] == "n5" else f"Zarr v{document['zarr_format']}"
    yield from branch(
        document["nodes"][0], f"{document['store']}  [{kind}{', consolidated' * document['consolidated']}]", ""
    )
    if document["consolidated_error"]:
        yield f"The consolidated metadata cannot be used: {document['consolidated_error']}"


def _headline(node: Facts) -> str:
    if "shape" not in node:
        return node["type"] or "unknown"
    size = "" if node["bytes"] is None else f", {size_text(node['bytes'])}"
    return f"{node['shape']} {node['dtype']}{size}"


def _details(node: Facts) -> Iterator[tuple[str, str]]:
    if node["error"]:
        yield "ERROR", node["error"]
    if "shape" in node:
        if node["dimension_names"]:
            yield "axes", ", ".join(name or "-" for name in node["dimension_names"])
        yield "layout", _layout(node)
        yield "stored", _stored(node["stored"], "shard" if node["shards"] is not None else "chunk")
        if node["statistics"]:
            yield from _values(node["statistics"])
        if node["gpu"]:
            yield "GPU", _gpu(node["gpu"])
        if node["crop"]:
            yield from _crop(node["crop"])
    if node["attributes"]:
        text = json.dumps(node["attributes"], ensure_ascii=False)
        yield "attrs", text if len(text) <= _ATTRIBUTE_CHARACTERS else text[:_ATTRIBUTE_CHARACTERS] + "..."


def _layout(node: Facts) -> str:
    varying = "up to " * node["rectilinear"]
    grids = (
        f"{varying}{node['chunks']}"
        if node["shards"] is None
        else f"{node['chunks']} in shards of {varying}{node['shards']}"
    )
    return f"chunks of {grids}; {' + '.join(node['codecs']) or 'uncompressed'}"


def _stored(stored: Facts, noun: str) -> str:
    if "error" in stored:
        return f"unknown: {stored['error']}"
    text = f"{size_text(stored['bytes'])} in {stored['objects']:,} of {counted(stored['grid_objects'], noun)}"
    ratio = f", ratio {'about ' * stored['ratio_is_estimate']}{stored['ratio']:,.2f}" if stored["ratio"] else ""
    return text + ratio if stored["complete"] else f"more than {text}{ratio} (--exact lists them all)"


def _values(found: Facts) -> Iterator[tuple[str, str]]:
    def number(value: float) -> str:
        return f"{value:.6g}" if isinstance(value, float) else str(int(value))

    if "error" in found:
        yield "values", f"unknown: {found['error']}"
    elif not found["count"]:
        yield "values", "none, or only NaN"
    else:
        moments = ", ".join(f"{name} {number(found[name])}" for name in ("min", "max", "mean", "std"))
        percentiles = ", ".join(f"{percent}%: {number(value)}" for percent, value in found["percentiles"].items())
        error = max(found["percentile_errors"].values())
        yield "values", f"count {found['count']:,}, {moments}"
        yield "", f"percentiles {percentiles} ({f'to within {error:.2g}' if error else 'exact'})"


def _gpu(gpu: Facts) -> str:
    if not gpu["decodes"]:
        return f"does not decode on the GPU: {gpu['reason']}"
    return "decodes on the GPU" if gpu["chosen"] else f'can decode on the GPU (decode="device"), but {gpu["reason"]}'


def _crop(crop: Facts) -> Iterator[tuple[str, str]]:
    def cost(facts: Facts) -> str:
        return f"{facts['chunks_read']:,.1f} chunks, {facts['amplification']:,.1f} bytes decoded per byte wanted"

    better = crop["better"]
    yield "crop", f"{crop['shape']} takes {cost(crop)}{'' if better else '; this layout serves it well'}"
    if better:
        codec = f" and {better['compressor']}, for the GPU" if better["compressor"] else ""
        yield "better", f"chunks of {better['chunks']}{codec}: {cost(better)}"
        yield "", better["command"]
