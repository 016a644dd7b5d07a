"""BMP. Only the rows under a crop are read, unless they are stored as runs."""

import numpy as np
from PIL import Image

from indexers.base.arena import Array, Bytes
from indexers.codecs.pictures.pillow import loaded, opened
from indexers.codecs.pictures.readers import Extras, PictureFile, PictureReader, Ranges, Region, cropped, decoding
from indexers.codecs.pictures.samples import as_rgb, through_palette

_HEAD_BYTES = 2**11  # enough for any header and palette
_OLD_HEADER_BYTES = 12
_GREYS = np.arange(256, dtype=np.uint8)[:, np.newaxis]


class Bmp(PictureReader):
    _palette: Array | None = None

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        self._head = bytearray(file.read(0, _HEAD_BYTES))
        header_bytes = self._number(14, 4)
        is_old = header_bytes == _OLD_HEADER_BYTES
        bits = self._number(24 if is_old else 28, 2)
        if bits <= 8:
            self._take_palette(14 + header_bytes, (0 if is_old else self._number(46, 4)) or 2**bits, 3 if is_old else 4)
        with opened(bytes(self._head), "BMP") as image:
            self.height, self.width, self._mode, (tile,) = image.height, image.width, image.mode, image.tile
        self.channels, self._start = 3 if self._palette is None else 1, tile.offset
        if tile.codec_name == "raw" and isinstance(tile.args, tuple):
            self.block_rows, (self._packing, self._row_bytes, self._direction) = 1, tile.args
            self._end = self._start + (self.height - 1) * self._row_bytes + -(-self.width * bits // 8)
            if self._end > file.size:
                raise file.truncated()

    def _number(self, at: int, nbytes: int) -> int:
        return int.from_bytes(self._head[at : at + nbytes], "little")

    def _take_palette(self, at: int, count: int, entry_bytes: int) -> None:
        """Keep the palette, and show Pillow another: it takes a grey one for none, and then misreads the rows."""
        entries = bytes(self._head[at : at + min(count, 256) * entry_bytes])
        whole = len(entries) // entry_bytes * entry_bytes
        self._palette = np.frombuffer(entries[:whole], np.uint8).reshape(-1, entry_bytes)[:, 2::-1]
        self._head[at : at + 3] = b"\xff\0\0"

    def ranges(self, region: Region) -> Ranges:
        if not self.block_rows:
            return super().ranges(region)
        top, _, height, _ = region
        start = self._start + (top if self._direction > 0 else self.height - top - height) * self._row_bytes
        return np.array([start]), np.array([min(height * self._row_bytes, self._end - start)])

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        values = self._values(region, data)
        if mask or self._palette is None:
            return values[..., : self.channels]
        is_grey = len(self._palette) == len(_GREYS) and (self._palette == _GREYS).all()
        return as_rgb(values) if is_grey else through_palette(values[..., 0], self._palette)

    def extras(self, mask: bool) -> Extras:
        has_colours = self._palette is not None and (self._palette != _GREYS[: len(self._palette)]).any()
        return Extras(alpha=self._mode == "RGBA", other=("palette",) if mask and has_colours else ())

    def alpha(self) -> Array:
        whole = (0, 0, self.height, self.width)
        return self._values(whole, self.file.gather(self.ranges(whole)))[..., 3]

    def _values(self, region: Region, data: Bytes) -> Array:
        """The stored values under a region: a palette's indices, RGB or RGBA."""
        _, left, height, width = region
        if not self.block_rows:
            with opened(bytes(self._head) + data[_HEAD_BYTES:].tobytes(), "BMP") as image:
                return cropped(np.atleast_3d(np.asarray(loaded(image))), region)
        rows = data.tobytes().ljust(height * self._row_bytes, b"\0")  # the last row may lack its padding
        with decoding("BMP"):
            packing = (self._packing, self._row_bytes, self._direction)
            narrowed = Image.frombytes(self._mode, (left + width, height), rows, "raw", *packing)
        return np.atleast_3d(np.asarray(narrowed))[:, left:]
