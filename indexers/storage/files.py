"""Reading the bytes of data files, and noticing when the files change.

All reading is `pread`, since a mapped file that shrinks kills the process. Descriptors run out, so the process keeps
only a bounded number open: the first files to be read get them, and the rest are opened for each read. In a shuffled
order no other choice would hit more often.

Each read is followed by a look at the file. A new size or modification time is an error. A new ctime alone may come
from `chmod` or from a rewrite by `cp -p`, and `FileSet.watch` says how those are told apart.
"""

import errno
import io
import os
import resource
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple, TypeVar

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import DataError, Unavailable, is_shortage
from indexers.storage.handles import CTIME_NS, DESCRIPTOR, FAILED, MTIME_NS, NAME, OUTCOME, SIZE, SOUND, UNOPENED

if TYPE_CHECKING:
    from indexers.storage.remote.cache import DiskCache


_MOST_ANCHORS = 32  # each takes a descriptor

_anchors: "weakref.WeakValueDictionary[tuple[str, int], _Anchor]" = weakref.WeakValueDictionary()

T = TypeVar("T")
R = TypeVar("R")

_REOPEN = "Open the dataset again to index it as it is now, and leave its files alone while they are read."
_FREE_SOME = "The file may well be sound. Close other files or raise `ulimit -n`, or give the job more memory."
_OUTAGES = {
    *(errno.ETIMEDOUT, errno.ESTALE, errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET),
}

_NO_NAMES = np.zeros(1, np.uint8)
_kept_descriptors: set[int] = set()
_keeping = threading.Lock()


class Stamp(NamedTuple):
    """The size and times of a file, by which a change is noticed.

    The ctime catches a replacement that keeps the size and the mtime. An object in a store has a hash of its ETag for
    an mtime, and a ctime of 0.
    """

    size: int
    mtime_ns: int
    ctime_ns: int


