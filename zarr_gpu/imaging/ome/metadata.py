"""The attributes of OME-Zarr, as plain values and back: versions, paths, axes and channels.

Up to 0.4 the format is Zarr v2, the attributes lie at the top of a group's, and each part states the version. From 0.5
on it is Zarr v3, and they lie under "ome" with one version for all.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.hierarchy.place import normal_path
from zarr_gpu.metadata.fields import Document, as_list, as_object, invalid
from zarr_gpu.metadata.model import Format

Vector: TypeAlias = tuple[float, ...]

#: The versions that are written.
FORMATS: dict[str, Format] = {"0.4": 2, "0.5": 3, "0.6": 3}
#: The keys that say what a group is. A plate from bioformats2raw has two of them, and the first counts.
KINDS = ("plate", "multiscales", "well", "labels", "bioformats2raw.layout", "scene")
USUAL_AXES = "tczyx"
#: The specification's names for the usual symbols. Viewers know only those.
UNITS_BY_SYMBOL = {"m": "meter", "cm": "centimeter", "mm": "millimeter", "nm": "nanometer", "pm": "picometer"}
UNITS_BY_SYMBOL |= dict.fromkeys(["um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron"], "micrometer")

# The versions that are read, with any suffix, as in "0.6.dev4", "0.6rc0" and "0.5-dev-spatialdata".
_VERSION = re.compile(r"0\.[1-6](?![0-9])")
_TYPES_BY_NAME = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_WINDOW = ("min", "max", "start", "end")


@dataclass(frozen=True)
class Axis:
    """An axis of an image.

    Parameters
    ----------
    name : str
        Its name, such as ``"x"``.
    type : str, optional
        ``"space"``, ``"time"``, ``"channel"``, or a type of your own.
    unit : str, optional
        The unit of its scale and translation, such as ``"micrometer"``.
    """

    name: str
    type: str | None = None
    unit: str | None = None

    @classmethod
    def named(cls, name: str) -> "Axis":
        """Make an axis with the type that its name implies.

        Parameters
        ----------
        name : str
            t is time, c is channel, and z, y and x are space. Any other name gives no type.

        Returns
        -------
        Axis
        """
        return cls(name, _TYPES_BY_NAME.get(name.lower()))


@dataclass(frozen=True)
class Channel:
    """How a viewer shows one channel of an image.

    Parameters
    ----------
    label : str, optional
        The channel's name.
    color : str
        Red, green and blue as six hexadecimal digits.
    window : tuple of float, optional
        The values that are shown darkest and brightest. By default `limits` are written.
    limits : tuple of float, optional
        The least and the greatest value. By default those of the integer type are written, or 0 and 1 for floats.
    """

    label: str | None = None
    color: str = "FFFFFF"
    window: tuple[float, float] | None = None
    limits: tuple[float, float] | None = None


def is_wrapped(attributes: Mapping[str, Any]) -> bool:
    """Whether the fields of OME-Zarr lie under "ome". Beside those of an older version, that key is the user's own."""
    inner = attributes.get("ome")
    return isinstance(inner, dict) and (bool(inner.keys() & KINDS) or not attributes.keys() & KINDS)


def ome_part(attributes: Mapping[str, Any]) -> Document:
    """The fields of OME-Zarr among a group's attributes."""
    return dict(attributes["ome"] if is_wrapped(attributes) else attributes)


def version_of(attributes: Mapping[str, Any], part: Document) -> str:
    """The version, without its suffix, of `part`: the group's plate, well or multiscale image."""
    stated = attributes["ome"].get("version", "0.5") if is_wrapped(attributes) else part.get("version")
    if stated is None:
        return "0.1" if "datasets" in part and not part.keys() & {"axes", "coordinateSystems"} else "0.4"
    if not (match := _VERSION.match(str(stated))):
        raise UnsupportedError(f"OME-Zarr version {stated!r:.40} is not supported; 0.1 to 0.6 are")
    return match[0]


def writable_version(version: str) -> str:
    """The version for a new member of a group that has this one."""
    return max(version, min(FORMATS))


def format_of(version: str) -> Format:
    """The Zarr format of a version that a user has asked for."""
    if version not in FORMATS:
        raise ValueError(f"version must be one of {', '.join(map(repr, FORMATS))}, not {version!r}")
    return FORMATS[version]


def own_version(version: str, key: str) -> Document:
    """What the part under `key` states of the version: every part does in 0.4, and plates and wells do in 0.5."""
    return {"version": version} if version == "0.4" or (version == "0.5" and key in ("plate", "well")) else {}


def as_attributes(version: str, fields: Document) -> Document:
    """The attributes of a group with these fields of OME-Zarr."""
    return fields if version == "0.4" else {"ome": {"version": version} | fields}


