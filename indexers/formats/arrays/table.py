"""A table whose features are series of arrays, and its columns."""

from collections.abc import Sequence

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.axes import Axes, Rows
from indexers.base.errors import DataError
from indexers.codecs.raw import RawPixels, read_plain_into
from indexers.codecs.records import STRIP_BYTES
from indexers.codecs.sliced import SlicedPixels
from indexers.contract import Arrays, Column, Pixels, Stored, Table, holds_pixels
from indexers.formats.arrays.series import Series
from indexers.formats.catalogs import with_missing
from indexers.storage.files import FileSet


class ArrayTable(Table):
    """A table with a series for each feature. File f has `counts[f]` samples."""

    passed_over: Sequence[str] = ()  # arrays of the files that cannot be features

    def __init__(self, files: FileSet, series: dict[str, Series], counts: Array, may_be_image: bool) -> None:
        self.files, self._series = files, series
        self.features = {name: one.feature(may_be_image) for name, one in series.items()}
        self.first_samples = np.concatenate(([0], counts.cumsum()))
        self._lead = next(iter(series.values()))

    def place(self, index: int) -> str | None:
        (number,), (slot,) = self.locate(np.array([index]))
        if len(self.features) == 1:
            return self._lead.place(number, slot)
        return f"row {slot}" if self._lead.rows else None

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        numbers, slots = self.locate(indices)
        return {name: self._column(name, numbers, slots) for name in names}, 0

    def further_features(self) -> dict[str, bool]:
        return dict.fromkeys(self.passed_over, False)

    def has_sums(self) -> bool:
        return self.files.has_sums or any((one.unchecked & ~one.inflated).any() for one in self._series.values())

    def check_sums(self, file_number: int) -> None:
        self.files.check_sum(file_number)
        for series in list(self._series.values()):
            series.check_sum_once(file_number)

    def _column(self, name: str, numbers: Array, slots: Array) -> Column:
        series = self._series[name]
        present = series.present[numbers]
        if np.count_nonzero(present) == len(present):
            return SeriesArrays(series, numbers, slots)
        return with_missing(SeriesArrays(series, numbers[present], slots[present]), present)


class SeriesArrays(Arrays):
    """Some samples of a series. Sample r is in file `numbers[r]`, and is its `slots[r]`-th."""

    def __init__(self, series: Series, numbers: Array, slots: Array) -> None:
        self._series, self._numbers, self._slots = series, numbers, slots

    def __len__(self) -> int:
        return len(self._numbers)

    def shapes(self) -> list[tuple[int, ...]]:
        lengths, ndims = self._series.lengths[self._numbers].tolist(), self._series.ndims[self._numbers].tolist()
        return [tuple(shape[:ndim]) for shape, ndim in zip(lengths, ndims, strict=True)]

    def load(self) -> Array | list[Array]:
        series, numbers, slots = self._series, self._numbers, self._slots
        if not len(numbers):
            return []
        if not (usual := series.of_feature_dtype[numbers]).all():
            raise series.other_dtype(numbers[usual.argmin()], slots[usual.argmin()])
        if series.checks_whole_reads:
            series.notice_whole_reads(numbers)
        lengths, ndims = series.lengths[numbers], series.ndims[numbers]
        alike = (lengths == lengths[0]).all() and (ndims == ndims[0]).all()
        if alike and series.loads_as_stored[numbers].all():
            return self._load_as_stored()
        samples = zip(numbers.tolist(), slots.tolist(), strict=True)
        arrays = series.files.map(lambda at: series.fetch(*at)[0].astype(series.dtype, order="C", copy=False), samples)
        if not alike:
            return arrays
        return arrays[0][None] if len(arrays) == 1 else np.stack(arrays, dtype=series.dtype)

    def _load_as_stored(self) -> Array:
        series, numbers = self._series, self._numbers
        sizes = series.sample_nbytes[numbers]
        data = np.empty(len(numbers) * int(sizes[0]), np.uint8)
        offsets = series.offsets(numbers, self._slots)
        series.files.read_ranges(numbers, offsets, sizes, data, np.arange(len(numbers)) * sizes)
        out: Array = np.ndarray((len(numbers), *series.shape(numbers[0])), series.dtype, data)
        for row in np.flatnonzero(series.swapped[numbers]).tolist():
            sample = out[row : row + 1]
            sample[...] = sample.view(series.stored_dtypes[series.form_ids[numbers[row]]]).copy()
        return out

    def pixels(self, axes: Axes) -> Pixels | None:
        series, numbers, slots = self._series, self._numbers, self._slots
        if not (axes.frames or axes.depth):
            return SeriesPixels(series, numbers, slots, axes.channels_first)
        shapes = self.shapes()
        if not (axes.fits_all(shapes) and series.of_feature_dtype[numbers].all()) or series.inflated[numbers].any():
            return None
        if series.plain[numbers].all() and not series.fortran[numbers].any():
            return SeriesPlanes(series, numbers, slots, shapes, axes)
        return SeriesBoxes(series, numbers, slots, shapes, axes)


