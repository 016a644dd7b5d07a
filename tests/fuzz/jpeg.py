"""Our JPEG decoder. What it does not leave must be Pillow's, and forged seek points must stay in bounds."""

import contextlib
import random
import struct
import zlib

import numpy as np

from tests.fuzz.driver import Target
from tests.fuzz.seek import forged, sealed
from tests.makers.decoding import encode, noise
from tests.makers.jpeg_writer import written

_MOST_PIXELS = 10**6


def seeds():
    options = [{}, {"subsampling": 0, "optimize": True}, {"restart_marker_blocks": 3}, {"restart_marker_rows": 1}]
    saved = [encode(noise(40, 90, 3), "JPEG", **chosen) for chosen in options]
    odd = [written(20, 30, [luma, chroma, chroma]) for luma, chroma in (((1, 2), (1, 1)), ((2, 2), (1, 2)))]
    return [
        *saved,
        *odd,
        encode(noise(150, 200) // 9, "JPEG", optimize=True),
        encode(noise(20, 70) // 9, "JPEG"),
        encode(noise(90, 40, 3), "JPEG", restart_marker_rows=2, subsampling=0),
        saved[2] + b"a trailer",
    ]


def run(data, _folder):
    from indexers.base.errors import BadPicture
    from indexers.codecs.jpeg.markers import read_frame
    from tests.makers.jpeg_decoding import by_draft, by_lanes, crop, entries_in, entry_of, random_regions

    rng, height, width = random.Random(data), 9, 9
    with contextlib.suppress(BadPicture):
        height, width = (max(side, 1) for side in read_frame(data)[3:5])
    if height * width > _MOST_PIXELS:
        return
    factor = rng.choice([1, 1, 1, 2, 4, 8]) if min(height, width) >= 8 else 1
    regions = random_regions(np.random.default_rng(zlib.crc32(data)), -(-height // factor), -(-width // factor), 5)
    found, decoded = by_lanes([data] * 5, regions, factors=factor, rooms=rng.choice([64, 200, 2000]))
    whole = None
    with contextlib.suppress(Exception):  # Pillow's own parser is stricter, and damage may lie under the region
        whole = by_draft(data, factor)
    for region, pixels in zip(regions, found, strict=True):
        assert pixels is None or whole is None or np.array_equal(pixels, crop(whole, region))

    if entry := max(entries_in(decoded.notes)):
        again, _ = by_lanes([data] * 5, regions, [entry] * 5, factors=factor)
        assert all(map(np.array_equal, again, found))
    else:  # points of a sound picture, claimed for this one
        entry = entry_of(rng.choice(SOUND), 200)
        entry = entry[:8] + struct.pack(">I", len(data)) + entry[12:]
    entries = [sealed(data, entry), *(sealed(data, forged(entry, rng)) for _ in range(4))]
    by_lanes([data] * 5, regions, entries, factors=factor)


SOUND = seeds()
TARGETS = {"regions": Target(seeds, run)}
