"""JPEG through libjpeg-turbo, with Pillow's pixels, straight into the caller's memory."""

import re

from simplejpeg import decode_jpeg, decode_jpeg_header

from indexers.base.arena import Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.jpeg import markers

_STRAY_BYTES = "extraneous bytes before marker"  # which is what the rows under a cut look like
_REACHED_THE_END = f"{_STRAY_BYTES} 0xd9"  # libjpeg reports only its first warning, so all went well before this
_DAMAGE = re.compile(r"premature end of data segment|bad \w+ code|found marker \w+ instead of RST\d")


def decode_top(data: memoryview, cut_at: int, height: int, channels: int, out: Bytes) -> bool:
    """Decode the first `height` rows of a picture, or all if `cut_at` is 0. False means that Pillow must do it.

    The height in the frame header, at `cut_at`, is changed meanwhile. libjpeg stops decoding at that row, but still
    looks for the end marker, so a truncated file is noticed.
    """
    if not cut_at:
        return _decode(data, channels, out)
    high, low = data[cut_at], data[cut_at + 1]
    try:
        data[cut_at], data[cut_at + 1] = height >> 8, height & 0xFF
        return _decode(data, channels, out)
    finally:
        data[cut_at], data[cut_at + 1] = high, low


def decode_reduced(data: memoryview, height: int, width: int, channels: int, out: Bytes) -> bool:
    """Decode a whole picture to a half, a quarter or an eighth of its size, rounded up."""
    return _decode(data, channels, out, height, width)


def _decode(data: memoryview, channels: int, out: Bytes, height: int = 0, width: int = 0) -> bool:
    try:
        decode_jpeg(data, "RGB" if channels == 3 else "GRAY", False, False, height, width, buffer=out)
    except ValueError as error:
        message = str(error)
        if message.endswith(_REACHED_THE_END):
            return True
        markers.check_complete(data)
        if damage := _DAMAGE.search(message):
            raise BadPicture(f"the JPEG is truncated or damaged: {damage[0]}") from None
        # A warning stops libjpeg-turbo only in the header. Its lenient mode is no use: it can hide a later failure.
        return _STRAY_BYTES in message and _has_sound_header(data)
    return True


def _has_sound_header(data: memoryview) -> bool:
    try:
        decode_jpeg_header(data)
    except (ValueError, KeyError):  # simplejpeg has no name for some kinds of subsampling
        return False
    return True
