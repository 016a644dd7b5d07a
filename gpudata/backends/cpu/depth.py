"""The kernel that resamples a volume along its depth."""

import numpy as np

from indexers.base.arena import Array
from indexers.base.jit import routine


@routine
def weigh_planes(source: Array, firsts: Array, weights: Array, out: Array) -> None:
    """Make each plane of `out` as `Taps` says. Both are (channels, depth, pixels)."""
    for channel in range(len(out)):
        for z in range(out.shape[1]):
            plane = out[channel, z]
            plane[:] = 0
            for tap in range(weights.shape[1]):
                if weights[z, tap] != 0:
                    weight, other = source.dtype.type(weights[z, tap]), source[channel, firsts[z] + tap]
                    for i in range(len(plane)):
                        plane[np.uint64(i)] += weight * other[np.uint64(i)]
