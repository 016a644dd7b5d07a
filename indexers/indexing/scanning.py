"""Scanning files of any format, in threads or through an executor."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from indexers import formats
from indexers.access.files import File, unreadable
from indexers.access.streams import compression_of, expanded_head
from indexers.errors import DataError, Unavailable
from indexers.indexing.expansion import Copies, Copy
from indexers.indexing.marks import PIECE_BYTES, mark_of
from indexers.indexing.store import Entry, Kind, Stamp
from indexers.remote import urls
from indexers.remote.stopping import abandoned_on
from indexers.table import Scan

_TASK_FILES, _TASK_BYTES = 256, 2**24  # a task for each small file would cost more than its scan
_MOST_THREADS = 16
MOST_WAITING_THREADS = 64  # for small objects, which take a round trip each

T = TypeVar("T")
Progress = Callable[[int, int], None]


@dataclass
class Findings:
    """What is known of a source's files, by path. A file has an entry, damage, or both if it was salvaged."""

    entries: dict[str, Entry] = field(default_factory=dict)
    copies: dict[str, Copy] = field(default_factory=dict)
    damage: dict[str, tuple[DataError, ...]] = field(default_factory=dict)


def thread_count() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_THREADS)


def stamp_of(path: str) -> Stamp:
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


class Scanner:
    def __init__(self, findings: Findings, copies: Copies, salvage: bool) -> None:
        self._findings, self._copies, self._salvage = findings, copies, salvage
        self._stop = threading.Event()

    def scan_all(self, stamps: dict[str, Stamp], progress: Progress) -> None:
        """Add the files to the findings. Without `salvage`, raise the first file's error among those that have one."""
        done, total = 0, sum(stamp.size for stamp in stamps.values())
        progress(done, total)
        threads = thread_count()
        if any(map(urls.is_url, stamps)):  # a shard that is streamed holds two large pieces
            threads = MOST_WAITING_THREADS if total < _TASK_BYTES * len(stamps) else _MOST_THREADS
        pool = ThreadPoolExecutor(threads, "gpudata-index")
        try:
            for nbytes in as_they_end([pool.submit(self._scan_some, task) for task in _tasks(stamps, threads)]):
                done += nbytes
                progress(done, total)
        finally:
            self._stop.set()
            self._copies.cancel()
            pool.shutdown(cancel_futures=True)

    def scan_through(self, executor: Executor, stamps: dict[str, Stamp], cache: Path, progress: Progress) -> None:
        """The same by another's workers. A compressed file is left out if its expanded copy did not land here."""
        done, total = 0, sum(stamp.size for stamp in stamps.values())
        progress(done, total)
        futures: list[Future[Findings]] = []
        try:
            for files in _tasks(stamps, MOST_WAITING_THREADS):
                futures.append(executor.submit(_Task(files, cache, self._salvage)))
            for found in as_they_end(futures):
                for path in found.entries.keys() | found.damage.keys():
                    self._adopt(found, path)
                    done += stamps[path].size
                progress(done, total)
        finally:
            for future in futures:
                future.cancel()

    def _adopt(self, found: Findings, path: str) -> None:
        if entry := found.entries.get(path):
            if entry.kind.compressed:
                if not (copy := self._copies.find(path, entry.stamp)):
                    return
                self._findings.copies[path] = copy
            self._findings.entries[path] = entry
        if path in found.damage:
            self._findings.damage[path] = found.damage[path]

    def _scan_some(self, task: list[tuple[str, Stamp]]) -> int:
        kind = None
        with abandoned_on(self._stop):
            for path, stamp in task:
                if self._stop.is_set():
                    break
                try:
                    kind = self._scan(path, stamp, kind)
                except DataError as error:
                    skipped = self._salvage or isinstance(error, formats.UnknownContent)
                    if isinstance(error, Unavailable) or not skipped:
                        raise
                    self._findings.damage[path] = (error.with_traceback(None),)
        return sum(stamp.size for _, stamp in task)

    def _scan(self, path: str, stamp: Stamp, previous: Kind | None) -> Kind:
        with _opened(path, path, stamp.size, stamp.mtime_ns) as file:
            head = file.read(0, formats.HEAD_BYTES if urls.is_url(path) else PIECE_BYTES)
            name, compression = self._identify(file, head[: formats.HEAD_BYTES])
            scan = self._scan_expanded(file, stamp, name, compression) if compression else self._scan_as(name, file)
            kind, numbers = Kind(name, compression is not None, scan.layout), np.asarray(scan.numbers, np.int64)
            kind = previous if previous and previous.equals(kind) else kind
            # An object has its ETag instead, and a compressed file is not read again.
            mark = 0 if compression or urls.is_url(path) else mark_of(file, head, kind, numbers)
        if scan.damage:
            self._findings.damage[path] = scan.damage
        self._findings.entries[path] = Entry(stamp, kind, numbers, mark)
        return kind

    def _scan_as(self, name: str, file: File) -> Scan:
        return formats.load(name).scan(file, self._salvage)

    def _identify(self, file: File, head: bytes) -> tuple[str, str | None]:
        """The file's format, and its compression if it has one."""
        if name := formats.sniff(head):
            return name, None
        if compression := compression_of(head):
            try:
                head = expanded_head(file, compression, formats.HEAD_BYTES)
            except DataError:
                if compression != "ZLIB":  # whose two bytes of signature may be chance
                    raise
            if name := formats.sniff(head):
                return name, compression
        # A shard has no signature but its first length. If that is damaged, the other records may still be sound.
        maybe_shard = self._salvage and not compression and formats.is_named_like_shard(file.path)
        if maybe_shard and len(self._scan_as("tfrecord", file).numbers) > 1:
            return "tfrecord", None
        raise formats.unknown_content(head, file.path)

    def _scan_expanded(self, file: File, stamp: Stamp, name: str, compression: str) -> Scan:
        self_checking = name == "tfrecord"  # each record has its own checksum
        copy = self._copies.find(file.path, stamp) or self._copies.make(
            file, stamp, compression, salvage=self._salvage, unchecked_too=self_checking
        )
        with _opened(file.path, copy.location, copy.size, copy.mtime_ns) as expanded:
            try:
                scan = self._scan_as(name, expanded)
            except DataError as error:
                raise (copy.damage[0] if copy.damage else error) from None
        self._findings.copies[file.path] = copy
        return replace(scan, damage=copy.damage + scan.damage)


