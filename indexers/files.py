"""Byte access to data files.

All reading is `pread`, since a mapped file that shrinks kills the process. One bounded cache of descriptors serves
the whole process, since they run out.
"""

import os
import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from indexers.arena import Array, Bytes
from indexers.errors import DataError

_REOPEN = "Open the dataset again to index it as it is now, and leave its files alone while they are read."


@dataclass(frozen=True)
class File:
    """An open file. `path` is the user's name for it; a compressed file is read from its expanded copy."""

    path: str
    size: int
    descriptor: int

    def read(self, offset: int, nbytes: int) -> bytes:
        """Up to `nbytes`: fewer only at the end of the file."""
        out = np.empty(max(0, min(nbytes, self.size - offset)), np.uint8)
        self.read_into(offset, out)
        return out.tobytes()

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out`, which the file held when it was indexed."""
        done = 0
        while done < len(out):
            try:
                count = os.preadv(self.descriptor, [out.data[done:]], offset + done)
            except OSError as error:
                raise unreadable(self.path, error) from error
            if count == 0:
                cause = f"expected {offset + len(out):,} bytes, found {os.fstat(self.descriptor).st_size:,}"
                raise DataError(f"the file shrank after it was indexed: {cause}", path=self.path, advice=_REOPEN)
            done += count


def unreadable(path: str, error: OSError) -> DataError:
    advice = "Check that the file is there and that you may read it."
    return DataError(f"cannot be read: {error.strerror or error}", path=path, advice=advice)


class FileSet:
    """The files of a source, each with the size and modification time at which it was indexed.

    `locations` says where the bytes lie, if not at `paths`; sizes and times are then those of the locations.
    """

    def __init__(self, paths: Sequence[str], sizes: Array, mtimes_ns: Array, locations: Sequence[str] | None = None):
        self.paths, self.sizes, self.mtimes_ns = paths, sizes, mtimes_ns
        self.locations = paths if locations is None else locations

    def __len__(self) -> int:
        return len(self.paths)

    @contextmanager
    def open(self, number: int) -> Iterator[File]:
        """The file, or a DataError if it has changed or vanished."""
        path, location = self.paths[number], self.locations[number]
        size, mtime_ns = int(self.sizes[number]), int(self.mtimes_ns[number])
        try:
            handle = _HANDLES.get(location, size, mtime_ns)
        except FileNotFoundError:
            raise DataError("the file vanished after it was indexed", path=path, advice=_REOPEN) from None
        except OSError as error:
            raise unreadable(path, error) from error
        yield File(path, size, handle.descriptor)
        # Checked after reading, so that a change in the middle of a read is seen too.
        now = os.fstat(handle.descriptor)
        if (now.st_size, now.st_mtime_ns) != (size, mtime_ns) or now.st_nlink == 0:
            _HANDLES.forget(location, size, mtime_ns)
            raise DataError("the file changed or vanished after it was indexed", path=path, advice=_REOPEN)

    def read_ranges(self, numbers: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        """Copy `sizes[k]` bytes at `offsets[k]` of file `numbers[k]` to `out[starts[k]:]`. All are int64 arrays."""
        for number, offset, size, start in zip(*(a.tolist() for a in (numbers, offsets, sizes, starts)), strict=True):
            with self.open(number) as file:
                file.read_into(offset, out[start : start + size])


class _Handle:
    """Closes its descriptor when the cache and every reader have let go of it."""

    def __init__(self, location: str) -> None:
        self.descriptor = os.open(location, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class _HandleCache:
    def __init__(self) -> None:
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = 1024 if soft_limit == resource.RLIM_INFINITY else min(1024, soft_limit // 4)
        self._handles: OrderedDict[tuple[str, int, int], _Handle] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, location: str, size: int, mtime_ns: int) -> _Handle:
        key = (location, size, mtime_ns)
        handle = self._handles.get(key)
        if handle is None:
            handle = _Handle(location)
            with self._lock:
                self._handles[key] = handle
                while len(self._handles) > self._capacity:
                    self._handles.popitem(last=False)
        return handle

    def forget(self, location: str, size: int, mtime_ns: int) -> None:
        with self._lock:
            self._handles.pop((location, size, mtime_ns), None)


_HANDLES = _HandleCache()
