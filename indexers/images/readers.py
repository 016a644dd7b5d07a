"""What every picture format but JPEG provides: a reader of one picture's regions."""

import importlib
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from indexers.access.files import File
from indexers.arena import Array, Bytes
from indexers.images.errors import BadPicture
from indexers.images.signature import picture_format

Region = tuple[int, int, int, int]  # top, left, height, width
Ranges = tuple[Array, Array]  # int64 offsets and sizes

# The module and class of each format's reader. Pillow gives the stored values of the others by itself.
_READERS = {
    "PNG": ("png", "Png"),
    "TIFF": ("tiff", "Tiff"),
    "PPM": ("netpbm", "Netpbm"),
    "BMP": ("bmp", "Bmp"),
    "JPEG2000": ("jpeg2000", "Jpeg2000"),
    "AVIF": ("pillow_formats", "Avif"),
    "DDS": ("pillow_formats", "Dds"),
    "ICO": ("pillow_formats", "Ico"),
    "PSD": ("pillow_formats", "Psd"),
    "SGI": ("pillow_formats", "Sgi"),
}
_SIGNATURE_BYTES = 512


class Extras(NamedTuple):
    """What a picture holds beyond the pixels that are delivered.

    alpha: whether it has transparency that decoding drops.
    orientation: its EXIF orientation, which is applied only on request. 1 for a TIFF, whose own is always applied.
    frames: whether there are further frames or pages.
    profile: its ICC profile, if that describes RGB or grey.
    other: a noun for anything else, such as "CMYK colours".
    """

    alpha: bool = False
    orientation: int = 1
    frames: bool = False
    profile: bytes | None = None
    other: tuple[str, ...] = ()


class Reader(ABC):
    """One picture, whose header is read and checked at once. Threads may share it. All raise BadPicture.

    An ordinary picture has unsigned grey or colour of up to 8 bits. As an image it gives RGB, as a viewer shows it.
    Any other picture, and any mask, gives the values that are stored.
    """

    height: int
    width: int
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    channels: int  # as a mask
    is_ordinary = True
    colours = 0  # of a picture that is not ordinary: 1 or 3 if it has that many channels of light, and at most alpha
    white: int | None = None  # where the header states that it is not the dtype's largest value
    block_rows: int | None = None  # how many rows are decoded together; None for all

    def __init__(self, file: "PictureFile") -> None:
        self.file = file

    def ranges(self, region: Region) -> Ranges:
        """The bytes that `decode` must be given."""
        return np.zeros(1, np.int64), np.array([self.file.size])

    @abstractmethod
    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        """(height, width, channels), from the bytes of `ranges` laid end to end. It may be a view, in any order."""

    def extras(self, mask: bool) -> Extras:
        return Extras()

    def alpha(self) -> Array:
        """The (height, width) transparency of a picture whose extras say that it has some."""
        raise BadPicture("the picture has no transparency")

    def orientation(self) -> int:
        return self.extras(False).orientation

    def read(self, region: Region, mask: bool) -> Array:
        return self.decode(region, self.file.gather(self.ranges(region)), mask)

    def blocks(self, rows: int, mask: bool) -> Iterator[Array]:
        """The whole picture from top to bottom, about `rows` at a time, with nothing decoded twice."""
        unit = self.block_rows or self.height
        rows = max(rows // unit, 1) * unit
        for top in range(0, self.height, rows):
            yield self.read((top, 0, min(rows, self.height - top), self.width), mask)


class PictureFile(ABC):
    """The bytes of one picture, wherever they lie."""

    def __init__(self, size: int) -> None:
        self.size = size

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> bytes:
        """Up to `nbytes`: fewer only at the end."""

    @abstractmethod
    def stream(self) -> BinaryIO: ...

    def long_stream(self) -> BinaryIO:
        """A stream that is going to be read far."""
        return self.stream()

    def gather(self, ranges: Ranges) -> Bytes:
        """Some ranges laid end to end."""
        offsets, sizes = ranges
        if not len(offsets):
            return np.empty(0, np.uint8)
        firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + sizes)[:-1]))
        return self._gather(offsets[firsts], np.add.reduceat(sizes, firsts))

    def _gather(self, offsets: Array, sizes: Array) -> Bytes:
        return np.frombuffer(b"".join(map(self.read, offsets.tolist(), sizes.tolist())), np.uint8)

    @cached_property
    def format(self) -> str:
        head = self.read(0, _SIGNATURE_BYTES)
        if name := picture_format(head):
            return name
        raise BadPicture(f"this is no picture: it starts with {head[:16]!r}" if head else "the picture is empty")

    def open(self) -> Reader:
        """A JPEG's reader serves only for its extras."""
        module, name = _READERS.get(self.format, ("pillow", "ByPillow"))
        reader: Reader = getattr(importlib.import_module(f"indexers.images.{module}"), name)(self)
        if not (0 < reader.height < 2**31 and 0 < reader.width < 2**31):
            raise BadPicture(f"the {self.format} header gives a size of {reader.width}x{reader.height}")
        return reader


class InMemory(PictureFile):
    def __init__(self, data: bytes | memoryview) -> None:
        super().__init__(len(data))
        self.data = memoryview(data)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self.data[offset : offset + nbytes].tobytes()

    def stream(self) -> BinaryIO:
        return io.BytesIO(self.data)

    def _gather(self, offsets: Array, sizes: Array) -> Bytes:
        spans = zip(offsets.tolist(), sizes.tolist(), strict=True)
        pieces = [self.data[offset : offset + size] for offset, size in spans]
        return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), np.uint8)


class InFile(PictureFile):
    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self._file = file

    def read(self, offset: int, nbytes: int) -> bytes:
        return self._file.read(offset, nbytes)

    def stream(self) -> BinaryIO:
        return self._file.stream()


def no_ranges() -> Ranges:
    """For a reader that fetches its bytes as it decodes."""
    return np.empty(0, np.int64), np.empty(0, np.int64)


def cropped(pixels: Array, region: Region) -> Array:
    top, left, height, width = region
    return pixels[top : top + height, left : left + width]


def usable_profile(profile: bytes | None) -> bytes | None:
    """An ICC profile, if it describes the colours that are delivered."""
    return profile if profile and profile[16:20] in (b"RGB ", b"GRAY") else None
