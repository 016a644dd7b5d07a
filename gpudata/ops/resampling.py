"""Resizing, rotation and other affine maps."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpudata.hints import check_flags
from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers, Size
from gpudata.ops.base import Trait
from gpudata.ops.canvas import Canvas, Geometry, spelled
from gpudata.ops.draft import Draft
from gpudata.plans import steps
from gpudata.plans.plan import mapped_rectangles, scaling, working_dtype
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class Resize(Geometry):
    """Resize the image.

    size: (height, width), or one number for the shorter side, which keeps the aspect ratio. With (depth, height, width)
        a volume is resized along its depth too, with the same filter. That equals torch's trilinear `interpolate` if
        `antialias` is off, and it takes a pass of its own, so crop first to read less.
    max_size: with one number for `size`, a limit on the longer side.
    interpolation, antialias: see `gd.Op`.

    A second `Resize` of a field is not folded into the first, since two in a row are meant to lose detail.
    """

    size: Size
    interpolation: str = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def check(self) -> None:
        shorter = arg.sides("size", self.size)[0]
        arg.filter_of(self.interpolation)
        check_flags(antialias=self.antialias)
        if self.max_size is not None and len(arg.as_tuple(self.size)) > 1:
            raise ValueError("max_size goes with one number for size, not with (height, width)")
        if self.max_size is not None:
            arg.whole("max_size", self.max_size, shorter)

    @property
    def short_side(self) -> int:
        return max(arg.sides("size", self.size)[-2:])

    def apply(self, draft: Draft, draws: "Draws") -> None:
        size, filter = arg.sides("size", self.size), arg.filter_of(self.interpolation)
        canvas = self.canvas(draft, sides=len(size))
        sizes = canvas.each(size)
        if len(arg.as_tuple(self.size)) == 1:
            sizes = sizes * canvas.sizes // canvas.sizes.min(axis=1, keepdims=True)
            if self.max_size is not None:
                longer = np.maximum(sizes.max(axis=1, keepdims=True), self.max_size)
                sizes = np.maximum(sizes * self.max_size // longer, 1)
        for image in canvas.images:
            if filter != steps.NEAREST and not image.is_mask:
                if image.resized:  # two in a row are meant to lose detail, which one folded resampling would keep
                    image.plan.seal()
                image.resized = True
        canvas.resize(sizes, filter, self.antialias)


@dataclass(frozen=True, repr=False)
class BlockMean(Geometry):
    """Replace each block of `factor` pixels by its mean. `factor` is one number, or (height, width).

    An image's sizes must be multiples of it. Integers become floats, and masks take the pixel in each block's middle.
    """

    factor: Size

    def check(self) -> None:
        arg.height_width("factor", self.factor)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, factor = self.canvas(draft), arg.height_width("factor", self.factor)
        for image in canvas.images:
            if (uneven := (image.plan.sizes % factor).any(axis=1)).any():
                row = uneven.argmax()
                size = spelled(image.plan.sizes[row])
                cause = f"{image.name!r} is {size}, which blocks of {spelled(factor)} do not divide"
                raise draft.error(image.name, row, cause, "Crop it to a multiple before BlockMean.")
            if not image.is_mask and image.plan.dtype.kind in "biu":
                image.plan.dtype = working_dtype(image.plan.dtype)
        canvas.resize(canvas.sizes // factor, steps.BOX, antialias=True)


@dataclass(frozen=True, repr=False)
class RandomRotation(Geometry):
    """Turn anticlockwise by a random angle. It does not antialias.

    degrees: (lowest, highest), or one number for the most in either direction.
    expand: grow the output so that it holds the whole image.
    center: the (x, y) to turn about, in place of the middle. It has no effect with `expand`.
    interpolation, fill, mask_fill: see `gd.Op`.
    """

    degrees: Numbers
    interpolation: str = "nearest"
    expand: bool = False
    center: tuple[float, float] | None = None
    fill: Numbers = 0
    _: KW_ONLY
    mask_fill: Numbers = 0

    @property
    def traits(self) -> Trait:
        lowest, highest = arg.spread("degrees", self.degrees)
        return Trait.MOVES_AT_RANDOM if lowest < highest else Trait.REORIENTS

    def check(self) -> None:
        _check_affine(self)
        check_flags(expand=self.expand)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas = self.canvas(draft)
        angles = arg.between(arg.spread("degrees", self.degrees), draws.uniform(1)[:, 0])
        forward, sizes = about(canvas, None if self.expand else self.center, rotation(-angles)), canvas.sizes
        if self.expand:
            reached = mapped_rectangles(forward, np.hstack((0 * sizes, sizes))).round(6)
            sizes = canvas.snapped(np.ceil(reached[:, 2:]) - np.floor(reached[:, :2]))
            forward[:, :2, 2] += (sizes - canvas.sizes) / 2
        _warp(self, canvas, forward, sizes)


@dataclass(frozen=True, repr=False)
class RandomAffine(Geometry):
    """Shear, turn, scale and shift at random, in that order. The size stays, and it does not antialias.

    degrees: the clockwise angle, as in torchvision: (lowest, highest), or one number for the most in either direction.
    translate: the largest shifts, as shares of (width, height). A shift is rounded to whole pixels.
    scale: the (lowest, highest) factor.
    shear: degrees along x, given as `degrees` is; or (lowest x, highest x, lowest y, highest y). The most is 89.
    center: the (x, y) that stays in place but for the shift; by default the middle.
    interpolation, fill, mask_fill: see `gd.Op`.
    """

    degrees: Numbers
    translate: tuple[float, float] | None = None
    scale: tuple[float, float] | None = None
    shear: Numbers | None = None
    interpolation: str = "nearest"
    fill: Numbers = 0
    center: tuple[float, float] | None = None
    _: KW_ONLY
    mask_fill: Numbers = 0
    own_traits: ClassVar[Trait] = Trait.MOVES_AT_RANDOM

    def check(self) -> None:
        _check_affine(self)
        self._shears()
        arg.positive("scale", arg.interval("scale", self.scale or (1, 1))[0])
        translate = (0, 0) if self.translate is None else arg.numbers("translate", self.translate)
        if len([arg.number("translate", share, 0, 1) for share in translate]) != 2:
            raise ValueError(f"translate must be (share of the width, share of the height), not {self.translate!r}")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, uniform = self.canvas(draft), draws.uniform(6)
        along_x, along_y = (
            np.tan(np.radians(arg.between(*pair))) for pair in zip(self._shears(), uniform.T, strict=False)
        )
        shear = np.moveaxis(np.array([[1 + along_x * along_y, -along_y], [-along_x, np.ones_like(along_x)]]), -1, 0)
        turn = rotation(arg.between(arg.spread("degrees", self.degrees), uniform[:, 2]))
        scales = arg.between(self.scale or (1, 1), uniform[:, 3])
        forward = about(canvas, self.center, turn @ shear * scales[:, np.newaxis, np.newaxis])
        shifts = (2 * uniform[:, 4:] - 1) * canvas.sizes * (self.translate or (0, 0))[::-1]
        forward[:, :2, 2] += canvas.whole_shifts(shifts)
        _warp(self, canvas, forward, canvas.sizes)

    def _shears(self) -> tuple[tuple[float, float], ...]:
        shear = self.shear or 0
        halves = (shear[:2], shear[2:]) if isinstance(shear, tuple) and len(shear) == 4 else (shear, 0)
        return tuple(arg.spread("shear", half, 0, -89, 89) for half in halves)


def _check_affine(op: RandomRotation | RandomAffine) -> None:
    arg.spread("degrees", op.degrees)
    arg.filter_of(op.interpolation)
    arg.fills(op.fill, op.mask_fill)
    if op.center is not None and (len(arg.numbers("center", op.center)) != 2 or not np.isfinite(op.center).all()):
        raise ValueError(f"center must be a finite (x, y), not {op.center!r}")


def rotation(clockwise_degrees: Array) -> Array:
    """Rotation matrices (n, 2, 2) on (y, x). They are rounded, so that right angles are exact."""
    cos, sin = (function(np.radians(clockwise_degrees)).round(15) for function in (np.cos, np.sin))
    return np.moveaxis(np.array([[cos, sin], [-sin, cos]]), -1, 0)


def about(canvas: Canvas, center: tuple[float, float] | None, linear: Array) -> Array:
    """The matrices that apply `linear` and keep the centre in place."""
    centres = canvas.sizes / 2 if center is None else canvas.each(center[::-1])
    forward = scaling(0, centres - (linear @ centres[..., np.newaxis])[..., 0], len(linear))
    forward[:, :2, :2] = linear
    return forward


def _warp(op: RandomRotation | RandomAffine, canvas: Canvas, forward: Array, sizes: Array) -> None:
    canvas.warp(np.linalg.inv(forward), sizes, arg.filter_of(op.interpolation), op.fill, op.mask_fill)
