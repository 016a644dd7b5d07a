"""The boxes of a batch and their keypoints, as they follow their image."""

import copy
from collections.abc import Sequence

import numpy as np

from gpudata.plans.plan import mapped_rectangles
from indexers.base.arena import Array

_SWAP_AXES = [1, 0, 3, 2]  # between (x0, y0, x1, y1) and (top, left, bottom, right)
_SLIVER = 1e-3  # pixels: what float32 coordinates leave of a box that ends on the view's edge


class BoxSet:
    """A batch's boxes. `counts` says how many each sample began with, and `alive` which are still in view.

    rectangles: (samples, boxes, 4): top, left, bottom, right.
    points: by field, (samples, boxes, points, 2 or 3): x, y and perhaps a visibility, which is 0 for a hidden point.
    """

    def __init__(self, column: Sequence[Array]) -> None:
        self.counts = np.array([len(boxes) for boxes in column])
        self.alive = np.arange(self.counts.max()) < self.counts[:, np.newaxis]
        self.rectangles = np.zeros((*self.alive.shape, 4))
        self.rectangles[self.alive] = np.concatenate(column)[:, _SWAP_AXES]
        self.points: dict[str, Array] = {}
        self._mirror_orders: dict[str, Array] = {}

    @property
    def kept(self) -> Array:
        """Whether each box is still in view, with all samples end to end."""
        kept: Array = self.alive[self._given]
        return kept

    @property
    def _given(self) -> Array:
        return np.arange(self.alive.shape[1]) < self.counts[:, np.newaxis]

    def carry(self, name: str, column: Sequence[Array], flip_pairs: Sequence[tuple[int, int]]) -> None:
        """Take on the keypoints of each sample's boxes."""
        points = np.concatenate(column)
        self.points[name] = np.zeros((*self.alive.shape, *points.shape[1:]))
        self.points[name][self._given] = points
        order = self._mirror_orders[name] = np.arange(points.shape[1])
        for one, other in flip_pairs:
            order[[one, other]] = other, one

    def drop(self, unwanted: Array) -> None:
        """Drop the boxes that `unwanted` marks, which has all samples end to end."""
        self.alive[self._given] &= ~unwanted

    def take(self, samples: Array) -> "BoxSet":
        """The boxes of these samples, which may repeat."""
        taken = copy.copy(self)
        taken.counts, taken.alive = self.counts[samples], self.alive[samples]
        taken.rectangles = self.rectangles[samples]
        taken.points = {name: points[samples] for name, points in self.points.items()}
        return taken

    def adopt(self, other: "BoxSet", rows: Array) -> None:
        """Take over some samples' boxes from a copy that other ops have worked on."""
        self.alive[rows], self.rectangles[rows] = other.alive[rows], other.rectangles[rows]
        for name, points in self.points.items():
            points[rows] = other.points[name][rows]

    def follow(self, matrix: Array, sizes: Array) -> None:
        """Move with an op whose matrix maps its output, of these sizes, to its input."""
        forward = np.linalg.inv(matrix)
        self.rectangles = mapped_rectangles(forward[:, np.newaxis], self.rectangles)
        for name, points in self.points.items():
            self.points[name] = _moved(points, forward, self._mirror_orders[name])
            _hide_outside(self.points[name], sizes)
        self.clip(sizes)

    def clip(self, sizes: Array) -> None:
        starts, ends, limits = self.rectangles[..., :2], self.rectangles[..., 2:], sizes[:, np.newaxis]
        self.alive &= ((ends > _SLIVER) & (starts < limits - _SLIVER)).all(axis=-1)
        self.rectangles = self.rectangles.clip(0, np.tile(limits, 2))

    def remaining(self) -> Array:
        """The boxes in view as float32 (x0, y0, x1, y1), with all samples end to end."""
        boxes: Array = self.rectangles[self.alive][:, _SWAP_AXES].astype(np.float32)
        return boxes

    def remaining_points(self) -> dict[str, Array]:
        """The keypoints of those boxes, as float32."""
        return {name: points[self.alive].astype(np.float32) for name, points in self.points.items()}


def _moved(points: Array, forward: Array, mirror_order: Array) -> Array:
    """Keypoints after a map on (y, x). Where that mirrors, a left eye becomes a right one."""
    linear, shifts = forward[:, 1::-1, 1::-1], forward[:, 1::-1, 2]
    moved = points.copy()
    moved[..., :2] = points[..., :2] @ linear.mT[:, np.newaxis] + shifts[:, np.newaxis, np.newaxis]
    mirrored = np.broadcast_to(np.linalg.det(linear) < 0, len(points))
    moved[mirrored] = moved[mirrored][:, :, mirror_order]
    return moved


def _hide_outside(points: Array, sizes: Array) -> None:
    """Set the points that cannot be seen to (0, 0, 0), as COCO does. Points without a visibility stay put."""
    if points.shape[-1] == 3:
        places, edges = points[..., :2], sizes[:, np.newaxis, np.newaxis, ::-1]
        outside = ((places < -_SLIVER) | (places > edges + _SLIVER)).any(axis=-1)
        points[outside | (points[..., 2] == 0)] = 0
