"""Stored seek points: packs of entries, written once and never changed. docs/seek-points.md gives the format."""

import contextlib
import io
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import Unavailable, despite_damage
from indexers.index.cache import Home
from indexers.storage.cache import digest, draft
from indexers.storage.files import File
from indexers.storage.paths import real
from indexers.storage.privacy import mode_for, narrow
from indexers.storage.urls import is_url

VERSION = 1  # raise it whenever this format, or that of an entry, changes. Keep a reader for the old one

# Hashes of the item, of its file's name, and of that name with the file's size and time. Then the entry's size.
ROW = np.dtype([("key", "<u8"), ("name", "<u4"), ("file", "<u4"), ("nbytes", "<u4")])

_MAGIC, _SUFFIX = b"gpuseek\0", ".points"
_FOOTER = struct.Struct("<8sIIII")  # magic, version, count of rows, CRC-32 of the rows, CRC-32 of the entries
FOOTER_BYTES, _CHUNK_BYTES = _FOOTER.size, 2**22


class Pack(NamedTuple):
    """Its entries lie end to end from the start of the file, in the order of `rows`."""

    path: str
    size: int
    mtime_ns: int
    rows: Array


def home_of(cache: Home, folder: str | None = None) -> Home:
    """Where the packs of one folder of data lie, or where all such places do."""
    name = "" if folder is None else digest(real(folder))
    return cache / "seek" / name if isinstance(cache, Path) else f"{cache}/seek/{name}".rstrip("/")


def paths_in(home: Home) -> list[str]:
    try:
        return sorted(os.path.join(home, name) for name in os.listdir(home) if name.endswith(_SUFFIX))
    except OSError:
        return []


def load_all(cache: Home, folders: Sequence[str], thorough: bool = False) -> list[dict[str, Pack | None]]:
    """What `load` gives for each pack of each folder of data, by its path."""
    homes = [home_of(cache, folder) for folder in folders]
    if isinstance(cache, Path):
        return [_load_readable(home, thorough) for home in homes]
    from indexers.storage.remote.files import opened
    from indexers.storage.remote.listing import under
    from indexers.storage.remote.requests import Denied, NotFound, in_threads

    def fetch(name: str) -> Pack | None:
        with contextlib.suppress(NotFound), opened(name, versions[name]) as file:
            return _parse(file, versions[name].tag, thorough)
        return None

    found: dict[Home, dict[str, Pack | None]] = {home: {} for home in homes}
    with contextlib.suppress(Denied):
        (versions,) = under([str(home_of(cache) if homes[1:] else homes[0])])
        names = sorted(name for name in versions if name.endswith(_SUFFIX) and os.path.dirname(name) in found)
        for name, pack in zip(names, in_threads(fetch, names), strict=True):
            found[os.path.dirname(name)][name] = pack
    return [found[home] for home in homes]


def _load_readable(home: Home, thorough: bool) -> dict[str, Pack | None]:
    """A pack that cannot be opened is left out: it may be sound, and so must not be removed as damaged."""
    found = {}
    for path in paths_in(home):
        with contextlib.suppress(OSError, Unavailable):
            found[path] = load(path, thorough)
    return found


def load(path: str, thorough: bool = False) -> Pack | None:
    """None for a pack that is damaged or of another version. Entries are read only if `thorough`."""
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


def write(home: Home, blocks: Iterable[tuple[Array, Bytes]], mode: int) -> str | None:
    """Store blocks of rows and their entries as one pack, and give its name. An OSError may be raised.

    A pack is named by its content, so a task that runs twice leaves one. Without rows there is no pack.
    """
    if isinstance(home, Path):
        with draft(home / "pack", mode) as (out, path):
            if name := _encode(out, blocks):
                out.flush()
                os.replace(path, home / name)
    elif name := _encode(held := io.BytesIO(), blocks):
        from indexers.storage.remote import objects

        objects.write(f"{home}/{name}", held.getvalue())
    return name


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


def keep_only(pack: Pack, wanted: Array) -> None:
    """Replace a pack by one with some of its rows. One in a store stays whole while any is wanted."""
    if not wanted.any():
        remove(pack.path)
    elif not (wanted.all() or is_url(pack.path)):
        replace([pack.path], lambda _: wanted, stat.S_IMODE(os.stat(pack.path).st_mode))


def remove(path: str) -> None:
    if not is_url(path):
        return os.unlink(path)
    from indexers.storage.remote import objects

    return objects.remove(path)


def keep_as_private_as(sources: Sequence[str], cache: Home, folder: str) -> None:
    """Narrow the modes of a folder's packs to those of some of its files, which may have changed."""
    if isinstance(home := home_of(cache, folder), Path) and (paths := paths_in(home)):
        mode = mode_for(sources, home)
        for path in paths:
            narrow(path, mode)
