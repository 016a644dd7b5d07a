"""Seeing what ops make of samples, together with what each field has become."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpudata.datasets.base import Dataset
from gpudata.fields import Field
from gpudata.inspecting import overview
from gpudata.loader import Loader
from gpudata.ops.base import Op
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.ops.functions import Map
from indexers.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws

T = TypeVar("T")

_OF_LOADER = ("seed", "threads", "ragged", "on_error", "max_errors")


@dataclass(frozen=True)
class Tapped:
    """A batch before it is collated, so that shapes may differ and values may be missing.

    A column of large images has an `Overview` for each.
    unsplit: the images whose channels no later op could tell apart. bytewise: those that run from 0 to 255.
    """

    count: int
    columns: Mapping[str, Any]
    fields: Mapping[str, Field]
    unsplit: frozenset[str]
    bytewise: frozenset[str]


def tapped(
    dataset: Dataset, ops: Sequence[Op], digest: Callable[[Tapped], T], batch_size: int, options: Mapping[str, Any]
) -> Iterator[T]:
    """One epoch in stored order, on the CPU. `digest` runs in the loader's threads. `options` are a loader's."""

    def boxed(batch: Tapped) -> dict[str, Array]:
        return {"digest": np.fromiter([digest(batch)], object)}

    chosen = {name: value for name, value in options.items() if name in _OF_LOADER}
    with Loader(dataset, [*ops, _Tap(boxed)], batch_size=batch_size, **chosen) as loader:
        for batch in loader:
            yield from batch["digest"]


class _Tap(Map):
    passes = ("batch",)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        images = draft.images.items()
        unsplit = frozenset(name for name, image in images if image.reshape or image.field.axes is None)
        bytewise = frozenset(name for name, image in images if image.full_scale == 255)
        for image in draft.images.values():
            image.reshape = None
        large = {name: overview.planned_overviews(draft, image) for name, image in images if _is_large(image)}
        others = [name for name in draft.fields if name not in large]
        columns = large | (replace(self, fields=others)._columns(draft) if others else {})
        columns = {name: columns[name] for name in draft.fields if name in columns}
        draft.finished = dict(self.fn(Tapped(draft.count, columns, dict(draft.fields), unsplit, bytewise)))


def _is_large(image: ImageDraft) -> bool:
    """Whether its output, or the part of its source that the output comes from, takes more than one band."""
    plan, pixels = image.plan, image.pixels
    made = plan.sizes.prod(axis=1)
    read = np.minimum(made * np.abs(np.linalg.det(plan.to_source())), pixels.sizes[:: image.field.frames].prod(axis=1))
    nbytes = max(made.max() * plan.channels * plan.dtype.itemsize, read.max() * pixels.channels * pixels.dtype.itemsize)
    return bool(nbytes > overview.BAND_BYTES)


def planes(images: Array, field: Field, stacked: bool = False) -> Array:
    """An image, or a stack of them, as (frames, channels, height, width)."""
    lead = stacked + (field.frames is not None)
    images = images.reshape(-1, *images.shape[lead:])
    if field.channels_first:
        return images.reshape(len(images), -1, *images.shape[-2:])
    return images.reshape(*images.shape[:3], -1).transpose(0, 3, 1, 2)
