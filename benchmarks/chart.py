"""The results as a picture: every rate on W1, and gpudata over the fastest peer on each workload."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.cases import CASES
from benchmarks.results import Record, Spread
from benchmarks.rules import Contestant, Ratio
from benchmarks.table import number, work

_OURS, _PEER, _LOSS, _INK = "#1f6fd0", "#aab2bd", "#d9782d", "#30363d"
_INCHES_A_ROW = 0.26


def draw(records: Mapping[str, Record], path: Path) -> None:
    rates, ratios = _w1_rates(records), list(_closest_ratios(records))
    heights = [len(rates) + 1, len(ratios) + 1]
    figure = Figure(figsize=(9, 1.5 + _INCHES_A_ROW * sum(heights)), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=heights, gridspec_kw={"hspace": 0.06})
    _draw_rates(upper, rates)
    _draw_ratios(lower, ratios)
    machines = {"{cpus_used} CPUs of {cpu}".format(**record["hardware"]) for record in records.values()}
    figure.supxlabel(
        f"Medians, with lines from the lowest round to the highest. {'; '.join(sorted(machines))}.", size=8
    )
    figure.savefig(path, dpi=130, metadata={"Software": None})


def _is_ours(contestant: Contestant) -> bool:
    return contestant.name.startswith("gpudata")


def _w1_rates(records: Mapping[str, Record]) -> list[tuple[Contestant, Spread]]:
    rates = [
        (contestant, Spread.of(results.figures(records["w1"], contestant, "rate")))
        for contestant in CASES["w1"].contestants
        if "w1" in records and not results.failure(records["w1"], contestant) and "threads" not in contestant.options
    ]
    return sorted(rates, key=lambda pair: -pair[1].median)


def _closest_ratios(records: Mapping[str, Record]) -> Iterator[tuple[str, str, Spread | None]]:
    """A row with a failure has no ratio, since the fastest peer may be the one that failed."""
    for case in (case for case in CASES.values() if case.name in records):
        record = records[case.name]
        rows = [row for row in case.rows if isinstance(row, Ratio) and not (_is_ours(row.other) or row.other.is_limit)]
        for ours in {row.ours.name: row.ours for row in rows}.values():
            rivals = [row for row in rows if row.ours == ours]
            if failed := [c.name for c in (ours, *(row.other for row in rivals)) if results.failure(record, c)]:
                yield work(case, ours), f"not measured: {failed[0]} failed", None
            else:
                ratio, peer = min((results.ratio(record, row), row.other.name) for row in rivals)
                yield work(case, ours), f"{number(ratio.median)}x {peer}", ratio


def _draw_rates(axes: Axes, rates: list[tuple[Contestant, Spread]]) -> None:
    for place, (contestant, rate) in enumerate(rates):
        _bar(axes, place, 0, rate, _OURS if _is_ours(contestant) else _PEER)
        _label(axes, place, rate.high, number(rate.median))
    axes.set_xlim(0, 1.12 * max((rate.high for _, rate in rates), default=1))
    _frame(axes, "ImageNet training input, pictures a second", [contestant.name for contestant, _ in rates])


def _draw_ratios(axes: Axes, ratios: list[tuple[str, str, Spread | None]]) -> None:
    axes.set_xscale("log")
    for place, (_, text, ratio) in enumerate(ratios):
        if ratio:
            _bar(axes, place, 1, ratio, _OURS if ratio.median >= 1 else _LOSS)
        _label(axes, place, max(ratio.high, 1) if ratio else 1, text)
    ends = [1, *(end for _, _, ratio in ratios if ratio for end in ratio)]
    low, high = min(ends) / 1.15, max(ends) * max(2, (max(ends) / min(ends)) ** 0.55)  # room for the labels
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.axvline(1, color=_INK, linewidth=0.8)
    _frame(axes, "gpudata's speed over that of the fastest peer", [name for name, _, _ in ratios])


def _bar(axes: Axes, place: int, start: float, spread: Spread, colour: str) -> None:
    axes.barh(place, spread.median - start, left=start, height=0.68, color=colour)
    axes.hlines(place, spread.low, spread.high, color=_INK, linewidth=1)


def _label(axes: Axes, place: int, at: float, text: str) -> None:
    axes.annotate(text, (at, place), (5, 0), textcoords="offset points", va="center", size=9, color=_INK)


def _frame(axes: Axes, title: str, names: list[str]) -> None:
    axes.set_title(title, loc="left", weight="bold", size=11, color=_INK)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(labelsize=9, colors=_INK, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
