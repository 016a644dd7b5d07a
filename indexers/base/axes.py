"""The axes of a sample's array, and the rows that such arrays make in a column of images."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array


class Axes(NamedTuple):
    """Which axes of an array are frames, channels, depth, height and width.

    Frames come first, and depth right before height. Channels come first or last, and may take any number of axes, or
    none. So the axes are [T][C...][D]HW or [T][D]HW[C...].
    """

    channels_first: bool
    frames: bool = False
    depth: bool = False

    @property
    def sides(self) -> int:
        """How many axes geometry applies to."""
        return 2 + self.depth

    def split(self, shape: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
        """A shape in three parts: the lengths of its frames, of its channels, and of its sides."""
        frames, rest = tuple(shape[: self.frames]), tuple(shape[self.frames :])
        if self.channels_first:
            return frames, rest[: -self.sides], rest[-self.sides :]
        return frames, rest[self.sides :], rest[: self.sides]

    def join(self, frames: Sequence[Any], channels: Sequence[Any], size: Sequence[Any]) -> tuple[Any, ...]:
        """The shape, or the index, that has these parts."""
        return (*frames, *channels, *size) if self.channels_first else (*frames, *size, *channels)

    def fits_all(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        """Whether arrays of these shapes have these axes, and agree in their frames and channels."""
        have_pixels = all(len(shape) >= self.frames + self.sides and 0 not in shape for shape in shapes)
        return have_pixels and len({self.split(shape)[:2] for shape in shapes}) == 1

    def lengths(self, shape: Sequence[int]) -> tuple[int, ...]:
        """(frames, channels, depth, height, width), with 1 for what a shape lacks."""
        frames, channels, size = self.split(shape)
        return math.prod(frames), math.prod(channels), math.prod(size[:-2]), *size[-2:]


CHW, HWC = Axes(channels_first=True), Axes(channels_first=False)


class Rows:
    """The rows that some arrays make in a column of images: one for each plane of each frame of each array.

    lengths: the `Axes.lengths` of each array.
    arrays, frames, planes: for each row, the number of its array, and its frame and its plane in that array.
    sizes, depths: as in `Pixels`.
    """

    def __init__(self, lengths: Array, axes: Axes) -> None:
        self._axes, self.depths = axes, lengths[:, 2].repeat(lengths[:, 0]) if axes.depth else None
        self.arrays = np.arange(len(lengths))
        self.frames = self.planes = np.zeros_like(self.arrays)
        if axes.frames or axes.depth:
            counts = lengths[:, 0] * lengths[:, 2]
            self.arrays, lengths = self.arrays.repeat(counts), lengths.repeat(counts, axis=0)
            self.frames, self.planes = np.divmod(places_within(counts), lengths[:, 2])
        self._lengths, self.sizes = lengths, lengths[:, 3:].copy()

    def rasters(self, addresses: Array, itemsize: int) -> Array:
        """The rows as a `Rasters.table`, where the arrays lie in C order at these addresses."""
        _, channels, depths, heights, widths = self._lengths.T
        rasters = np.ones((len(widths), 4), np.int64)
        if self._axes.channels_first:
            rasters[:, 1], rasters[:, 3] = widths, depths * heights * widths
        else:
            rasters[:, 1], rasters[:, 2] = widths * channels, channels
        if self._axes.frames or self._axes.depth:
            elements = self.frames * channels * depths * heights * widths + self.planes * heights * rasters[:, 1]
            addresses = addresses[self.arrays] + elements * itemsize
        rasters[:, 0] = addresses
        return rasters


def places_within(counts: Array) -> Array:
    """The numbers from 0 to `count - 1` for each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    places: Array = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return places


def places_in_box(shape: Sequence[int], key: Sequence[slice]) -> Array:
    """The flat indices, in C order, of the elements that a slice for each axis takes from an array of this shape."""
    return np.asarray(np.arange(math.prod(shape)).reshape(shape)[tuple(key)])
