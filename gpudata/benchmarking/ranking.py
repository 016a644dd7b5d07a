"""Which remedies are worth showing, and in what order."""

from collections.abc import Iterable

from gpudata.benchmarking.remedies import Idea
from gpudata.benchmarking.verdict import NEGLIGIBLE, noise_between
from gpudata.loading.stats import Record

_MOST = 3
_PRICE_OF_LOSS = 1.5  # how much more a remedy that changes training must gain than one that does not


def best_remedies(trials: Iterable[tuple[Idea, Record | None]], now: Record) -> list[Record]:
    """Each idea comes with its measured rate, if it was tried. A gain within the noise is none."""
    helpful = []
    for idea, tried in trials:
        gain = idea.estimated_gain if tried is None else (tried["samples_per_s"] or 0) / now["samples_per_s"]
        if gain > 1 + NEGLIGIBLE and (tried is None or gain > 1 + noise_between(tried, now)):
            helpful.append(
                {
                    "change": idea.change,
                    "why": idea.why,
                    "samples_per_s": gain * now["samples_per_s"],
                    "gain": gain,
                    "basis": "estimated" if tried is None else "measured",
                    "lossy": idea.lossy,
                }
            )
    return sorted(helpful, key=_rank)[:_MOST]


def _rank(remedy: Record) -> tuple[bool, float]:
    """Measured ones first, unless they lose something."""
    return remedy["basis"] != "measured" or remedy["lossy"], -remedy["gain"] / _PRICE_OF_LOSS ** remedy["lossy"]
