"""Ops on labels, and the mixes, which blend labels along with their images."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, Trait
from gpudata.ops.canvas import Canvas, Geometry
from gpudata.ops.collating import channels_first, check_sizes, dense_values
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.ops.value_fields import Part, change_values
from gpudata.plans.plan import working_dtype
from indexers.base.arena import Array
from indexers.contract import Blame

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class LabelOffset(Op):
    """Add `offset` to the field `label`, or to the values that `fields` names. The result is int64.

    A result below 0, or not below `num_classes`, is a DataError that names its sample. ImageNet's TFRecords, whose
    labels start at 1, need `LabelOffset(-1, 1000)`.
    """

    offset: int
    num_classes: int | None = None

    own_traits: ClassVar[Trait] = Trait.RECODES_LABELS

    def check(self) -> None:
        arg.whole("offset", self.offset, -math.inf)
        if self.num_classes is not None:
            arg.whole("num_classes", self.num_classes)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        def shifted(labels: Array, part: Part) -> Array:
            return _checked(labels, self.offset, self.num_classes, part.blame)

        for name in label_fields(self.name, self.names, draft):
            change_values(draft, name, np.dtype(np.int64), shifted)


@dataclass(frozen=True, repr=False)
class OneHot(Op):
    """Turn the field `label`, or the values that `fields` names, into float32 rows of length `num_classes`.

    `smoothing` is the share that is spread evenly over all classes. A label out of range is a DataError.
    """

    num_classes: int
    _: KW_ONLY
    smoothing: float = 0

    own_traits: ClassVar[Trait] = Trait.RECODES_LABELS

    def check(self) -> None:
        arg.whole("num_classes", self.num_classes)
        arg.number("smoothing", self.smoothing, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for name in label_fields(self.name, self.names, draft):
            change_values(draft, name, np.dtype(np.float32), self.encoded)

    def encoded(self, labels: Array, part: Part) -> Array:
        labels, floor = _checked(labels, 0, self.num_classes, part.blame), self.smoothing / self.num_classes
        encoded = np.full((*labels.shape, self.num_classes), floor, np.float32)
        np.put_along_axis(encoded, labels[..., np.newaxis], floor + 1 - self.smoothing, axis=-1)
        return encoded


def label_fields(user: str, names: tuple[str, ...], draft: Draft) -> tuple[str, ...]:
    """The named value fields, or else the one called "label"."""
    names = names or ("label",)
    draft.check_names(user, names)
    for name in names:
        if name not in draft.values or draft.fields[name].dtype.kind not in "biuf":
            raise ValueError(f"{user} takes labels, but {name!r} is {draft.fields[name]}. Name a field of numbers")
    return names


def _checked(labels: Array, offset: int, num_classes: int | None, blame: Blame) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = labels.astype(np.int64) + offset
    wrong = (shifted - offset != labels) | (shifted < 0) | (shifted >= (num_classes or math.inf))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0])
        label = f"{labels[at]}, with offset {offset}," if offset else f"{labels[at]}"
        allowed = "0 or more" if num_classes is None else f"0 to {num_classes - 1}"
        advice = "Check where the labels start: for ImageNet's TFRecords, which start at 1, use LabelOffset(-1) once."
        raise blame(int(at[0]), f"the label {label} is not a whole number of {allowed}", advice)
    return shifted


# MixUp and CutMix: each sample of a batch is mixed with the one before it, with one draw for the batch.


@dataclass(frozen=True, repr=False)
class _Mix(Geometry):
    alpha: float = 1.0
    _: KW_ONLY
    num_classes: int | None = None
    labels: str | Sequence[str] = "label"

    own_traits: ClassVar[Trait] = Trait.ENDS_PASS | Trait.MIXES_SAMPLES | Trait.WHOLE_BATCH

    def check(self) -> None:
        arg.positive("alpha", self.alpha)
        names: tuple[str, ...] = arg.as_tuple(self.labels) if self.labels else ()
        for name in names:
            arg.field_name("labels", name)
        if self.num_classes is not None:
            arg.whole("num_classes", self.num_classes)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas = self.canvas(draft)
        for image in canvas.images:
            if draft.boxes_of(image):
                cause = f"{self.name} cannot mix the boxes of {image.name!r}"
                raise ValueError(f"{cause}: leave them out of the dataset's fields=")
            check_sizes(draft, image)
        names, generator = self._one_hot_labels(draft), draws.generator(0)
        share = self._mix_images(canvas, float(generator.beta(self.alpha, self.alpha)), generator)
        for name in names:
            labels = dense_values(draft, name)
            draft.values[name] = share * labels + (1 - share) * np.roll(labels, _distance(draft), axis=0)

    def skip(self, draft: Draft) -> None:
        self._one_hot_labels(draft)

    def _one_hot_labels(self, draft: Draft) -> tuple[str, ...]:
        """Make the labels floats that can be mixed, and give their names."""
        if self.labels == "label" and "label" not in draft.fields:
            raise ValueError(f"{self.name} finds no field 'label': name the labels with labels=, or give labels=()")
        names = label_fields(self.name, arg.as_tuple(self.labels), draft) if self.labels else ()
        for name in names:
            if draft.fields[name].dtype.kind != "f":
                if self.num_classes is None:
                    raise ValueError(f"{self.name} cannot mix the class numbers in {name!r}: give num_classes=")
                change_values(draft, name, np.dtype(np.float32), OneHot(self.num_classes).encoded)
        return names

    @abstractmethod
    def _mix_images(self, canvas: Canvas, share: float, generator: "np.random.Generator") -> float:
        """Mix the images, and return the share that each sample really keeps of itself."""


def _distance(draft: Draft) -> int:
    """How many samples back in the batch a sample's partner is. That is past its own repeats, which lie beside it."""
    return min(draft.repeats, draft.count)


