"""A TIFF stack as one array of stored values, of which only the pages and rows under a box are read."""

import math
from typing import Any

import numpy as np

from indexers.base import limits
from indexers.base.arena import Array
from indexers.base.axes import places_in_box
from indexers.base.errors import BadPicture
from indexers.codecs.pictures.readers import CONVERT, PictureFile, check_limit
from indexers.codecs.pictures.tiff import pages_at, parsed
from indexers.codecs.pictures.tiff_pages import Page, page_of

_LETTERS = str.maketrans("ZYXS", "DHWC")  # from tifffile's


class Stack:
    """The first series of a TIFF, with the `axes` that a user has declared, such as "CDHW". Threads may share it.

    Axes that the file names are moved to their declared places. Those that it does not name are taken in their order.
    """

    def __init__(self, file: PictureFile, axes: str) -> None:
        if file.format != "TIFF":
            raise BadPicture(f"a {file.format} picture holds no volume", "Leave out axes=, or save it as a TIFF stack.")
        self._file, self._axes, self._pages = file, axes, list[Page]()
        with parsed(file) as tiff:
            series = tiff.series[0]
            first, stored, self._stored_shape = series.keyframe, series.axes, tuple(series.shape)
            self._page_axes, self._offset, self.dtype = first.axes, series.dataoffset, page_of(file, first).dtype
            self._stored_dtype = self.dtype.newbyteorder(tiff.byteorder)
            if series.shape == first.shape and len(tiff.series) > 1:  # it was written a page at a time
                pages = [one.keyframe for one in tiff.series if not one.keyframe.is_reduced]
                stored, self._stored_shape, self._offset = f"I{stored}", (len(pages), *first.shape), None
                self._pages = [page_of(file, page) for page in pages]
            elif self._offset is None or first.bitspersample != 8 * self.dtype.itemsize:
                pages = pages_at(series, range(series.size // first.size))
                self._pages = [page_of(file, page) for page in pages]
            self._check(first)
        self._letters = _letters_of(stored, axes, self._stored_shape)
        self.shape = tuple(self._stored_shape[self._letters.find(one)] if one in self._letters else 1 for one in axes)

    def box(self, key: tuple[slice, ...]) -> tuple[Array, int]:
        """The values under a slice for each declared axis, and the bytes that were read for them."""
        own = [key[self._axes.index(letter)] if letter in self._axes else slice(0, 1) for letter in self._letters]
        values, nbytes = self._from_pages(own) if self._pages else self._from_one_run(own)
        order = sorted(range(len(own)), key=lambda axis: self._axes.find(self._letters[axis]))
        return values.transpose(order).reshape([part.stop - part.start for part in key]), nbytes

    def _check(self, first: Any) -> None:
        check_limit(limits.PIXELS, first.imagelength * first.imagewidth)
        if len({(page.height, page.width, page.samples, page.dtype) for page in self._pages}) > 1:
            raise BadPicture("the pages of the TIFF stack differ in size or type", CONVERT)
        if self._stored_shape[-len(first.shape) :] != first.shape:
            raise BadPicture(f"the TIFF's array of shape {self._stored_shape} is not made of its pages", CONVERT)
        if not self._pages and self._offset + math.prod(self._stored_shape) * self.dtype.itemsize > self._file.size:
            raise self._file.truncated()

    def _from_one_run(self, key: list[slice]) -> tuple[Array, int]:
        """A box of plain values that lie in C order. Whole rows are read."""
        outer = len(key) - len(self._page_axes) + self._page_axes.index("Y")
        lengths, rows = self._stored_shape, key[outer]
        row_bytes = math.prod(lengths[outer + 1 :]) * self.dtype.itemsize
        planes = places_in_box(lengths[:outer], key[:outer])
        offsets = self._offset + (planes.ravel() * lengths[outer] + rows.start) * row_bytes
        data = self._file.gather((offsets, np.full_like(offsets, (rows.stop - rows.start) * row_bytes)))
        values = data.view(self._stored_dtype).reshape(*planes.shape, -1, *lengths[outer + 1 :])
        return values[(slice(None),) * (outer + 1) + tuple(key[outer + 1 :])], len(data)

    def _from_pages(self, key: list[slice]) -> tuple[Array, int]:
        outer = len(key) - len(self._page_axes)
        rows, columns = (key[outer + self._page_axes.index(letter)] for letter in "YX")
        samples = key[outer + self._page_axes.index("S")] if "S" in self._page_axes else slice(None)
        region = rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start
        numbers = places_in_box(self._stored_shape[:outer], key[:outer])
        out, nbytes = np.empty([part.stop - part.start for part in key], self.dtype), 0
        for number, plane in zip(numbers.flat, out.reshape(-1, *out.shape[outer:]), strict=True):
            data = self._file.gather(self._pages[number].ranges(region))
            values, nbytes = self._pages[number].decode(region, data)[..., samples], nbytes + len(data)
            plane[...] = np.moveaxis(values, -1, 0) if self._page_axes == "SYX" else values.reshape(plane.shape)
        return out, nbytes


def stack_in(file: PictureFile, axes: str) -> Stack:
    """A file's stack, which is parsed once."""
    if axes not in file.stacks:
        file.stacks[axes] = Stack(file, axes)
    stack: Stack = file.stacks[axes]
    return stack


def _letters_of(stored: str, declared: str, shape: tuple[int, ...]) -> str:
    """The declared letter of each stored axis, or "-" for one of length 1 that has none."""
    in_order = len(stored) == len(declared) and stored.endswith("YX") and "Z" not in stored
    if in_order and "Q" in stored:
        return declared
    letters = ["-" if length == 1 else one for one, length in zip(stored.translate(_LETTERS), shape, strict=True)]
    others = [axis for axis, one in enumerate(letters) if one not in f"-C{declared}"]
    if "D" not in letters and len(others) == 1:
        letters[others[0]] = "D"
    named = [one for one in letters if one != "-"]
    if len(set(named)) == len(named) and set(named) <= set(declared):
        return "".join(letters)
    if in_order:  # ImageJ's files call a first axis channels, unless they are told otherwise
        return declared
    raise BadPicture(
        f"the TIFF holds an array of shape {shape} with the axes {stored}, which axes={declared!r} does not describe",
        'Declare channels with axes="CDHW" or "DHWC". Save each time of a series as a file of its own.',
    )
