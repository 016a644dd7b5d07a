"""The frame headers of ordinary JPEGs, in compiled code. `read_header` judges every other picture."""

from indexers.arena import Array, Bytes
from indexers.compiled import brief, inline
from indexers.images.facts import (
    BY_TURBO,
    CHANNELS,
    CUT_AT,
    DTYPE,
    FACTOR,
    FORMAT,
    HEIGHT,
    JPEG,
    ORIENTATION,
    UINT8,
    WIDTH,
)
from indexers.images.jpeg import HEIGHT_AT
from indexers.words import load_be64

_PROGRESSIVE = 0xC2
_LOOKED_AT = 10  # bytes of a frame header, up to its count of components


@inline
def _frame_at(data: Bytes, at: int, end: int) -> int:
    """-1 unless only tables, comments and application segments come before a Huffman-coded frame."""
    if end - at < _LOOKED_AT or load_be64(data, at) >> 40 != 0xFFD8FF:
        return -1
    at += 2
    while end - at >= _LOOKED_AT and data[at] == 0xFF:
        marker = data[at + 1]
        if 0xC0 <= marker <= _PROGRESSIVE:
            return at
        if marker != 0xC4 and not 0xDB <= marker <= 0xFE:
            break
        at += 2 + 256 * data[at + 2] + data[at + 3]
    return -1


@brief
def read_frames(data: Bytes, starts: Array, sizes: Array, mask: bool, facts: Array) -> int:
    """Fill in the rows of `facts` that are such pictures, and give their count."""
    count = 0
    for row in range(len(facts)):
        at = _frame_at(data, starts[row], starts[row] + sizes[row])
        if at < 0:
            continue
        height, width = 256 * data[at + 5] + data[at + 6], 256 * data[at + 7] + data[at + 8]
        components = data[at + 9]
        if data[at + 4] == 8 and height * width > 0 and (components == 1 or components == 3):
            facts[row, FORMAT], facts[row, HEIGHT], facts[row, WIDTH], facts[row, DTYPE] = JPEG, height, width, UINT8
            facts[row, CHANNELS] = 1 if mask and components == 1 else 3
            facts[row, CUT_AT] = 0 if data[at + 1] == _PROGRESSIVE else at - starts[row] + HEIGHT_AT
            facts[row, BY_TURBO] = facts[row, ORIENTATION] = facts[row, FACTOR] = 1
            count += 1
    return count
