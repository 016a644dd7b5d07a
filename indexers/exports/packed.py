"""Arrays of unequal shapes that lie end to end in npy files. A crop reads only the rows under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.access.files import FileSet
from indexers.arena import Arena, Array
from indexers.arrays.raw import IMAGE, RawPixels
from indexers.columns import Arrays, Column
from indexers.errors import DataError
from indexers.exports.manifest import EXPORT_AGAIN
from indexers.pixels import Pixels, Stored
from indexers.table import Table

NO_AXIS = -1  # pads the shapes of samples with fewer axes than others


class PackedTable(Table):
    """`table` has a sample for each file. `shapes` has a table for each file, with a row for each array in it."""

    def __init__(self, table: Table, shapes: Sequence[Array]) -> None:
        self.files, self.features, self.dtype = table.files, table.features, table.features["data"].dtype
        self.first_samples = np.cumsum([0, *map(len, shapes)])
        self.shapes = np.full((len(self), max(one.shape[1] for one in shapes)), NO_AXIS, np.int64)
        self.offsets = np.empty(len(self), np.int64)
        stored = table.read(np.arange(len(table)), ["data"], Arena())[0]["data"]
        assert isinstance(stored, Arrays)
        for number, (lengths, whole) in enumerate(zip(shapes, stored.shapes(), strict=True)):
            # Compiled code reads by these numbers, so they must add up in floats too, which do not wrap around.
            if (lengths < NO_AXIS).any() or np.abs(lengths).prod(1, np.float64).sum() != np.prod(whole):
                cause = "the arrays in it do not have the shapes that the export lists"
                raise DataError(cause, path=self.files.paths[number], advice=EXPORT_AGAIN)
            sizes, rows = np.abs(lengths).prod(1) * self.dtype.itemsize, slice(*self.first_samples[number:][:2])
            self.shapes[rows, : lengths.shape[1]] = lengths
            self.offsets[rows] = self.files.sizes[number] - sizes[::-1].cumsum()[::-1]

    def place(self, index: int) -> str:
        return f"array {self.locate(np.array([index]))[1][0]}"

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        numbers = self.locate(indices)[0]
        return {"data": _PackedArrays(self.files, self.dtype, numbers, self.offsets[indices], self.shapes[indices])}, 0


@dataclass
class _PackedArrays(Arrays):
    files: FileSet
    dtype: np.dtype[Any]
    numbers: Array
    offsets: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(length for length in shape if length != NO_AXIS) for shape in self.lengths.tolist()]

    def load(self) -> Array | list[Array]:
        sizes, shapes = np.abs(self.lengths).prod(1) * self.dtype.itemsize, self.shapes()
        data, starts = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        self.files.read_ranges(self.numbers, self.offsets, sizes, data, starts)
        if len(set(shapes)) == 1:
            return np.ndarray((len(shapes), *shapes[0]), self.dtype, data)
        return [np.ndarray(shape, self.dtype, data, at) for shape, at in zip(shapes, starts.tolist(), strict=True)]

    def pixels(self, channels_first: bool) -> Pixels:
        return PackedPixels(self, channels_first)


class PackedPixels(Pixels):
    def __init__(self, arrays: _PackedArrays, channels_first: bool) -> None:
        lengths, self._arrays, self.dtype = arrays.lengths, arrays, arrays.dtype
        self.sizes = np.ascontiguousarray(lengths[:, -2:] if channels_first else lengths[:, :2])
        channels = (lengths[:, :-2] if channels_first else lengths[:, 2:]).prod(1)
        if (odd := (lengths < 1).any(1) | (channels != channels[0]) | (lengths.shape[1] < 2)).any():
            cause = f"an array of shape {arrays.shapes()[odd.argmax()]} is no image like the others"
            raise DataError(cause, path=arrays.files.paths[arrays.numbers[odd.argmax()]], advice="Read it as a value.")
        self.channels, self._images = int(channels[0]), np.zeros(len(lengths), IMAGE)
        self._images["height"], self._images["width"] = self.sizes.T
        self._images["channels"], self._images["offset"], self._images["plain"] = channels, arrays.offsets, 1
        self._images["itemsize"], self._images["interleaved"] = self.dtype.itemsize, not channels_first

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        arrays, images, regions = self._arrays, self._images.take(rows), np.array(regions, np.int64, order="C")
        picks = np.arange(len(rows))
        return [RawPixels.read(arrays.files, arrays.numbers[rows], images, regions, picks, self.dtype, arena)]
