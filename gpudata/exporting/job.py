"""What is done to one part of an export: writing, restoring and verifying it.

A part needs no other, and making it twice does no harm.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

from gpudata.datasets.base import Origin, Places, Reading, Samples, sifted
from gpudata.datasets.columns import Columns, common_shape, decoded_images
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.encoded import as_bytes
from gpudata.datasets.files import opened_sources
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.keys import numbered
from gpudata.datasets.scalars import HEADER, scalars
from gpudata.datasets.times import times_of
from gpudata.exporting.claim import Claim, Staging
from gpudata.exporting.encoding import Encoder, Piece
from gpudata.exporting.extras import Records
from gpudata.exporting.feed import Chunk
from gpudata.exporting.schema import quality_of
from gpudata.fields import Field
from gpudata.loading.order import Order, Picks
from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError
from indexers.base.gaps import gaps_in
from indexers.base.tasks import Task, stream_tasks
from indexers.codecs.cards import Header
from indexers.contract import Pixels
from indexers.formats.arrays.series import bytes_of
from indexers.formats.registry import side_writer
from indexers.formats.writers import Additions, GridWriter, ShardWriter, StackWriter
from indexers.index.exports.manifest import (
    EXPORT_AGAIN,
    FURTHER,
    NO_SERIES,
    PARTS,
    TIME,
    Part,
    Runs,
    extents_of,
    read_parts,
    runs_of,
    understood,
)
from indexers.index.exports.tables import NO_AXIS
from indexers.storage.folder import Output
from indexers.storage.paths import folder_at
from indexers.storage.urls import scrub

_HEADERS_AT_ONCE = 1024
_MOST_SHUFFLED = 2**18  # samples without times whose places are worth a run each

T = TypeVar("T")
Watch = Callable[[int], None]  # told of samples as they are done; it may raise to stop the task

MOST_LOSSES = 100  # that an export lists
_MOST_WARNINGS = 5  # for one part
_MOST_AXES = 64


@dataclass(frozen=True)
class Origins:
    """Where and when a dataset's samples lay in its source, which windows and splits of the export go by."""

    runs: Runs
    times: Array | None

    @classmethod
    def of(cls, dataset: Dataset, shuffle: bool) -> "Origins":
        indices = np.arange(len(dataset))
        try:
            places = dataset.places(indices)
        except ValueError:  # other samples in each epoch
            return cls(Runs(np.array([[NO_SERIES, 0, len(dataset)]])), None)
        times = places.times
        if times is None and places.whole_files:
            chunks = np.split(indices, range(_HEADERS_AT_ONCE, len(indices), _HEADERS_AT_ONCE))
            times = np.concatenate([_times_of_files(dataset, places, chunk) for chunk in chunks])
        known = 0 if times is None else np.count_nonzero(~np.isnat(times))
        if shuffle and not known and len(dataset) > _MOST_SHUFFLED:
            return cls(Runs(np.array([[NO_SERIES, 0, len(dataset)]])), None)
        has_single_frames = any(len(source.table) <= len(source.table.files) for source in opened_sources(dataset))
        if has_single_frames and 2 * known <= len(dataset):  # so windows go by the numbers in their names
            places = numbered(dataset, places)
        return cls(Runs(runs_of(places.series, places.positions)), times if known else None)

    def add_to(self, part: Part, picks: Picks, epochs: int) -> None:
        """Record the next samples of a part. No series runs on from one epoch into the next."""
        series, positions = self.runs.at(picks.indices)
        if series[0] == NO_SERIES:
            positions = picks.positions
        else:
            series = series * epochs + picks.epoch
        runs = runs_of(series, positions).ravel().tolist()
        if part.runs and runs[:2] == [part.runs[-3], part.runs[-2] + part.runs[-1]]:
            part.runs[-1] += runs[2]
            del runs[:3]
        part.runs += runs
        if self.times is not None:
            times = self.times[picks.indices].astype(TIME)
            part.times += np.where(np.isnat(times), None, times.view(np.int64)).tolist()  # type: ignore[call-overload]


def _times_of_files(dataset: Dataset, places: Places, indices: Array) -> Array:
    """The time of each file, or NaT for one that cannot be read, which is told when its sample is."""

    def read(some: Array) -> Array:
        texts = scalars(dataset, ["header"], some)["header"] if "header" not in dataset.fields else []
        return times_of(_FewFiles(places.paths[some], texts), None)

    runs = (np.full(1, "NaT", TIME) if isinstance(found, DataError) else found for _, found in sifted(indices, read))
    return np.concatenate(list(runs))


