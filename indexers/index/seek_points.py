"""The seek points of an opened source: where decoding can start inside a JPEG or a Rice tile."""

import contextlib
import os
import pickle
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError, Unavailable, is_shortage
from indexers.base.tasks import abandoned_on, brief_after_interrupt, for_workers, tidy_on_sigterm
from indexers.codecs.pictures.seeking import PictureSubject
from indexers.contract import NOT_LOOKED_AT, Blobs, Column, Directory, Subject, Table, Tally
from indexers.index import packs
from indexers.index.cache import Home, store_at
from indexers.index.scanning import Progress, as_they_end, thread_count
from indexers.storage.cache import remove_abandoned_drafts
from indexers.storage.paths import file_set, names_in
from indexers.storage.privacy import PRIVATE, mode_for

_ODD = np.uint64(0x9E3779B97F4A7C15)

_LEAST_PACK_BYTES, _MOST_PACK_BYTES, _STEP_BYTES = 2**22, 2**28, 2**21  # of data
_PROGRESS_SECONDS = 0.1
_MOST_BUNDLES, _DATA_A_TABLE = 1024, 50
_WAITING_THREADS = 8
_NO_ENTRY = np.empty(0, np.uint8)

_PROBES, _PROBE_BYTES = 16, 2**24
_LEAST_GAIN = 1.1

# The seek points of an opened source.


class SeekPoints:
    """It holds where each item's entry lies, and reads entries as they are needed."""

    def __init__(self, table: Table, cache: Home, disk_cache: int = 0) -> None:
        self.files, self.cache, self.tally = table.files, cache, Tally()
        self.disk_cache = disk_cache
        pictures = [name for name, feature in table.features.items() if feature.kind == "picture"]
        self._pictures = {name: PictureSubject(table, name) for name in pictures}
        self.subjects: list[Subject] = [*self._pictures.values(), *table.seek_subjects()]
        if self.subjects and (isinstance(cache, str) or os.path.isdir(packs.home_of(cache))):
            self.look_up()

    def attach(self, columns: dict[str, Column], indices: Array, arena: Arena) -> int:
        """Give columns of pictures their seek points, and return the bytes read."""
        nbytes = 0
        for name, subject in self._pictures.items():
            if subject.directory and isinstance(blobs := columns.get(name), Blobs):
                entries = subject.directory.read(indices, arena)
                columns[name], nbytes = replace(blobs, seek_points=entries), nbytes + len(entries.data)
        return nbytes

    def folders(self) -> tuple[list[str], Array]:
        """The folders of the source, and the number of each file's."""
        known: dict[str, int] = defaultdict(lambda: len(known))
        numbers = np.array([known[path.rpartition(os.sep)[0] or os.sep] for path in self.files.paths], np.int64)
        return list(known), numbers

    def stamps(self, numbers: Array) -> Array:
        """A pack's row for each of these files, with a key that stands for the file alone."""
        rows, paths = np.zeros(len(numbers), packs.ROW), self.files.paths
        rows["name"] = [hash_name(paths[number].rpartition(os.sep)[2]) for number in numbers.tolist()]
        rows["key"] = _mix(rows["key"], rows["name"], self.files.sizes[numbers], self.files.mtimes_ns[numbers])
        rows["file"] = rows["key"] >> np.uint64(32)
        return rows

    def rows_of(self, subject: Subject) -> Array:
        """A pack's row for each item. A key only finds an entry: its checksums decide whether it is used."""
        numbers, slots, _ = subject.items()
        rows = self.stamps(np.arange(len(self.files)))[numbers]
        folders, folder_of = self.folders()
        names = (os.path.basename(packs.home_of(self.cache, folder)) for folder in folders)
        homes = np.array([hash_name(name + subject.name) for name in names])
        rows["key"] = _mix(rows["key"], homes[folder_of[numbers]], slots)
        return rows

    def look_up(self) -> None:
        """Give each subject a directory of what is stored now, if anything is."""
        stored = packs.load_all(self.cache, self.folders()[0])
        found = [pack for inside in stored for pack in inside.values() if pack and len(pack.rows)]
        for subject in self.subjects:
            subject.directory = self._directory(found, self.rows_of(subject)["key"]) if found else None

    def _directory(self, found: list[packs.Pack], keys: Array) -> Directory | None:
        rows = np.concatenate([pack.rows for pack in found])
        order = rows["key"].argsort()
        places = order[rows["key"][order].searchsorted(keys).clip(max=len(rows) - 1)]
        known = rows["key"][places] == keys
        if not known.any():
            return None
        numbers = np.arange(len(found), dtype=np.int32).repeat([len(pack.rows) for pack in found])
        offsets = np.concatenate([pack.rows["nbytes"].cumsum(dtype=np.int64) for pack in found]) - rows["nbytes"]
        paths, sizes, mtimes_ns, _ = zip(*found, strict=True)
        files = file_set(paths, np.array(sizes, np.int64), np.array(mtimes_ns, np.int64), None, self.disk_cache)
        numbers = np.where(known, numbers[places], NOT_LOOKED_AT)
        return Directory(files, numbers, offsets[places], rows["nbytes"][places] * known, self.tally)


