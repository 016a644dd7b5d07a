"""The summary as a picture: gpudata's speed over that of the fastest peer, with a bar for each kind of work."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.results import Outcome, Record
from benchmarks.table import times

_WIN, _LOSS, _INK, _FAINT, _STRIPE = "#1f6fd0", "#d9601a", "#24292f", "#57606a", "#f3f5f7"
_WIDTH_INCHES, _INCHES_A_ROW, _POINTS = 9.5, 0.33, 11  # about as large as a README's text, at a README's width
_BESIDE: dict[str, Any] = {"xytext": (6, -1), "textcoords": "offset points", "va": "center", "size": _POINTS}
_TICKS = 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50


def draw(records: Mapping[str, Record], path: Path) -> None:
    outcomes = results.summary(records)
    figure = Figure(figsize=(_WIDTH_INCHES, 1.4 + _INCHES_A_ROW * len(outcomes)), layout="constrained")
    axes = figure.subplots()
    axes.annotate("Fastest peer", (1, 1.02), xycoords="axes fraction", color=_FAINT, weight="bold", **_BESIDE)
    _frame(axes, outcomes)
    for place, outcome in enumerate(outcomes):
        _row(axes, place, outcome)
    figure.suptitle("gpudata's speed over that of the fastest peer", weight="bold", size=_POINTS + 3, color=_INK)
    legend = "Blue is faster, and orange is slower. A thin line is the range of the rounds."
    figure.supxlabel(f"{legend}\n{results.machines(records)}", size=_POINTS - 1.5, color=_FAINT)
    figure.savefig(path, dpi=150, bbox_inches="tight", pad_inches=0.2, metadata={"Software": None})


def _frame(axes: Axes, outcomes: list[Outcome]) -> None:
    ends = [1, *(end for outcome in outcomes for end in outcome.ratio or ())]
    low, high = min(ends) / 1.15, max(ends) * 2.1  # room for the longest bar's figure
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_yticks(range(len(outcomes)), [outcome.race.work for outcome in outcomes])
    axes.set_ylim(len(outcomes) - 0.4, -0.6)
    axes.tick_params(labelsize=_POINTS, colors=_INK, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _row(axes: Axes, place: int, outcome: Outcome) -> None:
    if place % 2 == 0:
        axes.axhspan(place - 0.5, place + 0.5, color=_STRIPE, zorder=0)
    axes.annotate(_peer_of(outcome), (1, place), xycoords=("axes fraction", "data"), color=_FAINT, **_BESIDE)
    if ratio := outcome.ratio:
        colour = _WIN if ratio.median >= 1 else _LOSS
        axes.barh(place, ratio.median - 1, left=1, height=0.66, color=colour)
        axes.hlines(place, ratio.low, ratio.high, color=_INK, linewidth=1)
        axes.annotate(times(ratio.median), (max(ratio.high, 1), place), color=colour, weight="bold", **_BESIDE)


def _peer_of(outcome: Outcome) -> str:
    if outcome.peer is None:
        return "not measured"
    return f"{outcome.peer.name} (of those that ran)" if outcome.missing else outcome.peer.name
