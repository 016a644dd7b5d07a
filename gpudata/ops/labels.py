"""Ops on labels."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gpudata.datasets.samples import stacked_if_alike
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, Trait
from gpudata.ops.collating import box_labels
from gpudata.ops.draft import Draft
from indexers.arena import Array
from indexers.columns import Blame
from indexers.errors import DataError

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class LabelOffset(Op):
    """Add `offset` to the field `label`. A result below 0, or not below `num_classes`, is an error."""

    offset: int
    num_classes: int | None = None

    own_traits: ClassVar[Trait] = Trait.RECODES_LABELS

    def check(self) -> None:
        arg.whole("offset", self.offset, -math.inf)
        if self.num_classes is not None:
            arg.whole("num_classes", self.num_classes)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        def shifted(labels: Array, blame: Blame) -> Array:
            return _checked(labels, self.offset, self.num_classes, blame)

        for name in label_fields(self.name, self.names, draft):
            change_values(draft, name, np.dtype(np.int64), shifted)


@dataclass(frozen=True, repr=False)
class OneHot(Op):
    """Turn the field `label` into float32 rows of `num_classes`, with a share `smoothing` spread over all of them."""

    num_classes: int
    _: KW_ONLY
    smoothing: float = 0

    own_traits: ClassVar[Trait] = Trait.RECODES_LABELS

    def check(self) -> None:
        arg.whole("num_classes", self.num_classes)
        arg.number("smoothing", self.smoothing, 0, 1)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for name in label_fields(self.name, self.names, draft):
            change_values(draft, name, np.dtype(np.float32), self._encoded)

    def _encoded(self, labels: Array, blame: Blame) -> Array:
        labels, floor = _checked(labels, 0, self.num_classes, blame), self.smoothing / self.num_classes
        encoded = np.full((*labels.shape, self.num_classes), floor, np.float32)
        np.put_along_axis(encoded, labels[..., np.newaxis], floor + 1 - self.smoothing, axis=-1)
        return encoded


def label_fields(user: str, names: tuple[str, ...], draft: Draft) -> tuple[str, ...]:
    """The named value fields, or else the one called "label"."""
    names = names or ("label",)
    draft.check_names(user, names)
    for name in names:
        if name not in draft.values or draft.fields[name].dtype.kind not in "biuf":
            raise ValueError(f"{user} takes labels, but {name!r} is {draft.fields[name]}")
    return names


def change_values(draft: Draft, name: str, dtype: np.dtype[Any], change: Callable[[Array, Blame], Array]) -> None:
    """Apply a function of rows to a value field, which may be ragged or have gaps."""
    column, blame = draft.values[name], draft.blame(name)
    if any(name in draft.fields[boxes].labels for boxes in draft.boxes):
        column = box_labels(draft, name)

    def changed(value: Any, row: int) -> Any:
        def blame_row(_row: int, cause: str, advice: str) -> DataError:
            return blame(row, cause, advice)

        if value is None:
            return None
        if isinstance(value, list) and any(isinstance(frame, np.ndarray | None) for frame in value):
            return stacked_if_alike([changed(frame, row) for frame in value])  # a window's frames may differ in shape
        return change(np.asarray(value)[np.newaxis], blame_row)[0]

    if isinstance(column, np.ndarray):
        draft.values[name] = change(column, blame)
    else:
        draft.values[name] = [changed(value, row) for row, value in enumerate(column)]
    draft.fields[name] = replace(draft.fields[name], dtype=dtype)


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
