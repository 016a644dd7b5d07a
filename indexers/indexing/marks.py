"""Marks: checksums that tell a file that was rewritten from one that only got a new mode, owner or link."""

import zlib
from dataclasses import dataclass

import numpy as np

from indexers import formats
from indexers.access.files import File
from indexers.arena import Array
from indexers.errors import DataError, Unavailable
from indexers.indexing.store import Kind, scan_checksum

PIECE_BYTES = 2**14
_LARGE_BYTES = 2**18  # below this, further reads would slow the scan of a folder on a network disk


def mark_of(file: File, head: bytes, kind: Kind, numbers: Array) -> int:
    """A checksum of the file's scan in the low 32 bits, and above them one of some of its bytes, which is never 0.

    head: the file's first PIECE_BYTES.
    """
    checksum = zlib.crc32(head)
    if file.size >= _LARGE_BYTES:
        for offset in (file.size // 2, file.size - PIECE_BYTES):
            checksum = zlib.crc32(file.read(offset, PIECE_BYTES), checksum)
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
        kind, numbers = Kind(self.format, False, scan.layout), np.asarray(scan.numbers, np.int64)
        now = mark_of(file, file.read(0, PIECE_BYTES), kind, numbers)
        mark = int(self.marks[number])
        return mark == (now if mark >> 32 else now & 0xFFFFFFFF)  # an index of version 1 knows only the scan
