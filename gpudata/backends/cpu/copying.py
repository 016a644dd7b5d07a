"""Crops, flips and quarter turns, which move bits and never compute. `like` is an array of unsigned words."""

import numpy as np

from gpudata.backends.cpu.finishing import Pass
from gpudata.backends.cpu.kernels import source_extent
from gpudata.plans.steps import MATRIX
from indexers.arena import Array
from indexers.compiled import routine
from indexers.pixels import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.words import array_at


@routine
def render_copy(work: Pass, views: Array, rows: Array, like: Array) -> None:
    channels = work.channels
    for k in range(len(rows)):
        row, view = rows[k], views[k]
        step, region, height, width = work.table[row, 0], work.regions[row], work.areas[row, 2], work.areas[row, 3]
        source = array_at(view[ADDRESS], source_extent(view, region, channels), like.dtype)
        out = array_at(work.addresses[row], height * width * channels, like.dtype)
        down = int(step[MATRIX]) * view[ROW_STRIDE] + int(step[MATRIX + 3]) * view[COLUMN_STRIDE]
        across = int(step[MATRIX + 1]) * view[ROW_STRIDE] + int(step[MATRIX + 4]) * view[COLUMN_STRIDE]
        corner = max(-down, 0) * (height - 1) + max(-across, 0) * (width - 1)
        side_by_side = not work.channels_first and across == channels and view[CHANNEL_STRIDE] == 1
        runs, count, stride = (1, width * channels, 1) if side_by_side else (channels, width, across)
        out_stride = 1 if work.channels_first else runs
        for y in range(height):
            for run in range(runs):
                at = (run * height + y) * width if work.channels_first else y * width * channels + run
                _copy(source, corner + y * down + run * view[CHANNEL_STRIDE], stride, out, at, out_stride, count)


@routine
def _copy(source: Array, start: int, stride: int, out: Array, at: int, out_stride: int, count: int) -> None:
    """The loops with constant strides vectorise."""
    if out_stride == 1 and stride == 1:
        for i in range(count):
            out[np.uint64(at + i)] = source[np.uint64(start + i)]
    elif out_stride == 1 and stride == -1:
        for i in range(count):
            out[np.uint64(at + i)] = source[np.uint64(start - i)]
    else:
        for i in range(count):
            out[np.uint64(at + i * out_stride)] = source[np.uint64(start + i * stride)]
