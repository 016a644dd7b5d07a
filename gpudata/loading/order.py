"""Which samples make each batch: a pure function of seed, epoch and step.

An *index* names a stored sample, a *position* its place in an epoch, and a *step* a batch.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.dataset import Dataset
from gpudata.datasets.scalars import single_values
from gpudata.datasets.streams import Stream
from gpudata.loading.options import LoaderOptions
from gpudata.randomness import Draws, key_of, permuted
from indexers.base.arena import Array

_LAST_BATCHES = ("short", "drop", "pad")


class Sampler(ABC):
    """An order other than the plain shuffle. Its `str` goes into a loader's state.

    Like the shuffle it is a pure function of the position, so that it can be split among ranks and resumed.
    """

    @abstractmethod
    def indices(self, positions: Array, count: int, key: np.uint64) -> Array:
        """The samples at some positions of the epoch that `key` stands for."""


class Picks(NamedTuple):
    """The samples of one batch. Their positions decide their random draws, and `valid` is false for padding."""

    epoch: int
    indices: Array
    positions: Array
    valid: Array | None

    def rows(self, rows: Array) -> "Picks":
        return Picks(
            self.epoch, self.indices[rows], self.positions[rows], None if self.valid is None else self.valid[rows]
        )


@dataclass(frozen=True)
class Order:
    """One rank's share of each epoch over `count` samples, each of which comes `patches` times.

    With `repeats`, that many neighbouring positions hold the same sample, so an epoch gets through fewer samples. Its
    `repr` is part of an export's fingerprint.
    """

    count: int
    batch_size: int
    shuffle: bool | Sampler = False
    seed: int = 0
    last_batch: str = "short"
    rank: int = 0
    world_size: int = 1
    patches: int = 1
    repeats: int = 1

    def __post_init__(self) -> None:
        if self.last_batch not in _LAST_BATCHES:
            raise ValueError(f'last_batch must be "short", "drop" or "pad", not {self.last_batch!r}')
        if not 0 <= self.rank < self.world_size:
            raise ValueError(
                f"shard must be (rank, world_size) with 0 <= rank < world_size, not {self.rank, self.world_size}"
            )
        if self.count == 0:
            raise ValueError("the dataset has no samples")
        if self.steps == 0:
            raise ValueError(
                f'last_batch="drop" leaves nothing of {self.length:,} samples in steps of {self.step_size:,}. '
                'Use a smaller batch_size, or last_batch="short"'
            )
        if self.last_batch == "short" and 0 < self.length % self.step_size < self.world_size:
            raise ValueError(
                f"the last step has {self.length % self.step_size} samples for {self.world_size} ranks, "
                'so some would get none. Use last_batch="pad" or "drop"'
            )

    @property
    def length(self) -> int:
        """The positions in an epoch, of all ranks."""
        return self.count * self.patches

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def steps(self) -> int:
        return self.length // self.step_size if self.last_batch == "drop" else -(-self.length // self.step_size)

    def picks(self, epoch: int, step: int, count: int = 1) -> Picks:
        """The samples of `count` steps, one step after another."""
        first, stop = self._share(step + count - 1)
        if count == 1:
            positions = np.arange(first, stop)
        else:  # only the last step can be short
            steps, within = np.divmod(np.arange((count - 1) * self.batch_size + stop - first), self.batch_size)
            positions = within + np.where(steps < count - 1, self._share(step)[0] + steps * self.step_size, first)
        valid = positions < self.length if self.last_batch == "pad" else None
        return Picks(epoch, self._indices(epoch, positions % self.length), positions, valid)

    def any_samples(self, uniform: Array, count: int) -> Array:
        """A sample's index for each random number from 0 to 1, by their weights if they have any."""
        return self.shuffle.at(uniform) if isinstance(self.shuffle, _Weighted) else (uniform * count).astype(np.int64)

    def _share(self, step: int) -> tuple[int, int]:
        """This rank's first position in a step, and the one after its last."""
        first = step * self.step_size
        size = min(self.step_size, self.length - first) if self.last_batch == "short" else self.step_size
        return first + size * self.rank // self.world_size, first + size * (self.rank + 1) // self.world_size

    def _indices(self, epoch: int, positions: Array) -> Array:
        if self.patches > 1:
            # A step's worth of samples gives one patch each to `patches` steps in a row. So every batch has as many
            # different images as it can, and a rank holds only a batch of them at a time.
            groups, within = np.divmod(positions, self.step_size * self.patches)
            firsts = groups * self.step_size
            positions = firsts + within % np.minimum(self.step_size, self.count - firsts)
        if self.repeats > 1:
            positions = positions // self.repeats
            if not self.shuffle:  # go on where the last epoch ended, or all would have the same first samples
                positions = (positions + epoch * -(-self.count // self.repeats) % self.count) % self.count
        key = key_of("order", self.seed, epoch)
        if isinstance(self.shuffle, Sampler):
            return self.shuffle.indices(positions, self.count, key)
        return permuted(positions, self.count, key) if self.shuffle else positions


def order_for(options: LoaderOptions, shard: tuple[int, int]) -> Order:
    """The order of one rank. For a stream it is that of a single full step, since its length is unknown."""
    dataset, world_size = options.dataset, shard[1]
    shuffle: bool | Sampler = False
    if isinstance(dataset, Stream):
        if world_size > 1 and not dataset.repeatable:
            raise ValueError(
                "ranks can split a stream only if all see the same samples: declare that with repeatable=True. "
                "If the factory gives each rank its own, pass shard=(0, 1)"
            )
        if world_size > 1 and options.last_batch == "short":
            raise ValueError('the last step of a stream may leave a rank with nothing. Use last_batch="pad" or "drop"')
        count = options.batch_size * world_size
    else:
        count, shuffle = len(dataset), _sampler(dataset, options) or bool(options.shuffle)
    return Order(
        count, options.batch_size, shuffle, options.seed, options.last_batch, *shard, options.patches, options.repeats
    )


def _sampler(dataset: Dataset, options: LoaderOptions) -> Sampler | None:
    if options.weights is not None:
        return _weighted(dataset, options.weights)
    if options.balance is not None:
        return _balanced(dataset, options.balance)
    return None if options.shuffle_block is None else Blocks(options.shuffle_block)


@dataclass(frozen=True)
class Blocks(Sampler):
    """An order in which runs of `size` neighbours are shuffled. The edges of the runs move with each epoch."""

    size: int

    def __str__(self) -> str:
        return f"blocks of {self.size}"

    def indices(self, positions: Array, count: int, key: np.uint64) -> Array:
        blocks, within = np.divmod(positions, self.size)
        whole = blocks < count // self.size
        blocks[whole] = permuted(blocks[whole], count // self.size, key)
        indices: Array = (blocks * self.size + within + int(key_of("offset", int(key))) % count) % count
        return indices


class _Weighted(Sampler):
    """An order in which samples come in proportion to their weights, by stratified sampling.

    The weights are laid end to end in the order of `members`, and that line is cut into equal stretches, one for each
    position. A random point in each stretch picks a sample. So a sample's count is off by less than two.
    """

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
        """The samples at some points along the line of weights, which runs from 0 to 1."""
        indices: Array = self._members[self._ends[:-1].searchsorted(shares * self._ends[-1], "right")]
        return indices


def _weighted(dataset: Dataset, weights: str | Sequence[float] | Array) -> _Weighted:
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
    return _Weighted(numbers, np.arange(len(numbers)))


def _balanced(dataset: Dataset, name: str) -> _Weighted:
    if not isinstance(name, str):
        raise ValueError(f'balance must name the field with the classes, as in balance="label", not {name!r:.60}')
    _, classes, counts = np.unique(_column(dataset, "balance", name), return_inverse=True, return_counts=True)
    return _Weighted(1 / counts[classes], np.argsort(classes, kind="stable"))


def _column(dataset: Dataset, option: str, written: str) -> list[Any]:
    values = single_values(dataset, written, option)
    if absent := [index for index, value in enumerate(values) if value is None]:
        raise ValueError(
            f"{option} needs a single {written!r} in every sample, but sample {absent[0]} has None. "
            "Give the field a default, or leave such samples out with where"
        )
    return values
