"""Picture files that are too large to read whole for each crop."""

import io
import os
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from indexers import limits
from indexers.access.files import File, FileSet
from indexers.arena import Array, Bytes
from indexers.images.errors import BadPicture
from indexers.images.readers import InFile, Reader

SMALLEST = 2**20
_SMALLEST_OF_ANY_NAME = 2**26
# Only a hint at the format, which spares a look into every large JPEG.
_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".svs", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm"})
_MOST_KEPT = 256
_READ_AHEAD = 2**22


def is_large(path: str, size: int) -> bool:
    return size >= _SMALLEST_OF_ANY_NAME or (size >= SMALLEST and os.path.splitext(path)[1].lower() in _SUFFIXES)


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
    """Its header is parsed once."""

    _file: _Member

    def __init__(self, files: FileSet, number: int) -> None:
        super().__init__(_Member(files, number))
        self.files, self.path = files, files.paths[number]
        self._reader: Reader | None = None

    def open(self) -> Reader:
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
    """The large files of a set that were met last."""

    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._kept: dict[int, LargeFile] = {}

    def __reduce__(self) -> tuple[type["LargeFiles"], tuple[FileSet]]:
        return LargeFiles, (self._files,)

    def among(self, numbers: Array) -> dict[int, LargeFile]:
        """Those of these files that are left unread for now, by their place."""
        files = self._files
        places = np.flatnonzero(files.sizes[numbers] >= SMALLEST).tolist()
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
