"""From files to a table: scan those that the stored indexes do not know, and store the result."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable, warn
from indexers.base.tasks import Progress, brief_after_interrupt, tidy_on_sigterm
from indexers.contract import Catalog, Options, Table
from indexers.formats import registry
from indexers.formats.base import Format
from indexers.index import packs
from indexers.index.cache import IndexCache, distinct, release_indexes
from indexers.index.expansion import Copies
from indexers.index.scanning import Marks, Scanner, Scans, format_of, is_of_version_1, judge_damage
from indexers.index.seek_points import SeekPoints, find_seek_points
from indexers.index.unpacking import unpack
from indexers.storage import loose
from indexers.storage.cache import OTHER_CACHE
from indexers.storage.files import Stamp
from indexers.storage.folder import Folder
from indexers.storage.paths import file_set, stamps_of

_SAVE_SECONDS = 30  # what a kill can cost
_TICK_NS = 10**7


@dataclass(frozen=True)
class Indexed:
    """An opened source: its table, and what was learnt in indexing it.

    files: how many there are. An export has more than its table reads.
    nbytes: the size of its files, as they lie on disk.
    index_dir: the cache folder or URL, or None if the index could not be saved.
    scanned: how many files had to be scanned for it.
    damage: all that `Options.skip_bad` left out.
    passed_over: the files in no known format, which need not be data at all.
    origins: the files, folders and globs that it was opened by, as absolute paths or names of URLs.
    declared: for an export, the arguments of each feature's `gd.Field`.
    more_seek_points: for an export whose fields have their own, those of each field after the first.
    timeline: for an export, the series, positions and times that samples had in its source.
    """

    table: Table
    format: Format
    files: int
    nbytes: int
    index_dir: str | None
    scanned: int
    damage: tuple[DataError, ...]
    seek_points: SeekPoints
    passed_over: tuple[DataError, ...] = ()
    origins: tuple[str, ...] = ()
    declared: dict[str, dict[str, Any]] = field(default_factory=dict)
    more_seek_points: tuple[SeekPoints, ...] = ()
    timeline: Callable[[Array], tuple[Array, Array, Array]] | None = None

    def outline(self) -> Iterator[str]:
        """Texts that say which samples stand in which order. They are the same for a copy of the files anywhere."""
        table = self.table
        yield f"{self.format.name} {table.place(0) if len(table) else None}"
        yield from (f"{name} {feature.classes}" for name, feature in table.features.items())
        yield from (error.place for error in self.damage if error.place)  # the holes within files
        counts = np.diff(table.first_samples).tolist()
        yield from (f"{name} {count}" for name, count in zip(_relative(table.files.paths), counts, strict=True))

    def versions(self) -> Iterator[str]:
        """A text for each file, which changes with any write to it. It tells of the file now, and as it was opened."""
        for files in self.table.file_sets():
            now, _ = stamps_of(files.paths, {})  # a lost file is told if it is read
            for path, location, then in zip(files.paths, files.locations, files.mtimes_ns.tolist(), strict=True):
                # A cache or an expanded copy keeps what the file held at opening, whatever has become of the file.
                yield f"{path} {tuple(now.get(path, ()))} {then if location == path else _name(location)}"
        yield from self.format.folder_versions(self.table.files.paths)

    def forget_cached(self) -> None:
        """Have the next reads go to storage."""
        self.table.files.forget_cached()
        for folder in self.table.files.paths if self.format.keystones else ():
            loose.forget_cached(folder, self.table.files)


@dataclass(frozen=True)
class Means:
    """The settings with which a source is indexed and read.

    home: the cache folder.
    disk_cache: the limit of the disk cache in bytes, or 0.
    listed: the stamps of objects that listing a store has shown already.
    """

    home: Folder
    progress: Progress
    executor: Executor | None
    disk_cache: int
    listed: dict[str, Stamp] = field(default_factory=dict)


def index_files(paths: list[str], options: Options, means: Means) -> Indexed:
    """The table of these files. They are all scanned again if a stored index turns out to be wrong about them."""
    try:
        return _open(paths, options, means, trusting=True)
    except _WrongIndex:
        IndexCache(means.home).forget(_by_folder(paths))
        return _open(paths, options, means, trusting=False)
    finally:
        release_indexes(len(paths))


class _WrongIndex(Exception):
    """A stored index passed its checksum, yet its format can make no sense of it, or the files contradict it."""


def catalog_of(path: str, means: Means) -> tuple[Format, Catalog]:
    """The format and the scan of one file, of which no table is made."""
    scans = _scanned([path], Options(), means, trusting=True)[0]
    format = format_of([path], scans)
    return format, _catalog([path], format, scans, means.disk_cache)


def _scanned(paths: list[str], options: Options, means: Means, trusting: bool) -> tuple[Scans, list[str], str | None]:
    """The scans of some files, the paths that had to be scanned, and the reason if the index could not be saved.

    trusting: whether the stored indexes are used.
    """
    home = means.home
    indexes, copies, scans = IndexCache(home), Copies(home.nearby()), Scans()

    def unknown_among(paths: list[str]) -> dict[str, Stamp]:
        stamps, errors = stamps_of(paths, means.listed)
        scans.damage |= {path: (error,) for path, error in errors.items()}
        return _recall(stamps, indexes, copies, scans) if trusting else stamps

    unknown = unknown_among(paths)
    if scans.damage and not options.skip_bad:  # a file that is not there is told before any long scan
        raise next(iter(scans.damage.values()))[0]
    failure = None
    if unknown:
        with indexes.turn(os.path.dirname(paths[0])):
            unknown = unknown_among(list(unknown))  # another rank may have done the work meanwhile
            with _offering_to_skip(paths, options):
                failure = _scan(unknown, scans, copies, options.skip_bad, means)
    if failure:
        warn(f"cannot save the index in {home} ({failure}), so it is made again on every run. {OTHER_CACHE}")
    return scans, list(unknown), failure


def _open(paths: list[str], options: Options, means: Means, trusting: bool) -> Indexed:
    home, (scans, unknown, failure) = means.home, _scanned(paths, options, means, trusting)
    format = format_of(paths, scans)
    with _offering_to_skip(paths, options):
        damage, strangers = judge_damage(paths, scans, format, options)
    paths = [path for path in paths if path in scans.entries]
    nbytes = sum(scans.entries[path].stamp.size for path in paths)
    scanned = sum(path in scans.entries for path in unknown)
    recalled, catalog = scanned < len(scans.entries), _catalog(paths, format, scans, means.disk_cache)
    is_old = any(map(is_of_version_1, scans.entries.values()))
    scans.entries.clear()  # they hold a second copy of the numbers
    try:
        if format.holds_folders(catalog, options):
            format, catalog, members, member_scans = unpack(catalog, options, lambda path: catalog_of(path, means))
            with _offering_to_skip(members, options):
                inner_damage, inner_strangers = judge_damage(members, member_scans, format, options)
            damage, strangers = damage + inner_damage, strangers + inner_strangers
        table = format.table(catalog, registry.options_for(format, options))
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        if not recalled:
            raise
        raise _WrongIndex from error
    if is_old and format.is_outdated_table(table):
        raise _WrongIndex
    points = SeekPoints(table, home, means.disk_cache, learns=options.seek_points is None)
    if options.seek_points and not failure:
        find_seek_points(points, skip_bad=options.skip_bad, progress=means.progress, executor=means.executor)
    nbytes += format.folder_bytes(table)
    saved_in = None if failure else home.root
    left_out = (*damage, *table.damage)
    passed_over = tuple(DataError("it is in no known format", path=path) for path in strangers)
    files = len(table.files.holders if format.is_archive else table.files)
    return Indexed(table, format, files, nbytes, saved_in, scanned, left_out, points, passed_over)


@contextmanager
def _offering_to_skip(paths: list[str], options: Options) -> Iterator[None]:
    """Add to the advice for a damaged file that the others can be opened without it."""
    try:
        yield
    except DataError as error:
        if paths[1:] and not (options.skip_bad or isinstance(error, Unavailable) or "on_error" in str(error)):
            error.advice = f'{error.advice or ""} To go on without it, open with on_error="skip".'.lstrip()
        raise


def _scan(stamps: dict[str, Stamp], scans: Scans, copies: Copies, salvage: bool, means: Means) -> str | None:
    """Scan files and store their entries. Give the reason if storing fails.

    What is finished is stored every _SAVE_SECONDS, and after an error, Ctrl-C or SIGTERM. Files that an executor's
    workers leave undone are scanned here.
    """
    unsaved, saved_at, failure = list(stamps), time.monotonic(), None

    def save() -> None:
        nonlocal unsaved, saved_at, failure
        finished = {path: None for path in unsaved if path in scans.entries}
        failure = _save(finished, scans, means.home) or failure
        unsaved, saved_at = [path for path in unsaved if path not in finished], time.monotonic()

    def progress(done: int, total: int) -> None:
        means.progress(done, total)
        if time.monotonic() - saved_at > _SAVE_SECONDS:
            save()

    outwait_clock(stamps.values())
    with tidy_on_sigterm():
        try:
            scanner, left = Scanner(scans, copies, salvage), stamps
            if left and means.executor:
                scanner.scan_through(means.executor, left, means.home.nearby(), progress)
                left = {p: stamp for p, stamp in left.items() if not (p in scans.entries or p in scans.damage)}
            if left:
                scanner.scan_all(left, progress)
            save()
        except BaseException:
            with brief_after_interrupt():
                save()
            raise
    return failure


def outwait_clock(stamps: Iterable[Stamp]) -> None:
    """Wait until a write would give each file a new ctime. The clock of a file system moves in ticks."""
    newest_ns = max((stamp.ctime_ns for stamp in stamps), default=0)
    tick_ns = _TICK_NS if newest_ns % 10**9 else 10**9  # some keep only whole seconds
    if 0 <= (age_ns := time.time_ns() - newest_ns) < tick_ns:
        time.sleep((tick_ns - age_ns) / 1e9)


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for path in paths:
        folders[path.rpartition(os.sep)[0] or os.sep].append(path)
    return folders


def _relative(paths: Sequence[str]) -> list[str]:
    """The paths below the folder that holds them all."""
    shared = os.path.commonprefix(list(paths)).rfind(os.sep) + 1  # noqa: RUF071, as commonpath mangles URLs
    return [path[shared:] for path in paths]


def _name(path: str) -> str:
    return path.rpartition(os.sep)[2]  # several times as fast as os.path, for a million files


def _recall(stamps: dict[str, Stamp], indexes: IndexCache, copies: Copies, scans: Scans) -> dict[str, Stamp]:
    """Add what the stored indexes know of these files to the scans, and give the stamps of the rest."""
    unknown, folders = {}, _by_folder(stamps)
    for inside, stored in zip(folders.values(), indexes.load_all(list(folders)), strict=True):
        for path in inside:
            stamp, entry = stamps[path], stored.get(_name(path))
            if entry is None or entry.stamp != stamp:
                unknown[path] = stamp
            elif not entry.kind.compressed:
                scans.entries[path] = entry
            elif copy := copies.find(path, stamp):
                scans.entries[path], scans.copies[path] = entry, copy
            else:
                unknown[path] = stamp
    return unknown


def _save(paths: Iterable[str], scans: Scans, home: Folder) -> str | None:
    """Store the entries of some files, and give the reason if that fails.

    Damaged files are left out, so that every run reports them. So are keystones, whose folders change without them.
    """
    lasting = (path for path in paths if _name(path) not in registry.KEYSTONES)
    sound = _by_folder(path for path in lasting if path in scans.entries and path not in scans.damage)
    for folder, inside in sound.items():
        packs.home_of(home, folder).restrict(inside)  # whose modes may have changed
    try:
        entries = {folder: {_name(path): scans.entries[path] for path in inside} for folder, inside in sound.items()}
        IndexCache(home).add_all(entries)
    except OSError as error:
        return error.strerror or str(error)
    except Unavailable as error:
        return error.cause
    return None


def _catalog(paths: list[str], format: Format, scans: Scans, disk_cache: int) -> Catalog:
    entries = [scans.entries[path] for path in paths]
    sizes = np.array([entry.stamp.size for entry in entries], np.int64)
    mtimes_ns = np.array([entry.stamp.mtime_ns for entry in entries], np.int64)
    locations = list(paths) if scans.copies else paths
    for number, path in enumerate(paths if scans.copies else ()):
        if copy := scans.copies.get(path):
            locations[number], sizes[number], mtimes_ns[number] = copy.location, copy.size, copy.mtime_ns
    kinds, kind_ids = distinct([entry.kind for entry in entries])
    numbers = [entry.numbers for entry in entries]
    if format.keystones:
        paths = [path.rpartition(os.sep)[0] for path in paths]
    files = file_set(paths, sizes, mtimes_ns, locations, disk_cache)
    ctimes_ns = np.array([0 if entry.kind.compressed else entry.stamp.ctime_ns for entry in entries], np.int64)
    if not format.keystones:
        files.watch(ctimes_ns, Marks(format, np.array([entry.mark for entry in entries], np.int64)).is_same)
    return Catalog(
        files=files,
        layouts=[kind.layout for kind in kinds],
        layout_ids=kind_ids,
        numbers=np.concatenate(numbers, dtype=np.int64),
        number_starts=np.cumsum([0, *map(len, numbers)], dtype=np.int64),
    )
