"""A report as a picture: the rates, the stages and each sweep."""

import os
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpudata import text
from gpudata.benchmarking.verdict import set_up, stage_label, title
from gpudata.loading.stats import Record
from indexers.base.errors import printable
from indexers.base.extras import how_to_install

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError(f"plots need matplotlib. {how_to_install('plot')}") from None

_GREY, _BLUE, _ORANGE, _PALE = "#b4bac2", "#3b76af", "#d9622b", "#dfe3e8"
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "ytick.left": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # names stay plain text
    "text.usetex": False,
}


def check_suffix(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"a plot's name ends in .png or .svg, and {path} does not")


def plot(report: Record, path: str | os.PathLike[str]) -> None:
    check_suffix(path)
    swept = list(
        dict.fromkeys(name for point in report["sweep"] if point["samples_per_s"] for name in point["options"])
    )
    count = 1 + bool(report["stages"]) + len(swept)
    columns = count if count < 4 else 2 if count == 4 else 3
    rows = -(-count // columns)
    heading = textwrap.fill(printable(report["verdict"]["summary"]), 105)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(12 if columns == 3 else 10, 1 + 2.8 * rows))
        figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.1)
        figure.suptitle(heading, x=0.01, ha="left", fontsize=11, fontweight="bold")
        machine = ", ".join(filter(None, (report["hardware"]["cpu"], report["hardware"]["gpu"])))
        figure.supxlabel(printable(f"{set_up(report)}; {machine}"), x=0.01, ha="left", fontsize=8, color="#555555")
        panels = (figure.add_subplot(rows, columns, place + 1) for place in range(count))
        _ladder(next(panels), report)
        if report["stages"]:
            _stages(next(panels), report)
        for name in swept:
            _sweep(next(panels), report, name)
        figure.savefig(path, dpi=150, format=Path(path).suffix[1:].lower())


def _ladder(axes: Axes, report: Record) -> None:
    rates = {rung["name"]: rung for rung in report["rungs"]}
    rates |= {f"{kind} step": report["step"][kind] for kind in ("synthetic", "real") if report["step"]}
    colours = [_GREY if "synthetic" in name else _BLUE for name in list(rates)[:-1]] + [_ORANGE]
    values = [rate["samples_per_s"] for rate in rates.values()]
    best = report["step"]["synthetic"]["samples_per_s"] if report["step"] else 0  # the verdict's gain must show
    _rate_bars(axes, list(map(title, rates)), list(rates.values()), colours, max(8 * values[-1], best))
    axes.set_title("How fast each part runs")


def _sweep(axes: Axes, report: Record, name: str) -> None:
    points = [point for point in report["sweep"] if point["samples_per_s"] and name in point["options"]]
    best = max(point["samples_per_s"] for point in points)
    colours = [_ORANGE if point["samples_per_s"] == best else _BLUE for point in points]
    _rate_bars(axes, [str(point["options"][name]) for point in points], points, colours, best)
    axes.set_title(f"Sweep of {name}")


def _rate_bars(axes: Axes, names: Sequence[str], rates: Sequence[Record], colours: Sequence[str], most: float) -> None:
    """Bars above `most` run off the edge, so that the rest can be compared."""
    spans = [(rate["samples_per_s"], rate["samples_per_s"] * (rate["spread"] or 0)) for rate in rates]
    edge = 1.25 * max(value + spread for value, spread in spans if value <= most)
    for place, ((value, spread), colour) in enumerate(zip(spans, colours, strict=True)):
        label: Any = {"textcoords": "offset points", "va": "center"}
        if value <= most:
            axes.barh(place, value, 0.7, color=colour, xerr=spread or None, ecolor="#333333")
            axes.annotate(text.number(value), (value + spread, place), (4, 0), **label)
        else:
            axes.barh(place, min(value, edge), 0.7, color=colour, alpha=0.45 if value > edge else 1)
            beyond = " (off scale)" if value > edge else ""
            axes.annotate(text.number(value) + beyond, (min(value, edge), place), (-4, 0), ha="right", **label)
    _finish(axes, names, "samples/s", edge)


def _stages(axes: Axes, report: Record) -> None:
    stages = report["stages"]
    names = [stage_label(stage, 28) for stage in stages]
    colours = [_ORANGE if stage["name"] == report["verdict"]["stage"] else _BLUE for stage in stages]
    whole = [stage["ms_per_sample"] for stage in stages]
    working = [stage["cpu_ms_per_sample" if stage["on"] == "host" else "ms_per_sample"] for stage in stages]
    bars = axes.barh(range(len(stages)), whole, 0.7, color=_PALE)
    axes.barh(range(len(stages)), working, 0.7, color=colours)
    axes.bar_label(bars, [text.number(value) for value in whole], padding=4)
    _finish(axes, names, "ms a sample (pale: off the CPU)", 1.2 * max(whole))
    axes.set_title("Where a sample's time goes")


def _finish(axes: Axes, names: Sequence[str], label: str, longest: float) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlim(0, longest)
    axes.set_xlabel(label)
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(lambda value, _: text.number(value))
