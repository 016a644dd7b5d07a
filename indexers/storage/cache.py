"""The cache folder on this machine: where it is, and how its files are named, written, locked and tidied."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from indexers.storage.privacy import PUBLIC

_ABANDONED_SECONDS = 600  # without a write, for a draft whose lock tells nothing
_ENTRIES_A_USE = 64
POLL_SECONDS = 0.01

OTHER_CACHE = "Set index_dir= or GPUDATA_INDEX_DIR to a folder that has room and can be written."


def user_cache() -> Path:
    return Path(platformdirs.user_cache_dir("gpudata"))


def digest(text: str) -> str:
    """A file name that stands for some text, such as a path."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@contextlib.contextmanager
def draft(target: Path, mode: int = PUBLIC) -> Iterator[tuple[BinaryIO, Path]]:
    """A hidden file beside `target`, open for writing, and its path. It is removed unless the caller moves it.

    It is locked while it is written, so that `remove_abandoned_drafts` can tell if its writer was killed.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    while True:
        path = target.with_name(f".{target.name}.{_machine()}{secrets.token_hex(8)}")
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as out:
                with contextlib.suppress(OSError):
                    fcntl.flock(out, fcntl.LOCK_EX)
                if path.exists():  # else it was taken for abandoned before it was locked
                    yield out, path
                    return
        finally:
            path.unlink(missing_ok=True)


def remove_abandoned_drafts(folder: Path) -> int:
    """Remove the drafts of killed processes from one of the cache's folders, and give the count of its entries."""
    try:
        names = os.listdir(folder)
    except OSError:
        return 0
    for path in (folder / name for name in names if name.startswith(".")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
            elif path.suffix.startswith(f".{_machine()}"):  # some file systems keep locks for each machine apart
                with open(path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
    return len(names)


@contextlib.contextmanager
def turn(lock: Path, patience: float | None = None) -> Iterator[bool]:
    """Hold a lock file, and give True. It gives False if another process still has it after `patience` seconds.

    Taking turns only saves work. So where the file system has no locks, every process has its turn at once.
    """
    with contextlib.ExitStack() as stack:
        has_turn = True
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(lock, "ab"))
            has_turn = _lock(file, patience)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child must not keep it
        yield has_turn


def _lock(file: BinaryIO, patience: float | None) -> bool:
    deadline = time.monotonic() + (patience or 0)
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX if patience is None else fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)


def _machine() -> str:
    return digest(os.uname().nodename)[:8]


class Upkeep:
    """The schedule by which folders are tidied: the more entries a folder has, the more uses may pass in between.

    Tidying lists the folder. To do that on every use would make many small uses take quadratic time.
    """

    def __init__(self) -> None:
        self._uses_left: dict[Path, float] = {}

    def is_due(self, folder: Path, uses: float = 1) -> bool:
        left = self._uses_left[folder] = self._uses_left.get(folder, 0) - uses
        return left < 0

    def done(self, folder: Path, entries: int) -> None:
        self._uses_left[folder] = entries // _ENTRIES_A_USE
