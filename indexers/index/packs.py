"""Stored seek points: packs of entries, which are written once and never changed.

An *entry* holds the seek points of one picture or Rice image. `indexers.codecs.jpeg.points` and
`indexers.codecs.rice_kernels` give their layouts. A pack appears atomically, and one of another version is ignored.

The stored format, version 1

Points that were found on request lie in `seek/FOLDER/NAME.points` of the cache folder. FOLDER is the `digest` of the
data folder's real path, and NAME is a hash of the pack's content. Such a pack is for about 256 MiB of data at most, or
for one larger image. A pack is little-endian:

    entries           one for each row, end to end. An entry is empty if its data can have no points
    rows, 20 bytes    u64 key: a hash of the folder, the file's name, size and mtime, the feature, and the record's
                      number or the HDU's offset
                      u32 CRC-32 of the file's name
                      u32 hash of that name with the file's size and mtime
                      u32 bytes of the entry
    footer, 24 bytes  "gpuseek" and a zero byte; then u32 each: the version, the count of rows, the CRC-32 of the
                      rows, and the CRC-32 of the entries

`SeekPoints.rows_of` makes the hashes. The last two tell the entries of a changed file from those of other files. For a
member of an archive, the file is the archive, and the member's offset goes into the key.

Learnt packs have the same form, and lie in `seek/learnt/HASH/`. HASH covers the version, the user, the feature and the
folder that holds all files of the source. `SeekPoints.new_store` makes their hashes: a file's name is its path from
that folder, and a key leaves out folder and feature. A learnt Rice entry has the records of one band of rows.
"""

import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import despite_damage
from indexers.storage.cache import digest
from indexers.storage.files import File
from indexers.storage.folder import Folder
from indexers.storage.paths import folder_at, real

VERSION = 1  # raise it whenever this format, or that of an entry, changes. Keep a reader for the old one

ROW = np.dtype([("key", "<u8"), ("name", "<u4"), ("file", "<u4"), ("nbytes", "<u4")])

ROOT = "seek"  # the folder of all packs in a cache

_MAGIC, _SUFFIX = b"gpuseek\0", ".points"
_FOOTER = struct.Struct("<8sIIII")  # magic, version, count of rows, CRC-32 of the rows, CRC-32 of the entries
FOOTER_BYTES, _CHUNK_BYTES = _FOOTER.size, 2**22


class Pack(NamedTuple):
    """A stored pack. Its entries lie end to end from the start of the file, in the order of `rows`."""

    path: str
    size: int
    mtime_ns: int
    rows: Array


def name_for(folder: str) -> str:
    """The name, under ROOT, of the folder for the packs of one folder of data."""
    return digest(real(folder))


def home_of(cache: Folder, folder: str) -> Folder:
    """Where the packs of one folder of data lie."""
    return cache.within(ROOT).within(name_for(folder))


def paths_in(home: Path) -> list[str]:
    """The packs in a local folder."""
    try:
        return sorted(os.path.join(home, name) for name in os.listdir(home) if name.endswith(_SUFFIX))
    except OSError:
        return []


def load_all(cache: Folder, folders: Sequence[str], thorough: bool = False) -> list[dict[str, Pack | None]]:
    """The packs of each folder of data, by name. As with `load`, one that is damaged or of another version is None.

    A pack that cannot be read is left out: it may be sound, and so must not be removed as damaged.
    """
    root = cache.within(ROOT)
    listings = root.stamps_in(list(map(name_for, folders)))
    stamps = {name: stamp for listing in listings for name, stamp in listing.items() if name.endswith(_SUFFIX)}
    found: dict[str, Pack | None] = {}

    def read(name: str) -> None:
        with root.passing_over_refusals():
            with root.open(name, stamps[name]) as file:
                pack = _parse(file, stamps[name].mtime_ns, thorough)
            found[name] = pack

    root.map(read, stamps)
    return [{os.path.basename(name): found[name] for name in listing if name in found} for listing in listings]


def load(path: str, thorough: bool = False) -> Pack | None:
    """A local pack, or None if it is damaged or of another version. Entries are read only if `thorough`."""
    with despite_damage(), open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        return _parse(File(path, status.st_size, file.fileno()), status.st_mtime_ns, thorough)
    return None


def _parse(file: File, mtime_ns: int, thorough: bool) -> Pack | None:
    if file.size < _FOOTER.size:
        return None
    footer = file.read(file.size - _FOOTER.size, _FOOTER.size)
    magic, version, count, rows_checksum, entries_checksum = _FOOTER.unpack(footer)
    nbytes = file.size - _FOOTER.size - count * ROW.itemsize
    if (magic, version) != (_MAGIC, VERSION) or nbytes < 0:
        return None
    listed = file.read(nbytes, count * ROW.itemsize)
    if zlib.crc32(listed) != rows_checksum or (rows := np.frombuffer(listed, ROW))["nbytes"].sum() != nbytes:
        return None
    checksum = 0
    for done in range(0, nbytes if thorough else 0, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(done, min(_CHUNK_BYTES, nbytes - done)), checksum)
    return Pack(file.path, file.size, mtime_ns, rows) if not thorough or checksum == entries_checksum else None


def write(home: Folder | Path, blocks: Iterable[tuple[Array, Bytes]], mode: int) -> str | None:
    """Store blocks of rows and their entries as one pack, and give its name. An OSError may be raised.

    A pack is named by its content, so a task that runs twice leaves one. Without rows there is no pack.
    """
    return folder_at(home).create(lambda out: _encode(out, blocks), mode)


def _encode(out: BinaryIO, blocks: Iterable[tuple[Array, Bytes]]) -> str | None:
    all_rows, checksum = [np.empty(0, ROW)], 0
    for rows, entries in blocks:
        all_rows.append(rows)
        out.write(entries.data)
        checksum = zlib.crc32(entries.data, checksum)
    if not len(rows := np.concatenate(all_rows)):
        return None
    out.write(listed := rows.tobytes())
    out.write(footer := _FOOTER.pack(_MAGIC, VERSION, len(rows), zlib.crc32(listed), checksum))
    return digest(f"{rows['key'][0]} {footer.hex()}")[:16] + _SUFFIX


def replace(paths: Sequence[str], wanted_of: Callable[[Pack], Array], mode: int) -> None:
    """Replace some packs of one folder by a single one with their wanted rows. An OSError may be raised."""

    def blocks() -> Iterator[tuple[Array, Bytes]]:
        for path in paths:
            if pack := load(path, thorough=True):  # since a copy gets a new checksum
                wanted, sizes = wanted_of(pack), pack.rows["nbytes"]
                entries = np.fromfile(path, np.uint8, int(sizes.sum()))
                yield pack.rows[wanted], entries if wanted.all() else entries[wanted.repeat(sizes)]

    name = write(Path(paths[0]).parent, blocks(), mode)
    for path in paths:
        if os.path.basename(path) != name:
            os.unlink(path)


def keep_only(home: Folder, pack: Pack, wanted: Array) -> None:
    """Replace a pack by one with some of its rows. One in a store stays whole while any is wanted."""
    if not wanted.any():
        home.remove([os.path.basename(pack.path)])
    elif not (wanted.all() or home.remote):
        replace([pack.path], lambda _: wanted, stat.S_IMODE(os.stat(pack.path).st_mode))
