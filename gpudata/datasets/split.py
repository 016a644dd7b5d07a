"""`Dataset.split`: parts that share no stored sample.

Samples *overlap* if they hold the same stored sample, as neighbouring windows and repeated samples do.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Samples, Trace
from gpudata.datasets.times import Duration, Moment, as_moment, as_seconds, require_times, span_among, times_of
from indexers.base.arena import Array

_LEEWAY = 0.25  # how far a cut may move to spare a run, as a share of the smallest part


class _Overlaps(NamedTuple):
    """A dataset's indices, cut into runs of the given lengths. No sample overlaps with one of another run."""

    order: Array
    lengths: Array


def split_indices(
    dataset: Samples,
    fractions: Sequence[Any],
    seed: int,
    by: str,
    gap: Duration | None,
    at: Moment | Sequence[Moment] | None,
    time: str | None,
) -> list[Array]:
    """The indices of each part, from the arguments of `Dataset.split`."""
    if by not in ("random", "time"):
        raise ValueError(f'by must be "random" or "time", not {by!r}')
    if by == "random" and not (gap is at is time is None):
        raise ValueError('gap=, at= and time= are for by="time"')
    if bool(fractions) == (at is not None):
        raise ValueError('split takes either fractions, as in split(0.8, 0.2), or by="time" and at=dates')
    dataset.check_fixed()
    if gap is not None and dataset.places(np.arange(0)).windows:
        raise ValueError("windows would reach across the gap. Split the frames by time, then make windows of each part")
    cuts = _cuts(np.ravel(fractions).tolist(), len(dataset)) if fractions else None
    runs = _runs_of(dataset)
    if cuts is not None and by == "random":
        parts = _at_random(len(dataset), cuts, seed) if runs is None else _runs_at_random(runs, cuts, seed)
    else:
        parts = _by_time(dataset, cuts, at, as_seconds(gap or 0, "gap"), time)
    if runs is not None and all(indices.size for indices in parts):
        parts = _without_shared(dataset, parts)
        if not all(indices.size for indices in parts):
            raise ValueError(
                f"these {len(dataset):,} samples overlap too much for {len(parts)} parts that share no frame. "
                "Use smaller windows, or more frames"
            )
    for number, indices in enumerate(parts, 1):
        if not indices.size:
            raise ValueError(
                f"part {number} of {len(parts)} would have none of the {len(dataset):,} samples. "
                + ("Give it a larger fraction" if by == "random" else _advice_on_times(times_of(dataset, time)))
            )
    return parts


def _advice_on_times(times: Array) -> str:
    known = np.sort(times).astype("datetime64[us]").astype("datetime64[s]")
    return (f"They run from {known[0]} to {known[-1]}. " if known.size else "") + "Move the cuts, or shorten the gap"


def _cuts(fractions: list[Any], count: int) -> Array:
    """How many samples come before each part but the first."""
    if not all(isinstance(fraction, int | float) for fraction in fractions):
        raise TypeError(f"split takes fractions, as in split(0.8, 0.2), not {fractions}")
    shares = [fractions[0], 1 - fractions[0]] if len(fractions) == 1 else fractions
    if not all(share > 0 for share in shares) or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be between 0 and 1 and add up to 1, which {fractions} do not")
    return np.array([round(share * count) for share in accumulate(shares[:-1])])


def _at_random(count: int, cuts: Array, seed: int) -> list[Array]:
    from gpudata.randomness import key_of, permuted  # with numba; NumPy's shuffle may change between releases

    return [np.sort(part) for part in np.split(permuted(np.arange(count), count, key_of("split", seed)), cuts)]


