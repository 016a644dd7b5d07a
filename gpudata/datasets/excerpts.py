"""What tiles and cut-outs share: samples that are rectangles of one size, taken from another dataset's images."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Omissions, Places, Reading, Wrapper
from gpudata.datasets.columns import (
    Columns,
    HeldRegions,
    decoded_regions,
    depths_of,
    interleaved,
    raster_as_array,
    sample_sizes,
)
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.headers import Headers
from gpudata.fields import Field
from indexers.base.arena import Arena, Array, address_of
from indexers.base.errors import warn
from indexers.codecs import wcs
from indexers.codecs.cards import Cards
from indexers.contract import Pixels, Rasters, Stored
from indexers.storage.urls import scrub

_PIXELS_AT_ONCE = 2**24  # of the images that are measured in one read, since a record is read whole
_NO_ROW = -1


def image_sizes(dataset: Dataset, caller: str) -> dict[str, Array]:
    """The (height, width), or (depth, height, width), of each sample in each image field. No pixel is decoded."""
    if not isinstance(dataset, Dataset):
        raise TypeError(f"{caller} takes a dataset, such as gd.open(source), not {scrub(repr(dataset)):.60}")
    dataset.check_fixed()
    images = {name: field for name, field in dataset.fields.items() if field.has_pixels}
    if not images or not len(dataset):
        raise ValueError(f"{caller} finds no image in {dataset!r}. Declare one with gd.Image")
    for name, field in dataset.fields.items():
        if field.kind == "boxes" or field.has_instances:
            raise ValueError(
                f"{caller} cannot cut {name!r}, which has an entry for each object. Leave it out with select"
            )
        if field.has_pixels and field.axes is None:
            raise ValueError(f'{caller} needs the axes of {name!r}, which is {field}: declare gd.Image(axes="CHW")')
    # Every sample is measured, since the shape of a field may be that of its first few.
    chunks: list[dict[str, Array]] = []
    start, count = 0, 1
    while start < len(dataset):
        columns = dataset.read(np.arange(start, min(start + count, len(dataset))), list(images), Reading())
        chunks.append({name: sample_sizes(columns[name], field) for name, field in images.items()})
        pixels = sum(int(sizes.prod(axis=1).max()) for sizes in chunks[-1].values())
        start, count = start + count, max(1, min(4 * count, _PIXELS_AT_ONCE // pixels))
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in images}


def lengths(given: int | Sequence[int], sides: int, option: str, least: int) -> Array:
    """An option as a whole number for each side. One number serves all sides, and two stay two for a volume."""
    numbers = np.ravel(given)
    if numbers.dtype.kind not in "iu" or len(numbers) not in (1, 2, sides) or numbers.min() < least:
        raise ValueError(f"{option} must be one or {sides} whole numbers of pixels, at least {least}, not {given!r}")
    return np.array(numbers.repeat(sides) if len(numbers) == 1 else numbers, np.int64)


def with_all_planes(size: Array, name: str, sizes: Array) -> Array:
    """The size itself, or with the whole depth before it if it is flat and the `sizes` are those of volumes."""
    if len(size) == sizes.shape[1]:
        return size
    if (sizes[:, 0] != sizes[0, 0]).any():
        raise ValueError(f"the volumes of {name!r} differ in depth, and so would their parts. Give tiles three sizes")
    return np.append(sizes[0, 0], size)


def fills_of(dataset: Dataset, fill: float, mask_fill: float) -> dict[str, float]:
    """The value past an edge for each image and mask."""
    fields = dataset.fields.items()
    return {name: mask_fill if field.kind == "mask" else fill for name, field in fields if field.has_pixels}


def fill_option(field: Field) -> str:
    """The name of the option that fills a field."""
    return "mask_fill" if field.kind == "mask" else "fill"


def holds(dtype: np.dtype[Any], fill: float) -> bool:
    """Whether pixels of a dtype can have this value."""
    with np.errstate(invalid="ignore"):
        return dtype.kind not in "biu" or bool(np.array(fill).astype(dtype) == fill)


def follow_header(cards: Cards, field: Field, corner: Array, steps: Array, shape: tuple[int, ...]) -> str:
    """The header of an array that begins at a `corner` of its source, and whose pixels are `steps` times as large."""
    if not cards.entries:
        return ""
    cards = Cards(str(cards))
    cards.remove(wcs.STATISTICS)
    to_source = np.array([[steps[-2], 0, corner[-2]], [0, steps[-1], corner[-1]], [0, 0, 1]], np.float64)
    if not wcs.follow(cards, to_source if field.channels_first else None):
        warn("the WCS is tied to the pixels of the whole image, so it is dropped from the header of each part.")
    elif len(corner) == 3:
        wcs.follow_planes(cards, int(corner[0]), float(steps[0]))
    wcs.set_shape(cards, shape)
    return str(cards)


class Excerpts(Wrapper, Dataset):
    """Rectangles of the images of `base`, each with the other fields of its sample there.

    sizes: of the rectangles in each image field.
    fills: the value of what lies past an edge, in each of them.
    """

    def __init__(self, base: Dataset, sizes: Mapping[str, Array], fills: Mapping[str, float]) -> None:
        self.base, self._sizes, self._fills = base, sizes, fills
        self.fields = {
            name: replace(field, shape=field.shape_at(*sizes[name].tolist()), encoded=False, reduce=False)
            if name in sizes
            else field
            for name, field in base.fields.items()
        }

    @abstractmethod
    def _corners(self, name: str, indices: Array) -> Array:
        """The first pixel of each rectangle in an image field. It may lie outside."""

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        owners, places = np.unique(self._in_base(indices), return_inverse=True)
        columns = self._read_base(indices, owners, names, reading)
        return {
            name: _ExcerptPixels(
                column, len(owners), places, self._corners(name, indices), self._sizes[name], self._fills[name]
            )
            if isinstance(column, Pixels)
            else interleaved([column], places)
            for name, column in columns.items()
        }

    def field(self, name: str) -> Field | None:
        field = super().field(name)
        return field if name in self.fields or field is None or not field.has_pixels else None

    def places(self, indices: Array) -> Places:
        owners = self._in_base(indices)
        return replace(self.base.places(owners), series=owners, positions=indices, whole_files=False, times=None)

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        if name not in self._sizes:
            return super().headers(name, indices, reading)
        reader, field = Headers(self.base, [name]), self.fields[name]
        if not (reader.names and len(indices)):
            return [] if reader.names else None
        owners, places = np.unique(self._in_base(indices), return_inverse=True)
        found = reader.read(owners, reading).get(name) or [Cards()] * len(owners)
        shape = field.shape_at(*self._sizes[name].tolist())
        corners = zip(places.tolist(), self._corners(name, indices), strict=True)
        return [follow_header(found[place], field, corner, np.ones(3), shape) for place, corner in corners]

    def omissions(self) -> Omissions:
        found = self.base.omissions()  # what the fields leave is as large as the whole image, and cannot be cut
        rare = {start: own._replace(wanted=False) for start, own in found.rare.items()}
        return Omissions([*found.unchosen, *found.hdus], found.unread, rare=rare)

    def is_as_stored(self) -> bool:
        return False

    def _read_base(self, indices: Array, owners: Array, names: Sequence[str], reading: Reading) -> Columns:
        """The columns of the samples that the rectangles at `indices` lie in."""
        return self.base.read(owners, names, reading)


class _ExcerptPixels(Pixels):
    """A rectangle at each of `corners`, from sample `places[k]` of a source with `count` samples.

    A region inside its image is read as the source's own, so it costs what a crop does, on any device.
    """

    def __init__(self, source: Pixels, count: int, places: Array, corners: Array, size: Array, fill: float) -> None:
        self._source, self._fill, self.dtype, self.channels = source, fill, source.dtype, source.channels
        depths, depth = depths_of(source), math.prod(size[:-2].tolist())
        volumes = np.arange(len(depths)).reshape(count, -1)[places, :, np.newaxis]  # a sample has one for each frame
        planes = corners[:, :-2].sum(axis=1).reshape(-1, 1, 1) + np.arange(depth)
        rows = np.where(planes < depths[volumes], (depths.cumsum() - depths)[volumes] + planes, _NO_ROW)
        self._rows, self._corners = rows.ravel(), corners[:, -2:].repeat(rows[0].size, axis=0)
        self.sizes = np.tile(size[-2:], (rows.size, 1))
        self.depths = None if source.depths is None else np.full(volumes.size, depth)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        rows, wanted, there = self._in_source(rows, regions)
        is_inside, found = (wanted == there).all(axis=1), []
        if (inside := np.flatnonzero(is_inside)).size:
            found = self._source.read(rows[inside], there[inside], arena)
            for stored in found:
                stored.picks = inside[stored.picks]
        if (outside := np.flatnonzero(~is_inside)).size:
            found.append(self._filled(outside, rows[outside], wanted[outside], there[outside], arena))
        return found

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        rows, wanted, there = self._in_source(rows, regions)
        return self._source.read_into(rows, there, out, arena, flips) if (wanted == there).all() else None

    def _in_source(self, rows: Array, regions: Array) -> tuple[Array, Array, Array]:
        """The source's rows, the regions in them, and the part of each that lies in its image."""
        own, firsts = self._rows[rows], regions[:, :2] + self._corners[rows]
        sizes = np.where(own[:, np.newaxis] == _NO_ROW, 0, self._source.sizes[own])
        starts, stops = firsts.clip(0, sizes), (firsts + regions[:, 2:]).clip(0, sizes)
        return own, np.hstack((firsts, regions[:, 2:])), np.hstack((starts, stops - starts))

    def _filled(self, picks: Array, rows: Array, wanted: Array, there: Array, arena: Arena) -> Stored:
        """Regions that reach past an edge, decoded onto a background of the fill value."""
        heights, widths, itemsize = wanted[:, 2], wanted[:, 3], self.dtype.itemsize
        counts = heights * widths * self.channels
        ground = arena.take(int(counts.sum()) * itemsize).view(self.dtype)
        ground[:] = self._fill
        addresses = address_of(ground) + (counts.cumsum() - counts) * itemsize
        table = np.column_stack((addresses, widths, np.ones_like(widths), heights * widths))
        some, read = np.flatnonzero(there[:, 2:].all(axis=1)), list[int]()
        if some.size:
            for pick, part in decoded_regions(self._source, rows[some], there[some], Arena(), read.append):
                k = some[pick]
                top, left = there[k, :2] - wanted[k, :2]
                whole = raster_as_array(table[k].tolist(), (int(heights[k]), int(widths[k]), self.channels), self.dtype)
                whole[top : top + part.shape[0], left : left + part.shape[1]] = part
        return HeldRegions(picks, Rasters(table, ground), sum(read))
