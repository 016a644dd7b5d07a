"""Encoded pictures as Pixels."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from indexers import limits
from indexers.arena import Arena, Array, address_of
from indexers.columns import Blobs
from indexers.errors import DataError
from indexers.images import turbo
from indexers.images.errors import BadPicture
from indexers.images.headers import Header, read_header
from indexers.images.orientation import FIRST_SWAPPED, read_orientation, turn
from indexers.pixels import ADDRESS, Pixels, Stored, Views

_FACTORS = np.array([1, 2, 4, 8])


class Pictures(Pixels):
    """8-bit pictures give RGB, and deeper ones keep their dtype and channels.

    mask: keep a palette's indices and grey values as they are stored, in one channel.
    exif: apply the EXIF orientation, to `sizes` too.
    expected: the dtype and channels that every picture must have. Without it, those of most of them.
    """

    def __init__(
        self, blobs: Blobs, *, mask: bool = False, exif: bool = False, expected: tuple[np.dtype[Any], int] | None = None
    ) -> None:
        self._blobs, self._mask = blobs, mask
        self._headers: list[Header] = []
        self._orientations, self._factors = [1] * len(blobs), [1] * len(blobs)
        memory = blobs.data.data
        for row, (start, size) in enumerate(zip(blobs.starts.tolist(), blobs.sizes.tolist(), strict=True)):
            try:
                if size < 0:
                    raise BadPicture("the picture is missing")
                data = memory[start : start + size]
                self._headers.append(read_header(data, mask))
                if exif:
                    self._orientations[row] = read_orientation(data, self._headers[row].format)
            except BadPicture as error:
                raise blobs.blame(row, str(error), error.advice) from error
        dtype, self.channels = self._common_kind(expected)
        self.dtype = np.dtype(dtype)
        self.sizes = np.array([header[1:3] for header in self._headers], np.int64).reshape(-1, 2)
        if exif:
            swapped = np.array(self._orientations) >= FIRST_SWAPPED
            self.sizes[swapped] = self.sizes[swapped, ::-1]
        self._check_pixel_limit()

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        listed = rows.tolist()
        headers, orientations = [self._headers[row] for row in listed], [self._orientations[row] for row in listed]
        factors = [self._factors[row] for row in listed]
        if not listed:
            return []
        picks, regions, blobs = np.arange(len(rows)), np.array(regions, np.int64, order="C"), self._blobs
        if entries := blobs.seek_points:
            if np.count_nonzero(entries.sizes[rows]):
                from indexers.images.cutting import cut

                blobs, rows = cut(blobs, entries, rows, regions, headers, orientations, factors), picks
            else:
                entries.tally.add(0, len(rows))
        kind = EncodedPixels if max(factors) == 1 else ReducedPixels
        return [kind(picks, blobs, rows, regions, headers, orientations, self.channels, self._mask, factors)]

    def reduced(self, most: Array) -> tuple[Self, Array]:
        """Only upright JPEGs can be."""
        kinds = zip(self._headers, self._orientations, strict=True)
        able = np.array([header.by_turbo and orientation == 1 for header, orientation in kinds], np.bool_)
        able &= self.sizes.min(axis=1) >= _FACTORS[-1]
        factors = _FACTORS[_FACTORS[1:].searchsorted(most, "right") * able]
        smaller = copy.copy(self)
        smaller.sizes, smaller._factors = -(-self.sizes // factors[:, np.newaxis]), factors.tolist()
        return smaller, factors

    def _common_kind(self, expected: tuple[np.dtype[Any], int] | None) -> tuple[str, int]:
        kinds = [(header.dtype, header.channels) for header in self._headers]
        if expected:
            common = (expected[0].type.__name__, expected[1])
        else:
            common = max(dict.fromkeys(kinds), key=kinds.count, default=("uint8", 3))
        if kinds.count(common) == len(kinds):
            return common
        row = next(row for row, kind in enumerate(kinds) if kind != common)
        cause = "the picture is {} with {} channel(s), but others are {} with {}".format(*kinds[row], *common)
        raise self._blobs.blame(row, cause, "Save all pictures of a field with one bit depth and one kind of colour.")

    def _check_pixel_limit(self) -> None:
        counts = self.sizes[:, 0] * self.sizes[:, 1]
        try:
            limits.PIXELS.check(int(counts.max(initial=0)))
        except DataError as error:
            raise self._blobs.blame(int(counts.argmax()), error.cause, error.advice or "") from None


@dataclass
class EncodedPixels(Stored):
    """`regions[k]` of the picture in `blobs` at `rows[k]`, after `orientations[k]` is applied to it."""

    picks: Array
    blobs: Blobs
    rows: Array
    regions: Array
    headers: list[Header]
    orientations: list[int]
    channels: int
    mask: bool
    factors: list[int]  # all 1, except in ReducedPixels

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def is_jpeg(self) -> Array:
        return np.array([header.format == "JPEG" for header in self.headers], np.bool_)

    def decode(self, arena: Arena) -> Views:
        from indexers.images.regions import decode_regions

        starts, sizes = self.blobs.starts[self.rows].tolist(), self.blobs.sizes[self.rows].tolist()
        pictures = [
            (start, size if header.by_turbo and header.cut_at and orientation == 1 else 0, *header[1:3], factor)
            for start, size, header, orientation, factor in zip(
                starts, sizes, self.headers, self.orientations, self.factors, strict=True
            )
        ]
        views = decode_regions(self.blobs.data, np.array(pictures, np.int64), self.regions, self.channels, arena)
        for k, address in enumerate(views[:, ADDRESS].tolist()):
            if not address:
                data = self.blobs.data.data[starts[k] : starts[k] + sizes[k]]
                try:
                    views[k] = self._decode_one(k, data, arena)
                except BadPicture as error:
                    raise self.blobs.blame(int(self.rows[k]), str(error), error.advice) from error
        return Views(views)

    def _decode_one(self, k: int, data: memoryview, arena: Arena) -> tuple[int, int, int, int]:
        header, orientation = self.headers[k], self.orientations[k]
        name, height, width, dtype, channels, cut_at, by_turbo = header
        top, left, region_height, region_width = self.regions[k].tolist()
        pixels, factor = None, self.factors[k]
        if factor > 1:
            height, width = -(-height // factor), -(-width // factor)
            out = arena.take(height * width * channels)
            if turbo.decode_reduced(data, height, width, channels, out):
                pixels = out.reshape(height, width, channels)
        elif by_turbo:
            # The lower row of a pair takes chroma from the pair below, so the cut is after an upper row.
            needed = (top + region_height) | 1
            if cut_at and needed < height and orientation == 1 and not data.readonly:
                height = needed
            else:
                cut_at = 0
            out = arena.take(height * width * channels)
            if turbo.decode_top(data, cut_at, height, channels, out):
                if orientation == 1:
                    return address_of(out) + (top * width + left) * channels, width * channels, channels, 1
                pixels = out.reshape(height, width, channels)
        if pixels is None:
            from indexers.images import pillow

            pixels = np.atleast_3d(pillow.decode(data, name, self.mask))
            if pixels.shape != (header.height, header.width, channels):
                raise BadPicture(f"the {name} picture is damaged: its pixels are not of the size in its header")
            pixels = pillow.reduce(pixels, factor) if factor > 1 else pixels
        wanted = turn(pixels, orientation)[top : top + region_height, left : left + region_width]
        out = arena.take(wanted.size * np.dtype(dtype).itemsize)
        out.view(dtype).reshape(wanted.shape)[...] = wanted
        return address_of(out), region_width * channels, channels, 1


class ReducedPixels(EncodedPixels):
    """Picture k is decoded `factors[k]` times smaller than its header says, and its region refers to that size."""
