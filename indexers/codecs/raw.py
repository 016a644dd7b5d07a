"""Regions of uncompressed images, and regions that were decoded on the host."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from indexers.base.arena import ALIGNMENT, Arena, Array, Bytes, address_of
from indexers.base.axes import places_in_box
from indexers.codecs.records import REGION, STRIP_BYTES
from indexers.contract import Rasters, Stored
from indexers.storage.files import FileSet, run_on

_WIDEST_GAP = 2**17  # between lines in a store: beyond it, a request for each costs less than the bytes between


@dataclass
class RawPixels(Stored):
    """Regions as they are stored, end to end in one piece of an arena. `dtype` is what they all convert to."""

    codec = "raw"

    picks: Array
    data: Bytes
    table: Array  # of REGION
    dtype: np.dtype[Any]
    bytes_read: int

    @classmethod
    def read(
        cls, files: FileSet, numbers: Array, images: Array, regions: Array, picks: Array, dtype: Any, arena: Arena
    ) -> Self:
        from indexers.codecs.raw_kernels import lay_out

        table = images.copy().view(REGION)
        data = arena.take(lay_out(images, regions, table))
        starts, flips = table["offset"].copy(), np.zeros((len(table), 2), bool)
        nbytes = _read(files, numbers, images, regions, flips, data, starts, 0, arena.take(2 * STRIP_BYTES))
        return cls(picks, data, table, dtype, nbytes)

    @property
    def nbytes(self) -> int:
        return self.bytes_read

    def decode(self, arena: Arena) -> Rasters:
        from indexers.codecs.raw_kernels import convert_regions

        growth = self.dtype.itemsize // int(self.table["itemsize"].min(initial=self.dtype.itemsize))
        out = self.data if growth == 1 else arena.take(growth * len(self.data))
        rasters = np.empty((len(self.table), 4), np.int64)
        convert_regions(self.table, self.data, out, growth, rasters)
        return Rasters(rasters, out)


def read_plain_into(
    files: FileSet, numbers: Array, images: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
) -> int:
    """Read regions of one size straight into `out`, converted and flipped, and give the bytes read."""
    flips = np.zeros((len(regions), 2), bool) if flips is None else flips
    data, starts = places_in(out, regions, int(images["channels"][0]))
    return _read(files, numbers, images, regions, flips, data, starts, out.itemsize, arena.take(2 * STRIP_BYTES))


def read_plain_box(
    files: FileSet, number: int, image: np.void, shape: tuple[int, ...], key: tuple[slice, ...], dtype: np.dtype[Any]
) -> tuple[Array, int]:
    """The values under a slice for each axis of an array in C order, and the bytes read for them.

    `image` has the array's offset in the file, and says how its values are converted.
    """
    out = np.empty([part.stop - part.start for part in key], dtype)
    last = max((axis for axis, length in enumerate(shape) if out.shape[axis] < length), default=0)
    down, along = max(last - 1, 0), max(last, 1)  # the axes after these are whole, and are read as channels
    planes = places_in_box(shape[:down], key[:down]).ravel()
    images = np.full(len(planes), image)
    images["height"], images["width"], images["channels"] = shape[down], shape[along], math.prod(shape[along + 1 :])
    images["transposed"], images["interleaved"] = 0, 1
    images["offset"] += planes * (math.prod(shape[down:]) * image["itemsize"])
    regions = np.tile([key[down].start, key[along].start, out.shape[down], out.shape[along]], (len(planes), 1))
    numbers = np.full(len(planes), number)
    return out, read_plain_into(files, numbers, images, regions, out.reshape(len(planes), -1), Arena())


def _read(files: FileSet, numbers: Array, images: Array, regions: Array, *arguments: object) -> int:
    """Call `read_regions`. The bytes of objects and of compressed members are brought into memory for it first."""
    from indexers.codecs.raw_kernels import read_regions

    if not (len(numbers) and (files.remote or files.are_compressed(numbers))):
        if files.holders is not files:
            (numbers, offsets), images = files.locate(numbers), images.copy()
            images["offset"] += offsets
        return files.holders.run(read_regions, numbers, images, regions, *arguments)
    data, images, regions = _fetch_regions(files, numbers, images, regions)
    run_on(data, read_regions, len(numbers), images, regions, *arguments)
    return len(data)


def _fetch_regions(files: FileSet, numbers: Array, images: Array, regions: Array) -> tuple[Bytes, Array, Array]:
    """The lines under some regions, fetched or expanded, with images and regions that refer to those bytes."""
    images, regions = images.copy(), regions.copy()
    rows, nbytes = [], 0
    for number, image, region in zip(numbers.tolist(), images, regions, strict=True):
        ranges = _narrow(image, region)
        image["offset"] = nbytes
        rows.append(np.column_stack((np.full(len(ranges), number), ranges)))
        nbytes += int(ranges[:, 1].sum())
    owners, offsets, sizes = np.ascontiguousarray(np.concatenate(rows).T)
    data = np.empty(nbytes, np.uint8)
    files.read_ranges(owners, offsets, sizes, data, sizes.cumsum() - sizes)
    return data, images, regions


def _narrow(image: np.void, region: Array) -> Array:
    """Cut an image down to what is to be fetched for a region, and give the offsets and sizes of that."""
    sides, (down, along) = ("height", "width"), (1, 0) if image["transposed"] else (0, 1)
    whole = np.array([image["height"], image["width"]])
    if (region[:2] < 0).any() or (region[2:] < 1).any() or (region[2:] > whole - region[:2]).any():
        raise ValueError("a region is empty or outside its image")
    planes, pixel = (1, image["channels"]) if image["interleaved"] else (image["channels"], 1)
    pixel_bytes = int(pixel * image["itemsize"])
    line_bytes, lines = int(whole[along]) * pixel_bytes, int(region[2 + down])
    offsets = image["offset"] + (np.arange(planes) * whole[down] + region[down]) * line_bytes
    size = lines * line_bytes
    region[down], image[sides[down]] = 0, lines
    if line_bytes - region[2 + along] * pixel_bytes > _WIDEST_GAP:
        offsets = (offsets[:, None] + np.arange(lines) * line_bytes + region[along] * pixel_bytes).ravel()
        size = int(region[2 + along]) * pixel_bytes
        region[along], image[sides[along]] = 0, region[2 + along]
    return np.column_stack((offsets, np.full(len(offsets), size)))


def places_in(out: Array, regions: Array, channels: int) -> tuple[Bytes, Array]:
    """`out` as bytes, and where each region starts in it."""
    step = out.nbytes // len(regions)
    sizes = {height * width * channels * out.itemsize for _, _, height, width in regions.tolist()}
    if len(out) != len(regions) or sizes != {step} or not step:
        raise ValueError(f"the regions do not fill an array of shape {out.shape}")
    return np.frombuffer(out, np.uint8), np.arange(0, out.nbytes, step)


def aligned(nbytes: Any) -> Any:
    """A size, or an array of sizes, rounded up to the arena's alignment."""
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@dataclass
class DecodedPixels(Stored):
    """Regions that had to be decoded on the host to be read at all."""

    codec = "array"

    picks: Array
    crops: list[Array]  # (channels, height, width), with any strides
    bytes_read: int

    @property
    def nbytes(self) -> int:
        return self.bytes_read

    def decode(self, arena: Arena) -> Rasters:
        rows = []
        for crop in self.crops:
            channel, row, column = (max(stride // crop.itemsize, 1) for stride in crop.strides)
            rows.append((address_of(crop), row, column, channel))
        return Rasters(np.array(rows, np.int64).reshape(-1, 4), self.crops)
