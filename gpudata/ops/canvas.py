"""One draw for all of a sample's images, masks and boxes, whatever their resolutions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from gpudata.ops.arguments import Numbers, fill_for
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans import steps
from gpudata.plans.plan import scaling
from indexers.base.arena import Array
from indexers.base.errors import DataError

_COARSEST_CELL = 8  # pixels of the smallest field: beyond it, sizes are unrelated rather than a ratio such as 3:2


@dataclass(frozen=True, repr=False)
class Geometry(Op):
    """An op that moves pixels. `of` names the field whose pixels its sizes are in, by default the first image."""

    of: str | None = field(default=None, kw_only=True)

    def canvas(self, draft: Draft, *, masks: bool = True) -> "Canvas":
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
        if self.of is not None:
            draft.check_names(self.name, [self.of])
            if self.of not in names:
                raise ValueError(f"{self.name}: of={self.of!r} must be among the images that it applies to")
        first = next((image for image in images if not image.is_mask), images[0])
        return Canvas(self.name, draft, images, draft.images[self.of or first.name])


class Canvas:
    """The images of a batch that one op moves together, with their masks and boxes.

    Lengths are (n, 2) arrays of (y, x), in the pixels of the `reference` image.
    """

    def __init__(self, user: str, draft: Draft, images: Sequence[ImageDraft], reference: ImageDraft) -> None:
        self.user, self.draft, self.images, self.reference = user, draft, images, reference
        self.sizes = reference.plan.sizes
        for image in images:
            image.need_axes(user)
        others = (image for image in images if image is not reference)
        self._other_resolutions = [image for image in others if np.count_nonzero(image.plan.sizes != self.sizes)]

    def each(self, lengths: ArrayLike) -> Array:
        """The same lengths for every sample."""
        return np.zeros_like(self.sizes) + lengths

    def grid(self) -> Array | int:
        """The shortest lengths that are whole pixels in every field."""
        if not self._other_resolutions:
            return 1
        grid, unrelated = self._common_grid()
        if unrelated.any():
            row = int(unrelated.argmax())
            other = next(image for image in self._other_resolutions if (image.plan.sizes[row] != self.sizes[row]).any())
            advice = "Resize one to match the other first, or give each an op of its own with fields=."
            raise self._mismatch(other, row, "they share no grid of pixels", advice)
        return grid

    def whole_shifts(self, shifts: Array) -> Array:
        """The nearest that are whole pixels in every field, or in the reference where sizes are unrelated."""
        grid = self._common_grid()[0] if self._other_resolutions else 1
        whole: Array = np.rint(shifts / grid) * grid
        return whole

    def snapped(self, lengths: Array) -> Array:
        """The nearest lengths on the grid, of at least one cell."""
        grid = self.grid()
        snapped: Array = np.maximum(np.rint(lengths / grid).astype(np.int64), 1) * grid
        return snapped

    def random_corners(self, sizes: Array, uniform: Array) -> Array:
        grid = self.grid()
        corners: Array = (uniform * ((self.sizes - sizes) // grid + 1)).astype(np.int64) * grid
        return corners

    def central_corners(self, sizes: Array, rounding: np.ufunc = np.rint) -> Array:
        grid = self.grid()
        corners: Array = rounding((self.sizes - sizes) // grid / 2).astype(np.int64) * grid
        return corners

    def in_pixels_of(self, image: ImageDraft, lengths: Array) -> Array:
        if image not in self._other_resolutions:
            return lengths
        scaled, rest = np.divmod(lengths * image.plan.sizes, self.sizes)
        if rest.any():
            row = int(rest.any(axis=1).argmax())
            cell = (self.each(0) + self.grid())[row]
            cause = f"{_size(lengths[row])} pixels of the first are no whole pixels of the second"
            raise self._mismatch(
                image, row, cause, f"Use multiples of {_size(cell)}, or name the coarser field with of=."
            )
        result: Array = scaled
        return result

    def crop(self, corners: Array, sizes: Array) -> None:
        for image, (own_corners, own_sizes) in self._in_pixels_of_each(corners, sizes):
            self._move(image, scaling(1, own_corners, len(sizes)), own_sizes)
        self.sizes = sizes

    def pad(self, before: Array, after: Array, border: int, fill: Numbers, mask_fill: Numbers) -> None:
        sizes = self.sizes + before + after
        if border != steps.FILL:
            self._refuse_boxes()
        for image, (own_before, own_sizes) in self._in_pixels_of_each(before, sizes):
            matrix = scaling(1, -own_before, len(sizes))
            image.plan.pad(matrix, own_sizes, border, self._fill(image, fill, mask_fill))
            self._move_boxes(image, matrix)
        self.sizes = sizes

    def resize(self, sizes: Array, filter: int, antialias: bool) -> None:
        for image in self.images:
            own_sizes = self._resized(image, sizes)
            self._resample(
                image, scaling(image.plan.sizes / own_sizes, 0, len(sizes)), own_sizes, filter, antialias, None
            )
        self.sizes = sizes

    def warp(self, matrix: Array, sizes: Array, filter: int, fill: Numbers, mask_fill: Numbers) -> None:
        """Apply any affine map, given from the reference's output to its input."""
        for image in self.images:
            own_matrix = matrix
            if image in self._other_resolutions:
                ratios = image.plan.sizes / self.sizes
                own_matrix = scaling(ratios, 0, len(sizes)) @ matrix @ scaling(1 / ratios, 0, len(sizes))
            self._resample(
                image, own_matrix, self._resized(image, sizes), filter, False, self._fill(image, fill, mask_fill)
            )
        self.sizes = sizes

    def move(self, mover: Callable[[Array], tuple[Array, Array]]) -> None:
        """A flip or turn: `mover` gives its matrix and the new sizes, for images of given sizes."""
        shared = mover(self.sizes)
        for image in self.images:
            self._move(image, *(mover(image.plan.sizes) if image in self._other_resolutions else shared))
        self.sizes = shared[1]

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
        sizes = np.array([image.plan.sizes for image in (self.reference, *self._other_resolutions)])
        cells = np.gcd.reduce(sizes)
        unrelated = (sizes.min(axis=0) > _COARSEST_CELL * cells).any(axis=1)
        return np.where(unrelated[:, np.newaxis], 1, self.sizes // cells), unrelated

    def _move(self, image: ImageDraft, matrix: Array, sizes: Array) -> None:
        image.plan.move(matrix, sizes)
        self._move_boxes(image, matrix)

    def _resample(
        self, image: ImageDraft, matrix: Array, sizes: Array, filter: int, antialias: bool, fill: Array | None
    ) -> None:
        exact = image.is_mask or image.plan.dtype.kind == "b"
        filter, resampler = steps.NEAREST if exact else filter, image.plan.resampler
        if (
            filter != steps.NEAREST
            and resampler is not None
            and steps.BOX in (filter, image.plan.steps[resampler].filter)
        ):
            image.end_pass(self.draft.job)  # a block mean is a reduction, and no wider filter can stand in for it
        image.plan.resample(matrix, sizes, filter, antialias, fill)
        self._move_boxes(image, matrix)

    def _resized(self, image: ImageDraft, sizes: Array) -> Array:
        if image not in self._other_resolutions:
            return sizes
        resized: Array = np.maximum(np.rint(sizes * image.plan.sizes / self.sizes).astype(np.int64), 1)
        return resized

    def _in_pixels_of_each(self, *lengths: Array) -> Iterator[tuple[ImageDraft, list[Array]]]:
        """Each image with the lengths in its own pixels, all worked out before any image changes."""
        return iter([(image, [self.in_pixels_of(image, one) for one in lengths]) for image in self.images])

    def _move_boxes(self, image: ImageDraft, matrix: Array) -> None:
        for boxes in self.draft.boxes_of(image):
            boxes.follow(matrix, image.plan.sizes)

    def _fill(self, image: ImageDraft, fill: Numbers, mask_fill: Numbers) -> Array:
        if image.follows is not None:  # what is filled in was never measured
            return np.zeros(1)
        return fill_for(self.user, *(("mask_fill", mask_fill) if image.is_mask else ("fill", fill)), image)

    def _mismatch(self, other: ImageDraft, row: int, cause: str, advice: str) -> DataError:
        sizes = (
            f"{self.reference.name!r} is {_size(self.sizes[row])} and {other.name!r} is {_size(other.plan.sizes[row])}"
        )
        return self.draft.error(other.name, row, f"{self.user}: {sizes}, so {cause}", advice)


def _size(size: Array) -> str:
    return f"{size[0]}x{size[1]}"
