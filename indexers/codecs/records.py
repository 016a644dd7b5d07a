"""The records that describe stored arrays to the kernels of both back ends.

All their fields take eight bytes, so a device can read them as C structs.
"""

from typing import Any

import numpy as np


def _record(integers: str, *others: tuple[str, str]) -> np.dtype[Any]:
    return np.dtype([*((name, "i8") for name in integers.split()), *others])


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


# An image in a file. Its values lie row by row from `offset` on, or column by column if `transposed`; each pixel's
# channels together if `interleaved`, else a channel at a time. Unless it is `plain`, only its format can read it.
IMAGE = _record("height width channels offset plain transposed interleaved", *CONVERSION)

# A region in `RawPixels.data`. Its value (y, x, c) is at byte
# `offset + (y * row_stride + x * column_stride + c * channel_stride) * itemsize`. Offsets are multiples of 64.
REGION = _record("height width channels offset row_stride column_stride channel_stride", *CONVERSION)

# An output of this size will have left the cache before it is used, so it is streamed: written around the cache.
STREAM_BYTES = 2**22
STRIP_BYTES = 2**17  # read at a time where bytes must be converted or picked out, so that they are still in cache

# How a tile's integers I stand for floats, with R from the table of random numbers:
NOT_QUANTISED = 0
NO_DITHER = 1  # I * scale + zero
DITHER_1 = 2  # (I - R + 0.5) * scale + zero
DITHER_2 = 3  # the same, but EXACT_ZERO is 0.0
EXACT_ZERO = -2147483646

# A region, delivered as (channels, height, width). Its tiles decode to integers of `bytepix` bytes (unsigned if 1),
# coded `block` at a time. These become the stored values of `itemsize` bytes: by a cast, or as floats by a
# `quantisation`, worked out in float64. The CONVERSION fields then apply, with no swap.
RICE_REGION = _record("height width channels bytepix block quantisation", *CONVERSION)

# A tile under `regions[region]`, and row `number` of its file's table. It is `data[start:end]` and holds
# (depth, height, width) pixels. The first belongs at (channel, top, left) of the region; any may lie outside it.
# A quantised tile has its own `scale` and `zero`; `null` gives NaN; `seed` is as `dither_table` says.
# A piece of a tile may start at a seek point, after `skipped` pixels: its code then begins `bit` bits after `start`,
# with the block that follows the value `last`. Otherwise all three are 0.
TILE = _record(
    "region number start end depth height width channel top left null seed skipped bit last",
    ("scale", "f8"),
    ("zero", "f8"),
)

# Where a file keeps its tiles. Columns are byte offsets in a row of its table, or -1 where the header gives the value.
TILING = _record(
    "table_offset row_nbytes heap_offset heap_nbytes planes tile_depth tile_height tile_width "
    "bytepix block quantisation data_column wide_pointers scale_column zero_column null_column null seed",
    ("scale", "f8"),
    ("zero", "f8"),
)

RANDOM_COUNT = 10_000
PADDING = 8  # bytes of `data` after the last tile, so that words can be loaded from any tile's end
