"""Changes of tone between black and white, as ops of their own and for the policies to draw from.

They round 8-bit values first, and so give the levels of torchvision's tensor ops: exactly, or within 1 for those that
blend. A resampled value that lies on the tie between two levels may round either way on another device. Equalising or a
threshold can widen that one level to many.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from gpudata.backends.base import Job
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans import steps
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

TO_LEVELS = 255.999  # torchvision's factor from floats to 8 bits, which it then rounds down


class Tone(IntEnum):
    """A kind of change. Its amount is a factor, a number of bits or a threshold, and the last three kinds have none."""

    UNCHANGED = 0
    BRIGHTNESS = 1
    COLOR = 2
    CONTRAST = 3
    SHARPNESS = 4
    POSTERIZE = 5
    SOLARIZE = 6
    INVERT = 7
    AUTOCONTRAST = 8
    EQUALIZE = 9


def white_of(user: str, image: ImageDraft) -> float:
    """The value of white in an image, or a ValueError if earlier ops have changed its units."""
    image.need_axes(user)
    if image.full_scale is None:
        raise ValueError(
            f"{user} must know the white of {image.name!r}, as of uint8, uint16 or floats from 0 to 1: "
            "put it before any normalisation, and before a function that gives floats"
        )
    return image.full_scale


def change_tones(job: Job, image: ImageDraft, white: float, tones: Array, amounts: Array, looks_around: bool) -> None:
    """Give each sample its own tone, by its own amount, in one step of the plan.

    `looks_around` says whether any sample could have drawn a tone that needs other pixels. Integers are rounded before
    and rounded down after, which gives the levels of torchvision's look-up tables.
    """
    plan, whole = image.plan, image.plan.dtype.kind in "iu"
    factor_is_one = (tones <= Tone.SHARPNESS) & (amounts == 1)
    tones = np.where(factor_is_one | ((tones == Tone.COLOR) & (plan.channels != 3)), Tone.UNCHANGED, tones)
    band = (white + whole) * 2.0 ** -np.where(tones == Tone.POSTERIZE, amounts, 0)
    level = (white + 1) / steps.LEVELS
    choices: list[tuple[int, ArrayLike, ArrayLike]] = [  # in the order of Tone
        (steps.NOTHING, 0, 0),
        (steps.SHIFT_SCALE, 0, amounts),
        (steps.SATURATION, amounts, 0),
        (steps.CONTRAST, amounts, whole),
        (steps.SHARPEN, amounts, whole),
        (steps.FLOOR, band, 0),
        (steps.SOLARIZE, amounts, white),
        (steps.SOLARIZE, -np.inf, white),
        (steps.STRETCH, 0, white),
        (steps.EQUALIZE, *((1 / level, level) if whole else (TO_LEVELS / white, white / 255))),
    ]
    operations, a, b = (np.choose(tones, column) for column in zip(*choices, strict=True))
    changed = tones != Tone.UNCHANGED
    if whole:
        plan.change_values(np.where(changed, steps.ROUND, steps.NOTHING))
    if looks_around:
        image.look_around(job, operations, a[:, np.newaxis], b[:, np.newaxis], margins=1)
        plan = image.plan
    else:
        plan.change_values(operations, a[:, np.newaxis], b[:, np.newaxis])
    highest = np.where(tones == Tone.POSTERIZE, white + whole - band, white)
    clipped = changed & (operations != steps.SOLARIZE)
    plan.change_values(np.where(clipped, steps.CLIP, steps.NOTHING), 0, highest[:, np.newaxis])
    if whole:
        plan.change_values(np.where(clipped, steps.FLOOR, steps.NOTHING), 1)


def lighten_lower_half(image: ImageDraft, white: float, amounts: Array) -> None:
    """Add each sample's amount, in levels under 128, to the darker half of its values, as timm's SolarizeAdd."""
    plan, whole = image.plan, image.plan.dtype.kind in "iu"
    amounts, level = amounts[:, np.newaxis], white / 255
    if whole:
        plan.change_values(np.where(amounts[:, 0], steps.ROUND, steps.NOTHING))
    # Three mirrorings: the light half to below zero, then the dark half, and then both back.
    for start, axis in ((128 * level, amounts * level), (0, 0), (-np.inf, amounts * level)):
        plan.change_values(np.where(amounts[:, 0], steps.SOLARIZE, steps.NOTHING), start, axis)


class _RandomTone(Op):
    p: float
    tone: ClassVar[Tone]

    def check(self) -> None:
        arg.number("p", self.p, 0, 1)

    def _amount(self, image: ImageDraft, white: float) -> float:
        return 0

    def apply(self, draft: Draft, draws: "Draws") -> None:
        tones = np.where(draws.uniform(1)[:, 0] < self.p, self.tone, Tone.UNCHANGED)
        looks_around = self.tone in (Tone.SHARPNESS, Tone.AUTOCONTRAST, Tone.EQUALIZE)
        for image in self.images(draft):
            white = white_of(self.name, image)
            amounts = np.full(draft.count, float(self._amount(image, white)))
            change_tones(draft.job, image, white, tones, amounts, looks_around)


@dataclass(frozen=True, repr=False)
class RandomInvert(_RandomTone):
    """Swap black and white, with probability `p`. It must know white, so it goes before `Normalize`."""

    p: float = 0.5
    tone = Tone.INVERT


@dataclass(frozen=True, repr=False)
class RandomSolarize(_RandomTone):
    """Invert the values from `threshold` up, with probability `p`. It goes before `Normalize`.

    `threshold` is in the image's units, such as 128 for 8 bits or 0.5 for floats, and cannot be above white.
    """

    threshold: float
    p: float = 0.5
    tone = Tone.SOLARIZE

    def check(self) -> None:
        super().check()
        arg.number("threshold", self.threshold)

    def _amount(self, image: ImageDraft, white: float) -> float:
        if self.threshold > white:
            raise ValueError(
                f"RandomSolarize: the threshold {self.threshold} is above the white of {image.name!r}. "
                f"Give one from 0 to {white:g}"
            )
        return self.threshold


@dataclass(frozen=True, repr=False)
class RandomPosterize(_RandomTone):
    """Keep only the highest `bits` of each value, 0 to 8, with probability `p`. It goes before `Normalize`."""

    bits: int
    p: float = 0.5
    tone = Tone.POSTERIZE

    def check(self) -> None:
        super().check()
        arg.number("bits", arg.whole("bits", self.bits, 0), 0, 8)

    def _amount(self, image: ImageDraft, white: float) -> float:
        return self.bits


@dataclass(frozen=True, repr=False)
class RandomAutocontrast(_RandomTone):
    """Stretch each channel to run from black to white, with probability `p`. It goes before `Normalize`."""

    p: float = 0.5
    tone = Tone.AUTOCONTRAST


@dataclass(frozen=True, repr=False)
class RandomEqualize(_RandomTone):
    """Flatten each channel's histogram of 256 levels, with probability `p`. It goes before `Normalize`."""

    p: float = 0.5
    tone = Tone.EQUALIZE


@dataclass(frozen=True, repr=False)
class RandomAdjustSharpness(_RandomTone):
    """Change the sharpness, with probability `p`. It goes before `Normalize`.

    A `sharpness_factor` of 0 smooths, 1 changes nothing, and 2 sharpens. The outermost pixels stay as they are.
    """

    sharpness_factor: float
    p: float = 0.5
    tone = Tone.SHARPNESS

    def check(self) -> None:
        super().check()
        arg.number("sharpness_factor", self.sharpness_factor, 0, 1e6)

    def _amount(self, image: ImageDraft, white: float) -> float:
        return self.sharpness_factor
