"""Encoded pictures as a column of `Pixels`.

A JPEG is decoded by the first of these that takes it, and all give the same pixels:

1. Our own decoder, `indexers.codecs.jpeg`, takes many sequential pictures at a time.
2. simplejpeg decodes the full width down to the region's last row, or the whole of a progressive or turned picture. It
also takes 4:1:1, RGB and Motion JPEG frames, and serves while our decoder is being compiled.
3. Pillow decodes the rest, such as CMYK.

`loader.stats()` counts the last two under JPEG_BY_LIBJPEG. Every other picture has a `PictureReader`.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from indexers.base import limits
from indexers.base.arena import Arena, Array, Bytes, address_of
from indexers.base.errors import BadPicture, DataError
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
    header_of,
    read_header,
    read_jpeg_orientation,
    turn,
)
from indexers.codecs.pictures.readers import FORMATS, InMemory, PictureFile, PictureReader, Region, picture_format
from indexers.codecs.pictures.samples import copy_pixels
from indexers.codecs.pictures.seeking import shared_out
from indexers.contract import ADDRESS, ROW_STRIDE, Blobs, Pixels, Rasters, Stored

Raster = tuple[int, int, int, int]  # a row of `Rasters.table`

JPEG_BY_LIBJPEG = "jpeg_by_libjpeg"

_FACTORS = np.array([1, 2, 4, 8])
_FEWEST_COMPILED = 8  # fewer headers are not worth loading the compiler for
_JPEGS_TOGETHER = 4
_JPEG_BAND_BYTES = 2**27  # decoding takes up to twice this
_TURNED_AT_ONCE = 2**27  # bytes


class Pictures(Pixels):
    """A column of encoded pictures. Ordinary 8-bit ones give RGB, and all others their stored dtype and channels.

    mask: keep a palette's indices and grey values as they are stored, in one channel.
    exif: apply the EXIF orientation, to `sizes` too.
    expected: the dtype and channels that every picture must have. Without it, those of most of them.
    """

    def __init__(
        self, blobs: Blobs, *, mask: bool = False, exif: bool = False, expected: tuple[np.dtype[Any], int] | None = None
    ) -> None:
        self._readers: dict[int, PictureReader] = {}  # of the rows that are no JPEG
        self._blobs, self._mask, self._exif = blobs, mask, exif
        self._facts = read_facts(blobs, mask, exif, self._readers)
        self.dtype, self.channels = self._common_kind(expected)
        self.sizes = self._facts[:, HEIGHT : WIDTH + 1].copy()
        if exif:
            swapped = self._facts[:, ORIENTATION] >= FIRST_SWAPPED
            self.sizes[swapped] = self.sizes[swapped, ::-1]
        self._check_pixel_limit()
        # A JPEG without seek points may occupy only one of the decoder's lanes.
        has_points = blobs.seek_points is not None and np.count_nonzero(blobs.seek_points.sizes) == len(blobs)
        self.rows_together = 1 if has_points or self._readers else _JPEGS_TOGETHER

    @property
    def are_jpegs(self) -> bool:
        """Whether all are JPEGs, for which `read` has no bytes left to fetch."""
        return not self._readers

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        if self.are_jpegs:
            return [self._jpegs(np.arange(len(rows)), rows, regions)] if len(rows) else []
        is_jpeg = self._facts[rows, FORMAT] == JPEG
        kinds = (np.flatnonzero(is_jpeg), self._jpegs), (np.flatnonzero(~is_jpeg), self._fetch)
        return [read(picks, rows[picks], regions[picks]) for picks, read in kinds if len(picks)]

    def bands(self, row: int, step: int) -> Iterator[Rasters]:
        facts, (height, width) = self._facts[row], self.sizes[row].tolist()
        if facts[FORMAT] != JPEG:
            return _bands(self._readers[row], self._blobs, row, facts, self._mask, step)
        # Each read starts at the top again, so it takes as much as memory allows, or all if it decodes all anyway.
        is_sequential = facts[CUT_AT] and _is_upright_jpeg(self._facts)[row]
        count = max(_JPEG_BAND_BYTES // (step * width * self.channels), 1) if is_sequential else -(-height // step)
        return _divided(super().bands(row, count * step), height, step, count)

    def file(self, row: int) -> PictureFile:
        """A picture's bytes, which are not copied."""
        start, size = int(self._blobs.starts[row]), int(self._blobs.sizes[row])
        reader = self._readers.get(row)
        return reader.file if reader else InMemory(self._blobs.data.data[start : start + size])

    def reduced(self, most: Array) -> tuple[Self, Array]:
        """The same pictures with upright JPEGs up to `most` times smaller, and each one's factor: 1, 2, 4 or 8."""
        able = _is_upright_jpeg(self._facts) & (self.sizes.min(axis=1) >= _FACTORS[-1])
        factors = _FACTORS[_FACTORS[1:].searchsorted(most, "right") * able]
        smaller = copy.copy(self)
        smaller.sizes, smaller._facts = -(-self.sizes // factors[:, np.newaxis]), self._facts.copy()
        smaller._facts[:, FACTOR] = factors
        return smaller, factors

    def _jpegs(self, picks: Array, rows: Array, regions: Array) -> Stored:
        facts = self._facts.take(rows, 0)
        return JpegPixels(picks, self._blobs, rows, regions, facts, self.channels, self._mask, self._exif)

    def _fetch(self, picks: Array, rows: Array, regions: Array) -> Stored:
        """The regions of pictures that are no JPEGs. For a large file, the bytes under the region are read now."""
        facts, unread = self._facts[rows], self._blobs.unread
        readers = [self._readers[row] for row in rows.tolist()]
        files = {k: unread[row] for k, row in enumerate(rows.tolist()) if row in unread}

        def gather(k: int) -> Any:
            return files[k].gather(readers[k].ranges(_as_stored(readers[k], facts[k], regions[k])))

        data = dict(zip(files, next(iter(files.values())).files.map(gather, list(files)), strict=True)) if files else {}
        return ReaderPixels(picks, self._blobs, rows, regions, facts, self._mask, readers, data)

    def _common_kind(self, expected: tuple[np.dtype[Any], int] | None) -> tuple[np.dtype[Any], int]:
        """The dtype and the channel count of all pictures. The first picture that has others is a DataError."""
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


def read_facts(blobs: Blobs, mask: bool, exif: bool, readers: dict[int, PictureReader] | None = None) -> Array:
    """The headers of many pictures as an int64 table with the columns that `headers` names.

    No Python runs for each picture if they are ordinary JPEGs. `readers` is given a reader for each row that is no
    JPEG, so that no header is parsed twice.
    """
    facts = np.zeros((len(blobs), FACTOR + 1), np.int64)
    if len(blobs) >= _FEWEST_COMPILED and not exif:
        from indexers.codecs.pictures.frames import read_frames

        if read_frames(blobs.data, blobs.starts, blobs.sizes, mask, facts) == len(facts):
            return facts
    for row in np.flatnonzero(facts[:, HEIGHT] == 0).tolist():
        start, size = int(blobs.starts[row]), int(blobs.sizes[row])
        with _blaming(blobs, row):
            if size < 0:
                raise BadPicture("the picture is missing")
            data = blobs.data.data[start : start + size]
            if picture_format(data) == "JPEG":
                name, height, width, dtype, *rest = read_header(data, mask)
                orientation = read_jpeg_orientation(data) if exif else 1
            else:
                reader = (blobs.unread.get(row) or InMemory(data)).open()
                reader.check_flat()
                name, height, width, dtype, *rest = header_of(reader, mask)
                orientation = reader.orientation() if exif else 1
                if readers is not None:
                    readers[row] = reader
        facts[row] = FORMATS.index(name), height, width, ord(np.dtype(dtype).char), *rest, orientation, 1
    return facts


@dataclass
class JpegPixels(Stored):
    """Regions of JPEGs. Region k is of picture `rows[k]` in `blobs`, turned and reduced as `facts[k]` says."""

    codec = "jpeg"

    picks: Array
    blobs: Blobs
    rows: Array
    regions: Array
    facts: Array
    channels: int
    mask: bool
    may_turn: bool

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def is_plain(self) -> Array:
        """Whether each is grey or of three colours, and wanted as RGB that is neither turned nor reduced."""
        return np.asarray(_is_upright_jpeg(self.facts) & (self.facts[:, FACTOR] == 1) & (not self.mask))

    def decode(self, arena: Arena) -> Rasters:
        rasters = self._decode_sequential(arena)
        left = [k for k, address in enumerate(rasters[:, ADDRESS].tolist()) if not address]
        for k in left:
            with _blaming(self.blobs, int(self.rows[k])):
                rasters[k] = self._decode_by_libjpeg(k, arena)
        return Rasters(rasters, fallbacks={JPEG_BY_LIBJPEG: len(left)} if left else {})

    def _decode_sequential(self, arena: Arena) -> Array:
        """The rasters of the regions that our own decoder takes, with an address of 0 for the rest.

        It uses the pictures' seek points, and notes new ones if a loader is learning them.
        """
        from indexers.codecs.jpeg.decoder import decode, least_room

        blobs, rows, facts, entries = self.blobs, self.rows, self.facts, self.blobs.seek_points
        notebook = entries.notebook if entries else None
        granted = notebook.rooms[rows] if notebook else np.zeros(len(rows), np.int64)
        if entries and notebook and np.count_nonzero(is_new := entries.sizes[rows] == 0) > 1:
            is_new &= (granted > 0) & (facts[:, CUT_AT] > 0) & (facts[:, BY_TURBO] == 1)
            granted[is_new] = shared_out(granted[is_new], least_room(facts[is_new, HEIGHT]))
        regions, rooms = self.regions.copy(), granted.copy()
        turned = np.flatnonzero(facts[:, ORIENTATION] != 1).tolist() if self.may_turn else []
        for k in turned:
            height, width = facts[k, HEIGHT : WIDTH + 1].tolist()
            regions[k] = as_stored(regions[k].tolist(), facts[k, ORIENTATION], height, width)
            rooms[k] = max(rooms[k], least_room(height))  # noting shows it to be sound to its end, as it must be
        decoded = decode(
            blobs, rows, regions, arena, channels=self.channels, factors=facts[:, FACTOR], entries=entries, rooms=rooms
        )
        rasters, notes = decoded.rasters, decoded.notes
        for k in turned:
            is_sound = decoded.used_entry[k] or notes.sizes[k]
            rasters[k] = _copied(turn(decoded.pixels(k), facts[k, ORIENTATION]), arena) if is_sound else 0
        if entries:
            used = int(np.count_nonzero(decoded.used_entry))
            entries.tally.add(used, len(rows) - used)
            if notebook and decoded.was_tried and used < len(rows):
                notebook.keep(rows, notes.data, notes.starts, np.where(notes.sizes <= granted, notes.sizes, 0))
        return rasters

    def _decode_by_libjpeg(self, k: int, arena: Arena) -> Raster:
        """The raster of one region, by simplejpeg or else by Pillow."""
        start, size = self.blobs.starts[self.rows[k]], self.blobs.sizes[self.rows[k]]
        data = self.blobs.data.data[start : start + size]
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
        return _copied(turn(pixels, orientation)[top : top + region_height, left : left + region_width], arena)


@dataclass
class ReaderPixels(Stored):
    """Regions of other pictures. Region k is of picture `rows[k]` in `blobs`, and `readers[k]` decodes it.

    data: by k, the bytes under the region of a file that is read in part.
    """

    picks: Array
    blobs: Blobs
    rows: Array
    regions: Array
    facts: Array
    mask: bool
    readers: list[PictureReader]
    data: dict[int, Bytes]

    @property
    def nbytes(self) -> int:
        """The bytes fetched. A reader that asked for none goes through its whole file."""
        return sum(len(data) or self.readers[k].file.size for k, data in self.data.items())

    def decode(self, arena: Arena) -> Rasters:
        rasters = np.empty((len(self.rows), 4), np.int64)
        for k, (reader, facts) in enumerate(zip(self.readers, self.facts, strict=True)):
            with _blaming(self.blobs, int(self.rows[k])):
                region, data = _as_stored(reader, facts, self.regions[k]), self.data.get(k)
                pixels = reader.read(region, self.mask) if data is None else reader.decode(region, data, self.mask)
                _check(pixels, region[2:], reader, facts)
                pixels = turn(pixels, facts[ORIENTATION])
                out = arena.take(pixels.nbytes).view(reader.dtype).reshape(pixels.shape)
                copy_pixels(pixels, out)
                rasters[k] = _raster_of(out)
        return Rasters(rasters)


def _bands(reader: PictureReader, blobs: Blobs, row: int, facts: Array, mask: bool, step: int) -> Iterator[Rasters]:
    """`Pixels.bands` for a picture that has a reader."""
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
                    yield Rasters(np.array([_raster_of(band)]), band)
        if filled:
            yield Rasters(np.array([_raster_of(band)]), band)


def _turned_blocks(reader: PictureReader, facts: Array, mask: bool, band: Array) -> Iterator[Array]:
    """A turned picture's rows in blocks. Each may take a pass over the picture, so there are few."""
    width = band.shape[1]
    height = reader.height * reader.width // width
    rows = max(_TURNED_AT_ONCE // band[0].nbytes, 1) if reader.block_rows else height
    for top in range(0, height, rows):
        region = np.array([top, 0, min(rows, height - top), width])
        yield turn(reader.read(_as_stored(reader, facts, region), mask), facts[ORIENTATION])


def _divided(spans: Iterator[Rasters], height: int, step: int, count: int) -> Iterator[Rasters]:
    """Single bands of `step` rows, from rasters of 8-bit pixels that are each `count` bands high."""
    for top, span in zip(range(0, height, count * step), spans, strict=True):
        for first in range(0, min(count * step, height - top), step):
            table = span.table.copy()
            table[:, ADDRESS] += first * table[:, ROW_STRIDE]
            yield Rasters(table, span.memory)


def _as_stored(reader: PictureReader, facts: Array, region: Array) -> Region:
    return as_stored(region.tolist(), facts[ORIENTATION], reader.height, reader.width)


def _check(pixels: Array, size: tuple[int, int], reader: PictureReader, facts: Array) -> None:
    if pixels.shape != (*size, facts[CHANNELS]) or pixels.dtype.newbyteorder("=") != reader.dtype:
        raise BadPicture(f"the {reader.file.format} picture is damaged: its pixels are not as its header says")


def _raster_of(pixels: Array) -> Raster:
    _, width, channels = pixels.shape
    return address_of(pixels), width * channels, channels, 1


@contextmanager
def _blaming(blobs: Blobs, row: int) -> Iterator[None]:
    """Turn a BadPicture into the DataError that names the row's file."""
    try:
        yield
    except BadPicture as error:
        raise blobs.blame(row, str(error), error.advice) from error


def _copied(pixels: Array, arena: Arena) -> Raster:
    """The raster of a copy of 8-bit pixels."""
    out = arena.take(pixels.size).reshape(pixels.shape)
    out[...] = pixels
    return _raster_of(out)


def _is_upright_jpeg(facts: Array) -> Array:
    """Whether each picture is a JPEG, grey or of three colours, that is not turned."""
    return np.asarray((facts[:, BY_TURBO] == 1) & (facts[:, ORIENTATION] == 1))
