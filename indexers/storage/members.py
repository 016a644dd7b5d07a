"""The members of archives as files of their own, so that every format can read them where they lie.

A member is a range of its archive's bytes. It may be compressed by the archive, and its content once more by itself,
as a `.fits.gz` in a zip is. Such a member is expanded for each read, or once into a `Spill` if it is large.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload
from urllib.parse import unquote

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import DataError
from indexers.storage.compression import expand
from indexers.storage.files import File, FileSet, R, T
from indexers.storage.spill import Spill

COMPRESSIONS = (None, "deflate", "bzip2", "GZIP", "ZLIB")  # by their stored numbers
DEFLATE = COMPRESSIONS.index("deflate")
COPY_AGAIN = "Download or copy the archive again."

# A member is `stored` bytes at `offset`. Undoing the archive's `method` gives `nbytes`, with a `crc` if `has_crc`.
# Undoing their own `compression` gives the `size` bytes of its content.
PLACE = [
    *((name, "<i8") for name in ("offset", "stored", "nbytes", "size")),
    ("crc", "<u4"),
    ("has_crc", "<u2"),
    ("method", "u1"),
    ("compression", "u1"),
]

_SMALL_BYTES, _FIRST_PIECE_BYTES = 2**20, 2**12
_ODD_STEP = re.compile(r"(?:^|/)\.{0,2}(?:/|$)")


def plain_name(name: str) -> str:
    """A member's path without the steps that lead nowhere or out of its folder, which unpackers drop too."""
    return "/".join(step for step in name.split("/") if step not in ("", ".", "..")) if _ODD_STEP.search(name) else name


@dataclass
class Paths(Sequence[str]):
    """The paths of members, each under its archive's as under a folder. They are made only when they are asked for.

    Member k is named `text[starts[k]:ends[k]]`. With `keyed`, a path ends before the first dot of its file's name.
    """

    archives: Sequence[str]
    owners: Array
    text: bytes
    starts: Array
    ends: Array
    keyed: bool = False
    quoted: bool = False  # whether keys have percent escapes, as those of an export do

    def __len__(self) -> int:
        return len(self.owners)

    @overload
    def __getitem__(self, at: int) -> str: ...

    @overload
    def __getitem__(self, at: slice) -> list[str]: ...

    def __getitem__(self, at: int | slice) -> str | list[str]:
        if isinstance(at, slice):
            return list(map(self._path, *(one[at].tolist() for one in (self.owners, self.starts, self.ends))))
        return self._path(self.owners[at], self.starts[at], self.ends[at])

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._all.copy()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_all"}

    @cached_property
    def _all(self) -> Array:
        return np.array(self[:], object)

    def _path(self, owner: int, start: int, end: int) -> str:
        name = plain_name(os.fsdecode(self.text[start:end]))
        name = name[: name.find(".", name.rfind("/") + 1)] if self.keyed else name
        return f"{self.archives[owner]}/{plain_name(unquote(name)) if self.quoted else name}"


class _Range(File):
    """A range of another file's bytes."""

    def __init__(self, path: str, whole: File, offset: int, size: int) -> None:
        super().__init__(path, size, -1)
        self._whole, self._offset = whole, offset

    def read_into(self, offset: int, out: Bytes) -> None:
        if len(out) and not 0 <= offset <= self.size - len(out):
            raise _past_the_end(self.path)
        self._whole.read_into(self._offset + offset, out)

    def will_read_through(self) -> None:
        if self.size > _SMALL_BYTES:
            self._whole.will_read_through()


class _InMemory(File):
    def __init__(self, path: str, data: Bytes) -> None:
        super().__init__(path, len(data), -1)
        self._data = data

    def read_into(self, offset: int, out: Bytes) -> None:
        out[:] = self._data[offset : offset + len(out)]


