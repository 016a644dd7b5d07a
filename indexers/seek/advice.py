"""What a source has of seek points, and what it would gain by more."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from indexers.errors import DataError
from indexers.indexing.scanning import thread_count
from indexers.seek.finding import pending
from indexers.seek.points import SeekPoints

_PROBES, _PROBE_BYTES = 16, 2**24
_LEAST_GAIN = 1.1


@dataclass(frozen=True)
class Coverage:
    """Of the pictures or images that were looked at: those that have seek points, and those that cannot be cut."""

    noun: str
    cut: int
    ordinary: int
    nbytes: int


@dataclass(frozen=True)
class Advice:
    """Finding the missing seek points takes up to `nbytes` and about `seconds`, if the disk keeps up.

    gain: how many times as fast `crops` are then expected to decode.
    """

    nbytes: int
    seconds: float
    gain: float
    crops: str


def coverage(points: SeekPoints) -> list[Coverage]:
    found = []
    for subject in points.subjects:
        if directory := subject.directory:
            cut, looked_at = int(np.count_nonzero(directory.sizes)), len(directory.sizes) - len(pending(subject))
            found.append(Coverage(subject.noun, cut, looked_at - cut, int(directory.sizes.sum())))
    return found


def advise(sources: Iterable[SeekPoints]) -> Advice | None:
    """None if there is little to gain. It reads a few samples."""
    nbytes, seconds, best = 0.0, 0.0, None
    local = (points for points in sources if isinstance(points.cache, Path))  # a request costs more than they save
    for subject in (subject for points in local for subject in points.subjects):
        if not len(items := pending(subject)):
            continue
        sizes = subject.items()[2]
        missing = int(sizes[items].sum())
        count = int(np.clip(_PROBE_BYTES * len(items) // max(missing, 1), 1, min(_PROBES, len(items))))
        try:
            forecast = subject.forecast(items[np.arange(count) * len(items) // count])
        except DataError:  # whoever reads the data reports it
            continue
        cut = missing * forecast.share
        nbytes, seconds = nbytes + missing * forecast.room_a_byte, seconds + missing * forecast.seconds_a_byte
        gain = 1 / (1 - forecast.saving * cut / max(int(sizes.sum()), 1))
        best = max(best or (0.0, ""), (gain, forecast.crops))
    return Advice(int(nbytes), seconds / thread_count(), *best) if best and best[0] >= _LEAST_GAIN else None
