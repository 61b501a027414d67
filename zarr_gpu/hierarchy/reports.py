"""Formats the text of `info` and `tree`."""

from collections.abc import Iterator, Mapping

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import parse_array


class Report(str):
    """Text that an interactive prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def printable(text: str) -> str:
    """Escape control characters, so that a stored name cannot steer a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def table(rows: Mapping[str, object]) -> Report:
    """Align labels and values in two columns, leaving out the values that are None."""
    width = max(map(len, rows))
    lines = [f"{label:<{width}} : {printable(str(value))}" for label, value in rows.items() if value is not None]
    return Report("\n".join(lines))


def describe_bytes(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 6)
    if power < 1 or count >> 80:
        return str(count)
    return f"{count} ({count / (1 << 10 * power):.1f} {' KMGTPE'[power]}iB)"


def tree(root_name: str, nodes: Nodes, max_nodes: int) -> Report:
    """Draw a hierarchy. `nodes` has parents first, so the ones that are left out are the deepest."""
    members: dict[str, list[str]] = {}
    for path in list(nodes)[:max_nodes]:
        members.setdefault(path.rpartition("/")[0], []).append(path)

    def lines(parent: str, indent: str) -> Iterator[str]:
        for path in members.get(parent, ()):
            is_last = path == members[parent][-1]
            yield indent + ("└── " if is_last else "├── ") + printable(path.rpartition("/")[2] + _summary(nodes[path]))
            yield from lines(path, indent + ("    " if is_last else "│   "))

    rest = [f"... and {len(nodes) - max_nodes} more"] if len(nodes) > max_nodes else []
    return Report("\n".join([printable(root_name), *lines("", ""), *rest]))


def _summary(node: NodeMetadata) -> str:
    if node.node_type == "group":
        return ""
    try:
        metadata = parse_array(node, "")
    except (MetadataError, UnsupportedError) as error:
        return f" (cannot be opened: {str(error).removeprefix('/')})"
    return f" {metadata.shape} {metadata.dtype}"
