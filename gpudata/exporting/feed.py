"""Reading an export's samples through the ops, a chunk at a time. A chunk depends only on its picks.

Pictures that no op has touched stay undecoded.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.columns import MixedPixels, common_shape
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.encoded import KeptPictures, as_bytes, as_files
from gpudata.datasets.files import opened_sources
from gpudata.datasets.headers import Headers
from gpudata.datasets.scalars import spread
from gpudata.datasets.sources import sources_in
from gpudata.exporting.extras import Keeper, Kept, Records
from gpudata.exporting.settings import Settings
from gpudata.fields import Field, Shape
from gpudata.loader import Loader, engine_of
from gpudata.loading.order import Picks
from gpudata.loading.pipeline import sound_runs
from gpudata.ops.base import Op, all_ops
from gpudata.ops.canvas import Canvas
from gpudata.ops.collating import rendered, sample_columns
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans import steps
from gpudata.runtime.cluster import unseen
from gpudata.runtime.processes import reseed
from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError, Unavailable
from indexers.codecs import wcs
from indexers.codecs.cards import Cards
from indexers.codecs.pictures.headers import extras_in
from indexers.contract import Blobs, Pixels

_FILES_TRIED = 8


class Picture(NamedTuple):
    """The file that an image was decoded from.

    turned: whether its EXIF orientation was applied.
    is_traced: whether the image is known to come straight from this file, and not out of a user's function.
    """

    data: bytes
    turned: bool
    is_traced: bool


@dataclass
class Collected:
    """Some samples after the ops, in the host's memory. Each member goes by the name of the field.

    columns: an array or a list, with an entry for each sample. A picture that is kept as it was stored is bytes.
    shapes: what the shapes in a column have in common. A column whose values are all missing has no entry.
    changed: the images that ops have touched, with each sample's matrix to its source if that is known.
    planes: for the volumes among those, where each sample's planes lie in its source, as `_run_in` gives it.
    rescaled: the fields whose values are no longer in the source's unit.
    pictures: for the images that were decoded from picture files, those files.
    """

    fields: dict[str, Field] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)
    shapes: dict[str, Shape | None] = field(default_factory=dict)
    changed: dict[str, Array | None] = field(default_factory=dict)
    planes: dict[str, list[tuple[int, int] | None]] = field(default_factory=dict)
    rescaled: set[str] = field(default_factory=set)
    pictures: dict[str, list[Picture | None]] = field(default_factory=dict)


@dataclass
class Chunk:
    """The samples that are read and encoded together.

    It has either `frames`, which are stored records to be copied, or `samples`, or the `error` of one bad sample.
    """

    picks: Picks
    samples: Collected = field(default_factory=Collected)
    frames: Bytes | None = None
    headers: dict[str, list[Cards]] = field(default_factory=dict)
    kept: Kept = field(default_factory=Kept)
    warnings: list[str] = field(default_factory=list)
    error: DataError | None = None

    def __len__(self) -> int:
        return len(self.picks.indices)


class ExportFeed:
    """The reader of an export's chunks. Threads may read at once, and it can be pickled if the dataset and ops can."""

    def __init__(
        self, dataset: Dataset, ops: Sequence[Op], settings: Settings, device: str, decode: str, threads: int
    ) -> None:
        self.dataset, self.ops, self.settings, self._headers = dataset, ops, settings, Headers(dataset)
        computes = bool(ops) or settings.max_side is not None
        copies = not computes and settings.keeps_pictures and settings.quality is None
        self.records = Records.behind(dataset, settings) if copies else None
        self.keeper = Keeper(dataset, settings, computes) if self.records is None else None
        self._from_pictures = [name for name in dataset.fields if _is_from_pictures(dataset, name)]
        self._has_sums = any(source.table.has_sums() for source in opened_sources(dataset))
        self.length, self.device, self._loader = len(dataset), "cpu", None
        if self.records is None:
            self._collector = _Collector(settings.keeps_pictures and settings.quality is None, settings.max_side)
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
        """The chunk of some picks. If bad samples are skipped, each of them and each run between them is a chunk."""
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
        """Read again the picture files that an op or a cache has decoded, for their alpha, orientation and the like."""
        samples, indices, past_caches = chunk.samples, chunk.picks.indices, replace(reading, allow_missing=True)
        for name in self._from_pictures:
            is_decoded = name in samples.changed or (name in samples.fields and not self.dataset.fields[name].encoded)
            if is_decoded and name not in samples.pictures:
                columns = (self.dataset.read(one, [name], past_caches)[name] for one in indices[:, np.newaxis])
                frames = self.dataset.fields[name].frames
                count = 1 if frames is None else frames
                found = (_pictures_in(pixels, frames, not self.ops) or [None] * count for pixels in columns)
                samples.pictures[name] = [picture for some in found for picture in some]
                if not any(samples.pictures[name]):
                    self._list_extras(chunk, name, reading)

    def _list_extras(self, chunk: Chunk, name: str, reading: Reading) -> None:
        """List as lost what picture files hold besides pixels, for volumes and tiles, which are not one picture."""
        has_planes = self.dataset.fields[name].stored_axes.depth
        for trace in self.dataset.trace(chunk.picks.indices, name):
            stored = trace.name or ""
            column = trace.dataset.read(np.unique(trace.indices), [stored], reading)[stored]
            for file in as_files(column, name) if isinstance(column, Blobs) else ():
                extras = extras_in(file, self.dataset.fields[name].kind == "mask")
                further = {"alpha": extras.alpha, "further frames": extras.frames and not has_planes}
                further["the colour profile"] = extras.profile is not None
                for what in (*extras.other, *(noun for noun, is_there in further.items() if is_there)):
                    chunk.kept.lose(f"{name}: {what}")

    def _update_headers(self, chunk: Chunk, name: str) -> None:
        """Make the FITS headers of a field true of its values after the ops.

        Statistics such as DATAMIN are removed, and BUNIT too after a scaling. The WCS follows the geometry. Where it
        cannot, as after a user's function, a mix or a reshape, it is dropped with a warning.
        """
        samples = chunk.samples
        changed = name in samples.changed or (bool(self.ops) and not samples.fields[name].has_pixels)
        matrices = samples.changed.get(name)
        for row, (header, value) in enumerate(zip(chunk.headers[name], samples.columns[name], strict=True)):
            if changed:
                header.remove(f"{wcs.STATISTICS}|BUNIT" if name in samples.rescaled else wcs.STATISTICS)
            # A declaration can give the stored values another shape.
            moved = changed or (isinstance(value, np.ndarray) and not wcs.fits_shape(header, value.shape))
            run = samples.planes[name][row] if name in samples.planes else (0, 1)
            if run is not None and run != (0, 1):
                wcs.follow_planes(header, *run)
            if moved and not wcs.follow(header, None if matrices is None or run is None else matrices[row]):
                chunk.warnings.append(
                    f"the WCS of {name!r} cannot follow its pixels, so it is dropped from its headers"
                )
                chunk.kept.lose(f"{name}: the WCS, which cannot follow its pixels")
            elif wcs.needs_other_hdus(header) and name not in chunk.kept.hdus:
                chunk.warnings.append(f"the WCS of {name!r} needs look-up tables in other HDUs, which are not exported")


