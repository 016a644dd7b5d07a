"""PBM, PGM, PPM and PFM. Only the rows under a crop are read, unless they are written as text."""

import re
from typing import Any

import numpy as np

from indexers.base import limits
from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.pictures.readers import PictureFile, PictureReader, Ranges, Region, cropped, decoding
from indexers.codecs.pictures.samples import as_rgb, stretched, unpacked

_GAP = rb"(?:\s|#[^\r\n]*+[\r\n])++"
_END = rb"(?:#[^\r\n]*+[\r\n])*+\s"
_SIZE = rb"P(.)%s(\d{1,10})%s(\d{1,10})" % (_GAP, _GAP)
_BITMAP_HEADER, _HEADER = re.compile(_SIZE + rb"()" + _END), re.compile(_SIZE + _GAP + rb"([-+.\deE]{1,30})" + _END)
_COMMENT = re.compile(rb"#[^\r\n]*")


class Netpbm(PictureReader):
    _stored: np.dtype[Any]

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        self._is_bitmap = file.read(1, 1) in b"14"
        pattern = _BITMAP_HEADER if self._is_bitmap else _HEADER
        header = pattern.match(file.read(0, 2**10)) or pattern.match(file.read(0, limits.HEADER_BYTES.value))
        if not header:
            raise BadPicture("the PPM's header is damaged")
        kind, self.width, self.height, self._start = header[1], int(header[2]), int(header[3]), header.end()
        self._is_text, self._is_float = kind in b"123", kind in b"fF"
        self.channels = self.colours = 3 if kind in b"36F" else 1
        with decoding("PPM"):
            self._take_range(float(header[4] or 1))
        self._row_bytes = -(-self.width * self.channels * self._bits // 8)
        if not self._is_text:
            self.block_rows = 1
            if self._start + self.height * self._row_bytes > file.size:
                raise file.truncated()

    def _take_range(self, number: float) -> None:
        """Note the header's last number: the value of white, or for floats a scale whose sign gives the byte order."""
        if self._is_float:
            self._stored = np.dtype("<f4" if number < 0 else ">f4")
        elif number.is_integer() and 0 < number < 2**16:
            self._stored, self.white = np.dtype("u1" if number < 256 else ">u2"), int(number)
        else:
            raise BadPicture(f"the PPM's header gives {number:g} as its largest value")
        self.dtype, self.is_ordinary = self._stored.newbyteorder("="), self._stored.itemsize == 1
        self._bits = 1 if self._is_bitmap else 8 * self._stored.itemsize

    def ranges(self, region: Region) -> Ranges:
        if self._is_text:
            return np.array([self._start]), np.array([self.file.size - self._start])
        top, _, height, _ = region
        first = self.height - top - height if self._is_float else top  # floats are stored from the bottom up
        return np.array([self._start + first * self._row_bytes]), np.array([height * self._row_bytes])

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        _, left, height, width = region
        if self._is_text:
            values = cropped(self._parsed(data.tobytes()), region)
        else:
            rows = unpacked(data.reshape(height, -1), self.width * self.channels, self._bits, self._stored)
            values = rows.reshape(height, self.width, -1)[:: -1 if self._is_float else 1, left : left + width]
        if mask or not self.is_ordinary:
            return values
        return as_rgb(stretched(1 - values if self._is_bitmap else values, self.white or 255))  # a set bit is black

    def _parsed(self, text: bytes) -> Array:
        text, count = _COMMENT.sub(b" ", text), self.height * self.width * self.channels
        with decoding("PPM"):
            if self._is_bitmap:
                values = np.frombuffer(b"".join(text.split())[:count], np.uint8).astype(np.int64) - ord("0")
            else:
                values = np.array(text.split(maxsplit=count)[:count], np.int64)
        if len(values) < count:
            raise BadPicture(f"the PPM is truncated: it has {len(values):,} of its {count:,} values")
        if values.min() < 0 or values.max() > (self.white or 0):
            raise BadPicture(f"the PPM is damaged: not all of its values lie between 0 and {self.white}")
        return values.astype(self.dtype).reshape(self.height, self.width, -1)
