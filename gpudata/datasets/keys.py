"""Keys that pair samples up or group them.

Each sample of a part gets an int64 key, or NO_KEY if it has none. Samples with equal keys belong together.
"""

import datetime
import posixpath
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudata.datasets.base import Places, Reading, Samples
from gpudata.datasets.scalars import single_values
from gpudata.datasets.times import as_comparable, is_time, seconds_in, times_of
from indexers.base.arena import Array
from indexers.base.names import split_of
from indexers.formats.registry import FORMATS

NO_KEY = -1

_DATA_SUFFIX = "|".join(re.escape(suffix[1:]) for format in FORMATS.values() for suffix in format.suffixes)
SUFFIX = re.compile(rf"\.(?:(?:(?:{_DATA_SUFFIX})\.)?(?:fz\.)?(?:gz|bz2|fz|zz|zlib)|[a-z][a-z0-9]*)$", re.IGNORECASE)
_DATA_NAME = re.compile(rf"\.(?:{_DATA_SUFFIX}|gz|bz2|jp2|ppm|pgm|avif|dcm)$", re.IGNORECASE)
_MAY_BE_TIME = re.compile(r"\n\s*(19|20)\d\d+[-./_T ]")


def keys_by_name(parts: Sequence[Places]) -> list[Array]:
    """Keys from file names without suffixes. Where names repeat, the fewest folders that tell them apart count too."""
    keys, folders = _keys_by_path(parts, partial(_stem, folders=0)), 1
    while _repeats(keys) and any(path.count("/") >= folders for part in parts for path in part.paths):
        deeper = _keys_by_path(parts, partial(_stem, folders=folders))
        if not _any_shared(deeper):  # these are the parts' own folders
            break
        keys, folders = min(keys, deeper, key=_repeats), folders + 1
    return keys


def keys_by_pattern(parts: Sequence[Places], pattern: re.Pattern[str]) -> list[Array]:
    """Keys from what a pattern's groups capture in the file name, or in the whole path if the pattern has a slash."""
    whole = "/" in pattern.pattern

    def captured(path: str) -> Hashable:
        found = pattern.search(path if whole else path.rpartition("/")[2])
        groups = tuple(group for group in found.groups() if group is not None) if found else ()
        return groups or None

    return _keys_by_path(parts, captured)


def groups_by(dataset: Samples, names: str | Sequence[str], option: str) -> tuple[list[tuple[Any, ...]], Array]:
    """The distinct values of some fields or keywords, and each sample's number among them. All must have one."""
    values, (keys,) = keys_by_values([dataset], [names], option)
    if (absent := np.flatnonzero(keys == NO_KEY)).size:
        raise dataset.origin(int(absent[0]), None, Reading()).error(
            f"it has no value for {option}={names!r}",
            "Leave such samples out with where, as in where('NAME is not None').",
        )
    return values, keys.astype(np.int64)


def keys_by_values(
    parts: Sequence[Samples], names: Sequence[str | Sequence[str]], option: str
) -> tuple[list[tuple[Any, ...]], list[Array]]:
    """The distinct values of some fields or header keywords, and each part's keys. "name" is the file's name."""
    listed = [[one] if isinstance(one, str) else one for one in names]
    for one in listed:
        if not isinstance(one, Sequence) or not one or not all(isinstance(name, str) for name in one):
            raise TypeError(f"{option}= takes the names of fields or header keywords, not {one!r:.80}")
    if len({len(one) for one in listed}) > 1:
        raise ValueError(f"{option}= must name as many keys for each part, which {list(names)} does not")
    columns = [_alike(parts, across, option) for across in zip(*listed, strict=True)]
    numbers: dict[tuple[Any, ...], int] = {}
    keys = [
        np.array([NO_KEY if None in key else numbers.setdefault(key, len(numbers)) for key in zip(*own, strict=True)])
        for own in zip(*columns, strict=True)
    ]
    return list(numbers), keys


def is_file_name(dataset: Samples, name: str | Sequence[str]) -> bool:
    """Whether a key is the name of each sample's file, and not a field."""
    return name in ("name", ("name",), ["name"]) and "name" not in dataset.fields


def _alike(parts: Sequence[Samples], names: Sequence[str], option: str) -> list[list[Hashable]]:
    """Each part's values of one key, in a form that is equal for all spellings of a name, a number or a time."""
    are_paths = [is_file_name(part, name) for part, name in zip(parts, names, strict=True)]
    columns: list[list[Any]] = [
        part.places(np.arange(len(part))).paths.tolist() if is_path else single_values(part, name, option)
        for part, name, is_path in zip(parts, names, are_paths, strict=True)
    ]
    if all(are_paths):
        columns = [[_stem(path, folders=0) for path in column] for column in columns]
    elif len(parts) > 1:
        are_names = [is_path or _has_suffix(column[0]) for column, is_path in zip(columns, are_paths, strict=True)]
        spelling = min(range(len(parts)), key=lambda at: (are_paths[at], are_names[at]))
        for at, part in enumerate(parts):
            if are_names[at] and at != spelling:
                columns[at] = _spelled_like(columns[spelling], columns[at], part if are_paths[at] else None)
    kinds = {kind for column in columns for kind in set(map(type, column))}
    if kinds == {str} and not any(_MAY_BE_TIME.search("\n" + "\n".join(column)) for column in columns):
        return [[value or None for value in column] for column in columns]
    has_numbers = any(issubclass(kind, int | float | np.floating) for kind in kinds)
    return [[_meaning(value, has_numbers) for value in column] for column in columns]


