"""Finding a JPEG's seek points, and the entry that holds them. docs/seek-points.md gives its format."""

import numpy as np

from indexers.access.syscalls import int64
from indexers.arena import Array, Bytes
from indexers.compiled import inline, routine
from indexers.images.huffman import LOST, past_marker, read_block
from indexers.images.layout import (
    AC_SLOT,
    BLOCKS,
    COLUMNS,
    COMPONENT,
    DATA_AT,
    DC_SLOT,
    EOI,
    INTERVAL,
    PREDICTOR,
    ROWS,
    RST0,
    read_layout,
)
from indexers.seek.bytewise import checksums, store_be64
from indexers.words import load_be64

U = np.uint64
_SHAPE_AT, _POINTS_AT = 8, 16
_DC_BITS, _DC_BIAS = 11, 1024
_MOST_BYTES = 2**28  # a position has 31 bits


@inline
def points_in_row(layout: Array, stride: int) -> int:
    return int64(-(-layout[COLUMNS] // stride))


@inline
def stride_of(data: Bytes, entry: Bytes, layout: Array) -> int:
    """The MCUs from one point to the next, or 0 if the entry is not this picture's."""
    if len(entry) < _POINTS_AT or load_be64(entry, 0) != checksums(data, entry):
        return 0
    shape = int64(load_be64(entry, _SHAPE_AT))
    stride = shape & 0xFFFFFFFF
    if (shape >> 32 != len(data)) | (stride == 0):
        return 0
    return stride if len(entry) == _POINTS_AT + 8 * (layout[ROWS] * points_in_row(layout, stride) + 1) else 0


@inline
def load_point(entry: Bytes, number: int, layout: Array, predictors_at: int) -> int:
    """Give a point's position, and put its DC values into the layout."""
    point = load_be64(entry, _POINTS_AT + 8 * number)
    for component in range(3):
        layout[predictors_at + component] = (int64(point) >> _DC_BITS * component & 2 * _DC_BIAS - 1) - _DC_BIAS
    return int64(point >> U(3 * _DC_BITS))


@inline
def _store_point(entry: Bytes, at: int, position: int, layout: Array) -> int:
    point = position << 3 * _DC_BITS
    for component in range(3):
        point |= layout[PREDICTOR + component] + _DC_BIAS << _DC_BITS * component
    store_be64(entry, at, U(point))
    return at + 8


@inline
def start_mcu(data: Bytes, position: int, layout: Array, number: int) -> int:
    """Take the restart marker before an MCU, if one is due. A seek point lies before this."""
    interval = layout[INTERVAL]
    if interval == 0 or number == 0 or number % interval:
        return position
    layout[PREDICTOR] = layout[PREDICTOR + 1] = layout[PREDICTOR + 2] = 0
    return past_marker(data, position, RST0 + (number // interval - 1 & 7))


@inline
def next_block(data: Bytes, position: int, layout: Array, tables: Array, block: int) -> tuple[int, int]:
    """Update the block's predictor, and give where its AC codes start and end."""
    difference, start, end = read_block(data, position, tables, layout[U(DC_SLOT + block)], layout[U(AC_SLOT + block)])
    place = U(PREDICTOR + layout[U(COMPONENT + block)])
    layout[place] += difference
    return start, end if U(layout[place] + _DC_BIAS) < U(2 * _DC_BIAS) else LOST


@routine
def walk(data: Bytes, entry: Bytes, layout: Array, tables: Array) -> int:
    """Write as many points as `entry` has room for, and give its size: 0 unless the picture is sound to its end."""
    if len(data) >= _MOST_BYTES or not read_layout(data, layout, tables):
        return 0
    most_in_row = ((len(entry) - _POINTS_AT) // 8 - 1) // layout[ROWS]
    if most_in_row < 1:
        return 0
    stride, position, at = -(-layout[COLUMNS] // most_in_row), 8 * layout[DATA_AT], _POINTS_AT
    for row in range(layout[ROWS]):
        due = 0
        for column in range(layout[COLUMNS]):
            if column == due:
                at, due = _store_point(entry, at, position, layout), due + stride
            position = start_mcu(data, position, layout, row * layout[COLUMNS] + column)
            for block in range(layout[BLOCKS]):
                position = next_block(data, position, layout, tables, block)[1]
            if position >= LOST:
                return 0
    if past_marker(data, position, EOI) >= LOST:
        return 0
    at = _store_point(entry, at, position, layout)
    store_be64(entry, _SHAPE_AT, U(len(data) << 32 | stride))
    store_be64(entry, 0, checksums(data, entry[:at]))
    return at
