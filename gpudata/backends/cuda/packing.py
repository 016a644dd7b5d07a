"""Copying decoded regions from anywhere in host memory into a slot, without gaps and without the GIL."""

import numpy as np

from indexers.arena import Array, Bytes
from indexers.arrays.conversion import copy
from indexers.compiled import routine
from indexers.pixels import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.words import array_at


@routine
def pack(views: Array, regions: Array, channels: int, itemsize: int, out: Bytes, starts: Array) -> None:
    """Copy each region to `out[starts[k]:]`, and give its view the strides that it has there."""
    for k in range(len(views)):
        view, height, width = views[k], regions[k, 2], regions[k, 3]
        down, across, deeper = view[ROW_STRIDE], view[COLUMN_STRIDE], view[CHANNEL_STRIDE]
        extent = (height - 1) * down + (width - 1) * across + (channels - 1) * deeper + 1
        source = array_at(view[ADDRESS], extent * itemsize, np.uint8)
        together = channels if deeper == 1 else 1  # channels that lie side by side stay so
        runs, run = (1, width * together) if across == together else (width, together)
        at = starts[k]
        for plane in range(channels // together):
            for y in range(height):
                for x in range(runs):
                    copy(source, (plane * deeper + y * down + x * across) * itemsize, out, at, run * itemsize)
                    at += run * itemsize
        view[ROW_STRIDE], view[COLUMN_STRIDE] = width * together, together
        view[CHANNEL_STRIDE] = 1 if deeper == 1 else height * width
