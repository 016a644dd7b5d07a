"""A plan: the ops on one image field, folded into steps that one pass over the pixels can run.

Everything here is arithmetic on whole batches. A matrix is (n, 3, 3) and maps an op's output (y, x, 1) to its input.
"""

import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpudata.plans import steps
from gpudata.plans.depth import mirrored, run_of_planes
from indexers.base.arena import Array

_IDENTITY = np.eye(3)
# Nearest neighbour must break a tie the same way whatever flips are folded around it.
_TIE_BREAK = np.array([[1, 0, 1e-7], [0, 1, 1e-7], [0, 0, 1]])
# How many axes each member of a step has where it is for all samples.
_OWN_AXES = {
    **dict.fromkeys(["operation", "border", "filter"], 0),
    **dict.fromkeys(["a", "b", "rectangle", "support", "planes", "levels"], 1),
    "matrix": 2,
}


@dataclass
class Step:
    """One step of a plan, with members as `gpudata.plans.steps` describes its columns.

    Each member is either one value for all samples, or has a sample on its first axis.
    """

    operation: Any
    a: ArrayLike = 0.0  # (), (channels,), (n, 1) or (n, channels)
    b: ArrayLike = 0.0
    matrix: Array = field(default_factory=lambda: _IDENTITY)
    rectangle: Array | None = None
    border: Any = steps.EDGE
    filter: Any = steps.CONTINUOUS
    support: ArrayLike = 1.0
    plain: bool = False  # a WARP of crops, flips and quarter turns alone
    planes: Array | None = None  # bool, like `Plan.planes`: those that it applies to, if not to all
    levels: Array | None = None  # (n, LEVELS), for a LOOK_UP
    seals: bool = False  # no later geometry is folded into it, or into a step before it

    @property
    def is_warp(self) -> bool:
        return self.is_one_of(steps.WARP)

    @property
    def is_linear(self) -> bool:
        return self.is_one_of(steps.SHIFT_SCALE, steps.CLIP)

    @property
    def fills(self) -> bool:
        """Whether its border is a fill for any sample."""
        return bool(np.count_nonzero(self.border == steps.FILL))

    @property
    def weighs(self) -> bool:
        """Whether it has a filter for every sample."""
        return isinstance(self.filter, int) and self.filter > steps.NEAREST

    def is_one_of(self, *operations: int) -> bool:
        """Whether it is one of these operations. A step with an operation for each sample is none of them."""
        return isinstance(self.operation, int) and self.operation in operations

    def take(self, rows: Array) -> "Step":
        """The step of these samples."""
        members = {name: getattr(self, name) for name in _OWN_AXES}
        own = {name: value[rows] for name, value in members.items() if np.ndim(value) > _OWN_AXES[name]}
        return replace(self, **own)

    def only_for(self, chosen: Array, sizes: Array) -> "Step":
        """A step that does the same to the chosen samples, and nothing to the others, which have these sizes."""
        if not self.is_warp:
            planes = None if self.planes is None else self.planes & chosen[:, np.newaxis]
            return replace(self, operation=np.where(chosen, self.operation, steps.NOTHING), planes=planes)
        assert self.rectangle is not None
        return replace(
            self,
            matrix=np.where(chosen[:, np.newaxis, np.newaxis], self.matrix, _IDENTITY),
            rectangle=np.where(chosen[:, np.newaxis], self.rectangle, _frames(sizes)),
            border=np.where(chosen, self.border, steps.EDGE),
            filter=np.where(chosen, self.filter, steps.CONTINUOUS),
            seals=self.seals or self.weighs,
        )


