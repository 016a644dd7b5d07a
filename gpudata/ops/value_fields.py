"""Changing the fields that are no images, such as labels and spectra. That is done at once, in NumPy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.columns import stacked_if_alike
from gpudata.ops.draft import Draft
from gpudata.ops.objects import box_labels
from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.contract import holds_pixels


class Part(NamedTuple):
    """The part of a value field that some rows are.

    samples: those of the batch that the rows belong to.
    frame: the frame of a window that they hold, or None if they hold whole samples.
    """

    draft: Draft
    name: str
    samples: slice
    frame: int | None = None

    def blame(self, row: int, cause: str, advice: str) -> DataError:
        return self.draft.error(self.name, self.samples.start + row, cause, advice)


def change_values(draft: Draft, name: str, dtype: np.dtype[Any], change: Callable[[Array, Part], Array]) -> None:
    """Replace a value field by `change(rows, part)`, which gives this dtype.

    The rows are all samples at once if those have one shape. Otherwise they are one sample, or one frame of a window
    whose frames differ in shape. Missing values stay missing.
    """

    def changed(value: Any, row: int, frame: int | None = None) -> Any:
        if value is None:
            return None
        if isinstance(value, list) and any(isinstance(one, np.ndarray | None) for one in value):
            return stacked_if_alike([changed(one, row, number) for number, one in enumerate(value)])
        return change(np.asarray(value)[np.newaxis], Part(draft, name, slice(row, row + 1), frame))[0]

    column = box_labels(draft, name) if draft.boxes_with(name) else draft.values[name]
    if isinstance(column, np.ndarray):
        draft.values[name] = change(column, Part(draft, name, slice(0, len(column))))
    else:
        draft.values[name] = [changed(value, row) for row, value in enumerate(column)]
    draft.fields[name] = replace(draft.fields[name], dtype=dtype)


def check_numeric(user: str, draft: Draft, name: str) -> None:
    if not holds_pixels((field := draft.fields[name]).dtype):
        raise ValueError(f"{user} takes numbers, but {name!r} is {field}. Declare its dtype= with gd.Value")