def _runs_at_random(runs: _Overlaps, cuts: Array, seed: int) -> list[Array]:
    """Whole runs of overlapping samples where those come close to the fractions, and else one stretch for each part."""
    from gpudata.randomness import key_of, permuted

    count, key = len(runs.order), key_of("split", seed)
    turns = permuted(np.arange(len(runs.lengths)), len(runs.lengths), key)
    order = runs.order[turns.repeat(runs.lengths).argsort(kind="stable")]
    ends = np.append(0, runs.lengths[turns.argsort()].cumsum())
    nearest = np.array([ends[np.abs(ends - cut).argmin()] for cut in cuts])
    if np.abs(nearest - cuts).max() <= _LEEWAY * np.diff([0, *cuts, count]).min():
        return [np.sort(part) for part in np.split(order, nearest)]
    return [np.sort(part) for part in np.split(np.roll(order, int(key) % count), cuts)]


def _by_time(dataset: Samples, cuts: Array | None, at: Any, gap: float, time: str | None) -> list[Array]:
    times = times_of(dataset, time)
    require_times(dataset, times)
    if cuts is None:
        starts = np.array([as_moment(one, "at") for one in (at if np.ndim(at) else [at])], "datetime64[us]")
        if not starts.size or (starts[1:] <= starts[:-1]).any():
            raise ValueError(f"at must be one date, or several in rising order, not {at!r}")
        times = times.astype(starts.dtype)
    else:
        starts = np.append(np.sort(times), np.array("NaT", times.dtype))[cuts]
    numbers = starts.searchsorted(times, "right")
    parts = []
    for number in range(len(starts) + 1):
        own, later = numbers == number, times[numbers > number]
        parts.append(np.flatnonzero(own & (later.min() - times >= span_among(times, gap)) if later.size else own))
    return parts


def _runs_of(dataset: Samples) -> _Overlaps | None:
    """A dataset's samples in runs, or None if no two of them overlap."""
    indices = np.arange(len(dataset))
    if (_highest_among_overlapping(dataset, indices) == indices).all():
        return None
    order = _neighbours_together(dataset)
    places = order.argsort()
    reach = _highest_among_overlapping(dataset, places)[order]
    ends = np.flatnonzero(np.maximum.accumulate(reach) == indices) + 1
    return _Overlaps(order, np.diff(ends, prepend=0))


def _without_shared(dataset: Samples, parts: Sequence[Array]) -> list[Array]:
    """Parts of a dataset, less each sample that overlaps with one of a later part."""
    numbers = np.full(len(dataset), -1)
    for number, indices in enumerate(parts):
        numbers[indices] = number
    highest = _highest_among_overlapping(dataset, numbers)
    return [indices[highest[indices] == number] for number, indices in enumerate(parts)]


def _neighbours_together(dataset: Samples) -> Array:
    """The indices by where their samples are stored, and those of windows by where these begin in their series."""
    stores: dict[Samples, int] = {}
    keys = np.full((2, len(dataset)), -1)
    for windows_only in (True, False):
        for trace in _traces(dataset):
            if trace.windows or not windows_only:
                store, indices = trace.windows or (trace.dataset, trace.indices)
                new = keys[0, trace.rows] < 0
                keys[0, trace.rows[new]] = indices[new]
                keys[1, trace.rows[new]] = stores.setdefault(store, len(stores))
    return np.lexsort(keys)


def _highest_among_overlapping(dataset: Samples, numbers: Array) -> Array:
    """The highest of `numbers` that each sample has, or any that it overlaps with."""
    of_stored: dict[Samples, Array] = {}
    for trace in _traces(dataset):
        if trace.dataset not in of_stored:
            of_stored[trace.dataset] = np.zeros(len(trace.dataset), np.int64)
        np.maximum.at(of_stored[trace.dataset], trace.indices, numbers[trace.rows])
    highest = numbers.copy()
    for trace in _traces(dataset):
        highest[trace.rows] = np.maximum(highest[trace.rows], of_stored[trace.dataset][trace.indices])
    return highest


def _traces(dataset: Samples) -> Iterator[Trace]:
    """The traces that count. A partner in a join, such as a flat field, may serve samples with nothing in common."""
    traces = dataset.trace(np.arange(len(dataset)))
    return (trace for trace in traces if trace.windows or not trace.partner)
