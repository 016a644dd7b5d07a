"""From a source to one table: of the files that it names, or of those that a finished export lists."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from indexers.base import limits
from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable
from indexers.base.splits import is_called, of_split
from indexers.base.tasks import Progress
from indexers.codecs.pictures.headers import as_decoded_now
from indexers.contract import Options, Table
from indexers.formats.archives.base import into_archive
from indexers.formats.registry import FORMATS, KEYSTONES, chosen_files, is_named_like_archive, is_named_like_data
from indexers.formats.writers import GridWriter, ShardWriter, StackWriter
from indexers.index.cache import index_home
from indexers.index.discovery import Source, missing_shards, parts_of
from indexers.index.exports.manifest import (
    EXPORT_AGAIN,
    MANIFEST,
    PARTS,
    Manifest,
    Part,
    Timeline,
    extents_of,
    read_parts,
    replacement_folder,
    replacement_in,
    understood,
)
from indexers.index.exports.tables import FolderTable, PackedTable, SideHeaders, SideRecords, Sides
from indexers.index.indexing import Indexed, Means, index_files
from indexers.index.seek_points import SeekPoints, find_seek_points
from indexers.storage.listing import MARKER, Unfinished, exports_among, holding, refuse_unfinished
from indexers.storage.paths import absolute, find_files, open_whole, stamps_of
from indexers.storage.urls import below

Index = Callable[[list[str], Options], Indexed]


def open_table(
    source: Source,
    options: Options,
    *,
    index_dir: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    disk_cache: int | str | None = None,
    executor: Executor | None = None,
) -> Indexed:
    """Index a source, and give its table. A folder that is a finished export is opened by its manifest.

    `progress(done_bytes, total_bytes)` is called in this thread if there is anything to scan.
    """
    parts = parts_of(source)
    if not (executor is None or hasattr(executor, "submit")):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    origins, progress = tuple(map(absolute, parts)), progress or (lambda _done, _total: None)
    means = Means(index_home(index_dir), progress, executor, limits.disk_cache_bytes(disk_cache))
    outer = _outside_archives(parts)
    open_export = partial(_open_export, index=partial(index_files, means=means), executor=executor)
    indexed = open_export(origins if outer is parts else list(map(absolute, outer)), options)
    paths = [] if indexed else chosen_files(find_files(outer, means.listed, list(KEYSTONES)), options)
    split = options.given.get("split")
    # Archives whose own names tell of no split may have folders that do.
    if paths and split is not None and (chosen := of_split(paths, split, not all(map(is_named_like_archive, paths)))):
        paths = list(compress(paths, chosen))
        others = {name: value for name, value in options.given.items() if name != "split"}
        indexed = open_export([_folder_of_split(paths, split)], replace(options, given=others))
    if indexed is None:
        alone = len(paths) == 1 and absolute(paths[0]) == origins[0]  # a shard that is named is wanted by itself
        missing = [] if alone else missing_shards(paths, origins, options.skip_bad)
        indexed = index_files(paths, replace(options, origins=origins), means)
        indexed = replace(indexed, damage=(*missing, *indexed.damage))
    return replace(indexed, origins=origins)


def _outside_archives(parts: list[str]) -> list[str]:
    """The parts of a source, with the paths that lead into an archive replaced by that archive, once."""
    cuts = [into_archive(part, FORMATS.values()) for part in parts]
    return list(dict.fromkeys(outer for outer, _ in cuts)) if any(rest for _, rest in cuts) else parts


def _folder_of_split(paths: list[str], split: str) -> str:
    """The folder around a split's files that is named for it, and may be an export. Without one, the first file."""
    steps = os.path.commonprefix(paths).split(os.sep)[:-1]  # noqa: RUF071, as commonpath mangles URLs
    named = [level for level, step in enumerate(steps) if is_called(step, split)]
    return os.sep.join(steps[: named[-1] + 1]) if named else paths[0]


def _open_export(origins: Sequence[str], options: Options, index: Index, executor: Executor | None) -> Indexed | None:
    """The export that a source names. None if its files are to be opened like any others."""
    try:
        folders = exports_among(origins, MANIFEST, is_named_like_data)
        refuse_unfinished(folders)
    except Unfinished:
        if len(origins) > 1 or not (folders := _replacements_in(origins[0])):
            raise
    for folder in folders:
        manifest = Manifest.read(folder)
        implied = {"rows"} if manifest.layout in ("stacks", "grids") else set()
        if len(origins) == 1 and options.given.keys() <= implied:
            return _opened(folder, manifest, options, index, executor)
        if manifest.layout == "stacks" or any(stored.folder for stored in manifest.fields.values()):
            without = f" and without {' or '.join(options.given)}" if options.given else ""
            raise ValueError(
                f"{folder} is an export whose files are not its samples. Open it alone{without}; "
                "gd.concat puts datasets together"
            )
    return None


