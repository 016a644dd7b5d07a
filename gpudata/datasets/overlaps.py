"""Samples that hold the same stored sample, as overlapping windows and repeated samples do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpudata.datasets.base import Dataset, Trace
from indexers.arena import Array


class Runs(NamedTuple):
    """A dataset's indices, cut into runs of the given lengths. No sample overlaps with one of another run."""

    order: Array
    lengths: Array


def runs_of(dataset: Dataset) -> Runs | None:
    """A dataset's samples in runs, or None if no two of them overlap."""
    indices = np.arange(len(dataset))
    if (_highest_among_overlapping(dataset, indices) == indices).all():
        return None
    order = _neighbours_together(dataset)
    places = order.argsort()
    reach = _highest_among_overlapping(dataset, places)[order]
    ends = np.flatnonzero(np.maximum.accumulate(reach) == indices) + 1
    return Runs(order, np.diff(ends, prepend=0))


def without_shared(dataset: Dataset, parts: Sequence[Array]) -> list[Array]:
    """Parts of a dataset, less each sample that overlaps with one of a later part."""
    numbers = np.full(len(dataset), -1)
    for number, indices in enumerate(parts):
        numbers[indices] = number
    highest = _highest_among_overlapping(dataset, numbers)
    return [indices[highest[indices] == number] for number, indices in enumerate(parts)]


def _neighbours_together(dataset: Dataset) -> Array:
    """The indices by where their samples are stored, and those of windows by where these begin in their series."""
    stores: dict[Dataset, int] = {}
    keys = np.full((2, len(dataset)), -1)
    for windows_only in (True, False):
        for trace in _traces(dataset):
            if trace.windows or not windows_only:
                store, indices = trace.windows or (trace.dataset, trace.indices)
                new = keys[0, trace.rows] < 0
                keys[0, trace.rows[new]] = indices[new]
                keys[1, trace.rows[new]] = stores.setdefault(store, len(stores))
    return np.lexsort(keys)


def _highest_among_overlapping(dataset: Dataset, numbers: Array) -> Array:
    """For each sample, the highest of `numbers` among itself and the samples that it overlaps with."""
    of_stored: dict[Dataset, Array] = {}
    for trace in _traces(dataset):
        if trace.dataset not in of_stored:
            of_stored[trace.dataset] = np.zeros(len(trace.dataset), np.int64)
        np.maximum.at(of_stored[trace.dataset], trace.indices, numbers[trace.rows])
    highest = numbers.copy()
    for trace in _traces(dataset):
        highest[trace.rows] = np.maximum(highest[trace.rows], of_stored[trace.dataset][trace.indices])
    return highest


def _traces(dataset: Dataset) -> Iterator[Trace]:
    """One partner in a join, such as a flat field or a label, may serve many samples that have nothing in common."""
    traces = dataset.trace(np.arange(len(dataset)))
    return (trace for trace in traces if trace.windows or not trace.partner)