class Plan:
    """How to make each sample's output from its source image, as a list of steps.

    Geometry is folded as it is added. A crop, flip or quarter turn merges into the WARP before it. Each WARP keeps the
    rectangle that was in view before it, so that a rotation after a crop cannot bring back what was cropped away.
    Resamplings in a row widen one filter. Nothing is folded across a step that `seals`.

    sizes, channels, dtype: of the output so far. Values are rounded to `dtype` only when they are written.
    working_channels: how many channels the steps work on: the source's, or three copies of its one.
    moved: whether it has any geometry.
    depths, planes: for volumes, the output's depths, and the source plane of each output plane. Steps work on each
        plane by itself. The constructor then takes sizes of (depth, height, width).
    """

    def __init__(self, sizes: Array, channels: int, dtype: np.dtype[Any]) -> None:
        self.sizes, self.channels, self.working_channels, self.dtype = sizes[:, -2:], channels, channels, dtype
        self.steps = [Step(steps.WARP, rectangle=_frames(self.sizes), plain=True)]
        self.moved = False
        self.depths = sizes[:, 0] if sizes.shape[1] == 3 else None
        self.planes = None if self.depths is None else run_of_planes(0 * self.depths, self.depths)

    @property
    def full_sizes(self) -> Array:
        """`sizes`, after the depth of volumes."""
        return self.sizes if self.depths is None else np.column_stack((self.depths, self.sizes))

    @property
    def only_copies(self) -> bool:
        """Whether each output pixel is a source pixel, found by one plain WARP."""
        return len(self.steps) == 1 and self.steps[0].plain

    @property
    def has_seals(self) -> bool:
        """Whether any step seals. If none does, only the `resampler` can begin a stage."""
        return any(step.seals for step in self.steps)

    @property
    def erases_with_noise(self) -> bool:
        return any(np.any(step.operation == steps.NOISE) for step in self.steps)

    @property
    def resampler(self) -> int | None:
        """The place of the step that weighs pixels, and into which another resampling would be folded."""
        return next((place for place in self._unsealed() if self.steps[place].weighs), None)

    def take(self, rows: Array) -> "Plan":
        """A plan of its own for these samples."""
        plan = copy.copy(self)
        plan.sizes, plan.steps = self.sizes[rows], [step.take(rows) for step in self.steps]
        if self.depths is not None and self.planes is not None:
            plan.depths, plan.planes = self.depths[rows], self.planes[rows]
        return plan

    def change_values(self, operation: Any, a: ArrayLike = 0.0, b: ArrayLike = 0.0) -> None:
        """Add a value step."""
        self.steps.append(Step(operation, a, b))

    def look_around(self, operation: Any, a: ArrayLike = 0.0, b: ArrayLike = 0.0, margins: ArrayLike = 0.0) -> None:
        """Add a value step that has a margin or needs a statistic, at least for some samples."""
        a = np.broadcast_to(a, (len(self.sizes), self.channels))
        self.steps.append(Step(operation, a, b, rectangle=_frames(self.sizes), support=margins, seals=True))

    def look_up(self, chosen: Array, levels: Array) -> None:
        """Put the 8-bit values of the chosen samples through a table each."""
        self.change_values(np.where(chosen, steps.ROUND, steps.NOTHING))
        self.steps.append(Step(np.where(chosen, steps.LOOK_UP, steps.NOTHING), 1, 1, levels=levels))

    def add_noise(self, sigma: float, seeds: Array) -> None:
        self.steps.append(Step(steps.GRAIN, sigma, seeds, support=self.channels))

    def seal(self) -> None:
        """Have later geometry work on the result so far, and not be folded into it."""
        self.steps.append(Step(steps.NOTHING, seals=True))

    def branch(self) -> "Plan":
        """A plan that goes on from here, and leaves this one as it is until `merge`."""
        branch = copy.copy(self)
        branch.steps = list(map(copy.copy, self.steps))
        branch.seal()
        return branch

    def merge(self, branches: Sequence["Plan"], picks: Array) -> None:
        """Give each sample the further steps of the branch that it picks. The branches must end with equal channels."""
        tails = [branch.steps[len(self.steps) + 1 :] for branch in branches]
        if self.depths is not None:
            self._merge_planes(branches, picks)
        for number, (branch, tail) in enumerate(zip(branches, tails, strict=True)):
            chosen = picks == number
            for step in tail:
                own = step.only_for(chosen, self.sizes)
                if not own.is_warp:
                    self.steps.append(own)
                elif own.plain:
                    self._compose(own)
                else:
                    self._append(own)
            self.sizes = np.where(chosen[:, np.newaxis], branch.sizes, self.sizes)
        self.channels = branches[0].channels
        self.working_channels = max(branch.working_channels for branch in branches)

    def erase(self, operation: int, rectangles: Array, fill: ArrayLike) -> None:
        """Add an ERASE or a NOISE, for the samples whose rectangle is not empty."""
        operations = np.where(rectangles[:, 0] < rectangles[:, 2], operation, steps.NOTHING)
        self.steps.append(Step(operations, fill, rectangle=rectangles))

    def move(self, matrix: Array, sizes: Array) -> None:
        """Add a crop, flip or quarter turn, which maps whole pixels to whole pixels inside the image."""
        self._compose(Step(steps.WARP, matrix=matrix, plain=True))
        self.sizes = sizes

    def pad(self, matrix: Array, sizes: Array, border: int, fill: ArrayLike) -> None:
        self._append(Step(steps.WARP, fill, matrix=matrix, rectangle=_frames(self.sizes), border=border))
        self.sizes = sizes

    def take_planes(self, planes: Array, depths: Array) -> None:
        """Make volumes of these depths from the planes so far. A place past an end means the plane at that end."""
        assert self.depths is not None
        assert self.planes is not None
        planes = planes.clip(0, self.depths[:, np.newaxis] - 1)
        self.planes, self.depths, self.moved = np.take_along_axis(self.planes, planes, axis=1), depths, True
        for step in self.steps:
            if step.planes is not None:
                step.planes = np.take_along_axis(step.planes, planes, axis=1)

    def pad_planes(self, before: Array, depths: Array, border: int, fill: ArrayLike) -> None:
        assert self.depths is not None
        planes = run_of_planes(-before, depths)
        added = (planes < 0) | (planes >= self.depths[:, np.newaxis])
        self.take_planes(mirrored(planes, self.depths, border) if border >= steps.REFLECT else planes, depths)
        if border == steps.FILL:
            self.steps.append(Step(steps.ERASE, fill, rectangle=_frames(self.sizes), planes=added))

    def resample(
        self, matrix: Array, sizes: Array, filter: int, antialias: bool, fill: ArrayLike | None = None
    ) -> None:
        """Add a resampling. With a `fill`, any matrix will do. Without one, it must only scale, inside the image."""
        step, self.sizes = Step(steps.WARP, matrix=matrix, rectangle=_frames(self.sizes), filter=filter), sizes
        if fill is not None:
            step.a, step.border = fill, steps.FILL
        if filter == steps.NEAREST:
            step.matrix = _TIE_BREAK @ matrix
            self._append(step)
            return
        if self.resampler is None:
            self._append(step)
        elif fill is None:
            self._compose(step)
        else:
            step.filter = steps.CONTINUOUS
            self._append(step)
        self._widen_filter(filter, antialias)
        self.clip_overshoot(filter)

    def clip_overshoot(self, filter: int) -> None:
        """Hold integers within their range, which a filter with negative weights may leave."""
        if filter == steps.BICUBIC and self.dtype.kind in "iu":
            self.change_values(steps.CLIP, float(np.iinfo(self.dtype).min), float(np.iinfo(self.dtype).max))

    def seen_planes(self, sample: int) -> Array:
        """The source plane of each of a sample's planes, or -1 where it is filled in. A flat image has one plane."""
        if self.depths is None or self.planes is None:
            return np.zeros(1, np.int64)
        filled = np.any([step.planes[sample] for step in self.steps if step.planes is not None], axis=0)
        return np.where(filled, -1, self.planes[sample])[: self.depths[sample]]

    def to_source(self) -> Array:
        """The matrix from the output so far to the source image, borders aside."""
        return _matrix_of(self.steps)

    def table(self) -> Array:
        """The steps as `gpudata.plans.steps` lays them out, but with a byte offset in `levels()` at LEVELS_AT."""
        widths = [max(np.shape(step.a)[-1:] + np.shape(step.b)[-1:], default=1) for step in self.steps]
        table = np.zeros((len(self.sizes), len(self.steps), steps.PAIRS + 2 * max(widths)))
        for place, (step, width) in enumerate(zip(self.steps, widths, strict=True)):
            rows = table[:, place]
            rows[:, steps.OPERATION] = step.operation
            if step.rectangle is not None:
                rows[:, steps.RECTANGLE : steps.BORDER] = step.rectangle
            if step.levels is not None:
                earlier = sum(other.levels is not None for other in self.steps[:place])
                rows[:, steps.LEVELS_AT] = 4 * steps.LEVELS * (earlier * len(rows) + np.arange(len(rows)))
            if step.is_warp:
                rows[:, steps.MATRIX : steps.RECTANGLE] = step.matrix[..., :2, :].reshape(-1, 6)
            if not step.plain:
                rows[:, steps.BORDER], rows[:, steps.FILTER], rows[:, steps.CHANNELS] = step.border, step.filter, width
                rows[:, steps.SUPPORT : steps.CHANNELS] = step.support
                rows[:, steps.PAIRS : steps.PAIRS + 2 * width : 2] = step.a
                rows[:, steps.PAIRS + 1 : steps.PAIRS + 2 * width : 2] = step.b
        return table

    def levels(self) -> Array | None:
        """The tables of all LOOK_UP steps, if there are any."""
        tables = [step.levels for step in self.steps if step.levels is not None]
        return np.array(tables, np.int32) if tables else None

    def _merge_planes(self, branches: Sequence["Plan"], picks: Array) -> None:
        samples = np.arange(len(picks))
        self.depths = np.array([branch.depths for branch in branches])[picks, samples]
        for branch in branches:  # so that their tables are of one length
            branch.take_planes(run_of_planes(0 * samples, self.depths), self.depths)
        self.planes, self.moved = np.array([branch.planes for branch in branches])[picks, samples], True
        for place, step in enumerate(self.steps):
            if step.planes is not None:
                step.planes = np.array([branch.steps[place].planes for branch in branches])[picks, samples]

    def _unsealed(self) -> range:
        """The places of the steps that geometry may be folded into, from the last backwards."""
        last = len(self.steps) - 1
        return range(last, next((place for place in range(last, -1, -1) if self.steps[place].seals), -1), -1)

    def _compose(self, warp: Step) -> None:
        """Fold a WARP that keeps rectangles upright into the last one, carrying erased rectangles along."""
        self.moved = True
        open_steps = [self.steps[place] for place in self._unsealed()]
        if not any(step.is_warp for step in open_steps):
            warp.rectangle = _frames(self.sizes) if warp.rectangle is None else warp.rectangle
            self.steps.append(warp)
            return
        for step in open_steps:
            if step.is_warp:
                step.matrix, step.plain = step.matrix @ warp.matrix, step.plain and warp.plain
                return
            if step.rectangle is not None:
                step.rectangle = mapped_rectangles(np.linalg.inv(warp.matrix), step.rectangle)

    def _append(self, warp: Step) -> None:
        """Add a WARP. If the last one is plain, it is folded in, and what that showed becomes the new one's window."""
        assert warp.rectangle is not None
        self.moved = True
        last = next((place for place in self._unsealed() if self.steps[place].rectangle is not None), None)
        if last is not None and self.steps[last].plain:
            matrix = self.steps.pop(last).matrix
            warp.matrix, warp.rectangle = matrix @ warp.matrix, mapped_rectangles(matrix, warp.rectangle)
        self.steps.append(warp)

    def _widen_filter(self, filter: int, antialias: bool) -> None:
        """Let the plan's one filter also stand for a further resampling: it becomes the wider kind, and stretches."""
        place = self.resampler
        assert place is not None
        resampler = self.steps[place]
        resampler.filter = max(resampler.filter, filter)
        if antialias:
            linear = _matrix_of(self.steps[place:])[..., :2, :2]
            resampler.support = np.maximum(resampler.support, np.hypot(linear[..., 0], linear[..., 1]))


