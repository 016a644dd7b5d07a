"""Ops that change a sample's shape and leave its values in order."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.ops.labels import change_values
from indexers.base.arena import Array
from indexers.contract import Blame

if TYPE_CHECKING:
    from gpudata.randomness import Draws

Reshaping = Callable[[tuple[int, ...]], tuple[int, ...]]


class _Reshaping(Op):
    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            change_values(draft, name, draft.fields[name].dtype, self._reshaped_rows)
        for image in draft.with_followers(images):
            self._reshape_image(draft, image)

    @abstractmethod
    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]: ...

    def _reshaped_rows(self, rows: Array, blame: Blame) -> Array:
        return rows.reshape(len(rows), *self._checked(rows.shape[1:], 0, blame))

    def _reshape_image(self, draft: Draft, image: ImageDraft) -> None:
        before: Reshaping = image.reshape or (lambda shape: shape)
        for row in np.unique(image.plan.sizes, axis=0, return_index=True)[1].tolist():
            self._checked(before(image.field.shape_at(*image.plan.sizes[row].tolist())), row, draft.blame(image.name))
        image.reshape = lambda shape: self._reshaped(before(shape))

    def _checked(self, shape: tuple[int, ...], row: int, blame: Blame) -> tuple[int, ...]:
        try:
            return self._reshaped(shape)
        except ValueError:
            raise blame(
                row, f"{self!r} does not fit the shape {shape}", "It is a sample's shape, without the batch axis."
            ) from None


@dataclass(frozen=True, repr=False)
class Reshape(_Reshaping):
    """Give each sample a new `shape`, of which one length may be -1. `fields` may name masks and values too.

    It has the last word on an image's shape: it starts from the stored order of axes, whatever the loader's layout.
    """

    shape: int | Sequence[int]

    def check(self) -> None:
        if [arg.whole("shape", length, -1) for length in arg.as_tuple(self.shape)].count(-1) > 1:
            raise ValueError(f"only one length of {self.shape!r} may be -1")

    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return np.broadcast_to(0, math.prod(shape)).reshape(self.shape).shape


@dataclass(frozen=True, repr=False)
class ExpandDims(_Reshaping):
    """Add an axis of length 1 to each sample. `fields` may name masks and values too.

    First or last on a 2-D image it is the channel axis, and geometry may follow. Otherwise it is a Reshape.
    """

    axis: int = -1

    def check(self) -> None:
        arg.whole("axis", self.axis, -math.inf)

    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.expand_dims(np.broadcast_to(0, shape), self.axis).shape)

    def _reshape_image(self, draft: Draft, image: ImageDraft) -> None:
        field = image.field
        if field.axes == "HW" and field.frames is None and image.reshape is None and self.axis in (0, -3, 2, -1):
            axes, shape = ("CHW", (1, None, None)) if self.axis in (0, -3) else ("HWC", (None, None, 1))
            draft.fields[image.name] = image.field = replace(field, axes=axes, shape=shape)
        else:
            super()._reshape_image(draft, image)
