"""Replacing JPEGs that have seek points by the parts of them that are needed."""

import numpy as np

from indexers.arena import Array
from indexers.columns import Blobs
from indexers.images import splicer
from indexers.images.headers import Header
from indexers.images.jpeg import HEIGHT_AT
from indexers.images.layout import scratch
from indexers.images.orientation import as_stored, as_turned
from indexers.seek.subjects import Entries


def cut(
    blobs: Blobs,
    entries: Entries,
    rows: Array,
    regions: Array,
    headers: list[Header],
    turns: list[int],
    factors: list[int],
) -> Blobs:
    """A picture for each region. `regions` and `headers` are changed to fit them. The lists are EncodedPixels'."""
    unusual = [k for k in range(len(turns)) if turns[k] * factors[k] > 1]
    for k in unusual:
        size = headers[k][1:3]
        regions[k] = as_stored((regions[k] * factors[k]).tolist(), turns[k], *size)
        regions[k, 2:] = np.minimum(regions[k, 2:], size - regions[k, :2])
    room = 2 * int(blobs.sizes[rows].sum()) + splicer.SPARE_BYTES * len(rows)
    # Not in the arena, all of which a GPU back end sends to its device.
    out, made = np.empty(room, np.uint8), np.empty((splicer.NEW_FRAME_AT + 1, len(rows)), np.int64)
    sources = blobs.data, blobs.starts, blobs.sizes, entries.data, entries.starts, entries.sizes
    helped = splicer.splice_all(*sources, rows, regions, out, made, *scratch())
    entries.tally.add(helped, len(rows) - helped)
    for k, (height, width, frame_at) in enumerate(zip(*made[splicer.NEW_HEIGHT :].tolist(), strict=True)):
        if frame_at:
            headers[k] = Header("JPEG", height, width, "uint8", headers[k].channels, frame_at + HEIGHT_AT, True)
    for k in unusual:
        regions[k] = as_turned((-(-regions[k] // factors[k])).tolist(), turns[k], *headers[k][1:3])
    return Blobs(out, made[splicer.START], made[splicer.SIZE], lambda k, *why: blobs.blame(int(rows[k]), *why))
