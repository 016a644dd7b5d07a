"""The steps of an export, in order. Samples never pass through here."""

import glob
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from gpudata.datasets.columns import common_shape
from gpudata.datasets.dataset import Dataset, SelectedDataset
from gpudata.datasets.files import Files, PathLike, opened_sources
from gpudata.datasets.fingerprints import reads_files
from gpudata.datasets.sources import sources_in
from gpudata.exporting.api import Summary
from gpudata.exporting.bucket import Bucket
from gpudata.exporting.feed import Feed
from gpudata.exporting.folder import Claim, Folder, Replacement
from gpudata.exporting.job import MOST_LOSSES, Watch, described
from gpudata.exporting.planning import plan
from gpudata.exporting.schema import settled
from gpudata.exporting.target import WORK, Directory, Target, checksum_of, lies_inside, writing
from gpudata.exporting.workers import Runner, Tasks, checksums_of, trial_of
from gpudata.fields import Shape
from indexers.base.errors import DataError, warn
from indexers.contract import Options
from indexers.index.exports.manifest import MANIFEST, PARTS, Manifest, Part, read_parts
from indexers.index.idx import write_idx
from indexers.index.indexing import Indexed
from indexers.index.opening import open_table
from indexers.storage.listing import MARKER
from indexers.storage.urls import is_url, path_text

T = TypeVar("T")

_MOST_WARNINGS = 10
_MOST_CHECKING_TASKS = 1024

# An export must neither lie around the files that it reads, nor where their source would find it.


def refuse_own_input(target: Target, sources: list[Indexed], to: str) -> None:
    if target.is_local:
        _refuse_folder(Path(target.root), sources, to)
    else:
        _refuse_url(target.root, sources, to)


def _refuse_folder(out: Path, sources: list[Indexed], to: str) -> None:
    real = Path(os.path.realpath(out))
    around = {str(folder) for folder in (real, out) for folder in (folder, *folder.parents)}
    for source in sources:
        paths = list(itertools.filterfalse(is_url, source.table.files.paths)) if real.exists() else []
        for folder in set(map(os.path.dirname, paths)):
            if lies_inside(Path(folder), real):
                raise ValueError(f"{out} holds the input, in {folder}: export to another folder")
        for path in paths:
            if os.path.islink(path) and lies_inside(Path(path), real):
                raise ValueError(f"{out} holds the input that {path} links to: export to another folder")
        for text in (text for text in source.origins if not (is_url(text) or os.path.isfile(text))):
            found = os.path.realpath(text.partition("**")[0]) in around
            if source.format.name == to and glob.has_magic(os.path.dirname(text)):  # as in data/*/*.fits
                found |= out.match(os.path.dirname(text))
            if found or any(Path(folder).match(text) for folder in around):
                raise ValueError(f"{out} lies in the input, {text}: export to a folder outside it")


def _refuse_url(out: str, sources: list[Indexed], to: str) -> None:
    steps = out.split("/")
    for source in sources:
        for path in source.table.files.paths:
            if path.startswith(f"{out}/"):
                raise ValueError(f"{out} holds the input, such as {path}: export to another folder")
        for text in source.origins:
            pattern = text.partition("**")[0].rstrip("/").split("/")
            reaches = len(pattern) <= len(steps) + (source.format.name == to)  # as data/*/*.fits does
            if reaches and all(
                step == wanted or fnmatchcase(step, wanted) for step, wanted in zip(steps, pattern, strict=False)
            ):
                raise ValueError(f"{out} lies in the input, {text}: export to a folder outside it")


# Who may use an export's files: nobody who may not read its source, or the export that it replaces.


def mode_for(target: Target, sources: list[Indexed]) -> int:
    """The permissions to create files with, before the umask. A store has its own rules."""
    if not target.is_local:
        return target.mode
    mode, group = target.mode, _group_in(target.root)
    read = (path for source in sources for files in source.table.file_sets() for path in files.paths)
    folders = (origin for source in sources for origin in source.origins)
    for path in filterfalse(is_url, chain(folders, read, _earlier_files(target))):
        with suppress(OSError):  # a glob, or a file whose loss is told when it is read
            found = os.stat(path)
            if not found.st_mode & stat.S_IROTH:
                is_for_group = found.st_mode & stat.S_IRGRP and found.st_gid == group
                mode &= ~stat.S_IRWXO if is_for_group else stat.S_IRWXU
    return mode


def _earlier_files(target: Target) -> Iterator[str]:
    yield target.path(MANIFEST)
    with suppress(DataError):  # there is no export, or one whose damage is told later
        yield from (target.path(file.path) for part in read_parts(target.path(PARTS)) for file in part.files)


