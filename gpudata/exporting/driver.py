"""The steps of an export, in order. They run in the calling process, and only tasks read and write samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpudata.datasets.columns import common_shape
from gpudata.datasets.dataset import Dataset, SelectedDataset
from gpudata.datasets.files import Files, PathLike, opened_sources
from gpudata.datasets.fingerprints import reads_files
from gpudata.datasets.sources import sources_in
from gpudata.exporting.claim import GO_ON, Claim, Replacement, Site
from gpudata.exporting.feed import ExportFeed
from gpudata.exporting.job import MOST_LOSSES, ExportJob, described
from gpudata.exporting.planning import plan
from gpudata.exporting.schema import settled
from gpudata.exporting.summary import Summary
from gpudata.exporting.verifying import verify_part
from gpudata.exporting.workers import Action, Runner, checksums_of, on_part, trial_of
from gpudata.fields import Shape
from indexers.base.errors import DataError, despite_damage, warn
from indexers.base.tasks import Task
from indexers.contract import Options
from indexers.index.exports.manifest import MANIFEST, PARTS, Manifest, Part, read_parts
from indexers.index.idx import foreign_idx, write_idx
from indexers.index.indexing import Indexed
from indexers.index.opening import open_table
from indexers.storage.folder import WORK, Folder
from indexers.storage.listing import MARKER

T = TypeVar("T")

_MOST_WARNINGS = 10
_MOST_CHECKING_TASKS = 1024


class Exporter:
    """One export, planned and ready to be run or estimated."""

    def __init__(self, feed: ExportFeed, target: Folder, notes: Mapping[str, Any], runner: Runner) -> None:
        sources = opened_sources(feed.dataset)
        _refuse_own_input(target, sources, feed.settings.to)
        self._feed, self._runner, self._shared_feed = feed, runner, runner.share(feed)
        self._plan = plan(feed, runner.call(partial(trial_of, self._shared_feed)), notes)
        target = replace(target.as_private_as(_forerunners(target, sources)), advice=GO_ON)
        self._site = Site(Claim(target, self._plan.fingerprint), self._checksums)
        errors = (error for source in sources for error in (*source.damage, *source.passed_over))
        self._left_out = list(map(described, errors))
        # Nothing but the samples can show that the data which the user's own code reads is still the same.
        self._is_opaque = bool(sources_in(feed.dataset)) or reads_files(*feed.ops)

    def check(self, overwrite: bool) -> None:
        """Raise a ValueError if the folder would be refused whatever the samples are. A stream's are not known yet."""
        self._site.check(overwrite or bool(self._site.held() & {MARKER, MANIFEST}))

    def estimate(self, overwrite: bool) -> Summary:
        self._site.check(overwrite)
        return self._planned()

    def run(self, overwrite: bool, verify: bool, idx: Folder | None, index_dir: PathLike | None) -> Summary:
        site, root, settings = self._site, self._site.target.root, self._feed.settings
        index = partial(open_table, options=Options(), index_dir=index_dir, executor=self._runner.executor)
        with site.claimed(overwrite):
            if settings.is_described and settings.on_error == "skip":
                self._even_out()
            replacement = Replacement(site, self._plan.fingerprint)
            if self._must_replace(overwrite):
                replacement.prepare(self._job(site).shards(), trusted=not self._is_opaque)
                written = self._complete(replacement.staged, verify, index)
                replacement.swap()
                replacement.discard()
            else:
                written = self._complete(site, verify, index)
                if replacement.is_left_over():
                    replacement.discard()
            manifest = Manifest.read(root)
            self._warn()
            if settings.compress != "gzip":  # to index those is to expand them
                indexed = index(root)
                if idx is not None:
                    _add_idx(indexed, replace(idx, advice=GO_ON), overwrite)
        return replace(
            self._planned(),
            samples=manifest.samples,
            files=manifest.files,
            bytes=manifest.bytes,
            lossy=tuple(manifest.lossy),
            skipped=manifest.skipped,
            resumed=self._plan.total - written,
            verified=verify,
            left_out=tuple(manifest.left_out),
            further=tuple(manifest.further),
        )

    def _planned(self) -> Summary:
        settings, fields, lossy = self._feed.settings, tuple(self._plan.trial.schema), tuple(self._plan.lossy)
        out, total, left_out = self._site.target.root, self._plan.total, tuple(self._left_out)
        summary = Summary(out, settings.to, settings.layout, fields, total, None, self._plan.nbytes, lossy)
        return replace(summary, skipped=len(left_out), left_out=left_out)

    def _even_out(self) -> None:
        """Find the samples that cannot be read, and move the bounds of the parts so that all are equally full."""
        total, size = self._plan.total, self._plan.part_size
        found = self._run("checking", self._site, dict.fromkeys(range(self._plan.parts), ExportJob.survey))
        sound = np.delete(np.arange(total), [position for some in found for position in some])
        self._plan = replace(self._plan, bounds=(0, *sound[size::size].tolist(), total))

    def _must_replace(self, overwrite: bool) -> bool:
        """Whether the export has to be written aside and then swapped in. A swap that was stopped is finished first."""
        site = self._site
        is_resumed = site.claim.signed(site.target.read(MARKER))
        if (stopped := Replacement.under_way(site)) is not None:
            if not stopped.is_whole():
                return True
            stopped.swap()
        return overwrite and not is_resumed and bool(site.held())

    def _complete(self, site: Site, verify: bool, index: Callable[[str], Indexed]) -> int:
        """Make a folder hold the whole export, and return how many of its samples no earlier run had written."""
        if (lookalike := site.lookalike()) is not None:
            site.adopt(lookalike, self._compared(lookalike), self._describe)
        is_unfinished = site.begin()
        if self._is_opaque and not is_unfinished and lookalike is None:
            self._compared(site)
        written = self._write(site) if is_unfinished else self._restore(site)
        if verify:
            self._verify(site, SelectedDataset(Files(index(site.target.root)), None))
        return sum(len(self._plan.span(number)) for number in written)

    def _compared(self, site: Site) -> dict[int, Part]:
        """The parts that a folder holds, after making each again. It is a ValueError if the source now gives others."""
        parts = site.written_parts(self._plan.parts)
        actions = {number: partial(ExportJob.compare, listed=part) for number, part in parts.items()}
        self._run("verifying", site, actions)
        return parts

    def _job(self, site: Site) -> ExportJob:
        return ExportJob(self._feed, self._plan, site.claim)

    def _run(self, stage: str, site: Site, actions: Mapping[int, Action[T]]) -> list[T]:
        """The results of some actions, each of which is a task on the part with its number."""
        runner, span = self._runner, self._plan.span
        work = partial(on_part, self._shared_feed, runner.share(self._plan), site.claim, runner.helpers(len(actions)))
        return runner.run([Task(partial(work, action, n), len(span(n))) for n, action in actions.items()], stage)

    def _write(self, site: Site) -> set[int]:
        """Write the parts that are missing, and give the numbers of those that are new."""
        earlier = site.done_parts(self._plan.parts)
        missing = [number for number in range(self._plan.parts) if self._is_opaque or number not in earlier]
        lines = self._run("writing", site, dict.fromkeys(missing, ExportJob.write))
        if all(lines):  # or the same export, running beside this one, has finished it
            receipts = earlier | dict(zip(missing, filter(None, lines), strict=True))
            if self._feed.settings.is_described:
                parts = [Part.from_line(receipts[number]) for number in range(len(receipts))]
                receipts[len(parts)] = self._job(site).describe(parts)
            site.finish(receipts, self._describe)
        return {number for number, line in zip(missing, lines, strict=True) if line != earlier.get(number)}

    def _restore(self, site: Site) -> set[int]:
        """Write again the files that a finished export has lost, and give the numbers of their parts."""
        lost, changed = site.faults()
        if changed:
            more = f", like {len(changed) - 1:,} more" if changed[1:] else ""
            raise DataError(
                f"it has changed since it was written{more}: its size or checksum differs",
                path=site.target.path(changed[0]),
                advice="Move it away or delete it, and the same export writes it again.",
            )
        if not lost:
            return set()
        parts = {n: part for n, part in enumerate(site.parts()) if any(file.path in lost for file in part.files)}
        site.target.sweep()
        try:
            self._run("writing", site, {n: partial(ExportJob.restore, listed=part) for n, part in parts.items()})
        finally:
            site.target.remove_folder(WORK)
        site.confirm(file for part in parts.values() for file in part.files)
        return set(parts)

    def _verify(self, site: Site, exported: Dataset) -> None:
        shared, actions, first = self._runner.share(exported), {}, 0
        for number, part in enumerate(site.parts()):
            actions[number] = partial(verify_part, exported=shared, listed=part, first=first)
            first += part.samples
        self._run("verifying", site, actions)

    def _checksums(self, target: Folder, names: Sequence[str]) -> list[int]:
        step = len(names) // _MOST_CHECKING_TASKS + 1
        tasks = [Task(partial(checksums_of, target, names[at : at + step])) for at in range(0, len(names), step)]
        return [crc for some in self._runner.run(tasks) for crc in some]

    def _describe(self, parts: Iterable[Part], crc: int) -> Manifest:
        """The manifest of these parts. `crc` is the checksum of their list."""
        settings = self._feed.settings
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
            fields=settled(self._plan.trial.schema, shapes, as_planned=not (self._feed.ops or settings.max_side)),
            parts={"count": self._plan.parts + settings.is_described, "crc32c": crc},
            lossy=list(lossy)[:MOST_LOSSES],
            recipe=self._plan.recipe,
            fingerprint=self._plan.fingerprint,
            left_out=left_out,
            further=sorted(further),
        )

    def _warn(self) -> None:
        texts = dict.fromkeys(text for part in self._site.parts() for text in part.warnings)
        for text in list(texts)[:_MOST_WARNINGS]:
            warn(text)


