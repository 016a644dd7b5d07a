"""Compiled loops over Rice tiles: finding those under a region, decoding them, and their seek points.

A point holds what decoding needs to start at a block: the bit position and the last value. With points the CPU skips
the columns left of a crop, and on a GPU several threads share each row. Only images with a tile for each row get them.

An image's entry is stored in a pack, so a change here needs a new `VERSION` in `indexers.index.packs`. It is a *record*
of n big-endian 64-bit words for each tile, in the order of the tiles. A learnt entry has the records of one band of
rows. There is a point every `ceil(blocks of a tile / n)` blocks. Words are given from the highest bit, and a CRC is
TFRecord's masked CRC32C.

    first word   32 bits: the CRC of the tile
                 32 bits: the CRC of the record's other words
                 all XOR `width << 32 | block size << 3 | bytes a pixel`. It is 0 for a damaged tile
    then a word for each point after the tile's start, and zeros for the rest
                 32 bits: the position, in bits from the start of the tile
                 32 bits: the value before it, as int32

The first word is compared before each use, and a record that fails is ignored.
"""

from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import array_at, load_be64
from indexers.base.jit import brief, inline, routine
from indexers.codecs.bits import checksums, prefetch, store_be64
from indexers.codecs.raw_kernels import checked_region, convert, delivered_itemsize
from indexers.codecs.records import DITHER_1, DITHER_2, EXACT_ZERO, NOT_QUANTISED, RANDOM_COUNT, STREAM_BYTES
from indexers.codecs.rice_streams import LANES, POSITION, begin, expand, spare_bits
from indexers.storage.syscalls import address_in, int64

_MOST_BYTES_A_PIXEL = 8  # twice what a coder needs; without a bound, overlapping tiles could claim any memory

U = np.uint64
_MOST_BYTES = 2**28  # of a tile with seek points, since a position has 31 bits


