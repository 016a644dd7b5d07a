"""A picture's size and kind of pixels, without decoding it."""

from typing import NamedTuple

from indexers.images import jpeg
from indexers.images.errors import BadPicture
from indexers.images.jpeg import Data
from indexers.images.readers import InMemory, Reader
from indexers.images.signature import picture_format


class Header(NamedTuple):
    """What decoding will give.

    cut_at: where the height lies in a JPEG that is stored from top to bottom, else 0.
    by_turbo: whether it is a grey or three-colour JPEG, which libjpeg-turbo converts as Pillow does.
    """

    format: str
    height: int
    width: int
    dtype: str
    channels: int
    cut_at: int
    by_turbo: bool


def read_header(data: Data, mask: bool = False) -> Header:
    """Ordinary pictures have three channels, unless they are grey or have a palette and are read as a `mask`."""
    if picture_format(data) != "JPEG":
        return header_of(InMemory(data).open(), mask)
    at, marker, precision, height, width, channels = jpeg.read_frame(data)
    if precision != 8:
        raise BadPicture(f"this is a {precision}-bit JPEG, and only 8-bit ones are supported")
    if not height or not width:
        raise BadPicture(f"the JPEG header gives a size of {width}x{height}")
    cut_at = at + jpeg.HEIGHT_AT if marker in jpeg.SEQUENTIAL else 0
    return Header("JPEG", height, width, "uint8", 1 if mask and channels < 3 else 3, cut_at, channels in (1, 3))


def header_of(reader: Reader, mask: bool = False) -> Header:
    channels = 3 if reader.is_ordinary and not mask else reader.channels
    return Header(reader.file.format, reader.height, reader.width, reader.dtype.name, channels, 0, False)
