"""`gd.windows`: runs of neighbouring frames as samples."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Origin, Places, Reading
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.samples import Columns, stacked_if_alike
from gpudata.datasets.times import Duration, as_duration, require_times, times_of
from gpudata.fields import Field
from indexers.arena import Array
from indexers.errors import warn
from indexers.pixels import Pixels

_GAP_IN_CADENCES = 1.5  # halfway between jitter and one missing frame


def windows(
    dataset: Dataset, size: int, *, stride: int = 1, max_gap: Duration | None = None, time: str | None = None
) -> Dataset:
    """Stack `size` neighbouring samples on a new first axis, starting at every `stride`-th. One draw moves them all.

    No window crosses a gap in time, the end of a file that holds many samples, or a sample that was filtered out.

    max_gap: the longest step between frames, such as "15min"; by default 1.5 times the median step.
    time: the header keyword or field with the time, "name" for the file name, or "position" to go by order alone.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"gd.windows takes a dataset, such as gd.open(source), not {dataset!r:.60}")
    if min(operator.index(size), operator.index(stride)) < 1:
        raise ValueError(f"size and stride must be at least 1, not {size} and {stride}")
    for name, field in dataset.fields.items():
        if field.kind == "boxes" or field.frames is not None:
            raise ValueError(f"windows cannot stack {name!r}, which has boxes or frames. Leave it out with select")
    order, linked = _chain(dataset, None if max_gap is None else as_duration(max_gap, "max_gap"), time)
    firsts = np.flatnonzero(np.append(True, ~linked))
    lengths = np.diff(firsts, append=len(order))
    offsets = np.arange(len(order)) - firsts.repeat(lengths)
    starts = np.flatnonzero((offsets % stride == 0) & (offsets + size <= lengths.repeat(lengths)))
    if not starts.size:
        raise ValueError(
            f"no window of {size:,} fits, since the longest run without a gap has {lengths.max():,} samples. "
            "Use a smaller size, or a longer max_gap"
        )
    return Windows(dataset, order, starts, size)


def _chain(dataset: Dataset, max_gap: np.timedelta64 | None, time: str | None) -> tuple[Array, Array]:
    """The samples in order, and whether each leads on to the next."""
    indices = np.arange(len(dataset))
    places = dataset.places(indices)
    if time != "position":
        times = times_of(dataset, time)
        # Digits in a few file names may look like dates by chance.
        if time is not None or max_gap is not None or 2 * np.count_nonzero(~np.isnat(times)) > len(times):
            require_times(dataset, times)
            return _chain_by_time(dataset, places.series, times, max_gap)
    if max_gap is not None:
        raise ValueError('max_gap is a span of time, so it cannot go with time="position"')
    return indices, _links_by_position(places)


def _chain_by_time(
    dataset: Dataset, series: Array, times: Array, max_gap: np.timedelta64 | None
) -> tuple[Array, Array]:
    order = np.lexsort((times, series))
    steps, together = np.diff(times[order]), np.diff(series[order]) == 0
    for place in np.flatnonzero(together & (steps == np.timedelta64(0, "us")))[:1]:
        first, second = (dataset.origin(int(index), None, Reading()) for index in order[place : place + 2])
        raise first.error(
            f"it has the same time as {second}, {times[order[place]]}",
            'Make windows of one series at a time and concat them, or ignore times with time="position".',
        )
    if max_gap is None and together.any():
        max_gap = np.sort(steps[together])[(np.count_nonzero(together) - 1) // 2] * _GAP_IN_CADENCES
    return order, together if max_gap is None else together & (steps <= max_gap)


def _links_by_position(places: Places) -> Array:
    """The shortest step is the usual one, so that every other frame of a series still makes a series."""
    for damage in places.damage[:1]:
        message = f"{damage.path}: something was left out here, and without times a window may span the hole."
        warn(message)
    steps = np.diff(places.positions)
    linked: Array = (np.diff(places.series) == 0) & (steps > 0)
    if places.whole_files:
        folders = np.array([path.rpartition("/")[0] for path in places.paths], object)
        linked &= folders[1:] == folders[:-1]
    return linked & (steps == steps[linked].min()) if linked.any() else linked


class Windows(Dataset):
    """Window w has the frames `order[starts[w] : starts[w] + size]`. It lies where its first frame does."""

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
