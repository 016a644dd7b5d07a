"""Seek points for pictures in memory, as dense as a test likes."""

from dataclasses import replace

import numpy as np

from indexers.images.layout import scratch
from indexers.images.pictures import Pictures
from indexers.images.walker import walk
from indexers.seek.subjects import Entries, Tally
from tests.indexers.images.decoding import blobs_of


def entry_of(data, room=2**20):
    entry = np.empty(room, np.uint8)
    return entry[: walk(np.frombuffer(data, np.uint8).copy(), entry, *scratch())].tobytes()


def with_points(pictures, entries, **options):
    """Pictures that have these entries, and their tally."""
    stored, tally = blobs_of(*entries), Tally()
    blobs = replace(blobs_of(*pictures), seek_points=Entries(stored.data, stored.starts, stored.sizes, tally))
    return Pictures(blobs, **options), tally


def crop(pixels, region):
    top, left, height, width = region
    return pixels[top : top + height, left : left + width]


def random_regions(rng, height, width, count):
    tops, lefts = rng.integers(height, size=count), rng.integers(width, size=count)
    return np.column_stack((tops, lefts, rng.integers(height - tops) + 1, rng.integers(width - lefts) + 1)).tolist()
