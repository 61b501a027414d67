"""An entry of "multiscales" in any version: the levels of an image, its axes, and where its items lie.

- 0.1 and 0.2 state only the levels' paths, and 0.3 adds the names of the axes.
- 0.4 and 0.5 give each level a list of transformations, and may add a list that follows for all levels.
- 0.6 names coordinate systems. Each level has one transformation into the same "intrinsic" system, and the list for all
  levels leads from there to other systems.

Only the paths are parsed at once, so that nothing else can stand between a user and the pixels.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.metadata import Axis, Vector
from zarr_gpu.metadata.fields import Document, as_list, invalid

TRANSFORMATIONS, SYSTEMS = "coordinateTransformations", "coordinateSystems"
#: The name of the intrinsic coordinate system in what we write.
INTRINSIC = "physical"


@dataclass(frozen=True)
class Placement:
    """The centre of the item at `index` lies at `index * scale + translation`."""

    scale: Vector
    translation: Vector

    @classmethod
    def identity(cls, rank: int) -> "Placement":
        return cls((1.0,) * rank, (0.0,) * rank)

    def then(self, other: "Placement") -> "Placement":
        """This transformation followed by the other."""
        scaled = map(operator.mul, self.translation, other.scale)
        return Placement(
            tuple(map(operator.mul, self.scale, other.scale)), tuple(map(operator.add, scaled, other.translation))
        )

    def coarser(self, factors: Sequence[int]) -> "Placement":
        """The placement of a level whose items each cover this many."""
        return Placement(tuple(map(float, factors)), tuple((factor - 1) / 2 for factor in factors)).then(self)

    def steps(self) -> list[Document]:
        return [{"type": kind, kind: list(getattr(self, kind))} for kind in ("scale", "translation")]


def dataset_document(path: str, steps: list[Document], system: str | None) -> Document:
    """A level's entry in "datasets". From 0.6 on, its steps are one transformation into the named `system`."""
    return {"path": path, TRANSFORMATIONS: steps if system is None else [joined(steps, {"path": path}, system)]}


def joined(steps: list[Document], source: Document, system: str) -> Document:
    """The steps as one transformation of 0.6."""
    step = steps[0] if len(steps) == 1 else {"type": "sequence", "transformations": steps}
    return step | {"input": source, "output": {"name": system}}


def output_name(step: Document) -> str | None:
    """The coordinate system that a transformation leads to. Drafts of 0.6 give the name by itself."""
    output = step.get("output")
    name = output.get("name") if isinstance(output, dict) else output
    return name if isinstance(name, str) else None


