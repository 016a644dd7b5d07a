"""Encoded pictures as a column of `Pixels`."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from indexers.base import limits
from indexers.base.arena import Arena, Array, Bytes, address_of
from indexers.base.errors import DataError
from indexers.codecs.jpeg import turbo
from indexers.codecs.pictures.headers import (
    BY_TURBO,
    CHANNELS,
    CUT_AT,
    DTYPE,
    FACTOR,
    FIRST_SWAPPED,
    FORMAT,
    HEIGHT,
    JPEG,
    ORIENTATION,
    WIDTH,
    as_stored,
    header_in,
    read_facts,
    turn,
)
from indexers.codecs.pictures.readers import BadPicture, InMemory, LargeFile, PictureFile, PictureReader, Region
from indexers.codecs.pictures.samples import copy_pixels
from indexers.contract import ADDRESS, ROW_STRIDE, Blobs, Pixels, Stored, Views

View = tuple[int, int, int, int]  # a row of `Views.table`

_TURNED_AT_ONCE = 2**27  # bytes

_FACTORS = np.array([1, 2, 4, 8])
_JPEG_BAND_BYTES = 2**27  # decoding takes up to twice this
JPEG_BY_LIBJPEG = "jpeg_by_libjpeg"

# Regions and bands of the pictures that have a `PictureReader`, as views in an arena.


@dataclass
class FetchedPixels(Stored):
    """The bytes under `regions[k]` of the large file at `rows[k]` of `blobs`, which `facts[k]` describes."""

    picks: Array
    blobs: Blobs
    rows: Array
    regions: Array
    facts: Array
    mask: bool
    data: list[Bytes]

    @property
    def nbytes(self) -> int:
        """A reader that asked for nothing goes through its whole file."""
        files = (self.blobs.unread[row] for row in self.rows.tolist())
        return sum(len(data) or file.size for data, file in zip(self.data, files, strict=True))

    def decode(self, arena: Arena) -> Views:
        views = np.empty((len(self.rows), 4), np.int64)
        for k, row in enumerate(self.rows.tolist()):
            with _blaming(self.blobs, row):
                reader = self.blobs.unread[row].open()
                views[k] = decode(reader, self.facts[k], self.regions[k], self.mask, arena, self.data[k])
        return Views(views)


def fetch(picks: Array, blobs: Blobs, rows: Array, regions: Array, facts: Array, mask: bool) -> FetchedPixels:
    files: list[LargeFile] = [blobs.unread[row] for row in rows.tolist()]

    def fetch_one(k: int) -> Bytes:
        reader = files[k].open()
        return files[k].gather(reader.ranges(_as_stored(reader, facts[k], regions[k])))

    return FetchedPixels(picks, blobs, rows, regions, facts, mask, files[0].files.map(fetch_one, range(len(rows))))


def decode(
    reader: PictureReader, facts: Array, region: Array, mask: bool, arena: Arena, data: Bytes | None = None
) -> View:
    """A region of the picture after its EXIF orientation is applied. `data` is what was fetched for it."""
    stored = _as_stored(reader, facts, region)
    pixels = reader.read(stored, mask) if data is None else reader.decode(stored, data, mask)
    _check(pixels, stored[2:], reader, facts)
    pixels = turn(pixels, facts[ORIENTATION])
    out = arena.take(pixels.nbytes).view(reader.dtype).reshape(pixels.shape)
    copy_pixels(pixels, out)
    return _view_of(out)


def bands(reader: PictureReader, blobs: Blobs, row: int, facts: Array, mask: bool, step: int) -> Iterator[Views]:
    """As `Pixels.bands`."""
    with _blaming(blobs, row):
        orientation = int(facts[ORIENTATION])
        height, width = (reader.width, reader.height) if orientation >= FIRST_SWAPPED else (reader.height, reader.width)
        band, filled = np.empty((min(step, height), width, facts[CHANNELS]), reader.dtype), 0
        for block in reader.blocks(step, mask) if orientation == 1 else _turned_blocks(reader, facts, mask, band):
            _check(block, (len(block), width), reader, facts)
            while len(block):
                count = min(len(band) - filled, len(block))
                copy_pixels(block[:count], band[filled : filled + count])
                block, filled = block[count:], (filled + count) % len(band)
                if not filled:
                    yield Views(np.array([_view_of(band)]), band)
        if filled:
            yield Views(np.array([_view_of(band)]), band)


def _turned_blocks(reader: PictureReader, facts: Array, mask: bool, band: Array) -> Iterator[Array]:
    """Each is a region of its own, and may take a pass over the picture, so there are few."""
    width = band.shape[1]
    height = reader.height * reader.width // width
    rows = max(_TURNED_AT_ONCE // band[0].nbytes, 1) if reader.block_rows else height
    for top in range(0, height, rows):
        region = np.array([top, 0, min(rows, height - top), width])
        yield turn(reader.read(_as_stored(reader, facts, region), mask), facts[ORIENTATION])


def _as_stored(reader: PictureReader, facts: Array, region: Array) -> Region:
    top, left, height, width = as_stored(region.tolist(), facts[ORIENTATION], reader.height, reader.width)
    return top, left, height, width


def _check(pixels: Array, size: tuple[int, int], reader: PictureReader, facts: Array) -> None:
    if pixels.shape != (*size, facts[CHANNELS]) or pixels.dtype.newbyteorder("=") != reader.dtype:
        raise BadPicture(f"the {reader.file.format} picture is damaged: its pixels are not as its header says")


def _view_of(pixels: Array) -> View:
    _, width, channels = pixels.shape
    return address_of(pixels), width * channels, channels, 1


@contextmanager
def _blaming(blobs: Blobs, row: int) -> Iterator[None]:
    try:
        yield
    except BadPicture as error:
        raise blobs.blame(row, str(error), error.advice) from error


# Encoded pictures as Pixels.


class Pictures(Pixels):
    """Ordinary 8-bit pictures give RGB, and all others their stored dtype and channels.

    mask: keep a palette's indices and grey values as they are stored, in one channel.
    exif: apply the EXIF orientation, to `sizes` too.
    expected: the dtype and channels that every picture must have. Without it, those of most of them.
    """

    def __init__(
        self, blobs: Blobs, *, mask: bool = False, exif: bool = False, expected: tuple[np.dtype[Any], int] | None = None
    ) -> None:
        self._readers: dict[int, PictureReader] = {}
        self._blobs, self._mask, self._facts = blobs, mask, read_facts(blobs, mask, exif, self._readers)
        self.dtype, self.channels = self._common_kind(expected)
        self.sizes = self._facts[:, HEIGHT : WIDTH + 1].copy()
        if exif:
            swapped = self._facts[:, ORIENTATION] >= FIRST_SWAPPED
            self.sizes[swapped] = self.sizes[swapped, ::-1]
        self._check_pixel_limit()

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        if not self._blobs.unread:
            return self._read_held(rows, regions)
        is_unread = np.isin(rows, list(self._blobs.unread))
        held, unread = np.flatnonzero(~is_unread), np.flatnonzero(is_unread)
        found = self._read_held(rows[held], regions[held])
        for stored in found:
            stored.picks = held[stored.picks]
        if len(unread):
            rows, regions = rows[unread], regions[unread]
            found.append(fetch(unread, self._blobs, rows, regions, self._facts[rows], self._mask))
        return found

    def bands(self, row: int, step: int) -> Iterator[Views]:
        facts, (height, width) = self._facts[row], self.sizes[row].tolist()
        if facts[FORMAT] != JPEG:
            return bands(self._readers[row], self._blobs, row, facts, self._mask, step)
        # Each read starts at the top again, so it takes as much as memory allows, or all if it decodes all anyway.
        is_sequential = facts[CUT_AT] and _is_upright_jpeg(self._facts)[row]
        count = max(_JPEG_BAND_BYTES // (step * width * self.channels), 1) if is_sequential else -(-height // step)
        return _divided(super().bands(row, count * step), height, step, count)

    def file(self, row: int) -> PictureFile:
        """A picture's bytes, which are not copied."""
        start, size = int(self._blobs.starts[row]), int(self._blobs.sizes[row])
        reader = self._readers.get(row)
        return reader.file if reader else InMemory(self._blobs.data.data[start : start + size])

    def _read_held(self, rows: Array, regions: Array) -> list[Stored]:
        if not len(rows):
            return []
        regions, facts = np.array(regions, np.int64, order="C"), self._facts.take(rows, 0)
        kind = ReducedPixels if np.count_nonzero(facts[:, FACTOR] != 1) else EncodedPixels
        return [kind(np.arange(len(rows)), self._blobs, rows, regions, facts, self.channels, self._mask, self._readers)]

    def reduced(self, most: Array) -> tuple[Self, Array]:
        """Only upright JPEGs can be."""
        able = _is_upright_jpeg(self._facts) & (self.sizes.min(axis=1) >= _FACTORS[-1])
        factors = _FACTORS[_FACTORS[1:].searchsorted(most, "right") * able]
        smaller = copy.copy(self)
        smaller.sizes, smaller._facts = -(-self.sizes // factors[:, np.newaxis]), self._facts.copy()
        smaller._facts[:, FACTOR] = factors
        return smaller, factors

    def _common_kind(self, expected: tuple[np.dtype[Any], int] | None) -> tuple[np.dtype[Any], int]:
        kinds = self._facts[:, DTYPE : CHANNELS + 1]
        if not expected:
            votes = Counter((np.dtype(chr(code)), channels) for code, channels in kinds.tolist())
            expected = max(votes, key=votes.__getitem__, default=(np.dtype(np.uint8), 3))
        dtype, channels = np.dtype(expected[0].char), expected[1]
        if not np.count_nonzero(odd := kinds != (ord(dtype.char), channels)):
            return dtype, channels
        found = header_in(self._facts[row := int(odd.any(axis=1).argmax())])
        cause = f"the picture is {found.dtype} with {found.channels} channel(s), but others are {dtype} with {channels}"
        raise self._blobs.blame(row, cause, "Save all pictures of a field with one bit depth and one kind of colour.")

    def _check_pixel_limit(self) -> None:
        counts = self.sizes[:, 0] * self.sizes[:, 1]
        try:
            limits.PIXELS.check(int(counts.max(initial=0)))
        except DataError as error:
            raise self._blobs.blame(int(counts.argmax()), error.cause, error.advice or "") from None


@dataclass
class EncodedPixels(Stored):
    """`regions[k]` of the picture in `blobs` at `rows[k]`, after the orientation in `facts[k]` is applied to it."""

    picks: Array
    blobs: Blobs
    rows: Array
    regions: Array
    facts: Array  # every FACTOR is 1, except in ReducedPixels
    channels: int
    mask: bool
    readers: Mapping[int, PictureReader]  # of the rows of `blobs` that are no JPEG

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def is_jpeg(self) -> Array:
        return np.asarray(self.facts[:, FORMAT] == JPEG)

    @property
    def is_upright_jpeg(self) -> Array:
        return _is_upright_jpeg(self.facts)

    def decode(self, arena: Arena) -> Views:
        views = self._decode_sequential(arena)
        left = np.flatnonzero(views[:, ADDRESS] == 0)
        starts, sizes = self.blobs.starts[self.rows], self.blobs.sizes[self.rows]
        for k in left.tolist():
            data = self.blobs.data.data[starts[k] : starts[k] + sizes[k]]
            try:
                if self.facts[k, FORMAT] == JPEG:
                    views[k] = self._decode_one(k, data, arena)
                else:
                    views[k] = decode(self.readers[self.rows[k]], self.facts[k], self.regions[k], self.mask, arena)
            except BadPicture as error:
                raise self.blobs.blame(int(self.rows[k]), str(error), error.advice) from error
        by_libjpeg = int(np.count_nonzero(self.is_jpeg[left]))
        return Views(views, fallbacks={JPEG_BY_LIBJPEG: by_libjpeg} if by_libjpeg else {})

    def _decode_sequential(self, arena: Arena) -> Array:
        """Views of what our own decoder takes, with an address of 0 for the rest."""
        views, entries = np.zeros((len(self.rows), 4), np.int64), self.blobs.seek_points
        offered, used = np.flatnonzero(self.facts[:, CUT_AT] * self.facts[:, BY_TURBO]), 0
        if len(offered):
            from indexers.codecs.jpeg.decoder import decode, least_room

            facts, regions, rows = self.facts[offered], self.regions[offered], self.rows[offered]
            turned, rooms = np.flatnonzero(facts[:, ORIENTATION] != 1).tolist(), np.zeros(len(rows), np.int64)
            for k in turned:
                height, width = facts[k, HEIGHT : WIDTH + 1].tolist()
                regions[k] = as_stored(regions[k].tolist(), facts[k, ORIENTATION], height, width)
                rooms[k] = least_room(height)  # noting points shows it to be sound to its end, as a turned one must be
            factors, channels = facts[:, FACTOR], self.channels
            decoded = decode(
                self.blobs, rows, regions, arena, channels=channels, factors=factors, entries=entries, rooms=rooms
            )
            views[offered], used = decoded.views, int(np.count_nonzero(decoded.used_entry))
            for k in turned:
                is_sound = decoded.used_entry[k] or decoded.notes.sizes[k]
                views[offered[k]] = _dense(turn(decoded.pixels(k), facts[k, ORIENTATION]), arena) if is_sound else 0
        if entries:
            entries.tally.add(used, len(views) - used)
        return views

    def _decode_one(self, k: int, data: memoryview, arena: Arena) -> tuple[int, int, int, int]:
        header, (orientation, factor) = header_in(self.facts[k]), self.facts[k, ORIENTATION:].tolist()
        name, height, width, _, channels, cut_at, by_turbo = header
        top, left, region_height, region_width = self.regions[k].tolist()
        pixels = None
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
            from indexers.codecs.pictures import pillow

            pixels = np.atleast_3d(pillow.decode(data, name, self.mask, factor))
            if pixels.shape != (-(-header.height // factor), -(-header.width // factor), channels):
                raise BadPicture(f"the {name} picture is damaged: its pixels are not of the size in its header")
        return _dense(turn(pixels, orientation)[top : top + region_height, left : left + region_width], arena)


class ReducedPixels(EncodedPixels):
    """A picture is decoded FACTOR times smaller than its header says, and its region refers to that size."""


def _dense(pixels: Array, arena: Arena) -> tuple[int, int, int, int]:
    """The view of a copy of 8-bit pixels."""
    out, (_, width, channels) = arena.take(pixels.size), pixels.shape
    out.reshape(pixels.shape)[...] = pixels
    return address_of(out), width * channels, channels, 1


def _divided(spans: Iterator[Views], height: int, step: int, count: int) -> Iterator[Views]:
    """Views of 8-bit pixels that are `count` bands high, as single bands."""
    for top, span in zip(range(0, height, count * step), spans, strict=True):
        for first in range(0, min(count * step, height - top), step):
            table = span.table.copy()
            table[:, ADDRESS] += first * table[:, ROW_STRIDE]
            yield Views(table, span.memory)


def _is_upright_jpeg(facts: Array) -> Array:
    """And grey or of three colours."""
    return np.asarray((facts[:, BY_TURBO] == 1) & (facts[:, ORIENTATION] == 1))