def _matrix_of(chain: Iterable[Step]) -> Array:
    """The matrix from the output of these steps to their input, borders aside."""
    return functools.reduce(np.matmul, (step.matrix for step in chain if step.is_warp))


def working_dtype(source: np.dtype[np.generic]) -> np.dtype[np.floating]:
    """The float type that steps compute in: float32 where it holds every source value."""
    return np.dtype(np.float32 if source.itemsize <= 2 or source == np.float32 else np.float64)


def scaling(scales: ArrayLike, offsets: ArrayLike, count: int) -> Array:
    """Matrices that scale and then shift (y, x)."""
    matrices = np.zeros((count, 9))
    matrices[:, 0:5:4], matrices[:, 2:6:3], matrices[:, 8] = scales, offsets, 1
    return matrices.reshape(count, 3, 3)


def mapped_rectangles(matrix: Array, rectangles: Array) -> Array:
    """The upright rectangles around mapped ones. Both are (..., 4): top, left, bottom, right."""
    centres, reaches = (rectangles[..., :2] + rectangles[..., 2:]) / 2, (rectangles[..., 2:] - rectangles[..., :2]) / 2
    linear = matrix[..., :2, :2]
    centres = (linear @ centres[..., np.newaxis])[..., 0] + matrix[..., :2, 2]
    reaches = (np.abs(linear) @ reaches[..., np.newaxis])[..., 0]
    return np.concatenate((centres - reaches, centres + reaches), axis=-1)


