"""Encoding pictures."""

import io
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.codecs.pictures.readers import picture_format

_SUFFIXES = {"JPEG": "jpg", "JPEG2000": "jp2", "TIFF": "tif", "SUN": "ras"}
_LONGEST_JPEG_SIDE = 65500
_PNG_EFFORT = 1  # zlib's higher levels take several times as long for a few per cent


def fits_png(dtype: np.dtype[Any], channels: int) -> bool:
    """Whether `encode_picture` can store such pixels so that they are read back as they were."""
    return (dtype.name, channels) in (("uint8", 1), ("uint8", 3), ("uint16", 1))


class Tags(NamedTuple):
    """What a picture file holds besides its pixels: (H, W) alpha, an EXIF orientation and a colour profile."""

    alpha: Array | None = None
    orientation: int = 1
    profile: bytes | None = None


def encode_picture(pixels: Array, quality: int | None, tags: Tags = Tags()) -> bytes:  # noqa: B008
    """(H, W, C) pixels as JPEG of a quality, or else as PNG. Alpha is for 8-bit colour in PNG."""
    is_jpeg = quality is not None and max(pixels.shape) <= _LONGEST_JPEG_SIDE
    if is_jpeg and tags.orientation == 1 and tags.profile is None:
        import simplejpeg

        colours, sampling = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colours, sampling, fastdct=False))
    from PIL import ExifTags, Image

    options: dict[str, Any] = {"quality": quality} if is_jpeg else {"compress_level": _PNG_EFFORT}
    if tags.orientation != 1:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = tags.orientation
    if tags.alpha is not None:
        pixels = np.dstack([pixels, tags.alpha])
    picture, stream = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    picture.save(stream, "JPEG" if is_jpeg else "PNG", icc_profile=tags.profile, **options)
    return stream.getvalue()


def encode_mask(plane: Array) -> bytes:
    """A uint8 (H, W) mask as PNG. One of only 0 and 1 gets a bit for each pixel, which is several times as quick."""
    return encode_picture((plane.view(bool) if plane.max() <= 1 else plane)[..., np.newaxis], None)


def resized(alpha: Array, height: int, width: int) -> Array:
    """An alpha channel at the size of pixels that were shrunk."""
    from PIL import Image

    return np.asarray(Image.fromarray(np.ascontiguousarray(alpha)).resize((width, height), Image.Resampling.BILINEAR))


def suffix_of(picture: bytes) -> str:
    name = picture_format(picture) or "picture"
    return "." + _SUFFIXES.get(name, name.lower())
