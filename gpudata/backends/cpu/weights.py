"""Filter weights, as Pillow computes them."""

import math

import numpy as np

from gpudata.plans.steps import BILINEAR, BOX, FILTER, FILTER_RADII, SUPPORT, ZERO_WEIGHT
from indexers.arena import Array
from indexers.compiled import inline, routine


@inline
def tap_count(step: Array, axis: int, region: Array) -> int:
    """The most pixels along an axis that can have a weight."""
    return int(min(math.ceil(2 * FILTER_RADII[int(step[FILTER])] * step[SUPPORT + axis] - 1e-9), region[axis + 2]))


@routine
def weigh(step: Array, axis: int, positions: Array, region: Array, firsts: Array, weights: Array) -> None:
    """`weights[tap, i]` is that of the region's pixel `firsts[i] + tap` at position i. This uses up `positions`."""
    kind, support, count = int(step[FILTER]), step[SUPPORT + axis], len(positions)
    reach, last_first, low = FILTER_RADII[kind] * support, float(region[axis + 2] - len(weights)), region[axis]
    for i in range(count):
        first = min(max(np.floor(positions[i] - low - reach + 0.5), 0.0), last_first)
        firsts[i], positions[i] = np.int32(first), first + low + 0.5 - positions[i]
    for tap in range(len(weights)):
        row, shrink = weights[tap], 1 / support
        for i in range(count):
            weight = _filter(kind, abs(positions[i] + tap) * shrink)
            row[i] = weight if abs(weight) > ZERO_WEIGHT else 0.0
    totals = positions
    for tap in range(len(weights)):
        for i in range(count):
            totals[i] = weights[tap, i] + (totals[i] if tap else 0.0)
    for i in range(count):
        totals[i] = 1 / totals[i]
    for tap in range(len(weights)):
        for i in range(count):
            weights[tap, i] *= totals[i]


@inline
def _filter(kind: int, distance: float) -> float:
    if kind == BILINEAR:
        return max(1 - distance, 0.0)
    if kind == BOX:
        return 1.0 if distance < 0.5 else 0.0
    if distance < 1:  # Keys's cubic with a = -0.5
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2 if distance < 2 else 0.0
