"""From a source to a Table: find the files, scan those that the stored indexes do not know, and store the result."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from indexers import formats
from indexers.discovery import Source, discover, is_side_file, parts_of
from indexers.errors import DataError, DataWarning, printable
from indexers.expansion import Copies
from indexers.files import FileSet
from indexers.scanning import Findings, Progress, Scanner, stamp_of
from indexers.seek.finding import find_seek_points
from indexers.seek.points import SeekPoints
from indexers.store import Stamp, Store, cache_folder, distinct
from indexers.table import Catalog, Options, Table
from indexers.tfrecord.tfds import files_of_split


@dataclass(frozen=True)
class Indexed:
    """An opened source.

    nbytes: of its files, as they lie on disk.
    index_dir: the cache folder, or None if the index could not be saved.
    scanned: how many files had to be scanned for it.
    damage: all that `Options.skip_bad` left out.
    origins: the files, folders and globs that it was opened by, as absolute paths.
    declared: for an export, the arguments of each feature's `gd.Field`.
    """

    table: Table
    format: str
    nbytes: int
    index_dir: Path | None
    scanned: int
    damage: tuple[DataError, ...]
    seek_points: SeekPoints
    origins: tuple[str, ...] = ()
    declared: dict[str, dict[str, Any]] = field(default_factory=dict)


def open_table(
    source: Source,
    options: Options,
    *,
    index_dir: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Indexed:
    """Index what needs it. The calling thread gets `progress(done_bytes, total_bytes)` if there is anything to scan."""
    from indexers.exports.opening import open_export

    parts = parts_of(source)
    origins = tuple(os.path.abspath(part if os.path.lexists(part) else os.path.expanduser(part)) for part in parts)
    index = partial(_index, cache=cache_folder(index_dir), progress=progress or (lambda _done, _total: None))
    export = open_export(origins, options, index)
    return replace(export or index(list(files_of_split(discover(parts), options.split)), options), origins=origins)


def _index(paths: list[str], options: Options, cache: Path, progress: Progress) -> Indexed:
    try:
        return _open(paths, options, cache, progress)
    except _Misfit:
        Store(cache).forget(_by_folder(paths))
        return _open(paths, options, cache, progress)


class _Misfit(DataError):
    """A stored index passed its checksum, yet its format can make no sense of it."""


def _open(paths: list[str], options: Options, cache: Path, progress: Progress) -> Indexed:
    store, copies, findings = Store(cache), Copies(cache), Findings()
    unknown = _recall(paths, store, copies, findings)
    if findings.damage and not options.skip_bad:  # a file that is not there is told before any long scan
        raise next(iter(findings.damage.values()))[0]
    failure = None
    if unknown:
        with store.turn(os.path.dirname(paths[0])):
            unknown = _recall(unknown, store, copies, findings)  # another rank may have done the work meanwhile
            try:
                if unknown:
                    Scanner(findings, copies, options.skip_bad).scan_all(unknown, progress)
            finally:  # so that an error or Ctrl-C loses no finished file
                failure = _save(unknown, findings, store)
    if failure:
        _warn(
            f"cannot save the index in {cache} ({failure.strerror}), so it is made again on every run. "
            "Set GPUDATA_INDEX_DIR to a folder that can be written."
        )
    name = _format_of(paths, findings)
    damage = _judge_damage(paths, findings, name, options)
    paths = [path for path in paths if path in findings.entries]
    nbytes = sum(findings.entries[path].stamp.size for path in paths)
    scanned = sum(path in findings.entries for path in unknown)
    recalled, catalog = scanned < len(findings.entries), _catalog(paths, findings)
    del findings  # it holds a second copy of the numbers
    try:
        table = formats.load(name).table(catalog, options)
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        if not recalled:
            raise
        raise _Misfit("the stored index is damaged", path=str(cache), advice="Delete this folder.") from error
    points = SeekPoints(table, cache)
    if options.seek_points and not failure:
        find_seek_points(points, skip_bad=options.skip_bad, progress=progress)
    return Indexed(table, name, nbytes, None if failure else cache, scanned, (*damage, *table.damage), points)


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for path in paths:
        folders[path.rpartition(os.sep)[0] or os.sep].append(path)
    return folders


def _name(path: str) -> str:
    return path.rpartition(os.sep)[2]  # several times as fast as os.path, for a million files


def _recall(paths: Iterable[str], store: Store, copies: Copies, findings: Findings) -> dict[str, Stamp]:
    """Add what the store knows of these files to the findings, and give the stamps of the rest."""
    unknown = {}
    for folder, inside in _by_folder(paths).items():
        stored = store.load(folder)
        for path in inside:
            try:
                stamp = stamp_of(path)
            except DataError as error:
                findings.damage[path] = (error,)
                continue
            entry = stored.get(_name(path))
            if entry is None or entry.stamp != stamp:
                unknown[path] = stamp
            elif not entry.kind.compressed:
                findings.entries[path] = entry
            elif copy := copies.find(path, stamp):
                findings.entries[path], findings.copies[path] = entry, copy
            else:
                unknown[path] = stamp
    return unknown


def _save(paths: Iterable[str], findings: Findings, store: Store) -> OSError | None:
    """Damaged files are not stored, so that every run sees their damage."""
    sound = (path for path in paths if path in findings.entries and path not in findings.damage)
    try:
        for folder, inside in _by_folder(sound).items():
            store.add(folder, {_name(path): findings.entries[path] for path in inside})
    except OSError as error:
        return error
    return None


def _format_of(paths: list[str], findings: Findings) -> str:
    counts = Counter(entry.kind.format for entry in findings.entries.values())
    if not counts:
        first, *others = (findings.damage[path][0] for path in list(filter(formats.is_named_like_data, paths)) or paths)
        first.others = tuple(others)
        raise first
    if len(counts) > 1:
        examples = {findings.entries[path].kind.format: path for path in reversed(paths) if path in findings.entries}
        found = ", ".join(f"{count:,} {name} (such as {examples[name]})" for name, count in counts.most_common())
        advice = "Choose one with a glob, or open them apart and join them."
        raise DataError(f"the source mixes formats: {found}", advice=advice)
    return next(iter(counts))


def _judge_damage(paths: list[str], findings: Findings, name: str, options: Options) -> list[DataError]:
    """A file of no known format is damage if it is named like the data, and is passed over otherwise."""
    if not findings.damage:
        return []
    suffixes = {_suffix(path) for path in findings.entries}
    damage: list[DataError] = []
    empty, strangers = [], []
    for path in paths:
        for error in findings.damage.get(path, ()):
            if not isinstance(error, formats.UnknownContent):
                damage.append(error)
            elif is_side_file(_name(path)):
                continue
            elif not (formats.is_named_like_data(path) or _suffix(path) in suffixes):
                strangers.append(path)
            elif error.empty and name == "tfrecord":
                empty.append(path)
            else:
                damage.append(error)
    if damage and not options.skip_bad:
        raise damage[0]
    if empty:
        _warn(f"{_some(empty)}: an empty shard, with no records. If it should have some, write or copy it again.")
    if strangers:
        _warn(f"{_some(strangers)}: passed over, being in no known format. A glob that leaves it out ends this.")
    return damage


def _suffix(path: str) -> str:
    """The suffix without its digits, which differ from shard to shard in "train.0001"."""
    return os.path.splitext(path)[1].lower().rstrip("0123456789")


def _some(paths: list[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1:,} more)" if paths[1:] else "")


def _warn(message: str) -> None:
    warnings.warn(printable(message), DataWarning, stacklevel=3)


def _catalog(paths: list[str], findings: Findings) -> Catalog:
    entries = [findings.entries[path] for path in paths]
    sizes = np.array([entry.stamp.size for entry in entries], np.int64)
    mtimes_ns = np.array([entry.stamp.mtime_ns for entry in entries], np.int64)
    locations = list(paths) if findings.copies else paths
    for number, path in enumerate(paths if findings.copies else ()):
        if copy := findings.copies.get(path):
            locations[number], sizes[number], mtimes_ns[number] = copy.location, copy.size, copy.mtime_ns
    kinds, kind_ids = distinct([entry.kind for entry in entries])
    numbers = [entry.numbers for entry in entries]
    return Catalog(
        files=FileSet(paths, sizes, mtimes_ns, locations),
        layouts=[kind.layout for kind in kinds],
        layout_ids=kind_ids,
        numbers=np.concatenate(numbers, dtype=np.int64),
        number_starts=np.cumsum([0, *map(len, numbers)], dtype=np.int64),
    )