def _shift(draft: Draft, image: ImageDraft) -> int:
    """The same distance in an image's rows, of which each frame has one."""
    return _distance(draft) * (image.field.frames or 1)


class MixUp(_Mix):
    """Blend each sample with the one before it in the batch. Integer images become floats.

    alpha: the share of the blend is drawn from Beta(alpha, alpha), once for each batch.
    num_classes: it is needed for integer labels, which are taken for class numbers and become one-hot.
    labels: the value fields that are mixed by the same share, or () for none. Floats are mixed as they are, so rows of
        several classes must be floats.

    It refuses masks and boxes, and the images of a batch must have one size.
    """

    def skip(self, draft: Draft) -> None:
        super().skip(draft)
        for image in self.images(draft):
            if image.plan.dtype.kind in "biu":
                image.plan.dtype = working_dtype(image.plan.dtype)

    def _mix_images(self, canvas: Canvas, share: float, generator: "np.random.Generator") -> float:
        job = canvas.draft.job
        for image in canvas.images:
            if image.is_mask:
                cure = "narrow it with fields=" if image.follows is None else "put FillNaN after it"
                raise ValueError(f"MixUp cannot blend the mask {image.name!r}: use CutMix, or {cure}")
            dtype, first = image.plan.dtype, channels_first(image, canvas.draft.layout)
            image.plan.dtype = working_dtype(dtype)
            image.continue_from(job.blend(image.render(job, first), _shift(canvas.draft, image), share), job, first)
            if dtype.kind not in "biu":
                image.plan.dtype = dtype
        return share


class CutMix(_Mix):
    """Paste a rectangle into each sample from the one before it in the batch. Masks follow, and boxes are refused.

    alpha: the rectangle's share of the area is drawn from Beta(alpha, alpha), once for each batch.
    num_classes, labels: as for `MixUp`. Labels are mixed by the area that was really pasted.
    """

    def _mix_images(self, canvas: Canvas, share: float, generator: "np.random.Generator") -> float:
        job, grid = canvas.draft.job, canvas.each(canvas.grid())
        cells = (canvas.sizes // grid)[0]
        centre, reach = generator.integers(cells), (np.sqrt(1 - share) / 2 * cells).astype(np.int64)
        start, end = np.maximum(centre - reach, 0), np.minimum(centre + reach, cells)
        edges = [
            [canvas.in_pixels_of(image, edge * grid)[0].tolist() for edge in (start, end)] for image in canvas.images
        ]
        for image, (starts, ends) in zip(canvas.images, edges, strict=True):
            first, window = channels_first(image, canvas.draft.layout), tuple(map(slice, starts, ends))
            window = (slice(None), *window) if first else (*window, slice(None))
            images, shift = image.render(job, first), _shift(canvas.draft, image)
            planes = images.reshape(-1, *images.shape[-3:])  # the rectangle goes through a volume
            pasted = job.paste(planes, shift * len(planes) // len(images), window)
            image.continue_from(pasted.reshape(images.shape), job, first)
        return float(1 - np.prod((end - start) / cells))