def _meaning(value: Any, among_numbers: bool) -> Hashable:
    """A value as a key: a time or a number for text that spells one, and None for what is absent."""
    if isinstance(value, str):
        if among_numbers and value.removeprefix("-").isdecimal():
            return int(value)
        if not (value.lstrip().startswith(("19", "20")) and is_time(value)):
            return value or None
    if isinstance(value, str | datetime.date | np.datetime64):
        moment = np.array(as_comparable(value))
        in_microseconds = moment.astype("datetime64[us]")
        value = (in_microseconds if in_microseconds == moment else moment)[()]
    known: Hashable = value if value == value else None  # NaN and NaT are absent
    return known


def _has_suffix(value: Any) -> bool:
    """Whether a value is named like a data file. The end of an id such as "J0437.a" is not a suffix."""
    return isinstance(value, str) and _DATA_NAME.search(value) is not None


def _spelled_like(values: Sequence[Any], paths: Sequence[Any], files: Samples | None) -> list[Any]:
    """The paths as another part's `values` spell them. A path that no value names becomes its name without a suffix.

    files: the dataset that has these paths, if the times in its file names may be what the values mean.
    """
    texts = {value: value for value in values if isinstance(value, str)}
    if "/" in (spelled := "".join(texts)) or "\\" in spelled:
        texts = {posixpath.normpath(text.replace("\\", "/")).lstrip("/"): text for text in texts if text}
    if not spelled.isascii():  # macOS spells the accents in file names in its own way
        texts = {unicodedata.normalize("NFC", text): value for text, value in texts.items()}
        paths = [unicodedata.normalize("NFC", path) if isinstance(path, str) else path for path in paths]
    found = _named(texts, paths)
    if not any(found) and (folder := posixpath.commonpath([posixpath.dirname(text) for text in texts] or [""])):
        # The table was made where the files lay elsewhere. Those of another split would get wrong labels.
        listed, own = (_splits_in(path) for path in (folder, str(paths[0]).rpartition("/")[0]))
        if not (listed and own and listed[-1] != own[-1]):
            found = _named({text[len(folder) + 1 :]: value for text, value in texts.items()}, paths)
    if files is not None and not all(found) and all(map(_is_moment, filter(None, values))):
        return list(times_of(files, "name"))
    return [
        value or (_stem(path, folders=0) if isinstance(path, str) else path)
        for value, path in zip(found, paths, strict=True)
    ]


def _named(texts: dict[str, str], paths: Sequence[Any]) -> list[str | None]:
    """The value of the text that each path ends in, with or without its suffix. More folders make a better match."""
    depths = sorted({text.count("/") for text in texts}, reverse=True)
    bare: dict[str, str | None] = {}
    for text in filter(_DATA_NAME.search, texts):  # "a.jpg" names a.png too, unless another text could as well
        short = SUFFIX.sub("", text)
        bare[short] = None if short in bare else texts[text]

    def value_of(path: str) -> str | None:
        for depth in depths:
            tail = "/".join(path.rsplit("/", depth + 1)[-depth - 1 :]) if depth else path.rpartition("/")[2]
            if value := texts.get(tail) or texts.get(stem := SUFFIX.sub("", tail)) or bare.get(stem):
                return value
        return None

    return [value_of(path) if isinstance(path, str) else None for path in paths]


def _splits_in(folder: str) -> list[str]:
    return [split.role for split in map(split_of, folder.split("/")[-2:]) if split]


def _is_moment(value: Any) -> bool:
    return isinstance(value, datetime.date | np.datetime64) or (isinstance(value, str) and is_time(value))


def keys_by_time(parts: Sequence[Array], within: np.timedelta64) -> list[Array]:
    """Keys by which each time of the part that has the fewest takes the nearest of every other part."""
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


def least_tolerance(parts: Sequence[Array]) -> float:
    """The seconds that partners must be allowed to lie apart, for one time to have a partner in every part."""
    distinct = [np.unique(times[~np.isnat(times)]) for times in parts]
    anchors = min(distinct, key=len)
    distances = [_neighbours(anchors, candidates)[1].min(axis=1) for candidates in distinct]
    return float(seconds_in(np.max(distances, axis=0)).min())


def _neighbours(anchors: Array, candidates: Array) -> tuple[Array, Array]:
    """The places of the candidates on both sides of each anchor, and how far away they are."""
    after = candidates.searchsorted(anchors)
    sides = np.column_stack((after - 1, after)).clip(0, len(candidates) - 1)
    return sides, np.abs(candidates[sides] - anchors[:, np.newaxis])


def _nearest(anchors: Array, candidates: Array, within: np.timedelta64) -> tuple[Array, Array]:
    """Pairs of places in two sorted arrays. A candidate goes to the closest anchor that it is nearest to."""
    sides, distances = _neighbours(anchors, candidates)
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
    """Keys from what `name_of` makes of each path. In files of many samples, a sample's number is part of its key."""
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
    """How many samples have a key that an earlier one of their part has."""
    return sum(len(part) - int(np.count_nonzero(np.bincount(part))) for part in keys)


def _any_shared(keys: Sequence[Array]) -> bool:
    return all(np.isin(part, keys[0]).any() for part in keys[1:])


def numbers_of_pairs(series: Array, others: Array) -> Array:
    """A number for each row, which is equal where both `series` and `others` are."""
    numbers: Array = np.unique(series * (others.max(initial=0) + 1) + others, return_inverse=True)[1]
    return numbers
