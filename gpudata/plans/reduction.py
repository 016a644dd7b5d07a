"""Decoding pictures at a reduced size, where a plan would shrink them anyway."""

import copy
from dataclasses import replace

import numpy as np

from gpudata.plans import steps
from gpudata.plans.plan import Plan
from indexers.pixels import Pixels


def reduce(pixels: Pixels, plan: Plan) -> tuple[Pixels, Plan]:
    """The smallest pixels that still have one for each of the output's, and the same geometry on them."""
    place = plan.resampler
    if place is None or len(pixels.sizes) != len(plan.sizes):
        return pixels, plan
    step, before = plan.steps[place], plan.steps[:place]
    if step.rectangle is None or step.border != steps.EDGE or any(other.rectangle is not None for other in before):
        return pixels, plan
    if step.filter == steps.BOX:  # a block whose edges fall on the centres of reduced pixels would hold none
        return pixels, plan
    linear = plan.to_source()[..., :2, :2]
    scales = np.hypot(linear[..., 0], linear[..., 1]).min(axis=-1)
    pixels, factors = pixels.reduced(np.broadcast_to(scales, len(plan.sizes)))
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
    return pixels, plan
