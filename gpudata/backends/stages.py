"""How each sample's steps are cut into stages, so that a sample pays only for the steps that it drew.

A step that looks at several pixels begins a stage: a filter, a blur, or one that needs a statistic. The steps before it
run once for each pixel, into scratch memory.
"""

import numpy as np

from gpudata.backends.program import Program
from gpudata.plans import steps
from indexers.base.arena import Array

_GEOMETRY = [steps.OPERATION, *range(steps.MATRIX, steps.RECTANGLE), steps.BORDER, steps.FILTER]
_IDLE = np.array([steps.WARP, 1, 0, 0, 0, 1, 0, steps.EDGE, steps.CONTINUOUS])


class Stages:
    """The stages of a program. Each array but `firsts` has a row for each stage, in the order of the images.

    An image's first stage takes its source through the steps that come before any that looks at several pixels.

    firsts: the first stage of each image, and then the count of all stages.
    rows, depths: a stage's image, and how many stages of that image come before it.
    spans: where its steps start and stop, among those of all images.
    regions, areas: (top, left, height, width) of what it needs of its input, and of what it makes.
    channel_strides: how many values lie between the channels that it makes, if they come first.
    weighs, smooths, measures: whether its first step has a filter, has a margin or needs a statistic.
    turns: whether it rotates or shears, so that its rows are no rows of its input.
    is_last: whether it makes the output, and not scratch.
    is_idle: whether it only copies the source for a filter. It is skipped if the filter can read the source itself.
    """

    def __init__(self, program: Program) -> None:
        table, (count, length) = program.table, program.table.shape[:2]
        _drop_idle_warps(program)
        operations, filters = table[..., steps.OPERATION], table[..., steps.FILTER]
        warps = operations == steps.WARP
        weighs = warps & (filters > steps.NEAREST)
        turns = warps & ((table[..., steps.MATRIX + 1] != 0) | (table[..., steps.MATRIX + 3] != 0))
        # Filtering upright and then picking turned pixels gives the same as filtering each of those, and is quicker.
        # It would move noise, which is tied to a stage's output.
        picks = turns & (filters == steps.NEAREST) & _so_far(weighs) & ~_so_far(operations == steps.NOISE)
        begins = weighs | picks | (operations >= steps.FIRST_WITH_MARGIN)

        self.rows, places = np.nonzero(np.hstack((np.ones((count, 1), bool), begins)))
        is_first, starts = places == 0, self.rows * length + np.maximum(places - 1, 0)
        self.firsts = np.append(np.flatnonzero(is_first), len(starts))
        self.depths = np.arange(len(starts)) - self.firsts[self.rows]
        self.spans = np.column_stack((starts, np.append(starts[1:], count * length)))
        self.is_last = _next(is_first)

        leading = np.where(is_first, steps.NOTHING, operations.ravel()[starts])
        self.weighs, self.measures = weighs.ravel()[starts] & ~is_first, leading >= steps.FIRST_WITH_STATISTIC
        self.smooths = (leading >= steps.FIRST_WITH_MARGIN) & ~self.measures
        self.turns = self._any(turns)
        self.is_idle = is_first & _next(self.weighs) & ~self._any(operations != steps.NOTHING)

        self.regions = program.inputs.reshape(-1, 4)[starts]
        self.regions[is_first] = program.regions
        self.regions[np.flatnonzero(self.is_idle) + 1] = self.regions[self.is_idle]
        self.areas = _next(self.regions)
        self.areas[self.is_last] = program.areas
        self.channel_strides = self.areas[:, 2] * self.areas[:, 3]
        self.channel_strides[self.is_last] = program.channel_strides

    def _any(self, marks: Array) -> Array:
        """Whether each stage has a marked step."""
        totals = np.append(0, marks.cumsum())
        found: Array = totals[self.spans[:, 1]] > totals[self.spans[:, 0]]
        return found


def _drop_idle_warps(program: Program) -> None:
    """Take out the WARPs that move nothing, as those of samples that did not draw them."""
    table, outputs = program.table, np.concatenate((program.inputs[:, 1:], program.areas[:, np.newaxis]), axis=1)
    idle = (table[..., _GEOMETRY] == _IDLE).all(axis=2) & (program.inputs == outputs).all(axis=2)
    table[idle, steps.OPERATION] = steps.NOTHING


def _so_far(marks: Array) -> Array:
    """Whether each step, or one before it in its row, is marked."""
    return np.logical_or.accumulate(marks, axis=1)


def _next(values: Array) -> Array:
    """The value that follows each, and after the last the first."""
    return np.concatenate((values[1:], values[:1]))
