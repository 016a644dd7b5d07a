"""Images too large to hold, seen a band of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpudata.datasets.columns import view_as_array
from gpudata.fields import Field
from gpudata.inspecting.moments import Moments
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans.plan import scaling
from indexers.base.arena import Array
from indexers.contract import Pixels

BAND_BYTES = 2**26
_SMALL_SIDE = 1024


def is_large(pixels: Pixels) -> bool:
    """Whether any of these images takes more than one band."""
    return bool(pixels.sizes.prod(axis=1).max() * pixels.channels * pixels.dtype.itemsize > BAND_BYTES)


def stored_bands(pixels: Pixels, row: int) -> Iterator[Array]:
    """One image from top to bottom, as (rows, width, channels). A band lasts until the next is asked for."""
    height, width = pixels.sizes[row].tolist()
    step = max(BAND_BYTES // (width * pixels.channels * pixels.dtype.itemsize), 1)
    for top, views in zip(range(0, height, step), pixels.bands(row, step), strict=True):
        yield view_as_array(views.table[0].tolist(), (min(step, height - top), width, pixels.channels), pixels.dtype)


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

    def small(self) -> Array:
        small = np.concatenate(self.strips, axis=1)
        if self._gaps.any():  # so that even a single NaN shows
            small[:, self._gaps] = np.nan
        return small


@dataclass(frozen=True)
class Overview:
    """Stands in for the array of a large image.

    size: its height and width. moments: of each frame, by channel. small: a thinned copy, as (frames, channels, y, x).
    """

    shape: tuple[int, ...]
    size: tuple[int, int]
    moments: list[Moments]
    small: Array

    @classmethod
    def _of(cls, frames: list[_Frame], field: Field, height: int, width: int) -> "Overview":
        moments = [reduce(add, frame.moments) for frame in frames]
        return cls(field.shape_at(height, width), (height, width), moments, np.stack([one.small() for one in frames]))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.small.dtype

    def by_channel(self) -> Moments:
        return reduce(add, self.moments)


def stored_overview(pixels: Pixels, field: Field) -> Overview:
    """The overview of a column that holds one sample."""
    height, width = pixels.sizes[0].tolist()
    frames = [_Frame(height, width) for _ in pixels.sizes]
    for row, frame in enumerate(frames):
        for band in stored_bands(pixels, row):
            frame.add(band.transpose(2, 0, 1))
    return Overview._of(frames, field, height, width)


def planned_overviews(draft: Draft, image: ImageDraft) -> list[Overview]:
    """An overview of each sample as its plan makes it. Each band reads only the source rows under it."""
    sizes, count = image.plan.sizes, image.field.frames or 1
    if draft.count == 1 and not image.plan.moved and image.plan.only_copies and image.plan.dtype == image.pixels.dtype:
        return [stored_overview(image.pixels, image.field)]
    samples = [[_Frame(*size) for _ in range(count)] for size in sizes.tolist()]
    most = max(image.pixels.sizes.prod(axis=1).sum(), count * sizes.prod(axis=1).sum())
    nbytes = most * image.plan.working_channels * max(image.plan.dtype.itemsize, image.pixels.dtype.itemsize)
    steps = -(-sizes[:, 0] // -(-nbytes // BAND_BYTES))
    for number in range(int((-(-sizes[:, 0] // steps)).max())):
        left = sizes[:, 0] - number * steps  # a sample that has no rows left gives its last one again, for nothing
        corners = np.column_stack((np.minimum(number * steps, sizes[:, 0] - 1), np.zeros_like(steps)))
        band = image.twin(image.name)
        band.plan.move(scaling(1, corners, len(sizes)), np.column_stack((left.clip(1, steps), sizes[:, 1])))
        for place, planes in enumerate(band.render(draft.job, channels_first=True)):
            if left[place // count] > 0:
                samples[place // count][place % count].add(planes)
    return [Overview._of(frames, image.field, *size) for frames, size in zip(samples, sizes.tolist(), strict=True)]
