"""Stored indexes: what the scans of files have found, with one index file for each folder of data.

So a folder, a glob in it, a list of its files and a link to it all share their work. The checksum guards against
accidents. A forged index is rebuilt or refused where no scan could have written it, but can still point at wrong bytes.

The stored format, version 2

An index is `indexes/HASH.index` in the cache folder, where HASH is the `digest` of the data folder's real path. It is
one or more blocks, and a file's entry in a later block replaces that in an earlier one. Reading stops at the first
block that is damaged or of an unknown version. A block is appended, or the index is replaced atomically by one with a
single block, which happens before it would double. A block is little-endian:

    header, 40 bytes  "gpudata" and a zero byte; u32 version; u32 CRC-32 of all that follows the header; then u64
                      each: the bytes of JSON, the count of files, and the count of numbers
    JSON              [names, kinds], padded with spaces to a multiple of 8 bytes. `names` are those of the files
                      in their folder. A kind is [format, compressed, layout], and files with equal ones share it
    rows              six int64 for each file: its size, its mtime and its ctime in nanoseconds, the place of its
                      kind in `kinds`, its count of numbers, and its mark. An object in a store has a hash of its
                      ETag for the mtime, and 0 for the ctime
    numbers           int64: those of each file in turn, such as the offsets of its records

Each format defines its own layout and numbers, in its `scan`. `indexers.index.scanning` defines the mark.

Version 1 has a single block and five int64 in a row, with no mark. It is read as it is, except for the entries that a
scan would now give otherwise, as `Format.is_outdated` and `Format.is_outdated_table` tell.
"""

import contextlib
import functools
import json
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import Unavailable
from indexers.formats.registry import FORMATS
from indexers.storage.cache import Upkeep, digest, turn, user_cache
from indexers.storage.files import Stamp
from indexers.storage.folder import Folder
from indexers.storage.paths import folder_at, is_gone, read_small, real

VERSION = 2  # raise it whenever this format, or what a `scan` returns, changes. Keep a reader for the old one

_MAGIC = b"gpudata\0"
_HEADER = struct.Struct("<8sIIQQQ")  # magic, version, CRC-32 of the body, bytes of JSON, files, numbers
_ROW_LENGTHS = {1: 5, 2: 6}  # by version: size, mtime_ns, ctime_ns, kind, count of numbers, mark
_LEAST_APPENDED_TO = 32  # entries; a smaller index is written anew
_MOST_RECENT, _READ_AT_ONCE = 8, 64


@dataclass(frozen=True, eq=False)
class Kind:
    """The part of an entry that many files share: their format, whether they are compressed, and their layout.

    Entries with equal kinds hold the same object wherever that is cheap, so kinds are hashed by identity.
    """

    format: str
    compressed: bool
    layout: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps([self.format, self.compressed, self.layout])

    def equals(self, other: "Kind") -> bool:
        return (self.format, self.compressed, self.layout) == (other.format, other.compressed, other.layout)

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.to_json().encode())


class Entry(NamedTuple):
    """What the index knows of one file. `indexers.index.scanning` explains the mark."""

    stamp: Stamp
    kind: Kind
    numbers: Array
    mark: int = 0


def scan_checksum(kind: Kind, numbers: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(numbers).data, kind.checksum)


def index_home(index_dir: str | os.PathLike[str] | None = None) -> Folder:
    """Where indexes live: `index_dir`, else GPUDATA_INDEX_DIR, else the user's cache folder. It may not exist yet."""
    return folder_at(index_dir or os.environ.get("GPUDATA_INDEX_DIR") or user_cache())


def cache_folder(index_dir: str | os.PathLike[str] | None = None) -> Path:
    """The cache folder on this machine: `index_home`, or the user's cache folder if that is a URL."""
    return index_home(index_dir).nearby()


@dataclass
class _Index:
    """An index file as far as it has been read: a first block, and the blocks that were appended to it."""

    inode: int = 0
    header: bytes = b""  # the first block's
    first_bytes: int = 0
    nbytes: int = 0
    entries: dict[str, Entry] = field(default_factory=dict)

    def take_in(self, data: Array) -> None:
        """Add further blocks, up to the first that is damaged."""
        with contextlib.suppress(ValueError):
            while len(data):
                nbytes = _block_bytes(data)
                self.entries |= decode(data[:nbytes])
                self.first_bytes, self.nbytes, data = self.first_bytes or nbytes, self.nbytes + nbytes, data[nbytes:]


