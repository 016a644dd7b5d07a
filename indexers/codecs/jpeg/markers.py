"""What a JPEG's markers say."""

import re
import struct
from collections.abc import Iterator

from indexers.codecs.pictures.readers import BadPicture

Data = bytes | memoryview

SEQUENTIAL = (0xC0, 0xC1)  # the frame markers of Huffman-coded pictures that are stored from top to bottom
HEIGHT_AT = 5  # from the start of the frame header

_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NO_SEGMENT = frozenset({0, 1, 0xFF, *range(0xD0, 0xDA)})
_EXIF, _SCAN, _END = 0xE1, 0xDA, 0xD9
_MARKER = struct.Struct(">BBH").unpack_from
_FRAME = struct.Struct(">xBxxBHHB").unpack_from
_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def read_frame(data: Data) -> tuple[int, int, int, int, int, int]:
    """The frame header's offset, marker, precision, height, width and count of components.

    Segments are stepped over whole, so a thumbnail's frame is never seen. This is `_segments` with less Python.
    """
    at = 2
    try:
        while True:
            lead, marker, length = _MARKER(data, at)
            if lead != 0xFF or marker in _NO_SEGMENT:
                at = next(at for marker, at in _segments(data) if marker in _FRAMES)
            elif marker in _FRAMES:
                frame: tuple[int, int, int, int, int] = _FRAME(data, at)
                return at, *frame
            else:
                at += 2 + length
    except (struct.error, StopIteration):
        raise BadPicture("the JPEG is truncated or damaged: it has no frame header") from None


def check_complete(data: Data) -> None:
    if not any(marker == _END for marker, _ in _segments(data)):
        raise BadPicture(f"the JPEG is truncated: its {len(data):,} bytes hold no end marker")


def read_orientation(data: Data) -> int:
    """The EXIF orientation, or 1 where none can be read."""
    for marker, at in _segments(data):
        if marker == _SCAN:
            break
        if marker == _EXIF and data[at + 4 : at + 10] == b"Exif\0\0":
            return _tiff_orientation(data[at + 10 : at + 2 + _MARKER(data, at)[2]])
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
        if data[at + 1] == _END:
            return
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
