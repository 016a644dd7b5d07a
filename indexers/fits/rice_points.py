"""Finding the seek points of Rice tiles, and narrowing tiles by them. docs/seek-points.md gives a record's format."""

from typing import Any

import numpy as np

from indexers.access.syscalls import int64
from indexers.arena import Array, Bytes
from indexers.compiled import inline, routine
from indexers.fits.rice_kernels import expand
from indexers.seek.bytewise import checksums, prefetch, store_be64
from indexers.words import load_be64

U = np.uint64
_MOST_BYTES = 2**28  # a position has 31 bits


@inline
def _seal(data: Bytes, tile: Any, region: Any, record: Bytes) -> Any:
    """A record's first word. It also covers what the header says of how the bytes are to be read."""
    return checksums(data[tile.start : tile.end], record) ^ U(tile.width << 32 | region.block << 3 | region.bytepix)


@inline
def _step(tile: Any, region: Any, record: Bytes) -> int:
    """The pixels from one point to the next: the fewest whole blocks for which the record has room."""
    return int64(-(-tile.width // (region.block * (len(record) // 8))) * region.block)


@routine
def walk(data: Bytes, regions: Array, tiles: Array, integers: Array, records: Bytes) -> None:
    """Fill in a row of zeroed `records` for each tile. One that is empty or damaged gets no seal."""
    for k in range(len(tiles)):
        tile, record = tiles[k], records[k]
        region, bits = regions[tile.region], 8 * (tile.end - tile.start)
        step, spare, last = _step(tile, region, record), bits, 0
        for first in range(0, tile.width, step):
            count = step if first + step < tile.width else tile.width - first
            store_be64(record, 8 * (first // step), U(bits - spare << 32 | last & 0xFFFFFFFF))
            spare = expand(
                data, tile.start, tile.end, bits - spare, last, region.bytepix, region.block, integers, count
            )
            if spare < 0:
                break
            last = int64(integers[count - 1])
        if (spare >= 0) & (spare < 8) & (bits < 8 * _MOST_BYTES):
            store_be64(record, 0, _seal(data, tile, region, record))


@routine
def narrow(
    data: Bytes, regions: Array, tiles: Array, records: Bytes, sizes: Array, most: int, out: Array
) -> tuple[int, int]:
    """Write up to `most` pieces of each tile to `out`. Give their count, and that of regions that lacked points."""
    start, count, ordinary, last_ordinary = 0, 0, 0, -1
    for k in range(len(tiles)):
        tile = tiles[k]
        record = records[start : start + sizes[tile.region]]
        start += sizes[tile.region]
        region, whole = regions[tile.region], count
        sound = (len(record) >= 16) & (tile.depth * tile.height == 1) & (tile.start < tile.end)
        if sound:
            step = _step(tile, region, record)
            first, stop = -tile.left // step if tile.left < 0 else 0, region.width - tile.left
            stop = -(-(stop if stop < tile.width else tile.width) // step)
            every = -((first - stop) // most)
            if (first > 0) | (first + every < stop):
                prefetch(data, tile.end, 2 * tile.end - tile.start)  # the next tile, roughly
                sound = load_be64(record, 0) == _seal(data, tile, region, record)
                while sound & (first < stop):
                    after = first + every if first + every < stop else stop
                    out[count] = tile
                    sound = _cut(out[count], record, first, after, step)
                    count, first = count + 1, after
        if (not sound) | (count == whole):
            out[whole], count = tile, whole + 1
        if (not sound) & (tile.region != last_ordinary):
            ordinary, last_ordinary = ordinary + 1, tile.region
    return count, ordinary


@inline
def _cut(tile: Any, record: Bytes, first: int, after: int, step: int) -> bool:
    """Leave a tile the pixels between two points, and tell whether these lie inside it."""
    end = tile.end
    if after * step < tile.width:
        tile.end, tile.width = tile.start + (int64(load_be64(record, 8 * after) >> U(32)) + 7 >> 3), after * step
    if first > 0:
        point = load_be64(record, 8 * first)
        tile.skipped, tile.bit, tile.last = first * step, point >> U(32), point & U(0xFFFFFFFF)
        tile.left, tile.width = tile.left + tile.skipped, tile.width - tile.skipped
    return bool((tile.bit < 8 * (tile.end - tile.start)) & (tile.end <= end))
