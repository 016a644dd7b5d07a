"""Marks: checksums that tell a file that was rewritten from one that only got a new mode, owner or link."""

import zlib
from dataclasses import dataclass

import numpy as np

from indexers import formats
from indexers.access.files import File
from indexers.arena import Array
from indexers.errors import DataError, Unavailable
from indexers.indexing.store import Kind, scan_checksum

_PIECE_BYTES = 2**14
_LARGE_BYTES = 2**18  # below this, further reads would slow the scan of a folder on a network disk


def mark_of(file: File, kind: Kind, numbers: Array) -> int:
    """A checksum of the file's scan in the low 32 bits, and above them one of some of its bytes, which is never 0."""
    offsets = [0] if file.size < _LARGE_BYTES else [0, file.size // 2, file.size - _PIECE_BYTES]
    checksum = 0
    for offset in offsets:
        checksum = zlib.crc32(file.read(offset, _PIECE_BYTES), checksum)
    return (checksum >> 1 | 1) << 32 | scan_checksum(kind, numbers)


@dataclass(frozen=True)
class Marks:
    """The marks of a source's files, as they were indexed."""

    format: str
    marks: Array

    def is_same(self, number: int, file: File) -> bool:
        """Whether the file still has its mark. It is scanned again."""
        try:
            scan = formats.load(self.format).scan(file, True)
        except Unavailable:
            raise
        except DataError:
            return False
        now = mark_of(file, Kind(self.format, False, scan.layout), np.asarray(scan.numbers, np.int64))
        mark = int(self.marks[number])
        return mark == (now if mark >> 32 else now & 0xFFFFFFFF)  # an index of version 1 knows only the scan
