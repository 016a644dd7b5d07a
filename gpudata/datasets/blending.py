"""Writing overlapping tiles into an image, each pixel as the weighted mean of the tiles over it.

The mean is kept up as tiles arrive, so it takes no second array for the sums of weights.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.base.jit import routine


class _Span(NamedTuple):
    """A tile along one axis.

    seen: how many of its first pixels earlier tiles have written.
    shares: its own share of each pixel, and under those that of all earlier tiles. All tiles' add up to 1.
    """

    start: int
    seen: int
    shares: Array


def fill_in(image: Array, starts: Sequence[Array], tiles: Iterator[Array]) -> None:
    """Take a tile for each combination of `starts`, in order. Image and tiles have their sides last.

    Floats are blended, and other values come from the tile whose middle is nearest.
    """
    first = next(tiles)
    flat = (1,) * (3 - len(starts))  # a flat image is a volume of one plane
    size, whole = (flat + array.shape[-len(starts) :] for array in (first, image))
    volumes, starts = image.reshape(-1, *whole), [np.zeros(1, np.int64)] * len(flat) + list(starts)
    for number, spans in enumerate(product(*map(_spans, starts, size, whole))):
        tile = np.require(next(tiles) if number else first, requirements=["C", "W"]).reshape(-1, *size)
        if image.dtype.kind == "f":
            _blend(volumes, tile, *spans[0], *spans[1], *spans[2])
        else:
            z, y, x = (slice(span.seen // 2, span.shares.shape[1]) for span in spans)
            volumes[:, spans[0].start :, spans[1].start :, spans[2].start :][:, z, y, x] = tile[:, z, y, x]


def _spans(starts: Array, size: int, length: int) -> list[_Span]:
    """A tile weighs most in its middle, where a model sees most around a pixel."""
    size = min(size, length)
    tent = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
    places = [slice(start, start + size) for start in starts.tolist()]
    totals, so_far, spans = np.zeros(length), np.zeros(length), []
    for place in places:
        totals[place] += tent
    for place in places:
        shares = np.stack((tent / totals[place], so_far[place]))
        spans.append(_Span(place.start, int(np.count_nonzero(shares[1])), shares))
        so_far[place] += shares[0]
    return spans


@routine
def _blend(
    image: Array,
    tile: Array,
    front: int,
    seen_planes: int,
    along_z: Array,
    top: int,
    seen_rows: int,
    along_y: Array,
    left: int,
    seen_columns: int,
    along_x: Array,
) -> None:
    """Move the mean towards one tile. A value that equals it leaves it exactly as it is."""
    width, weights, earlier = along_x.shape[1], along_x[0], along_x[1]
    for channel in range(len(tile)):
        for z in range(along_z.shape[1]):
            for y in range(along_y.shape[1]):
                old, new = image[channel, front + z, top + y, left : left + width], tile[channel, z, y]
                weight, before = along_z[0, z] * along_y[0, y], along_z[1, z] + along_z[0, z] * along_y[1, y]
                seen = width if z < seen_planes or y < seen_rows else seen_columns
                for x in range(seen):
                    share = weight * weights[x] / (before + weight * (earlier[x] + weights[x]))
                    old[x] = old[x] if old[x] == new[x] else old[x] * (1 - share) + new[x] * share
                old, new = old[seen:], new[seen:]
                for x in range(width - seen):
                    old[x] = new[x]
