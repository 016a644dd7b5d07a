"""The steps of an export, in order. Samples never pass through here."""

import filecmp
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpudata.datasets.files import Files, PathLike
from gpudata.datasets.samples import common_shape
from gpudata.datasets.selection import Selection
from gpudata.exporting.api import Summary
from gpudata.exporting.feed import Feed
from gpudata.exporting.folder import Folder, refuse_own_input
from gpudata.exporting.job import Job, Watch
from gpudata.exporting.planning import plan
from gpudata.exporting.running import run_tasks
from gpudata.exporting.schema import settled
from gpudata.exporting.staging import writing
from gpudata.exporting.verifying import Verifier
from gpudata.fields import Shape
from gpudata.recipes.opened import opened_sources
from indexers.errors import DataWarning, printable
from indexers.exports.manifest import PARTS, Manifest, read_parts
from indexers.indexing import open_table
from indexers.table import Options, Table
from indexers.tfrecord.dali import write_idx

_MOST_WARNINGS = 10


class Driver:
    def __init__(
        self,
        feed: Feed,
        out: Path,
        notes: Mapping[str, Any],
        executor: Executor | None,
        threads: int,
        progress: Callable[[str, int, int], None] | None,
    ) -> None:
        refuse_own_input(out, opened_sources(feed.dataset), feed.settings.to)
        self._feed, self._out, self._executor, self._threads = feed, out, executor, threads
        self._progress = progress or (lambda _stage, _done, _total: None)
        self._plan = plan(feed, out, notes)
        self._folder = Folder(out, self._plan.fingerprint)

    def estimate(self, overwrite: bool) -> Summary:
        self._folder.check(overwrite)
        settings, job = self._feed.settings, self._plan.job
        fields, lossy = tuple(job.encoder.schema), tuple(self._plan.lossy)
        return Summary(str(self._out), settings.to, settings.layout, fields, job.total, None, self._plan.nbytes, lossy)

    def run(self, overwrite: bool, verify: bool, idx: PathLike | None, index_dir: PathLike | None) -> Summary:
        job, planned, every = self._plan.job, self.estimate(overwrite), range(self._plan.job.parts)
        with self._folder.claimed(overwrite) as unfinished:
            missing = [number for number in every if not self._folder.is_done(number)] if unfinished else []
            if unfinished:
                self._run("writing", self._sharing(len(missing)).write, missing)
                self._folder.finish(job.parts, self._describe)
            manifest = Manifest.read(str(self._out))
            self._warn()
            if verify or self._feed.settings.compress != "gzip":  # to index those is to expand them
                indexed = open_table(self._out, Options(), index_dir=index_dir)
                if idx is not None:
                    _add_idx(indexed.table, Path(idx).expanduser(), overwrite)
                if verify:
                    verifier = Verifier.of(self._sharing(job.parts), Selection(Files(indexed), None))
                    self._run("verifying", verifier.check, every)
        resumed = job.total - sum(len(job.span(number)) for number in missing)
        counts = {name: getattr(manifest, name) for name in ("samples", "files", "bytes", "skipped")}
        return replace(planned, **counts, resumed=resumed, verified=verify)

    def _sharing(self, tasks: int) -> Job:
        """The job, with the threads that so few tasks would leave idle."""
        helpers = self._threads // max(tasks, 1) if self._executor is None else 0
        return replace(self._plan.job, helpers=helpers if helpers > 1 else 0)

    def _run(self, stage: str, task: Callable[[int, Watch], None], numbers: Sequence[int]) -> None:
        run_tasks(task, self._plan.job, numbers, self._executor, self._threads, partial(self._progress, stage))

    def _describe(self, crc: int) -> Manifest:
        job, settings = self._plan.job, self._feed.settings
        samples = files = nbytes = 0
        shapes: dict[str, Shape | None] = {}
        for part in read_parts(str(self._out / PARTS)):
            samples, files = samples + part.samples, files + len(part.files)
            nbytes += sum(file.nbytes for file in part.files)
            shapes |= {name: common_shape([shape, shapes.get(name, shape)]) for name, shape in part.shapes.items()}
        return Manifest(
            format=settings.to,
            layout=settings.layout,
            samples=samples,
            skipped=job.total - samples,
            files=files,
            bytes=nbytes,
            fields=settled(job.encoder.schema, shapes, as_planned=not (self._feed.ops or settings.max_side)),
            parts={"count": job.parts, "crc32c": crc},
            lossy=self._plan.lossy,
            recipe=self._plan.recipe,
            fingerprint=self._plan.fingerprint,
        )

    def _warn(self) -> None:
        told: set[str] = set()
        for part in read_parts(str(self._out / PARTS)):
            for text in part.warnings:
                if text not in told and len(told) < _MOST_WARNINGS:
                    told.add(text)
                    warnings.warn(printable(text), DataWarning, stacklevel=4)


def _add_idx(table: Table, folder: Path, overwrite: bool) -> None:
    """Exports whose shards have one name would otherwise replace each other's files."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".gpudata-", dir=folder) as scratch:
        moves = {made: folder / made.name for made in write_idx(table, scratch)}
        for made, target in moves.items():
            if not overwrite and target.exists() and not filecmp.cmp(made, target, shallow=False):
                raise ValueError(
                    f"{target} is the index of other records. The export is done: run it again with another --idx "
                    "folder (idx=), or with --overwrite to replace that file"
                )
        for made, target in moves.items():
            made.replace(target)