def _replacements_in(folder: str) -> list[str]:
    """The folder in which a new export lies whole while it replaces an old one, in a list that may be empty."""
    with suppress(OSError), open_whole(f"{folder.rstrip('/')}/{MARKER}") as marker:
        if fingerprint := replacement_in(marker.read()):
            return holding([f"{folder.rstrip('/')}/{replacement_folder(fingerprint)}"], MANIFEST)
    return []


def _opened(folder: str, manifest: Manifest, options: Options, index: Index, executor: Executor | None) -> Indexed:
    with understood(os.path.join(folder, MANIFEST)):
        parts = [part for part in read_parts(os.path.join(folder, PARTS), manifest.parts["crc32c"]) if part.samples]
        opener = _Opener(folder, manifest, parts, options, index)
    table = {"shards": opener.records, "grids": opener.grids}.get(manifest.layout, opener.folders)()
    first, *others = sources = list(opener.sources.values())
    if first.format.has_seek_subjects:
        points, more_points = first.seek_points, tuple(source.seek_points for source in others)
    else:
        cache, disk_cache = first.seek_points.cache, first.seek_points.disk_cache
        points, more_points = SeekPoints(table, cache, disk_cache, learns=options.seek_points is None), ()
        if options.seek_points and first.index_dir:
            find_seek_points(points, skip_bad=options.skip_bad, executor=executor)
    declared = {name: stored.declared for name, stored in manifest.fields.items()}
    if not manifest.shows_stored_types:
        declared = {name: as_decoded_now(table, name, field) for name, field in declared.items()}
    return replace(
        first,
        table=table,
        seek_points=points,
        more_seek_points=more_points,
        files=manifest.files,
        nbytes=manifest.bytes,
        scanned=sum(source.scanned for source in sources),
        damage=tuple(opener.damage),
        timeline=opener.timeline(),
        declared=declared,
    )


