"""Ops that copy pixels to other places: crops, padding, flips and quarter turns."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpudata.hints import check_flags
from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers, Size
from gpudata.ops.base import Trait
from gpudata.ops.canvas import Canvas, Geometry, spelled
from gpudata.ops.draft import Draft
from gpudata.ops.placing import PLACES_TRIED, foreground_places, valid_shares
from gpudata.plans import steps
from gpudata.plans.plan import scaling
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws


ATTEMPTS = 10  # torchvision's, for a random rectangle that fits
_VALID_ATTEMPTS = 32

# From the output's (y, x) to the input's, for 0 to 3 quarter turns anticlockwise, as np.rot90 turns.
_TURNS = np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]], [[-1, 0], [0, -1]], [[0, -1], [1, 0]]])


@dataclass(frozen=True, repr=False)
class Pad(Geometry):
    """Add a margin around the image.

    padding: its width in pixels: one number, (x, y), or (left, top, right, bottom).
    padding_mode: "constant" fills it with `fill`, and that of masks with `mask_fill`. "edge" repeats the outermost
        pixel, "reflect" mirrors about it, and "symmetric" mirrors about the edge. Those three refuse boxes, since they
        copy objects to where no box covers them.
    """

    padding: Size
    fill: Numbers = 0
    padding_mode: str = "constant"
    _: KW_ONLY
    mask_fill: Numbers = 0

    own_traits: ClassVar[Trait] = Trait.PADS

    def check(self) -> None:
        arg.margins(self.padding)
        _check_filling(self)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, margins = self.canvas(draft), arg.margins(self.padding)
        before, after = canvas.each(margins[:2]), canvas.each(margins[2:])
        canvas.pad(before, after, arg.BORDERS[self.padding_mode], self.fill, self.mask_fill)


@dataclass(frozen=True, repr=False)
class CenterCrop(Geometry):
    """Crop the middle of the image.

    size: one number, (height, width), or (depth, height, width) for volumes.
    fill, mask_fill: what a smaller image and its masks are padded with, on all sides.
    """

    size: Size
    fill: Numbers = 0
    _: KW_ONLY
    mask_fill: Numbers = 0

    own_traits: ClassVar[Trait] = Trait.CROPS

    def check(self) -> None:
        arg.sides("size", self.size)
        arg.fills(self.fill, self.mask_fill)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        size = arg.sides("size", self.size)
        canvas = self.canvas(draft, sides=len(size))
        sizes = canvas.each(size)
        if (lack := np.maximum(sizes - canvas.sizes, 0)).any():
            before = lack // (2 * canvas.grid()) * canvas.grid()
            canvas.pad(before, lack - before, steps.FILL, self.fill, self.mask_fill)
        canvas.crop(canvas.central_corners(sizes), sizes)


@dataclass(frozen=True, repr=False)
class RandomCrop(Geometry):
    """Crop anywhere in the image. An image that is too small is an error, unless `pad_if_needed` is set.

    size: one number, (height, width), or (depth, height, width) for volumes.
    padding, fill, padding_mode, mask_fill: a margin to add first, as `Pad` does. With three sizes, one number for
        `padding` pads all six sides.
    pad_if_needed: pad a smaller image on both sides by what it lacks, as torchvision does.
    patches: how many crops to take from one read of each sample. An epoch is so many times as long. A sample's patches
        go to successive batches, for which the loader holds two to three batches of whole images. Every other random op
        draws anew for each patch.
    min_valid: the least share of a crop that is not NaN, in every image as it is stored. Padding counts as NaN. If 32
        draws all fall short, the best is taken, so an epoch keeps its length. It reads whole images.
    around: the name of a mask. A crop is then made to contain a place where that is neither zero nor NaN. Each such
        place is as likely as any other, and the crop lies anywhere over it, or anywhere at all if the mask is empty. A
        loader reads each mask once and keeps its places, up to 512 MB in all. It searches a mask at each draw if that
        may differ each time: from `gd.source`, a stream or a random join, or after an op that changes its values.
    p: the share of the crops that `around` applies to.
    """

    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Numbers = 0
    padding_mode: str = "constant"
    _: KW_ONLY
    mask_fill: Numbers = 0
    patches: int = 1
    min_valid: float = 0
    around: str | None = None
    p: float = 1

    own_traits: ClassVar[Trait] = Trait.CROPS | Trait.MOVES_AT_RANDOM

    def check(self) -> None:
        arg.sides("size", self.size)
        arg.margins(self.padding or 0)
        check_flags(pad_if_needed=self.pad_if_needed)
        arg.whole("patches", self.patches)
        arg.number("min_valid", self.min_valid, 0, 1)
        if not isinstance(self.around, str | None):
            raise ValueError(f"around must be the name of a mask, not {self.around!r}")
        if arg.number("p", self.p, 0, 1) != 1 and self.around is None:
            raise ValueError("p is the share of the crops that lie around a mask, so name one with around=")
        _check_filling(self)

    @property
    def outputs_per_sample(self) -> int:
        return self.patches

    def once_per_sample(self) -> "RandomCrop":
        return replace(self, patches=1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        size = arg.sides("size", self.size)
        canvas = self.canvas(draft, sides=len(size))
        sizes = canvas.each(size)
        if self.padding or self.pad_if_needed:
            top, left, bottom, right = arg.margins(self.padding or 0)
            deeper = top if len(arg.as_tuple(self.padding)) == 1 else 0  # one number pads every side
            before = canvas.each((deeper, top, left)[-len(size) :])
            after = canvas.each((deeper, bottom, right)[-len(size) :])
            lack = np.maximum(sizes - canvas.sizes - before - after, 0) if self.pad_if_needed else 0
            canvas.pad(before + lack, after + lack, arg.BORDERS[self.padding_mode], self.fill, self.mask_fill)
        if np.count_nonzero(too_small := canvas.sizes < sizes):
            row, name = too_small.any(axis=1).argmax(), canvas.reference.name
            cause = f"{name!r} is {spelled(canvas.sizes[row])}, which is smaller than the {spelled(size)} of RandomCrop"
            larger = [image.name for image in canvas.images if (canvas.sizes_of(image) >= sizes).all()]
            meant = f"If the size is in the pixels of {larger[0]!r}, give of={larger[0]!r}." if larger else None
            raise draft.error(name, row, cause, meant or "Resize it first, or give pad_if_needed=True.")
        covering = None if self.around is None else self._places(canvas, self.around, draws)
        if self.min_valid:
            canvas.crop(self._valid_corners(canvas, sizes, covering, draws), sizes)
        else:
            canvas.crop(canvas.random_corners(sizes, draws.uniform(len(size)), covering), sizes)

    def _places(self, canvas: Canvas, name: str, draws: "Draws") -> Array:
        """The pixel of the reference that each crop must cover, or -1."""
        draft = canvas.draft
        draft.check_names(self.name, [name])
        if (mask := draft.images.get(name)) not in canvas.images or mask is None or not mask.is_mask:
            raise ValueError(
                f"RandomCrop: around={name!r} must be a mask that it crops, and is {draft.fields[name]}. "
                f"Declare it with fields={{{name!r}: gd.Mask()}}, and name it in the op's fields= if it has any"
            )
        uniform = draws.uniform(3 * _VALID_ATTEMPTS + 1 + PLACES_TRIED)[:, 3 * _VALID_ATTEMPTS :]
        places = foreground_places(draft, mask, np.flatnonzero(uniform[:, 0] < self.p), uniform[:, 1:])
        if mask.plan.depths is None:
            places[:, 0] = -1
        places = places[:, -canvas.sizes.shape[1] :]
        return np.where(places < 0, -1, places * canvas.sizes // canvas.sizes_of(mask))

    def _valid_corners(self, canvas: Canvas, sizes: Array, covering: Array | None, draws: "Draws") -> Array:
        attempts = draws.uniform(sizes.shape[1] * _VALID_ATTEMPTS).reshape(len(sizes), _VALID_ATTEMPTS, -1)
        chosen, best = np.zeros_like(sizes), np.full(len(sizes), -1.0)
        for attempt in range(_VALID_ATTEMPTS):
            if not (rows := np.flatnonzero(best < self.min_valid)).size:
                break
            corners = canvas.random_corners(sizes, attempts[:, attempt], covering)
            shares = valid_shares(canvas, corners, sizes, rows)
            improved = shares > best[rows]
            chosen[rows[improved]], best[rows[improved]] = corners[rows[improved]], shares[improved]
        return chosen


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(Geometry):
    """Crop a random part of the image, and resize it.

    size: of the result: one number for a square, or (height, width).
    scale: the lowest and highest share of the image's area to crop.
    ratio: the lowest and highest width over height of the crop. If 10 draws do not fit into the image, it takes the
        largest central crop of such a ratio.
    interpolation, antialias: see `gd.Op`.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    antialias: bool = True

    own_traits: ClassVar[Trait] = Trait.CROPS | Trait.MOVES_AT_RANDOM

    def check(self) -> None:
        arg.height_width("size", self.size)
        check_scale_and_ratio(self.scale, self.ratio)
        arg.filter_of(self.interpolation)
        check_flags(antialias=self.antialias)

    @property
    def short_side(self) -> int:
        return int(np.max(self.size))

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, uniform = self.canvas(draft), draws.uniform(2 * ATTEMPTS + 2)
        sizes, found = random_sizes(canvas, self.scale, self.ratio, uniform[:, 2:], spare=0)
        corners = canvas.random_corners(sizes, uniform[:, :2])
        if np.count_nonzero(found) < len(found):  # the largest central crop of an allowed ratio
            largest = canvas.sizes[:, ::-1] * (1 / self.ratio[0], self.ratio[1])
            fallback = canvas.snapped(np.minimum(canvas.sizes, largest))
            sizes[~found], corners[~found] = fallback[~found], canvas.central_corners(fallback, np.floor)[~found]
        canvas.crop(corners, sizes)
        resized = canvas.each(arg.height_width("size", self.size))
        canvas.resize(resized, arg.filter_of(self.interpolation), self.antialias)


