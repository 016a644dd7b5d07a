"""Filter weights, as Pillow computes them."""

import numpy as np

from gpudata.steps import BILINEAR, BOX, FILTER, FILTER_RADII, SUPPORT, ZERO_WEIGHT
from indexers.arena import Array
from indexers.compiled import inline, routine


@inline
def most_taps(step: Array, axis: int) -> int:
    return int(2 * FILTER_RADII[int(step[FILTER])] * step[SUPPORT + axis]) + 2


@routine
def weigh(step: Array, axis: int, position: float, region: Array, weights: Array) -> tuple[int, int]:
    """Fill in the weights around a position. Gives the first pixel, counted from the region's, and how many."""
    kind, support = int(step[FILTER]), step[SUPPORT + axis]
    reach, low, high = FILTER_RADII[kind] * support, region[axis], region[axis] + region[axis + 2]
    first = min(max(int(position - reach + 0.5), low), high - 1)
    count = max(min(int(position + reach + 0.5), high) - first, 1)
    shrink, total = 1 / support, 0.0
    for tap in range(count):
        weight = _filter(kind, abs(first + tap + 0.5 - position) * shrink)
        weights[tap] = weight if abs(weight) > ZERO_WEIGHT else 0.0
        total += weights[tap]
    scale = 1 / total
    for tap in range(count):
        weights[tap] = np.float64(weights[tap]) * scale
    return first - low, count


@inline
def _filter(kind: int, distance: float) -> float:
    if kind == BILINEAR:
        return max(1 - distance, 0.0)
    if kind == BOX:
        return 1.0
    if distance < 1:  # Keys's cubic with a = -0.5
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2 if distance < 2 else 0.0
