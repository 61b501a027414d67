"""What has run so far, and its two files."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.gpu_report.goals import GOALS, TIMES_THE_FASTEST_PEER, Goal
from benchmarks.gpu_report.outcomes import FAILED, PASSED, SKIPPED, Outcome
from benchmarks.markdown import quantity, ratio, table_head, table_line
from benchmarks.results import OURS, ZARR_BEST, Result, Timing, write_whole

_COLUMNS = {"zarr-python": ZARR_BEST, "zarrs": "zarrs", "tensorstore": "tensorstore"}
_SLOWEST_TESTS = 20


@dataclass
class Report:
    stem: Path
    conditions: str
    outcomes: list[Outcome] = field(default_factory=list)
    test_seconds: float = 0
    results: dict[str, Result] = field(default_factory=dict)  # by the goal's name
    failed_rows: dict[str, str] = field(default_factory=dict)  # with the cause
    finished: bool = False

    @property
    def markdown_path(self) -> Path:
        return self.stem.with_name(f"{self.stem.name}.md")

    @property
    def json_path(self) -> Path:
        return self.stem.with_name(f"{self.stem.name}.json")

    @property
    def has_failures(self) -> bool:
        return bool(self.failed_rows or self._tests(FAILED))

    def save(self) -> None:
        write_whole(self.json_path, json.dumps(self._document(), indent=1))
        write_whole(self.markdown_path, "\n".join(self._markdown()) + "\n")

    def line_of(self, goal: Goal) -> str:
        if (result := self.results.get(goal.name)) is None:
            state = "**failed**" if goal.name in self.failed_rows else "not run"
            return table_line(goal.name, *["-"] * (len(_COLUMNS) + 3), state)
        timings = result.timings[OURS], *map(result.timing, _COLUMNS.values())
        figures = [quantity(result, timing) if timing else "-" for timing in timings]
        wanted, verdict = quantity(result, Timing(goal.seconds(result))), "yes" if goal.is_met(result) else "**no**"
        return table_line(goal.name, *figures, ratio(result.speedup()), wanted, verdict)

    def _tests(self, status: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    def _document(self) -> dict[str, object]:
        """`benchmarks.render` reads it too."""
        slowest = sorted(self.outcomes, key=lambda outcome: -outcome.seconds)[:_SLOWEST_TESTS]
        return {
            "conditions": self.conditions,
            "finished": self.finished,
            "results": [asdict(result) for result in self.results.values()],
            "failed_rows": self.failed_rows,
            "tests": {
                "seconds": self.test_seconds,
                PASSED: len(self._tests(PASSED)),
                FAILED: {outcome.test: outcome.detail for outcome in self._tests(FAILED)},
                SKIPPED: {outcome.test: outcome.detail for outcome in self._tests(SKIPPED)},
                "slowest": {outcome.test: outcome.seconds for outcome in slowest},
            },
        }

    def _markdown(self) -> Iterator[str]:
        yield f"# GPU report\n\n{self.conditions}"
        if not self.finished:
            yield "\n**This run has not finished.**"
        yield "\n## Goals\n"
        yield f"A goal is met at its figure and {TIMES_THE_FASTEST_PEER} times the fastest peer's speed.\n"
        yield from table_head("", OURS, *_COLUMNS, "to the fastest peer", "goal", "met")
        yield from map(self.line_of, GOALS)
        yield "\n## Tests\n"
        yield from self._test_summary() if self.outcomes else ["They were not run."]
        failures = [*self.failed_rows.items(), *((outcome.test, outcome.detail) for outcome in self._tests(FAILED))]
        if failures:
            yield "\n## Failures"
            yield from ("\n" + textwrap.indent(f"{name}\n{cause}", "    ") for name, cause in failures)

    def _test_summary(self) -> Iterator[str]:
        counts = ", ".join(f"{len(self._tests(status)):,} {status}" for status in (PASSED, FAILED, SKIPPED))
        yield f"{counts}, in {self.test_seconds:.0f} s.\n"
        files = defaultdict[str, list[str]](list)
        for outcome in self._tests(SKIPPED):
            files[" ".join(outcome.detail.split())].append(outcome.test.partition("::")[0])
        yield from table_head("Skipped", "Why", "Where")
        for reason, names in sorted(files.items()):
            yield table_line(str(len(names)), reason, ", ".join(sorted(set(names))))
