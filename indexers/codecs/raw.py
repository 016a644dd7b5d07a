"""Uncompressed pixels, and how stored values become delivered ones.

The tables here are arrays of records whose fields all take eight bytes, so a device can read them as C structs.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from indexers.base.arena import ALIGNMENT, Arena, Array, Bytes, address_of
from indexers.contract import Stored, Views
from indexers.storage.files import FileSet, run_on

# A stored value is `itemsize` bytes, to be reversed if `swap` is set. Then, by `conversion`:
KEEP = 0  # it is the delivered value
FLIP_SIGN = 1  # its top bit is inverted (FITS's way to store int8 and unsigned integers)
SCALE_INTEGER = 2  # it is a uint8, int16, int32 or int64, and gives float32 if itemsize <= 2, else float64
SCALE_FLOAT = 3  # it is a float32 or float64, and stays one
# Scaling is `value * scale + zero`, with each of the three and the product rounded to the delivered type: a fused
# multiply-add gives other bits than astropy. An integer equal to `blank` gives NaN if `has_blank` is set. An int64
# with scale 1 and zero 2^63 is rounded only once, as a uint64.
CONVERSION = [
    *((name, "i8") for name in ("itemsize", "swap", "conversion", "has_blank", "blank")),
    *((name, "f8") for name in ("scale", "zero")),
]


def record_type(integers: str, *others: tuple[str, str]) -> np.dtype[Any]:
    return np.dtype([*((name, "i8") for name in integers.split()), *others])


# An image in a file. Its values lie row by row from `offset` on, or column by column if `transposed`; each pixel's
# channels together if `interleaved`, else a channel at a time. Unless it is `plain`, only its format can read it.
IMAGE = record_type("height width channels offset plain transposed interleaved", *CONVERSION)

# A region in `RawPixels.data`. Its value (y, x, c) is at byte
# `offset + (y * row_stride + x * column_stride + c * channel_stride) * itemsize`. Offsets are multiples of 64.
REGION = record_type("height width channels offset row_stride column_stride channel_stride", *CONVERSION)

# An output of this size will have left the cache before it is used, so it is streamed: written around the cache.
STREAM_BYTES = 2**22
STRIP_BYTES = 2**17  # read at a time where bytes must be converted or picked out, so that they are still in cache


@dataclass
class RawPixels(Stored):
    """Regions as stored, without gaps, in one piece of an arena. `dtype` is what they all convert to."""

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

    def decode(self, arena: Arena) -> Views:
        from indexers.codecs.raw_kernels import convert_regions

        growth = self.dtype.itemsize // int(self.table["itemsize"].min(initial=self.dtype.itemsize))
        out = self.data if growth == 1 else arena.take(growth * len(self.data))
        views = np.empty((len(self.table), 4), np.int64)
        convert_regions(self.table, self.data, out, growth, views)
        return Views(views, out)


def read_plain_into(
    files: FileSet, numbers: Array, images: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
) -> int:
    flips = np.zeros((len(regions), 2), bool) if flips is None else flips
    data, starts = places_in(out, regions, int(images["channels"][0]))
    return _read(files, numbers, images, regions, flips, data, starts, out.itemsize, arena.take(2 * STRIP_BYTES))


def _read(files: FileSet, numbers: Array, images: Array, regions: Array, *arguments: object) -> int:
    from indexers.codecs.raw_kernels import read_regions

    if not (files.remote and len(numbers)):
        return files.run(read_regions, numbers, images, regions, *arguments)
    from indexers.storage.remote.files import fetch_regions

    data, images, regions = fetch_regions(files, numbers, images, regions)
    run_on(data, read_regions, len(numbers), images, regions, *arguments)
    return len(data)


def places_in(out: Array, regions: Array, channels: int) -> tuple[Bytes, Array]:
    """`out` as bytes, and where each region starts in it."""
    step = out.nbytes // len(regions)
    sizes = {height * width * channels * out.itemsize for _, _, height, width in regions.tolist()}
    if len(out) != len(regions) or sizes != {step} or not step:
        raise ValueError(f"the regions do not fill an array of shape {out.shape}")
    return np.frombuffer(out, np.uint8), np.arange(0, out.nbytes, step)


def aligned(nbytes: Any) -> Any:
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@dataclass
class DecodedPixels(Stored):
    """Regions that had to be decoded on the host to be read at all."""

    picks: Array
    crops: list[Array]  # (channels, height, width), with any strides
    bytes_read: int

    @property
    def nbytes(self) -> int:
        return self.bytes_read

    def decode(self, arena: Arena) -> Views:
        rows = []
        for crop in self.crops:
            channel, row, column = (max(stride // crop.itemsize, 1) for stride in crop.strides)
            rows.append((address_of(crop), row, column, channel))
        return Views(np.array(rows, np.int64).reshape(-1, 4), self.crops)
