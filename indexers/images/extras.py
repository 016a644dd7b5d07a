"""What a picture holds beyond the pixels that are delivered, for those who must keep it or say that it is lost."""

from contextlib import suppress

import numpy as np

from indexers.arena import Array
from indexers.images import jpeg
from indexers.images.errors import BadPicture
from indexers.images.orientation import read_jpeg_orientation
from indexers.images.readers import Extras, InMemory, PictureFile
from indexers.images.signature import picture_format

__all__ = ["Extras", "decode_alpha", "extras_in", "extras_of"]


def extras_of(data: bytes, mask: bool) -> Extras:
    """Only headers are read. A damaged picture has none, since it is for decoding to report."""
    if picture_format(data) == "JPEG":
        with suppress(BadPicture):
            at, *_, components = jpeg.read_frame(data)
            if components in (1, 3) and data.find(b"ICC_PROFILE\0", 0, at) < 0 and data.find(b"MPF\0", 0, at) < 0:
                return Extras(orientation=read_jpeg_orientation(data))
    return extras_in(InMemory(data), mask)


def extras_in(file: PictureFile, mask: bool) -> Extras:
    try:
        return file.open().extras(mask)
    except BadPicture:
        return Extras()


def decode_alpha(data: bytes) -> Array:
    """The transparency that decoding drops, as (H, W) uint8. It lies as the pixels do without `exif=True`."""
    return np.ascontiguousarray(InMemory(data).open().alpha())
