"""What the walker and the splicer need of a JPEG's header, in compiled code.

It accepts less than libjpeg does: one Huffman scan of a grey or three-colour picture, with nothing odd before it.
"""

import numpy as np

from indexers.access.syscalls import int64
from indexers.arena import Array, Bytes
from indexers.compiled import inline, routine
from indexers.images.huffman import AC, SLOT_WORDS, SLOTS, build_table

DHT, DQT, DRI, SOS, EOI, RST0, APP0, APP14 = 0xC4, 0xDB, 0xDD, 0xDA, 0xD9, 0xD0, 0xE0, 0xEE
_SOF0, _SOF1, _APP15, _COMMENT = 0xC0, 0xC1, 0xEF, 0xFE
_MOST_BLOCKS = 10

# A layout is an int64 array. ROWS and COLUMNS count MCUs, and so does INTERVAL, which is 0 without restart markers.
HEIGHT, WIDTH, MCU_HEIGHT, MCU_WIDTH, ROWS, COLUMNS, INTERVAL, BLOCKS, FRAME_AT, SCAN_AT, DATA_AT, SLOTS_USED = range(
    12
)
TABLE_AT = SLOTS_USED + 1  # for each slot, where its counts of codes lie
COMPONENT = TABLE_AT + SLOTS  # for each block of an MCU, as are the slots of its two tables
DC_SLOT = COMPONENT + _MOST_BLOCKS
AC_SLOT = DC_SLOT + _MOST_BLOCKS
PREDICTOR = AC_SLOT + _MOST_BLOCKS  # for each component, the DC value that was last read
WRITTEN = PREDICTOR + 3  # and last written
_LAYOUT_WORDS = WRITTEN + 3


def scratch() -> tuple[Array, Array]:
    """Room for a layout and its Huffman tables."""
    return np.empty(_LAYOUT_WORDS, np.int64), np.empty(SLOTS * SLOT_WORDS, np.int32)


@inline
def be16(data: Bytes, at: int) -> int:
    return int64(data[at]) << 8 | int64(data[at + 1])


@inline
def _note_tables(data: Bytes, at: int, end: int, layout: Array) -> bool:
    while at + 17 <= end:
        name, count = int64(data[at]), 0
        for length in range(1, 17):
            count += int64(data[at + length])
        if (name & 0xEC != 0) | (count > 256):
            return False
        layout[TABLE_AT + (name >> 4) * AC + (name & 3)] = at + 1
        at += 17 + count
    return at == end


@inline
def _note_segments(data: Bytes, layout: Array) -> bool:
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, end = int64(data[at + 1]), at + 2 + be16(data, at + 2)
        if (end < at + 4) | (end > len(data)):
            break
        if marker == SOS:
            layout[SCAN_AT], layout[DATA_AT] = at, end
            return bool((layout[FRAME_AT] > 0) & (end >= at + 10))
        if ((marker == _SOF0) | (marker == _SOF1)) & (layout[FRAME_AT] == 0) & (end >= at + 13):
            layout[FRAME_AT] = at
        elif (marker == DRI) & (end == at + 6):
            layout[INTERVAL] = be16(data, at + 4)
        elif marker == DHT:
            if not _note_tables(data, at + 4, end, layout):
                break
        elif not ((marker == DQT) | (marker == _COMMENT) | ((marker >= APP0) & (marker <= _APP15))):
            break
        at = end
    return False


@routine
def read_layout(data: Bytes, layout: Array, tables: Array) -> bool:
    """Fill in both, and tell whether the picture is of a kind that can be cut."""
    for k in range(len(layout)):
        layout[k] = 0
    if len(data) < 2 or be16(data, 0) != 0xFFD8 or not _note_segments(data, layout):
        return False
    frame, scan = layout[FRAME_AT], layout[SCAN_AT]
    height, width, components = be16(data, frame + 5), be16(data, frame + 7), int64(data[frame + 9])
    sound = (data[frame + 4] == 8) & (height > 0) & (width > 0) & ((components == 1) | (components == 3))
    sound &= (be16(data, frame + 2) == 8 + 3 * components) & (be16(data, scan + 2) == 6 + 2 * components)
    sound &= (data[scan + 4] == components) & (be16(data, layout[DATA_AT] - 3) == 63) & (data[layout[DATA_AT] - 1] == 0)
    if not sound:
        return False
    blocks, tallest, widest = 0, 1, 1
    for component in range(components):
        sampling, chosen = int64(data[frame + 11 + 3 * component]), int64(data[scan + 6 + 2 * component])
        across, down = (sampling >> 4, sampling & 15) if components > 1 else (1, 1)
        in_order = data[frame + 10 + 3 * component] == data[scan + 5 + 2 * component]
        if (not in_order) | (chosen & 0xCC != 0) | (across * down == 0) | (blocks + across * down > _MOST_BLOCKS):
            return False
        tallest, widest = down if down > tallest else tallest, across if across > widest else widest
        dc, ac = chosen >> 4, AC + (chosen & 3)
        layout[SLOTS_USED] |= 1 << dc | 1 << ac
        for _ in range(across * down):
            layout[COMPONENT + blocks], layout[DC_SLOT + blocks], layout[AC_SLOT + blocks] = component, dc, ac
            blocks += 1
    layout[HEIGHT], layout[MCU_HEIGHT], layout[ROWS] = height, 8 * tallest, -(-height // (8 * tallest))
    layout[WIDTH], layout[MCU_WIDTH], layout[COLUMNS] = width, 8 * widest, -(-width // (8 * widest))
    layout[BLOCKS] = blocks
    for slot in range(SLOTS):
        at = layout[TABLE_AT + slot]
        if layout[SLOTS_USED] >> slot & 1 and not (at > 0 and build_table(data, at, tables, slot)):
            return False
    return True
