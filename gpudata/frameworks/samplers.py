"""The parts of a torch DataLoader that Lightning, accelerate and Hugging Face's Trainer reach for."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from gpudata.frameworks.pacing import Pacer
from gpudata.ops import arguments as arg


class Sampler:
    """Takes the number of each epoch, as a DistributedSampler does."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer

    def set_epoch(self, epoch: int) -> None:
        self._pacer.announce(arg.whole("epoch", epoch, 0))

    def __iter__(self) -> Iterator[int]:
        raise TypeError("a gpudata loader's sampler gives no indices. Loop over the loader itself")


def sampler_for(pacer: Pacer) -> Sampler:
    """Lightning's `overfit_batches` accepts a loader only if its sampler is a SequentialSampler."""
    data = sys.modules.get("torch.utils.data")
    if data is None or pacer.engine.parts.is_shuffled:
        return Sampler(pacer)
    in_order: type[Sampler] = type("Sampler", (Sampler, data.SequentialSampler), {})
    return in_order(pacer)


class Steps:
    """A batch sampler and its collate function, with which a DataLoader gives the loader's own batches.

    `skip_first_batches` builds a DataLoader over `loader.dataset`, which has no ops. So each step here has no index,
    and `batch` gives the loader's batch for the latest step. The steps that were skipped are never made.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer, self._step = pacer, 0
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._pacer.current())

    def __iter__(self) -> Iterator[list[int]]:
        """It has no end of its own: `batch` raises StopIteration, which ends the DataLoader's pass."""
        self._batches = None
        for self._step in itertools.count():
            yield []

    def set_epoch(self, epoch: int) -> None:
        self._pacer.set_epoch(arg.whole("epoch", epoch, 0))

    def batch(self, samples: object) -> Any:
        if self._batches is None:
            self._batches = self._rest(self._pacer, self._step)
        return next(self._batches)

    @staticmethod
    def _rest(pacer: Pacer, step: int) -> Iterator[Any]:
        epochs = pacer.current().epochs
        epochs.end_if_delivered()
        place = epochs.upcoming()
        skipped = max(min(step, epochs.steps or step) - place.step, 0)
        epochs.resume(place._replace(step=place.step + skipped, lap_step=place.lap_step + skipped))
        has_length = epochs.steps is not None
        yield from pacer.begin()
        if not has_length and step > (epochs.feed.steps or step):
            raise ValueError(
                f"{step:,} steps were to be skipped, but the stream's epoch has {epochs.feed.steps:,}. "
                "Give the loader that many steps_per_epoch, so that the trainer can count epochs"
            )
