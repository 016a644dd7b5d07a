"""What `gd.bench` returns: a report, its text, and its comparison with another."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpudata import text
from gpudata.benchmarking.remedies import flags
from gpudata.benchmarking.verdict import NEGLIGIBLE, set_up, stage_label, title
from gpudata.datasets.files import PathLike
from gpudata.loading.stats import Record
from gpudata.text import number
from indexers.base.errors import printable

SCHEMA = 1

_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36)  # two-sided, by degrees of freedom from 1

_MOST_DIFFERENCES, _MOST_OPS = 4, 3


class Report(dict[str, Any]):
    """What `gd.bench` found. As text it is what `gpudata bench` prints, and as a dict what `--json` prints.

    A rate has `samples_per_s`, `batches_per_s`, the raw `windows`, the `spread` between them, and the `error` of their
    mean. The last two are shares of the rate.

    verdict: `summary`, `bottleneck` ("step", "read", "decode", "augment" or "copy"), the costliest `stage` in it,
        `samples_per_s` and `epoch_seconds`. With a step also `waiting_share`, `best_gain` and `best_epoch_seconds`.
    rungs: the rate of each measurement, with its `name`, `mb_per_s`, and `share` of the rate of "synthetic_copy".
    step: its rates on `synthetic` and `real` input, whether it was `simulated`, and if so its `ms`.
    stages: for each its `name`, whether it runs `on` the host or the device, `ms_per_sample`, `cpu_ms_per_sample`, and
        `capacity`, which is the samples/s of all threads if they did nothing else.
    ops: for each kind of op, the costliest first, its `name`, `ms_per_sample` and `share` of what all ops cost.
    usage: waits, CPU, memory and skipped samples as in `Loader.stats`, but with the CPU time of the whole process and
        its children. Also the `cores_needed` to keep up with the step, and the `cores_taken` by other programs.
    storage: whether the run was `cold`, whether the data is `remote` and has a `disk_cache`, the `uncached_share` of
        the bytes read, and after a cold run the `warm` rate.
    epochs: None if no seek points are learnt. Else the rates of the `first` and the `later` epochs, and which of the
        two the `rungs` show.
    startup: the `seconds` until the first batch, and the `compile_seconds` of this run. No rate includes them.
    remedies: up to three, each with its `change`, `why`, `samples_per_s`, `gain`, `basis` ("measured" or "estimated"),
        and `lossy`, which is true if the model would get other values or other batches.
    counterpart: for a PyTorch DataLoader over a folder, the `command` that measures the same work with gpudata, and
        what that has `left_out`. Otherwise None.
    sweep, comparison, notes: as printed.
    dataset, loader, hardware, versions: the set-up, with the ops as `--op` spells them.
    """

    events: Sequence[Record] = ()

    def __str__(self) -> str:
        return "\n".join(lines(self))

    def details(self) -> str:
        """The text with each stage's capacity, the waits and the memory, as `--details` prints it."""
        return "\n".join(lines(self, details=True))

    def compare(self, old: Record | PathLike) -> Record:
        """Add the comparison with an earlier report, or with its JSON file, and return it.

        Each rate gets a ratio with a 95% interval. A change under 5% with a margin under 10% is "same", and any other
        within the interval is "unclear". The interval comes from the scatter within the two runs, so it cannot know
        how much a machine varies from day to day. `differences` lists what changed in the set-up.
        """
        self["comparison"] = comparison = compare(self, old if isinstance(old, dict) else read_report(old))
        return comparison

    def falls_below(self, threshold: float | str) -> str | None:
        """A sentence that says so if the rate is below a threshold, and otherwise None.

        The threshold is samples/s, such as 1500, or a share, such as "90%". A share is of the compared run, or else of
        the step on a ready batch, or else of copying a ready batch. It goes by the ratio even where that is unclear.
        """
        least, is_share = parse_threshold(str(threshold))
        found, what = self._share() if is_share else (self["verdict"]["samples_per_s"], "")
        if found >= least:
            return None
        if not is_share:
            return f"{found:,.1f} samples/s is below {threshold}"
        missed = f"{found:.1%} of {what} is below {threshold}"
        if "comparison" in self and self["comparison"]["rates"][-1]["change"] == "unclear":
            return f"{missed}, which may be noise: raise --seconds"
        return missed

    def plot(self, path: PathLike) -> None:
        """Draw the rates, the stages and the sweep to a .png or .svg file. It needs matplotlib."""
        from gpudata.benchmarking.plot import plot

        plot(self, path)

    def trace(self, path: PathLike) -> None:
        """Write a JSON file that shows what each thread did when, to open at ui.perfetto.dev."""
        Path(path).write_text(json.dumps({"traceEvents": self.events, "displayTimeUnit": "ms"}))

    def _share(self) -> tuple[float, str]:
        if "comparison" in self:
            if not self["comparison"]["rates"]:
                raise ValueError("the two runs have no measurement in common")
            return self["comparison"]["rates"][-1]["ratio"], "the compared run"
        if self["step"]:
            return 1 / self["verdict"]["best_gain"], "the step's rate on synthetic input"
        if self["rungs"][-1]["share"] is None:
            raise ValueError("for this loader, a percentage needs a step, or an earlier run to compare with")
        return self["rungs"][-1]["share"], "the rate of copying a ready batch"


