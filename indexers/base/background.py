"""Compiling a kernel in another process, while something slower gives the same results."""

import fcntl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_LONGEST_START = 30  # seconds
_allowed = not getattr(sys, "frozen", False)  # a frozen program's `sys.executable` is that program, and no Python


def compile_in_foreground() -> None:
    """Make this process wait for every kernel from now on, as whatever measures or tests the kernels needs."""
    global _allowed
    _allowed = False


class Compilation:
    """The compilation of a cached `kernel` that has one signature. `code` is Python source that calls the kernel.

    The compiling process holds a lock in the cache, so ranks and forks start only one between them. It goes on after
    they have ended, so that short runs fill the cache too.
    """

    def __init__(self, kernel: Any, code: str) -> None:
        self._kernel, self._code, self._was_started = kernel, code, False

    def is_under_way(self) -> bool:
        """Whether another process is compiling the kernel. One is started if need be.

        If this is False, call the kernel: it is then loaded from the cache, or compiled here after all.
        """
        if not _allowed or self._kernel.signatures or self._is_cached():
            return False
        function = self._kernel.py_func
        name = f"{Path(function.__code__.co_filename).stem}.{function.__qualname__}-.background"
        try:
            with Path(self._kernel.stats.cache_path, name).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._was_started:
                    return False
                self._was_started = True
                self._start(lock.fileno())
        except BlockingIOError:
            return True
        except (OSError, subprocess.SubprocessError):
            return False
        return True

    def _is_cached(self) -> bool:
        """Whether the kernel is in the cache.

        True also if there is no telling, or no cache that another process could fill.
        """
        with suppress(Exception):  # these names are numba's private ones, and a damaged index can raise anything
            machine = self._kernel.targetctx.codegen().magic_tuple()
            return any(key[1] == machine for key in self._kernel._cache._cache_file._load_index())
        return True

    def _start(self, lock: int) -> None:
        """Start the compiling process. It forks at once, so that it is no child that the program must wait for."""
        lines = "import os, sys", "if os.fork(): os._exit(0)", f"sys.path[:] = {list(map(str, sys.path))!r}", self._code
        command, quiet = [sys.executable, "-c", "\n".join(lines)], subprocess.DEVNULL
        subprocess.run(
            command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=[lock], timeout=_LONGEST_START, check=True
        )
