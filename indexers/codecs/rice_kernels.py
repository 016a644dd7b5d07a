"""The compiled side of `indexers.codecs.rice`: choosing tiles, decoding them, and their seek points."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import array_at, element_pointer, load_be64
from indexers.base.jit import brief, inline, intrinsic, routine
from indexers.codecs.bits import checksums, prefetch, store_be64
from indexers.codecs.raw_kernels import checked_region, convert, delivered_itemsize
from indexers.codecs.records import DITHER_1, DITHER_2, EXACT_ZERO, NOT_QUANTISED, PADDING, RANDOM_COUNT, STREAM_BYTES
from indexers.storage.syscalls import address_in, int64

_MOST_BYTES_A_PIXEL = 8  # twice what a coder needs; without a bound, overlapping tiles could claim any memory

U = np.uint64
_SURE_BITS = 57  # of a word that is loaded from any bit position
_LANES = 8

_MOST_BYTES = 2**28  # a position has 31 bits

# Which tiles lie under a region, and where their bytes are.


@inline
def _tile_number(tiling: Any, image: Any, plane: int, row: int, column: int) -> Any:
    down, across = -(-image.height // tiling.tile_height), -(-image.width // tiling.tile_width)
    return (plane * down + row) * across + column


@inline
def _extent(position: int, step: int, length: int) -> Any:
    """Tiles at an edge are smaller."""
    return step if (position + 1) * step <= length else length - position * step


@brief
def find_rows(
    tilings: Array, images: Array, first_planes: Array, regions: Array, grids: Array, offsets: Array, sizes: Array
) -> int:
    """Give the count of tiles. `grids` gets the first and last tile along each axis, the others their table's rows."""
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


# Decoding Rice tiles on the CPU.


@inline
def _bits_at(data: Bytes, position: int) -> Any:
    return load_be64(data, position >> 3) << U(position & 7)


