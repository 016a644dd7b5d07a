"""Replacing JPEGs that have seek points by the parts of them that are needed."""

import numpy as np

from indexers.arena import Array
from indexers.columns import Blobs
from indexers.images import splicer
from indexers.images.facts import CUT_AT, FACTOR, HEIGHT, ORIENTATION, WIDTH
from indexers.images.jpeg import HEIGHT_AT
from indexers.images.layout import scratch
from indexers.images.orientation import as_stored, as_turned
from indexers.seek.subjects import Entries


def cut(blobs: Blobs, entries: Entries, rows: Array, regions: Array, facts: Array) -> Blobs:
    """A picture for each region. `regions` and `facts` are changed to fit them."""
    sizes, turns, factors = facts[:, HEIGHT : WIDTH + 1], facts[:, ORIENTATION], facts[:, FACTOR]
    unusual = (turns * factors > 1).nonzero()[0].tolist()
    for k in unusual:
        regions[k] = as_stored((regions[k] * factors[k]).tolist(), turns[k], *sizes[k])
        regions[k, 2:] = np.minimum(regions[k, 2:], sizes[k] - regions[k, :2])
    room = 2 * int(blobs.sizes[rows].sum()) + splicer.SPARE_BYTES * len(rows)
    # Not in the arena, all of which a GPU back end sends to its device.
    out, made = np.empty(room, np.uint8), np.empty((splicer.NEW_FRAME_AT + 1, len(rows)), np.int64)
    sources = blobs.data, blobs.starts, blobs.sizes, entries.data, entries.starts, entries.sizes
    helped = splicer.splice_all(*sources, rows, regions, out, made, *scratch())
    entries.tally.add(helped, len(rows) - helped)
    spliced = made[splicer.NEW_FRAME_AT] != 0
    sizes[spliced] = made[splicer.NEW_HEIGHT : splicer.NEW_WIDTH + 1].T[spliced]
    facts[spliced, CUT_AT] = made[splicer.NEW_FRAME_AT, spliced] + HEIGHT_AT
    for k in unusual:
        regions[k] = as_turned((-(-regions[k] // factors[k])).tolist(), turns[k], *sizes[k])
    return Blobs(out, made[splicer.START], made[splicer.SIZE], lambda k, *why: blobs.blame(int(rows[k]), *why))
