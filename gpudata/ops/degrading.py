"""What an instrument does to a signal: blur, noise and gamma. They take values of any range."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers, Size
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft
from gpudata.ops.tones import TO_LEVELS
from gpudata.plans import steps
from indexers.base.arena import Array
from indexers.contract import holds_pixels

if TYPE_CHECKING:
    from gpudata.randomness import Draws

_REACH = math.sqrt(-2 * math.log(steps.ZERO_WEIGHT))  # in deviations: beyond it, a Gaussian's weights count as zero


@dataclass(frozen=True, repr=False)
class GaussianBlur(Op):
    """Blur with an odd `kernel_size`: one number, or (width, height). `sigma` is one number, or (lowest, highest)."""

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
    """Add normal noise. `mean` and `sigma` are shares of white for uint8 and uint16, and else in the values' units.

    clip: hold a picture between black and white. Floats that do not all lie within 0..1 are no picture, and stay free.
    """

    mean: float = 0.0
    sigma: float = 0.1
    clip: bool = True

    def check(self) -> None:
        if not math.isfinite(arg.number("mean", self.mean) + arg.number("sigma", self.sigma, 0)):
            raise ValueError("mean and sigma must be finite")
        if not isinstance(self.clip, bool):
            raise ValueError(f"clip must be True or False, not {self.clip!r}")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            _change_value(self, draft, name, draws.child(name), self._noisy)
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

    def _noisy(self, rows: Array, draws: "Draws") -> Array:
        return rows + self.mean + self.sigma * draws.normal(rows[0].size).reshape(rows.shape)


@dataclass(frozen=True, repr=False)
class RandomGamma(Op):
    """Raise values, as shares of white, to the power `gamma`: one number, or (lowest, highest). They keep their sign.

    It does so with probability `p`. Where white is not known, it is 1 for floats, and for integers their largest.
    """

    gamma: Numbers
    p: float = 0.5

    def check(self) -> None:
        _positive_bounds("gamma", self.gamma)
        arg.number("p", self.p, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            _change_value(self, draft, name, draws, self._raised)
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

    def _raised(self, rows: Array, draws: "Draws") -> Array:
        raised: Array = np.sign(rows) * np.abs(rows) ** self._gammas(draws).reshape(-1, *[1] * (rows.ndim - 1))
        return raised


def _positive_bounds(name: str, value: Numbers) -> tuple[float, float]:
    """(lowest, highest), from that or from one number for both."""
    given = arg.as_tuple(value)
    low, high = arg.interval(name, given * 2 if len(given) == 1 else given)
    return arg.positive(name, low), arg.positive(name, high)


def _change_value(op: Op, draft: Draft, name: str, draws: "Draws", change: Callable[[Array, "Draws"], Array]) -> None:
    """Apply a function of rows and their draws to a value field, which may be ragged or have gaps. It gives floats."""
    field, column = draft.fields[name], draft.values[name]
    if not holds_pixels(field.dtype):
        raise ValueError(f"{op.name} takes numbers, but {name!r} is {field}. Declare its dtype= with gd.Value")
    dtype = np.dtype(np.float64 if field.dtype == np.float64 else np.float32)

    def changed(rows: Any, first: int) -> Array:
        own = replace(draws, positions=draws.positions[first : first + len(rows)])
        return change(np.asarray(rows, dtype), own).astype(dtype)

    if isinstance(column, np.ndarray):
        draft.values[name] = changed(column, 0)
    else:
        draft.values[name] = [None if value is None else changed([value], row)[0] for row, value in enumerate(column)]
    draft.fields[name] = replace(field, dtype=dtype)
