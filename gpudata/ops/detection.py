"""The ops of detection recipes: random scales, crops and margins that mind the boxes, and padding for a batch."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpudata.hints import check_flags
from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers, Size
from gpudata.ops.base import Op, Trait
from gpudata.ops.canvas import Canvas, Geometry
from gpudata.ops.draft import Draft
from gpudata.ops.objects import all_labels, in_view
from gpudata.plans import steps
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_MOST_ROUNDS = 100  # torchvision would go on for ever where no crop can pass


@dataclass(frozen=True, repr=False)
class ScaleJitter(Geometry):
    """Resize to fit into `target_size`, times a random factor. The aspect ratio stays.

    target_size: one number, or two. As in torchvision, the first of two limits the width, and the second the height.
    scale_range: the (lowest, highest) factor.
    interpolation, antialias: see `gd.Op`.
    """

    target_size: Size
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: str = "bilinear"
    antialias: bool = True

    def check(self) -> None:
        arg.height_width("target_size", self.target_size)
        arg.positive("scale_range", arg.interval("scale_range", self.scale_range)[0])
        arg.filter_of(self.interpolation)
        check_flags(antialias=self.antialias)

    @property
    def short_side(self) -> int:
        return int(np.ceil(np.max(self.target_size) * self.scale_range[1]))

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, target = self.canvas(draft), arg.height_width("target_size", self.target_size)[::-1]
        fitting = (target / canvas.sizes).min(axis=1, keepdims=True)
        _rescale(self, canvas, fitting * arg.between(self.scale_range, draws.uniform(1)))


@dataclass(frozen=True, repr=False)
class RandomShortestSize(Geometry):
    """Resize the shorter side to a random one of `min_size`. The aspect ratio stays.

    min_size: one length or several, each as likely as any other.
    max_size: a limit on the longer side.
    interpolation, antialias: see `gd.Op`.
    """

    min_size: Size
    max_size: int | None = None
    interpolation: str = "bilinear"
    antialias: bool = True

    def check(self) -> None:
        arg.wholes("min_size", self.min_size)
        if self.max_size is not None:
            arg.whole("max_size", self.max_size)
        arg.filter_of(self.interpolation)
        check_flags(antialias=self.antialias)

    @property
    def short_side(self) -> int:
        return int(np.max(self.min_size))

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, choices = self.canvas(draft), np.array(arg.as_tuple(self.min_size))
        factors = arg.one_of(choices, draws.uniform(1)) / canvas.sizes.min(axis=1, keepdims=True)
        if self.max_size is not None:
            factors = np.minimum(factors, self.max_size / canvas.sizes.max(axis=1, keepdims=True))
        _rescale(self, canvas, factors)


def _rescale(op: ScaleJitter | RandomShortestSize, canvas: Canvas, factors: Array) -> None:
    sizes = np.maximum((canvas.sizes * factors).astype(np.int64), 1)
    canvas.resize(sizes, arg.filter_of(op.interpolation), op.antialias)


def _on_grid(canvas: Canvas, lengths: Array) -> Array:
    """Lengths rounded down, as torchvision does, to whole pixels of every field."""
    grid = canvas.grid()
    return lengths.astype(np.int64) // grid * grid


@dataclass(frozen=True, repr=False)
class RandomZoomOut(Geometry):
    """Put the image anywhere on a larger canvas, with probability `p`.

    fill, mask_fill: the canvas's value in images, and in masks.
    side_range: the (lowest, highest) factor on the image's sides, from 1 up.
    """

    fill: Numbers = 0
    side_range: tuple[float, float] = (1.0, 4.0)
    p: float = 0.5
    _: KW_ONLY
    mask_fill: Numbers = 0

    own_traits: ClassVar[Trait] = Trait.MOVES_AT_RANDOM

    def check(self) -> None:
        arg.fills(self.fill, self.mask_fill)
        arg.interval("side_range", self.side_range, 1)
        arg.number("p", self.p, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas, uniform = self.canvas(draft), draws.uniform(4)
        factors = np.where(uniform[:, :1] < self.p, arg.between(self.side_range, uniform[:, 1:2]), 1)
        margins = _on_grid(canvas, canvas.sizes * factors) - canvas.sizes
        before = _on_grid(canvas, margins * uniform[:, 2:])
        canvas.pad(before, margins - before, steps.FILL, self.fill, self.mask_fill)


@dataclass(frozen=True, repr=False)
class RandomIoUCrop(Geometry):
    """Crop as the SSD detector does. Boxes whose centres it leaves out are dropped at once, unlike in torchvision.

    It draws an overlap, and then tries crops until one has that intersection over union with a box whose centre it
    holds. If none has, it starts again, up to 100 times. After that the sample stays whole, as does one without boxes.

    min_scale, max_scale: the bounds of each side of a crop, as a share of the image's.
    min_aspect_ratio, max_aspect_ratio: the bounds of a crop's width over its height.
    sampler_options: the overlaps to draw from, where 1 means no crop. The default is (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1).
    trials: how many crops are tried for one overlap.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: tuple[float, ...] | None = None
    trials: int = 40

    own_traits: ClassVar[Trait] = Trait.CROPS

    def check(self) -> None:
        arg.interval("(min_scale, max_scale)", (self.min_scale, self.max_scale), 0, 1)
        arg.number("max_aspect_ratio", self.max_aspect_ratio, arg.finite("min_aspect_ratio", self.min_aspect_ratio, 0))
        if self.sampler_options is not None:
            arg.numbers("sampler_options", self.sampler_options)
        arg.whole("trials", self.trials)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas = self.canvas(draft)
        owners = {name: image for name in draft.boxes for image in canvas.images if draft.owner_of(name) == image.name}
        if not owners:
            raise _no_boxes(self)
        sets = [in_view(draft, name) for name in owners]
        rectangles = [
            boxes.rectangles * np.tile(canvas.sizes / image.plan.sizes, 2)[:, np.newaxis]
            for boxes, image in zip(sets, owners.values(), strict=True)
        ]
        crops, is_cropped = self._crops(canvas, np.hstack(rectangles), np.hstack([one.alive for one in sets]), draws)
        for boxes, own in zip(sets, rectangles, strict=True):
            boxes.alive &= _hold_centres(crops[:, np.newaxis], own) | ~is_cropped[:, np.newaxis]
        canvas.crop(crops[:, :2], crops[:, 2:] - crops[:, :2])

    def _crops(self, canvas: Canvas, boxes: Array, alive: Array, draws: "Draws") -> tuple[Array, Array]:
        """Each sample's crop as (top, left, bottom, right), and whether it got one."""
        crops, is_cropped = np.hstack((0 * canvas.sizes, canvas.sizes)), np.zeros(len(boxes), bool)
        options, grid = np.array(self.sampler_options or _OVERLAPS, ndmin=1), canvas.each(canvas.grid())
        rows = np.flatnonzero(alive.any(axis=1))
        for number in range(_MOST_ROUNDS):
            if not len(rows):
                break
            uniform = replace(draws.child(number), positions=draws.positions[rows]).uniform(1 + 4 * self.trials)
            overlaps = arg.one_of(options, uniform[:, 0])
            rows, uniform, overlaps = rows[overlaps < 1], uniform[overlaps < 1, 1:], overlaps[overlaps < 1]
            tried = self._trials(canvas.sizes[rows], grid[rows], uniform.reshape(len(rows), self.trials, 4))
            passed = self._pass(tried, boxes[rows], alive[rows], overlaps)
            found = passed.any(axis=1)
            crops[rows[found]], is_cropped[rows[found]] = tried[found, passed[found].argmax(axis=1)], True
            rows = rows[~found]
        return crops, is_cropped

    def _trials(self, sizes: Array, grid: Array, uniform: Array) -> Array:
        """Random crops, as an array of (samples, trials, 4)."""
        cells, grid = (sizes // grid)[:, np.newaxis], grid[:, np.newaxis]
        lengths = (cells * arg.between((self.min_scale, self.max_scale), uniform[..., :2])).astype(np.int64)
        corners = ((cells - lengths) * uniform[..., 2:]).astype(np.int64)
        return np.concatenate((corners * grid, (corners + lengths) * grid), axis=-1)

    def _pass(self, crops: Array, boxes: Array, alive: Array, overlaps: Array) -> Array:
        """Whether each crop has an allowed shape, and enough overlap with a box whose centre it holds."""
        heights, widths = crops[..., 2] - crops[..., 0], crops[..., 3] - crops[..., 1]
        crops, boxes = crops[:, :, np.newaxis], boxes[:, np.newaxis]
        sides = np.minimum(crops[..., 2:], boxes[..., 2:]) - np.maximum(crops[..., :2], boxes[..., :2])
        shared = sides[..., 0] * sides[..., 1]  # both are positive where a centre is held
        unions = (heights * widths)[..., np.newaxis] + (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1) - shared
        enough = (shared >= overlaps.reshape(-1, 1, 1) * unions) & _hold_centres(crops, boxes) & alive[:, np.newaxis]
        allowed = (self.min_aspect_ratio * heights <= widths) & (widths <= self.max_aspect_ratio * heights)
        passed: Array = allowed & enough.any(axis=-1)
        return passed


def _hold_centres(crops: Array, boxes: Array) -> Array:
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    inside = (crops[..., :2] < centres) & (centres < crops[..., 2:])
    held: Array = inside[..., 0] & inside[..., 1]
    return held


@dataclass(frozen=True, repr=False)
class SanitizeBoundingBoxes(Op):
    """Drop boxes that are too small, with their labels, masks and keypoints.

    min_size, min_area: the least side and the least area of a box that stays, in the pixels of its image at this point.
    without: a label of the boxes, such as "iscrowd". Boxes for which it is not zero are dropped too.
    fields: the boxes to look at; by default all. Their fields say what goes with them, so there is no `labels_getter`.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    _: KW_ONLY
    without: str | None = None

    def check(self) -> None:
        arg.number("min_size", self.min_size, 0)
        arg.number("min_area", self.min_area, 0)
        if self.without is not None:
            arg.field_name("without", self.without)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        draft.check_names(self.name, self.names)
        names = self.names or list(draft.boxes)
        if not names or not draft.boxes.keys() >= set(names):
            raise _no_boxes(self)
        for name in names:
            boxes = in_view(draft, name)
            rectangles = boxes.rectangles.astype(np.float32)  # as they are delivered
            sides = rectangles[..., 2:] - rectangles[..., :2]
            boxes.alive &= (sides >= self.min_size).all(axis=-1) & (sides.prod(axis=-1) >= self.min_area)
        if self.without is not None:
            draft.check_names(self.name, [self.without])
            if (owner := draft.boxes_with(self.without)) is None or self.without not in draft.values:
                raise ValueError(f"{self.name}: without={self.without!r} must be among the labels= of gd.Boxes")
            draft.boxes[owner].drop(all_labels(draft, self.without, owner).astype(bool))


def _no_boxes(op: Op) -> ValueError:
    among = f" for fields={op.fields!r}" if op.names else ""
    return ValueError(f"{op.name} finds no boxes{among}. Declare them with gd.Boxes, or open with annotations=")


@dataclass(frozen=True, repr=False)
class PadBatch(Geometry):
    """Pad at the bottom and on the right to the batch's largest height and width, so that all samples can be stacked.

    multiple: what those are rounded up to: one number, (height, width), or (depth, height, width). Volumes are also
        padded after their last plane.
    fill, mask_fill: the margin's value in images, and in masks.
    """

    multiple: Size = 1
    fill: Numbers = 0
    _: KW_ONLY
    mask_fill: Numbers = 0

    own_traits: ClassVar[Trait] = Trait.WHOLE_BATCH | Trait.PADS

    def check(self) -> None:
        arg.sides("multiple", self.multiple)
        arg.fills(self.fill, self.mask_fill)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        multiple = arg.sides("multiple", self.multiple)
        if len(multiple) == 2 and any(image.plan.depths is not None for image in self.images(draft, masks=True)):
            multiple = (multiple[0] if len(arg.as_tuple(self.multiple)) == 1 else 1, *multiple)
        canvas = self.canvas(draft, sides=len(multiple))
        if (lack := -(-canvas.sizes.max(axis=0) // multiple) * multiple - canvas.sizes).any():
            canvas.pad(0 * lack, lack, steps.FILL, self.fill, self.mask_fill)