@dataclass(frozen=True)
class _Collector:
    """The renderer of drafts as samples. `copies_pictures` says whether the format can take a picture's own bytes."""

    copies_pictures: bool
    max_side: int | None

    def collect(self, draft: Draft) -> Collected:
        untouched = {name: np.full(draft.count, self._is_untouched(image)) for name, image in draft.images.items()}
        if self.max_side is not None:
            self._shrink(draft, self.max_side, untouched)
        result = Collected(dict(draft.fields), sample_columns(draft, [*draft.values, *draft.boxes]))
        result.rescaled = draft.rescaled | {name for name, image in draft.images.items() if image.is_rescaled}
        for name, column in result.columns.items():
            if shapes := _shapes_in(column):
                result.shapes[name] = common_shape(shapes)
                first = next(value for value in column if value is not None)
                if isinstance(column, np.ndarray) or isinstance(first, np.ndarray | np.generic):
                    dtype = column.dtype if isinstance(column, np.ndarray) else first.dtype
                    result.fields[name] = replace(draft.fields[name], dtype=dtype)
        self._add_images(draft, untouched, result)
        return result

    def _add_images(self, draft: Draft, untouched: dict[str, Array], result: Collected) -> None:
        copied = {name for name, image in draft.images.items() if self.copies_pictures and _is_stored(image)}
        for name in copied:
            untouched[name] &= ~_are_turned(draft.images[name].pixels)
        pending = {
            name: rendered(draft, image, None)
            for name, image in draft.images.items()
            if not (name in copied and untouched[name].all())
        }
        for name, images in draft.job.deliver(pending).items():
            to_host = draft.job.to_host
            result.columns[name] = list(map(to_host, images)) if isinstance(images, list) else to_host(images)
        for name, image in draft.images.items():
            shapes = _shapes_in(result.columns[name]) if name in pending else set()
            result.shapes[name] = common_shape(
                shapes or (image.field.shape_at(*size) for size in image.plan.full_sizes.tolist())
            )
            result.fields[name] = replace(image.field, dtype=image.plan.dtype)
            if image.reshape is not None:  # nobody has said what its axes are now
                result.fields[name] = Field("value", image.plan.dtype, None)
            if name in copied and untouched[name].any():
                stored = as_bytes(image.pixels, name)
                rows = zip(untouched[name], stored, result.columns.get(name, stored), strict=True)
                result.columns[name] = [picture if kept else pixels for kept, picture, pixels in rows]
            if name in pending and image.reshape is None and (found := _pictures_in(image.pixels, image.field.frames)):
                result.pictures[name] = found
            if not untouched[name].all():
                known = image.is_first_pass and image.field.channels_first and image.reshape is None
                result.changed[name] = np.broadcast_to(image.plan.to_source(), (draft.count, 3, 3)) if known else None
                if image.plan.depths is not None:
                    result.planes[name] = [_run_in(image.plan.seen_planes(row)) for row in range(draft.count)]

    def _is_untouched(self, image: ImageDraft) -> bool:
        plan, pixels = image.plan, image.pixels
        same = plan.only_copies and not plan.moved and (plan.dtype, plan.channels) == (pixels.dtype, pixels.channels)
        return same and image.reshape is None and image.is_first_pass

    def _shrink(self, draft: Draft, side: int, untouched: dict[str, Array]) -> None:
        if not draft.images:
            raise ValueError(f"max_side finds no image among {', '.join(draft.fields)}: declare one with gd.Image")
        for name, image in draft.images.items():
            canvas, sizes = Canvas("max_side", draft, [image], image), image.plan.sizes
            longer = np.maximum(sizes.max(axis=1, keepdims=True), side)
            untouched[name] &= longer[:, 0] == side
            if (longer > side).any():
                canvas.resize(np.maximum((sizes * side + longer // 2) // longer, 1), steps.BILINEAR, antialias=True)


def _run_in(planes: Array) -> tuple[int, int] | None:
    """The edge at which a volume's planes begin in their source, and their direction. None if they are not in a row."""
    places = np.flatnonzero(planes >= 0)  # the others are padding
    for step in (1, -1):
        if len(firsts := set((planes[places] - step * places).tolist())) == 1:
            return firsts.pop() + (step < 0), step
    return None


def _pictures_in(pixels: Pixels, frames: int | None = None, is_traced: bool = True) -> list[Picture | None]:
    """The picture file behind each image of a column, or None for one without. It is empty if none has a file."""
    is_traced = is_traced and frames is None
    if isinstance(pixels, MixedPixels):
        columns = [_pictures_in(one, frames, is_traced) or [None] * len(one.sizes) for one in pixels.columns]
        found = [picture for column in columns for picture in column]
        return [found[place] for place in pixels.places.tolist()] if any(found) else []
    if not isinstance(pixels, KeptPictures):
        return []
    return [Picture(data, pixels.turned, is_traced) if data else None for data in pixels.source.tolist()]


def _is_stored(image: ImageDraft) -> bool:
    """Whether all images of a field come from picture files whose bytes are at hand."""

    def plain(pixels: Pixels) -> bool:
        if isinstance(pixels, MixedPixels):
            return all(map(plain, pixels.columns))
        return isinstance(pixels, KeptPictures)

    return image.field.frames is None and plain(image.pixels)


def _are_turned(pixels: Pixels) -> Array:
    """Whether each picture was turned by its EXIF orientation, so that a copy of its file would give other pixels."""
    if isinstance(pixels, MixedPixels):
        turned: Array = np.concatenate(list(map(_are_turned, pixels.columns)))[pixels.places]
        return turned
    assert isinstance(pixels, KeptPictures)
    return np.asarray(pixels.orientations() != 1)


def _shapes_in(column: Any) -> set[tuple[int, ...]]:
    if isinstance(column, np.ndarray):
        return {column.shape[1:]}
    present = (value for value in column if value is not None)
    return {(len(value),) if isinstance(value, list) else getattr(value, "shape", ()) for value in present}


def _is_from_pictures(dataset: Dataset, name: str) -> bool:
    """Whether a field's pixels are those of picture files, even if a cache holds them decoded."""
    if (declared := dataset.fields[name]).encoded or not declared.has_pixels:
        return declared.encoded
    traces = dataset.trace(spread(len(dataset), _FILES_TRIED), name)
    return any((stored := trace.dataset.field(trace.name or "")) and stored.encoded for trace in traces)


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _elsewhere(origin: tuple[str, int], dataset: Dataset, ops: Sequence[Op], *arguments: Any) -> ExportFeed:
    """Unpickle a feed in another process. Files that it cannot see are an error, so they are not skipped as damaged."""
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
    return ExportFeed(dataset, ops, *arguments)