def hash_name(name: str) -> int:
    return zlib.crc32(os.fsencode(name))


def _mix(keys: Array, *parts: Array) -> Array:
    for part in parts:
        keys = (keys ^ keys >> np.uint64(32) ^ part.astype(np.uint64)) * _ODD
    return keys


# Finding the seek points that are not stored yet, in threads or through an executor.


@dataclass(frozen=True)
class _Task:
    """The items of one new pack."""

    subject: Subject
    home: Home
    items: Array
    sizes: Array
    rows: Array
    mode: int


def find_seek_points(
    points: SeekPoints,
    *,
    skip_bad: bool = False,
    recheck: bool = False,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> int:
    """Look at every item that has not been looked at, and give their count. What is done outlasts an error or a signal.

    skip_bad: leave data that cannot be read without seek points, and go on.
    recheck: read the stored ones too, and replace those that are damaged.
    executor: its workers store the packs. What does not show up here, where the folder is not shared, is done again.
    """
    if not (any(len(pending(subject)) for subject in points.subjects) or (recheck and points.subjects)):
        return 0
    with tidy_on_sigterm(), store_at(points.cache).turn(os.path.dirname(points.files.paths[0])):
        _remove_useless(points, recheck)
        points.look_up()  # another rank may have done the work meanwhile
        tasks = left = [task for subject in points.subjects for task in _tasks(points, subject)]
        progress = progress or (lambda _done, _total: None)
        try:
            if left and executor:
                _run_through(executor, left, skip_bad, progress)
                points.look_up()
                left = [task for subject in points.subjects for task in _tasks(points, subject)]
            if left:
                _Finder(skip_bad, points.files.remote).run(left, progress)
        except OSError as error:
            if is_shortage(error):
                raise
            advice = "Make room there, or set GPUDATA_INDEX_DIR to a folder that can be written."
            raise DataError(
                f"cannot save seek points: {error.strerror}", path=str(points.cache), advice=advice
            ) from error
        finally:
            with brief_after_interrupt():
                points.look_up()
    return sum(len(task.items) for task in tasks)


def pending(subject: Subject) -> Array:
    if subject.directory is None:
        return np.arange(len(subject.items()[0]))
    return np.flatnonzero(subject.directory.pack_numbers == NOT_LOOKED_AT)


def _runs(labels: Array) -> list[Array]:
    """The places of each run of equal labels."""
    return np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1) if len(labels) else []


