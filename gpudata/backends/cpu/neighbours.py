"""Steps with a margin, and statistics. They take a stage's `steps`, and its input as a plane for each channel."""

import math

import numpy as np

from gpudata.backends.cpu.values import grey_of, level_of
from gpudata.backends.cpu.vectors import BLOCK, add_weighted, store, zero_block
from gpudata.plans.steps import (
    BLUR,
    CHANNELS,
    CLIP,
    CONTRAST,
    EQUALIZE,
    LEVELS,
    LEVELS_AT,
    NOTHING,
    OPERATION,
    PAIRS,
    STRETCH,
    SUPPORT,
)
from indexers.base.arena import Array
from indexers.base.jit import inline, kernel, routine

U = np.uint64
_TALLIES = 4  # histograms that neighbours are counted in by turns, since equal ones would wait for each other


@kernel
def smooth(steps: Array, planes: Array, levels: Array) -> None:
    """Run a BLUR or a SHARPEN in place. Beyond an edge that is not the image's, nobody needs the result."""
    step, real, (channels, height, width) = steps[0], planes.dtype.type, planes.shape
    down, across, blurs = int(step[SUPPORT]), int(step[SUPPORT + 1]), step[OPERATION] == BLUR
    pitch, sigma = width + 2 * across, step[PAIRS] if blurs else math.inf
    y_weights, x_weights = _gaussian(sigma, down, planes), _gaussian(sigma, across, planes)
    padded = np.zeros((height + 2 * down) * pitch + 2 * across + BLOCK, planes.dtype)
    for channel in range(channels):
        plane = planes[channel]
        _pad(plane, down, across, padded)
        _convolve(padded, (height + 2 * down) * pitch, 1, x_weights, levels)
        _convolve(padded, height * pitch, pitch, y_weights, levels)
        if blurs:
            for y in range(height):
                for x in range(width):
                    plane[y, x] = padded[U(y * pitch + x)]
            continue
        rest, rounds = real(1 - step[PAIRS]), step[PAIRS + 1] != 0
        for y in range(1, height - 1):
            line, means = plane[y, 1:], padded[y * pitch + 1 :]
            for x in range(width - 2):
                smoothed = (real(9) * means[x] + real(4) * line[x]) * real(1 / 13)  # the middle counts five times
                line[x] += ((np.rint(smoothed) if rounds else smoothed) - line[x]) * rest


@kernel
def _gaussian(sigma: float, margin: int, like: Array) -> Array:
    weights, total = np.empty(2 * margin + 1, like.dtype), 0.0
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * ((tap - margin) / sigma) ** 2)
        total += weights[tap]
    for tap in range(len(weights)):
        weights[tap] /= total
    return weights


@routine
def _pad(plane: Array, down: int, across: int, padded: Array) -> None:
    height, width = plane.shape
    for y in range(height + 2 * down):
        line, out = plane[_mirrored(y - down, height)], padded[y * (width + 2 * across) :]
        for x in range(width):
            out[U(across + x)] = line[x]
        for x in range(across):
            out[x], out[across + width + x] = line[_mirrored(x - across, width)], line[_mirrored(width + x, width)]


@inline
def _mirrored(place: int, length: int) -> int:
    while not 0 <= place < length:
        place = 0 if length == 1 else -place if place < 0 else 2 * length - 2 - place
    return place


@routine
def _convolve(values: Array, count: int, stride: int, weights: Array, integers: Array) -> None:
    """Replace each of the first values by a weighted sum of it and those that follow `stride` apart."""
    for at in range(0, count, BLOCK):
        total = zero_block(values)
        for tap in range(len(weights)):
            total = add_weighted(total, values, at + tap * stride, weights[tap], integers)
        store(values, at, total)


@kernel
def measure(steps: Array, planes: Array, levels: Array) -> None:
    """Put its statistic into the first step. `levels` has room for those of every channel."""
    step, real = steps[0], planes.dtype.type
    channels = int(step[CHANNELS])
    grey = _mean_grey(planes[:channels], step[PAIRS + 1] != 0) if step[OPERATION] == CONTRAST else 0.0
    within = True
    for channel in range(channels):
        plane, pair = planes[channel], step[PAIRS + 2 * channel :]
        if step[OPERATION] == CONTRAST:
            pair[1] = grey
        elif step[OPERATION] == EQUALIZE:
            step[LEVELS_AT] = levels.ctypes.data
            _equalize(plane, real(pair[0]), levels[channel * LEVELS : (channel + 1) * LEVELS])
        else:
            low, high = _range(plane)
            if step[OPERATION] != STRETCH:
                within &= pair[0] <= low and high <= pair[1]
            elif low < high:
                pair[0], pair[1] = low, (high - low) * real(1 / pair[1])
            else:
                pair[0], pair[1] = 0, 1
    for place in range(0 if within else len(steps)):
        if steps[place, OPERATION] == CLIP:
            steps[place, OPERATION] = NOTHING
            break


@kernel
def _mean_grey(planes: Array, floors: bool) -> float:
    """Each column has a sum of its own, since one sum would not vectorise."""
    channels, height, width = planes.shape
    sums, counts = np.zeros(width), np.zeros(width, np.int32)
    for y in range(height):
        red, green, blue = planes[0, y], planes[channels // 2, y], planes[channels - 1, y]
        for x in range(width):
            grey = grey_of(red[x], green[x], blue[x], red) if channels == 3 else red[x]
            sums[x] += (np.floor(grey) if floors else grey) if grey == grey else 0.0
            counts[x] += grey == grey
    total, count = 0.0, 0
    for x in range(width):
        total, count = total + sums[x], count + counts[x]
    return total / count


@kernel
def _range(plane: Array) -> tuple[float, float]:
    height, width = plane.shape
    lows, highs = np.full(width, math.inf, plane.dtype), np.full(width, -math.inf, plane.dtype)
    for y in range(height):
        for x in range(width):
            value = plane[y, x]
            lows[x], highs[x] = value if value < lows[x] else lows[x], value if value > highs[x] else highs[x]
    low, high = lows[0], highs[0]
    for x in range(width):
        low, high = min(low, lows[x]), max(high, highs[x])
    return low, high


@kernel
def _equalize(plane: Array, scale: float, levels: Array) -> None:
    """Find the levels as Pillow does, which leaves the brightest out of the count."""
    height, width = plane.shape
    counts, places = np.zeros((LEVELS + 1) * _TALLIES, np.int64), np.empty(width, np.uint32)
    for y in range(height):
        line = plane[y]
        for x in range(width):
            own = level_of(line[x], scale, line)
            places[x] = (own if line[x] == line[x] else np.int32(LEVELS)) * _TALLIES + (x & _TALLIES - 1)
        for x in range(width):
            counts[places[x]] += 1
    total = darker = 0
    for level in range(LEVELS):
        count = 0
        for tally in range(_TALLIES):
            count += counts[level * _TALLIES + tally]
        counts[level], darker = total, total if count else darker
        total += count
    stride = darker // (LEVELS - 1)
    for level in range(LEVELS):
        levels[level] = min((counts[level] + stride // 2) // stride, LEVELS - 1) if stride else level
