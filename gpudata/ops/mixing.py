"""MixUp and CutMix: each sample of a batch is mixed with the one before it, with one draw for the batch."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.base import Trait
from gpudata.ops.canvas import Canvas, Geometry
from gpudata.ops.collating import channels_first, check_sizes, dense_values
from gpudata.ops.draft import Draft
from gpudata.ops.labels import OneHot, label_fields
from gpudata.plans.plan import working_dtype

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class _Mix(Geometry):
    alpha: float = 1.0
    _: KW_ONLY
    num_classes: int | None = None
    labels: str | Sequence[str] = "label"

    own_traits: ClassVar[Trait] = Trait.ENDS_PASS | Trait.MIXES_SAMPLES

    def check(self) -> None:
        arg.positive("alpha", self.alpha)
        if self.num_classes is not None:
            arg.whole("num_classes", self.num_classes)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        canvas = self.canvas(draft)
        for image in canvas.images:
            if draft.boxes_of(image):
                raise ValueError(f"{self.name} cannot mix the boxes of {image.name!r}: leave them out with fields=")
            check_sizes(draft, image)
        if self.labels == "label" and "label" not in draft.fields:
            raise ValueError(f"{self.name} finds no field 'label': name the labels with labels=, or give labels=()")
        generator = draws.generator(0)
        share = self._mix_images(canvas, float(generator.beta(self.alpha, self.alpha)), generator)
        for name in label_fields(self.name, arg.as_tuple(self.labels), draft) if self.labels else ():
            if draft.fields[name].dtype.kind != "f":
                if self.num_classes is None:
                    raise ValueError(f"{self.name} cannot mix the class numbers in {name!r}: give num_classes=")
                OneHot(self.num_classes, fields=name).apply(draft, draws)
            labels = dense_values(draft, name)
            draft.values[name] = share * labels + (1 - share) * np.roll(labels, 1, axis=0)

    @abstractmethod
    def _mix_images(self, canvas: Canvas, share: float, generator: np.random.Generator) -> float:
        """Gives the share that each sample really keeps of itself."""


class MixUp(_Mix):
    """Blend samples, by a share drawn from Beta(`alpha`, `alpha`). Integer images become floats.

    labels: the value fields to mix alike. Class numbers need `num_classes`, and become one-hot.
    """

    def _mix_images(self, canvas: Canvas, share: float, generator: np.random.Generator) -> float:
        job = canvas.draft.job
        for image in canvas.images:
            if image.is_mask:
                cure = "narrow it with fields=" if image.follows is None else "put FillNaN after it"
                raise ValueError(f"MixUp cannot blend the mask {image.name!r}: use CutMix, or {cure}")
            dtype, first = image.plan.dtype, channels_first(image, canvas.draft.layout)
            image.plan.dtype = working_dtype(dtype)
            image.continue_from(job.blend(image.render(job, first), image.field.frames or 1, share), job, first)
            if dtype.kind not in "biu":
                image.plan.dtype = dtype
        return share


class CutMix(_Mix):
    """Paste a rectangle from another sample, of a share of the area drawn from Beta(`alpha`, `alpha`). Masks follow.

    labels: the value fields to mix by area. Class numbers need `num_classes`, and become one-hot.
    """

    def _mix_images(self, canvas: Canvas, share: float, generator: np.random.Generator) -> float:
        job, grid = canvas.draft.job, canvas.each(0) + canvas.grid()
        cells = (canvas.sizes // grid)[0]
        centre, reach = generator.integers(cells), (np.sqrt(1 - share) / 2 * cells).astype(np.int64)
        start, end = np.maximum(centre - reach, 0), np.minimum(centre + reach, cells)
        edges = [
            [canvas.in_pixels_of(image, edge * grid)[0].tolist() for edge in (start, end)] for image in canvas.images
        ]
        for image, (starts, ends) in zip(canvas.images, edges, strict=True):
            first, window = channels_first(image, canvas.draft.layout), tuple(map(slice, starts, ends))
            window = (slice(None), *window) if first else (*window, slice(None))
            image.continue_from(job.paste(image.render(job, first), image.field.frames or 1, window), job, first)
        return float(1 - np.prod((end - start) / cells))
