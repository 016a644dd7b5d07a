"""A plan's steps on one row of pixels: the walk back through its warps, its value steps, and the write.

A row has a plane for each channel. Nothing uses fastmath, since NaN must stay NaN. Kernels finish a row through a
pointer: linked in, that code would be compiled again with each of them, for seconds each time.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpudata.backends.cpu.conversion import FLOAT32, ITEMSIZES, write, write_float32
from gpudata.backends.cpu.pointers import address_for, call_at
from gpudata.backends.cpu.values import fill, linear_step, other_step
from gpudata.plans.steps import (
    BORDER,
    CLIP,
    ERASE,
    FILL,
    FILTER,
    MATRIX,
    NEAREST,
    NOISE,
    OPERATION,
    RECTANGLE,
    REFLECT,
    SHIFT_SCALE,
    WARP,
)
from indexers.base.arena import Array
from indexers.base.intrinsics import array_at
from indexers.base.jit import inline, routine

UNSTOPPED = -1


@routine
def trace(steps: Array, y: int, x: int, down: bool, ys: Array, xs: Array, stops: Array) -> bool:
    """Follow the pixels from (y, x) on, downwards or to the right, to positions in the first step's input.

    `stops` gets the place of the step that fills each pixel. Such a pixel's position is still held within bounds.
    It returns whether any step can fill one.
    """
    count, may_fill = len(stops), False
    for i in range(count):
        along = np.float64(np.int32(i))
        ys[i], xs[i], stops[i] = y + 0.5 + along * down, x + 0.5 + along * (not down), UNSTOPPED
    for place in range(len(steps) - 1, -1, -1):
        step = steps[place]
        warps = step[OPERATION] == WARP
        if warps:
            m0, m1, m2 = step[MATRIX], step[MATRIX + 1], step[MATRIX + 2]
            m3, m4, m5 = step[MATRIX + 3], step[MATRIX + 4], step[MATRIX + 5]
            for i in range(count):
                ys[i], xs[i] = m0 * ys[i] + m1 * xs[i] + m2, m3 * ys[i] + m4 * xs[i] + m5
        if fills(step):
            may_fill = True
            top, left, bottom, right = step[RECTANGLE], step[RECTANGLE + 1], step[RECTANGLE + 2], step[RECTANGLE + 3]
            for i in range(count):
                inside = (ys[i] >= top) & (ys[i] < bottom) & (xs[i] >= left) & (xs[i] < right)
                stops[i] = max(stops[i], place if inside != warps else UNSTOPPED)
        if warps:
            _confine(step, 0, ys, count)
            _confine(step, 1, xs, count)
    return may_fill


@inline
def fills(step: Array) -> bool:
    operation = step[OPERATION]
    return bool(operation == ERASE or operation == NOISE or (operation == WARP and step[BORDER] == FILL))  # noqa: SIM109


@routine
def _confine(step: Array, axis: int, positions: Array, count: int) -> None:
    low, high = step[RECTANGLE + axis], step[RECTANGLE + 2 + axis]
    if step[BORDER] >= REFLECT:
        inset = 0.5 if step[BORDER] == REFLECT else 0.0
        mirror, span = low + inset, max(high - low - 2 * inset, 0.5)
        for i in range(count):
            distance = positions[i] - mirror
            positions[i] = mirror + abs(distance - 2 * span * np.rint(distance / (2 * span)))
    if step[FILTER] <= NEAREST:  # a filter goes up to the very edge, since its weights change on the way there
        low, high = low + 0.5, high - 0.5
    snaps = step[FILTER] == NEAREST
    for i in range(count):
        positions[i] = min(max(np.floor(positions[i]) + 0.5 if snaps else positions[i], low), high)


@routine
def all_steps(steps: Array, planes: Array, channels: int, width: int, stops: Array, y: int, x: int) -> None:
    """Take the row that starts at output pixel (y, x) through the steps."""
    for place in range(len(steps)):
        step = steps[place]
        operation = step[OPERATION]
        if operation == SHIFT_SCALE or operation == CLIP:  # noqa: SIM109
            linear_step(step, planes, channels, width)
        elif fills(step):
            fill(step, planes, channels, width, stops, place, y, x)
        elif operation > WARP:
            other_step(step, planes, channels, width, y, x)


class Pass(NamedTuple):
    """One pass over a column of images. The arrays but `table` have a row for each image, or for each stage of one."""

    table: Array  # the steps of one image after another
    spans: Array  # where a row's steps start and stop in that
    regions: Array  # (top, left, height, width) of the source that the rasters show
    areas: Array  # the same for what is to be made of the last step's output
    addresses: Array  # where that goes
    channel_strides: Array  # how many values lie between its channels, if they come first
    finisher: int
    source_code: int
    source_channels: int
    channels: int
    out_code: int
    out_channels: int
    channels_first: bool
    streams: bool  # whether the output is too large to be still in the cache when it is used


def blank_pass() -> Pass:
    """A pass without rows, which has the types to compile for."""
    boxes = np.empty((0, 4), np.int64)
    return Pass(np.empty((0, 0)), boxes, boxes, boxes, boxes.ravel(), boxes.ravel(), 0, 0, 0, 0, 0, 0, False, False)


@functools.cache
def finisher(dtype: np.dtype[Any], common: bool) -> int:
    """The address for `Pass.finisher`. The `common` one only scales, clips and writes float32, and compiles sooner."""
    work, planes = blank_pass(), np.empty((0, 0), dtype)
    return address_for(_finish_common if common else _finish_any, work, 0, 0, planes, work.addresses, planes.ravel())


@inline
def finish_row(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    """Run the value steps on line `y` of a `row`, and write it. `stops` marks its fills, and `pixels` is scratch."""
    call_at(work.finisher, (work, row, y, planes, stops, pixels))  # a kernel would count references to all of these


@routine
def _finish_common(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    for place in range(work.spans[row, 0], work.spans[row, 1]):
        linear_step(work.table[place], planes, work.channels, work.areas[row, 3])
    for run in range(_arrange(work, row, planes, pixels)):
        values, count, address = _run(work, row, y, run, planes, pixels)
        write_float32(values, count, address, work.streams)


@routine
def _finish_any(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    steps, area = work.table[work.spans[row, 0] : work.spans[row, 1]], work.areas[row]
    all_steps(steps, planes, work.channels, area[3], stops, area[0] + y, area[1])
    for run in range(_arrange(work, row, planes, pixels)):
        values, count, address = _run(work, row, y, run, planes, pixels)
        if work.out_code == FLOAT32 and values.itemsize == 4:
            write_float32(array_at(values.ctypes.data, count, np.float32), count, address, work.streams)
        else:
            write(values, count, address, work.out_code)


@inline
def _arrange(work: Pass, row: int, planes: Array, pixels: Array) -> int:
    """Put the channels side by side in `pixels` if the output has them so. Gives the count of runs to write."""
    channels, width = work.out_channels, work.areas[row, 3]
    if work.channels_first or channels == 1:
        return channels
    if channels == 3:  # a constant stride lets LLVM use shuffles
        red, green, blue = planes[0], planes[1], planes[2]
        for x in range(width):
            at = np.uint64(3 * x)
            pixels[at], pixels[at + np.uint64(1)], pixels[at + np.uint64(2)] = red[x], green[x], blue[x]
    else:
        for x in range(width):
            for channel in range(channels):
                pixels[x * channels + channel] = planes[channel, x]
    return 1


@inline
def _run(work: Pass, row: int, y: int, run: int, planes: Array, pixels: Array) -> tuple[Array, int, int]:
    """Values that lie together in the output, their count, and their address."""
    planar = work.channels_first or work.out_channels == 1
    count = work.areas[row, 3] * (1 if planar else work.out_channels)
    address = work.addresses[row] + (run * work.channel_strides[row] + y * count) * ITEMSIZES[work.out_code]
    return planes[run] if planar else pixels, count, address
