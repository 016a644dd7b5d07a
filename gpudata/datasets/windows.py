"""`gd.windows`: samples that are runs of neighbouring frames, or frames at given offsets from one another.

Frames are first put in a *chain*: an order of all samples, with whether each is linked to the next.
"""

import datetime
import math
import operator
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

from gpudata.datasets.alignment import warn_of_mixed_series
from gpudata.datasets.base import Origin, Places, Reading, Samples, SideBySide, Trace, Wrapper
from gpudata.datasets.columns import Columns, sample_sizes, stacked_if_alike
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.keys import SUFFIX, groups_by, numbers_of_pairs
from gpudata.datasets.times import Duration, as_seconds, require_times, seconds_in, span_among, times_of
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.base.axes import places_within
from indexers.base.errors import warn
from indexers.contract import Pixels
from indexers.storage.urls import scrub

_STEPS_A_TOLERANCE = 10  # enough for a clock's jitter, and far from the next frame
_GAP_IN_STEPS = 1.5  # halfway between jitter and one missing frame

_DECIMAL, _INTEGER = re.compile(r"(\d+(?:\.\d+)?)"), re.compile(r"(\d+)")
_MONTH = re.compile(r"(?<!\d)((?:1[89]|20)\d\d)[-_]?(0[1-9]|1[0-2])(?!\d)")
_DAY_OF_YEAR = re.compile(r"(?<!\d)((?:19|20)\d\d)([0-2]\d\d|3[0-6]\d)(?!\d)")

_Words = tuple[str | Decimal, ...]  # text and numbers in turn


