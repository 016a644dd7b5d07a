"""The walk back through a plan's steps, for a line of output pixels at a time."""

import numpy as np

from gpudata.plans.steps import (
    BORDER,
    ERASE,
    FILL,
    FILTER,
    MATRIX,
    NEAREST,
    NOISE,
    OPERATION,
    RECTANGLE,
    REFLECT,
    WARP,
)
from indexers.arena import Array
from indexers.compiled import inline, routine

UNSTOPPED = -1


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
