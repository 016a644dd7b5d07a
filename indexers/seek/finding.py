"""Finding the seek points that are not stored yet, in threads or through an executor."""

import contextlib
import os
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from indexers.access.paths import names_in
from indexers.arena import Arena, Array, Bytes
from indexers.errors import DataError, Unavailable, is_shortage
from indexers.indexing.privacy import PRIVATE, mode_for
from indexers.indexing.scanning import Progress, as_they_end, thread_count
from indexers.indexing.store import Home, remove_abandoned_drafts, store_at
from indexers.indexing.termination import tidy_on_sigterm
from indexers.remote.credentials import for_workers
from indexers.remote.stopping import abandoned_on, brief_after_interrupt
from indexers.seek import packs
from indexers.seek.points import SeekPoints, hash_name
from indexers.seek.subjects import NOT_LOOKED_AT, Subject

_LEAST_PACK_BYTES, _MOST_PACK_BYTES, _STEP_BYTES = 2**22, 2**28, 2**21  # of data
_PROGRESS_SECONDS = 0.1
_MOST_BUNDLES, _DATA_A_TABLE = 1024, 50
_WAITING_THREADS = 8
_NO_ENTRY = np.empty(0, np.uint8)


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