def random_sizes(
    canvas: Canvas, scale: tuple[float, float], ratio: tuple[float, float], uniform: Array, spare: int
) -> tuple[Array, Array]:
    """Each sample's first random size that fits its image with `spare` pixels left over, and whether any did."""
    areas = arg.between(scale, uniform[:, :ATTEMPTS].T) * (canvas.sizes[:, 0] * canvas.sizes[:, 1])
    log_ratios = arg.between((math.log(ratio[0]), math.log(ratio[1])), uniform[:, ATTEMPTS:].T)
    sides = np.sqrt(areas * np.exp([-log_ratios, log_ratios]))  # NumPy is slow along a last axis of two
    attempts = canvas.snapped(sides.transpose(1, 2, 0))
    inside = attempts <= canvas.sizes - spare
    fits = inside[..., 0] & inside[..., 1]
    first = fits.argmax(axis=0), np.arange(len(uniform))
    return attempts[first], fits[first]


def check_scale_and_ratio(scale: tuple[float, float], ratio: tuple[float, float]) -> None:
    arg.interval("scale", scale, 0)
    arg.positive("ratio", arg.interval("ratio", ratio)[0])


def _check_filling(op: Pad | RandomCrop) -> None:
    arg.fills(op.fill, op.mask_fill)
    arg.choice("padding_mode", op.padding_mode, arg.BORDERS)


