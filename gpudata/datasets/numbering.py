"""The order of frames that have no times: by their rows in a file, or by the numbers in the names of their files."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise

import numpy as np

from gpudata.datasets.base import Dataset, Places
from gpudata.datasets.keys import SUFFIX
from indexers.arena import Array

GAP_IN_CADENCES = 1.5  # halfway between jitter and one missing frame

_DECIMAL, _INTEGER = re.compile(r"(\d+(?:\.\d+)?)"), re.compile(r"(\d+)")

Words = tuple[str | Decimal, ...]  # text and numbers in turn


def numbered(dataset: Dataset, places: Places, heed_gaps: bool = True) -> Places:
    """The places of all samples, where files of one frame each have positions that follow the numbers in their names.

    Each folder begins a new series. With `heed_gaps`, so does a jump in the numbers, or a name of another clip.
    """
    if places.times is not None:  # an export has recorded its source's
        return places
    runs, positions = np.zeros_like(places.series), places.positions.copy()
    of_files: dict[Dataset, tuple[Array, Array]] = {}
    for trace in dataset.trace(np.arange(len(dataset))):
        if not trace.partner and trace.dataset.places(trace.indices[:0]).whole_files:
            if trace.dataset not in of_files:  # all files count, so that those that were filtered out leave holes
                paths = trace.dataset.places(np.arange(len(trace.dataset))).paths.tolist()
                of_files[trace.dataset] = _runs_and_ranks(paths, heed_gaps)
            runs[trace.rows], positions[trace.rows] = (column[trace.indices] for column in of_files[trace.dataset])
    return replace(places, series=combined(places.series, runs), positions=positions)


def combined(series: Array, others: Array) -> Array:
    """A number for each pair of numbers."""
    numbers: Array = np.unique(series * (others.max(initial=0) + 1) + others, return_inverse=True)[1]
    return numbers


def _runs_and_ranks(paths: list[str], heed_gaps: bool) -> tuple[Array, Array]:
    """For each file, the number of its run of frames and its rank among all files."""
    folders: dict[str, list[int]] = {}
    for number, path in enumerate(paths):
        folders.setdefault(path.rpartition("/")[0], []).append(number)
    runs, ranks, done = np.zeros(len(paths), np.int64), np.zeros(len(paths), np.int64), 0
    for members in folders.values():
        names = [paths[number].rpartition("/")[2] for number in members]
        words, order = _words(names), list(range(len(names)))
        if names == sorted(names):  # else the user has listed them in an order of their own
            order.sort(key=words.__getitem__)
        in_turn = [words[at] for at in order]
        breaks = _breaks(in_turn) if heed_gaps and in_turn == sorted(in_turn) else [False] * (len(names) - 1)
        files = np.array(members)[order]
        runs[files], ranks[files] = done + np.cumsum([0, *breaks]), done + np.arange(len(files))
        done += len(files)
    return runs, ranks


def _words(names: Sequence[str]) -> list[Words]:
    """In "t0.25" the dot is a decimal point. It is none where that would make "a.1.1" and "a.1.10" equal."""
    stems = [SUFFIX.sub("", name) for name in names]
    words = [_cut(stem, _DECIMAL) for stem in stems]
    return words if len(set(words)) == len(set(stems)) else [_cut(stem, _INTEGER) for stem in stems]


def _cut(stem: str, number: re.Pattern[str]) -> Words:
    return tuple(Decimal(word) if at % 2 else word for at, word in enumerate(number.split(stem)))


def _breaks(names: Sequence[Words]) -> list[bool]:
    """Whether each name but the first begins a new run. The frame number is the one that changes most often."""
    changes = [_first_change(before, after) for before, after in pairwise(names)]
    counts = Counter(at for at, _ in changes)
    frame = max(counts, key=lambda at: (counts[at], at), default=0)
    steps = [step for at, step in changes if at == frame and step is not None]
    if not steps:
        return [False] * len(changes)
    longest = float(statistics.median_low(steps)) * GAP_IN_CADENCES
    return [at < frame or (at == frame and (step is None or step > longest)) for at, step in changes]


def _first_change(before: Words, after: Words) -> tuple[int, Decimal | None]:
    """Which word is the first to differ, and by how much if it is a number."""
    for at, (old, new) in enumerate(zip(before, after, strict=False)):
        if old != new:
            return at, new - old if isinstance(old, Decimal) and isinstance(new, Decimal) else None
    return min(len(before), len(after)), None
