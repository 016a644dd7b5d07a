"""Files that are compressed as a whole cannot be read at random, so each is expanded once into the cache folder."""

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from typing import BinaryIO, NamedTuple

from indexers import limits
from indexers.access.files import File
from indexers.access.paths import real
from indexers.access.streams import BrokenStream, expand
from indexers.errors import DataError, Unavailable
from indexers.indexing.store import Stamp, digest, draft


class NoRoom(Unavailable):
    """A copy cannot be kept. The file is sound, so this is never skipped."""


class Copy(NamedTuple):
    location: str
    size: int
    mtime_ns: int
    damage: tuple[DataError, ...] = ()


class Copies:
    """The expanded copies of one source. Those of other sources make way, the least recently opened first."""

    def __init__(self, cache: Path) -> None:
        self._home = cache / "expanded"
        self._own: dict[Path, int] = {}
        self._others: dict[Path, int] | None = None  # listed when the first copy is made, oldest last
        self._own_bytes = self._others_bytes = 0
        self._lock = threading.Lock()
        self._cancelled = False

    def find(self, path: str, stamp: Stamp) -> Copy | None:
        """The file's whole and untouched copy, if there is one."""
        return self._adopt(self._path_of(path, stamp), stamp)

    def make(self, file: File, stamp: Stamp, compression: str, *, salvage: bool, unchecked_too: bool) -> Copy:
        """Expand a file. With `salvage` a broken one gives its checked part, and with `unchecked_too` all there is."""
        try:
            self._prepare()
            target = self._path_of(file.path, stamp)
            damage: tuple[DataError, ...] = ()
            with draft(target) as (out, path):
                try:
                    self._write(file, compression, out, target)
                except BrokenStream as error:
                    kept = out.tell() if unchecked_too else error.checked
                    if not (salvage and kept):
                        raise
                    out.truncate(kept)
                    self._count(target, 0)
                    target, damage = target.with_suffix(".part.expanded"), (error,)
                out.flush()
                os.fsync(out.fileno())
                os.utime(path, ns=(time.time_ns(), _seal(stamp)))
                if not self._adopt(target, stamp):  # else another process was faster, and may be reading its copy
                    os.replace(path, target)
                    self._adopt(target, stamp)
            status = target.stat()
        except OSError as error:
            advice = "Free some space there, or set GPUDATA_INDEX_DIR to another folder."
            cause = f"cannot be expanded into {self._home}: {error.strerror}"
            raise NoRoom(cause, path=file.path, advice=advice) from error
        return Copy(str(target), status.st_size, status.st_mtime_ns, damage)

    def cancel(self) -> None:
        """End the calls of `make` in other threads with a CancelledError."""
        self._cancelled = True

    def _path_of(self, path: str, stamp: Stamp) -> Path:
        return self._home / f"{digest(f'{real(path)} {tuple(stamp)}')}.expanded"

    def _adopt(self, target: Path, stamp: Stamp) -> Copy | None:
        try:
            status = target.stat()
        except OSError:
            return None
        if status.st_mtime_ns != _seal(stamp):
            return None
        with contextlib.suppress(OSError):
            os.utime(target, ns=(time.time_ns(), status.st_mtime_ns))
        self._count(target, status.st_size)
        return Copy(str(target), status.st_size, status.st_mtime_ns)

    def _prepare(self) -> None:
        with self._lock:
            if self._others is not None:
                return
            with contextlib.suppress(OSError):
                self._home.mkdir(parents=True, exist_ok=True)
            if not os.access(self._home, os.W_OK | os.X_OK):
                self._home = Path(tempfile.mkdtemp(prefix="gpudata-"))
                atexit.register(_remove, self._home, os.getpid())
            found = []
            for path in set(self._home.glob("*.expanded*")) - set(self._own):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    # A draft is somebody's work in hand, unless it was left behind by a killed process.
                    if path.suffix == ".expanded" or status.st_ctime < time.time() - 3600:
                        found.append((status.st_atime_ns, path, status.st_size))
            self._others = {path: size for _, path, size in sorted(found, reverse=True)}
            self._others_bytes = sum(self._others.values())

    def _write(self, file: File, compression: str, out: BinaryIO, target: Path) -> None:
        file.will_read_through()
        for piece in expand(file, compression):
            if self._cancelled:
                raise CancelledError
            self._count(target, out.tell() + len(piece))
            try:
                limits.EXPANDED_BYTES.check(self._own_bytes)
            except DataError as error:
                raise NoRoom(f"with this file, {error.cause}", path=file.path, advice=error.advice) from None
            self._make_room()
            out.write(piece)

    def _count(self, target: Path, nbytes: int) -> None:
        with self._lock:
            self._own_bytes += nbytes - self._own.get(target, 0)
            self._own[target] = nbytes
            self._others_bytes -= self._others.pop(target, 0) if self._others else 0

    def _make_room(self) -> None:
        with self._lock:
            while self._others and self._own_bytes + self._others_bytes > limits.EXPANDED_BYTES.value:
                path, nbytes = self._others.popitem()
                self._others_bytes -= nbytes
                path.unlink(missing_ok=True)


def _seal(stamp: Stamp) -> int:
    """The mtime of a copy that nobody has written to: a little before the file's, in steps that any disk can store."""
    step = 2 * 10**9
    return (stamp.mtime_ns // step - 1) * step


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
