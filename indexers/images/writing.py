"""Encoding pictures."""

import io
from typing import Any

import numpy as np

from indexers.arena import Array
from indexers.images.signature import picture_format

_SUFFIXES = {"JPEG": "jpg", "JPEG2000": "jp2", "TIFF": "tif", "SUN": "ras"}
_LONGEST_JPEG_SIDE = 65500
_PNG_EFFORT = 1  # zlib's higher levels take several times as long for a few per cent


def fits_png(dtype: np.dtype[Any], channels: int) -> bool:
    """Whether `encode_picture` can store such pixels so that they are read back as they were."""
    return (dtype.name, channels) in (("uint8", 1), ("uint8", 3), ("uint16", 1))


def encode_picture(pixels: Array, quality: int | None) -> bytes:
    """(H, W, C) pixels as JPEG of a quality, or else as PNG."""
    if quality is not None and max(pixels.shape) <= _LONGEST_JPEG_SIDE:
        import simplejpeg

        colours, sampling = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colours, sampling, fastdct=False))
    from PIL import Image

    stream = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(stream, "PNG", compress_level=_PNG_EFFORT)
    return stream.getvalue()


def suffix_of(picture: bytes) -> str:
    name = picture_format(picture) or "picture"
    return "." + _SUFFIXES.get(name, name.lower())
