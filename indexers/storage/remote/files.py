"""`File` and `FileSet` for objects. Every reply is checked against the size and ETag that were indexed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import DataError
from indexers.storage import urls
from indexers.storage.files import File, FileSet, R, T
from indexers.storage.remote import objects
from indexers.storage.remote.cache import DiskCache
from indexers.storage.remote.objects import LARGEST_REQUEST, Range, Version
from indexers.storage.remote.requests import in_threads
from indexers.storage.urls import Addresses

_FIRST_BYTES, _GROWTH = 2**14, 4


class _Window:
    """The bytes of an object that were fetched last. While reading moves forward, it fetches ever further ahead."""

    def __init__(self, name: str, version: Version, fill: Callable[[Sequence[Range]], None]) -> None:
        self._name, self._version, self._fill = name, version, fill
        self._start, self._data, self._ahead = 0, np.empty(0, np.uint8), 0
        self.least_ahead = _FIRST_BYTES
        self.failure: DataError | None = None

    def read_into(self, offset: int, out: Bytes) -> None:
        if len(out) > LARGEST_REQUEST:
            held = self._data[offset - self._start :][: len(out)] if offset >= self._start else self._data[:0]
            out[: len(held)] = held
            self._fetch(offset + len(held), out[len(held) :])
        elif len(out):
            if offset < self._start or offset + len(out) > self._start + len(self._data):
                self._move(offset, offset + len(out))
            out[:] = self._data[offset - self._start :][: len(out)]

    def _move(self, start: int, end: int) -> None:
        onward = self._start <= start <= self._start + len(self._data) + self._ahead
        self._ahead = max(min(self._ahead * _GROWTH, LARGEST_REQUEST) if onward else 0, self.least_ahead)
        kept = self._data[start - self._start :] if onward else self._data[:0]
        data = np.empty(max(end, min(start + len(kept) + self._ahead, self._version.size)) - start, np.uint8)
        data[: len(kept)] = kept
        self._fetch(start + len(kept), data[len(kept) :])
        self._start, self._data = start, data

    def _fetch(self, offset: int, out: Bytes) -> None:
        if offset + len(out) > self._version.size:
            raise _past_the_end(self._name)
        try:
            self._fill([Range(self._name, self._version, offset, out.data)])
        except DataError as error:
            self.failure = error
            raise


@dataclass(frozen=True)
class _RemoteFile(File):
    window: _Window
    remote = True

    def read_into(self, offset: int, out: Bytes) -> None:
        self.window.read_into(int(offset), out)

    def will_read_through(self) -> None:
        self.window.least_ahead = LARGEST_REQUEST


@contextmanager
def opened(name: str, version: Version, fill: Callable[[Sequence[Range]], None] = objects.fill) -> Iterator[File]:
    """An object as a file. A request that failed is raised at the end, even if a parser took it for damage."""
    window = _Window(name, version, fill)
    try:
        yield _RemoteFile(name, version.size, -1, window)
    except Exception:
        if window.failure is None:
            raise
    if window.failure is not None:
        raise window.failure


class RemoteFileSet(FileSet):
    """A set of objects, with their tags as `mtimes_ns`. Some of its files may be local, as expanded copies are."""

    remote = True

    def __init__(
        self,
        paths: Sequence[str],
        sizes: Array,
        mtimes_ns: Array,
        locations: Sequence[str] | None = None,
        cache: DiskCache | None = None,
        addresses: dict[str, str] | None = None,
    ) -> None:
        super().__init__(paths, sizes, mtimes_ns, locations)
        self._local = np.array([not urls.is_url(location) for location in self.locations])
        self.cache = cache
        if cache:
            cache.protect(self)
        urls.adopt(addresses or {})

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.paths, self.sizes, self.mtimes_ns, self.locations, self.cache, Addresses(self.paths)
        return RemoteFileSet, arguments, self.__getstate__()

    def objects(self) -> Iterator[tuple[str, Version]]:
        return (self._object(number) for number in np.flatnonzero(~self._local).tolist())

    @contextmanager
    def open(self, number: int) -> Iterator[File]:
        with super().open(number) if self._local[number] else opened(*self._object(number), self._fill) as file:
            yield file

    def read_ranges(self, numbers: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        if (local := self._local[numbers]).any():
            super().read_ranges(numbers[local], offsets[local], sizes[local], out, starts[local])
            numbers, offsets, sizes, starts = numbers[~local], offsets[~local], sizes[~local], starts[~local]
        if (wrong := (offsets < 0) | (sizes < 0) | (sizes > self.sizes[numbers] - offsets)).any():
            raise _past_the_end(self.paths[numbers[wrong.argmax()]])
        named, view = {number: self._object(number) for number in set(numbers.tolist())}, out.data
        rows = zip(numbers.tolist(), offsets.tolist(), sizes.tolist(), starts.tolist(), strict=True)
        self._fill([Range(*named[number], offset, view[at : at + size]) for number, offset, size, at in rows])

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return in_threads(work, list(items))

    def forget_cached(self) -> None:
        for number in np.flatnonzero(self._local).tolist():
            self._forget_cached(number)
        if self.cache:
            self.cache.forget(self)

    def _object(self, number: int) -> tuple[str, Version]:
        return self.locations[number], Version(int(self.sizes[number]), int(self.mtimes_ns[number]))

    def _fill(self, wanted: Sequence[Range]) -> None:
        (self.cache.fill if self.cache else objects.fill)(wanted)


def _past_the_end(name: str) -> DataError:
    advice = "Delete indexes/ in gpudata's cache folder, and open the dataset again."
    return DataError("the index asks for bytes past the end of the object", path=name, advice=advice)
