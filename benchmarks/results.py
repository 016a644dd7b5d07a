"""The file of raw results, and the figures that come from it."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.rules import Contestant, Ratio

SCHEMA = 1

Record = dict[str, Any]  # of one case


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(median(values), min(values), max(values))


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


def ratio(record: Record, row: Ratio) -> Spread:
    """Rates are divided within a round, where the machine has drifted least."""
    pairs = zip(figures(record, row.ours, "rate"), figures(record, row.other, "rate"), strict=True)
    return Spread.of([ours / other for ours, other in pairs])
