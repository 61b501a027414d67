"""One plain model of an array, whichever format it was stored in."""

import re
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape, Table, Values

Format: TypeAlias = Literal[2, 3, "n5"]


@dataclass(frozen=True)
class CodecSpec:
    """A codec as the metadata names it, before it is bound to an array."""

    name: str
    configuration: dict[str, Any] = field(default_factory=dict)
    must_understand: bool = True


@dataclass(frozen=True)
class KeyEncoding:
    """How the coordinates of a chunk become its key."""

    name: Literal["default", "v2", "n5"]
    separator: str

    def keys(self, prefix: str, chunks: Table) -> list[str]:
        """Return the key of each row of grid coordinates. `prefix` is empty or ends in a slash."""
        parts = ["c"] * (self.name == "default") + ["%d"] * chunks.shape[1]
        template = prefix.replace("%", "%%") + (self.separator.join(parts) or "0")
        rows = chunks[:, ::-1] if self.name == "n5" else chunks
        return [template % tuple(row) for row in rows.tolist()]

    def pattern(self, rank: int) -> re.Pattern[str]:
        """Return a pattern for the chunk keys without the array's prefix, with a group for each coordinate."""
        parts = ["c"] * (self.name == "default") + ["(0|[1-9][0-9]*)"] * rank
        return re.compile(re.escape(self.separator).join(parts) or "0")


@dataclass(frozen=True, eq=False)
class ArrayMetadata:
    """An array's parsed metadata.

    `codecs` is in encoding order. For v3 it is the document's list. For v2 it is `transpose` if the order is F, then
    each filter and the compressor as `numcodecs.<id>`. For N5 it is one `n5` codec, configured by `compression`.
    """

    format: Format
    shape: Shape
    dtype: np.dtype[Any]  # in native byte order; StringDType for text and object for other variable-length items
    stored_dtype: np.dtype[Any]  # with the byte order that a v2 or N5 document gives; `dtype` in v3
    grid: ChunkGrid  # of stored objects: shards, where there are any
    key_encoding: KeyEncoding
    fill: Values  # 0-d, of `dtype`; zero or empty where the document has null
    codecs: tuple[CodecSpec, ...]
    dimension_names: tuple[str | None, ...] | None
    attributes: dict[str, Any]
    document: dict[str, Any]  # in its standard form, with the fields that we do not know
    is_stored: bool = True  # False while the shape is only planned

    @property
    def zarr_format(self) -> Format:
        return self.format

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self.document)


@dataclass(frozen=True, eq=False)
class NodeMetadata:
    """An array's or a group's metadata document and attributes. For a group there is no more to know."""

    zarr_format: Format
    node_type: Literal["array", "group"]
    document: dict[str, Any]
    attributes: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self.document)
