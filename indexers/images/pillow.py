"""Pictures through Pillow."""

import contextlib
import io
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from indexers.arena import Array, Bytes
from indexers.images import jpeg
from indexers.images.errors import BadPicture, decoding
from indexers.images.jpeg import Data
from indexers.images.readers import Extras, PictureFile, Reader, Region, cropped, usable_profile
from indexers.images.samples import as_rgb

GREY_MODES = frozenset({"1", "L", "LA", "La", "P", "PA"})
_LOST_WITH_MODE = {"CMYK": ("CMYK colours",), "LAB": ("Lab colours",)}

_GUARD_LOCK = threading.Lock()


class ByPillow(Reader):
    """An ordinary picture, which is decoded whole."""

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        with file.stream() as stream, opened(stream, file.format) as image:
            self.height, self.width, self.channels = image.height, image.width, 1 if image.mode in GREY_MODES else 3

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        return cropped(np.atleast_3d(decode(data.data, self.file.format, mask)), region)

    def extras(self, mask: bool) -> Extras:
        with self.file.stream() as stream, opened(stream, self.file.format) as image:
            other = ("palette",) if mask and image.mode in ("P", "PA") else _LOST_WITH_MODE.get(image.mode, ())
            profile, frames = usable_profile(image.info.get("icc_profile")), getattr(image, "is_animated", False)
            return Extras(image.has_transparency_data, orientation_in(image.info), frames, profile, other)

    def alpha(self) -> Array:
        with self.file.stream() as stream, opened(stream, self.file.format) as image:
            return np.asarray(loaded(image).convert("RGBA").getchannel("A"))


def orientation_in(info: Mapping[Any, Any]) -> int:
    """The orientation in the EXIF or XMP of a picture's `info`, or 1 where none can be read."""
    holder = Image.Image()
    holder.info = dict(info)
    try:
        with decoding("EXIF"):
            orientation = holder.getexif().get(ExifTags.Base.Orientation)
    except BadPicture:
        return 1
    return int(orientation or 1) if orientation in range(1, 9) else 1


def decode(data: Data, name: str, mask: bool, factor: int = 1) -> Array:
    """An ordinary picture as (H, W) or (H, W, 3). A JPEG may be decoded `factor` times smaller."""
    if name == "JPEG":
        jpeg.check_complete(data)
    with opened(data, name) as image:
        if factor > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        packing = raw_mode(image)
        loaded(image)
        if image.mode not in GREY_MODES:
            return rgb_of(image)
        if mask:
            values = np.atleast_3d(np.asarray(image))[..., 0].astype(np.uint8, copy=False)
            if packing == "1;I":
                return 1 - values
            return values // 17 if packing == "L;4" else values  # Pillow stretches these to 0-255
        return as_rgb(np.asarray(image)[..., np.newaxis]) if image.mode == "L" else rgb_of(image)


def rgb_of(image: Image.Image) -> Array:
    image.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn of it
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@contextlib.contextmanager
def opened(data: Data | IO[bytes], name: str) -> Iterator[ImageFile]:
    """Unlike `Image.open`, this tries one format and applies no limit on pixels: ours is `limits.PIXELS`."""
    with decoding(name):
        if name not in Image.OPEN:
            Image.preinit() if name == "JPEG" else Image.init()
        if name not in Image.OPEN:
            raise ValueError("this version of Pillow lacks the format")
        yield Image.OPEN[name][0](io.BytesIO(data) if isinstance(data, Data) else data, "")


def raw_mode(image: ImageFile) -> str:
    """How a picture that is not loaded yet packs its pixels."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def loaded(image: ImageFile) -> ImageFile:
    """The picture with its pixels. Pillow's globals neither refuse it for its size nor let it end early."""
    if image.format == "TIFF":  # it checks Pillow's limit when it allocates, and only a global can lift that
        with _GUARD_LOCK:
            guard, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                image.load_prepare()
            finally:
                Image.MAX_IMAGE_PIXELS = guard
    stream, name = image.fp, image.format

    def read_or_refuse(nbytes: int) -> bytes:
        if stream is None or not (data := stream.read(nbytes)):
            raise BadPicture(f"the {name} picture is truncated: it ends before its last row")
        return data

    if name not in ("JPEG", "WEBP", "AVIF"):  # these read by themselves
        vars(image)["load_read"] = read_or_refuse
    image.load()
    return image
