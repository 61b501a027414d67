"""The attributes of OME-Zarr, as plain values and back. https://ngff.openmicroscopy.org/0.5/

Version 0.5 is Zarr v3 and keeps them under "ome". Version 0.4 is Zarr v2 and keeps them at the top.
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

FORMATS: dict[str, Format] = {"0.4": 2, "0.5": 3}
_TYPES_BY_NAME = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
# The specification's names for the usual symbols. Viewers know only those.
UNITS_BY_SYMBOL = {"m": "meter", "cm": "centimeter", "mm": "millimeter", "nm": "nanometer", "pm": "picometer"}
UNITS_BY_SYMBOL |= dict.fromkeys(["um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron"], "micrometer")
_WINDOW = ("min", "max", "start", "end")


@dataclass(frozen=True)
class Axis:
    """An axis of an image, such as `Axis("x", "space", "micrometer")`."""

    name: str
    type: str | None = None  # "space", "time", "channel", or one's own
    unit: str | None = None

    @classmethod
    def named(cls, name: str) -> "Axis":
        """With the type that t, c, z, y or x implies."""
        return cls(name, _TYPES_BY_NAME.get(name.lower()))


@dataclass(frozen=True)
class Channel:
    """How a viewer shows a channel. `color` is RRGGBB in hexadecimal."""

    label: str | None = None
    color: str = "FFFFFF"
    window: tuple[float, float] | None = None  # the values that are shown as darkest and brightest
    limits: tuple[float, float] | None = None  # the least and greatest values


@dataclass(frozen=True)
class Placement:
    """The centre of the item at `index` lies at `index * scale + translation`."""

    scale: Vector
    translation: Vector

    def coarser(self, factors: Sequence[int]) -> "Placement":
        """Of a level whose items each cover this many."""
        axes = list(zip(self.scale, self.translation, factors, strict=True))
        return Placement(tuple(s * f for s, _, f in axes), tuple(t + s * (f - 1) / 2 for s, t, f in axes))


def ome_part(attributes: Mapping[str, Any]) -> Document:
    return attributes["ome"] if isinstance(attributes.get("ome"), dict) else dict(attributes)


def version_of(attributes: Mapping[str, Any], part: Document) -> str:
    """In 0.4 each part may state it, and a "version" beside them is the user's own."""
    version = ome_part(attributes).get("version", "0.5") if "ome" in attributes else part.get("version", "0.4")
    if not (isinstance(version, str) and version in FORMATS):
        raise UnsupportedError(f"OME-Zarr version {version!r:.40} is not supported; {' and '.join(FORMATS)} are")
    return version


def as_attributes(version: str, fields: Document) -> Document:
    return {"ome": {"version": version} | fields} if version == "0.5" else fields


def format_of(version: str) -> Format:
    if version not in FORMATS:
        raise ValueError(f"version must be one of {', '.join(map(repr, FORMATS))}, not {version!r}")
    return FORMATS[version]


def own_version(version: str, part: str) -> Document:
    """What a part states of the version: every part does in 0.4, and plates and wells still do in 0.5."""
    return {"version": version} if version == "0.4" or (version == "0.5" and part in ("plate", "well")) else {}


def with_fields(attributes: Document, version: str, fields: Document) -> Document:
    """The attributes with these fields of OME-Zarr set, and all else kept."""
    if "ome" in attributes and version != "0.4":
        return attributes | {"ome": ome_part(attributes) | fields}
    return attributes | as_attributes(version, fields)


def parse_paths(document: Document, key: str) -> list[str]:
    return [parse_path(each.get("path"), f"a path in {key}") for each in parse_objects(document.get(key), key)]


def parse_path(value: Any, field: str) -> str:
    """Always below the group that states it."""
    try:
        if isinstance(value, str) and not value.startswith(("/", "\\")) and (path := normal_path(value)):
            return path
    except ValueError:
        pass
    raise invalid(field, "a path below this group", value)


def parse_objects(value: Any, field: str) -> list[Document]:
    return [as_object(item, f"each of {field}") for item in as_list(value, field)]


def parse_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise invalid(field, "a string", value)
    return value


def _optional_text(value: Any, field: str) -> str | None:
    return None if value is None else parse_text(value, field)


def parse_vector(value: Any, rank: int, field: str) -> Vector:
    is_list = isinstance(value, list) and len(value) == rank
    if not (is_list and all(type(item) in (int, float) and abs(item) <= sys.float_info.max for item in value)):
        raise invalid(field, f"{rank} finite numbers", value)
    return tuple(map(float, value))


def parse_axes(value: Any) -> tuple[Axis, ...]:
    return tuple(
        Axis(
            parse_text(axis.get("name"), "an axis's name"),
            *(_optional_text(axis.get(key), f"an axis's {key}") for key in ("type", "unit")),
        )
        for axis in parse_objects(value, "axes")
    )


def check_axes(axes: Sequence[Axis]) -> None:
    """What the specification asks of those that are written."""
    kinds = "".join({"time": "t", "space": "s"}.get(axis.type or "", "c") for axis in axes)
    if not re.fullmatch("t?c?s{2,3}", kinds) or len({axis.name for axis in axes}) < len(axes):
        raise ValueError(
            "axes must have distinct names, and be time (optional), then channels (optional), then two or three of "
            f"space, not {[(axis.name, axis.type) for axis in axes]}"
        )


def axes_documents(axes: Sequence[Axis]) -> list[Document]:
    return [{key: value for key, value in asdict(axis).items() if value is not None} for axis in axes]


def parse_placement(rank: int, *lists: Any) -> Placement:
    """All the transformations of `lists`, one after another."""
    scale, translation = (1.0,) * rank, (0.0,) * rank
    for step in (step for steps in lists for step in parse_objects(steps, "coordinateTransformations")):
        kind = step.get("type")
        if kind == "identity":
            continue
        if kind not in ("scale", "translation") or (kind not in step and "path" in step):
            raise UnsupportedError(f"only scales and translations given as numbers are supported, not {step!r:.80}")
        vector = parse_vector(step.get(kind), rank, kind)
        if kind == "scale":
            scale, translation = (tuple(map(float.__mul__, old, vector)) for old in (scale, translation))
        else:
            translation = tuple(map(float.__add__, translation, vector))
    return Placement(scale, translation)


def placement_documents(placement: Placement) -> list[Document]:
    return [{"type": kind, kind: list(getattr(placement, kind))} for kind in ("scale", "translation")]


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
    color = color if _is_color(color) else Channel.color
    return Channel(label if isinstance(label, str) else None, color, pair("start", "end"), pair("min", "max"))


def _is_color(color: Any) -> bool:
    return isinstance(color, str) and re.fullmatch("[0-9A-Fa-f]{6}", color) is not None


def channel_document(channel: Channel, type_limits: tuple[float, float]) -> Document:
    if not _is_color(channel.color):
        raise ValueError(f'a channel\'s color is six hexadecimal digits, such as "00FF00", not {channel.color!r}')
    limits = channel.limits or type_limits
    window = parse_vector([*map(float, (*limits, *(channel.window or limits)))], 4, "a channel's limits and window")
    label = {} if channel.label is None else {"label": parse_text(channel.label, "a channel's label")}
    return label | {"color": channel.color, "active": True, "window": dict(zip(_WINDOW, window, strict=True))}
