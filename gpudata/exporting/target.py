"""Where an export goes: what it needs of such a place, and how a local folder gives it."""

import fcntl
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from gpudata.exporting.output import Buffer, Output, checksum_of, flush, writing
from indexers.exports.access import parent_of

WORK = ".gpudata-work"


@dataclass(frozen=True)
class Target(ABC):
    """Names are paths under `root`. A file appears whole or not at all, and stays once it has appeared."""

    root: str
    is_local: ClassVar[bool]

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def parents(self) -> Iterator[str]:
        folder = os.path.realpath(self.root) if self.is_local else self.root
        while folder != (folder := parent_of(folder)):
            yield folder

    def publish(self, name: str, buffers: Iterable[Buffer]) -> int:
        """Write one file, and give its checksum."""
        with self.scratch() as scratch:
            output = Output(scratch, self.path(name), self.is_local)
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
    def remove(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def sweep(self) -> None:
        """Make room for receipts, and remove the temporary files of all tasks."""

    @abstractmethod
    def remove_work(self) -> None: ...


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

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(self.root):
            os.makedirs(self.root, exist_ok=True)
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
        for folder in self._folders_of(outputs):
            if not lies_inside(folder, Path(self.root)):
                raise ValueError(f"{folder} leads out of {self.root} through a link: remove the link")

    def put(self, outputs: Mapping[str, Output]) -> None:
        folders = self._folders_of(outputs)
        with writing(self.root):
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            for output in outputs.values():
                os.replace(output.temporary, output.path)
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
            Path(self.root, WORK).mkdir(exist_ok=True)
            for leftover in Path(self.root, WORK).glob("*.partial"):
                leftover.unlink(missing_ok=True)

    def remove_work(self) -> None:
        for _ in range(3):  # a task that runs twice may add a file meanwhile
            shutil.rmtree(self.path(WORK), ignore_errors=True)

    def _folders_of(self, names: Iterable[str]) -> set[Path]:
        return {Path(self.root, folder) for folder in set(map(os.path.dirname, names))}


def lies_inside(folder: Path, out: Path) -> bool:
    """Whether it does so after links are followed."""
    return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(out))
