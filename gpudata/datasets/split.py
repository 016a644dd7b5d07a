"""`Dataset.split`: parts that share no stored sample.

Samples *overlap* if they hold the same stored sample, as neighbouring windows and repeated samples do.
"""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Samples, Trace
from gpudata.datasets.keys import groups_by
from gpudata.datasets.times import Duration, Moment, as_moment, as_seconds, require_times, span_among, times_of
from indexers.base.arena import Array

_LEEWAY = 0.25  # how far a cut may move to spare a run, as a share of the smallest part
_LAST_DIGIT = re.compile(r"[0-9](?=[^0-9]*$)")


class _Overlaps(NamedTuple):
    """A dataset's indices, cut into runs of the given lengths. No sample overlaps with one of another run."""

    order: Array
    lengths: Array


def split_indices(
    dataset: Samples,
    fractions: Sequence[Any],
    seed: int,
    by: str | Sequence[str],
    stratify: str | Sequence[str] | None,
    gap: Duration | None,
    at: Moment | Sequence[Moment] | None,
    time: str | None,
) -> list[Array]:
    """The indices of each part, from the arguments of `Dataset.split`."""
    if by != "time" and any(option is not None for option in (gap, at, time)):
        raise ValueError('gap=, at= and time= are for by="time"')
    if by == "time" and stratify is not None:
        raise ValueError('parts that follow one another in time cannot be stratified: leave out by="time" or stratify=')
    if bool(fractions) == (at is not None):
        raise ValueError('split takes either fractions, as in split(0.8, 0.2), or by="time" and at=dates')
    dataset.check_fixed()
    if not len(dataset):
        raise ValueError("split was given a dataset without samples. Check the filter or slice that made it")
    if gap is not None and dataset.places(np.arange(0)).windows:
        raise ValueError("windows would reach across the gap. Split the frames by time, then make windows of each part")
    shares = _shares(np.ravel(fractions).tolist()) if fractions else []
    runs, advice = _runs_of(dataset), "Give it a larger fraction"
    if by == "time":
        parts = _by_time(dataset, shares, at, as_seconds(gap or 0, "gap"), time)
    elif by == "random" and stratify is None:
        cuts = _cuts(shares, len(dataset))
        parts = _at_random(len(dataset), cuts, seed) if runs is None else _runs_at_random(runs, cuts, seed)
    else:
        parts = _by_values(dataset, shares, seed, None if by == "random" else by, stratify, runs)
        advice += ", or try another seed"
    if runs is not None and all(indices.size for indices in parts):
        parts = _without_shared(dataset, parts)
        if not all(indices.size for indices in parts):
            raise ValueError(
                f"these {len(dataset):,} samples overlap too much for {len(parts)} parts that share no frame or image. "
                "Use more images or frames, or smaller windows. The tiles of one image always stay together"
            )
    for number, indices in enumerate(parts, 1):
        if not indices.size:
            raise ValueError(
                f"part {number} of {len(parts)} would have none of the {len(dataset):,} samples. "
                + (_advice_on_times(times_of(dataset, time)) if by == "time" else advice)
            )
    return parts


def _advice_on_times(times: Array) -> str:
    known = np.sort(times).astype("datetime64[us]").astype("datetime64[s]")
    return f"They run from {known[0]} to {known[-1]}. Move the cuts, or shorten the gap"


def _shares(fractions: list[Any]) -> list[float]:
    if not all(isinstance(fraction, int | float) for fraction in fractions):
        raise TypeError(f"split takes fractions, as in split(0.8, 0.2), not {fractions}")
    shares = [fractions[0], 1 - fractions[0]] if len(fractions) == 1 else fractions
    if not all(share > 0 for share in shares) or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be between 0 and 1 and add up to 1, which {fractions} do not")
    return shares


def _cuts(shares: Sequence[float], count: int) -> Array:
    """How many samples come before each part but the first."""
    return np.array([round(share * count) for share in accumulate(shares[:-1])])


def _shuffled(count: int, seed: int) -> Array:
    from gpudata.randomness import key_of, permuted  # with numba; NumPy's shuffle may change between releases

    return permuted(np.arange(count), count, key_of("split", seed))


def _at_random(count: int, cuts: Array, seed: int) -> list[Array]:
    return [np.sort(part) for part in np.split(_shuffled(count, seed), cuts)]


def _runs_at_random(runs: _Overlaps, cuts: Array, seed: int) -> list[Array]:
    """Random parts of whole runs, if those come close to the fractions. Otherwise each part is one stretch."""
    from gpudata.randomness import key_of

    count, turns = len(runs.order), _shuffled(len(runs.lengths), seed)
    order = runs.order[turns.repeat(runs.lengths).argsort(kind="stable")]
    ends = np.append(0, runs.lengths[turns.argsort()].cumsum())
    nearest = np.array([ends[np.abs(ends - cut).argmin()] for cut in cuts])
    if np.abs(nearest - cuts).max() <= _LEEWAY * np.diff([0, *cuts, count]).min():
        return [np.sort(part) for part in np.split(order, nearest)]
    return [np.sort(part) for part in np.split(np.roll(order, int(key_of("split", seed)) % count), cuts)]