@intrinsic
def _add_up_lanes(_typing: Any, out: Any, _index: Any, _last: Any) -> Any:
    """`_add_up` for the int32 vector at `out[index]`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), _LANES)
        first = element_pointer(context, builder, signature.args[0], args[0], args[1], _LANES)
        pointer, zeros, ones = builder.bitcast(first, vector.as_pointer()), vector(None), vector([1] * _LANES)
        codes = builder.load(pointer, align=4)
        sums = builder.xor(builder.lshr(codes, ones), builder.sub(zeros, builder.and_(codes, ones)))
        for step in (1, 2, 4):
            earlier = [lane // step * step - 1 if lane & step else _LANES for lane in range(_LANES)]
            sums = builder.add(sums, builder.shuffle_vector(sums, zeros, vector(earlier)))
        last = builder.shuffle_vector(builder.insert_element(zeros, args[2], ir.IntType(32)(0)), zeros, zeros)
        builder.store(builder.add(sums, last), pointer, align=4)
        return builder.add(args[2], builder.extract_element(sums, ir.IntType(32)(_LANES - 1)))

    return types.int32(out, types.int64, types.int32), build


@inline
def _add_up(out: Array, count: int, last: Any) -> None:
    """Turn differences into values. Even ones go up, and odd ones down."""
    for index in range(0, count - _LANES + 1, _LANES):
        last = _add_up_lanes(out, index, last)
    for index in range(count - count % _LANES, count):
        code = int64(out[U(index)]) & 0xFFFFFFFF
        out[U(index)] = last = np.int32(last + (code >> 1 ^ -(code & 1)))


@inline
def _take_groups(
    data: Bytes, position: int, limit: int, split: Any, out: Array, index: int, stop: int, count: int
) -> tuple[int, int]:
    """Take `count` differences at a time from one word, without a branch, for as long as they fit into it."""
    word = _bits_at(data, position)
    while (index + count <= stop) & (position + _SURE_BITS <= limit):
        ahead, used = _bits_at(data, position + _SURE_BITS), count * (split + 1)  # loaded before it is waited for
        for k in range(count):
            zeros = int64(leading_zeros(word))
            word <<= U(zeros & 63)
            out[U(index + k)] = int64(word >> U(63 - split)) + (zeros - 1 << split)
            word <<= U(split + 1)
            used += zeros
        if used > _SURE_BITS:
            break
        word, position, index = word | ahead >> U(_SURE_BITS - used), position + used, index + count
    return position, index


@routine
def expand(
    data: Bytes, start: int, end: int, bit: int, last: int, bytepix: int, block: int, out: Array, count: int
) -> int:
    """Decode `count` pixels of `data[start:end]` as int32. Give the bits that are left, or -1 if the code is unsound.

    It begins with the tile if `bit` is 0, and otherwise with the block at that bit, which follows the value `last`.
    """
    if (start < 0) | (end - start < bytepix) | (end > len(data) - PADDING) | (count > len(out)) | (block < 1):
        return -1
    width = 8 * bytepix
    code_bits, verbatim = (3, 6) if bytepix == 1 else (4, 14) if bytepix == 2 else (5, 25)
    position, limit = 8 * start + (bit if bit else width), 8 * end
    last = last if bit else int64(_bits_at(data, 8 * start) >> U(64 - width))
    index = int64(0)
    while index < count:
        stop = index + block if block < count - index else count
        split = int64(_bits_at(data, position) >> U(64 - code_bits)) - 1  # how many low bits are stored plainly
        position += code_bits
        if (split > verbatim) | (position > limit):
            return -1
        if split < 0:
            for k in range(index, stop):
                out[U(k)] = 0
            index = stop
        while index < stop:
            if split == verbatim:
                out[U(index)], position = _bits_at(data, position) >> U(64 - width), position + width
            else:
                if split <= 10:
                    position, index = _take_groups(data, position, limit, split, out, index, stop, int64(4))
                else:
                    position, index = _take_groups(data, position, limit, split, out, index, stop, int64(2))
                if index == stop:
                    break
                word, zeros = _bits_at(data, position), 0
                while word >> U(32) == 0:
                    zeros, position = zeros + 32, position + 32
                    if position > limit:
                        return -1
                    word = _bits_at(data, position)
                more = int64(leading_zeros(word))
                out[U(index)] = (zeros + more - 1 << split) + int64(word << U(more) >> U(63 - split))
                position += more + split + 1
            index += 1
            if position > limit:
                return -1
    _add_up(out, count, np.int32(last))
    if bytepix < 4:  # sums wrap around at the pixel's width
        sign, mask = (0, 0xFF) if bytepix == 1 else (0x8000, 0xFFFF)
        for k in range(count):
            out[k] = ((out[k] + sign) & mask) - sign
    return limit - position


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


@routine
def decode_tiles(
    data: Bytes, regions: Array, tiles: Array, randoms: Array, integers: Array, line: Bytes, out: Bytes, starts: Array
) -> int:
    """Write the regions to `out`, and give the first damaged tile or -1. `integers` and `line` are scratch."""
    integer_bytes = array_at(address_in(integers), 4 * len(integers), np.uint8)
    for k in range(len(tiles)):
        tile = tiles[k]
        if tile.start == tile.end:
            continue
        region = regions[tile.region]
        z0, z1 = _overlap(tile.channel, tile.depth, region.channels)
        y0, y1 = _overlap(tile.top, tile.height, region.height)
        x0, x1 = _overlap(tile.left, tile.width, region.width)
        needed = ((z1 - 1) * tile.height + y1 - 1) * tile.width + x1
        whole = needed == tile.depth * tile.height * tile.width
        spare = expand(data, tile.start, tile.end, tile.bit, tile.last, region.bytepix, region.block, integers, needed)
        if (spare < 0) | (whole & (spare >= 8)):
            return k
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
                convert(source, start, out, starts[tile.region] + place * size, x1 - x0, region, stream)
    return -1


# Finding the seek points of Rice tiles, and narrowing tiles by them. docs/seek-points.md gives a record's format.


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