@dataclass(frozen=True)
class File:
    """An open file. `path` is the user's name for it; a compressed file is read from its expanded copy."""

    path: str
    size: int
    descriptor: int
    remote: ClassVar[bool] = False  # if set, each read may cost a request

    def read(self, offset: int, nbytes: int) -> bytes:
        """The `nbytes` at an offset, or fewer at the end of the file."""
        out = np.empty(max(0, min(nbytes, self.size - offset)), np.uint8)
        self.read_into(offset, out)
        return out.tobytes()

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out` with the bytes at an offset. A DataError is raised if the file has become too short."""
        done = 0
        while done < len(out):
            try:
                count = os.preadv(self.descriptor, [out.data[done:]], offset + done)
            except OSError as error:
                raise unreadable(self.path, error) from error
            if count == 0:
                raise _shrank(self.path, offset + len(out), os.fstat(self.descriptor).st_size)
            done += count

    def will_read_through(self) -> None:
        """Say that all of the file is about to be read, so that an object is fetched in large pieces."""

    def stream(self) -> BinaryIO:
        """The file for a library that wants a file object."""
        return io.BufferedReader(_Stream(self))


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._file.size)[whence]) < 0:
            raise OSError("a seek goes before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._file.size - self._at, 0)]
        self._file.read_into(self._at, out)
        self._at += len(out)
        return len(out)


@contextmanager
def open_local(path: str, location: str, size: int, mtime_ns: int) -> Iterator[File]:
    """The file whose bytes lie at `location`. A DataError is raised if it then lacks this size or time."""
    try:
        descriptor = os.open(location, os.O_RDONLY)
    except OSError as error:
        raise unreadable(path, error) from error
    try:
        yield File(path, size, descriptor)
        now = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if (now.st_size, now.st_mtime_ns) != (size, mtime_ns):
        raise DataError("the file changed while it was indexed", path=path, advice="Wait until it is written.")


def stamp_of(path: str) -> Stamp:
    """The stamp of a local file. A DataError is raised for anything else."""
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP) and os.path.islink(path):
            cause = f"this link to {os.readlink(path)} leads nowhere"
            raise DataError(cause, path=path, advice="Restore its target, or remove the link.") from error
        raise unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise DataError("this is a pipe or a device, which cannot be indexed", path=path, advice="Save it to a file.")
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def unreadable(path: str, error: OSError) -> DataError:
    """The error for a file that the system cannot read. It is `Unavailable` unless the fault is the file's own."""
    cause = f"cannot be read: {error.strerror or error}"
    if is_shortage(error):
        return Unavailable(cause, path=path, advice=_FREE_SOME)
    if error.errno in _OUTAGES:
        return Unavailable(cause, path=path, advice="Check the mount and the network behind it, and try again.")
    return DataError(cause, path=path, advice="Check that the file is there and that you may read it.")


class Tree:
    """The folders that the members of archives would lie in once unpacked. This base class has none."""

    def paths(self) -> list[str]:
        """Where each file of a set would lie."""
        return []

    def origins(self) -> list[str]:
        """The folders and globs that would name them."""
        return []

    def entries_in(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each name directly in a folder, and whether it is a folder's."""
        return iter(())


class FileSet:
    """The files of a source, each with the size and modification time at which it was indexed.

    `locations` says where the bytes lie, if not at `paths`; sizes and times are then those of the locations.
    """

    remote = False  # if set, some files are objects in a store, and `run` is not for them
    cache: "DiskCache | None" = None  # of those objects
    tree: Tree | None = None  # if the files are members of archives
    has_sums = False  # whether `check_sum` has anything to compare

    def __init__(self, paths: Sequence[str], sizes: Array, mtimes_ns: Array, locations: Sequence[str] | None = None):
        self.paths, self.sizes, self.mtimes_ns = paths, sizes, mtimes_ns
        self.locations = paths if locations is None else locations
        self._descriptors = np.full(len(paths), -1, np.int32)
        self._ctimes_ns = np.zeros(len(paths), np.int64)
        self._is_same: Callable[[int, File], bool] | None = None
        self._rewritten: set[int] = set()
        self._anchor: _Anchor | None = None
        weakref.finalize(self, _close_kept, self._descriptors).atexit = False  # threads may still be reading

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSet, (self.paths, self.sizes, self.mtimes_ns, self.locations), self.__getstate__()

    def __getstate__(self) -> tuple[Array, Callable[[int, File], bool] | None]:
        return self._ctimes_ns, self._is_same

    def __setstate__(self, state: tuple[Array, Callable[[int, File], bool] | None]) -> None:
        if state[1]:
            self.watch(state[0].copy(), state[1])  # a pickle's buffers may be read-only

    def watch(self, ctimes_ns: Array, is_same: Callable[[int, File], bool]) -> None:
        """Notice a rewrite that keeps the size and the mtime, in the files whose ctime is not given as 0.

        `chmod` and a new link change the ctime too, so `is_same(number, file)` then decides. The files are also
        followed from now on if their folder moves.
        """
        self._ctimes_ns, self._is_same = ctimes_ns, is_same
        self._anchor = None if self.remote else _anchor_of(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def holders(self) -> "FileSet":
        """The files or objects that these lie in. They are others only for members of archives."""
        return self

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """The number of each file among the `holders`, and the offset at which it starts there."""
        return numbers, np.zeros_like(numbers)

    def are_compressed(self, numbers: Array) -> bool:
        """Whether some of these files are not plain ranges of their `holders`."""
        return False

    def check_sum(self, number: int) -> None:
        """Raise a DataError if a file fails the checksum that its archive has for it."""

    @contextmanager
    def open(self, number: int) -> Iterator[File]:
        """The open file. A DataError is raised if it has changed or vanished."""
        path, size = self.paths[number], int(self.sizes[number])
        kept = self._descriptors[number] >= 0 or self._keep(number)
        descriptor = int(self._descriptors[number]) if kept else self._open(number)
        try:
            yield (file := File(path, size, descriptor))
            self._check(number, file)  # after reading, so that a change in the middle of a read is seen too
        finally:
            if not kept:
                os.close(descriptor)

    def _check(self, number: int, file: File) -> None:
        now = os.fstat(file.descriptor)
        if now.st_size < file.size:
            raise _shrank(file.path, file.size, now.st_size)
        if (now.st_size, now.st_mtime_ns) != (file.size, self.mtimes_ns[number]) or now.st_nlink == 0:
            raise DataError("the file changed or vanished after it was indexed", path=file.path, advice=_REOPEN)
        if self._is_same and self._ctimes_ns[number] not in (0, now.st_ctime_ns):
            if number in self._rewritten or not self._is_same(number, file):
                self._rewritten.add(number)  # or each of its samples would cost a scan
                cause = "the file changed after it was indexed, though its size and modification time did not"
                raise DataError(cause, path=file.path, advice=_REOPEN)
            self._ctimes_ns[number] = now.st_ctime_ns

    def read_ranges(self, numbers: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        """Copy `sizes[k]` bytes at `offsets[k]` of file `numbers[k]` to `out[starts[k]:]`. All are int64 arrays."""
        if len(numbers) == 1:  # not worth loading the compiler for
            with self.open(int(numbers[0])) as file:
                file.read_into(int(offsets[0]), out[starts[0] : starts[0] + sizes[0]])
        elif len(numbers):
            from indexers.storage.syscalls import read_ranges

            order = numbers.argsort(kind="stable")  # so that each file is opened and checked once
            numbers = numbers[order]
            self.run(read_ranges, numbers, numbers, offsets[order], sizes[order], out, starts[order])

    def run(self, reader: Callable[..., int], numbers: Array, *arguments: object) -> int:
        """Call a compiled `reader(handles, names, *arguments)`, with a handle for each of `numbers`.

        The reader uses `indexers.storage.syscalls`. What went wrong in it is raised here as a DataError.
        """
        handles = np.zeros((len(numbers), OUTCOME + 1), np.int64)
        handles[:, DESCRIPTOR] = descriptors = self._descriptors[numbers]
        handles[:, SIZE], handles[:, MTIME_NS] = self.sizes[numbers], self.mtimes_ns[numbers]
        handles[:, CTIME_NS] = self._ctimes_ns[numbers]
        folder = self._anchor and self._anchor.now
        names = self._name_the_closed(numbers, handles) if np.count_nonzero(descriptors < 0) else _NO_NAMES
        result = reader(handles, names, *arguments)
        if np.count_nonzero(handles[:, OUTCOME]):
            if self._anchor and UNOPENED in handles[:, OUTCOME]:
                self._anchor.follow()
                if self._anchor.now != folder:
                    return self.run(reader, numbers, *arguments)
            self._explain(numbers, handles[:, OUTCOME])
        return result

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results of work that opens files one at a time. For objects, many items are under way at once."""
        return [work(item) for item in items]

    def forget_cached(self) -> None:
        """Drop the files from the system's cache or the disk cache, so that the next reads go to storage."""
        for number in range(len(self)):
            self._forget_cached(number)

    def _forget_cached(self, number: int) -> None:
        if not hasattr(os, "posix_fadvise"):
            raise ValueError("this system cannot drop files from its cache: leave out --cold")
        with self.open(number) as file:
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _name_the_closed(self, numbers: Array, handles: Array) -> Bytes:
        """Keep open what may be kept, and give the other files' paths as C strings."""
        names, starts, room = bytearray(1), {}, True
        wanted = numbers.tolist()
        for number in set(numbers[handles[:, DESCRIPTOR] < 0].tolist()):
            if not (room := room and self._keep(number)):
                starts[number] = len(names)
                names += os.fsencode(self._location(number)) + b"\0"
        handles[:, DESCRIPTOR] = self._descriptors[numbers]
        handles[:, NAME] = [starts.get(number, 0) for number in wanted]
        return np.frombuffer(names, np.uint8)

    def _explain(self, numbers: Array, outcomes: Array) -> None:
        """Raise the error behind a compiled reader's outcomes. A file that was only doubted may pass the check."""
        for number in np.unique(numbers[outcomes != SOUND]).tolist():
            with self.open(number):
                pass
        if len(unopened := numbers[outcomes == UNOPENED]):  # it has opened just now, so the fault was not its own
            raise Unavailable("could not be opened for a moment", path=self.paths[unopened[0]], advice=_FREE_SOME)
        if len(failed := numbers[outcomes == FAILED]):
            advice = "Check the disk or the network behind it, and open the dataset again."
            raise DataError("a read failed or fell short", path=self.paths[failed[0]], advice=advice)

    def _location(self, number: int) -> str:
        return self._anchor.locate(self.locations[number]) if self._anchor else self.locations[number]

    def _open(self, number: int) -> int:
        location = self._location(number)
        try:
            return os.open(location, os.O_RDONLY)
        except FileNotFoundError:
            if self._anchor:
                self._anchor.follow()
                if self._location(number) != location:
                    return self._open(number)
            raise DataError("the file vanished after it was indexed", path=self.paths[number], advice=_REOPEN) from None
        except OSError as error:
            raise unreadable(self.paths[number], error) from error

    def _keep(self, number: int) -> bool:
        """Open a file for as long as this set lives, if the process has room."""
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(_kept_descriptors) >= (1024 if soft_limit == resource.RLIM_INFINITY else min(1024, soft_limit // 4)):
            return False
        descriptor = self._open(number)
        with _keeping:
            if self._descriptors[number] < 0:
                self._descriptors[number] = descriptor
                _kept_descriptors.add(descriptor)
                return True
        os.close(descriptor)  # another thread was first
        return True


class _Anchor:
    """The open folder that holds all files of a source, by which a running job finds them after it has been moved.

    `now` is where it was last seen. Both paths end in a slash.
    """

    def __init__(self, folder: str) -> None:
        self.folder = self.now = folder
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # threads may still be reading

    def locate(self, path: str) -> str:
        if self.now is self.folder or not path.startswith(self.folder):
            return path
        return self.now + path[len(self.folder) :]

    def follow(self) -> None:
        """Look where the folder is now. Only Linux tells."""
        with suppress(OSError):
            self.now = os.path.join(os.readlink(f"/proc/self/fd/{self._descriptor}"), "")


def _anchor_of(paths: Sequence[str]) -> _Anchor | None:
    """The anchor for some local files, which sources in one folder share. None if there is no room for it."""
    try:
        folder = os.path.join(os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))]), "")
        key = folder, os.stat(folder).st_ino
        anchor = _anchors.get(key)
        if anchor is None and len(_anchors) < _MOST_ANCHORS:
            anchor = _anchors[key] = _Anchor(folder)
    except OSError:
        return None
    return anchor


def run_on(data: Bytes, reader: Callable[..., int], count: int, *arguments: object) -> int:
    """Call a reader as `FileSet.run` does, with `count` handles that all stand for a file that holds `data`."""
    with open(os.memfd_create("gpudata"), "wb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(data.data)
        file.flush()
        handles = np.zeros((count, OUTCOME + 1), np.int64)
        handles[:, DESCRIPTOR] = file.fileno()
        result = reader(handles, _NO_NAMES, *arguments)
    if (handles[:, OUTCOME] == FAILED).any():
        raise OSError("bytes that were fetched could not be read back from memory")
    return result


def _shrank(path: str, expected: int, found: int) -> DataError:
    cause = f"the file shrank after it was indexed: expected {expected:,} bytes, found {found:,}"
    return DataError(cause, path=path, advice=_REOPEN)


def _close_kept(descriptors: Array) -> None:
    for descriptor in descriptors[descriptors >= 0].tolist():
        _kept_descriptors.discard(descriptor)
        os.close(descriptor)
