"""Where an export goes: what it needs of such a place, and how a local folder gives it."""

import errno
import fcntl
import os
import secrets
import shutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from crc32c import crc32c

from indexers.base.arena import Bytes
from indexers.storage.urls import parent_of

GO_ON = "When that is put right, the same export goes on from where it stopped"

Buffer = bytes | Bytes

_BLOCK, _FLUSH_BYTES = 2**20, 2**22
_GZIP_EFFORT = 4  # nearly as small as zlib's default, in about half the time

WORK = ".gpudata-work"

_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV)

# A file under a temporary name, with its size and checksum.


def view_of(buffer: Buffer) -> memoryview:
    return memoryview(buffer) if isinstance(buffer, bytes) else buffer.data


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """An error names the file that it was meant to become."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot be written: {error.strerror}. {GO_ON}", str(path)) from error


def blocks_of(path: Path | str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            yield block


def checksum_of(path: Path | str) -> int:
    crc = 0
    for block in blocks_of(path):
        crc = crc32c(block, crc)
    return crc


def flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Output:
    """It lies in `scratch`, and is to become `path`: by a new name if it `stays`, and else by an upload."""

    def __init__(self, scratch: str, path: str, stays: bool, mode: int, gzip: bool = False) -> None:
        self.path, self.nbytes, self.crc, self._flushing, self._stays = path, 0, 0, 0, stays
        self.temporary = f"{scratch}/{secrets.token_hex(8)}.partial"
        self._blamed = path if stays else os.path.dirname(scratch)
        self._gzip = zlib.compressobj(_GZIP_EFFORT, wbits=16 + zlib.MAX_WBITS) if gzip else None
        with writing(self._blamed):
            self._descriptor: int | None = os.open(self.temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def write(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._append(self._gzip.compress(view_of(buffer)) if self._gzip else buffer)

    def rewrite_start(self, start: bytes) -> None:
        with writing(self._blamed):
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
            with writing(self._blamed):
                os.close(descriptor)

    def _append(self, buffer: Buffer) -> None:
        view = view_of(buffer)
        with writing(self._blamed):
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
        """On Linux this sets the disk to work without waiting for it, which leaves little for the last flush."""
        first, self._flushing = self._flushing, self.nbytes
        if self._stays and hasattr(os, "posix_fadvise") and self._descriptor is not None and self.nbytes > first:
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, first, self.nbytes - first, os.POSIX_FADV_DONTNEED)


# Where an export goes: what it needs of such a place, and how a local folder gives it.


@dataclass(frozen=True)
class Target(ABC):
    """Names are paths under `root`. A file appears whole or not at all, and stays once it has appeared.

    mode: the most permissions that a new local file gets.
    """

    root: str
    mode: int = 0o666
    is_local: ClassVar[bool]

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def within(self, folder: str) -> Self:
        return replace(self, root=self.path(folder))

    def parents(self) -> Iterator[str]:
        folder = os.path.realpath(self.root) if self.is_local else self.root
        while folder != (folder := parent_of(folder)):
            yield folder

    def publish(self, name: str, buffers: Iterable[Buffer]) -> int:
        """Write one file, and give its checksum."""
        with self.scratch() as scratch:
            output = Output(scratch, self.path(name), self.is_local, self.mode)
            try:
                output.write(buffers)
                output.close()
                self.settle({name: output})
                self.put({name: output})
            finally:
                output.discard()
        return output.crc

    def read(self, name: str) -> bytes | None:
        return self.read_all([name])[0]

    @abstractmethod
    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        """None for one that is absent."""

    @abstractmethod
    def checksum(self, name: str) -> int: ...

    @abstractmethod
    def names_in(self, folder: str = "") -> set[str]:
        """Of the files and folders directly in it."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def taken(self, names: Iterable[str]) -> list[str]: ...

    @abstractmethod
    def sizes(self) -> tuple[Callable[[str], int | None], Collection[str] | None]:
        """What tells a file's size; and all names, if they had to be listed for it."""

    @abstractmethod
    def newer_than(self, other: str, names: Iterable[str]) -> list[str]:
        """Those of the files that are known to have been written no earlier than another."""

    @abstractmethod
    def check_folders(self, folders: Iterable[str]) -> None:
        """Raise a ValueError if files cannot go into one of these."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keep other exports out, if that can be done."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[str]:
        """A local folder for Outputs."""

    @abstractmethod
    def settle(self, outputs: Mapping[str, Output]) -> None:
        """Do what must come before `put`."""

    @abstractmethod
    def put(self, outputs: Mapping[str, Output]) -> None: ...

    @abstractmethod
    def copy_from(self, other: "Target", names: Sequence[str]) -> None:
        """Give this folder some files of one that lies in it, under the same names."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def sweep(self) -> None:
        """Make room for receipts, and remove the temporary files of all tasks."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None: ...


class Directory(Target):
    """Files are written under temporary names, flushed and renamed."""

    is_local = True

    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        def read(name: str) -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return Path(self.root, name).read_bytes()
            return None

        return list(map(read, names))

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

    def check_folders(self, folders: Iterable[str]) -> None:
        for folder in (Path(self.root, name) for name in folders):
            if not lies_inside(folder, Path(self.root)):
                raise ValueError(f"{folder} leads out of {self.root} through a link: remove the link")
            nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
            if not nearest.is_dir():
                raise ValueError(f"{nearest} is in the way of a folder: move it away. {GO_ON}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(self.root):
            os.makedirs(self.root, self._folder_mode, exist_ok=True)
            descriptor = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"another export is writing to {self.root}: wait for it, or choose another folder"
                ) from None
            except OSError:  # no locks here: the marker still keeps out exports that differ
                pass
            yield
        finally:
            os.close(descriptor)

    def scratch(self) -> AbstractContextManager[str]:
        return nullcontext(self.path(WORK))

    def settle(self, outputs: Mapping[str, Output]) -> None:
        for output in outputs.values():
            with writing(output.path):
                flush(output.temporary)
        self.check_folders(set(map(os.path.dirname, outputs)))

    def put(self, outputs: Mapping[str, Output]) -> None:
        folders = self._folders_of(outputs)
        with writing(self.root):
            for folder in folders:
                self._make(folder)
            for output in outputs.values():
                os.replace(output.temporary, output.path)
            for folder in folders:
                flush(folder)

    def copy_from(self, other: Target, names: Sequence[str]) -> None:
        """As hard links, which take no room, where the file system has them."""
        folders = self._folders_of(names)
        with writing(self.root):
            for folder in folders:
                self._make(folder)
            for name in names:
                try:
                    os.link(other.path(name), self.path(name))
                except OSError as error:
                    if error.errno not in _NO_LINKS:
                        raise
                    self.publish(name, blocks_of(other.path(name)))
            for folder in folders:
                flush(folder)

    def remove(self, names: Iterable[str]) -> None:
        """And the folders that this leaves empty."""
        root, inside = Path(self.root), dict[Path, bool]()
        with writing(root):
            for path in map(root.joinpath, names):
                if path.parent not in inside:
                    inside[path.parent] = lies_inside(path.parent, root)
                if inside[path.parent]:
                    path.unlink(missing_ok=True)
            flush(root)
        for folder in filter(inside.get, inside):
            with suppress(OSError):  # it holds more
                while folder not in (root, root / WORK):
                    folder.rmdir()
                    folder = folder.parent

    def sweep(self) -> None:
        with writing(self.root):
            self._make(Path(self.root, WORK))
            for leftover in Path(self.root, WORK).glob("*.partial"):
                leftover.unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        for _ in range(3):  # a task that runs twice may add a file meanwhile
            shutil.rmtree(self.path(folder), ignore_errors=True)

    @property
    def _folder_mode(self) -> int:
        """Whoever may read the files may enter their folders."""
        return self.mode | (self.mode & 0o444) >> 2

    def _make(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(self._folder_mode, exist_ok=True)

    def _folders_of(self, names: Iterable[str]) -> set[Path]:
        return {Path(self.root, folder) for folder in set(map(os.path.dirname, names))}


def lies_inside(folder: Path, out: Path) -> bool:
    """Whether it does so after links are followed."""
    return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(out))
