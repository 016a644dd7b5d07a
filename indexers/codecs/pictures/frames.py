"""The frame headers of ordinary JPEGs, in compiled code. `read_header` judges every other picture."""

from indexers.base.arena import Array, Bytes
from indexers.base.jit import brief
from indexers.codecs.jpeg.header import be16, find_frame
from indexers.codecs.jpeg.markers import HEIGHT_AT, PROGRESSIVE
from indexers.codecs.pictures.headers import (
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


@brief
def read_frames(data: Bytes, starts: Array, sizes: Array, mask: bool, facts: Array) -> int:
    """Fill in the rows of `facts` that are such pictures, and give their count."""
    count = 0
    for row in range(len(facts)):
        frame = find_frame(data[starts[row] : starts[row] + max(sizes[row], 0)])
        if not frame:
            continue
        at = starts[row] + frame
        height, width, components = be16(data, at + 5), be16(data, at + 7), data[at + 9]
        if data[at + 4] == 8 and height * width > 0 and (components == 1 or components == 3):
            facts[row, FORMAT], facts[row, HEIGHT], facts[row, WIDTH], facts[row, DTYPE] = JPEG, height, width, UINT8
            facts[row, CHANNELS] = 1 if mask and components == 1 else 3
            facts[row, CUT_AT] = 0 if data[at + 1] == PROGRESSIVE else frame + HEIGHT_AT
            facts[row, BY_TURBO] = facts[row, ORIENTATION] = facts[row, FACTOR] = 1
            count += 1
    return count
