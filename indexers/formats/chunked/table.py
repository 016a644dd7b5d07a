"""A table whose features are series of chunked arrays, and its columns."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array, address_of
from indexers.base.axes import Axes, Rows
from indexers.base.errors import DataError, warn
from indexers.contract import (
    MOST_CHANNELS,
    TEXT,
    Arrays,
    Catalog,
    Column,
    Feature,
    Options,
    Pixels,
    Rasters,
    Stored,
    Table,
    holds_pixels,
)
from indexers.formats.arrays.series import Form
from indexers.formats.catalogs import check_shared_names, common_shape, groups, leave_out, with_missing
from indexers.formats.chunked.grid import Boxes
from indexers.formats.chunked.series import PLANES, ChunkedSeries, Unpacking, unreadable_array

_MOST_NAMED = 5

SeriesMaker = Callable[[Catalog, str, dict[int, Form]], ChunkedSeries]


class ChunkedTable(Table):
    """A table with a feature for each array, named by its path, which is None in files that lack it.

    A sample is a file or, with the option "rows", a place on the first axis of the largest array among those that are
    wanted. An array without axes, or with named dimensions that do not include that of the rows, is then whole in every
    sample and comes only on request. One with another count of rows is left out.

    If exactly one of the wanted arrays has two axes that are too long to be channels, it is an image.

    series: the arrays by path.
    """

    def __init__(self, catalog: Catalog, options: Options, make_series: SeriesMaker) -> None:
        self.files, self._has_rows = catalog.files, bool(options.given.get("rows"))
        self.series = {name: make_series(catalog, name, forms) for name, forms in _forms_by_name(catalog).items()}
        self._wanted = wanted = [name.removeprefix("/") for name in options.wanted]
        self._unread = _unread_in(catalog, wanted)
        self._has_attributes = any(layout["has_attributes"] for layout in catalog.layouts)
        self._sliced, self._has_other_rows = set[str](), False
        counts, listed = np.ones(len(self.files), np.int64), list(self.series)
        if self._has_rows:
            counts = self._count_rows([name for name in wanted if name in self.series], options.skip_bad)
            listed = [name for name in self.series if name in self._sliced or name in wanted]
        self.first_samples = np.concatenate(([0], counts.cumsum()))
        features = {name: self._feature(name) for name in listed}
        # Among several arrays with two long axes, only the user knows which are images and which masks.
        large = [name for name in listed if _may_be_image(features[name]) and (name in wanted or not wanted)]
        if len(large) == 1:
            features[large[0]] = Feature("image", features[large[0]].dtype, features[large[0]].shape)
        self.features = features
        if self._unread and not wanted:
            self._warn_of_unread()

    def _warn_of_unread(self) -> None:
        by_reason = defaultdict(list)
        for name, reason in islice(self._unread.items(), _MOST_NAMED):
            by_reason[reason].append(repr(name))
        told = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        if len(self._unread) > _MOST_NAMED:
            told.append(f"and {len(self._unread) - _MOST_NAMED:,} more")
        advice = " To read arrays with other rows instead, name them with fields=." if self._has_other_rows else ""
        warn(f"{self.files.paths[0]}: {len(self._unread):,} of the arrays are left out: {'; '.join(told)}.{advice}")

    def place(self, index: int) -> str | None:
        return f"row {self.locate(np.array([index]))[1][0]}" if self._has_rows else None

    def feature(self, name: str) -> Feature | None:
        name = name.removeprefix("/")
        return self.features.get(name) or (self._feature(name) if name in self.series else None)

    def further_features(self) -> dict[str, bool]:
        unread = dict.fromkeys([*self._unread, *(["the attributes"] if self._has_attributes else [])], False)
        return unread | {name: True for name in self.series if name not in self.features}

    def rows_read_together(self) -> int:
        """The rows in a chunk of the array that sets the rows, or 1 if that has no chunks."""
        if not self._sliced:
            return 1
        one = _by_rank([self.series[name] for name in self.features if name in self._sliced], self._wanted)[0]
        is_chunked = np.array([*(not form.get("contiguous") for form in one.forms), False])[one.form_ids]
        rows = np.minimum(one.chunks[:, 0], one.shapes[:, 0])[is_chunked]
        return max(int(np.median(rows)), 1) if rows.size else 1

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        numbers, rows = self.locate(indices)
        return {name: self._column(name.removeprefix("/"), numbers, rows) for name in names}, 0

    def _column(self, name: str, numbers: Array, rows: Array) -> Column:
        series = self.series[name]
        present = series.present[numbers]
        numbers, own_rows = numbers[present], rows[present] if name in self._sliced else None
        arrays = ChunkedArrays(series, numbers, own_rows, series.shapes[numbers])
        if present.all() and not series.dtype.hasobject:
            return arrays
        return with_missing([one[()] if series.dtype.hasobject else one for one in arrays.each()], present)

    def _feature(self, name: str) -> Feature:
        series, skipped = self.series[name], int(name in self._sliced)
        whole = common_shape(series.shapes[series.present], series.ndims[series.present])
        shape = whole and whole[skipped:]
        if (element := series.forms[0].get("element")) and shape == ():  # each value is a list of numbers
            return Feature("value", np.dtype(element), (None,))
        is_text = series.dtype.hasobject and series.is_text(series.forms[0])
        return Feature("value", TEXT if is_text else series.dtype, shape)

    def _count_rows(self, wanted: list[str], skip_bad: bool) -> Array:
        """The rows of each file. This also settles which arrays are sliced, and leaves out those that cannot be."""
        every = _by_rank(list(self.series.values()), wanted)
        has_axes, files = np.array([one.ndims > 0 for one in every]), np.arange(len(self.files))
        leaders = has_axes.argmax(axis=0)
        counts: Array = np.array([one.shapes[:, 0] for one in every])[leaders, files]
        cause, advice = "no array has axes, so there are no rows", "Leave out rows=True, or this file."
        flat = np.flatnonzero(~has_axes.any(axis=0)).tolist()
        problems = {number: DataError(cause, path=self.files.paths[number], advice=advice) for number in flat}
        self.damage = leave_out(problems, counts, skip_bad)
        counted = int(np.argmax(counts > 0))
        leader = every[leaders[counted]]
        dimension = _first_dimension(leader)
        for one in every:
            names = [form["dimensions"] for form in one.forms]
            if all(not own or (dimension and all(own) and dimension not in own) for own in names):
                continue
            is_odd = one.present & (counts > 0) & ((one.shapes[:, 0] != counts) | (one.ndims == 0))
            if is_odd.any():
                number = int(is_odd.argmax())
                found, setter = one.shapes[number, 0], every[leaders[number]]
                reason = f"it has {found:,} rows, and {setter.name!r} {counts[number]:,}"
            elif dimension and any(dimension in own[1:] and own[0] != dimension for own in names):
                number, reason = counted, f"{dimension!r} is not its first axis, as it is of {leader.name!r}"
            else:
                self._sliced.add(one.name)
                continue
            if one.name in wanted or one is leader:
                raise one.error(number, reason, "Choose arrays with the same rows by fields=, or leave out rows=True.")
            self._unread[one.name], self._has_other_rows = reason, True
            del self.series[one.name]
        return counts


def _by_rank(every: list[ChunkedSeries], wanted: Sequence[str]) -> list[ChunkedSeries]:
    """The series, starting with the one that should set the rows.

    Those that are wanted come first, then those along the largest one's dimension, and then the larger before the
    smaller.
    """
    sizes = {one: (one.shapes.prod(axis=1, dtype=np.float64) @ one.present) * one.dtype.itemsize for one in every}
    main = _first_dimension(max(every, key=sizes.__getitem__))
    return sorted(every, key=lambda one: (one.name not in wanted, _first_dimension(one) != main, -sizes[one]))


def _first_dimension(series: ChunkedSeries) -> str | None:
    return next(iter(series.forms[0]["dimensions"]), None)


def _forms_by_name(catalog: Catalog) -> dict[str, dict[int, Form]]:
    forms: dict[str, dict[int, Form]] = defaultdict(dict)
    for layout_id in dict.fromkeys(catalog.layout_ids.tolist()):
        for form in catalog.layouts[layout_id]["arrays"]:
            forms[form["name"]][layout_id] = form
    check_shared_names(catalog, len(forms))
    return forms


def _unread_in(catalog: Catalog, wanted: Sequence[str]) -> dict[str, str]:
    """The reason for each array that cannot be read, by name. A DataError if it, or something below it, is wanted."""
    unread: dict[str, str] = {}
    for layout_id, number in zip(*np.unique(catalog.layout_ids, return_index=True), strict=True):
        for name, reason in catalog.layouts[layout_id]["unread"].items():
            if any(f"{one}/".startswith(f"{name}/") for one in wanted):
                raise unreadable_array(catalog.files.paths[number], name, reason)
            unread.setdefault(name, reason)
    return unread


def _may_be_image(feature: Feature) -> bool:
    shape = feature.shape or ()
    is_large = sum(length is None or length > MOST_CHANNELS for length in shape) >= 2
    return is_large and holds_pixels(feature.dtype) and 0 not in shape


@dataclass(frozen=True)
class ChunkedArrays(Arrays):
    """Some samples of a series. Sample r is in file `numbers[r]`, and is its `rows[r]`-th unless that is None.

    ends: the shape of each one's array, or of the corner of it that holds the sample.
    """

    series: ChunkedSeries
    numbers: Array
    rows: Array | None
    ends: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def shapes(self) -> list[tuple[int, ...]]:
        first, ndims = int(self.rows is not None), self.series.ndims[self.numbers].tolist()
        return [tuple(ends[first:ndim]) for ends, ndim in zip(self.ends.tolist(), ndims, strict=True)]

    def boxes(self, picks: Array) -> Boxes:
        """The boxes of some samples that have equally many axes."""
        numbers = self.numbers[picks]
        sizes = self.ends[picks, : max(self.series.ndims[numbers[0]], 1)]
        lows = np.zeros_like(sizes)
        if self.rows is not None:
            lows[:, 0], sizes[:, 0] = self.rows[picks], 1
        return Boxes(numbers, lows, sizes)

    def load(self) -> Array | list[Array]:
        ids, first = self.series.form_ids[self.numbers], int(self.rows is not None)
        if len(self) and (ids == ids[0]).all() and (self.ends[:, first:] == self.ends[0, first:]).all():
            shape = self.ends[0, first : self.series.ndims[self.numbers[0]]]
            return self.series.read(self.boxes(np.arange(len(self))), None).values().reshape(len(self), *shape)
        return np.stack(self.each()) if len(set(self.shapes())) == 1 else self.each()

    def each(self) -> list[Array]:
        arrays: list[Any] = [None] * len(self)
        shapes = self.shapes()
        for _, picks in groups(self.series.form_ids[self.numbers]):
            unpacking = self.series.read(self.boxes(picks), None)
            for pick, values in zip(picks.tolist(), np.split(unpacking.values(), unpacking.starts[1:]), strict=True):
                arrays[pick] = values.reshape(shapes[pick])
        return arrays

    def pixels(self, axes: Axes) -> Pixels:
        return _ChunkedPixels(self, axes)


class _ChunkedPixels(Pixels):
    """Arrays as images. Neighbouring frames or planes of a sample that share a region are read as one box."""

    reads_volumes_whole = True

    def __init__(self, arrays: ChunkedArrays, axes: Axes) -> None:
        self._series, self._axes, self._whole = arrays.series, axes, arrays.boxes(np.arange(len(arrays)))
        self._columns = axes.split(range(int(arrays.rows is not None), self._whole.sizes.shape[1]))
        lengths = self._lengths(self._whole.sizes)
        if (is_empty := ~lengths.all(axis=1)).any():
            row = int(is_empty.argmax())
            cause = f"an array of shape {arrays.shapes()[row]} is not an image"
            raise self._series.error(arrays.numbers[row], cause, "Read it as a value, or leave the file out.")
        self._series.bound(PLANES, arrays.numbers, lengths[:, 0] * lengths[:, 2])
        self._rows = Rows(lengths, axes)
        self.dtype, self.channels = self._series.dtype, int(lengths[0, 1])
        self.sizes, self.depths = self._rows.sizes, self._rows.depths

    def check_limits(self, regions: Array) -> None:
        values = np.bincount(self._rows.arrays, regions[:, 2:].prod(axis=1) * self.channels)
        self._series.bound_values(self._whole.numbers, values)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        self._check(rows, regions)
        form_ids = self._series.form_ids[self._whole.numbers[self._rows.arrays[rows]]]
        return [self._read(rows[picks], regions[picks], picks, arena) for _, picks in groups(form_ids)]

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        self._check(rows, regions)
        series, axes, boxes = self._series, self._axes, self._boxes(self._rows.arrays[rows], regions)
        form_ids = series.form_ids[boxes.numbers]
        is_plain = not (axes.frames or axes.depth or (flips is not None and flips.any()))
        if not (is_plain and len(rows) and (form_ids == form_ids[0]).all() and series.is_direct(form_ids[0])):
            return None
        if (out.dtype, out.size) != (self.dtype, boxes.sizes.prod(axis=1).sum()) or not out.flags.c_contiguous:
            raise ValueError(f"out must be a C-contiguous array of {self.dtype} that the regions fill")
        unpacking = series.read(boxes, arena, out.reshape(-1))
        unpacking.values()
        return unpacking.nbytes

    def bands(self, row: int, step: int) -> Iterator[Rasters]:
        """As in `Pixels`, but reading whole rows of chunks at a time."""
        number, height = self._whole.numbers[self._rows.arrays[row]], int(self.sizes[row, 0])
        tall = step * -(-int(self._series.chunks[number, self._columns[2][-2]]) // step)  # no chunk is decoded thrice
        for top, rasters in zip(range(0, height, tall), super().bands(row, tall), strict=True):
            for skipped in range(0, min(tall, height - top), step):
                table = rasters.table.copy()
                table[:, 0] += skipped * table[:, 1] * self.dtype.itemsize
                yield Rasters(table, rasters.memory)

    def _check(self, rows: Array, regions: Array) -> None:
        if ((regions[:, :2] < 0) | (regions[:, 2:] < 1) | (regions[:, :2] + regions[:, 2:] > self.sizes[rows])).any():
            raise ValueError("a region is empty or outside its image")

    def _boxes(self, samples: Array, regions: Array) -> Boxes:
        """These regions of all frames and planes of some samples."""
        boxes, columns = Boxes(*(column[samples] for column in self._whole)), self._columns[2][-2:]
        boxes.lows[:, columns], boxes.sizes[:, columns] = regions[:, :2], regions[:, 2:]
        return boxes

    def _read(self, rows: Array, regions: Array, picks: Array, arena: Arena) -> Stored:
        samples, (frame_columns, _, size_columns) = self._rows.arrays[rows], self._columns
        is_first = np.append(True, np.diff(np.column_stack((samples, regions)), axis=0).any(axis=1))
        firsts, owners = np.flatnonzero(is_first), is_first.cumsum() - 1
        boxes = self._boxes(samples[firsts], regions[firsts])
        within = np.zeros_like(rows)  # each row's place among those of its box
        for columns, places in ((frame_columns, self._rows.frames[rows]), (size_columns[:-2], self._rows.planes[rows])):
            for column in columns:
                lows = boxes.lows[:, column] = np.minimum.reduceat(places, firsts)
                sizes = boxes.sizes[:, column] = np.maximum.reduceat(places, firsts) + 1 - lows
                within = within * sizes[owners] + places - lows[owners]
        held = Rows(self._lengths(boxes.sizes), self._axes)
        return _StoredChunks(picks, self._series.read(boxes, arena), held, held.arrays.searchsorted(owners) + within)

    def _lengths(self, sizes: Array) -> Array:
        """`Axes.lengths` of many boxes."""
        frames, channels, size = self._columns
        counts = [sizes[:, list(some)].prod(axis=1) for some in (frames, channels, size[:-2])]
        return np.column_stack([*counts, sizes[:, size[-2:]]])


@dataclass
class _StoredChunks(Stored):
    """The chunks under some boxes. The boxes have the rows `held`, and the regions are the `chosen` ones of those."""

    picks: Array
    unpacking: Unpacking
    held: Rows
    chosen: Array

    @property
    def nbytes(self) -> int:
        return self.unpacking.nbytes

    def decode(self, arena: Arena) -> Rasters:
        values, fallback = self.unpacking.values(), self.unpacking.fallback
        table = self.held.rasters(address_of(values) + self.unpacking.starts * values.itemsize, values.itemsize)
        return Rasters(table[self.chosen], values, {fallback: len(self.picks)} if fallback else {})
