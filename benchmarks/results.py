"""The file of raw results, and the figures that come from it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.cases import CASES
from benchmarks.rules import Case, Contestant, Race

SCHEMA = 2

Record = dict[str, Any]  # of one case


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(median(values), min(values), max(values))


class Outcome(NamedTuple):
    """A race against its fastest peer. `missing` names the contestants that failed, and so were not considered."""

    case: Case
    record: Record
    race: Race
    peer: Contestant | None
    ratio: Spread | None
    missing: list[str]


def load(path: Path) -> dict[str, Record]:
    if not path.exists():
        return {}
    results = json.loads(path.read_text())
    if results.get("schema") != SCHEMA:
        raise ValueError(f"{path} has results of another version: remove it, or choose another --out")
    return dict(results["cases"])


def save(records: dict[str, Record], path: Path) -> None:
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_text(json.dumps({"schema": SCHEMA, "cases": records}, indent=1) + "\n")
    unfinished.replace(path)


def failure(record: Record, *contestants: Contestant) -> str | None:
    """Why these contestants cannot be compared, if they cannot."""
    for contestant in contestants:
        if error := record["contestants"].get(contestant.name, {"error": "was not run"}).get("error"):
            return f"{contestant.name} {error}"
    return None


def figures(record: Record, contestant: Contestant, figure: str) -> list[float]:
    return [played[figure] for played in record["contestants"][contestant.name]["rounds"]]


def ratio(record: Record, ours: Contestant, other: Contestant) -> Spread:
    """Rates are divided within a round, where the machine has drifted least."""
    pairs = zip(figures(record, ours, "rate"), figures(record, other, "rate"), strict=True)
    return Spread.of([our_rate / their_rate for our_rate, their_rate in pairs])


def cases_in(records: Mapping[str, Record]) -> list[tuple[Case, Record]]:
    return [(case, records[name]) for name, case in CASES.items() if name in records]


def summary(records: Mapping[str, Record]) -> list[Outcome]:
    """The outcome of each race that belongs in the short table and the chart."""
    return [
        _outcome(case, record, race) for case, record in cases_in(records) for race in case.races if race.in_summary
    ]


def _outcome(case: Case, record: Record, race: Race) -> Outcome:
    missing = [contestant.name for contestant in (race.ours, *race.others) if failure(record, contestant)]
    peers = [peer for peer in race.others if not failure(record, race.ours, peer)]
    fastest = min(peers, key=lambda peer: ratio(record, race.ours, peer), default=None)
    return Outcome(case, record, race, fastest, ratio(record, race.ours, fastest) if fastest else None, missing)


def machines(records: Mapping[str, Record]) -> str:
    """The machine in words, or each of them if the cases were run on several."""
    description = "{cpus_used} CPUs of {cpu}, {memory_gb} GB, {system}"
    return "; ".join(sorted({description.format(**record["hardware"]) for record in records.values()}))
