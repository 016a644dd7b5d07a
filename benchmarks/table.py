"""The results as Markdown: a table of everything, and a summary that has only the fastest peer of the main races."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from benchmarks import results
from benchmarks.cases import CASES
from benchmarks.results import Outcome, Record, Spread
from benchmarks.rules import Case, Contestant, Race, Reading

_CROWDED_CORES = 0.1
_UNITS = (
    "Rates are samples a second. Figures are medians of the rounds, and a range runs from the lowest to the highest. "
    "A ratio is gpudata's speed over the other's, so under 1x is a loss."
)


def summary(records: Mapping[str, Record]) -> str:
    head = "Work", "gpudata", "Fastest peer", "Its figure", "Ratio (range)"
    sentences = [
        reading.sentence.format(f"{number(_spread(reading, record).median)} {reading.unit}")
        for case, record in results.cases_in(records)
        for reading in case.readings
        if reading.sentence and not results.failure(record, reading.ours)
    ]
    rows = [_summary_row(outcome) for outcome in results.summary(records)]
    return _page(_table(head, rows), _UNITS, " ".join(sentences), f"Measured on {results.machines(records)}.")


def everything(records: Mapping[str, Record]) -> str:
    races, readings = [], []
    for case, record in results.cases_in(records):
        races += [_race_row(case, record, race, other) for race in case.races for other in race.others]
        readings += [_reading_row(case, record, reading) for reading in case.readings]
    return _page(
        "# All results",
        "`python -m benchmarks.compare` wrote this page. [Benchmarks](../README.md) has the cases and the method.",
        f"{_UNITS} Where gpudata races itself on ten times the data, ten times the time is 0.1x.",
        _table(("Case", "Work", "gpudata", "Against", "Its figure", "Ratio (range)", "What it is spared"), races),
        _table(("Case", "Measurement", "gpudata (range)"), readings),
        "\n".join(f"- {note}" for note in _notes(records)),
    )


def number(value: float, digits: int = 3) -> str:
    """So many significant digits, or all of the whole part."""
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(max(abs(value), 0.1))))}f}"


def times(ratio: float) -> str:
    """A ratio in two digits, since a third would differ in the next run."""
    return f"{number(ratio, 2)}x"


def _peer_of(outcome: Outcome) -> str:
    """The fastest peer's name, and who else might have been the fastest."""
    missing = f"not measured: {', '.join(outcome.missing)}"
    if outcome.peer is None:
        return missing
    return f"{outcome.peer.name} ({missing})" if outcome.missing else outcome.peer.name


def _summary_row(outcome: Outcome) -> tuple[str, ...]:
    case, record, race, peer, ratio, _ = outcome
    theirs = _pace(case, record, peer) if peer else ""
    return race.work, _pace(case, record, race.ours), _peer_of(outcome), theirs, _ratio(ratio) if ratio else ""


def _race_row(case: Case, record: Record, race: Race, other: Contestant) -> tuple[str, ...]:
    failure = results.failure(record, race.ours, other)
    ratio = f"**not measured**: {failure}" if failure else _ratio(results.ratio(record, race.ours, other))
    ours, theirs = _pace(case, record, race.ours), _pace(case, record, other)
    return f"`{case.name}`", race.work, ours, other.name, theirs, ratio, other.shortcuts


def _reading_row(case: Case, record: Record, reading: Reading) -> tuple[str, ...]:
    if failure := results.failure(record, reading.ours):
        return f"`{case.name}`", reading.work, f"**not measured**: {failure}"
    middle, low, high = map(number, _spread(reading, record))
    return f"`{case.name}`", reading.work, f"{middle} {reading.unit} ({low} to {high})"


def _spread(reading: Reading, record: Record) -> Spread:
    return Spread.of(results.figures(record, reading.ours, reading.figure))


def _pace(case: Case, record: Record, contestant: Contestant) -> str:
    if results.failure(record, contestant):
        return ""
    figure, unit = ("rate", "/s") if case.batch else ("seconds", " s")
    return number(median(results.figures(record, contestant, figure))) + unit


def _ratio(ratio: Spread) -> str:
    return f"{times(ratio.median)} ({number(ratio.low, 2)} to {number(ratio.high, 2)})"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for row in head, ["---"] * len(head), *rows:
        cells = [" ".join(cell.replace("|", "\\|").split()) for cell in row]  # a failure's message may hold anything
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _page(*paragraphs: str) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _notes(records: Mapping[str, Record]) -> Iterator[str]:
    versions, loads = defaultdict[str, set[str]](set), {}
    for case, record in results.cases_in(records):
        entries = record["contestants"].values()
        for package, version in (pair for entry in entries for pair in entry.get("versions", {}).items()):
            versions[package].add(version)
        others = [[played["other_cores"] for played in entry["rounds"]] for entry in entries if entry["rounds"]]
        loads[case.name] = max(map(median, others), default=0)
    yield f"Machine: {results.machines(records)}."
    yield f"Versions: {', '.join(f'{name} ' + ' and '.join(sorted(seen)) for name, seen in sorted(versions.items()))}."
    if crowded := [f"{name} ({load:.2f})" for name, load in loads.items() if load > _CROWDED_CORES]:
        yield f"Other processes, the kernel or the host used over {_CROWDED_CORES} cores during: {', '.join(crowded)}."
    if missing := [name for name in CASES if name not in records]:
        yield f"Not run: {', '.join(missing)}."
