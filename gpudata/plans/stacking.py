"""Merging the plans of several images into one plan for the image that has all their channels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpudata.plans import steps
from gpudata.plans.plan import Plan, Step

# The steps that some channels can go without, with the A and B that leave a channel as it is.
_IDLE = {
    steps.SHIFT_SCALE: (0, 1),
    steps.CLIP: (-math.inf, math.inf),
    steps.FILL_NAN: (math.nan, 0),
    steps.SIGNED_LOG: (0, 0),
    steps.ASINH: (0, 0),
}
_BY_CHANNEL = (*_IDLE, steps.NOTHING, steps.WARP, steps.ERASE, steps.ROUND)


def stacked_steps(plans: Sequence[Plan]) -> list[Step] | None:
    """The steps that do to each plan's channels what that plan does. None if the plans differ too much for that."""
    if any(not np.array_equal(plan.planes, plans[0].planes) for plan in plans):  # type: ignore[arg-type]
        return None
    rests, stacked = [list(plan.steps) for plan in plans], []
    while any(rests):
        heads = [rest[0] if rest else Step(steps.NOTHING) for rest in rests]
        if own := next((head for head in heads if head.is_one_of(*_IDLE)), None):
            takers = [head.is_one_of(own.operation) for head in heads]
            idle = Step(own.operation, *_IDLE[own.operation])
            heads = [head if takes else idle for head, takes in zip(heads, takers, strict=True)]
        elif all(rests) and all(_are_alike(head, heads[0]) for head in heads):
            takers = [True] * len(heads)
        else:
            return None
        rests = [rest[takes:] for rest, takes in zip(rests, takers, strict=True)]
        stacked.append(_side_by_side(heads, plans))
    return stacked


def _are_alike(one: Step, other: Step) -> bool:
    """Whether they differ only in their numbers for each channel, and leave channels apart."""
    same = (np.array_equal(value, getattr(other, name)) for name, value in vars(one).items() if name not in ("a", "b"))
    return all(same) and bool(np.isin(one.operation, _BY_CHANNEL).all())


def _side_by_side(heads: Sequence[Step], plans: Sequence[Plan]) -> Step:
    """One step with the numbers that each plan's step has for its channels."""
    if heads[0].plain:
        return replace(heads[0])
    shapes = [(len(plan.sizes), plan.channels) for plan in plans]
    a = np.hstack([np.broadcast_to(head.a, shape) for head, shape in zip(heads, shapes, strict=True)])
    b = np.hstack([np.broadcast_to(head.b, shape) for head, shape in zip(heads, shapes, strict=True)])
    return replace(heads[0], a=a, b=b)
