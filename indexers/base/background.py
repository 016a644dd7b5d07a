"""Compiling a kernel in another process, while something slower gives the same results."""

import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

_allowed = True


def compile_in_foreground() -> None:
    """From now on, wait for every kernel. For whatever measures or tests the kernels themselves."""
    global _allowed
    _allowed = False


class Compilation:
    """Of a cached `kernel` with one signature. `code` is Python source that calls it.

    The other process goes on after this one has ended, so that short runs fill the cache too.
    """

    def __init__(self, kernel: Any, code: str) -> None:
        self._kernel, self._code = kernel, code
        self._first = threading.Lock()  # never released, and never waited for, so a fork cannot hang on it
        self._process: subprocess.Popen[bytes] | None = None
        self._failed = False

    def is_under_way(self) -> bool:
        """Start it if need be. If this is False, call the kernel: it is loaded, or compiled here after all."""
        if not _allowed or self._kernel.signatures or self._is_cached():
            return False
        if self._first.acquire(blocking=False):
            self._process = self._start()
            self._failed = self._process is None
        return not self._failed and (self._process is None or self._process.poll() is None)

    def _is_cached(self) -> bool:
        """Also if there is no telling, or no cache that another process could fill."""
        with suppress(Exception):  # these names are numba's private ones, and a damaged index can raise anything
            machine = self._kernel.targetctx.codegen().magic_tuple()
            return any(key[1] == machine for key in self._kernel._cache._cache_file._load_index())
        return True

    def _start(self) -> subprocess.Popen[bytes] | None:
        command = [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {self._code}"]
        with suppress(OSError):
            quiet = subprocess.DEVNULL
            return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        return None
