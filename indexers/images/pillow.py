"""Pictures through Pillow."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from indexers.arena import Array
from indexers.images import jpeg, png
from indexers.images.errors import BadPicture
from indexers.images.jpeg import Data

_DEEP_MODES = {"I;16": "uint16", "I;16L": "uint16", "I;16B": "uint16", "I": "int32", "F": "float32"}
_GREY_MODES = {"1", "L", "LA", "P", "PA"}
_GREY_STEPS = {"L;2": 85, "L;4": 17}  # Pillow stretches such values to 0-255

# Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {f"{mode};16{one}": f"{mode};16{other}" for mode in ("RGB", "RGBA") for one, other in _OTHER_ORDER.items()}

_GUARD_LOCK = threading.Lock()


def read_header(data: Data | IO[bytes], name: str) -> tuple[int, int, str, int]:
    """Height, width, dtype and stored channels."""
    with _opened(data, name) as image:
        if image.mode in _DEEP_MODES:
            dtype = "uint16" if (name, image.mode) == ("PPM", "I") else _DEEP_MODES[image.mode]
            return image.height, image.width, dtype, 1
        if _raw_mode(image) in _LOW_BYTES:
            return image.height, image.width, "uint16", len(image.mode)
        return image.height, image.width, "uint8", 1 if image.mode in _GREY_MODES else 3


def read_orientation(data: Data, name: str) -> int:
    if name == "TIFF":  # Pillow applies it by itself
        return 1
    try:
        with _opened(data, name) as image:
            return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))  # PNG's own would decode
    except BadPicture:
        return 1


def decode(data: Data, name: str, mask: bool, factor: int = 1) -> Array:
    """(H, W) or (H, W, channels). A JPEG may be decoded `factor` times smaller."""
    if name == "JPEG":
        jpeg.check_complete(data)
    elif name == "PNG":
        png.check_pixel_chunks(data)
    with _opened(data, name) as image:
        if factor > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        raw_mode = _raw_mode(image)
        if raw_mode == "LA;16B":
            return _load_as(image, "RGBA").view(">u2")
        if raw_mode in _LOW_BYTES:
            with _opened(data, name) as again:
                low = _load_as(again, _LOW_BYTES[raw_mode])
            return np.asarray(_load_as(image, raw_mode).astype(np.uint16) << 8 | low)
        _load(image)
        if mask and image.mode in _GREY_MODES:
            values = np.atleast_3d(np.asarray(image))[..., 0].astype(np.uint8)
            return values // _GREY_STEPS[raw_mode] if raw_mode in _GREY_STEPS else values
        image.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn of it
        return np.asarray(image if image.mode == "RGB" or image.mode in _DEEP_MODES else image.convert("RGB"))


@contextlib.contextmanager
def _opened(data: Data | IO[bytes], name: str) -> Iterator[ImageFile]:
    """Unlike `Image.open`, this tries one format and applies no limit on pixels: ours is `limits.PIXELS`."""
    try:
        if name not in Image.OPEN:
            Image.preinit() if name in ("JPEG", "PNG") else Image.init()
        if name not in Image.OPEN:
            raise ValueError("this version of Pillow lacks the format")
        yield Image.OPEN[name][0](io.BytesIO(data) if isinstance(data, Data) else data, "")
    except (BadPicture, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise all sorts
        raise BadPicture(f"the {name} picture cannot be decoded ({error})") from error


def _raw_mode(image: ImageFile) -> str:
    """How a PNG or TIFF packs its pixels, if that is one way throughout."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration, 1) != 1:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _load_as(image: ImageFile, raw_mode: str) -> Array:
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    _load(image)
    return np.asarray(image)


def _load(image: ImageFile) -> None:
    """TIFF checks Pillow's limit when it allocates, and only a global can lift that for a moment."""
    if image.format == "TIFF":
        with _GUARD_LOCK:
            guard, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                image.load_prepare()
            finally:
                Image.MAX_IMAGE_PIXELS = guard
    image.load()