class _FewFiles(Samples):
    """The names and headers of some samples. To look a keyword up in their dataset would read all of its files."""

    def __init__(self, paths: Array, texts: Sequence[str | None]) -> None:
        self.fields, self._paths = {}, paths
        self._headers = (
            [Header((text or "").encode(errors="replace"), "", None) for text in texts] if any(texts) else []
        )

    def __len__(self) -> int:
        return len(self._paths)

    def identity(self) -> str:
        return fingerprint(self._paths, [header.cards for header in self._headers])

    def field(self, name: str) -> Field | None:
        return Field("value", np.dtype(object), ()) if self._headers and name.startswith(HEADER) else None

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return {name: [self._headers[index].get(name.removeprefix(HEADER)) for index in indices] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(self._paths[index], None)

    def places(self, indices: Array) -> Places:
        return Places(self._paths[indices], np.zeros_like(indices), indices, whole_files=True)


@dataclass(frozen=True)
class ExportJob:
    """An export, cut into parts.

    Positions run through one epoch after another. Part n has `part_size` of them, from `n * part_size` on.

    helpers: threads that a task may add, where parts are too few to keep all busy.
    bounds: where each part starts and the last ends, if that makes up for samples that are skipped.
    """

    encoder: Encoder
    order: Order
    part_size: int
    claim: Claim
    origins: Origins
    helpers: int = 0
    bounds: tuple[int, ...] = ()

    @property
    def total(self) -> int:
        return self.order.length * self.encoder.feed.settings.epochs

    @property
    def parts(self) -> int:
        return len(self.bounds[1:]) or math.ceil(self.total / self.part_size)

    @property
    def is_described(self) -> bool:
        """Whether one more part follows, with no samples, whose files describe the others."""
        return isinstance(self.encoder.feed.settings.writer, GridWriter)

    def span(self, number: int) -> range:
        if number < len(self.bounds[1:]):
            return range(*self.bounds[number : number + 2])
        return range(self.total if number < self.parts else 0)[number * self.part_size :][: self.part_size]

    def shard(self, number: int, role: str, field: str | None) -> str:
        """The path of a file that holds something of all samples of a part."""
        settings, digits = self.encoder.feed.settings, max(len(str(self.parts)), 5)
        stem = f"{settings.name}-{number:0{digits}}-of-{self.parts:0{digits}}"
        if role == "headers":
            return f"gpudata-headers/{stem}.jsonl"
        if role == "further":  # a part may have none, so these are not numbered as a set is
            return f"{FURTHER}/{number:0{digits}}{side_writer().suffix}"
        assert isinstance(settings.writer, ShardWriter | StackWriter)
        suffix = settings.writer.suffix
        if field is None:
            return f"{stem}{suffix}.gz" if settings.compress == "gzip" else f"{stem}{suffix}"
        name = f"{stem}.shapes{suffix}" if role == "shapes" else f"{stem}{suffix}"
        return f"{self.encoder.schema[field].folder}/{name}".lstrip("/")

    def shards(self) -> list[str]:
        """The data files whose names are known before any sample is read."""
        layout = self.encoder.feed.settings.layout
        if layout in ("files", "grids"):
            return []
        fields: list[str | None] = [None] if layout == "shards" else [*self.encoder.schema]
        return [self.shard(number, "data", field) for number in range(self.parts) for field in fields]

    def write(self, number: int, watch: Watch) -> bytes | None:
        """The part's receipt, or None if the export has been finished without this task."""
        if not self.claim.is_open():
            return None
        with Staging(self.claim, number) as staging:
            staging.publish(part := self._make(number, staging, watch))
        return part.to_line()

    def survey(self, number: int, watch: Watch) -> list[int]:
        """The positions in a part whose samples cannot be read."""
        unsound = []
        for chunk, _ in self.map_chunks(number, len):
            if chunk.error:
                unsound.append(chunk.picks.epoch * self.order.length + int(chunk.picks.positions[0]))
            watch(len(chunk))
        return unsound

    def describe(self, parts: Sequence[Part]) -> bytes:
        """Write the part that describes the others, and give its receipt."""
        for number, part in enumerate(parts):
            is_full = part.samples == self.part_size or (number == len(parts) - 1 and part.samples < self.part_size)
            if not is_full or part.samples + len(part.skipped) != len(self.span(number)):
                cause = "the samples that cannot be read are not the same each time"
                raise DataError(cause, path=self.claim.target.root, advice="Empty the folder, and export again.")
        with Staging(self.claim, self.parts) as staging:
            staging.publish(part := self._description(parts, staging))
        return part.to_line()

    def restore(self, number: int, listed: Part, watch: Watch) -> None:
        """Write again what a part of the finished export has lost."""
        with Staging(self.claim, number) as staging:
            self._make(number, staging, watch)
            staging.restore(listed)

    def compare(self, number: int, listed: Part, watch: Watch) -> None:
        """Make a part aside, and raise a ValueError unless it is the one that an earlier run wrote."""
        with TemporaryDirectory(prefix="gpudata-export-") as scratch:
            (aside := folder_at(scratch)).sweep()
            with Staging(Claim(aside, self.claim.fingerprint), number) as staging:
                part = self._make(number, staging, watch)
                part.files = staging.written()
        if replace(part, warnings=listed.warnings, left_out=listed.left_out) != listed:  # those two hold paths
            raise self.claim.refusal()

    def _description(self, parts: Sequence[Part], staging: Staging) -> Part:
        writer, schema = self.encoder.feed.settings.writer, self.encoder.schema
        assert isinstance(writer, GridWriter)
        runs = {name: extents_of(parts, name) for name in schema}
        for path, buffers in writer.description(schema, runs, self.part_size):
            (output := staging.create(path, "description", None)).write(buffers)
            output.close()
        return Part()

    def _make(self, number: int, staging: Staging, watch: Watch) -> Part:
        if number == self.parts:  # of a finished export
            return self._description(list(read_parts(self.claim.target.path(PARTS))), staging)
        part, done = Part(), 0
        shards = _Slabs(self, number, staging, part) if self.is_described else _Shards(self, number, staging)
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
            watch(len(chunk))
        shards.close()
        return part

    def map_chunks(self, number: int, work: Callable[[Chunk], T]) -> Iterator[tuple[Chunk, T | None]]:
        """A part's chunks in order, with what `work` makes of those that are sound. Each lasts until the next."""

        spare: deque[Arena] = deque()

        def make(picks: Picks) -> tuple[Arena, list[tuple[Chunk, T | None]]]:
            try:
                arena = spare.pop()
            except IndexError:
                arena = Arena()
            chunks = self.encoder.feed.read(picks, arena)
            return arena, [(chunk, None if chunk.error else work(chunk)) for chunk in chunks]

        tasks = [Task(partial(make, picks)) for picks in self._picks(number)]
        for arena, made in stream_tasks(tasks, self.helpers) if self.helpers else (task() for task in tasks):
            yield from made
            arena.reset()
            spare.append(arena)

    def _picks(self, number: int) -> Iterator[Picks]:
        """The loader's batches, cut where the part begins and ends."""
        span = self.span(number)
        while span:
            epoch, position = divmod(span.start, self.order.length)
            step, first = divmod(position, self.order.batch_size)
            picks = self.order.picks(epoch, step)
            picks = picks.rows(np.arange(first, min(len(picks.indices), first + len(span))))
            yield picks
            span = span[len(picks.indices) :]

    def _note(self, part: Part, chunk: Chunk) -> None:
        kept = chunk.kept
        part.lossy = list(dict.fromkeys([*part.lossy, *map(scrub, kept.lossy)]))[:MOST_LOSSES]
        part.further += sorted({name for keys in kept.further.values() for name, _ in keys}.difference(part.further))
        if not self.encoder.feed.settings.keeps_further:
            part.owners += [part.samples + row for row in sorted(kept.further)]
        self.origins.add_to(part, chunk.picks, self.encoder.feed.settings.epochs)
        part.samples += len(chunk)
        part.labels += self.encoder.labels(chunk)
        for name, shape in chunk.samples.shapes.items():
            part.shapes[name] = common_shape([shape, part.shapes.get(name, shape)])


def described(error: DataError) -> str:
    """Where something lies that is left out, and why."""
    return scrub(f"{Origin(error.path, error.place)}: {error.cause}")


@dataclass(frozen=True)
class Verifier:
    """The comparison of an export, read back, with what its source gives."""

    job: ExportJob
    exported: Dataset

    def check(self, number: int, part: Part, index: int, watch: Watch) -> None:
        """Raise a DataError if a part differs from its source. `index` is that of its first sample in the export."""
        target, end = self.job.claim.target, index + part.samples
        for file in part.files:
            with understood(path := target.path(file.path)):
                crc = target.checksum(file.path)
            if crc != file.crc32c:
                raise DataError(
                    "it has changed since it was written: its checksum differs", path=path, advice=EXPORT_AGAIN
                )
        for chunk, _ in self.job.map_chunks(number, len):
            if chunk.error is None and (index := index + len(chunk)) <= end:
                self._compare(chunk, np.arange(index - len(chunk), index))
            watch(len(chunk))
        if index != end:
            raise DataError(f"part {number} lacks or adds samples", path=target.root, advice=EXPORT_AGAIN)

    def _compare(self, chunk: Chunk, indices: Array) -> None:
        if chunk.frames is not None:
            records = Records.behind(self.exported, self.job.encoder.feed.settings)
            if records is None or not np.array_equal(records.frames(indices, Arena()), chunk.frames):
                raise self._difference(indices[0], None, f"one of the {len(chunk):,} records from here on")
            return
        encoder, settings = self.job.encoder, self.job.encoder.feed.settings
        columns = self.exported.read(indices, list(encoder.schema), Reading())
        for name, stored in encoder.schema.items():
            expected, found, field = chunk.samples.columns[name], columns[name], self.exported.fields[name]
            rough = quality_of(stored, settings) or (
                settings.quantize and field.kind == "image" and field.dtype.kind == "f"
            )
            if isinstance(found, Pixels):
                pictures = as_bytes(found, name) if any(isinstance(value, bytes) for value in expected) else None
                images = enumerate(zip(expected, decoded_images(found, field), strict=True))
                found = [pictures[row] if pictures and isinstance(old, bytes) else new for row, (old, new) in images]
            if not (isinstance(expected, np.ndarray) and _same(expected, found, bool(rough))):
                for row, pair in enumerate(zip(expected, found, strict=True)):
                    if not _same(*pair, bool(rough)):
                        raise self._difference(indices[row], name, f"the field {name!r}")

    def _difference(self, index: int, name: str | None, what: str) -> DataError:
        advice = "If the source and the ops give the same samples every time, export it again with --overwrite."
        return self.exported.origin(int(index), name, Reading()).error(f"{what} differs from the source's", advice)


class _Shards:
    """The files of a part, of which those that pieces add to are kept open."""

    def __init__(self, job: ExportJob, number: int, staging: Staging) -> None:
        self._settings, self._schema, self._staging = job.encoder.feed.settings, job.encoder.schema, staging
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
                table = np.array(list(_padded(shapes)), np.int64).repeat(counts, axis=0)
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
    """The files of a part of grids. The shapes of its samples go on its receipt."""

    def __init__(self, job: ExportJob, number: int, staging: Staging, part: Part) -> None:
        super().__init__(job, number, staging)
        writer = self._settings.writer
        assert isinstance(writer, GridWriter)
        self._slabs = {name: writer.slab(stored, number, job.part_size) for name, stored in self._schema.items()}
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


def _padded(shapes: Iterable[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    most = max(map(len, shapes))
    return (shape + (NO_AXIS,) * (most - len(shape)) for shape in shapes)


def _same(expected: Any, found: Any, rough: bool) -> bool:
    """Whether values are equal: bit for bit, or if they were stored `rough`, in shape and in what is finite."""
    if expected is None and isinstance(found, np.generic):
        return bool(gaps_in(np.asarray(found)))
    if expected is None or found is None or isinstance(expected, bytes | str):
        return bool(isinstance(found, bytes | str | None) and expected == found)
    if isinstance(expected, list) or np.asarray(expected).dtype.hasobject:
        return len(expected) == len(found) and all(_same(*pair, rough) for pair in zip(expected, found, strict=True))
    if isinstance(found, list):
        return False
    expected, found = np.asarray(expected), np.asarray(found)
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return False
    if rough:
        return np.array_equal(np.isfinite(expected), np.isfinite(found))
    return np.array_equal(bytes_of(expected), bytes_of(found))
