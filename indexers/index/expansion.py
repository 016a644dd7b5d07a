"""Expanded copies of files that are compressed as a whole, and so cannot be read at random.

A copy is `expanded/HASH.expanded` in the cache folder, or `HASH.part.expanded` for the sound start of a damaged file. A
file has one copy, which is replaced when its content changes, and a note in `expanded-from/` says which that is. A
copy's mtime shows that nobody has written to it, and its atime when it was last opened.

GPUDATA_MAX_EXPANDED_BYTES bounds all copies together. The copy of a file that is gone is removed once it has not been
used for a week. If the cache folder cannot be written, copies go to the temporary folder and are removed at exit.
"""

import atexit
import contextlib
import filecmp
import json
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from typing import BinaryIO, NamedTuple

from indexers.base import limits
from indexers.base.errors import DataError, Unavailable, is_shortage
from indexers.base.tasks import is_abandoned
from indexers.storage.cache import OTHER_CACHE, Upkeep, digest, draft, remove_abandoned_drafts
from indexers.storage.compression import BrokenStream, expand
from indexers.storage.files import File, Stamp, unreadable
from indexers.storage.paths import folder_at, is_gone, real
from indexers.storage.privacy import PRIVATE, mode_for, narrow

_ORPHAN_SECONDS = 7 * 86400  # for the copy of a file that is gone: its folder may have moved under a running job
_BYTES_A_USE = 2**20

_upkeep = Upkeep()


class NoRoom(Unavailable):
    """A copy cannot be kept. The file is sound, so this is never skipped."""


class Copy(NamedTuple):
    """Where an expanded copy lies, and the damage at which it ends if it is only a part."""

    location: str
    size: int
    mtime_ns: int
    damage: tuple[DataError, ...] = ()


class _Note(NamedTuple):
    """Which copy a file has, and for which stamp. Without it, an outdated copy could not be found and removed."""

    source: str
    stamp: Stamp
    copy: str


