"""What was measured, as plain data that is saved and merged."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "zarr_gpu"
ZARR_DEFAULT, ZARR_BEST = "zarr-python, default", "zarr-python, best"
PEERS = (ZARR_DEFAULT, ZARR_BEST, "zarrs", "tensorstore")


@dataclass(frozen=True)
class Timing:
    seconds: float
    setting: str = ""
    remark: str = ""


@dataclass(frozen=True)
class Result:
    suite: str
    position: int  # among its suite's rows, whichever of them ran
    name: str
    variant: str
    unit: str
    amount: float
    timings: dict[str, Timing]

    @property
    def title(self) -> str:
        return title(self.name, self.variant)

    def timing(self, library: str) -> Timing | None:
        """zarr-python's best may be its default."""
        return self.timings.get(self.fastest([ZARR_DEFAULT, ZARR_BEST] if library == ZARR_BEST else [library]))

    def fastest(self, libraries: Iterable[str]) -> str:
        """Empty if none of them ran."""
        ran = [library for library in libraries if library in self.timings]
        return min(ran, key=lambda library: self.timings[library].seconds, default="")

    def speedup(self, others: Sequence[str] = PEERS, of: str = OURS) -> float | None:
        """How many times as fast `of` was as the fastest of the others."""
        other = self.fastest(others)
        return self.timings[other].seconds / self.timings[of].seconds if other and of in self.timings else None


def title(name: str, variant: str) -> str:
    return f"{name}, {variant}" if variant else name


@dataclass
class Run:
    """The results of one machine, at one size, with one set of packages."""

    conditions: str
    results: dict[tuple[str, str], Result] = field(default_factory=dict)

    def add(self, result: Result) -> None:
        """In place of an earlier result of the same row."""
        self.results[result.suite, result.title] = result

    def merge(self, other: "Run") -> None:
        if other.conditions != self.conditions:
            raise ValueError(f"these runs cannot be merged:\n{self.conditions}\n{other.conditions}")
        self.results |= other.results

    def of_suite(self, suite: str) -> list[Result]:
        return sorted((each for each in self.results.values() if each.suite == suite), key=lambda each: each.position)

    def save(self, path: Path) -> None:
        document = {"conditions": self.conditions, "results": [asdict(result) for result in self.results.values()]}
        write_whole(path, json.dumps(document, indent=1))


def write_whole(path: Path, text: str) -> None:
    """The file stays whole if the process is killed."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text, "utf-8")
    draft.replace(path)


def load(paths: Sequence[Path]) -> Run:
    """Of a row that ran more than once, the last file's result."""
    merged, *others = map(_load, paths)
    for other in others:
        merged.merge(other)
    return merged


def _load(path: Path) -> Run:
    try:
        document = json.loads(path.read_text())
        run = Run(document["conditions"])
        for result in document["results"]:
            timings = {library: Timing(**timing) for library, timing in result["timings"].items()}
            run.add(Result(**result | {"timings": timings}))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} does not hold saved results") from error
    return run