_upkeep = Upkeep()
_recent: dict[str, _Index] = {}  # the oldest first. An outdated one does no harm, since entries have stamps
_opened_in_part: set[str] = set()


def release_indexes(files: int) -> None:
    """Free the indexes that were read to open so many files.

    An index of far more files stays in memory from its second use on. Its folder is being opened piece by piece, as for
    `gd.concat`, and reading it anew each time would take quadratic time.
    """
    for path, index in list(_recent.items()):
        in_part = len(index.entries) > _MOST_RECENT * files
        if not (in_part and path in _opened_in_part):
            _recent.pop(path, None)
        if in_part:
            _opened_in_part.add(path)


class IndexCache:
    """The stored indexes in a cache folder. Between nodes there are no locks, and the last to write an index wins."""

    def __init__(self, home: Folder | Path | str) -> None:
        self._home = folder_at(home).within("indexes")
        self._locks = folder_at(home).nearby() / "indexes"

    def path_of(self, folder: str) -> str:
        return self._home.path(_name_for(folder))

    def load(self, folder: str) -> dict[str, Entry]:
        """What is known of the files in a folder, by name: nothing if the index is missing, too new or damaged."""
        return next(self.load_all([folder]))

    def load_all(self, folders: Sequence[str]) -> Iterator[dict[str, Entry]]:
        return (index.entries for index in self._read_all(folders))

    def add_all(self, folders: dict[str, dict[str, Entry]]) -> None:
        self._home.map(lambda folder: self.add(folder, folders[folder]), folders)

    def add(self, folder: str, entries: dict[str, Entry]) -> None:
        """Store `entries` beside what is known of the folder's other files. It may raise what `Folder.write` does."""
        (index,) = self._read_all([folder])
        known = index.entries
        if self._home.remote and all(name in known and known[name].stamp == entries[name].stamp for name in entries):
            return  # each node scans a compressed file for the sake of its own expanded copy, and finds nothing new
        if not self._append(index, folder, entries):
            others = [name for name in list(known) if not (name in entries or is_gone(f"{folder}/{name}"))]
            whole = {name: known[name] for name in others} | entries
            self._home.write(_name_for(folder), encode(whole), self._mode_for(folder, whole))
        if _upkeep.is_due(self._locks):
            _upkeep.done(self._locks, self._home.tidy())

    def forget(self, folders: Iterable[str]) -> None:
        for folder in folders:
            _recent.pop(self.path_of(folder), None)
            with contextlib.suppress(OSError, Unavailable):
                self._home.remove([_name_for(folder)])

    def turn(self, folder: str) -> contextlib.AbstractContextManager[bool]:
        """The lock under which processes of this machine take turns to index a source that begins in this folder."""
        return turn((self._locks / _name_for(folder)).with_suffix(".lock"))

    def _read_all(self, folders: Sequence[str]) -> Iterator[_Index]:
        """The index of each folder. Of a file that may have been appended to, only what is new is read."""
        for first in range(0, len(folders), _READ_AT_ONCE):
            paths = [self.path_of(folder) for folder in folders[first : first + _READ_AT_ONCE]]
            yield from map(_index_in, read_small(paths)) if self._home.remote else map(_read_on, paths)

    def _append(self, index: _Index, folder: str, entries: dict[str, Entry]) -> bool:
        """Append a block to an index, and tell whether that could be done.

        It is not done if the file would double, so that all the writing of an index stays in proportion to its size.
        """
        path = self.path_of(folder)
        is_large = len(index.entries) >= max(_LEAST_APPENDED_TO, len(entries))
        if not (index.inode and is_large and os.access(path, os.W_OK)):
            return False
        block, status = b"".join(encode(entries)), os.stat(path)
        too_readable = stat.S_IMODE(status.st_mode) & ~self._mode_for(folder, entries)
        if too_readable or status.st_size != index.nbytes or index.nbytes + len(block) > 2 * index.first_bytes:
            return False
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags & ~os.O_CREAT)) as out:
            out.write(block)
        return True

    def _mode_for(self, folder: str, names: Iterable[str]) -> int:
        return self._home.mode_for(f"{folder}/{name}" for name in names)


def _name_for(folder: str) -> str:
    return f"{digest(real(folder))}.index"


def _index_in(data: bytes | None) -> _Index:
    index = _Index()
    index.take_in(np.frombuffer(data or b"", np.uint8))
    return index


