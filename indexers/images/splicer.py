"""Joining the runs of MCUs under a region into a small JPEG with the same coefficients.

Each run's first DC differences are coded anew, and its other bits are copied. The result has no restart markers, since
libjpeg-turbo's fast Huffman decoder is only for pictures without them.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from indexers.access.syscalls import int64
from indexers.arena import Array, Bytes
from indexers.compiled import inline, routine
from indexers.images.huffman import AC, CATEGORIES, DC_CODE, MISSING, SLOT_WORDS, SLOTS, ff_bytes
from indexers.images.layout import (
    APP0,
    APP14,
    BLOCKS,
    COLUMNS,
    COMPONENT,
    DATA_AT,
    DC_SLOT,
    DHT,
    DQT,
    EOI,
    FRAME_AT,
    HEIGHT,
    INTERVAL,
    MCU_HEIGHT,
    MCU_WIDTH,
    PREDICTOR,
    SCAN_AT,
    SLOTS_USED,
    TABLE_AT,
    WIDTH,
    WRITTEN,
    be16,
    read_layout,
)
from indexers.images.walker import load_point, next_block, points_in_row, start_mcu, stride_of
from indexers.seek.bytewise import append, store_be64
from indexers.words import load_be64

U = np.uint64
SPARE_BYTES = 256  # a picture needs room for twice its size and this

# The rows of the table of pictures that were made. NEW_FRAME_AT is 0 for one that was copied as it is.
START, SIZE, NEW_HEIGHT, NEW_WIDTH, NEW_FRAME_AT = range(5)

_NARROWEST = 32  # of a narrower picture libjpeg may upsample the chroma in another way
_LOWEST = 8  # so that each reduced size differs from the next


@inline
def _put16(out: Bytes, at: int, value: int) -> int:
    out[at], out[at + 1] = value >> 8, value & 0xFF
    return at + 2


@inline
def _write_table(data: Bytes, layout: Array, tables: Array, slot: int, out: Bytes, at: int) -> int:
    source, count = layout[TABLE_AT + slot], 0
    for length in range(16):
        count += int64(data[source + length])
    out[at] = slot // AC << 4 | slot % AC
    end = append(out, at + 1, data, source, 16 + count)
    for category in range(CATEGORIES):
        if tables[slot * SLOT_WORDS + MISSING] >> category & 1:
            out[at + 16] += 1
            out[end], end = category, end + 1
    return end


@inline
def _write_header(data: Bytes, layout: Array, tables: Array, out: Bytes) -> int:
    """Of the application segments, only those that say what the colours are stay. FRAME_AT moves with the frame."""
    source, at, frame = 2, _put16(out, 0, 0xFFD8), 0
    while source < layout[DATA_AT]:
        marker, nbytes = data[source + 1], 2 + be16(data, source + 2)
        if source == layout[SCAN_AT]:
            first, at = _put16(out, at, 0xFF00 | DHT), at + 4
            for slot in range(SLOTS):
                if layout[SLOTS_USED] >> slot & 1:
                    at = _write_table(data, layout, tables, slot, out, at)
            _put16(out, first, at - first)
        if source == layout[FRAME_AT]:
            frame = at
        needed = (source == layout[FRAME_AT]) | (source == layout[SCAN_AT])
        if needed | (marker == DQT) | (marker == APP0) | (marker == APP14):
            at = append(out, at, data, source, nbytes)
        source += nbytes
    _put16(out, _put16(out, frame + 5, layout[HEIGHT]), layout[WIDTH])
    layout[FRAME_AT] = frame
    return at


# What is being written is (at, held, count): the last `count` bits of `held`, fewer than 8, belong at `out[at]`.


@inline
def _put(out: Bytes, at: int, held: int, count: int, value: int, bits: int) -> tuple[int, int, int]:
    held, count = held << bits | value & (1 << bits) - 1, count + bits
    while count >= 8:
        count -= 8
        byte = held >> count & 0xFF
        out[U(at)], out[U(at + 1)] = byte, 0
        at += 1 + (byte == 0xFF)
    return at, held, count


@inline
def _copy(data: Bytes, position: int, end: int, out: Bytes, at: int, held: int, count: int) -> tuple[int, int, int]:
    """Whole words are shifted across until one has a 0xFF, before or after the shift."""
    while position < end:
        source = position >> 3
        while (position & 7 == 0) & (source + 8 <= end >> 3):
            word = load_be64(data, source)
            shifted = U(held) << U(1) << U(63 - count) | word >> U(count)
            store_be64(out, at, shifted)
            stuffed = ff_bytes(word) | ff_bytes(shifted)
            if stuffed:
                plain = int64(leading_zeros(stuffed)) >> 3
                held = int64(word >> U(64 - 8 * plain & 63)) if plain else held
                source, at = source + plain, at + plain
                break
            held, source, at = int64(word), source + 8, at + 8
        position = source << 3 | position & 7
        if position == end:
            break
        byte, stop = int64(data[U(source)]), 8 if source < end >> 3 else end & 7
        at, held, count = _put(out, at, held, count, byte >> 8 - stop, stop - (position & 7))
        position = source + 1 + (byte == 0xFF) << 3
    return at, held, count


@inline
def _span(start: int, length: int, size: int, mcu: int, step: int, least: int) -> tuple[Any, Any]:
    """The first and the last but one of the steps under some pixels. Subsampled chroma takes from the next pixel."""
    margin = mcu > 8
    first, last = start - margin, start + length + margin
    first = first if first < size - least else size - least
    first = first // step if first > 0 else 0
    last = last if last > first * step + least else first * step + least
    return first, -(-(last if last < size else size) // step)


@inline
def _splice(data: Bytes, entry: Bytes, layout: Array, tables: Array, region: Array, out: Bytes) -> int:
    """The new picture's bytes, with its size in `layout`: 0 if it cannot be cut, and -1 if all of it is needed."""
    stride = stride_of(data, entry, layout) if len(entry) and read_layout(data, layout, tables) else 0
    inside = (region[0] >= 0) & (region[1] >= 0) & (region[2] > 0) & (region[3] > 0)
    inside &= (region[2] <= layout[HEIGHT] - region[0]) & (region[3] <= layout[WIDTH] - region[1])
    if (stride == 0) | (not inside):
        return 0
    step_y, step_x, interval = layout[MCU_HEIGHT], layout[MCU_WIDTH] * stride, layout[INTERVAL]
    top, bottom = _span(region[0], region[2], layout[HEIGHT], step_y, step_y, _LOWEST)
    left, right = _span(region[1], region[3], layout[WIDTH], layout[MCU_WIDTH], step_x, _NARROWEST)
    height = (bottom * step_y if bottom * step_y < layout[HEIGHT] else layout[HEIGHT]) - top * step_y
    width = (right * step_x if right * step_x < layout[WIDTH] else layout[WIDTH]) - left * step_x
    if (height == layout[HEIGHT]) & (width == layout[WIDTH]):
        return -1
    layout[HEIGHT], layout[WIDTH] = height, width
    at, held, count = _write_header(data, layout, tables, out), 0, 0

    in_row, run = points_in_row(layout, stride), -(-width // layout[MCU_WIDTH])
    for row in range(top, bottom):
        first = row * layout[COLUMNS] + left * stride
        position = load_point(entry, row * in_row + left, layout, PREDICTOR)
        # A restart marker inside the run leaves no choice but to go through it block by block.
        unbroken = interval == 0 or first // interval == (first + run - 1) // interval
        for mcu in range(first, first + (1 if unbroken else run)):
            position = start_mcu(data, position, layout, mcu)
            for block in range(layout[BLOCKS]):
                start, position = next_block(data, position, layout, tables, block)
                component = layout[COMPONENT + block]
                difference = layout[PREDICTOR + component] - layout[WRITTEN + component]
                layout[WRITTEN + component] += difference
                end = position
                if unbroken & (block == layout[BLOCKS] - 1):
                    end = load_point(entry, row * in_row + right, layout, WRITTEN)
                if (position > end) | (end > 8 * len(data)) | (at + (end - start) // 4 + 32 > len(out)):
                    return 0
                size = 64 - int64(leading_zeros(U(-difference if difference < 0 else difference)))
                code = int64(tables[layout[DC_SLOT + block] * SLOT_WORDS + DC_CODE + size])
                value = code >> 8 << size | difference - (difference < 0) & (1 << size) - 1
                at, held, count = _put(out, at, held, count, value, (code & 0xFF) + size)
                at, held, count = _copy(data, start, end, out, at, held, count)
    at = _put(out, at, held, count, 0xFF, -count & 7)[0]
    region[0] -= top * step_y
    region[1] -= left * step_x
    return _put16(out, at, 0xFF00 | EOI)


@routine
def splice_all(
    data: Bytes,
    starts: Array,
    sizes: Array,
    entries: Bytes,
    entry_starts: Array,
    entry_sizes: Array,
    rows: Array,
    regions: Array,
    out: Bytes,
    made: Array,
    layout: Array,
    tables: Array,
) -> int:
    """Write a picture to `out` for each region, which is moved to fit it. Give the count of sound entries."""
    at = helped = 0
    for k in range(len(rows)):
        row = rows[k]
        source = data[starts[row] : starts[row] + sizes[row]]
        entry = entries[entry_starts[row] : entry_starts[row] + entry_sizes[row]]
        room = out[at : at + 2 * len(source) + SPARE_BYTES]
        nbytes = _splice(source, entry, layout, tables, regions[k], room)
        helped += nbytes != 0
        made[NEW_HEIGHT, k], made[NEW_WIDTH, k], made[NEW_FRAME_AT, k] = layout[HEIGHT], layout[WIDTH], layout[FRAME_AT]
        if nbytes <= 0:
            nbytes, made[NEW_FRAME_AT, k] = append(room, 0, source, 0, len(source)), 0
        made[START, k], made[SIZE, k] = at, nbytes
        at += nbytes
    return helped
