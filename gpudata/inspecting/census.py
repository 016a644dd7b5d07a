"""Counting what one field holds: shapes, labels, NaN and oddities. The counts of chunks add up."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from gpudata.datasets.columns import depths_of, raster_as_array, sample_sizes
from gpudata.datasets.encoded import as_files
from gpudata.fields import Field
from gpudata.inspecting import overview
from gpudata.inspecting.chunks import CHUNK_BYTES
from gpudata.inspecting.overview import arrays_in
from indexers.base.arena import Arena, Array
from indexers.codecs.jpeg import markers
from indexers.codecs.pictures.headers import extras_in, read_jpeg_orientation
from indexers.codecs.pictures.readers import PictureFile
from indexers.contract import Pixels

_JPEG_COLOURS = {1: "grey", 4: "CMYK"}  # by count of components
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_PNG_COLOURS = {0: "grey", 3: "palette", 4: "grey with alpha", 6: "alpha"}
_PNG_COLOUR_AT = 25
_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "gif": "GIF", "bmp": "BMP", "webp": "WEBP", "avif": "AVIF"}
_FORMATS |= {"tif": "TIFF", "tiff": "TIFF"}

Key = TypeVar("Key", bound=Hashable)

EXAMPLES = 5
MISSING = "missing"
_COUNTED_AT_ONCE = 2**22  # values, since NumPy widens them to count them
_MOST_LABELS = 2**17  # more different values than this are no classes
_LABEL_NAME = re.compile(r"label|(^|[/_])(class|classes|category|target|y)(_?ids?|_train|_test)?$", re.IGNORECASE)


def picture_traits(file: PictureFile, path: str | None, is_mask: bool) -> tuple[str, list[str]]:
    """A sound picture's format, and what is unusual about it.

    We read all of that, but other tools may treat it otherwise. `path` is that of its own file, if it has one.
    """
    odd: list[str | None] = []
    if file.format == "JPEG":
        data = file.read(0, file.size)
        _, frame, *_, components = markers.read_frame(data)
        colour, orientation = _JPEG_COLOURS.get(components), read_jpeg_orientation(data)
        odd += ["progressive" if frame in _PROGRESSIVE_FRAMES else None, "lossy mask" if is_mask else None]
    else:
        extras = extras_in(file, is_mask)
        colour, orientation = _colour_of(file, extras.alpha), extras.orientation
        odd.append("further frames" if extras.frames else None)
    odd += [None if is_mask else colour, "EXIF-rotated" if orientation != 1 else None]
    suffix = os.path.splitext(path or "")[1]
    if _FORMATS.get(suffix[1:].lower(), file.format) != file.format:
        odd.append(f"{file.format} named {suffix}")
    return file.format, [trait for trait in odd if trait]


def _colour_of(file: PictureFile, has_alpha: bool) -> str | None:
    if file.format == "PNG":
        return _PNG_COLOURS.get(file.read(_PNG_COLOUR_AT, 1)[0])
    return "grey or palette" if file.open().channels == 1 else "alpha" if has_alpha else None


class Occurrences(Generic[Key]):
    """How many samples have each key, and the indices of the first few."""

    def __init__(self) -> None:
        self.counts: Counter[Key] = Counter()
        self.examples: defaultdict[Key, list[int]] = defaultdict(list)

    def add(self, key: Key, indices: Sequence[int] | Array, count: int | None = None) -> None:
        if len(indices):
            self.counts[key] += len(indices) if count is None else count
            self.examples[key] += map(int, indices[: EXAMPLES - len(self.examples[key])])

    def update(self, other: "Occurrences[Key]") -> None:
        for key, count in other.counts.items():
            self.add(key, other.examples[key], count)


@dataclass
class Census:
    """What one field holds in some samples.

    labels: how often each value occurs; None for a field that holds no labels. floats: how many values were seen.
    """

    labels: Counter[int] | None
    shapes: Occurrences[tuple[int, ...]] = field(default_factory=Occurrences)
    formats: Occurrences[str] = field(default_factory=Occurrences)
    traits: Occurrences[str] = field(default_factory=Occurrences)
    floats: int = 0
    nans: int = 0

    @classmethod
    def empty(cls, name: str, described: Field, of_boxes: bool) -> "Census":
        named = described.kind == "value" and (of_boxes or described.classes or _LABEL_NAME.search(name))
        return cls(Counter() if described.dtype.kind in "biu" and (named or described.kind == "mask") else None)

    def update(self, other: "Census") -> None:
        self.shapes.update(other.shapes)
        self.formats.update(other.formats)
        self.traits.update(other.traits)
        self.floats, self.nans = self.floats + other.floats, self.nans + other.nans
        if self.labels is not None:
            self.labels.update(other.labels)
        self.labels = None if other.labels is None else self.labels
        self._give_up_many_labels()

    def count_values(self, column: Array | list[Any], dtype: np.dtype[Any], indices: Array) -> None:
        if isinstance(column, np.ndarray):
            self.shapes.add(column.shape[1:], indices)
            self._count_numbers(column, indices)
            return
        if set(map(type, column)) <= {bytes, str}:
            self.shapes.add((), indices)
            return
        for index, value in zip(indices.tolist(), column, strict=True):
            if value is None:
                self.traits.add(MISSING, [index])
                continue
            self.shapes.add((len(value),) if isinstance(value, list) else getattr(value, "shape", ()), [index])
            if (self.labels is not None or dtype.kind in "fc") and (arrays := list(arrays_in(value))):
                self._count_numbers(np.concatenate(arrays, axis=None)[np.newaxis], np.array([index]))

    def count_pixels(self, pixels: Pixels, described: Field, indices: Array) -> None:
        """Count the shapes, labels and NaN of images. Every pixel is decoded, so that any damage shows."""
        for index, size in zip(indices.tolist(), sample_sizes(pixels, described).tolist(), strict=True):
            self.shapes.add(described.shape_at(*size), [index])
        floats, nans, infinities = np.zeros((3, len(indices)), np.int64)
        volumes = np.arange(len(depths := depths_of(pixels))).repeat(depths)
        for row, part in _decoded_parts(pixels, wanted=pixels.dtype.kind == "f" or self.labels is not None):
            if self.labels is not None and part.dtype.kind in "biu":
                self.labels.update(_occurrences(part))
                self._give_up_many_labels()
            elif part.dtype.kind == "f":
                sample = volumes[row] // (described.frames or 1)
                floats[sample] += part.size
                if not np.isfinite(part).all():
                    nans[sample] += np.count_nonzero(np.isnan(part))
                    infinities[sample] += np.count_nonzero(np.isinf(part))
        self._count_gaps(indices, floats, nans, infinities)

    def count_pictures(
        self, pixels: Pixels, name: str, described: Field, indices: Array, own_path: Callable[[int], str | None]
    ) -> None:
        pictures = as_files(pixels, name)[:: described.frames]
        for index, file in zip(indices.tolist(), pictures, strict=True):
            kind, traits = picture_traits(file, own_path(index), described.kind == "mask")
            self.formats.add(kind, [index])
            for trait in traits:
                self.traits.add(trait, [index])

    def _give_up_many_labels(self) -> None:
        if self.labels is not None and len(self.labels) > _MOST_LABELS:
            self.labels = None

    def _count_numbers(self, rows: Array, indices: Array) -> None:
        if self.labels is not None and rows.dtype.kind in "biu":
            self.labels.update(_occurrences(rows))
        if rows.dtype.kind in "fc":
            within, floats = tuple(range(1, rows.ndim)), np.full(len(rows), rows[0].size)
            self._count_gaps(indices, floats, np.isnan(rows).sum(within), np.isinf(rows).sum(within))

    def _count_gaps(self, indices: Array, floats: Array, nans: Array, infinities: Array) -> None:
        """Count NaN and infinities, from arrays that have a count for each sample."""
        self.floats += int(floats.sum())
        self.nans += int(nans.sum())
        self.traits.add("some NaN", indices[(nans > 0) & (nans < floats)])
        self.traits.add("only NaN", indices[(nans > 0) & (nans == floats)])
        self.traits.add("infinite values", indices[infinities > 0])


def _occurrences(values: Array) -> Counter[int]:
    found = Counter[int]()
    flat = values.ravel()
    for first in range(0, flat.size, _COUNTED_AT_ONCE):
        block = flat[first : first + _COUNTED_AT_ONCE]
        if block.dtype == np.uint8:  # as most masks are, which would take long to sort
            counts = np.bincount(block)
            keys = np.flatnonzero(counts)
            counts = counts[keys]
        else:
            keys, counts = np.unique(block, return_counts=True)
        found.update(dict(zip(map(int, keys.tolist()), counts.tolist(), strict=True)))
    return found


def _decoded_parts(pixels: Pixels, wanted: bool) -> Iterator[tuple[int, Array]]:
    """Each image with its row, and a large one in several bands. All are decoded, even if they are not `wanted`."""
    nbytes, arena = pixels.sizes.prod(1) * pixels.channels * pixels.dtype.itemsize, Arena()
    small = np.flatnonzero(nbytes <= overview.BAND_BYTES)
    for rows in np.split(small, np.flatnonzero(np.diff(nbytes[small].cumsum() // CHUNK_BYTES)) + 1):
        regions = np.column_stack((np.zeros((len(rows), 2), np.int64), pixels.sizes[rows]))
        for stored in pixels.read(rows, regions, arena) if len(rows) else ():
            rasters = stored.decode(arena)
            if wanted:
                for row, raster in zip(rows[stored.picks].tolist(), rasters.table.tolist(), strict=True):
                    height, width = pixels.sizes[row].tolist()
                    yield row, raster_as_array(raster, (height, width, pixels.channels), pixels.dtype)
        arena.reset()
    for row in np.flatnonzero(nbytes > overview.BAND_BYTES).tolist():
        for band in overview.stored_bands(pixels, row):
            yield row, band
