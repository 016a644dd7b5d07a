"""`Dataset.split`: parts that share no sample."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset
from gpudata.datasets.subset import Subset
from gpudata.datasets.times import Duration, Moment, as_duration, as_moment, require_times, times_of
from indexers.arena import Array


def split(
    dataset: Dataset,
    fractions: Sequence[Any],
    seed: int,
    by: str,
    gap: Duration | None,
    at: Moment | Sequence[Moment] | None,
    time: str | None,
) -> tuple[Dataset, ...]:
    if by not in ("random", "time"):
        raise ValueError(f'by must be "random" or "time", not {by!r}')
    if by == "random" and not (gap is at is time is None):
        raise ValueError('gap=, at= and time= are for by="time"')
    if bool(fractions) == (at is not None):
        raise ValueError('split takes either fractions, as in split(0.8, 0.2), or by="time" and at=dates')
    places = dataset.places(np.arange(0))  # refuses samples that change with the epoch
    if gap is not None and places.windows:
        raise ValueError("windows would reach across the gap. Split the frames by time, then make windows of each part")
    cuts = _cuts(np.ravel(fractions).tolist(), len(dataset)) if fractions else None
    if cuts is not None and by == "random":
        parts = _at_random(len(dataset), cuts, seed)
    else:
        parts = _by_time(dataset, cuts, at, as_duration(gap or 0, "gap"), time)
    for number, indices in enumerate(parts, 1):
        if not indices.size:
            raise ValueError(
                f"part {number} of {len(parts)} would have none of the {len(dataset):,} samples. "
                + ("Give it a larger fraction" if by == "random" else _advice_on_times(times_of(dataset, time)))
            )
    return tuple(Subset(dataset, indices) for indices in parts)


def _advice_on_times(times: Array) -> str:
    known = np.sort(times).astype("datetime64[s]")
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
    from gpudata.randomness import key_of, permuted  # NumPy's shuffle may change between its releases

    return [np.sort(part) for part in np.split(permuted(np.arange(count), count, key_of("split", seed)), cuts)]


def _by_time(dataset: Dataset, cuts: Array | None, at: Any, gap: np.timedelta64, time: str | None) -> list[Array]:
    times = times_of(dataset, time)
    require_times(dataset, times)
    if cuts is None:
        starts = np.array([as_moment(one, "at") for one in (at if np.ndim(at) else [at])], times.dtype)
        if not starts.size or (starts[1:] <= starts[:-1]).any():
            raise ValueError(f"at must be one date, or several in rising order, not {at!r}")
    else:
        starts = np.append(np.sort(times), np.datetime64("NaT", "us"))[cuts]
    numbers = starts.searchsorted(times, "right")
    parts = []
    for number in range(len(starts) + 1):
        own, later = numbers == number, times[numbers > number]
        parts.append(np.flatnonzero(own & (times <= later.min() - gap) if later.size else own))
    return parts
