"""Seeing what ops make of samples, together with what each field has become."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpudata.datasets.base import Dataset
from gpudata.fields import Field
from gpudata.inspecting import overview
from gpudata.inspecting.chunks import in_threads
from gpudata.loader import Loader, engine_of
from gpudata.ops.base import Op
from gpudata.ops.collating import sample_columns
from gpudata.ops.draft import Draft, ImageDraft
from indexers.arena import Array
from indexers.errors import DataError

if TYPE_CHECKING:
    from gpudata.loading.order import Picks

T = TypeVar("T")

_OF_LOADER = ("seed", "threads", "ragged", "on_error", "max_errors")


@dataclass(frozen=True)
class Outcome:
    """A batch before it is collated, so that shapes may differ and values may be missing.

    A column of large images has an `Overview` for each.
    unsplit: the images whose channels no later op could tell apart. bytewise: those that run from 0 to 255.
    """

    count: int
    columns: Mapping[str, Any]
    fields: Mapping[str, Field]
    unsplit: frozenset[str]
    bytewise: frozenset[str]


def outcomes(
    dataset: Dataset, ops: Sequence[Op], digest: Callable[[Outcome], T], batch_size: int, options: Mapping[str, Any]
) -> Iterator[T]:
    """`digest` of each batch of one epoch, in stored order. It runs in threads. `options` are a loader's."""
    from gpudata.loading.recovery import sound_runs  # it brings in numba

    chosen = {name: value for name, value in options.items() if name in _OF_LOADER}
    with Loader(dataset, ops, batch_size=batch_size, **chosen) as loader:
        engine = engine_of(loader)

        def work(picks: "Picks") -> T:
            with engine.pipeline.samples(picks) as draft:
                return digest(_outcome(draft))

        def runs_of(step: int) -> list[tuple["Picks", T | DataError]]:
            return list(sound_runs(engine.parts.order.picks(0, step), work, skip=engine.parts.on_error != "raise"))

        for runs in in_threads(runs_of, range(len(loader)), loader.threads):
            for picks, result in runs:
                if isinstance(result, DataError):
                    engine.ledger.record({int(picks.indices[0]): result})
                else:
                    yield result


def _outcome(draft: Draft) -> Outcome:
    images = draft.images.items()
    unsplit = frozenset(name for name, image in images if image.reshape or image.field.axes is None)
    bytewise = frozenset(name for name, image in images if image.full_scale == 255)
    for image in draft.images.values():
        image.reshape = None
    large = {name: overview.planned_overviews(draft, image) for name, image in images if _is_large(image)}
    columns = large | sample_columns(draft, [name for name in draft.fields if name not in large])
    return Outcome(draft.count, {name: columns[name] for name in draft.fields}, dict(draft.fields), unsplit, bytewise)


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
