"""One picture: its format, its bytes wherever they lie, and the reader of its regions.

Each format has a `PictureReader`. That of a JPEG serves only for its extras, since `codecs.jpeg` decodes it.

A picture's file is read whole unless it is large: from 64 MiB, or from 1 MiB if its suffix is that of TIFF, BMP or PPM.
Of a large file in those formats a crop reads only the tiles, strips or rows under it, and a large PNG is read a piece
at a time.
"""

import importlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from indexers.base import limits
from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture, DataError, is_shortage
from indexers.base.extras import how_to_install
from indexers.base.limits import Limit
from indexers.storage.files import File, FileSet

CONVERT = "Save it as a PNG, or as a TIFF with deflate."

# By Pillow's names. Its other formats have no signature to trust, hold no pixels, or run another program.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
    "PPM": rb"P[1-6fF]\s+(?:#|\d+\s)",
    "QOI": rb"qoif",
    "DDS": rb"DDS \x7c\0\0\0",
    "PSD": rb"8BPS\0\x01",
    "ICO": rb"\0\0\x01\0[^\0]\0...\0[\0\x01]\0",
    "PCX": rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]",
    "SUN": rb"\x59\xa6\x6a\x95",
}
FORMATS = tuple(_SIGNATURES)
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), rule) for name, rule in _SIGNATURES.items()), re.DOTALL)

Region = tuple[int, int, int, int]  # top, left, height, width
Ranges = tuple[Array, Array]  # int64 offsets and sizes

# The module and class of each format's reader. Pillow gives the stored values of the others by itself.
_READERS = {
    "PNG": ("png", "Png"),
    "TIFF": ("tiff", "Tiff"),
    "PPM": ("netpbm", "Netpbm"),
    "BMP": ("bmp", "Bmp"),
    "JPEG2000": ("jpeg2000", "Jpeg2000"),
    "AVIF": ("pillow", "Avif"),
    "DDS": ("pillow", "Dds"),
    "ICO": ("pillow", "Ico"),
    "PSD": ("pillow", "Psd"),
    "SGI": ("pillow", "Sgi"),
}
_SIGNATURE_BYTES = 512

_SMALLEST_LARGE = 2**20
_SMALLEST_LARGE_OF_ANY_NAME = 2**26
# Only a hint at the format, which spares a look into every large JPEG.
_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".svs", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm"})
_MOST_KEPT = 256
_READ_AHEAD = 2**22


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turn whatever a library raises about a picture of this format into a BadPicture."""
    try:
        yield
    except (BadPicture, DataError, MemoryError):
        raise
    except Exception as error:
        if is_shortage(error) or str(error).startswith("out of memory"):  # the second is Pillow's
            raise
        raise BadPicture(f"the {name} picture cannot be decoded ({error})") from error


def check_limit(limit: Limit, amount: int) -> None:
    """Raise a BadPicture if an amount is over a limit."""
    try:
        limit.check(amount)
    except DataError as error:
        raise BadPicture(error.cause, error.advice) from None


def rare_codecs(picture: str) -> Any:
    """The module imagecodecs. Without it, a BadPicture says that the `picture`, such as "a 10-bit AVIF", needs it."""
    try:
        return importlib.import_module("imagecodecs")
    except ImportError:
        cause = f"{picture} can be read exactly only with imagecodecs"
        raise BadPicture(cause, how_to_install("tiff")) from None


def picture_format(head: bytes | memoryview) -> str | None:
    """The name of the format that some bytes begin like."""
    match = _ANY.match(head)
    return match.lastgroup if match else None


def is_picture(head: bytes) -> bool:
    return picture_format(head) is not None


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


class PictureReader(ABC):
    """The reader of one picture, whose header is checked at once. Threads may share it.

    An ordinary picture has unsigned grey or colour of up to 8 bits. As an image it gives the RGB of Pillow's
    `convert("RGB")`: white is 255, alpha is dropped, and colour profiles are ignored. Any other picture, and any mask,
    gives the values that are stored, never scaled. Any method raises BadPicture for what cannot be read exactly.
    """

    height: int
    width: int
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    channels: int  # as a mask
    is_ordinary = True
    colours = 0  # 1 or 3 if a picture that is not ordinary is grey or RGB, with no other channel but alpha
    white: int | None = None  # the value of white, if the header states one
    block_rows: int | None = None  # how many rows are decoded together; None for all

    def __init__(self, file: "PictureFile") -> None:
        self.file = file

    def check_flat(self) -> None:  # noqa: B027
        """Raise BadPicture for a file that is sound, but can only be read as a volume."""

    def ranges(self, region: Region) -> Ranges:
        """The bytes that `decode` must be given."""
        return np.zeros(1, np.int64), np.array([self.file.size])

    @abstractmethod
    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        """A region as (height, width, channels), from the bytes of `ranges` laid end to end. It may be any view."""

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
        self.stacks: dict[str, Any] = {}  # its `Stack` for each declaration of axes, once it is parsed

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> bytes:
        """The `nbytes` at an offset, or fewer at the end."""

    @abstractmethod
    def stream(self) -> BinaryIO: ...

    def long_stream(self) -> BinaryIO:
        """A stream for reading much of the picture, which may fetch ahead."""
        return self.stream()

    def gather(self, ranges: Ranges) -> Bytes:
        """The bytes of some ranges, laid end to end."""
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

    def truncated(self) -> BadPicture:
        """The error for a picture whose header tells of more bytes than there are."""
        return BadPicture(f"the {self.format} is truncated: it ends early, after {self.size:,} bytes")

    def open(self) -> PictureReader:
        """The reader of its format, which has parsed the header."""
        module, name = _READERS.get(self.format, ("pillow", "ByPillow"))
        reader: PictureReader = getattr(importlib.import_module(f"indexers.codecs.pictures.{module}"), name)(self)
        if not (0 < reader.height < 2**31 and 0 < reader.width < 2**31):
            raise BadPicture(f"the {self.format} header gives a size of {reader.width}x{reader.height}")
        return reader


class InMemory(PictureFile):
    """A picture whose bytes have been read."""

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
    """A picture in an open file."""

    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self._file = file

    def read(self, offset: int, nbytes: int) -> bytes:
        return self._file.read(offset, nbytes)

    def stream(self) -> BinaryIO:
        return self._file.stream()


def no_ranges() -> Ranges:
    """The ranges of a reader that fetches its bytes as it decodes: none."""
    return np.empty(0, np.int64), np.empty(0, np.int64)


def cropped(pixels: Array, region: Region) -> Array:
    top, left, height, width = region
    return pixels[top : top + height, left : left + width]


def usable_profile(profile: bytes | None) -> bytes | None:
    """An ICC profile, if it describes the colours that are delivered."""
    return profile if profile and profile[16:20] in (b"RGB ", b"GRAY") else None


def is_large(path: str, size: int) -> bool:
    """Whether a picture's file is too large to read whole for each crop."""
    if size >= _SMALLEST_LARGE_OF_ANY_NAME:
        return True
    return size >= _SMALLEST_LARGE and os.path.splitext(path)[1].lower() in _SUFFIXES


