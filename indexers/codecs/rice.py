"""Rice-compressed tiles: reading those under some regions, and decoding them on the CPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array, Bytes, address_of
from indexers.base.errors import DataError
from indexers.codecs.raw import aligned
from indexers.codecs.records import CONVERSION, PADDING, RANDOM_COUNT, RICE_REGION, TILE
from indexers.contract import Entries, Rasters, Stored
from indexers.storage.files import FileSet

_MOST_PIXELS_A_LANE = 2**18  # larger tiles are decoded one by one, to bound the memory


@functools.cache
def dither_table() -> Array:
    """The standard's random numbers R, as float32.

    A tile starts at `R[int(500 * R[seed])]` and steps once a pixel. At the table's end it starts again in the same
    way with the next seed, which wraps around.
    """
    states = [1]
    for _ in range(RANDOM_COUNT):
        states.append(states[-1] * 16807 % (2**31 - 1))
    return np.array([state / (2**31 - 1) for state in states[1:]], np.float32)


@dataclass
class RicePixels(Stored):
    """The tiles under some regions, in one piece of an arena. `dtype` is what they all convert to.

    A tile is damaged if it has an unknown block code, if its pixels run past `end`, or if all of it was decoded
    and whole bytes are left. Decoding may stop at the last pixel that the region needs. In what `Pixels.read`
    gives, no tile is empty.
    """

    codec = "rice"

    picks: Array
    data: Bytes
    regions: Array  # of RICE_REGION
    tiles: Array  # of TILE, in the order of their regions
    dtype: np.dtype[Any]
    bytes_read: int
    blame: Callable[[int, int, str], DataError]  # (region, tile's number, cause)
    seek_points: Entries | None = None  # the records of `tiles` end to end, and by region one record's size

    @property
    def nbytes(self) -> int:
        return self.bytes_read

    def narrowed(self, most: int = 1) -> "RicePixels":
        """The same regions, with each tile that has seek points cut to what is needed, in up to `most` pieces."""
        if (points := self.seek_points) is None:
            return self
        pieces, ordinary = self.tiles, len(self.regions)
        if len(points.data):
            from indexers.codecs.rice_kernels import narrow

            pieces = np.empty(min(most * len(self.tiles), len(self.tiles) + len(points.data) // 8), TILE)
            count, ordinary = narrow(self.data, self.regions, self.tiles, points.data, points.sizes, most, pieces)
            pieces = pieces[:count]
        points.tally.add(len(self.regions) - ordinary, ordinary)
        return replace(self, tiles=pieces, seek_points=None)

    def damaged(self, k: int) -> DataError:
        """The error that says that `tiles[k]` is damaged."""
        tile = self.tiles[k]
        count, nbytes = tile["depth"] * tile["height"] * tile["width"], tile["end"] - tile["start"]
        cause = f"the tile is damaged: its {nbytes:,} bytes are not the Rice code of {count:,} pixels"
        return self.blame(int(tile["region"]), int(tile["number"]), cause)

    def decode(self, arena: Arena) -> Rasters:
        height, width = self.regions["height"], self.regions["width"]
        spans = aligned(height * width * self.regions["channels"] * self.dtype.itemsize)
        out, starts = arena.take(int(spans.sum())), spans.cumsum() - spans
        self.decode_into(out, starts, arena)
        return Rasters(np.column_stack((address_of(out) + starts, width, np.ones_like(width), height * width)), out)

    def decode_into(self, out: Bytes, starts: Array, arena: Arena) -> None:
        """Write each region to `out[starts[k]:]`, but for its empty tiles."""
        from indexers.codecs.rice_kernels import decode_tiles

        tiles = (narrowed := self.narrowed()).tiles
        state, integers = scratch_for(int((tiles["depth"] * tiles["height"] * tiles["width"]).max(initial=0)), arena)
        line = arena.take(8 * int(tiles["width"].max(initial=0)))
        failed = decode_tiles(self.data, self.regions, tiles, dither_table(), state, integers, line, out, starts)
        if failed >= 0:
            raise narrowed.damaged(failed)


def scratch_for(pixels: int, arena: Arena) -> tuple[Array, Array]:
    """The memory that decoding tiles of up to so many pixels needs: the lanes' state, and room for their values."""
    from indexers.codecs.rice_streams import LANES

    lanes = LANES if pixels <= _MOST_PIXELS_A_LANE else 1
    return np.zeros(3 * LANES, np.int64), arena.take(4 * lanes * (pixels + 32)).view(np.int32)


def expand_tile(code: Bytes, count: int, bytepix: int, block: int) -> Array:
    """The `count` int32 that one tile's bytes stand for. A ValueError says if they do not."""
    from indexers.codecs.rice_streams import LANES, expand_whole

    tile, state, out = np.zeros(1, TILE)[0], np.zeros(3 * LANES, np.int64), np.empty(count, np.int32)
    tile["end"] = len(code)
    if not 0 <= expand_whole(np.pad(code, (0, PADDING)), state, tile, bytepix, block, out) < 8:
        raise ValueError(f"its {len(code):,} bytes are not the Rice code of {count:,} pixels")
    return out


def read_tiles(
    files: FileSet,
    numbers: Array,
    tilings: Array,
    images: Array,
    first_planes: Array,
    regions: Array,
    arena: Arena,
    blame: Callable[[int, int, str], DataError],
) -> tuple[Bytes, Array, Array, int]:
    """Read the tiles under some regions. Give the data, regions and tiles for a RicePixels, and the bytes read."""
    from indexers.codecs.rice_kernels import find_rows, list_tiles

    row_offsets, row_sizes = np.empty((2, len(numbers)), np.int64)
    grids = np.empty((len(numbers), 6), np.int64)
    tiles = np.empty(find_rows(tilings, images, first_planes, regions, grids, row_offsets, row_sizes), TILE)
    rows, row_starts = np.empty(row_sizes.sum() + PADDING, np.uint8), row_sizes.cumsum() - row_sizes
    files.read_ranges(numbers, row_offsets, row_sizes, rows, row_starts)

    runs = np.empty((3, len(tiles)), np.int64)
    run_count, failed = list_tiles(tilings, images, first_planes, regions, grids, rows, row_starts, tiles, runs)
    if failed >= 0:
        cause = "the tile is damaged: the table gives it an impossible length or place"
        raise blame(int(tiles["region"][failed]), int(tiles["number"][failed]), cause)
    nbytes = int(tiles["end"][-1])
    data = arena.take(nbytes + PADDING)
    owners, offsets, sizes = runs[:, :run_count]
    files.read_ranges(numbers[owners], offsets, sizes, data, sizes.cumsum() - sizes)

    table = np.empty(len(numbers), RICE_REGION)
    words, image_words = (a.view(np.int64).reshape(len(a), -1) for a in (table, images))
    words[:, :2], words[:, -len(CONVERSION) :] = regions[:, 2:], image_words[:, -len(CONVERSION) :]
    table["channels"] = images["channels"]
    for name in ("bytepix", "block", "quantisation"):
        table[name] = tilings[name]
    return data, table, tiles, nbytes + len(rows) - PADDING
