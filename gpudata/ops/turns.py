"""Flips and quarter turns, which copy bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.canvas import Geometry
from gpudata.ops.draft import Draft
from gpudata.plans.plan import scaling
from indexers.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

# From the output's (y, x) to the input's, for 0 to 3 quarter turns anticlockwise, as np.rot90 turns.
_TURNS = np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]], [[-1, 0], [0, -1]], [[0, -1], [1, 0]]])


@dataclass(frozen=True, repr=False)
class _RandomFlip(Geometry):
    p: float = 0.5
    axes: ClassVar[tuple[bool, bool]]

    def check(self) -> None:
        arg.number("p", self.p, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, flipped = self.canvas(draft), (draws.uniform(1) < self.p) & self.axes
        canvas.move(lambda sizes: (scaling(1 - 2 * flipped, flipped * sizes, draft.count), sizes))


class RandomHorizontalFlip(_RandomFlip):
    """Mirror left and right, with probability `p`."""

    axes = (False, True)


class RandomVerticalFlip(_RandomFlip):
    """Mirror top and bottom, with probability `p`."""

    axes = (True, False)


@dataclass(frozen=True, repr=False)
class RandomRot90(Geometry):
    """Turn anticlockwise by one of `turns` quarter turns, each as likely."""

    turns: int | Sequence[int] = (0, 1, 2, 3)

    def check(self) -> None:
        for count in arg.as_tuple(self.turns) or (None,):
            arg.whole("turns", count, -3)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, choices = self.canvas(draft), np.array(arg.as_tuple(self.turns)) % 4
        turns = choices[(draws.uniform(1)[:, 0] * len(choices)).astype(np.int64)]

        def turn(sizes: Array) -> tuple[Array, Array]:
            matrix = scaling(0, (_TURNS[turns].sum(axis=2) < 0) * sizes, draft.count)
            matrix[:, :2, :2] = _TURNS[turns]
            return matrix, np.where(turns[:, np.newaxis] % 2, sizes[:, ::-1], sizes)

        canvas.move(turn)
