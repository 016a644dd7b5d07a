"""Blur, noise and gamma. Unlike the ops on colour, they take any number of channels and values of any range."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gpudata.hints import check_flags
from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers, Size
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft
from gpudata.ops.tones import TO_LEVELS
from gpudata.ops.value_fields import Part, change_values, check_numeric
from gpudata.plans import steps
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

_RandomChange = Callable[[Array, "Draws", int | None], Array]

_REACH = math.sqrt(-2 * math.log(steps.ZERO_WEIGHT))  # in deviations: beyond it, a Gaussian's weights count as zero


@dataclass(frozen=True, repr=False)
class GaussianBlur(Op):
    """Blur with a Gaussian. It takes any number of channels, and floats of any range.

    kernel_size: one odd number, or (width, height).
    sigma: the deviation in pixels: one number, or (lowest, highest) to draw from.

    Edges are mirrored, and a pixel becomes NaN if one that has a weight in it is. A volume is blurred within each
    plane.
    """

    kernel_size: Size
    sigma: Numbers = (0.1, 2.0)

    def check(self) -> None:
        sizes = [arg.whole("kernel_size", size) for size in arg.as_tuple(self.kernel_size)]
        if len(sizes) not in (1, 2) or not all(size % 2 for size in sizes):
            raise ValueError(f"kernel_size must be one odd number or (width, height), not {self.kernel_size!r}")
        _positive_bounds("sigma", self.sigma)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        sigmas = arg.between(_positive_bounds("sigma", self.sigma), draws.uniform(1))
        margins = np.minimum(np.array(arg.as_tuple(self.kernel_size))[::-1] // 2, np.floor(_REACH * sigmas))
        for image in self.images(draft):
            image.need_axes(self.name)
            image.plan.look_around(np.where(margins.any(axis=1), steps.BLUR, steps.NOTHING), sigmas, margins=margins)


@dataclass(frozen=True, repr=False)
class GaussianNoise(Op):
    """Add normal noise, which is new for each pixel, channel, frame and plane.

    mean, sigma: shares of white for 8-bit and 16-bit pictures, and otherwise in the values' own units.
    clip: hold a picture between black and white. A float image counts as a picture only if all its values lie within 0
        to 1 before the noise, so measurements are not clipped. Nor are float volumes and normalised images.
    fields: it may also name numbers that are no image, which become floats.
    """

    mean: float = 0.0
    sigma: float = 0.1
    clip: bool = True

    def check(self) -> None:
        arg.finite("mean", self.mean)
        arg.finite("sigma", self.sigma, 0)
        check_flags(clip=self.clip)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            _change_at_random(self, draft, name, draws.child(name), self._noisy)
        for image in images:
            plan, white, is_float = image.plan, image.full_scale or 1, image.plan.dtype.kind not in "biu"
            # One plane of a volume may be blank, and so cannot show the range of the rest.
            clips = self.clip and image.full_scale is not None and not (is_float and plan.depths is not None)
            if clips and is_float:
                plan.look_around(steps.WITHIN, 0, white)
            if self.mean:
                plan.change_values(steps.SHIFT_SCALE, -self.mean * white, 1)
            plan.add_noise(self.sigma * white, np.floor(draws.child(image.name).uniform(1) * 2**52))
            if clips:
                plan.change_values(steps.CLIP, 0, white)

    def _noisy(self, rows: Array, draws: "Draws", frame: int | None) -> Array:
        draws = draws if frame is None else draws.child(frame)
        return rows + self.mean + self.sigma * draws.normal(rows[0].size).reshape(rows.shape)


@dataclass(frozen=True, repr=False)
class RandomGamma(Op):
    """Give `sign(x) * white * (|x| / white) ** gamma`, with probability `p`.

    gamma: one number, or (lowest, highest) to draw from.
    fields: it may also name numbers that are no image, which become floats and have a white of 1.

    White is 255 for 8 bits, 65535 for 16, 1 for floats, and for other integers the largest that they hold.
    """

    gamma: Numbers
    p: float = 0.5

    def check(self) -> None:
        _positive_bounds("gamma", self.gamma)
        arg.number("p", self.p, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            _change_at_random(self, draft, name, draws, self._raised)
            draft.rescaled.add(name)
        gammas = self._gammas(draws)
        chosen = gammas[:, 0] != 1
        for image in images:
            plan, dtype = image.plan, image.plan.dtype
            white = image.full_scale or (np.iinfo(dtype).max if dtype.kind in "iu" else 1)
            if dtype == np.uint8:
                plan.look_up(chosen, np.floor(np.linspace(0, 1, steps.LEVELS) ** gammas * TO_LEVELS))
            else:
                plan.change_values(np.where(chosen, steps.GAMMA, steps.NOTHING), gammas, white)

    def _gammas(self, draws: "Draws") -> Array:
        uniform = draws.uniform(2)
        return np.where(uniform[:, :1] < self.p, arg.between(_positive_bounds("gamma", self.gamma), uniform[:, 1:]), 1)

    def _raised(self, rows: Array, draws: "Draws", frame: int | None) -> Array:
        raised: Array = np.sign(rows) * np.abs(rows) ** self._gammas(draws).reshape(-1, *[1] * (rows.ndim - 1))
        return raised


def _positive_bounds(name: str, value: Numbers) -> tuple[float, float]:
    """(lowest, highest), from that or from one number for both."""
    given = arg.as_tuple(value)
    low, high = arg.interval(name, given * 2 if len(given) == 1 else given)
    return arg.positive(name, low), arg.positive(name, high)


def _change_at_random(op: Op, draft: Draft, name: str, draws: "Draws", change: _RandomChange) -> None:
    """Replace a value field by `change(rows, their draws, their frame)`, as floats."""
    check_numeric(op.name, draft, name)
    dtype = np.dtype(np.float64 if draft.fields[name].dtype == np.float64 else np.float32)

    def changed(rows: Array, part: Part) -> Array:
        own = replace(draws, positions=draws.positions[part.samples])
        return change(np.asarray(rows, dtype), own, part.frame).astype(dtype)

    change_values(draft, name, dtype, changed)
