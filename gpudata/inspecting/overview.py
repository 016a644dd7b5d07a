"""Summaries of images in bounded memory: their moments, and an overview of one that is too large to hold."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpudata.datasets.columns import decoded_rows, depths_of, raster_as_array, sample_sizes
from gpudata.fields import Field
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans.depth import run_of_planes
from gpudata.plans.plan import scaling
from indexers.base.arena import Arena, Array
from indexers.contract import Pixels, holds_pixels

_BLOCK = 2**16  # values, so that the passes over a block stay in the cache

BAND_BYTES = 2**26
_SMALL_SIDE = 1024


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or holds_pixels(dtype)


def arrays_in(value: Any) -> Iterator[Array]:
    """The numbers of a value or a column, however its lists are nested."""
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif not isinstance(value, bytes | str | None):
        yield np.asarray(value)


@dataclass(frozen=True)
class Moments:
    """Mean, spread and range of each channel's finite values. `squares` sums their squared distances from the mean.

    Each block is centred on its own mean, and blocks are combined by the update of Chan, Golub and LeVeque. So a small
    spread around a large mean survives, which a running sum of squares would lose.
    """

    count: Array
    mean: Array
    squares: Array
    low: Array
    high: Array
    nans: Array
    infinities: Array

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """The moments of `values`, which has a row for each channel and is not empty."""
        step = max(_BLOCK // len(values), 1)
        return reduce(add, (cls._of_block(values[:, at : at + step]) for at in range(0, values.shape[1], step)))

    @classmethod
    def _of_block(cls, values: Array) -> "Moments":
        block, none = values.astype(np.float64, order="C"), np.zeros(len(values), np.int64)
        low, high, count, nans, gaps = block.min(1), block.max(1), none + block.shape[1], none, None
        if not (np.isfinite(low) & np.isfinite(high)).all():
            gaps, nans = ~np.isfinite(block), np.isnan(block).sum(1)
            count, block[gaps] = count - gaps.sum(1), np.nan
            low, high = np.fmin.reduce(block, 1), np.fmax.reduce(block, 1)
            block[gaps] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.fmin(np.fmax(block.sum(1) / np.maximum(count, 1), low), high)  # exact where all are equal
            block -= mean[:, np.newaxis]
            if gaps is not None:
                block[gaps] = 0
            squares = np.einsum("ij,ij->i", block, block)
        return cls(count, mean, squares, low, high, nans, block.shape[1] - count - nans)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        with np.errstate(over="ignore", invalid="ignore"):
            step, share = other.mean - self.mean, other.count / np.maximum(count, 1)
            mean = self.mean + step * share
            squares = self.squares + other.squares + step * self.count * (step * share)
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Moments(count, mean, squares, low, high, self.nans + other.nans, self.infinities + other.infinities)

    def pooled(self, channels: slice = slice(None)) -> "Moments":
        """The moments of these channels together, as one channel."""
        parts, places = astuple(self), range(len(self.count))[channels]
        return reduce(add, (Moments(*(part[place : place + 1] for part in parts)) for place in places))

    def figures(self) -> dict[str, list[float]]:
        """The figures by name, with NaN where a channel has no finite value. The deviation is the population's."""
        seen, total = np.where(self.count > 0, self.count, np.nan), self.count + self.nans + self.infinities
        return {
            "mean": np.where(self.count > 0, self.mean, np.nan).tolist(),
            "std": np.sqrt(self.squares / seen).tolist(),
            "min": self.low.tolist(),
            "max": self.high.tolist(),
            "nan_share": (self.nans / total).tolist(),
            "infinite_share": (self.infinities / total).tolist(),
        }


def is_large(pixels: Pixels) -> bool:
    """Whether any of these images or volumes takes more than one band."""
    return bool(
        pixels.sizes.prod(axis=1).max() * depths_of(pixels).max() * pixels.channels * pixels.dtype.itemsize > BAND_BYTES
    )


