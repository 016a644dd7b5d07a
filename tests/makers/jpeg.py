"""JPEGs as Pillow writes them."""

import functools
from unittest import mock

import numpy as np
import simplejpeg

from tests.makers.decoding import encode, noise

SAVED_AS = {
    "4:2:0": {},
    "4:2:2": {"optimize": True, "subsampling": 1},
    "finest": {"quality": 100, "subsampling": 0, "optimize": True},
    "coarsest": {"quality": 1, "optimize": True},
    "restart each MCU": {"restart_marker_blocks": 1},
    "restart inside rows": {"restart_marker_blocks": 5, "subsampling": 0, "optimize": True},
    "restart each row": {"restart_marker_rows": 1},
    "restart every other row": {"restart_marker_rows": 2, "subsampling": 0},
}


@functools.cache
def picture_of(kind, content="noise", height=70, width=150):
    """A ramp has the smallest DC steps, and squares have the largest."""
    y, x = np.mgrid[:height, :width]
    plain = {"ramp": y + x // 2, "squares": (y // 8 + x // 8) % 2 * 255}
    pixels = noise(height, width, 3) if content == "noise" else np.dstack([plain[content]] * 3).astype(np.uint8)
    if kind in SAVED_AS:
        with mock.patch("PIL.ImageFile.MAXBLOCK", 2**20):  # an optimised picture must fit into Pillow's buffer
            return encode(pixels, "JPEG", **SAVED_AS[kind])
    return simplejpeg.encode_jpeg(pixels, colorsubsampling=kind)
