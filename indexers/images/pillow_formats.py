"""The formats of which Pillow would cut some pictures to 8 bits or to one channel."""

import re
import struct

import numpy as np

from indexers.arena import Array, Bytes
from indexers.images.errors import CONVERT, BadPicture, decoding, rare_codecs
from indexers.images.pillow import ByPillow, loaded, opened, raw_mode
from indexers.images.readers import Extras, PictureFile, Region, cropped

_AV1_CONFIGURATION = re.compile(rb"\0\0\0.av1C\x81.(.)", re.DOTALL)
_HIGH_DEPTH, _TWELVE_BITS, _MONOCHROME = 0x40, 0x20, 0x10
_AVIF_HEADER_BYTES = 2**16
_DEEP_PNG = re.compile(rb"\x89PNG\r\n\x1a\n.{16}\x10", re.DOTALL)
_PSD_MULTICHANNEL = 7


class Avif(ByPillow):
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
        """Pillow keeps only the high byte of each value. Told the other byte order, it keeps the low one."""
        with opened(data.data, "SGI") as image:
            (tile,), packing = image.tile, raw_mode(image)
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
