"""The short cut for plain crops and flips: the format reads straight into the batch."""

import numpy as np

from gpudata.backends.base import Rendering
from indexers.arena import Array
from indexers.compiled import brief


def crops_and_flips(rendering: Rendering) -> tuple[Array, Array] | None:
    """Each row's region, and whether it is flipped along (y, x). None where the plan asks for more than that."""
    pixels, plan = rendering.pixels, rendering.plan
    planar = pixels.channels == 1 or (rendering.stored_channels_first and rendering.channels_first)
    if not planar or not rendering.only_copies:
        return None
    regions, flips = np.empty((len(pixels.sizes), 4), np.int64), np.empty((len(pixels.sizes), 2), bool)
    fits = _read_matrices(plan.steps[0].matrix.reshape(-1, 3, 3), np.ascontiguousarray(plan.sizes), regions, flips)
    return (regions, flips) if fits else None


@brief
def _read_matrices(matrices: Array, sizes: Array, regions: Array, flips: Array) -> bool:
    for row in range(len(regions)):
        matrix, size = matrices[row * len(matrices) // len(regions)], sizes[row * len(sizes) // len(regions)]
        for axis in range(2):
            if matrix[axis, axis] == 0 or size[axis] != sizes[0, axis]:
                return False
            flips[row, axis] = matrix[axis, axis] < 0
            regions[row, axis], regions[row, axis + 2] = matrix[axis, 2] - size[axis] * flips[row, axis], size[axis]
    return True
