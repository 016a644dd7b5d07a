"""The interface of a folder that is read, listed, written and locked wherever it lies, and a local one.

`indexers.storage.paths.folder_at` gives the right kind for a path or a URL.
"""

import errno
import fcntl
import glob
import os
import secrets
import shutil
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, ClassVar, Self, TypeVar

from crc32c import crc32c

from indexers.base.arena import Bytes
from indexers.base.errors import DataError
from indexers.storage import privacy
from indexers.storage.cache import draft, remove_abandoned_drafts, user_cache
from indexers.storage.files import File, Stamp, open_local
from indexers.storage.urls import is_url, parent_of

T = TypeVar("T")
R = TypeVar("R")
Buffer = bytes | Bytes

WORK = ".gpudata-work"  # inside a folder, for outputs and whatever else lasts only while it is written

_BLOCK, _FLUSH_BYTES = 2**20, 2**22
_GZIP_EFFORT = 4  # nearly as small as zlib's default, in about half the time
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV)


class Output:
    """A file that is being written under a temporary name, with its size and checksum so far.

    It lies in `scratch` until `Folder.put` gives it its name: by a rename if the folder is local, else by an upload.
    """

    def __init__(self, folder: "Folder", name: str, scratch: str, gzip: bool = False) -> None:
        self.path, self._stays = folder.path(name), not folder.remote
        self.nbytes = self.crc = self._flushing = 0
        self.temporary = f"{scratch}/{secrets.token_hex(8)}.partial"
        self._writing = partial(folder.writing, self.path if self._stays else os.path.dirname(scratch))
        self._gzip = zlib.compressobj(_GZIP_EFFORT, wbits=16 + zlib.MAX_WBITS) if gzip else None
        with self._writing():
            self._descriptor: int | None = os.open(self.temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder.mode)

    def write(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._append(self._gzip.compress(view_of(buffer)) if self._gzip else buffer)

    def rewrite_start(self, start: bytes) -> None:
        """Write over the file's first bytes, as for a header that is known only at the end."""
        with self._writing():
            self._put(memoryview(start), 0)
            self.crc = checksum_of(self.temporary)

    def close(self) -> None:
        if self._gzip:
            self._append(self._gzip.flush())
        self._start_flush()
        self._release()

    def discard(self) -> None:
        """Remove it, unless it has been renamed."""
        with suppress(OSError):
            self._release()
        with suppress(OSError):
            os.unlink(self.temporary)

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with self._writing():
                os.close(descriptor)

    def _append(self, buffer: Buffer) -> None:
        view = view_of(buffer)
        with self._writing():
            for at in range(0, len(view), _BLOCK):  # so that the write finds in the cache what the checksum read
                self.crc = crc32c(block := view[at : at + _BLOCK], self.crc)
                self._put(block, self.nbytes)
                self.nbytes += len(block)
                if self.nbytes - self._flushing >= _FLUSH_BYTES:
                    self._start_flush()

    def _put(self, data: memoryview, offset: int) -> None:
        assert self._descriptor is not None
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count

    def _start_flush(self) -> None:
        """Set the disk to work without waiting for it, on Linux, which leaves little for the last flush."""
        first, self._flushing = self._flushing, self.nbytes
        if self._stays and hasattr(os, "posix_fadvise") and self._descriptor is not None and self.nbytes > first:
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, first, self.nbytes - first, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class Folder(ABC):
    """A local folder, or one in a store. Names are paths under `root`, and a file appears whole or not at all.

    `write` and `remove` are for what can be made again, as in a cache. What `publish`, `put`, `copy_from` and `clear`
    have done also outlasts a crash of the machine. Failures are OSErrors from a disk, and DataErrors from a store.

    mode: the most permissions that a new local file gets.
    advice: a sentence to end the message of a failure with.
    """

    root: str
    mode: int = privacy.PUBLIC
    advice: str = ""
    remote: ClassVar[bool]  # if set, each call costs a request

    def __str__(self) -> str:
        return self.root

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def within(self, folder: str) -> Self:
        return replace(self, root=self.path(folder))

    def parents(self) -> Iterator[str]:
        """The folders around this one, the nearest first."""
        folder = self.root if self.remote else os.path.realpath(self.root)
        while folder != (folder := parent_of(folder)):
            yield folder

    def nearby(self) -> Path:
        """A folder on this machine for what cannot lie in a store, such as locks: this one, or the user's cache."""
        return user_cache() if self.remote else Path(self.root)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results of work on this folder's files. In a store, many items are under way at once."""
        return [work(item) for item in items]

    # Reading and listing

    def read(self, name: str) -> bytes | None:
        """The bytes of a file, or None if it is absent."""
        return self.read_all([name])[0]

    @abstractmethod
    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        """The bytes of each file, or None for one that is absent."""

    @abstractmethod
    def open(self, name: str, stamp: Stamp) -> AbstractContextManager[File]:
        """A file that `stamps_in` has listed. A DataError is raised if it is gone, forbidden or changed."""

    def passing_over_refusals(self) -> AbstractContextManager[None]:
        """End a block quietly if a file is gone or cannot be read. The outage of a store is still raised."""
        return suppress(DataError)

    @abstractmethod
    def checksum(self, name: str) -> int:
        """The CRC-32C of a file, which is read through."""

    @abstractmethod
    def names_in(self, folder: str = "") -> set[str]:
        """The names of the files and folders directly in this folder, or in one inside it."""

    @abstractmethod
    def stamps_in(self, folders: Sequence[str]) -> list[dict[str, Stamp]]:
        """The files directly in each inner folder, sorted and named from `root`. A forbidden one has none."""

    @abstractmethod
    def sizes(self) -> tuple[Callable[[str], int | None], Collection[str] | None]:
        """A function that gives a file's size, or None if it is absent; and all names, if that took a listing."""

    @abstractmethod
    def taken(self, names: Iterable[str]) -> list[str]:
        """Those of the names under which something exists already."""

    @abstractmethod
    def is_file(self) -> bool:
        """Whether a file stands where this folder should be."""

    def newer_than(self, other: str, names: Iterable[str]) -> list[str]:
        """Those of the files that are known to have been written no earlier than another."""
        return []

    def touch(self, name: str) -> None:  # noqa: B027
        """Have a file count as written just now for `newer_than`, if that can be done."""

    @abstractmethod
    def first_inside(self, paths: Iterable[str]) -> str | None:
        """A place in this folder at which one of these files lies, or None. Links are followed."""

    @abstractmethod
    def lies_in(self, source: str, named_alike: bool) -> bool:
        """Whether a folder or glob would find the files here. With `named_alike`, they match the glob's last part."""

    # Files that can be made again

    def write(self, name: str, pieces: Iterable[bytes | memoryview], mode: int = privacy.PUBLIC) -> None:
        """Write one file directly in this folder."""

        def fill(out: BinaryIO) -> str:
            out.writelines(pieces)
            return name

        self.create(fill, mode)

    @abstractmethod
    def create(self, fill: Callable[[BinaryIO], str | None], mode: int) -> str | None:
        """Make a file that `fill` writes and only then names, and give that name. Without one there is no file."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the files that are there."""

    def tidy(self) -> int:
        """Remove what killed calls of `create` have left directly in this folder, and count the entries looked at."""
        return 0

    def mode_for(self, sources: Iterable[str]) -> int:
        """The mode for a new file here that is made from these files. A store has rules of its own."""
        return self.mode

    def restrict(self, sources: Iterable[str]) -> None:  # noqa: B027
        """Make the files directly in this folder no more readable than these."""

    # Files that must last

    def publish(self, name: str, buffers: Iterable[Buffer]) -> int:
        """Write one file, and give its checksum."""
        with self.scratch() as scratch:
            output = Output(self, name, scratch)
            try:
                output.write(buffers)
                output.close()
                self.settle({name: output})
                self.put({name: output})
            finally:
                output.discard()
        return output.crc

    @abstractmethod
    def scratch(self) -> AbstractContextManager[str]:
        """A local folder for outputs."""

    def settle(self, outputs: Mapping[str, Output]) -> None:  # noqa: B027
        """Flush outputs to the disk, which is the slow part of `put`. A store needs nothing of the kind."""

    @abstractmethod
    def put(self, outputs: Mapping[str, Output]) -> None:
        """Give settled outputs their names."""

    @abstractmethod
    def copy_from(self, other: "Folder", names: Sequence[str]) -> None:
        """Copy some files from a folder inside this one, under the same names."""

    def clear(self, names: Iterable[str]) -> None:
        """Remove files, and the folders that this leaves empty. No link is followed out of this folder."""
        self.remove(names)

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove an inner folder with all that it holds."""

    def sweep(self) -> None:  # noqa: B027
        """Make the folder WORK, and remove the outputs of all writers from it. A store's lie on the writers' disks."""

    def check_folders(self, folders: Iterable[str]) -> None:  # noqa: B027
        """Raise a ValueError if files cannot go into one of these inner folders."""

    def as_private_as(self, paths: Iterable[str]) -> Self:
        """The same folder, but its new files are closed to whoever may not read these files and folders."""
        return self

    def locked(self) -> AbstractContextManager[None]:
        """Keep other exports out, or raise a ValueError if one is in. A store has no locks."""
        return nullcontext()

    @contextmanager
    def writing(self, path: Path | str) -> Iterator[None]:
        """Have an OSError name the file that was being written, rather than a temporary one."""
        try:
            yield
        except OSError as error:
            cause = f"cannot be written: {error.strerror}. {self.advice}".rstrip()
            raise OSError(error.errno, cause, str(path)) from error


class LocalFolder(Folder):
    """A folder on a disk, where files are written under temporary names and renamed."""

    remote = False

    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        def read(name: str) -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return Path(self.root, name).read_bytes()
            return None

        return list(map(read, names))

    def open(self, name: str, stamp: Stamp) -> AbstractContextManager[File]:
        return open_local(self.path(name), self.path(name), stamp.size, stamp.mtime_ns)

    def stamps_in(self, folders: Sequence[str]) -> list[dict[str, Stamp]]:
        found: list[dict[str, Stamp]] = [{} for _ in folders]
        for folder, stamps in zip(folders, found, strict=True):
            with suppress(OSError):
                for name in sorted(os.path.join(folder, name) for name in os.listdir(self.path(folder))):
                    with suppress(OSError):  # it has just been removed
                        if stat.S_ISREG((status := os.stat(self.path(name))).st_mode):
                            stamps[name] = Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return found

    def first_inside(self, paths: Iterable[str]) -> str | None:
        if not os.path.exists(self.root):
            return None
        paths = [path for path in paths if not is_url(path)]
        places = (*sorted(set(map(os.path.dirname, paths))), *filter(os.path.islink, paths))
        return next((os.path.realpath(place) for place in places if _lies_inside(Path(place), Path(self.root))), None)

    def lies_in(self, source: str, named_alike: bool) -> bool:
        if is_url(source) or os.path.isfile(source):
            return False
        root, folders = Path(self.root), os.path.dirname(source)
        around = {folder for one in (root, Path(os.path.realpath(root))) for folder in (one, *one.parents)}
        return (
            Path(os.path.realpath(source.partition("**")[0])) in around
            or (named_alike and glob.has_magic(folders) and root.match(folders))  # as in data/*/*.fits
            or any(folder.match(source) for folder in around)
        )

    def create(self, fill: Callable[[BinaryIO], str | None], mode: int) -> str | None:
        with draft(Path(self.root, "draft"), self.mode & mode) as (out, path):
            if name := fill(out):
                out.flush()
                os.replace(path, self.path(name))
        return name

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            Path(self.root, name).unlink(missing_ok=True)

    def tidy(self) -> int:
        return remove_abandoned_drafts(Path(self.root))

    def mode_for(self, sources: Iterable[str]) -> int:
        return privacy.mode_for(sources, Path(self.root))

    def restrict(self, sources: Iterable[str]) -> None:
        if names := self.stamps_in([""])[0]:
            mode = self.mode_for(sources)
            for name in names:
                privacy.narrow(self.path(name), mode)

    def as_private_as(self, paths: Iterable[str]) -> Self:
        return replace(self, mode=self.mode & privacy.common_mode(paths, Path(self.root)))

    def checksum(self, name: str) -> int:
        return checksum_of(self.path(name))

    def names_in(self, folder: str = "") -> set[str]:
        return set(os.listdir(self.path(folder))) - {"lost+found"} if os.path.exists(self.path(folder)) else set()

    def is_file(self) -> bool:
        return os.path.lexists(self.root) and not os.path.isdir(self.root)

    def taken(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.path(name))]

    def sizes(self) -> tuple[Callable[[str], int | None], None]:
        def size_of(name: str) -> int | None:
            with suppress(OSError):
                return os.stat(self.path(name)).st_size
            return None

        return size_of, None

    def newer_than(self, other: str, names: Iterable[str]) -> list[str]:
        then = os.stat(self.path(other)).st_mtime_ns
        return [name for name in names if os.stat(self.path(name)).st_ctime_ns >= then]  # `cp -p` keeps the mtime

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.path(name))

    def check_folders(self, folders: Iterable[str]) -> None:
        for folder in (Path(self.root, name) for name in folders):
            if not _lies_inside(folder, Path(self.root)):
                raise ValueError(f"{folder} leads out of {self.root} through a link: remove the link")
            nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
            if not nearest.is_dir():
                raise ValueError(f"{nearest} is in the way of a folder: move it away. {self.advice}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.writing(self.root):
            os.makedirs(self.root, self._folder_mode, exist_ok=True)
            descriptor = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"another export is writing to {self.root}: wait for it, or choose another folder"
                raise ValueError(message) from None
            except OSError:  # no locks here: the marker still keeps out exports that differ
                pass
            yield
        finally:
            os.close(descriptor)

    def scratch(self) -> AbstractContextManager[str]:
        return nullcontext(self.path(WORK))

    def settle(self, outputs: Mapping[str, Output]) -> None:
        for output in outputs.values():
            with self.writing(output.path):
                _flush(output.temporary)
        self.check_folders(set(map(os.path.dirname, outputs)))

    def put(self, outputs: Mapping[str, Output]) -> None:
        folders = self._folders_of(outputs)
        with self.writing(self.root):
            for folder in folders:
                self._make(folder)
            for output in outputs.values():
                os.replace(output.temporary, output.path)
            for folder in folders:
                _flush(folder)

    def copy_from(self, other: Folder, names: Sequence[str]) -> None:
        """Make hard links, which take no room, where the file system has them."""
        folders = self._folders_of(names)
        with self.writing(self.root):
            for folder in folders:
                self._make(folder)
            for name in names:
                try:
                    os.link(other.path(name), self.path(name))
                except OSError as error:
                    if error.errno not in _NO_LINKS:
                        raise
                    self.publish(name, _blocks_of(other.path(name)))
            for folder in folders:
                _flush(folder)

    def clear(self, names: Iterable[str]) -> None:
        root, inside = Path(self.root), dict[Path, bool]()
        with self.writing(root):
            for path in map(root.joinpath, names):
                if path.parent not in inside:
                    inside[path.parent] = _lies_inside(path.parent, root)
                if inside[path.parent]:
                    path.unlink(missing_ok=True)
            _flush(root)
        for folder in filter(inside.get, inside):
            with suppress(OSError):  # it holds more
                while folder not in (root, root / WORK):
                    folder.rmdir()
                    folder = folder.parent

    def sweep(self) -> None:
        with self.writing(self.root):
            self._make(Path(self.root, WORK))
            for leftover in Path(self.root, WORK).glob("*.partial"):
                leftover.unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        for _ in range(3):  # a task that runs twice may add a file meanwhile
            shutil.rmtree(self.path(folder), ignore_errors=True)

    @property
    def _folder_mode(self) -> int:
        """The mode that lets whoever may read the files enter their folders."""
        return self.mode | (self.mode & 0o444) >> 2

    def _make(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(self._folder_mode, exist_ok=True)

    def _folders_of(self, names: Iterable[str]) -> set[Path]:
        return {Path(self.root, folder) for folder in set(map(os.path.dirname, names))}


def view_of(buffer: Buffer) -> memoryview:
    return memoryview(buffer) if isinstance(buffer, bytes) else buffer.data


def checksum_of(path: Path | str) -> int:
    """The CRC-32C of a local file."""
    crc = 0
    for block in _blocks_of(path):
        crc = crc32c(block, crc)
    return crc


def _blocks_of(path: Path | str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            yield block


def _flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lies_inside(path: Path, folder: Path) -> bool:
    """Whether a path lies in a folder, after links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
