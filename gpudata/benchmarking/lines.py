"""A report as text that fits 80 columns and one screen."""

from collections.abc import Iterator

from gpudata import text
from gpudata.benchmarking.remedies import flags
from gpudata.recipes.opened import summary
from gpudata.stats import Record
from gpudata.text import number
from indexers.errors import printable

_MOST_DIFFERENCES = 4


def lines(report: Record) -> Iterator[str]:
    yield from text.wrap(report["verdict"]["summary"])
    yield from text.wrap(set_up(report))
    sections = [_rates(report), _stages(report), _sweep(report), _comparison(report), _remedies(report)]
    for section in map(list, sections):
        yield from ["", *section] if section else []
    for note in report["notes"]:
        yield from text.wrap(note, "Note: ")


def set_up(report: Record) -> str:
    loader, batches = report["loader"], f"batches of {report['loader']['batch_size']:,}"
    if report["dataset"] is None:
        return f"{loader['type']}; {batches}"
    return f"{summary(report['dataset'])}; {batches}, {text.count(loader['threads'], 'thread')}, {loader['device']}"


def _rates(report: Record) -> list[str]:
    rows = [("", "samples/s", "spread", "MB/s", "of baseline")]
    rows += [(rung["name"], *_rate(rung), number(rung["mb_per_s"]), _share(rung["share"])) for rung in report["rungs"]]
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
            text.shorten(stage["name"], 32) + " (device)" * (stage["on"] == "device"),
            *(number(stage[key]) for key in ("ms_per_sample", "cpu_ms_per_sample", "capacity")),
        )
        for stage in report["stages"]
    ]
    if rows:
        yield from text.table([("stage", "ms/sample", "on CPU", "capacity/s"), *rows], "<>>>")
    usage, startup, waits = report["usage"], report["startup"], report["usage"]["wait_ms"]
    needed = f"; the step needs {number(usage['cores_needed'])} per GPU" if usage["cores_needed"] else ""
    cpu = (
        f"{number(usage['cpu_ms_per_sample'])} ms a sample on {number(usage['cores_used'])} of {usage['cores']:g} cores"
    )
    device = f", {text.size(usage['peak_device_bytes'])} on the GPU" if usage.get("peak_device_bytes") else ""
    compiling = (
        f" and {text.duration(startup['compile_seconds'])} compiling, once" if startup["compile_seconds"] > 0.05 else ""
    )
    yield f"  CPU: {cpu}{needed}"
    yield f"  Wait for a batch: median {number(waits['median'])} ms, 99th percentile {number(waits['p99'])} ms"
    memory = f"Peak memory: {text.size(usage['peak_host_bytes'])}{device}"
    yield from text.wrap(f"{memory}. Start-up: {text.duration(startup['seconds'])}{compiling}", "  ")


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
    if report["remedies"]:
        yield "What to change:"
    for place, remedy in enumerate(report["remedies"], 1):
        change = printable(f"  {place}. {remedy['change']}")
        effect = f"{remedy['gain']:.2f}x {remedy['basis']}: {remedy['why']}"
        if len(together := f"{change}  ({effect})") <= text.WIDTH:
            yield together
        else:
            yield from (change, *text.wrap(effect, " " * 5))