def _by_values(
    dataset: Samples,
    shares: Sequence[float],
    seed: int,
    by: str | Sequence[str] | None,
    stratify: str | Sequence[str] | None,
    runs: _Overlaps | None,
) -> list[Array]:
    """Parts that keep groups whole, or the shares of classes, or both."""
    groups = None
    if by is not None:
        values, groups = groups_by(dataset, by, "by")
    elif runs is not None:
        groups = np.arange(len(runs.lengths)).repeat(runs.lengths)[runs.order.argsort()]
    if stratify is None:
        lots = np.array([_lot(value, seed) for value in values])
        numbers = np.cumsum(shares[:-1]).searchsorted(lots, "right")[groups]
    else:
        _, classes = groups_by(dataset, stratify, "stratify")
        numbers = _dealt(classes, shares, seed) if groups is None else _groups_dealt(groups, classes, shares, seed)
    return [np.flatnonzero(numbers == number) for number in range(len(shares))]


def _lot(values: tuple[Any, ...], seed: int) -> float:
    """A number in [0, 1) that depends on a group's own values alone, so that no other sample can move the group.

    Ten groups that differ only in their last digit get a tenth each, so a few numbered ones still fit the fractions.
    """

    def hashed(text: str) -> int:
        return int.from_bytes(
            hashlib.blake2b(f"{seed}/{text}".encode(errors="surrogateescape"), digest_size=6).digest()
        )

    text = "/".join(map(_plainly, values))
    if (found := _LAST_DIGIT.search(text)) is None:
        return hashed(text) / 2**48
    turn = hashed(f"{text[: found.start()]}#{text[found.end() :]}")
    return (((1, 3, 7, 9)[turn % 4] * int(found[0]) + turn // 4) % 10 + hashed(text) / 2**48) / 10


def _plainly(value: Any) -> str:
    """One spelling for 377, 377.0 and "0377", since a new file may change the type of a whole column."""
    if isinstance(value, str) and value.isdecimal():
        return value.lstrip("0") or "0"
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value)


def _dealt(classes: Array, shares: Sequence[float], seed: int) -> Array:
    """Each sample's part. The samples are dealt out class by class, in an order of parts that spreads each evenly."""
    counts = np.diff([0, *_cuts(shares, len(classes)), len(classes)])
    moments = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    turns = np.arange(len(counts)).repeat(counts)[moments.argsort(kind="stable")]
    order = np.lexsort((_shuffled(len(classes), seed), _shuffled(int(classes.max(initial=0)) + 1, seed)[classes]))
    numbers: Array = turns[order.argsort()]
    return numbers


def _groups_dealt(groups: Array, classes: Array, shares: Sequence[float], seed: int) -> Array:
    """Each sample's part. Groups are dealt out, the largest first, to the part that most lacks their classes."""
    pairs, counts = np.unique(np.column_stack((groups, classes)), axis=0, return_counts=True)
    totals, edges = np.bincount(classes), pairs[:, 0].searchsorted(np.arange(groups.max(initial=-1) + 2))
    weights = counts / totals[pairs[:, 1]]  # so that a rare class counts as much as a common one
    numbers, fullness = np.zeros(len(edges) - 1, np.int64), np.zeros((len(shares), len(totals)))
    scales = 1 / np.array(shares)[:, np.newaxis]
    # Groups of about the same weight come in the seed's order.
    ranks = np.ceil(np.log2(np.maximum.reduceat(weights, edges[:-1])))
    for group in np.lexsort((_shuffled(len(numbers), seed), -ranks)).tolist():
        own = slice(edges[group], edges[group + 1])
        kinds, gains = pairs[own, 1], scales * weights[own]
        numbers[group] = number = ((fullness[:, kinds] + gains / 2) @ weights[own]).argmin()
        fullness[number, kinds] += gains[number]
    parts: Array = numbers[groups]
    return parts


def _by_time(dataset: Samples, shares: Sequence[float], at: Any, gap: float, time: str | None) -> list[Array]:
    """Parts that follow one another in time, each of which ends at least `gap` seconds before the next."""
    times = times_of(dataset, time)
    require_times(dataset, times)
    if not shares:
        starts = np.array([as_moment(one, "at") for one in (at if np.ndim(at) else [at])], "datetime64[us]")
        if not starts.size or (starts[1:] <= starts[:-1]).any():
            raise ValueError(f"at must be one date, or several in rising order, not {at!r}")
        times = times.astype(starts.dtype)
    else:
        starts = np.append(np.sort(times), np.array("NaT", times.dtype))[_cuts(shares, len(times))]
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
    """The indices in the order in which their samples are stored. Windows go in the order in which they begin."""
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
    """For each sample, the highest of `numbers` among it and the samples that it overlaps with."""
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
    """The traces that show overlaps. A partner in a join, such as a flat field, may serve unrelated samples."""
    traces = dataset.trace(np.arange(len(dataset)))
    return (trace for trace in traces if trace.windows or not trace.partner)
