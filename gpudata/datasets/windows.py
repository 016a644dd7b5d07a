"""`gd.windows`: runs of neighbouring frames as samples."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.alignment import warn_of_mixed_series
from gpudata.datasets.base import Origin, Places, Reading, Trace
from gpudata.datasets.columns import Columns, stacked_if_alike
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.keys import GAP_IN_CADENCES, combined, keys_by_values, numbered
from gpudata.datasets.times import Duration, as_seconds, require_times, span_among, times_of
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.base.errors import warn
from indexers.contract import Pixels
from indexers.storage.urls import scrub


def windows(
    dataset: Dataset,
    size: int,
    *,
    stride: int = 1,
    max_gap: Duration | None = None,
    time: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Dataset:
    """Stack `size` neighbouring samples on a new first axis, starting at every `stride`-th. One draw moves them all.

    Frames follow their times, or else the numbers in their file names. No window crosses a gap in those, the end of a
    file that holds many samples, or a sample that was filtered out.

    max_gap: the longest step between frames, such as "15min"; by default 1.5 times the median step.
    time: the header keyword or field with the time, "name" for the file name, or "position" to go by order alone.
    by: a field or header keyword, or several, that all frames of a window must agree in, such as "WAVELNTH".
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"gd.windows takes a dataset, such as gd.open(source), not {scrub(repr(dataset)):.60}")
    if min(operator.index(size), operator.index(stride)) < 1:
        raise ValueError(f"size and stride must be at least 1, not {size} and {stride}")
    for name, field in dataset.fields.items():
        if field.kind == "boxes" or field.frames is not None:
            raise ValueError(f"windows cannot stack {name!r}, which has boxes or frames. Leave it out with select")
    order, linked = _chain(dataset, None if max_gap is None else as_seconds(max_gap, "max_gap"), time, by)
    firsts = np.flatnonzero(np.append(True, ~linked))
    lengths = np.diff(firsts, append=len(order))
    offsets = np.arange(len(order)) - firsts.repeat(lengths)
    starts = np.flatnonzero((offsets % stride == 0) & (offsets + size <= lengths.repeat(lengths)))
    if not starts.size:
        raise ValueError(
            f"no window of {size:,} fits, since the longest run without a gap has {lengths.max():,} samples. "
            'Use a smaller size, or a longer max_gap. To go by order alone, say time="position"'
        )
    if by is None:
        edges = np.bincount(starts, minlength=len(order)) - np.bincount(starts + size - 1, minlength=len(order))
        within = np.flatnonzero(edges.cumsum())  # the frames that the next one follows in some window
        warn_of_mixed_series(dataset, order[within], order[within + 1])
    return _Windows(dataset, order, starts, size)


def _chain(
    dataset: Dataset, max_gap: float | None, time: str | None, by: str | Sequence[str] | None
) -> tuple[Array, Array]:
    """The samples in order, and whether each leads on to the next."""
    places = dataset.places(np.arange(len(dataset)))
    groups = np.zeros_like(places.series) if by is None else _groups(dataset, by)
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


def _groups(dataset: Dataset, by: str | Sequence[str]) -> Array:
    (keys,) = keys_by_values([dataset], [by], "by")
    if (absent := np.flatnonzero(keys < 0)).size:
        raise dataset.origin(int(absent[0]), None, Reading()).error(
            f"it has no value for by={by!r}", "Leave such samples out with where, as in where('NAME is not None')."
        )
    return keys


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
        sizes = column.sizes.reshape(*frames.shape, 2)
        if (odd := sizes != sizes[:, :1]).any():
            row, frame, _ = np.argwhere(odd)[0]
            found, usual = ("x".join(map(str, sizes[row, number])) for number in (frame, 0))
            raise self.base.origin(int(frames[row, frame]), name, reading).error(
                f"{name!r} is {found}, but the first frame of its window is {usual}",
                "Make windows of each size apart, and concat them.",
            )
        return column
