"""The seek points of an opened source: where decoding can start inside a JPEG or a Rice tile.

Loaders *learn* them as they decode, in `indexers.index.learning`. On request they are *found* here: all at once and
denser, in up to 6% of the data's size, on threads or through an executor. Found points serve every user of the cache
folder, and stay until their data changes.

A *subject* is what can have points: a feature's pictures, or the Rice images of FITS files. Each of its *items* has one
entry, which `indexers.index.packs` stores.
"""

import contextlib
import operator
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError, Unavailable, is_shortage
from indexers.base.tasks import (
    Progress,
    Task,
    brief_after_interrupt,
    core_count,
    is_abandoned,
    report,
    run_tasks,
    tidy_on_sigterm,
)
from indexers.codecs.pictures.seeking import PictureSubject
from indexers.contract import NOT_LOOKED_AT, Blobs, Column, Directory, Subject, Table, Tally
from indexers.index import packs
from indexers.index.cache import IndexCache
from indexers.index.learning import FOLDER, LearntPoints, share_for
from indexers.storage.cache import OTHER_CACHE, digest
from indexers.storage.folder import Folder
from indexers.storage.paths import entries_in, file_set, real
from indexers.storage.urls import Sealed

_ODD = np.uint64(0x9E3779B97F4A7C15)

_LEAST_PACK_BYTES, _MOST_PACK_BYTES, _STEP_BYTES = 2**22, 2**28, 2**21  # of data
_MOST_BUNDLES, _DATA_A_TABLE = 1024, 50
_WAITING_THREADS = 8
_NO_ENTRY = np.empty(0, np.uint8)
_NAMES_AT_ONCE = 2**14

_PROBES, _PROBE_BYTES = 16, 2**24
_LEAST_GAIN = 1.1


