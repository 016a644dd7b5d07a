"""The work on one part of an export: writing it, writing it again, and comparing it with an earlier run's.

A part needs no other, and making it twice does no harm. A task holds a few chunks of about 4 MB in memory.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import cached_property, partial
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np

from gpudata.datasets.base import Origin
from gpudata.datasets.columns import common_shape
from gpudata.exporting.claim import Claim, Staging
from gpudata.exporting.encoding import Encoder, Piece
from gpudata.exporting.feed import Chunk, ExportFeed
from gpudata.exporting.planning import ExportPlan
from gpudata.loading.order import Picks
from indexers.base.arena import Arena
from indexers.base.buffers import bytes_of
from indexers.base.errors import DataError
from indexers.base.tasks import Task, is_abandoned, report, stream_tasks
from indexers.formats.registry import side_writer
from indexers.formats.writers import Additions, GridWriter, ShardWriter, StackWriter
from indexers.index.exports.manifest import (
    FURTHER,
    PARTS,
    Part,
    extents_of,
    read_parts,
)
from indexers.index.exports.tables import NO_AXIS
from indexers.storage.folder import Output
from indexers.storage.paths import folder_at
from indexers.storage.urls import scrub

T = TypeVar("T")

MOST_LOSSES = 100  # that an export lists
_MOST_WARNINGS = 5  # for one part
_MOST_AXES = 64


@dataclass(frozen=True)
class ExportJob:
    """The work on the parts of a planned export.

    helpers: how many threads a task may add, where there are too few parts to keep all threads busy.
    """

    feed: ExportFeed
    plan: ExportPlan
    claim: Claim
    helpers: int = 0

    @cached_property
    def encoder(self) -> Encoder:
        trial = self.plan.trial
        return Encoder(self.feed, trial.schema, trial.names, trial.classes)

    def shard(self, number: int, role: str, field: str | None) -> str:
        """The path of one of the files that hold something of every sample in a part."""
        settings, digits = self.feed.settings, max(len(str(self.plan.parts)), 5)
        stem = f"{settings.name}-{number:0{digits}}-of-{self.plan.parts:0{digits}}"
        if role == "headers":
            return f"gpudata-headers/{stem}.jsonl"
        if role == "further":  # a part may have none, so these are not numbered as a set is
            return f"{FURTHER}/{number:0{digits}}{side_writer().suffix}"
        assert isinstance(settings.writer, ShardWriter | StackWriter)
        suffix = settings.writer.suffix
        if field is None:
            return f"{stem}{suffix}.gz" if settings.compress == "gzip" else f"{stem}{suffix}"
        name = f"{stem}.shapes{suffix}" if role == "shapes" else f"{stem}{suffix}"
        return f"{self.plan.trial.schema[field].folder}/{name}".lstrip("/")

    def shards(self) -> list[str]:
        """The data files whose names are known before any sample is read."""
        layout = self.feed.settings.layout
        if layout in ("files", "grids"):
            return []
        fields: list[str | None] = [None] if layout == "shards" else [*self.plan.trial.schema]
        return [self.shard(number, "data", field) for number in range(self.plan.parts) for field in fields]

    def write(self, number: int) -> bytes | None:
        """Write a part and return its receipt, or None if the export has been finished without this task."""
        if not self.claim.is_open():
            return None
        with Staging(self.claim, number) as staging:
            staging.publish(part := self._make(number, staging))
        return part.to_line()

    def survey(self, number: int) -> list[int]:
        """The positions in a part whose samples cannot be read."""
        unsound = []
        for chunk, _ in self.map_chunks(number, len):
            if chunk.error:
                unsound.append(chunk.picks.epoch * self.plan.order.length + int(chunk.picks.positions[0]))
            advance(len(chunk))
        return unsound

    def describe(self, parts: Sequence[Part]) -> bytes:
        """Write the part that describes the others, and give its receipt."""
        size = self.plan.part_size
        for number, part in enumerate(parts):
            is_full = part.samples == size or (number == len(parts) - 1 and part.samples < size)
            if not is_full or part.samples + len(part.skipped) != len(self.plan.span(number)):
                cause = "the samples that cannot be read are not the same each time"
                raise DataError(cause, path=self.claim.target.root, advice="Empty the folder, and export again.")
        with Staging(self.claim, self.plan.parts) as staging:
            staging.publish(part := self._description(parts, staging))
        return part.to_line()

    def restore(self, number: int, listed: Part) -> None:
        """Write again the missing files of a part of the finished export."""
        with Staging(self.claim, number) as staging:
            self._make(number, staging)
            staging.restore(listed)

    def compare(self, number: int, listed: Part) -> None:
        """Make a part in the temporary folder, and raise a ValueError unless it equals what an earlier run wrote."""
        with TemporaryDirectory(prefix="gpudata-export-") as scratch:
            (aside := folder_at(scratch)).sweep()
            with Staging(Claim(aside, self.claim.fingerprint), number) as staging:
                part = self._make(number, staging)
                part.files = staging.written()
        if replace(part, warnings=listed.warnings, left_out=listed.left_out) != listed:  # those two hold paths
            raise self.claim.refusal()

    def _description(self, parts: Sequence[Part], staging: Staging) -> Part:
        writer, schema = self.feed.settings.writer, self.plan.trial.schema
        assert isinstance(writer, GridWriter)
        runs = {name: extents_of(parts, name) for name in schema}
        for path, buffers in writer.description(schema, runs, self.plan.part_size):
            (output := staging.create(path, "description", None)).write(buffers)
            output.close()
        return Part()

    def _make(self, number: int, staging: Staging) -> Part:
        if number == self.plan.parts:  # of a finished export
            return self._description(list(read_parts(self.claim.target.path(PARTS))), staging)
        part, done = Part(), 0
        is_grid = self.feed.settings.is_described
        shards = _Slabs(self, number, staging, part) if is_grid else _Shards(self, number, staging)
        for chunk, pieces in self.map_chunks(number, self.encoder.encode):
            if chunk.error is None:
                self._note(part, chunk)
            else:
                part.skipped.append(done)
                part.left_out.append(described(chunk.error))
                chunk.warnings.append(scrub(f"left out {chunk.error}"))
            part.warnings = list(dict.fromkeys(part.warnings + chunk.warnings))[:_MOST_WARNINGS]
            for piece in pieces or ():
                shards.add(piece)
            done += len(chunk)
            advance(len(chunk))
        shards.close()
        return part

    def map_chunks(self, number: int, work: Callable[[Chunk], T]) -> Iterator[tuple[Chunk, T | None]]:
        """A part's chunks in order, each with the result of `work` unless it has an error.

        A chunk is valid only until the next is taken, since its memory is reused.
        """
        spare: deque[Arena] = deque()

        def make(picks: Picks) -> tuple[Arena, list[tuple[Chunk, T | None]]]:
            try:
                arena = spare.pop()
            except IndexError:
                arena = Arena()
            chunks = self.feed.read(picks, arena)
            return arena, [(chunk, None if chunk.error else work(chunk)) for chunk in chunks]

        tasks = [Task(partial(make, picks)) for picks in self._picks(number)]
        for arena, made in stream_tasks(tasks, self.helpers) if self.helpers else (task() for task in tasks):
            yield from made
            arena.reset()
            spare.append(arena)

    def _picks(self, number: int) -> Iterator[Picks]:
        """The loader's batches, cut where the part begins and ends."""
        span = self.plan.span(number)
        while span:
            epoch, position = divmod(span.start, self.plan.order.length)
            step, first = divmod(position, self.plan.order.batch_size)
            picks = self.plan.order.picks(epoch, step)
            picks = picks.rows(np.arange(first, min(len(picks.indices), first + len(span))))
            yield picks
            span = span[len(picks.indices) :]

    def _note(self, part: Part, chunk: Chunk) -> None:
        """Add a chunk's samples to the part's receipt."""
        kept = chunk.kept
        part.lossy = list(dict.fromkeys([*part.lossy, *map(scrub, kept.lossy)]))[:MOST_LOSSES]
        part.further += sorted({name for keys in kept.further.values() for name, _ in keys}.difference(part.further))
        if not self.feed.settings.keeps_further:
            part.owners += [part.samples + row for row in sorted(kept.further)]
        self.plan.trial.origins.add_to(part, chunk.picks, self.feed.settings.epochs)
        part.samples += len(chunk)
        part.labels += self.encoder.labels(chunk)
        for name, shape in chunk.samples.shapes.items():
            part.shapes[name] = common_shape([shape, part.shapes.get(name, shape)])


