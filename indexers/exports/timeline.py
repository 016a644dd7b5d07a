"""Where and when an export's samples lay in its source, so that shards neither add breaks nor hide gaps."""

from collections.abc import Sequence

import numpy as np

from indexers.arena import Array
from indexers.exports.manifest import Part

TIME = np.dtype("datetime64[us]")
NO_SERIES = -1  # of samples that have no neighbours


def runs_of(series: Array, positions: Array) -> Array:
    """A row for each run of neighbours: its series, its first position and its length."""
    firsts = np.flatnonzero(np.append(True, (np.diff(series) != 0) | (np.diff(positions) != 1)))[: len(series)]
    return np.column_stack((series[firsts], positions[firsts], np.diff(firsts, append=len(series))))


class Runs:
    """The series and position of each sample, from the rows that `runs_of` gives."""

    def __init__(self, runs: Array) -> None:
        self._series, self._positions, lengths = runs.T
        self._firsts = lengths.cumsum() - lengths

    def at(self, indices: Array) -> tuple[Array, Array]:
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return self._series[numbers], self._positions[numbers] + indices - self._firsts[numbers]


class Timeline:
    """Gives the series, positions and times of samples. `kept` has the places of those left, if not all are."""

    def __init__(self, parts: Sequence[Part], kept: Array | None) -> None:
        runs = [np.array(part.runs, np.int64) for part in parts]
        self._runs, self._kept, self._times = Runs(np.concatenate(runs).reshape(-1, 3)), kept, None
        if any(part.times for part in parts):
            self._times = np.array([time for part in parts for time in part.times or [None] * part.samples], TIME)

    def __call__(self, indices: Array) -> tuple[Array, Array, Array]:
        indices = indices if self._kept is None else self._kept[indices]
        times = np.full(len(indices), "NaT", TIME) if self._times is None else self._times[indices]
        series, positions = self._runs.at(indices)
        return np.where(series == NO_SERIES, indices, series), positions, times
