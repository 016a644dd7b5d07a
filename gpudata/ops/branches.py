"""Different work for different samples of a batch, within one plan for each image.

Each branch works on all samples of a copy of the draft, its *fork*. So no op needs to know which samples are chosen,
and every batch has the same dtypes and meets the same checks. Each sample then keeps only the steps of the branch that
it picked.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans.plan import working_dtype
from indexers.base.arena import Array

Branch = Callable[[Draft], None]


def choose(user: str, draft: Draft, branches: Sequence[Branch], picks: Array) -> None:
    """Give each sample the work of one branch. `picks` has that branch's number for each sample."""
    forks = [_fork(draft) for _ in branches]
    plans = [{name: image.plan for name, image in fork.images.items()} for fork in forks]
    for branch, fork in zip(branches, forks, strict=True):
        branch(fork)
        _check_alike(user, fork, forks[0])
    for name, image in draft.images.items():
        own = [fork.images[name] for fork in forks]
        dtype = _common_dtype([one.plan.dtype for one in own])
        if all(one.plan is began[name] for one, began in zip(own, plans, strict=True)):
            image.plan.merge([one.plan for one in own], picks)
        else:
            _pick_pixels(draft, image, own, picks)
        image.plan.dtype = dtype
        _merge_knowledge(image, own)
        draft.fields[name] = image.field
    for name, boxes in draft.boxes.items():
        for number, fork in enumerate(forks):
            boxes.adopt(fork.boxes[name], picks == number)
    for name, column in draft.values.items():
        if any(fork.values[name] is not column for fork in forks):
            dtype = _common_dtype([fork.fields[name].dtype for fork in forks])
            draft.values[name] = _picked([fork.values[name] for fork in forks], picks, dtype)
            draft.fields[name] = replace(forks[0].fields[name], dtype=dtype)


def no_change(draft: Draft) -> None:
    """The branch of the samples that are not chosen."""


def _fork(draft: Draft) -> Draft:
    fork = copy.copy(draft)
    fork.fields, fork.values, fork.boxes = dict(draft.fields), dict(draft.values), copy.deepcopy(draft.boxes)
    fork.images, fork.chosen = {name: copy.copy(image) for name, image in draft.images.items()}, None
    for image in fork.images.values():
        image.plan = image.plan.branch()
    return fork


def _check_alike(user: str, fork: Draft, first: Draft) -> None:
    """Raise unless samples from both can share a batch."""
    shapes, others = _shapes(fork), _shapes(first)
    if odd := [name for name in shapes | others if shapes.get(name) != others.get(name)]:
        difference = "another shape" if odd[0] in shapes and odd[0] in others else "no such field"
        raise ValueError(
            f"{user} would leave some samples of a batch with {odd[0]!r} as it is, and others with {difference}. "
            f"Put ops that change the fields, their channels or their axes before or after {user}. "
            "For grey, RandomGrayscale keeps three channels"
        )


def _shapes(draft: Draft) -> dict[str, Any]:
    """For each field, what all samples of a batch must have in common."""
    shapes: dict[str, Any] = dict.fromkeys(draft.fields, ())
    for name, column in draft.values.items():
        shapes[name] = getattr(next((value for value in column if value is not None), None), "ndim", 0)
    for name, image in draft.images.items():
        shapes[name] = image.plan.channels, image.field.axes, image.reshape
    return shapes


def _common_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """A dtype that holds the values of all these. NumPy finds none for bfloat16, so that counts as float32."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.result_type(*(np.float32 if dtype.name == "bfloat16" else dtype for dtype in dtypes))


def _merge_knowledge(image: ImageDraft, own: Sequence[ImageDraft]) -> None:
    """Keep what is known of an image's values after every branch."""
    image.field = own[0].field
    image.full_scale = own[0].full_scale if len({one.full_scale for one in own}) == 1 else None
    image.may_have_nan, image.resized = any(one.may_have_nan for one in own), any(one.resized for one in own)


def _pick_pixels(draft: Draft, image: ImageDraft, own: Sequence[ImageDraft], picks: Array) -> None:
    """Render every branch, and go on from each sample's own. One that began a new pass left no steps to merge."""
    made = []
    for one in own:
        one.plan.dtype = working_dtype(image.pixels.dtype)
        made.append(one.render(draft.job, True))
    rows = picks.repeat(image.field.frames or 1).tolist()
    image.continue_from([made[pick][row] for row, pick in enumerate(rows)], draft.job, True)
    image.was_rescaled = any(one.is_rescaled for one in own)
    image.plan.seal()  # or that list would be taken for the result


def _picked(columns: list[Any], picks: Array, dtype: np.dtype[Any]) -> Any:
    if all(isinstance(column, np.ndarray) and column.shape == columns[0].shape for column in columns):
        return np.array(columns, dtype)[picks, np.arange(len(picks))]
    values = (columns[pick][row] for row, pick in enumerate(picks.tolist()))
    return [value.astype(dtype) if isinstance(value, np.ndarray | np.generic) else value for value in values]