def _read_on(path: str) -> _Index:
    """The index in a local file, which is read from where this process last stopped."""
    index = _recent.pop(path, _Index())
    try:
        with open(path, "rb") as file:
            status, header = os.fstat(file.fileno()), file.read(_HEADER.size)
            if (index.inode, index.header) != (status.st_ino, header) or status.st_size < index.nbytes:
                index = _Index(status.st_ino, header)
            file.seek(index.nbytes)
            index.take_in(np.fromfile(file, np.uint8))
    except OSError:
        return _Index()
    _recent[path] = index
    for old in list(_recent)[:-_MOST_RECENT]:
        _recent.pop(old, None)
    return index


def distinct(kinds: list[Kind]) -> tuple[list[Kind], Array]:
    """The kinds that differ, in order of appearance, and for each given one its place among them."""
    places: dict[str, int] = {}
    place_of = {kind: places.setdefault(kind.to_json(), len(places)) for kind in dict.fromkeys(kinds)}
    return [Kind(*json.loads(text)) for text in places], np.array([place_of[kind] for kind in kinds], np.int64)


def encode(entries: dict[str, Entry]) -> list[bytes | memoryview]:
    """The bytes of one block with these entries, in pieces."""
    kinds, kind_ids = distinct([entry.kind for entry in entries.values()])
    text = json.dumps([list(entries), [[kind.format, kind.compressed, kind.layout] for kind in kinds]]).encode()
    text += b" " * (-len(text) % 8)
    rows = np.array([(*entry.stamp, 0, len(entry.numbers), entry.mark) for entry in entries.values()], "<i8")
    rows[:, 3] = kind_ids
    numbers = np.concatenate([entry.numbers for entry in entries.values()], dtype="<i8")
    body: list[bytes | memoryview] = [text, rows.data, numbers.data]
    checksum = 0
    for part in body:
        checksum = zlib.crc32(part, checksum)
    return [_HEADER.pack(_MAGIC, VERSION, checksum, len(text), len(rows), len(numbers)), *body]


def _block_bytes(data: Array) -> int:
    """The size of the block that `data` begins with, or a ValueError."""
    _require(len(data) >= _HEADER.size)
    magic, version, _, text_bytes, file_count, number_count = _HEADER.unpack_from(data.data)
    _require(magic == _MAGIC and version in _ROW_LENGTHS and text_bytes % 8 == 0)
    return int(_HEADER.size + text_bytes + 8 * (_ROW_LENGTHS[version] * file_count + number_count))


def decode(data: Array) -> dict[str, Entry]:
    """The entries in a block's bytes, or a ValueError. Their numbers are views of `data`."""
    _require(len(data) == _block_bytes(data))
    _, version, checksum, text_bytes, file_count, number_count = _HEADER.unpack_from(data.data)
    body, row_length = data[_HEADER.size :], _ROW_LENGTHS[version]
    _require(zlib.crc32(body.data) == checksum)
    words = body[text_bytes:].view("<i8")
    rows, numbers = words[: row_length * file_count].reshape(-1, row_length), words[row_length * file_count :]
    try:
        names, described = json.loads(body[:text_bytes].tobytes())
        kinds = [Kind(*fields) for fields in described]
        _require(all(kind.format in FORMATS and FORMATS[kind.format].is_sound(kind.layout) for kind in kinds))
        _require(all(isinstance(name, str) for name in names) and len(set(names)) == file_count)
    except (TypeError, RecursionError) as error:
        raise ValueError("the index is damaged") from error
    kind_ids, counts = rows[:, 3], rows[:, 4]
    _require(bool(((kind_ids >= 0) & (kind_ids < len(kinds)) & (counts >= 0) & (counts <= number_count)).all()))
    _require(counts.sum() == number_count)
    marks = rows[:, 5].tolist() if version > 1 else [0] * file_count
    columns = zip(names, *rows.T[:5].tolist(), marks, counts.cumsum().tolist(), strict=True)
    entries = {
        name: Entry(Stamp(size, mtime_ns, ctime_ns), kinds[kind_id], numbers[end - count : end], mark)
        for name, size, mtime_ns, ctime_ns, kind_id, count, mark, end in columns
    }
    return entries if version > 1 else _from_version_1(entries)


def _from_version_1(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Those entries of version 1 that a scan would still give. Each gets the half of a mark that needs no reading."""
    return {
        name: Entry(stamp, kind, numbers, scan_checksum(kind, numbers))
        for name, (stamp, kind, numbers, _) in entries.items()
        if not FORMATS[kind.format].is_outdated(kind.layout, name)
    }


def _require(sound: bool) -> None:
    if not sound:
        raise ValueError("the index is damaged or of another version")
