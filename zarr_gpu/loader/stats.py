"""How long the training loop waited for the loader, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field

STAGES = ("plan", "fetch", "decode", "mix", "transform")


def shared_out(seconds: float, weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {stage: seconds * weight / total for stage, weight in weights.items()} if total else {}


@dataclass
class Stats:
    """Of one epoch. Nothing can be read ahead of its first batch, so that wait is counted apart."""

    batches: int = 0
    startup_seconds: float = 0.0
    #: In the loop's body.
    working_seconds: float = 0.0
    #: For the later batches, by the stage that held them up.
    waiting_by_stage: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))

    @property
    def waiting_seconds(self) -> float:
        return sum(self.waiting_by_stage.values())

    @property
    def waiting_share(self) -> float:
        """Of a step."""
        return self.waiting_seconds and self.waiting_seconds / (self.waiting_seconds + self.working_seconds)

    @property
    def cause(self) -> str | None:
        """The stage with the most waiting."""
        return max(STAGES, key=self.waiting_by_stage.__getitem__) if self.waiting_seconds else None

    def __str__(self) -> str:
        cause = f", most of all for {self.cause}" if self.cause else ""
        return (
            f"{self.batches} batches; the first took {self.startup_seconds:.3f} s, and then the loop waited "
            f"{self.waiting_seconds:.3f} s ({self.waiting_share:.1%} of its time){cause}"
        )

    def count(self, waited_seconds: float, stage_seconds: Mapping[str, float]) -> None:
        if self.batches:
            for stage, seconds in shared_out(waited_seconds, stage_seconds).items():
                self.waiting_by_stage[stage] += seconds
        else:
            self.startup_seconds = waited_seconds
        self.batches += 1
