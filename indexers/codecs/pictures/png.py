"""PNG, decoded a few rows at a time, so that a crop takes memory in proportion to itself."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from indexers.base import limits
from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.pictures.readers import (
    Extras,
    PictureFile,
    PictureReader,
    Ranges,
    Region,
    no_ranges,
    usable_profile,
)
from indexers.codecs.pictures.samples import (
    PIECE_BYTES,
    Inflater,
    as_rgb,
    copy_pixels,
    stretched,
    through_palette,
    unpacked,
)

_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_SAMPLES = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_DEPTHS = {_GREY: (1, 2, 4, 8, 16), _PALETTE: (1, 2, 4, 8)}  # the others have 8 or 16 bits
_HEADER_END = 33
# The first row and column of each pass over the picture, and its steps down and across.
_WHOLE = ((0, 0, 1, 1),)
_ADAM7 = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_ORIENTING_TEXTS = ("Raw profile type exif", "XML:com.adobe.xmp")


class Png(PictureReader):
    """A PNG, of which every row is inflated wherever a crop lies, so that damage is always found."""

    block_rows = 1

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        head = file.read(0, _HEADER_END)
        if len(head) < _HEADER_END:
            raise BadPicture("the PNG is truncated: it ends inside its header")
        kind, self.width, self.height, self.bits, self._type, interlaced, crc = struct.unpack(">12x4sIIBB2xBI", head)
        known = self._type in _SAMPLES and self.bits in _DEPTHS.get(self._type, (8, 16))
        if kind != b"IHDR" or not known or zlib.crc32(head[12:29]) != crc:
            raise BadPicture("the PNG's header is damaged")
        self.samples, self._passes = _SAMPLES[self._type], _ADAM7 if interlaced else _WHOLE
        self.channels = self.colours = 3 if self.samples >= 3 else 1
        if self.bits == 16:
            self.dtype, self.channels, self.is_ordinary = np.dtype(np.uint16), self.samples, False

    def ranges(self, region: Region) -> Ranges:
        return no_ranges()

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        (values,) = self._values(region, region[2])
        return self._delivered(values, mask)

    def blocks(self, rows: int, mask: bool) -> Iterator[Array]:
        return (self._delivered(values, mask) for values in self._values((0, 0, self.height, self.width), rows))

    def extras(self, mask: bool) -> Extras:
        found = self._chunks(b"tRNS", b"acTL", b"iCCP")
        alpha = b"tRNS" in found or (self.is_ordinary and self._type in (_GREY_ALPHA, _RGBA))
        frames = int.from_bytes(found.get(b"acTL", b"")[:4]) > 1
        profile = usable_profile(_inflated(found.get(b"iCCP", b"").partition(b"\0")[2][1:]))
        other = ("palette",) if mask and self._type == _PALETTE else ()
        return Extras(alpha, self.orientation(), frames, profile, other)

    def orientation(self) -> int:
        info: dict[str, bytes | str] = {}
        with self.file.long_stream() as stream, suppress(BadPicture):  # damage is for decoding to report
            for kind, length in _walk(stream, self.file):
                if kind == b"eXIf":
                    info["exif"] = b"".join(_content(stream, kind, length))
                elif kind in (b"tEXt", b"zTXt", b"iTXt"):
                    info |= _orienting_text(kind, b"".join(_content(stream, kind, length)))
        if not info:
            return 1
        from indexers.codecs.pictures import pillow

        return pillow.orientation_in(info)

    def alpha(self) -> Array:
        (values,) = self._values((0, 0, self.height, self.width), self.height)
        if self._type in (_GREY_ALPHA, _RGBA):
            return values[..., -1]
        listed = self._chunks(b"tRNS").get(b"tRNS", b"")
        if self._type == _PALETTE:
            return np.frombuffer(listed.ljust(256, b"\xff"), np.uint8)[values[..., 0]]
        clear = np.frombuffer(listed.ljust(6, b"\0"), ">u2", self.samples)
        return np.where((values == clear).all(axis=2), np.uint8(0), np.uint8(255))

    def _delivered(self, values: Array, mask: bool) -> Array:
        if mask or not self.is_ordinary:
            return values[..., : self.channels]
        if self._type != _PALETTE:
            return as_rgb(stretched(values, 2**self.bits - 1))
        palette = self._chunks(b"PLTE").get(b"PLTE")
        if not palette:
            raise BadPicture("the PNG is damaged: its palette is missing")
        return through_palette(values[..., 0], np.frombuffer(palette, np.uint8, len(palette) // 3 * 3).reshape(-1, 3))

    def _values(self, region: Region, step: int) -> Iterator[Array]:
        """The stored samples of a region, `step` rows at a time."""
        top, left, height, width = region
        passes, skipped = [], 0
        for lattice in self._passes:
            if lattice[0] < self.height and lattice[1] < self.width:
                passes.append(_Pass(self, lattice, left, left + width, skipped))
                skipped += passes[-1].nbytes
        for first in range(top, top + height, step):
            out = np.empty((min(step, top + height - first), width, self.samples), self.dtype)
            for one in passes:
                one.fill(out, first)
            if first + step >= top + height:
                passes[-1].finish()
            yield out

    def _chunks(self, *kinds: bytes) -> dict[bytes, bytes]:
        """The content of the chunks of these kinds that come before the pixels."""
        found = {}
        with self.file.stream() as stream:
            for kind, length in _walk(stream, self.file):
                if kind == b"IDAT":
                    break
                if kind in kinds:
                    found[kind] = b"".join(_content(stream, kind, length))
        return found


class _Pass:
    """The decoder of one pass over the picture, of which an interlaced PNG has seven and any other has one.

    It gives only the columns from `left` to before `right`. Its rows start `skipped` bytes into the inflated pixels.
    """

    def __init__(self, png: Png, lattice: tuple[int, int, int, int], left: int, right: int, skipped: int) -> None:
        first_row, first_column, down, across = lattice
        self._png, self._rows, self._done = png, range(first_row, png.height, down), 0
        self._columns = slice(len(range(first_column, left, across)), len(range(first_column, right, across)))
        self._places = slice(first_column + self._columns.start * across - left, None, across)
        pixel_bits = png.bits * png.samples
        self._row_bytes = 1 + -(-len(range(first_column, png.width, across)) * pixel_bits // 8)
        self._pixel_bytes = max(pixel_bits // 8, 1)
        self._above = np.zeros(self._pixel_bytes + -(-self._columns.stop * pixel_bits // 8), np.uint8)
        self.nbytes = len(self._rows) * self._row_bytes
        self._inflater = Inflater(_compressed_pixels(png.file), "PNG")
        self._inflater.skip(skipped)

    def fill(self, out: Array, top: int) -> None:
        """Put this pass's pixels into the picture's rows from `top` on, which lie below those filled so far."""
        png, start, down = self._png, self._rows.start, self._rows.step
        first, end = len(range(start, top, down)), len(range(start, top + len(out), down))
        while self._done < end:
            done, wanted = self._done, self._done >= first
            rows = self._next_rows(min(max(PIECE_BYTES // self._row_bytes, 1), (end if wanted else first) - done))
            if wanted and self._columns.start < self._columns.stop:
                values = unpacked(rows, self._columns.stop * png.samples, png.bits, png.dtype.newbyteorder(">"))
                places = out[self._rows[done] - top :: down][: len(rows), self._places]
                copy_pixels(values.reshape(len(rows), -1, png.samples)[:, self._columns], places)

    def finish(self) -> None:
        self._inflater.skip(self.nbytes - self._done * self._row_bytes)
        self._inflater.finish()

    def _next_rows(self, count: int) -> Bytes:
        from indexers.codecs.pictures.png_rows import unfilter

        filtered = np.frombuffer(self._inflater.read(count * self._row_bytes), np.uint8).reshape(count, -1)
        rows = np.empty((count + 1, len(self._above)), np.uint8)
        rows[0], rows[:, : self._pixel_bytes] = self._above, 0
        if not unfilter(filtered, rows, self._pixel_bytes):
            raise BadPicture("the PNG is damaged: a row has an unknown filter")
        self._above, self._done = rows[-1], self._done + count
        return rows[1:, self._pixel_bytes :]


def _walk(stream: BinaryIO, file: PictureFile) -> Iterator[tuple[bytes, int]]:
    """The kind and length of each chunk after the header, with the stream at its content."""
    at, kind = _HEADER_END, b""
    while kind != b"IEND":
        stream.seek(at)
        head = stream.read(8)
        length, previous, kind = int.from_bytes(head[:4]), kind, head[4:]
        at += 12 + length
        after_pixels = previous == b"IDAT" and kind != b"IDAT"
        if len(head) < 8 or (at > file.size and not after_pixels):
            raise file.truncated()
        yield kind, length


def _content(stream: BinaryIO, kind: bytes, length: int) -> Iterator[bytes]:
    """A chunk in pieces. Its checksum is checked before the last is given."""
    start, crc = stream.tell() - 8, zlib.crc32(kind)
    while length > PIECE_BYTES:
        piece = stream.read(PIECE_BYTES)
        if not piece:
            break
        length, crc = length - len(piece), zlib.crc32(piece, crc)
        yield piece
    piece = stream.read(min(length, PIECE_BYTES))
    if zlib.crc32(piece, crc).to_bytes(4) != stream.read(4):
        raise BadPicture(f"the PNG is damaged: the chunk at byte {start:,} fails its checksum")
    yield piece


def _compressed_pixels(file: PictureFile) -> Iterator[bytes]:
    begun = False
    with file.long_stream() as stream:
        for kind, length in _walk(stream, file):
            if kind == b"IDAT":
                begun = True
                yield from _content(stream, kind, length)
            elif begun:
                return


def _orienting_text(kind: bytes, content: bytes) -> dict[str, str]:
    """The text of a chunk by its key, if it is one in which some programs keep the orientation."""
    key, _, text = content.partition(b"\0")
    if key.decode("latin-1") not in _ORIENTING_TEXTS:
        return {}
    if kind == b"zTXt":
        text = _inflated(text[1:])
    elif kind == b"iTXt":
        compressed, text = text[:1] != b"\0", text[2:].split(b"\0", 2)[-1]
        text = _inflated(text) if compressed else text
    return {key.decode(): text.decode("latin-1")}


def _inflated(data: bytes) -> bytes:
    """A chunk's content, or nothing if that is damaged or absurdly long, since the pixels do not depend on it."""
    stream = zlib.decompressobj()
    with suppress(zlib.error):
        content = stream.decompress(data, limits.HEADER_BYTES.value)
        return content if stream.eof else b""
    return b""
