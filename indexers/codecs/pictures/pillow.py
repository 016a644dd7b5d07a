"""Pictures that Pillow decodes, and readers for the formats in which it would drop bits or channels in silence."""

import contextlib
import io
import re
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.jpeg import markers
from indexers.codecs.jpeg.markers import Data
from indexers.codecs.pictures.readers import (
    CONVERT,
    Extras,
    PictureFile,
    PictureReader,
    Region,
    cropped,
    decoding,
    rare_codecs,
    usable_profile,
)
from indexers.codecs.pictures.samples import as_rgb

_GREY_MODES = frozenset({"1", "L", "LA", "La", "P", "PA"})
_LOST_WITH_MODE = {"CMYK": ("CMYK colours",), "LAB": ("Lab colours",)}

_GUARD_LOCK = threading.Lock()

_AV1_CONFIGURATION = re.compile(rb"\0\0\0.av1C\x81.(.)", re.DOTALL)
_HIGH_DEPTH, _TWELVE_BITS, _MONOCHROME = 0x40, 0x20, 0x10
_AVIF_HEADER_BYTES = 2**16
_DEEP_PNG = re.compile(rb"\x89PNG\r\n\x1a\n.{16}\x10", re.DOTALL)
_PSD_MULTICHANNEL = 7


class ByPillow(PictureReader):
    """An ordinary picture, which is decoded whole."""

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        with file.stream() as stream, opened(stream, file.format) as image:
            self.height, self.width = image.height, image.width
            self.channels = 1 if image.mode in _GREY_MODES else 3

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
        markers.check_complete(data)
    with opened(data, name) as image:
        if factor > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        packing = _raw_mode(image)
        loaded(image)
        if image.mode not in _GREY_MODES:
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
    """A picture of one format, not loaded yet. Pillow's limit on pixels does not apply: ours is `limits.PIXELS`."""
    with decoding(name):
        if name not in Image.OPEN:
            register = Image.preinit if name == "JPEG" else Image.init
            register()
        if name not in Image.OPEN:
            raise ValueError("this version of Pillow lacks the format")
        yield Image.OPEN[name][0](io.BytesIO(data) if isinstance(data, Data) else data, "")


def _raw_mode(image: ImageFile) -> str:
    """How a picture that is not loaded yet packs its pixels."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def loaded(image: ImageFile) -> ImageFile:
    """The picture with its pixels loaded. Pillow's global settings neither refuse a large one nor pad a cut one."""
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


class Avif(ByPillow):
    """An AVIF picture. Pillow would cut one of 10 or 12 bits to 8, so imagecodecs decodes that."""

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        found = _AV1_CONFIGURATION.search(file.read(0, _AVIF_HEADER_BYTES))
        flags = found[1][0] if found else 0
        if flags & _HIGH_DEPTH:
            bits = 12 if flags & _TWELVE_BITS else 10
            self._codecs = rare_codecs(f"a {bits}-bit AVIF")
            self.dtype, self.is_ordinary, self.white = np.dtype(np.uint16), False, 2**bits - 1
            self.colours = 1 if flags & _MONOCHROME else 3
            self.channels = self.colours + super().extras(False).alpha

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        if self.is_ordinary:
            return super().decode(region, data, mask)
        with decoding("AVIF"):
            return cropped(np.atleast_3d(self._codecs.avif_decode(data, index=0)), region)

    def extras(self, mask: bool) -> Extras:
        extras = super().extras(mask)
        return extras._replace(alpha=extras.alpha and self.is_ordinary)


class Sgi(ByPillow):
    """An SGI picture, of 8 or 16 bits."""

    _HEADER_BYTES = 512

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        self._has_runs, itemsize, planes = struct.unpack(">2xBB6xH", file.read(0, 12))
        if itemsize == 2:
            self.dtype, self.is_ordinary = np.dtype(np.uint16), False
            self.colours, self.channels = self.channels, planes

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        if self.is_ordinary:
            return super().decode(region, data, mask)
        if self._has_runs:
            return cropped(self._bytes(data, high=True).astype(np.uint16) << 8 | self._bytes(data, high=False), region)
        with decoding("SGI"):
            planes = np.ndarray((self.channels, self.height, self.width), ">u2", data, self._HEADER_BYTES)
        return cropped(planes.transpose(1, 2, 0)[::-1], region)

    def extras(self, mask: bool) -> Extras:
        return super().extras(mask) if self.is_ordinary else Extras()

    def _bytes(self, data: Bytes, high: bool) -> Array:
        """One byte of each value. Pillow keeps only the high one, and the low one if it is told the other order."""
        with opened(data.data, "SGI") as image:
            (tile,), packing = image.tile, _raw_mode(image)
            if not high and isinstance(tile.args, tuple):
                packing = "L;16" if packing == "L;16B" else packing.replace("16B", "16L")
                image.tile = [tile._replace(args=(packing, *tile.args[1:]))]
            return np.atleast_3d(np.asarray(loaded(image)))


class Dds(ByPillow):
    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        flags, code, *masks = struct.unpack("<I4s4x3I", file.read(80, 24))
        has_masks, texture = flags & 0x40, int.from_bytes(file.read(128, 4), "little")
        has_half_floats = code == b"DX10" and texture in (94, 95, 96)  # BC6H
        if has_half_floats or (has_masks and max(mask.bit_count() for mask in masks) > 8):
            raise BadPicture("a DDS texture of more than 8 bits cannot be read exactly", CONVERT)


class Ico(ByPillow):
    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        if _DEEP_PNG.search(file.read(0, file.size)):
            raise BadPicture("a 16-bit icon cannot be read exactly", CONVERT)


class Psd(ByPillow):
    def __init__(self, file: PictureFile) -> None:
        head = file.read(0, 26)
        channels, bits, mode = (int.from_bytes(head[at : at + 2]) for at in (12, 22, 24))
        if bits > 8 or (mode == _PSD_MULTICHANNEL and channels > 1):
            raise BadPicture(f"a PSD with {channels} channel(s) of {bits} bits cannot be read exactly", CONVERT)
        super().__init__(file)
