"""Value steps on one row of pixels, which has a plane for each channel. Every loop here vectorises."""

import math

import numpy as np

from gpudata.plans.steps import (
    ASINH,
    CHANNELS,
    CLIP,
    CONTRAST,
    EQUALIZE,
    FILL_NAN,
    FLOOR,
    GAMMA,
    GRAIN,
    GREY_WEIGHTS,
    HUE,
    LEVELS,
    LEVELS_AT,
    LOOK_UP,
    NOISE,
    OPERATION,
    PAIRS,
    ROUND,
    SATURATION,
    SHIFT_SCALE,
    SIGNED_LOG,
    SOLARIZE,
    STRETCH,
    SUPPORT,
    VALID,
)
from gpudata.randomness import mix
from indexers.base.arena import Array
from indexers.base.intrinsics import array_at
from indexers.base.jit import inline, routine

U = np.uint64
_HALF_ROOT_TWO_BITS = 0x3FE6A09E667F3BCD


@routine
def linear_step(step: Array, planes: Array, channels: int, width: int) -> None:
    real = planes.dtype.type
    for channel in range(channels):
        plane, pair = planes[channel], _pair(step, channel)
        a, b = real(step[pair]), real(step[pair + 1])
        if step[OPERATION] == SHIFT_SCALE:
            for i in range(width):
                plane[i] = (plane[i] - a) * b
        elif step[OPERATION] == CLIP:
            for i in range(width):
                value = a if plane[i] < a else plane[i]
                plane[i] = b if value > b else value


@routine
def fill(step: Array, planes: Array, channels: int, width: int, stops: Array, place: int, y: int, x: int) -> None:
    """Fill the pixels that stop at the step's `place`, of the row that starts at output pixel (y, x)."""
    first, end = 0, width
    while first < end and stops[U(first)] != place:
        first += 1
    while first < end and stops[U(end - 1)] != place:
        end -= 1
    for channel in range(channels if first < end else 0):
        plane, own = planes[channel, first:end], stops[first:end]
        a = planes.dtype.type(0 if step[OPERATION] == NOISE else step[_pair(step, channel)])
        for i in range(end - first):
            plane[i] = a if own[i] == place else plane[i]
        if step[OPERATION] == NOISE:
            _add_noise(plane, end - first, 1.0, step[PAIRS] + channel, y, x + first, own, place)


@routine
def other_step(step: Array, planes: Array, channels: int, width: int, y: int, x: int) -> None:
    if step[OPERATION] == SATURATION:
        _saturate(planes[0], planes[1], planes[2], width, step[PAIRS])
    elif step[OPERATION] == HUE:
        _turn_hue(planes[0], planes[1], planes[2], width, step[PAIRS])
    elif step[OPERATION] == GRAIN:
        for channel in range(channels):
            seed = step[PAIRS + 1] + min(channel, step[SUPPORT] - 1)
            _add_noise(planes[channel], width, step[PAIRS], seed, y, x, array_at(0, 0, np.int64), 0)
    else:
        for channel in range(channels):
            _change_plane(step, channel, planes[channel], width)


@inline
def _pair(step: Array, channel: int) -> int:
    return PAIRS + 2 * (channel if step[CHANNELS] > 1 else 0)


@inline
def level_of(value: float, scale: float, like: Array) -> np.int32:
    """A value's place among the levels. NaN gets 0."""
    level, darkest, brightest = value * scale, like.dtype.type(0), like.dtype.type(LEVELS - 1)
    level = level if level > darkest else darkest
    return np.int32(level if level < brightest else brightest)


@inline
def grey_of(r: float, g: float, b: float, like: Array) -> float:
    real = like.dtype.type
    return r * real(GREY_WEIGHTS[0]) + g * real(GREY_WEIGHTS[1]) + b * real(GREY_WEIGHTS[2])  # type: ignore[no-any-return]