def _refuse_own_input(target: Folder, sources: list[Indexed], to: str) -> None:
    """Raise a ValueError if the export's folder holds its input, or would be found as part of its own source."""
    for source in sources:
        if place := target.first_inside(source.table.files.holders.paths):
            raise ValueError(f"{target} holds the input, such as {place}: export to another folder")
        for origin in source.origins:
            if target.lies_in(origin, named_alike=source.format.name == to):
                raise ValueError(f"{target} lies in the input, {origin}: export to a folder outside it")


def _forerunners(target: Folder, sources: list[Indexed]) -> Iterator[str]:
    """The paths whose permissions limit those of the export: its sources, and the export that it replaces."""
    for source in sources:
        yield from source.origins
        yield from (path for files in source.table.file_sets() for path in files.paths)
    yield target.path(MANIFEST)
    with despite_damage():  # there is no export, or one whose damage is told later
        yield from (target.path(file.path) for part in read_parts(target.path(PARTS)) for file in part.files)


def _add_idx(source: Indexed, folder: Folder, overwrite: bool) -> None:
    """Write an export's `.idx` files. Exports whose shards have one name must not replace each other's."""
    if not overwrite and (path := foreign_idx(source, folder)):
        raise ValueError(
            f"{path} is the index of other records. The export is done: run it again with another --idx folder "
            "(idx=), or with --overwrite to replace that file"
        )
    with folder.writing(folder.root):
        write_idx(source, folder)
