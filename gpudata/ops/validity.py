"""How much of a crop is not NaN, for `min_valid`."""

import numpy as np

from gpudata.ops.canvas import Canvas
from gpudata.ops.draft import ImageDraft
from gpudata.plans.plan import mapped_rectangles
from indexers.arena import Array


def valid_shares(canvas: Canvas, corners: Array, sizes: Array, rows: Array) -> Array:
    """For each of `rows`, the least share over the image fields, taken in their sources. Padding is not valid."""
    shares = np.ones(len(rows))
    for image in canvas.images:
        if not image.is_mask and image.pixels.dtype.kind == "f":
            crops = np.hstack([canvas.in_pixels_of(image, edge) for edge in (corners, corners + sizes)])
            rectangles = np.rint(mapped_rectangles(image.plan.to_source(), crops)).astype(np.int64)
            shares = np.minimum(shares, [_valid_share(image, row, *rectangles[row].tolist()) for row in rows.tolist()])
    return shares


def _valid_share(image: ImageDraft, row: int, top: int, left: int, bottom: int, right: int) -> float:
    held = image.hold()
    bottom, right = max(bottom, top + 1), max(right, left + 1)
    window = np.s_[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    frames = image.field.frames or 1
    valid = 0
    for frame in held.images[row * frames : (row + 1) * frames]:
        crop = frame[(..., *window) if held.channels_first else window]
        valid += crop.size - int(np.count_nonzero(np.isnan(crop)))
    return valid / ((bottom - top) * (right - left) * held.channels * frames)