def with_fields(attributes: Document, version: str, fields: Document) -> Document:
    """The attributes with these fields of OME-Zarr set, where the group has its others, and all else kept."""
    if is_wrapped(attributes) and (version != "0.4" or attributes["ome"].keys() & KINDS):
        return attributes | {"ome": {"version": version} | attributes["ome"] | fields}
    return attributes | (fields if attributes.keys() & KINDS else as_attributes(version, fields))


def parse_path(value: Any, field: str) -> str:
    """A path that stays below the group that states it."""
    try:
        is_relative = isinstance(value, str) and not value.startswith(("/", "\\"))
        if is_relative and (path := normal_path(value.removeprefix("./"))):
            return path
    except ValueError:
        pass
    raise invalid(field, "a path below this group", value)


def parse_paths(document: Document, key: str) -> list[str]:
    """The path of each object in the list under `key`."""
    return [parse_path(each.get("path"), f"a path in {key}") for each in parse_objects(document.get(key), key)]


def parse_objects(value: Any, field: str) -> list[Document]:
    return [as_object(item, f"each of {field}") for item in as_list(value, field)]


def parse_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise invalid(field, "a string", value)
    return value


def parse_names(plate: Document, key: str) -> tuple[str, ...]:
    """The names of a plate's "rows" or "columns". Some writers give numbers."""
    names = (each.get("name") for each in parse_objects(plate.get(key), key))
    return tuple(str(name) if type(name) is int else parse_text(name, f"a name in {key}") for name in names)


def parse_vector(value: Any, rank: int, field: str) -> Vector:
    is_list = isinstance(value, list) and len(value) == rank
    if not (is_list and all(type(item) in (int, float) and abs(item) <= sys.float_info.max for item in value)):
        raise invalid(field, f"{rank} finite numbers", value)
    return tuple(map(float, value))


def parse_axes(value: Any) -> tuple[Axis, ...]:
    """Each is an object, or in 0.3 a name."""
    return tuple(Axis.named(axis) if isinstance(axis, str) else _axis(axis) for axis in as_list(value, "axes"))


def _axis(value: Any) -> Axis:
    axis = as_object(value, "each of axes")
    optional = (
        None if axis.get(key) is None else parse_text(axis[key], f"an axis's {key}") for key in ("type", "unit")
    )
    return Axis(parse_text(axis.get("name"), "an axis's name"), *optional)


def check_axes(axes: Sequence[Axis]) -> None:
    """Raises unless the specification allows an image to be written with these axes."""
    kinds = "".join({"time": "t", "space": "s"}.get(axis.type or "", "c") for axis in axes)
    if not re.fullmatch("t?c?s{2,3}", kinds) or len({axis.name for axis in axes}) < len(axes):
        raise ValueError(
            "axes must have distinct names, and be time (optional), then channels (optional), then two or three of "
            f"space, not {[(axis.name, axis.type) for axis in axes]}"
        )


def axes_documents(axes: Sequence[Axis]) -> list[Document]:
    return [{key: value for key, value in asdict(axis).items() if value is not None} for axis in axes]


def parse_channels(omero: Any) -> tuple[Channel, ...]:
    """These are only hints for display, and writers are careless with them, so what is amiss is left out."""
    channels = omero.get("channels") if isinstance(omero, dict) else None
    listed = channels if isinstance(channels, list) else []
    return tuple(_channel(each if isinstance(each, dict) else {}) for each in listed)


def _channel(document: Document) -> Channel:
    def pair(low: str, high: str) -> Any:
        try:
            window = as_object(document.get("window"), "window")
            return parse_vector([window.get(low), window.get(high)], 2, "window")
        except MetadataError:
            return None

    label, color = document.get("label"), str(document.get("color")).removeprefix("#")
    label = str(label) if type(label) in (str, int) else None
    return Channel(label, color if _is_color(color) else Channel.color, pair("start", "end"), pair("min", "max"))


def _is_color(color: Any) -> bool:
    return isinstance(color, str) and re.fullmatch("[0-9A-Fa-f]{6}", color) is not None


def channel_document(channel: Channel, type_limits: tuple[float, float]) -> Document:
    if not _is_color(channel.color):
        raise ValueError(f'a channel\'s color is six hexadecimal digits, such as "00FF00", not {channel.color!r}')
    limits = channel.limits or type_limits
    window = parse_vector([*map(float, (*limits, *(channel.window or limits)))], 4, "a channel's limits and window")
    label = {} if channel.label is None else {"label": parse_text(channel.label, "a channel's label")}
    return label | {"color": channel.color, "active": True, "window": dict(zip(_WINDOW, window, strict=True))}
