"""Our JPEG decoder alone, with nothing to fall back on, and Pillow's pixels to hold it to."""

import io

import numpy as np
from PIL import Image

from indexers.base.arena import Arena
from indexers.codecs.jpeg.decoder import decode, find_points
from tests.makers.decoding import blobs_of


def by_draft(data, factor=1):
    image = Image.open(io.BytesIO(data))
    if factor > 1:
        image.draft(None, (image.width // factor, image.height // factor))
    return np.asarray(image.convert("RGB"))


def crop(pixels, region):
    top, left, height, width = region
    return pixels[top : top + height, left : left + width]


def random_regions(rng, height, width, count):
    tops, lefts = rng.integers(height, size=count), rng.integers(width, size=count)
    return np.column_stack((tops, lefts, rng.integers(height - tops) + 1, rng.integers(width - lefts) + 1)).tolist()


def entries_in(notes):
    return [notes.data[start : start + size].tobytes() for start, size in zip(notes.starts, notes.sizes, strict=True)]


def entry_of(data, room=2**20):
    return entries_in(find_points(blobs_of(data), np.array([0]), np.array([room])))[0]


def by_lanes(pictures, regions, entries=None, channels=3, **options):
    """The pixels of a region of each picture, or None where it was left; and all that `decode` gave."""
    arena, rows, entries = Arena(), np.arange(len(pictures)), entries and blobs_of(*entries)
    decoded = decode(
        blobs_of(*pictures), rows, np.array(regions), arena, channels=channels, entries=entries, wait=True, **options
    )
    return [decoded.pixels(k).copy() if address else None for k, address in enumerate(decoded.rasters[:, 0])], decoded