@inline
def _tile_number(tiling: Any, image: Any, plane: int, row: int, column: int) -> Any:
    down, across = -(-image.height // tiling.tile_height), -(-image.width // tiling.tile_width)
    return (plane * down + row) * across + column


@inline
def _extent(position: int, step: int, length: int) -> Any:
    """The length of a tile along an axis, which is less than `step` at the edge."""
    return step if (position + 1) * step <= length else length - position * step


@brief
def find_rows(
    tilings: Array, images: Array, first_planes: Array, regions: Array, grids: Array, offsets: Array, sizes: Array
) -> int:
    """Count the tiles under the regions.

    `grids` gets the first and last tile along each axis, and `offsets` and `sizes` the span of their table's rows.
    """
    count = 0
    for k in range(len(tilings)):
        tiling, image = tilings[k], images[k]
        top, left, height, width = checked_region(regions, k, image.height, image.width)
        z0, z1 = first_planes[k] // tiling.tile_depth, (first_planes[k] + image.channels - 1) // tiling.tile_depth
        y0, y1 = top // tiling.tile_height, (top + height - 1) // tiling.tile_height
        x0, x1 = left // tiling.tile_width, (left + width - 1) // tiling.tile_width
        grids[k, 0], grids[k, 1], grids[k, 2], grids[k, 3], grids[k, 4], grids[k, 5] = z0, z1, y0, y1, x0, x1
        first, last = _tile_number(tiling, image, z0, y0, x0), _tile_number(tiling, image, z1, y1, x1)
        offsets[k], sizes[k] = tiling.table_offset + first * tiling.row_nbytes, (last - first + 1) * tiling.row_nbytes
        count += (z1 - z0 + 1) * (y1 - y0 + 1) * (x1 - x0 + 1)
    return count


@brief
def list_tiles(
    tilings: Array,
    images: Array,
    first_planes: Array,
    regions: Array,
    grids: Array,
    rows: Bytes,
    row_starts: Array,
    tiles: Array,
    runs: Array,
) -> tuple[int, int]:
    """Fill in `tiles`, and the (region, offset, size) rows of `runs` of tiles that touch in a file.

    Give the count of runs, and the first tile whose row is impossible or -1.
    """
    count = end = run_count = 0
    for k in range(len(tilings)):
        tiling, image = tilings[k], images[k]
        first, follows = _tile_number(tiling, image, grids[k, 0], grids[k, 2], grids[k, 4]), -1
        for z in range(grids[k, 0], grids[k, 1] + 1):
            for y in range(grids[k, 2], grids[k, 3] + 1):
                for x in range(grids[k, 4], grids[k, 5] + 1):
                    tile = tiles[count]
                    tile.region, tile.number = k, _tile_number(tiling, image, z, y, x)
                    tile.depth = _extent(z, tiling.tile_depth, tiling.planes)
                    tile.height = _extent(y, tiling.tile_height, image.height)
                    tile.width = _extent(x, tiling.tile_width, image.width)
                    tile.channel = z * tiling.tile_depth - first_planes[k]
                    tile.top, tile.left = y * tiling.tile_height - regions[k, 0], x * tiling.tile_width - regions[k, 1]
                    nbytes, start = _parse_row(
                        tiling, rows, row_starts[k] + (tile.number - first) * tiling.row_nbytes, tile
                    )
                    most = _MOST_BYTES_A_PIXEL * (tile.depth * tile.height * tile.width + 1)
                    outside = (start < 0) | (start > tiling.heap_nbytes - nbytes)
                    if (nbytes < 0) | (nbytes > most) | ((nbytes > 0) & outside):
                        return run_count, count
                    if (nbytes > 0) & (start != follows):
                        runs[0, run_count], runs[1, run_count], runs[2, run_count] = k, tiling.heap_offset + start, 0
                        run_count += 1
                    if nbytes > 0:
                        runs[2, run_count - 1] += nbytes
                        follows = start + nbytes
                    tile.start, tile.end = end, end + nbytes
                    count, end = count + 1, end + nbytes
    return run_count, -1


@inline
def _parse_row(tiling: Any, rows: Bytes, at: int, tile: Any) -> tuple[Any, Any]:
    """Fill in a tile's quantisation, and give its length and its offset in the heap."""
    tile.scale, tile.zero, tile.null = tiling.scale, tiling.zero, tiling.null
    tile.skipped = tile.bit = tile.last = 0
    tile.seed = (tile.number + tiling.seed - 1) % RANDOM_COUNT
    if tiling.scale_column >= 0:
        tile.scale = np.uint64(load_be64(rows, at + tiling.scale_column)).view(np.float64)
    if tiling.zero_column >= 0:
        tile.zero = np.uint64(load_be64(rows, at + tiling.zero_column)).view(np.float64)
    if tiling.null_column >= 0:
        tile.null = int64(load_be64(rows, at + tiling.null_column)) >> 32
    word = int64(load_be64(rows, at + tiling.data_column))
    if tiling.wide_pointers:
        return word, int64(load_be64(rows, at + tiling.data_column + 8))
    return word >> 32, word & 0xFFFFFFFF


@routine
def dequantise(
    integers: Array, first: int, count: int, tile: Any, quantisation: int, randoms: Array, out: Bytes, itemsize: int
) -> None:
    """Turn `count` of a tile's int32, from the `first` on, into floats at the start of `out`."""
    singles, doubles = (
        array_at(address_in(out), len(out) // 4, np.float32),
        array_at(address_in(out), len(out) // 8, np.float64),
    )
    scale, zero, null, seed = tile.scale, tile.zero, tile.null, tile.seed
    dithered, exact_zero = quantisation >= DITHER_1, quantisation == DITHER_2
    done, skip = 0, tile.skipped + first
    while done < count:
        start = int64(randoms[seed] * np.float32(500)) + skip
        seed = (seed + 1) % RANDOM_COUNT
        if start >= RANDOM_COUNT:
            skip = start - RANDOM_COUNT
            continue
        run = RANDOM_COUNT - start if RANDOM_COUNT - start < count - done else count - done
        for k in range(run):
            integer = integers[U(first + done + k)]
            dither = np.float64(randoms[U(start + k)]) if dithered else 0.5
            value = (np.float64(integer) - dither + 0.5) * scale + zero
            value = 0.0 if exact_zero & (integer == EXACT_ZERO) else value
            value = np.nan if integer == null else value
            if itemsize == 4:
                singles[U(done + k)] = value
            else:
                doubles[U(done + k)] = value
        done, skip = done + run, 0


@inline
def _cast(integers: Array, first: int, count: int, out: Bytes, itemsize: int) -> None:
    shorts, longs = (
        array_at(address_in(out), len(out) // 2, np.int16),
        array_at(address_in(out), len(out) // 8, np.int64),
    )
    if itemsize == 1:
        for k in range(count):
            out[k] = integers[U(first + k)]
    elif itemsize == 2:
        for k in range(count):
            shorts[k] = integers[U(first + k)]
    else:
        for k in range(count):
            longs[k] = integers[U(first + k)]


@inline
def _overlap(position: int, length: int, room: int) -> tuple[Any, Any]:
    """Which of `length` things from `position` on lie between 0 and `room`."""
    return -position if position < 0 else 0, length if position + length <= room else room - position


@inline
def _needed(tile: Any, region: Any) -> int:
    """The count of a tile's pixels up to the last one that its region needs."""
    depth = _overlap(tile.channel, tile.depth, region.channels)[1]
    height = _overlap(tile.top, tile.height, region.height)[1]
    return int(((depth - 1) * tile.height + height - 1) * tile.width + _overlap(tile.left, tile.width, region.width)[1])


@inline
def _stride(count: int) -> int:
    """The room for a lane's values: an odd count of cache lines, so that the lanes do not share a set of the cache."""
    return (count + 15 & -16) | 16


@routine
def _fill_lanes(data: Bytes, regions: Array, tiles: Array, first: int, room: int, state: Array) -> int:
    """Put tiles into lanes from the `first` on, while they are alike and `room` holds their values. Give how many."""
    model = regions[tiles[first].region]
    count, lanes = _needed(tiles[first], model), 0
    for k in range(first, min(first + (LANES if LANES * _stride(count) <= room else 1), len(tiles))):
        tile, region = tiles[k], regions[tiles[k].region]
        alike = (_needed(tile, region) == count) & (region.bytepix == model.bytepix) & (region.block == model.block)
        if (not alike) | (tile.start == tile.end):
            break
        begin(data, state, lanes, tile, region.bytepix)
        lanes += 1
    return lanes


@inline
def _place(integers: Array, tile: Any, region: Any, randoms: Array, line: Bytes, out: Bytes) -> None:
    """Convert the part of a decoded tile that lies in its region, which starts `out`."""
    integer_bytes = array_at(address_in(integers), 4 * len(integers), np.uint8)
    z0, z1 = _overlap(tile.channel, tile.depth, region.channels)
    y0, y1 = _overlap(tile.top, tile.height, region.height)
    x0, x1 = _overlap(tile.left, tile.width, region.width)
    size = delivered_itemsize(region)
    stream = region.channels * region.height * region.width * size >= STREAM_BYTES
    for z in range(z0, z1):
        for y in range(y0, y1):
            first, source, start = (z * tile.height + y) * tile.width + x0, line, 0
            if region.quantisation != NOT_QUANTISED:
                dequantise(integers, first, x1 - x0, tile, region.quantisation, randoms, line, region.itemsize)
            elif region.itemsize != 4:
                _cast(integers, first, x1 - x0, line, region.itemsize)
            else:
                source, start = integer_bytes, 4 * first
            place = ((tile.channel + z) * region.height + tile.top + y) * region.width + tile.left + x0
            convert(source, start, out, place * size, x1 - x0, region, stream)


@routine
def decode_tiles(
    data: Bytes,
    regions: Array,
    tiles: Array,
    randoms: Array,
    state: Array,
    integers: Array,
    line: Bytes,
    out: Bytes,
    starts: Array,
) -> int:
    """Write the regions to `out`, and give the first damaged tile or -1. `state`, `integers` and `line` are scratch."""
    first = 0
    while first < len(tiles):
        lanes = _fill_lanes(data, regions, tiles, first, len(integers), state)
        if lanes:
            region = regions[tiles[first].region]
            count = _needed(tiles[first], region)
            expand(data, state, lanes, region.bytepix, region.block, integers, _stride(count), count)
            for lane in range(lanes):
                tile, spare = tiles[first + lane], spare_bits(state, lane)
                if (spare < 0) | ((count == tile.depth * tile.height * tile.width) & (spare >= 8)):
                    return first + lane
                values = integers[lane * _stride(count) :]
                _place(values, tile, regions[tile.region], randoms, line, out[starts[tile.region] :])
        first += max(lanes, 1)
    return -1


@inline
def _seal(data: Bytes, tile: Any, region: Any, record: Bytes) -> Any:
    """A record's first word. It also covers what the header says of how the bytes are to be read."""
    return checksums(data[tile.start : tile.end], record) ^ U(tile.width << 32 | region.block << 3 | region.bytepix)


@inline
def _step(tile: Any, region: Any, record: Bytes) -> int:
    """The pixels from one point to the next: the fewest whole blocks for which the record has room."""
    return int64(-(-tile.width // (region.block * (len(record) // 8))) * region.block)


@routine
def walk(data: Bytes, regions: Array, tiles: Array, state: Array, integers: Array, records: Bytes) -> None:
    """Decode whole rows of one image, and note their seek points in `records`, which has a zeroed row for each."""
    first = 0
    while first < len(tiles):
        lanes = _fill_lanes(data, regions, tiles, first, len(integers), state)
        if lanes:
            region, width = regions[tiles[first].region], tiles[first].width
            step = _step(tiles[first], region, records[first])
            for done in range(0, width, step):
                count = min(step, width - done)
                expand(data, state, lanes, region.bytepix, region.block, integers, _stride(count), count)
                for lane in range(lanes if done + step < width else 0):
                    bit = state[POSITION + lane] - 8 * tiles[first + lane].start
                    last = int64(integers[lane * _stride(count) + count - 1]) & 0xFFFFFFFF
                    store_be64(records[first + lane], 8 * (done // step + 1), U(bit << 32 | last))
            for lane in range(lanes):
                tile, record, spare = tiles[first + lane], records[first + lane], spare_bits(state, lane)
                if (spare >= 0) & (spare < 8) & (tile.end - tile.start < _MOST_BYTES):
                    store_be64(record, 0, _seal(data, tile, region, record))
        first += max(lanes, 1)


@routine
def narrow(
    data: Bytes, regions: Array, tiles: Array, records: Bytes, sizes: Array, most: int, out: Array
) -> tuple[int, int]:
    """Cut each tile at its seek points into up to `most` pieces that cover its region, and write those to `out`.

    Give the count of pieces, and that of the regions that lacked sound points.
    """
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
    """Cut a tile down to the pixels between two points, and tell whether those points lie inside it."""
    end = tile.end
    if after * step < tile.width:
        tile.end, tile.width = tile.start + (int64(load_be64(record, 8 * after) >> U(32)) + 7 >> 3), after * step
    if first > 0:
        point = load_be64(record, 8 * first)
        tile.skipped, tile.bit, tile.last = first * step, point >> U(32), point & U(0xFFFFFFFF)
        tile.left, tile.width = tile.left + tile.skipped, tile.width - tile.skipped
    return bool((tile.bit < 8 * (tile.end - tile.start)) & (tile.end <= end))