def stored_bands(pixels: Pixels, row: int) -> Iterator[Array]:
    """One image from top to bottom, as (rows, width, channels). A band lasts until the next is asked for."""
    height, width = pixels.sizes[row].tolist()
    step = max(BAND_BYTES // (width * pixels.channels * pixels.dtype.itemsize), 1)
    for top, rasters in zip(range(0, height, step), pixels.bands(row, step), strict=True):
        yield raster_as_array(
            rasters.table[0].tolist(), (min(step, height - top), width, pixels.channels), pixels.dtype
        )


class _Frame:
    """What is kept of one frame: the moments of its channels, and every few of its rows and columns."""

    def __init__(self, height: int, width: int) -> None:
        self.stride, self.top = -(-max(height, width) // _SMALL_SIDE), 0
        self.moments: list[Moments] = []
        self.strips: list[Array] = []
        self._gaps = np.zeros((-(-height // self.stride), -(-width // self.stride)), bool)

    def add(self, band: Array) -> None:
        """Take in the next rows, as (channels, rows, width)."""
        self.moments.append(Moments.of(band.reshape(len(band), -1)))
        self.strips.append(band[:, -self.top % self.stride :: self.stride, :: self.stride].copy())
        if self.moments[-1].nans.any():
            cells = np.logical_or.reduceat(np.isnan(band).any(axis=0), range(0, band.shape[2], self.stride), axis=1)
            np.logical_or.at(self._gaps, (self.top + np.arange(len(cells))) // self.stride, cells)
        self.top += band.shape[1]

    def add_plane(self, plane: Array, is_shown: bool) -> None:
        """Take in a plane of a volume, of which only one is shown."""
        if is_shown:
            self.add(plane)
        else:
            self.moments.append(Moments.of(plane.reshape(len(plane), -1)))

    def small(self) -> Array:
        small = np.concatenate(self.strips, axis=1)
        if self._gaps.any():  # so that even a single NaN shows
            small[:, self._gaps] = np.nan
        return small


@dataclass(frozen=True)
class Overview:
    """Stands in for the array of a large image.

    size: its height and width. moments: of each frame, by channel. small: a thinned copy, as (frames, channels, y, x).
    Of a volume, that shows the middle plane.
    """

    shape: tuple[int, ...]
    size: tuple[int, int]
    moments: list[Moments]
    small: Array

    @classmethod
    def _of(cls, frames: list[_Frame], field: Field, *size: int) -> "Overview":
        moments = [reduce(add, frame.moments) for frame in frames]
        return cls(field.shape_at(*size), (size[-2], size[-1]), moments, np.stack([one.small() for one in frames]))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.small.dtype

    def by_channel(self) -> Moments:
        return reduce(add, self.moments)


def stored_overview(pixels: Pixels, field: Field) -> Overview:
    """The overview of a column that holds one sample."""
    height, width = pixels.sizes[0].tolist()
    frames = [_Frame(height, width) for _ in depths_of(pixels)]
    for number, frame in enumerate(frames):
        if pixels.depths is None:
            for band in stored_bands(pixels, number):
                frame.add(band.transpose(2, 0, 1))
        else:
            depth = int(pixels.depths[0])
            for z, plane in decoded_rows(pixels, number * depth + np.arange(depth), Arena()):
                frame.add_plane(plane.transpose(2, 0, 1), z == depth // 2)
    return Overview._of(frames, field, *sample_sizes(pixels, field)[0].tolist())


def planned_overviews(draft: Draft, image: ImageDraft) -> list[Overview]:
    """An overview of each sample as its plan makes it. Each band reads only the source rows under it."""
    sizes, count = image.plan.sizes, image.field.frames or 1
    if draft.count == 1 and not image.plan.moved and image.plan.only_copies and image.plan.dtype == image.pixels.dtype:
        return [stored_overview(image.pixels, image.field)]
    samples = [[_Frame(*size) for _ in range(count)] for size in sizes.tolist()]
    lengths = image.plan.full_sizes[:, 0]  # bands of a volume are runs of planes
    most = max(image.pixels.sizes.prod(axis=1).sum(), count * image.plan.full_sizes.prod(axis=1).sum())
    nbytes = most * image.plan.working_channels * max(image.plan.dtype.itemsize, image.pixels.dtype.itemsize)
    steps = -(-lengths // -(-nbytes // BAND_BYTES))
    for number in range(int((-(-lengths // steps)).max())):
        left = lengths - number * steps  # a sample that has no rows left gives its last one again, for nothing
        firsts, band = np.minimum(number * steps, lengths - 1), image.twin(image.name)
        if image.plan.depths is None:
            corners = np.column_stack((firsts, np.zeros_like(steps)))
            band.plan.move(scaling(1, corners, len(sizes)), np.column_stack((left.clip(1, steps), sizes[:, 1])))
        else:
            band.plan.take_planes(run_of_planes(firsts, left.clip(1, steps)), left.clip(1, steps))
        for place, values in enumerate(band.render(draft.job, channels_first=True)):
            row, frame = place // count, samples[place // count][place % count]
            if left[row] > 0 and image.plan.depths is None:
                frame.add(values)
            elif left[row] > 0:
                for z, plane in enumerate(values.swapaxes(0, 1), firsts[row]):
                    frame.add_plane(plane, z == lengths[row] // 2)
    full_sizes = image.plan.full_sizes.tolist()
    return [Overview._of(frames, image.field, *size) for frames, size in zip(samples, full_sizes, strict=True)]
