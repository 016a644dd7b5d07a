"""What a JPEG's markers say, without numba: its frame header, whether it is complete, and its orientation."""

import re
import struct
from collections.abc import Iterator

from indexers.base.errors import BadPicture

Data = bytes | memoryview

BASELINE, EXTENDED, PROGRESSIVE = 0xC0, 0xC1, 0xC2  # frame headers
DHT, DQT = 0xC4, 0xDB  # Huffman and quantisation tables
SOS, RST0, EOI, COMMENT = 0xDA, 0xD0, 0xD9, 0xFE  # a scan's start, the first restart marker, and the picture's end
SEQUENTIAL = (BASELINE, EXTENDED)  # the frame markers of Huffman-coded pictures that are stored from top to bottom
HEIGHT_AT = 5  # from the start of the frame header

_FRAMES = frozenset(range(0xC0, 0xD0)) - {DHT, 0xC8, 0xCC}
_EXIF = 0xE1
_FRAME_BYTES = 10  # of a frame header, up to its count of components
_FRAME = struct.Struct(">xBxxBHHB").unpack_from
_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def read_frame(data: Data) -> tuple[int, int, int, int, int, int]:
    """The frame header's offset, marker, precision, height, width and count of components.

    Segments are stepped over whole, so a thumbnail's frame is never seen.
    """
    try:
        at = usual_frame_at(data) or next(at for marker, at in _segments(data) if marker in _FRAMES)
        frame: tuple[int, int, int, int, int] = _FRAME(data, at)
    except (struct.error, StopIteration):
        raise BadPicture("the JPEG is truncated or damaged: it has no frame header") from None
    return at, *frame


def usual_frame_at(data: Data) -> int:
    """The offset of a Huffman-coded frame's header, or 0 unless only tables and notes come before one.

    The decoder compiles this very function, so the two agree on where the frame is.
    """
    if len(data) < _FRAME_BYTES or data[0] != 0xFF or data[1] != 0xD8:
        return 0
    at = 2
    while at + _FRAME_BYTES <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if BASELINE <= marker <= PROGRESSIVE:
            return at
        if marker != DHT and not DQT <= marker <= COMMENT:
            break
        at += 2 + data[at + 2] * 256 + data[at + 3]
    return 0


def check_complete(data: Data) -> None:
    if not any(marker == EOI for marker, _ in _segments(data)):
        raise BadPicture(f"the JPEG is truncated: its {len(data):,} bytes hold no end marker")


def read_orientation(data: Data) -> int:
    """The EXIF orientation, or 1 where none can be read."""
    for marker, at in _segments(data):
        if marker == SOS:
            break
        if marker == _EXIF and data[at + 4 : at + 10] == b"Exif\0\0":
            return _tiff_orientation(data[at + 10 : at + 2 + int.from_bytes(data[at + 2 : at + 4])])
    return 1


def _tiff_orientation(tiff: Data) -> int:
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == 0x0112:
                return int(struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)[0])
    except struct.error:
        pass
    return 1


def _segments(data: Data) -> Iterator[tuple[int, int]]:
    """Each marker and its offset, up to the end marker. As in libjpeg, stray bytes between them do no harm."""
    at = 2
    while found := _NEXT_MARKER.search(data, at):
        at = found.start()
        yield data[at + 1], at
        if data[at + 1] == EOI:
            return
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
