"""The headers of many pictures as one int64 table, so that no Python runs for an ordinary JPEG."""

import numpy as np

from indexers.arena import Array
from indexers.columns import Blobs
from indexers.images.errors import BadPicture
from indexers.images.headers import Header, header_of, read_header
from indexers.images.orientation import read_jpeg_orientation
from indexers.images.readers import InMemory, Reader
from indexers.images.signature import FORMATS, picture_format

# Columns. The first seven are a Header's, with FORMAT as a place in FORMATS and DTYPE as NumPy's character.
# A picture is turned by its EXIF ORIENTATION, and decoded FACTOR times smaller.
FORMAT, HEIGHT, WIDTH, DTYPE, CHANNELS, CUT_AT, BY_TURBO, ORIENTATION, FACTOR = range(9)
JPEG, UINT8 = FORMATS.index("JPEG"), ord("B")

_FEWEST_COMPILED = 8  # fewer are not worth loading the compiler for


def read_facts(blobs: Blobs, mask: bool, exif: bool, readers: dict[int, Reader] | None = None) -> Array:
    """`readers` gets one for each row that is no JPEG, so that no header is parsed twice."""
    facts = np.zeros((len(blobs), FACTOR + 1), np.int64)
    if len(blobs) >= _FEWEST_COMPILED and not exif:
        from indexers.images.frames import read_frames

        if read_frames(blobs.data, blobs.starts, blobs.sizes, mask, facts) == len(facts):
            return facts
    for row in np.flatnonzero(facts[:, HEIGHT] == 0).tolist():
        start, size = int(blobs.starts[row]), int(blobs.sizes[row])
        try:
            if size < 0:
                raise BadPicture("the picture is missing")
            data = blobs.data.data[start : start + size]
            if picture_format(data) == "JPEG":
                name, height, width, dtype, *rest = read_header(data, mask)
                orientation = read_jpeg_orientation(data) if exif else 1
            else:
                reader = (blobs.unread.get(row) or InMemory(data)).open()
                name, height, width, dtype, *rest = header_of(reader, mask)
                orientation = reader.orientation() if exif else 1
                if readers is not None:
                    readers[row] = reader
        except BadPicture as error:
            raise blobs.blame(row, str(error), error.advice) from error
        facts[row] = FORMATS.index(name), height, width, ord(np.dtype(dtype).char), *rest, orientation, 1
    return facts


def header_in(row: Array) -> Header:
    name, height, width, dtype, channels, cut_at, by_turbo = row[:ORIENTATION].tolist()
    return Header(FORMATS[name], height, width, np.dtype(chr(dtype)).name, channels, cut_at, bool(by_turbo))
