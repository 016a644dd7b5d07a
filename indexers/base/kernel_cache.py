"""The disk cache of compiled functions: numba's own, made safe for crashes, forks and ranks that start together.

Whatever uses a private name of numba's is an improvement that may fail. Without it, plain caching remains.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba

_LONGEST_WAIT = 120.0  # seconds. A stopped process must not hold up the others for ever
_dispatchers: list[Any] = []
_takes_turns = True


def keep_on_disk(dispatcher: Any, allocates: bool) -> None:
    """Cache a function whose qualified name ends in `_` and a digest of its source."""
    if _enable_somewhere(dispatcher):
        with suppress(AttributeError):
            _improve(dispatcher, allocates)
    _dispatchers.append(dispatcher)


def _enable_somewhere(dispatcher: Any) -> bool:
    with suppress(RuntimeError):  # numba can write none of its folders, as in a read-only container
        dispatcher.enable_caching()
        return True
    chosen = numba.config.CACHE_DIR
    try:
        for folder in _spare_folders():
            numba.config.CACHE_DIR = str(folder)
            with suppress(RuntimeError):
                dispatcher.enable_caching()
                return True
    finally:
        numba.config.CACHE_DIR = chosen
    return False


def _spare_folders() -> Iterator[Path]:
    """Folders that only this user can write, since loading a kernel runs what the file holds."""
    index_dir = os.environ.get("GPUDATA_INDEX_DIR", "")
    parents = [index_dir] if index_dir and "://" not in index_dir else []
    with suppress(OSError):
        parents.append(tempfile.gettempdir())
    for parent in parents:
        with suppress(OSError):
            folder = Path(parent, f"gpudata-kernels-{os.getuid()}").expanduser().absolute()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022:
                yield folder


def _improve(dispatcher: Any, allocates: bool) -> None:
    cache = dispatcher._cache
    plain_load, plain_save, plain_compile = cache._load_overload, cache.save_overload, dispatcher.compile
    start_runtime, compiler_lock = numba.core.runtime.rtsys.initialize, numba.core.compiler_lock.global_compiler_lock
    folder = Path(cache.cache_path)
    name = f"{Path(dispatcher.py_func.__code__.co_filename).stem}.{dispatcher.py_func.__qualname__}"

    def load(signature: Any, context: Any) -> Any:
        # numba's own method first imports the whole compiler, which takes half a second.
        if allocates:
            start_runtime(context)
        try:
            return plain_load(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                cache.flush()
            return None

    def save(signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk only costs the next run a compilation
            plain_save(signature, compiled)
            _remove_outdated(folder, name)

    def compile_once(signature: Any) -> Any:
        with compiler_lock, _turn(folder / f"{name}-.lock"):
            return plain_compile(signature)

    cache.load_overload, cache.save_overload, dispatcher.compile = load, save, compile_once


def _remove_outdated(folder: Path, name: str) -> None:
    """Remove what was compiled from other versions of a function's source, and the drafts of killed runs."""
    function, digest = name.rsplit("_", 1)
    for path in folder.glob(f"{function}_{'[0-9a-f]' * len(digest)}-*"):
        if not path.name.startswith(name) or ".tmp." in path.name:
            path.unlink(missing_ok=True)


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Wait while another process compiles the same function, which is then found in the cache.

    Callers are locked before their helpers, so no two processes wait for each other. A forked child does not
    inherit this kind of lock.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # no locks on this file system: each process compiles for itself
            file = stack.enter_context(path.open("ab"))
            deadline = time.monotonic() + _LONGEST_WAIT
            while _takes_turns and time.monotonic() < deadline:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except (BlockingIOError, PermissionError):
                    time.sleep(0.02)
        yield


def _guard_forks(lock: Any) -> None:
    """Keep a fork from copying the compiler in the middle of another thread's work."""
    is_ours, renew = lock._is_owned, lock._at_fork_reinit

    def before() -> None:
        deadline, used = time.monotonic() + _LONGEST_WAIT, time.process_time()
        while not lock.acquire(timeout=1):
            used, earlier = time.process_time(), used
            # A compiler that uses no CPU time is waiting, perhaps for the very thread that forks.
            if used - earlier < 0.005 or time.monotonic() > deadline:
                return

    def in_parent() -> None:
        if is_ours():
            lock.release()

    def in_child() -> None:
        global _takes_turns
        if is_ours():
            lock.release()
            return
        renew()  # its owner does not exist here
        _takes_turns = False  # the parent's turn may last until this child ends
        for dispatcher in _dispatchers:
            dispatcher._compiling_counter.counter = 0

    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


with suppress(AttributeError):
    _guard_forks(numba.core.compiler_lock.global_compiler_lock._lock)
