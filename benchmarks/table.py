"""The results as Markdown."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import median

from benchmarks import results
from benchmarks.cases import CASES
from benchmarks.results import Record, Spread
from benchmarks.rules import Case, Contestant, Limit, Ratio

_HEAD = "Work", "gpudata", "Against", "Its figure", "Ratio (range)", "Target", "Result"
_CROWDED_CORES = 0.1


def markdown(records: Mapping[str, Record]) -> str:
    cases = [case for case in CASES.values() if case.name in records]
    rows = [
        _HEAD,
        ("---",) * len(_HEAD),
        *(_cells(case, row, records[case.name]) for case in cases for row in case.rows),
    ]
    lines = ["| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in row) + " |" for row in rows]
    return "\n".join([*lines, "", *(f"- {note}" for note in _notes(records)), ""])


def number(value: float) -> str:
    """Three significant digits, or all of the whole part."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(max(abs(value), 0.1))))}f}"


def work(case: Case, ours: Contestant) -> str:
    return case.title + ours.name.removeprefix("gpudata")


def _cells(case: Case, row: Ratio | Limit, record: Record) -> tuple[str, ...]:
    return _ratio_cells(case, row, record) if isinstance(row, Ratio) else _limit_cells(case, row, record)


def _ratio_cells(case: Case, row: Ratio, record: Record) -> tuple[str, ...]:
    against = row.other.name + (f" ({row.other.spared})" if row.other.spared else "")
    ours, other = (_pace(case, contestant, record) for contestant in (row.ours, row.other))
    target = "" if row.at_least is None else f"≥ {row.at_least:g}x"
    if failure := results.failure(record, row.ours, row.other):
        return work(case, row.ours), ours, against, other, "", target, f"**not measured**: {failure}"
    ratio = results.ratio(record, row)
    verdict = "" if row.at_least is None else _verdict(ratio.median >= row.at_least)
    return work(case, row.ours), ours, against, other, _with_range(ratio, "x"), target, verdict


def _limit_cells(case: Case, row: Limit, record: Record) -> tuple[str, ...]:
    title, target = f"{case.title}: {row.what}", f"≤ {row.at_most:g} {row.unit}"
    if failure := results.failure(record, row.ours):
        return title, "", "", "", "", target, f"**not measured**: {failure}"
    spread = Spread.of(results.figures(record, row.ours, row.figure))
    return title, _with_range(spread, f" {row.unit}"), "", "", "", target, _verdict(spread.median <= row.at_most)


def _pace(case: Case, contestant: Contestant, record: Record) -> str:
    if results.failure(record, contestant):
        return ""
    figure, unit = ("rate", "/s") if case.batch else ("seconds", " s")
    return number(median(results.figures(record, contestant, figure))) + unit


def _with_range(spread: Spread, unit: str) -> str:
    return f"{number(spread.median)}{unit} ({number(spread.low)} to {number(spread.high)})"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _notes(records: Mapping[str, Record]) -> Iterator[str]:
    yield "Rates are samples a second. Figures are medians of the rounds, and a range is lowest to highest."
    yield "A ratio is gpudata's speed over the other's, so ten times the data in ten times the time is 0.1x."
    yield "After a peer's name is the work that it is spared and gpudata does."
    machines, versions, loads = set(), defaultdict[str, set[str]](set), {}
    for name, record in records.items():
        machines.add("{cpus_used} CPUs of {cpu}, {memory_gb} GB, {system}".format(**record["hardware"]))
        entries = record["contestants"].values()
        for package, version in (pair for entry in entries for pair in entry.get("versions", {}).items()):
            versions[package].add(version)
        others = [[played["other_cores"] for played in entry["rounds"]] for entry in entries if entry["rounds"]]
        loads[name] = max(map(median, others), default=0)
    yield f"Machine: {'; '.join(sorted(machines))}."
    yield f"Versions: {', '.join(f'{name} ' + ' and '.join(sorted(seen)) for name, seen in sorted(versions.items()))}."
    if crowded := [f"{name} ({load:.2f})" for name, load in loads.items() if load > _CROWDED_CORES]:
        yield f"Other processes, the kernel or the host used over {_CROWDED_CORES} cores during: {', '.join(crowded)}."
    if missing := [name for name in CASES if name not in records]:
        yield f"Not run: {', '.join(missing)}."
