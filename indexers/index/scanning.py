"""Scanning files of any format, and what the scans of a source come to: its format and its damage."""

import errno
import os
import stat
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable, warn
from indexers.base.names import is_side_file
from indexers.base.tasks import abandoned_on
from indexers.contract import Options, Scan
from indexers.formats import registry
from indexers.formats.base import Format
from indexers.index.cache import Entry, Kind, scan_checksum
from indexers.index.expansion import Copies, Copy
from indexers.storage import urls
from indexers.storage.compression import compression_of, expanded_head
from indexers.storage.files import File, Stamp, unreadable

PIECE_BYTES = 2**14
_LARGE_BYTES = 2**18  # below this, further reads would slow the scan of a folder on a network disk

_TASK_FILES, _TASK_BYTES = 256, 2**24  # a task for each small file would cost more than its scan
_MOST_THREADS = 16
MOST_WAITING_THREADS = 64  # for small objects, which take a round trip each

T = TypeVar("T")
Progress = Callable[[int, int], None]


def mark_of(file: File, head: bytes, kind: Kind, numbers: Array) -> int:
    """A checksum of the file's scan in the low 32 bits, and above them one of some of its bytes, which is never 0.

    head: the file's first PIECE_BYTES.
    """
    checksum = zlib.crc32(head)
    if file.size >= _LARGE_BYTES:
        for offset in (file.size // 2, file.size - PIECE_BYTES):
            checksum = zlib.crc32(file.read(offset, PIECE_BYTES), checksum)
    return (checksum >> 1 | 1) << 32 | scan_checksum(kind, numbers)


def is_of_version_1(entry: Entry) -> bool:
    """Whether an entry's mark has only the checksum of its scan."""
    return 0 < entry.mark < 2**32


@dataclass(frozen=True)
class Marks:
    """The marks of a source's files. They tell a rewritten file from one with only a new mode, owner or link."""

    format: Format
    marks: Array

    def is_same(self, number: int, file: File) -> bool:
        """Whether the file still has its mark. It is scanned again."""
        try:
            scan = self.format.scan(file, True)
        except Unavailable:
            raise
        except DataError:
            return False
        kind, numbers = Kind(self.format.name, False, scan.layout), np.asarray(scan.numbers, np.int64)
        now = mark_of(file, file.read(0, PIECE_BYTES), kind, numbers)
        mark = int(self.marks[number])
        return mark == (now if mark >> 32 else now & 0xFFFFFFFF)  # an index of version 1 knows only the scan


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
                    skipped = self._salvage or isinstance(error, registry.UnknownContent)
                    if isinstance(error, Unavailable) or not skipped:
                        raise
                    self._findings.damage[path] = (error.with_traceback(None),)
        return sum(stamp.size for _, stamp in task)

    def _scan(self, path: str, stamp: Stamp, previous: Kind | None) -> Kind:
        with _opened(path, path, stamp.size, stamp.mtime_ns) as file:
            head = file.read(0, registry.HEAD_BYTES if urls.is_url(path) else PIECE_BYTES)
            format, compression = self._identify(file, head[: registry.HEAD_BYTES])
            if compression:
                scan = self._scan_expanded(file, stamp, format, compression)
            else:
                scan = format.scan(file, self._salvage)
            kind, numbers = Kind(format.name, compression is not None, scan.layout), np.asarray(scan.numbers, np.int64)
            kind = previous if previous and previous.equals(kind) else kind
            # An object has its ETag instead, and a compressed file is not read again.
            mark = 0 if compression or urls.is_url(path) else mark_of(file, head, kind, numbers)
        if scan.damage:
            self._findings.damage[path] = scan.damage
        self._findings.entries[path] = Entry(stamp, kind, numbers, mark)
        return kind

    def _identify(self, file: File, head: bytes) -> tuple[Format, str | None]:
        """The file's format, and its compression if it has one."""
        if format := registry.sniff(head):
            return format, None
        if compression := compression_of(head):
            try:
                head = expanded_head(file, compression, registry.HEAD_BYTES)
            except DataError:
                if compression != "ZLIB":  # whose two bytes of signature may be chance
                    raise
            if format := registry.sniff(head):
                return format, compression
        if self._salvage and not compression:
            for format in registry.FORMATS.values():
                if format.salvages(file):
                    return format, None
        raise registry.unknown_content(head, file.path)

    def _scan_expanded(self, file: File, stamp: Stamp, format: Format, compression: str) -> Scan:
        copy = self._copies.find(file.path, stamp) or self._copies.make(
            file, stamp, compression, salvage=self._salvage, unchecked_too=format.checks_records
        )
        with _opened(file.path, copy.location, copy.size, copy.mtime_ns) as expanded:
            try:
                scan = format.scan(expanded, self._salvage)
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
    from indexers.storage.remote.files import opened
    from indexers.storage.remote.objects import Version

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


def format_of(paths: list[str], findings: Findings) -> Format:
    """The one format of the files that could be scanned."""
    counts = Counter(entry.kind.format for entry in findings.entries.values())
    if not counts:
        first, *others = (
            findings.damage[path][0] for path in list(filter(registry.is_named_like_data, paths)) or paths
        )
        first.others = tuple(others)
        raise first
    if len(counts) > 1:
        examples = {findings.entries[path].kind.format: path for path in reversed(paths) if path in findings.entries}
        found = ", ".join(f"{count:,} {name} (such as {examples[name]})" for name, count in counts.most_common())
        advice = "Choose one with a glob, or open them apart and join them."
        raise DataError(f"the source mixes formats: {found}", advice=advice)
    return registry.FORMATS[next(iter(counts))]


def judge_damage(paths: list[str], findings: Findings, format: Format, options: Options) -> list[DataError]:
    """A file of no known format is damage if it is named like the data, and is passed over otherwise."""
    if not findings.damage:
        return []
    suffixes = {_suffix(path) for path in findings.entries}
    damage: list[DataError] = []
    empty, strangers = [], []
    for path in paths:
        for error in findings.damage.get(path, ()):
            if not isinstance(error, registry.UnknownContent):
                damage.append(error)
            elif is_side_file(os.path.basename(path)):
                continue
            elif not (registry.is_named_like_data(path) or _suffix(path) in suffixes):
                strangers.append(path)
            elif error.empty and format.is_sharded:
                empty.append(path)
            else:
                damage.append(error)
    if damage and not options.skip_bad:
        raise damage[0]
    if empty:
        warn(f"{_some(empty)}: an empty shard, with no records. If it should have some, write or copy it again.")
    if strangers:
        warn(f"{_some(strangers)}: passed over, being in no known format. A glob that leaves it out ends this.")
    return damage


def _suffix(path: str) -> str:
    """The suffix without its digits, which differ from shard to shard in "train.0001"."""
    return os.path.splitext(path)[1].lower().rstrip("0123456789")


def _some(paths: list[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1:,} more)" if paths[1:] else "")
