"""Randomness as pure functions of counters, so that no thread, rank or device can change it."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from indexers.base.arena import Array
from indexers.base.jit import brief, inline

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 8
_FEWEST_HALF_BITS = 4  # narrower halves mix badly


@functools.lru_cache(256)
def key_of(*parts: int | str) -> np.uint64:
    """The key of some words and numbers. They are hashed, so that seed 1, epoch 0 does not repeat seed 0, epoch 1."""
    text = "/".join(map(str, parts))
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))


@dataclass(frozen=True)
class Draws:
    """The random numbers of one op for the samples at some positions of an epoch."""

    key: np.uint64
    positions: Array

    def uniform(self, count: int) -> Array:
        """An array of (samples, count) numbers in [0, 1). Asking again gives the same ones."""
        numbers = np.empty((len(self.positions), count))
        _fill_uniform(self.key, self.positions, numbers)
        return numbers

    def normal(self, count: int) -> Array:
        """The same for standard normal numbers, by Box and Muller's transform."""
        uniform = self.uniform(2 * count)
        numbers: Array = np.sqrt(-2 * np.log1p(-uniform[:, ::2])) * np.cos(2 * np.pi * uniform[:, 1::2])
        return numbers

    def child(self, *parts: int | str) -> "Draws":
        """Other numbers, for an op that this one holds."""
        return Draws(key_of(int(self.key), *parts), self.positions)

    def generator(self, row: int) -> np.random.Generator:
        """One sample's own generator."""
        return np.random.default_rng((int(self.key), int(self.positions[row])))


def permuted(positions: Array, count: int, key: np.uint64) -> Array:
    """What a permutation of range(count) holds at `positions`, without building it."""
    indices = np.array(positions, np.int64)
    if np.count_nonzero(indices.view(np.uint64) >= count):  # a negative one too
        raise IndexError(f"positions must be within 0..{count - 1}")
    _permute(indices, np.uint64(count), np.uint64(max(_FEWEST_HALF_BITS, ((count - 1).bit_length() + 1) // 2)), key)
    return indices


@inline
def mix(word: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@brief
def _fill_uniform(key: np.uint64, positions: Array, numbers: Array) -> None:
    for row in range(len(positions)):
        state = mix(key + np.uint64(positions[row]) * _GOLDEN)
        for column in range(numbers.shape[1]):
            state += _GOLDEN
            numbers[row, column] = (mix(state) >> np.uint64(11)) * 2.0**-53


@brief
def _permute(indices: Array, count: np.uint64, half_bits: np.uint64, key: np.uint64) -> None:
    """A Feistel network permutes a power of four; walking its cycles until they return narrows that to `count`."""
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    for place in range(len(indices)):
        index = np.uint64(indices[place])
        while True:
            left, right, round_key = index >> half_bits, index & mask, key
            for _ in range(_FEISTEL_ROUNDS):
                round_key += _GOLDEN
                left, right = right, left ^ (mix(round_key ^ right) & mask)
            index = left << half_bits | right
            if index < count:
                break
        indices[place] = index