def _group_in(folder: str) -> int:
    """The group that a new file gets in a folder, which may not exist yet."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    found = os.stat(folder)
    return found.st_gid if found.st_mode & stat.S_ISGID else os.getegid()


# The `.idx` files of an export. Exports whose shards have one name must not replace each other's.


def add_idx(source: Indexed, target: Target, overwrite: bool) -> None:
    if not overwrite and (taken := target.taken(f"{os.path.basename(path)}.idx" for path in source.table.files.paths)):
        with TemporaryDirectory(prefix="gpudata-idx-") as scratch:
            write_idx(source, scratch)
            for name in (name for name in taken if target.checksum(name) != checksum_of(f"{scratch}/{name}")):
                raise ValueError(
                    f"{target.path(name)} is the index of other records. The export is done: run it again with "
                    "another --idx folder (idx=), or with --overwrite to replace that file"
                )
    with writing(target.root):
        write_idx(source, target.root)


# The steps of an export, in order. Samples never pass through here.


def target_at(place: PathLike) -> Target:
    if is_url(text := path_text(place)):
        return Bucket.at(text)
    if not text or text.startswith(("s3:/", "gs:/")):  # which is what the text of a Path makes of a URL
        raise ValueError(f"give the path of a folder, or a URL as a string, not {text.partition('/')[0]!r}")
    return Directory(str(Path(text).expanduser().absolute()))


class Driver:
    def __init__(self, feed: Feed, target: Target, notes: Mapping[str, Any], runner: Runner) -> None:
        refuse_own_input(target, opened_sources(feed.dataset), feed.settings.to)
        self._feed, self._runner, self._shared_feed = feed, runner, runner.share(feed)
        self._plan = plan(feed, runner.call(partial(trial_of, self._shared_feed)), notes)
        target = replace(target, mode=mode_for(target, opened_sources(feed.dataset)))
        self._folder = Folder(Claim(target, self._plan.fingerprint), self._checksums)
        self._job = self._plan.job(feed, self._folder.claim)
        self._left_out = [described(error) for source in opened_sources(feed.dataset) for error in source.damage]
        # Nothing but the samples can show that the data which the user's own code reads is still the same.
        self._is_opaque = bool(sources_in(feed.dataset)) or reads_files(*feed.ops)

    def estimate(self, overwrite: bool) -> Summary:
        self._folder.check(overwrite)
        return self._planned()

    def run(self, overwrite: bool, verify: bool, idx: Target | None, index_dir: PathLike | None) -> Summary:
        folder, root = self._folder, self._folder.target.root
        index = partial(open_table, options=Options(), index_dir=index_dir, executor=self._runner.executor)
        with folder.claimed(overwrite):
            replacement = Replacement(folder, self._plan.fingerprint)
            if self._must_replace(overwrite):
                replacement.prepare(self._job.shards(), trusted=not self._is_opaque)
                written = self._complete(replacement.staged, verify, index)
                replacement.swap()
                replacement.discard()
            else:
                written = self._complete(folder, verify, index)
                if replacement.is_left_over():
                    replacement.discard()
            manifest = Manifest.read(root)
            self._warn()
            if self._feed.settings.compress != "gzip":  # to index those is to expand them
                indexed = index(root)
                if idx is not None:
                    add_idx(indexed, idx, overwrite)
        counts = {name: getattr(manifest, name) for name in ("samples", "files", "bytes", "skipped")}
        counts |= {name: tuple(getattr(manifest, name)) for name in ("lossy", "left_out", "further")}
        return replace(self._planned(), **counts, resumed=self._job.total - written, verified=verify)

    def _planned(self) -> Summary:
        settings, fields, lossy = self._feed.settings, tuple(self._plan.trial.schema), tuple(self._plan.lossy)
        out, total, left_out = self._folder.target.root, self._job.total, tuple(self._left_out)
        summary = Summary(out, settings.to, settings.layout, fields, total, None, self._plan.nbytes, lossy)
        return replace(summary, skipped=len(left_out), left_out=left_out)

    def _must_replace(self, overwrite: bool) -> bool:
        """Whether the export has to be written beside what the folder holds. A stopped swap is ended first."""
        folder = self._folder
        is_resumed = folder.claim.signed(folder.target.read(MARKER))
        if (stopped := Replacement.under_way(folder)) is not None:
            if not stopped.is_whole():
                return True
            stopped.swap()
        return overwrite and not is_resumed and bool(folder.held())

    def _complete(self, folder: Folder, verify: bool, index: Callable[[str], Indexed]) -> int:
        """Make a folder hold the whole export, and count the samples that no earlier run had written."""
        if (lookalike := folder.lookalike()) is not None:
            folder.adopt(lookalike, self._compared(lookalike), self._describe)
        is_unfinished = folder.begin()
        if self._is_opaque and not is_unfinished and lookalike is None:
            self._compared(folder)
        written = self._write(folder) if is_unfinished else self._restore(folder)
        if verify:
            self._verify(folder, SelectedDataset(Files(index(folder.target.root)), None))
        return sum(len(self._job.span(number)) for number in written)

    def _compared(self, folder: Folder) -> dict[int, Part]:
        """The parts that a folder holds. It is a ValueError if the source now gives others."""
        parts = folder.written_parts(self._job.parts)
        compare = self._tasks(folder, len(parts)).compare
        self._run("verifying", {number: partial(compare, number, part) for number, part in parts.items()})
        return parts

    def _tasks(self, folder: Folder, count: int) -> Tasks:
        return Tasks(self._shared_feed, self._runner.share(self._plan), folder.claim, self._runner.helpers(count))

    def _run(self, stage: str, tasks: Mapping[int, Callable[[Watch], T]]) -> list[T]:
        """The results of tasks, each of which works through the part with its number."""
        counts = [len(self._job.span(number)) for number in tasks]
        return self._runner.run(stage, zip(tasks.values(), counts, strict=True), sum(counts))

    def _write(self, folder: Folder) -> set[int]:
        """Write the parts that are missing, and give the numbers of those that are new."""
        earlier = folder.done_parts(self._job.parts)
        missing = [number for number in range(self._job.parts) if self._is_opaque or number not in earlier]
        write = self._tasks(folder, len(missing)).write
        lines = self._run("writing", {number: partial(write, number) for number in missing})
        if all(lines):  # or the same export, running beside this one, has finished it
            folder.finish(earlier | dict(zip(missing, filter(None, lines), strict=True)), self._describe)
        return {number for number, line in zip(missing, lines, strict=True) if line != earlier.get(number)}

    def _restore(self, folder: Folder) -> set[int]:
        """Write again the files that a finished export has lost, and give the numbers of their parts."""
        lost, changed = folder.faults()
        if changed:
            more = f", like {len(changed) - 1:,} more" if changed[1:] else ""
            raise DataError(
                f"it has changed since it was written{more}: its size or checksum differs",
                path=folder.target.path(changed[0]),
                advice="Move it away or delete it, and the same export writes it again.",
            )
        if not lost:
            return set()
        parts = {n: part for n, part in enumerate(folder.parts()) if any(file.path in lost for file in part.files)}
        restore = self._tasks(folder, len(parts)).restore
        folder.target.sweep()
        try:
            self._run("writing", {number: partial(restore, number, part) for number, part in parts.items()})
        finally:
            folder.target.remove_folder(WORK)
        folder.confirm(file for part in parts.values() for file in part.files)
        return set(parts)

    def _verify(self, folder: Folder, exported: Dataset) -> None:
        verify, tasks, first = partial(self._tasks(folder, self._job.parts).verify, self._runner.share(exported)), {}, 0
        for number, part in enumerate(folder.parts()):
            tasks[number] = partial(verify, number, part, first)
            first += part.samples
        self._run("verifying", tasks)

    def _checksums(self, target: Target, names: Sequence[str]) -> list[int]:
        step = len(names) // _MOST_CHECKING_TASKS + 1
        tasks = ((partial(checksums_of, target, names[at : at + step]), 0) for at in range(0, len(names), step))
        return [crc for some in self._runner.run(None, tasks, 0) for crc in some]

    def _describe(self, parts: Iterable[Part], crc: int) -> Manifest:
        job, settings = self._job, self._feed.settings
        samples = files = nbytes = 0
        shapes: dict[str, Shape | None] = {}
        lossy, left_out, further = dict.fromkeys(self._plan.lossy), list(self._left_out), set[str]()
        for part in parts:
            lossy |= dict.fromkeys(part.lossy)
            left_out += part.left_out
            further.update(part.further)
            samples, files = samples + part.samples, files + len(part.files)
            nbytes += sum(file.nbytes for file in part.files)
            shapes |= {name: common_shape([shape, shapes.get(name, shape)]) for name, shape in part.shapes.items()}
        return Manifest(
            format=settings.to,
            layout=settings.layout,
            samples=samples,
            skipped=len(left_out),
            files=files,
            bytes=nbytes,
            fields=settled(job.encoder.schema, shapes, as_planned=not (self._feed.ops or settings.max_side)),
            parts={"count": job.parts, "crc32c": crc},
            lossy=list(lossy)[:MOST_LOSSES],
            recipe=self._plan.recipe,
            fingerprint=self._plan.fingerprint,
            left_out=left_out,
            further=sorted(further),
        )

    def _warn(self) -> None:
        told: set[str] = set()
        for part in self._folder.parts():
            for text in part.warnings:
                if text not in told and len(told) < _MOST_WARNINGS:
                    told.add(text)
                    warn(text)
