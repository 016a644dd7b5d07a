"""A picture's size and kind of pixels, without decoding it."""

from typing import IO, NamedTuple

from indexers.images import jpeg, png
from indexers.images.errors import BadPicture
from indexers.images.jpeg import Data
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


def read_header(data: Data, mask: bool = False, whole: IO[bytes] | None = None) -> Header:
    """8-bit pictures have three channels, unless they are grey or have a palette and are read as a `mask`.

    If `data` is only the start of a file, `whole` serves the formats whose headers may lie anywhere.
    """
    name, dtype, cut_at, by_turbo = picture_format(data), "uint8", 0, False
    if name == "JPEG":
        at, marker, precision, height, width, channels = jpeg.read_frame(data)
        if precision != 8:
            raise BadPicture(f"this is a {precision}-bit JPEG, and only 8-bit ones are supported")
        cut_at = at + jpeg.HEIGHT_AT if marker in jpeg.SEQUENTIAL else 0
        by_turbo = channels in (1, 3)
    elif name == "PNG":
        height, width, depth, channels = png.read_header(data)
        dtype = "uint16" if depth == 16 else dtype
    elif name:
        from indexers.images import pillow

        height, width, dtype, channels = pillow.read_header(whole or data, name)
    else:
        raise BadPicture(f"this is no picture: it starts with {bytes(data[:16])!r}" if data else "the picture is empty")
    if not (0 < height < 2**31 and 0 < width < 2**31):
        raise BadPicture(f"the {name} header gives a size of {width}x{height}")
    if dtype == "uint8":
        channels = 1 if mask and channels < 3 else 3
    return Header(name, height, width, dtype, channels, cut_at, by_turbo)
