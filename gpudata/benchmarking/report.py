"""What `gd.bench` returns."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpudata.benchmarking import comparing
from gpudata.benchmarking.lines import lines
from gpudata.loading.stats import Record

PathLike = str | os.PathLike[str]


class Report(dict[str, Any]):
    """The object that `gpudata bench --json` prints. As text, it is what `gpudata bench` prints."""

    events: Sequence[Record] = ()

    def __str__(self) -> str:
        return "\n".join(lines(self))

    def details(self) -> str:
        """The text with each stage's capacity, the waits and the memory, as `--details` prints it."""
        return "\n".join(lines(self, details=True))

    def compare(self, old: Record | PathLike) -> Record:
        """Add the comparison with an earlier report, or its JSON file, and return it."""
        self["comparison"] = comparison = comparing.compare(
            self, old if isinstance(old, dict) else comparing.read_report(old)
        )
        return comparison

    def falls_below(self, threshold: float | str) -> str | None:
        """Why the rate misses 1500 samples/s, or "90%" of the compared run or else of the baseline, if it does."""
        least, is_share = parse_threshold(str(threshold))
        found, what = self._share() if is_share else (self["verdict"]["samples_per_s"], "")
        if found >= least:
            return None
        if not is_share:
            return f"{found:,.1f} samples/s is below {threshold}"
        unclear = "comparison" in self and self["comparison"]["rates"][-1]["change"] == "unclear"
        return f"{found:.1%} of {what} is below {threshold}" + ", which may be noise: raise --seconds" * unclear

    def plot(self, path: PathLike) -> None:
        """Draw the ladder, the stages and the sweep to a .png or .svg file. It needs matplotlib."""
        from gpudata.benchmarking.plot import plot

        plot(self, path)

    def trace(self, path: PathLike) -> None:
        """Write what each thread did when, for ui.perfetto.dev."""
        Path(path).write_text(json.dumps({"traceEvents": self.events, "displayTimeUnit": "ms"}))

    def _share(self) -> tuple[float, str]:
        if "comparison" in self:
            if not self["comparison"]["rates"]:
                raise ValueError("the two runs have no measurement in common")
            return self["comparison"]["rates"][-1]["ratio"], "the compared run"
        if self["step"]:
            return 1 / self["verdict"]["best_gain"], "the step's rate on synthetic input"
        if self["rungs"][-1]["share"] is None:
            raise ValueError("this loader has no baseline to take a share of: add a step, or a run to compare with")
        return self["rungs"][-1]["share"], "the baseline"


def parse_threshold(threshold: str) -> tuple[float, bool]:
    """The number, and whether it is a share."""
    is_share = threshold.endswith("%")
    try:
        if not (least := float(threshold.removesuffix("%"))) >= 0:
            raise ValueError
    except ValueError:
        raise ValueError(f"a threshold is samples/s, as in 1500, or a share, as in 90%, not {threshold!r}") from None
    return least / 100 if is_share else least, is_share