@routine
def _change_plane(step: Array, channel: int, plane: Array, width: int) -> None:
    real, pair, operation = plane.dtype.type, _pair(step, channel), step[OPERATION]
    a, b = real(step[pair]), real(step[pair + 1])
    if operation == CONTRAST:
        for i in range(width):
            plane[i] = b + (plane[i] - b) * a
    elif operation == STRETCH:
        for i in range(width):
            plane[i] = (plane[i] - a) / b
    elif operation == LOOK_UP or operation == EQUALIZE:  # noqa: SIM109
        levels = array_at(np.int64(step[LEVELS_AT]) + (pair - PAIRS) // 2 * LEVELS * 4, LEVELS, np.int32)
        for i in range(width):  # apart from the loads, which no CPU does faster in vectors
            plane[i] = real(level_of(plane[i], a, plane)) if plane[i] == plane[i] else plane[i]
        for i in range(width):
            if plane[i] == plane[i]:
                plane[i] = real(levels[np.uint8(np.int32(plane[i]))]) * b
    elif operation == FLOOR:
        shrink = real(1) / a
        for i in range(width):
            plane[i] = np.floor(plane[i] * shrink) * a
    elif operation == SOLARIZE:
        for i in range(width):
            plane[i] = b - plane[i] if plane[i] >= a else plane[i]
    elif operation == FILL_NAN:
        for i in range(width):
            plane[i] = plane[i] if plane[i] == plane[i] else a
    elif operation == VALID:
        for i in range(width):
            plane[i] = real(plane[i] == plane[i])
    elif operation == ROUND:
        for i in range(width):
            plane[i] = np.rint(plane[i])
    elif (operation == SIGNED_LOG) & (step[pair] != 0):
        for i in range(width):
            plane[i] = math.copysign(_log1p(abs(plane[i] * step[pair])), plane[i])
    elif (operation == ASINH) & (step[pair] != 0):
        for i in range(width):
            size = abs(plane[i] * step[pair])
            excess = size if size > 1e100 else size * size / (1 + math.sqrt(1 + size * size))
            plane[i] = math.copysign(_log1p(size + excess), plane[i])
    elif operation == GAMMA:
        gamma, white = step[pair], step[pair + 1]
        for i in range(width):
            size = abs(plane[i] / white)
            power = math.copysign(white * _exp(gamma * _log(size, size - 1)), plane[i])
            plane[i] = power if 0 < size < math.inf else plane[i]


@inline
def _log1p(x: float) -> float:
    return _log(1 + x, x) if x < math.inf else x


@inline
def _log(x: float, excess: float) -> float:
    """The logarithm of x, which is 1 + `excess`, to 12 digits. Unlike libm's, it vectorises."""
    exponent = (np.float64(x).view(np.int64) - _HALF_ROOT_TWO_BITS) >> 52
    mantissa = np.int64(np.float64(x).view(np.int64) - (exponent << 52)).view(np.float64)
    s = (excess if exponent == 0 else mantissa - 1) / (2 + excess if exponent == 0 else mantissa + 1)
    z = s * s
    atanh = s * (1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z / 13))))))
    return float(np.int32(exponent) * math.log(2) + 2 * atanh)


@inline
def _exp(x: float) -> float:
    """To 11 digits, within the range of normal floats."""
    x = min(max(x, -708.0), 709.0)
    exponent = np.rint(x * (1 / math.log(2)))
    r = x - exponent * math.log(2)
    tail = 1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320 + r * (1 / 362880))))
    power = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * tail))))
    return float(power * np.int64(np.int64(np.int32(exponent) + 1023) << 52).view(np.float64))


@routine
def _add_noise(plane: Array, width: int, sigma: float, seed: float, y: int, x: int, stops: Array, place: int) -> None:
    """Box and Muller's transform of one hash for each pixel: those that stop at `place`, if there are `stops`."""
    start = mix(np.uint64(seed)) + np.uint64(y << 32 | x)
    for i in range(width):
        bits = mix(start + np.uint64(i))
        radius, turn = (np.float64(bits >> np.uint64(32)) + 1) * 2.0**-32, np.float64(np.uint32(bits)) * 2.0**-32
        t = 2 * math.pi * (abs(turn - 0.5) - 0.25)  # its sine is the cosine of the turn
        z = t * t
        tail = 1 / 362880 - z * (1 / 39916800 - z * (1 / 6227020800))
        sine = t * (1 - z * (1 / 6 - z * (1 / 120 - z * (1 / 5040 - z * tail))))
        noise = sigma * math.sqrt(abs(2 * _log(radius, radius - 1))) * sine
        plane[i] += noise if len(stops) == 0 or stops[i] == place else 0.0


@routine
def _saturate(red: Array, green: Array, blue: Array, width: int, factor: float) -> None:
    keep = red.dtype.type(factor)
    for i in range(width):
        r, g, b = red[i], green[i], blue[i]
        grey = grey_of(r, g, b, red)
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
