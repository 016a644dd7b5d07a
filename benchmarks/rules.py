"""The terms in which cases are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.environments import OWN


@dataclass(frozen=True)
class Contestant:
    """`entry` is "module:function" within this package. It takes `Folders` and `options`, and gives batches or a trial.

    spared: the work that gpudata does and this contestant does not.
    is_limit: it shows what the machine can do, and is no rival.
    """

    name: str
    entry: str
    options: Mapping[str, object] = field(default_factory=dict)
    environment: str = OWN
    spared: str = ""
    tuned_malloc: bool = False
    is_limit: bool = False


@dataclass(frozen=True)
class Ratio:
    """The rate of `ours` over that of `other`, round by round."""

    ours: Contestant
    other: Contestant
    at_least: float | None = None


@dataclass(frozen=True)
class Limit:
    """One figure of a contestant's rounds."""

    ours: Contestant
    what: str
    figure: str
    unit: str
    at_most: float


@dataclass(frozen=True)
class Batch:
    shape: tuple[int, ...]
    dtype: str

    def matches(self, shape: Sequence[int], dtype: str, std: float, **_: float) -> bool:
        """Axes may come in any order, but the values must be numbers that vary."""
        return sorted(shape) == sorted(self.shape) and dtype == self.dtype and std > 0


@dataclass(frozen=True)
class Case:
    """Loaders have a `batch`, and a round of theirs is a window. For the rest it is the whole job.

    data: the files and folders that it reads, within the data folder.
    within: an inner folder that its contestants take for the data folder.
    """

    name: str
    title: str
    data: tuple[str, ...]
    rows: tuple[Ratio | Limit, ...]
    batch: Batch | None = None
    most_rounds: int | None = None
    within: str = ""

    @property
    def contestants(self) -> list[Contestant]:
        pairs = ((row.ours, row.other) if isinstance(row, Ratio) else (row.ours,) for row in self.rows)
        return list({contestant.name: contestant for pair in pairs for contestant in pair}.values())
