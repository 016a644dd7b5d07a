"""How a geometry op moves all of a sample's images, masks and boxes with one draw, whatever their resolutions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans import steps
from gpudata.plans.depth import run_of_planes
from gpudata.plans.plan import scaling
from indexers.base.arena import Array
from indexers.base.errors import DataError

_COARSEST_CELL = 8  # pixels of the smallest field: beyond it, sizes are unrelated rather than a ratio such as 3:2


@dataclass(frozen=True, repr=False)
class Geometry(Op):
    """An op that moves pixels. `of` names the image in whose pixels its sizes are given, by default the first."""

    of: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.of is not None:
            arg.field_name(f"{self.name}: of", self.of)

    def canvas(self, draft: Draft, *, masks: bool = True, sides: int = 2) -> "Canvas":
        """The fields that it moves, with or without masks, as a canvas with 2 or 3 `sides`."""
        images = self.images(draft, masks=masks)
        names = {image.name for image in images}
        if masks:
            images = draft.with_followers(images)
            for name in draft.boxes:
                if (owner := draft.owner_of(name)) not in draft.images:
                    raise ValueError(
                        f"{self.name} cannot move the boxes {name!r}, since their image {owner!r} is gone. "
                        "Let Map or MapBatch return it under that name"
                    )
            if lone := [name for name in draft.values if draft.fields[name].kind == "keypoints"]:
                raise ValueError(
                    f"{self.name} cannot move the keypoints {lone[0]!r}, since their boxes are gone. "
                    "Let Map or MapBatch return those too"
                )
        if self.of is not None:
            draft.check_names(self.name, [self.of])
            if self.of not in names:
                raise ValueError(f"{self.name}: of={self.of!r} must be among the images that it applies to")
        first = min(images, key=lambda image: (image.field.stored_axes.sides < sides, image.is_mask))
        return Canvas(self.name, draft, images, draft.images[self.of or first.name], sides)


class Canvas:
    """The images of a batch that one op moves together, with their masks and boxes.

    Lengths are (n, 2) arrays of (y, x), in the pixels of the `reference` image. With three `sides` they are (z, y, x),
    and images that are no volumes follow the last two.
    """

    def __init__(
        self, user: str, draft: Draft, images: Sequence[ImageDraft], reference: ImageDraft, sides: int = 2
    ) -> None:
        self.user, self.draft, self.images, self.reference = user, draft, images, reference
        if sides == 3:
            self._check_volumes()
        self.sizes = reference.plan.full_sizes if sides == 3 else reference.plan.sizes
        for image in images:
            image.need_axes(user)
        others = (image for image in images if image is not reference)
        self._other_resolutions = [image for image in others if np.count_nonzero(self.sizes_of(image) != self.sizes)]

    def sizes_of(self, image: ImageDraft) -> Array:
        if self.sizes.shape[1] == 2:
            return image.plan.sizes
        return np.column_stack((self.sizes[:, 0] if image.plan.depths is None else image.plan.depths, image.plan.sizes))

    def each(self, lengths: ArrayLike) -> Array:
        """These lengths, repeated for every sample."""
        return np.zeros_like(self.sizes) + lengths

    def grid(self) -> Array | int:
        """The shortest lengths that are whole pixels in every field."""
        if not self._other_resolutions:
            return 1
        grid, unrelated = self._common_grid()
        if unrelated.any():
            row = int(unrelated.argmax())
            other = next(image for image in self._other_resolutions if (self.sizes_of(image) != self.sizes)[row].any())
            advice = "Resize one to match the other first, or give each an op of its own with fields=."
            raise self._mismatch(other, row, "they share no grid of pixels", advice)
        return grid

    def whole_shifts(self, shifts: Array) -> Array:
        """The nearest shifts that are whole pixels in every field, or in the reference where sizes are unrelated."""
        grid = self._common_grid()[0] if self._other_resolutions else 1
        whole: Array = np.rint(shifts / grid) * grid
        return whole

    def snapped(self, lengths: Array) -> Array:
        """The nearest lengths on the grid, of at least one cell."""
        grid = self.grid()
        snapped: Array = np.maximum(np.rint(lengths / grid).astype(np.int64), 1) * grid
        return snapped

    def random_corners(self, sizes: Array, uniform: Array, covering: Array | None = None) -> Array:
        """The random corners of crops of these sizes. Each contains its pixel in `covering`, unless that is -1."""
        grid = self.grid()
        first, last = np.zeros_like(sizes), (self.sizes - sizes) // grid
        if covering is not None:
            first = np.maximum((covering - sizes) // grid + 1, 0)
            last = np.where(covering < 0, last, np.minimum(covering // grid, last))
        corners: Array = (first + (uniform * (last - first + 1)).astype(np.int64)) * grid
        return corners

    def central_corners(self, sizes: Array, rounding: np.ufunc = np.rint) -> Array:
        grid = self.grid()
        corners: Array = rounding((self.sizes - sizes) // grid / 2).astype(np.int64) * grid
        return corners

    def in_pixels_of(self, image: ImageDraft, lengths: Array) -> Array:
        """Lengths in the pixels of another image. It is a DataError if they are no whole numbers there."""
        if image not in self._other_resolutions:
            return lengths
        scaled, rest = np.divmod(lengths * self.sizes_of(image), self.sizes)
        if rest.any():
            row = int(rest.any(axis=1).argmax())
            cell = self.each(self.grid())[row]
            cause = f"{spelled(lengths[row])} pixels of the first are no whole pixels of the second"
            advice = f"Use multiples of {spelled(cell)}, or name the coarser field with of=."
            raise self._mismatch(image, row, cause, advice)
        result: Array = scaled
        return result

    def crop(self, corners: Array, sizes: Array) -> None:
        for image, (own_corners, own_sizes) in self._in_pixels_of_each(corners, sizes):
            self._move(image, scaling(1, own_corners[:, -2:], len(sizes)), own_sizes[:, -2:])
            if self._moves_planes(image):
                image.plan.take_planes(run_of_planes(own_corners[:, 0], own_sizes[:, 0]), own_sizes[:, 0])
        self.sizes = sizes

    def pad(self, before: Array, after: Array, border: int, fill: Numbers, mask_fill: Numbers) -> None:
        sizes = self.sizes + before + after
        if border != steps.FILL:
            self._refuse_boxes()
        for image, (own_before, own_sizes) in self._in_pixels_of_each(before, sizes):
            matrix, own_fill = scaling(1, -own_before[:, -2:], len(sizes)), self._fill(image, fill, mask_fill)
            image.plan.pad(matrix, own_sizes[:, -2:], border, own_fill)
            if self._moves_planes(image):
                image.plan.pad_planes(own_before[:, 0], own_sizes[:, 0], border, own_fill)
            self._move_boxes(image, matrix)
        self.sizes = sizes

    def resize(self, sizes: Array, filter: int, antialias: bool) -> None:
        for image in self.images:
            own_sizes = self._resized(image, sizes)
            matrix = scaling(image.plan.sizes / own_sizes[:, -2:], 0, len(sizes))
            self._resample(image, matrix, own_sizes[:, -2:], filter, antialias, None)
            if self._moves_planes(image):
                image.resize_depth(own_sizes[:, 0], _filter_for(image, filter), antialias, self.draft.job)
        self.sizes = sizes

    def warp(self, matrix: Array, sizes: Array, filter: int, fill: Numbers, mask_fill: Numbers) -> None:
        """Apply any affine map, given from the reference's output to its input."""
        for image in self.images:
            own_matrix = matrix
            if image in self._other_resolutions:
                ratios = image.plan.sizes / self.sizes
                own_matrix = scaling(ratios, 0, len(sizes)) @ matrix @ scaling(1 / ratios, 0, len(sizes))
            own_sizes, own_fill = self._resized(image, sizes), self._fill(image, fill, mask_fill)
            self._resample(image, own_matrix, own_sizes, filter, False, own_fill)
        self.sizes = sizes

    def move(self, mover: Callable[[Array], tuple[Array, Array]]) -> None:
        """Flip or turn. `mover` gives the matrices and the new sizes for images of given sizes."""
        shared = mover(self.sizes)
        for image in self.images:
            self._move(image, *(mover(image.plan.sizes) if image in self._other_resolutions else shared))
        self.sizes = shared[1]

    def flip_depth(self, flipped: Array) -> None:
        """Reverse the planes of the samples that `flipped` marks."""
        for plan in (image.plan for image in self.images):
            if plan.depths is not None:
                plan.take_planes(run_of_planes(flipped * (plan.depths - 1), plan.depths, 1 - 2 * flipped), plan.depths)

    def _moves_planes(self, image: ImageDraft) -> bool:
        return self.sizes.shape[1] == 3 and image.plan.depths is not None

    def _check_volumes(self) -> None:
        """Raise if the reference is no volume, or if another field looks like one that would be left behind."""
        depths = self.reference.plan.depths
        for image in (self.reference, *self.images):
            field = image.field
            lengths = {*field.channel_shape, field.frames or 1} - {1, self.reference.field.frames}
            if image.plan.depths is None and (depths is None or field.axes is None or lengths & {*depths.tolist()}):
                raise ValueError(
                    f"{self.user} works along depth, but {image.name!r} ({field}) is not declared as a volume. "
                    f'Say so with fields={{{image.name!r}: gd.{field.kind.title()}(axes="DHW")}}, "CDHW", "DHWC" '
                    'or "TCDHW", or narrow the op with fields='
                )

    def _refuse_boxes(self) -> None:
        """Raise if boxes follow these images: copied objects would have none, and be taught as background."""
        moved = {image.name for image in self.images}
        for name in self.draft.boxes:
            if self.draft.owner_of(name) in moved:
                raise ValueError(
                    f"{self.user} would copy objects into the margin, where the boxes {name!r} do not cover them. "
                    'Use padding_mode="constant" with boxes'
                )

    def _common_grid(self) -> tuple[Array, Array]:
        """The grid, and which samples have none. Those get the reference's pixels as their grid."""
        sizes = np.array([self.sizes_of(image) for image in (self.reference, *self._other_resolutions)])
        cells = np.gcd.reduce(sizes)
        unrelated = (sizes.min(axis=0) > _COARSEST_CELL * cells).any(axis=1)
        return np.where(unrelated[:, np.newaxis], 1, self.sizes // cells), unrelated

    def _move(self, image: ImageDraft, matrix: Array, sizes: Array) -> None:
        image.plan.move(matrix, sizes)
        self._move_boxes(image, matrix)

    def _resample(
        self, image: ImageDraft, matrix: Array, sizes: Array, filter: int, antialias: bool, fill: Array | None
    ) -> None:
        plan, filter = image.plan, _filter_for(image, filter)
        earlier = None if filter == steps.NEAREST else plan.resampler
        if earlier is not None and steps.BOX in (filter, plan.steps[earlier].filter):
            plan.seal()  # a block mean is a reduction, and no wider filter can stand in for it
        plan.resample(matrix, sizes, filter, antialias, fill)
        self._move_boxes(image, matrix)

    def _resized(self, image: ImageDraft, sizes: Array) -> Array:
        if image not in self._other_resolutions:
            return sizes
        resized: Array = np.maximum(np.rint(sizes * self.sizes_of(image) / self.sizes).astype(np.int64), 1)
        return resized

    def _in_pixels_of_each(self, *lengths: Array) -> list[tuple[ImageDraft, list[Array]]]:
        """Each image with the lengths in its own pixels, all worked out before any image changes."""
        return [(image, [self.in_pixels_of(image, one) for one in lengths]) for image in self.images]

    def _move_boxes(self, image: ImageDraft, matrix: Array) -> None:
        for boxes in self.draft.boxes_of(image):
            boxes.follow(matrix, image.plan.sizes)

    def _fill(self, image: ImageDraft, fill: Numbers, mask_fill: Numbers) -> Array:
        if image.follows is not None:  # what is filled in was never measured
            return np.zeros(1)
        if image.is_mask:
            return arg.fill_for(self.user, "mask_fill", mask_fill, image)
        return arg.fill_for(self.user, "fill", fill, image)

    def _mismatch(self, other: ImageDraft, row: int, cause: str, advice: str) -> DataError:
        own, others = (spelled(sizes[row]) for sizes in (self.sizes, self.sizes_of(other)))
        sizes = f"{self.reference.name!r} is {own} and {other.name!r} is {others}"
        return self.draft.error(other.name, row, f"{self.user}: {sizes}, so {cause}", advice)


def _filter_for(image: ImageDraft, filter: int) -> int:
    """The filter that an image takes in place of this one. Masks must gain no new values."""
    return steps.NEAREST if image.is_mask or image.plan.dtype.kind == "b" else filter


def spelled(size: Iterable[int]) -> str:
    """A size as messages spell it, such as 32x40."""
    return "x".join(map(str, size))