class _Member(File):
    """A file of a set, which is opened and checked for each read."""

    def __init__(self, files: FileSet, number: int) -> None:
        super().__init__(files.paths[number], int(files.sizes[number]), -1)
        self.files, self.number = files, number

    def read_into(self, offset: int, out: Bytes) -> None:
        if len(out):
            self.read_ranges(np.array([offset]), np.array([len(out)]), out)

    def read_ranges(self, offsets: Array, sizes: Array, out: Bytes) -> None:
        self.files.read_ranges(np.full(len(offsets), self.number), offsets, sizes, out, sizes.cumsum() - sizes)


class LargeFile(InFile):
    """A picture of which only the parts under a crop are read. Its header is parsed once."""

    _file: _Member

    def __init__(self, files: FileSet, number: int) -> None:
        super().__init__(_Member(files, number))
        self.files, self.path = files, files.paths[number]
        self._reader: PictureReader | None = None

    def open(self) -> PictureReader:
        self._reader = self._reader or super().open()
        return self._reader

    def whole(self) -> bytes:
        limits.RECORD_BYTES.check(self.size, path=self.path)
        return self.read(0, self.size)

    def long_stream(self) -> BinaryIO:
        return io.BufferedReader(self.stream(), _READ_AHEAD)  # type: ignore[type-var]

    def _gather(self, offsets: Array, sizes: Array) -> Bytes:
        out, present = np.empty(sizes.sum(), np.uint8), sizes > 0
        self._file.read_ranges(offsets[present], sizes[present], out)
        return out


class LargeFiles:
    """The large picture files of a set. Those that were met last are kept, so that their headers are parsed once."""

    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._kept: dict[int, LargeFile] = {}

    def __reduce__(self) -> tuple[type["LargeFiles"], tuple[FileSet]]:
        return LargeFiles, (self._files,)

    def among(self, numbers: Array) -> dict[int, LargeFile]:
        """Those of these files that are to be read only under each crop, by their place in `numbers`."""
        files = self._files
        places = np.flatnonzero(files.sizes[numbers] >= _SMALLEST_LARGE).tolist()
        places = [place for place in places if is_large(files.paths[numbers[place]], files.sizes[numbers[place]])]
        found = files.map(self._opened, numbers[places].tolist()) if places else []
        return {place: file for place, file in zip(places, found, strict=True) if file}

    def _opened(self, number: int) -> LargeFile | None:
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        file = self._kept.setdefault(number, LargeFile(self._files, number))
        with suppress(BadPicture):  # it is raised again where the pixels are asked for
            if file.format == "JPEG":
                return None
            file.open()
        return file
