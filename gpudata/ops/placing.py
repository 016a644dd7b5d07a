"""Where a random crop may lie: over a mask's foreground for `around=`, and on enough valid pixels for `min_valid=`."""

import numpy as np

from gpudata.datasets.columns import depths_of
from gpudata.datasets.foreground import Foreground
from gpudata.ops.canvas import Canvas
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans import steps
from gpudata.plans.plan import mapped_rectangles
from indexers.base.arena import Array

PLACES_TRIED = 64


def foreground_places(draft: Draft, mask: ImageDraft, rows: Array, uniform: Array) -> Array:
    """A random non-zero place (z, y, x) in the mask of each sample of `rows`. Other samples and empty masks get -1.

    `uniform` has PLACES_TRIED numbers for each sample. Places are drawn from the stored mask and followed through its
    plan. The mask is rendered and searched only if none of them is still in view, or if the plan changes its values.
    """
    places, table = np.full((draft.count, 3), -1), mask.plan.table()
    operations = table[rows][:, [step.planes is None for step in mask.plan.steps], steps.OPERATION]
    only_moved = np.isin(operations, (steps.NOTHING, steps.WARP)).all(axis=1)
    lost = rows[~only_moved].tolist()
    for row, foreground in _foregrounds(draft, mask, rows[only_moved].tolist()).items():
        if len(seen := _seen(mask, table[row], row, foreground, uniform[row])):
            places[row] = seen[0]
        elif foreground:
            lost.append(row)
    if lost:
        made = mask.twin(mask.name)
        made.end_pass(draft.job)
        for row, foreground in _foregrounds(draft, made, lost).items():
            if foreground:
                places[row] = foreground.places(uniform[row, :1])
    return places


def _foregrounds(draft: Draft, mask: ImageDraft, rows: list[int]) -> dict[int, Foreground]:
    """The foregrounds of the masks that the pass starts from. The dataset's own are kept for later epochs."""
    kept, frames = draft.foregrounds if mask.is_first_pass else None, mask.field.frames or 1
    found = {row: kept.get((mask.name, int(draft.indices[row]))) if kept else None for row in rows}

    def search(row: int) -> None:
        clock, volumes = draft.meter.clock(), range(row * frames, (row + 1) * frames)
        found[row] = foreground = Foreground.of(mask.pixels, volumes, lambda nbytes: clock.lap("read", nbytes))
        if kept:
            kept.keep((mask.name, int(draft.indices[row])), foreground)

    draft.workers.share(search, [row for row in rows if found[row] is None])
    return {row: foreground for row, foreground in found.items() if foreground is not None}


def _seen(mask: ImageDraft, table: Array, row: int, foreground: Foreground, uniform: Array) -> Array:
    """Where random places of the source lie in a sample's output, without those that it does not show."""
    if not foreground:
        return np.empty((0, 3), np.int64)
    plan, places = mask.plan, foreground.places(uniform)
    planes = plan.seen_planes(row)
    shown_at = np.full(foreground.shape[0], -1)
    shown_at[planes[planes >= 0]] = np.flatnonzero(planes >= 0)
    forward = np.linalg.inv(np.broadcast_to(plan.to_source(), (len(plan.sizes), 3, 3))[row])
    moved = np.floor((places[:, 1:] + 0.5) @ forward[:2, :2].T + forward[:2, 2]).astype(np.int64)
    seen = (shown_at[places[:, 0]] >= 0) & ((moved >= 0) & (moved < plan.sizes[row])).all(axis=1)
    back = moved + 0.5  # a resampling may show a neighbour there, so the way is gone back as a kernel goes it
    for step in table[table[:, steps.OPERATION] == steps.WARP][::-1]:
        matrix, window = step[steps.MATRIX : steps.RECTANGLE].reshape(2, 3), step[steps.RECTANGLE : steps.BORDER]
        back = back @ matrix[:, :2].T + matrix[:, 2]
        seen &= ((back >= window[:2]) & (back < window[2:])).all(axis=1)
        if step[steps.FILTER] == steps.NEAREST:
            back = np.floor(back) + 0.5
    seen &= foreground.holds(np.column_stack((places[:, 0], back.astype(np.int64))))
    shown: Array = np.column_stack((shown_at[places[:, 0]], moved))[seen]
    return shown


def valid_shares(canvas: Canvas, corners: Array, sizes: Array, rows: Array) -> Array:
    """The share of each crop that is not NaN, in the stored image where that is least. Padding counts as NaN."""
    shares = np.ones(len(rows))
    for image in canvas.images:
        if not image.is_mask and image.pixels.dtype.kind == "f":
            starts, ends = (canvas.in_pixels_of(image, edge) for edge in (corners, corners + sizes))
            crops = np.hstack((starts[:, -2:], ends[:, -2:]))
            rectangles = np.rint(mapped_rectangles(image.plan.to_source(), crops)).astype(np.int64).tolist()
            for place, row in enumerate(rows.tolist()):
                planes = slice(starts[row, 0], ends[row, 0]) if sizes.shape[1] == 3 else slice(None)
                shares[place] = min(shares[place], _valid_share(image, row, planes, *rectangles[row]))
    return shares


def _valid_share(image: ImageDraft, row: int, planes: slice, top: int, left: int, bottom: int, right: int) -> float:
    held, plan, frames = image.hold(), image.plan, image.field.frames or 1
    bottom, right = max(bottom, top + 1), max(right, left + 1)
    window = np.s_[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    depths, taken = depths_of(held), plan.seen_planes(row)[planes]
    valid = 0
    for first in (depths.cumsum() - depths)[row * frames : (row + 1) * frames]:
        for plane in taken[taken >= 0]:
            crop = held.images[first + plane][(..., *window) if held.axes.channels_first else window]
            valid += crop.size - int(np.count_nonzero(np.isnan(crop)))
    return valid / ((bottom - top) * (right - left) * held.channels * frames * len(taken))