class SeekPoints:
    """The subjects of a table, and where their entries lie. Entries are read as they are needed.

    cache: the cache folder.
    learns: whether loaders note new points.
    """

    def __init__(self, table: Table, cache: Folder, disk_cache: int = 0, learns: bool = False) -> None:
        self.files, self._table_files, self.cache, self.tally = table.files.holders, table.files, cache, Tally()
        self.disk_cache, self.learns = disk_cache, learns
        pictures = [name for name, feature in table.features.items() if feature.kind == "picture"]
        self._pictures = {name: PictureSubject(table, name) for name in pictures}
        self.subjects: list[Subject] = [*self._pictures.values(), *table.seek_subjects()]
        if self.subjects and self._may_have_found():
            self.look_up()

    def attach(self, columns: dict[str, Column], indices: Array, arena: Arena) -> int:
        """Give columns of pictures their seek points, and return the bytes read."""
        nbytes = 0
        for name, subject in self._pictures.items():
            if isinstance(blobs := columns.get(name), Blobs) and (entries := subject.read(indices, blobs, arena)):
                columns[name], nbytes = replace(blobs, seek_points=entries), nbytes + len(entries.data)
        return nbytes

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Use the learnt points within this block and, if allowed, learn more. Call `save_notes` before leaving it."""
        stores = self.learnt()
        for store in stores:
            store.loaders += self.learns
        try:
            yield
        finally:
            for store in stores:
                store.loaders -= self.learns

    def learnt(self) -> list[LearntPoints]:
        """The learnt points, brought up to date, of each subject whose points have not all been found."""
        for subject in self.subjects:
            if subject.learnt is None and (self.learns or self.has_learnt(subject)) and len(pending(subject)):
                subject.learnt = self.new_store(subject, self.learnt_home(subject))
        stores = [subject.learnt for subject in self.subjects if isinstance(subject.learnt, LearntPoints)]
        for store in stores:
            store.refresh()
        return stores

    def new_store(self, subject: Subject, home: Path | None) -> LearntPoints:
        """An empty store for a subject's learnt points, which keeps its packs in `home`."""
        per_mille = self.learnt_share()
        numbers, slots = self.placed(subject, *subject.parts(per_mille))
        rows = self._stamped(_hash_names(self.files.paths, len(self._root())), np.arange(len(self.files)))[numbers]
        rows["key"] = _mix(rows["key"], slots)
        return LearntPoints(home, rows, per_mille)

    def placed(self, subject: Subject, numbers: Array, slots: Array) -> tuple[Array, Array]:
        """Each item's file among `files`, and a number that tells it from the other items of that file.

        These differ from the given `numbers` and `slots` for the members of archives, whose file is the archive.
        """
        holders, offsets = (subject.files or self._table_files).locate(numbers)
        return holders, slots.astype(np.uint64) + offsets.astype(np.uint64) * _ODD

    def learnt_share(self) -> int:
        """The per mille of the data that learnt points may take."""
        return share_for(int(self.files.sizes.sum()))

    def _root(self) -> str:
        """The folder that holds all files, or the only file."""
        first, last = min(self.files.paths), max(self.files.paths)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(first.split("/"), last.split("/"), strict=False))
        return "/".join(name for name, _ in shared)

    def has_learnt(self, subject: Subject) -> bool:
        return os.path.isdir(self.learnt_home(subject))

    def learnt_home(self, subject: Subject) -> Path:
        """The folder of a subject's learnt packs. A whole source has one, since a batch has files of many folders."""
        name = digest(f"{packs.VERSION} {os.geteuid()} {real(self._root() or '/')} {subject.name}")
        return self.cache.nearby() / packs.ROOT / FOLDER / name

    def _may_have_found(self) -> bool:
        if self.cache.remote:  # where the one listing of `look_up` tells
            return True
        with contextlib.suppress(OSError), os.scandir(self.cache.path(packs.ROOT)) as listing:
            return any(entry.name != FOLDER for entry in listing)
        return False

    def folders(self) -> tuple[list[str], Array]:
        """The folders of the source, and the number of each file's."""
        known: dict[str, int] = defaultdict(lambda: len(known))
        numbers = np.array([known[path.rpartition(os.sep)[0] or os.sep] for path in self.files.paths], np.int64)
        return list(known), numbers

    def stamps(self, numbers: Array) -> Array:
        """A pack's row for each of these files, whose key covers only the file's name, size and mtime."""
        names = [self.files.paths[number].rpartition(os.sep)[2] for number in numbers.tolist()]
        return self._stamped(_hash_names(names), numbers)

    def _stamped(self, names: Array, numbers: Array) -> Array:
        rows = np.zeros(len(numbers), packs.ROW)
        rows["name"] = names
        rows["key"] = _mix(rows["key"], rows["name"], self.files.sizes[numbers], self.files.mtimes_ns[numbers])
        rows["file"] = rows["key"] >> np.uint64(32)
        return rows

    def rows_of(self, subject: Subject) -> Array:
        """A pack's row for each item. A key only finds an entry: its checksums decide whether it is used."""
        numbers, slots = self.placed(subject, *subject.items()[:2])
        rows = self.stamps(np.arange(len(self.files)))[numbers]
        folders, folder_of = self.folders()
        homes = _hash_names([packs.name_for(folder) + subject.name for folder in folders])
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


def _hash_names(names: Sequence[str], skipped: int = 0) -> Array:
    """The CRC-32 of each, after so many first characters. No Python runs for a name."""
    hashes, tail = np.empty(len(names), np.uint32), operator.itemgetter(slice(skipped, None))
    for first in range(0, len(names), _NAMES_AT_ONCE):
        joined = os.fsencode("\0".join(map(tail, names[first : first + _NAMES_AT_ONCE])))
        hashes[first : first + _NAMES_AT_ONCE] = list(map(zlib.crc32, joined.split(b"\0")))
    return hashes


def _mix(keys: Array, *parts: Array) -> Array:
    """Keys with further numbers hashed into them. Stored packs depend on this function."""
    for part in parts:
        keys = (keys ^ keys >> np.uint64(32) ^ part.astype(np.uint64)) * _ODD
    return keys


class _Order(NamedTuple):
    """An order for one new pack: its items, with the bytes of data and the row of each."""

    subject: Subject
    home: Folder
    items: Array
    sizes: Array
    rows: Array
    mode: int

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


