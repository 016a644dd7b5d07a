"""Images, frames and volumes from arrays that can be sliced, such as those of HDF5 and Zarr."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.axes import Axes, Rows
from indexers.codecs.raw import DecodedPixels
from indexers.contract import Pixels, Stored

# It takes an array's number and a slice(start, stop) for each axis, and gives that box and the bytes read for it.
Slicer = Callable[[int, tuple[slice, ...]], tuple[Array, int]]


class SlicedPixels(Pixels):
    """Arrays of these shapes as images. Neighbouring rows of an array that share a region are sliced as one box."""

    reads_volumes_whole = True

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtype: np.dtype[Any], axes: Axes, slicer: Slicer) -> None:
        lengths = np.array([axes.lengths(shape) for shape in shapes], np.int64)
        self._shapes, self._axes, self._slicer, self._rows = shapes, axes, slicer, Rows(lengths, axes)
        self.dtype, self.channels = dtype, int(lengths[0, 1])
        self.sizes, self.depths = self._rows.sizes, self._rows.depths

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        if not len(rows):
            return []
        changes = np.diff(np.column_stack((self._rows.arrays[rows], regions)), axis=0).any(axis=1)
        runs = pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(rows)])
        boxes = [self._box(rows[first:stop], *regions[first].tolist()) for first, stop in runs]
        crops = [crop for crops, _ in boxes for crop in crops]
        return [DecodedPixels(np.arange(len(rows)), crops, sum(nbytes for _, nbytes in boxes))]

    def _box(self, rows: Array, top: int, left: int, height: int, width: int) -> tuple[list[Array], int]:
        """One region of some rows of an array, each as (channels, height, width), and the bytes read."""
        axes, number = self._axes, int(self._rows.arrays[rows[0]])
        frames, planes = self._rows.frames[rows].tolist(), self._rows.planes[rows].tolist()
        first_frame, first_plane = min(frames), min(planes)
        key = axes.join(
            [slice(first_frame, max(frames) + 1)] if axes.frames else [],
            [slice(0, length) for length in axes.split(self._shapes[number])[1]],
            [slice(first_plane, max(planes) + 1), slice(top, top + height), slice(left, left + width)][-axes.sides :],
        )
        box, nbytes = self._slicer(number, key)
        box = np.require(box, self.dtype, ("C_CONTIGUOUS", "ALIGNED"))
        count, channels, *size = axes.lengths(box.shape)
        if axes.channels_first:
            box = box.reshape(count, channels, *size).swapaxes(1, 2)
        else:
            box = box.reshape(count, *size, channels).transpose(0, 1, 4, 2, 3)
        return [box[t - first_frame, z - first_plane] for t, z in zip(frames, planes, strict=True)], nbytes
