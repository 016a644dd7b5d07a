"""`gd.synthetic`: input that costs nothing, to learn how fast everything else could go."""

from collections.abc import Sequence
from typing import overload

from numpy.typing import DTypeLike

from gpudata.benchmarking.replay import Replay, replay_of
from gpudata.datasets.base import Dataset
from gpudata.datasets.synthetic import random_samples
from gpudata.loader import Loader, engine_of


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
    """Random samples with the fields `image` and `label`. A few are made once and then replayed.

    Pixels are normal with mean 127 and deviation 60, truncated at two deviations. Labels are uniform below `classes`.

    Given a loader, it stands in for it in a training loop: each pass has as many steps, and each step is the same
    ready batch, with the shapes, dtypes, layout and device of the loader's.
    """
    if isinstance(shape, Loader):
        if not engine_of(shape).options["repeat"]:
            len(shape)  # a stream that has no length yet says what to do
        return replay_of(engine_of(shape), seed)
    return random_samples(shape, count, dtype, classes, seed)
