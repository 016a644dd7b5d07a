"""The policies, which draw changes of geometry and tone for each sample, within torchvision's ranges."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers
from gpudata.ops.base import Trait
from gpudata.ops.branches import Branch, choose, no_change
from gpudata.ops.canvas import Geometry
from gpudata.ops.colour import check_colour
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.ops.resampling import about, rotation
from gpudata.ops.sub_policies import CHANGES, SUB_POLICIES
from gpudata.ops.tones import Tone, change_tones, lighten_lower_half, white_of
from gpudata.plans import steps
from gpudata.plans.plan import scaling
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

_IDENTITY, _SHEAR_X, _SHEAR_Y, _TRANSLATE_X, _TRANSLATE_Y, _ROTATE = range(6)  # as in CHANGES; tones follow
_TONES = np.array([Tone.__members__.get(name.upper(), Tone.UNCHANGED) for name in CHANGES])
_USUAL = CHANGES.index("Invert")  # how many changes there are without AutoAugment's own
_SOLARIZE_ADD = CHANGES.index("SolarizeAdd")  # timm's own


class _Ranges(NamedTuple):
    """How far each change goes at the highest magnitude."""

    shear: float = 0.3
    shift: float = 0  # in pixels
    shift_share: float = 150 / 331
    degrees: float = 30
    factor: float = 0.9
    lost_bits: int = 4


class _Turn(NamedTuple):
    """One change for each sample: its place in CHANGES, its magnitude in bins, and a number in [0, 1) for its sign."""

    changes: Array
    magnitudes: Array
    sides: Array


class _Policy(Geometry):
    """The base of the policies. A subclass says which changes each sample gets, as `_turns`."""

    num_magnitude_bins: int
    interpolation: str
    fill: Numbers | None
    mask_fill: Numbers
    ranges: ClassVar[_Ranges] = _Ranges()
    own_traits: ClassVar[Trait] = Trait.MOVES_AT_RANDOM

    def check(self) -> None:
        arg.whole("num_magnitude_bins", self.num_magnitude_bins, 2)
        arg.filter_of(self.interpolation)
        arg.fills(0 if self.fill is None else self.fill, self.mask_fill)

    @abstractmethod
    def _turns(self, draws: "Draws") -> Iterator[_Turn]: ...

    def apply(self, draft: Draft, draws: "Draws") -> None:
        pictures = [image for image in self.canvas(draft).images if not image.is_mask]
        for turn in self._turns(draws):
            for image in pictures:
                check_colour(self.name, image)
                self._change_tones(draft, turn, image, white_of(self.name, image))
            moves = (turn.changes != _IDENTITY) & (turn.changes <= _ROTATE) & (turn.magnitudes > 0)
            branches: list[Branch] = [no_change, partial(self._slant, turn), partial(self._shift, turn)]
            shifts = (turn.changes == _TRANSLATE_X) | (turn.changes == _TRANSLATE_Y)
            choose(self.name, draft, branches, moves * (1 + shifts))

    def _change_tones(self, draft: Draft, turn: _Turn, image: ImageDraft, white: float) -> None:
        change_tones(draft.job, image, white, _TONES[turn.changes], self._amounts(turn, white), looks_around=True)

    def _amounts(self, turn: _Turn, white: float) -> Array:
        """Each sample's factor, bits or threshold, as its change and magnitude ask."""
        tones = _TONES[turn.changes]
        bits = np.rint(8 - turn.magnitudes / ((self.num_magnitude_bins - 1) / self.ranges.lost_bits))
        thresholds = white * self._spaced(turn, 1, 0)
        factors = 1 + self._signed(turn, self.ranges.factor)
        return np.where(tones == Tone.POSTERIZE, bits, np.where(tones == Tone.SOLARIZE, thresholds, factors))

    def _slant(self, turn: _Turn, draft: Draft) -> None:
        """Shear or rotate the samples that drew that."""
        canvas, changes = self.canvas(draft), turn.changes
        backward = about(canvas, None, rotation(self._signed(turn, self.ranges.degrees) * (changes == _ROTATE)))
        shears = self._signed(turn, self.ranges.shear)  # about the top left corner
        backward[:, 1, 0] += shears * (changes == _SHEAR_X)
        backward[:, 0, 1] += shears * (changes == _SHEAR_Y)
        canvas.warp(backward, canvas.sizes, arg.filter_of(self.interpolation), self.fill or 0, self.mask_fill)

    def _shift(self, turn: _Turn, draft: Draft) -> None:
        """Shift the samples that drew that. It is by whole pixels, which need no filter."""
        canvas = self.canvas(draft)
        shifts = np.trunc(self._signed(turn, self.ranges.shift + self.ranges.shift_share * canvas.sizes.T))
        shifts = canvas.whole_shifts((shifts * [turn.changes == _TRANSLATE_Y, turn.changes == _TRANSLATE_X]).T)
        canvas.warp(scaling(1, -shifts, draft.count), canvas.sizes, steps.NEAREST, self.fill or 0, self.mask_fill)

    def _signed(self, turn: _Turn, most: ArrayLike) -> Array:
        """Each sample's amount between 0 and `most`, with its random sign."""
        signed: Array = self._spaced(turn, 0, most) * np.where(turn.sides < 0.5, -1, 1)
        return signed

    def _spaced(self, turn: _Turn, first: float, last: ArrayLike) -> Array:
        """Each magnitude's place from `first` to `last`. It rounds as `torch.linspace`, or thresholds would differ."""
        bins, last = self.num_magnitude_bins, np.asarray(last, np.float32)
        step = ((last - np.float32(first)) / np.float32(bins - 1)).astype(np.float64)
        up, down = first + step * turn.magnitudes, last - step * (bins - 1 - turn.magnitudes)
        spaced: Array = np.where(turn.magnitudes < bins // 2, up, down).astype(np.float32).astype(np.float64)
        return spaced


@dataclass(frozen=True, repr=False)
class RandAugment(_Policy):
    """Make `num_ops` random changes of geometry or tone to each sample, with torchvision's ranges and odds.

    magnitude: how strong they are, from 0 to `num_magnitude_bins - 1`.
    magnitude_std: timm's spread, in the same bins. Each change draws its magnitude from a normal distribution, which is
        cut at both ends. With `inf`, it draws evenly from 0 to `magnitude`.
    space: "torchvision", or "timm" for the 15 changes of its "rand-inc1", each made half the time that it is drawn.
        Magnitudes then run from 0 to 10, unless `num_magnitude_bins` is changed. So timm's "rand-m9-mstd0.5-inc1" is
        `RandAugment(2, 9, magnitude_std=0.5, space="timm")`.
    interpolation, fill, mask_fill: see `gd.Op`. No `fill` means 0. It shows wherever an earlier crop removed the
        pixels, and the rim is not blended with it, as in Pillow and unlike in torchvision's tensor ops.

    It takes pictures of 1 or 3 channels, before `Normalize`. Shears, shifts and rotations also move masks, boxes and
    keypoints.
    """

    num_ops: int = 2
    magnitude: float = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Numbers | None = None
    _: KW_ONLY
    magnitude_std: float = 0
    mask_fill: Numbers = 0
    space: str = "torchvision"

    def check(self) -> None:
        super().check()
        arg.choice("space", self.space, dict.fromkeys(("torchvision", "timm")))
        if self.space == "timm" and self.num_magnitude_bins == RandAugment.num_magnitude_bins:
            object.__setattr__(self, "num_magnitude_bins", 11)
        arg.whole("num_ops", self.num_ops, 0)
        arg.number("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1)
        arg.number("magnitude_std", self.magnitude_std, 0)

    def _turns(self, draws: "Draws") -> Iterator[_Turn]:
        for number in range(self.num_ops):
            changes, sides, shares = draws.child(number).uniform(3).T
            if self.magnitude_std == math.inf:
                magnitudes = self.magnitude * shares
            else:
                magnitudes = self.magnitude + self.magnitude_std * draws.child(number, "spread").normal(1)[:, 0]
            if self.space == "timm":
                changes = np.where(changes < 0.5, 1 + 2 * changes * (len(CHANGES) - 1), _IDENTITY)
            else:
                changes = changes * _USUAL
            yield _Turn(changes.astype(np.int64), magnitudes.clip(0, self.num_magnitude_bins - 1), sides)

    def _change_tones(self, draft: Draft, turn: _Turn, image: ImageDraft, white: float) -> None:
        if self.space != "timm":
            super()._change_tones(draft, turn, image, white)
            return
        tones, shares = _TONES[turn.changes], turn.magnitudes / (self.num_magnitude_bins - 1)
        bits, thresholds = 4 - np.floor(4 * shares), (256 - np.floor(256 * shares)) * white / 255
        amounts = np.select(
            [tones == Tone.POSTERIZE, tones == Tone.SOLARIZE], [bits, thresholds], self._amounts(turn, white)
        )
        change_tones(draft.job, image, white, tones, amounts, looks_around=True)
        lighten_lower_half(image, white, np.floor(110 * shares) * (turn.changes == _SOLARIZE_ADD))


@dataclass(frozen=True, repr=False)
class TrivialAugmentWide(_Policy):
    """Make one of 14 changes to each sample, at a random one of `num_magnitude_bins` magnitudes, as torchvision does.

    The other arguments, and the pictures that it takes, are those of `RandAugment`.
    """

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Numbers | None = None
    _: KW_ONLY
    mask_fill: Numbers = 0

    ranges = _Ranges(shear=0.99, shift=32, shift_share=0, degrees=135, factor=0.99, lost_bits=6)

    def _turns(self, draws: "Draws") -> Iterator[_Turn]:
        changes, sides, shares = draws.uniform(3).T
        yield _Turn((changes * _USUAL).astype(np.int64), np.floor(shares * self.num_magnitude_bins), sides)


@dataclass(frozen=True, repr=False)
class AutoAugment(_Policy):
    """Give each sample one of the 25 pairs of changes that were learnt for a `policy`: "imagenet", "cifar10" or "svhn".

    The other arguments, and the pictures that it takes, are those of `RandAugment`.
    """

    policy: str = "imagenet"
    interpolation: str = "nearest"
    fill: Numbers | None = None
    _: KW_ONLY
    mask_fill: Numbers = 0

    num_magnitude_bins = 10

    def check(self) -> None:
        super().check()
        arg.choice("policy", self.policy, SUB_POLICIES)

    def _turns(self, draws: "Draws") -> Iterator[_Turn]:
        uniform, pairs = draws.uniform(5).T, SUB_POLICIES[self.policy]
        own = arg.one_of(pairs, uniform[0])
        for number in range(2):
            changes, chances, magnitudes = own[:, number].T
            changes = np.where(uniform[1 + number] < chances, changes, _IDENTITY).astype(np.int64)
            yield _Turn(changes, magnitudes, uniform[3 + number])
