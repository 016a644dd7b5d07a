"""The structure of a FITS file: its HDUs, the columns of binary tables, and checksums."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from indexers.base.arena import Bytes
from indexers.codecs.cards import Header, padded
from indexers.formats.arrays.series import NO_CHECKSUM
from indexers.storage.files import File

# How a binary table stores a value, by the letter of its TFORM. A pointer into the heap is a count and an offset.
NUMBER_TYPES = {"B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}
POINTER_TYPES = {"P": ">u4", "Q": ">u8"}
CELL_TYPES = NUMBER_TYPES | {"L": "u1", "X": "u1", "A": "u1", "C": ">c8", "M": ">c16"}

RENEW_DATASUM = (
    "Copy the file again. If it was edited and its DATASUM left stale, renew that with astropy's "
    "`fitscheck --force --write`"
)

_TFORM = re.compile(r"(\d{0,12})([PQ]?)([LXBIJKAEDCM])")
_SUM_CHUNK_BYTES = 2**20


class Hdu(NamedTuple):
    """One header with its data, which is `nbytes` long without its padding.

    kind: "image", "compressed image", "table", "empty", "random groups", or "NAME extension" for any other.
    """

    header: Header
    kind: str
    offset: int
    data_offset: int
    nbytes: int

    @property
    def checksum(self) -> int:
        """The sum that DATASUM states, or NO_CHECKSUM."""
        text = self.header.text("DATASUM")
        return int(text) if text.isascii() and text.isdigit() and int(text) < 2**32 else NO_CHECKSUM


def hdus_of(file: File) -> Iterator[Hdu]:
    """A file's HDUs, up to a DataError for one that is damaged or cut short."""
    offset = 0
    for number in itertools.count():
        header = Header.read(file, offset, f"HDU {number}")
        bitpix, shape = header.bitpix("BITPIX"), header.shape("NAXIS")
        kind = _extension_kind(header, shape) if number else _primary_kind(header, shape)
        data_offset, nbytes = offset + padded(len(header.cards) + 1), _count(header, shape, kind) * abs(bitpix) // 8
        if nbytes and data_offset + nbytes > file.size:
            expected = f"{data_offset + nbytes:,}" if nbytes < 2**64 else "far more"
            raise header.error(f"cut short: expected {expected} bytes, found {file.size:,}")
        yield Hdu(header, kind, offset, data_offset, nbytes)
        offset = data_offset + padded(nbytes)
        # Whatever follows the last HDU is allowed, unless it starts like another.
        if not ((start := file.read(offset, 8)) and b"XTENSION".startswith(start)):
            return


def _primary_kind(header: Header, shape: list[int]) -> str:
    if shape and shape[-1] == 0 and header.get("GROUPS") is True:
        return "random groups"
    return "image" if shape and all(shape) else "empty"


def _extension_kind(header: Header, shape: list[int]) -> str:
    extension = header.text("XTENSION")
    if extension == "IMAGE":
        return "image" if shape and all(shape) else "empty"
    if extension in ("BINTABLE", "A3DTABLE") and header.get("ZIMAGE") is True:
        return "compressed image" if all(header.shape("ZNAXIS") or [0]) else "empty"
    return "table" if extension.endswith("TABLE") else f"{extension} extension"


def _count(header: Header, shape: list[int], kind: str) -> int:
    """How many values of BITPIX bits the data has."""
    count = math.prod(shape[:-1] if kind == "random groups" else shape) if shape else 0
    if shape and kind not in ("image", "empty"):
        return header.integer("GCOUNT", 1) * (header.integer("PCOUNT", 0) + count)
    return count


def column_form(header: Header, number: int) -> tuple[int, str, str]:
    """The TFORM of a binary table's column: its count of values, its kind of pointer or "", and its letter."""
    form = header.text(f"TFORM{number}")
    if not (parts := _TFORM.match(form)):
        raise header.error(f"TFORM{number} cannot be {form!r}")
    return int(parts[1] or 1), parts[2], parts[3]


def cell_bytes(count: int, code: str) -> int:
    """The bytes that so many values or pointers take in a row."""
    if code in POINTER_TYPES:
        return 2 * count * np.dtype(POINTER_TYPES[code]).itemsize
    return -(-count // 8) if code == "X" else count * np.dtype(CELL_TYPES[code]).itemsize


def sum_of(data: Bytes, before: int = 0) -> int:
    """The ones'-complement sum of `before` and some big-endian 32-bit words. A last word that is cut ends in zeros."""
    words, rest = data[: len(data) // 4 * 4].view(">u4"), data[len(data) // 4 * 4 :].tobytes()
    total = before + int.from_bytes(rest.ljust(4, b"\0"), "big")
    total += sum(int(words[at : at + 2**30].sum(dtype=np.uint64)) for at in range(0, len(words), 2**30))
    return (total - 1) % 0xFFFFFFFF + 1 if total else 0


def datasum_fault(file: File, offset: int, nbytes: int, stated: int) -> str | None:
    """Words for how the sum of some data differs from the one that is stated, or None if it does not."""
    for length in (nbytes, min(padded(nbytes), file.size - offset)):  # some writers sum a padding of blanks
        found, chunk = 0, np.empty(min(_SUM_CHUNK_BYTES, length), np.uint8)
        for done in range(0, length, _SUM_CHUNK_BYTES):
            file.read_into(offset + done, chunk[: length - done])
            found = sum_of(chunk[: length - done], found)
        if found == stated:
            return None
    return f"its data sums to {found}, but DATASUM says {stated}"