class SeriesPixels(Pixels):
    """Some samples of a series, as images."""

    def __init__(self, series: Series, numbers: Array, slots: Array, channels_first: bool) -> None:
        self.series, self.numbers, self.slots, self._channels_first = series, numbers, slots, channels_first
        records, sizes, self.channels, fit = series.images(channels_first)
        self.dtype, self._images, self.sizes = series.dtype, records.take(numbers), sizes.take(numbers, 0)
        if series.rows:
            self._images["offset"] = series.offsets(numbers, slots)
        if np.count_nonzero(fit := fit[numbers]) < len(fit):
            raise self._misfit(int(fit.argmin()))

    @property
    def samples(self) -> Array:
        """Each row's place in `numbers` and `slots`."""
        return np.arange(len(self.numbers))

    def _misfit(self, row: int) -> DataError:
        series, number, slot = self.series, self.numbers[row], self.slots[row]
        if not series.of_feature_dtype[number]:
            return series.other_dtype(number, slot)
        shape = series.shape(number)
        if len(shape) < 2 or 0 in shape or not holds_pixels(self.dtype):
            cause = f"an array of {self.dtype} with shape {shape} is not an image"
            return series.error(number, slot, cause, "Read it as a value, or leave the file out.")
        cause = f"the image has shape {shape}, so {self._images['channels'][row]} channels, but most have "
        return series.error(number, slot, f"{cause}{self.channels}", "Leave the file out, or open it on its own.")

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        numbers, images, regions = self._select(rows, regions)
        files, plain = self.series.files, images["plain"] != 0
        if np.count_nonzero(plain) == len(plain):
            return [RawPixels.read(files, numbers, images, regions, np.arange(len(plain)), self.dtype, arena)]
        picks = np.flatnonzero(~plain)
        slots = self.slots[rows][picks]
        stored = self.series.read_encoded(numbers[picks], slots, regions[picks], picks, self._channels_first, arena)
        if len(picks := np.flatnonzero(plain)):
            raw = RawPixels.read(files, numbers[picks], images[picks], regions[picks], picks, self.dtype, arena)
            stored.append(raw)
        return stored

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        if out.dtype != self.dtype or not out.flags.c_contiguous:
            raise ValueError(f"out must be a C-contiguous array of {self.dtype}")
        numbers, images, regions = self._select(rows, regions)
        if not len(numbers):
            return 0
        plain, flipped = np.count_nonzero(images["plain"]), flips is not None and np.count_nonzero(flips)
        if flipped and (plain < len(images) or regions[0, 3] * out.itemsize > STRIP_BYTES):
            return None
        if plain == len(images) and not np.count_nonzero(images["transposed"]):
            return read_plain_into(self.series.files, numbers, images, regions, out, arena, flips)
        if plain or not self._channels_first:
            return None
        return self.series.decode_into(numbers, self.slots[rows], regions, out, arena)

    def _select(self, rows: Array, regions: Array) -> tuple[Array, Array, Array]:
        numbers, regions = self.numbers[rows], np.array(regions, np.int64, order="C")
        if regions.shape != (len(numbers), 4):
            raise ValueError(f"expected {len(numbers)} regions of four numbers, not an array of shape {regions.shape}")
        if self.series.checks_whole_reads:
            self.series.notice_whole_reads(numbers[(regions[:, 2:] == self.sizes[rows]).all(1)])
        return numbers, self._images.take(rows), regions


