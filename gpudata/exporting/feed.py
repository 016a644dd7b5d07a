"""The samples of an export, a chunk at a time. A chunk depends on its picks alone."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.opened import opened_sources
from gpudata.datasets.scalars import spread
from gpudata.datasets.sources import sources_in
from gpudata.exporting.collecting import Collected, Collector, pictures_in
from gpudata.exporting.keeping import Keeper, Kept
from gpudata.exporting.settings import Settings
from gpudata.exporting.tracing import Headers, Records
from gpudata.loader import Loader, engine_of
from gpudata.loading.order import Picks
from gpudata.loading.recovery import sound_runs
from gpudata.ops.base import Op, all_ops
from gpudata.runtime.cluster import unseen
from gpudata.runtime.reseeding import reseed
from indexers.arena import Arena, Bytes
from indexers.errors import DataError, Unavailable
from indexers.fits import wcs
from indexers.fits.cards import Cards

_FILES_TRIED = 8


@dataclass
class Chunk:
    """It has either `frames`, which are records to be copied, or `samples`. With an `error` it has neither."""

    picks: Picks
    samples: Collected = field(default_factory=Collected)
    frames: Bytes | None = None
    headers: dict[str, list[Cards]] = field(default_factory=dict)
    kept: Kept = field(default_factory=Kept)
    warnings: list[str] = field(default_factory=list)
    error: DataError | None = None

    def __len__(self) -> int:
        return len(self.picks.indices)


class Feed:
    """Threads may read at once. It can be pickled if the dataset and the ops can."""

    def __init__(
        self, dataset: Dataset, ops: Sequence[Op], settings: Settings, device: str, decode: str, threads: int
    ) -> None:
        self.dataset, self.ops, self.settings, self._headers = dataset, ops, settings, Headers(dataset)
        computes = bool(ops) or settings.max_side is not None
        copies = not computes and settings.keeps_pictures and settings.quality is None
        self.records = Records.behind(dataset) if copies and settings.to == "tfrecord" else None
        self.keeper = Keeper(dataset, settings, computes) if self.records is None else None
        self._from_pictures = [name for name in dataset.fields if _is_from_pictures(dataset, name)]
        self._has_sums = any(source.format == "fits" for source in opened_sources(dataset))
        self.length, self.device, self._loader = len(dataset), "cpu", None
        if self.records is None:
            self._collector = Collector(settings.keeps_pictures and settings.quality is None, settings.max_side)
            place: dict[str, Any] = {"device": device, "decode": decode} if computes else {}
            self._loader = Loader(dataset, ops, batch_size=1, seed=settings.seed, threads=threads, **place)
            self.length, self.device = len(self._loader), self._loader.device.partition(":")[0]
            # Patches are read where they lie, so that each knows its place in the source.
            self._pipeline = replace(engine_of(self._loader).pipeline, decoded=None)
        # Back ends round differently, so every task must use the one that "auto" found here.
        self._arguments = dataset, ops, settings, self.device if device == "auto" else device, decode, threads

    def __reduce__(self) -> tuple[Any, ...]:
        return _elsewhere, (_this_process(), *self._arguments)

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()

    def read(self, picks: Picks, arena: Arena) -> list[Chunk]:
        """One chunk; or, where bad samples are skipped, a chunk for each of them and for the runs between."""
        runs = sound_runs(picks, lambda some: self._chunk(some, arena), skip=self.settings.on_error != "raise")
        return [Chunk(some, error=made) if isinstance(made, DataError) else made for some, made in runs]

    def _chunk(self, picks: Picks, arena: Arena) -> Chunk:
        reading = Reading(arena, self.settings.seed, picks.epoch, checks_sums=True)
        if self._has_sums:  # or a crop of a damaged image would be written under a new, valid sum
            self.dataset.read(picks.indices, list(self.dataset.fields), reading)
        chunk = Chunk(picks, headers=self._headers.read(picks.indices, reading))
        if self.records is not None:
            chunk.frames = self.records.frames(picks.indices, arena)
            return chunk
        with self._pipeline.samples(picks) as draft:
            chunk.samples = self._collector.collect(draft)
        assert self.keeper is not None
        chunk.kept = self.keeper.read(picks.indices, reading, chunk.samples.fields.keys() >= self.dataset.fields.keys())
        self._find_pictures(chunk, reading)
        chunk.headers = {name: headers for name, headers in chunk.headers.items() if name in chunk.samples.columns}
        for name in chunk.headers:
            self._update_headers(chunk, name)
        return chunk

    def _find_pictures(self, chunk: Chunk, reading: Reading) -> None:
        """Read again the picture files that the ops or a cache have lost sight of, for what else is in them."""
        samples, indices, past_caches = chunk.samples, chunk.picks.indices, replace(reading, allow_missing=True)
        for name in self._from_pictures:
            is_decoded = name in samples.changed or (name in samples.fields and not self.dataset.fields[name].encoded)
            if is_decoded and name not in samples.pictures:
                columns = (self.dataset.read(one, [name], past_caches)[name] for one in indices[:, np.newaxis])
                frames = self.dataset.fields[name].frames
                found = (pictures_in(pixels, frames, not self.ops) or [None] * (frames or 1) for pixels in columns)
                samples.pictures[name] = [picture for some in found for picture in some]

    def _update_headers(self, chunk: Chunk, name: str) -> None:
        samples = chunk.samples
        changed = name in samples.changed or (bool(self.ops) and not samples.fields[name].has_pixels)
        matrices = samples.changed.get(name)
        for row, (header, value) in enumerate(zip(chunk.headers[name], samples.columns[name], strict=True)):
            if changed:
                header.remove("DATAMIN|DATAMAX|BUNIT" if name in samples.rescaled else "DATAMIN|DATAMAX")
            # A declaration can give the stored values another shape.
            moved = changed or (isinstance(value, np.ndarray) and not wcs.fits_shape(header, value.shape))
            if moved and not wcs.follow(header, None if matrices is None else matrices[row]):
                chunk.warnings.append(
                    f"the WCS of {name!r} cannot follow its pixels, so it is dropped from its headers"
                )
                chunk.kept.lose(f"{name}: the WCS, which cannot follow its pixels")
            elif wcs.needs_other_hdus(header) and name not in chunk.kept.hdus:
                chunk.warnings.append(f"the WCS of {name!r} needs look-up tables in other HDUs, which are not exported")


def _is_from_pictures(dataset: Dataset, name: str) -> bool:
    """Whether a field's pixels are those of picture files, even if a cache holds them decoded."""
    if (declared := dataset.fields[name]).encoded or not declared.has_pixels:
        return declared.encoded
    traces = dataset.trace(spread(len(dataset), _FILES_TRIED), name)
    return any((stored := trace.dataset.field(trace.name or "")) and stored.encoded for trace in traces)


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _elsewhere(origin: tuple[str, int], dataset: Dataset, ops: Sequence[Op], *arguments: Any) -> Feed:
    """A feed in another process. If that lacks the files, their samples must not be skipped as damaged."""
    for files in (source.table.files for source in opened_sources(dataset)):
        for number in spread(len(files), _FILES_TRIED).tolist():
            try:
                with files.open(number) as file:
                    file.read(0, 1)
            except Unavailable:
                raise
            except DataError:
                raise unseen(f"a task on {socket.gethostname()}", files.locations[number]) from None
    functions = [
        *(source.fetch for source in sources_in(dataset)),
        *(op.function for op in all_ops(ops) if op.function),
    ]
    if functions and origin != _this_process():  # or every worker would repeat the draws of the user's generators
        reseed(functions)
    return Feed(dataset, ops, *arguments)
