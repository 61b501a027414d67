"""Show a store's tree: each array's layout, its compression ratio, and whether it decodes on a GPU.

Needs no GPU, and reads no chunk. With --crop, also the layout that would serve such reads better.
"""

import argparse
import json
from collections.abc import Callable, Iterator

from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_store, crop_within, lengths, whole_number
from zarr_gpu.cli.facts import QUICK_OBJECTS, Facts, crop_facts, layout_facts, storage_facts
from zarr_gpu.cli.output import DONE, FOUND_PROBLEMS, counted, size_text
from zarr_gpu.cli.survey import Node, Survey, place_of
from zarr_gpu.threads import parallel_map

# The text shows this much of a node's attributes; JSON has them all.
_ATTRIBUTE_CHARACTERS = 100
# Arrays of a remote store that are looked at together.
_MOST_AT_ONCE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--crop", type=lengths, metavar="SHAPE", help="of the reads that you plan, as in 1,all,256")
    parser.add_argument("--depth", type=whole_number, metavar="N", help="levels of the tree to show (default: all)")
    text = f"list every object and read every shard index (default: about {QUICK_OBJECTS:,} objects an array)"
    parser.add_argument("--exact", action="store_true", help=text)


def run(arguments: argparse.Namespace) -> int:
    root = place_of(arguments)
    survey = Survey(root, arguments.depth)
    if arguments.crop and (array := survey.nodes[""].array) is not None:
        crop_within(arguments.crop, array.shape)
    at_once = min(root.store.concurrency or 1, _MOST_AT_ONCE)
    with output.tally("info") as on_listed:
        nodes = parallel_map(lambda item: _describe(*item, arguments, on_listed), list(survey.nodes.items()), at_once)
    document = {
        "store": root.name,
        "zarr_format": survey.zarr_format,
        "consolidated": survey.catalog is not None,
        "consolidated_error": survey.catalog_error and str(survey.catalog_error),
        "nodes": nodes,
    }
    output.show(arguments.json, document, _lines(document))
    return FOUND_PROBLEMS if survey.catalog_error or any(node["error"] for node in nodes) else DONE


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