def advance(samples: int) -> None:
    """Count samples as done, or end the task if nobody waits for it any more."""
    if is_abandoned():
        raise CancelledError
    report(samples)


def described(error: DataError) -> str:
    """The place and the cause of an error, as a line for the summary's `left_out`."""
    return scrub(f"{Origin(error.path, error.place)}: {error.cause}")


class _Shards:
    """The writer of a part's files. Those that grow piece by piece stay open until the part is done."""

    def __init__(self, job: ExportJob, number: int, staging: Staging) -> None:
        self._settings, self._schema, self._staging = job.feed.settings, job.plan.trial.schema, staging
        self._path = partial(job.shard, number)
        self._open: dict[tuple[str, str | None], Output] = {}
        self._shapes: dict[str, list[tuple[tuple[int, ...], int]]] = {}  # with how often each comes in a row
        writer = self._settings.writer
        self._shard = writer.shard(self._schema, self._settings.compress) if isinstance(writer, ShardWriter) else None

    def add(self, piece: Piece) -> None:
        if piece.path is not None:
            output = self._staging.create(piece.path, piece.role, piece.field)
            output.write(piece.buffers)
            output.close()
            return
        output = self._output(piece.role, piece.field)
        if piece.field is not None:
            if piece.field not in self._shapes:
                output.write([bytes(self._header_size(piece.field))])
            runs = ((shape, len(list(same))) for shape, same in itertools.groupby(piece.shapes))
            self._shapes.setdefault(piece.field, []).extend(runs)
        output.write(self._shard.add(piece.buffers) if self._shard and piece.role == "data" else piece.buffers)

    def close(self) -> None:
        if self._shard:  # also if all its samples are skipped
            self._output("data", None).write(self._shard.end())
        for name, runs in self._shapes.items():
            shapes, counts = zip(*runs, strict=True)
            # Byte strings and arrays whose shapes differ lie end to end, and a second file has their shapes.
            if len(set(shapes)) == 1 and self._schema[name].encoding == "array":
                whole: tuple[int, ...] = (sum(counts), *shapes[0])
            else:
                whole = (sum(math.prod(shape) * count for shape, count in runs),)
                table = np.array(_padded(shapes), np.int64).repeat(counts, axis=0)
                self._output("shapes", name).write([self._header(table.dtype, table.shape), bytes_of(table)])
            self._output("data", name).rewrite_start(self._header(self._dtype(name), whole, self._header_size(name)))
        for output in self._open.values():
            output.close()

    def _header(self, dtype: np.dtype[np.generic], shape: tuple[int, ...], least: int = 0) -> bytes:
        assert isinstance(self._settings.writer, StackWriter)
        return self._settings.writer.header(dtype, shape, least)

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        stored = self._schema[name]
        return np.dtype(stored.declared["dtype"] if stored.encoding == "array" else np.uint8)

    def _header_size(self, name: str) -> int:
        """Room for any shape, since the header is written last."""
        return len(self._header(self._dtype(name), (2**63,) * 2 + (1,) * _MOST_AXES))

    def _output(self, role: str, field: str | None) -> Output:
        if (role, field) not in self._open:
            gzip = role == "data" and self._settings.compress == "gzip"
            self._open[role, field] = self._staging.create(self._path(role, field), role, field, gzip)
        return self._open[role, field]


