"""A picture's size and kind of pixels, without decoding it."""

import io
import struct
import zlib
from typing import TYPE_CHECKING, NamedTuple

from indexers.images.jpeg import find_frame
from indexers.images.signature import picture_format

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

Data = bytes | memoryview

_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_DEEP_MODES = {"I;16": "uint16", "I;16L": "uint16", "I;16B": "uint16", "I": "int32", "F": "float32"}
_GREY_MODES = {"1", "L", "LA", "La", "P", "PA"}


class BadPicture(Exception):
    """Why some bytes give no picture. Whoever knows where they came from makes a DataError of it."""

    advice = 'Replace or remove the picture, or pass on_error="skip" to go on without it.'


class Header(NamedTuple):
    """`channels` are those that decoding keeps: of 8-bit pictures, 1 for grey or a palette and otherwise 3."""

    format: str
    height: int
    width: int
    dtype: str
    channels: int

    def decoded_channels(self, mask: bool) -> int:
        return self.channels if mask or self.dtype != "uint8" else 3


def read_header(data: Data) -> Header:
    name = picture_format(data)
    if name is None:
        raise BadPicture(f"this is no picture: it starts with {bytes(data[:16])!r}" if data else "the picture is empty")
    header = _jpeg_header(data) if name == "JPEG" else _png_header(data) if name == "PNG" else _other_header(data, name)
    if not (header.height > 0 and header.width > 0):
        raise BadPicture(f"the {name} header gives a size of {header.width}x{header.height}")
    return header


def open_with_pillow(data: Data, name: str) -> "ImageFile":
    """Unlike `Image.open` it applies no limit on pixels: ours is `limits.PIXELS`."""
    from PIL import Image

    if name not in Image.OPEN:
        Image.preinit() if name in ("JPEG", "PNG") else Image.init()
    return Image.OPEN[name][0](io.BytesIO(data), "")


def _jpeg_header(data: Data) -> Header:
    frame = find_frame(data)
    if frame is None:
        raise BadPicture("the JPEG is truncated or damaged: it has no frame header")
    if frame.precision != 8:
        raise BadPicture(f"this is a {frame.precision}-bit JPEG, and only 8-bit ones are supported")
    return Header("JPEG", frame.height, frame.width, "uint8", 1 if frame.components == 1 else 3)


def _png_header(data: Data) -> Header:
    if len(data) < 33:
        raise BadPicture("the PNG is truncated: it ends inside its header")
    chunk, width, height, depth, colour, checksum = struct.unpack_from(">4sIIBB3xI", data, 12)
    if chunk != b"IHDR" or colour not in _PNG_CHANNELS or zlib.crc32(data[12:29]) != checksum:
        raise BadPicture("the PNG's header is damaged")
    channels = _PNG_CHANNELS[colour]
    if depth == 16:
        return Header("PNG", height, width, "uint16", channels)
    return Header("PNG", height, width, "uint8", 1 if channels < 3 else 3)


def _other_header(data: Data, name: str) -> Header:
    try:
        image = open_with_pillow(data, name)
    except Exception as error:  # Pillow's plugins raise all sorts
        raise BadPicture(f"the {name} header cannot be read ({error})") from error
    if image.mode in _DEEP_MODES:
        dtype = "uint16" if (name, image.mode) == ("PPM", "I") else _DEEP_MODES[image.mode]
        return Header(name, image.height, image.width, dtype, 1)
    return Header(name, image.height, image.width, "uint8", 1 if image.mode in _GREY_MODES else 3)
