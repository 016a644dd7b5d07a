"""Orders other than the full shuffle. Like it they are pure functions of position, so they shard and resume."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset
from gpudata.datasets.scalars import single_values
from gpudata.randomness import Draws, key_of, permuted
from indexers.arena import Array


class Sampler(ABC):
    """Its `str` goes into a loader's state."""

    @abstractmethod
    def indices(self, positions: Array, count: int, key: np.uint64) -> Array:
        """The samples at some positions of the epoch that `key` stands for."""


@dataclass(frozen=True)
class Blocks(Sampler):
    """Runs of `size` neighbours in random order. Their edges move with each epoch."""

    size: int

    def __str__(self) -> str:
        return f"blocks of {self.size}"

    def indices(self, positions: Array, count: int, key: np.uint64) -> Array:
        blocks, within = np.divmod(positions, self.size)
        whole = blocks < count // self.size
        blocks[whole] = permuted(blocks[whole], count // self.size, key)
        indices: Array = (blocks * self.size + within + int(key_of("offset", int(key))) % count) % count
        return indices


class Weighted(Sampler):
    """Stratified draws: the weights, laid end to end in the order of `members`, are cut into one stretch for each
    position, and each gives one sample. So an epoch strays from the wanted counts by less than two."""

    def __init__(self, weights: Array, members: Array) -> None:
        self._members = members[weights[members] > 0]
        self._ends = np.cumsum(weights[self._members] / weights.max())

    def __str__(self) -> str:
        return f"weights {self._digest}"

    @cached_property
    def _digest(self) -> str:
        return hashlib.blake2b(self._members.tobytes() + self._ends.tobytes(), digest_size=8).hexdigest()

    def indices(self, positions: Array, count: int, key: np.uint64) -> Array:
        within = Draws(key_of("stretch", int(key)), positions).uniform(1)[:, 0]
        return self.at((permuted(positions, count, key) + within) / count)

    def at(self, shares: Array) -> Array:
        """The samples that lie at some shares, from 0 to 1, of all the weight."""
        indices: Array = self._members[self._ends[:-1].searchsorted(shares * self._ends[-1], "right")]
        return indices


def weighted(dataset: Dataset, weights: str | Sequence[float] | Array) -> Weighted:
    given = _column(dataset, "weights", weights) if isinstance(weights, str) else weights
    try:
        numbers = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        raise ValueError("weights must be numbers, or the name of a field of numbers") from None
    if numbers.shape != (len(dataset),):
        raise ValueError(f"weights must hold a number for each of {len(dataset):,} samples, not shape {numbers.shape}")
    if (wrong := np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))).size:
        raise ValueError(f"weights must be finite and not negative, but sample {wrong[0]} has {numbers[wrong[0]]}")
    if not numbers.any():
        raise ValueError("weights are all zero: give some sample a weight")
    return Weighted(numbers, np.arange(len(numbers)))


def balanced(dataset: Dataset, name: str) -> Weighted:
    if not isinstance(name, str):
        raise ValueError(f'balance must name the field with the classes, as in balance="label", not {name!r:.60}')
    _, classes, counts = np.unique(_column(dataset, "balance", name), return_inverse=True, return_counts=True)
    return Weighted(1 / counts[classes], np.argsort(classes, kind="stable"))


def _column(dataset: Dataset, option: str, written: str) -> list[Any]:
    values = single_values(dataset, written, option)
    if absent := [index for index, value in enumerate(values) if value is None]:
        raise ValueError(
            f"{option} needs a single {written!r} in every sample, but sample {absent[0]} has None. "
            "Give the field a default, or leave such samples out with where"
        )
    return values
