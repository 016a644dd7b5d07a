"""The boxes of a batch, as they follow their image."""

import copy
from collections.abc import Sequence

import numpy as np

from gpudata.plans.plan import mapped_rectangles
from indexers.base.arena import Array

_SWAP_AXES = [1, 0, 3, 2]  # between (x0, y0, x1, y1) and (top, left, bottom, right)
_SLIVER = 1e-3  # pixels: what float32 coordinates leave of a box that ends on the view's edge


class BoxSet:
    """A batch's boxes. `counts` says how many each sample began with, and `alive` which are still in view."""

    def __init__(self, column: Sequence[Array]) -> None:
        self.counts = np.array([len(boxes) for boxes in column])
        self.alive = np.arange(self.counts.max()) < self.counts[:, np.newaxis]
        self._rectangles = np.zeros((*self.alive.shape, 4))
        self._rectangles[self.alive] = np.concatenate(column)[:, _SWAP_AXES]

    def take(self, samples: Array) -> "BoxSet":
        """The boxes of these samples, which may repeat."""
        taken = copy.copy(self)
        taken.counts, taken.alive = self.counts[samples], self.alive[samples]
        taken._rectangles = self._rectangles[samples]
        return taken

    def follow(self, matrix: Array, sizes: Array) -> None:
        """Move with an op whose matrix maps its output, of these sizes, to its input."""
        self._rectangles = mapped_rectangles(np.linalg.inv(matrix)[:, np.newaxis], self._rectangles)
        self.clip(sizes)

    def clip(self, sizes: Array) -> None:
        starts, ends, limits = self._rectangles[..., :2], self._rectangles[..., 2:], sizes[:, np.newaxis]
        self.alive &= ((ends > _SLIVER) & (starts < limits - _SLIVER)).all(axis=-1)
        self._rectangles = self._rectangles.clip(0, np.tile(limits, 2))

    def remaining(self) -> Array:
        """The boxes in view, of one sample after another, as float32 (x0, y0, x1, y1)."""
        boxes: Array = self._rectangles[self.alive][:, _SWAP_AXES].astype(np.float32)
        return boxes