class _Expanded(File):
    """The content of a compressed file. Reading onward or a little back is cheap, and any other read starts again."""

    def __init__(self, packed: File, compression: str, size: int, crc: int | None) -> None:
        super().__init__(packed.path, size, -1)
        self._packed, self._compression, self._crc = packed, compression, crc
        self._pieces: Iterator[bytes] = iter(())
        self._held, self._start, self._piece_bytes = bytearray(), 0, 0

    def pieces(self, piece_bytes: int = _SMALL_BYTES) -> Iterator[bytes]:
        """The content. Its length and checksum are compared before the last piece is given."""
        found = crc = 0
        last = b""
        for piece in expand(self._packed, self._compression, piece_bytes):
            found, crc = found + len(piece), zlib.crc32(piece, crc)
            if found > self.size:
                break
            if found < self.size:
                yield piece
            else:
                last = piece
        _compare(self.path, found, self.size, crc, self._crc)
        yield last

    def read_into(self, offset: int, out: Bytes) -> None:
        end, done = offset + len(out), 0
        if len(out) and not 0 <= offset <= self.size - len(out):
            raise _past_the_end(self.path)
        piece_bytes = min(max(end, _FIRST_PIECE_BYTES), _SMALL_BYTES)  # so that a look at a header costs little
        if offset < self._start or piece_bytes > 16 * self._piece_bytes:
            self._pieces, self._piece_bytes = self.pieces(piece_bytes), piece_bytes
            self._held, self._start = bytearray(), 0
        while True:
            some = self._held[offset + done - self._start : end - self._start]
            out.data[done : done + len(some)] = some
            if (done := done + len(some)) == len(out):
                return
            passed = max(len(self._held) - _SMALL_BYTES, 0)
            del self._held[:passed]
            self._start += passed
            self._piece_bytes, before = 0, self._piece_bytes  # if this fails, the next read starts again
            self._held += next(self._pieces)
            self._piece_bytes = before


class _Spilling(File):
    """A large compressed member. It is expanded once into a `Spill`, unless a read wants its start or most of it."""

    def __init__(self, expanded: _Expanded, spill: Spill, number: int) -> None:
        super().__init__(expanded.path, expanded.size, -1)
        self._expanded, self._spill, self._number = expanded, spill, number

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset + len(out) <= _SMALL_BYTES // 16 or 2 * len(out) > self.size:
            self._expanded.read_into(offset, out)
        else:
            file, start = self._spill.locate(self._number, self._expanded.pieces)
            _Range(self.path, file, start, self.size).read_into(offset, out)


def member_file(archive: File, path: str, place: Any) -> File:
    """The content of the member at a PLACE."""
    return _content(_Range(path, archive, int(place["offset"]), int(place["stored"])), place)


def _content(file: File, place: Any) -> File:
    if method := COMPRESSIONS[place["method"]]:
        file = _Expanded(file, method, int(place["nbytes"]), int(place["crc"]) if place["has_crc"] else None)
    if compression := COMPRESSIONS[place["compression"]]:
        file = _Expanded(file, compression, int(place["size"]), None)
    return file