class _Task:
    """Files for a worker to scan. It has no repr of its own, since executors log those and it holds credentials."""

    def __init__(self, files: list[tuple[str, Stamp]], cache: Path, salvage: bool) -> None:
        self._files, self._cache, self._salvage = files, cache, salvage
        self._addresses = urls.addresses(path for path, _ in files)

    def __call__(self) -> Findings:
        urls.adopt(self._addresses)
        for path in (path for path, _ in self._files if not (urls.is_url(path) or os.path.exists(path))):
            advice = "Every worker needs the same files under the same paths."
            raise Unavailable(f"the worker on {os.uname().nodename} cannot see this file", path=path, advice=advice)
        Scanner(found := Findings(), Copies(self._cache), self._salvage)._scan_some(self._files)
        return Findings(found.entries, damage=found.damage)


def as_they_end(futures: list[Future[T]]) -> Iterator[T]:
    """The results. If any fail, the error is that of the first in the list."""
    for future in as_completed(futures):
        if future.exception():
            for earlier in futures:
                earlier.result()
        yield future.result()


def _opened(path: str, location: str, size: int, mtime_ns: int) -> AbstractContextManager[File]:
    if not urls.is_url(location):
        return _opened_here(path, location, size, mtime_ns)
    from indexers.remote.access import Version
    from indexers.remote.files import opened

    return opened(location, Version(size, mtime_ns))


@contextmanager
def _opened_here(path: str, location: str, size: int, mtime_ns: int) -> Iterator[File]:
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


def _tasks(stamps: dict[str, Stamp], cores: int) -> Iterator[list[tuple[str, Stamp]]]:
    task: list[tuple[str, Stamp]] = []
    nbytes, most_files = 0, min(_TASK_FILES, 1 + len(stamps) // (4 * cores))
    for path, stamp in stamps.items():
        task.append((path, stamp))
        nbytes += stamp.size
        if len(task) == most_files or nbytes >= _TASK_BYTES:
            yield task
            task, nbytes = [], 0
    if task:
        yield task
