"""Stored seek points: packs of entries, written once and never changed. docs/seek-points.md gives the format."""

import contextlib
import os
import secrets
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from indexers.arena import Array, Bytes
from indexers.store import digest, draft

VERSION = 1  # raise it whenever this format, or that of an entry, changes

# Hashes of the item, of its file's name, and of that name with the file's size and time. Then the entry's size.
ROW = np.dtype([("key", "<u8"), ("name", "<u4"), ("file", "<u4"), ("nbytes", "<u4")])

_MAGIC, _SUFFIX = b"gpuseek\0", ".points"
_FOOTER = struct.Struct("<8sIIII")  # magic, version, count of rows, CRC-32 of the rows, CRC-32 of the entries
_MOST_PERCENT, _CHUNK_BYTES = 6, 2**22


class Pack(NamedTuple):
    """Its entries lie end to end from the start of the file, in the order of `rows`."""

    path: str
    size: int
    mtime_ns: int
    rows: Array


def room_for(nbytes: int) -> int:
    """The largest entry for so much data. The rest is for its row, and for a footer if it has a pack to itself."""
    return max(0, min(nbytes * _MOST_PERCENT // 100 - ROW.itemsize - _FOOTER.size, 2**32 - 1))


def home_of(cache: Path, folder: str | None = None) -> Path:
    """Where the packs of one folder of data lie, or where all such places do."""
    return cache / "seek" / ("" if folder is None else digest(os.path.realpath(folder)))


def paths_in(home: Path) -> list[str]:
    try:
        return sorted(os.path.join(home, name) for name in os.listdir(home) if name.endswith(_SUFFIX))
    except OSError:
        return []


def load(path: str, thorough: bool = False) -> Pack | None:
    """None for a pack that is gone, damaged or of another version. Entries are read only if `thorough`."""
    with contextlib.suppress(OSError, struct.error), open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        footer = os.pread(file.fileno(), _FOOTER.size, status.st_size - _FOOTER.size)
        magic, version, count, rows_checksum, entries_checksum = _FOOTER.unpack(footer)
        nbytes = status.st_size - _FOOTER.size - count * ROW.itemsize
        if (magic, version) != (_MAGIC, VERSION) or nbytes < 0:
            return None
        listed = os.pread(file.fileno(), count * ROW.itemsize, nbytes)
        if zlib.crc32(listed) != rows_checksum or (rows := np.frombuffer(listed, ROW))["nbytes"].sum() != nbytes:
            return None
        checksum = 0
        for done in range(0, nbytes if thorough else 0, _CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, nbytes - done)), checksum)
        if not thorough or checksum == entries_checksum:
            return Pack(path, status.st_size, status.st_mtime_ns, rows)
    return None


def write(home: Path, rows: Array, entries: Iterable[Bytes]) -> None:
    """Store an entry for each of `rows`, or for the first few if `entries` ends early. An OSError may be raised."""
    target = home / f"{secrets.token_hex(8)}{_SUFFIX}"
    with draft(target) as (out, path):
        sizes, checksum = [], 0
        for entry in entries:
            sizes.append(out.write(entry.data))
            checksum = zlib.crc32(entry.data, checksum)
        if sizes:
            rows = rows[: len(sizes)].copy()
            rows["nbytes"] = sizes
            out.write(listed := rows.tobytes())
            out.write(_FOOTER.pack(_MAGIC, VERSION, len(rows), zlib.crc32(listed), checksum))
            out.flush()
            os.replace(path, target)
