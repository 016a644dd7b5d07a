"""JPEG 2000. Pillow shifts values to fill 8 or 16 bits, which is undone here. imagecodecs reads what it would cut."""

import struct
from collections.abc import Iterator

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.pictures import pillow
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
from indexers.codecs.pictures.samples import through_palette

_CODESTREAM, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_SIZES = struct.Struct(">8x4I16xH")
_CMYK = b"\1\0\0\0\0\0\x0c"
_MOST_PADDING = 2**12
_OPACITIES = (1, 2)  # plain and premultiplied


class Jpeg2000(PictureReader):
    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        self._boxes: dict[bytes, bytes] = {}
        self._start, self._end, self._codecs = 0, file.size, None
        with decoding("JPEG2000"):
            if file.read(0, 4) != _CODESTREAM:
                self._find_boxes()
            right, bottom, left, top, self._count = _SIZES.unpack(file.read(self._start, _SIZES.size))
            precisions = file.read(self._start + _SIZES.size, 3 * self._count)[::3]
            self.height, self.width, self._bits = bottom - top, right - left, max(one % 128 + 1 for one in precisions)
            self._has_alpha = self._count in (2, 4) and (not self._start or self._names_opacity())
        boxed_size = struct.unpack(">II", self._boxes.get(b"ihdr", b"")[:8].ljust(8))
        if self._start and boxed_size != (self.height, self.width):
            raise BadPicture("the JPEG 2000 is damaged: its two headers give different sizes")
        self._is_signed, is_cmyk = max(precisions) >= 128, self._boxes.get(b"colr") == _CMYK
        self.colours = {1: 1, 3: 3}.get(self._count - self._has_alpha, 0)
        self.is_ordinary = self._bits <= 8 and not self._is_signed and (bool(self.colours) or is_cmyk)
        self.channels = (self.colours or 3) if self.is_ordinary else self._count
        self._palette = self._read_palette()
        if len(set(precisions[: self.channels])) > 1 or self._bits > 31:
            raise BadPicture(
                "a JPEG 2000 whose components differ in type, or have over 31 bits, is not supported", CONVERT
            )
        itemsize = 1 if self._bits <= 8 else 2 if self._bits <= 16 else 4
        self.dtype, self.white = np.dtype(f"{'i' if self._is_signed else 'u'}{itemsize}"), 2**self._bits - 1
        if self._count > 4 or self._bits > (16 if self._count == 1 else 8):
            self._codecs = rare_codecs(f"a JPEG 2000 with {self._count} component(s) of {self._bits} bits")

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        codestream = data[self._start : self._end]
        if _END not in codestream[-_MOST_PADDING:].tobytes():
            raise BadPicture(f"the JPEG 2000 is truncated: its {self.file.size:,} bytes do not end with the end marker")
        if self._codecs:
            with decoding("JPEG2000"):
                return cropped(np.atleast_3d(self._codecs.jpeg2k_decode(data, planar=False)), region)
        if self.is_ordinary and self._palette is None:
            shown = cropped(np.atleast_3d(pillow.decode(data.data, "JPEG2000", mask)), region)
            return shown >> (8 - self._bits) if mask else shown
        values = cropped(self._components(codestream), region)[..., : self.channels]
        return values if mask or self._palette is None else through_palette(values[..., 0], self._palette)

    def extras(self, mask: bool) -> Extras:
        colours = self._boxes.get(b"colr", b"")
        other: tuple[str, ...] = ("CMYK colours",) if colours == _CMYK and self.is_ordinary else ()
        other += ("palette",) if mask and self._palette is not None else ()
        return Extras(self._has_alpha and self.is_ordinary, profile=usable_profile(colours[3:]), other=other)

    def alpha(self) -> Array:
        return self._components(np.frombuffer(self.file.read(self._start, self._end - self._start), np.uint8))[..., -1]

    def _components(self, codestream: Bytes) -> Array:
        """The stored values. Pillow is given the bare codestream, as it misreads the depth in the boxes around it."""
        with pillow.opened(codestream.data, "JPEG2000") as image:
            shifted = np.atleast_3d(np.asarray(pillow.loaded(image)))
        values = shifted >> (8 * shifted.itemsize - self._bits)
        return np.asarray((values - 2 ** (self._bits - 1)).view(self.dtype) if self._is_signed else values)

    def _find_boxes(self) -> None:
        for kind, start, end in self._walk(0, self.file.size):
            if kind == b"jp2h":
                for inner, first, last in self._walk(start, end):
                    self._boxes.setdefault(inner, self.file.read(first, last - first))
            elif kind == b"jp2c":
                self._start, self._end = start, end
                return
        raise BadPicture("the JPEG 2000 is truncated or damaged: it has no codestream")

    def _walk(self, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
        """The kind of each box, and where its content starts and ends."""
        while at + 8 <= end:
            head = self.file.read(at, 16)
            length, start = int.from_bytes(head[:4]) or end - at, at + 8
            if length == 1:
                length, start = int.from_bytes(head[8:]), at + 16
            if at + length < start:
                return
            yield head[4:8], start, min(at + length, end)
            at += length

    def _names_opacity(self) -> bool:
        return any(kind in _OPACITIES for _, kind, _ in struct.iter_unpack(">3H", self._boxes.get(b"cdef", b"")[2:]))

    def _read_palette(self) -> Array | None:
        if (box := self._boxes.get(b"pclr")) is None:
            return None
        count, columns = int.from_bytes(box[:2]), int.from_bytes(box[2:3])
        is_plain = set(box[3 : 3 + columns]) == {7} and len(box) >= 3 + columns * (count + 1)  # of 8 bits
        if not (is_plain and self.is_ordinary and self.channels == 1) or self._boxes.get(b"colr") == _CMYK:
            raise BadPicture("a JPEG 2000 whose palette is not of 8-bit grey or RGB is not supported", CONVERT)
        entries = np.frombuffer(box, np.uint8, count * columns, 3 + columns).reshape(count, columns)
        return entries[:, [0, 1, 2] if columns >= 3 else [0, 0, 0]]