def find_seek_points(
    points: SeekPoints,
    *,
    skip_bad: bool = False,
    recheck: bool = False,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> int:
    """Find and store the points of every item that has not been looked at, and give the count of those items.

    What is finished stays stored after an error, Ctrl-C or SIGTERM.

    skip_bad: leave data that cannot be read without seek points, and go on.
    recheck: read the stored ones too, and replace those that are damaged.
    executor: its workers store the packs. If they do not share the cache folder, the work is done again here.
    """
    if not (any(len(pending(subject)) for subject in points.subjects) or (recheck and points.subjects)):
        return 0
    with tidy_on_sigterm(), IndexCache(points.cache).turn(os.path.dirname(points.files.paths[0])):
        _remove_useless(points, recheck)
        points.look_up()  # another rank may have done the work meanwhile
        orders = left = [order for subject in points.subjects for order in _orders(points, subject)]
        try:
            if left and executor:
                _run_through(executor, left, skip_bad, progress)
                points.look_up()
                left = [order for subject in points.subjects for order in _orders(points, subject)]
            if left:
                _run_here(left, skip_bad, core_count() + (_WAITING_THREADS if points.files.remote else 0), progress)
        except OSError as error:
            if is_shortage(error):
                raise
            cause = f"cannot save seek points: {error.strerror}"
            raise DataError(cause, path=str(points.cache), advice=OTHER_CACHE) from error
        finally:
            with brief_after_interrupt():
                points.look_up()
    return sum(len(order.items) for order in orders)


def pending(subject: Subject) -> Array:
    """The items of a subject for which no points have been searched yet."""
    if subject.directory is None:
        return np.arange(len(subject.items()[0]))
    return np.flatnonzero(subject.directory.pack_numbers == NOT_LOOKED_AT)


def _runs(labels: Array) -> list[Array]:
    """The places of each run of equal labels."""
    return np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1) if len(labels) else []