def _tasks(points: SeekPoints, subject: Subject) -> Iterator[_Task]:
    (folders, folder_of), (numbers, _, sizes), items = points.folders(), subject.items(), pending(subject)
    items, rows = items[folder_of[numbers[items]].argsort(kind="stable")], points.rows_of(subject)
    most = np.clip(sizes[items].sum() // (4 * thread_count()), _LEAST_PACK_BYTES, _MOST_PACK_BYTES)
    for inside in (items[run] for run in _runs(folder_of[numbers[items]])):
        home = packs.home_of(points.cache, folders[folder_of[numbers[inside[0]]]])
        for part in (inside[run] for run in _runs(sizes[inside].cumsum() // most)):
            paths = (points.files.paths[number] for number in np.unique(numbers[part]).tolist())
            mode = mode_for(paths, home) if isinstance(home, Path) else PRIVATE
            yield _Task(subject, home, part, sizes[part], rows[part], mode)


def _remove_useless(points: SeekPoints, recheck: bool) -> None:
    """Remove the packs that are damaged, and the entries of files that are gone or have changed."""
    folders, folder_of = points.folders()
    order = folder_of.argsort(kind="stable")
    stored = packs.load_all(points.cache, folders, recheck)
    for folder, run, found in zip(folders, _runs(folder_of[order]), stored, strict=True):
        if isinstance(home := packs.home_of(points.cache, folder), Path):
            remove_abandoned_drafts(home)
        if not found:
            continue
        opened = points.stamps(order[run])
        with contextlib.suppress(OSError):
            others = np.setdiff1d([hash_name(name) for name in names_in(folder)], opened["name"])
            for path, pack in found.items():
                if pack is None:
                    packs.remove(path)
                else:
                    packs.keep_only(
                        pack, np.isin(pack.rows["file"], opened["file"]) | np.isin(pack.rows["name"], others)
                    )


def _run_through(executor: Executor, tasks: list[_Task], skip_bad: bool, progress: Progress) -> None:
    """A worker needs the whole table, so tasks go in bundles that read far more than that."""
    subjects = list(dict.fromkeys(task.subject for task in tasks))
    with for_workers():
        pickled = pickle.dumps(subjects)
    done, total = 0, sum(int(task.sizes.sum()) for task in tasks)
    count = max(min(len(tasks), _MOST_BUNDLES, total // (_DATA_A_TABLE * len(pickled))), 1)
    plain = [(subjects.index(task.subject), task.home, task.items, task.sizes, task.rows, task.mode) for task in tasks]
    futures = [executor.submit(_Bundle(pickled, plain[first::count], skip_bad)) for first in range(count)]
    try:
        for nbytes in as_they_end(futures):
            done += nbytes
            progress(done, total)
    finally:
        for future in futures:
            future.cancel()


@dataclass(frozen=True, repr=False, eq=False)  # executors log the repr, and the subjects may hold credentials
class _Bundle:
    subjects: bytes
    tasks: list[tuple[int, Home, Array, Array, Array, int]]
    skip_bad: bool

    def __call__(self) -> int:
        subjects, finder = pickle.loads(self.subjects), _Finder(self.skip_bad, remote=False)
        for number, home, items, sizes, rows, mode in self.tasks:
            finder.pack(_Task(subjects[number], home, items, sizes, rows, mode))
        return finder.done


class _Finder:
    def __init__(self, skip_bad: bool, remote: bool) -> None:
        self._skip_bad, self._remote, self._stop, self.done = skip_bad, remote, threading.Event(), 0

    def run(self, tasks: list[_Task], progress: Progress) -> None:
        total = sum(int(task.sizes.sum()) for task in tasks)
        pool = ThreadPoolExecutor(thread_count() + _WAITING_THREADS * self._remote, "gpudata-seek")
        try:
            for future in [pool.submit(self.pack, task) for task in tasks]:
                while wait([future], _PROGRESS_SECONDS).not_done:
                    progress(self.done, total)
                future.result()
                progress(self.done, total)
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)

    def pack(self, task: _Task) -> None:
        failures: list[DataError] = []

        def entries() -> Iterator[Bytes]:
            arena = Arena()
            for run in _runs(task.sizes.cumsum() // _STEP_BYTES):
                if self._stop.is_set():
                    return
                try:
                    yield from self._find(task.subject, task.items[run], arena)
                except DataError as error:  # it is raised once the entries before it are stored
                    failures.append(error)
                    return
                self.done += int(task.sizes[run].sum())

        with abandoned_on(self._stop):
            packs.write(task.home, task.rows, entries(), task.mode)
        if failures:
            raise failures[0]

    def _find(self, subject: Subject, items: Array, arena: Arena) -> list[Bytes]:
        arena.reset()
        try:
            return subject.find(items, arena)
        except DataError as error:
            if isinstance(error, Unavailable) or not self._skip_bad:
                raise
        if len(items) == 1:
            return [_NO_ENTRY]
        return [self._find(subject, item, arena)[0].copy() for item in items[:, None]]


# What a source has of seek points, and what it would gain by more.


@dataclass(frozen=True)
class Coverage:
    """Of the pictures or images that were looked at: those that have seek points, and those that cannot be cut."""

    noun: str
    cut: int
    ordinary: int
    nbytes: int


@dataclass(frozen=True)
class Advice:
    """Finding the missing seek points takes up to `nbytes` and about `seconds`, if the disk keeps up.

    gain: how many times as fast `crops` are then expected to decode.
    """

    nbytes: int
    seconds: float
    gain: float
    crops: str


def coverage(points: SeekPoints) -> list[Coverage]:
    found = []
    for subject in points.subjects:
        if directory := subject.directory:
            cut, looked_at = int(np.count_nonzero(directory.sizes)), len(directory.sizes) - len(pending(subject))
            found.append(Coverage(subject.noun, cut, looked_at - cut, int(directory.sizes.sum())))
    return found


def advise(sources: Iterable[SeekPoints]) -> Advice | None:
    """None if there is little to gain. It reads a few samples."""
    nbytes, seconds, best = 0.0, 0.0, None
    local = (points for points in sources if isinstance(points.cache, Path))  # a request costs more than they save
    for subject in (subject for points in local for subject in points.subjects):
        if not len(items := pending(subject)):
            continue
        sizes = subject.items()[2]
        missing = int(sizes[items].sum())
        count = int(np.clip(_PROBE_BYTES * len(items) // max(missing, 1), 1, min(_PROBES, len(items))))
        try:
            forecast = subject.forecast(items[np.arange(count) * len(items) // count])
        except DataError:  # whoever reads the data reports it
            continue
        cut = missing * forecast.share
        nbytes, seconds = nbytes + missing * forecast.room_a_byte, seconds + missing * forecast.seconds_a_byte
        gain = 1 / (1 - forecast.saving * cut / max(int(sizes.sum()), 1))
        best = max(best or (0.0, ""), (gain, forecast.crops))
    return Advice(int(nbytes), seconds / thread_count(), *best) if best and best[0] >= _LEAST_GAIN else None
