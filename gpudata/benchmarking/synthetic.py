"""`gd.synthetic`: input that costs nothing, to learn how fast everything else could go."""

import copy
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from gpudata.datasets.dataset import Dataset
from gpudata.datasets.synthetic import holds_bytes, random_samples, truncated_normal
from gpudata.fields import Field
from gpudata.loader import Loader, engine_of
from gpudata.loading.engine import Engine
from gpudata.ops.functions import MapBatch
from indexers.base.arena import Array


class Replay:
    """Ready batches of `samples` each, over and over, for as many steps a pass as the loader that it stands in for."""

    def __init__(self, batches: Sequence[Any], samples: int, steps: int | None) -> None:
        self.batches, self.samples, self.steps = batches, samples, steps

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("the loader that this stands in for has no length, so a pass never ends")
        return self.steps

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.forever(), self.steps)

    def forever(self) -> Generator[Any, None, None]:
        """The batches without end. Dicts and lists are copied, since a step may take things out of them."""
        ready = itertools.cycle(self.batches)
        yield from map(copy.copy, ready) if isinstance(self.batches[0], dict | list) else ready


def replay_of(loader: Engine, seed: int = 0) -> Replay:
    """A replay of one made-up batch. It passes through the loader, and so has its device, framework and nesting."""
    fields = loader.dataset.fields

    def made_up(batch: dict[str, Any]) -> dict[str, Any]:
        rng = np.random.default_rng(seed)
        return {name: _made_up(column, fields.get(name), rng) for name, column in batch.items()}

    with closing(loader.variant(ops=[*loader.ops, MapBatch(made_up)], prefetch=1)) as maker:
        return Replay([next(maker.batches())], maker.meter.counts["samples"], loader.epochs.steps)


def steps_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _made_up(column: Any, field: Field | None, rng: "np.random.Generator") -> Any:
    """Random values in place of a column. Labels and masks keep to the real ones' range, to suit the user's loss."""
    if field is None or field.kind == "boxes":
        return column
    if isinstance(column, list):
        return [_made_up(sample, field, rng) if field.has_pixels else sample for sample in column]
    if field.kind == "image":
        return truncated_normal(column.shape, column.dtype, rng) if holds_bytes(column.dtype) else column
    if column.dtype.kind not in "iu" or not (field.kind == "mask" or column.ndim == 1):
        return column
    real: Array = column if isinstance(column, np.ndarray) else column.get()
    if field.kind == "mask":
        return rng.choice(np.unique(real), real.shape)
    return rng.integers(real.min(), real.max(), real.shape, real.dtype, endpoint=True)


@overload
def synthetic(shape: Loader, *, seed: int = ...) -> Replay: ...
@overload
def synthetic(
    shape: Sequence[int] = ..., *, count: int = ..., dtype: DTypeLike = ..., classes: int = ..., seed: int = ...
) -> Dataset: ...
def synthetic(
    shape: Sequence[int] | Loader = (224, 224, 3),
    *,
    count: int = 100_000,
    dtype: DTypeLike = "uint8",
    classes: int = 1000,
    seed: int = 0,
) -> Dataset | Replay:
    """Input that costs nothing: a dataset of random samples for a shape, or a stand-in for a loader.

    The dataset has the fields `image` and `label`. A few samples are made once and then replayed. Pixels are normal
    with mean 127 and deviation 60, truncated at two deviations.

    shape: that of one image, or a `gd.Loader`.
    count: the length of the dataset. dtype: that of its images. classes: its labels are uniform below this number.
    seed: chooses the random values.

    A loader's stand-in takes its place in a training loop: if training is then no faster, input is not the problem.
    Each pass has as many steps, and each step is the same ready batch, with the shapes, dtypes, layout and device of
    the loader's. Its labels and masks are uniform over what a real batch had, and other fields are that batch's own.
    """
    if isinstance(shape, Loader):
        if not engine_of(shape).options.repeat:
            len(shape)  # a stream that has no length yet says what to do
        return replay_of(engine_of(shape), seed)
    return random_samples(shape, count, dtype, classes, seed)
