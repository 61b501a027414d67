"""The names of the metadata files, and the parser for each format."""

from zarr_gpu.metadata import n5, v2, v3
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.model import ArrayMetadata, Format, NodeMetadata

V3_FILE = "zarr.json"
V2_ARRAY_FILE = ".zarray"
V2_GROUP_FILE = ".zgroup"
V2_ATTRIBUTES_FILE = ".zattrs"
V2_CONSOLIDATED_FILE = ".zmetadata"
N5_FILE = "attributes.json"

_ARRAY_PARSERS = {2: v2.parse_array, 3: v3.parse_array, "n5": n5.parse_array}


def file_of(zarr_format: Format, node_type: str) -> str:
    """Return the name of the file that makes a folder a node."""
    if zarr_format == 2:
        return V2_ARRAY_FILE if node_type == "array" else V2_GROUP_FILE
    return V3_FILE if zarr_format == 3 else N5_FILE


def parse_array(node: NodeMetadata, folder: str) -> ArrayMetadata:
    """Parse an array's metadata in any format. `folder` names the array in errors."""
    with naming(f"{folder}/{file_of(node.zarr_format, 'array')}"):
        metadata = _ARRAY_PARSERS[node.zarr_format](node)
    metadata.fill.flags.writeable = False
    return metadata


def check_group(node: NodeMetadata, folder: str) -> None:
    if node.zarr_format == 3:
        with naming(f"{folder}/{V3_FILE}"):
            v3.check_group(node)
