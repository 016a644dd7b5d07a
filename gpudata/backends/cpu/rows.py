"""A plan's steps on one row of pixels: the walk back through its warps, its value steps, and the write.

A row has a plane for each channel. Nothing uses fastmath, since NaN must stay NaN. Kernels finish a row through a
pointer: linked in, that code would be compiled again with each of them, for seconds each time.
"""

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from gpudata.backends.cpu.conversion import ITEMSIZES, write, write_float32
from gpudata.plans.steps import (
    ASINH,
    BORDER,
    CHANNELS,
    CLIP,
    CONTRAST,
    ERASE,
    FILL,
    FILL_NAN,
    FILTER,
    GREY_WEIGHTS,
    HUE,
    MATRIX,
    NEAREST,
    NOISE,
    OPERATION,
    PAIRS,
    RECTANGLE,
    REFLECT,
    ROUND,
    SATURATION,
    SHIFT_SCALE,
    SIGNED_LOG,
    VALID,
    WARP,
)
from gpudata.randomness import mix
from indexers.base.arena import Array
from indexers.base.jit import inline, intrinsic, routine

UNSTOPPED = -1

_HALF_ROOT_TWO_BITS = 0x3FE6A09E667F3BCD


@routine
def trace(steps: Array, y: int, x: int, down: bool, ys: Array, xs: Array, stops: Array) -> None:
    """Follow the pixels from (y, x) on, downwards or to the right, to positions in the first step's input.

    `stops` gets the place of the step that fills each pixel. Such a pixel's position is still held within bounds.
    """
    count = len(stops)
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
            top, left, bottom, right = step[RECTANGLE], step[RECTANGLE + 1], step[RECTANGLE + 2], step[RECTANGLE + 3]
            for i in range(count):
                inside = (ys[i] >= top) & (ys[i] < bottom) & (xs[i] >= left) & (xs[i] < right)
                stops[i] = max(stops[i], place if inside != warps else UNSTOPPED)
        if warps:
            _confine(step, 0, ys, count)
            _confine(step, 1, xs, count)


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
def scale_only(steps: Array, planes: Array, channels: int, width: int) -> None:
    """`all_steps` for plans that only normalise and clip, which most do. It compiles in a fraction of the time."""
    for place in range(len(steps)):
        for channel in range(channels):
            _linear_step(steps[place], channel, planes[channel], width)


@routine
def all_steps(steps: Array, planes: Array, channels: int, width: int, stops: Array, y: int, x: int) -> None:
    """Take the row that starts at output pixel (y, x) through the steps."""
    for place in range(len(steps)):
        step = steps[place]
        if step[OPERATION] == SATURATION:
            _saturate(planes[0], planes[1], planes[2], width, step[PAIRS])
        elif step[OPERATION] == HUE:
            _turn_hue(planes[0], planes[1], planes[2], width, step[PAIRS])
        else:
            for channel in range(channels):
                plane, a = planes[channel], planes.dtype.type(step[_pair(step, channel)])
                if step[OPERATION] == NOISE:
                    for i in range(width):
                        if stops[i] == place:
                            plane[i] = _noise(step[PAIRS], channel, y, x + i)
                elif fills(step):
                    for i in range(width):
                        plane[i] = a if stops[i] == place else plane[i]
                else:
                    _linear_step(step, channel, plane, width)
                    _other_step(step, channel, plane, width)


@inline
def _pair(step: Array, channel: int) -> int:
    return PAIRS + 2 * (channel if step[CHANNELS] > 1 else 0)


@routine
def _linear_step(step: Array, channel: int, plane: Array, width: int) -> None:
    real, pair = plane.dtype.type, _pair(step, channel)
    a, b = real(step[pair]), real(step[pair + 1])
    if step[OPERATION] == SHIFT_SCALE:
        for i in range(width):
            plane[i] = (plane[i] - a) * b
    elif step[OPERATION] == CLIP:
        for i in range(width):
            value = a if plane[i] < a else plane[i]
            plane[i] = b if value > b else value


@routine
def _other_step(step: Array, channel: int, plane: Array, width: int) -> None:
    real, pair, operation = plane.dtype.type, _pair(step, channel), step[OPERATION]
    a, b = real(step[pair]), real(step[pair + 1])
    if operation == CONTRAST:
        for i in range(width):
            plane[i] = b + (plane[i] - b) * a
    elif operation == FILL_NAN:
        for i in range(width):
            plane[i] = plane[i] if plane[i] == plane[i] else a
    elif operation == VALID:
        for i in range(width):
            plane[i] = real(plane[i] == plane[i])
    elif operation == ROUND:
        for i in range(width):
            plane[i] = np.rint(plane[i])
    elif operation == SIGNED_LOG:
        for i in range(width):
            plane[i] = math.copysign(_log1p(abs(plane[i] * step[pair])), plane[i])
    elif operation == ASINH:
        for i in range(width):
            size = abs(plane[i] * step[pair])
            excess = size if size > 1e100 else size * size / (1 + math.sqrt(1 + size * size))
            plane[i] = math.copysign(_log1p(size + excess), plane[i])


