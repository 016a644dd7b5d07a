"""Stored indexes: one file in the cache folder for each folder of data. docs/indexes.md gives the format."""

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
    """What many files share. Entries with equal kinds hold the same object, wherever that is cheap."""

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
    """The index of one file. `indexers.index.scanning` explains the mark."""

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
    """The same, but always on this machine."""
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
    """Free the indexes that opening so many files has read, but not of folders that are opened piece by piece."""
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
            others = {
                name: old for name, old in list(known.items()) if not (name in entries or is_gone(f"{folder}/{name}"))
            }
            self._home.write(_name_for(folder), encode(others | entries), self._mode_for(folder, others | entries))
        if _upkeep.is_due(self._locks):
            _upkeep.done(self._locks, self._home.tidy())

    def forget(self, folders: Iterable[str]) -> None:
        for folder in folders:
            _recent.pop(self.path_of(folder), None)
            with contextlib.suppress(OSError, Unavailable):
                self._home.remove([_name_for(folder)])

    def turn(self, folder: str) -> contextlib.AbstractContextManager[None]:
        """Wait for whoever on this machine is indexing from this folder on."""
        return turn((self._locks / _name_for(folder)).with_suffix(".lock"))

    def _read_all(self, folders: Sequence[str]) -> Iterator[_Index]:
        """The index of each folder. Of a file that may have been appended to, only what is new is read."""
        for first in range(0, len(folders), _READ_AT_ONCE):
            paths = [self.path_of(folder) for folder in folders[first : first + _READ_AT_ONCE]]
            yield from map(_index_in, read_small(paths)) if self._home.remote else map(_read_on, paths)

    def _append(self, index: _Index, folder: str, entries: dict[str, Entry]) -> bool:
        """Add a block, unless the file would double. So all the writing of an index stays in proportion to its size."""
        path = self.path_of(folder)
        if (
            not index.inode
            or len(index.entries) < max(_LEAST_APPENDED_TO, len(entries))
            or not os.access(path, os.W_OK)
        ):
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
    """The parts of one block."""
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
    """Those that a scan would still give, each with the half of its mark that needs no reading."""
    return {
        name: Entry(stamp, kind, numbers, scan_checksum(kind, numbers))
        for name, (stamp, kind, numbers, _) in entries.items()
        if not FORMATS[kind.format].is_outdated(kind.layout, name)
    }


def _require(sound: bool) -> None:
    if not sound:
        raise ValueError("the index is damaged or of another version")
