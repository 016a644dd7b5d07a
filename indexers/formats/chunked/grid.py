"""Which chunks lie under some boxes, and which piece of each goes where."""

from typing import NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.base.axes import places_within


class Boxes(NamedTuple):
    """Parts of one array of some files: each one's file, and its start and size along each axis, all int64."""

    numbers: Array
    lows: Array
    sizes: Array


class Cover:
    """The pieces into which a grid cuts some boxes, sorted by chunk. `lengths` has the chunks' shape for each box.

    boxes: by piece, its box.
    in_chunk, in_box, extents: by piece, where it starts in either, and its size.
    numbers, cells, lengths: by chunk, its file, its place in the grid and its shape.
    bounds: the first piece of each chunk, and then the count of pieces.
    """

    def __init__(self, boxes: Boxes, lengths: Array, shares_chunks: bool) -> None:
        firsts, counts = boxes.lows // lengths, counts_under(boxes, lengths)
        totals = counts.prod(axis=1)
        owners = np.arange(len(totals)).repeat(totals)
        cells = firsts[owners] + places_within(totals)[:, None] // strides_of(counts)[owners] % counts[owners]
        is_first = np.ones(len(owners) + 1, bool)
        if shares_chunks and len(totals) > 1:
            keys = np.column_stack((boxes.numbers[owners], cells))
            order = np.lexsort(keys.T[::-1])
            owners, cells, is_first[1:-1] = owners[order], cells[order], np.diff(keys[order], axis=0).any(axis=1)
        lows, lengths = boxes.lows[owners], lengths[owners]
        starts = np.maximum(cells * lengths, lows)
        self.extents = np.minimum((cells + 1) * lengths, lows + boxes.sizes[owners]) - starts
        self.boxes, self.in_chunk, self.in_box = owners, starts - cells * lengths, starts - lows
        self.bounds = np.flatnonzero(is_first)
        leaders = self.bounds[:-1]
        self.numbers, self.cells, self.lengths = boxes.numbers[owners[leaders]], cells[leaders], lengths[leaders]


def counts_under(boxes: Boxes, lengths: Array) -> Array:
    """How many chunks each box touches along each axis."""
    counts: Array = ((boxes.lows + boxes.sizes - 1) // lengths - boxes.lows // lengths + 1) * (boxes.sizes > 0)
    return counts


def strides_of(shapes: Array) -> Array:
    """The strides, in elements, of arrays in C order with a row of `shapes` each."""
    strides = np.ones_like(shapes)
    strides[:, :-1] = shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def slices(lows: Array, sizes: Array) -> tuple[slice, ...]:
    return tuple(slice(low, low + size) for low, size in zip(lows.tolist(), sizes.tolist(), strict=True))
