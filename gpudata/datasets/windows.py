"""`gd.windows`: runs of neighbouring frames as samples, or frames that lie at given offsets from one another."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.alignment import warn_of_mixed_series
from gpudata.datasets.base import Origin, Places, Reading, Samples, Trace, Wrapper
from gpudata.datasets.columns import Columns, sample_sizes, stacked_if_alike
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.keys import GAP_IN_CADENCES, combined, groups_by, numbered
from gpudata.datasets.times import Duration, as_seconds, require_times, seconds_in, span_among, times_of
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.base.axes import places_within
from indexers.base.errors import warn
from indexers.contract import Pixels
from indexers.storage.urls import scrub

_STEPS_A_TOLERANCE = 10  # enough for a clock's jitter, and far from the next frame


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
    """Stack `size` neighbouring samples on a new first axis, starting at every `stride`-th. One draw moves them all.

    Frames follow their times, or else the numbers in their file names. No window crosses a gap in those, the end of a
    file that holds many samples, or a sample that was filtered out.

    at: in place of `size`, offsets from each sample's time by name, as in {"past": ["-1h", "0h"], "target": "1h"}.
        They give the fields "past/FIELD" and "target/FIELD". A list stacks its frames. A missing one drops the window.
    within: how far a frame may lie from its offset; by default a tenth of the median step.
    max_gap: the longest step between frames, such as "15min"; by default 1.5 times the median step.
    time: the header keyword or field with the time, "name" for the file name, or "position" to go by order alone.
    by: a field or header keyword, or several, that all frames of a window must agree in, such as "WAVELNTH".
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
    """For each sample of a chain, its place in its run and that run's length."""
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
        series = combined(dataset.places(np.arange(len(dataset))).series, _groups(dataset, by))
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
    """The samples in order, and whether each leads on to the next."""
    places = dataset.places(np.arange(len(dataset)))
    groups = _groups(dataset, by)
    if time != "position":
        times = times_of(dataset, time)
        if time is not None or max_gap is not None or _mostly_known(times):
            require_times(dataset, times)
            return _chain_by_time(dataset, combined(places.series, groups), times, max_gap)
    if max_gap is not None:
        raise ValueError('max_gap is a span of time, so it cannot go with time="position"')
    if places.damage:
        warn(f"{places.damage[0].path}: something was left out here, and without times a window may span the hole.")
    ordered = numbered(dataset, places, heed_gaps=time is None)
    reorder = by is not None or places.times is not None or (ordered.positions != places.positions).any()
    return _chain_by_position(combined(ordered.series, groups), ordered.positions, bool(reorder))


def _mostly_known(times: Array) -> bool:
    """Whether most samples have a time. Digits in a few file names may look like dates by chance."""
    return bool(2 * np.count_nonzero(~np.isnat(times)) > len(times))


def _groups(dataset: Dataset, by: str | Sequence[str] | None) -> Array:
    return np.zeros(len(dataset), np.int64) if by is None else groups_by(dataset, by, "by")[1]


def _chain_by_time(dataset: Dataset, series: Array, times: Array, max_gap: float | None) -> tuple[Array, Array]:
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
    return order, together & (steps <= usual * GAP_IN_CADENCES)


def _chain_by_position(series: Array, positions: Array, reorder: bool) -> tuple[Array, Array]:
    """A chain in which the shortest step is the usual one, so that every other frame still makes a series."""
    order = np.arange(len(series))
    if reorder:
        order = np.lexsort((positions, series))
        new = np.append(True, (np.diff(series[order]) != 0) | (np.diff(positions[order]) != 0))
        repeats = np.arange(len(order)) - np.flatnonzero(new)[new.cumsum() - 1]
        order = order[repeats.argsort(kind="stable")]  # frames that come twice make their series twice
    steps = np.diff(positions[order])
    linked: Array = (np.diff(series[order]) == 0) & (steps > 0)
    return order, linked & (steps == steps[linked].min()) if linked.any() else linked


class _Windows(Dataset):
    """Windows, of which number w has the frames `order[starts[w] : starts[w] + size]` and lies where the first does."""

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


class _Lags(Wrapper, Dataset):
    """Windows whose frames go by name. Names without such a prefix reach all frames, as in `split(by="HARPNUM")`.

    frames: of each window, at rising offsets.
    columns: by name, which of those it has. A single one has no axis.
    """

    def __init__(self, dataset: Dataset, frames: Array, columns: Mapping[str, Array]) -> None:
        def stacked(some: Array) -> Dataset:
            return _Windows(dataset, some.ravel(), np.arange(0, some.size, some.shape[1]), some.shape[1])

        self.base, self._columns = stacked(frames), columns
        self._parts = {
            name: (stacked if own.ndim else dataset.__getitem__)(frames[:, own]) for name, own in columns.items()
        }
        self.fields = {
            f"{prefix}/{name}": field for prefix, part in self._parts.items() for name, field in part.fields.items()
        }

    def identity(self) -> str:
        return fingerprint("lags", self.base, dict(self._columns))

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        routes = {name: self._route(name) for name in names}
        columns: Columns = {}
        for part in dict.fromkeys(part for part, _ in routes.values()):
            inner = {name: own for name, (other, own) in routes.items() if other is part}
            found = part.read(indices, list(inner.values()), reading)
            columns |= {name: found[own] for name, own in inner.items()}
        return {name: columns[name] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        part, inner = self._route(name or "")
        return part.origin(index, inner or None, reading)

    def field(self, name: str) -> Field | None:
        part, inner = self._route(name)
        return part.field(inner)

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        part, inner = self._route(name)
        return part.headers(inner, indices, reading)

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        part, inner = self._route(name or "")
        return part.trace(indices, inner or None)

    def _route(self, name: str) -> tuple[Samples, str]:
        """The frames that have a field, and its name there."""
        for prefix, part in self._parts.items():
            if name.startswith(f"{prefix}/"):
                return part, name.removeprefix(f"{prefix}/")
        return self.base, name
