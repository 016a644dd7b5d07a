"""A JPEG's header as a record, in compiled code.

It accepts less than libjpeg does, and nothing that libjpeg refuses: one Huffman scan of a grey or YCbCr picture whose
chroma is halved at most once along each axis, with nothing odd before it.
"""

from typing import Any

import numpy as np

from indexers.base.arena import Bytes
from indexers.base.intrinsics import load_be64
from indexers.base.jit import inline
from indexers.codecs.jpeg.markers import COMMENT, DHT, DQT, PROGRESSIVE, SOS, usual_frame_at
from indexers.storage.syscalls import int64

Record = Any  # an element of a structured array, whose fields compiled code reads as attributes

_DRI, _APP0, _APP14, _APP15 = 0xDD, 0xE0, 0xEE, 0xEF
_JFIF, _ADOBE, _RGB = int.from_bytes(b"JFIF\0"), int.from_bytes(b"Adobe"), int.from_bytes(b"RGB")
_DC, _AC, _QUANTISERS = 0, 4, 8  # where the four tables of each kind start in `defined_at`
_LONGEST_SIDE, _MOST_BLOCKS = 65500, 10

find_frame: Any = inline(usual_frame_at)  # compiled, it takes an array


def integers(names: str, count: int = 0) -> list[Any]:
    """Fields of a record: an int64 for each name, or an array of `count`."""
    return [(name, np.int64, (count,) if count else ()) for name in names.split()]


# Whatever ends in `_at` is an offset in the file. `rows`, `columns` and `interval` count MCUs, and `interval` is 0
# without restart markers. An MCU has `blocks` blocks, of which a component has `across` times `down`.
HEADER = np.dtype(
    integers("height width components rows columns blocks interval scan_at")
    + integers("across down quantiser_at", 3)
    + integers("huffman_at", 6)  # the counts of codes, in each component's DC table and then in its AC table
    + integers("defined_at", 12)
)


@inline
def be16(data: Bytes, at: int) -> int:
    return int(data[np.uint64(at)] * 256 + data[np.uint64(at + 1)])


@inline
def _define_tables(data: Bytes, marker: int, at: int, end: int, header: Record) -> bool:
    """Note where the tables of a DHT or DQT segment lie, and tell whether they fill it exactly."""
    while at + 17 <= end:
        name = int64(data[at])
        if name & 0xEC:
            return False
        if marker == DQT:
            header.defined_at[_QUANTISERS + (name & 3)] = at
            at += 1 + (64 << (name >> 4))
        else:
            header.defined_at[(name >> 4) * _AC + (name & 3)] = at + 1
            codes = 0
            for length in range(1, 17):
                codes += data[at + length]
            if codes > 256:
                return False
            at += 17 + codes
    return at == end


@inline
def read_header(data: Bytes, header: Record) -> bool:
    """Fill in a HEADER, and tell whether the picture is one that we decode."""
    frame = find_frame(data)
    if frame == 0 or data[frame + 1] == PROGRESSIVE:
        return False
    for k in range(len(header.defined_at)):
        header.defined_at[k] = 0
    header.interval = 0
    at, is_jfif, transform = 2, False, -1
    while True:
        if at + 4 > len(data):
            return False
        marker, end = be16(data, at) - 0xFF00, at + 2 + be16(data, at + 2)
        if (end < at + 4) | (end > len(data)):
            return False
        if marker == SOS:
            break
        if (marker == DHT) | (marker == DQT):
            if not _define_tables(data, marker, at + 4, end, header):
                return False
        elif (marker == _DRI) & (end == at + 6):
            header.interval = be16(data, at + 4)
        elif (marker == _APP0) & (end >= at + 18):
            is_jfif |= load_be64(data, at + 4) >> 24 == _JFIF
        elif (marker == _APP14) & (end >= at + 16):
            transform = data[at + 15] if load_be64(data, at + 4) >> 24 == _ADOBE else transform
        elif not ((at == frame) | (marker == COMMENT) | ((marker >= _APP0) & (marker <= _APP15))):
            return False
        at = end

    height, width, components = be16(data, frame + 5), be16(data, frame + 7), int64(data[frame + 9])
    sound = (data[frame + 4] == 8) & ((components == 1) | (components == 3))
    sound &= (height > 0) & (width > 0) & (height <= _LONGEST_SIDE) & (width <= _LONGEST_SIDE)
    sound &= (be16(data, frame + 2) == 8 + 3 * components) & (end == at + 8 + 2 * components)
    if not sound or data[at + 4] != components or load_be64(data, end - 8) & 0xFFFFFF != 63 << 8:
        return False

    blocks = names = 0
    for c in range(components):
        name, sampling, quantiser = data[frame + 10 + 3 * c], data[frame + 11 + 3 * c], data[frame + 12 + 3 * c]
        across, down, chosen, most = sampling >> 4, sampling & 15, data[at + 6 + 2 * c], 4 if components == 1 else 2
        sound &= (name == data[at + 5 + 2 * c]) & (chosen & 0xCC == 0) & (quantiser < 4)
        sound &= (across > 0) & (down > 0) & (across <= most) & (down <= most)
        if components == 1:  # its sampling means nothing
            across = down = 1
        dc_at, ac_at = header.defined_at[_DC + (chosen >> 4 & 3)], header.defined_at[_AC + (chosen & 3)]
        quantiser_at = header.defined_at[_QUANTISERS + (quantiser & 3)]
        sound &= (dc_at > 0) & (ac_at > 0) & (quantiser_at > 0)
        header.huffman_at[2 * c], header.huffman_at[2 * c + 1], header.quantiser_at[c] = dc_at, ac_at, quantiser_at
        header.across[c], header.down[c] = across, down
        blocks, names = blocks + across * down, names << 8 | name
    if components == 3:
        first, second, third = names >> 16, names >> 8 & 0xFF, names & 0xFF
        sound &= (first != second) & (first != third) & (second != third) & (blocks <= _MOST_BLOCKS)
        sound &= is_jfif | (transform == 1) | ((transform < 0) & (names != _RGB))  # libjpeg's test for YCbCr
        sound &= (data[frame + 14] == data[frame + 17]) & (across <= header.across[0]) & (down <= header.down[0])
    if not sound:
        return False
    header.height, header.width, header.components, header.blocks = height, width, components, blocks
    header.rows, header.columns = -(-height // (8 * header.down[0])), -(-width // (8 * header.across[0]))
    header.scan_at = end
    return True
