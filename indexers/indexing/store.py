"""Stored indexes: one file in the cache folder for each folder of data. docs/indexes.md gives the format."""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import platformdirs

from indexers.access.paths import absolute, real
from indexers.arena import Array
from indexers.indexing.layouts import is_sound
from indexers.remote.urls import is_url

VERSION = 1  # raise it whenever this format, or what a `scan` returns, changes. Keep a reader for the old one

_MAGIC = b"gpudata\0"
_HEADER = struct.Struct("<8sIIQQQ")  # magic, version, CRC-32 of the body, bytes of JSON, files, numbers
_ROW_LENGTH = 5  # size, mtime_ns, ctime_ns, kind, count of numbers

Home = Path | str  # a folder, or the name of a URL


class Stamp(NamedTuple):
    """What tells that a file has changed. The ctime catches a replacement that keeps the size and the mtime.

    An object has a hash of its ETag for an mtime, and a ctime of 0.
    """

    size: int
    mtime_ns: int
    ctime_ns: int


@dataclass(frozen=True, eq=False)
class Kind:
    """What many files share. Entries with equal kinds hold the same object, wherever that is cheap."""

    format: str
    compressed: bool
    layout: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps([self.format, self.compressed, self.layout])


class Entry(NamedTuple):
    """The index of one file."""

    stamp: Stamp
    kind: Kind
    numbers: Array


def index_home(index_dir: str | os.PathLike[str] | None = None) -> Home:
    """Where indexes live: `index_dir`, else GPUDATA_INDEX_DIR, else the user's cache folder. It may not exist yet."""
    chosen = os.fspath(index_dir or os.environ.get("GPUDATA_INDEX_DIR") or user_cache())
    return absolute(chosen) if is_url(chosen) else Path(chosen).expanduser().absolute()


def cache_folder(index_dir: str | os.PathLike[str] | None = None) -> Path:
    """The same, but always on this machine: for locks and expanded copies."""
    return home if isinstance(home := index_home(index_dir), Path) else user_cache()


def user_cache() -> Path:
    return Path(platformdirs.user_cache_dir("gpudata"))


def store_at(home: Home) -> "Store":
    if isinstance(home, Path):
        return Store(home)
    from indexers.remote.indexes import SharedStore

    return SharedStore(home, user_cache())


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@contextlib.contextmanager
def draft(target: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A hidden file beside `target`, to be moved there when it is whole. It is removed if it is not."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.{secrets.token_hex(8)}")
    try:
        with open(path, "xb") as out:
            yield out, path
    finally:
        path.unlink(missing_ok=True)


class Store:
    def __init__(self, cache: Path) -> None:
        self._home = cache / "indexes"

    def path_of(self, folder: str) -> Path:
        return self._home / f"{digest(real(folder))}.index"

    def load(self, folder: str) -> dict[str, Entry]:
        """What is known of the files in a folder, by name: nothing if the index is missing, old or damaged."""
        try:
            return decode(np.fromfile(self.path_of(folder), np.uint8))
        except (OSError, ValueError):
            return {}

    def load_all(self, folders: Sequence[str]) -> Iterator[dict[str, Entry]]:
        return map(self.load, folders)

    def add(self, folder: str, entries: dict[str, Entry]) -> None:
        """Store `entries` beside what is known of the folder's other files, or raise an OSError."""
        kept, target = self._kept(folder, self.load(folder), entries), self.path_of(folder)
        with draft(target) as (out, path):
            out.writelines(encode(kept | entries))
            out.flush()
            os.replace(path, target)

    def add_all(self, folders: dict[str, dict[str, Entry]]) -> None:
        for folder, entries in folders.items():
            self.add(folder, entries)

    @staticmethod
    def _kept(folder: str, known: dict[str, Entry], new: dict[str, Entry]) -> dict[str, Entry]:
        """Of the other files, those that still exist. Objects are not asked."""
        others = {name: old for name, old in known.items() if name not in new}
        return others if is_url(folder) else {n: old for n, old in others.items() if os.path.exists(f"{folder}/{n}")}

    def forget(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with contextlib.suppress(OSError):
                self.path_of(folder).unlink()

    @contextlib.contextmanager
    def turn(self, folder: str) -> Iterator[None]:
        """Wait for whoever is indexing from this folder on. It saves work, and nothing breaks where locks fail."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._home.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(self.path_of(folder).with_suffix(".lock"), "ab"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child must not keep it
            yield


def distinct(kinds: list[Kind]) -> tuple[list[Kind], Array]:
    """The kinds that differ, in order of appearance, and for each given one its place among them."""
    places: dict[str, int] = {}
    place_of = {kind: places.setdefault(kind.to_json(), len(places)) for kind in dict.fromkeys(kinds)}
    return [Kind(*json.loads(text)) for text in places], np.array([place_of[kind] for kind in kinds], np.int64)


def encode(entries: dict[str, Entry]) -> list[bytes | memoryview]:
    kinds, kind_ids = distinct([entry.kind for entry in entries.values()])
    text = json.dumps([list(entries), [[kind.format, kind.compressed, kind.layout] for kind in kinds]]).encode()
    text += b" " * (-len(text) % 8)
    rows = np.array([(*entry.stamp, 0, len(entry.numbers)) for entry in entries.values()], "<i8")
    rows[:, 3] = kind_ids
    numbers = np.concatenate([entry.numbers for entry in entries.values()], dtype="<i8")
    body: list[bytes | memoryview] = [text, rows.data, numbers.data]
    checksum = 0
    for part in body:
        checksum = zlib.crc32(part, checksum)
    return [_HEADER.pack(_MAGIC, VERSION, checksum, len(text), len(rows), len(numbers)), *body]


def decode(data: Array) -> dict[str, Entry]:
    """The entries in an index file's bytes, or a ValueError. Their numbers are views of `data`."""
    _require(len(data) >= _HEADER.size)
    magic, version, checksum, text_bytes, file_count, number_count = _HEADER.unpack_from(data.data)
    body = data[_HEADER.size :]
    _require((magic, version) == (_MAGIC, VERSION) and text_bytes % 8 == 0)
    _require(len(body) == text_bytes + 8 * (_ROW_LENGTH * file_count + number_count))
    _require(zlib.crc32(body.data) == checksum)
    words = body[text_bytes:].view("<i8")
    rows, numbers = words[: _ROW_LENGTH * file_count].reshape(-1, _ROW_LENGTH), words[_ROW_LENGTH * file_count :]
    try:
        names, described = json.loads(body[:text_bytes].tobytes())
        kinds = [Kind(*fields) for fields in described]
        _require(all(is_sound(kind.format, kind.layout) for kind in kinds))
        _require(all(isinstance(name, str) for name in names) and len(set(names)) == file_count)
    except (TypeError, RecursionError) as error:
        raise ValueError("the index is damaged") from error
    kind_ids, counts = rows[:, 3], rows[:, 4]
    _require(bool(((kind_ids >= 0) & (kind_ids < len(kinds)) & (counts >= 0) & (counts <= number_count)).all()))
    _require(counts.sum() == number_count)
    columns = zip(names, *rows.T.tolist(), counts.cumsum().tolist(), strict=True)
    return {
        name: Entry(Stamp(size, mtime_ns, ctime_ns), kinds[kind_id], numbers[end - count : end])
        for name, size, mtime_ns, ctime_ns, kind_id, count, end in columns
    }


def _require(sound: bool) -> None:
    if not sound:
        raise ValueError("the index is damaged or of another version")