def parse_threshold(threshold: str) -> tuple[float, bool]:
    """The number in "1500" or "90%", and whether it is a share."""
    is_share = threshold.endswith("%")
    try:
        if not (least := float(threshold.removesuffix("%"))) >= 0:
            raise ValueError
    except ValueError:
        raise ValueError(f"a threshold is samples/s, as in 1500, or a share, as in 90%, not {threshold!r}") from None
    return least / 100 if is_share else least, is_share


def read_report(path: PathLike) -> Record:
    """The report in a file that `gpudata bench --json` wrote."""
    try:
        old: Record = json.loads(Path(path).read_bytes())
        if (schema := old["schema"]) == SCHEMA:
            compare(old, old)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is no report of `gpudata bench --json` ({type(error).__name__}: {error})") from None
    if schema != SCHEMA:
        raise ValueError(
            f"{path}: the report has schema {schema!r:.20}, and this gpudata reads {SCHEMA}. Upgrade gpudata"
        )
    return old


def compare(new: Record, old: Record) -> Record:
    """Two reports side by side. `margin` is half a ratio's 95% interval, and `differences` are of the set-up."""
    now, then = _rates_by_name(new), _rates_by_name(old)
    settings, settings_then = _set_up(new), _set_up(old)
    return {
        "rates": [_ratio(name, now[name], then[name]) for name in now if name in then],
        "differences": {
            key: [settings_then.get(key), value] for key, value in settings.items() if settings_then.get(key) != value
        },
    }


def _rates_by_name(report: Record) -> dict[str, Record]:
    rates = {rung["name"]: rung for rung in report["rungs"] if rung["name"] != "synthetic"}
    return rates | ({"step": report["step"]["real"]} if report["step"] else {})


def _set_up(report: Record) -> dict[str, Any]:
    data = {key: (report["dataset"] or {}).get(key) for key in ("samples", "bytes")}
    set_up = {"repeats": 1, **report["loader"], **data, **report["hardware"], **report["versions"]}
    set_up["cold"] = bool(report["storage"] and report["storage"]["cold"])
    set_up["first_epoch"] = (report.get("epochs") or {}).get("rungs") == "first"
    set_up["step_ms"] = (report["step"] or {}).get("ms")
    as_saved: dict[str, Any] = json.loads(json.dumps(set_up, default=str))
    return as_saved


def _ratio(name: str, now: Record, then: Record) -> Record:
    ratio = now["samples_per_s"] / then["samples_per_s"]
    freedom = min(len(now["windows"]), len(then["windows"]), len(_STUDENT_95) + 1) - 1
    margin = ratio * _STUDENT_95[freedom - 1] * math.hypot(now["error"], then["error"]) if freedom > 0 else None
    change = "unclear" if margin is None or abs(ratio - 1) < margin else "faster" if ratio > 1 else "slower"
    same = margin is not None and abs(ratio - 1) < NEGLIGIBLE and margin < 2 * NEGLIGIBLE
    return {
        "name": name,
        "old_samples_per_s": then["samples_per_s"],
        "samples_per_s": now["samples_per_s"],
        "ratio": ratio,
        "margin": margin,
        "change": "same" if same else change,
    }