class Multiscale:
    """`open_array` opens a level by its path, and is called once for each."""

    def __init__(self, document: Document, open_array: Callable[[str], Array]) -> None:
        self.document, self._open_array = document, open_array
        self.datasets = ome.parse_objects(document.get("datasets"), "datasets")
        if not self.datasets:
            raise invalid("datasets", "a list of levels", self.datasets)
        self.paths = [ome.parse_path(each.get("path"), "a level's path") for each in self.datasets]
        self._arrays: dict[str, Array] = {}

    def array(self, level: int) -> Array:
        path = self.paths[level]
        return self._arrays[path] if path in self._arrays else self._arrays.setdefault(path, self._open_array(path))

    @cached_property
    def intrinsic(self) -> Document | None:
        """The coordinate system that the levels lead to, or None in the form before 0.6."""
        if not self.document.get(SYSTEMS):
            return None
        systems, steps = ome.parse_objects(self.document[SYSTEMS], SYSTEMS), self.own_steps(0)
        name = output_name(steps[-1]) if steps else None
        if named := [system for system in systems if system.get("name") == name]:
            return named[0]
        if self.document.get("axes"):
            return None
        if len(systems) > 1:
            raise invalid("the output of a level", "one of the coordinateSystems", name)
        return systems[0]

    @property
    def system(self) -> str | None:
        """The name of `intrinsic`."""
        return ome.parse_text(self.intrinsic.get("name"), "a coordinate system's name") if self.intrinsic else None

    @property
    def stated_axes(self) -> Any:
        return (self.intrinsic or self.document).get("axes")

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        if self.stated_axes is not None:
            return ome.parse_axes(self.stated_axes)
        first = self.array(0)
        names = [name for name in first.dimension_names or () if name]
        if len(names) != first.ndim:  # four axes have no usual meaning
            names = [*ome.USUAL_AXES[-first.ndim :]] if first.ndim in (2, 3, 5) else [*map(str, range(first.ndim))]
        return tuple(map(Axis.named, names))

    def own_steps(self, level: int) -> list[Document]:
        return ome.parse_objects(self.datasets[level].get(TRANSFORMATIONS) or [], TRANSFORMATIONS)

    def common_steps(self) -> list[Document]:
        """Those that follow each level's own."""
        listed = None if self.intrinsic else self.document.get(TRANSFORMATIONS)
        return ome.parse_objects(listed or [], TRANSFORMATIONS)

    def own_placement(self, level: int, scale_only: bool = False) -> Placement:
        """Without the common steps. A level that states none has the scale that its shape implies."""
        if steps := self.own_steps(level):
            return _composed(steps, len(self.axes), scale_only)
        if level % len(self.paths) == 0:
            return Placement.identity(len(self.axes))
        shapes = [self.array(each).shape for each in range(level % len(self.paths) + 1)]
        if any(len(shape) != len(self.axes) for shape in shapes):
            raise MetadataError(f"its levels have the shapes {shapes}, and it has {len(self.axes)} axes")
        scale = (
            math.prod(itertools.starmap(_factor, itertools.pairwise(sizes))) for sizes in zip(*shapes, strict=True)
        )
        return Placement(tuple(scale), (0.0,) * len(self.axes)).then(self.own_placement(0, scale_only))

    def placement(self, level: int, scale_only: bool = False) -> Placement:
        """With `scale_only` the translations are left out, so that they cannot be at fault."""
        return self.own_placement(level, scale_only).then(_composed(self.common_steps(), len(self.axes), scale_only))


def _factor(finer: int, coarser: int) -> float:
    """A whole number if rounding an odd edge up or down explains the lengths."""
    if not (finer and coarser):
        return 1.0
    factors = (1, 2, max(round(finer / coarser), 1))
    return next((float(each) for each in factors if coarser in (finer // each, -(-finer // each))), finer / coarser)


def _composed(steps: list[Document], rank: int, scale_only: bool) -> Placement:
    if len(outputs := set(filter(None, map(output_name, steps)))) > 1:
        raise UnsupportedError(f"it lies in several coordinate systems, {sorted(outputs)!r:.80}, so no one scale holds")
    placement = Placement.identity(rank)
    for step in _flattened(steps):
        if not (scale_only and step.get("type") == "translation"):
            placement = placement.then(_placement_of(step, rank))
    return placement


def _flattened(steps: list[Document]) -> Iterator[Document]:
    for step in steps:
        if step.get("type") == "sequence":
            yield from _flattened(ome.parse_objects(step.get("transformations"), "a sequence's transformations"))
        else:
            yield step


def _placement_of(step: Document, rank: int) -> Placement:
    kind, identity = step.get("type"), Placement.identity(rank)
    is_in_array = "path" in step and str(kind) not in step
    if kind == "identity":
        return identity
    if kind == "scale" and not is_in_array:
        return Placement(ome.parse_vector(step.get(kind), rank, kind), identity.translation)
    if kind == "translation" and not is_in_array:
        return Placement(identity.scale, ome.parse_vector(step.get(kind), rank, kind))
    if kind == "affine" and not is_in_array and len(rows := as_list(step.get(kind), kind)) == rank:
        matrix = [ome.parse_vector(row, rank + 1, "each row of affine") for row in rows]
        if not any(any(row[:axis] + row[axis + 1 : rank]) for axis, row in enumerate(matrix)):
            return Placement(tuple(row[axis] for axis, row in enumerate(matrix)), tuple(row[-1] for row in matrix))
    raise UnsupportedError(
        f"its transformation {step!r:.80} is no scale or translation given as numbers, so it has no scale and "
        "translation; its arrays can still be read"
    )