# Flips and quarter turns, which copy bits.


@dataclass(frozen=True, repr=False)
class _RandomFlip(Geometry):
    p: float = 0.5
    axes: ClassVar[tuple[bool, bool]]

    @property
    def traits(self) -> Trait:
        return Trait.MOVES_AT_RANDOM if 0 < self.p < 1 else Trait.REORIENTS

    def check(self) -> None:
        arg.number("p", self.p, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, flipped = self.canvas(draft), (draws.uniform(1) < self.p) & self.axes
        canvas.move(lambda sizes: (scaling(1 - 2 * flipped, flipped * sizes, draft.count), sizes))


class RandomHorizontalFlip(_RandomFlip):
    """Mirror left and right, with probability `p`. Keypoints trade places as their `flip_pairs` say."""

    axes = (False, True)


class RandomVerticalFlip(_RandomFlip):
    """Mirror top and bottom, with probability `p`."""

    axes = (True, False)


class RandomDepthFlip(_RandomFlip):
    """Reverse the order of the planes of volumes, with probability `p`."""

    def apply(self, draft: Draft, draws: "Draws") -> None:
        self.canvas(draft, sides=3).flip_depth(draws.uniform(1)[:, 0] < self.p)


@dataclass(frozen=True, repr=False)
class RandomRot90(Geometry):
    """Turn anticlockwise, as `np.rot90` does, by one of `turns` quarter turns. Each entry is as likely as any other."""

    turns: int | Sequence[int] = (0, 1, 2, 3)

    @property
    def traits(self) -> Trait:
        return Trait.MOVES_AT_RANDOM if len(set(arg.as_tuple(self.turns))) > 1 else Trait.REORIENTS

    def check(self) -> None:
        arg.wholes("turns", self.turns, -3)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, choices = self.canvas(draft), np.array(arg.as_tuple(self.turns)) % 4
        turns = arg.one_of(choices, draws.uniform(1)[:, 0])

        def turn(sizes: Array) -> tuple[Array, Array]:
            matrix = scaling(0, (_TURNS[turns].sum(axis=2) < 0) * sizes, draft.count)
            matrix[:, :2, :2] = _TURNS[turns]
            return matrix, np.where(turns[:, np.newaxis] % 2, sizes[:, ::-1], sizes)

        canvas.move(turn)
