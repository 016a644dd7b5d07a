"""Geometry along the depth of volumes. Its tables have a row for each sample, as long as the deepest one needs."""

from typing import NamedTuple

import numpy as np

from gpudata.plans import steps
from indexers.base.arena import Array


def run_of_planes(firsts: Array, depths: Array, step: Array | int = 1) -> Array:
    """The numbers of `depths` planes from each sample's first on. A shallow sample's row goes on past its end."""
    planes: Array = firsts[:, np.newaxis] + np.reshape(step, (-1, 1)) * np.arange(depths.max())
    return planes


def mirrored(planes: Array, depths: Array, border: int) -> Array:
    """The planes that a REFLECT or SYMMETRIC border shows at these places."""
    repeats_edge = border == steps.SYMMETRIC
    period = np.maximum(2 * (depths[:, np.newaxis] - 1 + repeats_edge), 1)
    folded: Array = np.minimum(planes % period, period - repeats_edge - planes % period)
    return folded


def nearest_planes(depths: Array, new_depths: Array) -> Array:
    """The old plane under the centre of each new one."""
    planes: Array = (2 * np.arange(new_depths.max()) + 1) * depths[:, np.newaxis] // (2 * new_depths[:, np.newaxis])
    return planes


class Taps(NamedTuple):
    """A filter along depth: plane z of volume v is the sum of `weights[v, z, k]` times plane `firsts[v, z] + k`.

    A weight of zero is left out, so that NaN spreads no further than its weight does. All others are inside the volume.
    """

    depths: Array
    firsts: Array
    weights: Array


def taps_for(depths: Array, new_depths: Array, filter: int, antialias: bool) -> Taps:
    """The filter from these depths to new ones, with the weights that height and width have."""
    ends, scales = depths.reshape(-1, 1, 1), (depths / new_depths).reshape(-1, 1, 1)
    supports = np.maximum(scales, 1) if antialias else np.ones_like(scales)
    reaches = steps.FILTER_RADII[filter] * supports
    centres = np.minimum((np.arange(new_depths.max())[:, np.newaxis] + 0.5) * scales, ends - scales / 2)
    firsts = np.maximum(centres - reaches + 0.5, 0).astype(np.int64)
    planes = firsts + np.arange(int(2 * reaches.max()) + 2)
    d = np.abs(planes + 0.5 - centres) / supports
    if filter == steps.BICUBIC:  # Keys's cubic with a = -0.5
        weights = np.select([d < 1, d < 2], [(1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2])
    else:
        weights = np.maximum(1 - d, 0)
    weights[(planes >= ends) | (np.abs(weights) <= steps.ZERO_WEIGHT)] = 0
    return Taps(new_depths, np.ascontiguousarray(firsts[..., 0]), weights / weights.sum(axis=2, keepdims=True))