def _frames(sizes: Array) -> Array:
    frames = np.zeros((len(sizes), 4))
    frames[:, 2:] = sizes
    return frames


def most_reduction(plan: Plan) -> Array:
    """How many times smaller each source may be decoded, and still have a pixel for each of the output's."""
    place, ones = _first_filter(plan), np.ones(len(plan.sizes))
    if place is None or plan.depths is not None:
        return ones
    step, before = plan.steps[place], plan.steps[:place]
    if step.rectangle is None or step.border != steps.EDGE or any(other.rectangle is not None for other in before):
        return ones
    if step.filter == steps.BOX:  # a block whose edges fall on the centres of reduced pixels would hold none
        return ones
    later = takewhile(lambda other: not other.seals, plan.steps[place:])
    linear = _matrix_of(later)[..., :2, :2]
    most: Array = ones * np.hypot(linear[..., 0], linear[..., 1]).min(axis=-1)
    return most


def _first_filter(plan: Plan) -> int | None:
    return next((place for place, step in enumerate(plan.steps) if step.weighs), None)


def reduced(plan: Plan, factors: Array) -> Plan:
    """The same plan for sources that are smaller by these factors, which must be within `most_reduction`."""
    if (place := _first_filter(plan)) is None or (factors == 1).all():
        return plan
    step = plan.steps[place]
    assert step.rectangle is not None
    factors = factors[:, np.newaxis]
    corners = step.rectangle / factors
    plan = copy.copy(plan)
    plan.steps = list(plan.steps)
    plan.steps[place] = replace(
        step,
        matrix=step.matrix / np.where([True, True, False], factors, 1)[..., np.newaxis],
        rectangle=np.hstack((np.floor(corners[:, :2]), np.ceil(corners[:, 2:]))),
        support=np.maximum(step.support / factors, 1),
    )
    return plan