def windows(
    dataset: Dataset,
    size: int | None = None,
    *,
    at: Mapping[str, Duration | Sequence[Duration]] | None = None,
    within: Duration | None = None,
    stride: int = 1,
    max_gap: Duration | None = None,
    time: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Dataset:
    """A dataset whose samples are `size` neighbouring frames, stacked on a new first axis of every field.

    One random draw moves all frames of a window. Boxes cannot be stacked, and values of unequal shapes come as a list.
    No window crosses the end of a file that holds many samples, or the seam of a `gd.concat`.

    Frames go by their times, if most have one. Otherwise files go by the numbers in their names, so 2.png comes before
    10.png, and a month (201912) or a day of the year (2019365) runs on at New Year. A list of files that is not sorted
    keeps its order, as do all other samples. Without times, no window crosses a change of folder or clip (a_9, b_1), a
    step in the numbers of over 1.5 times the median, or a sample that was filtered out, unless all steps skip as many.

    at: in place of `size`, named offsets from each sample's time, as in {"past": ["-1h", "0h"], "target": "1h"}. They
        give the fields "past/FIELD" and "target/FIELD". A list stacks its frames, and a single offset does not. Numbers
        are seconds, or frames if there are no times. A window that lacks a frame is left out, and one frame never
        stands for two offsets.
    within: with `at`, how far a frame may lie from its offset; by default a tenth of the median step.
    stride: a window starts at every `stride`-th frame.
    max_gap: with `size`, the longest step between frames, such as "15min"; by default 1.5 times the median step.
    time: the header keyword or field with the time, "name" for the file's name, or "position" to go by order alone.
    by: a field or header keyword, or several, that all frames of a window must agree in. Without it, a window that
        mixes values of WAVELNTH, FILTER, INSTRUME or the like gets a warning.

    Times, here and in `gd.join` and `Dataset.split`: a file that is one sample has the first of T_OBS, DATE-OBS,
    DATE_OBS, DATE-AVG, DATE-BEG and T_REC, or else the time in its name, or else MJD-OBS. An export keeps its source's.
    A field may hold text, datetimes, or integers such as 20140101. Numbers whose stored name has the word MJD or JD are
    Julian dates. Other numbers are seconds since 1970, or milli-, micro- or nanoseconds if that puts them all between
    1980 and 2100. Text is read to the microsecond, and numbers as finely as their steps need. Times are UTC unless they
    end in TAI, or TIMESYS says TAI, TT or GPS. A span is text such as "5us", "90s", "1h30m" or "27d", a timedelta, or
    a number of seconds.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"gd.windows takes a dataset, such as gd.open(source), not {scrub(repr(dataset)):.60}")
    if not len(dataset):
        raise ValueError("gd.windows was given a dataset without samples. Check the filter or slice that made it")
    if (size is None) == (at is None):
        raise ValueError('gd.windows takes either a size, or offsets as in at={"past": ["-1h", "0h"], "target": "1h"}')
    if min(operator.index(1 if size is None else size), operator.index(stride)) < 1:
        raise ValueError(f"size and stride must be at least 1, not {size} and {stride}")
    for name, field in dataset.fields.items():
        if field.kind == "boxes" or field.has_instances or field.frames is not None:
            raise ValueError(f"windows cannot stack {name!r}, which has boxes or frames. Leave it out with select")
    if (within if at is None else max_gap) is not None:
        raise ValueError("within= goes with at=, and max_gap= with a size")
    if size is None:
        return _lagged(dataset, _checked(at), within, stride, time, by)
    order, linked = _chain(dataset, None if max_gap is None else as_seconds(max_gap, "max_gap"), time, by)
    offsets, lengths = _within_runs(linked)
    starts = np.flatnonzero((offsets % stride == 0) & (offsets + size <= lengths))
    if not starts.size:
        raise ValueError(
            f"no window of {size:,} fits, since the longest run without a gap has {lengths.max():,} samples. "
            'Use a smaller size, or a longer max_gap. To go by order alone, say time="position"'
        )
    if by is None:
        edges = np.bincount(starts, minlength=len(order)) - np.bincount(starts + size - 1, minlength=len(order))
        inner = np.flatnonzero(edges.cumsum())  # the frames that the next one follows in some window
        warn_of_mixed_series(dataset, order[inner], order[inner + 1])
    return _Windows(dataset, order, starts, size)


def _within_runs(linked: Array) -> tuple[Array, Array]:
    """Each sample's place in its run of linked samples, and the length of that run."""
    lengths = np.diff(np.flatnonzero(np.append(True, ~linked)), append=len(linked) + 1)
    return places_within(lengths), lengths.repeat(lengths)


def _checked(at: Any) -> dict[str, Array]:
    """The offsets of each name as an array of objects, which has no axis for a single one."""
    if not isinstance(at, Mapping) or not at or not all(isinstance(name, str) for name in at):
        raise TypeError(f'at= takes names and offsets, as in {{"past": ["-1h", "0h"], "target": "1h"}}, not {at!r:.80}')
    offsets = {name: np.array(list(given) if np.ndim(given) else given, object) for name, given in at.items()}
    for name, own in offsets.items():
        if own.ndim > 1 or not own.size:
            raise ValueError(f"at[{name!r}] must be an offset or a list of them, not {at[name]!r:.80}")
    return offsets


def _lagged(
    dataset: Dataset,
    at: Mapping[str, Array],
    within: Duration | None,
    stride: int,
    time: str | None,
    by: str | Sequence[str] | None,
) -> Dataset:
    """A window for each sample that has a frame at every offset."""
    given = [offset for own in at.values() for offset in own.flat]
    times = None if time == "position" else times_of(dataset, time)
    are_counts = within is None and all(type(offset) is int or np.asarray(offset).dtype.kind == "i" for offset in given)
    if times is None or (are_counts and time is None and not _mostly_known(times)):
        if not are_counts:
            raise ValueError('with time="position", offsets are whole numbers of frames, and there is no within=')
        offsets, columns = np.unique(given, return_inverse=True)
        frames = _frames_by_count(*_chain(dataset, None, time, by), offsets, stride)
    else:
        require_times(dataset, times)
        offsets, columns = np.unique([_signed_seconds(offset) for offset in given], return_inverse=True)
        series = numbers_of_pairs(dataset.places(np.arange(len(dataset))).series, _groups(dataset, by))
        frames = _frames_by_time(dataset, series, times, offsets, within, stride)
    if by is None:
        warn_of_mixed_series(dataset, frames[:, :-1].ravel(), frames[:, 1:].ravel())
    pieces = np.split(columns, np.cumsum([own.size for own in at.values()])[:-1])
    return _Lags(dataset, frames, {name: piece.reshape(at[name].shape) for name, piece in zip(at, pieces, strict=True)})


def _signed_seconds(offset: Any) -> float:
    if isinstance(offset, str):
        sign, span = (offset[0], offset[1:]) if offset.startswith(("-", "+")) else ("+", offset)
        return as_seconds(span, "an offset") * (-1 if sign == "-" else 1)
    return as_seconds(abs(offset), "an offset") * (1 if abs(offset) == offset else -1)


def _frames_by_count(order: Array, linked: Array, offsets: Array, stride: int) -> Array:
    """The frames of each window, at rising offsets along a chain."""
    places, lengths = _within_runs(linked)
    places += min(offsets[0], 0)
    reach = max(offsets[-1], 0) - min(offsets[0], 0)
    anchors = np.flatnonzero((places >= 0) & (places % stride == 0) & (places + reach < lengths))
    if not anchors.size:
        raise ValueError(
            f"no window fits, since the offsets span {reach + 1:,} frames, and the longest run without a gap has "
            f"{lengths.max():,}. Use smaller offsets"
        )
    frames: Array = order[anchors[:, np.newaxis] + offsets]
    return frames


def _frames_by_time(
    dataset: Dataset, series: Array, times: Array, offsets: Array, within: Duration | None, stride: int
) -> Array:
    """The frames of each window, at rising offsets in seconds: the nearest that the same series has to each."""
    order, together = _chain_by_time(dataset, series, times, math.inf)
    series, times = series[order], times[order]
    usual = float(np.median(seconds_in(np.diff(times)[together]))) if together.any() else 0.0
    tolerance = usual / _STEPS_A_TOLERANCE if within is None else as_seconds(within, "within")
    anchors = np.flatnonzero(_within_runs(together)[0] % stride == 0)
    moments = np.unique(times)
    keys = series * (len(moments) + 1) + moments.searchsorted(times)  # they rise along the chain
    found = []
    for offset in offsets.tolist():
        wanted = times[anchors] + span_among(times, abs(offset)) * (-1 if offset < 0 else 1)
        after = keys.searchsorted(series[anchors] * (len(moments) + 1) + moments.searchsorted(wanted))
        sides = np.stack((after - 1, after)).clip(0, len(keys) - 1)
        distances = np.where(series[sides] == series[anchors], seconds_in(np.abs(times[sides] - wanted)), np.nan)
        nearest = np.where(np.isnan(distances[0]) | (distances[1] < distances[0]), sides[1], sides[0])
        found.append(np.where(np.fmin(*distances) <= tolerance, nearest, -1))
    places = np.column_stack(found)
    places = places[(np.diff(places, prepend=-1) > 0).all(axis=1)]  # one frame never stands for two offsets
    if not places.size:
        listed = ", ".join(f"{offset:g}" for offset in offsets)
        raise ValueError(
            f"no sample has a frame within {tolerance:g} s of each of the offsets {listed} s. The median step is "
            f'{usual:g} s. Change the offsets or within=, or count in frames with time="position"'
        )
    frames: Array = order[places]
    return frames


def _chain(
    dataset: Dataset, max_gap: float | None, time: str | None, by: str | Sequence[str] | None
) -> tuple[Array, Array]:
    """The indices of the samples in order, and whether each is linked to the next."""
    places = dataset.places(np.arange(len(dataset)))
    groups = _groups(dataset, by)
    if time != "position":
        times = times_of(dataset, time)
        if time is not None or max_gap is not None or _mostly_known(times):
            require_times(dataset, times)
            return _chain_by_time(dataset, numbers_of_pairs(places.series, groups), times, max_gap)
    if max_gap is not None:
        raise ValueError('max_gap is a span of time, so it cannot go with time="position"')
    if places.damage:
        warn(f"{places.damage[0].path}: something was left out here, and without times a window may span the hole.")
    ordered = numbered(dataset, places, heed_gaps=time is None)
    reorder = by is not None or places.times is not None or (ordered.positions != places.positions).any()
    return _chain_by_position(numbers_of_pairs(ordered.series, groups), ordered.positions, bool(reorder))


def _mostly_known(times: Array) -> bool:
    """Whether most samples have a time. Digits in a few file names may look like dates by chance."""
    return bool(2 * np.count_nonzero(~np.isnat(times)) > len(times))


def _groups(dataset: Dataset, by: str | Sequence[str] | None) -> Array:
    return np.zeros(len(dataset), np.int64) if by is None else groups_by(dataset, by, "by")[1]


def _chain_by_time(dataset: Dataset, series: Array, times: Array, max_gap: float | None) -> tuple[Array, Array]:
    """A chain that is broken between series, and at each step in time that is too long."""
    order = np.lexsort((times, series))
    steps, together = np.diff(times[order]), np.diff(series[order]) == 0
    if (equal := np.flatnonzero(together & (steps.astype(np.int64) == 0))).size:
        first, second = (dataset.origin(int(index), None, Reading()) for index in order[equal[0] : equal[0] + 2])
        raise first.error(
            f"it has the same time as {second}, {times[order[equal[0]]]}, to the microsecond or better",
            'Name what tells the series apart, as in by="WAVELNTH", or ignore times with time="position".',
        )
    if max_gap is not None:
        return order, together & (steps <= span_among(times, max_gap))
    if not together.any():
        return order, together
    usual = np.sort(steps[together])[(np.count_nonzero(together) - 1) // 2]
    return order, together & (steps <= usual * _GAP_IN_STEPS)


def _chain_by_position(series: Array, positions: Array, reorder: bool) -> tuple[Array, Array]:
    """A chain that is broken at every step but the shortest, so that `ds[::2]` still makes one series."""
    order = np.arange(len(series))
    if reorder:
        order = np.lexsort((positions, series))
        new = np.append(True, (np.diff(series[order]) != 0) | (np.diff(positions[order]) != 0))
        repeats = np.arange(len(order)) - np.flatnonzero(new)[new.cumsum() - 1]
        order = order[repeats.argsort(kind="stable")]  # frames that come twice make their series twice
    steps = np.diff(positions[order])
    linked: Array = (np.diff(series[order]) == 0) & (steps > 0)
    return order, linked & (steps == steps[linked].min()) if linked.any() else linked


def numbered(dataset: Samples, places: Places, heed_gaps: bool = True) -> Places:
    """The `places` of all samples, with files of one frame each in the order of the numbers in their names.

    Each folder begins a new series. With `heed_gaps`, so does a jump in the numbers, or the name of another clip.
    """
    if places.times is not None:  # an export has recorded its source's
        return places
    runs, positions = np.zeros_like(places.series), places.positions.copy()
    of_files: dict[Samples, tuple[Array, Array]] = {}
    for trace in dataset.trace(np.arange(len(dataset))):
        if not trace.partner and trace.dataset.places(trace.indices[:0]).whole_files:
            if trace.dataset not in of_files:  # all files count, so that those that were filtered out leave holes
                paths = trace.dataset.places(np.arange(len(trace.dataset))).paths.tolist()
                of_files[trace.dataset] = _runs_and_ranks(paths, heed_gaps)
            runs[trace.rows], positions[trace.rows] = (column[trace.indices] for column in of_files[trace.dataset])
    return replace(places, series=numbers_of_pairs(places.series, runs), positions=positions)


def _runs_and_ranks(paths: list[str], heed_gaps: bool) -> tuple[Array, Array]:
    """The number of each file's run of frames, and its rank among all files."""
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


def _words(names: Sequence[str]) -> list[_Words]:
    """Names cut into text and numbers. A dot is a decimal point, unless that makes "a.1.1" and "a.1.10" equal."""
    stems = _with_dates_counted([SUFFIX.sub("", name) for name in names])
    words = [_cut(stem, _DECIMAL) for stem in stems]
    return words if len(set(words)) == len(set(stems)) else [_cut(stem, _INTEGER) for stem in stems]


def _with_dates_counted(stems: list[str]) -> list[str]:
    """The names with their month (201912) or day (2019365), if all have one, as a count that runs on at New Year."""
    if all(map(_MONTH.search, stems)):
        return [_MONTH.sub(lambda date: str(12 * int(date[1]) + int(date[2])), stem, 1) for stem in stems]
    if all(map(_DAY_OF_YEAR.search, stems)):
        return [_DAY_OF_YEAR.sub(_day_count, stem, 1) for stem in stems]
    return stems


def _day_count(date: re.Match[str]) -> str:
    return str(datetime.date(int(date[1]), 1, 1).toordinal() + int(date[2]))


def _cut(stem: str, number: re.Pattern[str]) -> _Words:
    return tuple(Decimal(word) if at % 2 else word for at, word in enumerate(number.split(stem)))


def _breaks(names: Sequence[_Words]) -> list[bool]:
    """Whether each name but the first begins a new run. The frame number is the one that changes most often."""
    changes = [_first_change(before, after) for before, after in pairwise(names)]
    counts = Counter(at for at, _ in changes)
    frame = max(counts, key=lambda at: (counts[at], at), default=0)
    steps = [step for at, step in changes if at == frame and step is not None]
    if not steps:
        return [False] * len(changes)
    longest = float(statistics.median_low(steps)) * _GAP_IN_STEPS
    return [at < frame or (at == frame and (step is None or step > longest)) for at, step in changes]


def _first_change(before: _Words, after: _Words) -> tuple[int, Decimal | None]:
    """Which word is the first to differ, and by how much if it is a number."""
    for at, (old, new) in enumerate(zip(before, after, strict=False)):
        if old != new:
            return at, new - old if isinstance(old, Decimal) and isinstance(new, Decimal) else None
    return min(len(before), len(after)), None


class _Windows(Dataset):
    """Windows of one size. Window w has the frames `order[starts[w]:][:size]`, and the place of the first of them."""

    def __init__(self, base: Dataset, order: Array, starts: Array, size: int) -> None:
        self.base, self._order, self._starts, self._size = base, order, starts, size
        self.fields = {name: self._stacked(field) for name, field in base.fields.items()}

    def __len__(self) -> int:
        return len(self._starts)

    def children(self) -> Sequence[Dataset]:
        return [self.base]

    def identity(self) -> str:
        return fingerprint("windows", self.base, self._order, self._starts, self._size)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        frames = self._order[self._starts[indices, np.newaxis] + np.arange(self._size)]
        strict = replace(reading, allow_missing=False, nbytes=0)  # a window cannot do without a frame
        columns = self.base.read(frames.ravel(), names, strict)
        reading.nbytes += strict.nbytes
        return {name: self._grouped(column, name, frames, reading) for name, column in columns.items()}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return self.base.origin(int(self._order[self._starts[index]]), name, reading)

    def field(self, name: str) -> Field | None:
        field = self.base.field(name)
        return None if field is None else self._stacked(field)

    def unlisted(self) -> list[str]:
        return self.base.unlisted()

    def places(self, indices: Array) -> Places:
        return replace(self.base.places(self._order[self._starts[indices]]), windows=True)

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        for frame in range(self._size if name is None else 1):
            for trace in self.base.trace(self._order[self._starts[indices] + frame], name):
                yield trace._replace(windows=(self, indices[trace.rows]))

    def _stacked(self, field: Field) -> Field:
        shape = None if field.shape is None else (self._size, *field.shape)
        return replace(field, shape=shape, frames=self._size if field.has_pixels else None)

    def _grouped(self, column: Any, name: str, frames: Array, reading: Reading) -> Any:
        """A column of frames as a column of windows. Images keep a row for each frame, and must agree in size."""
        if isinstance(column, np.ndarray):
            return column.reshape(*frames.shape, *column.shape[1:])
        if not isinstance(column, Pixels):
            firsts = range(0, frames.size, self._size)
            return [stacked_if_alike(column[first : first + self._size]) for first in firsts]
        field = self.base.field(name)
        assert field is not None
        sizes = sample_sizes(column, field).reshape(*frames.shape, -1)
        if (odd := sizes != sizes[:, :1]).any():
            row, frame, _ = np.argwhere(odd)[0]
            found, usual = ("x".join(map(str, sizes[row, number])) for number in (frame, 0))
            raise self.base.origin(int(frames[row, frame]), name, reading).error(
                f"{name!r} is {found}, but the first frame of its window is {usual}",
                "Make windows of each size apart, and concat them.",
            )
        return column


class _Lags(SideBySide, Wrapper, Dataset):
    """Windows with fields such as "past/data". A name without a prefix, such as "HARPNUM", reaches all frames.

    frames: the indices of each window's frames, at rising offsets.
    columns: for each name, which of those frames it has. A single one has no axis.
    """

    def __init__(self, dataset: Dataset, frames: Array, columns: Mapping[str, Array]) -> None:
        def stacked(some: Array) -> Dataset:
            return _Windows(dataset, some.ravel(), np.arange(0, some.size, some.shape[1]), some.shape[1])

        self.base, self._columns = stacked(frames), columns
        parts = {
            f"{name}/": stacked(frames[:, own]) if own.ndim else dataset[frames[:, own]]
            for name, own in columns.items()
        }
        self.fields = {prefix + name: field for prefix, part in parts.items() for name, field in part.fields.items()}
        self.parts = {**parts, "": self.base}

    def identity(self) -> str:
        return fingerprint("lags", self.base, dict(self._columns))

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        part, inner = self._route(name or "")
        return self.parts[part].trace(indices, inner or None)

    def _route(self, name: str) -> tuple[str, str]:
        prefix = next(prefix for prefix in self.parts if name.startswith(prefix))
        return prefix, name.removeprefix(prefix)
