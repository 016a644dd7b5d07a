"""What makes samples of different parts partners: each gets an int64 key, or NO_KEY, and equal keys pair up."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from gpudata.datasets.base import Places
from indexers.arena import Array

NO_KEY = -1

_DATA_SUFFIX = r"fits?|fts|np[yz]|tfrecords?|tfrec|records?|jpe?g|png|gif|bmp|tiff?|webp"
SUFFIX = re.compile(rf"\.(?:(?:(?:{_DATA_SUFFIX})\.)?(?:fz\.)?(?:gz|bz2|fz|zz|zlib)|[a-z][a-z0-9]*)$", re.IGNORECASE)


def keys_by_name(parts: Sequence[Places]) -> list[Array]:
    """File names without suffixes. Where names repeat, with as few of their folders as tell them apart."""
    keys, folders = _keys_by_path(parts, partial(_stem, folders=0)), 1
    while _repeats(keys) and any(path.count("/") >= folders for part in parts for path in part.paths):
        deeper = _keys_by_path(parts, partial(_stem, folders=folders))
        if not _any_shared(deeper):  # these are the parts' own folders
            break
        keys, folders = min(keys, deeper, key=_repeats), folders + 1
    return keys


def keys_by_pattern(parts: Sequence[Places], pattern: re.Pattern[str]) -> list[Array]:
    """What the pattern's groups capture in the file name, or in the whole path if the pattern has a slash."""
    whole = "/" in pattern.pattern

    def captured(path: str) -> Hashable:
        found = pattern.search(path if whole else path.rpartition("/")[2])
        groups = tuple(group for group in found.groups() if group is not None) if found else ()
        return groups or None

    return _keys_by_path(parts, captured)


def keys_by_time(parts: Sequence[Array], within: np.timedelta64) -> list[Array]:
    """Each time of the part that has the fewest takes the nearest of every other part."""
    distinct = [np.unique(times[~np.isnat(times)]) for times in parts]
    anchors = min(distinct, key=len)
    keys, unused = [], len(anchors)
    for times, candidates in zip(parts, distinct, strict=True):
        of_candidates = unused + np.arange(len(candidates))
        unused += len(candidates)
        takers, taken = _nearest(anchors, candidates, within)
        of_candidates[taken] = takers
        keys.append(np.append(of_candidates, NO_KEY)[candidates.searchsorted(times)])  # NaT sorts last
    return keys


def _nearest(anchors: Array, candidates: Array, within: np.timedelta64) -> tuple[Array, Array]:
    """Pairs of places in two sorted arrays. A candidate goes to the closest anchor that it is nearest to."""
    after = candidates.searchsorted(anchors)
    sides = np.column_stack((after - 1, after)).clip(0, len(candidates) - 1)
    distances = np.abs(candidates[sides] - anchors[:, np.newaxis])
    wanted = distances <= np.minimum(distances.min(axis=1, keepdims=True), within)
    wanted[:, 1] &= sides[:, 0] != sides[:, 1]
    takers, taken = np.nonzero(wanted)[0], sides[wanted]
    if np.diff(takers).all() and np.diff(taken).all():
        return takers, taken
    order = distances[wanted].argsort(kind="stable")  # ties go to the earlier
    served, taker_of = set(), {}
    for taker, candidate in zip(takers[order].tolist(), taken[order].tolist(), strict=True):
        if taker not in served and candidate not in taker_of:
            served.add(taker)
            taker_of[candidate] = taker
    return np.array(list(taker_of.values())), np.array(list(taker_of))


def _stem(path: str, folders: int) -> str:
    return SUFFIX.sub("", "/".join(path.rsplit("/", folders + 1)[-folders - 1 :]))


def _keys_by_path(parts: Sequence[Places], name_of: Callable[[str], Hashable]) -> list[Array]:
    """In files of many samples, a sample's number is part of its key."""
    numbers: dict[Hashable, int] = {None: NO_KEY}
    stride = 1 + max(0 if part.whole_files else int(part.positions.max(initial=0)) for part in parts)
    keys = []
    for part in parts:
        firsts = np.flatnonzero(np.append(True, part.paths[1:] != part.paths[:-1]))
        of_files = np.array([numbers.setdefault(name_of(path), len(numbers)) for path in part.paths[firsts]])
        files = of_files.repeat(np.diff(firsts, append=len(part.paths)))
        keys.append(np.where(files == NO_KEY, NO_KEY, files * stride + (0 if part.whole_files else part.positions)))
    if stride == 1:
        return keys
    distinct = np.unique(np.concatenate([[NO_KEY], *keys]))
    return [distinct.searchsorted(part) - 1 for part in keys]


def _repeats(keys: Sequence[Array]) -> int:
    return sum(len(part) - int(np.count_nonzero(np.bincount(part))) for part in keys)


def _any_shared(keys: Sequence[Array]) -> bool:
    return all(np.isin(part, keys[0]).any() for part in keys[1:])
