"""Creates plates, and enters images in their wells.

A well lists an image only once that is whole. The list changes under its document's lock, so any number of processes
may write the images of one plate, and of one well.
"""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Unpack

from zarr_gpu.errors import NodeExistsError
from zarr_gpu.hierarchy.building import Build, create_node
from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.node import edit_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node, find_nodes, from_top
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.reading import Plate
from zarr_gpu.imaging.targets import creation_options, place_for, reopened
from zarr_gpu.metadata.fields import Document, as_object, naming
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import OptionKeywords
from zarr_gpu.stores.ozx import is_ozx
from zarr_gpu.stores.zip import ZipStore

_NAME = re.compile("[A-Za-z0-9]+")
_FIELD_NAME_IN_0_6 = re.compile(r"(?!__)[A-Za-z0-9_.-]+")
# An image lies this far below its plate: row, column and field of view.
_FIELD_DEPTH = 3


def create_plate(
    store: Any,
    wells: Iterable[str],
    *,
    rows: Iterable[str] | None = None,
    columns: Iterable[str | int] | None = None,
    name: str | None = None,
    acquisitions: Iterable[str] = (),
    version: str = "0.5",
    path: str | None = None,
    overwrite: bool = False,
    exist_ok: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> Plate:
    """Create a plate with empty wells, to which `write` adds images.

    Parameters
    ----------
    store : store or Group
        Where to create the plate.
    wells : iterable of str
        The wells that will hold images, each as its row and its column, such as ``"A/1"``.
    rows : iterable of str, optional
        The names of all rows of the physical plate, in order. By default, those of `wells`.
    columns : iterable of str or int, optional
        The names of all columns, likewise.
    name : str, optional
        The plate's name.
    acquisitions : iterable of str, optional
        The names of the rounds in which the plate was imaged. Their ids count from 0.
    version : {"0.4", "0.5", "0.6"}
        The version of OME-Zarr, which the images will have too. 0.4 is Zarr v2.
    path : str, optional
        The plate's path within `store`.
    overwrite : bool
        Replace an array or a group that is there.
    exist_ok : bool
        If a plate with the same wells and version is there, open it. Then every process may make this call.
    storage_options : mapping, optional
        Settings for a store that is given as a URL.
    **options
        The options of the arrays, such as ``device``, as for `open_array`.

    Returns
    -------
    Plate
        The plate, open for writing. It can be pickled and sent to other processes.

    Raises
    ------
    ValueError
        If a name has anything but letters and digits, is given twice, or is not among `rows` or `columns`.
    NodeExistsError
        If something is there, and neither `overwrite` nor `exist_ok` allows it.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> plate = zg.ome.create_plate("screen.ome.zarr", wells=["A/1", "B/2"])
    >>> image = zg.ome.write(plate, np.ones((16, 16), "uint8"), path="B/2/0")
    >>> list(plate["B/2"])
    ['0']
    """
    place, keywords = place_for(store, path, storage_options), dict(options)
    zarr_format = format_at(place, version)
    chosen = creation_options(keywords)
    if keywords:
        raise TypeError(f"create_plate() got an unexpected keyword argument {min(keywords)!r}")
    if overwrite and exist_ok:
        raise ValueError("overwrite replaces a plate and exist_ok keeps it, so only one of them can be True")
    plate = _plate_document(wells, rows, columns, name, acquisitions) | ome.own_version(version, "plate")
    paths = [well["path"] for well in plate["wells"]]
    nodes = {"": group_node(zarr_format, ome.as_attributes(version, {"plate": plate}))}
    nodes |= {well.partition("/")[0]: group_node(zarr_format, {}) for well in paths}
    nodes |= dict.fromkeys(paths, _empty_well(zarr_format, version))
    try:
        Build(place, nodes, overwrite, chosen.durable).run()
    except NodeExistsError:
        if not (exist_ok and _holds_plate(place, version, plate)):
            raise
    return Plate(reopened(place, chosen))


def format_at(place: Place, version: str) -> Format:
    """The Zarr format for a new group of this version. Raises if the place cannot hold it."""
    store = place.store.uncached
    if ome.format_of(version) == 2 and isinstance(store, ZipStore) and is_ozx(store.file):
        raise ValueError(f'{store.file}: an .ozx file holds OME-Zarr 0.5 or later; name it .zip for version "0.4"')
    return ome.format_of(version)


def _plate_document(
    wells: Iterable[str],
    rows: Iterable[str] | None,
    columns: Iterable[str | int] | None,
    name: str | None,
    acquisitions: Iterable[str],
) -> Document:
    for keyword, given in ("wells", wells), ("acquisitions", acquisitions):
        if isinstance(given, str):
            raise TypeError(f"{keyword} is a list of names, not the string {given!r}")
    paths = list(wells)
    if wrong := [path for path in paths if not isinstance(path, str) or path.count("/") != 1]:
        raise ValueError(f'a well is named by its row and its column, such as "A/1", not {wrong[0]!r}')
    if not paths or len(set(paths)) < len(paths):
        raise ValueError("wells must name at least one well, and none twice")
    used_rows, used_columns = zip(*(path.split("/") for path in paths), strict=True)
    row_indexes, column_indexes = _indexes("rows", rows, used_rows), _indexes("columns", columns, used_columns)
    document = {
        "name": "plate" if name is None else ome.parse_text(name, "name"),
        "rows": [{"name": row} for row in row_indexes],
        "columns": [{"name": column} for column in column_indexes],
        "wells": [
            {"path": path, "rowIndex": row_indexes[row], "columnIndex": column_indexes[column]}
            for path, row, column in zip(paths, used_rows, used_columns, strict=True)
        ],
        "field_count": 1,
    }
    rounds = [{"id": id_, "name": ome.parse_text(each, "an acquisition")} for id_, each in enumerate(acquisitions)]
    return document | ({"acquisitions": rounds} if rounds else {})


def _indexes(keyword: str, given: Iterable[str | int] | None, used: Sequence[str]) -> dict[str, int]:
    """The index of each row, or of each column."""
    names = sorted(set(used), key=_natural_order) if given is None else [*map(str, given)]
    if wrong := [name for name in names if not _NAME.fullmatch(name)]:
        raise ValueError(f"the names of {keyword} have only letters and digits, unlike {wrong[0]!r}")
    if len({name.lower() for name in names}) < len(names):  # some file systems ignore case
        raise ValueError(f"the names of {keyword} must differ, and in more than their case: {names}")
    if unknown := set(used) - set(names):
        raise ValueError(f"a well lies in {min(unknown)!r}, which is not among the {keyword} {names}")
    return {name: index for index, name in enumerate(names)}


def _natural_order(name: object) -> list[tuple[bool, int, str]]:
    """Puts 2 before 10, and Z before AA."""
    parts = re.findall("[0-9]+|[^0-9]+", str(name))
    return [(not part.isdigit(), len(part.lstrip("0")), part.lstrip("0")) for part in parts]


def _empty_well(zarr_format: Format, version: str) -> NodeMetadata:
    well: Document = {"images": []} | ome.own_version(version, "well")
    return group_node(zarr_format, ome.as_attributes(version, {"well": well}))


def _part(node: NodeMetadata | None, key: str) -> Document | None:
    """The "plate" or the "well" of a group that is one."""
    part = ome.ome_part(node.attributes).get(key) if node and node.node_type == "group" else None
    return part if isinstance(part, dict) and ("wells" if key == "plate" else "images") in part else None


def _holds_plate(place: Place, version: str, planned: Document) -> bool:
    node = find_node(place, [ome.format_of(version)])
    if node is None or (plate := _part(node, "plate")) is None or ome.version_of(node.attributes, plate) != version:
        return False
    return all(plate.get(key) == planned.get(key) for key in ("rows", "columns", "wells", "acquisitions"))


@dataclass(frozen=True)
class FieldOfView:
    """The place of an image in a well."""

    well: Place
    plate: Place | None  # a well may stand alone
    zarr_format: Format
    version: str
    entry: Document  # in the well's list of images

    def create_well(self, durable: bool) -> None:
        """Another library's plate may list a well that it has not created."""
        if find_node(self.well, [self.zarr_format]) is None:
            with suppress(NodeExistsError):
                create_node(self.well, _empty_well(self.zarr_format, self.version), False, durable)

    def enter(self, durable: bool) -> None:
        """Lists the image in its well, in an order that does not depend on which process was first."""

        def listed(attributes: Document) -> Document:
            well = as_object(ome.ome_part(attributes).get("well"), "well") or ome.own_version(self.version, "well")
            images = list(ome.parse_objects(well.get("images", []), "images"))
            paths = [image.get("path") for image in images]
            if (path := self.entry["path"]) in paths:
                images[paths.index(path)] = images[paths.index(path)] | self.entry
            else:
                images.insert(sum(_natural_order(other) < _natural_order(path) for other in paths), self.entry)
            return ome.with_fields(attributes, self.version, {"well": well | {"images": images}})

        def counted(attributes: Document) -> Document:
            plate = ome.ome_part(attributes)["plate"]
            plate = plate | {"field_count": max(plate["field_count"], count)}
            return ome.with_fields(attributes, self.version, {"plate": plate})

        count = len(ome.ome_part(edit_attributes(self.well, self.zarr_format, listed, durable))["well"]["images"])
        if self.plate is not None:
            stated = (_part(find_node(self.plate, [self.zarr_format]), "plate") or {}).get("field_count")
            if isinstance(stated, int) and stated < count:
                edit_attributes(self.plate, self.zarr_format, counted, durable)


def field_at(place: Place, version: str | None, acquisition: int | None, is_required: bool) -> FieldOfView | None:
    """Finds the well that an image at `place` lies in, however the place was named.

    Raises if the place is within a row of a plate but is no field of view, or if one `is_required` and it is none.
    """
    place = from_top(place)
    above = place.ancestors()[-_FIELD_DEPTH:]
    nodes = find_nodes(above, ZARR_FORMATS)
    for group, node in zip(above, nodes, strict=True):
        if node and (plate := _part(node, "plate")):
            with naming(group.name):
                wells, path = ome.parse_paths(plate, "wells"), place.relative_to(group)
            if path.rpartition("/")[0] in wells:
                return _field(place, group, node, plate, version, acquisition)
            if is_required or any(well.partition("/")[0] == path.partition("/")[0] for well in wells):
                raise ValueError(
                    f"{path!r} is no field of view of the plate {group.name}: the path of one is a well that the "
                    f'plate lists and a name, such as "{wells[0] if wells else "A/1"}/0"'
                )
    if nodes and nodes[-1] and (well := _part(nodes[-1], "well")):
        return _field(place, None, nodes[-1], well, version, acquisition)
    if is_required or acquisition is not None:
        raise ValueError(f'{place.name} is no field of view: its path in a plate is like "A/1/0", and in a well "0"')
    return None


def _field(
    place: Place, plate: Place | None, node: NodeMetadata, part: Document, asked: str | None, acquisition: int | None
) -> FieldOfView:
    """`node` and `part` are the plate's, or else the well's."""
    well, name = place.ancestors()[-1], place.path.rpartition("/")[2]
    with naming((plate or well).name):
        version = ome.writable_version(ome.version_of(node.attributes, part))
        ids = [each.get("id") for each in ome.parse_objects(part.get("acquisitions") or [], "acquisitions")]
    if asked not in (None, version):
        raise ValueError(f"the images of {(plate or well).name} must be of version {version}, not {asked!r}")
    if not (_FIELD_NAME_IN_0_6 if version == "0.6" else _NAME).fullmatch(name):
        others = ', "-", "_" and "."' if version == "0.6" else ""
        raise ValueError(f"in OME-Zarr {version} a field of view is named by letters and digits{others}, not {name!r}")
    acquisition = operator.index(acquisition) if acquisition is not None else ids[0] if len(ids) == 1 else None
    if plate is not None and acquisition not in (ids or [None]):
        raise ValueError(f"acquisition must be one of the ids {ids} of the plate {plate.name}, not {acquisition}")
    entry = {"path": name} | ({} if acquisition is None else {"acquisition": acquisition})
    return FieldOfView(well, plate, node.zarr_format, version, entry)
