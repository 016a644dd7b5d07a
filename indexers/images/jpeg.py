"""What a JPEG's markers say."""

import struct
from typing import NamedTuple

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Frame(NamedTuple):
    offset: int  # of the frame header's marker
    marker: int
    precision: int
    height: int
    width: int
    components: int


def find_frame(data: bytes | memoryview) -> Frame | None:
    """The picture's own frame header. Segments are stepped over whole, so a thumbnail's is never seen."""
    at, last = 2, len(data) - 10
    while at <= last:
        marker = data[at + 1]
        if data[at] != 0xFF or marker in (0, 1, 0xFF) or 0xD0 <= marker <= 0xD8:  # libjpeg steps over these too
            at += 1
        elif marker in _FRAME_MARKERS:
            return Frame(at, marker, *struct.unpack_from(">BHHB", data, at + 4))
        elif marker in (0xD9, 0xDA):
            break
        else:
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None
