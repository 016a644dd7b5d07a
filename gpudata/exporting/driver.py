"""The steps of an export, in order. Samples never pass through here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gpudata.datasets.base import Dataset
from gpudata.datasets.files import Files, PathLike
from gpudata.datasets.opened import opened_sources
from gpudata.datasets.samples import common_shape
from gpudata.datasets.selection import Selection
from gpudata.datasets.sources import sources_in
from gpudata.exporting.api import Summary
from gpudata.exporting.bucket import Bucket
from gpudata.exporting.feed import Feed
from gpudata.exporting.folder import Folder
from gpudata.exporting.idx import add_idx
from gpudata.exporting.job import MOST_LOSSES, Watch, described
from gpudata.exporting.overlap import refuse_own_input
from gpudata.exporting.permissions import mode_for
from gpudata.exporting.planning import plan
from gpudata.exporting.replacement import Replacement
from gpudata.exporting.running import Runner
from gpudata.exporting.schema import settled
from gpudata.exporting.staging import Claim
from gpudata.exporting.target import WORK, Directory, Target
from gpudata.exporting.tasks import Tasks, checksums_of, trial_of
from gpudata.fields import Shape
from indexers.errors import DataError, warn
from indexers.exports.manifest import MARKER, Manifest, Part
from indexers.indexing.opening import Indexed, open_table
from indexers.remote import is_url
from indexers.remote.urls import path_text
from indexers.table import Options

T = TypeVar("T")

_MOST_WARNINGS = 10
_MOST_CHECKING_TASKS = 1024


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
        # Nothing but its samples can show that the data behind a user's own source is still the same.
        self._is_opaque = bool(sources_in(feed.dataset))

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
                    add_idx(indexed.table, idx, overwrite)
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
        is_unfinished = folder.begin()
        written = self._write(folder) if is_unfinished else self._restore(folder)
        if verify or (self._is_opaque and not is_unfinished):
            self._verify(folder, Selection(Files(index(folder.target.root)), None))
        return sum(len(self._job.span(number)) for number in written)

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
