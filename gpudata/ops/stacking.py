"""`Stack`: the channels of one image from several."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gpudata.backends.base import Job
from gpudata.datasets.columns import sample_sizes
from gpudata.datasets.sharing import combined
from gpudata.datasets.stacked import StackedPixels, check_sizes, stacked_image
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans.plan import Step
from gpudata.plans.stacking import stacked_steps

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class Stack(Op):
    """Replace the images `fields` by one named `into`, which has their channels in that order.

    The images must have one size at this point. The result has a dtype that holds them all, and its channels come first
    unless they come last in every part. The boxes and validity masks of a part follow it.

    It costs no pass of its own, so crops before or after it read only their regions. Each part may have had its own
    `Normalize`, `Clip`, `FillNaN`, `Asinh` or `SignedLog`. Parts are rendered first only if they have moved in
    different ways, or have had ops on colours.
    """

    fields: str | Sequence[str] = dataclasses.field()
    _: KW_ONLY
    into: str

    def check(self) -> None:
        if not self.names or not isinstance(self.into, str) or not self.into:
            raise ValueError(
                'give the names of some images and a name for the result, as in Stack(["g", "r"], into="x")'
            )

    def apply(self, draft: Draft, draws: "Draws") -> None:
        parts = self.images(draft)
        for part in parts:
            part.need_axes(self.name)
        problem = f"Stack cannot make {self.into!r} of {', '.join(f'{part.name} ({part.field})' for part in parts)}"
        field = stacked_image([part.field for part in parts], problem)
        advice = "Resize or crop them to one size first."
        check_sizes([part.plan.full_sizes for part in parts], self.into, draft.blame(parts[0].name), advice)
        steps = _steps_for(parts, draft.job)

        image = ImageDraft(self.into, field, combined([part.pixels for part in parts], StackedPixels))
        channels, image.plan = image.plan.channels, copy.copy(parts[0].plan)
        image.plan.steps, image.plan.channels, image.plan.working_channels = steps, channels, channels
        image.plan.dtype = np.result_type(*(part.plan.dtype for part in parts))
        scales = {part.full_scale for part in parts}
        image.full_scale = scales.pop() if len(scales) == 1 else None
        image.may_have_nan, image.resized = any(part.may_have_nan for part in parts), parts[0].resized
        image.was_rescaled = any(part.was_rescaled for part in parts)
        self._replace_parts(draft, image)

    def _replace_parts(self, draft: Draft, image: ImageDraft) -> None:
        """The image takes the place of the first part, and what followed any part follows it."""
        order = [self.into if name in self.names else name for name in draft.fields]
        leaders = {draft.images[name].follows for name in self.names} - {None, *self.names}
        image.follows = leaders.pop() if len(leaders) == 1 and image.is_mask else None
        draft.remove(self.names)
        draft.add_image(image)
        draft.reorder(order)
        for name, field in draft.fields.items():
            if field.of in self.names:
                draft.fields[name] = replace(field, of=self.into)
        for other in draft.images.values():
            if other.follows in self.names:
                other.follows = self.into


def _steps_for(parts: Sequence[ImageDraft], job: Job) -> list[Step]:
    """The steps from the parts' pixels to the stack. If no steps serve all parts, each part is rendered first."""
    sources = [sample_sizes(part.pixels, part.field) for part in parts]
    have_own_channels = all(part.pixels.channels == part.plan.channels == part.plan.working_channels for part in parts)
    are_alike = have_own_channels and all(np.array_equal(sizes, sources[0]) for sizes in sources)
    if are_alike and (steps := stacked_steps([part.plan for part in parts])) is not None:
        return steps
    for part in parts:
        if part.plan.moved or not part.plan.only_copies or part.plan.channels != part.pixels.channels:
            part.end_pass(job)
    return [replace(parts[0].plan.steps[0])]
