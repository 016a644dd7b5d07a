"""A report as text that fits 80 columns and one screen."""

from collections.abc import Iterator

from gpudata import text
from gpudata.benchmarking.remedies import flags
from gpudata.datasets.opened import summary
from gpudata.loading.stats import Record
from gpudata.text import number
from indexers.errors import printable

_MOST_DIFFERENCES = 4


def lines(report: Record, details: bool = False) -> Iterator[str]:
    """The details, a sweep and a comparison come on top of the one screen."""
    yield from text.wrap(report["verdict"]["summary"])
    yield from text.wrap(set_up(report))
    why = ["", *_stages(report), *_usage(report)] if details else _costs(report)
    sections = [[*_rates(report, details), *why], _sweep(report), _comparison(report), _remedies(report)]
    for section in map(list, sections):
        yield from ["", *section] if section else []
    yield from text.wrap(" ".join(report["notes"]), "Note: ")


def set_up(report: Record) -> str:
    loader, batches = report["loader"], f"batches of {report['loader']['batch_size']:,}"
    if report["dataset"] is None:
        return f"{loader['type']}; {batches}"
    return f"{summary(report['dataset'])}; {batches}, {text.count(loader['threads'], 'thread')}, {loader['device']}"


def stage_label(stage: Record, most: int) -> str:
    return text.shorten(stage["name"], most) + (" (device)" if stage["on"] == "device" else "")


def _rates(report: Record, details: bool) -> list[str]:
    """The rate of a replay only shows that it costs nothing, so it is a detail."""
    rungs = [rung for rung in report["rungs"] if details or rung["name"] != "synthetic"]
    rows = [("", "samples/s", "spread", "MB/s", "of baseline")]
    rows += [(rung["name"], *_rate(rung), number(rung["mb_per_s"]), _share(rung["share"])) for rung in rungs]
    rows += [
        (f"step, {kind}", *_rate(report["step"][kind]), "", "") for kind in ("synthetic", "real") if report["step"]
    ]
    return text.table(rows if report["rungs"][0]["share"] else [(*row[:-1], "") for row in rows], "<>>>>")


def _rate(rate: Record) -> tuple[str, str]:
    return number(rate["samples_per_s"]), "-" if rate.get("spread") is None else f"{rate['spread']:.0%}"


def _share(share: float | None) -> str:
    return "" if share is None else f"{number(share)}x" if share >= 2 else f"{number(100 * share)}%"


def _stages(report: Record) -> Iterator[str]:
    rows = [
        (
            stage_label(stage, 32),
            *(number(stage[key]) for key in ("ms_per_sample", "cpu_ms_per_sample", "capacity")),
        )
        for stage in report["stages"]
    ]
    if rows:
        yield from text.table([("stage", "ms/sample", "on CPU", "capacity/s"), *rows], "<>>>")


def _costs(report: Record) -> Iterator[str]:
    """The stages in brief, which leaves out those that round to nothing."""
    total = sum(stage["ms_per_sample"] for stage in report["stages"])
    shares = ", ".join(
        f"{stage_label(stage, 20)} {share:.0%}"
        for stage in report["stages"]
        if (share := stage["ms_per_sample"] / total) >= 0.005
    )
    yield from text.wrap(f"Time: {shares}. " * bool(shares) + _start_up(report["startup"]), "  ")
    yield _cpu(report["usage"])


def _usage(report: Record) -> Iterator[str]:
    usage, waits = report["usage"], report["usage"]["wait_ms"]
    device = f", {text.size(usage['peak_device_bytes'])} on the GPU" if usage.get("peak_device_bytes") else ""
    yield _cpu(usage)
    yield f"  Wait for a batch: median {number(waits['median'])} ms, 99th percentile {number(waits['p99'])} ms"
    yield from text.wrap(
        f"Peak memory: {text.size(usage['peak_host_bytes'])}{device}. {_start_up(report['startup'])}", "  "
    )


def _cpu(usage: Record) -> str:
    cores = f"{number(usage['cores_used'])} of {usage['cores']:g} cores"
    needed = f"; the step needs {number(usage['cores_needed'])} per GPU" if usage["cores_needed"] else ""
    return f"  CPU: {number(usage['cpu_ms_per_sample'])} ms a sample on {cores}{needed}"


def _start_up(startup: Record) -> str:
    compiling = f" and {text.duration(startup['compile_seconds'])} compiling, once"
    return f"Start-up: {text.duration(startup['seconds'])}" + (compiling if startup["compile_seconds"] > 0.05 else "")


def _sweep(report: Record) -> Iterator[str]:
    rate = report["verdict"]["samples_per_s"]
    rows = [
        (flags(point["options"]), *_rate(point), f"{point['samples_per_s'] / rate:.2f}x")
        for point in report["sweep"]
        if point["samples_per_s"]
    ]
    if rows:
        yield from text.table([("sweep", "samples/s", "spread", "gain"), *rows], "<>>>")
    for point in (point for point in report["sweep"] if "problem" in point):
        yield from text.wrap(f"{flags(point['options'])} cannot run: {point['problem']}", "  ")


def _comparison(report: Record) -> Iterator[str]:
    if "comparison" not in report:
        return
    rows = [
        (
            rate["name"],
            number(rate["old_samples_per_s"]),
            number(rate["samples_per_s"]),
            f"{rate['ratio']:.2f} +- {'?' if rate['margin'] is None else format(rate['margin'], '.2f')}",
            rate["change"],
        )
        for rate in report["comparison"]["rates"]
    ]
    yield from text.table([("compared", "before", "now", "ratio (95%)", ""), *rows], "<>>><")
    changed = [
        f"{key} {text.shorten(str(old), 24)} -> {text.shorten(str(new), 24)}"
        for key, (old, new) in report["comparison"]["differences"].items()
    ]
    if changed:
        more = f" and {len(changed) - _MOST_DIFFERENCES} more" if changed[_MOST_DIFFERENCES:] else ""
        yield from text.wrap(", ".join(changed[:_MOST_DIFFERENCES]) + more, "  Changed: ")


def _remedies(report: Record) -> Iterator[str]:
    """A change stays on one line however long it is, so that it can be pasted."""
    for remedy in report["remedies"]:
        change = printable(f"Try:  {remedy['change']}")
        price = ", changes training" if remedy["lossy"] else ""
        effect = f"{remedy['gain']:.2f}x {remedy['basis']}{price}: {remedy['why']}"
        if len(together := f"{change}  ({effect})") <= text.WIDTH:
            yield together
        else:
            yield from (change, *text.wrap(effect, " " * 6))
