import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gpudata as gd
from gpudata.inspecting import chunks
from gpudata.inspecting.overview import Moments
from gpudata.inspecting.statistics import statistics
from gpudata.recipes.spelling import parse_op
from tests.makers.batches import dataset_of, magnetogram, noise


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)


def assert_figures(found, values):
    """`values` has a row for each channel."""
    finite = np.ma.masked_invalid(values.astype(np.float64))
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(found[name], getattr(finite, name)(1).filled(np.nan), rtol=1e-9, atol=1e-9)
    assert found["nan_share"] == np.isnan(values).mean(1).tolist()
    assert found["infinite_share"] == np.isinf(values).mean(1).tolist()


@given(
    arrays(np.float64, (2, 12), elements=st.floats(-1e4, 1e4) | st.sampled_from([np.nan, np.inf, -np.inf])),
    st.integers(1, 11),
)
def test_moments_add_up(values, cut):
    assert_figures((Moments.of(values[:, :cut]) + Moments.of(values[:, cut:])).figures(), values)


def test_a_small_spread_around_a_large_mean_survives():
    spread = np.random.default_rng(0).integers(0, 4, (1, 300_000))
    assert Moments.of(1e12 + spread).figures()["std"] == pytest.approx([spread.std()], rel=1e-6)


def test_every_pixel_counts_alike_whatever_the_size_of_its_picture():
    images = [noise((4 + 3 * n, 9, 3), seed=n) // (n + 1) for n in range(9)]
    found = statistics(dataset_of(images), [], {})
    assert found["samples"] == 9
    assert_figures(found["fields"]["image"], np.concatenate(images).reshape(-1, 3).T)


def test_values_may_be_missing_or_of_any_length():
    dataset = gd.arrays({"ragged": [np.arange(n, dtype="f4") for n in range(4)], "text": list("abcd")})
    found = statistics(dataset, [], {})["fields"]
    assert list(found) == ["ragged"]
    assert_figures(found["ragged"], np.array([[0, 0, 1, 0, 1, 2]]))


def test_a_limit_draws_from_the_whole_dataset():
    found = statistics(gd.arrays({"n": np.arange(1000)}), [], {}, limit=100)
    assert found["samples"] == 100
    assert found["fields"]["n"]["mean"] == pytest.approx([500], abs=100)


DATASETS = {
    "pictures": lambda: (dataset_of([noise((8, 9, 3), seed=n) for n in range(5)]), []),
    "nearly black": lambda: (dataset_of([noise((8, 9, 3)) // 200]), []),
    "tiny units": lambda: (dataset_of([magnetogram(16) * 1e-16]), []),
    "large mean": lambda: (dataset_of([magnetogram(16) / 50 + 60_000]), []),
    "after ops": lambda: (dataset_of([magnetogram(16)]), [gd.SignedLog(10), gd.CenterCrop(8)]),
    "reshaped": lambda: (dataset_of([noise((8, 9, 3))]), [gd.Reshape(-1)]),
    "unknown axes": lambda: (gd.arrays({"x": noise((2, 5, 6, 7), "f4")}, {"x": gd.Image()}), []),
    "frames": lambda: (gd.windows(dataset_of([noise((8, 9, 3), seed=n) for n in range(4)]), 2), []),
    "joined": lambda: (
        gd.join({"a": dataset_of([magnetogram(8)]), "b": dataset_of([noise((8, 8, 3))])}, on="position"),
        [],
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_the_suggested_normalize_gives_mean_0_and_deviation_1(name):
    dataset, ops = DATASETS[name]()
    suggested = [parse_op(found["normalize"]) for found in statistics(dataset, ops, {})["fields"].values()]
    for found in statistics(dataset, [*ops, *suggested], {})["fields"].values():
        np.testing.assert_allclose(found["mean"], 0, atol=2e-3)
        np.testing.assert_allclose(found["std"], 1, atol=2e-3)


def test_channels_without_spread_or_without_numbers_are_not_scaled():
    image = np.dstack([np.full((5, 5), 0.1), np.full((5, 5), np.nan)])
    assert (
        statistics(dataset_of([image]), [], {})["fields"]["image"]["normalize"] == "Normalize((0.1, 0.0), (1.0, 1.0))"
    )
    assert statistics(dataset_of([image[..., 1]]), [], {})["fields"]["image"]["normalize"] is None