def lines(report: Record, details: bool = False) -> Iterator[str]:
    """A report as text of 80 columns. It fits one screen but for the details, a sweep and a comparison."""
    yield from text.wrap(report["verdict"]["summary"])
    yield from text.wrap(set_up(report))
    why = ["", *_stages(report), *_ops(report), *_usage(report)] if details else _costs(report)
    sections = [[*_rates(report, details), *why], _sweep(report), _comparison(report), _remedies(report)]
    for section in map(list, [*sections, _counterpart(report)]):
        yield from ["", *section] if section else []
    yield from text.wrap(" ".join(report["notes"]), "Note: ")


def _rates(report: Record, details: bool) -> list[str]:
    """The table of rates. That of a replay only shows that it costs nothing, so it is a detail."""
    rungs = [rung for rung in report["rungs"] if details or rung["name"] != "synthetic"]
    rows = [("", "samples/s", "spread", "MB/s", "vs. copying")]
    rows += [(title(rung["name"]), *_rate(rung), number(rung["mb_per_s"]), _share(rung["share"])) for rung in rungs]
    if epochs := report.get("epochs"):
        rung = rows.pop()
        for kind in ("first", "later"):
            rows.append((title(kind), *(rung[1:] if kind == epochs["rungs"] else (*_rate(epochs[kind]), "", ""))))
    if step := report["step"]:
        rows += [(title(f"{kind} step"), *_rate(step[kind]), "", "") for kind in ("synthetic", "real")]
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
    start_up = _start_up(report["startup"])
    yield from text.wrap(f"Time: {shares}. {start_up}" if shares else start_up, "  ")
    yield from _ops(report, _MOST_OPS)
    yield _cpu(report["usage"])


def _ops(report: Record, most: int | None = None) -> Iterator[str]:
    """The ops by their share of what all ops cost. A report that was saved by 0.1 has none."""
    shares = [
        f"{text.shorten(op['name'], 32)} {op['share']:.0%}"
        for op in report.get("ops", [])[:most]
        if op["share"] >= 0.005
    ]
    yield from text.wrap(", ".join(shares), "  Costliest ops: ") if shares else ()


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
    needed = f"; keeping up with the step takes {number(usage['cores_needed'])}" if usage["cores_needed"] else ""
    return f"  CPU: {number(usage['cpu_ms_per_sample'])} ms a sample on {cores}{needed}"


def _start_up(startup: Record) -> str:
    if startup["compile_seconds"] <= 0.05:
        return f"Start-up: {text.duration(startup['seconds'])}"
    # One figure, since a first run also waits for what another process compiles.
    total = startup["seconds"] + startup["compile_seconds"]
    return f"Start-up: {text.duration(total)}, with compiling that later runs skip"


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
            title(rate["name"]),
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
    """The lines that begin with "Try:". A change stays on one line however long it is, so that it can be pasted."""
    for remedy in report["remedies"]:
        change = printable(f"Try:  {remedy['change']}")
        price = ", changes training" if remedy["lossy"] else ""
        effect = f"{remedy['gain']:.2f}x {remedy['basis']}{price}: {remedy['why']}"
        if len(together := f"{change}  ({effect})") <= text.WIDTH:
            yield together
        else:
            yield from (change, *text.wrap(effect, " " * 6))


def _counterpart(report: Record) -> Iterator[str]:
    if counterpart := report.get("counterpart"):
        yield "To measure the same work with gpudata's loader, run:"
        yield printable(f"  {counterpart['command']}")
        if counterpart["left_out"]:
            yield from text.wrap(f"{'; '.join(counterpart['left_out'])}.", "Not carried over: ")
