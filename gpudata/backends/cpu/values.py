"""Value steps, on one row of pixels with a plane for each channel. No fastmath: NaN must stay NaN."""

import math

import numpy as np

from gpudata.backends.cpu.tracing import fills
from gpudata.plans.steps import (
    ASINH,
    CHANNELS,
    CLIP,
    CONTRAST,
    FILL_NAN,
    GREY_WEIGHTS,
    HUE,
    NOISE,
    OPERATION,
    PAIRS,
    ROUND,
    SATURATION,
    SHIFT_SCALE,
    SIGNED_LOG,
    VALID,
)
from gpudata.randomness import mix
from indexers.arena import Array
from indexers.compiled import inline, routine

_HALF_ROOT_TWO_BITS = 0x3FE6A09E667F3BCD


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