class Members(FileSet):
    """Members of the files in `archives`. Member k lies at `places[k]`, a PLACE, of archive `paths.owners[k]`."""

    paths: Paths

    def __init__(self, archives: FileSet, paths: Paths, places: Array) -> None:
        self._archives, self._owners, self._places = archives, paths.owners, places
        self.paths, self.locations, self.remote, self.cache = paths, paths, archives.remote, archives.cache
        self.sizes, self.mtimes_ns = places["size"].copy(), archives.mtimes_ns[self._owners]
        self._offsets, self._is_packed = places["offset"].copy(), (places["method"] | places["compression"]) != 0
        self._unchecked = (places["has_crc"] != 0) & ~self._is_packed  # expanding compares checksums by itself
        self.has_sums = bool(self._unchecked.any())
        self._are_bare = not (self.has_sums or self._is_packed.any())
        self._wrong_sums: dict[int, int] = {}  # or a damaged member would be read again for each of its samples
        self._spill = Spill()

    def __reduce__(self) -> tuple[Any, ...]:
        return Members, (self._archives, self.paths, self._places)

    @property
    def holders(self) -> FileSet:
        return self._archives

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        return self._owners[numbers], self._offsets[numbers]

    def are_compressed(self, numbers: Array) -> bool:
        return bool(np.count_nonzero(self._is_packed[numbers]))

    @contextmanager
    def open(self, number: int) -> Iterator[File]:
        with self._archives.open(int(self._owners[number])) as archive:
            file = member_file(archive, self.paths[number], self._places[number])
            if isinstance(file, _Expanded) and file.size > _SMALL_BYTES:
                file = _Spilling(file, self._spill, number)
            yield file

    def read_ranges(self, numbers: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        if np.count_nonzero(wrong := (offsets < 0) | (sizes > self.sizes[numbers] - offsets)):
            raise _past_the_end(self.paths[int(numbers[wrong.argmax()])])
        if not self._are_bare and (packed := self._is_packed[numbers]).any():
            self._read_packed(numbers[packed], offsets[packed], sizes[packed], out, starts[packed])
            numbers, offsets, sizes, starts = numbers[~packed], offsets[~packed], sizes[~packed], starts[~packed]
        self._archives.read_ranges(self._owners[numbers], self._offsets[numbers] + offsets, sizes, out, starts)
        if not self._are_bare:  # a checksum is compared the first time that its member is read whole
            for k in np.flatnonzero(self._unchecked[numbers] & (sizes == self.sizes[numbers])).tolist():
                self._pass(int(numbers[k]), zlib.crc32(out[starts[k] : starts[k] + sizes[k]].data))

    def _read_packed(self, numbers: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        order = numbers.argsort(kind="stable")
        members, firsts = np.unique(numbers[order], return_index=True)
        places, ranges = self._places[members], np.column_stack((offsets, sizes, starts))[order].tolist()
        # One call fetches all that are small or wanted whole.
        fetched = (places["size"] <= _SMALL_BYTES) | (2 * np.add.reduceat(sizes[order], firsts) > places["size"])
        lengths = places["stored"] * fetched
        data, ends = np.empty(lengths.sum(), np.uint8), lengths.cumsum()
        self._archives.read_ranges(*self.locate(members[fetched]), lengths[fetched], data, (ends - lengths)[fetched])
        bounds = [*firsts.tolist(), len(ranges)]
        for k, number in enumerate(members.tolist()):
            own = ranges[bounds[k] : bounds[k + 1]]
            if fetched[k]:
                content = memoryview(self._expanded(number, data[ends[k] - lengths[k] : ends[k]]))
                for offset, size, start in own:
                    out.data[start : start + size] = content[offset : offset + size]
                continue
            with self.open(number) as file:
                for offset, size, start in own:
                    file.read_into(offset, out[start : start + size])

    def _expanded(self, number: int, data: Bytes) -> bytes:
        place = self._places[number]
        if (place["method"], place["compression"]) == (DEFLATE, 0):  # the usual member takes a single call
            try:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data.data, int(place["size"]) + 1)
            except zlib.error:
                content = b""
            if (len(content), zlib.crc32(content)) == (place["size"], place["crc"]):
                return content
        return _content(_InMemory(self.paths[number], data), place).read(0, int(place["size"]))

    def check_sum(self, number: int) -> None:
        if number in self._wrong_sums:
            self._pass(number, self._wrong_sums[number])
        elif self._unchecked[number]:
            with self.open(number) as file:
                crc = 0
                for offset in range(0, file.size, _SMALL_BYTES):
                    crc = zlib.crc32(file.read(offset, _SMALL_BYTES), crc)
            self._pass(number, crc)

    def _pass(self, number: int, crc: int) -> None:
        """Compare a member's CRC with its archive's. One that passes is not checked again."""
        if crc != (expected := int(self._places["crc"][number])):
            self._wrong_sums[number] = crc
            _compare(self.paths[number], 0, 0, crc, expected)
        self._unchecked[number] = False

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self._archives.map(work, items)

    def forget_cached(self) -> None:
        self._archives.forget_cached()


def _compare(path: str, found: int, size: int, crc: int, expected_crc: int | None) -> None:
    if found != size:
        cause = f"it is damaged: it expands to {'more' if found > size else 'fewer'} than the {size:,} bytes listed"
        raise DataError(cause, path=path, advice=COPY_AGAIN)
    if expected_crc not in (None, crc):
        cause = f"it is damaged: its CRC is {crc:08x}, but the archive says {expected_crc:08x}"
        raise DataError(cause, path=path, advice=COPY_AGAIN)


def _past_the_end(path: str) -> DataError:
    return DataError("it is cut short or damaged: a read goes past its end", path=path, advice=COPY_AGAIN)