def _orders(points: SeekPoints, subject: Subject) -> Iterator[_Order]:
    """The orders for a subject's pending items. Each is for one folder, and they are enough to keep the cores busy."""
    (folders, folder_of), (numbers, slots, sizes), items = points.folders(), subject.items(), pending(subject)
    numbers, _ = points.placed(subject, numbers, slots)
    items, rows = items[folder_of[numbers[items]].argsort(kind="stable")], points.rows_of(subject)
    most = np.clip(sizes[items].sum() // (4 * core_count()), _LEAST_PACK_BYTES, _MOST_PACK_BYTES)
    for inside in (items[run] for run in _runs(folder_of[numbers[items]])):
        home = packs.home_of(points.cache, folders[folder_of[numbers[inside[0]]]])
        for part in (inside[run] for run in _runs(sizes[inside].cumsum() // most)):
            paths = (points.files.paths[number] for number in np.unique(numbers[part]).tolist())
            yield _Order(subject, home, part, sizes[part], rows[part], home.mode_for(paths))


def _remove_useless(points: SeekPoints, recheck: bool) -> None:
    """Remove the packs that are damaged, and the entries of files that are gone or have changed."""
    folders, folder_of = points.folders()
    order = folder_of.argsort(kind="stable")
    stored = packs.load_all(points.cache, folders, recheck)
    for folder, run, found in zip(folders, _runs(folder_of[order]), stored, strict=True):
        (home := packs.home_of(points.cache, folder)).tidy()
        if not (found and (names := _names_in(folder))):
            continue
        opened = points.stamps(order[run])
        others = np.setdiff1d(_hash_names(names), opened["name"])
        with contextlib.suppress(OSError):
            for name, pack in found.items():
                if pack is None:
                    home.remove([name])
                else:
                    wanted = np.isin(pack.rows["file"], opened["file"]) | np.isin(pack.rows["name"], others)
                    packs.keep_only(home, pack, wanted)


def _names_in(folder: str) -> list[str]:
    """The names in a folder of data. There are none if it cannot be listed, and then no file is known to be gone."""
    with contextlib.suppress(DataError):
        return [name for name, _ in entries_in(folder)]
    return []


def _run_here(orders: list[_Order], skip_bad: bool, threads: int, progress: Progress | None) -> None:
    run_tasks([Task(partial(_pack, order, skip_bad), order.nbytes) for order in orders], threads, progress)


def _run_through(executor: Executor, orders: list[_Order], skip_bad: bool, progress: Progress | None) -> None:
    """Have an executor's workers make the packs.

    Each task carries the whole table. So orders are bundled until a task reads far more data than that takes.
    """
    subjects = list(dict.fromkeys(order.subject for order in orders))
    sealed, total = Sealed(subjects), sum(order.nbytes for order in orders)
    count = max(min(len(orders), _MOST_BUNDLES, total // (_DATA_A_TABLE * len(sealed.data))), 1)
    tasks = []
    for bundle in (orders[first::count] for first in range(count)):
        plain = [(subjects.index(order.subject), order[1:]) for order in bundle]
        tasks.append(Task(partial(_pack_elsewhere, sealed, plain, skip_bad), sum(order.nbytes for order in bundle)))
    run_tasks(tasks, executor, progress)


def _pack_elsewhere(sealed: Sealed[list[Subject]], plain: list[tuple[int, tuple[Any, ...]]], skip_bad: bool) -> None:
    subjects = sealed.open()
    for number, rest in plain:
        _pack(_Order(subjects[number], *rest), skip_bad)


def _pack(order: _Order, skip_bad: bool) -> None:
    """Find and store the entries of one pack. An error, or the end of the run, keeps those before it."""
    failures: list[DataError] = []

    def blocks() -> Iterator[tuple[Array, Bytes]]:
        arena = Arena()
        for run in _runs(order.sizes.cumsum() // _STEP_BYTES):
            if is_abandoned():
                return
            try:
                entries = _find(order.subject, order.items[run], arena, skip_bad)
            except DataError as error:
                failures.append(error)
                return
            rows = order.rows[run]
            rows["nbytes"] = list(map(len, entries))
            yield rows, entries[0] if len(entries) == 1 else np.concatenate(entries)
            report(int(order.sizes[run].sum()))

    packs.write(order.home, blocks(), order.mode)
    if failures:
        raise failures[0]


def _find(subject: Subject, items: Array, arena: Arena, skip_bad: bool) -> list[Bytes]:
    """The entries of some items. With `skip_bad`, an item that cannot be read gets an empty one."""
    arena.reset()
    try:
        return subject.find(items, arena)
    except DataError as error:
        if isinstance(error, Unavailable) or not skip_bad:
            raise
    if len(items) == 1:
        return [_NO_ENTRY]
    return [_find(subject, item, arena, skip_bad)[0].copy() for item in items[:, None]]


@dataclass(frozen=True)
class Coverage:
    """How many of the pictures or images that were looked at have seek points, and how many cannot be cut."""

    noun: str
    cut: int
    ordinary: int
    nbytes: int


@dataclass(frozen=True)
class Advice:
    """What finding the missing seek points would cost and gain.

    nbytes, seconds: the most room that they take, and about how long finding them takes if the disk keeps up.
    gain: how many times as fast `crops`, such as "narrow crops", are then expected to decode.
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


def learnt_coverage(points: SeekPoints) -> list[Coverage]:
    """What loaders have learnt, in pictures or in bands of rows."""
    found = []
    for subject in points.subjects:
        if points.has_learnt(subject):
            (store := points.new_store(subject, points.learnt_home(subject))).refresh()
            count, nbytes = store.stored()
            found += [Coverage(subject.part_noun, count, 0, nbytes)] if count else []
    return found


def advise(sources: Iterable[SeekPoints]) -> Advice | None:
    """What finding would gain over what loaders learn, or None if that is little. It may read a few samples."""
    nbytes, seconds, best = 0.0, 0.0, None
    local = (points for points in sources if not points.cache.remote)  # a request costs more than they save
    for points, subject in ((source, subject) for source in local for subject in source.subjects):
        if not len(items := pending(subject)):
            continue
        sizes = subject.items()[2]
        missing = int(sizes[items].sum())
        count = int(np.clip(_PROBE_BYTES * len(items) // max(missing, 1), 1, min(_PROBES, len(items))))
        learnt_share = points.learnt_share() if points.learns else 0
        try:
            forecast = subject.forecast(items[np.arange(count) * len(items) // count], learnt_share)
        except DataError:  # whoever reads the data reports it
            continue
        cut = missing * forecast.share
        nbytes, seconds = nbytes + missing * forecast.room_a_byte, seconds + missing * forecast.seconds_a_byte
        gain = 1 / (1 - forecast.saving * cut / max(int(sizes.sum()), 1))
        best = max(best or (0.0, ""), (gain, forecast.crops))
    return Advice(int(nbytes), seconds / core_count(), *best) if best and best[0] >= _LEAST_GAIN else None
