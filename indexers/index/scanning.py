"""Scanning files of any format, and judging the scans of a source: its format and its damage.

A scanned file gets a *mark*, which later tells a rewrite that keeps its size and mtime from a mere `chmod`. Its low 32
bits are a CRC-32 of the scan's kind and numbers. Above them are 31 bits, never 0, of a CRC-32 of the file's first 16
KiB, and from 256 KiB on also of 16 KiB of its middle and of its end. Objects and compressed files have the mark 0.

A rewrite that keeps the scan and all those bytes too goes unnoticed. A run then reads the file's new values, correctly.
"""

import os
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable, warn
from indexers.base.names import is_side_file
from indexers.base.tasks import Progress, Task, core_count, is_abandoned, run_tasks
from indexers.contract import Options, Scan
from indexers.formats import registry
from indexers.formats.base import HEAD_BYTES, Format
from indexers.index.cache import Entry, Kind, scan_checksum
from indexers.index.expansion import Copies, Copy
from indexers.storage.compression import BrokenStream, compression_of, expanded_head
from indexers.storage.files import File, Stamp
from indexers.storage.paths import any_remote, is_gone, open_file
from indexers.storage.urls import addresses, adopt

JOIN_THEM = "To pair them, use gd.join, or name each source on the command line, as in image=PICTURES table=LABELS.csv."

PIECE_BYTES = 2**14
_LARGE_BYTES = 2**18  # below this, further reads would slow the scan of a folder on a network disk

_TASK_FILES, _TASK_BYTES = 256, 2**24  # a task for each small file would cost more than its scan
_MOST_THREADS = 16
_MOST_WAITING_THREADS = 64  # for small objects, which take a round trip each


def mark_of(file: File, head: bytes, kind: Kind, numbers: Array) -> int:
    """The mark of a file with this scan. `head` is the file's first PIECE_BYTES."""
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
class Scans:
    """What is known of a source's files, by path. A file has an entry, damage, or both if it was salvaged."""

    entries: dict[str, Entry] = field(default_factory=dict)
    copies: dict[str, Copy] = field(default_factory=dict)
    damage: dict[str, tuple[DataError, ...]] = field(default_factory=dict)


class Scanner:
    """What scans files and adds them to `scans`. Without `salvage`, the first damaged file's error is raised."""

    def __init__(self, scans: Scans, copies: Copies, salvage: bool) -> None:
        self._scans, self._copies, self._salvage = scans, copies, salvage

    def scan_all(self, stamps: dict[str, Stamp], progress: Progress) -> None:
        """Scan files on threads of this process."""
        threads = min(core_count(), _MOST_THREADS)
        if any_remote(stamps):  # a shard that is streamed holds two large pieces
            are_small = sum(stamp.size for stamp in stamps.values()) < _TASK_BYTES * len(stamps)
            threads = _MOST_WAITING_THREADS if are_small else _MOST_THREADS
        tasks = [Task(partial(self._scan_some, files), nbytes) for files, nbytes in _batches(stamps, threads)]
        run_tasks(tasks, threads, progress)

    def scan_through(self, executor: Executor, stamps: dict[str, Stamp], cache: Path, progress: Progress) -> None:
        """Scan files on an executor's workers. A compressed file is left out if its expanded copy did not land here."""
        tasks = [
            Task(partial(_scan_elsewhere, files, addresses(files), cache, self._salvage), nbytes)
            for files, nbytes in _batches(stamps, _MOST_WAITING_THREADS)
        ]
        run_tasks(tasks, executor, progress, self._adopt)

    def _adopt(self, found: Scans) -> None:
        """Add what a worker has found."""
        for path, entry in found.entries.items():
            if entry.kind.compressed:
                if not (copy := self._copies.find(path, entry.stamp)):
                    found.damage.pop(path, None)
                    continue
                self._scans.copies[path] = copy
            self._scans.entries[path] = entry
        self._scans.damage |= found.damage

    def _scan_some(self, stamps: dict[str, Stamp]) -> None:
        kind = None
        for path, stamp in stamps.items():
            if is_abandoned():
                break
            try:
                kind = self._scan(path, stamp, kind)
            except DataError as error:
                skipped = self._salvage or isinstance(error, registry.UnknownContent)
                if isinstance(error, Unavailable) or not skipped:
                    raise
                self._scans.damage[path] = (error.with_traceback(None),)

    def _scan(self, path: str, stamp: Stamp, previous: Kind | None) -> Kind:
        """Scan one file, and give its kind. That is the object `previous` if they are equal, which saves memory."""
        with open_file(path, path, stamp.size, stamp.mtime_ns) as file:
            head = file.read(0, HEAD_BYTES if file.remote else PIECE_BYTES)
            format, compression = self._identify(file, head[:HEAD_BYTES])
            if compression:
                scan = self._scan_expanded(file, stamp, format, compression)
            else:
                scan = format.scan(file, self._salvage)
            kind, numbers = Kind(format.name, compression is not None, scan.layout), np.asarray(scan.numbers, np.int64)
            kind = previous if previous and previous.equals(kind) else kind
            # An object has its ETag instead, and a compressed file is not read again.
            mark = 0 if compression or file.remote else mark_of(file, head, kind, numbers)
        if scan.damage:
            self._scans.damage[path] = scan.damage
        self._scans.entries[path] = Entry(stamp, kind, numbers, mark)
        return kind

    def _identify(self, file: File, head: bytes) -> tuple[Format, str | None]:
        """The file's format, and its compression if it has one."""
        if format := registry.KEYSTONES.get(file.path.rpartition("/")[2]) or registry.sniff(head, file.path):
            return format, None
        if compression := compression_of(head):
            try:
                head = expanded_head(file, compression, HEAD_BYTES)
            except BrokenStream:
                if compression != "ZLIB":  # whose two bytes of signature may be chance
                    raise
            if format := registry.sniff(head, file.path):
                return format, compression
        for format in registry.FORMATS.values():
            if format.is_named_like(file.path) and format.matches_further_in(file):
                return format, None
        if self._salvage and not compression:
            for format in registry.FORMATS.values():
                if format.salvages(file):
                    return format, None
        raise registry.unknown_content(head, file.path)

    def _scan_expanded(self, file: File, stamp: Stamp, format: Format, compression: str) -> Scan:
        copy = self._copies.find(file.path, stamp) or self._copies.make(
            file, stamp, compression, salvage=self._salvage, unchecked_too=format.checks_records
        )
        with open_file(file.path, copy.location, copy.size, copy.mtime_ns) as expanded:
            try:
                scan = format.scan(expanded, self._salvage)
            except DataError as error:
                if copy.damage and not isinstance(error, Unavailable):
                    raise copy.damage[0] from None  # which is why the content ends early
                raise
        self._scans.copies[file.path] = copy
        return replace(scan, damage=copy.damage + scan.damage)


