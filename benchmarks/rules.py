"""The terms in which cases are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.environments import OWN


@dataclass(frozen=True)
class Contestant:
    """One program that is timed, in a process of its own.

    entry: "module:function" within this package. It takes `Folders` and `options`, and returns batches or a trial.
    shortcuts: the work that gpudata does and this contestant is spared.
    """

    name: str
    entry: str
    options: Mapping[str, object] = field(default_factory=dict)
    environment: str = OWN
    shortcuts: str = ""
    tuned_malloc: bool = False


@dataclass(frozen=True)
class Race:
    """gpudata's speed over that of each of the `others`. `work` is its label in the tables and the chart."""

    work: str
    ours: Contestant
    others: Sequence[Contestant]
    in_summary: bool = False


@dataclass(frozen=True)
class Reading:
    """One figure of gpudata's, with nothing to compare. A `sentence`, with {} for the figure, goes into the summary."""

    work: str
    ours: Contestant
    figure: str
    unit: str
    sentence: str = ""


@dataclass(frozen=True)
class Batch:
    """The batch that every loader of a case must give."""

    shape: tuple[int, ...]
    dtype: str

    def matches(self, shape: Sequence[int], dtype: str, std: float, **_: float) -> bool:
        """Axes may come in any order, but the values must be numbers that vary."""
        return sorted(shape) == sorted(self.shape) and dtype == self.dtype and std > 0


@dataclass(frozen=True)
class Case:
    """Contestants that take turns on the same data.

    data: the files and folders that it reads, within the data folder.
    batch: given for loaders, whose round is a timed window. For the rest, a round is the whole job.
    within: an inner folder that its contestants take for the data folder.
    """

    name: str
    data: Sequence[str]
    races: Sequence[Race] = ()
    readings: Sequence[Reading] = ()
    batch: Batch | None = None
    most_rounds: int | None = None
    within: str = ""

    @property
    def contestants(self) -> list[Contestant]:
        everyone = [reading.ours for reading in self.readings] + [race.ours for race in self.races]
        everyone += [other for race in self.races for other in race.others]
        return list({contestant.name: contestant for contestant in everyone}.values())