class _Opener:
    """The opener of an export's files, with a method for each layout that gives its table.

    A *unit* is the samples that share their files: a part, or a single sample in the layout "files". With `skip_bad`, a
    unit that is damaged in one field is left out of all.
    """

    def __init__(self, folder: str, manifest: Manifest, parts: list[Part], options: Options, index: Index) -> None:
        self._folder, self._manifest, self._parts, self._index = folder, manifest, parts, index
        self._format = FORMATS[manifest.format]
        self._writer = self._format.writer(manifest.layout)
        # A table's own seek points belong to each field, and those of pictures to the whole.
        self._options = replace(options, seek_points=options.seek_points and self._format.has_seek_subjects)
        self._first_samples = np.cumsum([0, *(part.samples for part in parts)])
        single = manifest.layout == "files"
        self._counts = np.ones(self._first_samples[-1], np.int64) if single else np.diff(self._first_samples)
        self._positions: Array | None = None  # of the samples that are left, if some are not
        self._is_placed = True  # whether it is known which of the written samples are left
        self.sources: dict[str | None, Indexed] = {}
        self.damage: list[DataError] = []

    def records(self) -> Table:
        assert isinstance(self._writer, ShardWriter)
        paths = self._paths("data", None)
        self._options = replace(self._options, wanted=self._writer.stored_names(self._manifest.fields))
        table = self._open(None, paths, rows=False)
        whole = self._is_placed = bool(self._whole_units(table, paths, self._counts).all())
        return self._writer.read_back(table, self._manifest.fields, self._sides() if whole else None)

    def folders(self) -> Table:
        fields, every = self._manifest.fields, np.arange(len(self._counts))
        paths = {name: self._paths("data", name) for name, stored in fields.items() if stored.encoding != "folder"}
        tables, whole = self._tables(paths, every)
        if not whole.all():
            if not whole.any():
                raise self.damage[0]
            tables, _ = self._tables(paths, every[whole])
            self._positions = np.flatnonzero(whole.repeat(self._counts))
        labels = np.array([label for part in self._parts for label in part.labels], np.int64)
        labels = labels[self._positions] if len(labels) and self._positions is not None else labels
        return FolderTable(fields, tables, labels, self._sides())

    def grids(self) -> Table:
        assert isinstance(self._writer, GridWriter)
        files = [
            {below(self._folder, file.path): file.nbytes for file in part.files if file.role == "data"}
            for part in self._parts
        ]
        stamps, errors = stamps_of([path for sizes in files for path in sizes], {})
        for path, nbytes in (file for sizes in files for file in sizes.items()):
            if path in errors:  # a missing shard must not pass for one of fill values
                errors[path].advice = EXPORT_AGAIN
            elif stamps[path].size != nbytes:
                cause = f"it does not have the {nbytes:,} bytes that were written"
                errors[path] = DataError(cause, path=path, advice=EXPORT_AGAIN)
        self.damage += errors.values()
        whole = np.array([errors.keys().isdisjoint(sizes) for sizes in files])
        if errors and not (self._options.skip_bad and whole.any()):
            raise self.damage[0]
        self._positions = np.flatnonzero(whole.repeat(self._counts)) if errors else None
        self._options, fields = replace(self._options, wanted=()), self._manifest.fields
        store = self._open(None, [below(self._folder, self._writer.keystone)], rows=False)
        with understood(os.path.join(self._folder, PARTS)):
            runs = {name: extents_of(self._parts, name) for name in fields}
            tables = {name: self._writer.read_back(store, fields[name], runs[name], self._positions) for name in fields}
        return FolderTable(fields, tables, np.empty(0, np.int64), self._sides())

    def timeline(self) -> Timeline | None:
        if not (self._is_placed and all(part.runs for part in self._parts)):
            return None
        with understood(os.path.join(self._folder, PARTS)):
            return Timeline(self._parts, self._positions)

    def _tables(self, paths: Mapping[str, list[str]], units: Array) -> tuple[dict[str, Table], Array]:
        """A table of these units for each field, and which of the units are whole in all."""
        tables, whole, stacks = {}, np.ones(len(units), bool), self._manifest.layout == "stacks"
        for name, own in paths.items():
            own = [own[unit] for unit in units.tolist()]
            packed = stacks and any(part.paths("shapes", name) for part in self._parts)
            table = tables[name] = self._open(name, own, rows=stacks and not packed)
            found = self._whole_units(table, own, np.ones_like(units) if packed else self._counts[units])
            if packed and found.all():
                tables[name] = PackedTable(table, table.files.map(partial(self._shapes, name), units.tolist()))
            whole &= found
        return tables, whole

    def _open(self, name: str | None, paths: list[str], rows: bool) -> Table:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*classes=")  # labels come from the manifest, not from folder names
            source = self.sources[name] = self._index(paths, replace(self._options, given={"rows": rows}))
        if source.format is not self._format:
            cause = f"this is a {source.format.name} file, where the export wrote {self._manifest.format}"
            raise DataError(cause, path=paths[0], advice=EXPORT_AGAIN)
        self.damage += source.damage
        return source.table

    def _whole_units(self, table: Table, paths: list[str], counts: Array) -> Array:
        """Whether each unit's file has as many samples as were written. Without `skip_bad`, all must have."""
        files, (holders, _) = table.files.holders, table.files.locate(np.arange(len(table.files)))
        found = np.bincount(holders, np.diff(table.first_samples), len(files)).astype(np.int64)
        if len(found) != len(paths):
            by_path = dict(zip(files.paths, found.tolist(), strict=True))
            found = np.array([by_path.get(path, 0) for path in paths])
        told = {error.path for error in self.damage}
        for unit in np.flatnonzero(found != counts).tolist():
            cause = f"it holds {found[unit]:,} samples, but the export wrote {counts[unit]:,}"
            error = DataError(cause, path=paths[unit], advice=EXPORT_AGAIN)
            if not self._options.skip_bad:
                raise error
            self.damage += [] if error.path in told else [error]
        return np.asarray(found == counts)

    def _paths(self, role: str, name: str | None) -> list[str]:
        paths = [below(self._folder, path) for part in self._parts for path in part.paths(role, name)]
        if role == "data" and (len(paths) != len(self._counts) or not paths):
            cause = f"it lists {len(paths):,} files for {name or 'the records'}, but needs {len(self._counts):,}"
            raise DataError(cause, path=os.path.join(self._folder, PARTS), advice=EXPORT_AGAIN)
        return paths

    def _shapes(self, name: str, unit: int) -> Array:
        part = self._parts[unit]
        if paths := part.paths("shapes", name):
            assert isinstance(self._writer, StackWriter)
            with understood(path := below(self._folder, paths[0])), open_whole(path) as file:
                return self._writer.shapes_in(file.read(), path, part.samples)
        return np.tile(np.array(part.shapes[name], np.int64), (part.samples, 1))

    def _side_records(self) -> SideRecords | None:
        if not (paths := self._paths("further", None)):
            return None
        owners = [self._first_samples[k] + np.array(part.owners, np.int64) for k, part in enumerate(self._parts)]
        try:
            source = self._index(paths, replace(self._options, given={}, seek_points=False, skip_bad=False))
            if len(source.table) != sum(map(len, owners)):
                cause = "the folder does not hold the records that the export wrote"
                raise DataError(cause, path=os.path.dirname(paths[0]), advice=EXPORT_AGAIN)
        except DataError as error:
            if isinstance(error, Unavailable) or not self._options.skip_bad:
                raise
            self.damage.append(error)
            return None
        return SideRecords(source.table, np.concatenate(owners), self._positions)

    def _sides(self) -> Sides:
        paths = self._paths("headers", None)
        headers = SideHeaders(self._manifest.fields, paths, self._first_samples, self._positions) if paths else None
        return Sides(headers, self._side_records())