def _scan_elsewhere(stamps: dict[str, Stamp], given: dict[str, str], cache: Path, salvage: bool) -> Scans:
    """The scans of some files, made on an executor's worker. `given` has the credentials for them."""
    adopt(given)
    if unseen := next(filter(is_gone, stamps), None):
        advice = "Every worker needs the same files under the same paths."
        raise Unavailable(f"the worker on {os.uname().nodename} cannot see this file", path=unseen, advice=advice)
    Scanner(found := Scans(), Copies(cache), salvage)._scan_some(stamps)
    return Scans(found.entries, damage=found.damage)


def _batches(stamps: dict[str, Stamp], workers: int) -> Iterator[tuple[dict[str, Stamp], int]]:
    """The files of each task, with their bytes."""
    batch: dict[str, Stamp] = {}
    nbytes, most_files = 0, min(_TASK_FILES, 1 + len(stamps) // (4 * workers))
    for path, stamp in stamps.items():
        batch[path] = stamp
        nbytes += stamp.size
        if len(batch) == most_files or nbytes >= _TASK_BYTES:
            yield batch, nbytes
            batch, nbytes = {}, 0
    if batch:
        yield batch, nbytes


def format_of(paths: list[str], scans: Scans) -> Format:
    """The one format of the files that could be scanned."""
    counts = Counter(entry.kind.format for entry in scans.entries.values())
    if len(counts) > 1:  # many a program's own files are zip archives under another name
        for path, entry in list(scans.entries.items()):
            format = registry.FORMATS[entry.kind.format]
            if format.is_archive and not format.is_named_like(path) and len(counts) > 1:
                scans.damage[path] = (registry.UnknownContent("this is an archive beside other data", path=path),)
                counts -= Counter([scans.entries.pop(path).kind.format])
    if not counts:
        first, *others = (scans.damage[path][0] for path in list(filter(registry.is_named_like_data, paths)) or paths)
        first.others = tuple(others)
        raise first
    if len(counts) > 1:
        examples = {scans.entries[path].kind.format: path for path in reversed(paths) if path in scans.entries}
        found = ", ".join(f"{count:,} {name} (such as {examples[name]})" for name, count in counts.most_common())
        raise DataError(f"the source mixes formats: {found}", advice=f"Choose one with a glob. {JOIN_THEM}")
    return registry.FORMATS[next(iter(counts))]


def judge_damage(paths: list[str], scans: Scans, format: Format, options: Options) -> tuple[list[DataError], list[str]]:
    """The damage among a source's files, and the paths of the files that are passed over with a warning.

    A file in no known format is damage if it is named like the data, and is otherwise passed over. An empty shard gets
    only a warning. Without `skip_bad`, the first damage is raised.
    """
    if not scans.damage:
        return [], []
    suffixes = {_suffix(path) for path in scans.entries}
    damage: list[DataError] = []
    empty, strangers = [], []
    for path in paths:
        for error in scans.damage.get(path, ()):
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
        advice = "To end this warning, choose the data files with a glob."
        warn(f"{_some(strangers)}: passed over, because it is in no known format. {advice}")
    return damage, strangers


def _suffix(path: str) -> str:
    """The suffix without its digits, which differ from shard to shard in "train.0001"."""
    return os.path.splitext(path)[1].lower().rstrip("0123456789")


def _some(paths: list[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1:,} more)" if paths[1:] else "")
