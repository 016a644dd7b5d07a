"""Small batches are made several at a time, and nothing that a user sees depends on that."""

import numpy as np
import pytest

import gpudata as gd
from gpudata.loading.pipeline import Pipeline
from tests.makers.batches import noise

OPS = [gd.CenterCrop(21), gd.RandomResizedCrop(12), gd.RandomRot90(), gd.RandomErasing(value="random")]


@pytest.fixture
def sizes_made(monkeypatch):
    """How many samples each call of a pipeline made. Bundles are not left to the clock."""
    sizes, make = [], Pipeline.make
    monkeypatch.setattr("gpudata.loading.feeds._MOST_SECONDS", 1e9)
    monkeypatch.setattr(Pipeline, "make", lambda self, picks: sizes.append(len(picks.indices)) or make(self, picks))
    return sizes


def folder_of(folder, sides):
    for number, side in enumerate(sides):
        np.save(folder / f"{number:03}.npy", noise((side, side)).astype(np.float32) + number)
    return gd.open(folder)


def epochs_of(dataset, ops=(), **options):
    with gd.Loader(dataset, ops, threads=2, **options) as loader:
        return [[{name: (one.shape, one.tobytes()) for name, one in b.items()} for b in loader] for _ in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"last_batch": "pad", "shard": (1, 3)},
        {"last_batch": "drop"},
        {"shard": (1, 2)},
        {"steps_per_epoch": 7, "repeat": True},
    ],
    ids=str,
)
def test_bundled_batches_are_those_made_one_by_one(tmp_path, sizes_made, options):
    dataset = folder_of(tmp_path, [18 + number % 9 for number in range(71)])
    alone = epochs_of(dataset, OPS, batch_size=3, shuffle=True, prefetch=1, **options)
    assert max(sizes_made) == 3
    assert epochs_of(dataset, OPS, batch_size=3, shuffle=True, **options) == alone
    assert max(sizes_made) > 3


def test_a_bad_sample_is_met_at_its_own_step(tmp_path, sizes_made):
    dataset, firsts = folder_of(tmp_path, [8] * 41 + [2] + [8] * 20), []
    with gd.Loader(dataset, [gd.RandomCrop(4)], batch_size=2) as loader, pytest.raises(gd.DataError, match="041"):
        firsts.extend(batch["data"] for batch in loader)
    assert len(firsts) == 20
    assert max(sizes_made) > 2
    with pytest.warns(gd.DataWarning, match="041"):
        skipping = epochs_of(dataset, [gd.RandomCrop(4)], batch_size=2, on_error="skip")
    assert [batch["data"][0][0] for batch in skipping[0]] == [2] * 20 + [1] + [2] * 10


def test_each_batch_may_have_a_shape_of_its_own(tmp_path, sizes_made):
    sides = [5 + number % 7 for number in range(40)]
    epochs = epochs_of(folder_of(tmp_path, sides), batch_size=1)
    assert [batch["data"][0] for batch in epochs[2]] == [(1, side, side) for side in sides]
    assert max(sizes_made) > 1
    assert max(sizes_made[-40:]) == 1


def test_a_bundle_is_reused_once_none_of_its_batches_is_held(tmp_path, sizes_made):
    with gd.Loader(folder_of(tmp_path, [128] * 32), batch_size=1, shuffle=True, threads=2) as loader:
        kept = [batch["data"] for _ in range(2) for batch in loader][-5]
        copy = kept.copy()
        addresses = {batch["data"].ctypes.data for _ in range(20) for batch in loader}
    np.testing.assert_array_equal(kept, copy)
    assert max(sizes_made) == 16
    assert len(addresses) <= 16 * 6


def test_ops_that_mix_samples_see_one_batch(sizes_made):
    epochs_of(gd.arrays({"x": np.arange(99)}), [gd.MapBatch(lambda batch: batch)], batch_size=2)
    assert max(sizes_made) == 2


def test_a_given_prefetch_bounds_the_batches_made_ahead(sizes_made):
    with gd.Loader(gd.arrays({"x": np.arange(999)}), batch_size=1, threads=2, prefetch=12) as loader:
        for step, _ in enumerate(loader, 1):
            assert sum(sizes_made) <= step + 12
    assert max(sizes_made) == 4