@inline
def _log1p(x: float) -> float:
    """log(1 + x) for x >= 0, to 12 digits. Unlike libm's, it vectorises."""
    whole = np.float64(1 + x)
    exponent = (whole.view(np.int64) - _HALF_ROOT_TWO_BITS) >> 52
    mantissa = np.int64(whole.view(np.int64) - (exponent << 52)).view(np.float64)
    s = x / (2 + x) if exponent == 0 else (mantissa - 1) / (mantissa + 1)
    z = s * s
    atanh = s * (1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z / 13))))))
    return float(np.int32(exponent) * math.log(2) + 2 * atanh) if x < math.inf else x


@inline
def _noise(seed: float, channel: int, y: int, x: int) -> float:
    """Box and Muller's transform of one hash."""
    bits = mix(mix(np.uint64(seed) + np.uint64(channel)) + np.uint64(y << 32 | x))
    radius, turn = (np.float64(bits >> np.uint64(32)) + 1) * 2.0**-32, np.float64(np.uint32(bits)) * 2.0**-32
    return math.sqrt(-2 * math.log(radius)) * math.cos(2 * math.pi * turn)


@routine
def _saturate(red: Array, green: Array, blue: Array, width: int, factor: float) -> None:
    real = red.dtype.type
    keep = real(factor)
    for i in range(width):
        r, g, b = red[i], green[i], blue[i]
        grey = r * real(GREY_WEIGHTS[0]) + g * real(GREY_WEIGHTS[1]) + b * real(GREY_WEIGHTS[2])
        red[i], green[i], blue[i] = grey + (r - grey) * keep, grey + (g - grey) * keep, grey + (b - grey) * keep


@routine
def _turn_hue(red: Array, green: Array, blue: Array, width: int, turns: float) -> None:
    real = red.dtype.type
    for i in range(width):
        r, g, b = red[i], green[i], blue[i]
        top = max(r, g, b)
        chroma = top - min(r, g, b)
        rise = g - b if top == r else b - r + real(2) * chroma if top == g else r - g + real(4) * chroma
        sixths = (rise / chroma if chroma > 0 else real(0)) + real(6 * turns)
        red[i] = top - chroma * _dip(sixths + real(5), red)
        green[i] = top - chroma * _dip(sixths + real(3), red)
        blue[i] = top - chroma * _dip(sixths + real(1), red)


@inline
def _dip(sixths: float, like: Array) -> float:
    """How far a channel lies under the brightest, as a share of the chroma."""
    real = like.dtype.type
    k = sixths - real(6) * np.floor(sixths * real(1 / 6))
    return max(real(0), min(k, real(4) - k, real(1)))  # type: ignore[no-any-return]


class Pass(NamedTuple):
    """One pass over a column of images. The arrays have a row for each."""

    table: Array  # the steps
    regions: Array  # (top, left, height, width) of the source that the rasters show
    areas: Array  # the same for what is to be made of the last step's output
    addresses: Array  # where that goes
    finisher: int
    source_code: int
    source_channels: int
    channels: int
    out_code: int
    out_channels: int
    channels_first: bool
    streams: bool  # whether the output is too large to be still in the cache when it is used
    fills: bool  # whether any step can fill a pixel
    plain: bool  # whether the only geometry is the first step's crops, flips and quarter turns


def blank_pass() -> Pass:
    """A pass without rows, which has the types to compile for."""
    table, boxes = np.empty((0, 0, 0)), np.empty((0, 4), np.int64)
    return Pass(table, boxes, boxes, boxes.ravel(), 0, 0, 0, 0, 0, 0, False, False, False, False)


@functools.cache
def finisher(dtype: np.dtype[Any], common: bool) -> int:
    """The address for `Pass.finisher`. The `common` one only scales, clips and writes float32, and compiles sooner."""
    work, planes = blank_pass(), np.empty((0, 0), dtype)
    signature = tuple(map(numba.typeof, (work, 0, 0, planes, work.addresses, planes.ravel())))
    function: Any = _finish_common if common else _finish_any
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def finish_row(_typing: Any, work: Any, _row: Any, _y: Any, planes: Any, stops: Any, pixels: Any) -> Any:
    """Run the value steps on line `y` of a `row`, and write it. `stops` marks its fills, and `pixels` is scratch."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        convention = context.call_conv
        address = builder.extract_value(args[0], Pass._fields.index("finisher"))
        callee = builder.inttoptr(address, convention.get_function_type(types.none, signature.args).as_pointer())
        status, _ = convention.call_function(builder, callee, types.none, signature.args, args)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)

    return types.none(work, types.int64, types.int64, planes, stops, pixels), build


@routine
def _finish_common(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    scale_only(work.table[row], planes, work.channels, work.areas[row, 3])
    for run in range(_arrange(work, row, planes, pixels)):
        values, count, address = _run(work, row, y, run, planes, pixels)
        write_float32(values, count, address, work.streams)


@routine
def _finish_any(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    area = work.areas[row]
    all_steps(work.table[row], planes, work.channels, area[3], stops, area[0] + y, area[1])
    for run in range(_arrange(work, row, planes, pixels)):
        values, count, address = _run(work, row, y, run, planes, pixels)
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
    address = work.addresses[row] + (run * work.areas[row, 2] + y) * count * ITEMSIZES[work.out_code]
    return planes[run] if planar else pixels, count, address
