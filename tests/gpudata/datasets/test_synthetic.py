import numpy as np
import pytest
from scipy import stats

import gpudata as gd
from tests.makers.sources import marks


def test_pixels_are_truncated_normal():
    image = gd.synthetic((100, 100), count=1, dtype="float32")[0]["image"]
    assert image.dtype == np.float32
    assert stats.kstest(image.ravel(), stats.truncnorm(-2, 2, 127, 60).cdf).pvalue > 0.01


def test_labels_are_uniform():
    counts = np.bincount(marks(gd.synthetic((1, 1), count=5000, classes=10).select("label"), "label"))
    assert len(counts) == 10
    assert stats.chisquare(counts).pvalue > 0.01


def test_any_count_is_replayed_from_a_few():
    dataset = gd.synthetic(count=10**12)
    assert len(dataset) == 10**12
    assert (dataset[-1]["image"].shape, dataset[-1]["image"].dtype) == ((224, 224, 3), np.uint8)


@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 6), "HW"), ((3, 5, 6), "CHW"), ((5, 6, 3), "HWC"), ((2, 2, 3), "HWC")]
)
def test_the_seed_decides(shape, axes):
    first, again, other = (gd.synthetic(shape, count=2, seed=seed) for seed in (0, 0, 1))
    assert (first.fields["image"].axes, first[1]["image"].shape) == (axes, shape)
    np.testing.assert_equal(list(first), list(again))
    assert first[0]["image"].tolist() not in (first[1]["image"].tolist(), other[0]["image"].tolist())


@pytest.mark.parametrize(
    "options", [{"shape": (3,)}, {"shape": (0, 2)}, {"dtype": "int8"}, {"count": 0}, {"classes": 0}]
)
def test_wrong_calls(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gd.synthetic(**options)
