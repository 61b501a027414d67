"""The summary as a picture: each row's ratio to its fastest peer, on a log axis."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.results import Run
from benchmarks.summary import groups, is_loss

# The background is transparent, and these stand out against both white and near black.
INK, GAIN, LOSS = "#777f88", "#2f86d6", "#e0701a"
MARKERS, SIGNS = "oDs", "●◆■"  # for a line's variants, in turn
LINE_INCHES, PANEL_INCHES = 0.17, 4.7
MOST_TICKS = 6
STYLE = {
    "font.size": 8.5,
    "svg.fonttype": "none",  # text, not outlines
    "svg.hashsalt": "zarr_gpu",  # the same results give the same file
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
}


@dataclass(frozen=True)
class Entry:
    label: str
    speedups: list[float | None]  # none for a heading


def draw(run: Run, path: Path) -> None:
    """In the format of the path's suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = _panels(run)
    speedups = [speedup for panel in panels for entry in panel for speedup in entry.speedups if speedup]
    limits, height = (min(0.5, *speedups) / 1.2, max(2, *speedups) * 1.2), max(map(len, panels))
    with matplotlib.rc_context(STYLE):
        figure = Figure((PANEL_INCHES * len(panels), LINE_INCHES * height + 0.6), layout="constrained")
        for axes, entries in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            _draw_axis(axes, limits, height)
            for number, entry in enumerate(entries):
                _draw_entry(axes, number, entry)
        figure.savefig(path, transparent=True, dpi=120, metadata={"Date": None, "Creator": None})


def _panels(run: Run) -> list[list[Entry]]:
    """Two of about the same height, unless there is one group. Lines without a peer are left out."""
    sections = []
    for heading, lines in groups(run).items():
        entries = [Entry(line[0].name, [result.speedup() for result in line]) for line in lines]
        if entries := [entry for entry in entries if any(entry.speedups)]:
            key = "  ".join(
                f"{sign} {each.variant}" for sign, each in zip(SIGNS, lines[0], strict=False) if each.variant
            )
            sections.append([Entry(f"{heading.partition(':')[0]}  {key}", []), *entries])
    if not sections:
        raise ValueError("no row has a peer, so there is nothing to chart")
    ends = np.cumsum([len(section) for section in sections])
    cut = 1 + int(np.argmin(abs(ends - ends[-1] / 2)))
    return [[entry for section in half for entry in section] for half in (sections[:cut], sections[cut:]) if half]


def _draw_axis(axes: Any, limits: tuple[float, float], height: int) -> None:
    ticks = [tick for tick in (2.0**power for power in range(-4, 9)) if limits[0] <= tick <= limits[1]]
    if len(ticks) > MOST_TICKS:
        ticks = [tick for tick in ticks if np.log2(tick) % 2 == 0]
    axes.set(xscale="log", xlim=limits, ylim=(height - 0.5, -0.5), yticks=[], frame_on=False)
    axes.set_xlabel("times as fast as the fastest peer")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(color=INK, alpha=0.25, linewidth=0.5)
    axes.axvline(1, color=INK, linewidth=0.8)


def _draw_entry(axes: Any, number: int, entry: Entry) -> None:
    place = {"xy": (0, number), "xycoords": ("axes fraction", "data"), "textcoords": "offset points", "va": "center"}
    if entry.speedups:
        axes.annotate(entry.label, xytext=(-150, 0), **place)
    else:
        axes.annotate(entry.label, xytext=(-158, 0), weight="bold", **place)
    for marker, speedup in zip(MARKERS, entry.speedups, strict=False):
        if speedup:
            color = LOSS if is_loss(speedup) else GAIN
            axes.plot(
                [1, speedup], [number] * 2, marker=marker, markevery=[1], markersize=4, color=color, linewidth=0.7
            )