class _Slabs(_Shards):
    """The writer of a part's files in the layout "grids". The shapes of its samples go on its receipt."""

    def __init__(self, job: ExportJob, number: int, staging: Staging, part: Part) -> None:
        super().__init__(job, number, staging)
        writer = self._settings.writer
        assert isinstance(writer, GridWriter)
        self._slabs = {name: writer.slab(stored, number, job.plan.part_size) for name, stored in self._schema.items()}
        self._extents, self._files = part.extents, dict[str, Output]()

    def add(self, piece: Piece) -> None:
        if (name := piece.field) is None:
            super().add(piece)
            return
        values, runs = np.frombuffer(piece.buffers[0], self._dtype(name)), self._extents.setdefault(name, [])
        for shape, same in itertools.groupby(piece.shapes):
            count, size = len(list(same)), math.prod(shape)
            self._append(name, self._slabs[name].add(values[: count * size].reshape(count, *shape)))
            values, lengths = values[count * size :], list(shape) if self._schema[name].encoding == "array" else []
            if not runs or runs[-1][1:] != lengths:
                runs.append([0, *lengths])
            runs[-1][0] += count

    def close(self) -> None:
        for name, slab in self._slabs.items():
            self._append(name, slab.end())
        for output in self._files.values():
            output.close()
        super().close()

    def _append(self, name: str, additions: Additions) -> None:
        for path, buffers in additions:
            if path not in self._files:
                self._files[path] = self._staging.create(path, "data", name)
            self._files[path].write(buffers)


def _padded(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    most = max(map(len, shapes))
    return [shape + (NO_AXIS,) * (most - len(shape)) for shape in shapes]
