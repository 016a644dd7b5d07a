"""The steps of an export, in order. Samples never pass through here."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpudata.datasets.base import Dataset
from gpudata.datasets.files import Files, PathLike
from gpudata.datasets.opened import opened_sources
from gpudata.datasets.samples import common_shape
from gpudata.datasets.selection import Selection
from gpudata.exporting.api import Summary
from gpudata.exporting.bucket import Bucket
from gpudata.exporting.feed import Feed
from gpudata.exporting.folder import Folder
from gpudata.exporting.idx import add_idx
from gpudata.exporting.overlap import refuse_own_input
from gpudata.exporting.planning import plan
from gpudata.exporting.running import Runner
from gpudata.exporting.schema import settled
from gpudata.exporting.staging import Claim
from gpudata.exporting.target import Directory, Target
from gpudata.exporting.tasks import Tasks, trial_of
from gpudata.fields import Shape
from indexers.errors import warn
from indexers.exports.manifest import PARTS, Manifest, Part, read_parts
from indexers.indexing.opening import open_table
from indexers.remote import is_url
from indexers.table import Options

_MOST_WARNINGS = 10


def target_at(place: PathLike) -> Target:
    if is_url(text := os.fspath(place)):
        return Bucket.at(text)
    if not text or text.startswith(("s3:/", "gs:/")):  # which is what a Path makes of a URL
        raise ValueError(f"give the path of a folder, or a URL as a string, not {text.partition('/')[0]!r}")
    return Directory(str(Path(text).expanduser().absolute()))


class Driver:
    def __init__(self, feed: Feed, target: Target, notes: Mapping[str, Any], runner: Runner) -> None:
        refuse_own_input(target, opened_sources(feed.dataset), feed.settings.to)
        self._feed, self._target, self._runner, self._shared_feed = feed, target, runner, runner.share(feed)
        self._plan = plan(feed, runner.call(partial(trial_of, self._shared_feed)), notes)
        self._folder = Folder(Claim(target, self._plan.fingerprint))
        self._job = self._plan.job(feed, self._folder.claim)

    def estimate(self, overwrite: bool) -> Summary:
        self._folder.check(overwrite)
        return self._planned()

    def run(self, overwrite: bool, verify: bool, idx: Target | None, index_dir: PathLike | None) -> Summary:
        with self._folder.claimed(overwrite) as unfinished:
            written = self._write() if unfinished else 0
            manifest = Manifest.read(self._target.root)
            self._warn()
            if verify or self._feed.settings.compress != "gzip":  # to index those is to expand them
                indexed = open_table(self._target.root, Options(), index_dir=index_dir, executor=self._runner.executor)
                if idx is not None:
                    add_idx(indexed.table, idx, overwrite)
                if verify:
                    self._verify(Selection(Files(indexed), None))
        counts = {name: getattr(manifest, name) for name in ("samples", "files", "bytes", "skipped")}
        return replace(self._planned(), **counts, resumed=self._job.total - written, verified=verify)

    def _planned(self) -> Summary:
        settings, fields, lossy = self._feed.settings, tuple(self._plan.trial.schema), tuple(self._plan.lossy)
        return Summary(
            self._target.root, settings.to, settings.layout, fields, self._job.total, None, self._plan.nbytes, lossy
        )

    def _tasks(self, count: int) -> Tasks:
        return Tasks(self._shared_feed, self._runner.share(self._plan), self._folder.claim, self._runner.helpers(count))

    def _write(self) -> int:
        """Write the parts that are missing, and count their samples."""
        receipts = self._folder.done_parts(self._job.parts)
        missing = {number: len(self._job.span(number)) for number in range(self._job.parts) if number not in receipts}
        write, total = self._tasks(len(missing)).write, sum(missing.values())
        lines = self._runner.run("writing", ((partial(write, n), samples) for n, samples in missing.items()), total)
        if all(lines):  # or the same export, running beside this one, has finished it
            receipts.update(zip(missing, filter(None, lines), strict=True))
            self._folder.finish(receipts, self._describe)
        return total

    def _verify(self, exported: Dataset) -> None:
        verify = partial(self._tasks(self._job.parts).verify, self._runner.share(exported))
        firsts = itertools.accumulate((part.samples for part in self._parts()), initial=0)
        parts = enumerate(zip(self._parts(), firsts, strict=False))
        tasks = ((partial(verify, number, *place), len(self._job.span(number))) for number, place in parts)
        self._runner.run("verifying", tasks, self._job.total)

    def _parts(self) -> Iterator[Part]:
        return read_parts(self._target.path(PARTS))

    def _describe(self, parts: Iterable[Part], crc: int) -> Manifest:
        job, settings = self._job, self._feed.settings
        samples = files = nbytes = 0
        shapes: dict[str, Shape | None] = {}
        for part in parts:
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
        for part in self._parts():
            for text in part.warnings:
                if text not in told and len(told) < _MOST_WARNINGS:
                    told.add(text)
                    warn(text)
