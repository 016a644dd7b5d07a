"""Ops on colour, and erasing."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers
from gpudata.ops.base import Op
from gpudata.ops.canvas import Geometry
from gpudata.ops.crops import ATTEMPTS, check_scale_and_ratio, random_sizes
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.ops.tones import white_of
from gpudata.plans import steps
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

_JITTERS = np.array([steps.SHIFT_SCALE, steps.CONTRAST, steps.SATURATION, steps.HUE])
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


@dataclass(frozen=True, repr=False)
class ColorJitter(Op):
    """Change brightness, contrast, saturation and hue at random, in a random order.

    brightness, contrast, saturation: a factor within (lowest, highest), or one number for how far it may be from 1.
    hue: a shift in turns within (lowest, highest), or one number for the most either way. The limit is 0.5.

    It takes 1 or 3 channels, and grey has no saturation or hue. Values are held between 0 and white, so it goes before
    `Normalize`. On 8-bit pictures it is within 1 level of torchvision.
    """

    brightness: Numbers | None = None
    contrast: Numbers | None = None
    saturation: Numbers | None = None
    hue: Numbers | None = None

    def check(self) -> None:
        self._intervals()

    def apply(self, draft: Draft, draws: "Draws") -> None:
        intervals, uniform = self._intervals(), draws.uniform(8)
        for image in self.images(draft):
            check_colour(self.name, image)
            white = white_of(self.name, image)
            kinds = np.array([kind for kind in intervals if kind <= _CONTRAST or image.plan.channels == 3], np.int64)
            if kinds.size:
                amounts = np.column_stack([arg.between(intervals[kind], uniform[:, kind]) for kind in kinds])
                for turn in uniform[:, 4 + kinds].argsort(axis=1).T:
                    own = np.take_along_axis(amounts, turn[:, np.newaxis], axis=1)
                    _add_jitter(draft, image, kinds[turn], own, _CONTRAST in intervals)
                    image.plan.change_values(steps.CLIP, 0, white)

    def _intervals(self) -> dict[int, tuple[float, float]]:
        """The interval of each kind of change that does anything."""
        factors = {"brightness": self.brightness, "contrast": self.contrast, "saturation": self.saturation}
        intervals = [arg.spread(name, value or 0, 1, 0, math.inf) for name, value in factors.items()]
        intervals.append(arg.spread("hue", self.hue or 0, 0, -0.5, 0.5))
        return {kind: bounds for kind, bounds in enumerate(intervals) if bounds != ((0, 0) if kind == _HUE else (1, 1))}


def _add_jitter(draft: Draft, image: ImageDraft, kinds: Array, amounts: Array, has_contrast: bool) -> None:
    """Add one step, in which each sample gets its own kind of change by its own amount."""
    brightens = kinds[:, np.newaxis] == _BRIGHTNESS
    add = partial(image.look_around, draft.job) if has_contrast else image.plan.change_values
    add(_JITTERS[kinds], np.where(brightens, 0, amounts), np.where(brightens, amounts, 0))


@dataclass(frozen=True, repr=False)
class Grayscale(Op):
    """Make images of 1 or 3 channels grey, with torchvision's weights. `num_output_channels` is 1, or 3 equal ones."""

    num_output_channels: int = 1

    def check(self) -> None:
        if type(self.num_output_channels) is not int or self.num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, not {self.num_output_channels!r}")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for image in self.images(draft):
            check_colour(self.name, image)
            if image.plan.channels == 3:
                image.plan.change_values(steps.SATURATION, 0)
            elif self.num_output_channels == 3 and image.plan.erases_with_noise:
                image.end_pass(draft.job)  # within the pass, each copy of the channel would get noise of its own
            draft.set_channels(image, self.num_output_channels)


@dataclass(frozen=True, repr=False)
class RandomGrayscale(Op):
    """Make images of 1 or 3 channels grey, with probability `p`. They keep their count of channels."""

    p: float = 0.1

    def check(self) -> None:
        arg.number("p", self.p, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        operations = np.where(draws.uniform(1)[:, 0] < self.p, steps.SATURATION, steps.NOTHING)
        for image in self.images(draft):
            check_colour(self.name, image)
            if image.plan.channels == 3:
                image.plan.change_values(operations, 0)


def check_colour(user: str, image: ImageDraft) -> None:
    image.need_axes(user)
    if image.plan.channels not in (1, 3):
        cause = f"{user} takes 1 or 3 channels, but {image.name!r} has {image.plan.channels}"
        raise ValueError(f"{cause}. Leave it out with the op's fields=")


@dataclass(frozen=True, repr=False)
class RandomErasing(Geometry):
    """Fill a random rectangle, with probability `p`. Masks and boxes stay as they are.

    scale: the (lowest, highest) share of the image's area that it covers.
    ratio: its (lowest, highest) height over width. If 10 draws do not fit into the image, nothing is erased.
    value: a number, one for each channel, or "random" for standard normal noise, which suits normalised images.
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: Numbers | str = 0

    def check(self) -> None:
        arg.number("p", self.p, 0, 1)
        check_scale_and_ratio(self.scale, self.ratio)
        if self.value != "random":
            arg.numbers('value, unless it is "random",', self.value)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, uniform = self.canvas(draft, masks=False), draws.uniform(2 * ATTEMPTS + 4)
        sizes, found = random_sizes(canvas, self.scale, (1 / self.ratio[1], 1 / self.ratio[0]), uniform[:, 4:], spare=1)
        sizes *= (found & (uniform[:, 2] < self.p))[:, np.newaxis]
        corners = canvas.random_corners(sizes, uniform[:, :2])
        for image in canvas.images:
            rectangles = np.hstack([canvas.in_pixels_of(image, edge) for edge in (corners, corners + sizes)])
            if isinstance(self.value, str):
                image.plan.erase(steps.NOISE, rectangles, np.floor(uniform[:, 3:4] * 2**52))
            else:
                image.plan.erase(steps.ERASE, rectangles, arg.fill_for(self.name, "value", self.value, image))
