"""Regions and bands of the pictures that have a `Reader`, as views in an arena."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from indexers.arena import Arena, Array, Bytes, address_of
from indexers.columns import Blobs
from indexers.images.errors import BadPicture
from indexers.images.facts import CHANNELS, ORIENTATION
from indexers.images.orientation import FIRST_SWAPPED, as_stored, turn
from indexers.images.readers import Reader, Region
from indexers.images.samples import copy_pixels
from indexers.pixels import Stored, Views

View = tuple[int, int, int, int]  # a row of `Views.table`

_TURNED_AT_ONCE = 2**27  # bytes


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
    files = [blobs.unread[row] for row in rows.tolist()]

    def fetch_one(k: int) -> Bytes:
        reader = files[k].open()
        return files[k].gather(reader.ranges(_as_stored(reader, facts[k], regions[k])))

    return FetchedPixels(picks, blobs, rows, regions, facts, mask, files[0].files.map(fetch_one, range(len(rows))))


def decode(reader: Reader, facts: Array, region: Array, mask: bool, arena: Arena, data: Bytes | None = None) -> View:
    """A region of the picture after its EXIF orientation is applied. `data` is what was fetched for it."""
    stored = _as_stored(reader, facts, region)
    pixels = reader.read(stored, mask) if data is None else reader.decode(stored, data, mask)
    _check(pixels, stored[2:], reader, facts)
    pixels = turn(pixels, facts[ORIENTATION])
    out = arena.take(pixels.nbytes).view(reader.dtype).reshape(pixels.shape)
    copy_pixels(pixels, out)
    return _view_of(out)


def bands(reader: Reader, blobs: Blobs, row: int, facts: Array, mask: bool, step: int) -> Iterator[Views]:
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


def _turned_blocks(reader: Reader, facts: Array, mask: bool, band: Array) -> Iterator[Array]:
    """Each is a region of its own, and may take a pass over the picture, so there are few."""
    width = band.shape[1]
    height = reader.height * reader.width // width
    rows = max(_TURNED_AT_ONCE // band[0].nbytes, 1) if reader.block_rows else height
    for top in range(0, height, rows):
        region = np.array([top, 0, min(rows, height - top), width])
        yield turn(reader.read(_as_stored(reader, facts, region), mask), facts[ORIENTATION])


def _as_stored(reader: Reader, facts: Array, region: Array) -> Region:
    top, left, height, width = as_stored(region.tolist(), facts[ORIENTATION], reader.height, reader.width)
    return top, left, height, width


def _check(pixels: Array, size: tuple[int, int], reader: Reader, facts: Array) -> None:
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