class SeriesRows(Pixels):
    """Some samples of a series with a row for each frame and plane. `numbers` and `slots` have one entry a sample."""

    def __init__(self, series: Series, numbers: Array, slots: Array, shapes: list[tuple[int, ...]], axes: Axes) -> None:
        self.series, self.numbers, self.slots = series, numbers, slots
        self.lengths = np.array([axes.lengths(shape) for shape in shapes], np.int64)
        self.rows, self.dtype, self.channels = Rows(self.lengths, axes), series.dtype, int(self.lengths[0, 1])
        self.sizes, self.depths, self.samples = self.rows.sizes, self.rows.depths, self.rows.arrays
        self._unread = np.ones(len(self.sizes), bool)

    def _notice(self, rows: Array, regions: Array) -> None:
        """Compare the checksums of the samples that are now read whole."""
        if self.series.checks_whole_reads:
            self._unread[rows[(regions[:, 2:] == self.sizes[rows]).all(1)]] = False
            self.series.notice_whole_reads(self.numbers[np.bincount(self.samples, self._unread) == 0])


class SeriesPlanes(SeriesRows):
    """Frames or volumes that are plain and in C order. One lies as a tall image would, so a plane is a region of it."""

    def __init__(self, series: Series, numbers: Array, slots: Array, shapes: list[tuple[int, ...]], axes: Axes) -> None:
        super().__init__(series, numbers, slots, shapes, axes)
        frames, _, depths, heights, widths = self.lengths.T
        images = self._images = series.images(axes.channels_first).records.take(numbers)
        images["height"], images["width"], images["channels"] = depths * heights, widths, self.channels
        images["offset"], self._frame_nbytes = series.offsets(numbers, slots), series.sample_nbytes[numbers] // frames

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        picks = np.arange(len(rows))
        return [RawPixels.read(self.series.files, *self._select(rows, regions), picks, self.dtype, arena)]

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        if flips is not None and np.count_nonzero(flips) and regions[0, 3] * out.itemsize > STRIP_BYTES:
            return None
        return read_plain_into(self.series.files, *self._select(rows, regions), out, arena, flips)

    def _select(self, rows: Array, regions: Array) -> tuple[Array, Array, Array]:
        self._notice(rows, regions)
        samples, regions = self.samples[rows], np.array(regions, np.int64, order="C")
        images = self._images.take(samples)
        images["offset"] += self.rows.frames[rows] * self._frame_nbytes[samples]
        regions[:, 0] += self.rows.planes[rows] * self.sizes[rows, 0]
        return self.numbers[samples], images, regions


class SeriesBoxes(SeriesRows):
    """Frames or volumes that are compressed or in Fortran order.

    They are fetched a box of planes at a time, unless the format can decode single planes.
    """

    def __init__(self, series: Series, numbers: Array, slots: Array, shapes: list[tuple[int, ...]], axes: Axes) -> None:
        super().__init__(series, numbers, slots, shapes, axes)
        self._sliced = SlicedPixels(shapes, self.dtype, axes, lambda k, key: series.box(numbers[k], slots[k], key))
        self.reads_volumes_whole = not (axes.channels_first and self.channels == 1 and series.decodes_planes(numbers))

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        self._notice(rows, regions)
        if self.reads_volumes_whole:
            return self._sliced.read(rows, regions, arena)
        samples, regions = self.samples[rows], np.array(regions, np.int64, order="C")
        planes = self.rows.frames[rows] * self.lengths[samples, 2] + self.rows.planes[rows]
        return [self.series.read_planes(self.numbers[samples], self.slots[samples], planes, regions, arena)]
