"""Reading and writing a JPEG's entry of seek points, in compiled code.

A point holds what decoding needs to start at an MCU: the bit position and the DC predictors. Each row of MCUs has a
point at every `stride`-th MCU, and one more point marks the end of the scan. One point for each row gives most of the
gain on the CPU. On a GPU a thread decodes each run between two points, so denser points give it more threads.

An entry is stored in a pack, so a change here needs a new `VERSION` in `indexers.index.packs`. It is made of big-endian
64-bit words, given here from the highest bit. A CRC is TFRecord's masked CRC32C.

    first word   32 bits: the CRC of the whole picture file
                 32 bits: the CRC of the entry's other words
    second word  32 bits: the bytes of the picture file
                 32 bits: the stride
    then a word for each point, row by row, and one for the end of the scan
                 31 bits: the position, in bits from the start of the file. Stuffed zeros count, and a position
                          lies before any restart marker
                 3 x 11 bits: the DC predictors of the third, second and first component, each plus 1024

Both CRCs are compared before each use, and an entry that fails is ignored. So stale or damaged points change no pixel.
Forged ones could, but they cause no access out of bounds.
"""

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import load_be64
from indexers.base.jit import inline
from indexers.codecs.bits import checksums, store_be64
from indexers.codecs.jpeg.header import Record
from indexers.storage.syscalls import int64

_SHAPE_AT, _POINTS_AT = 8, 16
_DC_BITS, _DC_BIAS = 11, 1024
_MOST_BYTES = 2**28  # of a picture, since a position has 31 bits


@inline
def point_number(header: Record, stride: int, row: int, column: int) -> int:
    """The number of the last point at or before an MCU."""
    return int(row * -(-header.columns // stride) + column // stride)


@inline
def entry_size(header: Record, stride: int) -> int:
    return _POINTS_AT + 8 * (point_number(header, stride, header.rows, 0) + 1)


@inline
def stride_of(data: Bytes, entry: Bytes, header: Record) -> int:
    """An entry's stride, or 0 if the entry is not this picture's."""
    if len(entry) < _POINTS_AT:
        return 0
    shape = int64(load_be64(entry, _SHAPE_AT))
    stride = int(shape & 0xFFFFFFFF)
    if (shape >> 32 != len(data)) | (stride == 0) or len(entry) != entry_size(header, stride):
        return 0
    return stride if load_be64(entry, 0) == checksums(data, entry) else 0


@inline
def stride_for(nbytes: int, room: int, header: Record) -> int:
    """The smallest stride whose entry fits into `room` bytes, or 0 if there is none."""
    in_row = ((room - _POINTS_AT) // 8 - 1) // header.rows
    return int(-(-header.columns // in_row)) if (in_row > 0) & (nbytes < _MOST_BYTES) else 0


@inline
def load_point(entry: Bytes, number: int, predictors: Array) -> int:
    """Give a point's position, and set the three DC predictors."""
    point = load_be64(entry, _POINTS_AT + 8 * number)
    for c in range(3):
        predictors[c] = (int64(point) >> _DC_BITS * c & 2 * _DC_BIAS - 1) - _DC_BIAS
    return int64(point >> np.uint64(3 * _DC_BITS))


@inline
def load_position(entry: Bytes, number: int) -> int:
    return int64(load_be64(entry, _POINTS_AT + 8 * number) >> np.uint64(3 * _DC_BITS))


@inline
def store_point(entry: Bytes, number: int, position: int, predictors: Array) -> bool:
    """Write a point. False if a predictor is too large for a point, as no sound picture's is."""
    point, fits = position << 3 * _DC_BITS, True
    for c in range(3):
        point |= predictors[c] + _DC_BIAS << _DC_BITS * c
        fits &= predictors[c] + _DC_BIAS >> _DC_BITS == 0
    store_be64(entry, _POINTS_AT + 8 * number, np.uint64(point))
    return fits


@inline
def seal(data: Bytes, entry: Bytes, stride: int) -> None:
    """Tie an entry whose points are all stored to its picture."""
    store_be64(entry, _SHAPE_AT, np.uint64(len(data) << 32 | stride))
    store_be64(entry, 0, checksums(data, entry))