class Copies:
    """The expanded copies of one source. Those of other sources make way, the least recently opened first."""

    def __init__(self, cache: Path) -> None:
        self._home, self._notes = cache / "expanded", cache / "expanded-from"
        self._own: dict[Path, int] = {}
        self._others: dict[Path, int] | None = None  # listed when a copy is made, oldest last
        self._own_bytes = self._others_bytes = 0
        self._lock = threading.Lock()

    def find(self, path: str, stamp: Stamp) -> Copy | None:
        """The file's whole and untouched copy, if there is one."""
        note = _read_note(self._note_path(path))
        target = self._home / note.copy if note and note.stamp == stamp else self._path_of(path, stamp)
        if target.name.endswith(".part.expanded") or not (copy := self._adopt(target, stamp)):
            return None
        if note is None:  # version 0.1 wrote no notes, and left its copies as readable as the umask allowed
            narrow(target, mode_for([path], self._home))
            self._note(path, stamp, target)
        return copy

    def make(self, file: File, stamp: Stamp, compression: str, *, salvage: bool, unchecked_too: bool) -> Copy:
        """Expand a file into a new copy.

        salvage: whether a cut or damaged stream gives the part that its checksums cover, and no error.
        unchecked_too: whether that is all that comes before the fault, for formats with checksums of their own.
        """
        try:
            self._prepare()
            target, mode = self._path_of(file.path, stamp), mode_for([file.path], self._home)
            damage: tuple[DataError, ...] = ()
            with draft(target, mode) as (out, path):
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
                target = self._place(path, target, file.path, stamp)
            narrow(target, mode)
            status = target.stat()
        except OSError as error:
            if is_shortage(error):
                raise unreadable(file.path, error) from error
            cause = f"cannot be expanded into {self._home}: {error.strerror}"
            raise NoRoom(cause, path=file.path, advice=OTHER_CACHE) from error
        return Copy(str(target), status.st_size, status.st_mtime_ns, damage)

    def _place(self, made: Path, target: Path, source: str, stamp: Stamp) -> Path:
        """Put a new copy in place of the file's former one, and give the path of the one that stays."""
        note = _read_note(self._note_path(source))
        former = self._home / note.copy if note else None
        alike = former and former.suffixes == target.suffixes and _is_sealed(former, stamp)
        if former and alike and filecmp.cmp(made, former, shallow=False):
            self._count(target, 0)
            target = former  # as after chmod. A running job may be reading it
        elif target.exists() and not os.access(target, os.R_OK):  # another user's
            self._count(target, 0)
            target = target.with_name(f"{os.geteuid()}-{target.name}")
        if not self._adopt(target, stamp):  # else another process may have been faster, and be reading its copy
            os.replace(made, target)
            self._adopt(target, stamp)
        self._note(source, stamp, target)
        if former and former != target:
            self._count(former, 0)
            with contextlib.suppress(OSError):
                former.unlink()
        return target

    def _note_path(self, path: str) -> Path:
        return self._notes / digest(f"{real(path)} {os.geteuid()}")

    def _note(self, source: str, stamp: Stamp, copy: Path) -> None:
        note = json.dumps(_Note(real(source), stamp, copy.name)).encode()
        with contextlib.suppress(OSError):
            folder_at(self._notes).write(self._note_path(source).name, [note], PRIVATE)

    def _path_of(self, path: str, stamp: Stamp) -> Path:
        return self._home / f"{digest(f'{real(path)} {tuple(stamp)}')}.expanded"

    def _adopt(self, target: Path, stamp: Stamp) -> Copy | None:
        """The copy at `target`, if it is untouched and readable. It then counts as this source's, and as just used."""
        try:
            status = target.stat()
        except OSError:
            return None
        if status.st_mtime_ns != _seal(stamp) or not os.access(target, os.R_OK):
            return None
        with contextlib.suppress(OSError):
            os.utime(target, ns=(time.time_ns(), status.st_mtime_ns))
        self._count(target, status.st_size)
        return Copy(str(target), status.st_size, status.st_mtime_ns)

    def _prepare(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError):
                self._home.mkdir(parents=True, exist_ok=True)
            if not os.access(self._home, os.W_OK | os.X_OK):
                self._home = Path(tempfile.mkdtemp(prefix="gpudata-"))
                self._notes = self._home / "from"
                atexit.register(_remove, self._home, os.getpid())
        self._tidy(1)

    def _tidy(self, uses: float) -> None:
        """Remove what is of no use to anyone, and list the copies of other sources, once and when it is due."""
        with self._lock:
            if self._others is not None or not _upkeep.is_due(self._home, uses):
                return
            self._remove_orphans()
            _upkeep.done(self._home, remove_abandoned_drafts(self._home))
            found = []
            for path in set(self._home.glob("*.expanded")) - set(self._own):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    found.append((status.st_atime_ns, path, status.st_size))
            self._others = {path: size for _, path, size in sorted(found, reverse=True)}
            self._others_bytes = sum(self._others.values())

    def _remove_orphans(self) -> None:
        """Remove the copies of files that are long gone, and the notes of copies that are gone."""
        remove_abandoned_drafts(self._notes)
        for path in self._notes.glob("[!.]*"):
            if note := _read_note(path):
                with contextlib.suppress(OSError):
                    copy = self._home / note.copy
                    unused = not copy.exists() or time.time() - copy.stat().st_atime > _ORPHAN_SECONDS
                    if unused and is_gone(note.source):
                        copy.unlink(missing_ok=True)
                    if not copy.exists():
                        path.unlink()

    def _write(self, file: File, compression: str, out: BinaryIO, target: Path) -> None:
        file.will_read_through()
        for piece in expand(file, compression):
            if is_abandoned():
                raise CancelledError
            self._count(target, out.tell() + len(piece))
            try:
                limits.EXPANDED_BYTES.check(self._own_bytes)
            except DataError as error:
                raise NoRoom(f"with this file, {error.cause}", path=file.path, advice=error.advice) from None
            self._tidy(len(piece) / _BYTES_A_USE)
            self._make_room()
            out.write(piece)

    def _count(self, target: Path, nbytes: int) -> None:
        """Note that a copy belongs to this source and now has so many bytes."""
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


def _read_note(path: Path) -> _Note | None:
    try:
        source, stamp, copy = json.loads(path.read_bytes())
        return _Note(os.fspath(source), Stamp(*stamp), os.path.basename(copy))
    except (OSError, ValueError, TypeError):
        return None


def _is_sealed(copy: Path, stamp: Stamp) -> bool:
    return os.access(copy, os.R_OK) and copy.stat().st_mtime_ns == _seal(stamp)


def _seal(stamp: Stamp) -> int:
    """The mtime that marks a copy as untouched: a little before the file's own, in steps that any disk can store."""
    step = 2 * 10**9
    return (stamp.mtime_ns // step - 1) * step


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
