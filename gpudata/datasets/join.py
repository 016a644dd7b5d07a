"""`gd.join`: one sample from several sources."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from gpudata.datasets import files
from gpudata.datasets.alignment import warn_of_misalignment
from gpudata.datasets.base import Node, Omissions, Places, Reading, Samples, SideBySide, Trace
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.keys import (
    NO_KEY,
    is_file_name,
    keys_by_name,
    keys_by_pattern,
    keys_by_time,
    keys_by_values,
    least_tolerance,
    numbers_of_pairs,
)
from gpudata.datasets.scalars import HEADER
from gpudata.datasets.times import Duration, as_seconds, in_one_unit, no_time, span_among, times_of
from indexers.base.arena import Array
from indexers.base.errors import DataError, suggestion, warn

_MOST_LISTED = 5  # samples without a partner that a message names
_EXAMPLES = 2  # the same, where no samples pair up at all
_RULES = ("name", "position", "time", "random")


def join(
    parts: Mapping[str, files.Source | Dataset],
    *,
    on: str | re.Pattern[str] | Sequence[str] | Mapping[str, str | Sequence[str]] = "name",
    within: Duration | None = None,
    missing: str = "raise",
    time: str | Mapping[str, str] | None = None,
) -> "Join":
    """A dataset whose samples have a partner from each of several parts, in the order of the first part.

    A part with one field gives that field its own name, and a part with several gives "name/field". Pairs never shift:
    where on_error="skip" has left a hole, a join by positions or record numbers is refused. FITS parts get a warning if
    their roll angles differ by over 1 degree, their fields of view by over 2% or their centres by over 5% of the view,
    or if one is a mirror image. Up to 64 pairs are compared.

    parts: a mapping from names to datasets, or to sources that `gd.open` takes.
    on: what partners have in common.
        - "name": the file's name without its suffix. Where names repeat, the fewest folders that tell them apart count
          too. In a file of many samples, a sample's number is part of its name.
        - A regular expression: the groups that it captures in the file's name, or in the whole path if it has a slash.
        - A field or header keyword, a list of them, or a mapping from each part to its own, as in {"image": "name",
          "table": "id"}. A row of a table, which is any part without images, serves all samples that have its key, but
          not two files of one name. Times match in any spelling, also with those in file names. A table may spell a
          name as 7, 007, 007.jpg or cat/007.jpg, with either slash. If its paths lead elsewhere, the folders that they
          all share are ignored, unless those name another split.
        - "position": the index. The parts must be equally long, whatever `missing` says.
        - "time": each sample of the smallest part takes the nearest of every other part. If two want the same one, the
          closer gets it, and on a tie the earlier.
        - "random": nothing. Each part is shuffled on its own in each epoch, by the loader's seed, and shorter parts
          repeat evenly to the length of the longest. Filter, split and window the parts before such a join.
    within: with on="time", how far apart partners may be, such as "90s".
    missing: what happens to a sample without a partner, or with a duplicate key. "raise" makes it a DataError. "drop"
        leaves it out with a warning, and the result's `dropped` counts those by part.
    time: with on="time", where the times are, or a mapping that says so for each part. `gd.windows` explains times.
    """
    if not isinstance(parts, Mapping) or not parts:
        raise TypeError('gd.join takes a mapping of names to sources or datasets, such as {"low": "low/", ...}')
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}')
    on = on.lower() if isinstance(on, str) and on.lower() in _RULES else on
    if on != "time" and (within is not None or time is not None):
        raise ValueError('within= and time= are for on="time"')
    if on == "time" and within is None:
        raise ValueError('on="time" needs to know how far apart partners may be: add, for example, within="90s"')
    tolerance = None if within is None else as_seconds(within, "within")
    if any(isinstance(part, Node) and not isinstance(part, Dataset) for part in parts.values()):
        raise TypeError("gd.join takes datasets, whose samples have an index. Put streams side by side with a.zip(b)")
    datasets = {name: part if isinstance(part, Dataset) else files.open(part) for name, part in parts.items()}
    for name, dataset in datasets.items():
        if not len(dataset):
            raise ValueError(f"the part {name!r} has no samples")
    if on == "random":
        return _RandomJoin(datasets)
    if on == "position":
        picks = _by_position(datasets)
    elif tolerance is not None:
        picks = _by_time(datasets, time, tolerance, missing == "drop")
    elif on == "name":
        picks = _by_name(datasets, None, missing == "drop")
    elif isinstance(on, re.Pattern) or (isinstance(on, str) and not _is_known_to_all(datasets, on)):
        if isinstance(on, str) and "(" not in on and any(part.field(on) for part in datasets.values()):
            example = json.dumps({name: on if part.field(on) else "name" for name, part in datasets.items()})
            raise ValueError(f"not every part has the field {on!r}. Give each its own key, as in on={example}")
        picks = _by_name(datasets, _key_pattern(on), missing == "drop")
    else:
        picks = _by_values(datasets, on, missing == "drop")
    warn_of_misalignment(datasets, picks)
    return Join(datasets, picks)


def _is_known_to_all(parts: Mapping[str, Dataset], name: str) -> bool:
    return "(" not in name and all(part.field(name) or part.field(HEADER + name) for part in parts.values())


def _by_values(
    parts: Mapping[str, Dataset], on: str | Sequence[str] | Mapping[str, str | Sequence[str]], drop: bool
) -> dict[str, Array]:
    if isinstance(on, Mapping) and on.keys() != parts.keys():
        raise ValueError(f"on= must give the key of each of the parts {list(parts)}, but names {list(on)}")
    names = {name: on[name] if isinstance(on, Mapping) else on for name in parts}
    values, keys = keys_by_values(list(parts.values()), list(names.values()), "on")
    advice = "Check that the sources belong together, and that on= names the same keys in each."
    return _pair_up(parts, dict(zip(parts, keys, strict=True)), repr(on), drop, advice, _served(parts, names), values)


def _served(parts: Mapping[str, Dataset], names: Mapping[str, str | Sequence[str]]) -> str | None:
    """The one part in which several samples may share a key, or None. All other parts must be tables, without images.

    Two files of one name may not share a key, since a row cannot be about both.
    """
    with_images = [name for name, part in parts.items() if any(field.has_pixels for field in part.fields.values())]
    of_files = [name for name in parts if is_file_name(parts[name], names[name])]
    served, *others = with_images or of_files or [next(iter(parts))]
    is_named = served in of_files and parts[served].places(np.arange(0)).whole_files
    return None if others or is_named else served


def _key_pattern(on: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        pattern = re.compile(on)
    except re.error as error:
        raise ValueError(f"on={on!r} is not a regular expression: {error}") from None
    if not pattern.groups:
        raise ValueError(
            f"on={on!r} is neither a rule nor a field of every part, and as a regular expression it lacks a (group) "
            f"that captures the key. {suggestion(pattern.pattern, _RULES)}"
        )
    return pattern


def _by_name(parts: Mapping[str, Dataset], pattern: re.Pattern[str] | None, drop: bool) -> dict[str, Array]:
    places = {name: part.places(np.arange(len(part))) for name, part in parts.items()}
    for name, found in places.items():
        if (found.paths == "").any():
            raise ValueError(f'the samples of {name!r} are in no file, so they have no names. Use on="position"')
        if not found.whole_files:
            holed = set(found.paths) if found.damage else set()  # a file that is left out whole shifts nothing
            _refuse_holes(name, [damage for damage in found.damage if damage.path in holed])
    listed = list(places.values())
    keys = keys_by_name(listed) if pattern is None else keys_by_pattern(listed, pattern)
    rule = "file name" if pattern is None else f"the pattern {pattern.pattern}"
    advice = 'Check that the sources belong together, or change the rule, as to on="time" and within="90s".'
    if tables := [name for name, found in places.items() if not found.whole_files and len(set(found.paths)) == 1]:
        example = {name: next(iter(part.fields)) if name in tables else "name" for name, part in parts.items()}
        advice = f"If {tables[0]!r} is a table, name the column that has the key, as in on={json.dumps(example)}."
    return _pair_up(parts, dict(zip(parts, keys, strict=True)), rule, drop, advice)


def _by_position(parts: Mapping[str, Dataset]) -> dict[str, Array]:
    for name, part in parts.items():
        _refuse_holes(name, part.places(np.arange(0)).damage)
    if len({len(part) for part in parts.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(part):,}" for name, part in parts.items())
        advice = "Positions cannot tell which are missing: join by name, or slice the parts to one length."
        raise DataError(f"joining by position takes as many samples from each part, but {lengths}", advice=advice)
    return dict.fromkeys(parts, np.arange(len(next(iter(parts.values())))))


def _refuse_holes(name: str, holes: Sequence[DataError]) -> None:
    if holes:
        damage = holes[0]
        cause = f"this was left out of {name!r} ({damage.cause}), so later samples would get the wrong partners"
        advice = "Replace the damaged file, or join by a time that each sample carries."
        raise DataError(cause, path=damage.path, place=damage.place, advice=advice)


def _by_time(
    parts: Mapping[str, Dataset], time: str | Mapping[str, str] | None, within: float, drop: bool
) -> dict[str, Array]:
    sources = time if isinstance(time, Mapping) else dict.fromkeys(parts, time)
    if wrong := [name for name in sources if name not in parts]:
        raise ValueError(f"time= names {wrong[0]!r}, which is not a part of the join. {suggestion(wrong[0], parts)}")
    times = in_one_unit([times_of(part, sources.get(name)) for name, part in parts.items()])
    for part, found in zip(parts.values(), times, strict=True):
        unknown = np.flatnonzero(np.isnat(found))
        if unknown.size == len(part) or (unknown.size and not drop):
            raise no_time(part, unknown)
    keys = dict(zip(parts, keys_by_time(times, span_among(times[0], within)), strict=True))
    least = math.ceil(least_tolerance(times) * 1000) / 1000
    advice = f'The closest are {least:.15g} s apart. If those belong together, allow it with within="{least:.15g}s".'
    return _pair_up(parts, keys, f"time within {within:g} s", drop, advice)


def _pair_up(
    parts: Mapping[str, Dataset],
    keys: Mapping[str, Array],
    rule: str,
    drop: bool,
    advice: str,
    served: str | None = None,
    values: Sequence[tuple[Any, ...]] = (),
) -> dict[str, Array]:
    """Each part's indices of the samples whose key every part has exactly once, in the first part's order.

    advice: what to try if the parts have no key in common.
    served: a part that may have a key several times.
    values: what the keys stand for, for messages.
    """
    size = max(int(part.max()) for part in keys.values()) + 2  # NO_KEY indexes the last place, which stays empty
    counts = {name: np.bincount(part[part != NO_KEY], minlength=size) for name, part in keys.items()}
    counts |= {served: counts[served].clip(max=1)} if served else {}
    complete = np.logical_and.reduce([count == 1 for count in counts.values()])
    lead = served or next(iter(keys))
    leading = np.flatnonzero(complete[keys[lead]])
    paired = keys[lead][leading]
    if left_over := sum(np.count_nonzero(~complete[part]) for part in keys.values()):
        account = "; ".join(_account(parts, keys, counts, values, _MOST_LISTED if paired.size else _EXAMPLES))
        if not paired.size:
            if np.logical_and.reduce([count > 0 for count in counts.values()]).any():
                advice = "Join on keys that tell these samples apart, or keep one of each with where."
            raise DataError(f"no samples pair up by {rule}: {account}", advice=advice)
        if not drop:
            advice = 'Put the files right, or leave these samples out with missing="drop".'
            raise DataError(f"not every sample pairs up by {rule}: {account}", advice=advice)
        message = f"joining by {rule} made {len(paired):,} samples and dropped {left_over:,}: {account}."
        warn(message)
    picks = {name: leading if name == lead else _indices_by_key(part, size)[paired] for name, part in keys.items()}
    order = next(iter(picks.values())).argsort(kind="stable")
    return {name: indices[order] for name, indices in picks.items()}


def _indices_by_key(keys: Array, size: int) -> Array:
    indices = np.empty(size, np.int64)
    indices[keys] = np.arange(len(keys))
    return indices


def _account(
    parts: Mapping[str, Dataset],
    keys: Mapping[str, Array],
    counts: Mapping[str, Array],
    values: Sequence[tuple[Any, ...]],
    most: int,
) -> Iterator[str]:
    """Phrases that say why samples are left over, each with up to `most` of those samples by name."""
    for name, own in keys.items():
        keyed = own != NO_KEY
        faults = {"without a key": ~keyed, "with a duplicate key": counts[name][own] > 1}
        for other, count in counts.items():
            faults[f"without a partner in {other!r}"] = keyed & (count[own] == 0)
        for fault, faulty in faults.items():
            if (indices := np.flatnonzero(faulty)).size:
                listed = indices[own[indices].argsort(kind="stable")][:most].tolist()
                files = " | ".join(_spelled(parts[name], index, own[index], values) for index in listed)
                more = f" and {len(indices) - len(listed):,} more" if len(indices) > len(listed) else ""
                yield f"{name!r} has {len(indices):,} {fault} ({files}{more})"


def _spelled(part: Dataset, index: int, key: int, values: Sequence[tuple[Any, ...]]) -> str:
    """A sample's file and place as text, with its key if the file's name does not show that."""
    origin = part.origin(index, None, Reading())
    if not (values and origin.place) or key == NO_KEY:
        return str(origin)
    return f"{origin}: {', '.join(repr(one) if isinstance(one, str) else str(one) for one in values[key]):.100}"


class Join(SideBySide, Dataset):
    """The dataset that `gd.join` returns. `dropped` says, for each part, how many of its samples are not in it."""

    def __init__(self, parts: Mapping[str, Dataset], picks: Mapping[str, Array]) -> None:
        self.parts, self._picks = parts, picks
        self.dropped = {
            name: len(parts[name]) - int(np.count_nonzero(np.bincount(indices))) for name, indices in picks.items()
        }
        self._routes: dict[str, tuple[str, str]] = {}  # a field's part, and its name there
        fields = {}
        for part, dataset in parts.items():
            names = {inner: part if len(dataset.fields) == 1 else f"{part}/{inner}" for inner in dataset.fields}
            for inner, field in dataset.fields.items():
                if names[inner] in fields:
                    raise ValueError(f"two parts would give the field {names[inner]!r}: rename one")
                self._routes[names[inner]] = part, inner
                labels = tuple(names[label] for label in field.labels)
                fields[names[inner]] = replace(
                    field, of=names.get(field.of or ""), labels=labels, per=names.get(field.per or "")
                )
        first_image = next((name for name, field in fields.items() if field.kind == "image"), None)
        self.fields = {
            name: replace(field, of=field.of or first_image) if field.kind == "boxes" else field
            for name, field in fields.items()
        }

    def __len__(self) -> int:
        return len(next(iter(self._picks.values())))

    def children(self) -> Sequence[Samples]:
        return list(self.parts.values())

    def identity(self) -> str:
        return fingerprint("join", dict(self.parts), dict(self._picks))

    def unlisted(self) -> list[str]:
        return [f"{part}/{name}" for part, dataset in self.parts.items() for name in dataset.unlisted()]

    def places(self, indices: Array) -> Places:
        """The first part's places, with a new series wherever any part begins one."""
        first, *others = (part.places(self._picks[name][indices]) for name, part in self.parts.items())
        for other in others:
            series = numbers_of_pairs(first.series, other.series)
            first = replace(
                first, series=series, damage=first.damage + other.damage, windows=first.windows or other.windows
            )
        return first

    def omissions(self) -> Omissions:
        found = Omissions()
        for name, part in self.parts.items():
            found.add(part.omissions(), f"{name}/")
        return found

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        if name is not None and self.field(name) is None:
            return
        for part, inner in [(part, None) for part in self.parts] if name is None else [self._route(name)]:
            partner = part != next(iter(self.parts))
            for trace in self.parts[part].trace(self._in_part(part, indices, Reading()), inner):
                yield trace._replace(partner=trace.partner or partner)

    def _in_part(self, part: str, indices: Array, reading: Reading) -> Array:
        picked: Array = self._picks[part][indices]
        return picked

    def _route(self, name: str) -> tuple[str, str]:
        """Beyond `fields`, "part/name" reaches into a part, and "header/KEYWORD" into the first that has it."""
        if name in self._routes:
            return self._routes[name]
        routes = [(part, name.removeprefix(f"{part}/")) for part in self.parts if name.startswith(f"{part}/")]
        routes += [(part, name) for part in self.parts if name.startswith(HEADER)]
        known = ((part, inner) for part, inner in routes if self.parts[part].field(inner) is not None)
        return next(known, (next(iter(self.parts)), ""))


class _RandomJoin(Join):
    """A join that is as long as its longest part. In an epoch, a shorter part's samples repeat evenly."""

    def __init__(self, parts: Mapping[str, Dataset]) -> None:
        super().__init__(parts, {})
        self.dropped = dict.fromkeys(parts, 0)
        self._length = max(map(len, parts.values()))

    def __len__(self) -> int:
        return self._length

    def places(self, indices: Array) -> NoReturn:
        self.check_fixed()

    def check_fixed(self) -> NoReturn:
        raise ValueError(
            'a join with on="random" has other samples in each epoch. Filter, split or window its parts, then join them'
        )

    def _in_part(self, part: str, indices: Array, reading: Reading) -> Array:
        from gpudata.randomness import key_of, permuted

        key, count = key_of("join", part, reading.seed, reading.epoch), len(self.parts[part])
        shift = int(key) % count  # so that the samples that come once more than the rest differ from epoch to epoch
        picked: Array = (permuted(indices, self._length, key) + shift) % count
        return picked


def dropped_in(dataset: Node) -> list[tuple[str, int]]:
    """Each part of any join within a dataset that has lost samples, with how many."""
    return [(part, count) for join in dataset.walk(Join) for part, count in join.dropped.items() if count]
