from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gpudata.loading.order import Order
from gpudata.randomness import Draws, key_of, permuted


def epoch_of(order, epoch=0):
    return [order.picks(epoch, step) for step in range(order.steps)]


def indices_of(order, epoch=0):
    return np.concatenate([picks.indices for picks in epoch_of(order, epoch)]).tolist()


@pytest.mark.parametrize("count", [1, 2, 3, *(2**k + d for k in (4, 8, 9, 16) for d in (-1, 0, 1))])
def test_a_shuffle_is_a_permutation(count):
    assert np.array_equal(np.sort(permuted(np.arange(count), count, key_of(0))), np.arange(count))


def test_every_order_of_a_few_samples_is_as_likely():
    counts = Counter(tuple(permuted(np.arange(4), 4, key_of(seed))) for seed in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 50  # chi-squared, 23 degrees of freedom


@pytest.mark.parametrize("count", [2**14 + 1, 10**10])
def test_a_shuffle_is_full(count):
    indices = permuted(np.arange(10_000), count, key_of(1)) / count
    assert np.histogram(indices, 10, (0, 1))[0].min() > 900
    assert abs(np.corrcoef(indices[:-1], indices[1:])[0, 1]) < 0.04
    assert abs(np.corrcoef(indices, np.arange(10_000))[0, 1]) < 0.04


def test_seed_and_epoch_are_not_added():
    orders = [indices_of(Order(50, 8, True, seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


def test_draws_are_uniform_and_independent():
    draws = Draws(key_of(0), np.arange(20_000)).uniform(3)
    assert 0 <= draws.min() < draws.max() < 1
    assert np.histogram(draws, 10, (0, 1))[0].min() > 5700
    assert np.abs(np.corrcoef(np.vstack([draws[1:].T, draws[:-1].T])) - np.eye(6)).max() < 0.03


@given(
    st.integers(1, 70),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["short", "drop", "pad"]),
    st.booleans(),
)
def test_ranks_share_each_epoch_exactly(count, batch_size, world_size, patches, last_batch, shuffle):
    length, step_size = count * patches, batch_size * world_size
    assume(not (last_batch == "drop" and length < step_size))
    assume(not (last_batch == "short" and 0 < length % step_size < world_size))
    options = {"shuffle": shuffle, "last_batch": last_batch, "patches": patches}
    ranks = [
        epoch_of(Order(count, batch_size, rank=rank, world_size=world_size, **options)) for rank in range(world_size)
    ]
    in_step_order = [picks for step in zip(*ranks, strict=True) for picks in step]
    assert all(1 <= len(picks.indices) <= batch_size for picks in in_step_order)
    together = np.concatenate([picks.indices for picks in in_step_order])
    assert together.tolist() == indices_of(Order(count, step_size, **options))
    if last_batch == "pad":
        together = together[np.concatenate([picks.valid for picks in in_step_order])]
    times = np.bincount(together, minlength=count)
    assert times.sum() == (length - length % step_size if last_batch == "drop" else length)
    assert times.max() <= patches


def test_impossible_last_steps_are_refused():
    with pytest.raises(ValueError, match='"pad" or "drop"'):
        Order(9, 2, world_size=4)
    with pytest.raises(ValueError, match="leaves nothing"):
        Order(3, 4, last_batch="drop")
